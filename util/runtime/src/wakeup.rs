//! Sleeping on descriptors, and waking a sleeper.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, Timespec, eventfd, poll};
use weft_api::{Error, Result};

use crate::CloseOnFork;

/// A descriptor that is readable from `raise` until `lower`.
#[derive(Debug)]
pub struct Wakeup(CloseOnFork);

impl Wakeup {
    /// One that is not readable yet.
    pub fn new() -> Result<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        fd.map(|fd| Self(fd.into()))
            .map_err(|error| Error::from(error).during("opening an eventfd"))
    }

    /// Makes it readable.
    pub fn raise(&self) {
        // Fails only when the count is full, and it is readable then.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable.
    pub fn lower(&self) {
        // Fails only when it is unreadable already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until a descriptor is ready, the deadline passes or a signal comes, which gives `EINTR`.
pub fn sleep_on(descriptors: &mut [PollFd<'_>], deadline: Option<Instant>) -> Result<()> {
    let timeout = deadline.and_then(|deadline| {
        Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok()
    });
    match poll(descriptors, timeout.as_ref()) {
        Err(signal @ rustix::io::Errno::INTR) => Err(signal.into()),
        // Every caller checks its condition again, so any other outcome will do.
        _ => Ok(()),
    }
}
