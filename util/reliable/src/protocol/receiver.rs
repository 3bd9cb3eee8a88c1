//! The incoming half of a link: puts bytes in order, and says what to acknowledge.
//!
//! What was acknowledged is delivered, unless the engine closes the link first. Every report lists
//! all that has arrived.

use std::collections::VecDeque;
use std::ops::Range;

#[derive(Debug)]
pub struct Receiver {
    /// The offset of the next byte for the engine.
    delivered: u64,
    /// Everything before this has arrived.
    complete: u64,
    /// The stream from `delivered` on, with zeros in the gaps. Empty on the fast path.
    held: VecDeque<u8>,
    /// What has arrived beyond `complete`, in order and apart.
    sacks: Vec<Range<u64>>,
    sack_limit: usize,
    window: u64,
}

impl Receiver {
    pub fn new(window: usize, sack_limit: usize) -> Self {
        let (held, sacks) = Default::default();
        Self { delivered: 0, complete: 0, held, sacks, sack_limit, window: window as u64 }
    }

    pub fn complete(&self) -> u64 {
        self.complete
    }

    pub fn sacks(&self) -> &[Range<u64>] {
        &self.sacks
    }

    /// The bytes that may follow those that are complete.
    pub fn room(&self) -> u64 {
        self.delivered + self.window - self.complete
    }

    /// Whether bytes in order wait for the engine.
    pub fn has_backlog(&self) -> bool {
        self.complete > self.delivered
    }

    /// Whether an honest sender could have sent these bytes.
    pub fn admits(&self, offset: u64, len: usize) -> bool {
        offset.checked_add(len as u64).is_some_and(|end| end <= self.delivered + self.window)
    }

    /// Counts the bytes as delivered if they are the next ones and nothing is held.
    pub fn pass_through(&mut self, offset: u64, len: usize) -> bool {
        let next = offset == self.delivered && self.held.is_empty();
        if next {
            self.delivered += len as u64;
            self.complete = self.delivered;
        }
        next
    }

    /// Keeps bytes that were admitted, unless they would need one SACK range too many.
    pub fn hold(&mut self, offset: u64, payload: &[u8]) {
        let (start, end) = (offset.max(self.complete), offset + payload.len() as u64);
        if start >= end {
            return;
        }
        let first = self.sacks.partition_point(|sack| sack.end < start);
        let last = self.sacks.partition_point(|sack| sack.start <= end);
        let touched = &self.sacks[first..last];
        if touched.is_empty() && start > self.complete && self.sacks.len() == self.sack_limit {
            return;
        }
        let merged = touched.iter().fold(start..end, |merged, sack| {
            merged.start.min(sack.start)..merged.end.max(sack.end)
        });
        if merged.start == self.complete {
            self.complete = merged.end;
            self.sacks.drain(..last);
        } else {
            self.sacks.splice(first..last, [merged]);
        }
        self.store((start - self.delivered) as usize, &payload[(start - offset) as usize..]);
    }

    fn store(&mut self, at: usize, bytes: &[u8]) {
        if at > self.held.len() {
            self.held.resize(at, 0);
        }
        let (inside, beyond) = bytes.split_at(bytes.len().min(self.held.len() - at));
        let (front, back) = self.held.as_mut_slices();
        let (to_front, to_back) = inside.split_at(inside.len().min(front.len().saturating_sub(at)));
        back[at.saturating_sub(front.len())..][..to_back.len()].copy_from_slice(to_back);
        let at = at.min(front.len());
        front[at..][..to_front.len()].copy_from_slice(to_front);
        self.held.extend(beyond);
    }

    /// Hands over the backlog.
    pub fn deliver(&mut self, take: impl FnMut(&[u8])) {
        let len = (self.complete - self.delivered) as usize;
        let (front, back) = self.held.as_slices();
        let front = &front[..len.min(front.len())];
        [front, &back[..len - front.len()]]
            .into_iter()
            .filter(|part| !part.is_empty())
            .for_each(take);
        self.held.drain(..len);
        self.delivered = self.complete;
    }

    /// Forgets what was not delivered, and so acknowledges none of it from now on.
    pub fn discard(&mut self) {
        (self.complete, self.held, self.sacks) = (self.delivered, VecDeque::new(), Vec::new());
    }

    /// Gives back the memory that a burst needed.
    pub fn trim(&mut self) {
        self.held.shrink_to_fit();
    }
}
