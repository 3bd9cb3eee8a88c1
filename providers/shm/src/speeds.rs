//! What a link's copies cost, and where a piece of the pool is best left for its reader.
//!
//! Between cores that share no cache, taking each line back from the reader's cache costs more than
//! sending it through memory.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::Instant;

use crate::distance::Distance;
use crate::race::{Race, SHORTEST_SAMPLE};

/// One piece in so many is timed.
const PIECES_PER_SAMPLE: u32 = 16;
/// One piece in so many uses the other copy mode, in case that has become faster.
const PIECES_PER_TRIAL: u32 = 128;
/// Below this, a copy into the cache keeps up with a reader that copies out of memory.
const SLOW_CACHE: u64 = 100;

/// Where a piece is left for its reader.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CopyMode {
    #[default]
    Cache,
    Memory,
}

/// What one way of copying takes, in nanoseconds for each KiB; zero until it is known.
#[derive(Default)]
struct Cost {
    estimate: u64,
    copies: u32,
}

impl Cost {
    fn per_kib(&self) -> u64 {
        self.estimate
    }

    /// Makes a copy of that length, and times it now and then.
    #[inline(always)]
    fn sample(&mut self, len: usize, copy: impl FnOnce()) {
        self.copies += u32::from(len >= SHORTEST_SAMPLE);
        let start = (self.copies >= PIECES_PER_SAMPLE).then(Instant::now);
        copy();
        start.inspect(|&start| self.note(start, len));
    }

    /// Makes a copy of that length, and times it.
    fn time<T>(&mut self, len: usize, copy: impl FnOnce() -> T) -> T {
        let (start, outcome) = (Instant::now(), copy());
        self.note(start, len);
        outcome
    }

    /// A faster sample counts at once. A slower one may have been interrupted, so it counts little.
    fn note(&mut self, start: Instant, len: usize) {
        // Stores that still wait for their lines are a part of the cost.
        fence(SeqCst);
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
    pub distance: Distance,
    /// For each copy mode.
    copy_in: [Cost; 2],
    copy_out: Cost,
    pieces: u32,
    /// The peer's long messages, and our long reads and writes.
    pub payloads: Race,
    pub reads: Race,
    pub writes: Race,
}

impl Speeds {
    /// Only between far cores. Between near ones, slow samples come from fresh pages, or from lines
    /// that went through memory.
    #[inline(always)]
    fn is_cache_slow(&self) -> bool {
        self.distance.is_far() && self.copy_in[CopyMode::Cache as usize].per_kib() > SLOW_CACHE
    }

    /// The better copy mode for the pieces that we send. Memory must win clearly, since its reader
    /// pays more, and other cores need the bandwidth.
    #[inline(always)]
    pub fn copy_mode(&self) -> CopyMode {
        let [cache, memory] = self.copy_in.each_ref().map(Cost::per_kib);
        if self.is_cache_slow() && (1..cache * 2 / 3).contains(&memory) {
            CopyMode::Memory
        } else {
            CopyMode::Cache
        }
    }

    /// Has a piece copied in, in the mode that it should use.
    #[inline(always)]
    pub fn copy_in(&mut self, len: usize, copy: impl FnOnce(CopyMode)) -> CopyMode {
        self.writes.note_streamed(len);
        if len < SHORTEST_SAMPLE {
            copy(CopyMode::Cache);
            return CopyMode::Cache;
        }
        let mode = self.copy_mode();
        self.pieces = self.pieces.wrapping_add(1);
        if self.is_cache_slow() && self.pieces.is_multiple_of(PIECES_PER_TRIAL) {
            let other = if mode == CopyMode::Cache { CopyMode::Memory } else { CopyMode::Cache };
            self.copy_in[other as usize].time(len, || copy(other));
            other
        } else {
            self.copy_in[mode as usize].sample(len, || copy(mode));
            mode
        }
    }

    /// Whether the next payload should go through the pool. Where we are `sending` one too, no
    /// core is idle, and the two copies do not overlap.
    pub fn prefers_pool(&mut self, sending: bool) -> bool {
        // While we send, the timings of streamed payloads depend on how the peer receives ours. So
        // the cost is estimated from our own copies, less the waits that the kernel's timings leave out.
        // Timings that are far worse show that one side keeps losing its core.
        let streamed = self.payloads.streamed();
        let copies = self.copy_in[self.copy_mode() as usize].per_kib() + self.copy_out.per_kib();
        let both_copies = if streamed > 2 * copies { streamed } else { copies * 7 / 8 };
        self.payloads.prefers_pool(if sending { both_copies } else { streamed })
    }

    /// Has a piece copied out.
    #[inline(always)]
    pub fn copy_out(&mut self, len: usize, copy: impl FnOnce()) {
        self.copy_out.sample(len, copy);
        self.payloads.note_streamed(len);
        self.reads.note_streamed(len);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// How many of 64 pieces go through memory, while the sender has seen these costs.
    fn bypassing_of_64(costs: [u64; 2], transfer: u64) -> usize {
        let mut modes = Vec::new();
        for pieces in PIECES_PER_TRIAL - 64..PIECES_PER_TRIAL {
            let copy_in = costs.map(|estimate| Cost { estimate, copies: 0 });
            let mut speeds = Speeds { copy_in, pieces, ..Speeds::default() };
            (0..3).for_each(|_| speeds.distance.note(Duration::from_nanos(transfer)));
            speeds.copy_in(16 << 10, |mode| modes.push(mode));
        }
        modes.iter().filter(|&&mode| mode == CopyMode::Memory).count()
    }

    #[test]
    fn pieces_go_through_memory_only_where_that_is_clearly_faster() {
        let costs = [[25, 0], [25, 10], [300, 0], [120, 100], [300, 40]];
        assert_eq!(costs.map(|costs| bypassing_of_64(costs, 300)), [0, 0, 1, 1, 63]);
        assert_eq!(costs.map(|costs| bypassing_of_64(costs, 50)), [0; 5]);
    }

    #[test]
    fn both_copies_count_while_payloads_go_both_ways() {
        let pools = |estimate, sending| {
            let cost = || Cost { estimate, copies: 0 };
            let (copy_in, copy_out) = ([cost(), cost()], cost());
            Speeds { payloads: Race::known(90, 120), copy_in, copy_out, ..Speeds::default() }
                .prefers_pool(sending)
        };
        assert_eq!([pools(80, false), pools(80, true), pools(50, true)], [true, false, true]);
    }

    #[test]
    fn so_does_a_wait_for_a_peer_that_has_lost_its_core() {
        let cost = || Cost { estimate: 40, copies: 0 };
        let (payloads, copy_in) = (Race::known(200, 120), [cost(), cost()]);
        assert!(
            !Speeds { payloads, copy_in, copy_out: cost(), ..Speeds::default() }.prefers_pool(true)
        );
    }
}
