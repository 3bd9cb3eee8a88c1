//! One endpoint's connections, as the engine sees them.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use rustix::event::epoll::EventFlags;
use weft_api::{Address, Errno, Error, Result};
use weft_transport::{LinkId, Sink, Transport, Written};

use crate::call::{Call, Identity, Outcome};
use crate::crossing::{Crossings, RIGHT_OF_WAY};
use crate::links::Links;
use crate::liveness::keep_probing;
use crate::lobby::{Arrival, Lobby};
use crate::outbox::Outbox;
use crate::parting::{Parting, part_with};
use crate::passive::Request;
use crate::poller::{EMPTY_BATCH, Subject};
use crate::socket::Socket;
use crate::wire::{self, DATA_LIMIT};

/// How long the other links wait for a look while one is favoured.
const SWEEP_INTERVAL: Duration = Duration::from_micros(5);
/// The least time between two passes over the timers, which take time in proportion to the calls.
const TICK_SPACING: Duration = Duration::from_millis(1);
/// High, since asking for a payload takes a round trip through two kernels.
const EAGER_LIMIT: usize = 512 << 10;
const SCRATCH_LEN: usize = 64 << 10;

/// Where an endpoint's links come from.
pub enum Origin {
    /// `FI_EP_RDM`: its own listener, and calls.
    Lobby(Box<Lobby>),
    /// `FI_EP_MSG`: a request to be made from this socket.
    Socket(Socket),
    /// `FI_EP_MSG`: a peer's request.
    Request(Arc<Request>),
    /// `FI_EP_MSG`: it has had its one link.
    Spent,
}

/// What the engine has yet to hear.
enum News {
    Opened(SocketAddr, Vec<u8>),
    Rejected(Vec<u8>),
    Closed(Error),
}

pub struct Tcp {
    me: Identity,
    origin: Origin,
    links: Links,
    outbox: Outbox,
    calls: HashMap<LinkId, Call>,
    crossings: Crossings,
    partings: Vec<Weak<Parting>>,
    news: VecDeque<(LinkId, News)>,
    scratch: Box<[u8]>,
    next_sweep: Instant,
    next_check: Instant,
    next_tick: Option<Instant>,
    /// Whether the present lack of descriptors has been reported.
    short: bool,
}

impl Tcp {
    pub fn new(me: Identity, origin: Origin) -> Result<Self> {
        let links = Links::new()?;
        if let Origin::Lobby(lobby) = &origin {
            lobby.listen(i32::MAX, &links.poller)?;
        }
        let now = Instant::now();
        Ok(Self {
            next_sweep: now,
            next_check: now + me.patience.check_interval(),
            next_tick: None,
            me,
            origin,
            links,
            outbox: Outbox::default(),
            calls: HashMap::new(),
            crossings: Crossings::default(),
            partings: Vec::new(),
            news: VecDeque::new(),
            scratch: vec![0; SCRATCH_LEN].into(),
            short: false,
        })
    }

    #[cfg(test)]
    pub fn socket(&mut self, id: LinkId) -> &Socket {
        &self.links.get(id).expect("the link is open").socket
    }

    fn call(&mut self, peer: SocketAddr, request: Option<(Socket, Vec<u8>)>) -> LinkId {
        let id = self.links.reserve();
        let (socket, data) = request.unzip();
        self.calls.insert(id, Call::new(id, peer, data, &self.me));
        if socket.is_none() && self.me.address < peer {
            self.crossings.expect(peer, id);
        }
        self.step_call(id, |call, me, links| call.dial(socket, me, &links.poller));
        id
    }

