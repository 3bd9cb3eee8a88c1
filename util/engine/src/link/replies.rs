//! What a link owes its peer: answers, verdicts and credits. These go ahead of our own requests,
//! so neither side's answers can wait behind a fence or a queue of the other.

use std::collections::VecDeque;

use weft_api::Errno;

use super::Outlet;
use crate::limits::REPLY_BYTES;
use crate::wire::Frame;

/// A read this short is copied into its reply at once, so that many share one write to the link.
const COPIED_READ: usize = 1024;
/// About the memory that the target holds for a longer one.
const LONG_READ_BYTES: usize = 256;

#[derive(Default)]
pub struct Replies {
    /// Whole frames, of which `sent` bytes have left.
    bytes: Vec<u8>,
    sent: usize,
    /// Long reads, whose payload is taken from its region as the link has room: where in `bytes`
    /// each belongs, and the target's number for it.
    reads: VecDeque<(usize, u32)>,
    /// Successes not yet written to `bytes`: one frame will cover them all.
    acks: usize,
}

/// How far [`Replies::write`] got.
pub(super) enum Progress {
    /// Some frames have left, and there may be more.
    Written,
    Blocked,
    /// The payload of this long read is next.
    Read(u32),
}

impl Replies {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.acks == 0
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

    /// Answers the oldest unanswered request with a long read of `len` bytes.
    pub fn push_read(&mut self, read: u32, len: usize) {
        let position = self.push(Frame::Reply { len, last: false }).len();
        self.reads.push_back((position, read));
        self.push(Frame::Ack { count: 1, error: None });
    }

    /// All of the oldest long read has left. Its outcome is the frame that follows it.
    pub fn finish_read(&mut self, outcome: Result<(), Errno>) {
        let (position, _) = self.reads.pop_front().expect("a long read was being written");
        let ack = Frame::Ack { count: 1, error: outcome.err() }.encode();
        self.bytes[position..][..ack.len()].copy_from_slice(&ack);
    }

    /// The target's numbers for the long reads that have not left.
    pub fn long_reads(&self) -> impl Iterator<Item = u32> {
        self.reads.iter().map(|&(_, read)| read)
    }

    #[inline]
    fn write_acks(&mut self) {
        if self.acks > 0 {
            let count = std::mem::take(&mut self.acks);
            self.bytes.extend_from_slice(&Frame::Ack { count, error: None }.encode());
        }
    }

    /// Writes the frames up to the next long read.
    pub(super) fn write(&mut self, outlet: &mut Outlet<'_>) -> Progress {
        self.write_acks();
        let end = match self.reads.front() {
            Some(&(position, read)) if position == self.sent => return Progress::Read(read),
            Some(&(position, _)) => position,
            None => self.bytes.len(),
        };
        self.sent += outlet.write(&[], &self.bytes[self.sent..end], true);
        let progress = if self.sent == end { Progress::Written } else { Progress::Blocked };
        // Moving the rest down costs no more than what has left since the last move.
        if self.sent >= self.bytes.len() - self.sent {
            self.bytes.drain(..self.sent);
            self.reads.iter_mut().for_each(|(position, _)| *position -= self.sent);
            self.sent = 0;
        }
        progress
    }
}
