//! The memory that operations own while they run.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytes::Bytes;
use weft_api::{Errno, Placement, Result, Segment};

use crate::Pool;
use crate::driver::BufferRegistration;
use crate::pool::Slice;

/// Bytes to send, or room to receive: a vector, a slice of a [`Pool`], or bytes that are shared.
///
/// A buffer has a length and a capacity, and all of its capacity is initialised. A send or a write
/// transfers its length and a read fills it; a receive may fill its capacity, and sets the length.
///
/// It takes a `Vec<u8>`, a `Box<[u8]>`, an `Arc<[u8]>` or [`Bytes`] without a copy. Shared bytes
/// never change: whatever writes to such a buffer gives it a copy of its own first.
///
/// A slice of device memory cannot be borrowed as bytes or grown, and panics at that. It has
/// [`len`](Self::len) and [`as_ptr`](Self::as_ptr).
///
/// Where a provider needs local memory registered, a pool is registered once. Any other buffer is
/// on its first use with an endpoint, which lasts until it is used with another, so reuse buffers.
#[derive(Default)]
pub struct Buffer(Option<Box<Storage>>);

/// Behind one pointer, since every operation moves its buffer in and out.
struct Storage {
    /// All of the capacity, which stays valid for as long as `owner` lives.
    room: Segment,
    len: usize,
    /// Whether the processor reaches it.
    is_on_host: bool,
    registration: Option<BufferRegistration>,
    owner: Owner,
}

/// The first two are the only handle on their memory.
enum Owner {
    /// Unlike a `Box`, a `Vec` may move while a provider holds a pointer into it.
    Vector(Vec<u8>),
    Slice(Slice),
    Bytes(Bytes),
    /// One of the first two, which several buffers read.
    Shared(Arc<Owner>),
}

impl Owner {
    fn slice(&self) -> Option<&Slice> {
        match self {
            Self::Slice(slice) => Some(slice),
            Self::Shared(owner) => owner.slice(),
            _ => None,
        }
    }

    #[inline]
    fn is_sole(&self) -> bool {
        matches!(self, Self::Vector(_) | Self::Slice(_))
    }

    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Vector(Vec::new()))
    }
}

impl Buffer {
    /// A buffer of `len` zeros.
    pub fn zeroed(len: usize) -> Self {
        vec![0; len].into()
    }

    #[inline]
    fn new(room: Segment, owner: Owner) -> Self {
        let is_on_host = owner.slice().is_none_or(|slice| slice.pool().placement().is_host());
        Self(Some(Box::new(Storage { room, len: room.len, is_on_host, registration: None, owner })))
    }

    pub(crate) fn of_slice(slice: Slice) -> Self {
        Self::new(slice.segment(), Owner::Slice(slice))
    }