    fn step_call(
        &mut self,
        id: LinkId,
        step: impl FnOnce(&mut Call, &Identity, &Links) -> Option<Outcome>,
    ) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        let peer = call.peer;
        let Some(outcome) = step(call, &self.me, &self.links) else {
            if let Some(error) = call.shortage().filter(|_| !self.short) {
                tracing::warn!("connecting to {peer} must wait: {error}");
                self.short = true;
            }
            let deadline = call.deadline();
            return self.tick_by(deadline);
        };
        self.abandon_call(id);
        self.short &= !self.calls.is_empty();
        match outcome {
            Outcome::Open(socket, data) => {
                self.open(id, socket, peer, data);
                self.end_crossing(peer);
            }
            Outcome::Rejected(data) => self.news.push_back((id, News::Rejected(data))),
            Outcome::Failed(error) => {
                // First, so that the engine can move what waits for our call to the peer's.
                self.end_crossing(peer);
                self.announce_end(id, peer, error);
            }
        }
    }

    fn abandon_call(&mut self, id: LinkId) -> Option<SocketAddr> {
        let call = self.calls.remove(&id)?;
        let peer = call.peer;
        call.abandon(&self.links.poller);
        Some(peer)
    }

    fn open(&mut self, id: LinkId, socket: Socket, peer: SocketAddr, data: Vec<u8>) {
        match self.links.open(id, socket, peer) {
            Ok(()) => self.news.push_back((id, News::Opened(peer, data))),
            Err(error) => self.announce_end(id, peer, error),
        }
        self.tick_by(Some(self.next_check));
    }

    fn end_crossing(&mut self, peer: SocketAddr) {
        if let Some(arrival) = self.crossings.end(peer) {
            self.admit(arrival);
        }
    }

    fn admit_or_detain(&mut self, arrival: Arrival) {
        let is_ringing = |id| self.calls.get(&id).is_some_and(Call::is_ringing);
        match self.crossings.detain(arrival, is_ringing) {
            Some(arrival) => self.admit(arrival),
            None => self.tick_by(Some(Instant::now() + RIGHT_OF_WAY)),
        }
    }

    fn admit(&mut self, arrival: Arrival) {
        if !arrival.welcome() {
            return;
        }
        let (peer, line) = (arrival.peer(), arrival.line);
        match keep_probing(&line.socket, self.me.patience) {
            Ok(()) => {
                let id = self.links.reserve();
                self.open(id, line.socket, peer, Vec::new());
            }
            Err(error) => tracing::warn!("dropped the connection from {peer}: {error}"),
        }
    }

    fn announce_end(&mut self, id: LinkId, peer: SocketAddr, cause: Error) {
        self.news.push_back((id, News::Closed(cause.during(format_args!("tcp peer {peer}")))));
    }

    #[cold]
    fn end(&mut self, id: LinkId, error: Error) {
        if let Some(mut link) = self.links.take(id) {
            self.outbox.forget(id);
            self.announce_end(id, link.peer, link.fault.take().unwrap_or(error));
        }
    }

    #[inline]
    fn report(&mut self, sink: &mut dyn Sink) {
        while let Some((id, news)) = self.news.pop_front() {
            match news {
                News::Opened(peer, data) => {
                    sink.opened(id, &Address::from(peer), &data);
                    continue;
                }
                News::Rejected(data) => sink.rejected(id, &data),
                News::Closed(cause) => sink.closed(id, cause),
            }
            self.links.release(id);
        }
    }

    /// Returns whether the link had input.
    #[inline]
    fn read(&mut self, id: LinkId, sink: &mut dyn Sink) -> bool {
        match self.links.get(id).map(|link| link.deliver(id, &mut self.scratch, sink)) {
            None | Some(Ok(false)) => return false,
            Some(Ok(true)) => self.links.note_input(id),
            Some(Err(error)) => self.end(id, error),
        }
        true
    }

    fn sweep(&mut self, sink: &mut dyn Sink) {
        for event in self.links.poller.all.ready(&mut { EMPTY_BATCH }) {
            let events = event.flags;
            match Subject::of(event) {
                Subject::Link(id) => {
                    if events.contains(EventFlags::OUT) {
                        self.outbox.resume(&mut self.links, id);
                    }
                    if events != EventFlags::OUT {
                        self.read(id, sink);
                    }
                }
                subject => self.attend_handshake(subject),
            }
            self.report(sink);
        }
    }

    #[cold]
    fn attend_handshake(&mut self, subject: Subject) {
        if let Subject::Call(id) = subject {
            self.step_call(id, |call, me, links| call.attend(me, &links.poller));
        } else if let Origin::Lobby(lobby) = &mut self.origin {
            let mut arrivals = Vec::new();
            lobby.attend(subject, &self.links.poller, &mut arrivals);
            let deadline = lobby.deadline();
            self.tick_by(deadline);
            arrivals.into_iter().for_each(|arrival| self.admit_or_detain(arrival));
        }
    }

    /// A peer stops reading when it hangs up, so anything written from now on would be lost.
    fn note_hangup(&mut self, id: LinkId) {
        let Some(link) = self.links.get(id) else { return };
        match link.socket.has_input() {
            Ok(_) => link.fail(Errno::ECONNRESET.into()),
            Err(error) => self.end(id, error),
        }
    }

    fn tick_by(&mut self, deadline: Option<Instant>) {
        self.next_tick = self.next_tick.into_iter().chain(deadline).min();
    }

    #[inline]
    fn tick_if_due(&mut self, now: Instant) {
        if self.next_tick.is_some_and(|due| due <= now) {
            self.tick(now);
        }
    }

    #[cold]
    fn tick(&mut self, now: Instant) {
        let patience = self.me.patience;
        let deadlines = self.calls.iter().filter_map(|(&id, call)| Some((id, call.deadline()?)));
        let (due, later): (Vec<_>, Vec<_>) = deadlines.partition(|&(_, deadline)| deadline <= now);
        self.next_tick = later.into_iter().map(|(_, deadline)| deadline).min();
        for (id, _) in due {
            self.step_call(id, |call, me, links| call.tick(now, me, &links.poller));
        }
        self.crossings.overdue(now).into_iter().for_each(|arrival| self.admit(arrival));
        self.tick_by(self.crossings.deadline());
        if let Origin::Lobby(lobby) = &mut self.origin {
            lobby.tick(now, &self.links.poller);
            let deadline = lobby.deadline();
            self.tick_by(deadline);
        }
        if self.next_check <= now {
            self.links.check_peers(patience);
            self.next_check = now + patience.check_interval();
        }
        self.tick_by((!self.links.is_empty()).then_some(self.next_check));
        self.next_tick = self.next_tick.map(|due| due.max(now + TICK_SPACING));
    }
}

