//! A page at a random address, by which an initiator knows that a process id is still its peer's.
//!
//! A copy takes one byte of it first, and the kernel ends a copy at its first fault. A process
//! that has been given the same id, or the program that the peer has become, has nothing there. A
//! check before the call would leave a gap, in which the initiator can be stopped for any time.

use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::rand::{GetRandomFlags, getrandom};
use weft_api::{Error, Result};

use super::process::Owner;

/// Addresses from this one to twice it lie far from programs, heaps and the kernel's own choices.
const LOWEST: usize = 1 << 45;

pub struct Canary {
    address: usize,
    owner: Owner,
}

impl Canary {
    pub fn new() -> Result<Self> {
        let map = || {
            let mut random = [0; 8];
            getrandom(&mut random, GetRandomFlags::empty())?;
            let wish = (LOWEST + usize::from_ne_bytes(random) % LOWEST) & !0xffff;
            let (wish, access) =
                (ptr::without_provenance_mut(wish), ProtFlags::READ | ProtFlags::WRITE);
            // SAFETY: the address is only a hint, so the kernel chooses an unused page.
            let page = unsafe { mm::mmap_anonymous(wish, 1, access, MapFlags::PRIVATE) }?;
            let canary = Self { address: page.expose_provenance(), owner: Owner::current() };
            // SAFETY: nothing in this process or a child of it uses the page.
            unsafe { mm::madvise(page, 1, Advice::LinuxDontFork) }?;
            Ok(canary)
        };
        map().map_err(|error: Error| error.during("mapping a page"))
    }

    pub fn address(&self) -> u64 {
        self.address as u64
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        if self.owner.is_current() {
            // SAFETY: the page is ours, and nothing in this process uses it.
            let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.address), 1) };
        }
    }
}
