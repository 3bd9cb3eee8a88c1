//! What all links of a world share: its time, its chance and its counts.

use std::ops::Range;
use std::time::Instant;

use fastrand::Rng;

use super::{Conditions, Counts};

pub struct Medium {
    pub now: Instant,
    pub rng: Rng,
    pub conditions: Conditions,
    pub counts: Counts,
    /// The addresses of memory that must not be lent as a slice.
    pub watched: Vec<Range<usize>>,
}

impl Medium {
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        let (counts, watched) = Default::default();
        // Only differences of time matter, so the start may be any.
        Self { now: Instant::now(), rng: Rng::with_seed(seed), conditions, counts, watched }
    }

    /// When something that leaves now arrives.
    pub fn arrival(&mut self) -> Instant {
        self.now + self.conditions.delay(&mut self.rng)
    }

    pub fn has_mishap(&mut self) -> bool {
        self.rng.f32() < self.conditions.mishaps
    }

    pub fn note_slice(&mut self, slice: &[u8]) {
        let (start, end) = (slice.as_ptr().addr(), slice.as_ptr().addr() + slice.len());
        let overlaps = |range: &Range<usize>| range.start.max(start) < range.end.min(end);
        self.counts.watched_slices += usize::from(self.watched.iter().any(overlaps));
    }
}
