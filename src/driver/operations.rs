//! The life of each operation: its start, its end, and waking the task that waits for it.

use std::mem::{replace, take};
use std::ops::{Index, IndexMut};
use std::task::{Poll, Waker};

use weft_api::{Completion, Error, PeerId, Result, Token};

use super::slots::{Phase, Role, Slot, SlotId, Slots, Waiter};
use crate::Buffer;

/// An endpoint's operations, from their start until their outcome is taken.
#[derive(Default)]
pub(crate) struct Operations {
    slots: Slots,
    /// How many slots hold a waker.
    sleepers: usize,
    /// Wakers to wake once the endpoint's lock is free.
    to_wake: Vec<Waker>,
}

impl Operations {
    /// Whether an operation can begin without [`make_room`](Self::make_room).
    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.slots.has_free()
    }

    /// Checks that there is memory for one more operation.
    pub(super) fn make_room(&mut self) -> Result<()> {
        self.slots.make_room()
    }

    /// Records an operation that is about to be posted.
    #[inline(always)]
    pub(super) fn begin(&mut self, target: PeerId, role: Role, buffer: Buffer) -> SlotId {
        let id = self.slots.acquire();
        self.slots[id].begin(target, role, buffer);
        id
    }

    /// Records an operation that an event will end, under the slot's [`token`](SlotId::token).
    pub(super) fn begin_awaiting_event(&mut self) -> SlotId {
        let id = self.slots.acquire();
        self.slots[id].phase = Phase::AwaitingEvent;
        id
    }

    /// Records an operation that has failed before it could start.
    #[cold]
    pub(crate) fn refuse(&mut self, error: Error, buffer: Buffer) -> SlotId {
        if self.slots.make_room().is_err() {
            return self.slots.acquire_failed(error, buffer);
        }
        let id = self.slots.acquire();
        self.slots[id].buffer = buffer;
        self.fail(id, error);
        id
    }

    /// The operation that a completion ends, if it names one.
    ///
    /// # Safety
    /// The completion comes from the queue of the endpoint that these operations were posted to.
    #[inline(always)]
    pub(super) unsafe fn completed_by(&self, completion: &Completion) -> Option<SlotId> {
        // SAFETY: every context on that queue is zero or came from these slots.
        let id = unsafe { SlotId::of_context(completion.context) }?;
        assert!(self.slots[id].phase == Phase::Posted, "the provider completed an operation twice");
        Some(id)
    }

    #[inline(always)]
    pub(super) fn succeed(&mut self, id: SlotId, completion: Completion, source: PeerId) {
        let slot = &mut self.slots[id];
        (slot.completion, slot.source) = (completion, source);
        self.end(id, Phase::Succeeded);
    }

    /// Has an operation in flight end with this error, whatever the provider reports.
    pub(super) fn doom(&mut self, id: SlotId, error: Error) {
        self.slots[id].error = Some(error);
    }

    /// A doomed receive still keeps its message.
    pub(super) fn succeed_unless_doomed(
        &mut self,
        id: SlotId,
        completion: Completion,
        source: PeerId,
    ) {
        if self.slots[id].error.is_none() {
            return self.succeed(id, completion, source);
        }
        self.slots[id].buffer.set_received(completion.len);
        self.end(id, Phase::Failed);
    }

    #[cold]
    pub(super) fn fail(&mut self, id: SlotId, error: Error) {
        self.slots[id].error.get_or_insert(error);
        self.end(id, Phase::Failed);
    }

    /// Ends the operation that waits for an event about `token`, if one does.
    pub(super) fn end_by_event(&mut self, token: Token, error: Option<Error>, data: Vec<u8>) {
        let Some(id) = self.slots.awaiting_event(token) else { return };
        self.slots[id].buffer = data.into();
        match error {
            Some(error) => self.fail(id, error),
            None => self.end(id, Phase::Succeeded),
        }
    }

    #[inline(always)]
    fn end(&mut self, id: SlotId, phase: Phase) {
        let slot = &mut self.slots[id];
        slot.phase = phase;
        if !matches!(slot.waiter, Waiter::Handle) {
            self.notify_waiter(id);
        }
    }

    #[cold]
    fn notify_waiter(&mut self, id: SlotId) {
        if let Waiter::Nobody = self.set_waiter(id, Waiter::Handle) {
            self.discard(id);
        }
    }

    /// Frees the slot of an operation that has ended, and hands out its buffer.
    #[inline(always)]
    pub(crate) fn release(&mut self, id: SlotId) -> Buffer {
        self.slots.release(id)
    }

    /// Frees the slot of an operation that has failed, and hands out its error and its buffer.
    pub(crate) fn release_failed(&mut self, id: SlotId) -> (Error, Option<Buffer>) {
        let (error, buffer) = self.slots.release_with_error(id);
        (error.expect("the operation has failed"), buffer)
    }

    fn discard(&mut self, id: SlotId) {
        self.slots.release_with_error(id);
    }

    /// Frees the slot, now or when its operation ends. Returns whether it is still in flight.
    pub(super) fn abandon(&mut self, id: SlotId) -> bool {
        if self.slots[id].has_ended() {
            self.discard(id);
            return false;
        }
        self.set_waiter(id, Waiter::Nobody);
        true
    }

    /// Whether the operation has ended. If not, `waker` is queued to be woken when it does.
    pub(super) fn subscribe(&mut self, id: SlotId, waker: Waker) -> Poll<()> {
        let slot = &self.slots[id];
        if slot.has_ended() {
            return Poll::Ready(());
        }
        if !matches!(&slot.waiter, Waiter::Task(known) if known.will_wake(&waker)) {
            self.set_waiter(id, Waiter::Task(waker));
        }
        Poll::Pending
    }

    /// Returns the former waiter, or `Handle` in place of a task. That task's waker is queued and
    /// not dropped, since dropping it may drop operations, which takes the endpoint's lock.
    fn set_waiter(&mut self, id: SlotId, waiter: Waiter) -> Waiter {
        self.sleepers += usize::from(matches!(waiter, Waiter::Task(_)));
        match replace(&mut self.slots[id].waiter, waiter) {
            Waiter::Task(waker) => {
                self.sleepers -= 1;
                self.to_wake.push(waker);
                Waiter::Handle
            }
            former => former,
        }
    }

    /// Whether any task sleeps on an operation.
    #[inline(always)]
    pub(super) fn has_sleepers(&self) -> bool {
        self.sleepers > 0
    }

    #[inline]
    pub(super) fn take_wakers(&mut self) -> Vec<Waker> {
        take(&mut self.to_wake)
    }

    /// The operations that are posted or in the backlog.
    pub(super) fn in_flight(&self) -> impl Iterator<Item = (SlotId, &Slot)> {
        self.slots.in_flight()
    }
}

impl Index<SlotId> for Operations {
    type Output = Slot;

    #[inline(always)]
    fn index(&self, id: SlotId) -> &Slot {
        &self.slots[id]
    }
}

impl IndexMut<SlotId> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, id: SlotId) -> &mut Slot {
        &mut self.slots[id]
    }
}
