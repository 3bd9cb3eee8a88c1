//! The reads and writes of a make-believe queue pair.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use weft_api::*;

use super::device::{Counts, check_descriptors, reach};
use super::strict::Kind;

enum Work {
    Read(Segment),
    Write(Vec<u8>),
}

pub struct Pair {
    kind: Kind,
    counts: Arc<Counts>,
    posted: Vec<(Context, RemoteSegment, Work)>,
    /// On iWARP, the writes that have completed. Nothing but a read makes them arrive.
    on_the_wire: Vec<(RemoteSegment, Vec<u8>)>,
    is_broken: bool,
}

fn land(to: RemoteSegment, bytes: &[u8]) -> Result<()> {
    // SAFETY: the region is open, and covers the bytes.
    let copy = |to| unsafe { ptr::copy(bytes.as_ptr(), to, bytes.len()) };
    reach(to, Access::REMOTE_WRITE, copy)
}

impl Pair {
    pub fn new(kind: Kind, counts: Arc<Counts>) -> Self {
        Self { kind, counts, posted: Vec::new(), on_the_wire: Vec::new(), is_broken: false }
    }

    pub fn post(&mut self, rma: &Rma<'_>, writes: bool) {
        let (&[local], &[remote]) = (rma.buffers.segments, rma.remote) else { panic!() };
        assert!(local.len == remote.len && local.len <= self.kind.longest());
        if rma.flags.contains(Flags::INJECT) {
            assert!(writes && local.len <= 64);
        } else {
            check_descriptors(&rma.buffers, if writes { Access::WRITE } else { Access::READ });
        }
        self.counts.transfers.fetch_add(1, SeqCst);
        self.counts.doorbells.fetch_add(usize::from(!rma.flags.contains(Flags::MORE)), SeqCst);
        // SAFETY: the promise of whoever posts.
        let bytes = || unsafe { std::slice::from_raw_parts(local.base, local.len) }.to_vec();
        let work = if writes { Work::Write(bytes()) } else { Work::Read(local) };
        self.posted.push((rma.context, remote, work));
    }

    pub fn carry_out(&mut self) -> Vec<(Context, Result<()>)> {
        let posted = std::mem::take(&mut self.posted).into_iter();
        let ended = posted.map(|(context, remote, work)| {
            let outcome = self.execute(remote, work);
            self.is_broken |= outcome.is_err() && self.kind != Kind::Meagre;
            (context, outcome)
        });
        ended.collect()
    }

    fn execute(&mut self, remote: RemoteSegment, work: Work) -> Result<()> {
        match work {
            _ if self.is_broken => Err(Errno::ECANCELED.into()),
            Work::Write(bytes) if self.kind == Kind::Iwarp => {
                self.on_the_wire.push((remote, bytes));
                Ok(())
            }
            Work::Write(bytes) => land(remote, &bytes),
            Work::Read(into) => {
                let arrived = self.on_the_wire.drain(..).try_for_each(|(to, it)| land(to, &it));
                arrived.map_err(|_| Errno::ECANCELED)?;
                self.counts.read_bytes.fetch_add(into.len, SeqCst);
                // SAFETY: the region is open, and the endpoint too.
                let copy = |from| unsafe { ptr::copy(from, into.base, into.len) };
                reach(remote, Access::REMOTE_READ, |from| copy(from.cast_const()))
            }
        }
    }
}
