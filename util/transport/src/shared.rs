//! Memory that another thread may use at any moment. It is copied, and never borrowed as a slice,
//! since a slice promises that its bytes stand still.

use std::marker::PhantomData;
use std::ptr;

/// Bytes to copy from. A copy that overlaps a change sees any mix of old and new bytes.
#[derive(Clone, Copy, Debug)]
pub struct SharedBytes<'a> {
    base: *const u8,
    len: usize,
    lifetime: PhantomData<&'a [u8]>,
}

impl<'a> From<&'a [u8]> for SharedBytes<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self { base: bytes.as_ptr(), len: bytes.len(), lifetime: PhantomData }
    }
}

impl SharedBytes<'_> {
    /// The `len` bytes at `base`.
    ///
    /// # Safety
    /// They are readable for the whole lifetime, in which no `&mut` to them exists.
    #[inline(always)]
    pub unsafe fn new(base: *const u8, len: usize) -> Self {
        Self { base, len, lifetime: PhantomData }
    }

    /// How many there are.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Their address, for a system call or a device.
    #[inline(always)]
    pub fn as_ptr(self) -> *const u8 {
        self.base
    }

    /// At most the first `len`.
    #[inline(always)]
    #[must_use]
    pub fn take(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    /// All but the first `len`.
    #[inline(always)]
    #[must_use]
    pub fn skip(self, len: usize) -> Self {
        let len = len.min(self.len);
        Self { base: self.base.wrapping_add(len), len: self.len - len, ..self }
    }

    /// Copies as many as fit to the start of `room`, and returns their number.
    #[inline(always)]
    pub fn copy_to(self, room: &mut [u8]) -> usize {
        let len = self.len.min(room.len());
        // SAFETY: the promise of `new`, which also keeps `room` apart from them.
        unsafe { ptr::copy_nonoverlapping(self.base, room.as_mut_ptr(), len) };
        len
    }

    /// Appends all of them to `bytes`.
    #[inline(always)]
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: as in `copy_to`, and the copy initialises the room that was just reserved.
        unsafe {
            ptr::copy_nonoverlapping(self.base, bytes.as_mut_ptr().add(bytes.len()), self.len);
            bytes.set_len(bytes.len() + self.len);
        }
    }
}

/// Room to copy to.
#[derive(Debug)]
pub struct SharedLanding<'a> {
    base: *mut u8,
    len: usize,
    lifetime: PhantomData<&'a mut [u8]>,
}

impl<'a> From<&'a mut [u8]> for SharedLanding<'a> {
    #[inline(always)]
    fn from(room: &'a mut [u8]) -> Self {
        Self { base: room.as_mut_ptr(), len: room.len(), lifetime: PhantomData }
    }
}

impl SharedLanding<'_> {
    /// The `len` bytes at `base`.
    ///
    /// # Safety
    /// They are writable for the whole lifetime, in which no `&[u8]` or `&mut` to them exists.
    #[inline(always)]
    pub unsafe fn new(base: *mut u8, len: usize) -> Self {
        Self { base, len, lifetime: PhantomData }
    }

    /// How many bytes it has room for.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has room for none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its address, for a system call or a device.
    #[inline(always)]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.base
    }

    /// At most its first `len` bytes.
    #[inline(always)]
    #[must_use]
    pub fn take(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    /// Copies as many of `bytes` as fit to its start, and returns their number.
    #[inline(always)]
    pub fn copy_from(&mut self, bytes: &[u8]) -> usize {
        let len = self.len.min(bytes.len());
        // SAFETY: the promise of `new`, which also keeps `bytes` apart from it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.base, len) };
        len
    }
}
