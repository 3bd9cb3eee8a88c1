//! Telling a burst of writes, which may share frames, from a lone one, which must leave at once.

use std::time::{Duration, Instant};

use weft_transport::Gathering;

/// The most writes that are gathered without a flush.
const LONGEST_BURST: u32 = 4096;
/// A pause between writes that ends a burst.
const PAUSE: Duration = Duration::from_micros(2);

/// Writes that follow each other with neither a poll nor a pause.
#[derive(Default)]
pub struct Burst {
    number: u64,
    writes: u32,
    /// When the last of them returned.
    last_write: Option<Instant>,
    gathering: Gathering,
}

impl Burst {
    #[inline]
    pub fn number(&self) -> u64 {
        self.number
    }

    #[inline]
    pub fn has_begun(&self) -> bool {
        self.last_write.is_some()
    }

    /// Counts a write that begins. Says whether it comes after the end, which the caller must carry out.
    #[inline]
    pub fn is_over(&mut self) -> bool {
        let Some(last_write) = self.last_write else { return false };
        let now = Instant::now();
        self.writes += 1;
        let goes_on = now < last_write + PAUSE;
        self.last_write = Some(if goes_on { now } else { last_write });
        !goes_on || self.writes >= LONGEST_BURST
    }

    /// Whether to hold a write that is not its link's first.
    #[inline]
    pub fn holds(&mut self) -> bool {
        self.last_write.is_some_and(|now| self.gathering.holds(now))
    }

    /// A write has gone to the provider below, which takes a while.
    #[inline]
    pub fn note_transmitted(&mut self) {
        self.last_write = Some(Instant::now());
    }

    #[inline]
    pub fn end(&mut self) {
        if let Some(last_write) = self.last_write.take() {
            self.gathering.burst_ended(last_write, Instant::now);
        }
        (self.number, self.writes) = (self.number + 1, 0);
    }
}
