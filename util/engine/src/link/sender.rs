//! Our requests on one link: their order, their credits, and the answers that they wait for.
//!
//! ```text
//! queued ──> writing ──> awaiting an answer, or a confirmation ──> reported
//!              │   ▲
//!              ▼   │
//!       announced ─> cleared         (a long message; `Rendezvous` holds it while it is announced)
//! ```

use std::collections::VecDeque;

use weft_api::{Context, Errno, Error, Flags};
use weft_domain::Resources;

use super::request::{Awaited, Kind, Order, Request, ResultRoom};
use super::{Announcements, Confirmations, Credits, Outlet};
use crate::completion::{Report, TxId};
use crate::limits::{COPIES, QUEUED, UNANSWERED};
use crate::memory::{Outflow, Pool};
use crate::wire::{Violation, refusal};

pub struct Sender {
    credits: Credits,
    /// Whether the peer withholds byte credits.
    peer_is_full: bool,
    /// The message credits that we have had in all.
    received: u64,
    /// Whether no more than the first credits have come.
    is_unheard: bool,
    /// Whether the endpoint is parting, and so reads nothing that a request could wait for.
    is_parting: bool,

    /// The request whose frame is partly written.
    writing: Option<Box<Request>>,
    /// Long sends whose payload the peer has asked for.
    cleared: VecDeque<Box<Request>>,
    /// Requests that have not begun.
    queued: VecDeque<Box<Request>>,
    /// Requests that are written and wait for their answer, oldest first.
    awaiting: VecDeque<Awaited>,
    pub announcements: Announcements,
    pub confirmations: Confirmations,
    outflow: Outflow,

