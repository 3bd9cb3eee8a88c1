//! One endpoint's connections, as the engine sees them.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Weak;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use weft_api::insight::{Load, Way};
use weft_api::{Address, AddressFormat, EndpointOption, Errno, Error, Result, ip};
use weft_connect::{PeerTimeout, closed_here};
use weft_transport::{LinkFacts, LinkId, SharedBytes, SharedSets, Sink, Transport, Written};

use crate::alarm::Alarm;
use crate::call::Identity;
use crate::confirmations::Confirmations;
use crate::connector::{Connector, Origin};
use crate::linger::{AtExit, Linger};
use crate::link::Link;
use crate::links::Links;
use crate::outbox::Outbox;
use crate::poller::{EMPTY_BATCH, Poller, Source};
use crate::wire::DATA_LIMIT;

/// How often the epoll set is polled while a link is busy-polled.
const SWEEP_INTERVAL: Duration = Duration::from_micros(5);
/// High, since asking for a payload takes a round trip through two kernels.
const EAGER_LIMIT: usize = 512 << 10;
const SCRATCH_LEN: usize = 64 << 10;

pub struct Tcp {
    connector: Connector,
    links: Links,
    outbox: Outbox,
    confirmations: Confirmations,
    alarm: Alarm,
    lingering: Vec<Weak<Linger>>,
    timeout: PeerTimeout,
    /// Where input goes that has no landing.
    scratch: Box<[u8]>,
    next_sweep: Instant,
}

impl Tcp {
    #[cfg(test)]
    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    /// Ends a link for the engine, and gives it out if it has opened.
    fn take_link(&mut self, id: LinkId) -> Option<Link> {
        let link = self.links.end(id, closed_here());
        self.connector.cancel(id, &mut self.links);
        link.inspect(|_| self.outbox.forget(id))
    }

    pub fn new(me: Identity, origin: Origin) -> Result<Self> {
        let links = Links::new(me.policy)?;
        Ok(Self {
            timeout: me.policy.timeout,
            connector: Connector::new(me, origin, links.poller())?,
            links,
            outbox: Outbox::new(),
            confirmations: Confirmations::new(Instant::now()),
            alarm: Alarm::default(),
            lingering: Vec::new(),
            scratch: vec![0; SCRATCH_LEN].into(),
            next_sweep: Instant::now(),
        })
    }

    #[cfg(test)]
    pub fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get(id)
    }

    /// A link's connection has ended. So does the link, unless it can be resumed.
    #[cold]
    fn disconnected(&mut self, id: LinkId, error: Error) {
        if self.links.get(id).is_some_and(|link| link.survives(&error)) {
            self.connector.recall(id, &mut self.links);
            return self.restart_resumed();
        }
        self.outbox.forget(id);
        self.links.end(id, error);
    }

    /// Sends on the links that the connector has just resumed.
    fn restart_resumed(&mut self) {
        while let Some(id) = self.links.next_resumed() {
            self.outbox.restart(&mut self.links, id);
            self.confirmations.note_write(id);
        }
    }

    /// Acts on an event that is not an open link's.
    fn handle(&mut self, source: Source) {
        if source != Source::Alarm {
            weft_api::stack::switched(|| self.connector.handle(source, &mut self.links));
            self.restart_resumed();
        }
    }

    fn tick(&mut self, now: Instant) {
        self.connector.tick(now, &mut self.links);
        self.restart_resumed();
    }

    /// Returns whether the link had input.
    #[inline]
    fn read(&mut self, id: LinkId, sink: &mut dyn Sink) -> bool {
        match self.links.get(id).map(|link| link.deliver(id, &mut self.scratch, sink)) {
            None | Some(Ok(false)) => return false,
            Some(Ok(true)) => self.links.note_input(id),
            Some(Err(error)) => self.disconnected(id, error),
        }
        true
    }

    /// Acts on all sockets that are ready.
    fn sweep(&mut self, sink: &mut dyn Sink) {
        for event in self.links.poller().progress.ready(&mut { EMPTY_BATCH }) {
            let events = event.flags;
            match Source::of(event) {
                Source::Link(id) => {
                    if events.contains(EventFlags::OUT) {
                        self.outbox.room_came(&mut self.links, id);
                    }
                    if events != EventFlags::OUT {
                        self.read(id, sink);
                    }
                }
                source => self.handle(source),
            }
            self.links.report(sink);
        }
    }

    fn note_hangup(&mut self, id: LinkId) {
        if let Some(Err(error)) = self.links.get(id).map(Link::check_hangup) {
            self.disconnected(id, error);
        }
    }
}

fn socket_address(bytes: &[u8]) -> Result<SocketAddr> {
    ip::check_callee(AddressFormat::SOCKADDR, bytes)?;
    Address::parse_socket(bytes).ok_or_else(|| {
        Errno::EINVAL.because("a tcp peer's address is a sockaddr_in or sockaddr_in6")
    })
}

impl Transport for Tcp {
    fn address(&self) -> Address {
        self.connector.address().into()
    }

    fn eager_limit(&self) -> usize {
        EAGER_LIMIT
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        Ok(self.connector.connect(socket_address(peer)?, &mut self.links))
    }

    fn admit_callers(&mut self, admits: bool) {
        self.connector.admit_callers(admits, &self.links);
    }

