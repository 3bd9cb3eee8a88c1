//! Which way of getting a long payload from one peer is faster, by timing both.
//!
//! Two cores that share a cache copy through the pool several times as fast as the kernel reads.
//! Between cores that share none, or when memory is the limit, the kernel's one copy can win.

#![forbid(unsafe_code)]

use std::time::Instant;

/// Shorter copies say more about latency than about speed.
const SHORTEST_SAMPLE: usize = 8 << 10;
/// One piece in so many is timed.
const PIECES_PER_SAMPLE: u32 = 16;
/// One payload in so many goes the other way, in case that has become faster.
const PAYLOADS_PER_TRIAL: u32 = 32;
/// No kernel read has been seen to take much less, in nanoseconds for each KiB.
const BEST_READ: u64 = 80;

/// What one way of copying takes, in nanoseconds for each KiB; zero until it is known.
#[derive(Default)]
pub struct Cost {
    estimate: u64,
    copies: u32,
}

impl Cost {
    pub fn per_kib(&self) -> u64 {
        self.estimate
    }

    /// Makes a copy that returns its length, and times it now and then.
    #[inline]
    pub fn sample(&mut self, copy: impl FnOnce() -> usize) -> usize {
        let start = (self.copies >= PIECES_PER_SAMPLE).then(Instant::now);
        let len = copy();
        self.copies += u32::from(len >= SHORTEST_SAMPLE);
        if let Some(start) = start.filter(|_| len > 0) {
            self.note(start, len);
        }
        len
    }

    /// Makes a copy of that length, and times it.
    pub fn time<T>(&mut self, len: usize, copy: impl FnOnce() -> T) -> T {
        let (start, outcome) = (Instant::now(), copy());
        self.note(start, len);
        outcome
    }

    /// A faster sample counts at once. A slower one may have been interrupted, so it counts little.
    fn note(&mut self, start: Instant, len: usize) {
        self.copies = 0;
        if len >= SHORTEST_SAMPLE {
            let sample = (start.elapsed().as_nanos() as u64 / (len as u64 >> 10)).max(1);
            let ceiling = if self.estimate == 0 { sample } else { self.estimate * 5 / 4 + 1 };
            self.estimate = sample.min(ceiling);
        }
    }
}

#[derive(Default)]
pub struct Speeds {
    pub copy_in: Cost,
    pub copy_out: Cost,
    pub read: Cost,
    payloads: u32,
}

impl Speeds {
    /// Whether the next payload should go through the pool, if its sender will help at that cost.
    pub fn favours_pool(&mut self, copy_in: u64) -> bool {
        let pool = self.copy_out.per_kib().max(copy_in);
        if pool <= BEST_READ {
            return true;
        }
        self.payloads = self.payloads.wrapping_add(1);
        (pool <= self.read.per_kib()) != self.payloads.is_multiple_of(PAYLOADS_PER_TRIAL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pooled_of_64(copy_in: u64, read: u64) -> usize {
        let mut speeds = Speeds { read: Cost { estimate: read, copies: 0 }, ..Speeds::default() };
        (0..64).filter(|_| speeds.favours_pool(copy_in)).count()
    }

    #[test]
    fn the_faster_way_is_taken_and_the_other_is_tried_unless_it_cannot_win() {
        assert_eq!(
            [pooled_of_64(25, 0), pooled_of_64(200, 90), pooled_of_64(200, 300)],
            [64, 2, 62]
        );
    }
}
