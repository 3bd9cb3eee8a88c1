//! The life of each operation: its start, its end, and waking the task that waits for it.

use std::collections::VecDeque;
use std::mem::{replace, take};
use std::ops::{Index, IndexMut};
use std::task::{Poll, Waker};

use weft_api::{Completion, Error, PeerId, Result, Token};

use super::slots::{Phase, Remains, Role, Slot, SlotId, Slots, Waiter};
use crate::{Batch, Buffer};

/// An endpoint's operations, from their start until their outcome is taken.
#[derive(Default)]
pub(crate) struct Operations {
    slots: Slots,
    /// How many slots hold a waker, or are left to the reactor.
    sleepers: usize,
    /// The batches that have landed, and whose notifications are to be posted.
    landed: VecDeque<SlotId>,
    leftovers: Leftovers,
    is_locking: bool,
}

/// What runs the application's code, and so has to wait until the endpoint's lock is free: a task
/// may run as it is woken, and a buffer may have an owner of the application's.
#[derive(Default)]
pub(crate) struct Leftovers {
    wakers: Vec<Waker>,
    buffers: Vec<Buffer>,
}

impl Leftovers {
    pub(super) fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.buffers.is_empty()
    }

    #[inline]
    pub(crate) fn finish(self) {
        drop(self.buffers);
        self.wakers.into_iter().for_each(Waker::wake);
    }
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
        (self.slots[id].phase, self.slots[id].role) = (Phase::AwaitingEvent, Role::Transmit);
        id
    }

    /// Records an operation that has failed before it could start.
    #[cold]
    pub(crate) fn refuse(&mut self, error: Error, buffer: Buffer) -> SlotId {
        if self.slots.make_room().is_err() {
            return self.slots.acquire_failed(error, buffer);
        }
        let id = self.begin(PeerId::ANY, Role::Transmit, buffer);
        self.fail(id, error);
        id
    }

    /// The same for a batch.
    #[cold]
    pub(super) fn refuse_batch(&mut self, error: Error, mut batch: Batch) -> SlotId {
        let id = self.refuse(error, Buffer::default());
        match self.slots.is_shared(id) {
            true => batch.drain().for_each(|buffer| self.dispose(buffer)),
            false => self.slots[id].batch = batch,
        }
        id
    }

    /// Records a batch. Its start counts as a part, which the caller ends after all others have begun.
    pub(super) fn begin_batch(&mut self, target: PeerId, batch: Batch) -> SlotId {
        let id = self.begin(target, Role::Batch, Buffer::default());
        (self.slots[id].parts, self.slots[id].batch) = ((1, batch.notification), batch);
        id
    }

    /// Records the part of a batch at that place, unless there is no memory for it.
    #[inline]
    pub(super) fn begin_part(&mut self, batch: SlotId, place: usize) -> Option<SlotId> {
        if let Err(error) = self.slots.make_room() {
            self.slots[batch].error.get_or_insert(error);
            return None;
        }
        let whole = &mut self.slots[batch];
        whole.parts.0 += 1;
        let buffer = whole.batch.accesses.get_mut(place).map(|access| take(&mut access.buffer));
        let id = self.begin(self.slots[batch].target, Role::Transmit, buffer.unwrap_or_default());
        self.slots[id].waiter = Waiter::Batch(batch, place);
        Some(id)
    }

    pub(super) fn end_part(&mut self, batch: SlotId) {
        let Slot { parts: (left, notification), error, .. } = &mut self.slots[batch];
        *left -= 1;
        match (*left, notification, error) {
            (1.., ..) => {}
            (0, _, Some(_)) => self.end(batch, Phase::Failed),
            (0, None, None) => self.end(batch, Phase::Succeeded),
            (0, Some(_), None) => self.landed.push_back(batch),
        }
    }

    #[inline(always)]
    pub(super) fn has_landed_batch(&self) -> bool {
        !self.landed.is_empty()
    }

    /// A batch whose notification is due, with its tag. As at its start, the caller has a part to end.
    pub(super) fn take_landed_batch(&mut self) -> Option<(SlotId, u64)> {
        let id = self.landed.pop_front()?;
        let (_, tag) = replace(&mut self.slots[id].parts, (1, None));
        Some((id, tag.expect("it has a notification")))
    }

    pub(crate) fn take_batch(&mut self, id: SlotId) -> Batch {
        take(&mut self.slots[id].batch)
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
        match self.slots[id].error.clone() {
            None => self.succeed(id, completion, source),
            Some(loss) => self.fail_with_message(id, loss, (completion, source)),
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, id: SlotId, error: Error) {
        self.fail_with(id, error, false);
    }

    /// The same for a receive that has a message, or its start.
    #[cold]
    pub(super) fn fail_with_message(
        &mut self,
        id: SlotId,
        error: Error,
        message: (Completion, PeerId),
    ) {
        let slot = &mut self.slots[id];
        (slot.completion, slot.source) = message;
        slot.buffer.set_received(slot.completion.len);
        self.fail_with(id, error, true);
    }

    fn fail_with(&mut self, id: SlotId, error: Error, has_message: bool) {
        let slot = &mut self.slots[id];
        slot.remains = Remains { has_message, has_loss: slot.error.is_some() };
        slot.error.get_or_insert(error);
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

    #[inline(never)]
    fn notify_waiter(&mut self, id: SlotId) {
        match self.set_waiter(id, Waiter::Handle) {
            Waiter::Nobody | Waiter::Reactor => self.discard(id),
            Waiter::Batch(batch, place) => {
                let (error, buffer) = self.slots.release_with_error(id);
                let whole = &mut self.slots[batch];
                whole.error = whole.error.take().or(error);
                if let Some(access) = whole.batch.accesses.get_mut(place) {
                    access.buffer = buffer.unwrap_or_default();
                }
                self.end_part(batch);
            }
            Waiter::Handle | Waiter::Task(_) => {}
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

    /// Frees the slot of an operation that has ended, with all that it holds.
    pub(super) fn discard(&mut self, id: SlotId) {
        let (mut batch, (_, buffer)) = (self.take_batch(id), self.slots.release_with_error(id));
        batch.drain().chain(buffer).for_each(|buffer| self.dispose(buffer));
    }

    /// Frees the slot, now or when its operation ends. Returns whether that needs the endpoint driven.
    pub(super) fn abandon(&mut self, id: SlotId) -> bool {
        let slot = &self.slots[id];
        if slot.has_ended() {
            self.discard(id);
            return false;
        }
        let has_more = slot.role == Role::Batch && slot.batch.notification.is_some();
        self.set_waiter(id, if has_more { Waiter::Reactor } else { Waiter::Nobody });
        has_more
    }

    /// Lets the handle of a receive that has ended have that outcome.
    pub(super) fn release_hold(&mut self, id: SlotId) {
        self.slots[id].hold = None;
        self.notify_waiter(id);
    }

    /// No task waits for it any more.
    pub(super) fn unsubscribe(&mut self, id: SlotId) {
        self.set_waiter(id, Waiter::Handle);
    }

    /// Whether the operation has ended. If not, `waker` is queued to be woken when it does.
    pub(super) fn subscribe(&mut self, id: SlotId, waker: Waker) -> Poll<()> {
        let slot = &self.slots[id];
        if slot.has_outcome() {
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
        self.sleepers += usize::from(matches!(waiter, Waiter::Task(_) | Waiter::Reactor));
        match replace(&mut self.slots[id].waiter, waiter) {
            Waiter::Task(waker) => {
                self.sleepers -= 1;
                self.leftovers.wakers.push(waker);
                Waiter::Handle
            }
            former => {
                self.sleepers -= usize::from(matches!(former, Waiter::Reactor));
                former
            }
        }
    }

    /// Whether any task sleeps on an operation.
    #[inline(always)]
    pub(super) fn has_sleepers(&self) -> bool {
        self.sleepers > 0
    }

    #[inline]
    pub(super) fn take_leftovers(&mut self) -> Leftovers {
        take(&mut self.leftovers)
    }

    /// From now on each call ends with [`take_leftovers`](Self::take_leftovers).
    pub(super) fn start_locking(&mut self) {
        self.is_locking = true;
    }

    fn dispose(&mut self, buffer: Buffer) {
        if self.is_locking && !buffer.is_plain() {
            self.leftovers.buffers.push(buffer);
        }
    }

    /// Makes a buffer one that the provider may fill.
    #[inline]
    pub(super) fn unshare(&mut self, buffer: &mut Buffer) -> Result<()> {
        if buffer.is_shared() {
            self.dispose(buffer.unshare()?);
        }
        Ok(())
    }

    /// The operations that are posted or in the backlog.
    pub(super) fn in_flight(&self) -> impl Iterator<Item = (SlotId, &Slot)> {
        self.in_use().filter(|(_, slot)| matches!(slot.phase, Phase::Queued | Phase::Posted))
    }

    /// Also those that have ended, until their outcome is taken.
    pub(super) fn in_use(&self) -> impl Iterator<Item = (SlotId, &Slot)> {
        self.slots.in_use()
    }

    /// Some of those, to act on.
    pub(super) fn select(&self, is_wanted: impl Fn(&Slot) -> bool) -> Vec<SlotId> {
        self.in_use().filter(|(_, slot)| is_wanted(slot)).map(|(id, _)| id).collect()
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
