//! One endpoint as the engine sees it: the path of a poll, of a write and of falling asleep.

use std::hint::cold_path;
use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use weft_api::insight::{Load, Verb, Way};
use weft_api::{Address, Result};
use weft_connect::{PeerTimeout, Timer};
use weft_transport::{
    CellTransport, GRANT_LIMIT, Intent, LinkFacts, LinkId, Local, Path, Remote, RemoteMemory,
    SharedBytes, Sink, Start, Ticket, Transfer, Transport, Written,
};

use crate::connect::Connector;
use crate::connect::hello::KeyDigest;
use crate::connect::identity::Identity;
use crate::connect::listener::Namespace;
use crate::direct::DirectTransfers;
use crate::endpoint_segment::EndpointSegment;
use crate::link::{End, Link};
use crate::links::{Ended, Links};
use crate::name::Name;
use crate::pacing::Pacing;
use crate::poll_set::{GRACE, PollSet};
use crate::poller::{Poller, Source, Wakeup};
use crate::regions::{Accesses, Host, Regions};
use crate::sender::Sender;
use crate::settings;

pub struct SharedMemory {
    links: Links,
    polled: PollSet,
    pacing: Pacing,
    own: EndpointSegment,
    sender: Sender,
    direct: DirectTransfers,
    accesses: Accesses,
    /// Room for the links that the doorbell names.
    rung: Vec<usize>,
    /// Whether a caller may be asleep on the descriptor.
    armed: bool,
    /// When to look again for work that came just as the endpoint fell asleep.
    recheck: Timer,
    connector: Box<Connector>,
    poller: Poller,
}

impl SharedMemory {
    pub fn open(
        name: Name,
        namespace: Namespace,
        terms: (KeyDigest, PeerTimeout),
        regions: Arc<Regions>,
    ) -> Result<Self> {
        let (own, file) = EndpointSegment::create()?;
        let direct = DirectTransfers::new(regions.uses_cma(), &own);
        let me = Identity::new(name, namespace, terms, Host::new(regions, &own), file);
        let poller = Poller::new()?;
        Ok(Self {
            links: Links::default(),
            polled: PollSet::new(),
            pacing: Pacing::new(settings::YIELD.get()),
            sender: Sender::new(),
            direct,
            accesses: Accesses::default(),
            own,
            rung: Vec::new(),
            armed: false,
            recheck: Timer::default(),
            connector: Connector::listen(me, &poller)?.into(),
            poller,
        })
    }

    /// Delivers what has arrived on a link. Only one that is polled again may leave some of it.
    #[inline(always)]
    fn deliver(&mut self, id: usize, sink: &mut dyn Sink, polled: bool) {
        let Some(link) = self.links.get(id) else { return };
        let Some(first) = link.next_record() else { return };
        let outcome = link.deliver(first, (sink, LinkId(id as u32)), polled);
        self.pacing.note_traffic();
        if outcome.is_err() {
            self.end(id, End::Malformed);
        }
    }

    #[inline(never)]
    fn deliver_polled(&mut self, sink: &mut dyn Sink) {
        let mut place = 0;
        while let Some(&id) = self.polled.members().get(place) {
            self.deliver(id, sink, true);
            place += 1;
        }
    }

    #[cold]
    #[inline(never)]
    fn answer_doorbell(&mut self, sink: &mut dyn Sink) {
        let mut rung = mem::take(&mut self.rung);
        self.own.doorbell.answer(|id| rung.push(id));
        for id in rung.drain(..) {
            if let Some(link) = self.links.get(id) {
                self.polled.note_ring(id, link);
                self.deliver(id, sink, false);
            }
        }
        self.rung = rung;
    }

    #[inline(always)]
    fn write_frame(&mut self, link: LinkId, head: &[u8], body: SharedBytes<'_>) -> Written {
        let id = link.0 as usize;
        // Each arm is compiled for its length of head, which makes it far shorter.
        let whole = match head.len() {
            16 => self.write_line(id, head, body),
            24 => self.write_line(id, head, body),
            _ => false,
        };
        match whole {
            true => Written { taken: head.len() + body.len(), held: false },
            false => self.write_any(id, head, body),
        }
    }

