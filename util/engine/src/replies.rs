//! What a link owes its peer: answers, fetches and credit. These go ahead of our own requests, so
//! neither side's answers can wait behind a fence or a queue of the other.

use std::collections::VecDeque;

use weft_api::Errno;

use crate::limits::REPLY_BYTES;
use crate::region::{RemoteCounters, Span};
use crate::wire::{Frame, result_head};

/// A read this short is copied into its reply at once, so that many share one write to the link.
const COPIED_READ: usize = 1024;

#[derive(Default)]
pub struct Replies {
    /// Whole frames, of which `sent` bytes have left.
    bytes: Vec<u8>,
    sent: usize,
    /// Where in `bytes` the payloads of long reads belong, which are taken from their regions as
    /// the link has room.
    reads: VecDeque<LongRead>,
    /// Successes not yet written to `bytes`: one frame will cover them all.
    acks: usize,
}

pub struct LongRead {
    position: usize,
    pub span: Span,
    pub counters: RemoteCounters,
    pub len: usize,
    pub sent: usize,
    /// Its region closed; the rest is padding.
    pub revoked: bool,
}

pub enum Next<'a> {
    Bytes(&'a [u8]),
    Read(&'a mut LongRead),
    Nothing,
}

impl Replies {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.acks == 0
    }

    /// Whether the peer has asked for more answers than it may leave unread.
    #[inline]
    pub fn is_overrun(&self) -> bool {
        self.bytes.len() - self.sent + self.reads.len() * size_of::<LongRead>() > REPLY_BYTES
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
        self.write_acks();
        self.bytes.extend_from_slice(&frame.encode());
        &mut self.bytes
    }

    /// Answers the oldest unanswered request with its whole result.
    #[inline(always)]
    pub fn push_result(&mut self, result: &[u8]) {
        self.write_acks();
        self.bytes.extend_from_slice(result_head(result.len()).as_flattened());
        self.bytes.extend_from_slice(result);
    }

    pub fn push_read(&mut self, span: Span, len: usize, counters: RemoteCounters) {
        let position = self.push(Frame::Reply { len, last: false }).len();
        self.reads.push_back(LongRead { position, span, counters, len, sent: 0, revoked: false });
        self.push(Frame::Ack { count: 1, error: None });
    }

    #[inline]
    fn write_acks(&mut self) {
        if self.acks > 0 {
            let count = std::mem::take(&mut self.acks);
            self.bytes.extend_from_slice(&Frame::Ack { count, error: None }.encode());
        }
    }

    /// What to write to the link next.
    pub fn next(&mut self) -> Next<'_> {
        self.write_acks();
        let end = self.reads.front().map_or(self.bytes.len(), |read| read.position);
        match self.reads.front_mut() {
            _ if self.sent < end => Next::Bytes(&self.bytes[self.sent..end]),
            Some(read) => Next::Read(read),
            None => Next::Nothing,
        }
    }

    /// That many of [`Next::Bytes`] have left.
    pub fn advance(&mut self, len: usize) {
        self.sent += len;
        // Moving the rest down costs no more than what has left since the last move.
        if self.sent >= self.bytes.len() - self.sent {
            self.bytes.drain(..self.sent);
            self.reads.iter_mut().for_each(|read| read.position -= self.sent);
            self.sent = 0;
        }
    }

    /// All of [`Next::Read`] has left. Its outcome is the frame that follows it.
    pub fn finish_read(&mut self) -> Option<LongRead> {
        let read = self.reads.pop_front()?;
        if read.revoked {
            let outcome = Frame::Ack { count: 1, error: Some(Errno::EKEYREJECTED) }.encode();
            self.bytes[read.position..][..outcome.len()].copy_from_slice(&outcome);
        }
        Some(read)
    }
}
