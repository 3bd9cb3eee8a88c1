//! Our requests on one link: their order, their credits, and the answers that they wait for.
//!
//! ```text
//!              ┌──> direct ──> reported
//!              │       │ with immediate data, or after a failure
//!              │       ▼
//! queued ──────┤    resumed
//!              │       ▼
//!              └──> writing ──> awaiting an answer, or a confirmation ──> reported
//!                    │   ▲
//!                    ▼   │
//!             announced ─> cleared   (a long message; `Rendezvous` holds it while it is announced)
//! ```

use std::collections::VecDeque;
use std::time::Instant;

use weft_api::{Context, Error, Flags};
use weft_domain::Resources;

use super::cancel_index::CancelIndex;
use super::request::{Awaited, FETCHING_ATOMIC, Kind, Order, Request};
use super::turns::{Held, StandIn};
use super::{
    Announcements, Answers, Confirmations, Credits, DirectAccesses, Grants, Orders, Outlet,
    Probing, SendTurns,
};
use crate::completion::{Report, TxId};
use crate::limits::{COPIES, HELD_BACK, QUEUED, UNANSWERED};
use crate::memory::{Outflow, Pool};
use crate::wire::{Head, Violation};

pub struct Sender {
    /// How many direct writes have succeeded that took their immediate data along.
    pub carried_writes: u64,
    /// The bytes of its operations that went beside the stream.
    pub moved_directly: u64,
    credits: Credits,
    /// Whether the peer withholds byte credits.
    peer_is_full: bool,
    /// The message credits that we have had in all.
    received: u64,
    /// Whether no more than the first credits have come.
    is_unheard: bool,
    /// Since when messages are refused for lack of credits, and whether that has been said.
    held_since: Option<Instant>,
    has_warned: bool,
    /// Whether the endpoint is parting, and so reads nothing that a request could wait for.
    is_parting: bool,

    orders: Orders,
    /// The request whose frame is partly written, and whether it came from `queued`.
    writing: Option<Box<Request>>,
    is_writing_queued: bool,
    /// Long sends whose payload the peer has asked for.
    cleared: VecDeque<Box<Request>>,
    /// A long write, between two of its pieces.
    long_write: Option<Box<Request>>,
    /// Accesses that have been direct, and now have a frame to write.
    resumed: VecDeque<Box<Request>>,
    /// Requests that have not begun.
    queued: VecDeque<Box<Request>>,
    cancel_index: CancelIndex,
    /// How many requests it has had.
    accepted: u64,
    pub turns: SendTurns,
    pub answers: Answers,
    pub direct: DirectAccesses,
    pub grants: Grants,
    pub probing: Probing,
    pub announcements: Announcements,
    pub confirmations: Confirmations,
    outflow: Outflow,

    /// Accesses that are not yet among the `answers`. A send may wait for its match for ever, so it
    /// counts only once it is written.
    to_be_answered: usize,
    /// Queued messages that wait for byte credits.
    unfunded: usize,
    /// Queued messages that wait for message credits.
    unpaid: usize,
    /// Requests that hold an injected payload, and the bytes of those.
    unsent_injects: usize,
    copied: usize,
}

/// What a new operation needs of its link.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    pub credits: Credits,
    pub answer: bool,
    /// Whether its payload may have to be copied.
    pub copy: bool,
    /// Whether it can wait for the peer's first credits. An inject cannot: they may never come.
    pub is_patient: bool,
}

/// How a short message can be paid for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CreditStatus {
    AtHand,
    /// The credits are on their way back.
    Later,
    /// The peer holds too many unexpected messages, so this one must be announced.
    Withheld,
}

/// What [`Sender::start_request`] found.
pub(super) enum Next {
    /// A frame of this length has begun.
    Started(usize),
    /// The first in the queue is to be announced, and needs a number for that.
    Unfunded(usize),
    /// The first in the queue has to choose its path.
    Undecided,
    /// The first in the queue waits for an announcement, and the peer is to learn of that.
    Probe,
    HeldBack,
    Nothing,
}

/// How far [`Sender::write`] got.
pub(super) enum Written {
    Part,
    /// A piece, after which another is to come.
    Piece,
    All(Box<Request>),
}

