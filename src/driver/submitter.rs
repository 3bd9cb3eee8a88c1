//! Posting operations to the provider, at once or from a backlog when it has room.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;

use weft_api::{Access, Caps, Endpoint, Errno, Error, Flags, PeerId, Result, Shared, headroom};

use super::memory::Memory;
use super::operations::Operations;
use super::slots::{Phase, Role, Slot, SlotId};
use super::work::Work;
use crate::Envelope;
use crate::raw::Parts;

/// Names operations that must not overtake each other: `None` for the receives, or the peer that
/// transmits go to.
type OrderKey = Option<PeerId>;

fn order_key(slot: &Slot) -> OrderKey {
    (slot.role != Role::Receive).then_some(slot.target)
}

pub(super) struct Submitter {
    endpoint: Shared<dyn Endpoint>,
    caps: Caps,
    /// The capabilities whose operations take the fast path: none while there is a backlog or a
    /// loss, once disconnected, or where buffers must be registered. Only the slow path fills it again.
    fast_caps: Caps,
    /// Operations that the provider had no room for. No queue is empty.
    backlog: BTreeMap<OrderKey, VecDeque<(SlotId, Work)>>,
    /// Losses that no operation has reported yet. The next one with that key does.
    losses: BTreeMap<OrderKey, Error>,
    disconnected: bool,
}

impl Submitter {
    pub(super) fn new(parts: &Parts) -> Self {
        Self {
            endpoint: Shared::new(parts.endpoint.clone()),
            caps: parts.info.caps,
            fast_caps: Caps::empty(),
            backlog: BTreeMap::new(),
            losses: BTreeMap::new(),
            disconnected: false,
        }
    }

    /// Whether an operation that needs `caps` may go straight to the provider.
    #[inline(always)]
    pub(super) fn has_fast_path(&self, caps: Caps) -> bool {
        self.fast_caps.contains(caps)
    }

    pub(super) fn restore_fast_path(&mut self, memory: &Memory) {
        if self.backlog.is_empty()
            && self.losses.is_empty()
            && !self.disconnected
            && !memory.registers_buffers()
        {
            self.fast_caps = self.caps;
        }
    }

    /// Posts an operation that [`has_fast_path`](Self::has_fast_path).
    ///
    /// # Safety
    /// Every range that `work` names lies within the slot's buffer.
    #[inline(always)]
    pub(super) unsafe fn submit_fast(
        &mut self,
        operations: &mut Operations,
        id: SlotId,
        work: Work,
    ) {
        let Slot { target, buffer, .. } = &mut operations[id];
        // SAFETY: as in `try_post`.
        let posted = unsafe { work.post(&*self.endpoint, *target, buffer, &[], id.context()) };
        if let Err(error) = posted {
            self.enqueue_or_fail(operations, id, work, error);
        }
    }

    #[cold]
    fn enqueue_or_fail(
        &mut self,
        operations: &mut Operations,
        id: SlotId,
        work: Work,
        error: Error,
    ) {
        match error.errno() {
            Errno::EAGAIN => self.enqueue(operations, id, work),
            _ => operations.fail(id, error),
        }
    }

    /// Posts an operation, or puts it in the backlog behind those that it must not overtake.
    ///
    /// # Safety
    /// As for [`submit_fast`](Self::submit_fast).
    pub(super) unsafe fn submit(
        &mut self,
        operations: &mut Operations,
        memory: &mut Memory,
        id: SlotId,
        work: Work,
    ) {
        if let Some(loss) = self.take_loss(order_key(&operations[id])) {
            return operations.fail(id, loss);
        }
        self.restore_fast_path(memory);
        let must_wait = self.backlog.contains_key(&order_key(&operations[id]));
        if must_wait || !self.post(operations, memory, id, &work) {
            self.enqueue(operations, id, work);
        }
    }

    /// The caller has checked that nothing [waits for the same peer](Self::has_backlog_for).
    #[inline(always)]
    pub(super) fn inject(&self, peer: PeerId, to: &Envelope, payload: &[u8]) -> Result<()> {
        let flags = to.flags & (Flags::TAGGED | Flags::REMOTE_CQ_DATA);
        self.endpoint.inject(payload, peer, to.tag, to.data, flags)
    }

