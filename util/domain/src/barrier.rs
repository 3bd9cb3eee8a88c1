//! What the lock needs of the platform. The loom test swaps this module for a model.

pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::atomic::{Ordering, compiler_fence};
pub use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use weft_runtime::membarrier;
pub use weft_runtime::membarrier::heavy;

pub use crate::claims::Claim;

/// How many times in a row a thread takes the mutex, at least, before it gets the bias. Together
/// they cost about as much as revoking it.
pub const STREAK: u32 = 512;
/// How many steps of [`back_off`] only spin.
pub const SPINS: u32 = 200;
/// How many of them the service thread waits for one worker, which is about 0.4 ms.
pub const PATIENCE: u32 = SPINS + 5;

/// A bias that has lasted this long was worth the fence that ends it, which takes microseconds.
const WORTHWHILE: Duration = Duration::from_micros(200);

#[derive(Clone, Copy)]
pub struct Moment(Instant);

impl Moment {
    pub fn now() -> Self {
        Self(Instant::now())
    }

    pub fn is_long_ago(self) -> bool {
        self.0.elapsed() >= WORTHWHILE
    }
}

/// Whether a thread may get the bias. ThreadSanitizer cannot see the order that `membarrier` gives.
pub fn is_available() -> bool {
    !cfg!(thread_sanitizer) && membarrier::is_available()
}

/// A number that no other live thread has.
#[inline]
pub fn thread_id() -> usize {
    let descriptor: usize;
    // SAFETY: the ELF TLS ABI keeps the address of the thread's control block in its first word.
    // It is inline, since a call here would make every function that locks spill registers.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) descriptor, options(pure, nomem, nostack));
    }
    // SAFETY: that ABI keeps the same address in this register.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) descriptor, options(pure, nomem, nostack));
    }
    // SAFETY: no preconditions. The value is the address of a thread descriptor.
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    unsafe {
        descriptor = libc::pthread_self() as usize;
    }
    descriptor
}

/// Acts as a full fence towards a thread that calls [`heavy`], and emits no instruction.
#[inline]
pub fn light() {
    compiler_fence(Ordering::SeqCst);
}

/// Waits a little for another thread, which may need this core.
pub fn back_off(attempt: u32) {
    if attempt < SPINS {
        std::hint::spin_loop();
    } else {
        std::thread::sleep(Duration::from_micros(20));
    }
}