    /// Requests that will need an answer, and are not yet `awaiting` it.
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

/// What [`Sender::start_next`] found.
pub(super) enum Next {
    Started,
    /// The first in the queue is to be announced, and needs a number for that.
    Unfunded(usize),
    HeldBack,
    Nothing,
}

impl Sender {
    pub(super) fn new(first: Credits) -> Self {
        Self {
            credits: first,
            peer_is_full: false,
            received: first.messages as u64,
            is_unheard: first != Credits::WINDOW,
            is_parting: false,
            writing: None,
            cleared: VecDeque::new(),
            queued: VecDeque::new(),
            awaiting: VecDeque::new(),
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
            + self.awaiting.len()
            + self.announcements.outstanding()
            + self.confirmations.sends()
    }

    /// How many messages have been posted, and not cancelled.
    pub fn messages_posted(&self) -> u64 {
        self.received + self.unpaid as u64 - self.credits.messages as u64
    }

    /// How many of its requests are to change the peer's memory.
    pub fn writes(&self) -> u64 {
        let unwritten = self.writing.iter().chain(&self.queued).map(|request| request.report());
        let reports = unwritten.chain(self.awaiting.iter().map(|awaited| &awaited.report));
        reports.filter(|report| report.kind.intersects(Flags::WRITE | Flags::ATOMIC)).count() as u64
    }

    /// How many injects are not yet with the transport, and their bytes.
    pub fn unsent_injects(&self) -> (usize, usize) {
        (self.unsent_injects, self.copied)
    }

    pub fn has_frames_to_write(&self) -> bool {
        self.writing.is_some() || !self.cleared.is_empty() || !self.queued.is_empty()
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
        self.to_be_answered + self.awaiting.len() < UNANSWERED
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

    /// Pays for a message that left without becoming a request.
    #[inline(always)]
    pub fn spend(&mut self, cost: Credits) {
        self.credits.subtract(cost);
    }

    pub fn credit_arrived(&mut self, credits: Credits, full: bool) -> Result<(), Violation> {
        self.credits.add(credits);
        self.received += credits.messages as u64;
        (self.peer_is_full, self.is_unheard) = (full, false);
        if Credits::WINDOW.covers(self.credits) { Ok(()) } else { Err("more credit than it owed") }
    }

    /// Counts a new request, and spends its credits.
    #[inline(always)]
    pub(super) fn accept(&mut self, request: &mut Request) {
        self.to_be_answered += usize::from(request.is_answered());
        self.unfunded += usize::from(matches!(request.kind(), Kind::Unfunded(_)));
        if self.can_pay(request.cost()) {
            self.credits.subtract(request.cost());
        } else {
            request.set_unpaid(true);
            self.unpaid += 1;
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
        !self.holds_back(request) && request.write(outlet, &mut self.outflow, more)
    }

    pub(super) fn hold_inject(&mut self, request: &mut Request, pool: &mut Pool) {
        self.copied += request.hold_inject(pool);
        self.unsent_injects += 1;
    }

    /// Keeps a new request whose frame has not wholly left.
    pub(super) fn enqueue(&mut self, request: Box<Request>) {
        if request.has_begun() {
            assert!(self.writing.replace(request).is_none(), "frames never interleave");
        } else {
            self.queued.push_back(request);
        }
    }

    /// Takes a request that has written its last frame, or that fails, out of the counts.
    #[inline]
    pub(super) fn retire(&mut self, request: &mut Request, pool: &mut Pool) -> Awaited {
        self.to_be_answered -= usize::from(request.is_answered());
        self.unfunded -= usize::from(matches!(request.kind(), Kind::Unfunded(_)));
        self.unpaid -= usize::from(request.is_unpaid());
        let (awaited, injected) = request.retire(pool);
        self.unsent_injects -= usize::from(injected.is_some());
        self.copied -= injected.unwrap_or(0);
        awaited
    }

    /// Whether a request must wait, though none is queued ahead of it.
    #[inline]
    fn holds_back(&self, request: &Request) -> bool {
        let lacks_credits = matches!(request.kind(), Kind::Unfunded(_))
            && self.credits.bytes < Credits::of(request.len()).bytes
            && !self.peer_is_full
            || request.is_unpaid() && self.credits.messages == 0;
        let is_early = match request.order() {
            Order::Turn => false,
            Order::AfterPayloads => self.announcements.any_undecided(),
            Order::Fence => self.begun() > 0,
        };
        (lacks_credits || is_early) && !self.is_parting
    }

    /// Whether the queue cannot move without word from the peer.
    pub fn waits_for_peer(&self) -> bool {
        self.queued.front().is_some_and(|first| self.holds_back(first))
    }

    pub fn is_parting(&self) -> bool {
        self.is_parting
    }

    pub fn is_writing(&self) -> bool {
        self.writing.is_some()
    }

    /// Goes on with the present frame, and gives its request up once all of it has left.
    pub(super) fn write(&mut self, outlet: &mut Outlet<'_>) -> Option<Box<Request>> {
        if self.writing.as_mut()?.write(outlet, &mut self.outflow, true) {
            return self.writing.take();
        }
        // One that has not begun can still be cancelled, and overtaken by replies.
        if let Some(request) =
            self.writing.take_if(|request| !request.has_begun() && request.kind() != Kind::Data)
        {
            self.queued.push_front(request);
        }
        None
    }

    /// Chooses the next frame: a payload that was asked for, or else the oldest request.
    pub(super) fn start_next(&mut self) -> Next {
        assert!(self.writing.is_none(), "frames never interleave");
        if let Some(request) = self.cleared.pop_front() {
            self.writing = Some(request);
            return Next::Started;
        }
        if self.waits_for_peer() {
            return Next::HeldBack;
        }
        let Some(first) = self.queued.front_mut() else { return Next::Nothing };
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
        self.writing = self.queued.pop_front();
        Next::Started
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
        assert!(request.kind() == Kind::Data);
        self.cleared.push_back(request);
    }

    #[inline(always)]
    pub fn await_answer(&mut self, awaited: Awaited) {
        self.awaiting.push_back(awaited);
    }

    /// The request that the next answer is for.
    #[inline(always)]
    pub fn oldest_awaited(&self) -> Option<&Awaited> {
        self.awaiting.front()
    }

    /// Completes the oldest request that waits for an answer with its whole result, if that has one
    /// range of host memory to go to, of just that length. Says whether it did.
    #[inline(always)]
    pub fn complete_with(&mut self, resources: &mut Resources, result: &[u8]) -> bool {
        match self.oldest_awaited() {
            Some(Awaited { result: ResultRoom::Run(room), .. }) if room.len() == result.len() => {
                room.fill(result);
                self.answer_arrived(resources, 1, None).is_ok()
            }
            _ => false,
        }
    }

    /// Completes the oldest `count` requests that wait for an answer.
    #[inline]
    pub fn answer_arrived(
        &mut self,
        resources: &mut Resources,
        count: usize,
        error: Option<Errno>,
    ) -> Result<(), Violation> {
        for _ in 0..count {
            let Awaited { report, len, .. } =
                self.awaiting.pop_front().ok_or("an answer to no request")?;
            report.finish(resources, len, error.map_or(Ok(()), |errno| Err(refusal(errno))));
        }
        Ok(())
    }

    /// Takes out the oldest request that waits for an answer, when the link has closed.
    pub fn take_awaited(&mut self) -> Option<Awaited> {
        self.awaiting.pop_front()
    }

    /// Takes out a request that has not begun, and gets its credits back.
    pub(super) fn cancel(&mut self, context: Context) -> Option<Box<Request>> {
        let place = self.queued.iter().position(|request| request.report().context == context)?;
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
        cancelled
    }

    /// The requests that have a frame to write.
    pub fn requests_mut(&mut self) -> impl Iterator<Item = &mut Request> {
        self.writing.iter_mut().chain(&mut self.cleared).chain(&mut self.queued).map(|it| &mut **it)
    }

    /// Lets go of the reports and the results of a context's requests that have been written.
    pub fn disown_written(&mut self, tx: TxId) {
        self.awaiting.iter_mut().filter(|it| it.report.tx == tx).for_each(Awaited::disown);
        let reports = self.confirmations.reports_mut().filter(|report| report.tx == tx);
        reports.for_each(|report| *report = Report::default());
    }

    /// The endpoint is parting. Takes out the requests that have not begun, and that no inject
    /// must follow. The rest leave without waiting for the peer.
    pub(super) fn part(&mut self) -> VecDeque<Box<Request>> {
        self.is_parting = true;
        let last_inject = self.queued.iter().rposition(|request| request.is_unsent_inject());
        let mut dropped = self.queued.split_off(last_inject.map_or(0, |place| place + 1));
        let (unpaid, paid): (VecDeque<_>, _) =
            self.queued.drain(..).partition(|request| request.is_unpaid());
        let (needed, unneeded): (_, VecDeque<_>) = (self.cleared.drain(..))
            .partition(|request| request.is_unsent_inject() || last_inject.is_some());
        (self.queued, self.cleared) = (paid, needed);
        dropped.extend(unpaid.into_iter().chain(unneeded));
        dropped
    }

    /// Takes out the oldest request that has a frame to write, when the link has closed.
    pub fn take_unwritten(&mut self) -> Option<Box<Request>> {
        self.outflow.end();
        (self.writing.take())
            .or_else(|| self.cleared.pop_front())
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
