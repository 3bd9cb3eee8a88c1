//! The record of each operation, from its start until its outcome is taken.

use std::cell::UnsafeCell;
use std::ops::{Index, IndexMut, Range};
use std::ptr::NonNull;
use std::task::Waker;

use weft_api::{Address, Completion, Context, Errno, Error, PeerId, Result, Token, headroom};

use super::work::Wish;
use crate::{Batch, Buffer};

/// How many operations that were refused for want of memory can keep their buffers at one time.
const REFUSALS: usize = 256;

/// The address of a slot, which lasts as long as its [`Slots`]. It is used with those alone: each
/// holder outside the state keeps it beside the endpoint that it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotId(NonNull<Record>);

// SAFETY: it only names a slot, which is reached through a reference to the `Slots`.
unsafe impl Send for SlotId {}
// SAFETY: as above.
unsafe impl Sync for SlotId {}

impl SlotId {
    #[inline(always)]
    pub(super) fn context(self) -> Context {
        Context(self.0.as_ptr().expose_provenance())
    }

    /// The slot of a completion. Injects and peers' writes have no context, and so no slot.
    ///
    /// # Safety
    /// The context is zero, or came from [`context`](Self::context) of a slot that still exists.
    #[inline(always)]
    pub(super) unsafe fn of_context(context: Context) -> Option<Self> {
        NonNull::new(std::ptr::with_exposed_provenance_mut(context.0)).map(Self)
    }

    /// The name under which the event queue reports on this slot.
    pub(crate) fn token(self) -> Token {
        Token(self.0.addr().get())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Free,
    /// In the backlog, until the provider has room.
    Queued,
    /// With the provider, which may reach the buffer.
    Posted,
    /// Waiting for a connection or a group.
    AwaitingEvent,
    Succeeded,
    /// The slot holds the error.
    Failed,
}

/// What an operation does, as far as the driver cares once it has started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Role {
    #[default]
    Transmit,
    Receive,
    Collective,
    /// Its parts are with the provider, each in a slot of its own.
    Batch,
    /// It never started, and its slot is one of those kept for that.
    Refusal,
}

/// Who will take an operation's outcome.
pub(super) enum Waiter {
    /// Its handle, which polls.
    Handle,
    /// A task that sleeps until then.
    Task(Waker),
    /// Its handle was dropped.
    Nobody,
    /// The same, but it has more to post, so the reactor drives the endpoint.
    Reactor,
    /// The batch that has it at this place, or past its last as the notification.
    Batch(SlotId, usize),
}

/// Why what the provider reports of a receive is not its outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hold {
    /// It is matched anew, since an earlier receive gives a message back.
    Recalled,
    /// It may take any message but a certain sender's, whose earlier one is still coming.
    Watched,
    /// It is to fail, and leave its message to the next.
    Cancelled,
    /// The same, since the peer that it names is given up.
    Evicted,
    /// Its handle is gone, and it leaves its message to the next.
    Dropped,
}

impl Hold {
    /// Whether the receive is still to get a message.
    pub(super) fn is_passing(self) -> bool {
        matches!(self, Self::Recalled | Self::Watched)
    }
}

/// What a receive has, although it has failed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Remains {
    /// A message, or its start.
    pub(super) has_message: bool,
    /// The news of a loss, which is its error.
    pub(super) has_loss: bool,
}

/// One operation. The fields that every operation touches come first, to share a cache line.
#[repr(C)]
pub(crate) struct Slot {
    next_free: Option<SlotId>,
    pub(super) phase: Phase,
    pub(super) role: Role,
    pub(super) hold: Option<Hold>,
    /// Whether its handle has tried to cancel it.
    pub(super) is_cancelled: bool,
    /// The peer or group that it names.
    pub(super) target: PeerId,
    pub(crate) buffer: Buffer,
    pub(crate) source: PeerId,
    pub(super) waiter: Waiter,
    pub(super) wish: Wish,
    /// A receive's place in the order of posting, and its message's in the order of arrival.
    pub(super) serial: u64,
    pub(super) rank: u64,
    pub(super) completion: Completion,
    pub(super) remains: Remains,
    /// The sender's address, if `source` says so.
    pub(super) stranger: Option<Address>,
    pub(super) batch: Batch,
    /// How many of a batch's parts have yet to end, and the notification that is to follow them.
    pub(super) parts: (usize, Option<u64>),
    pub(crate) error: Option<Error>,
    /// Where a collective's result lies in the buffer. A join keeps its group's stamp as the start.
    pub(crate) note: Range<usize>,
}

impl Slot {
    #[inline(always)]
    pub(super) fn begin(&mut self, target: PeerId, role: Role, buffer: Buffer) {
        // A free slot's buffer is empty, so there is nothing to drop.
        std::mem::forget(std::mem::replace(&mut self.buffer, buffer));
        (self.phase, self.role, self.target) = (Phase::Posted, role, target);
        self.is_cancelled = false;
    }

    #[inline(always)]
    pub(super) fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Whether it has ended, and its handle may have that outcome.
    #[inline(always)]
    pub(super) fn has_outcome(&self) -> bool {
        self.has_ended() && self.hold.is_none()
    }

    /// Whether it is an operation that has no outcome yet.
    pub(super) fn is_open(&self) -> bool {
        !self.has_outcome() && self.phase != Phase::AwaitingEvent
    }

    /// Whether a receive has ended with a message, or with its start.
    pub(super) fn has_message(&self) -> bool {
        self.phase == Phase::Succeeded || self.phase == Phase::Failed && self.remains.has_message
    }
}

