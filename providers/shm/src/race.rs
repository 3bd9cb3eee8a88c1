//! Whether long transfers of one kind are faster through the pool or the kernel, by timing both.
//!
//! Two cores that share a cache copy through the pool several times as fast as the kernel does. But
//! its one copy can win when memory is the limit, when each core has both copies to make, or when
//! the peer keeps losing its core.

#![forbid(unsafe_code)]

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// Shorter copies say more about latency than about speed.
pub const SHORTEST_SAMPLE: usize = 8 << 10;
/// One transfer in so many takes the slower way: often just after the choice has changed, and then
/// ever more rarely.
const TRANSFERS_PER_TRIAL: RangeInclusive<u32> = 8..=256;
/// A long run of streamed transfers is timed in parts of this length.
const STREAMED_SAMPLE: usize = 1 << 20;
/// The kernel has not been seen to take much less, in nanoseconds for each KiB.
const BEST_KERNEL: u64 = 80;

/// Transfers that are being streamed.
struct Expected {
    missing: usize,
    /// How much has moved after `since`.
    moved: usize,
    since: Instant,
}

/// Updates a moving average. A slow sample is capped, since it may have been interrupted.
fn average(estimate: &mut u64, time: Duration, len: usize) {
    let sample = (time.as_nanos() as u64 / (len as u64 >> 10).max(1)).max(1);
    *estimate = match *estimate {
        0 => sample,
        old if sample < old / 2 => (old + 3 * sample) / 4,
        old => (3 * old + sample.min(3 * old) + 2) / 4,
    };
}

#[derive(Default)]
pub struct Race {
    /// What each way takes, in nanoseconds for each KiB; zero until it is known.
    streamed: u64,
    kernel: u64,
    expected: Option<Expected>,
    /// How many transfers in a row have found the same way to be the better, and which that is.
    streak: u32,
    pooling: bool,
    /// Whether the kernel has been chosen for a transfer that it has yet to make.
    is_kernels_turn: bool,
}

impl Race {
    /// What streamed transfers take, from our choice to their last piece.
    pub fn streamed(&self) -> u64 {
        self.streamed
    }

    /// Whether the next transfer should go through the pool, if that costs so much.
    pub fn prefers_pool(&mut self, pooled: u64) -> bool {
        if pooled <= BEST_KERNEL {
            return true;
        }
        let pools = pooled <= self.kernel;
        let unchanged = std::mem::replace(&mut self.pooling, pools) == pools;
        self.streak = if unchanged { self.streak.wrapping_add(1) } else { 1 };
        let (least, most) = TRANSFERS_PER_TRIAL.into_inner();
        pools != self.streak.is_multiple_of(self.streak.clamp(least, most).next_power_of_two())
    }

    /// The same at the measured cost, when every earlier transfer has ended or been refused. It may
    /// be asked several times for a transfer that goes to the kernel.
    pub fn prefers_pool_afresh(&mut self) -> bool {
        self.expected = None;
        self.is_kernels_turn = self.is_kernels_turn || !self.prefers_pool(self.streamed);
        !self.is_kernels_turn
    }

    /// Notes that a transfer of that length is to go through the pool.
    pub fn expect_streamed(&mut self, len: usize) {
        let fresh = || Expected { missing: 0, moved: 0, since: Instant::now() };
        self.expected.get_or_insert_with(fresh).missing += len;
    }

    /// Notes a piece that goes through the pool in this kind's direction.
    #[inline(always)]
    pub fn note_streamed(&mut self, len: usize) {
        let Some(expected) = &mut self.expected else { return };
        expected.missing = expected.missing.saturating_sub(len);
        expected.moved += len;
        // A short last part goes through the ring, and is not counted here.
        let is_whole = expected.missing < SHORTEST_SAMPLE;
        if is_whole || expected.moved >= STREAMED_SAMPLE {
            let now = Instant::now();
            average(&mut self.streamed, now - expected.since, expected.moved);
            (expected.moved, expected.since) = (0, now);
            self.expected.take_if(|_| is_whole);
        }
    }

    /// Has the kernel copy that many bytes, and times it if it succeeds.
    pub fn time_kernel<E>(
        &mut self,
        len: usize,
        copy: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        self.is_kernels_turn = false;
        let start = Instant::now();
        copy()?;
        let time = start.elapsed();
        average(&mut self.kernel, time, len);
        self.expected.iter_mut().for_each(|expected| expected.since += time);
        Ok(())
    }

    #[cfg(test)]
    pub fn known(streamed: u64, kernel: u64) -> Self {
        Self { streamed, kernel, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pooled_of_64(streamed: u64, kernel: u64) -> usize {
        let mut race = Race::known(streamed, kernel);
        (0..64).filter(|_| race.prefers_pool(streamed)).count()
    }

    #[test]
    fn a_trial_of_the_kernel_stands_until_it_is_made() {
        let mut race = Race::known(200, 300);
        assert_eq!((0..64).position(|_| !race.prefers_pool_afresh()), Some(7));
        assert!(!race.prefers_pool_afresh());
        assert_eq!(race.time_kernel(1 << 20, || Err(())), Err(()));
        assert!(race.prefers_pool_afresh());
    }

    #[test]
    fn the_faster_way_is_taken_and_the_other_is_tried_unless_it_cannot_win() {
        assert_eq!(
            [pooled_of_64(25, 0), pooled_of_64(200, 90), pooled_of_64(200, 300)],
            [64, 4, 60]
        );
    }
}
