//! Reading the provider's completion queue, and ending the operations that it names.

use weft_api::{
    Caps, Completion, CompletionQueue, Errno, Error, Failure, Flags, PeerId, Result, Shared,
};

use super::batch::{BATCH, Batch};
use super::operations::Operations;
use super::slots::{Phase, Role, SlotId};
use crate::raw::Parts;

/// One endpoint's completion queue. Every method takes that same endpoint's operations.
pub(super) struct Completions {
    queue: Shared<dyn CompletionQueue>,
    /// Empty between calls while any task sleeps.
    batch: Batch,
    /// Whether entries take the slow path: they name sources, or a receive may be doomed.
    reads_slowly: bool,
}

/// What a failure in the queue is about.
pub(super) enum Failed {
    Operation(SlotId, Error),
    /// Messages from this peer, or from one that has no name, were lost with a link.
    Incoming(PeerId, Error),
    /// Messages to this peer were, after their sends had succeeded.
    Outgoing(PeerId, Error),
}

impl Completions {
    pub(super) fn new(parts: &Parts) -> Self {
        Self {
            queue: Shared::new(parts.queue.clone()),
            batch: Batch::new(),
            reads_slowly: parts.info.caps.contains(Caps::SOURCE),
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
        if self.reads_slowly {
            self.read_slowly(operations)?;
        } else if self.batch.fill(&*self.queue, &mut [])? {
            if wanted.is_some_and(|id| self.batch.is_next(id)) && !operations.has_sleepers() {
                return Ok(true);
            }
            self.flush(operations);
        }
        Ok(false)
    }

    #[inline(never)]
    fn read_slowly(&mut self, operations: &mut Operations) -> Result<()> {
        let mut sources = [PeerId::ANY; BATCH];
        self.batch.fill(&*self.queue, &mut sources)?;
        for source in sources {
            let Some(completion) = self.batch.pop() else { break };
            // SAFETY: the completion is from the queue of these operations' endpoint.
            if let Some(id) = unsafe { operations.completed_by(&completion) } {
                operations.succeed_unless_doomed(id, completion, source);
            }
        }
        Ok(())
    }

    /// From now on, operations may be [doomed](Operations::doom). The batch is empty.
    pub(super) fn allow_doom(&mut self) {
        self.reads_slowly = true;
    }

    /// Ends the operations of all that is left in the batch.
    #[inline(always)]
    pub(super) fn flush(&mut self, operations: &mut Operations) {
        while let Some(completion) = self.batch.pop() {
            // SAFETY: the completion is from the queue of these operations' endpoint.
            if let Some(id) = unsafe { operations.completed_by(&completion) } {
                operations.succeed(id, completion, PeerId::ANY);
            }
        }
    }

    /// The next failure in the queue, on which the caller acts.
    pub(super) fn take_failure(&self, operations: &mut Operations) -> Option<Failed> {
        let Failure { completion, error, overflow, source, .. } = self.queue.read_failure()?;
        // SAFETY: as in `flush`.
        let Some(id) = (unsafe { operations.completed_by(&completion) }) else {
            return match completion.flags.contains(Flags::RECV) {
                true => Some(Failed::Incoming(source, error)),
                false => (source != PeerId::ANY).then_some(Failed::Outgoing(source, error)),
            };
        };
        let slot = &mut operations[id];
        if slot.role == Role::Receive {
            slot.buffer.set_received(completion.len);
        }
        if error.errno() != Errno::ETRUNC {
            return Some(Failed::Operation(id, error));
        }
        let (len, capacity) = (completion.len.saturating_add(overflow), slot.buffer.capacity());
        let reason = format!("a message of {len} bytes does not fit a buffer of {capacity}");
        Some(Failed::Operation(id, Errno::ETRUNC.because(reason)))
    }
}
