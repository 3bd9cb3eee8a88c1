//! The record of each operation, from its start until its outcome is taken.

use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;
use std::task::Waker;

use weft_api::{Context, Error, Flags, PeerId, Token};

use crate::Buffer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotId(usize);

impl SlotId {
    pub(crate) const NONE: Self = Self(usize::MAX);

    /// Its context, where the provider needs no memory behind one.
    #[inline(always)]
    pub(super) fn context(self) -> Context {
        Context(self.0 + 1)
    }

    /// The name under which the event queue reports on this slot.
    pub(crate) fn token(self) -> Token {
        Token(self.0 + 1)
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
    Expecting,
    Done,
}

/// What an operation does, as far as the driver cares once it has started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Role {
    #[default]
    Transmit,
    Receive,
    Collective,
}

#[repr(align(64))]
pub(crate) struct Slot {
    next_free: SlotId,
    pub(super) phase: Phase,
    pub(super) role: Role,
    /// Its handle was dropped, so nobody will take the outcome.
    pub(super) abandoned: bool,
    pub(super) waker: Option<Waker>,
    pub(crate) error: Option<Error>,
    /// The peer or group that it names.
    pub(super) target: PeerId,
    pub(crate) buffer: Buffer,
    /// What a receive has learnt of its message.
    pub(crate) flags: Flags,
    pub(crate) len: usize,
    pub(crate) tag: u64,
    pub(crate) data: u64,
    pub(crate) source: PeerId,
    /// Where a collective's result lies in the buffer. A join keeps its group's stamp as the start.
    pub(crate) note: Range<usize>,
}

impl Slot {
    #[inline(always)]
    pub(super) fn begin(&mut self, target: PeerId, role: Role, buffer: Buffer) {
        // A free slot's buffer is empty, so there is nothing to drop.
        std::mem::forget(std::mem::replace(&mut self.buffer, buffer));
        (self.phase, self.role, self.target) = (Phase::Posted, role, target);
    }

    /// Marks the operation as ended, and says whether a task waits for it or nobody ever will.
    #[inline(always)]
    pub(super) fn end(&mut self) -> bool {
        self.phase = Phase::Done;
        self.abandoned || self.waker.is_some()
    }
}

/// What a context points to where the provider asks for a `fi_context2` of its own.
#[repr(C)]
struct Scratch {
    provider: UnsafeCell<[usize; 8]>,
    slot: usize,
}

// SAFETY: only the provider touches the cell.
unsafe impl Sync for Scratch {}

pub(crate) struct Slots {
    all: Vec<Slot>,
    /// The head of the list of free slots.
    free: SlotId,
    /// One for each slot, if the provider needs them. An `Arc` may move while others point into it.
    scratch: Option<Vec<Arc<Scratch>>>,
}

impl Slots {
    pub(super) fn new(needs_scratch: bool) -> Self {
        Self { all: Vec::new(), free: SlotId::NONE, scratch: needs_scratch.then(Vec::new) }
    }

    /// Takes a free slot, if there is one.
    #[inline(always)]
    pub(super) fn reuse(&mut self) -> Option<(SlotId, &mut Slot)> {
        let slot = self.all.get_mut(self.free.0)?;
        Some((std::mem::replace(&mut self.free, slot.next_free), slot))
    }

    pub(super) fn acquire(&mut self) -> (SlotId, &mut Slot) {
        if self.free == SlotId::NONE {
            self.free = self.grow();
        }
        self.reuse().expect("a slot is free")
    }

    #[cold]
    fn grow(&mut self) -> SlotId {
        let slot = self.all.len();
        if let Some(scratch) = &mut self.scratch {
            scratch.push(Arc::new(Scratch { provider: UnsafeCell::default(), slot }));
        }
        self.all.push(Slot {
            next_free: SlotId::NONE,
            phase: Phase::Free,
            role: Role::Transmit,
            abandoned: false,
            waker: None,
            error: None,
            target: PeerId::ANY,
            buffer: Buffer::default(),
            flags: Flags::empty(),
            len: 0,
            tag: 0,
            data: 0,
            source: PeerId::ANY,
            note: 0..0,
        });
        SlotId(slot)
    }

    /// Frees a slot whose operation has ended, and hands out its buffer.
    #[inline(always)]
    pub(crate) fn release(&mut self, id: SlotId) -> Buffer {
        let slot = &mut self.all[id.0];
        assert!(slot.phase == Phase::Done, "the provider may still reach the buffer");
        slot.phase = Phase::Free;
        slot.next_free = std::mem::replace(&mut self.free, id);
        std::mem::take(&mut slot.buffer)
    }

    #[inline]
    pub(super) fn context(&self, id: SlotId) -> Context {
        match &self.scratch {
            None => id.context(),
            Some(scratch) => Context(Arc::as_ptr(&scratch[id.0]).expose_provenance()),
        }
    }

    /// The slot of a completion. Injects and peers' writes have no context, and so no slot.
    ///
    /// # Safety
    /// The context is zero, or came from [`context`](Self::context) of these slots.
    #[inline]
    pub(super) unsafe fn of_context(&self, context: Context) -> Option<SlotId> {
        let index = context.0.checked_sub(1)?;
        if self.scratch.is_none() {
            return Some(SlotId(index));
        }
        let field = std::ptr::with_exposed_provenance(context.0 + offset_of!(Scratch, slot));
        // SAFETY: the context is the address of a `Scratch`, which lives as long as `self`.
        Some(SlotId(unsafe { *field }))
    }

    /// The slot that waits for an event about `token`, if one does.
    pub(super) fn expecting(&self, token: Token) -> Option<SlotId> {
        let index = token.0.checked_sub(1)?;
        (self.all.get(index)?.phase == Phase::Expecting).then_some(SlotId(index))
    }

    /// The operations that have not ended.
    pub(super) fn in_flight(&self) -> impl Iterator<Item = (SlotId, &Slot)> {
        let all = self.all.iter().enumerate().map(|(index, slot)| (SlotId(index), slot));
        all.filter(|(_, slot)| matches!(slot.phase, Phase::Queued | Phase::Posted))
    }
}

impl Index<SlotId> for Slots {
    type Output = Slot;

    #[inline]
    fn index(&self, id: SlotId) -> &Slot {
        &self.all[id.0]
    }
}

impl IndexMut<SlotId> for Slots {
    #[inline]
    fn index_mut(&mut self, id: SlotId) -> &mut Slot {
        &mut self.all[id.0]
    }
}
