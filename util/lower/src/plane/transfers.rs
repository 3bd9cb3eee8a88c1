//! The reads and writes that go through one endpoint, in the order of their start.
//!
//! ```text
//! start --> waiting --post--> pieces with the provider --complete--> ended --report-->
//! ```
//!
//! A transfer ends only when the provider has none of its pieces, or the endpoint is closed.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use slab::Slab;
use weft_api::{
    Access, Buffers, Context, Descriptor, Endpoint, Errno, Error, Flags, MemoryRegion, PeerId,
    Protocol, RemoteSegment, Result, Rma, Segment,
};
use weft_transport::{LinkId, Remote, Sink, Start, Ticket, Transfer};

use super::Registrar;
use super::bounce::{self, Bounce};
use super::region::Loan;
use crate::contexts::{Contexts, Owner};
use crate::{Completed, Inbox};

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

/// Where a transfer goes.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    /// What its end is reported on.
    pub link: LinkId,
    /// The peer's number below; `PeerId::ANY` on a connection.
    pub peer: PeerId,
}

/// How the provider gets at a transfer's local memory.
enum Source {
    Unregistered,
    Injected,
    Bounce(Bounce),
    Region(Loan),
    Cached(Arc<dyn MemoryRegion>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Write,
    Read,
    Payload,
}

struct Job {
    to: Destination,
    ticket: Ticket,
    kind: Kind,
    local: Segment,
    source: Source,
    remote: RemoteSegment,
    /// The most bytes in a piece.
    piece: usize,
    /// The bytes that were posted, or never will be.
    posted: usize,
    /// Its pieces that have yet to take effect.
    unsettled: usize,
    outcome: Result<()>,
}

impl Job {
    /// Posts the next `len` bytes.
    ///
    /// # Safety
    /// The local memory and the context stay valid until the piece completes.
    #[inline]
    unsafe fn post(
        &self,
        endpoint: &dyn Endpoint,
        len: usize,
        context: Context,
        flags: Flags,
    ) -> Result<()> {
        let address = self.remote.address + self.posted as u64;
        let remote = &[RemoteSegment { address, len, ..self.remote }];
        let post = |base: *mut u8, descriptors: &[Descriptor], flags| {
            let segments = &[Segment { base: base.wrapping_add(self.posted), len }];
            let buffers = Buffers { segments, descriptors };
            let rma = Rma { buffers, peer: self.to.peer, remote, data: 0, context, flags };
            // SAFETY: the caller's promise; the job keeps its registration and its slot.
            unsafe {
                if self.kind == Kind::Write { endpoint.write(&rma) } else { endpoint.read(&rma) }
            }
        };
        let base = self.local.base;
        match &self.source {
            Source::Unregistered => post(base, &[], flags),
            Source::Injected => post(base, &[], flags | Flags::INJECT),
            Source::Bounce(slot) => post(slot.base(), &[slot.descriptor()], flags),
            Source::Cached(region) => post(base, &[region.descriptor()], flags),
            Source::Region(loan) => loan
                .with_descriptor(|descriptor| post(base, &[descriptor], flags))
                .unwrap_or_else(|| Err(Errno::ECANCELED.because("the local region has closed"))),
        }
    }
}

/// An operation that the provider has.
struct Piece {
    /// `None` for a read that only confirms the writes before it.
    job: Option<usize>,
    /// Its place in the order of posting.
    serial: u64,
}

/// Confirms writes where their completions say only that they have left.
struct ReadBack {
    landmark: RemoteSegment,
    scratch: (Segment, Descriptor),
    /// Whether a write is the last that was posted.
    is_due: bool,
    /// Whether the first read, which goes alone, has yet to complete.
    is_greeting: bool,
    /// The writes that have completed, and wait for a later read to.
    written: VecDeque<Piece>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Sound,
    /// A transfer has failed on an ordered endpoint.
    Halted,
    /// It was then aborted, and that has yet to be reported.
    Aborted,
}

type Ended = (LinkId, Ticket, Result<()>);

/// One endpoint's transfers. The endpoint must be closed before this is dropped.
pub struct Transfers {
    jobs: Slab<Job>,
    /// The jobs that have bytes left to post.
    waiting: VecDeque<usize>,
    /// By the number of their context.
    pieces: Slab<Piece>,
    contexts: Contexts,
    serial: u64,
    read_back: Option<ReadBack>,
    state: State,
    accessed: Vec<Ended>,
    fetched: Vec<Ended>,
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

impl Transfers {
    /// `owner` is what [`Completed::owner`] will say of its operations.
    pub fn new(registrar: Arc<Registrar>, pipeline: Pipeline, owner: u32) -> Self {
        Self::owned_by(registrar, pipeline, owner.into())
    }

