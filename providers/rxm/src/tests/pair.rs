//! The reads and writes of a make-believe queue pair.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use weft_api::*;

use super::device::{Counts, check_descriptors, reach};
use super::strict::Kind;

thread_local! {
    /// Whether the next batch takes effect, and its connection is lost before it has completed.
    pub static ANSWERS_ARE_LOST: Cell<bool> = const { Cell::new(false) };
    /// How many more bytes are written, before a write is refused as if its region had closed.
    pub static ROOM: Cell<usize> = const { Cell::new(usize::MAX) };
}

enum Work {
    Greeting,
    Read(Segment),
    Write(Vec<u8>),
}

pub struct Pair {
    kind: Kind,
    counts: Arc<Counts>,
    posted: Vec<(Context, RemoteSegment, Work)>,
    is_broken: bool,
}

fn land(to: RemoteSegment, bytes: &[u8]) -> Result<()> {
    let len = bytes.len().min(ROOM.get());
    ROOM.set(ROOM.get() - len);
    // SAFETY: the region is open, and covers the bytes.
    reach(to, Access::REMOTE_WRITE, |to| unsafe { ptr::copy(bytes.as_ptr(), to, len) })?;
    if len == bytes.len() { Ok(()) } else { Err(Errno::EACCES.into()) }
}

impl Pair {
    pub fn new(kind: Kind, counts: Arc<Counts>) -> Self {
        Self { kind, counts, posted: Vec::new(), is_broken: false }
    }

    pub fn post(&mut self, rma: &Rma<'_>, writes: bool) {
        self.counts.transfers.fetch_add(1, SeqCst);
        self.counts.doorbells.fetch_add(usize::from(!rma.flags.contains(Flags::MORE)), SeqCst);
        if rma.buffers.segments.is_empty() {
            return self.posted.push((rma.context, rma.remote[0], Work::Greeting));
        }
        assert!(!writes || rma.flags.contains(Flags::DELIVERY_COMPLETE));
        let (&[local], &[remote]) = (rma.buffers.segments, rma.remote) else { panic!() };
        assert!(local.len == remote.len && local.len <= self.kind.longest());
        if rma.flags.contains(Flags::INJECT) {
            assert!(writes && local.len <= 64);
        } else {
            check_descriptors(&rma.buffers, if writes { Access::WRITE } else { Access::READ });
        }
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
        let mut ended: Vec<_> = ended.collect();
        let is_lost = !ended.is_empty() && ANSWERS_ARE_LOST.take();
        self.is_broken |= is_lost && self.kind != Kind::Meagre;
        // iWARP says neither which was refused, nor which had landed.
        if is_lost || self.is_broken && self.kind == Kind::Iwarp {
            ended.iter_mut().for_each(|(_, outcome)| *outcome = Err(Errno::ECANCELED.into()));
        }
        ended
    }

    fn execute(&mut self, remote: RemoteSegment, work: Work) -> Result<()> {
        match work {
            _ if self.is_broken => Err(Errno::ECANCELED.into()),
            Work::Greeting => Ok(()),
            Work::Write(bytes) => land(remote, &bytes),
            Work::Read(into) => {
                self.counts.read_bytes.fetch_add(into.len, SeqCst);
                // SAFETY: the region is open, and the endpoint too.
                let copy = |from| unsafe { ptr::copy(from, into.base, into.len) };
                reach(remote, Access::REMOTE_READ, |from| copy(from.cast_const()))
            }
        }
    }
}