impl Sender {
    pub(super) fn new(first: Credits, orders: Orders) -> Self {
        Self {
            credits: first,
            peer_is_full: false,
            received: first.messages as u64,
            is_unheard: first != Credits::WINDOW,
            held_since: None,
            has_warned: false,
            carried_writes: 0,
            moved_directly: 0,
            is_parting: false,
            orders,
            probing: Probing::default(),
            writing: None,
            is_writing_queued: false,
            cleared: VecDeque::new(),
            long_write: None,
            resumed: VecDeque::new(),
            queued: VecDeque::new(),
            cancel_index: CancelIndex::default(),
            accepted: 0,
            turns: SendTurns::default(),
            answers: Answers::default(),
            direct: DirectAccesses::default(),
            grants: Grants::default(),
            outflow: Outflow::default(),
            announcements: Announcements::new(),
            confirmations: Confirmations::default(),
            to_be_answered: 0,
            unfunded: 0,
            unpaid: 0,
            unsent_injects: 0,
            copied: 0,
        }
    }

    /// All of its requests, queued or begun.
    pub fn requests(&self) -> usize {
        self.queued.len() + self.begun()
    }

    fn begun(&self) -> usize {
        usize::from(self.writing.is_some())
            + self.cleared.len()
            + usize::from(self.long_write.is_some())
            + self.resumed.len()
            + self.answers.count()
            + self.direct.count()
            + self.announcements.outstanding()
            + self.confirmations.sends()
            + self.turns.held()
    }

    /// The numbers of its oldest requests: unwritten, unanswered, unconfirmed and direct. And that
    /// of the message credit which it lacks.
    pub(super) fn fronts(&self) -> [Option<u64>; 5] {
        let begun = self.writing.iter().chain(&self.long_write);
        let waiting = [&self.cleared, &self.resumed, &self.queued].map(VecDeque::front);
        let unwritten = begun.chain(waiting.into_iter().flatten()).map(|it| it.number()).min();
        let direct = (!self.direct.is_empty()).then(|| self.direct.ended());
        let credit = (self.credits.messages == 0).then_some(self.received);
        [unwritten, self.answers.front(), self.confirmations.front(), direct, credit]
    }

    /// What it may still send, and whether the peer withholds byte credits.
    pub fn credits(&self) -> (Credits, bool) {
        (self.credits, self.peer_is_full)
    }

    /// How many messages have been posted, and not cancelled.
    pub fn messages_posted(&self) -> u64 {
        self.received + self.unpaid as u64 - self.credits.messages as u64
    }

    /// How many of its requests are to change the peer's memory.
    pub fn writes(&self) -> u64 {
        let begun = self.writing.iter().chain(&self.long_write).chain(&self.resumed);
        let kinds = begun.chain(&self.queued).map(|request| request.report().kind);
        let unwritten = kinds.filter(|kind| kind.intersects(Flags::WRITE | Flags::ATOMIC)).count();
        (unwritten + self.answers.writes() + self.direct.writes()) as u64
    }

    /// How many injects are not yet with the transport, and their bytes.
    pub fn unsent_injects(&self) -> (usize, usize) {
        (self.unsent_injects, self.copied)
    }

    pub fn has_frames_to_write(&self) -> bool {
        self.writing.is_some()
            || !self.cleared.is_empty()
            || self.long_write.is_some()
            || !self.resumed.is_empty()
            || !self.queued.is_empty()
    }

    /// How many requests have not begun.
    pub fn queued(&self) -> usize {
        self.queued.len()
    }

    #[inline(always)]
    pub fn has_room(&self, needs: Needs) -> bool {
        (self.can_pay(needs.credits) || needs.is_patient && self.is_unheard)
            && self.queued.len() < QUEUED
            && (!needs.answer || self.may_ask())
            && (!needs.copy || self.copied < COPIES)
    }

    /// Whether one more request may wait for an answer.
    #[inline(always)]
    pub fn may_ask(&self) -> bool {
        self.to_be_answered + self.answers.count() < UNANSWERED
    }

    #[inline(always)]
    pub fn can_afford(&self, cost: Credits) -> bool {
        self.credits.covers(cost)
    }