    #[inline(always)]
    fn write_line(&mut self, id: usize, head: &[u8], body: SharedBytes<'_>) -> bool {
        let Some(link) = self.links.get(id) else { return false };
        let written = link.write_cell(head, body);
        if written {
            self.pacing.note_traffic();
            link.notify_peer();
        }
        written
    }

    #[cold]
    #[inline(never)]
    fn write_any(&mut self, id: usize, head: &[u8], body: SharedBytes<'_>) -> Written {
        let Some(link) = self.links.get(id).filter(|link| link.end().is_none()) else {
            return Written::default();
        };
        if link.channel().write_short(head, body) || link.channel().write_whole(head, body) {
            link.notify_peer();
        } else if !self.sender.write_piece(link, &self.own, head, body) {
            return self.write_long(id, head, body);
        }
        self.pacing.note_traffic();
        Written { taken: head.len() + body.len(), held: false }
    }

    #[inline(never)]
    fn write_long(&mut self, id: usize, head: &[u8], body: SharedBytes<'_>) -> Written {
        let taken = self.sender.write(&mut self.links, &self.own, id, head, body);
        if taken > 0 {
            self.pacing.note_traffic();
        }
        Written { taken, held: false }
    }

    /// The part of progress that most polls skip: sockets, timers, reports and yielding the core.
    #[cold]
    #[inline(never)]
    fn progress_slowly(&mut self, sink: &mut dyn Sink) {
        let now = Instant::now();
        let idle = self.pacing.restart(now);
        let slept = mem::take(&mut self.armed);
        if slept {
            self.recheck = Timer::default();
            self.handle_wakeups(now, sink);
        } else if idle || self.connector.expects_hello(now) {
            // The service thread would get to them too, but perhaps only after a time slice.
            self.handle_sockets(now, sink);
        }
        self.tick_connector(now, sink);
        self.polled.review(&mut self.links, now);
        for place in 0..self.links.ending().len() {
            self.deliver(self.links.ending()[place], sink, false);
        }
        self.direct.report(&mut self.links, sink);
        self.accesses.advance(&mut self.links, sink);
        if self.has_transfers() {
            self.pacing.note_traffic();
            self.pacing.expedite();
        }
        self.report_ended(sink, true);
        if idle && !slept {
            self.pacing.yield_core();
        }
    }

    /// Whether a direct transfer has yet to be reported.
    fn has_transfers(&self) -> bool {
        !self.direct.is_idle() || !self.accesses.is_idle()
    }

    /// Has the next poll take the slow path, and a sleeper make that poll.
    fn request_slow_poll(&mut self) {
        self.pacing.expedite();
        if self.armed {
            self.poller.wake();
        }
    }

    fn handle_wakeups(&mut self, now: Instant, sink: &mut dyn Sink) {
        for wakeup in self.poller.wakeups() {
            match wakeup {
                Wakeup::Upkeep => self.handle_sockets(now, sink),
                Wakeup::Link(id) => _ = self.links.get(id).inspect(|link| link.socket().discard()),
            }
        }
    }

    /// Acts on callers, hellos and hang-ups.
    fn handle_sockets(&mut self, now: Instant, sink: &mut dyn Sink) {
        for source in self.poller.upkeep_events() {
            if let Source::Link(id) = source
                && let Some(link) = self.links.get_or_lingering(id)
            {
                if link.socket().has_hung_up() {
                    self.peer_hung_up(id);
                }
            } else {
                self.connector.handle(source, now, &mut self.links, &self.poller);
                self.report_opened(sink);
            }
        }
    }

    fn tick_connector(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.connector.tick(now, &mut self.links, &self.poller);
        self.report_opened(sink);
    }

    fn report_opened(&mut self, sink: &mut dyn Sink) {
        for id in self.links.take_opened() {
            let link = self.links.get(id).expect("it has just opened");
            sink.opened(LinkId(id as u32), &link.peer().name.address(), &[]);
            // The peer may have rung before the link was open here, when that was ignored.
            if self.own.doorbell.ring(id) {
                self.poller.wake();
            }
        }
    }

