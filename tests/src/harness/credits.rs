//! The flow control that a program needs under `FI_RM_DISABLED`, where a send that finds no receive
//! may end the connection. It bypasses the library, and serves jobs of two ranks.

use std::os::fd::OwnedFd;

use rustix::event::{EventfdFlags, eventfd};
use weft_api::{Errno, Result};

/// Counts the receives that one rank has posted and no send has used.
pub struct Credits(OwnedFd);

impl Credits {
    pub fn new() -> Self {
        let flags = EventfdFlags::SEMAPHORE | EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC;
        Self(eventfd(0, flags).unwrap())
    }

    pub fn grant(&self) {
        rustix::io::write(&self.0, &1_u64.to_ne_bytes()).unwrap();
    }

    /// Sends if there is a receive, and else gives `EAGAIN`.
    pub fn spend<T>(&self, send: impl FnOnce() -> Result<T>) -> Result<T> {
        rustix::io::read(&self.0, &mut [0; 8]).map_err(|_| Errno::EAGAIN)?;
        send().inspect_err(|_| self.grant())
    }
}
