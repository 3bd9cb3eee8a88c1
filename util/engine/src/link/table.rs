//! An endpoint's links, and which of them need a call to the transport.

use std::ops::{Index, IndexMut};

use hashbrown::HashSet;
use weft_api::insight::Census;
use weft_api::{Context, Errno, Error, Flags, Result};
use weft_domain::Resources;
use weft_transport::LinkId;

use super::turns::{Held, StandIn};
use super::{
    Awaited, Credits, Kind, Link, Orders, Outlet, PeerAddress, Phase, Receiver, Replies, Request,
    Sender, Serial, Shortfall,
};
use crate::ages::Standstill;
use crate::completion::Report;
use crate::memory::Pool;
use crate::wire::{Frame, Remote};

pub struct Links {
    orders: Orders,
    slots: Vec<Option<Box<Link>>>,
    count: usize,
    opened: u64,
    /// How many of those the peers called for, and how many ended before they were answered.
    accepted: u64,
    refused: u64,
    /// The links that are busy or closing.
    pending: Vec<LinkId>,
    /// With those, the links that may have requests which have not begun.
    connecting: HashSet<LinkId>,
    /// Whether a link has stopped writing with room left, to let input be read.
    has_yielded: bool,
    /// The direct accesses of all links.
    direct: usize,
    /// Requests that the application believes sent, and that are not yet with the transport.
    unsent_injects: usize,
    /// Requests that have ended, kept so that steady traffic allocates nothing.
    #[expect(clippy::vec_box, reason = "it is the boxes that are used again")]
    spare: Vec<Box<Request>>,
}

impl Links {
    pub fn new(orders: Orders) -> Self {
        let (slots, count, opened, pending, connecting, has_yielded, direct, unsent_injects, spare) =
            Default::default();
        Self {
            orders,
            slots,
            count,
            opened,
            accepted: 0,
            refused: 0,
            pending,
            connecting,
            has_yielded,
            direct,
            unsent_injects,
            spare,
        }
    }