    /// The same, for an endpoint whose completions are read through an inbox.
    pub fn for_inbox(
        registrar: Arc<Registrar>,
        pipeline: Pipeline,
        owner: u32,
        inbox: &Inbox,
    ) -> Self {
        Self::owned_by(registrar, pipeline, Owner { group: inbox.group(), number: owner })
    }

    fn owned_by(registrar: Arc<Registrar>, mut pipeline: Pipeline, owner: Owner) -> Self {
        let info = registrar.domain().info();
        pipeline.piece = pipeline.piece.min(info.endpoint.max_msg_size).max(1);
        // Elsewhere `FI_INJECT` may still need a descriptor.
        let inlines = matches!(info.endpoint.protocol, Protocol::RDMA_CM_IB_RC | Protocol::IWARP);
        Self {
            jobs: Slab::new(),
            waiting: VecDeque::new(),
            pieces: Slab::new(),
            contexts: Contexts::new(pipeline.depth, owner),
            serial: 0,
            read_back: None,
            state: State::Sound,
            accessed: Vec::new(),
            fetched: Vec::new(),
            pipeline,
            longest: info.endpoint.max_msg_size,
            inject_limit: if inlines { info.tx.inject_size } else { 0 },
            registrar,
        }
    }

    /// Has a read of the peer's [landmark](Registrar::landmark) follow each batch of writes, and
    /// end them. That is for a connection on which no completion says that a write has arrived.
    ///
    /// One also precedes all transfers. siw leaves unread what arrives just as it accepts, and a
    /// connection can be given up without doubt only while it has no write.
    pub fn read_back(&mut self, landmark: RemoteSegment) -> Result<()> {
        assert!(self.pieces.is_empty() && self.pipeline.depth > 1);
        let (scratch, written) = (self.registrar.scratch()?, VecDeque::new());
        self.read_back =
            Some(ReadBack { landmark, scratch, is_due: true, is_greeting: true, written });
        Ok(())
    }

    /// Whether transfers wait for that first read.
    #[inline]
    pub fn is_greeting(&self) -> bool {
        self.read_back.as_ref().is_some_and(|it| it.is_greeting)
    }

    /// Queues a transfer, which leaves with the next [`post`](Self::post). It is never `Done`.
    ///
    /// # Safety
    /// The local memory stays valid for the transfer until its end is reported, or this is dropped.
    #[inline]
    pub unsafe fn start(
        &mut self,
        to: Destination,
        ticket: Ticket,
        transfer: Transfer<'_>,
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
        if is_unchecked && len > piece {
            return Start::Declined;
        }
        let Some(remote) = self.registrar.locate(remote, len, kind == Kind::Write) else {
            return Start::Declined;
        };
        // SAFETY: the caller's promise.
        let Some(source) = (unsafe { self.source(&transfer, kind == Kind::Write) }) else {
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
            piece,
            posted: 0,
            unsettled: 0,
            outcome,
        };
        let job = self.jobs.insert(job);
        match self.state {
            State::Aborted => self.end(job, Err(cancelled())),
            _ => self.waiting.push_back(job),
        }
        Start::UnderWay
    }

