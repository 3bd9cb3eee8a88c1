//! Memory that peers can reach, and the keys that they reach it with.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use weft_api::{Access, RemoteSegment, headroom};

use crate::driver::{Driver, Words};
use crate::{Caps, Endpoint, Errno, Local, Result};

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
        let (index, key, address) =
            endpoint.driver.with(|state| state.memory.expose(&words, len, access))?;
        let key = Key { key, address, len: len as u64 };
        Ok(Self { driver: Arc::clone(&endpoint.driver), index, words, key, level: PhantomData })
    }

    /// What a peer needs to reach the region.
    pub fn key(&self) -> Key {
        self.key
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.key.len as usize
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

/// Names a peer's [`Region`], from some offset to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    key: u64,
    address: u64,
    len: u64,
}

const KEY_FORMAT: u8 = 1;

impl Key {
    /// The same region, from `offset` bytes further on.
    #[inline]
    #[must_use]
    pub fn at(self, offset: usize) -> Self {
        let offset = (offset as u64).min(self.len);
        Self { address: self.address.wrapping_add(offset), len: self.len - offset, ..self }
    }

    /// The bytes from here to the region's end.
    pub fn size(self) -> usize {
        self.len as usize
    }

    /// The key in a form to send: a format number, and then libfabric's key, the remote address
    /// and the size as little-endian 64-bit words.
    pub fn to_bytes(self) -> Vec<u8> {
        let words = [self.key, self.address, self.len].map(u64::to_le_bytes);
        [&[KEY_FORMAT], words.as_flattened()].concat()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if let [KEY_FORMAT, words @ ..] = bytes
            && let (&[key, address, len], []) = words.as_chunks()
        {
            let [key, address, len] = [key, address, len].map(u64::from_le_bytes);
            return Ok(Self { key, address, len });
        }
        Err(Errno::EINVAL.because(format!("these {} bytes are not a key", bytes.len())).into())
    }

    /// The first `len` bytes, if the region has that many left.
    #[inline]
    pub(crate) fn segment(self, len: usize) -> (RemoteSegment, weft_api::Result<()>) {
        let fits = match self.len {
            left if len as u64 <= left => Ok(()),
            left => {
                Err(Errno::EINVAL.because(format!("{len} bytes exceed the region's last {left}")))
            }
        };
        (RemoteSegment { address: self.address, len, key: self.key }, fits)
    }
}
