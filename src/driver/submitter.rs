//! Posting operations to the provider. Transmits that it has no room for wait in a backlog.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;

use weft_api::{Access, Caps, Endpoint, Errno, Error, Flags, PeerId, Result, Shared, headroom};

use super::memory::Memory;
use super::operations::Operations;
use super::slots::{Phase, Slot, SlotId};
use super::work::Work;
use crate::Envelope;
use crate::raw::Parts;

pub(super) struct Submitter {
    endpoint: Shared<dyn Endpoint>,
    caps: Caps,
    /// The capabilities whose operations take the fast path: none while there is a backlog or a
    /// loss, once disconnected, or where buffers must be registered. Only the slow path fills it again.
    fast_caps: Caps,
    /// The transmits to each peer that the provider had no room for. No queue is empty.
    backlog: BTreeMap<PeerId, VecDeque<(SlotId, Work)>>,
    /// Losses that no operation has reported yet. The next one to that peer does.
    losses: BTreeMap<PeerId, Error>,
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
    /// Every range that `work` names lies within the slot's buffer, which is plain.
    #[inline(always)]
    pub(super) unsafe fn post_fast(&self, slot: &mut Slot, id: SlotId, work: Work) -> Result<()> {
        // SAFETY: as in `try_post`.
        unsafe { work.post(&*self.endpoint, slot.target, &mut slot.buffer, &[], id.context()) }
    }

    /// Deals with a transmit that the provider has just turned down.
    #[cold]
    pub(super) fn enqueue_or_fail(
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

    /// Posts a transmit, or puts it in the backlog behind those that it must not overtake.
    ///
    /// # Safety
    /// Every range that `work` names lies within the slot's buffer.
    pub(super) unsafe fn submit(
        &mut self,
        operations: &mut Operations,
        memory: &mut Memory,
        id: SlotId,
        work: Work,
    ) {
        if let Some(loss) = self.take_loss(operations[id].target) {
            return operations.fail(id, loss);
        }
        self.restore_fast_path(memory);
        let must_wait = self.backlog.contains_key(&operations[id].target);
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
        let key = operations[id].target;
        if let Some(queue) = self.backlog.get_mut(&key)
            && let Err(error) = headroom::reserve_deque(queue, 1)
        {
            return operations.fail(id, error);
        }
        self.fast_caps = Caps::empty();
        operations[id].phase = Phase::Queued;
        self.backlog.entry(key).or_default().push_back((id, work));
    }

    /// Hands a receive to the provider. Returns false if there is no room for it yet.
    pub(super) fn post_receive(
        &mut self,
        operations: &mut Operations,
        memory: &mut Memory,
        id: SlotId,
    ) -> bool {
        self.restore_fast_path(memory);
        self.post(operations, memory, id, &Work::Recv(operations[id].wish))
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
        assert!(!work.fills_buffer() || !slot.buffer.is_shared(), "shared bytes would change");
        let collective = Access::from_bits_retain((self.caps & Caps::COLLECTIVE).bits());
        let descriptor = memory.descriptor(&mut slot.buffer, collective)?;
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

    /// Ends the operation with `ECANCELED` if it has not started. A receive must have been posted.
    pub(super) fn cancel(&mut self, operations: &mut Operations, id: SlotId) {
        match operations[id].phase {
            // If it is too late, the operation ends by itself.
            Phase::Posted => drop(self.endpoint.cancel(id.context())),
            Phase::Queued => {
                let key = operations[id].target;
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

    /// Fails the transmits that wait for a peer.
    pub(super) fn fail_backlog(
        &mut self,
        operations: &mut Operations,
        peer: PeerId,
        cause: &Error,
    ) {
        let queue = self.backlog.remove(&peer).unwrap_or_default();
        queue.into_iter().for_each(|(id, _)| operations.fail(id, cause.clone()));
    }

    pub(super) fn note_loss(&mut self, peer: PeerId, loss: Error) {
        self.losses.insert(peer, loss);
        self.fast_caps = Caps::empty();
    }

    pub(super) fn take_loss(&mut self, peer: PeerId) -> Option<Error> {
        self.losses.remove(&peer)
    }

    /// From now on each operation is cancelled as soon as it is posted.
    pub(super) fn disconnect(&mut self) {
        (self.disconnected, self.fast_caps) = (true, Caps::empty());
    }

    pub(super) fn is_disconnected(&self) -> bool {
        self.disconnected
    }

    /// Room for a transmit may come without any completion, so no descriptor reports it.
    #[inline(always)]
    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub(super) fn has_backlog_for(&self, peer: PeerId) -> bool {
        self.backlog.contains_key(&peer)
    }
}