/// What a context points to.
#[repr(C, align(64))]
struct Record {
    /// The `fi_context2` of a provider that asks for one. No reference of ours ever covers it.
    provider: UnsafeCell<[usize; 8]>,
    slot: Slot,
}

#[derive(Default)]
pub(super) struct Slots {
    /// Each owns its allocation.
    all: Vec<SlotId>,
    /// The head of the list of free slots.
    free: Option<SlotId>,
    /// Slots that only report a want of memory. They never join the free ones, since a caller who
    /// keeps trying would gain one each time. The first is shared, once the others are in use.
    refusals: Vec<SlotId>,
}

impl Slots {
    #[inline(always)]
    pub(super) fn has_free(&self) -> bool {
        self.free.is_some()
    }

    /// Makes sure that a slot is free.
    pub(super) fn make_room(&mut self) -> Result<()> {
        if self.free.is_none() {
            headroom::charge(size_of::<Record>())?;
            headroom::reserve(&mut self.all, 1)?;
            self.free = Some(self.grow());
        }
        Ok(())
    }

    /// A slot that has failed with `error`, when there is no room for an ordinary one.
    pub(super) fn acquire_failed(&mut self, error: Error, buffer: Buffer) -> SlotId {
        if self.refusals.is_empty() {
            let shared = self.add_refusal();
            (self[shared].phase, self[shared].error) = (Phase::Failed, Some(Errno::ENOMEM.into()));
        }
        let id = match self.refusals.iter().find(|&&id| self[id].phase == Phase::Free) {
            Some(&id) => id,
            None if self.refusals.len() <= REFUSALS => self.add_refusal(),
            None => return self.refusals[0],
        };
        let slot = &mut self[id];
        (slot.phase, slot.error, slot.buffer) = (Phase::Failed, Some(error), buffer);
        id
    }

    fn add_refusal(&mut self) -> SlotId {
        let id = Self::allocate();
        self[id].role = Role::Refusal;
        self.refusals.push(id);
        id
    }

    /// Whether it is the refusal that many operations have at once.
    pub(super) fn is_shared(&self, id: SlotId) -> bool {
        self.refusals.first() == Some(&id)
    }

    /// Frees a slot whose operation has ended, and hands out its error, if any, and its buffer.
    pub(super) fn release_with_error(&mut self, id: SlotId) -> (Option<Error>, Option<Buffer>) {
        if self.is_shared(id) {
            return (self[id].error.clone(), None);
        }
        let slot = &mut self[id];
        let error = slot.error.take();
        if slot.role == Role::Refusal {
            slot.phase = Phase::Free;
            return (error, Some(std::mem::take(&mut slot.buffer)));
        }
        (error, Some(self.release(id)))
    }

    #[inline(always)]
    pub(super) fn acquire(&mut self) -> SlotId {
        let id = self.free.unwrap_or_else(|| self.grow());
        self.free = self[id].next_free;
        id
    }

    #[cold]
    fn grow(&mut self) -> SlotId {
        let id = Self::allocate();
        self.all.push(id);
        id
    }

    fn allocate() -> SlotId {
        let slot = Slot {
            next_free: None,
            phase: Phase::Free,
            role: Role::Transmit,
            target: PeerId::ANY,
            buffer: Buffer::default(),
            source: PeerId::ANY,
            waiter: Waiter::Handle,
            completion: Completion::default(),
            error: None,
            note: 0..0,
            hold: None,
            is_cancelled: false,
            wish: Wish::default(),
            serial: 0,
            rank: 0,
            remains: Remains::default(),
            stranger: None,
            batch: Batch::default(),
            parts: (0, None),
        };
        let record = Box::new(Record { provider: UnsafeCell::default(), slot });
        SlotId(Box::leak(record).into())
    }

    /// Frees a slot whose operation has ended, and hands out its buffer.
    #[inline(always)]
    pub(super) fn release(&mut self, id: SlotId) -> Buffer {
        assert!(self[id].has_ended(), "the provider may still reach the buffer");
        self[id].phase = Phase::Free;
        self[id].next_free = self.free.replace(id);
        std::mem::take(&mut self[id].buffer)
    }

    /// The slot that waits for an event about `token`, if one does.
    pub(super) fn awaiting_event(&self, token: Token) -> Option<SlotId> {
        let named = self.all.iter().copied().find(|id| id.token() == token);
        named.filter(|&id| self[id].phase == Phase::AwaitingEvent)
    }

    /// Those that are not free.
    pub(super) fn in_use(&self) -> impl Iterator<Item = (SlotId, &Slot)> {
        self.all.iter().map(|&id| (id, &self[id])).filter(|(_, slot)| slot.phase != Phase::Free)
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        for id in self.all.iter().chain(&self.refusals) {
            // SAFETY: `allocate` leaked this box, which is listed once.
            drop(unsafe { Box::from_raw(id.0.as_ptr()) });
        }
    }
}

impl Index<SlotId> for Slots {
    type Output = Slot;

    #[inline(always)]
    fn index(&self, id: SlotId) -> &Slot {
        // SAFETY: the slot is one of these, and is borrowed only through them.
        unsafe { &(*id.0.as_ptr()).slot }
    }
}

impl IndexMut<SlotId> for Slots {
    #[inline(always)]
    fn index_mut(&mut self, id: SlotId) -> &mut Slot {
        // SAFETY: as in `index`.
        unsafe { &mut (*id.0.as_ptr()).slot }
    }
}
