//! The reads and writes that go through one endpoint, in the order of their start.
//!
//! ```text
//! start --> waiting --post--> pieces with the provider --complete--> ended --report-->
//! ```
//!
//! A transfer ends only when the provider has none of its pieces, or the endpoint is closed.
//!
//! The engine streams a transfer that is reported as failed. So a write that may have landed is not
//! reported: it becomes a [`Doubt`], for the transport to settle. If its region has closed, either
//! the stream turns it away, or [`Sightings`] show that it may fail.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{mem, ptr};

use slab::Slab;
use weft_api::{
    Buffers, Endpoint, Errno, Error, Flags, PeerId, Protocol, RemoteSegment, Result, Rma,
};
use weft_transport::{LinkId, Remote, Sink, Start, Ticket, Transfer};

use super::Registrar;
use super::in_flight::{Fallout, InFlight};
use super::job::{Destination, Job, Kind, Sighting};
use super::sightings::{HEAD, Sightings};
use super::source::{Inject, Source};
use crate::Completed;
use crate::contexts::Contexts;

/// How transfers use their endpoint.
#[derive(Clone, Copy, Debug)]
pub struct Pipeline {
    /// The most pieces that the provider has at once.
    pub depth: usize,
    /// The most bytes in a piece. A write by key is never cut.
    pub piece: usize,
    /// Whether the endpoint keeps order and stops at its first error, as a reliable connection
    /// does. Nothing is then posted from a failure until [`Transfers::abort`].
    pub is_ordered: bool,
}

/// A write that has failed without a refusal, and so may have landed.
#[derive(Debug)]
pub struct Doubt {
    /// Its link, whose end fails it with no second attempt.
    pub link: LinkId,
    /// The device's key of its region.
    pub key: u64,
    /// The provider's error.
    pub cause: Error,
    ticket: Ticket,
    /// Whether it is to fail if its region has closed.
    is_sighted: bool,
}

