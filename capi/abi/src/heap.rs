//! Values on the C heap, which the application may `free`, and borrowed C strings and arrays.

use std::alloc::{Layout, handle_alloc_error};
use std::borrow::Cow;
use std::ffi::{CStr, c_char};
use std::ptr;

/// Moves a value to the C heap.
pub fn boxed<T: Copy>(value: T) -> *mut T {
    array(&[value], 0)
}

/// Copies values to the C heap, and leaves `spare` zeroed elements after them.
pub fn array<T: Copy>(values: &[T], spare: usize) -> *mut T {
    // SAFETY: `calloc` has no precondition, and aligns for every C type.
    let copy = unsafe { libc::calloc((values.len() + spare).max(1), size_of::<T>()) }.cast::<T>();
    if copy.is_null() {
        handle_alloc_error(Layout::for_value(values));
    }
    // SAFETY: the new allocation has room for the values.
    unsafe { ptr::copy_nonoverlapping(values.as_ptr(), copy, values.len()) };
    copy
}

/// Copies bytes to the C heap; none give a null pointer. A zero byte follows, for `FI_ADDR_STR`.
pub fn bytes(bytes: &[u8]) -> *mut u8 {
    if bytes.is_empty() { ptr::null_mut() } else { array(bytes, 1) }
}

/// Copies text to the C heap; `None` gives a null pointer.
pub fn string(text: Option<&str>) -> *mut c_char {
    text.map_or(ptr::null_mut(), |text| array(text.as_bytes(), 1).cast())
}

/// `strdup`, for a string that may be null.
///
/// # Safety
/// `text` is null or a C string.
pub unsafe fn duplicate(text: *const c_char) -> *mut c_char {
    if text.is_null() {
        return ptr::null_mut();
    }
    // SAFETY: the caller's promise.
    array(unsafe { CStr::from_ptr(text) }.to_bytes(), 1).cast()
}

/// `free`.
///
/// # Safety
/// `pointer` is null, or from the C heap and not used again.
pub unsafe fn free<T>(pointer: *mut T) {
    // SAFETY: the caller's promise.
    unsafe { libc::free(pointer.cast()) }
}

/// A C string as text; `None` for a null pointer.
///
/// # Safety
/// `text` is null or a C string that lasts for `'a`.
pub unsafe fn text<'a>(text: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
}

/// A C array as a slice; empty for a null pointer.
///
/// # Safety
/// `first` is null or has `count` elements that last for `'a`.
#[inline]
pub unsafe fn slice<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if first.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

/// Reads a structure of which the caller has only the first `size` bytes; the rest is zero.
///
/// # Safety
/// `from` is null or readable for `size` bytes, which end between two fields.
pub unsafe fn prefix<T: Copy + Default>(from: *const T, size: usize) -> Option<T> {
    (!from.is_null()).then(|| {
        let mut whole = T::default();
        let size = size.min(size_of::<T>());
        // SAFETY: the caller's promise, and `whole` has at least that size.
        unsafe { ptr::copy_nonoverlapping(from.cast::<u8>(), (&raw mut whole).cast(), size) };
        whole
    })
}

/// Writes as much of `text` as fits into a C buffer, with its zero byte, as `snprintf` does.
///
/// # Safety
/// `buffer` is null or writable for `len` bytes.
pub unsafe fn print(text: &str, buffer: *mut c_char, len: usize) {
    if let (Some(room), false) = (len.checked_sub(1), buffer.is_null()) {
        let fits = text.len().min(room);
        // SAFETY: `fits + 1` is at most `len`.
        unsafe {
            ptr::copy(text.as_ptr(), buffer.cast(), fits);
            buffer.add(fits).write(0);
        }
    }
}