    /// The length of its contents.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |storage| storage.len)
    }

    /// Whether that is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The longest message that it can receive.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.room().len
    }

    /// The address of its first byte, which may be on a device.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.room().base
    }

    /// The same, to write through.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        if self.is_shared() {
            self.unshare().unwrap_or_else(|error| panic!("{error}"));
        }
        self.room().base
    }

    /// Sets the length, growing the capacity if need be. Bytes within the old capacity keep their
    /// values, and the rest are zero. A slice that grows is copied out of its pool.
    #[inline]
    pub fn resize(&mut self, len: usize) {
        if len > self.capacity() {
            self.grow(len);
        }
        self.set_received(len);
    }

    fn grow(&mut self, len: usize) {
        self.set_received(usize::MAX);
        let mut bytes = std::mem::take(self).into_vec();
        bytes.resize(len, 0);
        *self = bytes.into();
    }

    /// Replaces the contents with a copy of `bytes`.
    #[inline]
    pub fn assign(&mut self, bytes: &[u8]) {
        self.resize(bytes.len());
        self.copy_from_slice(bytes);
    }

    /// The contents. Those of a vector are not copied.
    pub fn into_vec(mut self) -> Vec<u8> {
        match self.0.as_deref_mut() {
            Some(Storage { owner: Owner::Vector(bytes), len, .. }) => {
                bytes.truncate(*len);
                std::mem::take(bytes)
            }
            _ => self.to_vec(),
        }
    }

    /// Another buffer on the same memory, so that several operations can send it at once.
    /// The last one that is left can be written to without a copy.
    #[must_use]
    pub fn share(&mut self) -> Self {
        let Some(storage) = &mut self.0 else { return Self::default() };
        if storage.owner.is_sole() {
            storage.owner = Owner::Shared(storage.owner.take().into());
        }
        let owner = match &storage.owner {
            Owner::Bytes(bytes) => Owner::Bytes(bytes.clone()),
            Owner::Shared(owner) => Owner::Shared(Arc::clone(owner)),
            _ => unreachable!("it has just been shared"),
        };
        Self(Some(Box::new(Storage { registration: None, owner, ..**storage })))
    }

    /// Whether its memory must not be written to.
    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.0.as_ref().is_some_and(|storage| !storage.owner.is_sole())
    }

    /// Whether it is on the host, its own, and in no pool.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        self.0.as_ref().is_none_or(|storage| matches!(storage.owner, Owner::Vector(_)))
    }

    /// Gives it memory that it may write to. Returns what it has had, if that took a copy.
    #[cold]
    pub(crate) fn unshare(&mut self) -> Result<Self> {
        let Some(storage) = &mut self.0 else { return Ok(Self::default()) };
        if let Owner::Shared(shared) = &mut storage.owner
            && let Some(owner) = Arc::get_mut(shared)
        {
            // It may have been registered only for reading.
            (storage.owner, storage.registration) = (owner.take(), None);
        }
        if storage.owner.is_sole() {
            return Ok(Self::default());
        } else if !storage.is_on_host {
            return Err(Errno::EBUSY.because("device memory cannot be written while it is shared"));
        }
        let len = std::mem::replace(&mut storage.len, storage.room.len);
        let mut copy = Self::from(self.to_vec());
        copy.set_received(len);
        Ok(std::mem::replace(self, copy))
    }

    pub(crate) fn pool(&self) -> Option<&Pool> {
        self.0.as_ref()?.owner.slice().map(Slice::pool)
    }

    pub(crate) fn placement(&self) -> Placement {
        self.pool().map_or(Placement::HOST, Pool::placement)
    }

    /// A copy of the contents, wherever they live.
    pub(crate) fn copy_out(&self) -> Result<Vec<u8>> {
        if self.placement().is_host() {
            return Ok(self.to_vec());
        }
        let mut bytes = vec![0; self.len()];
        // SAFETY: the pool's maker has promised memory of that device.
        unsafe { weft_hmem::read(self.placement(), self.as_ptr(), &mut bytes) }.map(|()| bytes)
    }

    /// Takes as much of a message as fits, wherever it lives.
    pub(crate) fn copy_in(&mut self, message: &[u8]) -> Result<()> {
        assert!(!self.is_shared());
        self.set_received(message.len());
        let message = &message[..self.len()];
        if self.placement().is_host() {
            self.copy_from_slice(message);
            return Ok(());
        }
        // SAFETY: as in `copy_out`; it is this buffer's alone, and has that length.
        unsafe { weft_hmem::write(self.placement(), self.room().base, message) }
    }

    /// A provider's word for the length is not taken on trust.
    #[inline]
    pub(crate) fn set_received(&mut self, len: usize) {
        if let Some(storage) = &mut self.0 {
            storage.len = len.min(storage.room.len);
        }
    }

    /// It may be written to unless the buffer [is shared](Self::is_shared).
    #[inline]
    pub(crate) fn contents(&self) -> Segment {
        Segment { len: self.len(), ..self.room() }
    }

    /// The same for all of the capacity.
    #[inline]
    pub(crate) fn room(&self) -> Segment {
        let empty = Segment { base: std::ptr::dangling_mut(), len: 0 };
        self.0.as_ref().map_or(empty, |storage| storage.room)
    }

    #[inline]
    fn assert_on_host(&self) {
        let is_on_host = self.0.as_ref().is_none_or(|storage| storage.is_on_host);
        assert!(is_on_host, "device memory cannot be borrowed as bytes");
    }

    pub(crate) fn registration(&self) -> Option<&BufferRegistration> {
        self.0.as_ref()?.registration.as_ref()
    }

    /// The buffer has some capacity.
    pub(crate) fn set_registration(&mut self, registration: BufferRegistration) {
        self.0.as_mut().expect("it has been registered").registration = Some(registration);
    }
}

/// Takes the vector without a copy. Its length, not its capacity, becomes the buffer's capacity.
impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(mut bytes: Vec<u8>) -> Self {
        Self::new(Segment { len: bytes.len(), base: bytes.as_mut_ptr() }, Owner::Vector(bytes))
    }
}

impl From<Box<[u8]>> for Buffer {
    fn from(bytes: Box<[u8]>) -> Self {
        bytes.into_vec().into()
    }
}

impl From<Bytes> for Buffer {
    fn from(bytes: Bytes) -> Self {
        Self::new(Segment::from(&*bytes), Owner::Bytes(bytes))
    }
}

impl From<Arc<[u8]>> for Buffer {
    fn from(bytes: Arc<[u8]>) -> Self {
        Bytes::from_owner(bytes).into()
    }
}

/// Without a copy. A slice goes back to its pool with the last of the clones.
impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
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
        self.assert_on_host();
        // SAFETY: the owner keeps the bytes, and they change only through `&mut self`, or while an
        // operation or a lease has the buffer.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len()) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.assert_on_host();
        // SAFETY: as in `deref`, and `as_mut_ptr` leaves it the only handle on them.
        unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr(), self.len()) }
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
