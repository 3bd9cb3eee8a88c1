//! Copies between a device's own memory and a peer's that it has mapped.

use std::sync::Arc;

use weft_api::{Result, Segment};

use super::importer::Mapping;
use crate::backend::{Direction, Placement};
use crate::pool::Copier;

/// A peer's buffer, as one of our devices reaches it. It stays mapped while this lives.
pub struct PeerMemory {
    pub(super) placement: Placement,
    pub(super) address: usize,
    pub(super) len: usize,
    /// Nothing if the peer is this process.
    pub(super) _mapping: Option<Arc<Mapping>>,
}

impl PeerMemory {
    /// Starts to fill a buffer of that device from the start of this one.
    ///
    /// # Safety
    /// The buffer stays writable until the copy has finished or is dropped.
    pub unsafe fn fetch(self, into: Segment) -> Result<Fetch> {
        // SAFETY: the caller's promise; the fetch holds the mapping.
        let copier = unsafe { self.start(0, into, false) }?;
        Ok(Fetch { running: Some((copier, self)), outcome: Ok(()) })
    }

    /// Copies a buffer of that device to `offset` of this one if it `writes`, or else from there.
    ///
    /// # Safety
    /// `local` is valid for that.
    pub unsafe fn copy(&self, offset: usize, local: Segment, writes: bool) -> Result<()> {
        // SAFETY: the caller's promise; the copy ends within this call.
        unsafe { self.start(offset, local, writes) }?.wait()
    }

    /// # Safety
    /// `local` is valid for the copy, and this lives, until the copy has ended.
    unsafe fn start(&self, offset: usize, local: Segment, writes: bool) -> Result<Copier> {
        assert!(offset <= self.len && local.len <= self.len - offset);
        let (ours, theirs) = (local.base as usize, self.address + offset);
        let (to, from) = if writes { (theirs, ours) } else { (ours, theirs) };
        let mut copier = Copier::borrow(self.placement)?;
        // SAFETY: the caller vouches for our side, and theirs lies within the allocation.
        unsafe { copier.start(to, from, local.len, Direction::BetweenDevices) }?;
        Ok(copier)
    }
}

/// A copy. Dropping it waits for its end.
pub struct Fetch {
    /// Until it has ended.
    running: Option<(Copier, PeerMemory)>,
    outcome: Result<()>,
}

impl Fetch {
    /// How it ended, once it has.
    pub fn outcome(&mut self) -> Option<Result<()>> {
        if let Some((copier, _)) = &mut self.running {
            self.outcome = copier.poll().map(|ended| ended.then_some(())).transpose()?;
            self.running = None;
        }
        Some(self.outcome.clone())
    }

    /// Returns when it has ended.
    pub fn wait(&mut self) {
        while self.outcome().is_none() {
            std::hint::spin_loop();
        }
    }
}
