//! Memory that peers can reach at any moment.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use weft_api::{Access, headroom};

use crate::driver::{Driver, Words};
use crate::{Caps, Endpoint, Errno, Key, Local, Result};

const WORD: usize = size_of::<u64>();

/// Memory that peers may reach at any moment, until it or its endpoint is dropped.
///
/// It can therefore never be borrowed as bytes, only copied or used through atomics:
///
/// ```compile_fail,E0608
/// # fn f(region: weft::Region) {
/// let bytes: &[u8] = &region[..];
/// # }
/// ```
///
/// A copy that overlaps a peer's write may see any mix of old and new bytes.
pub struct Region<T = Local> {
    driver: Arc<Driver>,
    index: usize,
    words: Words,
    key: Key,
    level: PhantomData<T>,
}

impl<T> Region<T> {
    pub(crate) fn open(endpoint: &Endpoint<T>, len: usize, access: Access) -> Result<Self> {
        if !endpoint.info().caps.contains(Caps::ATOMIC) {
            endpoint.driver.with(|state| state.require(Caps::RMA))?;
        }
        let (mut words, count) = (Vec::new(), len.div_ceil(WORD));
        let no_room =
            |_| Errno::ENOMEM.because(format!("there is no room for a region of {len} bytes"));
        headroom::reserve(&mut words, count).map_err(no_room)?;
        words.resize_with(count, AtomicU64::default);
        let words = Arc::new(words);
        let (index, key) =
            endpoint.driver.with(|state| state.memory.expose(&words, len, access))?;
        Ok(Self { driver: Arc::clone(&endpoint.driver), index, words, key, level: PhantomData })
    }

    /// What a peer needs to reach the region.
    pub fn key(&self) -> Key {
        self.key
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.key.size()
    }

    /// The memory as atomic words, in this host's byte order. A provider that lets the network
    /// card carry out peers' atomic operations does not make them atomic with these.
    ///
    /// Weft's engine stores a peer's write of up to 64 bytes in whole words. A longer one, or a direct
    /// one, is a plain copy by the kernel or a network card, so wait for word of its end before
    /// reading more than one aligned word of it.
    pub fn words(&self) -> &[AtomicU64] {
        &self.words
    }

    /// Fills `bytes` from the region, starting at `offset`.
    ///
    /// # Panics
    /// If the range runs past the region's end.
    pub fn load(&self, offset: usize, mut bytes: &mut [u8]) {
        for (word, skip, take) in self.spans(offset, bytes.len()) {
            let (part, rest) = bytes.split_at_mut(take);
            part.copy_from_slice(&word.load(Acquire).to_ne_bytes()[skip..skip + take]);
            bytes = rest;
        }
    }

    /// Copies `bytes` into the region, starting at `offset`.
    ///
    /// # Panics
    /// If the range runs past the region's end.
    pub fn store(&self, offset: usize, mut bytes: &[u8]) {
        for (word, skip, take) in self.spans(offset, bytes.len()) {
            let (part, rest) = bytes.split_at(take);
            match part.try_into() {
                Ok(whole) => word.store(u64::from_ne_bytes(whole), Release),
                // A peer may be writing the rest of this word.
                Err(_) => drop(word.fetch_update(Release, Relaxed, |old| {
                    let mut new = old.to_ne_bytes();
                    new[skip..skip + take].copy_from_slice(part);
                    Some(u64::from_ne_bytes(new))
                })),
            }
            bytes = rest;
        }
    }

    /// The words of a range, each with how many of its bytes to skip and how many to take.
    fn spans(&self, offset: usize, len: usize) -> impl Iterator<Item = (&AtomicU64, usize, usize)> {
        let size = self.size();
        let end = offset.checked_add(len).filter(|&end| end <= size);
        let end = end.unwrap_or_else(|| panic!("{len} bytes at {offset} leave a region of {size}"));
        (offset / WORD..end.div_ceil(WORD)).map(move |index| {
            let start = offset.max(index * WORD);
            (&self.words[index], start % WORD, end.min((index + 1) * WORD) - start)
        })
    }
}

impl<T> Drop for Region<T> {
    fn drop(&mut self) {
        self.driver.if_open(|state| state.memory.close_region(self.index));
    }
}

impl<T> fmt::Debug for Region<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes)", self.size())
    }
}