    /// # Safety
    /// The local memory stays valid for the transfer until the result is dropped.
    #[inline]
    unsafe fn source(&self, transfer: &Transfer<'_>, writes: bool) -> Option<Source> {
        let (registrar, local) = (&self.registrar, &transfer.local);
        let (Segment { base, len }, is_host) = (local.segment, local.placement.is_host());
        let access = if writes { Access::WRITE } else { Access::READ };
        if len == 0 || !registrar.reaches(local.placement) {
            return None;
        } else if !registrar.needs_registration(local.placement) {
            return Some(Source::Unregistered);
        } else if let Some(pinned) = registrar.region_of(local).and_then(|it| it.pinned_for(access))
        {
            return Some(Source::Region(pinned.loan.clone()));
        }
        // An inject rings the doorbell at once, and so would break a batch up.
        let can_inject = writes && is_host && len <= self.inject_limit;
        let is_alone = !transfer.more && self.waiting.is_empty();
        if is_host
            && len <= bounce::CAPACITY
            && !(can_inject && is_alone)
            && let Some(slot) = registrar.bounce()
        {
            if writes {
                // SAFETY: the caller's promise, and the slot is ours and long enough.
                unsafe { ptr::copy_nonoverlapping(base, slot.base(), len) };
            }
            return Some(Source::Bounce(slot));
        } else if can_inject {
            return Some(Source::Injected);
        }
        // SAFETY: the caller's promise.
        unsafe { registrar.cached(local, access, false) }.map(|(region, _)| Source::Cached(region))
    }

    /// The most pieces of jobs. One more place is kept for reading back.
    #[inline]
    fn depth(&self) -> usize {
        match &self.read_back {
            Some(read_back) if read_back.is_greeting => 0,
            read_back => self.pipeline.depth - usize::from(read_back.is_some()),
        }
    }

    /// Whether [`post`](Self::post) has something to try. If that is so right after a post, the
    /// provider had no room, and no completion of these may come to say that it has.
    #[inline]
    pub fn can_post(&self) -> bool {
        let has_piece = !self.waiting.is_empty() && self.pieces.len() < self.depth();
        self.state == State::Sound && (has_piece || self.can_read_back())
    }

    #[inline]
    fn can_read_back(&self) -> bool {
        self.read_back.as_ref().is_some_and(|it| it.is_due)
            && self.pieces.len() < self.pipeline.depth
    }

    /// Posts as much as there is room for, as one batch.
    ///
    /// # Safety
    /// The endpoint is of the registrar's domain. It is closed before [`abort`](Self::abort), before
    /// another is given here, and before this is dropped.
    #[inline]
    pub unsafe fn post(&mut self, endpoint: &dyn Endpoint) {
        let depth = self.depth();
        while self.state == State::Sound
            && self.pieces.len() < depth
            && let Some(&number) = self.waiting.front()
        {
            let job = &mut self.jobs[number];
            let (left, writes) = (job.local.len - job.posted, job.kind == Kind::Write);
            let len = left.min(job.piece);
            let has_next = (len < left || self.waiting.len() > 1) && self.pieces.len() + 1 < depth;
            let mut flags = Flags::COMPLETION;
            flags.set(Flags::MORE, has_next || (writes && self.read_back.is_some()));
            flags.set(Flags::DELIVERY_COMPLETE, writes && self.read_back.is_none());
            let context = self.contexts.get(self.pieces.vacant_key());
            // SAFETY: the job and the context stay until the piece completes or, by the caller's
            // promise, the endpoint is closed.
            match unsafe { job.post(endpoint, len, context, flags) } {
                Ok(()) => {
                    (job.posted, job.unsettled) = (job.posted + len, job.unsettled + 1);
                    if len == left {
                        self.waiting.pop_front();
                    }
                    self.note_posted(Some(number), writes);
                }
                Err(error) if error.errno() == Errno::EAGAIN => break,
                Err(error) if error.errno() == Errno::ENOTCONN => self.fail(number, cancelled()),
                Err(error) => self.fail(number, error),
            }
        }
        if self.can_read_back()
            && let Some(ReadBack { landmark, scratch: (byte, descriptor), .. }) = self.read_back
        {
            let rma = Rma {
                buffers: Buffers { segments: &[byte], descriptors: &[descriptor] },
                peer: PeerId::ANY,
                remote: &[RemoteSegment { len: byte.len, ..landmark }],
                data: 0,
                context: self.contexts.get(self.pieces.vacant_key()),
                flags: Flags::COMPLETION,
            };
            // SAFETY: as above, and the registrar keeps the byte.
            match unsafe { endpoint.read(&rma) } {
                Ok(()) => self.note_posted(None, false),
                Err(error) if error.errno() == Errno::EAGAIN => {}
                Err(_) => self.state = State::Halted,
            }
        }
    }

