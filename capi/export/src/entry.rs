//! The way in from C: a panic becomes an error, and an error a log line and a code.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{MutexGuard, PoisonError};

use weft_api::{Error, stack};

use crate::prelude::*;

/// What a C function returns.
pub trait Status {
    /// Its way to report an error.
    fn failure(errno: Errno) -> Self;
}

/// A success that a C function can return as `R`.
pub trait Answer<R> {
    /// The C value.
    fn into_c(self) -> R;
}

macro_rules! signed {
    ($($type:ty)*) => {$(
        impl Status for $type {
            fn failure(errno: Errno) -> Self {
                -errno.raw() as Self
            }
        }

        impl Answer<$type> for () {
            #[inline(always)]
            fn into_c(self) -> $type {
                0
            }
        }

        impl Answer<$type> for usize {
            fn into_c(self) -> $type {
                self.try_into().unwrap_or(<$type>::MAX)
            }
        }
    )*};
}

signed!(c_int isize);

impl<R: Status> Answer<R> for R {
    #[inline(always)]
    fn into_c(self) -> R {
        self
    }
}

/// A counter's value: there is no way to report an error but the log.
impl Status for u64 {
    fn failure(_: Errno) -> Self {
        0
    }
}

impl Status for () {
    fn failure(_: Errno) {}
}

impl<T> Status for *const T {
    fn failure(_: Errno) -> Self {
        std::ptr::null()
    }
}

impl<T> Status for *mut T {
    fn failure(_: Errno) -> Self {
        std::ptr::null_mut()
    }
}

/// Runs the body of the C function `call`, on a stack of its own.
pub fn guard<R: Status, T: Answer<R>>(call: &'static str, body: impl FnOnce() -> Result<T>) -> R {
    stack::switched(|| guard_in_place(call, body))
}

/// The same on the caller's stack, for the data path.
#[inline(always)]
pub(crate) fn guard_in_place<R: Status, T: Answer<R>>(
    call: &'static str,
    body: impl FnOnce() -> Result<T>,
) -> R {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(answer)) => answer.into_c(),
        Ok(Err(error)) => R::failure(report(call, error)),
        Err(panic) => R::failure(report_panic(call, panic)),
    }
}

#[cold]
#[inline(never)]
fn report(call: &str, error: Error) -> Errno {
    match error.errno() {
        Errno::EAGAIN | Errno::EAVAIL | Errno::ETIMEDOUT => {}
        // Correct programs probe for these.
        Errno::ENOSYS
        | Errno::ENODATA
        | Errno::ENOPROTOOPT
        | Errno::EOPNOTSUPP
        | Errno::ETOOSMALL
        | Errno::ENOENT => tracing::info!("{call}: {error}"),
        _ => tracing::warn!("{call}: {error}"),
    }
    error.errno()
}

#[cold]
#[inline(never)]
fn report_panic(call: &str, panic: Box<dyn std::any::Any + Send>) -> Errno {
    // A call from a signal handler has found that it must not go on.
    if let Some(&errno) = panic.downcast_ref::<Errno>() {
        return errno;
    }
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
    tracing::error!("{call} hit a bug in Weft: {text}");
    Errno::EOTHER
}

/// A table of operations with every slot filled. Each closure takes its slot's parameters, with
/// the types that `weft_abi` declares, and becomes a guarded C function.
macro_rules! table {
    ($table:ident $slots:tt) => { table!(guard, $table $slots) };
    (data path: $table:ident $slots:tt) => { table!(guard_in_place, $table $slots) };
    ($guard:ident, $table:ident { $($slot:ident: |$($parameter:ident),*| $body:expr),* $(,)? }) => {
        $table {
            size: size_of::<$table>(),
            $($slot: {
                #[allow(non_camel_case_types, clippy::too_many_arguments)]
                unsafe extern "C" fn $slot<$($parameter,)* R, T, F>(
                    $($parameter: $parameter),*
                ) -> R
                where
                    R: $crate::Status,
                    T: $crate::Answer<R>,
                    F: Fn($($parameter),*) -> weft_api::Result<T> + Copy,
                {
                    const { assert!(size_of::<F>() == 0) };
                    // SAFETY: the closure captures nothing, and `fill` was given one.
                    let body: F = unsafe { std::mem::zeroed() };
                    $crate::entry::$guard($table::$slot, move || body($($parameter),*))
                }

                /// The first argument only fixes the closure's parameter types.
                #[allow(non_camel_case_types, clippy::type_complexity)]
                const fn fill<$($parameter,)* R, T, F>(
                    _: Option<unsafe extern "C" fn($($parameter),*) -> R>,
                    _: F,
                ) -> Option<unsafe extern "C" fn($($parameter),*) -> R>
                where
                    R: $crate::Status,
                    T: $crate::Answer<R>,
                    F: Fn($($parameter),*) -> weft_api::Result<T> + Copy,
                {
                    Some($slot::<$($parameter,)* R, T, F>)
                }

                // SAFETY: a table of zeros has no size and no functions. The body runs on behalf
                // of a C caller, which keeps to the manual of this call.
                unsafe { fill(std::mem::zeroed::<$table>().$slot, |$($parameter),*| $body) }
            },)*
        }
    };
}

/// What a pointer that must not be null points to.
///
/// # Safety
/// The pointer is null, or valid for `'a`.
#[inline(always)]
pub unsafe fn required<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(|| missing(name))
}

/// The same for a result, which may be uninitialised and is only assigned to.
///
/// # Safety
/// The pointer is null, or valid for `'a`.
#[inline(always)]
pub unsafe fn required_mut<'a, T: Copy>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_mut() }.ok_or_else(|| missing(name))
}

/// An array, which may be null only if it is empty.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if first.is_null() {
        return if count == 0 { Ok(&[]) } else { Err(missing(name)) };
    }
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(too_long(name, count));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}

#[cold]
pub(crate) fn missing(name: &str) -> Error {
    Errno::EINVAL.because(format!("{name} is NULL"))
}

#[cold]
fn too_long(name: &str, count: usize) -> Error {
    Errno::EINVAL.because(format!("{name} cannot have {count} elements"))
}

pub(crate) fn lacks(reason: &str) -> Result<()> {
    Err(Errno::ENOSYS.because(reason))
}

/// Refuses flags that the call does not know.
pub fn no_flags(flags: u64) -> Result<()> {
    match flags {
        0 => Ok(()),
        _ => Err(Errno::EBADFLAGS.because(format!("the flags {flags:#x} are not supported here"))),
    }
}

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The answer of every XPU call.
pub(crate) fn no_xpu() -> Result<()> {
    lacks("FI_XPU is not offered")
}

/// fi_peer(3) gives this flag's refusal a code of its own, by which owners fall back.
pub(crate) fn no_peer(flags: u64) -> Result<()> {
    match flags & api::Caps::PEER.bits() {
        0 => Ok(()),
        _ => Err(Errno::EINVAL.because("objects cannot be opened with FI_PEER")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_code() {
        let status: c_int = guard("fi_test", || -> Result<()> { panic!("on purpose") });
        assert_eq!(status, -Errno::EOTHER.raw());
    }
}
