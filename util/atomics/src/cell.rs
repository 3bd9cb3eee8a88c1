//! Atomic read-modify-write of one element, whatever its size and alignment.

use std::slice;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use std::sync::{Mutex, PoisonError};

use portable_atomic::AtomicU128;

use crate::element::Element;

const STRIPES: usize = 64;

/// For elements that the processor cannot update in one step, chosen by address.
static LOCKS: [Mutex<()>; STRIPES] = [const { Mutex::new(()) }; STRIPES];

/// Replaces the element with what `change` makes of it, if anything, and returns the old value.
///
/// # Safety
/// `at` is valid for the element, and concurrent accesses to it are made through this function.
#[inline]
pub unsafe fn update<T: Element>(at: *mut u8, change: impl Fn(T) -> Option<T>) -> T {
    macro_rules! exchange {
        ($atomic:ty, $word:ty) => {{
            // SAFETY: the element is valid, and has this word's size and alignment.
            let cell = unsafe { <$atomic>::from_ptr(at.cast()) };
            let (Ok(old) | Err(old)) = cell.fetch_update(AcqRel, Acquire, |word| {
                let mut bytes = word.to_ne_bytes();
                change(T::load(&bytes))?.store(&mut bytes);
                Some(<$word>::from_ne_bytes(bytes))
            });
            return T::load(&old.to_ne_bytes());
        }};
    }
    if at.addr().is_multiple_of(T::SIZE) {
        match T::SIZE {
            1 => exchange!(AtomicU8, u8),
            2 => exchange!(AtomicU16, u16),
            4 => exchange!(AtomicU32, u32),
            8 => exchange!(AtomicU64, u64),
            16 => exchange!(AtomicU128, u128),
            _ => {}
        }
    }
    let lock = &LOCKS[at.addr() / T::SIZE % STRIPES];
    let _held = lock.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the element is valid, and everyone who reaches it holds this lock.
    let old = T::load(unsafe { slice::from_raw_parts(at, T::SIZE) });
    if let Some(new) = change(old) {
        // SAFETY: as above.
        new.store(unsafe { slice::from_raw_parts_mut(at, T::SIZE) });
    }
    old
}
