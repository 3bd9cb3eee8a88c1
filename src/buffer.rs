//! The memory that operations own while they run.

use std::fmt;
use std::ops::{Deref, DerefMut};

use weft_api::Segment;

use crate::driver::BufferRegistration;

/// Bytes to send, or room to receive.
///
/// A buffer has a length and a capacity, and all of its capacity is initialised. A send or a write
/// transfers its length and a read fills it; a receive may fill its capacity, and sets the length.
///
/// Where a provider needs local memory registered, that happens on the buffer's first use with an
/// endpoint and lasts until it is used with another, so reuse buffers.
#[derive(Default)]
pub struct Buffer(Option<Box<Storage>>);

/// Behind one pointer, since every operation moves its buffer in and out.
#[derive(Default)]
struct Storage {
    /// Its length is the buffer's capacity. Unlike a `Box`, a `Vec` may move while a provider
    /// holds a pointer into it.
    bytes: Vec<u8>,
    len: usize,
    registration: Option<BufferRegistration>,
}

impl Buffer {
    /// A buffer of `len` zeros.
    pub fn zeroed(len: usize) -> Self {
        vec![0; len].into()
    }

    /// The longest message that it can receive.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.as_ref().map_or(0, |storage| storage.bytes.len())
    }

    /// Sets the length, growing the capacity if need be. Bytes within the old capacity keep their
    /// values, and the rest are zero.
    #[inline]
    pub fn resize(&mut self, len: usize) {
        let storage = self.0.get_or_insert_default();
        if len > storage.bytes.len() {
            storage.registration = None;
            storage.bytes.resize(len, 0);
        }
        storage.len = len;
    }

    /// Replaces the contents with a copy of `bytes`.
    #[inline]
    pub fn assign(&mut self, bytes: &[u8]) {
        self.resize(bytes.len());
        self.copy_from_slice(bytes);
    }

    /// The contents, without a copy.
    pub fn into_vec(self) -> Vec<u8> {
        let Storage { mut bytes, len, .. } = *self.0.unwrap_or_default();
        bytes.truncate(len);
        bytes
    }

    /// A provider's word for the length is not taken on trust.
    #[inline]
    pub(crate) fn set_received(&mut self, len: usize) {
        if let Some(storage) = &mut self.0 {
            storage.len = len.min(storage.bytes.len());
        }
    }

    #[inline]
    pub(crate) fn contents(&mut self) -> Segment {
        self.segment(|storage| storage.len)
    }

    #[inline]
    pub(crate) fn room(&mut self) -> Segment {
        self.segment(|storage| storage.bytes.len())
    }

    #[inline]
    fn segment(&mut self, len: impl FnOnce(&Storage) -> usize) -> Segment {
        match &mut self.0 {
            Some(storage) => Segment { len: len(storage), base: storage.bytes.as_mut_ptr() },
            None => Segment { base: std::ptr::dangling_mut(), len: 0 },
        }
    }

    pub(crate) fn registration(&self) -> Option<&BufferRegistration> {
        self.0.as_ref()?.registration.as_ref()
    }

    pub(crate) fn set_registration(&mut self, registration: BufferRegistration) {
        self.0.get_or_insert_default().registration = Some(registration);
    }
}

/// Takes the vector without a copy. Its length, not its capacity, becomes the buffer's capacity.
impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        Self(Some(Box::new(Storage { len: bytes.len(), bytes, registration: None })))
    }
}

impl From<&[u8]> for Buffer {
    fn from(bytes: &[u8]) -> Self {
        bytes.to_vec().into()
    }
}

impl<const N: usize> From<&[u8; N]> for Buffer {
    fn from(bytes: &[u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

impl<const N: usize> From<[u8; N]> for Buffer {
    fn from(bytes: [u8; N]) -> Self {
        bytes.as_slice().into()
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
        self.0.as_ref().map_or(&[], |storage| &storage.bytes[..storage.len])
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.as_mut().map_or(&mut [], |storage| &mut storage.bytes[..storage.len])
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len(), self.capacity())
    }
}
