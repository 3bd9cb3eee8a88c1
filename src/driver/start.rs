//! Starting operations, at once or when the provider has room.

use std::mem::take;
use std::sync::Arc;

use weft_api::{Access, Caps, Errno, Error, Flags, PeerId, Result};

use super::peers::stamp;
use super::slots::{Phase, Role, SlotId};
use super::state::{Lane, Membership, State};
use super::work::Work;
use crate::{Buffer, Envelope, Peer};

impl State {
    /// Starts an operation that needs `caps` on `target`, or records why there is none. Either way
    /// the slot ends.
    ///
    /// # Safety
    /// Every range that `work` names lies within `buffer`.
    #[inline(always)]
    pub(crate) unsafe fn start(
        &mut self,
        caps: Caps,
        target: Result<PeerId>,
        work: Work,
        buffer: Buffer,
    ) -> SlotId {
        let target = match target {
            Ok(target) if self.direct.contains(caps) => target,
            target => return self.start_with_care(caps, target, work, buffer),
        };
        let id = self.slots.acquire();
        let slot = &mut self.slots[id];
        slot.begin(target, work.role(), buffer);
        // SAFETY: as in `try_post`.
        let posted =
            unsafe { work.post(&*self.endpoint, target, &mut slot.buffer, &[], id.context()) };
        if let Err(error) = posted {
            self.turned_down(id, work, error);
        }
        id
    }

    #[cold]
    fn start_with_care(
        &mut self,
        caps: Caps,
        target: Result<PeerId>,
        work: Work,
        buffer: Buffer,
    ) -> SlotId {
        let target = match self.require(caps).and(target) {
            Ok(target) => target,
            Err(error) => return self.refuse(error, buffer),
        };
        self.reopen_direct_way();
        let id = self.slots.acquire();
        self.slots[id].begin(target, work.role(), buffer);
        if self.backlog.contains_key(&self.lane(id)) || !self.post(id, &work) {
            self.enqueue(id, work);
        }
        id
    }

    fn reopen_direct_way(&mut self) {
        if self.backlog.is_empty() && !self.ended && !self.memory.registers_buffers {
            self.direct = self.parts.info.caps;
        }
    }

    #[cold]
    fn turned_down(&mut self, id: SlotId, work: Work, error: Error) {
        match error.errno() {
            Errno::EAGAIN => self.enqueue(id, work),
            _ => self.fail(id, error),
        }
    }

    /// A slot that has failed already.
    #[cold]
    pub(crate) fn refuse(&mut self, error: Error, buffer: Buffer) -> SlotId {
        let id = self.slots.acquire();
        self.slots[id].buffer = buffer;
        self.fail(id, error);
        id
    }

    /// Joins a group. The slot ends with the event, and notes the group's stamp.
    pub(crate) fn join(&mut self, members: Vec<PeerId>, rank: usize) -> SlotId {
        let (id, stamp) = (self.slots.acquire(), stamp());
        self.slots[id].phase = Phase::Expecting;
        self.slots[id].note.start = stamp as usize;
        match Arc::clone(&self.parts.endpoint).join_collective(&members, id.token()) {
            Ok(group) => drop(self.groups.insert(stamp, Membership { group, members, rank })),
            Err(error) => self.fail(id, error),
        }
        id
    }

    #[inline(always)]
    pub(crate) fn inject(&mut self, to: &Envelope, payload: &[u8]) -> Result<()> {
        if !self.direct.contains(to.family()) {
            self.admit_inject(to.family(), to.peer)?;
        }
        let flags = to.flags & (Flags::TAGGED | Flags::REMOTE_CQ_DATA);
        let outcome =
            self.endpoint.inject(payload, self.peers.id(to.peer)?, to.tag, to.data, flags);
        outcome.map_err(|error| self.make_room(error))
    }

    /// An inject must not overtake what waits for the same peer.
    #[cold]
    fn admit_inject(&mut self, caps: Caps, peer: Peer) -> Result<()> {
        self.require(caps)?;
        self.reopen_direct_way();
        match self.backlog.contains_key(&Some(self.peers.id(peer)?)) {
            true => Err(self.make_room(Errno::EAGAIN.into())),
            false => Ok(()),
        }
    }

    /// Drives the provider, so that a caller who only tries again gets through in the end.
    #[cold]
    fn make_room(&mut self, error: Error) -> Error {
        self.advance();
        error
    }

    pub(super) fn lane(&self, id: SlotId) -> Lane {
        let slot = &self.slots[id];
        (slot.role != Role::Receive).then_some(slot.target)
    }

    #[cold]
    fn enqueue(&mut self, id: SlotId, work: Work) {
        self.direct = Caps::empty();
        self.slots[id].phase = Phase::Queued;
        self.backlog.entry(self.lane(id)).or_default().push_back((id, work));
    }

    /// Hands the slot's work to the provider. Returns false if there is no room for it yet.
    fn post(&mut self, id: SlotId, work: &Work) -> bool {
        // Set first, since a provider that panics may have taken the buffer.
        self.slots[id].phase = Phase::Posted;
        match self.try_post(id, work) {
            Ok(()) if self.ended => self.cancel(id),
            Ok(()) => {}
            Err(error) if error.errno() == Errno::EAGAIN => self.slots[id].phase = Phase::Queued,
            Err(error) => self.fail(id, error),
        }
        self.slots[id].phase != Phase::Queued
    }

    fn try_post(&mut self, id: SlotId, work: &Work) -> Result<()> {
        let slot = &mut self.slots[id];
        let mut descriptor = None;
        if self.memory.registers_buffers {
            let collective =
                Access::from_bits_retain((self.parts.info.caps & Caps::COLLECTIVE).bits());
            descriptor = Some(self.memory.descriptor(&mut slot.buffer, collective)?);
        }
        let (endpoint, context) = (&*self.endpoint, id.context());
        // SAFETY: `start` was promised that the work fits the buffer, which leaves its slot only
        // once the slot is done or the endpoint has been dropped.
        unsafe {
            work.post(endpoint, slot.target, &mut slot.buffer, descriptor.as_slice(), context)
        }
    }

    #[cold]
    pub(super) fn retry(&mut self) {
        let mut backlog = take(&mut self.backlog);
        backlog.retain(|_, lane| {
            while lane.front().is_some_and(|(id, work)| self.post(*id, work)) {
                lane.pop_front();
            }
            !lane.is_empty()
        });
        self.backlog = backlog;
    }
}
