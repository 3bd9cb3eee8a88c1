//! One endpoint's objects, and the life of an operation from its start to its completion.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::mem::{MaybeUninit, take};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use weft_api::{
    Access, Caps, Completion, EndpointType, Errno, Error, Event, Failure, Flags, Group, Mode,
    PeerId, Result, Waitable,
};

use super::memory::Memory;
use super::peers::{Peers, stamp};
use super::sleep::{Alarm, TICK, Waiting, sleep_on};
use super::slots::{Phase, Role, SlotId, Slots};
use super::work::Work;
use crate::raw::Parts;
use crate::{Buffer, Envelope};

/// Completions taken from the queue in one call.
const BATCH: usize = 32;

/// How often to empty the queues before a sleep, so that a busy peer cannot hold the lock.
const ATTEMPTS_TO_SLEEP: usize = 16;

/// Operations that must not overtake each other: the receives, or all that go to one peer.
type Lane = Option<PeerId>;

/// This endpoint's place in a collective group.
pub(crate) struct Membership {
    pub(crate) group: Arc<dyn Group>,
    pub(crate) members: Vec<PeerId>,
    pub(crate) rank: usize,
}

/// Fields drop in order: the endpoint, the registrations that it uses, and then the buffers.
pub(crate) struct State {
    alarm: Option<(Alarm, Waker)>,
    pub(crate) groups: HashMap<u32, Membership>,
    pub(crate) parts: Parts,
    pub(crate) memory: Memory,
    pub(crate) slots: Slots,
    pub(crate) peers: Peers,
    /// Operations that the provider had no room for. No lane is empty.
    backlog: BTreeMap<Lane, VecDeque<(SlotId, Work)>>,
    /// Buffers for the operands of atomic operations.
    pub(crate) spare: Vec<Buffer>,
    /// How many slots hold a waker.
    sleepers: usize,
    /// Wakers to wake once the lock is free.
    due: Vec<Waker>,
    polls: Waiting,
    /// The peer has ended the connection.
    ended: bool,
    pub(crate) may_sleep: bool,
}

