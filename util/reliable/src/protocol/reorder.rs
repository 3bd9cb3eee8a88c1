//! The packets of a link that have come before their turn, or while the engine takes none.

use std::collections::VecDeque;

use weft_lower::{Filled, Loan};

use super::wire::PART_OVERHEAD;

#[derive(Debug)]
enum Payload {
    /// The whole datagram, where the device put it.
    Lent(Loan),
    Copied(Box<[u8]>),
}

impl Payload {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Lent(datagram) => &datagram.bytes()[PART_OVERHEAD..],
            Self::Copied(bytes) => bytes,
        }
    }
}

#[derive(Debug)]
pub struct Reorder {
    window: u64,
    /// The offset of the next byte for the engine.
    next: u64,
    /// By offset.
    held: VecDeque<(u64, Payload)>,
    held_len: u64,
    is_closed: bool,
}

impl Reorder {
    pub fn new(window: u64) -> Self {
        Self { window, next: 0, held: VecDeque::new(), held_len: 0, is_closed: false }
    }

    #[inline]
    pub fn window(&self) -> u64 {
        self.window
    }

    /// The first offset that there is no room for.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.next + self.window
    }

    /// The first offset that has not arrived.
    pub fn complete(&self) -> u64 {
        let follow = |end, (offset, payload): &(u64, Payload)| {
            if *offset == end { end + payload.bytes().len() as u64 } else { end }
        };
        self.held.iter().fold(self.next, follow)
    }

    /// Counts a payload as delivered, if it is the next.
    #[inline]
    pub fn pass_through(&mut self, offset: u64, len: usize) -> bool {
        let is_next = offset == self.next && !self.is_closed;
        self.next += if is_next { len as u64 } else { 0 };
        is_next
    }

    /// Keeps a payload, in its receive slot if that can be spared. Returns false if there was to be
    /// no room for it. A packet comes twice if its sender's device stopped while it had it.
    pub fn hold(&mut self, offset: u64, payload: &[u8], slot: Option<&Filled<'_>>) -> bool {
        let Err(index) = self.held.binary_search_by_key(&offset, |held| held.0) else {
            return true;
        };
        let len = payload.len() as u64;
        if offset < self.next || self.is_closed {
            return true;
        } else if offset.saturating_add(len) > self.limit() || self.held_len + len > self.window {
            return false;
        }
        let kept = slot
            .and_then(Filled::lend)
            .map_or_else(|| Payload::Copied(payload.into()), Payload::Lent);
        self.held.insert(index, (offset, kept));
        self.held_len += len;
        true
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.held.front().is_some_and(|held| held.0 <= self.next)
    }

    /// Hands over the payloads whose turn has come.
    #[inline]
    pub fn deliver(&mut self, mut take: impl FnMut(&[u8])) {
        while let Some((offset, payload)) = self.held.pop_front_if(|held| held.0 <= self.next) {
            let bytes = payload.bytes();
            self.held_len -= bytes.len() as u64;
            if self.pass_through(offset, bytes.len()) {
                take(bytes);
            }
        }
    }

    /// Drops what it holds, and all that comes later.
    pub fn close(&mut self) {
        (self.is_closed, self.held, self.held_len) = (true, VecDeque::new(), 0);
    }
}