    fn peer_hung_up(&mut self, id: usize) {
        if self.links.get(id).is_some() {
            self.end(id, End::PeerLeft);
        } else {
            let lingering = self.links.take(id);
            self.free(id, lingering);
        }
    }

    #[cold]
    fn end(&mut self, id: usize, end: End) {
        self.links.end(id, end, &self.poller);
        self.request_slow_poll();
    }

    /// The fetches of the links that are ending must have been reported.
    fn report_ended(&mut self, sink: &mut dyn Sink, drained: bool) {
        for (id, ended) in self.links.take_ended(drained) {
            let cause = match ended {
                Ended::Failed(cause) => cause,
                Ended::Open(end) => {
                    let (link, policy) = (self.links.take(id), self.connector.identity().policy());
                    let cause = policy.name_peer(&link.peer().name, end.into());
                    if end == End::Malformed {
                        tracing::warn!("closed a link: {cause}");
                    }
                    self.accesses.cancel(LinkId(id as u32), sink);
                    self.retire(id, link);
                    cause
                }
            };
            sink.closed(LinkId(id as u32), cause);
        }
    }

    /// Frees a link, unless a live peer has yet to read from our pool.
    fn retire(&mut self, id: usize, mut link: Link) {
        self.polled.forget(id);
        if self.sender.retire(id, &mut link) || link.socket().has_hung_up() {
            self.free(id, link);
        } else {
            link.socket().hang_up();
            self.links.linger(id, link);
        }
    }

    fn free(&mut self, id: usize, mut link: Link) {
        self.sender.release(&mut link);
        self.direct.forget(&link);
        self.poller.forget(link.socket());
        self.links.release(id);
    }

    /// Whether there is work for which no peer has woken us, or will.
    fn has_unsignalled_work(&mut self) -> bool {
        self.polled.has_input(&mut self.links) | self.sender.take_new_room(&mut self.links)
    }
}

impl CellTransport for SharedMemory {
    #[inline(always)]
    fn write_cell(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> bool {
        self.write_line(link.0 as usize, head, body.into())
    }
}

impl Transport for SharedMemory {
    fn address(&self) -> Address {
        self.connector.identity().name().address()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        let id = self.connector.connect(Name::parse(peer)?, &mut self.links, &self.poller)?;
        if !self.links.ending().is_empty() {
            self.request_slow_poll();
        }
        Ok(LinkId(id as u32))
    }

    fn admit_callers(&mut self, admits: bool) {
        if self.connector.admit_callers(admits) {
            self.request_slow_poll();
        }
    }

    fn is_listening(&self, peer: &[u8]) -> Option<bool> {
        let socket =
            self.connector.identity().namespace().connect(&Name::parse(peer).ok()?).ok()?;
        Some(socket.is_some_and(|socket| socket.identify().is_ok()))
    }

    fn close(&mut self, link: LinkId) {
        self.connector.cancel(link.0 as usize, &mut self.links, &self.poller);
        self.end(link.0 as usize, End::Closed);
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], _more: bool) -> Written {
        self.write_frame(link, head, body.into())
    }

    fn write_shared(
        &mut self,
        link: LinkId,
        head: &[u8],
        body: SharedBytes<'_>,
        _more: bool,
    ) -> Written {
        self.write_frame(link, head, body)
    }

    #[inline(always)]
    fn progress(&mut self, sink: &mut dyn Sink) {
        self.own.beat();
        if self.own.doorbell.has_rung() {
            self.answer_doorbell(sink);
        }
        if let &[only] = self.polled.members() {
            if let Some(link) = self.links.get(only) {
                link.channel().await_answer();
                self.deliver(only, sink, true);
            }
        } else {
            cold_path();
            self.deliver_polled(sink);
        }
        if self.pacing.tick() {
            self.progress_slowly(sink);
        }
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.handle_sockets(now, sink);
        self.tick_connector(now, sink);
        self.accesses.advance(&mut self.links, sink);
        // Only progress reports fetches, and a link's end must come after them.
        if self.direct.is_idle() {
            self.report_ended(sink, false);
        }
        if self.recheck.take_expired(now) && self.has_unsignalled_work() {
            self.poller.wake();
        }
    }

