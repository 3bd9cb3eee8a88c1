//! Reading the provider's completion queue, and ending the operations that it names.

use weft_api::{Caps, Completion, CompletionQueue, Errno, Error, Failure, PeerId, Result, Shared};

use super::batch::{BATCH, Batch};
use super::operations::Operations;
use super::slots::{Phase, Role, SlotId};
use crate::raw::Parts;

/// One endpoint's completion queue. Every method takes that same endpoint's operations.
pub(super) struct Completions {
    queue: Shared<dyn CompletionQueue>,
    /// Empty between calls while any task sleeps.
    batch: Batch,
    reports_sources: bool,
}

impl Completions {
    pub(super) fn new(parts: &Parts) -> Self {
        Self {
            queue: Shared::new(parts.queue.clone()),
            batch: Batch::new(),
            reports_sources: parts.info.caps.contains(Caps::SOURCE),
        }
    }

    /// Whether the operation's completion is at the front of the batch.
    #[inline(always)]
    pub(super) fn is_next(&self, id: SlotId) -> bool {
        self.batch.is_next(id)
    }

    /// The completion of an operation that has succeeded, whose slot the caller now releases.
    #[inline(always)]
    pub(super) fn take_success(
        &mut self,
        operations: &mut Operations,
        id: SlotId,
    ) -> Option<Completion> {
        let slot = &mut operations[id];
        let completion = match self.batch.is_next(id) {
            true => self.batch.pop()?,
            false if slot.phase == Phase::Succeeded => slot.completion,
            false => return None,
        };
        slot.phase = Phase::Succeeded;
        Some(completion)
    }

    /// Reads the queue once. If `wanted` comes first, it keeps the batch and returns true. After an
    /// error the caller takes the failure.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        operations: &mut Operations,
        wanted: Option<SlotId>,
    ) -> Result<bool> {
        if self.reports_sources {
            self.read_with_sources(operations)?;
        } else if self.batch.fill(&*self.queue, &mut [])? {
            if wanted.is_some_and(|id| self.batch.is_next(id)) && !operations.has_sleepers() {
                return Ok(true);
            }
            self.flush(operations);
        }
        Ok(false)
    }

    #[inline(never)]
    fn read_with_sources(&mut self, operations: &mut Operations) -> Result<()> {
        let mut sources = [PeerId::ANY; BATCH];
        self.batch.fill(&*self.queue, &mut sources)?;
        for source in sources {
            if !self.end_next(operations, source) {
                break;
            }
        }
        Ok(())
    }

    /// Ends the operations of all that is left in the batch.
    #[inline(always)]
    pub(super) fn flush(&mut self, operations: &mut Operations) {
        while self.end_next(operations, PeerId::ANY) {}
    }

    /// Returns false if the batch is empty.
    #[inline(always)]
    fn end_next(&mut self, operations: &mut Operations, source: PeerId) -> bool {
        let Some(completion) = self.batch.pop() else { return false };
        // SAFETY: the completion is from the queue of these operations' endpoint.
        if let Some(id) = unsafe { operations.completed_by(&completion) } {
            operations.succeed(id, completion, source);
        }
        true
    }

    /// The next failure in the queue, with its operation, which the caller ends.
    pub(super) fn take_failure(&self, operations: &mut Operations) -> Option<(SlotId, Error)> {
        let Failure { completion, error, overflow, .. } = self.queue.read_failure()?;
        // SAFETY: as in `end_next`.
        let id = unsafe { operations.completed_by(&completion) }?;
        let slot = &mut operations[id];
        if slot.role == Role::Receive {
            slot.buffer.set_received(completion.len);
        }
        if error.errno() != Errno::ETRUNC {
            return Some((id, error));
        }
        let (len, capacity) = (completion.len.saturating_add(overflow), slot.buffer.capacity());
        let reason = format!("a message of {len} bytes does not fit a buffer of {capacity}");
        Some((id, Errno::ETRUNC.because(reason)))
    }
}