    /// Adds a link that is connecting. The number comes from the transport, and so is checked.
    /// Each side starts with the `first` credits.
    pub fn insert(
        &mut self,
        id: LinkId,
        (address, source): (PeerAddress, u32),
        first: Credits,
    ) -> Result<()> {
        if id.0 >= LinkId::LIMIT || self.get(id).is_some() {
            let fault = format!("the transport gave {} as the number of a new link", id.0);
            return Err(Errno::EIO.because(fault));
        }
        let index = id.0 as usize;
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, || None);
        }
        (self.count, self.opened) = (self.count + 1, self.opened + 1);
        self.connecting.insert(id);
        self.slots[index] = Some(Box::new(Link {
            phase: Phase::Connecting,
            serial: Serial(self.opened),
            name: address.clone(),
            address,
            member: 0,
            is_in_family: false,
            source,
            members: Vec::new(),
            has_opened: false,
            peer_incarnation: 0,
            peer_has_parted: false,
            peer_stays: false,
            goodbye_at: None,
            is_muted: false,
            is_evicted: false,
            cause: None,
            allowance: 0,
            has_served_read: false,
            sender: Sender::new(first, self.orders),
            receiver: Receiver::new(first),
            replies: Replies::default(),
            standstill: Standstill::default(),
        }));
        Ok(())
    }

    /// Exchanges two links that are connecting, with all that waits on them.
    pub fn swap(&mut self, first: LinkId, second: LinkId) {
        assert!(self[first].is_connecting() && self[second].is_connecting());
        self.slots.swap(first.0 as usize, second.0 as usize);
    }

    /// A link that was connecting is ready for what has been queued on it.
    pub fn open(&mut self, id: LinkId) {
        assert!(self[id].is_connecting());
        self.connecting.remove(&id);
        (self[id].phase, self[id].has_opened) = (Phase::Idle, true);
        self.mark_busy(id);
    }

    /// Gives a link up. Its operations fail when the transport has closed it.
    pub fn abandon(&mut self, id: LinkId, cause: Error) {
        let link = &mut self[id];
        if link.is_abandoned() {
            return;
        }
        link.cause = Some(cause);
        match std::mem::replace(&mut link.phase, Phase::Closing) {
            Phase::Busy => {}
            Phase::Ended => link.phase = Phase::Closed,
            _ => self.pending.push(id),
        }
    }

    /// The same, and what the transport has taken need not leave. No link's end waits in the spool.
    pub fn evict(&mut self, id: LinkId) {
        if !std::mem::replace(&mut self[id].is_evicted, true) && self[id].phase == Phase::Closed {
            // The transport is still seeing it off.
            self[id].phase = Phase::Closing;
            self.pending.push(id);
        }
        self.abandon(id, Errno::ECONNABORTED.because("the peer was evicted"));
    }

    /// The transport has closed a link whose input has yet to be read, and may use its number again.
    pub fn end(&mut self, id: LinkId) {
        self.cut(id);
        self[id].phase = if self[id].is_open() { Phase::Ended } else { Phase::Closed };
    }

    /// The endpoint is parting. Takes out the link's requests that need not leave.
    pub fn part(&mut self, id: LinkId) -> impl Iterator<Item = Box<Request>> + use<> {
        self[id].sender.part().into_iter()
    }

    /// Ends what an idle link writes.
    pub fn say_goodbye(&mut self, id: LinkId) {
        let link = &mut self[id];
        assert!(link.is_idle());
        link.goodbye_at = Some(link.sender.confirmations.written());
        self.reply(id, Frame::Goodbye { stays: false });
    }

    /// The transport has closed a link. Returns our own cause, if we had given it up.
    pub fn close(&mut self, id: LinkId) -> Option<Error> {
        self.cut(id);
        self.direct -= self[id].sender.direct.count();
        self[id].phase = Phase::Closed;
        self[id].cause.take()
    }

    fn cut(&mut self, id: LinkId) {
        self.pending.retain(|&pending| pending != id);
        self[id].sender.direct.cut();
    }

    /// Takes out a closed link, all of whose requests have ended.
    pub fn remove(&mut self, id: LinkId) -> Box<Link> {
        let link = self.slots[id.0 as usize].take().expect("a link is removed once");
        assert!(link.phase == Phase::Closed && link.sender.requests() == 0);
        self.count -= 1;
        self.refused += u64::from(!link.has_opened);
        self.connecting.remove(&id);
        link
    }

    #[inline(always)]
    pub fn get(&self, id: LinkId) -> Option<&Link> {
        self.slots.get(id.0 as usize)?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.slots.get_mut(id.0 as usize)?.as_deref_mut()
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn ids(&self) -> impl Iterator<Item = LinkId> {
        (0..).zip(&self.slots).filter(|(_, link)| link.is_some()).map(|(index, _)| LinkId(index))
    }

    /// Up to so many numbers from `start` that links may have, and where the next begin, if any do.
    pub fn range(
        &self,
        start: usize,
        len: usize,
    ) -> (impl Iterator<Item = LinkId> + use<>, Option<usize>) {
        let end = self.slots.len().min(start + len);
        let next = (end < self.slots.len()).then_some(end);
        ((start..end).map(|at| LinkId(at as u32)), next)
    }

    /// The newest link is one that a peer has called for.
    pub fn note_accepted(&mut self) {
        self.accepted += 1;
    }

    /// Adds its counts to those of an endpoint's other members.
    pub fn count_into(&self, census: &mut Census) {
        census.open += (self.count - self.connecting.len()) as u64;
        census.requested += self.opened - self.accepted;
        census.accepted += self.accepted;
        census.refused += self.refused;
    }

    /// The most requests that any one link has.
    pub fn most_requests(&self) -> usize {
        self.slots.iter().flatten().map(|link| link.sender.requests()).max().unwrap_or(0)
    }

    /// Waits until no request's payload is being read from a device.
    pub fn release_device_memory(&mut self) {
        self.slots.iter_mut().flatten().for_each(|link| link.sender.release_device_memory());
    }

    /// The links that have something to write, or that the transport is to close.
    #[inline(always)]
    pub fn pending(&self) -> &[LinkId] {
        &self.pending
    }

    /// The link at that place of [`pending`](Self::pending) has had its call, and needs no other.
    /// The last one takes its place.
    pub fn remove_pending(&mut self, place: usize) {
        let id = self.pending.swap_remove(place);
        let link = &mut self[id];
        link.phase = match link.phase {
            Phase::Busy if link.sender.direct.is_empty() => Phase::Idle,
            Phase::Busy => Phase::Direct,
            Phase::Closing => Phase::Closed,
            _ => unreachable!("only busy and closing links are pending"),
        };
    }

    pub fn has_yielded(&self) -> bool {
        self.has_yielded
    }

    pub fn set_yielded(&mut self, has_yielded: bool) {
        self.has_yielded = has_yielded;
    }

    pub fn has_direct_accesses(&self) -> bool {
        self.direct > 0
    }

    /// Makes a link's undecided access its newest direct one.
    pub fn go_direct(&mut self, id: LinkId) {
        self[id].sender.direct_undecided();
        self.direct += 1;
    }

    /// Takes out a link's oldest direct access if it has ended, with its failure.
    pub fn take_ended(&mut self, id: LinkId) -> Option<(Box<Request>, Option<Shortfall>)> {
        let link = &mut self[id];
        let ended = link.sender.direct.take_ended()?;
        link.sender.moved_directly +=
            if ended.1.is_none() { ended.0.reported_len() as u64 } else { 0 };
        if link.phase == Phase::Direct && link.sender.direct.is_empty() {
            link.phase = Phase::Idle;
        }
        self.direct -= 1;
        Some(ended)
    }

    /// Queues the frame of an access that has been direct.
    pub fn resume(&mut self, id: LinkId, request: Box<Request>) {
        self.mark_busy(id).sender.resume(request);
    }

    #[inline(always)]
    fn mark_busy(&mut self, id: LinkId) -> &mut Link {
        let link = self.slots[id.0 as usize].as_deref_mut().expect(IN_USE);
        if link.is_clear() {
            link.phase = Phase::Busy;
            self.pending.push(id);
        }
        link
    }

    /// A link's replies, to add to.
    #[inline(always)]
    pub fn replies(&mut self, id: LinkId) -> &mut Replies {
        &mut self.mark_busy(id).replies
    }

    pub fn reply(&mut self, id: LinkId, frame: Frame<'_>) {
        self.replies(id).push(frame);
    }

    /// Notes credits to give back, and does so if the peer is about to run out.
    #[inline(always)]
    pub fn owe(&mut self, id: LinkId, credits: Credits) {
        if self[id].receiver.credits.owe(credits) {
            self.repay(id);
        }
    }

    #[cold]
    pub fn repay(&mut self, id: LinkId) {
        let frame = self[id].receiver.credits.repay();
        self.reply(id, frame);
    }

    /// Gives the peer the credits that a link starts without.
    pub fn open_windows(&mut self, id: LinkId) {
        let mut rest = Credits::WINDOW;
        rest.subtract(Credits::FIRST);
        self[id].receiver.credits.release(rest);
        self.repay(id);
    }

    /// Whether a new request needs no memory.
    #[inline(always)]
    pub fn has_spare_request(&self) -> bool {
        !self.spare.is_empty()
    }

    pub fn has_unsent_injects(&self) -> bool {
        self.unsent_injects > 0
    }

    /// Writes a request that was posted with `flags`, or queues it. Gives it back if all of its
    /// frame has left.
    #[inline]
    pub fn submit(
        &mut self,
        outlet: &mut Outlet<'_>,
        request: Request,
        flags: Flags,
        pool: &mut Pool,
    ) -> Option<Box<Request>> {
        let mut request = match self.spare.pop() {
            Some(mut spare) => {
                *spare = request;
                spare
            }
            None => Box::new(request),
        };
        request.prepare();
        let id = outlet.link();
        let link = self.slots[id.0 as usize].as_deref_mut().expect(IN_USE);
        link.sender.accept(&mut request);
        let written = link.is_clear()
            && link.sender.write_new(&mut request, outlet, flags.contains(Flags::MORE));
        if flags.contains(Flags::INJECT) && !(written && request.kind() == Kind::Whole) {
            link.sender.hold_inject(&mut request, pool);
            self.unsent_injects += 1;
        }
        if written {
            return Some(request);
        }
        self.mark_busy(id).sender.enqueue(request);
        None
    }

    /// Queues the payload of a long send.
    pub fn send_data(&mut self, id: LinkId, request: Box<Request>) {
        self.mark_busy(id).sender.push_cleared(request);
    }

    /// A request's last frame has left. It completes with its confirmation, or with its answer.
    #[inline]
    pub fn last_frame_written(
        &mut self,
        id: LinkId,
        request: Box<Request>,
        pool: &mut Pool,
        resources: &mut Resources,
    ) {
        let answered = request.is_answered();
        // An entry that waits for the peer's answer promises nothing until then.
        let is_inject = request.is_inject() && !(answered && request.report().writes_entry);
        let is_notice = request.kind() == Kind::Notice;
        let is_reported_early = is_notice && !request.awaits_delivery();
        let turn = self[id].sender.turns.must_hold(&request).then(|| request.number());
        let awaited = self.retire(id, request, pool);
        let sender = &mut self[id].sender;
        if is_inject {
            sender.confirmations.inject_written();
        }
        if is_reported_early {
            // Its write has landed, and need not wait for the peer's processor.
            sender.answers.await_other(awaited.for_late_failure());
        }
        if let Some(number) = turn {
            let stand_in = match answered {
                true => sender.answers.stand_in(&awaited),
                false => sender.confirmations.stand_in(),
            };
            sender.turns.hold(number, Held { awaited, stand_in });
        } else if !answered || is_reported_early {
            sender.confirmations.send_written(resources, awaited.report, awaited.len);
        } else if awaited.report.kind.intersects(Flags::RMA | Flags::ATOMIC) && !is_notice {
            sender.answers.await_access(awaited);
        } else {
            sender.answers.await_other(awaited);
        }
        if sender.turns.held() > 0 {
            sender.report_in_turn(resources);
        }
    }

    /// The peer needs no more of a long send.
    pub fn finish(
        &mut self,
        (id, request): (LinkId, Box<Request>),
        outcome: Result<()>,
        pool: &mut Pool,
        resources: &mut Resources,
    ) {
        let must_hold = outcome.is_ok() && self[id].sender.turns.must_hold(&request);
        let (number, awaited) = (request.number(), self.retire(id, request, pool));
        match must_hold {
            true => self[id].sender.turns.hold(number, Held { awaited, stand_in: StandIn::None }),
            false => awaited.report.finish(resources, awaited.len, outcome),
        }
        self[id].sender.report_in_turn(resources);
    }

    /// Sends an empty read between two requests. Its answer shows that the peer has read all before it.
    pub fn probe(&mut self, id: LinkId) {
        self[id].sender.answers.await_access(Awaited::nothing());
        self.reply(id, Frame::Read(Remote::nothing()));
    }

    /// Ends a request that is in none of its sender's queues. The caller reports it.
    #[inline]
    pub fn retire(&mut self, id: LinkId, mut request: Box<Request>, pool: &mut Pool) -> Awaited {
        self.unsent_injects -= usize::from(request.is_unsent_inject());
        let awaited = self[id].sender.retire(&mut request, pool);
        self.spare.push(request);
        awaited
    }

    /// The reports of all links' requests that have begun, but for those that wait for a match.
    pub fn begun_reports(&mut self) -> impl Iterator<Item = &mut Report> {
        self.slots.iter_mut().flatten().flat_map(|link| link.sender.begun_reports())
    }

    /// Takes out a request that has not begun.
    pub fn cancel(&mut self, context: Context) -> Option<(LinkId, Box<Request>)> {
        self.pending
            .iter()
            .chain(&self.connecting)
            .find_map(|&id| Some((id, self.slots[id.0 as usize].as_mut()?.sender.cancel(context)?)))
    }
}

const IN_USE: &str = "a link is used only until it closes";

impl Index<LinkId> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, id: LinkId) -> &Link {
        self.get(id).expect(IN_USE)
    }
}

impl IndexMut<LinkId> for Links {
    #[inline(always)]
    fn index_mut(&mut self, id: LinkId) -> &mut Link {
        self.get_mut(id).expect(IN_USE)
    }
}
