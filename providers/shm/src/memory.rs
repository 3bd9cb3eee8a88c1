//! Memory that another process can write, as rings and doorbells see it.
//!
//! It is a trait so that the same code runs on a mapping and under loom.

use std::sync::atomic::Ordering;

use weft_transport::SharedBytes;

/// The bytes in a cache line.
pub const LINE: usize = 64;

/// Words that two cores write lie this far apart, since cores fetch lines in pairs.
pub const APART: usize = 2 * LINE;

/// Offsets count bytes, and those of words are multiples of eight. One out of range panics.
pub trait Memory {
    #[inline(always)]
    fn fence(order: Ordering) {
        std::sync::atomic::fence(order);
    }

    fn load(&self, at: usize, order: Ordering) -> u64;

    fn store(&self, at: usize, value: u64, order: Ordering);

    fn swap(&self, at: usize, value: u64, order: Ordering) -> u64;

    fn fetch_or(&self, at: usize, bits: u64, order: Ordering) -> u64;

    fn copy_in(&self, at: usize, bytes: SharedBytes<'_>);

    /// The same for many lines, which the peer has read last.
    fn copy_to_reader(&self, at: usize, bytes: SharedBytes<'_>) {
        self.copy_in(at, bytes);
    }

    /// The same from the start of a line, leaving the bytes in memory and in no cache.
    fn copy_past_cache(&self, at: usize, bytes: SharedBytes<'_>) {
        self.copy_in(at, bytes);
    }

    /// Hints that a line will be written soon.
    fn prefetch_write(&self, _at: usize) {}

    /// Hints that a line will be read soon.
    fn prefetch_read(&self, _at: usize) {}

    /// A peer that breaks the protocol can change the bytes meanwhile, so no bound that `reader`
    /// checks may rest on two reads of a byte agreeing.
    fn lend<R>(&self, at: usize, len: usize, reader: impl FnOnce(&[u8]) -> R) -> R;
}

/// The numbers of the bits that are set, from the lowest up.
pub fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}