impl Doubt {
    /// What its link is to end with.
    pub fn verdict(&self) -> Error {
        let cause = &self.cause;
        Errno::ECONNRESET.because(format!("a write was cut off, and may have landed: {cause}"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Sound,
    /// A transfer has failed on an ordered endpoint.
    Halted,
    /// It was then aborted, and that has yet to be reported.
    Aborted,
}

/// Without an outcome it is a write whose region has closed under it.
type Ended = (LinkId, Ticket, Option<Result<()>>);

/// One endpoint's transfers. The endpoint must be closed before this is dropped.
pub struct Transfers {
    jobs: Slab<Job>,
    /// The jobs that have bytes left to post.
    waiting: VecDeque<usize>,
    /// The job of each operation that the provider has, by the number of its context. A greeting
    /// has none.
    pieces: Slab<Option<usize>>,
    in_flight: InFlight,
    contexts: Contexts,
    state: State,
    /// Whether an empty read is to go first, and alone.
    is_greeting: bool,
    /// The key of an access that the peer has refused. It has carried out none behind that.
    refused: Option<u64>,
    /// How many transfers have started.
    now: u64,
    sightings: Sightings,
    /// The job whose head must end before anything else is posted.
    awaited: Option<usize>,
    doubts: Vec<Doubt>,
    provider_has_failed: bool,
    accessed: Vec<Ended>,
    fetched: Vec<(LinkId, Ticket, Result<()>)>,
    pipeline: Pipeline,
    /// The provider's longest operation.
    longest: usize,
    /// The longest write that needs no descriptor.
    inject_limit: usize,
    registrar: Arc<Registrar>,
}

fn cancelled() -> Error {
    Errno::ECANCELED.because("the endpoint below stopped during the transfer")
}

fn closed() -> Error {
    Errno::EKEYREJECTED.because("the peer's region has closed")
}

impl Transfers {
    /// `owner` is what [`Completed::owner`] will say of its operations.
    pub fn new(registrar: Arc<Registrar>, mut pipeline: Pipeline, owner: u32) -> Self {
        let info = registrar.domain().info();
        pipeline.piece = pipeline.piece.min(info.endpoint.max_msg_size).max(1);
        // Elsewhere `FI_INJECT` may still need a descriptor.
        let inlines = matches!(info.endpoint.protocol, Protocol::RDMA_CM_IB_RC | Protocol::IWARP);
        let fallout = match info.endpoint.protocol {
            Protocol::IWARP => Fallout::All,
            Protocol::RDMA_CM_IB_RC => Fallout::Later,
            _ => Fallout::None,
        };
        Self {
            jobs: Slab::new(),
            waiting: VecDeque::new(),
            pieces: Slab::new(),
            contexts: Contexts::new(pipeline.depth, owner),
            in_flight: InFlight::new(fallout),
            is_greeting: false,
            refused: None,
            now: 0,
            sightings: Sightings::default(),
            awaited: None,
            doubts: Vec::new(),
            provider_has_failed: false,
            state: State::Sound,
            accessed: Vec::new(),
            fetched: Vec::new(),
            pipeline,
            longest: info.endpoint.max_msg_size,
            inject_limit: if inlines { info.tx.inject_size } else { 0 },
            registrar,
        }
    }

    /// Has an empty read precede all transfers on a new connection. siw leaves unread what arrives
    /// just as it accepts, and a connection can be given up without doubt only while it has no write.
    pub fn greet(&mut self) {
        assert!(self.pieces.is_empty());
        self.is_greeting = true;
    }

    /// Whether transfers wait for that read.
    #[inline]
    pub fn is_greeting(&self) -> bool {
        self.is_greeting
    }

    /// Queues a transfer, which leaves with the next [`post`](Self::post). It is never `Done`. A write
    /// may have immediate data if it takes one piece.
    ///
    /// # Safety
    /// The local memory stays valid for the transfer until its end is reported, or this is dropped.
    #[inline]
    pub unsafe fn start(
        &mut self,
        to: Destination,
        ticket: Ticket,
        transfer: Transfer<'_>,
        data: Option<u32>,
    ) -> Start {
        let Transfer { writes, local, remote, .. } = transfer;
        let kind = match remote {
            Remote::Payload(_) => Kind::Payload,
            _ if writes => Kind::Write,
            _ => Kind::Read,
        };
        let len = local.segment.len;
        // Nobody has checked such a range, and in pieces the good part of it would be written.
        let is_unchecked = writes && matches!(remote, Remote::Key { .. });
        let piece = if is_unchecked { self.longest } else { self.pipeline.piece };
        let needs_sighting = kind == Kind::Write && !is_unchecked && self.registrar.reuses_keys;
        let may_be_cut = len > piece || needs_sighting;
        if (is_unchecked || data.is_some()) && may_be_cut || !self.doubts.is_empty() {
            return Start::Declined;
        }
        let Some(remote) = self.registrar.locate(remote, len, kind == Kind::Write) else {
            return Start::Declined;
        };
        let inject = Inject {
            limit: self.inject_limit,
            is_alone: !transfer.more && self.waiting.is_empty(),
        };
        // SAFETY: the caller's promise.
        let Some(source) =
            (unsafe { Source::choose(&self.registrar, (&local, kind == Kind::Write), inject) })
        else {
            return Start::Declined;
        };
        let (local, outcome) = (local.segment, Ok(()));
        let job = Job {
            to,
            ticket,
            kind,
            local,
            source,
            remote,
            data,
            piece,
            posted: 0,
            unsettled: 0,
            may_have_landed: false,
            is_refused: false,
            sighting: if needs_sighting { Sighting::Lacking } else { Sighting::Unneeded },
            started_at: self.now,
            posted_at: u64::MAX,
            outcome,
        };
        self.now += 1;
        let job = self.jobs.insert(job);
        match self.state {
            State::Aborted => self.end(job, Err(cancelled())),
            _ => self.waiting.push_back(job),
        }
        Start::UnderWay
    }

    /// Whether a job's next piece may join `count` others.
    #[inline]
    fn admits(&self, number: usize, others: InFlight, count: usize) -> bool {
        let job = &self.jobs[number];
        count < self.pipeline.depth
            && others.admits(job.writes(), job.remote.key)
            && !(others.may_be_overtaken() && job.owes_head(&self.sightings))
    }

    /// The job that has the next piece to post, if that may leave.
    #[inline]
    fn next_job(&self) -> Option<usize> {
        let is_open = self.state == State::Sound && !self.is_greeting && self.doubts.is_empty();
        let number = *self.waiting.front().filter(|_| is_open && self.awaited.is_none())?;
        self.admits(number, self.in_flight, self.pieces.len()).then_some(number)
    }

    #[inline]
    fn owes_greeting(&self) -> bool {
        self.is_greeting && self.state == State::Sound && self.pieces.is_empty()
    }

    /// Whether [`post`](Self::post) has something to try. If that is so right after a post, the
    /// provider had no room, and no completion of these may come to say that it has.
    #[inline]
    pub fn can_post(&self) -> bool {
        self.next_job().is_some() || self.owes_greeting()
    }

    /// Posts as much as there is room for, as one batch.
    ///
    /// # Safety
    /// The endpoint is of the registrar's domain. It is closed before [`abort`](Self::abort), before
    /// another is given here, and before this is dropped.
    #[inline]
    pub unsafe fn post(&mut self, endpoint: &dyn Endpoint) {
        if self.owes_greeting() {
            // SAFETY: the caller's promise.
            return unsafe { self.post_greeting(endpoint) };
        }
        while let Some(number) = self.next_job() {
            let job = &self.jobs[number];
            let (left, writes) = (job.local.len - job.posted, job.writes());
            let (is_head, is_sighted) =
                (job.owes_head(&self.sightings), job.is_sighted(&self.sightings));
            let len = left.min(job.piece).min(if is_head { HEAD } else { usize::MAX });
            let in_flight = self.in_flight.with(writes, job.remote.key);
            let is_awaited = match in_flight.fallout {
                // The rest could land before it.
                Fallout::None => is_head && len < left,
                Fallout::Later => false,
                // A later refusal would leave it in doubt.
                Fallout::All => is_head,
            };
            let next = self.waiting.get(usize::from(len == left)).filter(|_| !is_awaited);
            let has_next =
                next.is_some_and(|&it| self.admits(it, in_flight, self.pieces.len() + 1));
            let mut flags = Flags::COMPLETION;
            flags.set(Flags::MORE, has_next);
            flags.set(Flags::DELIVERY_COMPLETE, writes);
            flags.set(Flags::REMOTE_CQ_DATA, job.data.is_some());
            let (job, context) =
                (&mut self.jobs[number], self.contexts.get(self.pieces.vacant_key()));
            // SAFETY: the job and the context stay until the piece completes or, by the caller's
            // promise, the endpoint is closed.
            match unsafe { job.post(endpoint, len, context, flags) } {
                Ok(()) => {
                    (job.posted, job.unsettled) = (job.posted + len, job.unsettled + 1);
                    if len == left {
                        self.waiting.pop_front();
                    }
                    (job.may_have_landed, self.in_flight) = (writes, in_flight);
                    job.posted_at = job.posted_at.min(self.now);
                    self.awaited = is_awaited.then_some(number);
                    if is_sighted {
                        job.sighting = Sighting::Made;
                    }
                    self.pieces.insert(Some(number));
                }
                Err(error) if error.errno() == Errno::EAGAIN => break,
                Err(error) => {
                    self.provider_has_failed = true;
                    let has_ended = error.errno() == Errno::ENOTCONN;
                    self.fail(number, if has_ended { cancelled() } else { error });
                }
            }
        }
    }

    /// # Safety
    /// As for [`post`](Self::post).
    #[cold]
    unsafe fn post_greeting(&mut self, endpoint: &dyn Endpoint) {
        let rma = Rma {
            buffers: Buffers::new(&[]),
            peer: PeerId::ANY,
            remote: &[RemoteSegment::default()],
            data: 0,
            context: self.contexts.get(self.pieces.vacant_key()),
            flags: Flags::COMPLETION,
        };
        // SAFETY: the context stays until the read completes or the endpoint is closed.
        match unsafe { endpoint.read(&rma) } {
            Ok(()) => _ = self.pieces.insert(None),
            Err(error) if error.errno() == Errno::EAGAIN => {}
            Err(_) => self.state = State::Halted,
        }
    }

    /// Takes in a piece that has ended. Returns the completion if it is not one of these.
    #[inline]
    pub fn complete(&mut self, completed: Completed) -> Result<(), Completed> {
        let index = self.contexts.index_of(completed.context());
        let Some(piece) = index.and_then(|index| self.pieces.try_remove(index)) else {
            return Err(completed);
        };
        let outcome = completed.into_report().outcome();
        let Some(number) = piece else {
            match outcome {
                Ok(()) => self.is_greeting = false,
                Err(_) => self.state = State::Halted,
            }
            return Ok(());
        };
        self.awaited.take_if(|awaited| *awaited == number);
        match outcome {
            Ok(()) if self.registrar.reuses_keys => self.note_sighting(number),
            Ok(()) => {}
            Err(error) => self.note_failure(number, error),
        }
        let job = &mut self.jobs[number];
        self.in_flight.remove(job.writes());
        job.unsettled -= 1;
        self.end_if_over(number);
        Ok(())
    }

    #[inline]
    fn note_sighting(&mut self, number: usize) {
        let job = &mut self.jobs[number];
        if job.sighting == Sighting::Lacking {
            job.sighting = Sighting::Made;
        }
        self.sightings.note((job.to.link, job.remote.key), job.posted_at);
    }

    #[cold]
    fn note_failure(&mut self, number: usize, error: Error) {
        // The last is for immediate data that has found no receive.
        let is_refusal =
            matches!(error.errno(), Errno::EACCES | Errno::EKEYREJECTED | Errno::ENORX);
        let job = &mut self.jobs[number];
        match self.in_flight.fallout {
            Fallout::None => job.is_refused |= is_refusal,
            Fallout::Later => self.refused = self.refused.or(is_refusal.then_some(job.remote.key)),
            Fallout::All => {}
        }
        self.provider_has_failed = true;
        self.fail(number, error);
    }

    /// Posts no more of a job, and keeps its first error.
    #[cold]
    fn fail(&mut self, number: usize, error: Error) {
        if self.pipeline.is_ordered || self.in_flight.fallout != Fallout::None {
            self.state = State::Halted;
        }
        let job = &mut self.jobs[number];
        job.posted = job.local.len;
        if job.outcome.is_ok() {
            job.outcome = Err(error);
        }
        // Only the oldest that waits can have begun.
        self.waiting.pop_front_if(|oldest| *oldest == number);
        self.end_if_over(number);
    }

    #[inline]
    fn end_if_over(&mut self, number: usize) {
        let job = &self.jobs[number];
        if job.unsettled == 0 && job.posted == job.local.len {
            self.end(number, Ok(()));
        }
    }

    /// Ends a job with its own error, or else with `outcome`.
    #[inline]
    fn end(&mut self, number: usize, outcome: Result<()>) {
        let mut job = self.jobs.remove(number);
        let outcome = mem::replace(&mut job.outcome, Ok(())).and(outcome);
        if let (Kind::Write, Err(cause)) = (job.kind, &outcome) {
            return self.end_failed_write(&job, cause.clone());
        }
        let Job { to, ticket, kind, local, source, .. } = job;
        if let (Source::Bounce(slot), Kind::Read | Kind::Payload, Ok(())) =
            (&source, kind, &outcome)
        {
            // SAFETY: the end is not reported yet, and the provider has given the slot back.
            unsafe { ptr::copy_nonoverlapping(slot.base(), local.base, local.len) };
        }
        match kind {
            Kind::Payload => self.fetched.push((to.link, ticket, outcome)),
            _ => self.accessed.push((to.link, ticket, Some(outcome))),
        }
    }

    #[cold]
    fn end_failed_write(&mut self, job: &Job, cause: Error) {
        let (link, ticket, key) = (job.to.link, job.ticket, job.remote.key);
        let is_sighted = job.is_sighted(&self.sightings) && !job.source.has_closed();
        if job.is_refused || self.refused == Some(key) {
            self.accessed.push((link, ticket, (!is_sighted).then_some(Err(cause))));
        } else if job.may_have_landed && self.refused.is_none() {
            self.doubts.push(Doubt { link, key, cause, ticket, is_sighted });
        } else {
            self.accessed.push((link, ticket, Some(Err(cause))));
        }
    }

    /// Whether an ordered endpoint has failed and given back all its pieces. It is then to be
    /// closed, and [`abort`](Self::abort) called.
    #[inline]
    pub fn has_stopped(&self) -> bool {
        self.state == State::Halted && self.pieces.is_empty()
    }

    /// Ends every transfer with `ECANCELED`. The endpoint is closed, and its last completions have
    /// been taken out of the queue. Another endpoint may follow.
    pub fn abort(&mut self) {
        let mut left: Vec<_> = self.jobs.iter().map(|(number, _)| number).collect();
        // Those that had begun come first, and the others in the order of their start.
        left.retain(|&number| self.jobs[number].posted == self.jobs[number].local.len);
        left.extend(self.waiting.drain(..));
        left.into_iter().for_each(|number| self.end(number, Err(cancelled())));
        self.pieces.clear();
        self.in_flight = InFlight::new(self.in_flight.fallout);
        (self.is_greeting, self.refused, self.awaited) = (false, None, None);
        self.cancel_until_reported();
    }

    fn cancel_until_reported(&mut self) {
        let is_unreported = self.pipeline.is_ordered && !self.accessed.is_empty();
        self.state = if is_unreported { State::Aborted } else { State::Sound };
    }

    /// Whether the provider has failed an operation since this was last asked.
    #[inline]
    pub fn take_provider_failure(&mut self) -> bool {
        mem::take(&mut self.provider_has_failed)
    }

    /// The oldest write in doubt. No transfer starts or is posted while there is one.
    #[inline]
    pub fn doubt(&self) -> Option<&Doubt> {
        self.doubts.first()
    }

    /// Takes one out, for the caller to end its link.
    #[inline]
    pub fn take_doubt(&mut self) -> Option<Doubt> {
        self.doubts.pop()
    }

    /// Their region has closed, which settles them as a refusal does.
    pub fn dismiss_doubts(&mut self) {
        let ended = |Doubt { link, ticket, is_sighted, .. }| {
            (link, ticket, (!is_sighted).then(|| Err(closed())))
        };
        self.accessed.extend(self.doubts.drain(..).map(ended));
        self.cancel_until_reported();
    }

    /// Posts no more for a link, whose transfers end with `ECANCELED`. Says whether the provider
    /// still has pieces of them, which only their completions or [`abort`](Self::abort) give back.
    pub fn withdraw(&mut self, link: LinkId) -> bool {
        let waiting = mem::take(&mut self.waiting).into_iter();
        let (withdrawn, others) = waiting.partition(|&number| self.jobs[number].to.link == link);
        self.waiting = others;
        withdrawn.into_iter().for_each(|number| self.fail(number, cancelled()));
        self.jobs.iter().any(|(_, job)| job.to.link == link)
    }

    /// The same for all transfers that have yet to be posted in full.
    pub fn withdraw_waiting(&mut self) {
        while let Some(&number) = self.waiting.front() {
            self.fail(number, cancelled());
        }
    }

    /// Fails the payloads that have been read, and are not reported yet.
    pub fn doubt_payloads(&mut self, cause: &Error) {
        self.fetched.iter_mut().for_each(|(.., outcome)| *outcome = Err(cause.clone()));
    }

    /// Whether a payload's end is not reported yet.
    #[inline]
    pub fn has_fetched(&self) -> bool {
        !self.fetched.is_empty()
    }

    /// Whether the provider has as many pieces as it may.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.pieces.len() >= self.pipeline.depth
    }

    /// The link of each transfer that is waiting or under way.
    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.jobs.iter().map(|(_, job)| job.to.link)
    }

    /// Whether no transfer is waiting or under way.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Whether a transfer has ended, and is not reported yet.
    #[inline]
    pub fn has_ended(&self) -> bool {
        !self.accessed.is_empty() || !self.fetched.is_empty()
    }

    /// Reports the accesses that have ended, and with `payloads` those too, as `upkeep` may not.
    #[inline]
    pub fn report(&mut self, sink: &mut dyn Sink, payloads: bool) {
        for (link, ticket, outcome) in self.accessed.drain(..) {
            match outcome {
                Some(outcome) => sink.accessed(link, ticket, outcome),
                None => sink.interrupted(link, ticket, 0, closed()),
            }
        }
        if self.state == State::Aborted {
            self.state = State::Sound;
        }
        if payloads {
            for (link, ticket, outcome) in self.fetched.drain(..) {
                sink.fetched(link, ticket, outcome);
            }
        }
    }
}
