//! Loading 16 bytes from memory that may be read-only.
//!
//! Without `FEAT_LSE2`, as on Graviton 2 and Ampere Altra, the only atomic load of that size also
//! stores, and so faults there.

use std::arch::is_aarch64_feature_detected;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use rustix::io::Errno;
use rustix::thread::futex::{self, Flags, WakeOp, WakeOpCmp};

/// The element's bytes, if an atomic load of them would fault.
///
/// # Safety
/// `at` is readable for 16 bytes.
pub unsafe fn load(at: *mut u8) -> Option<[u8; 16]> {
    if !at.addr().is_multiple_of(16) || is_aarch64_feature_detected!("lse2") {
        return None;
    }
    // SAFETY: the words are aligned and readable, and this process only loads them, relaxed.
    let (first, halves) =
        unsafe { (AtomicU32::from_ptr(at.cast()), &*at.cast::<[AtomicU64; 2]>()) };
    // The kernel adds zero atomically, and reports a fault instead of raising it.
    let (nobody, add, compare) = (AtomicU32::new(0), WakeOp::Add, WakeOpCmp::Eq);
    if futex::wake_op(&nobody, Flags::PRIVATE, 0, 0, first, add, compare, 0, 0) != Err(Errno::FAULT)
    {
        return None;
    }
    let look = || {
        let [low, high] = halves.each_ref().map(|half| u128::from(half.load(Relaxed)));
        fence(Acquire);
        (high << 64 | low).to_le_bytes()
    };
    // It can still change through another mapping.
    std::iter::repeat_with(|| [look(), look()]).find_map(|[a, b]| (a == b).then_some(a))
}
