//! Counts the instructions that store to a page.
//!
//! The page is read-only. A store faults; the handler makes the page writable and sets the trap
//! flag, and the trap that follows the store makes it read-only again.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::{mem, ptr};

use libc::{PROT_READ, PROT_WRITE, SIGSEGV, SIGTRAP};
use weft_api::Segment;

const SIZE: usize = 4096;
const TRAP_FLAG: i64 = 1 << 8;

static PAGE: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
static STORES: AtomicUsize = AtomicUsize::new(0);

/// The one such page of the process, with the handlers that it has replaced.
pub struct Page([(c_int, libc::sigaction); 2]);

impl Page {
    pub fn map() -> Self {
        // SAFETY: a new mapping, and handlers that make only system calls.
        unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let page = libc::mmap(ptr::null_mut(), SIZE, PROT_READ, flags, -1, 0);
            assert!(page != libc::MAP_FAILED && PAGE.swap(page, Relaxed).is_null());
            Self([SIGSEGV, SIGTRAP].map(|signal| {
                let (mut action, mut old): (libc::sigaction, _) = mem::zeroed();
                (action.sa_sigaction, action.sa_flags) = (step as *const () as _, libc::SA_SIGINFO);
                assert_eq!(libc::sigaction(signal, &action, &mut old), 0);
                (signal, old)
            }))
        }
    }

    pub fn segment(&self) -> Segment {
        Segment { base: PAGE.load(Relaxed).cast(), len: SIZE }
    }

    /// The stores since the last call.
    pub fn take_stores(&self) -> usize {
        STORES.swap(0, Relaxed)
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: it undoes `map`.
        unsafe {
            self.0
                .iter()
                .for_each(|(signal, old)| _ = libc::sigaction(*signal, old, ptr::null_mut()));
            libc::munmap(PAGE.swap(ptr::null_mut(), Relaxed), SIZE);
        }
    }
}

unsafe extern "C" fn step(signal: c_int, info: &libc::siginfo_t, context: &mut libc::ucontext_t) {
    let (page, flags) =
        (PAGE.load(Relaxed), &mut context.uc_mcontext.gregs[libc::REG_EFL as usize]);
    // SAFETY: the page is ours, and `SIGSEGV` comes with an address.
    unsafe {
        if signal == SIGTRAP {
            *flags &= !TRAP_FLAG;
            libc::mprotect(page, SIZE, PROT_READ);
        } else if info.si_addr().addr().wrapping_sub(page.addr()) < SIZE {
            STORES.fetch_add(1, Relaxed);
            *flags |= TRAP_FLAG;
            libc::mprotect(page, SIZE, PROT_READ | PROT_WRITE);
        } else {
            // Another test's fault, which now ends the process as usual.
            libc::signal(SIGSEGV, libc::SIG_DFL);
        }
    }
}
