//! What a link owes its peer: answers, verdicts and credits. These go ahead of our own requests,
//! so neither side's answers can wait behind a fence or a queue of the other.
//!
//! The result of a long read is no such answer. It is deferred, and goes in pieces when the link
//! gives it a turn.

use std::collections::VecDeque;

use weft_api::Errno;

use super::Outlet;
use crate::limits::{PIECE, REPLY_BYTES};
use crate::wire::Frame;

/// A read this short is copied into its reply at once, so that many share one write to the link.
pub(super) const COPIED_READ: usize = 1024;
/// About the memory that the target holds for a longer one.
const LONG_READ_BYTES: usize = 256;

#[derive(Default)]
pub struct Replies {
    /// Whole frames, of which `sent` bytes have left.
    bytes: Vec<u8>,
    sent: usize,
    /// The deferred reads: the target's number for each, and the bytes that no piece has covered.
    reads: VecDeque<(u32, usize)>,
    /// Where in `bytes` the payload of a piece of the oldest belongs.
    piece_at: Option<usize>,
    /// Successes not yet written to `bytes`: one frame will cover them all.
    acks: usize,
    /// Messages that have been answered before they were read.
    answered_early: usize,
}

/// How far [`Replies::write`] got.
pub(super) enum Progress {
    /// Some frames have left, and there may be more.
    Written,
    Blocked,
    /// The payload of a piece of this long read is next.
    Read(u32),
}

impl Replies {
    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.has_frames() && self.reads.is_empty()
    }

    /// Whether anything is to leave that needs no turn.
    #[inline]
    pub(super) fn has_frames(&self) -> bool {
        !self.bytes.is_empty() || self.acks > 0 || self.piece_at.is_some()
    }

    #[inline]
    pub fn has_long_reads(&self) -> bool {
        !self.reads.is_empty()
    }

    /// Whether the peer has asked for more answers than it may leave unread.
    #[inline]
    pub fn is_overrun(&self) -> bool {
        self.bytes.len() - self.sent + self.reads.len() * LONG_READ_BYTES > REPLY_BYTES
    }

    /// Whether a read is short enough to carry out now, and would not overtake a long one.
    #[inline(always)]
    pub fn may_copy(&self, len: usize) -> bool {
        len <= COPIED_READ && self.reads.is_empty()
    }

    /// Answers the oldest unanswered request.
    #[inline]
    pub fn answer(&mut self, outcome: Result<(), Errno>) {
        match outcome {
            Ok(()) => self.acks += 1,
            Err(errno) => _ = self.push(Frame::Ack { count: 1, error: Some(errno) }),
        }
    }

    /// The same for a message, unless that has been [answered early](Self::answer_early).
    #[inline]
    pub fn answer_message(&mut self, outcome: Result<(), Errno>) {
        match self.answered_early.checked_sub(1) {
            Some(left) => self.answered_early = left,
            None => self.answer(outcome),
        }
    }

    /// Answers messages that are kept unread, so that a later request can have its answer.
    pub fn answer_early(&mut self, count: usize) {
        self.acks += count;
        self.answered_early += count;
    }

    /// Appends a frame, and returns the bytes to append its payload to.
    #[inline]
    pub fn push(&mut self, frame: Frame<'_>) -> &mut Vec<u8> {
        self.push_head(&frame.encode())
    }

    /// The same for a frame that is encoded.
    #[inline(always)]
    pub fn push_head(&mut self, head: &[u8]) -> &mut Vec<u8> {
        self.write_acks();
        self.bytes.extend_from_slice(head);
        &mut self.bytes
    }

    /// Defers the oldest unanswered request, a read of `len` bytes.
    pub fn push_read(&mut self, read: u32, len: usize) {
        self.push(Frame::Deferred);
        self.reads.push_back((read, len));
    }

    /// Begins the next piece of the oldest long read, and returns its length.
    pub(super) fn start_piece(&mut self) -> usize {
        let (_, left) = self.reads.front_mut().expect("a long read has its turn");
        let len = PIECE.min(*left);
        *left -= len;
        let position = self.push(Frame::Result { len }).len();
        assert!(self.piece_at.replace(position).is_none(), "frames never interleave");
        len
    }

    /// All of a piece has left. With an outcome, that ends its read.
    pub fn end_piece(&mut self, outcome: Option<Result<(), Errno>>) {
        self.piece_at.take().expect("a piece was being written");
        if let Some(outcome) = outcome {
            self.reads.pop_front();
            self.push(Frame::ResultEnd { error: outcome.err() });
        }
    }

    /// The target's numbers for the long reads that have not left.
    pub fn long_reads(&self) -> impl Iterator<Item = u32> {
        self.reads.iter().map(|&(read, _)| read)
    }

    #[inline]
    fn write_acks(&mut self) {
        if self.acks > 0 {
            let count = std::mem::take(&mut self.acks);
            self.bytes.extend_from_slice(&Frame::Ack { count, error: None }.encode());
        }
    }

    /// Writes the frames up to the payload of a piece.
    pub(super) fn write(&mut self, outlet: &mut Outlet<'_>) -> Progress {
        self.write_acks();
        if self.piece_at == Some(self.sent) {
            return Progress::Read(self.reads[0].0);
        }
        let end = self.piece_at.unwrap_or(self.bytes.len());
        self.sent += outlet.write(&[], &self.bytes[self.sent..end], true);
        let progress = if self.sent == end { Progress::Written } else { Progress::Blocked };
        // Moving the rest down costs no more than what has left since the last move.
        if self.sent >= self.bytes.len() - self.sent {
            self.bytes.drain(..self.sent);
            self.piece_at.iter_mut().for_each(|position| *position -= self.sent);
            self.sent = 0;
        }
        progress
    }
}
