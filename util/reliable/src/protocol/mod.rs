//! The window protocol: ordered, reliable byte streams out of datagrams.
//!
//! It is given the time and makes no system call, so a simulation runs it unchanged. Whatever a
//! datagram holds, the worst that follows is the end of the link that it names.

#![forbid(unsafe_code)]

mod congestion;
mod handshake;
mod link;
mod liveness;
mod path_size;
mod receiver;
mod ring;
mod round_trip;
mod sender;
mod stream;
mod wire;

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;

use slab::Slab;
use weft_api::{Address, Addressing, Errno, Result};
use weft_auth::Key;
use weft_transport::{LinkId, SharedBytes, Sink, Written};
use zerocopy::IntoBytes;

use link::{Link, Phase, Standing};
use stream::Verdict;
pub use wire::may_need_source;
use wire::{ADDRESS_LIMIT, Body, Handle, Head, Refusal, Unreadable, kind};

/// A time, or a span of it, in nanoseconds.
pub type Nanos = u64;

pub const MICROSECOND: Nanos = 1000;
pub const MILLISECOND: Nanos = 1000 * MICROSECOND;
pub const SECOND: Nanos = 1000 * MILLISECOND;

/// The shortest datagram size that the protocol can work with.
pub const LEAST_DATAGRAM: usize = 256;

/// A write this soon after another, with no progress between them, waits for more to join it.
const BACK_TO_BACK: Nanos = 20 * MICROSECOND;

/// What the layer below promises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// Nothing: datagrams may be lost, doubled and reordered.
    Lossy,
    /// Each datagram arrives, in any order, or its send fails. It controls congestion itself.
    Unordered,
}

/// The lower layer's number for a destination. Equal addresses have equal routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route(pub u64);

/// Names a packet, for the lower layer to hand back if it could not be delivered.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    link: Handle,
    offset: u64,
}

/// Where datagrams leave, and where randomness comes from.
pub trait Outlet {
    /// The route to an address, until it is released as often as it was given.
    fn route(&mut self, address: &[u8]) -> Result<Route>;

    /// Gives up a route. What was sent on it still leaves.
    fn release(&mut self, route: Route);

    /// Sends the parts as one datagram, or returns false if there is no room for it now.
    fn send(&mut self, to: Route, parts: [&[u8]; 3], receipt: Option<Receipt>, more: bool) -> bool;

    /// Bytes that nobody can predict.
    fn entropy(&mut self) -> Result<[u8; 16]>;
}

/// One endpoint's settings.
#[derive(Clone)]
pub struct Config {
    /// Its canonical address.
    pub address: Address,
    /// How addresses are written.
    pub addressing: Arc<dyn Addressing>,
    /// What the layer below promises.
    pub delivery: Delivery,
    /// The longest datagram that the layer below carries.
    pub datagram: usize,
    /// The most bytes in flight on one link, each way.
    pub window: usize,
    /// How many nanoseconds a peer may be unreachable; `None` for ever.
    pub peer_timeout: Option<Nanos>,
    /// What peers must prove that they hold.
    pub key: Option<Key>,
}

/// What an endpoint has dropped and repeated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Datagrams of another protocol or version.
    pub foreign: u64,
    /// Datagrams that break this protocol.
    pub malformed: u64,
    /// Datagrams for a link that has ended or moved on.
    pub stale: u64,
    /// Calls turned away.
    pub refused: u64,
    /// Data packets sent again.
    pub retransmitted: u64,
}

/// The world, for the length of one call.
pub struct Io<'a> {
    pub now: Nanos,
    pub outlet: &'a mut dyn Outlet,
    pub counts: &'a mut Counts,
    /// Whether the engine takes bytes now. Otherwise they are acknowledged and held.
    pub deliver: bool,
}

impl Io<'_> {
    /// Sends a datagram whose loss a timer makes up for.
    fn send(&mut self, to: Route, kind: u8, link: Handle, [first, second]: [&[u8]; 2]) {
        self.outlet.send(to, [Head::new(kind, link).as_bytes(), first, second], None, false);
    }

    /// Answers someone to whom there is no link.
    fn answer(&mut self, address: &[u8], kind: u8, link: Handle, body: &[u8]) {
        if let Ok(route) = self.outlet.route(address) {
            self.send(route, kind, link, [body, &[]]);
            self.outlet.release(route);
        }
    }
}