    fn deadline(&self) -> Option<Instant> {
        if !self.accesses.is_idle() {
            return Some(Instant::now());
        }
        self.connector.deadline().into_iter().chain(self.recheck.deadline()).min()
    }

    fn drained(&self) -> bool {
        true
    }

    fn arm(&mut self) -> bool {
        if !self.links.ending().is_empty() || self.has_transfers() {
            return false;
        }
        self.polled.fall_asleep(&mut self.links);
        let is_blocked = self.sender.request_wakeups(&mut self.links);
        if !self.own.doorbell.fall_asleep() || self.has_unsignalled_work() {
            return false;
        }
        // Peers read our flags without a fence, so one that is at work right now may miss them.
        if is_blocked || !self.polled.members().is_empty() {
            self.recheck = Timer::default();
            self.recheck.expire_by(Instant::now() + GRACE);
        }
        self.armed = true;
        self.pacing.expedite();
        true
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.sleep_descriptor()
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.upkeep_descriptor())
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(self)
    }

    fn revoke(&mut self, ticket: Ticket) {
        self.direct.revoke(ticket);
    }

    fn link_facts(&self, id: LinkId) -> LinkFacts {
        let setback = self.connector.setback(id.0 as usize).cloned();
        LinkFacts { transport: Some("shm"), setback, ..LinkFacts::default() }
    }

    fn ways(&self, load: Load) -> Vec<Way> {
        let direct = match load.verb {
            _ if !load.may_be_direct => None,
            Verb::Send => self.direct.way(load),
            Verb::Read | Verb::Write => Accesses::way(load, self.direct.uses_cma()),
        };
        let stream = Way::stream("shared memory", 2);
        let is_certain = direct.as_ref().is_some_and(|way| way.condition.is_none());
        let ways = direct.into_iter().chain((!is_certain).then_some(stream));
        ways.map(|way| Way { transport: Some("shm"), ..way }).collect()
    }
}

impl RemoteMemory for SharedMemory {
    #[inline]
    fn path(&mut self, id: LinkId, intent: Intent) -> Path {
        // We will poll soon. Otherwise two peers that only post would each find the other absent.
        self.own.beat();
        if self.accesses.follows_stream(intent) {
            return Path::Stream;
        }
        let link = self.links.get(id.0 as usize);
        link.map_or(Path::Stream, |link| self.accesses.path((id, link), intent, &self.own))
    }

    fn keeps_order(&mut self, _link: LinkId) -> bool {
        true
    }

    unsafe fn start(&mut self, id: LinkId, ticket: Ticket, transfer: Transfer<'_>) -> Start {
        let is_streaming = self.sender.is_blocked(&mut self.links);
        let Some(link) = self.links.get(id.0 as usize) else { return Start::Declined };
        let start = if let Remote::Payload(grant) = transfer.remote {
            let into = (transfer.local.segment, transfer.local.placement);
            // SAFETY: the caller's promise.
            let has_begun = !transfer.writes
                && unsafe {
                    self.direct.fetch((id, link), ticket, grant, into, &self.own, is_streaming)
                };
            if has_begun { Start::UnderWay } else { Start::Declined }
        } else {
            // SAFETY: the caller's promise.
            unsafe { self.accesses.start((id, link), ticket, transfer) }
        };
        if start != Start::Declined {
            self.pacing.note_traffic();
        }
        if start == Start::UnderWay {
            self.request_slow_poll();
        }
        start
    }

    unsafe fn finish_at_once(&mut self, id: LinkId, transfer: Transfer<'_>) -> bool {
        let Some(link) = self.links.get(id.0 as usize) else { return false };
        // SAFETY: the caller's promise.
        let is_done = unsafe { self.accesses.finish_at_once((id, link), transfer) };
        if is_done {
            self.pacing.note_traffic();
        }
        is_done
    }

    unsafe fn offer(
        &mut self,
        _link: LinkId,
        ticket: Ticket,
        payload: Local<'_>,
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        self.direct.expose(ticket, (payload.segment, payload.placement), grant)
    }
}
