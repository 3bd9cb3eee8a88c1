//! One link, from its first greeting to its end.
//!
//! ```text
//! caller:  Calling <-> Confirming --+
//!                                   +--> Open
//! callee:  Answering --> Proved ----+
//! ```

use std::mem;

use weft_api::{Address, Errno, Error};
use weft_auth::{Proof, Side};
use weft_connect::{NO_ANSWER, Prober, Refusal, STOPPED_ANSWERING, closed_here, peer_left};
use weft_lower::Filled;
use weft_transport::{LinkId, SharedBytes, Sink, Written};
use zerocopy::IntoBytes;

use super::flow::Flow;
use super::handshake::{Transcript, VERSIONS, is_sane};
use super::lease::Lease;
use super::round_trip::FIRST_TIMEOUT;
use super::sequence::Sequence;
use super::stream::{Stream, Verdict};
use super::wire::{Greeting, Handle, Part, Pong, Range, Rejection, Report, Reset, kind};
use super::{Config, Delivery, Io, MICROSECOND, Nanos, Route};

/// A write this soon after another, with no progress between them, waits for more to join it.
const BACK_TO_BACK: Nanos = 20 * MICROSECOND;

#[derive(Debug)]
enum Phase {
    /// Sends hellos.
    Calling,
    /// Sends its proof.
    Confirming,
    /// Has welcomed a caller, and waits for its proof.
    Answering,
    /// The caller has proved itself. It may have to wait for our own call to it.
    Proved,
    Open(Flow),
}

/// What the engine knows of the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum EngineView {
    /// Nothing yet, or nothing any more.
    Unknown,
    InUse,
    /// The engine has closed it, and awaits the confirmation.
    Closing,
}

/// What is left after [`Link::serve`].
pub struct Served {
    /// Whether it holds bytes for the engine.
    pub has_backlog: bool,
    /// Whether it has room again after a write that was cut short.
    pub made_room: bool,
    /// Whether it must be removed now.
    pub is_over: bool,
}

#[derive(Debug)]
pub struct Link {
    side: Side,
    ours: Greeting,
    /// All zero while calling.
    theirs: Greeting,
    /// Our side's proof, kept because the peer may miss it.
    proof: Proof,
    /// The address that we called, or that the caller calls its own.
    peer: Address,
    route: Route,
    phase: Phase,
    view: EngineView,
    prober: Prober,
    /// Why it has ended. It stays until its backlog is delivered.
    end: Option<Error>,
    /// Whether its end has to wait for a transfer beside the stream.
    is_held: bool,
    /// Whether its last write was cut short.
    is_blocked: bool,
    /// The round of progress and the time of its last write.
    last_write: (u64, Nanos),
    began: Nanos,
    /// Its end is reported no sooner, since the peer may not know of it and still be reading.
    linger: Option<Nanos>,
}

impl Link {
    /// A call, or with the caller's greeting an answer. It takes over the route.
    pub fn new(
        now: Nanos,
        config: &Config,
        (ours, theirs): (Greeting, Option<Greeting>),
        (peer, route): (Address, Route),
    ) -> Self {
        let (side, phase, view) = match theirs {
            None => (Side::Caller, Phase::Calling, EngineView::InUse),
            Some(_) => (Side::Callee, Phase::Answering, EngineView::Unknown),
        };
        Self {
            side,
            ours,
            theirs: theirs.unwrap_or_default(),
            proof: Proof::default(),
            peer,
            route,
            phase,
            view,
            prober: Prober::new(config.policy, now),
            end: None,
            is_held: false,
            is_blocked: false,
            last_write: (0, 0),
            began: now,
            linger: None,
        }
    }

    #[inline]
    pub fn handle(&self) -> Handle {
        self.ours.handle
    }

    /// The peer's name for it, once that is known.
    pub fn their_handle(&self) -> Option<Handle> {
        (!self.is_calling()).then_some(self.theirs.handle)
    }

    pub fn peer(&self) -> &Address {
        &self.peer
    }

