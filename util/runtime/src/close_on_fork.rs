//! Descriptors that a forked child does not keep.
//!
//! A child that holds its parent's sockets hides the parent's death from its peers, and keeps its
//! addresses in use. Linux has no flag against that, so a fork handler swaps them for a dummy.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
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
        HANDLER.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(replace_in_child));
        });
        let number = fd.as_raw_fd() as usize;
        if let Some(word) = MARKS.get(number / 64) {
            WORDS_USED.fetch_max(number / 64 + 1, Relaxed);
            word.fetch_or(1 << (number % 64), Relaxed);
        }
        Self(fd)
    }
}

fn unmark(fd: RawFd) {
    let number = fd as usize;
    if let Some(word) = MARKS.get(number / 64) {
        word.fetch_and(!(1 << (number % 64)), Relaxed);
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        unmark(self.0.as_raw_fd());
    }
}

impl IntoRawFd for CloseOnFork {
    fn into_raw_fd(self) -> RawFd {
        let fd = std::mem::ManuallyDrop::new(self).0.as_raw_fd();
        unmark(fd);
        fd
    }
}

impl AsFd for CloseOnFork {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

extern "C" fn replace_in_child() {
    // The marks are cleared, since a child may close these numbers and reuse them for its own files.
    let words = MARKS[..WORDS_USED.load(Relaxed)].iter().map(|word| word.swap(0, Relaxed));
    let mut numbers = (0..).zip(words).flat_map(|(index, marks)| {
        (0..64).filter(move |bit| marks >> bit & 1 != 0).map(move |bit| index * 64 + bit)
    });
    let Some(first) = numbers.next() else { return };
    // SAFETY: a marked number belongs to a live `CloseOnFork`. The child has one thread, so each is
    // open again before its owner can run.
    unsafe {
        // Closing one first makes room in a full table.
        libc::close(first);
        let dummy = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for number in numbers.chain([first]) {
            libc::dup3(dummy, number, libc::O_CLOEXEC);
        }
        if dummy != first {
            libc::close(dummy);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_living_child_does_not_keep_the_socket_open() {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        let theirs = CloseOnFork::from(OwnedFd::from(theirs));
        // SAFETY: the child makes only async-signal-safe calls, and is the only process killed.
        unsafe {
            let child = libc::fork();
            assert!(child >= 0);
            if child == 0 {
                libc::sleep(20);
                libc::_exit(0);
            }
            drop(theirs);
            ours.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
            let read = ours.read(&mut [0]);
            libc::kill(child, libc::SIGKILL);
            libc::waitpid(child, std::ptr::null_mut(), 0);
            assert_eq!(read.unwrap(), 0);
        }
    }
}
