//! The default monitor: the kernel reports unmapped, moved and discarded pages.
//!
//! Pages are registered in write-protect mode and never protected, so no page fault ever comes to
//! us. A thread that unmaps watched pages waits in the kernel until our reader has taken the
//! event; the reader therefore never locks and never allocates.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::{fs, io, thread};

use linux_raw_sys::general::{
    _UFFDIO_ZEROPAGE, UFFD_API, UFFD_EVENT_REMAP, UFFD_FEATURE_EVENT_REMAP,
    UFFD_FEATURE_EVENT_REMOVE, UFFD_FEATURE_EVENT_UNMAP, UFFD_FEATURE_PAGEFAULT_FLAG_WP,
    UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_WP, uffd_msg, uffdio_api, uffdio_range,
    uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mm::UserfaultfdFlags;
use weft_api::{Errno, Error, Result};

use super::Monitor;
use super::coverage::Coverage;
use crate::{invalidate, lock};

/// The first kernel that counts the changes under way. Earlier ones have a flag, which the first of
/// two changes clears, so that [`Monitor::vouches_for`] would miss the second.
const OLDEST_KERNEL: [u32; 2] = [5, 15];

/// A forked child inherits the descriptor, but it goes on describing the parent's memory.
static IS_INHERITED: AtomicBool = AtomicBool::new(false);

/// Odd while the reader may hold events that it has not reported. The unmapping thread runs on
/// as soon as its event is read, so this is raised before reading.
static READS: AtomicU64 = AtomicU64::new(0);

/// Returns once every event that the reader has taken is reported.
#[inline]
pub(crate) fn settle() {
    let seen = READS.load(SeqCst);
    while seen % 2 == 1 && READS.load(SeqCst) == seen {
        thread::yield_now();
    }
}

struct Userfaultfd {
    descriptor: OwnedFd,
    watched: Mutex<Coverage>,
}

pub(super) fn start() -> Result<&'static dyn Monitor> {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    if is_too_old(&release) {
        return Err(
            Errno::EOPNOTSUPP.because(format!("userfaultfd needs Linux 5.15, not {release}"))
        );
    }
    // An ordinary user may ask for user-mode faults only, which is no loss: we handle none.
    let user_mode_only = UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | user_mode_only;
    // SAFETY: the descriptor is never used to change memory.
    let descriptor = unsafe { rustix::mm::userfaultfd(flags) }
        .map_err(|error| Error::from(error).during("the userfaultfd system call"))?;
    let monitor = Userfaultfd { descriptor, watched: Mutex::default() };

    let events = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
    let features = (events | UFFD_FEATURE_PAGEFAULT_FLAG_WP).into();
    let mut api = uffdio_api { api: UFFD_API.into(), features, ioctls: 0 };
    // SAFETY: this request takes a `uffdio_api`.
    let agreed = unsafe { monitor.control(UFFDIO_API, &mut api) };
    if agreed.is_err() || api.features & features != features {
        return Err(
            Errno::EOPNOTSUPP.because("this kernel's userfaultfd has no write-protect mode")
        );
    }

    let monitor: &'static Userfaultfd = Box::leak(Box::new(monitor));
    // A thread allocates while it starts, so nothing is watched before it has.
    let (started, has_started) = mpsc::sync_channel(0);
    without_signals(|| {
        thread::Builder::new().name("weft-monitor".into()).spawn(move || {
            _ = started.send(());
            monitor.read_events();
        })
    })?;
    _ = has_started.recv();
    // SAFETY: the handler only stores to atomics.
    unsafe { libc::pthread_atfork(None, None, Some(forget_reader)) };
    Ok(monitor)
}

fn is_too_old(release: &str) -> bool {
    release.split(['.', '-', '+']).map_while(|part| part.parse::<u32>().ok()).lt(OLDEST_KERNEL)
}

/// Whether some of the pages are a System V segment, whose `shmdt` the kernel does not report.
fn hold_a_segment(pages: &Range<usize>) -> Result<bool> {
    let overlaps = |line: &str| {
        let mut ends = line.split(['-', ' ']).map_while(|end| usize::from_str_radix(end, 16).ok());
        ends.next() < Some(pages.end) && ends.next() > Some(pages.start)
    };
    let maps = fs::read("/proc/self/maps")?;
    Ok(String::from_utf8_lossy(&maps).lines().any(|line| line.contains(" /SYSV") && overlaps(line)))
}