    /// Whether credits are at hand, and no earlier message waits for them.
    #[inline(always)]
    fn can_pay(&self, cost: Credits) -> bool {
        self.credits.covers(cost) && (self.unpaid == 0 || cost.messages == 0)
    }

    pub fn credit_status(&self, cost: Credits) -> CreditStatus {
        match self.can_pay(cost) && (cost.bytes == 0 || self.unfunded == 0) {
            true => CreditStatus::AtHand,
            false if self.peer_is_full => CreditStatus::Withheld,
            false => CreditStatus::Later,
        }
    }

    /// An operation has been refused. Says, once, that message credits have long been lacking.
    pub fn is_newly_held_back(&mut self, now: impl FnOnce() -> Instant) -> bool {
        if self.credits.messages > 0 || self.is_unheard || self.has_warned {
            return false;
        }
        let now = now();
        self.has_warned = now - *self.held_since.get_or_insert(now) >= HELD_BACK;
        self.has_warned
    }

    /// Pays for a message that left without becoming a request.
    #[inline(always)]
    pub fn spend(&mut self, cost: Credits) {
        self.credits.subtract(cost);
    }

    pub fn credit_arrived(&mut self, credits: Credits, full: bool) -> Result<(), Violation> {
        self.credits.add(credits);
        self.received += credits.messages as u64;
        (self.peer_is_full, self.is_unheard) = (full, false);
        self.held_since.take_if(|_| credits.messages > 0);
        if Credits::WINDOW.covers(self.credits) { Ok(()) } else { Err("more credit than it owed") }
    }

    /// Counts a new request, and spends its credits.
    #[inline(always)]
    pub(super) fn accept(&mut self, request: &mut Request) {
        self.accepted += 1;
        request.set_number(self.accepted);
        self.to_be_answered += usize::from(request.is_access());
        self.unfunded += usize::from(matches!(request.kind(), Kind::Unfunded(_)));
        if self.can_pay(request.cost()) {
            self.credits.subtract(request.cost());
        } else {
            request.set_unpaid(true);
            self.unpaid += 1;
        }
        if request.order() == Order::Fence {
            self.probing.fence_posted();
        }
        if let Kind::Undecided { .. } = request.kind() {
            let (messages, keeps_behind) =
                (self.messages_posted(), self.orders.access_after_message);
            *request.needs_probe() = self.probing.access_posted(messages, keeps_behind);
        }
    }

    /// Writes what the link takes of a new request, unless that must wait. Says whether all of the
    /// frame has left. The link has nothing else to write.
    #[inline(always)]
    pub(super) fn write_new(
        &mut self,
        request: &mut Request,
        outlet: &mut Outlet<'_>,
        more: bool,
    ) -> bool {
        debug_assert!(!self.has_frames_to_write());
        let is_written = !matches!(request.kind(), Kind::Undecided { .. })
            && !self.waits_for_word(request)
            && !self.waits_for_transfers(request)
            && request.write(outlet, &mut self.outflow, more);
        if is_written && request.has_more_pieces() {
            request.next_piece(Head::default());
            return false;
        }
        is_written
    }

    pub(super) fn hold_inject(&mut self, request: &mut Request, pool: &mut Pool) {
        self.copied += request.hold_inject(pool);
        self.unsent_injects += 1;
    }

    /// Keeps a new request whose frame has not wholly left.
    pub(super) fn enqueue(&mut self, request: Box<Request>) {
        if request.has_begun() {
            assert!(self.writing.replace(request).is_none(), "frames never interleave");
            self.is_writing_queued = false;
        } else {
            self.queued.push_back(request);
        }
    }

    /// Takes a request that has written its last frame, or that fails, out of the counts.
    #[inline]
    pub(super) fn retire(&mut self, request: &mut Request, pool: &mut Pool) -> Awaited {
        self.turns.ended(request);
        self.to_be_answered -= usize::from(request.is_access());
        self.unfunded -= usize::from(matches!(request.kind(), Kind::Unfunded(_)));
        self.unpaid -= usize::from(request.is_unpaid());
        let (awaited, injected) = request.retire(pool);
        self.unsent_injects -= usize::from(injected.is_some());
        self.copied -= injected.unwrap_or(0);
        awaited
    }

