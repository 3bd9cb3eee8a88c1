//! A C object that we own, and calls through its tables.

use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::time::Duration;

use weft_abi::fid;
use weft_api::{Address, Errno, Error, Result};

/// Calls a slot of a table and checks its result. A slot that is `newer` than libfabric 1.0 may lie
/// past the end of the provider's table.
macro_rules! call {
    ($table:expr, newer $slot:ident($($argument:expr),* $(,)?)) => {{
        let table = $table;
        if table.is_null() || (&raw const (*table).$slot).addr() - table.addr() >= (*table).size {
            Err($crate::object::failed(stringify!($slot), weft_api::Errno::ENOSYS))
        } else {
            call!(table, $slot($($argument),*))
        }
    }};
    ($table:expr, $slot:ident($($argument:expr),* $(,)?)) => {{
        let table = $table;
        match if table.is_null() { None } else { (*table).$slot } {
            Some(function) => $crate::object::check(stringify!($slot), function($($argument),*) as isize),
            None => Err($crate::object::failed(stringify!($slot), weft_api::Errno::ENOSYS)),
        }
    }};
}

/// A count, or the error behind a negative result.
#[inline]
pub fn check(slot: &str, result: isize) -> Result<usize> {
    match usize::try_from(result).map_err(|_| Errno::from_raw(result as c_int)) {
        Ok(count) => Ok(count),
        Err(errno @ (Errno::EAGAIN | Errno::EAVAIL)) => Err(errno.into()),
        Err(errno) => Err(failed(slot, errno)),
    }
}

#[cold]
pub fn failed(slot: &str, errno: Errno) -> Error {
    Error::from(errno).during(format_args!("the plug-in's {slot}"))
}

/// An open object whose structure starts with a `fid`. Dropping it closes it.
pub struct Object<T>(NonNull<T>);

// SAFETY: whoever opens a domain promises to keep to the threading level that it was opened with.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// Takes the object that `open` writes to its argument.
    ///
    /// # Safety
    /// On success `open` has written null, or an open object that no one else will close.
    pub unsafe fn open(open: impl FnOnce(*mut *mut T) -> Result<usize>) -> Result<Self> {
        let mut object = null_mut();
        open(&mut object)?;
        // SAFETY: the caller's promise.
        unsafe { Self::adopt(object) }
    }

    /// # Safety
    /// `object` is null, or open and no one else will close it.
    pub unsafe fn adopt(object: *mut T) -> Result<Self> {
        NonNull::new(object)
            .map(Self)
            .ok_or_else(|| Errno::EOTHER.because("the plug-in gave no object"))
    }

    pub fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }

    /// Leaves the object open, for someone else to close.
    pub fn into_raw(self) -> *mut T {
        std::mem::ManuallyDrop::new(self).raw()
    }

    pub fn fid(&self) -> *mut fid {
        self.raw().cast()
    }

    /// # Safety
    /// `argument` is what the command expects.
    pub unsafe fn control<A>(&self, command: c_int, argument: *mut A) -> Result<()> {
        // SAFETY: the object is open; the rest is the caller's promise.
        unsafe { call!((*self.fid()).ops, control(self.fid(), command, argument.cast())) }.map(drop)
    }

    /// The caller keeps `other` open as long as this object is.
    pub fn bind<U>(&self, other: &Object<U>, flags: u64) -> Result<()> {
        // SAFETY: both objects are open.
        unsafe { call!((*self.fid()).ops, bind(self.fid(), other.fid(), flags)) }.map(drop)
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and is not used again.
        if let Err(error) = unsafe { call!((*self.fid()).ops, close(self.fid())) } {
            tracing::warn!("an object stays open: {error}");
        }
    }
}

/// An address from a call that takes a buffer and its length, and reports the length needed.
pub fn fetch_address(fetch: impl Fn(*mut c_void, *mut usize) -> Result<usize>) -> Result<Address> {
    let mut bytes = vec![0u8; 256];
    loop {
        let mut len = bytes.len();
        let outcome = fetch(bytes.as_mut_ptr().cast(), &mut len);
        let cut_short = len > bytes.len();
        bytes.resize(len, 0);
        if !cut_short {
            return outcome.map(|_| bytes.into());
        }
    }
}

/// A copy of an address for a call that is not told its length: aligned, and followed by zeros.
pub fn padded(address: &[u8]) -> Vec<u64> {
    let mut words = vec![0; (address.len() / 8 + 1).max(32)];
    // SAFETY: the words are longer than the address.
    unsafe { address.as_ptr().copy_to(words.as_mut_ptr().cast(), address.len()) };
    words
}

/// A timeout in C's milliseconds, never shorter than asked.
pub fn milliseconds(timeout: Option<Duration>) -> c_int {
    timeout.map_or(-1, |time| time.as_micros().div_ceil(1000).try_into().unwrap_or(c_int::MAX))
}