    #[cold]
    fn enqueue(&mut self, operations: &mut Operations, id: SlotId, work: Work) {
        let key = order_key(&operations[id]);
        if let Some(queue) = self.backlog.get_mut(&key)
            && let Err(error) = headroom::reserve_deque(queue, 1)
        {
            return operations.fail(id, error);
        }
        self.fast_caps = Caps::empty();
        operations[id].phase = Phase::Queued;
        self.backlog.entry(key).or_default().push_back((id, work));
    }

    /// Hands the slot's work to the provider. Returns false if there is no room for it yet.
    fn post(
        &mut self,
        operations: &mut Operations,
        memory: &mut Memory,
        id: SlotId,
        work: &Work,
    ) -> bool {
        // Set first, since a provider that panics may have taken the buffer.
        operations[id].phase = Phase::Posted;
        match self.try_post(&mut operations[id], memory, id, work) {
            Ok(()) if self.disconnected => self.cancel(operations, id),
            Ok(()) => {}
            Err(error) if error.errno() == Errno::EAGAIN => operations[id].phase = Phase::Queued,
            Err(error) => operations.fail(id, error),
        }
        operations[id].phase != Phase::Queued
    }

    fn try_post(
        &self,
        slot: &mut Slot,
        memory: &mut Memory,
        id: SlotId,
        work: &Work,
    ) -> Result<()> {
        let mut descriptor = None;
        if memory.registers_buffers() {
            let collective = Access::from_bits_retain((self.caps & Caps::COLLECTIVE).bits());
            descriptor = Some(memory.descriptor(&mut slot.buffer, collective)?);
        }
        let (endpoint, context) = (&*self.endpoint, id.context());
        // SAFETY: whoever submitted the work promised that it fits the buffer, which leaves its slot
        // only once the operation has ended or the endpoint has been dropped.
        unsafe {
            work.post(endpoint, slot.target, &mut slot.buffer, descriptor.as_slice(), context)
        }
    }

    /// Posts as much of the backlog as the provider has room for.
    #[cold]
    pub(super) fn retry(&mut self, operations: &mut Operations, memory: &mut Memory) {
        let mut backlog = take(&mut self.backlog);
        backlog.retain(|_, queue| {
            while queue.front().is_some_and(|(id, work)| self.post(operations, memory, *id, work)) {
                queue.pop_front();
            }
            !queue.is_empty()
        });
        self.backlog = backlog;
    }

    /// Ends the operation with `ECANCELED` if it has not started.
    pub(super) fn cancel(&mut self, operations: &mut Operations, id: SlotId) {
        match operations[id].phase {
            // If it is too late, the operation ends by itself.
            Phase::Posted => drop(self.endpoint.cancel(id.context())),
            Phase::Queued => {
                let key = order_key(&operations[id]);
                // There is no queue if a provider panicked while the backlog was being posted.
                if let Some(queue) = self.backlog.get_mut(&key) {
                    queue.iter().position(|entry| entry.0 == id).map(|place| queue.remove(place));
                    if queue.is_empty() {
                        self.backlog.remove(&key);
                    }
                }
                operations.fail(id, Errno::ECANCELED.into());
            }
            _ => {}
        }
    }

    pub(super) fn note_loss(&mut self, key: OrderKey, loss: Error) {
        self.losses.insert(key, loss);
        self.fast_caps = Caps::empty();
    }

    pub(super) fn take_loss(&mut self, key: OrderKey) -> Option<Error> {
        self.losses.remove(&key)
    }

    /// From now on each operation is cancelled as soon as it is posted.
    pub(super) fn disconnect(&mut self) {
        (self.disconnected, self.fast_caps) = (true, Caps::empty());
    }

    pub(super) fn is_disconnected(&self) -> bool {
        self.disconnected
    }

    #[inline(always)]
    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub(super) fn has_backlog_for(&self, peer: PeerId) -> bool {
        self.backlog.contains_key(&Some(peer))
    }

    /// Room for a transmit may come without any completion, so no descriptor reports it.
    pub(super) fn has_transmit_backlog(&self) -> bool {
        self.backlog.last_key_value().is_some_and(|(key, _)| key.is_some())
    }
}
