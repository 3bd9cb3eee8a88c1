//! An array that grows while other threads read it without a lock, since its items never move.

use std::sync::OnceLock;

use weft_api::{Result, headroom};

/// The length of the first segment. Each later one is twice as long as the one before.
const FIRST: u64 = 16;

/// An array of up to 2³² items, which start as their default.
pub struct Segments<T>([OnceLock<Box<[T]>>; 29]);

impl<T> Default for Segments<T> {
    fn default() -> Self {
        Self::new()
    }
}

/// The segment of an item, and its place in that.
#[inline(always)]
fn locate(index: u32) -> (usize, usize) {
    let shifted = u64::from(index) + FIRST;
    ((shifted.ilog2() - FIRST.ilog2()) as usize, (shifted - (1 << shifted.ilog2())) as usize)
}

impl<T> Segments<T> {
    /// One without any segment.
    pub const fn new() -> Self {
        Self([const { OnceLock::new() }; _])
    }

    /// An item, if room has been made for it.
    #[inline(always)]
    pub fn get(&self, index: u32) -> Option<&T> {
        let (segment, place) = locate(index);
        self.0[segment].get()?.get(place)
    }

    /// An item, for which room is made if need be.
    pub fn make(&self, index: u32) -> Result<&T>
    where
        T: Default,
    {
        let (segment, place) = locate(index);
        let mut items = Vec::new();
        if self.0[segment].get().is_none() {
            let len = (FIRST << segment) as usize;
            headroom::reserve(&mut items, len)?;
            items.resize_with(len, T::default);
        }
        Ok(&self.0[segment].get_or_init(|| items.into())[place])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_index_has_a_place_of_its_own() {
        let places = [0, 15, 16, 47, 48, u32::MAX].map(locate);
        assert_eq!(places, [(0, 0), (0, 15), (1, 0), (1, 31), (2, 0), (28, 15)]);
        let items = Segments::<u8>::new();
        assert_eq!((items.get(20), items.make(47), items.get(20)), (None, Ok(&0), Some(&0)));
        assert_eq!((items.get(15), items.get(48)), (None, None));
    }
}