/// One endpoint's links.
pub struct Protocol {
    config: Config,
    incarnation: u64,
    links: Slab<Link>,
    /// The links whose peer has named itself: route, the peer's handle and index.
    by_peer: BTreeSet<(Route, Handle, usize)>,
    /// An entry may come before its link's deadline, never after it.
    timers: BTreeSet<(Nanos, usize)>,
    /// Links to tend at the next advance, so that idle ones cost nothing.
    queue: VecDeque<usize>,
    /// Links that hold bytes for the engine.
    backlogged: Vec<usize>,
    half_open: usize,
    has_refused: bool,
    /// Whether a link whose write was cut short has room again.
    made_room: bool,
    /// Counts advances.
    round: u64,
    last_traffic: Nanos,
}

impl Protocol {
    pub fn new(mut config: Config, outlet: &mut dyn Outlet) -> Result<Self> {
        if config.datagram < LEAST_DATAGRAM || config.address.len() > ADDRESS_LIMIT {
            return Err(Errno::EINVAL.because(format!(
                "datagrams need {LEAST_DATAGRAM} bytes or more and addresses {ADDRESS_LIMIT} or \
                 fewer; the provider below has {} and {}",
                config.datagram,
                config.address.len(),
            )));
        }
        config.window = config.window.clamp(2 * LEAST_DATAGRAM, 1 << 30);
        config.datagram = config.datagram.min(config.window / 2);
        Ok(Self {
            config,
            incarnation: (u128::from_le_bytes(outlet.entropy()?) >> 64) as u64,
            links: Slab::new(),
            by_peer: BTreeSet::new(),
            timers: BTreeSet::new(),
            queue: VecDeque::new(),
            backlogged: Vec::new(),
            half_open: 0,
            has_refused: false,
            made_room: false,
            round: 1,
            last_traffic: 0,
        })
    }

    pub fn address(&self) -> &Address {
        &self.config.address
    }

    pub fn route(&self, id: LinkId) -> Option<Route> {
        self.links.get(id.0 as usize).map(|link| link.route)
    }

    /// When `advance` next has something to do, unless a datagram arrives.
    pub fn deadline(&self) -> Option<Nanos> {
        if self.queue.is_empty() { self.timers.first().map(|timer| timer.0) } else { Some(0) }
    }

    /// When a link last began, or carried bytes.
    pub fn last_traffic(&self) -> Nanos {
        self.last_traffic
    }

    /// Whether the engine would get bytes, or room for some, from an advance that delivers.
    pub fn has_work(&self) -> bool {
        self.made_room || !self.backlogged.is_empty()
    }

    /// A report that is owed counts too: without it the peer would wait at its own exit.
    pub fn is_drained(&self) -> bool {
        self.links.iter().all(|(_, link)| link.is_drained() && !link.owes_report())
    }

    pub fn close(&mut self, id: LinkId) {
        let index = id.0 as usize;
        if let Some(link) = self.links.get_mut(index)
            && link.standing == Standing::InUse
        {
            link.standing = Standing::Closing;
            self.enqueue(index);
        }
    }

    /// Tells every peer that this endpoint is gone.
    pub fn leave(&mut self, io: &mut Io<'_>) {
        self.links.iter().for_each(|(_, link)| link.send_reset(io));
    }

