//! What takes the local side's place on an endpoint that is not to use shared memory.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::{EventfdFlags, eventfd};
use weft_api::insight::{Load, Way};
use weft_api::{Address, Errno, Result};
use weft_transport::{LinkId, Sink, Transport, Written};

/// A transport without peers. Its descriptor is never readable.
pub struct Nowhere(OwnedFd);

impl Nowhere {
    pub fn new() -> Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC)?))
    }
}

impl Transport for Nowhere {
    fn address(&self) -> Address {
        Address::default()
    }

    fn eager_limit(&self) -> usize {
        usize::MAX
    }

    fn connect(&mut self, _peer: &[u8]) -> Result<LinkId> {
        Err(Errno::EHOSTUNREACH.because("shared memory is not permitted"))
    }

    fn is_listening(&self, _peer: &[u8]) -> Option<bool> {
        Some(false)
    }

    fn close(&mut self, _link: LinkId) {}

    fn write(&mut self, _link: LinkId, _head: &[u8], _body: &[u8], _more: bool) -> Written {
        Written::default()
    }

    fn progress(&mut self, _sink: &mut dyn Sink) {}

    fn upkeep(&mut self, _now: Instant, _sink: &mut dyn Sink) {}

    fn deadline(&self) -> Option<Instant> {
        None
    }

    fn drained(&self) -> bool {
        true
    }

    fn arm(&mut self) -> bool {
        true
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    fn ways(&self, _load: Load) -> Vec<Way> {
        Vec::new()
    }
}
