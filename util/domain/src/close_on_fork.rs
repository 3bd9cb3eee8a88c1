//! Descriptors that a forked child does not keep.
//!
//! A child that holds its parent's sockets hides the parent's death from its peers, and keeps its
//! addresses in use. Linux has no flag against that, so a fork handler swaps them for a dummy.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// A bit for each descriptor below the kernel's default ceiling. The handler can take no lock.
static MARKS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

/// In a forked child the number stays open, but no longer refers to the parent's file.
#[derive(Debug)]
pub struct CloseOnFork(OwnedFd);

impl From<OwnedFd> for CloseOnFork {
    fn from(fd: OwnedFd) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only async-signal-safe calls, and glibc drops it on `dlclose`.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(let_go)) });
        let number = fd.as_raw_fd() as usize;
        if let Some(word) = MARKS.get(number / 64) {
            WORDS_USED.fetch_max(number / 64 + 1, Relaxed);
            word.fetch_or(1 << (number % 64), Relaxed);
        }
        Self(fd)
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        let number = self.0.as_raw_fd() as usize;
        if let Some(word) = MARKS.get(number / 64) {
            word.fetch_and(!(1 << (number % 64)), Relaxed);
        }
    }
}

impl AsFd for CloseOnFork {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

extern "C" fn let_go() {
    let Ok(dummy) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) else { return };
    for (index, word) in MARKS[..WORDS_USED.load(Relaxed)].iter().enumerate() {
        // A child that closes all descriptors may use these numbers for its own files.
        let marks = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| marks >> bit & 1 != 0) {
            // SAFETY: a marked number belongs to a live `CloseOnFork`, for which it stays open.
            unsafe { libc::dup3(dummy.as_raw_fd(), index as i32 * 64 + bit, libc::O_CLOEXEC) };
        }
    }
}
