//! Following a link's frames without reading them, to tell which may be read out of turn.
//!
//! While the application is absent, the frames of messages are *kept*, since they lead to its
//! receive buffers. All others are *served*. Each kind forms a stream of whole frames of its own.

use std::mem::take;

use crate::wire::{Head, Violation};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Lane {
    #[default]
    Served,
    Kept,
}

#[derive(Default)]
pub struct Sieve {
    /// The start of a head whose rest has not arrived.
    head: Head,
    /// That of the last whole head, and what is missing of its payload.
    lane: Lane,
    missing: usize,
    has_kept: bool,
    /// Whether all frames are kept from now on.
    is_shut: bool,
    /// Kept messages whose senders wait for an answer.
    unanswered: usize,
}

pub enum Part<'a> {
    /// The caller then [chooses its lane](Sieve::assign).
    Head(Head),
    Payload(&'a [u8]),
}

impl Sieve {
    /// For a stream that is within this head.
    pub fn within(head: Head) -> Self {
        Self { head, ..Self::default() }
    }

    /// Takes the next part from `bytes`, unless they end within a head.
    pub fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Result<Option<Part<'a>>, Violation> {
        if self.missing > 0 {
            let payload = crate::memory::take(bytes, self.missing);
            self.missing -= payload.len();
            return Ok(Some(Part::Payload(payload)));
        }
        Ok(self.head.complete(bytes)?.map(|_| Part::Head(take(&mut self.head))))
    }

    /// The present frame takes that lane, with the `missing` bytes of its payload.
    pub fn assign(&mut self, lane: Lane, missing: usize) {
        (self.lane, self.missing) = (lane, missing);
        self.has_kept |= lane == Lane::Kept;
    }

    /// The lane of the present frame. The other one is between frames.
    pub fn lane(&self) -> Lane {
        self.lane
    }

    pub fn has_kept(&self) -> bool {
        self.has_kept
    }

    pub fn shut(&mut self) {
        self.is_shut = true;
    }

    pub fn is_shut(&self) -> bool {
        self.is_shut
    }

    pub fn note_unanswered(&mut self) {
        self.unanswered += 1;
    }

    pub fn has_unanswered(&self) -> bool {
        self.unanswered > 0
    }

    pub fn take_unanswered(&mut self) -> usize {
        take(&mut self.unanswered)
    }

    pub fn take_partial_head(&mut self) -> Head {
        take(&mut self.head)
    }
}