impl State {
    /// Opens the objects with `open`, which gets the slot that a connection's events will end.
    pub(crate) fn new(
        mode: Mode,
        may_sleep: bool,
        open: impl FnOnce(SlotId) -> Result<Parts>,
    ) -> Result<(Self, SlotId)> {
        let mut slots = Slots::new(mode.intersects(Mode::CONTEXT | Mode::CONTEXT2));
        // Never released, so that the endpoint's token cannot come to mean another slot.
        let connection = slots.acquire();
        slots[connection].phase = Phase::Expecting;
        let parts = open(connection)?;
        let state = Self {
            alarm: None,
            groups: HashMap::new(),
            memory: Memory::new(&parts.info, &parts.domain, &parts.endpoint),
            parts,
            slots,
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

    /// Gives the provider's objects up. Memory that they may still reach is leaked.
    pub(crate) fn into_parts(self) -> Parts {
        if self.slots.in_flight().next().is_some() {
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

    /// Starts an operation on `target`, or records why there is none. Either way the slot ends.
    ///
    /// # Safety
    /// Every range that `work` names lies within `buffer`.
    #[inline(always)]
    pub(crate) unsafe fn start(
        &mut self,
        target: Result<PeerId>,
        work: Work,
        buffer: Buffer,
    ) -> SlotId {
        let id = self.slots.acquire();
        let slot = &mut self.slots[id];
        // A free slot's buffer is empty, so there is nothing to drop.
        std::mem::forget(std::mem::replace(&mut slot.buffer, buffer));
        slot.role = work.role();
        match target {
            Ok(target) => {
                slot.target = target;
                let behind = !self.backlog.is_empty() && self.backlog.contains_key(&self.lane(id));
                if behind || !self.post(id, &work) {
                    self.enqueue(id, work);
                }
            }
            Err(error) => self.fail(id, error),
        }
        id
    }

    /// A slot that has failed already.
    pub(crate) fn refuse(&mut self, error: Error) -> SlotId {
        let id = self.slots.acquire();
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

    #[inline]
    pub(crate) fn inject(&mut self, peer: PeerId, to: &Envelope, payload: &[u8]) -> Result<()> {
        let flags = to.flags & (Flags::TAGGED | Flags::REMOTE_CQ_DATA);
        let outcome = match self.backlog.contains_key(&Some(peer)) {
            false => self.parts.endpoint.inject(payload, peer, to.tag, to.data, flags),
            true => Err(Errno::EAGAIN.into()),
        };
        outcome.inspect_err(|_| self.advance())
    }

    fn lane(&self, id: SlotId) -> Lane {
        let slot = &self.slots[id];
        (slot.role != Role::Receive).then_some(slot.target)
    }

    #[cold]
    fn enqueue(&mut self, id: SlotId, work: Work) {
        self.slots[id].phase = Phase::Queued;
        self.backlog.entry(self.lane(id)).or_default().push_back((id, work));
    }

    /// Hands the slot's work to the provider. Returns false if there is no room for it yet.
    #[inline(always)]
    fn post(&mut self, id: SlotId, work: &Work) -> bool {
        match self.try_post(id, work) {
            Ok(()) => {
                self.slots[id].phase = Phase::Posted;
                if self.ended {
                    self.cancel(id);
                }
            }
            Err(error) if error.errno() == Errno::EAGAIN => return false,
            Err(error) => self.fail(id, error),
        }
        true
    }

    #[inline(always)]
    fn try_post(&mut self, id: SlotId, work: &Work) -> Result<()> {
        let context = self.slots.context(id);
        let slot = &mut self.slots[id];
        let mut descriptor = None;
        if self.memory.registers_buffers {
            let collective =
                Access::from_bits_retain((self.parts.info.caps & Caps::COLLECTIVE).bits());
            descriptor = Some(self.memory.descriptor(&mut slot.buffer, collective)?);
        }
        let endpoint = &*self.parts.endpoint;
        // SAFETY: `start` was promised that the work fits the buffer, which leaves its slot only
        // once the slot is done or the endpoint has been dropped.
        unsafe {
            work.post(endpoint, slot.target, &mut slot.buffer, descriptor.as_slice(), context)
        }
    }

    #[cold]
    fn retry(&mut self) {
        let mut backlog = take(&mut self.backlog);
        backlog.retain(|_, lane| {
            while lane.front().is_some_and(|(id, work)| self.post(*id, work)) {
                lane.pop_front();
            }
            !lane.is_empty()
        });
        self.backlog = backlog;
    }

    /// Whether the slot's operation has ended, after one look at the queue if it had not.
    #[inline]
    pub(crate) fn advance_to(&mut self, id: SlotId) -> bool {
        match self.slots[id].phase {
            Phase::Done => return true,
            Phase::Expecting => self.read_events(),
            _ => {}
        }
        self.advance();
        self.slots[id].phase == Phase::Done
    }

    /// As [`advance_to`](Self::advance_to), for a caller that never sleeps and so would never
    /// notice the end of a connection.
    #[inline]
    pub(crate) fn poll_once(&mut self, id: SlotId) -> bool {
        let done = self.advance_to(id);
        if !done && self.polls.is_due() {
            self.read_events();
        }
        done
    }

    /// Drives the provider, and ends the operations that it has completed.
    pub(crate) fn advance(&mut self) {
        let mut entries = [MaybeUninit::<Completion>::uninit(); BATCH];
        let mut sources =
            self.parts.info.caps.contains(Caps::SOURCE).then_some([PeerId::ANY; BATCH]);
        let sources = sources.as_mut().map_or(&mut [][..], |sources| sources);
        match self.parts.queue.read(&mut entries, sources) {
            Ok(entries) => {
                for (position, entry) in entries.iter().enumerate() {
                    let source = sources.get(position).copied().unwrap_or(PeerId::ANY);
                    if let Some(id) = self.record(entry, source) {
                        self.end(id);
                    }
                }
            }
            Err(_) => self.read_failure(),
        }
        if !self.backlog.is_empty() {
            self.retry();
        }
    }

    #[inline]
    fn record(&mut self, completion: &Completion, source: PeerId) -> Option<SlotId> {
        // SAFETY: every context on this queue came from `try_post`.
        let id = unsafe { self.slots.of_context(completion.context) }?;
        let slot = &mut self.slots[id];
        assert!(slot.phase == Phase::Posted, "the provider completed an operation twice");
        if slot.role == Role::Receive {
            slot.buffer.set_received(completion.len);
            (slot.completion, slot.source) = (*completion, source);
        }
        Some(id)
    }

    #[cold]
    fn read_failure(&mut self) {
        let Some(Failure { completion, error, overflow, source, .. }) =
            self.parts.queue.read_failure()
        else {
            return;
        };
        let Some(id) = self.record(&completion, source) else { return };
        let error = match error.errno() {
            Errno::ETRUNC => Errno::ETRUNC.because(format!(
                "a message of {} bytes does not fit a buffer of {}",
                completion.len.saturating_add(overflow),
                self.slots[id].buffer.capacity(),
            )),
            Errno::ECANCELED if self.parts.info.endpoint.kind == EndpointType::MSG => {
                // A provider flushes a broken connection's operations before or after it says so.
                self.read_events();
                if self.ended {
                    Errno::ECONNRESET.because("the connection has ended")
                } else {
                    error
                }
            }
            _ => error,
        };
        self.fail(id, error);
    }

    /// Ends the slots that wait for a connection or a group, and notices a connection's end.
    #[cold]
    pub(crate) fn read_events(&mut self) {
        let Some(events) = self.parts.events.clone() else { return };
        loop {
            let (token, outcome) = match events.read(false) {
                Ok(None) => return,
                Ok(Some(Event::Connected { source, data })) => (source, Ok(data)),
                Ok(Some(Event::Joined { source })) => (source, Ok(Vec::new())),
                Ok(Some(Event::Shutdown { source })) => {
                    self.hang_up();
                    (source, Err((Errno::ECONNRESET.into(), Vec::new())))
                }
                Ok(Some(_)) => continue,
                Err(_) => match events.read_failure(false) {
                    Some(failure) => (failure.source, Err((failure.error, failure.data))),
                    None => return,
                },
            };
            let Some(id) = self.slots.expecting(token) else { continue };
            let (error, data) =
                outcome.map_or_else(|(e, data)| (Some(e), data), |data| (None, data));
            (self.slots[id].error, self.slots[id].buffer) = (error, data.into());
            self.end(id);
        }
    }

    /// Takes note that the connection has ended, so that no operation waits for ever.
    pub(crate) fn hang_up(&mut self) {
        self.ended = true;
        // What arrived before the end still finds its receive.
        self.advance();
        let posted = self.slots.in_flight().filter(|(_, slot)| slot.phase == Phase::Posted);
        for id in posted.map(|(id, _)| id).collect::<Vec<_>>() {
            self.cancel(id);
        }
    }

    #[cold]
    fn fail(&mut self, id: SlotId, error: Error) {
        self.slots[id].error = Some(error);
        self.end(id);
    }

    #[inline]
    fn end(&mut self, id: SlotId) {
        let slot = &mut self.slots[id];
        slot.phase = Phase::Done;
        if slot.abandoned || slot.waker.is_some() {
            self.unsubscribe(id);
            if take(&mut self.slots[id].abandoned) {
                self.discard(id);
            }
        }
    }

    fn discard(&mut self, id: SlotId) {
        self.slots[id].error = None;
        self.slots.release(id);
    }

    /// Ends the operation with `ECANCELED` if it has not started.
    pub(crate) fn cancel(&mut self, id: SlotId) {
        match self.slots[id].phase {
            // If it is too late, the operation ends by itself.
            Phase::Posted => drop(self.parts.endpoint.cancel(self.slots.context(id))),
            Phase::Queued => {
                let key = self.lane(id);
                let lane = self.backlog.get_mut(&key).expect("a queued slot is in its lane");
                lane.iter().position(|entry| entry.0 == id).map(|place| lane.remove(place));
                if lane.is_empty() {
                    self.backlog.remove(&key);
                }
                self.fail(id, Errno::ECANCELED.into());
            }
            _ => {}
        }
    }

    /// Lets go of an operation whose outcome nobody will take.
    pub(crate) fn abandon(&mut self, id: SlotId) {
        if self.slots[id].phase == Phase::Done {
            return self.discard(id);
        }
        self.unsubscribe(id);
        self.slots[id].abandoned = true;
        if self.slots[id].role == Role::Receive {
            self.cancel(id);
        }
    }

    /// Whether an operation that has not ended names this peer, or with `collective` this group.
    pub(crate) fn is_in_use(&self, target: PeerId, collective: bool) -> bool {
        (self.slots.in_flight())
            .any(|(_, slot)| slot.target == target && (slot.role == Role::Collective) == collective)
    }

    fn queues(&self) -> impl ExactSizeIterator<Item = &dyn Waitable> {
        let queue: &dyn Waitable = &*self.parts.queue;
        let events = self.parts.events.as_deref().map(|events| events as &dyn Waitable);
        [queue, events.unwrap_or(queue)].into_iter().take(1 + usize::from(events.is_some()))
    }

    /// Prepares the descriptors for a sleep. Returns false if there is something to read.
    fn arm(&self) -> bool {
        !self.queues().any(|queue| queue.try_wait().is_err_and(|e| e.errno() == Errno::EAGAIN))
    }

    /// Room for a transmit may come without any completion, so no descriptor reports it.
    fn waits_for_room(&self) -> bool {
        self.backlog.last_key_value().is_some_and(|(lane, _)| lane.is_some())
    }

    /// Sleeps on this thread until the slot may have ended.
    pub(super) fn sleep(&mut self, id: SlotId, deadline: Option<Instant>) {
        if self.slots[id].phase == Phase::Done || !self.arm() {
            return;
        }
        let blind = self.waits_for_room() || self.queues().any(|queue| queue.descriptor().is_err());
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = blind.then_some(TICK).into_iter().chain(left).min();
        sleep_on(self.queues().filter_map(|queue| queue.descriptor().ok()), timeout);
    }

    /// Has `waker` woken when the slot ends. `driver` makes the waker that calls [`watch`](Self::watch).
    pub(super) fn subscribe(
        &mut self,
        id: SlotId,
        waker: Waker,
        driver: impl FnOnce() -> Waker,
    ) -> Poll<()> {
        if self.alarm.is_none() {
            let alarm = Alarm::new(self.queues().map(|queue| queue.descriptor().ok()));
            self.alarm = Some((alarm, driver()));
        }
        let slot = &mut self.slots[id];
        if slot.phase == Phase::Done {
            return Poll::Ready(());
        }
        if !slot.waker.as_ref().is_some_and(|known| known.will_wake(&waker)) {
            self.unsubscribe(id);
            self.slots[id].waker = Some(waker);
            self.sleepers += 1;
        }
        Poll::Pending
    }

    /// Dropping a waker may drop a task with operations of its own, so even that waits for `due`.
    fn unsubscribe(&mut self, id: SlotId) {
        if let Some(waker) = self.slots[id].waker.take() {
            self.sleepers -= 1;
            self.due.push(waker);
        }
    }

    /// Makes sure that sleeping tasks will be woken, and returns those to wake now.
    #[inline]
    pub(super) fn watch(&mut self) -> Vec<Waker> {
        if self.sleepers > 0 {
            self.set_alarm();
        }
        take(&mut self.due)
    }

    fn set_alarm(&mut self) {
        let armed = (0..ATTEMPTS_TO_SLEEP).any(|_| {
            self.advance();
            self.read_events();
            self.sleepers == 0 || self.arm()
        });
        let tick = !armed || self.waits_for_room();
        if let (Some((alarm, driver)), 1..) = (&mut self.alarm, self.sleepers) {
            alarm.set(&mut Context::from_waker(driver), tick);
        }
    }
}
