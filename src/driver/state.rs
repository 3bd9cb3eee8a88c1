//! Everything that one endpoint owns, and the steps that involve several of its parts.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use weft_api::{
    Caps, Completion, EndpointType, Errno, Error, Event, Group, PeerId, Result, headroom,
};

use super::completions::{Completions, Failed};
use super::memory::Memory;
use super::operations::Operations;
use super::peers::{Peers, stamp};
use super::sleep::{Readiness, WaitSet};
use super::slots::{Phase, Role, Slot, SlotId, Waiter};
use super::submitter::Submitter;
use super::wait::PollCount;
use super::work::Work;
use crate::raw::Parts;
use crate::{Buffer, Envelope, Peer};

/// How often to empty the queues before a sleep, so that a busy peer cannot hold the lock.
const ATTEMPTS_TO_SLEEP: usize = 16;

/// This endpoint's place in a collective group.
pub(crate) struct Membership {
    pub(crate) group: Arc<dyn Group>,
    pub(crate) members: Vec<PeerId>,
    pub(crate) rank: usize,
}

/// Fields drop in order: the endpoint, and then the registrations that it uses.
pub struct State {
    /// Made for the first task that sleeps, with the waker that enters the driver.
    readiness: Option<(Readiness, Waker)>,
    pub(crate) groups: HashMap<u32, Membership>,
    submitter: Submitter,
    completions: Completions,
    pub(crate) parts: Parts,
    pub(crate) memory: Memory,
    pub(crate) operations: Operations,
    pub(crate) peers: Peers,
    /// Buffers for the operands of atomic operations.
    pub(crate) spare: Vec<Buffer>,
    polls: PollCount,
    may_sleep: bool,
}

impl State {
    /// Opens the objects with `open`, which gets the slot that a connection's events will end.
    pub(crate) fn new(
        may_sleep: bool,
        open: impl FnOnce(SlotId) -> Result<Parts>,
    ) -> Result<(Self, SlotId)> {
        headroom::charge(headroom::LARGE_OBJECT)?;
        let mut operations = Operations::default();
        // Never released, so that the endpoint's token cannot come to mean another slot.
        let connection = operations.begin_awaiting_event();
        let parts = open(connection)?;
        let state = Self {
            readiness: None,
            groups: HashMap::new(),
            submitter: Submitter::new(&parts),
            completions: Completions::new(&parts),
            memory: Memory::new(&parts.info, &parts.domain, &parts.endpoint),
            parts,
            operations,
            peers: Peers::default(),
            spare: Vec::new(),
            polls: PollCount::default(),
            may_sleep,
        };
        Ok((state, connection))
    }

    /// Closes the provider's objects, and then frees the memory that they could reach. If closing
    /// panics, as a transport may, there is no telling what is still reached, so the memory leaks.
    pub(crate) fn close(mut self) {
        let operations = std::mem::take(&mut self.operations);
        let reached = ManuallyDrop::new((operations, self.memory.take_exposed()));
        drop(self);
        drop(ManuallyDrop::into_inner(reached));
    }

