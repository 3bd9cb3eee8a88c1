//! One endpoint as the engine sees it: the data path, and when the [`Connector`] gets its turn.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use weft_api::{Address, MrMode, Placement, Result, Segment};
use weft_transport::{GRANT_LIMIT, LinkId, SharedBytes, Sink, Ticket, Transport, Written};
use zerocopy::IntoBytes;

use crate::burst::{Burst, Position};
use crate::connector::Connector;
use crate::direct::{Exposed, Read};
use crate::handshake::Identity;
use crate::link::Link;
use crate::links::Links;
use crate::lower::Lower;
use crate::settings;
use crate::wire::Grant;

/// The service thread reads connection events, so polls rarely do: idle, and during a handshake.
const POLLS_PER_EVENT_READ: [u32; 2] = [4096, 16];

pub struct Rxm {
    links: Links,
    exposed: Exposed,
    connector: Connector,
    lower: Arc<Lower>,
    burst: Burst,
    eager_limit: usize,
    polls: u32,
    /// Whether someone may be asleep on the descriptor.
    armed: bool,
}

impl Rxm {
    pub fn new(lower: Lower, identity: Identity) -> Self {
        let (lower, mut links) = (Arc::new(lower), Links::default());
        let mut connector = Connector::new(lower.clone(), identity);
        connector.read_events_and_arm(&mut links);
        Self {
            links,
            exposed: Exposed::default(),
            connector,
            lower,
            burst: Burst::default(),
            eager_limit: settings::SAR_LIMIT.get(),
            polls: 0,
            armed: false,
        }
    }

    /// Serves the active links. Without `deliver`, input and finished reads stay.
    #[inline]
    fn serve(&mut self, sink: &mut dyn Sink, deliver: bool) {
        self.links.serve_active(|links, id| match links[id].serve(id, sink, deliver) {
            Some(has_more) => has_more,
            None => self.connector.serve(links, id, sink, deliver),
        });
    }

    #[inline(never)]
    fn run_timers(&mut self, now: Instant, sink: &mut dyn Sink, deliver: bool) {
        if self.connector.take_due(now) {
            // A greeting that has arrived must not be taken for one that is late.
            self.serve(sink, deliver);
            self.connector.run_timers(&mut self.links, now);
        }
    }

    /// Posts what was gathered. Returns whether some of it has to stay.
    #[inline]
    fn end_burst(&mut self) -> bool {
        self.burst.end();
        self.links.transmit()
    }
}

impl Transport for Rxm {
    fn address(&self) -> Address {
        self.connector.address().clone()
    }

    fn eager_limit(&self) -> usize {
        self.eager_limit
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        Ok(self.connector.call(&mut self.links, peer.into()))
    }

    fn admit_callers(&mut self, admits: bool) {
        self.connector.admit_callers(admits);
    }

    fn close(&mut self, id: LinkId) {
        self.connector.close(&mut self.links, id);
    }

    #[inline]
    fn write(&mut self, id: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        self.write_shared(id, head, body.into(), more)
    }

    #[inline]
    fn write_shared(
        &mut self,
        id: LinkId,
        head: &[u8],
        body: SharedBytes<'_>,
        more: bool,
    ) -> Written {
        let position = self.burst.count_write();
        if position == Position::Beyond {
            self.end_burst();
        }
        let Some((connection, last_burst)) = self.links.for_write(id) else {
            return Written::default();
        };
        let mut taken = connection.append(head.into());
        if taken == head.len() {
            taken += connection.append(body);
        }
        // A link's first write in a burst leaves at once.
        let gathers = more || (position == Position::Within && *last_burst == self.burst.number());
        if !gathers || taken < head.len() + body.len() || connection.has_whole_frame() {
            *last_burst = self.burst.number();
            connection.transmit();
        }
        let held = connection.has_output();
        if held || connection.fault().is_some() {
            self.links.activate(id);
        }
        Written { taken, held }
    }

    fn flush(&mut self) -> bool {
        self.end_burst()
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.armed = false;
        self.end_burst();
        // A queue that has entries may hand them out without looking at the network.
        for _ in 0..4 {
            if !self.links.read_completions(self.lower.completions()) || self.links.have_news() {
                break;
            }
        }
        self.polls = self.polls.wrapping_add(1);
        if self.polls & (POLLS_PER_EVENT_READ[usize::from(self.connector.is_busy())] - 1) == 0 {
            self.connector.read_events(&mut self.links);
            self.run_timers(Instant::now(), sink, true);
        }
        self.serve(sink, true);
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.end_burst();
        let before = self.links.completions();
        while self.links.read_completions(self.lower.completions()) {}
        self.connector.read_events_and_arm(&mut self.links);
        self.run_timers(now, sink, false);
        self.serve(sink, false);
        // The completions that would have woken a sleeper are gone from the queue.
        if self.armed && (self.links.completions() != before || self.links.have_news()) {
            self.armed = false;
            let _ = self.lower.completions().signal();
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.connector.deadline()
    }

    fn part(&mut self) {
        self.connector.part(&mut self.links);
    }

    fn drained(&self) -> bool {
        self.links.are_drained()
    }

    fn arm(&mut self) -> bool {
        self.end_burst();
        let has_work = self.links.have_news() || self.links.have_confirmations();
        self.armed = !has_work && self.lower.completions().arm();
        self.armed
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.lower.completions().descriptor().expect("it was made when the queue was opened")
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.lower.events().descriptor().ok()
    }

    unsafe fn expose(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        payload: (Segment, Placement),
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        // SAFETY: the caller's promise.
        let ours = unsafe { self.exposed.expose(&self.lower, (link, ticket), payload) }?;
        grant[..size_of::<Grant>()].copy_from_slice(ours.as_bytes());
        Some(size_of::<Grant>())
    }

    fn can_revoke(&self, _link: LinkId) -> bool {
        // A device's cache keeps the registration, and its key stays valid.
        !self.lower.domain().info().domain.mr_mode.contains(MrMode::PROV_KEY)
    }

    fn revoke(&mut self, ticket: Ticket) {
        if let Some(link) = self.exposed.revoke(ticket) {
            self.connector.cut_if_closing(&mut self.links, link);
        }
    }

    unsafe fn fetch(
        &mut self,
        id: LinkId,
        ticket: Ticket,
        grant: &[u8],
        into: (Segment, Placement),
    ) -> bool {
        if let Some(connection) = self.links.activate(id).and_then(Link::open_connection)
            // SAFETY: the caller keeps the memory until `fetched`, which follows the read's end.
            && let Some(read) = unsafe { Read::new(self.lower.domain(), ticket, grant, into) }
        {
            connection.start_read(read);
            return true;
        }
        false
    }
}

impl Drop for Rxm {
    fn drop(&mut self) {
        self.end_burst();
    }
}
