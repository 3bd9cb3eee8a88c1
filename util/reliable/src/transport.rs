//! The engine's transport: runs the protocol on a source of datagrams and its clock.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use weft_api::insight::{Load, Way};
use weft_api::{Address, Error, Result};
use weft_lower::Filled;
use weft_transport::{Gathering, LinkFacts, LinkId, SharedBytes, Sink, Transport, Written};

use crate::protocol::{
    Config, Counts, Io, LEAST_DATAGRAM, MILLISECOND, Nanos, Outlet, Protocol, Receipt, Route,
};

/// A descriptor that is always watched would slow every datagram. So while nobody has armed it,
/// upkeep polls: soon after traffic, and ever more rarely without any.
const POLL_INTERVALS: (Nanos, Nanos) = (MILLISECOND / 4, 100 * MILLISECOND);

/// The most batches that one upkeep reads.
const UPKEEP_BATCHES: usize = 64;

/// What a poll of the lower layer brings.
#[derive(Clone, Copy)]
pub enum Arrival<'a> {
    /// A datagram, and the address that it came from if that is known.
    Datagram(&'a [u8], Option<&'a [u8]>),
    /// One in a receive slot, which can be kept.
    InSlot(&'a Filled<'a>),
    /// A peer's device has written that many bytes here, with this immediate data.
    Written(Route, usize, u32),
    /// A packet that was sent, and could not be delivered.
    Bounced(Receipt),
    /// A packet that was transmitted, and is with the peer.
    Delivered(Receipt),
    /// One that never will be. It comes after all that had arrived by then.
    Failed(Receipt, &'a Error),
    /// The start of a datagram that we sent, which the network says found nobody at its port.
    /// It comes after all that had arrived by then.
    Unreachable(&'a [u8]),
}

/// What the protocol runs on.
pub trait Datagrams: Send + 'static {
    /// The time.
    fn now(&self) -> Instant;

    /// Where datagrams leave.
    fn outlet(&mut self) -> &mut dyn Outlet;

    /// Hands over one batch of what has arrived, and says whether there was any.
    fn poll(&mut self, each: impl FnMut(&mut dyn Outlet, Arrival<'_>)) -> bool;

    /// Has the descriptor become readable when something arrives, or else after that time. Returns
    /// false if something has.
    fn arm(&mut self, at_most: Option<Duration>) -> bool;

    /// The descriptor to sleep on.
    fn descriptor(&self) -> BorrowedFd<'_>;
}

/// One endpoint's reliable links.
pub struct ReliableTransport<D: Datagrams> {
    below: D,
    protocol: Protocol,
    counts: Counts,
    epoch: Instant,
    gathering: Gathering,
    /// When the last write returned that had followed another.
    last_follower: Instant,
    last_upkeep: Nanos,
    /// Whether someone may be asleep on the descriptor.
    armed: bool,
}

impl<D: Datagrams> ReliableTransport<D> {
    /// Starts the protocol on `below`.
    pub fn new(mut below: D, config: Config) -> Result<Self> {
        let (counts, epoch) = (Counts::default(), below.now());
        let protocol = Protocol::new(config, below.outlet(), epoch)?;
        let (gathering, last_follower) = (Gathering::default(), epoch);
        Ok(Self {
            below,
            protocol,
            counts,
            epoch,
            gathering,
            last_follower,
            last_upkeep: 0,
            armed: false,
        })
    }

    /// The layer below.
    pub fn below(&mut self) -> &mut D {
        &mut self.below
    }

    /// The lower layer's number for a link's peer, until the link ends or is closed.
    #[inline]
    pub fn route(&self, link: LinkId) -> Option<Route> {
        self.protocol.route(link)
    }

    /// Whether the peer is sure not to have given the link up yet, so that what was read from its
    /// memory counts. It is asked for its word if that is old. `None` once the link is ending.
    pub fn rely_on_lease(&mut self, link: LinkId) -> Option<bool> {
        self.protocol.rely_on_lease(link, self.now())
    }

    /// The peer is told of memory that it may read, under such a lease.
    pub fn note_offer(&mut self, link: LinkId) {
        self.protocol.set_offered(link, true);
    }

    /// It has read all that it was offered, so no lease need be outwaited.
    pub fn forget_offers(&mut self, link: LinkId) {
        self.protocol.set_offered(link, false);
    }

    /// Has the end of a link that is about to be closed wait until such a lease is over.
    pub fn outwait_lease(&mut self, link: LinkId) {
        self.protocol.outwait_lease(link);
    }

    /// While a link is held its end is not reported, so the engine keeps the buffers of transfers
    /// that a device has yet to give back.
    #[inline]
    pub fn hold(&mut self, link: LinkId, is_held: bool) {
        self.protocol.hold(link, is_held);
    }

    /// Ends a link at once, as if it had broken.
    pub fn fail(&mut self, link: LinkId, cause: Error) {
        self.with_io(|protocol, io| protocol.fail(io, link, cause));
    }

    /// What it has dropped and repeated.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    #[inline]
    fn now(&self) -> Nanos {
        self.below.now().duration_since(self.epoch).as_nanos() as Nanos
    }

    #[inline]
    fn with_io<T>(&mut self, action: impl FnOnce(&mut Protocol, &mut Io<'_>) -> T) -> T {
        let (now, counts) = (self.now(), &mut self.counts);
        let mut io = Io { now, outlet: self.below.outlet(), counts, deliver: false };
        action(&mut self.protocol, &mut io)
    }

    #[inline]
    fn end_burst(&mut self) {
        self.gathering.burst_ended(self.last_follower, || self.below.now());
    }

    /// Returns whether anything arrived.
    #[inline]
    fn poll_once(&mut self, deliver: bool, sink: &mut dyn Sink) -> bool {
        self.end_burst();
        let now = self.now();
        let Self { below, protocol, counts, .. } = self;
        if deliver {
            protocol.deliver_backlogs(now, sink);
        }
        let arrived = below.poll(|outlet, arrival| {
            let io = &mut Io { now, outlet, counts, deliver };
            match arrival {
                Arrival::Datagram(bytes, source) => {
                    protocol.receive(io, (bytes, None), source, sink)
                }
                Arrival::InSlot(slot) => {
                    protocol.receive(io, (slot.bytes(), Some(slot)), None, sink)
                }
                Arrival::Written(from, len, data) => protocol.written(io, from, (len, data), sink),
                Arrival::Bounced(receipt) => protocol.bounced(now, receipt),
                Arrival::Delivered(receipt) => protocol.sent(io, receipt, None, sink),
                Arrival::Failed(receipt, cause) => protocol.sent(io, receipt, Some(cause), sink),
                Arrival::Unreachable(quote) => protocol.unreachable(quote),
            }
        });
        protocol.advance(&mut Io { now, outlet: below.outlet(), counts, deliver }, sink);
        arrived
    }

    fn time_left(&self) -> Option<Duration> {
        let due = if self.protocol.has_work() { 0 } else { self.protocol.deadline()? };
        Some(Duration::from_nanos(due.saturating_sub(self.now())))
    }
}

impl<D: Datagrams> Transport for ReliableTransport<D> {
    fn address(&self) -> Address {
        self.protocol.address().clone()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        self.with_io(|protocol, io| protocol.connect(io, peer))
    }

    fn admit_callers(&mut self, admits: bool) {
        self.protocol.admit_callers(admits);
    }

    fn close(&mut self, link: LinkId) {
        self.protocol.close(link);
    }

    fn abort(&mut self, link: LinkId) {
        self.fail(link, weft_connect::closed_here());
        self.close(link);
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        self.write_shared(link, head, body.into(), more)
    }

    fn write_shared(
        &mut self,
        link: LinkId,
        head: &[u8],
        body: SharedBytes<'_>,
        more: bool,
    ) -> Written {
        let (start, mut has_followed) = (self.below.now(), false);
        let Self { below, protocol, counts, gathering, epoch, .. } = self;
        let now = start.duration_since(*epoch).as_nanos() as Nanos;
        let io = &mut Io { now, outlet: below.outlet(), counts, deliver: false };
        let may_gather = || {
            has_followed = true;
            gathering.holds(start)
        };
        let written = protocol.write(io, link, (head, body), (more, may_gather));
        if has_followed {
            // A short write that is held takes no time.
            let is_instant = written.held && body.len() < LEAST_DATAGRAM;
            self.last_follower = if is_instant { start } else { self.below.now() };
        }
        written
    }

    fn flush(&mut self) -> bool {
        self.end_burst();
        self.with_io(Protocol::flush)
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.armed = false;
        self.poll_once(true, sink);
    }

    fn upkeep(&mut self, _now: Instant, sink: &mut dyn Sink) {
        for _ in 0..UPKEEP_BATCHES {
            if !self.poll_once(false, sink) {
                break;
            }
        }
        self.last_upkeep = self.now();
        // This may have taken the very datagram that a sleeper waits for.
        if self.armed && !self.below.arm(self.time_left()) {
            self.below.arm(Some(Duration::ZERO));
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let quiet = self.last_upkeep.saturating_sub(self.protocol.last_traffic());
        let poll = self.last_upkeep + (quiet / 2).clamp(POLL_INTERVALS.0, POLL_INTERVALS.1);
        let due = self.protocol.deadline().into_iter().chain((!self.armed).then_some(poll)).min();
        due.map(|due| self.epoch + Duration::from_nanos(due))
    }

    fn part(&mut self) {
        self.with_io(Protocol::part);
    }

    fn drained(&self) -> bool {
        self.protocol.is_drained()
    }

    fn arm(&mut self) -> bool {
        let time_left = self.time_left();
        self.armed = true;
        time_left != Some(Duration::ZERO) && self.below.arm(time_left)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.below.descriptor()
    }

    fn link_facts(&self, link: LinkId) -> LinkFacts {
        LinkFacts { retransmissions: self.protocol.retransmissions(link), ..LinkFacts::default() }
    }

    fn ways(&self, _load: Load) -> Vec<Way> {
        vec![Way { copies_below: true, ..Way::stream("a window and a buffer on each side", 4) }]
    }
}

impl<D: Datagrams> Drop for ReliableTransport<D> {
    fn drop(&mut self) {
        self.with_io(Protocol::leave);
        if self.counts != Counts::default() {
            tracing::info!("closing an endpoint; its datagrams: {:?}", self.counts);
        }
    }
}
