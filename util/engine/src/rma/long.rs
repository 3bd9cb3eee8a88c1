//! The long reads and writes that an endpoint is serving, whose payloads go in pieces.

use hashbrown::HashMap;
use slab::Slab;
use weft_api::{Errno, Result};
use weft_transport::LinkId;

use super::region::{Regions, Span};
use crate::completion::RemoteCounters;
use crate::limits::PIECE;
use crate::link::{Outlet, Replies};
use crate::memory::{Outflow, WORDWISE};
use crate::wire::{Remote, Violation};

/// What stands in for the rest of a piece whose region has closed.
static FILLER: [u8; 4096] = [0; 4096];

#[derive(Default)]
pub struct LongAccesses {
    /// They are taken from their regions as their links have room.
    reads: Slab<LongRead>,
    writes: HashMap<LinkId, LongWrite>,
}

pub(super) struct LongRead {
    pub span: Span,
    pub counters: RemoteCounters,
    pub len: usize,
    sent: usize,
    /// Whether its region has closed. The rest of the piece is then filler, and the last.
    pub revoked: bool,
    /// All of a short one that had to wait its turn, since the link may cut a word in two.
    snapshot: Vec<u8>,
    outflow: Outflow,
}

struct LongWrite {
    remote: Remote,
    span: Result<Span, Errno>,
    /// The bytes that pieces have covered.
    covered: usize,
}

/// How far [`LongAccesses::write_read`] got.
#[expect(clippy::large_enum_variant, reason = "it is only ever returned")]
pub(super) enum ReadProgress {
    /// Within a piece. The link may or may not have room for more.
    Run {
        has_room: bool,
    },
    Piece,
    Ended(LongRead),
}

impl LongAccesses {
    /// Drops those of a link that has closed.
    pub fn forget(&mut self, id: LinkId, replies: &Replies) {
        replies.long_reads().for_each(|read| drop(self.reads.remove(read as usize)));
        self.writes.remove(&id);
    }

    /// Waits until none is being read from a device.
    pub fn release_device_memory(&mut self) {
        self.reads.iter_mut().for_each(|(_, read)| read.outflow.end());
    }

    /// Returns its number.
    pub(super) fn add_read(&mut self, span: Span, counters: RemoteCounters, len: usize) -> u32 {
        let (snapshot, outflow) = Default::default();
        let read = LongRead { span, counters, len, sent: 0, revoked: false, snapshot, outflow };
        self.reads.insert(read) as u32
    }

    /// Writes the next run of a read. After an error half a frame has left, and the rest cannot follow.
    pub(super) fn write_read(
        &mut self,
        outlet: &mut Outlet<'_>,
        number: u32,
        regions: &mut Regions,
    ) -> Result<ReadProgress> {
        let read = &mut self.reads[number as usize];
        let end = read.len.min((read.sent / PIECE + 1) * PIECE);
        let window = regions.window(&read.span, read.sent).filter(|_| !read.revoked);
        if read.len <= WORDWISE && read.sent == 0 && !read.span.is_on_device() {
            read.snapshot.clear();
            regions.windows(&read.span).for_each(|part| part.append_to(&mut read.snapshot));
        }
        let has_snapshot = read.snapshot.len() == read.len;
        read.revoked = !has_snapshot && window.is_none();
        let run = match &window {
            _ if has_snapshot => read.snapshot[read.sent..].into(),
            Some(window) => read.outflow.shared_run(window)?,
            None => FILLER[..].into(),
        };
        let run = run.take(end - read.sent);
        let (offered, taken) = (run.len(), outlet.write_shared(run));
        read.sent += taken;
        Ok(match read.sent {
            sent if sent < end => ReadProgress::Run { has_room: taken == offered },
            sent if sent < read.len && !read.revoked => ReadProgress::Piece,
            _ => ReadProgress::Ended(self.reads.remove(number as usize)),
        })
    }

    pub(super) fn add_write(
        &mut self,
        id: LinkId,
        (remote, landed): (Remote, usize),
        span: Result<Span, Errno>,
    ) -> Result<(), Violation> {
        if landed >= remote.len {
            return Err("a long write without a piece");
        }
        let earlier = self.writes.insert(id, LongWrite { remote, span, covered: landed });
        earlier.map_or(Ok(()), |_| Err("a long write within another"))
    }

    /// The head of a piece has arrived. Returns its write, and where in that the piece starts.
    pub(super) fn start_piece(
        &mut self,
        id: LinkId,
        len: usize,
    ) -> Result<(Remote, Result<Span, Errno>, usize), Violation> {
        let write = self.writes.get_mut(&id).ok_or("a piece of no write")?;
        let start = write.covered;
        if len > write.remote.len - start {
            return Err("a piece beyond the end of its write");
        }
        write.covered += len;
        Ok((write.remote, write.span, start))
    }

    /// A write's payload has ended. Says whether it was a piece after which more are to come, in
    /// which case its failure is kept for the last.
    pub(super) fn end_piece(&mut self, id: LinkId, outcome: Result<(), Errno>) -> bool {
        let Some(write) = self.writes.get_mut(&id) else { return false };
        write.span = outcome.and(write.span);
        write.covered < write.remote.len || self.writes.remove(&id).is_none()
    }
}
