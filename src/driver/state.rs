//! Everything that one endpoint owns, and the steps that involve several of its parts.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use weft_api::{
    Address, AddressVector, Caps, Completion, EndpointType, Errno, Error, Event, Group, PeerId,
    Result, headroom,
};

use super::batches;
use super::completions::{Completions, Failed, Found};
use super::memory::Memory;
use super::operations::{Leftovers, Operations};
use super::peers::{Peers, STRANGER, stamp};
use super::posting::Posting;
use super::receives::{Receives, evicted};
use super::sleep::{Readiness, WaitSet};
use super::slots::{Hold, Phase, Role, Slot, SlotId, Waiter};
use super::submitter::Submitter;
use super::wait::PollCount;
use super::work::{Wish, Work};
use crate::directory::Directory;
use crate::raw::Parts;
use crate::registrar::Registrar;
use crate::{Batch, Buffer, Envelope, Peer};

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
    receives: Receives,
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
        (registrar, directory): (Arc<Registrar>, Arc<Directory>),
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
            memory: Memory::new(&parts.info, registrar, &parts.endpoint),
            parts,
            operations,
            receives: Receives::default(),
            peers: Peers::new(directory),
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

    pub(crate) fn addresses(&self) -> Result<&dyn AddressVector> {
        let connected = || Errno::EOPNOTSUPP.because("a connection has exactly one peer");
        self.parts.addresses.as_deref().ok_or_else(connected)
    }

    fn receives(&mut self) -> (&mut Receives, Posting<'_>) {
        let Self { receives, operations, submitter, completions, memory, parts, .. } = self;
        (receives, Posting { operations, submitter, completions, memory, parts })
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
        (self.operations.in_use())
            .filter(|(_, slot)| slot.is_open())
            .any(|(_, slot)| slot.target == target && (slot.role == Role::Collective) == collective)
    }

    /// Starts a transmit that needs `caps` on `target`. If it cannot start, its slot holds the error.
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
            Ok(target) if self.has_fast_path(caps, &buffer) => target,
            // SAFETY: the caller's promise.
            target => return unsafe { self.start_slowly(caps, target, work, buffer) },
        };
        let id = self.operations.begin(target, work.role(), buffer);
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { self.submitter.post_fast(&mut self.operations[id], id, work) }
        {
            self.submitter.enqueue_or_fail(&mut self.operations, id, work, error);
        }
        id
    }

    /// The same for a receive.
    #[inline(always)]
    pub(crate) fn start_receive(
        &mut self,
        caps: Caps,
        target: Result<PeerId>,
        wish: Wish,
        buffer: Buffer,
    ) -> SlotId {
        let target = match target {
            Ok(target) if self.has_fast_path(caps, &buffer) && self.receives.are_clear() => target,
            // SAFETY: a receive names only the buffer's capacity.
            target => return unsafe { self.start_slowly(caps, target, Work::Recv(wish), buffer) },
        };
        let id = self.operations.begin(target, Role::Receive, buffer);
        let slot = &mut self.operations[id];
        slot.wish = wish;
        self.receives.number(slot);
        // SAFETY: as above.
        if let Err(error) = unsafe { self.submitter.post_fast(slot, id, Work::Recv(wish)) } {
            self.receives.wait_or_fail(&mut self.operations, id, error);
        }
        id
    }

    #[inline(always)]
    fn has_fast_path(&self, caps: Caps, buffer: &Buffer) -> bool {
        self.submitter.has_fast_path(caps) && self.operations.has_room() && buffer.is_plain()
    }

    /// # Safety
    /// As for [`start`](Self::start).
    #[inline(never)]
    unsafe fn start_slowly(
        &mut self,
        caps: Caps,
        target: Result<PeerId>,
        work: Work,
        mut buffer: Buffer,
    ) -> SlotId {
        if work.role() == Role::Receive && self.receives.need_review() {
            self.review_receives();
        }
        let target = self.require(caps).and(target).and_then(|target| {
            if work.fills_buffer() {
                self.operations.unshare(&mut buffer)?;
            }
            self.operations.make_room().map(|()| target)
        });
        let target = match target {
            Ok(target) => target,
            Err(error) => return self.operations.refuse(error, buffer),
        };
        let id = self.operations.begin(target, work.role(), buffer);
        if let Work::Recv(wish) = work {
            let (receives, mut posting) = self.receives();
            posting.operations[id].wish = wish;
            receives.number(&mut posting.operations[id]);
            receives.start(&mut posting, id);
        } else {
            // SAFETY: the caller's promise.
            unsafe { self.submitter.submit(&mut self.operations, &mut self.memory, id, work) };
        }
        id
    }

    pub(crate) fn start_batch(&mut self, peer: Peer, batch: Batch) -> SlotId {
        let caps = if batch.notification.is_some() { Caps::RMA | Caps::TAGGED } else { Caps::RMA };
        let target = self.require(caps).and_then(|()| self.peers.id(peer));
        batches::start(&mut self.receives().1, target, batch)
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
        let id = self.peers.id(peer)?;
        self.submitter.take_loss(id).map_or(Ok(()), Err)?;
        self.submitter.restore_fast_path(&self.memory);
        match self.submitter.has_backlog_for(id) {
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
        let slot = &mut self.operations[id];
        slot.is_cancelled = true;
        match slot.role {
            _ if slot.has_outcome() || slot.hold.is_some_and(|hold| !hold.is_passing()) => {}
            Role::Receive if slot.hold.is_some() || slot.phase == Phase::Queued => {
                self.withdraw_receive(id, Hold::Cancelled);
            }
            Role::Batch => {
                let is_part = |waiter: &Waiter| matches!(*waiter, Waiter::Batch(it, _) if it == id);
                for part in self.operations.select(|slot| is_part(&slot.waiter)) {
                    self.submitter.cancel(&mut self.operations, part);
                }
            }
            _ => self.submitter.cancel(&mut self.operations, id),
        }
    }

    /// Lets go of an operation whose outcome nobody will take. Returns whether the endpoint must
    /// still be driven for it.
    pub(crate) fn abandon(&mut self, id: SlotId) -> bool {
        self.completions.flush(&mut self.operations);
        if self.operations[id].role != Role::Receive {
            return self.operations.abandon(id);
        }
        self.operations.unsubscribe(id);
        let (receives, mut posting) = self.receives();
        receives.withhold(&mut posting, id, Hold::Dropped);
        // Mostly the provider has cancelled it, and no other receive need be disturbed.
        while self.operations[id].phase == Phase::Posted && self.read_queue(None) != Found::Nothing
        {
        }
        let (receives, mut posting) = self.receives();
        receives.give_back(&mut posting, id);
        false
    }

    /// Has a receive end, and leave any message to the next.
    fn withdraw_receive(&mut self, id: SlotId, hold: Hold) {
        let (receives, mut posting) = self.receives();
        receives.withhold(&mut posting, id, hold);
        receives.give_back(&mut posting, id);
    }

    /// Brings the receives up to date with those that were dropped, and with the provider's room.
    #[cold]
    fn review_receives(&mut self) {
        self.completions.flush(&mut self.operations);
        loop {
            if self.receives.need_recall() {
                let (receives, mut posting) = self.receives();
                receives.recall(&mut posting);
                while self.read_queue(None) != Found::Nothing {}
            }
            let (receives, mut posting) = self.receives();
            receives.review(&mut posting);
            if !receives.need_recall() {
                return;
            }
        }
    }

    /// The completion of an operation that has succeeded, whose slot the caller now releases.
    #[inline(always)]
    pub(crate) fn take_success(&mut self, id: SlotId) -> Option<Completion> {
        self.completions.take_success(&mut self.operations, id, || !self.receives.need_recall())
    }

    /// Whether the slot has its outcome, after at most `polls` reads of the queue.
    #[inline(always)]
    pub(crate) fn advance_to(&mut self, id: SlotId, polls: u32) -> bool {
        if self.completions.is_next(id) {
            return true;
        }
        self.completions.flush(&mut self.operations);
        if self.receives.need_recall() {
            self.review_receives();
        }
        if self.operations[id].phase == Phase::AwaitingEvent {
            self.read_events();
        }
        for _ in 0..polls {
            if self.operations[id].has_outcome() || self.read_completions(Some(id)) == Found::Wanted
            {
                return true;
            }
        }
        self.operations[id].has_outcome()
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

    /// The same until the queue is empty.
    pub(crate) fn drain(&mut self) {
        self.completions.flush(&mut self.operations);
        while self.read_completions(None) != Found::Nothing {}
    }

    /// Reads the queue once, and posts what that makes due.
    #[inline(always)]
    fn read_completions(&mut self, wanted: Option<SlotId>) -> Found {
        let found = self.read_queue(wanted.filter(|_| !self.receives.need_review()));
        if self.submitter.has_backlog()
            | self.operations.has_landed_batch()
            | self.receives.need_review()
        {
            self.post_due();
        }
        found
    }

    #[inline(never)]
    fn post_due(&mut self) {
        if self.submitter.has_backlog() {
            self.submitter.retry(&mut self.operations, &mut self.memory);
        }
        if self.receives.need_review() {
            self.review_receives();
        }
        batches::notify(&mut self.receives().1);
    }

    #[inline(always)]
    fn read_queue(&mut self, wanted: Option<SlotId>) -> Found {
        self.completions
            .read(&mut self.operations, wanted)
            .unwrap_or_else(|error| self.read_failure(&error))
    }

    #[cold]
    fn read_failure(&mut self, announcement: &Error) -> Found {
        match self.completions.take_failure(&mut self.operations) {
            Some(Failed::Operation(id, error)) => self.fail(id, error),
            Some(Failed::Incoming(peer, loss)) => self.fail_receives(peer, &loss),
            Some(Failed::Outgoing(peer, loss)) => self.submitter.note_loss(peer, loss),
            None => {}
        }
        // A queue that fails in any other way would never be found empty.
        if announcement.errno() == Errno::EAVAIL { Found::Others } else { Found::Nothing }
    }

    fn fail(&mut self, id: SlotId, mut error: Error) {
        let is_flushed = error.errno() == Errno::ECANCELED && self.operations[id].hold.is_none();
        if is_flushed && self.parts.info.endpoint.kind == EndpointType::MSG {
            // A provider may flush a broken connection's operations before it reports the shutdown.
            self.read_events();
            if self.submitter.is_disconnected() {
                error = Errno::ECONNRESET.because("the connection has ended");
            }
        }
        self.operations.fail(id, error);
    }

    /// Tells the receives that messages from a peer were lost. A plain one keeps a later message
    /// with its error, and a stream gives that out after it.
    fn fail_receives(&mut self, peer: PeerId, loss: &Error) {
        self.completions.allow_doom();
        for id in self.receives.concerned_by(&self.operations, peer, loss) {
            self.operations.doom(id, loss.clone());
            match self.operations[id].wish.is_streamed {
                true => self.withdraw_receive(id, Hold::Cancelled),
                false => self.cancel(id),
            }
        }
    }

    /// Has receives tell who sent their messages, even if that is no peer.
    pub(crate) fn welcome_strangers(&mut self) {
        self.completions.flush(&mut self.operations);
        self.completions.welcome_strangers(&self.parts);
    }

    /// Whether a receive has matched a message whose payload is still coming.
    pub(crate) fn is_incoming(&self, id: SlotId) -> bool {
        self.parts.endpoint.incoming().iter().any(|it| it.0 == id.context())
    }

    /// The sender of a receive's message, or else its address if that is known.
    pub(crate) fn sender_of(&mut self, id: SlotId) -> Result<Peer, Option<Address>> {
        let slot = &mut self.operations[id];
        match slot.source {
            STRANGER => Err(slot.stranger.take()),
            _ if self.parts.addresses.is_none() => self.peers.handle(PeerId(0)).ok_or(None),
            PeerId::ANY => Err(None),
            source => {
                self.peers.handle(source).map_or_else(|| self.peers.directory.identify(source), Ok)
            }
        }
    }

    /// Has the operations that name a peer end without it, and says whether they have. No new one can start.
    pub(crate) fn evict(&mut self, peer: PeerId) -> Result<bool> {
        self.drain();
        let is_supported = match self.parts.endpoint.evict(peer) {
            Err(error) if error.errno() == Errno::ENOSYS => false,
            outcome => outcome.map(|()| true)?,
        };
        for id in self.operations.select(|slot| slot.is_open() && slot.target == peer) {
            let Slot { role, hold, phase, parts: (_, notification), .. } = self.operations[id];
            match role {
                Role::Batch if notification.is_some() => self.operations.doom(id, evicted()),
                Role::Receive if hold.is_none_or(Hold::is_passing) => {
                    self.withdraw_receive(id, Hold::Evicted)
                }
                Role::Transmit if !is_supported && phase == Phase::Posted => self.cancel(id),
                _ => {}
            }
        }
        self.submitter.fail_backlog(&mut self.operations, peer, &evicted());
        self.drain();
        match self.let_go_of(peer) {
            false if !is_supported => {
                Err(Errno::EOPNOTSUPP
                    .because("this provider cannot stop operations that have begun"))
            }
            has_let_go => Ok(has_let_go),
        }
    }

    /// Says whether no operation names a peer. If so, none can be posted to it again.
    pub(crate) fn let_go_of(&mut self, peer: PeerId) -> bool {
        if self.receives.need_review() {
            self.review_receives();
        }
        if self.is_in_use(peer, false) {
            return false;
        }
        for id in self.operations.select(|slot| slot.role == Role::Receive && slot.target == peer) {
            self.operations[id].target = STRANGER;
        }
        true
    }

    /// A peer's entry has been removed. Its number may become another's, so nothing may be left with it.
    pub(crate) fn forget_peer(&mut self, peer: PeerId, address: &Address) {
        self.drain();
        self.submitter.take_loss(peer);
        self.receives.estrange(peer, address);
        for id in self.operations.select(|slot| slot.has_ended() && slot.source == peer) {
            let slot = &mut self.operations[id];
            (slot.source, slot.stranger) = (STRANGER, Some(address.clone()));
        }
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
        for id in
            self.operations.select(|slot| slot.phase == Phase::Posted && slot.role != Role::Batch)
        {
            self.submitter.cancel(&mut self.operations, id);
        }
    }

    pub(super) fn may_sleep(&self) -> bool {
        self.may_sleep
    }

    /// Sleeps on this thread until the slot may have ended.
    pub(super) fn sleep(&self, id: SlotId, deadline: Option<Instant>) {
        let queues = WaitSet::of(&self.parts);
        if !self.operations[id].has_outcome() && queues.arm() {
            queues.sleep(deadline, self.submitter.has_backlog());
        }
    }

    /// Lets the reactor watch the descriptors. `driver` makes a waker that enters the driver.
    pub(super) fn watch(&mut self, driver: impl FnOnce() -> Waker) {
        self.readiness.get_or_insert_with(|| (WaitSet::of(&self.parts).readiness(), driver()));
    }

    /// Has `waker` woken when the slot has its outcome.
    pub(super) fn subscribe(&mut self, id: SlotId, waker: Waker) -> Poll<()> {
        self.completions.flush(&mut self.operations);
        self.operations.subscribe(id, waker)
    }

    /// Makes sure that sleeping tasks will be woken, and returns what is left for after the lock.
    #[inline]
    pub(super) fn rearm(&mut self) -> Leftovers {
        if self.operations.has_sleepers() {
            self.arm_for_sleepers();
        }
        self.operations.take_leftovers()
    }

    fn arm_for_sleepers(&mut self) {
        let armed = (0..ATTEMPTS_TO_SLEEP).any(|_| {
            self.advance();
            self.read_events();
            !self.operations.has_sleepers() || WaitSet::of(&self.parts).arm()
        });
        let tick = !armed || self.submitter.has_backlog();
        if self.operations.has_sleepers()
            && let Some((readiness, driver)) = &mut self.readiness
        {
            readiness.register(&mut Context::from_waker(driver), tick);
        }
    }
}
