//! The memory that operations own while they run.

use std::fmt;
use std::ops::{Deref, DerefMut};

use weft_api::Segment;

use crate::driver::Lease;

/// Bytes to send, or room to receive.
///
/// A buffer has a length and a capacity, and all of its capacity is initialised. A send or a write
/// transfers its length and a read fills it; a receive may fill its capacity, and sets the length.
///
/// Where a provider needs local memory registered, that happens on the buffer's first use with an
/// endpoint and lasts until it is used with another, so reuse buffers.
#[derive(Default)]
pub struct Buffer {
    /// Its length is the buffer's capacity. Unlike a `Box`, a `Vec` may move while a provider
    /// holds a pointer into it.
    bytes: Vec<u8>,
    len: usize,
    pub(crate) lease: Option<Box<Lease>>,
}

impl Buffer {
    /// A buffer of `len` zeros.
    pub fn zeroed(len: usize) -> Self {
        vec![0; len].into()
    }

    /// The longest message that it can receive.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.bytes.len()
    }

    /// Sets the length, growing the capacity if need be. Bytes within the old capacity keep their
    /// values, and the rest are zero.
    #[inline]
    pub fn resize(&mut self, len: usize) {
        if len > self.capacity() {
            self.lease = None;
            self.bytes.resize(len, 0);
        }
        self.len = len;
    }

    /// Replaces the contents with a copy of `bytes`.
    #[inline]
    pub fn assign(&mut self, bytes: &[u8]) {
        self.resize(bytes.len());
        self.copy_from_slice(bytes);
    }

    /// The contents, without a copy.
    pub fn into_vec(mut self) -> Vec<u8> {
        self.bytes.truncate(self.len);
        self.bytes
    }

    /// A provider's word for the length is not taken on trust.
    #[inline]
    pub(crate) fn set_received(&mut self, len: usize) {
        self.len = len.min(self.capacity());
    }

    #[inline]
    pub(crate) fn contents(&mut self) -> Segment {
        Segment { base: self.bytes.as_mut_ptr(), len: self.len }
    }

    #[inline]
    pub(crate) fn room(&mut self) -> Segment {
        Segment { base: self.bytes.as_mut_ptr(), len: self.bytes.len() }
    }
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        Self { len: bytes.len(), bytes, lease: None }
    }
}

impl From<&[u8]> for Buffer {
    fn from(bytes: &[u8]) -> Self {
        bytes.to_vec().into()
    }
}

impl From<String> for Buffer {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<&str> for Buffer {
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len, self.capacity())
    }
}
