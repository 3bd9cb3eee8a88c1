//! One endpoint as the engine sees it: the data path, and when the [`Connector`] gets its turn.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use weft_api::insight::{Load, Verb, Way};
use weft_api::{Address, Result, stack};
use weft_lower::Exposed;
use weft_lower::Registrar;
use weft_transport::{
    GRANT_LIMIT, Intent, LinkFacts, LinkId, Local, Path, RemoteMemory, SharedBytes, Sink, Start,
    Ticket, Transfer, Transport, Written,
};

use crate::buffers::Buffers;
use crate::burst::Burst;
use crate::connector::Connector;
use crate::handshake::Identity;
use crate::link::Link;
use crate::links::Links;
use crate::lower::Lower;
use crate::settings;

/// The service thread reads connection events, so polls rarely do: idle, and during a handshake.
const POLLS_PER_EVENT_READ: [u32; 2] = [4096, 16];

pub struct Rxm {
    links: Links,
    /// `None` if the provider below has no RMA.
    exposed: Option<Exposed>,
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
        let (mut links, lower) = (Links::new(Buffers::new(&lower)), Arc::new(lower));
        let mut connector = Connector::new(lower.clone(), identity);
        connector.read_events_and_arm(&mut links);
        Self {
            links,
            exposed: lower.registrar().cloned().map(Exposed::new),
            connector,
            lower,
            burst: Burst::default(),
            eager_limit: settings::SAR_LIMIT.get(),
            polls: 0,
            armed: false,
        }
    }

    /// Serves the active links. Without `deliver`, input and fetched payloads stay.
    #[inline]
    fn serve(&mut self, sink: &mut dyn Sink, deliver: bool) {
        self.links.serve_active(|links, id| {
            let (link, buffers) = links.with_buffers(id);
            let has_more = link.serve(id, (sink, deliver), buffers);
            has_more.unwrap_or_else(|| {
                stack::switched(|| self.connector.serve(links, id, sink, deliver))
            })
        });
    }

    #[inline(never)]
    fn run_timers(&mut self, now: Instant, sink: &mut dyn Sink, deliver: bool) {
        if self.connector.take_due(now) {
            // A greeting that has arrived must not be taken for one that is late.
            self.serve(sink, deliver);
            stack::switched(|| self.connector.run_timers(&mut self.links, now));
        }
    }

    /// Software below copies too, and then gains only on what is long.
    #[inline]
    fn is_worth_an_access(&self, registrar: &Registrar, len: usize) -> bool {
        registrar.is_device() || len > self.eager_limit
    }

    fn exceeds_frame(&self, len: usize) -> bool {
        len > self.lower.limits().capacity
    }

    /// Makes the descriptor readable, for news that the queue will not announce.
    #[cold]
    fn wake(&mut self) {
        self.armed = false;
        _ = self.lower.completions().signal();
    }

    /// Adds a write to its link's frames, and posts them unless more may be gathered.
    #[inline]
    fn append(&mut self, id: LinkId, head: &[u8], body: SharedBytes<'_>, more: bool) -> Written {
        let Some((connection, last_burst, buffers)) = self.links.for_write(id) else {
            return Written::default();
        };
        let mut taken = connection.append(head.into(), buffers);
        if taken == head.len() {
            taken += connection.append(body, buffers);
        }
        // A link's first write in a burst leaves at once.
        let gathers = more || *last_burst == self.burst.number() && self.burst.holds();
        let gathers = gathers && taken == head.len() + body.len();
        if !gathers || connection.has_whole_frame() {
            *last_burst = self.burst.number();
            // Software below saves system calls on frames that it holds. A device would only idle.
            match gathers && !self.lower.limits().pins {
                true => connection.transmit_whole(buffers),
                false => connection.transmit(buffers),
            }
            self.burst.note_transmitted();
        }
        let held = connection.has_output();
        if held || connection.fault().is_some() {
            self.links.activate(id);
        }
        Written { taken, held }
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
        self.connector.call(&mut self.links, peer.into())
    }

    fn admit_callers(&mut self, admits: bool) {
        self.connector.admit_callers(admits);
    }

    fn close(&mut self, id: LinkId) {
        self.connector.close(&mut self.links, id, Link::close);
    }

    fn abort(&mut self, id: LinkId) {
        self.connector.close(&mut self.links, id, Link::abort);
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
        if self.burst.is_over() {
            self.end_burst();
        }
        let (len, has_begun) = (head.len() + body.len(), self.burst.has_begun());
        let mut written = self.append(id, head, body, more);
        // A burst can outrun the window before the application polls, and the credits may be there.
        if written.taken == 0 && !more && has_begun && !self.armed {
            self.links.read_completions(self.lower.completions());
            written = self.append(id, head, body, more);
        }
        // The engine queues what follows, so the time until the next poll says nothing.
        if written.taken < len {
            self.end_burst();
        }
        written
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
            self.wake();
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

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        self.exposed.is_some().then_some(self)
    }

    fn can_revoke(&self, _link: LinkId) -> bool {
        self.exposed.as_ref().is_none_or(Exposed::can_revoke)
    }

    fn revoke(&mut self, ticket: Ticket) {
        self.exposed.iter_mut().for_each(|exposed| exposed.revoke(ticket));
    }

    fn link_facts(&self, id: LinkId) -> LinkFacts {
        LinkFacts {
            setback: self.links.get(id).and_then(Link::setback).cloned(),
            ..LinkFacts::default()
        }
    }

    fn ways(&self, load: Load) -> Vec<Way> {
        let registrar = self.lower.registrar();
        let direct = registrar.filter(|registrar| match load.verb {
            Verb::Send => self.exceeds_frame(load.len),
            Verb::Read | Verb::Write => self.is_worth_an_access(registrar, load.len),
        });
        let copies_below = !registrar.is_some_and(|it| it.is_device());
        let stream = Way { copies_below, ..Way::stream("a buffer on each side", 2) };
        vec![direct.and_then(|registrar| registrar.way(load)).unwrap_or(stream)]
    }
}

