//! Everything that one endpoint owns.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::Waker;

use weft_api::{Caps, CompletionQueue, Endpoint, Errno, Error, Group, PeerId, Result, Shared};

use super::batch::Batch;
use super::memory::Memory;
use super::peers::Peers;
use super::sleep::{Alarm, Waiting};
use super::slots::{Phase, Role, SlotId, Slots};
use super::work::Work;
use crate::Buffer;
use crate::raw::Parts;

/// Operations that must not overtake each other: the receives, or all that go to one peer.
pub(super) type Lane = Option<PeerId>;

/// This endpoint's place in a collective group.
pub(crate) struct Membership {
    pub(crate) group: Arc<dyn Group>,
    pub(crate) members: Vec<PeerId>,
    pub(crate) rank: usize,
}

/// Fields drop in order: the endpoint, and then the registrations that it uses.
pub struct State {
    pub(super) alarm: Option<(Alarm, Waker)>,
    pub(crate) groups: HashMap<u32, Membership>,
    pub(super) endpoint: Shared<dyn Endpoint>,
    pub(super) queue: Shared<dyn CompletionQueue>,
    pub(crate) parts: Parts,
    pub(crate) memory: Memory,
    pub(crate) slots: Slots,
    /// Empty between calls while any task sleeps.
    pub(super) batch: Batch,
    pub(crate) peers: Peers,
    /// Operations that the provider had no room for. No lane is empty.
    pub(super) backlog: BTreeMap<Lane, VecDeque<(SlotId, Work)>>,
    /// Buffers for the operands of atomic operations.
    pub(crate) spare: Vec<Buffer>,
    /// How many slots hold a waker.
    pub(super) sleepers: usize,
    /// Wakers to wake once the lock is free.
    pub(super) due: Vec<Waker>,
    pub(super) polls: Waiting,
    /// The peer has ended the connection.
    pub(super) ended: bool,
    /// The capabilities whose operations go straight to the provider: none while there is a backlog,
    /// after the end, or where buffers must be registered. It may be empty for longer than that.
    pub(super) direct: Caps,
    pub(crate) may_sleep: bool,
}

impl State {
    /// Opens the objects with `open`, which gets the slot that a connection's events will end.
    pub(crate) fn new(
        may_sleep: bool,
        open: impl FnOnce(SlotId) -> Result<Parts>,
    ) -> Result<(Self, SlotId)> {
        let mut slots = Slots::default();
        // Never released, so that the endpoint's token cannot come to mean another slot.
        let connection = slots.acquire();
        slots[connection].phase = Phase::Expecting;
        let parts = open(connection)?;
        let memory = Memory::new(&parts.info, &parts.domain, &parts.endpoint);
        let state = Self {
            direct: Caps::empty(),
            endpoint: Shared::new(parts.endpoint.clone()),
            queue: Shared::new(parts.queue.clone()),
            alarm: None,
            groups: HashMap::new(),
            memory,
            parts,
            slots,
            batch: Batch::new(),
            peers: Peers::default(),
            backlog: BTreeMap::new(),
            spare: Vec::new(),
            sleepers: 0,
            due: Vec::new(),
            polls: Waiting::until(None),
            ended: false,
            may_sleep,
        };
        Ok((state, connection))
    }

    /// Closes the provider's objects, and then frees the memory that they could reach. If closing
    /// panics, as a transport may, there is no telling what is still reached, so the memory leaks.
    pub(crate) fn close(mut self) {
        let slots = std::mem::take(&mut self.slots);
        let reached = ManuallyDrop::new((slots, self.memory.take_exposed()));
        drop(self);
        drop(ManuallyDrop::into_inner(reached));
    }

    /// Gives the provider's objects up. What operations in flight still use is leaked.
    pub(crate) fn into_parts(mut self) -> Parts {
        self.end_batch();
        if self.slots.in_flight().next().is_some() {
            self.memory.leak_buffer_registrations();
            std::mem::forget(self.slots);
        }
        self.parts
    }

    /// An error unless the endpoint has all of `caps`.
    #[inline]
    pub(crate) fn require(&self, caps: Caps) -> Result<()> {
        #[cold]
        fn lacking(caps: Caps) -> Error {
            let names: Vec<_> =
                caps.iter_names().map(|(name, _)| format!("Caps::{name}")).collect();
            Errno::EOPNOTSUPP.because(format!("the query did not ask for {}", names.join(" | ")))
        }
        if self.parts.info.caps.contains(caps) {
            Ok(())
        } else {
            Err(lacking(caps - self.parts.info.caps))
        }
    }

    /// Whether an operation that has not ended names this peer, or with `collective` this group.
    pub(crate) fn is_in_use(&mut self, target: PeerId, collective: bool) -> bool {
        self.end_batch();
        (self.slots.in_flight())
            .any(|(_, slot)| slot.target == target && (slot.role == Role::Collective) == collective)
    }
}