    #[inline]
    fn note_posted(&mut self, job: Option<usize>, writes: bool) {
        self.serial += 1;
        self.pieces.insert(Piece { job, serial: self.serial });
        self.read_back.iter_mut().for_each(|it| it.is_due = writes);
    }

    /// Takes in a piece that has ended. Returns the completion if it is not one of these.
    #[inline]
    pub fn complete(&mut self, completed: Completed) -> Result<(), Completed> {
        let index = self.contexts.index_of(completed.context());
        let Some(piece) = index.and_then(|index| self.pieces.try_remove(index)) else {
            return Err(completed);
        };
        let writes = piece.job.is_some_and(|job| self.jobs[job].kind == Kind::Write);
        match (completed.into_report().outcome(), &mut self.read_back) {
            (Ok(()), Some(read_back)) if writes => read_back.written.push_back(piece),
            (Ok(()), Some(read_back)) if read_back.is_greeting => read_back.is_greeting = false,
            (Ok(()), _) => {
                while let Some(read_back) = &mut self.read_back
                    && let Some(write) =
                        read_back.written.pop_front_if(|it| it.serial < piece.serial)
                {
                    self.settle(&write);
                }
                self.settle(&piece);
            }
            (Err(error), read_back) => {
                if read_back.is_some() {
                    self.state = State::Halted;
                }
                piece.job.into_iter().for_each(|job| self.fail(job, error.clone()));
                self.settle(&piece);
            }
        }
        Ok(())
    }

    #[inline]
    fn settle(&mut self, piece: &Piece) {
        if let Some(number) = piece.job {
            self.jobs[number].unsettled -= 1;
            self.end_if_over(number);
        }
    }

    /// Posts no more of a job, and keeps its first error.
    #[cold]
    fn fail(&mut self, number: usize, error: Error) {
        if self.pipeline.is_ordered {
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
        let Job { to, ticket, kind, local, source, outcome: own, .. } = self.jobs.remove(number);
        let outcome = own.and(outcome);
        if let (Source::Bounce(slot), Kind::Read | Kind::Payload, Ok(())) =
            (&source, kind, &outcome)
        {
            // SAFETY: the end is not reported yet, and the provider has given the slot back.
            unsafe { ptr::copy_nonoverlapping(slot.base(), local.base, local.len) };
        }
        let ended = if kind == Kind::Payload { &mut self.fetched } else { &mut self.accessed };
        ended.push((to.link, ticket, outcome));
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
        self.read_back = None;
        let is_unreported = self.pipeline.is_ordered && !self.accessed.is_empty();
        self.state = if is_unreported { State::Aborted } else { State::Sound };
    }

    /// Posts no more for a link, whose transfers end with `ECANCELED`. Says whether the provider
    /// still has pieces of them, which only their completions or [`abort`](Self::abort) give back.
    pub fn withdraw(&mut self, link: LinkId) -> bool {
        let waiting = std::mem::take(&mut self.waiting).into_iter();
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
        self.pieces.len() >= self.depth()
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
            sink.accessed(link, ticket, outcome);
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
