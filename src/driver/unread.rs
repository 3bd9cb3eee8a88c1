//! Completions that have left the provider's queue but have not reached their slots.
//!
//! Operations are mostly waited for in the order in which they end. Each wait then takes its own
//! completion from here, and copies only what its caller uses.

use std::mem::MaybeUninit;
use std::ops::Range;

use weft_api::{Completion, CompletionQueue, PeerId, Result};

use super::slots::SlotId;

/// Completions taken from the queue in one call.
pub(super) const BATCH: usize = 64;

pub(super) struct Unread {
    /// Unlike a `Box`, it may move while `unread` points into it.
    room: Vec<MaybeUninit<Completion>>,
    unread: Range<*const Completion>,
}

// SAFETY: the pointers lead into memory that it owns.
unsafe impl Send for Unread {}

impl Unread {
    pub(super) fn new() -> Self {
        Self { room: vec![MaybeUninit::uninit(); BATCH], unread: Range::default() }
    }

    /// Reads the queue, and says whether it held anything. It must have been emptied.
    #[inline(always)]
    pub(super) fn fill(
        &mut self,
        queue: &dyn CompletionQueue,
        sources: &mut [PeerId],
    ) -> Result<bool> {
        assert!(self.next().is_none(), "a completion would be lost");
        let entries = queue.read(&mut self.room, sources)?;
        if !entries.is_empty() {
            self.unread = entries.as_ptr_range();
        }
        Ok(!entries.is_empty())
    }

    #[inline(always)]
    pub(super) fn is_next(&self, id: SlotId) -> bool {
        self.next().is_some_and(|completion| completion.context == id.context())
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Completion> {
        let completion = *self.next()?;
        self.unread.start = self.unread.start.wrapping_add(1);
        Some(completion)
    }

    #[inline(always)]
    fn next(&self) -> Option<&Completion> {
        // SAFETY: the queue wrote the range, and nothing touches `room` until it is empty.
        (self.unread.start != self.unread.end).then(|| unsafe { &*self.unread.start })
    }
}
