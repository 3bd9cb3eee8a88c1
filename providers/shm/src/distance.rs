//! Whether a peer's core is near or far, by timing loads of a line that it has written.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

/// Cores of one cache are nearer than this, and those of different chiplets or sockets farther.
const FAR: Duration = Duration::from_nanos(85);
/// A load this fast may have found the line here already, fetched for an earlier look.
const INSTANT: Duration = Duration::from_nanos(30);
/// The verdict flips when consecutive timings against it add up to this weight. An ordinary timing
/// weighs a third of it, and one below `INSTANT` weighs 1.
const THRESHOLD: u8 = 30;

#[derive(Default)]
pub struct Distance {
    far: bool,
    /// The weight of the latest timings, if they contradict the verdict.
    contrary: u8,
}

impl Distance {
    #[inline(always)]
    pub fn is_far(&self) -> bool {
        self.far
    }

    /// Times a load, which says whether the peer had written its line.
    pub fn time(&mut self, load: impl FnOnce() -> bool) {
        let (before, start) = (Instant::now(), Instant::now());
        let (was_written, end) = (load(), Instant::now());
        if was_written {
            self.note((end - start).saturating_sub(start - before));
        }
    }

    pub fn note(&mut self, transfer: Duration) {
        let far = transfer > FAR;
        let weight = if transfer < INSTANT { 1 } else { THRESHOLD / 3 };
        self.contrary = if far == self.far { 0 } else { self.contrary + weight };
        if self.contrary >= THRESHOLD {
            *self = Self { far, contrary: 0 };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_odd_timing_changes_nothing() {
        let mut distance = Distance::default();
        let verdicts = [300, 300, 50, 300, 300, 300, 50, 300, 50, 50, 50].map(|nanoseconds| {
            distance.note(Duration::from_nanos(nanoseconds));
            u8::from(distance.is_far())
        });
        assert_eq!(verdicts, [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0]);
    }

    #[test]
    fn instant_loads_count_only_if_there_are_no_others() {
        let mut distance = Distance { far: true, contrary: 0 };
        let mut after = |loads| {
            (0..loads).for_each(|_| distance.note(Duration::ZERO));
            distance.is_far()
        };
        assert_eq!([after(10), after(THRESHOLD)], [true, false]);
    }
}