fn socket_address(bytes: &[u8]) -> Result<SocketAddr> {
    match Address::parse_socket(bytes) {
        Some(address) if address.port() != 0 => Ok(address),
        Some(address) => Err(Errno::EADDRNOTAVAIL.because(format!("{address} names no port"))),
        None => Err(Errno::EINVAL.because("a tcp peer's address is a sockaddr_in or sockaddr_in6")),
    }
}

impl Transport for Tcp {
    fn address(&self) -> Address {
        self.me.address.into()
    }

    fn eager_limit(&self) -> usize {
        EAGER_LIMIT
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        Ok(self.call(socket_address(peer)?, None))
    }

    fn close(&mut self, id: LinkId) {
        let peer = if let Some(link) = self.links.take(id) {
            let peer = link.peer;
            self.outbox.forget(id);
            self.partings.retain(|parting| parting.strong_count() > 0);
            self.partings.push(part_with(vec![link], self.me.patience));
            peer
        } else if let Some(peer) = self.abandon_call(id) {
            self.end_crossing(peer);
            peer
        } else {
            return;
        };
        self.announce_end(id, peer, Errno::ECONNABORTED.because("this side closed the connection"));
    }

    #[inline]
    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        self.outbox.write(&mut self.links, link, [head, body], more)
    }

    fn flush(&mut self) -> bool {
        self.outbox.end_burst(&mut self.links);
        self.outbox.is_blocked(&mut self.links)
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.report(sink);
        self.outbox.end_burst(&mut self.links);
        if let Some(id) = self.links.favoured() {
            let had_input = self.read(id, sink);
            self.report(sink);
            let now = Instant::now();
            // A look at the others would delay what has just arrived, so it may wait a little.
            if now < self.next_sweep + if had_input { 8 * SWEEP_INTERVAL } else { Duration::ZERO } {
                return;
            }
            self.next_sweep = now + SWEEP_INTERVAL;
        }
        self.sweep(sink);
        // Checks of open links can wait for the service thread.
        if !self.calls.is_empty() {
            self.tick_if_due(Instant::now());
            self.report(sink);
        }
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.tick_if_due(now);
        for event in self.links.poller.rare.ready(&mut { EMPTY_BATCH }) {
            match Subject::of(event) {
                Subject::Link(id) => self.note_hangup(id),
                subject => self.attend_handshake(subject),
            }
        }
        self.outbox.end_burst(&mut self.links);
        self.outbox.retry_stalled(&mut self.links);
        self.report(sink);
    }

    fn deadline(&self) -> Option<Instant> {
        if self.news.is_empty() { self.next_tick } else { Some(Instant::now()) }
    }

    fn drained(&self) -> bool {
        self.partings.iter().all(|parting| parting.strong_count() == 0)
            && self.links.iter().all(|link| link.is_drained())
    }

    fn arm(&mut self) -> bool {
        self.links.withdraw_favour();
        self.outbox.end_burst(&mut self.links);
        self.news.is_empty()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.links.poller.all.as_fd()
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.links.poller.rare.as_fd())
    }

    fn connection_data_limit(&self) -> usize {
        DATA_LIMIT
    }

    fn request(&mut self, listener: &[u8], data: &[u8]) -> Result<LinkId> {
        let listener = socket_address(listener)?;
        match std::mem::replace(&mut self.origin, Origin::Spent) {
            Origin::Socket(socket) => Ok(self.call(listener, Some((socket, wire::clip(data))))),
            other => {
                self.origin = other;
                Err(Errno::EOPBADSTATE.because("only a new FI_EP_MSG endpoint can connect"))
            }
        }
    }

    fn accept(&mut self, data: &[u8]) -> Result<LinkId> {
        let Origin::Request(request) = &self.origin else {
            return Err(Errno::EOPBADSTATE.because("the endpoint has no request to accept"));
        };
        let (socket, peer) = request.accept(data)?;
        self.origin = Origin::Spent;
        keep_probing(&socket, self.me.patience)?;
        let id = self.links.reserve();
        self.open(id, socket, peer, Vec::new());
        Ok(id)
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        part_with(self.links.take_all(), self.me.patience);
    }
}
