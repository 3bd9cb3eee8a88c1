//! One link's bytes from when they are taken until the peer has acknowledged them.
//!
//! `acked <= next <= end`, and `next` is below `end` only after a subflow was lost with bytes.

use std::collections::VecDeque;

use weft_api::{Result, headroom};

use super::body::Body;
use super::frame::{BODY_LIMIT, WINDOW, malformed};

/// Up to [`BODY_LIMIT`] bytes.
struct Chunk {
    offset: u64,
    bytes: Vec<u8>,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }
}

#[derive(Default)]
pub struct Outgoing {
    chunks: VecDeque<Chunk>,
    /// Empty chunks, until the link is idle.
    spare: Vec<Vec<u8>>,
    acked: u64,
    next: u64,
    end: u64,
}

impl Outgoing {
    pub fn acked(&self) -> u64 {
        self.acked
    }

    /// The offset of the first byte that no subflow carries.
    pub fn next(&self) -> u64 {
        self.next
    }

    /// How many bytes have been taken.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn has_window_for(&self, len: usize) -> bool {
        self.end + len as u64 <= self.acked + WINDOW
    }

    /// Makes room for one frame's bytes. Returns false if they must wait.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> bool {
        if self.next < self.end || !self.has_window_for(len) {
            return false;
        }
        if self.chunks.back().is_none_or(|last| last.bytes.len() + len > BODY_LIMIT) {
            let bytes = self.spare.pop().unwrap_or_default();
            self.chunks.push_back(Chunk { offset: self.end, bytes });
        }
        let (is_empty, bytes) = (self.acked == self.end, self.last());
        let needed = bytes.len() + len;
        let grown = needed.next_power_of_two();
        // When memory is short, the link goes on with one frame at a time.
        needed <= bytes.capacity()
            || (is_empty || headroom::charge(grown).is_ok())
                && bytes.try_reserve_exact(grown - bytes.len()).is_ok()
    }

    /// Keeps the bytes for which room was reserved, and which a subflow has taken.
    #[inline]
    pub fn push(&mut self, head: &[u8], body: impl Body) {
        let bytes = self.last();
        bytes.extend_from_slice(head);
        body.append_to(bytes);
        self.end += (head.len() + body.len()) as u64;
        self.next = self.end;
    }

    fn last(&mut self) -> &mut Vec<u8> {
        &mut self.chunks.back_mut().expect("`reserve` has made one").bytes
    }

    #[inline]
    pub fn acknowledge(&mut self, ack: u64) -> Result<()> {
        if ack > self.end {
            return Err(malformed());
        }
        self.acked = self.acked.max(ack);
        self.next = self.next.max(ack);
        while let Some(mut chunk) = self.chunks.pop_front_if(|chunk| chunk.end() <= ack) {
            chunk.bytes.clear();
            self.spare.push(chunk.bytes);
        }
        Ok(())
    }

    /// Has all that is unacknowledged sent again.
    pub fn rewind(&mut self) {
        self.next = self.acked;
    }

    /// The start of what is to be sent again.
    pub fn unsent(&self) -> Option<&[u8]> {
        let chunk = self.chunks.get(self.chunks.partition_point(|it| it.end() <= self.next))?;
        Some(&chunk.bytes[(self.next - chunk.offset) as usize..])
    }

    pub fn resent(&mut self, len: usize) {
        self.next += len as u64;
    }

    /// Gives spare memory back.
    pub fn shrink(&mut self) {
        self.spare = Vec::new();
        self.chunks.shrink_to_fit();
    }
}