    /// Lets the sends whose turn has come complete, now or at their usual end.
    pub(super) fn report_in_turn(&mut self, resources: &mut Resources) {
        while let Some(Held { awaited: Awaited { report, len, .. }, stand_in }) = self.turns.next()
        {
            let place = match stand_in {
                StandIn::None => None,
                StandIn::Unconfirmed(end) => self.confirmations.find(end),
                StandIn::Unanswered(number) => self.answers.find(number),
            };
            match place {
                Some(place) => (*place.0, *place.1) = (report, len),
                None => report.succeed(resources, len),
            }
        }
    }

    /// Whether a request must wait for the peer, though none is queued ahead of it.
    #[inline]
    fn waits_for_word(&self, request: &Request) -> bool {
        let lacks_credits = matches!(request.kind(), Kind::Unfunded(_))
            && self.credits.bytes < Credits::of(request.len()).bytes
            && !self.peer_is_full
            || request.is_unpaid() && self.credits.messages == 0;
        let is_early = match request.order() {
            Order::Message => false,
            Order::Access => {
                self.announcements.any_undecided() && self.orders.access_after_message
                    || request.report().kind.contains(FETCHING_ATOMIC)
                        && self.orders.atomic_after_read
                        && self.answers.awaits_long_read()
            }
            Order::Fence => self.begun() > 0,
        };
        (lacks_credits || is_early) && !self.is_parting
    }

    /// Whether it must wait for payloads that are in pieces, or on the other plane.
    #[inline]
    fn waits_for_transfers(&self, request: &Request) -> bool {
        let Self { orders, long_write, direct, cleared, .. } = self;
        match request.order() {
            Order::Message => {
                (long_write.is_some() || direct.writes() > 0) && orders.message_after_write
            }
            Order::Access => {
                let is_streamed = !matches!(request.kind(), Kind::Undecided { .. });
                long_write.is_some()
                    || !cleared.is_empty() && orders.access_after_message
                    || !direct.is_empty() && is_streamed && orders.among_accesses
            }
            Order::Fence => long_write.is_some() || !cleared.is_empty() || !direct.is_empty(),
        }
    }

    /// Whether the queue cannot move without word from the peer.
    pub fn waits_for_peer(&self) -> bool {
        self.queued.front().is_some_and(|first| {
            self.waits_for_word(first)
                || matches!(first.kind(), Kind::Undecided { .. }) && self.direct.is_empty()
        })
    }