/// A forked child has no reader, to report or to lower the flag.
extern "C" fn forget_reader() {
    IS_INHERITED.store(true, SeqCst);
    READS.store(0, SeqCst);
}

/// Threads inherit the signal mask, and the application's handlers must not run on ours.
fn without_signals<R>(spawn: impl FnOnce() -> R) -> R {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled by one call before the next reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        spawned
    }
}

fn kernel_range(pages: &Range<usize>) -> uffdio_range {
    uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}

impl Userfaultfd {
    /// # Safety
    /// `A` must be the argument type of `request`.
    unsafe fn control<A>(&self, request: u32, argument: &mut A) -> io::Result<()> {
        // SAFETY: the caller's promise.
        match unsafe { libc::ioctl(self.descriptor.as_raw_fd(), request as _, &raw mut *argument) }
        {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn read_events(&self) {
        let mut bytes = [0; size_of::<uffd_msg>()];
        loop {
            let mut readable = [PollFd::new(&self.descriptor, PollFlags::IN)];
            if poll(&mut readable, None).is_ok() && readable[0].revents() != PollFlags::IN {
                return;
            }
            READS.fetch_add(1, SeqCst);
            if rustix::io::read(&self.descriptor, &mut bytes) == Ok(bytes.len()) {
                // SAFETY: the kernel wrote a whole message, whose event says which member is set;
                // unmap and remove events share one.
                let (start, len) = unsafe {
                    let uffd_msg { event, arg, .. } =
                        bytes.as_ptr().cast::<uffd_msg>().read_unaligned();
                    match u32::from(event) {
                        UFFD_EVENT_REMAP => (arg.remap.from, arg.remap.len),
                        _ => (arg.remove.start, arg.remove.end - arg.remove.start),
                    }
                };
                invalidate(start as usize, len as usize);
            }
            READS.fetch_add(1, SeqCst);
        }
    }
}

impl Monitor for Userfaultfd {
    fn watch(&self, pages: Range<usize>) -> Result<()> {
        if IS_INHERITED.load(SeqCst) {
            return Err(Errno::EOPNOTSUPP.because("the monitor belongs to the parent process"));
        }
        let mode = UFFDIO_REGISTER_MODE_WP.into();
        let mut request = uffdio_register { range: kernel_range(&pages), mode, ioctls: 0 };
        let mut watched = lock(&self.watched);
        // Even covered pages are registered again: they may be a new mapping at an old address.
        // SAFETY: this request takes a `uffdio_register`.
        unsafe { self.control(UFFDIO_REGISTER, &mut request) }?;
        watched.add(pages.clone());
        drop(watched);
        // The kernel refuses a segment of ordinary pages itself. Only huge ones have no zero page.
        if request.ioctls & 1 << _UFFDIO_ZEROPAGE == 0 && hold_a_segment(&pages).unwrap_or(true) {
            self.unwatch(pages);
            return Err(Errno::EOPNOTSUPP.because("it may be a System V segment"));
        }
        Ok(())
    }

    fn unwatch(&self, pages: Range<usize>) {
        if IS_INHERITED.load(SeqCst) {
            return;
        }
        // Registration splits mappings, of which a process may have only so many.
        let mut watched = lock(&self.watched);
        for bare in watched.remove(pages) {
            // SAFETY: this request takes a `uffdio_range`. It fails only for pages that are gone.
            _ = unsafe { self.control(UFFDIO_UNREGISTER, &mut kernel_range(&bare)) };
        }
    }

    /// The kernel frees an address before it tells us, so another thread can be given it first.
    fn vouches_for(&self, _range: Range<usize>) -> bool {
        // The kernel answers EAGAIN from before it unmaps until the event is read, and otherwise
        // goes on to refuse the empty range.
        let mut nothing = uffdio_writeprotect { range: kernel_range(&(0..0)), mode: 0 };
        // SAFETY: this request takes a `uffdio_writeprotect`.
        let answer = unsafe { self.control(UFFDIO_WRITEPROTECT, &mut nothing) };
        answer.is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
            && !IS_INHERITED.load(SeqCst)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn kernels_that_do_not_count_changes_are_refused() {
        let old = ["4.18.0-553.el8_10.x86_64", "5.9.16", "5.11.0", "5.14.0-427.el9.x86_64", "odd"];
        let new = ["5.15.0-91-generic", "5.15-rc1", "6.1.0", "10.0.1"];
        assert!(old.into_iter().all(super::is_too_old) && !new.into_iter().any(super::is_too_old));
    }
}
