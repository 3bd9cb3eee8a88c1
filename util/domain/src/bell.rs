//! Waking those who sleep on a queue or counter. With no sleeper, ringing is one comparison.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, Timespec, eventfd, poll};
use weft_api::{Error, Result};

use crate::CloseOnFork;

/// A descriptor that is readable from `raise` until `lower`.
#[derive(Debug)]
pub struct Wakeup(CloseOnFork);

impl Wakeup {
    pub fn new() -> Result<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        fd.map(|fd| Self(fd.into()))
            .map_err(|error| Error::from(error).during("opening an eventfd"))
    }

    pub fn raise(&self) {
        // Fails only when the count is full, and it is readable then.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn lower(&self) {
        // Fails only when it is already low.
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

/// The sleepers of one object. Each has a wakeup of its own, or one could lower another's.
#[derive(Debug, Default)]
pub struct Bell {
    armed: Vec<Arc<Wakeup>>,
    spare: Vec<Arc<Wakeup>>,
}

impl Bell {
    #[inline]
    pub fn ring(&mut self) {
        if self.has_sleepers() {
            self.wake_all();
        }
    }

    #[cold]
    fn wake_all(&mut self) {
        self.armed.drain(..).for_each(|wakeup| wakeup.raise());
    }

    #[inline]
    pub fn has_sleepers(&self) -> bool {
        !self.armed.is_empty()
    }

    /// Arms a wakeup that the application sleeps on by itself.
    pub fn arm(&mut self, wakeup: &Arc<Wakeup>) {
        if !self.armed.iter().any(|armed| Arc::ptr_eq(armed, wakeup)) {
            wakeup.lower();
            self.armed.push(wakeup.clone());
        }
    }

    /// Lends an armed wakeup for one sleep.
    pub fn lend(&mut self) -> Result<Arc<Wakeup>> {
        let wakeup = self.spare.pop().map_or_else(|| Wakeup::new().map(Arc::new), Ok)?;
        self.armed.push(wakeup.clone());
        Ok(wakeup)
    }

    pub fn take_back(&mut self, wakeup: Arc<Wakeup>) {
        match self.armed.iter().position(|armed| Arc::ptr_eq(armed, &wakeup)) {
            Some(index) => drop(self.armed.swap_remove(index)),
            None => wakeup.lower(),
        }
        self.spare.push(wakeup);
    }
}
