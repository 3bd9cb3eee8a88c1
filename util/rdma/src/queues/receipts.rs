//! What an iWARP connection reads besides the application's data.
//!
//! A send or a write completes there once TCP has taken it. The peer answers a read only after it
//! has placed all that came before, so a read tells what InfiniBand's acknowledgement does. This
//! *receipt* fetches one byte, the peer's *landmark*. It cannot be empty, since siw answers a queued
//! empty read with the length and the key of whatever it sent last.

use weft_api::Flags;
use weft_ibverbs::sys::*;

use super::Request;

/// The levels of completion that only the peer can vouch for.
const REMOTE_LEVELS: Flags =
    Flags::TRANSMIT_COMPLETE.union(Flags::DELIVERY_COMPLETE).union(Flags::MATCH_COMPLETE);

/// One connection's reads, and what it has yet to ask its peer.
pub(super) struct Receipts {
    /// A peer that is not Weft names none, and then there are no receipts.
    landmark: Option<rdma_t>,
    /// How many more reads may start. One that waits in siw stops the answers to the peer's too, so
    /// two sides that had too many would wait for each other.
    room: isize,
    /// The request at the end of the batch, if the batch needs a receipt after it.
    due_after: Option<u64>,
    /// Whether data has been posted that no read follows.
    has_unconfirmed: bool,
}

impl Receipts {
    /// For a peer that serves that many reads at once. One is kept for the close.
    pub fn new(reads: u8, landmark: Option<rdma_t>) -> Self {
        let (landmark, room) = (landmark.filter(|_| reads > 0), (isize::from(reads) - 1).max(1));
        Self { landmark, room, due_after: None, has_unconfirmed: false }
    }

    pub fn landmark(&self) -> Option<rdma_t> {
        self.landmark
    }

    /// Whether a request that is `reported` is to complete only with a receipt. A write is by
    /// default, since nothing else tells that its key was good. One receipt serves a whole batch,
    /// and nothing in that may complete before it.
    #[inline]
    pub fn is_needed(&self, request: &Request<'_>, reported: bool) -> bool {
        let by_default =
            request.opcode == IBV_WR_RDMA_WRITE && !request.flags.contains(Flags::INJECT_COMPLETE);
        let is_asked = by_default || request.flags.intersects(REMOTE_LEVELS);
        request.opcode != IBV_WR_RDMA_READ
            && (self.due_after.is_some() || (reported && is_asked && self.landmark.is_some()))
    }

    /// Takes room for the read that a request is or needs, if any. Returns false if there is none.
    /// A read does for the receipt that is due, and has its room.
    #[inline]
    pub fn admit(&mut self, opcode: u32, is_needed: bool) -> bool {
        let adds_read = (opcode == IBV_WR_RDMA_READ || is_needed) && self.due_after.is_none();
        let is_admitted = !adds_read || self.room > 0;
        self.room -= isize::from(adds_read && is_admitted);
        is_admitted
    }

    /// Notes a request that joins the batch.
    #[inline]
    pub fn note(&mut self, id: u64, opcode: u32, is_needed: bool) {
        self.due_after = is_needed.then_some(id);
        self.has_unconfirmed = !is_needed && opcode != IBV_WR_RDMA_READ;
    }

    /// Takes the id for the receipt that is to end the batch.
    #[inline]
    pub fn take_due(&mut self) -> Option<u64> {
        self.due_after.take()
    }

    /// Whether a close would lose data without one more receipt, which the caller then posts.
    pub fn take_unconfirmed(&mut self) -> bool {
        let is_due = std::mem::take(&mut self.has_unconfirmed) && self.landmark.is_some();
        self.room -= isize::from(is_due);
        is_due
    }

    /// Takes in a completion of the send queue.
    #[inline]
    pub fn completed(&mut self, entry: &ibv_wc) {
        self.room +=
            isize::from(entry.status == IBV_WC_SUCCESS && entry.opcode == IBV_WC_RDMA_READ);
    }
}

#[cfg(test)]
mod tests {
    use weft_api::{Buffers, Context, Message, PeerId};

    use super::*;

    #[test]
    fn a_read_behind_a_write_is_its_receipt_and_gives_all_room_back() {
        let mut receipts = Receipts::new(2, Some(rdma_t::default()));
        let message = Message::new(Buffers::new(&[]), PeerId::ANY, Context(1));
        for _ in 0..3 {
            for (id, opcode) in [(1, IBV_WR_RDMA_WRITE), (2, IBV_WR_RDMA_READ)] {
                let is_needed =
                    receipts.is_needed(&Request { opcode, ..Request::send(&message) }, true);
                assert!(receipts.admit(opcode, is_needed));
                receipts.note(id, opcode, is_needed);
            }
            assert_eq!(
                (receipts.take_due(), receipts.admit(IBV_WR_RDMA_READ, false)),
                (None, false)
            );
            let (status, opcode) = (IBV_WC_SUCCESS, IBV_WC_RDMA_READ);
            receipts.completed(&ibv_wc { status, opcode, ..Default::default() });
        }
    }
}