    /// Whether a direct access need wait for no answer.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        !(self.answers.awaits_access()
            && (self.orders.among_accesses || self.probing.is_under_way()))
    }

    /// Whether a direct access may start now, on a plane that does or does not keep order.
    pub fn may_go_direct(&self, plane_keeps_order: bool) -> bool {
        self.is_quiet()
            && !self.direct.has_failure()
            && (plane_keeps_order || !self.orders.among_accesses || self.direct.is_empty())
    }

    /// Whether the immediate data of the undecided write may pass what the stream carries.
    pub fn may_carry_data(&self) -> bool {
        let Orders { among_accesses, access_after_message, .. } = self.orders;
        !among_accesses && !access_after_message && self.undecided().order() != Order::Fence
    }

    /// Whether a direct access on an idle link needs no word from the peer first.
    #[inline]
    pub fn may_skip_the_queue(&self) -> bool {
        self.grants.are_allowed() == Some(true)
            && self.is_quiet()
            && !self.probing.would_probe(self.messages_posted(), self.orders.access_after_message)
    }

    pub fn is_parting(&self) -> bool {
        self.is_parting
    }

    pub fn is_writing(&self) -> bool {
        self.writing.is_some()
    }

    /// Goes on with the present frame, and gives its request up once all of it has left.
    pub(super) fn write(&mut self, outlet: &mut Outlet<'_>) -> Written {
        let mut request = self.writing.take().expect("a frame has begun");
        if !request.write(outlet, &mut self.outflow, true) {
            // One that has not begun can still be cancelled, and overtaken by replies.
            match self.is_writing_queued && !request.has_begun() {
                true => self.queued.push_front(request),
                false => self.writing = Some(request),
            }
            return Written::Part;
        }
        if !request.has_more_pieces() {
            return Written::All(request);
        }
        request.next_piece(Head::default());
        match request.kind() {
            Kind::Data(_) => self.cleared.push_front(request),
            _ => {
                assert!(self.long_write.replace(request).is_none(), "long writes never interleave")
            }
        }
        Written::Piece
    }

    /// Whether what has begun is still to be finished. An endpoint that parts does so only for the
    /// sake of its injects.
    fn goes_on(&self) -> bool {
        !self.is_parting || self.unsent_injects > 0
    }

    /// Whether a long payload waits for its turn.
    pub(super) fn has_pieces(&self) -> bool {
        (!self.cleared.is_empty() || self.long_write.is_some()) && self.goes_on()
    }

    /// Begins the next piece, and returns its length. A write is first, since it holds others back.
    pub(super) fn start_piece(&mut self) -> usize {
        let request = self.long_write.take().or_else(|| self.cleared.pop_front());
        self.start(request.expect("a long payload has its turn"), false)
    }

    fn start(&mut self, request: Box<Request>, is_queued: bool) -> usize {
        let len = request.frame_len();
        assert!(self.writing.replace(request).is_none(), "frames never interleave");
        self.is_writing_queued = is_queued;
        len
    }

    /// Begins the oldest request, unless that must wait.
    pub(super) fn start_request(&mut self) -> Next {
        if self.long_write.is_none()
            && self.goes_on()
            && let Some(request) = self.resumed.pop_front()
        {
            return Next::Started(self.start(request, false));
        }
        let Some(first) = self.queued.front() else {
            return if self.has_frames_to_write() { Next::HeldBack } else { Next::Nothing };
        };
        if self.waits_for_transfers(first) {
            return Next::HeldBack;
        } else if self.waits_for_word(first) {
            let probes = first.order() == Order::Access && self.announcements.take_probe();
            return if probes { Next::Probe } else { Next::HeldBack };
        }
        let first = &mut self.queued[0];
        if let Kind::Undecided { .. } = first.kind() {
            self.probing.turn_has_come(first.number(), std::mem::take(first.needs_probe()));
            return Next::Undecided;
        }
        if first.is_unpaid() {
            first.set_unpaid(false);
            self.credits.subtract(first.cost());
            self.unpaid -= 1;
        }
        if let Kind::Unfunded(_) = first.kind() {
            let Some(left) = self.credits.bytes.checked_sub(Credits::of(first.len()).bytes) else {
                return Next::Unfunded(first.len());
            };
            first.fund();
            (self.credits.bytes, self.unfunded) = (left, self.unfunded - 1);
        }
        let request = self.queued.pop_front().expect("it is the first");
        Next::Started(self.start(request, true))
    }

    /// The first in the queue, which is undecided.
    pub fn undecided(&self) -> &Request {
        &self.queued[0]
    }

    /// It has asked for its grants.
    pub fn note_asked(&mut self) {
        self.queued[0].note_asked();
    }

    /// It takes the stream.
    pub fn stream_undecided(&mut self) {
        self.queued[0].take_stream();
    }

    /// It becomes the newest direct access.
    pub(super) fn direct_undecided(&mut self) {
        self.probing.access_started();
        self.direct.push(self.queued.pop_front().expect("it is the first"));
    }

    pub(super) fn resume(&mut self, request: Box<Request>) {
        self.resumed.push_back(request);
    }

    /// Turns the first in the queue, whose credits are withheld, into an announcement.
    pub fn announce_first(&mut self, send: u32) {
        self.queued[0].announce_instead(send);
        self.unfunded -= 1;
    }

    /// Whether the announcement of that long send is partly written.
    pub fn is_announcing(&self, send: u32) -> bool {
        self.writing.as_ref().is_some_and(|request| request.kind() == Kind::ReadyToSend(send))
    }

    pub(super) fn push_cleared(&mut self, request: Box<Request>) {
        assert!(matches!(request.kind(), Kind::Data(_) | Kind::Handover));
        self.cleared.push_back(request);
    }

    /// Takes out a request that has not begun, and gets its credits back.
    pub(super) fn cancel(&mut self, context: Context) -> Option<Box<Request>> {
        let place = self.cancel_index.take(&self.queued, context)?;
        self.probing.request_cancelled(self.accepted);
        self.queued.remove(place).inspect(|request| self.refund(request))
    }

    fn refund(&mut self, request: &Request) {
        if !request.is_unpaid() {
            self.credits.add(request.cost());
        }
    }

    /// Takes out a context's requests that have not begun, and that none of its injects follows.
    pub fn cancel_all(&mut self, tx: TxId) -> VecDeque<Box<Request>> {
        let last_inject =
            self.queued.iter().rposition(|it| it.report().tx == tx && it.is_unsent_inject());
        let later = self.queued.split_off(last_inject.map_or(0, |place| place + 1));
        let (cancelled, kept): (_, VecDeque<_>) =
            later.into_iter().partition(|it| it.report().tx == tx);
        self.queued.extend(kept);
        cancelled.iter().for_each(|request| self.refund(request));
        if !cancelled.is_empty() {
            self.probing.request_cancelled(self.accepted);
        }
        cancelled
    }

    /// The requests that have a frame to write or may get one, and are out of the transport's reach.
    pub fn requests_mut(&mut self) -> impl Iterator<Item = &mut Request> {
        let begun = self.writing.iter_mut().chain(&mut self.cleared).chain(&mut self.long_write);
        let direct = self.direct.requests_at_rest().chain(&mut self.resumed);
        begun.chain(direct).chain(&mut self.queued).map(|it| &mut **it)
    }

    /// The reports of the requests that have begun, but for those that wait for a match.
    pub(super) fn begun_reports(&mut self) -> impl Iterator<Item = &mut Report> {
        let unwritten =
            self.writing.iter_mut().chain(&mut self.cleared).chain(&mut self.long_write);
        (unwritten.chain(&mut self.resumed).map(|it| it.report_mut()))
            .chain(self.direct.reports_mut())
            .chain(self.answers.all_mut().map(|it| &mut it.report))
            .chain(self.confirmations.reports_mut())
    }

    /// Lets go of the reports and the results of a context's requests that have been written.
    pub fn disown_written(&mut self, tx: TxId) {
        self.answers.disown(tx);
        self.turns.held_mut().filter(|it| it.report.tx == tx).for_each(Awaited::disown);
        let reports = self.confirmations.reports_mut().filter(|report| report.tx == tx);
        reports.for_each(Report::disown);
    }

    /// The endpoint is parting. Takes out the requests that no inject must follow, but for a frame
    /// that has begun. The rest leave without waiting for the peer.
    pub(super) fn part(&mut self) -> VecDeque<Box<Request>> {
        let mut dropped = VecDeque::new();
        if !std::mem::replace(&mut self.is_parting, true) {
            let last_inject = self.queued.iter().rposition(|request| request.is_unsent_inject());
            dropped = self.queued.split_off(last_inject.map_or(0, |place| place + 1));
            let (unpaid, paid): (VecDeque<_>, _) =
                self.queued.drain(..).partition(|request| request.is_unpaid());
            let (needed, unneeded): (_, VecDeque<_>) = (self.cleared.drain(..))
                .partition(|request| request.is_unsent_inject() || last_inject.is_some());
            (self.queued, self.cleared) = (paid, needed);
            dropped.extend(unpaid.into_iter().chain(unneeded));
        }
        if !self.goes_on() {
            dropped.extend(self.cleared.drain(..).chain(self.long_write.take()));
            dropped.append(&mut self.resumed);
        }
        dropped
    }

    /// Takes out the oldest request that is direct or has a frame to write, when the link has closed.
    pub fn take_unwritten(&mut self) -> Option<Box<Request>> {
        self.outflow.end();
        (self.writing.take())
            .or_else(|| self.cleared.pop_front())
            .or_else(|| self.long_write.take())
            .or_else(|| self.resumed.pop_front())
            .or_else(|| self.direct.take_ended().map(|(request, _)| request))
            .or_else(|| self.queued.pop_front())
    }

    /// Why the present frame cannot go on, if its device memory could not be read.
    pub fn failure(&self) -> Option<Error> {
        self.outflow.failure()
    }

    pub(super) fn release_device_memory(&mut self) {
        self.outflow.end();
    }
}