impl RemoteMemory for Rxm {
    #[inline]
    fn path(&mut self, id: LinkId, intent: Intent) -> Path {
        let registrar = self.lower.registrar().filter(|it| self.is_worth_an_access(it, intent.len));
        let is_paused = |link: &mut Link| link.initiator().is_some_and(|it| it.is_paused());
        match registrar {
            Some(registrar) if !self.links.get_mut(id).is_none_or(is_paused) => {
                registrar.path(intent)
            }
            _ => Path::Stream,
        }
    }

    fn keeps_order(&mut self, _link: LinkId) -> bool {
        self.lower.limits().transfers.is_ordered
    }

    #[inline]
    unsafe fn start(&mut self, id: LinkId, ticket: Ticket, transfer: Transfer<'_>) -> Start {
        let Some((link, _)) = self.links.activate(id) else { return Start::Declined };
        let Some(initiator) = link.open_initiator(id, &self.lower) else { return Start::Declined };
        // SAFETY: the caller's promise, since a link's transfers are over before it reports its own end.
        let start = unsafe { initiator.start(ticket, transfer) };
        if initiator.needs_dial() {
            self.connector.dial_target(link, id);
        }
        if self.armed && link.initiator().is_some_and(|it| it.has_news()) {
            self.wake();
        }
        start
    }

    unsafe fn offer(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        payload: Local<'_>,
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        let exceeds_frame = self.exceeds_frame(payload.segment.len);
        // SAFETY: the caller's promise.
        unsafe {
            self.exposed.as_mut().filter(|_| exceeds_frame)?.offer(link, ticket, payload, grant)
        }
    }
}

impl Drop for Rxm {
    fn drop(&mut self) {
        self.end_burst();
        self.links.close();
    }
}