    /// Gives the provider's objects up. What operations in flight still use is leaked.
    pub(crate) fn into_parts(mut self) -> Parts {
        self.completions.flush(&mut self.operations);
        if self.operations.in_flight().next().is_some() {
            self.memory.leak_buffer_registrations();
            std::mem::forget(self.operations);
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
        self.completions.flush(&mut self.operations);
        (self.operations.in_flight())
            .any(|(_, slot)| slot.target == target && (slot.role == Role::Collective) == collective)
    }

    /// Starts an operation that needs `caps` on `target`. If it cannot start, its slot holds the
    /// error.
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
            Ok(target) if self.submitter.has_fast_path(caps) && self.operations.has_room() => {
                target
            }
            // SAFETY: the caller's promise.
            target => return unsafe { self.start_slowly(caps, target, work, buffer) },
        };
        let id = self.operations.begin(target, work.role(), buffer);
        // SAFETY: the caller's promise.
        unsafe { self.submitter.submit_fast(&mut self.operations, id, work) };
        id
    }

    /// # Safety
    /// As for [`start`](Self::start).
    #[cold]
    unsafe fn start_slowly(
        &mut self,
        caps: Caps,
        target: Result<PeerId>,
        work: Work,
        buffer: Buffer,
    ) -> SlotId {
        let target = self.require(caps).and(target);
        let target = match target.and_then(|target| self.operations.make_room().map(|()| target)) {
            Ok(target) => target,
            Err(error) => return self.operations.refuse(error, buffer),
        };
        let id = self.operations.begin(target, work.role(), buffer);
        // SAFETY: the caller's promise.
        unsafe { self.submitter.submit(&mut self.operations, &mut self.memory, id, work) };
        id
    }

    /// Joins a group. The slot ends with the event, and notes the group's stamp.
    pub(crate) fn join(&mut self, members: Vec<PeerId>, rank: usize) -> SlotId {
        if let Err(error) = self.operations.make_room() {
            return self.operations.refuse(error, Buffer::default());
        }
        let (id, stamp) = (self.operations.begin_awaiting_event(), stamp());
        self.operations[id].note.start = stamp as usize;
        match Arc::clone(&self.parts.endpoint).join_collective(&members, id.token()) {
            Ok(group) => drop(self.groups.insert(stamp, Membership { group, members, rank })),
            Err(error) => self.operations.fail(id, error),
        }
        id
    }

    #[inline(always)]
    pub(crate) fn inject(&mut self, to: &Envelope, payload: &[u8]) -> Result<()> {
        if !self.submitter.has_fast_path(to.family()) {
            self.check_inject(to.family(), to.peer)?;
        }
        let outcome = self.submitter.inject(self.peers.id(to.peer)?, to, payload);
        outcome.map_err(|error| self.make_room(error))
    }

    /// An inject must not overtake what waits for the same peer.
    #[cold]
    fn check_inject(&mut self, caps: Caps, peer: Peer) -> Result<()> {
        self.require(caps)?;
        self.submitter.take_loss(Some(self.peers.id(peer)?)).map_or(Ok(()), Err)?;
        self.submitter.restore_fast_path(&self.memory);
        match self.submitter.has_backlog_for(self.peers.id(peer)?) {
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

    /// Ends the operation with `ECANCELED` if it has not started.
    pub(crate) fn cancel(&mut self, id: SlotId) {
        self.submitter.cancel(&mut self.operations, id);
    }

    /// Lets go of an operation whose outcome nobody will take.
    pub(crate) fn abandon(&mut self, id: SlotId) {
        self.completions.flush(&mut self.operations);
        if self.operations.abandon(id) && self.operations[id].role == Role::Receive {
            self.cancel(id);
        }
    }

    /// The completion of an operation that has succeeded, whose slot the caller now releases.
    #[inline(always)]
    pub(crate) fn take_success(&mut self, id: SlotId) -> Option<Completion> {
        self.completions.take_success(&mut self.operations, id)
    }

    /// Whether the slot's operation has ended, after at most `polls` reads of the queue.
    #[inline(always)]
    pub(super) fn advance_to(&mut self, id: SlotId, polls: u32) -> bool {
        if self.completions.is_next(id) {
            return true;
        }
        self.completions.flush(&mut self.operations);
        if self.operations[id].phase == Phase::AwaitingEvent {
            self.read_events();
        }
        for _ in 0..polls {
            if self.operations[id].has_ended() || self.read_completions(Some(id)) {
                return true;
            }
        }
        self.operations[id].has_ended()
    }

    /// As [`advance_to`](Self::advance_to), and now and then it reads the events too. A caller that
    /// never sleeps would otherwise never notice the end of a connection.
    pub(crate) fn poll_once(&mut self, id: SlotId) -> bool {
        let done = self.advance_to(id, 1);
        if !done && self.polls.count() {
            self.read_events();
        }
        done
    }

    /// Drives the provider, and ends the operations that it has completed.
    pub(crate) fn advance(&mut self) {
        self.completions.flush(&mut self.operations);
        self.read_completions(None);
    }

    /// Reads the queue once, and says whether `wanted` is now at the front of the batch.
    #[inline(always)]
    fn read_completions(&mut self, wanted: Option<SlotId>) -> bool {
        let is_next = self.completions.read(&mut self.operations, wanted).unwrap_or_else(|_| {
            self.read_failure();
            false
        });
        if self.submitter.has_backlog() {
            self.submitter.retry(&mut self.operations, &mut self.memory);
        }
        is_next
    }

    #[cold]
    fn read_failure(&mut self) {
        let (id, mut error) = match self.completions.take_failure(&mut self.operations) {
            Some(Failed::Operation(id, error)) => (id, error),
            Some(Failed::Incoming(peer, loss)) => return self.fail_receives(peer, loss),
            Some(Failed::Outgoing(peer, loss)) => {
                return self.submitter.note_loss(Some(peer), loss);
            }
            None => return,
        };
        if error.errno() == Errno::ECANCELED && self.parts.info.endpoint.kind == EndpointType::MSG {
            // A provider may flush a broken connection's operations before it reports the shutdown.
            self.read_events();
            if self.submitter.is_disconnected() {
                error = Errno::ECONNRESET.because("the connection has ended");
            }
        }
        self.operations.fail(id, error);
    }

    /// Fails the receives that may wait for a lost message, or hold a later one in its place. If
    /// nobody will hear of those, the next receive fails.
    fn fail_receives(&mut self, peer: PeerId, loss: Error) {
        let is_concerned = |slot: &Slot| {
            slot.role == Role::Receive
                && [PeerId::ANY, peer].contains(&slot.target)
                && !matches!(slot.waiter, Waiter::Nobody)
        };
        let concerned = self.operations.in_flight().filter(|(_, slot)| is_concerned(slot));
        let concerned: Vec<SlotId> = concerned.map(|(id, _)| id).collect();
        if concerned.is_empty() {
            return self.submitter.note_loss(None, loss);
        }
        self.completions.allow_doom();
        for id in concerned {
            self.operations.doom(id, loss.clone());
            self.cancel(id);
        }
    }

    /// Forgets a peer whose entry has been removed.
    pub(crate) fn forget_peer(&mut self, peer: Peer, id: PeerId) {
        self.peers.remove(peer);
        self.submitter.take_loss(Some(id));
    }

    /// Ends the slots that wait for a connection or a group, and notices a connection's end.
    #[cold]
    pub(super) fn read_events(&mut self) {
        let Some(events) = self.parts.events.clone() else { return };
        loop {
            let (token, error, data) = match events.read(false) {
                Ok(None) => return,
                Ok(Some(Event::Connected { source, data })) => (source, None, data),
                Ok(Some(Event::Joined { source })) => (source, None, Vec::new()),
                Ok(Some(Event::Shutdown { source })) => {
                    self.disconnect();
                    (source, Some(Errno::ECONNRESET.into()), Vec::new())
                }
                Ok(Some(_)) => continue,
                Err(_) => match events.read_failure(false) {
                    Some(failure) => (failure.source, Some(failure.error), failure.data),
                    None => return,
                },
            };
            self.operations.end_by_event(token, error, data);
        }
    }

    /// Records that the connection has ended, so that no operation waits for ever.
    pub(crate) fn disconnect(&mut self) {
        self.submitter.disconnect();
        // What arrived before the end still finds its receive.
        self.advance();
        let posted = self.operations.in_flight().filter(|(_, slot)| slot.phase == Phase::Posted);
        for id in posted.map(|(id, _)| id).collect::<Vec<_>>() {
            self.cancel(id);
        }
    }

    pub(super) fn may_sleep(&self) -> bool {
        self.may_sleep
    }

    /// Sleeps on this thread until the slot may have ended.
    pub(super) fn sleep(&self, id: SlotId, deadline: Option<Instant>) {
        let queues = WaitSet::of(&self.parts);
        if !self.operations[id].has_ended() && queues.arm() {
            queues.sleep(deadline, self.submitter.has_transmit_backlog());
        }
    }

    /// Has `waker` woken when the slot ends. `driver` makes a waker that enters the driver.
    pub(super) fn subscribe(
        &mut self,
        id: SlotId,
        waker: Waker,
        driver: impl FnOnce() -> Waker,
    ) -> Poll<()> {
        self.completions.flush(&mut self.operations);
        self.readiness.get_or_insert_with(|| (WaitSet::of(&self.parts).readiness(), driver()));
        self.operations.subscribe(id, waker)
    }

    /// Makes sure that sleeping tasks will be woken, and returns those to wake now.
    #[inline]
    pub(super) fn rearm(&mut self) -> Vec<Waker> {
        if self.operations.has_sleepers() {
            self.arm_for_sleepers();
        }
        self.operations.take_wakers()
    }

    fn arm_for_sleepers(&mut self) {
        let armed = (0..ATTEMPTS_TO_SLEEP).any(|_| {
            self.advance();
            self.read_events();
            !self.operations.has_sleepers() || WaitSet::of(&self.parts).arm()
        });
        let tick = !armed || self.submitter.has_transmit_backlog();
        if self.operations.has_sleepers()
            && let Some((readiness, driver)) = &mut self.readiness
        {
            readiness.register(&mut Context::from_waker(driver), tick);
        }
    }
}