    fn close(&mut self, id: LinkId) {
        let Some(link) = self.take_link(id) else { return };
        self.lingering.retain(|linger| linger.strong_count() > 0);
        self.lingering.push(Linger::close(vec![link], self.timeout, AtExit::Wait));
    }

    fn abort(&mut self, id: LinkId) {
        self.take_link(id).inspect(|link| link.socket().reset_on_close());
    }

    #[inline]
    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        self.write_shared(link, head, body.into(), more)
    }

    #[inline(always)]
    fn write_shared(
        &mut self,
        link: LinkId,
        head: &[u8],
        body: SharedBytes<'_>,
        more: bool,
    ) -> Written {
        let written = self.outbox.write(&mut self.links, link, head, body, more);
        if written.taken > 0 {
            self.confirmations.note_write(link);
            self.alarm.ring(self.links.poller());
        }
        written
    }

    fn flush(&mut self) -> bool {
        self.outbox.end_burst(&mut self.links);
        self.outbox.is_blocked(&mut self.links)
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.links.report(sink);
        self.outbox.end_burst(&mut self.links);
        // Before reading, so that the question overlaps the peer's work on its reply.
        self.confirmations.poll(self.alarm.disarm(self.links.poller()), &mut self.links, sink);
        while let Some(id) = self.links.next_salvaged() {
            self.read(id, sink);
            self.links.report(sink);
        }
        if let Some(id) = self.links.busy_polled() {
            let had_input = self.read(id, sink);
            self.links.report(sink);
            let now = Instant::now();
            // A sweep would delay the completions of this input, so it may be put off for longer.
            if now < self.next_sweep + if had_input { 8 * SWEEP_INTERVAL } else { Duration::ZERO } {
                return;
            }
            self.next_sweep = now + SWEEP_INTERVAL;
        }
        self.sweep(sink);
        // The clock is read only for calls. Other timers can wait for the service thread.
        if self.connector.has_calls() {
            self.tick(Instant::now());
            self.links.report(sink);
        }
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.tick(now);
        self.links.check_liveness(now);
        self.links.stop_busy_polling();
        for event in self.links.poller().upkeep.ready(&mut { EMPTY_BATCH }) {
            match Source::of(event) {
                Source::Link(id) => self.note_hangup(id),
                source => self.handle(source),
            }
        }
        self.outbox.end_burst(&mut self.links);
        self.outbox.retry_stalled(&mut self.links);
        self.links.report(sink);
        self.confirmations.upkeep(now, &mut self.links, sink);
        if self.links.has_salvaged() {
            self.alarm.ring(self.links.poller());
        }
    }

    fn deadline(&self) -> Option<Instant> {
        if self.links.has_reports() {
            return Some(Instant::now());
        }
        let parts =
            [self.connector.deadline(), self.links.deadline(), self.confirmations.deadline()];
        parts.into_iter().flatten().min()
    }

    fn part(&mut self) {
        self.confirmations.part(&self.links);
    }

    fn drained(&self) -> bool {
        self.lingering.iter().all(|linger| linger.strong_count() == 0) && self.links.are_drained()
    }

    fn arm(&mut self) -> bool {
        self.links.stop_busy_polling();
        self.outbox.end_burst(&mut self.links);
        let has_work =
            self.links.has_reports() || self.links.has_salvaged() || self.confirmations.has_work();
        if !has_work {
            self.alarm.arm(self.confirmations.longest_sleep(), self.links.poller());
        }
        !has_work
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.links.poller().progress.as_fd()
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.links.poller().upkeep.as_fd())
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        match option {
            EndpointOption::FIREWALL_ADDR => Ok(crate::FIREWALL_ADDR.get().into()),
            _ => Err(Errno::ENOPROTOOPT.into()),
        }
    }

    fn connection_data_limit(&self) -> usize {
        DATA_LIMIT
    }

    fn share_sets(&mut self, sets: &SharedSets, token: u64) -> bool {
        self.links.set_poller(Poller::shared(sets, token));
        true
    }

    fn request(&mut self, listener: &[u8], data: &[u8]) -> Result<LinkId> {
        self.connector.request(socket_address(listener)?, data, &mut self.links)
    }

    fn accept(&mut self, data: &[u8]) -> Result<LinkId> {
        self.connector.accept(data, &mut self.links)
    }

    fn link_facts(&self, id: LinkId) -> LinkFacts {
        LinkFacts {
            transport: Some("tcp"),
            setback: self.connector.setback(id).cloned(),
            retransmissions: self.links.retransmissions(id),
            rails: None,
        }
    }

    fn ways(&self, load: Load) -> Vec<Way> {
        let way = match load.len <= crate::output::LONGEST_COPIED {
            true => Way::stream("a socket, and a buffer on each side", 4),
            false => Way::stream("a socket", 2),
        };
        vec![Way { transport: Some("tcp"), ..way }]
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        // Shared sets outlive it.
        self.alarm.disarm(self.links.poller());
        self.connector.abandon_calls(self.links.poller());
        let at_exit = if self.confirmations.is_parting() { AtExit::Leave } else { AtExit::Wait };
        Linger::close(self.links.take_all(), self.timeout, at_exit);
    }
}
