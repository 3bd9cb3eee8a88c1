//! Reading the provider's completion queue, and ending the operations that it names.

use weft_api::layer_options::REPORT_STRANGERS;
use weft_api::{
    Caps, Completion, CompletionQueue, Errno, Error, Failure, Flags, PeerId, Result, Shared,
};

use super::operations::Operations;
use super::peers::STRANGER;
use super::slots::{Phase, Role, SlotId};
use super::unread::{BATCH, Unread};
use crate::raw::Parts;

/// One endpoint's completion queue. Every method takes that same endpoint's operations.
pub(super) struct Completions {
    queue: Shared<dyn CompletionQueue>,
    /// Empty between calls while any task sleeps.
    unread: Unread,
    /// Whether entries take the slow path: they name sources, or a receive may be doomed.
    reads_slowly: bool,
    /// Whether a message from a sender that is no peer is an error, as the application has asked.
    refuses_strangers: bool,
}

/// What a read of the queue has found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Found {
    Nothing,
    Others,
    /// The operation that was wanted. It and all after it are left unread.
    Wanted,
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
        let caps = parts.info.caps;
        let mut completions = Self {
            queue: Shared::new(parts.queue.clone()),
            unread: Unread::new(),
            reads_slowly: caps.contains(Caps::SOURCE),
            refuses_strangers: caps.contains(Caps::SOURCE_ERR),
        };
        // The message of a dropped receive can go to one that names a peer only if its sender is known.
        if caps.contains(Caps::DIRECTED_RECV) {
            completions.learn_senders(parts);
        }
        completions
    }

    /// Whether the operation's completion is the first that is unread.
    #[inline(always)]
    pub(super) fn is_next(&self, id: SlotId) -> bool {
        self.unread.is_next(id)
    }

    /// The completion of an operation that has succeeded, whose slot the caller now releases.
    /// Nothing is left unread unless the receives are settled.
    #[inline(always)]
    pub(super) fn take_success(
        &mut self,
        operations: &mut Operations,
        id: SlotId,
        is_settled: impl FnOnce() -> bool,
    ) -> Option<Completion> {
        let slot = &mut operations[id];
        let completion = match self.unread.is_next(id) {
            true => self.unread.pop()?,
            false if slot.phase == Phase::Succeeded && slot.hold.is_none() && is_settled() => {
                slot.completion
            }
            false => return None,
        };
        slot.phase = Phase::Succeeded;
        Some(completion)
    }

    /// Reads the queue once. After an error the caller takes the failure.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        operations: &mut Operations,
        wanted: Option<SlotId>,
    ) -> Result<Found> {
        if self.reads_slowly {
            return self.read_slowly(operations);
        } else if !self.unread.fill(&*self.queue, &mut [])? {
            return Ok(Found::Nothing);
        } else if wanted.is_some_and(|id| self.unread.is_next(id)) && !operations.has_sleepers() {
            return Ok(Found::Wanted);
        }
        self.flush(operations);
        Ok(Found::Others)
    }

    #[inline(never)]
    fn read_slowly(&mut self, operations: &mut Operations) -> Result<Found> {
        let mut sources = [PeerId::ANY; BATCH];
        if !self.unread.fill(&*self.queue, &mut sources)? {
            return Ok(Found::Nothing);
        }
        for source in sources {
            let Some(completion) = self.unread.pop() else { break };
            // SAFETY: the completion is from the queue of these operations' endpoint.
            if let Some(id) = unsafe { operations.completed_by(&completion) } {
                operations.succeed_unless_doomed(id, completion, source);
            }
        }
        Ok(Found::Others)
    }

    /// From now on entries name their sources, and strangers by their addresses. Nothing is unread.
    pub(super) fn learn_senders(&mut self, parts: &Parts) {
        // A vendor's provider does so only if the query has asked for `Caps::SOURCE_ERR`.
        self.reads_slowly |= parts.endpoint.set_option(REPORT_STRANGERS, 1).is_ok();
    }

    /// The same, and a stranger's message is no error.
    pub(super) fn welcome_strangers(&mut self, parts: &Parts) {
        self.learn_senders(parts);
        self.refuses_strangers = false;
    }

    /// From now on, operations may be [doomed](Operations::doom). Nothing is unread.
    pub(super) fn allow_doom(&mut self) {
        self.reads_slowly = true;
    }

    /// Ends the operations of all that is unread.
    #[inline(always)]
    pub(super) fn flush(&mut self, operations: &mut Operations) {
        while let Some(completion) = self.unread.pop() {
            // SAFETY: the completion is from the queue of these operations' endpoint.
            if let Some(id) = unsafe { operations.completed_by(&completion) } {
                operations.succeed(id, completion, PeerId::ANY);
            }
        }
    }

    /// Takes the next failure in the queue, and returns it if the caller is to act on it.
    pub(super) fn take_failure(&self, operations: &mut Operations) -> Option<Failed> {
        let Failure { completion, error, overflow, source, data, .. } =
            self.queue.read_failure()?;
        // SAFETY: as in `flush`.
        let Some(id) = (unsafe { operations.completed_by(&completion) }) else {
            return match completion.flags.contains(Flags::RECV) {
                true => Some(Failed::Incoming(source, error)),
                false => (source != PeerId::ANY).then_some(Failed::Outgoing(source, error)),
            };
        };
        let slot = &mut operations[id];
        match error.errno() {
            _ if slot.role != Role::Receive => return Some(Failed::Operation(id, error)),
            Errno::EADDRNOTAVAIL => {
                slot.stranger = Some(data.into());
                match self.refuses_strangers {
                    true => operations.fail_with_message(id, error, (completion, STRANGER)),
                    false => operations.succeed_unless_doomed(id, completion, STRANGER),
                }
            }
            Errno::ETRUNC => {
                let error =
                    truncation(completion.len.saturating_add(overflow), slot.buffer.capacity());
                operations.fail_with_message(id, error, (completion, source));
            }
            _ => {
                slot.buffer.set_received(completion.len);
                return Some(Failed::Operation(id, error));
            }
        }
        None
    }
}

pub(super) fn truncation(len: usize, capacity: usize) -> Error {
    Errno::ETRUNC.because(format!("a message of {len} bytes does not fit a buffer of {capacity}"))
}
