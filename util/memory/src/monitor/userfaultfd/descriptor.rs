//! The kernel's side of the monitor: a userfaultfd, and a test that it behaves as the monitor needs.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, ptr, thread};

use linux_raw_sys::general::{
    _UFFDIO_ZEROPAGE, UFFD_API, UFFD_EVENT_REMAP, UFFD_FEATURE_EVENT_REMAP,
    UFFD_FEATURE_EVENT_REMOVE, UFFD_FEATURE_EVENT_UNMAP, UFFD_FEATURE_PAGEFAULT_FLAG_WP,
    UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_WP, uffd_msg, uffdio_api, uffdio_continue,
    uffdio_range, uffdio_register,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER, UFFDIO_UNREGISTER};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mm::{self, MapFlags, ProtFlags, UserfaultfdFlags};
use weft_api::{Errno, Error, Result};

/// What the kernel says of some pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// They lie in one registered mapping, which is private and anonymous, or of huge pages that
    /// they do not line up with.
    Anonymous,
    /// They lie in one registered mapping of a file, which may be one of huge pages.
    File,
    /// They lie in several mappings, or in none that is registered.
    Unknown,
    /// Registered pages are changing somewhere, and the event has yet to be read.
    Changing,
}

pub struct Descriptor(OwnedFd);

fn kernel_range(pages: &Range<usize>) -> uffdio_range {
    uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}

impl Descriptor {
    pub fn open() -> Result<Self> {
        // An ordinary user may ask for user-mode faults only, which is no loss: we handle none.
        let user_mode_only = UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | user_mode_only;
        // SAFETY: the descriptor is never used to change memory.
        let descriptor = unsafe { mm::userfaultfd(flags) }
            .map_err(|error| Error::from(error).during("the userfaultfd system call"))?;
        let descriptor = Self(descriptor);

        let events =
            UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        let features = (events | UFFD_FEATURE_PAGEFAULT_FLAG_WP).into();
        let mut api = uffdio_api { api: UFFD_API.into(), features, ioctls: 0 };
        // SAFETY: this request takes a `uffdio_api`.
        let agreed = unsafe { descriptor.control(UFFDIO_API, &mut api) };
        let lacks = |what| Errno::EOPNOTSUPP.because(format!("this kernel's userfaultfd {what}"));
        if agreed.is_err() || api.features & features != features {
            return Err(lacks("has no write-protect mode"));
        }
        if !descriptor.answers_probes()? {
            return Err(lacks("cannot confirm a hit, as that of Linux 5.15 can"));
        }
        Ok(descriptor)
    }

    /// # Safety
    /// `A` must be the argument type of `request`.
    unsafe fn control<A>(&self, request: u32, argument: &mut A) -> io::Result<()> {
        // SAFETY: the caller's promise.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, &raw mut *argument) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Says whether some of the pages are huge ones, which alone have no zero page.
    pub fn register(&self, pages: &Range<usize>) -> io::Result<bool> {
        let mode = UFFDIO_REGISTER_MODE_WP.into();
        let mut request = uffdio_register { range: kernel_range(pages), mode, ioctls: 0 };
        // SAFETY: this request takes a `uffdio_register`.
        unsafe { self.control(UFFDIO_REGISTER, &mut request) }?;
        Ok(request.ioctls & 1 << _UFFDIO_ZEROPAGE == 0)
    }

    pub fn unregister(&self, pages: &Range<usize>) {
        // SAFETY: this request takes a `uffdio_range`. It fails only for pages that are gone.
        _ = unsafe { self.control(UFFDIO_UNREGISTER, &mut kernel_range(pages)) };
    }

    /// Asks to map the pages from their file's cache. The kernel looks their mapping up, and refuses
    /// an anonymous one before it touches a page table.
    pub fn probe(&self, pages: &Range<usize>) -> Probe {
        let mut request = uffdio_continue { range: kernel_range(pages), mode: 0, mapped: 0 };
        // SAFETY: this request takes a `uffdio_continue`. It does no more than a read of the pages.
        let answer = unsafe { self.control(UFFDIO_CONTINUE, &mut request) };
        match answer.err().and_then(|error| error.raw_os_error()) {
            _ if request.mapped > 0 => Probe::File,
            Some(libc::EINVAL) => Probe::Anonymous,
            Some(libc::EAGAIN) => Probe::Changing,
            Some(libc::EEXIST | libc::EFAULT) => Probe::File,
            _ => Probe::Unknown,
        }
    }

    /// Waits for an event. Gives whether there is one, or nothing if the descriptor was closed.
    pub fn wait(&self, timeout: Option<&Timespec>) -> Option<bool> {
        let mut readable = [PollFd::new(&self.0, PollFlags::IN)];
        match poll(&mut readable, timeout) {
            Ok(1) => (readable[0].revents() == PollFlags::IN).then_some(true),
            _ => Some(false),
        }
    }

    /// Takes an event if there is one, which lets its thread go on, and gives the ranges that changed.
    pub fn read(&self, mut changed: impl FnMut(u64, u64)) {
        let mut bytes = [0; size_of::<uffd_msg>()];
        if rustix::io::read(&self.0, &mut bytes) != Ok(bytes.len()) {
            return;
        }
        // SAFETY: the kernel wrote a whole message, whose event says which member is set; unmap
        // and remove events share one.
        unsafe {
            let uffd_msg { event, arg, .. } = bytes.as_ptr().cast::<uffd_msg>().read_unaligned();
            if u32::from(event) == UFFD_EVENT_REMAP {
                changed(arg.remap.from, arg.remap.len);
                // The pages stay registered, and so would pass for any that were there before.
                changed(arg.remap.to, arg.remap.len);
            } else {
                changed(arg.remove.start, arg.remove.end - arg.remove.start);
            }
        }
    }

    /// Distributions port the kernel's changes back, so its release says too little. Before 5.13 it
    /// knows no probe. Before 5.15 it has a flag for changes, which the first of several events clears.
    fn answers_probes(&self) -> Result<bool> {
        let (len, rights) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), 2 * len, rights, MapFlags::PRIVATE) }?;
        let [from, to] = [0, len].map(|offset| base.expose_provenance() + offset);
        let page = to..to + len;
        let mut answers = vec![self.probe(&page)];
        let outcome = self.register(&(from..page.end)).and_then(|_| {
            answers.push(self.probe(&page));
            // A move onto registered pages has several events. UCX's hook of `mremap` can lose `to`.
            let fixed = libc::c_long::from(libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
            // SAFETY: both pages are ours, and nothing refers to them.
            let mover = thread::Builder::new().spawn(move || unsafe {
                libc::syscall(libc::SYS_mremap, from, len, len, fixed, to);
            })?;
            while !mover.is_finished() {
                if self.wait(Some(&Timespec { tv_sec: 0, tv_nsec: 100_000 })) == Some(true) {
                    answers.push(self.probe(&page));
                    self.read(|_, _| ());
                }
            }
            _ = mover.join();
            Ok(())
        });
        self.unregister(&page);
        // SAFETY: the page is ours. The address of the other may be somebody else's by now.
        _ = unsafe { mm::munmap(to as _, len) };
        outcome?;
        use Probe::{Anonymous, Changing, Unknown};
        Ok(answers.starts_with(&[Unknown, Anonymous, Changing, Changing]))
    }
}