    pub fn write(
        &mut self,
        io: &mut Io<'_>,
        id: LinkId,
        (head, body): (&[u8], SharedBytes<'_>),
        more: bool,
    ) -> Written {
        let index = id.0 as usize;
        let Some(link @ Link { end: None, .. }) = self.links.get_mut(index) else {
            return Written::default();
        };
        let Phase::Open(stream) = &mut link.phase else { return Written::default() };
        let (round, time) = mem::replace(&mut link.last_write, (self.round, io.now));
        let gather = more || (round == self.round && io.now - time < BACK_TO_BACK);
        if stream.sender.is_drained() {
            link.liveness.begin_waiting(io.now);
        }
        let taken = stream.write(io, head, body, gather);
        let held = stream.sender.unsent() > 0;
        link.starved = taken < head.len() + body.len();
        if taken > 0 {
            self.last_traffic = io.now;
        }
        if gather && taken > 0 {
            self.enqueue(index)
        } else {
            self.schedule(index)
        }
        Written { taken, held }
    }

    /// Sends what was gathered. Returns whether some of it has to stay.
    pub fn flush(&mut self, io: &mut Io<'_>) -> bool {
        let mut held = false;
        for &index in &self.queue {
            if let Some(link @ Link { end: None, .. }) = self.links.get_mut(index)
                && let Some(stream) = link.stream()
            {
                stream.transmit(io, false);
                held |= stream.sender.unsent() > 0;
            }
        }
        held
    }

    /// Takes back a packet that the lower layer could not deliver, such as to a receiver that was
    /// not ready, to send it again after a pause.
    pub fn bounced(&mut self, now: Nanos, receipt: Receipt) {
        if let Some(index) = self.find(receipt.link)
            && let Some(stream) = self.links[index].stream()
        {
            stream.sender.put_back(now, receipt.offset);
            self.enqueue(index);
        }
    }

    fn find(&self, handle: Handle) -> Option<usize> {
        let index = handle.index.get() as usize;
        let link = self.links.get(index)?;
        (link.ours.handle == handle && link.end.is_none()).then_some(index)
    }

    /// Takes in one datagram, with the address that it came from if the lower layer tells it.
    /// An `advance` must follow the last of a batch.
    pub fn receive(
        &mut self,
        io: &mut Io<'_>,
        datagram: &[u8],
        source: Option<&[u8]>,
        sink: &mut dyn Sink,
    ) {
        let (handle, body) = match wire::parse(datagram) {
            Ok(packet) => packet,
            Err(Unreadable::Malformed) => return io.counts.malformed += 1,
            Err(Unreadable::Foreign) => return self.on_foreign(io, source),
        };
        let index = match (body, self.find(handle)) {
            (Body::Hello(greeting, claimed), _) => {
                return self.on_hello(io, greeting, claimed, source);
            }
            (Body::ForeignHello, _) => match source {
                Some(caller) => return self.refuse(io, caller, handle, Refusal::VERSION),
                None => return self.on_foreign(io, None),
            },
            (Body::Probe(.., sender) | Body::Confirm(_, sender), None) => {
                let address = source.unwrap_or(sender.address);
                io.answer(address, kind::RESET, sender.handle, handle.as_bytes());
                return io.counts.stale += 1;
            }
            (_, None) => return io.counts.stale += 1,
            (_, Some(index)) => index,
        };
        self.enqueue(index);
        match body {
            Body::Data(report, ranges, payload) => {
                self.on_report(io, index, (report, ranges), payload, sink);
            }
            Body::Probe(report, ranges, _) => {
                self.on_report(io, index, (report, ranges), &[], sink)
            }
            Body::Sounding(size) => {
                let (link, size) = (&self.links[index], (size as u32).to_le_bytes());
                io.send(link.route, kind::SOUNDED, link.theirs.handle, [&size, &[]]);
            }
            Body::Sounded(size) => {
                if let Some(stream) = self.links[index].stream() {
                    stream.sender.sounded(size);
                }
            }
            Body::Welcome(greeting) => self.on_welcome(io, index, greeting),
            Body::Confirm(proof, sender) => {
                self.on_confirm(io, index, (proof, source.unwrap_or(sender.address)), sink);
            }
            Body::Accept(proof) => self.on_accept(io, index, proof, sink),
            Body::Refuse(refusal) => self.on_refusal(io, index, refusal),
            Body::Reset(from) => self.on_reset(io, index, from),
            Body::Hello(..) | Body::ForeignHello => {}
        }
    }

    fn on_foreign(&self, io: &mut Io<'_>, source: Option<&[u8]>) {
        io.counts.foreign += 1;
        if io.counts.foreign == 1 {
            let sender = source.map(|source| self.config.addressing.display(source));
            tracing::warn!(
                "dropping datagrams of another protocol or wire version, the first from {}; \
                 a peer that runs libfabric cannot talk to one that runs Weft",
                sender.as_deref().unwrap_or("an unknown address"),
            );
        }
    }

    fn on_report(
        &mut self,
        io: &mut Io<'_>,
        index: usize,
        report: (&wire::Report, &[wire::Range]),
        payload: &[u8],
        sink: &mut dyn Sink,
    ) {
        let link = &mut self.links[index];
        let Phase::Open(stream) = &mut link.phase else { return io.counts.stale += 1 };
        let Verdict::Valid { news, in_turn } = stream.receive(io.now, report, payload, io.deliver)
        else {
            return io.counts.malformed += 1;
        };
        link.liveness.heard(io.now, news);
        if news || !payload.is_empty() {
            self.last_traffic = io.now;
        }
        if link.starved && stream.sender.room() > 0 {
            (link.starved, self.made_room) = (false, true);
        }
        if in_turn && link.standing == Standing::InUse {
            sink.receive(LinkId(index as u32), payload);
        }
    }

    /// Sends and reports all that is due.
    pub fn advance(&mut self, io: &mut Io<'_>, sink: &mut dyn Sink) {
        self.round += 1;
        while let Some(&(due, index)) = self.timers.first()
            && due <= io.now
        {
            self.timers.pop_first();
            self.links[index].scheduled = None;
            self.enqueue(index);
        }
        if io.deliver {
            self.made_room = false;
            while let Some(index) = self.backlogged.pop() {
                if let Some(link) = self.links.get_mut(index) {
                    link.backlogged = false;
                    self.enqueue(index);
                }
            }
        }
        while let Some(index) = self.queue.pop_front() {
            if let Some(link) = self.links.get_mut(index) {
                link.queued = false;
                self.tend(io, index, sink);
            }
        }
    }

    fn tend(&mut self, io: &mut Io<'_>, index: usize, sink: &mut dyn Sink) {
        let (id, link) = (LinkId(index as u32), &mut self.links[index]);
        if link.standing == Standing::Closing {
            link.standing = Standing::Unknown;
            sink.closed(id, Errno::ESHUTDOWN.into());
        }
        let in_use = link.standing == Standing::InUse;
        let mut backlog = false;
        if let Some(stream) = link.stream() {
            match (in_use, io.deliver) {
                (false, _) => stream.deliver(io.now, |_| {}),
                (true, true) => stream.deliver(io.now, |bytes| sink.receive(id, bytes)),
                (true, false) => backlog = stream.receiver.has_backlog(),
            }
        }
        if backlog && !mem::replace(&mut link.backlogged, true) {
            self.backlogged.push(index);
        }
        if !in_use && link.is_drained() && !matches!(link.phase, Phase::Answering(_)) {
            if link.end.is_none() {
                link.send_reset(io);
            }
            return self.remove(io, index, sink);
        }
        if link.end.is_none() {
            link.advance(io, &self.config);
        }
        match (&link.end, backlog) {
            (None, _) => self.schedule(index),
            (Some(_), false) => self.remove(io, index, sink),
            (Some(_), true) => {}
        }
    }

    fn remove(&mut self, io: &mut Io<'_>, index: usize, sink: &mut dyn Sink) {
        let link = self.links.remove(index);
        if let Some(due) = link.scheduled {
            self.timers.remove(&(due, index));
        }
        self.by_peer.remove(&(link.route, link.theirs.handle, index));
        self.half_open -= usize::from(matches!(link.phase, Phase::Answering(_)));
        io.outlet.release(link.route);
        if let (Standing::InUse, Some(cause)) = (link.standing, link.end) {
            sink.closed(LinkId(index as u32), cause);
        }
    }

    fn enqueue(&mut self, index: usize) {
        if !mem::replace(&mut self.links[index].queued, true) {
            self.queue.push_back(index);
        }
    }

    /// Deadlines mostly move later, and then the timers are left alone.
    fn schedule(&mut self, index: usize) {
        let link = &mut self.links[index];
        let due = link.deadline();
        if link.scheduled.is_none_or(|scheduled| due < scheduled) {
            if let Some(scheduled) = link.scheduled.replace(due) {
                self.timers.remove(&(scheduled, index));
            }
            self.timers.insert((due, index));
        }
    }
}