    pub fn route(&self) -> Route {
        self.route
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    /// Whether its hello has yet to be answered.
    pub fn is_calling(&self) -> bool {
        matches!(self.phase, Phase::Calling)
    }

    pub fn is_answering(&self) -> bool {
        matches!(self.phase, Phase::Answering)
    }

    /// Whether its caller has proved itself, and waits for it to open.
    pub fn is_proved(&self) -> bool {
        matches!(self.phase, Phase::Proved)
    }

    /// Whether it leads to an earlier incarnation of the other's peer.
    pub fn is_outdated_by(&self, other: &Self) -> bool {
        matches!(self.phase, Phase::Open(_) | Phase::Proved)
            && self.theirs.endpoint != other.theirs.endpoint
    }

    #[inline]
    fn live_stream(&mut self) -> Option<&mut Stream> {
        match (&mut self.phase, &self.end) {
            (Phase::Open(Flow::Stream(stream)), None) => Some(stream),
            _ => None,
        }
    }

    #[inline]
    fn sequence(&mut self) -> Option<&mut Sequence> {
        match &mut self.phase {
            Phase::Open(Flow::Sequence(sequence)) => Some(sequence),
            _ => None,
        }
    }

    /// `None` once it is ending, and on a lossy network.
    #[inline]
    pub fn lease(&mut self) -> Option<&mut Lease> {
        let is_ending = self.is_ending();
        self.sequence().filter(|_| !is_ending).map(|sequence| &mut sequence.lease)
    }

    /// Whether waiting can get no more of the bytes that it took to the peer.
    fn is_settled(&self) -> bool {
        self.has_ended() || !matches!(&self.phase, Phase::Open(it) if !it.is_settled())
    }

    /// A report that is owed counts too: without it the peer would wait at its own exit.
    pub fn is_drained(&self) -> bool {
        let owes_report = matches!(&self.phase, Phase::Open(Flow::Stream(it)) if it.owes_report());
        self.has_ended() || (self.is_settled() && !owes_report)
    }

    fn transcript<'a>(&'a self, config: &'a Config) -> Transcript<'a> {
        let (caller, callers_address, callee) = match self.side {
            Side::Caller => (&self.ours, &config.address, &self.theirs),
            Side::Callee => (&self.theirs, &self.peer, &self.ours),
        };
        Transcript { caller, callers_address, callee }
    }

    /// Sends what this phase waits for an answer to.
    pub fn ask(&mut self, io: &mut Io<'_>, config: &Config) {
        let (ours, theirs) = (self.ours.handle, self.theirs.handle);
        let own = (ours, config.delivery);
        match &mut self.phase {
            Phase::Calling => {
                let body = [self.ours.as_bytes(), &config.address];
                io.send_for(own, (self.route, kind::HELLO, ours), body);
            }
            Phase::Confirming => {
                let sender = [ours.as_bytes(), &config.address].concat();
                io.send_for(own, (self.route, kind::CONFIRM, theirs), [&self.proof, &sender]);
            }
            Phase::Answering => {
                io.send(self.route, kind::WELCOME, theirs, [self.ours.as_bytes(), &[]]);
            }
            Phase::Proved => {}
            Phase::Open(flow) => flow.probe(io, &config.address),
        }
    }

    pub fn on_welcome(&mut self, io: &mut Io<'_>, config: &Config, theirs: &Greeting) {
        if !self.is_calling() {
            io.counts.stale += 1;
        } else if !is_sane(theirs) {
            io.counts.malformed += 1;
        } else {
            (self.theirs, self.phase) = (*theirs, Phase::Confirming);
            self.proof = self.transcript(config).prove(config, Side::Caller);
            self.prober.heard(io.now, true);
            self.ask(io, config);
        }
    }

    /// Checks the caller's proof. Returns whether it has only now proved itself.
    pub fn on_confirm(
        &mut self,
        io: &mut Io<'_>,
        config: &Config,
        proof: &Proof,
    ) -> Result<bool, Refusal> {
        if !self.is_answering() {
            self.send_accept(io);
            return Ok(false);
        }
        let transcript = self.transcript(config);
        if !transcript.accepts(config, Side::Caller, proof) {
            return Err(Refusal::WrongKey);
        }
        (self.proof, self.phase) = (transcript.prove(config, Side::Callee), Phase::Proved);
        Ok(true)
    }

    fn send_accept(&self, io: &mut Io<'_>) {
        if let (Side::Callee, Phase::Open(_)) = (self.side, &self.phase) {
            io.send(self.route, kind::ACCEPT, self.theirs.handle, [&self.proof, &[]]);
        }
    }

    /// Checks the callee's proof. Returns whether the link is now to open.
    pub fn on_accept(&mut self, io: &mut Io<'_>, config: &Config, proof: &Proof) -> bool {
        if !matches!(self.phase, Phase::Confirming) || self.view != EngineView::InUse {
            io.counts.stale += 1;
            return false;
        }
        let is_proved = self.transcript(config).accepts(config, Side::Callee, proof);
        if !is_proved {
            self.give_up(config, Refusal::WrongKey);
        }
        is_proved
    }

    pub fn on_rejection(&mut self, io: &mut Io<'_>, config: &Config, rejection: &Rejection) {
        let theirs = [rejection.version.into(), rejection.engine_version.get()];
        let refusal = match (&self.phase, rejection.reason) {
            (Phase::Calling | Phase::Confirming, Rejection::BUSY) => {
                return self.prober.heard(io.now, false);
            }
            // A hello says only whether there is a key.
            (Phase::Calling, Rejection::KEY) => Refusal::OneKey,
            (Phase::Confirming, Rejection::KEY) => Refusal::WrongKey,
            (Phase::Calling | Phase::Confirming, _) => Refusal::Version { theirs, ours: VERSIONS },
            _ => return io.counts.stale += 1,
        };
        self.give_up(config, refusal);
    }

    fn give_up(&mut self, config: &Config, refusal: Refusal) {
        self.end = Some(config.policy.give_up(config.display(&self.peer), refusal.into()));
    }

    pub fn on_reset(&mut self, io: &mut Io<'_>, reset: &Reset) {
        if self.their_handle() != Some(reset.handle) {
            return io.counts.stale += 1;
        }
        match &mut self.phase {
            // The callee has forgotten our hello.
            Phase::Confirming => (self.theirs, self.phase) = (Greeting::default(), Phase::Calling),
            Phase::Open(flow) => {
                flow.on_reset(reset);
                self.end(peer_left());
            }
            _ => self.end(peer_left()),
        }
    }

    /// The peer's host says that nobody has its port. For a call that only means "not yet".
    pub fn on_unreachable(&mut self) {
        if let Phase::Open(_) = self.phase {
            self.end(peer_left());
        }
    }

    /// Both sides have proved themselves.
    pub fn open(&mut self, io: &mut Io<'_>, config: &Config, sink: &mut dyn Sink) {
        assert!(matches!(self.phase, Phase::Confirming | Phase::Proved), "{:?}", self.phase);
        let (route, greetings) = (self.route, (&self.ours, &self.theirs));
        let flow = match config.delivery {
            Delivery::Lossy => Flow::Stream(Stream::new(route, &self.ours, &self.theirs).into()),
            Delivery::Unordered => Flow::Sequence(
                Sequence::new((route, self.side), greetings, self.began..io.now).into(),
            ),
        };
        (self.phase, self.view) = (Phase::Open(flow), EngineView::InUse);
        self.prober.heard(io.now, true);
        self.send_accept(io);
        sink.opened(self.id(), &self.peer, &[]);
        self.confirm(sink);
    }

    /// Tells the engine how many of its bytes the peer has yet to acknowledge.
    #[inline]
    pub fn confirm(&self, sink: &mut dyn Sink) {
        if let (Phase::Open(flow), true) = (&self.phase, self.view != EngineView::Unknown) {
            sink.unconfirmed(self.id(), flow.unconfirmed());
        }
    }

    /// The endpoint may be gone at any moment.
    pub fn part(&mut self, io: &mut Io<'_>) {
        if let (Phase::Open(flow), None) = (&mut self.phase, &self.end) {
            flow.part(io);
        }
    }

    #[inline]
    fn id(&self) -> LinkId {
        LinkId(self.ours.handle.index.get())
    }

    /// Takes what there is room for, in this `round` of progress.
    #[inline]
    pub fn write(
        &mut self,
        io: &mut Io<'_>,
        (round, may_gather): (u64, impl FnOnce() -> bool),
        (head, body): (&[u8], SharedBytes<'_>),
        more: bool,
    ) -> Option<Written> {
        let (Phase::Open(flow), None) = (&mut self.phase, &self.end) else { return None };
        let (last_round, time) = mem::replace(&mut self.last_write, (round, io.now));
        let follows = last_round == round && io.now - time < BACK_TO_BACK;
        let back_to_back = follows && matches!(flow, Flow::Stream(_)) && may_gather();
        if matches!(flow, Flow::Stream(it) if it.sender.is_drained()) {
            self.prober.begin_waiting(io.now);
        }
        let written = flow.write(io, (head, body), (more, back_to_back));
        self.is_blocked = written.taken < head.len() + body.len();
        Some(written)
    }

    /// Sends what was gathered. Returns whether some of it has to stay.
    #[inline]
    pub fn flush(&mut self, io: &mut Io<'_>) -> bool {
        match (&mut self.phase, &self.end) {
            (Phase::Open(flow), None) => flow.flush(io),
            _ => false,
        }
    }

    /// A reliable device has delivered the packet at this offset.
    #[inline]
    pub fn on_delivered(&mut self, offset: u64, sink: &mut dyn Sink) {
        let Phase::Open(Flow::Sequence(sequence)) = &mut self.phase else { return };
        let unconfirmed = sequence.unconfirmed();
        sequence.on_delivered(offset);
        if sequence.unconfirmed() < unconfirmed {
            self.confirm(sink);
        }
    }

    pub fn on_pong(&mut self, now: Nanos, pong: &Pong, sink: &mut dyn Sink) {
        let Some(sequence) = self.sequence() else { return };
        sequence.lease.on_answer(now, pong.token.get());
        sequence.on_arrived(pong.arrived.get());
        self.prober.heard(now, true);
        self.confirm(sink);
    }

    /// A reliable device has given up on one of its packets.
    pub fn on_failure(&mut self, io: &mut Io<'_>, cause: &Error) {
        if cause.errno() == Errno::ECONNRESET {
            // The peer's device says that its endpoint is gone.
            if !self.has_ended() {
                self.sequence().into_iter().for_each(Sequence::trust_the_device);
            }
            self.end(cause.clone());
            self.linger = None;
        } else {
            self.abandon(io, cause.clone());
        }
    }

    /// Keeps its end from being reported while the peer may trust what it reads here.
    pub fn outwait_lease(&mut self) {
        self.linger = self.lease().and_then(|lease| lease.promised_until()).or(self.linger);
    }

    /// Ends it without the peer's knowing, unless the reset gets through.
    pub fn abandon(&mut self, io: &mut Io<'_>, cause: Error) {
        if !self.has_ended() {
            self.outwait_lease();
            self.sequence().into_iter().for_each(Sequence::doubt);
            self.send_reset(io);
            self.end(cause);
        }
    }

    /// The layer below could not deliver the packet at this offset.
    pub fn on_bounce(&mut self, now: Nanos, offset: u64) {
        if let Some(stream) = self.live_stream() {
            stream.sender.put_back(now, offset);
        }
    }

    pub fn on_size_probe(&self, io: &mut Io<'_>, size: usize) {
        let size = (size as u32).to_le_bytes();
        io.send(self.route, kind::SIZE_ACK, self.theirs.handle, [&size, &[]]);
    }

    pub fn on_size_ack(&mut self, size: usize) {
        if let Some(stream) = self.live_stream() {
            stream.sender.size_acked(size);
        }
    }

    /// Takes in a packet that a reliable device has put into `slot`.
    #[inline]
    pub fn on_part(
        &mut self,
        io: &mut Io<'_>,
        (part, payload): (&Part, &[u8]),
        slot: Option<&Filled<'_>>,
        sink: &mut dyn Sink,
    ) {
        let (id, offset) = (self.id(), part.offset.get());
        let Phase::Open(Flow::Sequence(sequence)) = &mut self.phase else {
            return io.counts.stale += 1;
        };
        self.prober.heard(io.now, true);
        let unconfirmed = sequence.unconfirmed();
        sequence.on_limit(part.limit.get());
        // First, so that a send completes before the reply to it does.
        if sequence.unconfirmed() < unconfirmed && self.view != EngineView::Unknown {
            sink.unconfirmed(id, sequence.unconfirmed());
        }
        let incoming = &mut sequence.incoming;
        if payload.is_empty() {
        } else if io.deliver && incoming.pass_through(offset, payload.len()) {
            sink.receive(id, payload);
            incoming.deliver(|bytes| sink.receive(id, bytes));
        } else if !incoming.hold(offset, payload, slot) {
            io.counts.malformed += 1;
        }
    }

    /// Keeps the length and the immediate data of a peer's write for the next delivery.
    pub fn on_written(&mut self, write: (usize, u32)) {
        if let Phase::Open(Flow::Sequence(sequence)) = &mut self.phase {
            sequence.written.push(write);
        }
    }

    /// Takes in a data packet or a probe. Returns whether it brought bytes, or acknowledged some.
    #[inline]
    pub fn on_report(
        &mut self,
        io: &mut Io<'_>,
        report: (&Report, &[Range]),
        payload: &[u8],
        sink: &mut dyn Sink,
    ) -> bool {
        let Phase::Open(Flow::Stream(stream)) = &mut self.phase else {
            io.counts.stale += 1;
            return false;
        };
        let unacknowledged = stream.sender.unacknowledged();
        let Verdict::Valid { news, in_turn } = stream.receive(io.now, report, payload, io.deliver)
        else {
            io.counts.malformed += 1;
            return false;
        };
        self.prober.heard(io.now, news);
        // First, so that a send completes before the reply to it does.
        if stream.sender.unacknowledged() < unacknowledged {
            self.confirm(sink);
        }
        if in_turn {
            sink.receive(self.id(), payload);
        }
        news || !payload.is_empty()
    }

    /// The engine has closed it. It stays until its bytes are acknowledged. Returns the peer's
    /// writes that it has yet to report.
    pub fn close(&mut self) -> Vec<(usize, u32)> {
        if self.view != EngineView::InUse {
            return Vec::new();
        }
        self.view = EngineView::Closing;
        match &mut self.phase {
            Phase::Open(flow) => flow.close(),
            _ => Vec::new(),
        }
    }

    /// Whether the engine still takes what arrives on it, as it does until it hears of the end.
    #[inline]
    pub fn can_deliver(&self) -> bool {
        matches!(self.phase, Phase::Open(_)) && self.view == EngineView::InUse
    }

    /// Whether it has ended, or the engine has closed it.
    #[inline]
    pub fn is_ending(&self) -> bool {
        self.has_ended() || self.view != EngineView::InUse
    }

    /// Keeps its end from being reported, or lets that happen again.
    #[inline]
    pub fn hold(&mut self, is_held: bool) {
        self.is_held = is_held;
    }

    /// Ends it now. What has arrived is still delivered.
    pub fn end(&mut self, cause: Error) {
        self.end.get_or_insert(cause);
    }

    #[inline]
    fn probe_due(&self) -> Option<Nanos> {
        match &self.phase {
            Phase::Calling | Phase::Confirming => Some(self.prober.deadline(true, FIRST_TIMEOUT)),
            // The listener keeps their time.
            Phase::Answering | Phase::Proved => None,
            Phase::Open(it) => {
                let (is_expected, round_trip) = it.expectation();
                Some(self.prober.deadline(is_expected, round_trip))
            }
        }
    }

    /// When it is next to be served, unless a datagram arrives.
    #[inline]
    pub fn deadline(&self) -> Option<Nanos> {
        if self.has_ended() {
            return self.linger;
        }
        let due = self.probe_due()?;
        match &self.phase {
            Phase::Open(flow) => {
                [Some(due), flow.deadline(), self.linger].into_iter().flatten().min()
            }
            _ => Some(due),
        }
    }

    /// Hands over the bytes that were held.
    #[inline]
    pub fn deliver(&mut self, now: Nanos, sink: &mut dyn Sink) {
        let id = self.id();
        if let Phase::Open(flow) = &mut self.phase {
            flow.deliver(now, id, sink);
        }
    }

    /// Delivers, sends and reports what is due.
    #[inline]
    pub fn serve(&mut self, io: &mut Io<'_>, config: &Config, sink: &mut dyn Sink) -> Served {
        self.linger.take_if(|until| *until <= io.now);
        if self.view == EngineView::Closing && !self.is_held && self.linger.is_none() {
            self.report_end(config, closed_here(), sink);
        }
        let (id, in_use) = (self.id(), self.view == EngineView::InUse);
        let mut has_backlog = false;
        if io.deliver {
            self.deliver(io.now, sink);
        }
        if let (Phase::Open(flow), true) = (&mut self.phase, in_use) {
            has_backlog = flow.has_backlog();
            if let Flow::Stream(stream) = flow {
                stream.review_writes(|| sink.awaits_confirmation(id));
            }
        }
        let is_new_caller = matches!(self.phase, Phase::Answering | Phase::Proved);
        if !in_use && !is_new_caller && !self.has_ended() && self.is_settled() {
            self.send_reset(io);
            self.end(closed_here());
        }
        if !self.has_ended() {
            self.advance(io, config);
        }
        let made_room = self.is_blocked && matches!(&self.phase, Phase::Open(it) if it.has_room());
        self.is_blocked &= !made_room;
        let is_over = self.has_ended() && !has_backlog && !self.is_held && self.linger.is_none();
        if is_over
            && in_use
            && let Some(cause) = self.end.clone()
        {
            self.report_end(config, cause, sink);
        }
        Served { has_backlog, made_room, is_over }
    }

    #[cold]
    fn report_end(&mut self, config: &Config, cause: Error, sink: &mut dyn Sink) {
        self.confirm(sink);
        self.view = EngineView::Unknown;
        sink.closed(self.id(), config.policy.name_peer(config.display(&self.peer), cause));
    }

    #[inline]
    fn advance(&mut self, io: &mut Io<'_>, config: &Config) {
        let mut symptom = NO_ANSWER;
        if let Phase::Open(flow) = &mut self.phase {
            flow.advance(io, &config.address);
            symptom = STOPPED_ANSWERING;
        }
        if self.probe_due().is_some_and(|due| due <= io.now) {
            match self.prober.overdue(config.display(&self.peer), symptom, io.now) {
                Ok(()) => self.ask(io, config),
                // A peer that was only stopped finds the reset when it goes on.
                Err(cause) => self.abandon(io, cause),
            }
        }
    }

    /// Tells the peer that the link is gone. If this is lost, its next probe is answered so.
    pub fn send_reset(&self, io: &mut Io<'_>) {
        if let Some(reset) = self.reset() {
            let is_reliable = matches!(self.phase, Phase::Open(Flow::Sequence(_)));
            let own =
                (self.ours.handle, if is_reliable { Delivery::Unordered } else { Delivery::Lossy });
            io.send_for(
                own,
                (self.route, kind::RESET, self.theirs.handle),
                [reset.as_bytes(), &[]],
            );
        }
    }

    /// What tells the peer so, if it may think that the link is open.
    pub fn reset(&self) -> Option<Reset> {
        match &self.phase {
            Phase::Open(flow) => Some(flow.reset()),
            Phase::Confirming => Some(Reset::new(self.ours.handle, None)),
            _ => None,
        }
    }

    pub fn retransmissions(&self) -> Option<u64> {
        let Phase::Open(Flow::Stream(stream)) = &self.phase else { return None };
        Some(stream.retransmitted)
    }
}
