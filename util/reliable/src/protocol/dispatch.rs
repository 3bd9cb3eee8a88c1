//! One endpoint: hands each datagram, call and timer to the link that it is for.

use std::time::Instant;

use weft_api::{Address, Errno, Error, Result, ip};
use weft_auth::Proof;
use weft_connect::{closed_here, peer_left};
use weft_lower::Filled;
use weft_transport::{LinkId, SharedBytes, Sink, Written};
use zerocopy::IntoBytes;

use super::farewells::Farewells;
use super::link::Link;
use super::links::Links;
use super::listener::{self, Listener};
use super::wire::{self, ADDRESS_LIMIT, Body, Greeting, Handle, Unreadable, VERSION, kind};
use super::{Config, Io, LEAST_DATAGRAM, Nanos, Outlet, Receipt, Route, handshake};

pub struct Protocol {
    config: Config,
    /// Tells this endpoint from earlier ones at its address.
    incarnation: u64,
    links: Links,
    listener: Listener,
    farewells: Farewells,
    /// Whether the endpoint may be gone at any moment.
    is_parting: bool,
    /// Whether the engine has yet to be given each link's unconfirmed bytes since then.
    owes_confirmations: bool,
    /// Whether a link whose write was cut short has room again.
    made_room: bool,
    /// Counts advances.
    round: u64,
    last_traffic: Nanos,
}

impl Protocol {
    /// Times will be counted from `epoch`.
    pub fn new(mut config: Config, outlet: &mut dyn Outlet, epoch: Instant) -> Result<Self> {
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
            incarnation: (u128::from_le_bytes(outlet.entropy()?) >> 64) as u64,
            links: Links::default(),
            listener: Listener::new(&config, epoch),
            config,
            farewells: Farewells::default(),
            is_parting: false,
            owes_confirmations: false,
            made_room: false,
            round: 1,
            last_traffic: 0,
        })
    }

    pub fn address(&self) -> &Address {
        &self.config.address
    }

    /// How many of an open link's data packets were sent again.
    pub fn retransmissions(&self, id: LinkId) -> Option<u64> {
        self.links.get(id.0 as usize)?.retransmissions()
    }

    /// `None` once the link is ending.
    #[inline]
    pub fn route(&self, id: LinkId) -> Option<Route> {
        self.links.get(id.0 as usize).filter(|link| !link.is_ending()).map(Link::route)
    }

    pub fn rely_on_lease(&mut self, id: LinkId, now: Nanos) -> Option<bool> {
        let (is_held, renews) = self.links.get_mut(id.0 as usize)?.lease()?.rely(now);
        if renews {
            self.links.enqueue(id.0 as usize);
        }
        Some(is_held)
    }

    pub fn outwait_lease(&mut self, id: LinkId) {
        self.links.get_mut(id.0 as usize).into_iter().for_each(Link::outwait_lease);
    }

    pub fn set_offered(&mut self, id: LinkId, has_offered: bool) {
        if let Some(lease) = self.links.get_mut(id.0 as usize).and_then(Link::lease) {
            lease.set_offered(has_offered);
        }
    }

    #[inline]
    pub fn hold(&mut self, id: LinkId, is_held: bool) {
        let Some(link) = self.links.get_mut(id.0 as usize) else { return };
        link.hold(is_held);
        if link.is_ending() {
            self.links.enqueue(id.0 as usize);
        }
    }

    /// When `advance` next has something to do, unless a datagram arrives.
    pub fn deadline(&self) -> Option<Nanos> {
        self.links.deadline().into_iter().chain(self.listener.deadline()).min()
    }

    /// When a link last began, or carried bytes.
    pub fn last_traffic(&self) -> Nanos {
        self.last_traffic
    }

    /// Whether the engine would get bytes, room or confirmations from an advance that delivers.
    pub fn has_work(&self) -> bool {
        self.made_room || self.owes_confirmations || self.links.have_backlog()
    }

    pub fn is_drained(&self) -> bool {
        self.links.iter().all(Link::is_drained)
    }

    /// Starts a link to a canonical address.
    pub fn connect(&mut self, io: &mut Io<'_>, peer: &[u8]) -> Result<LinkId> {
        ip::check_callee(self.config.addressing.format(), peer)?;
        let route = io.outlet.route(peer)?;
        let index = self.add_link(io, (peer.into(), route), None)?;
        self.listener.call_started(peer, index);
        Ok(LinkId(index as u32))
    }

    /// Calls, or answers this greeting. Takes over the route, or releases it.
    fn add_link(
        &mut self,
        io: &mut Io<'_>,
        (peer, route): (Address, Route),
        theirs: Option<Greeting>,
    ) -> Result<usize> {
        let index = self.links.next_index();
        let ours = handshake::greeting(io.outlet, &self.config, self.incarnation, index)
            .inspect_err(|_| io.outlet.release(route))?;
        let mut link = Link::new(io.now, &self.config, (ours, theirs), (peer, route));
        link.ask(io, &self.config);
        self.last_traffic = io.now;
        Ok(self.links.insert(link))
    }

    pub fn close(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(id.0 as usize) else { return };
        let (route, writes) = (link.route(), link.close());
        self.links.enqueue(id.0 as usize);
        // They are the peer's, and only happened to wait on this link.
        if let Some(heir) = self.links.reporter(route) {
            writes.into_iter().for_each(|write| self.links[heir].on_written(write));
            self.links.enqueue(heir);
        }
    }

    pub fn fail(&mut self, io: &mut Io<'_>, id: LinkId, cause: Error) {
        if let Some(link) = self.links.get_mut(id.0 as usize) {
            link.abandon(io, cause);
            self.links.enqueue(id.0 as usize);
        }
    }

    pub fn admit_callers(&mut self, admits: bool) {
        self.listener.set_admits(admits);
    }

    /// Acknowledges all that has arrived, and asks the same of every peer.
    pub fn part(&mut self, io: &mut Io<'_>) {
        (self.is_parting, self.owes_confirmations) = (true, true);
        for index in self.links.indices() {
            self.links[index].part(io);
            self.links.enqueue(index);
        }
    }

    /// Tells every peer that this endpoint is gone.
    pub fn leave(&mut self, io: &mut Io<'_>) {
        self.links.iter().for_each(|link| link.send_reset(io));
    }

    /// `may_gather` is asked about a write that closely follows another on its link.
    pub fn write(
        &mut self,
        io: &mut Io<'_>,
        id: LinkId,
        bytes: (&[u8], SharedBytes<'_>),
        (more, may_gather): (bool, impl FnOnce() -> bool),
    ) -> Written {
        let index = id.0 as usize;
        let outcome = self
            .links
            .get_mut(index)
            .and_then(|it| it.write(io, (self.round, may_gather), bytes, more));
        let Some(written) = outcome else { return Written::default() };
        if written.taken > 0 {
            self.last_traffic = io.now;
            // To send what was gathered, and to ask the engine whether it waits.
            self.links.enqueue(index);
        } else {
            self.links.schedule(index);
        }
        written
    }

    /// Sends what was gathered. Returns whether some of it has to stay.
    pub fn flush(&mut self, io: &mut Io<'_>) -> bool {
        self.links.flush(io)
    }

    /// Takes back a packet that the lower layer could not deliver, such as to a receiver that was
    /// not ready, to send it again after a pause.
    pub fn bounced(&mut self, now: Nanos, receipt: Receipt) {
        if let Some(index) = self.links.find(receipt.link) {
            self.links[index].on_bounce(now, receipt.offset);
            self.links.enqueue(index);
        }
    }

    /// A reliable device has delivered a packet, or given up on it.
    #[inline]
    pub fn sent(
        &mut self,
        io: &mut Io<'_>,
        Receipt { link: handle, offset }: Receipt,
        failure: Option<&Error>,
        sink: &mut dyn Sink,
    ) {
        let index = handle.index.get() as usize;
        let Some(link) = self.links.get_mut(index).filter(|it| it.handle() == handle) else {
            return;
        };
        match failure {
            None => link.on_delivered(offset, sink),
            Some(cause) => link.on_failure(io, cause),
        }
        self.links.enqueue(index);
    }

    /// Reports a peer's write on any link to it. If none is left, the next one reports the loss.
    pub fn written(
        &mut self,
        io: &mut Io<'_>,
        from: Route,
        write: (usize, u32),
        sink: &mut dyn Sink,
    ) {
        let index = self.links.reporter(from).or_else(|| self.namesake(from));
        let Some(index) = index else { return io.counts.stale += 1 };
        self.links[index].on_written(write);
        if io.deliver {
            self.links[index].deliver(io.now, sink);
        } else {
            self.links.enqueue(index);
        }
        self.last_traffic = io.now;
    }

    /// The link to a live peer which the device cannot tell from the address that we are calling.
    #[cold]
    fn namesake(&self, route: Route) -> Option<usize> {
        let sender = |link: &Link| link.peer().get(..self.config.sender_len).map(<[u8]>::to_vec);
        let called = sender(self.links.iter().find(|link| link.route() == route)?)?;
        let namesakes = self.links.iter().filter(|link| sender(link).as_ref() == Some(&called));
        namesakes.map(Link::route).find_map(|route| self.links.reporter(route))
    }

    /// The network says that nobody has the port to which we sent a datagram that began like this.
    /// Anyone can say so, but only the link's ends and its path know the handle.
    pub fn unreachable(&mut self, quote: &[u8]) {
        let named = wire::quoted_handle(quote).into_iter().flat_map(|it| self.links.known_as(it));
        for index in named.collect::<Vec<_>>() {
            self.links[index].on_unreachable();
            self.links.enqueue(index);
        }
    }

    /// Hands over what was acknowledged and held. It goes before any datagram that is read later,
    /// since that may be on a link which replaces the one that holds it.
    #[inline]
    pub fn deliver_backlogs(&mut self, now: Nanos, sink: &mut dyn Sink) {
        if self.links.have_backlog() {
            self.links.deliver_backlogs(now, sink);
        }
    }

    /// Takes in one datagram, with the address that it came from if the lower layer tells it.
    /// An `advance` must follow the last of a batch.
    pub fn receive(
        &mut self,
        io: &mut Io<'_>,
        (datagram, slot): (&[u8], Option<&Filled<'_>>),
        source: Option<&[u8]>,
        sink: &mut dyn Sink,
    ) {
        let (handle, body) = match wire::parse(datagram) {
            Ok(packet) => packet,
            Err(Unreadable::Malformed) => return io.counts.malformed += 1,
            Err(Unreadable::Foreign) => return self.listener.on_foreign(io, &self.config, source),
        };
        let index = match (body, self.links.find(handle)) {
            (Body::Hello(..) | Body::ForeignHello(..), _) | (_, None) => {
                return self.receive_without_link(io, handle, body, source);
            }
            (_, Some(index)) => index,
        };
        self.links.enqueue(index);
        let (link, config) = (&mut self.links[index], &self.config);
        let mut is_traffic = false;
        match body {
            Body::Part(part, payload) => {
                link.on_part(io, (part, payload), slot, sink);
                is_traffic = true;
            }
            Body::Ping(token, _) => link.lease().into_iter().for_each(|it| it.on_request(token)),
            Body::Pong(pong) => link.on_pong(io.now, pong, sink),
            Body::Data(report, ranges, payload) => {
                is_traffic = link.on_report(io, (report, ranges), payload, sink);
            }
            Body::Probe(report, ranges, _) => {
                is_traffic = link.on_report(io, (report, ranges), &[], sink);
            }
            Body::SizeProbe(size) => link.on_size_probe(io, size),
            Body::SizeAck(size) => link.on_size_ack(size),
            Body::Welcome(greeting) => {
                link.on_welcome(io, config, greeting);
                self.links.note_peer(index);
            }
            Body::Confirm(proof, sender) => {
                self.on_confirm(io, index, (proof, source.unwrap_or(sender.address)), sink);
            }
            Body::Accept(proof) => {
                if link.on_accept(io, config, proof) {
                    self.open(io, index, sink);
                }
            }
            Body::Refuse(rejection) => link.on_rejection(io, config, rejection),
            Body::Reset(reset) => {
                link.on_reset(io, reset);
                self.links.note_peer(index);
            }
            Body::Hello(..) | Body::ForeignHello(..) => {}
        }
        if is_traffic {
            self.last_traffic = io.now;
        }
    }

    #[cold]
    fn receive_without_link(
        &mut self,
        io: &mut Io<'_>,
        handle: Handle,
        body: Body<'_>,
        source: Option<&[u8]>,
    ) {
        match (body, source) {
            (Body::Hello(theirs, claimed), _) => {
                let state = (&self.config, &mut self.links);
                if let Some(caller) = self.listener.on_hello(io, state, (theirs, claimed), source)
                    && let Ok(index) = self.add_link(io, caller, Some(*theirs))
                {
                    self.listener.admit(index, io.now);
                }
            }
            (Body::ForeignHello(theirs, claimed), _) => {
                let cause = Errno::EPROTO.because(format!(
                    "the peer has Weft's wire version {theirs}, and this side {VERSION}"
                ));
                let claimed = claimed.and_then(|it| self.config.addressing.canonical(it).ok());
                match source.or(claimed.as_deref()) {
                    Some(caller) => self.listener.refuse(io, &self.config, (caller, handle), cause),
                    None => self.listener.on_foreign(io, &self.config, None),
                }
            }
            (Body::Probe(.., sender) | Body::Ping(_, sender) | Body::Confirm(_, sender), _) => {
                let address = source.unwrap_or(sender.address);
                let reset = self.farewells.reset(handle, sender.handle);
                io.answer(address, kind::RESET, sender.handle, reset.as_bytes());
                io.counts.stale += 1;
            }
            _ => io.counts.stale += 1,
        }
    }

    fn on_confirm(
        &mut self,
        io: &mut Io<'_>,
        index: usize,
        (proof, source): (&Proof, &[u8]),
        sink: &mut dyn Sink,
    ) {
        let link = &mut self.links[index];
        if link.is_answering() && !self.listener.admits() {
            return listener::defer(io, (source, link.their_handle().unwrap_or_default()));
        }
        match link.on_confirm(io, &self.config, proof) {
            Ok(true) if self.listener.proved(io, &self.config, &mut self.links, index) => {
                self.open(io, index, sink);
            }
            Ok(_) => {}
            Err(refusal) => {
                let caller = (source, self.links[index].their_handle().unwrap_or_default());
                self.listener.refuse(io, &self.config, caller, refusal.into());
            }
        }
    }

    #[cold]
    fn open(&mut self, io: &mut Io<'_>, index: usize, sink: &mut dyn Sink) {
        // Otherwise answers to a restarted peer would be sent on a link that it does not know.
        let link = &self.links[index];
        let others = self.links.on_route(link.route()).map(|(_, other)| other);
        let outdated: Vec<_> = others.filter(|&it| self.links[it].is_outdated_by(link)).collect();
        for other in outdated {
            self.links[other].end(peer_left());
            self.serve(io, other, sink);
        }
        self.links[index].open(io, &self.config, sink);
        if self.is_parting {
            self.links[index].part(io);
        }
        self.links.enqueue(index);
        let waiting = self.listener.settled(self.links[index].peer(), index);
        self.open_waiting(io, waiting, sink);
    }

    /// Opens the links of callers that waited for our own calls.
    fn open_waiting(
        &mut self,
        io: &mut Io<'_>,
        callers: impl IntoIterator<Item = Handle>,
        sink: &mut dyn Sink,
    ) {
        for caller in callers {
            match self.links.find(caller).filter(|&it| self.links[it].is_proved()) {
                Some(index) if self.listener.admits() => self.open(io, index, sink),
                // Its next proof is answered with a reset, and it calls again.
                Some(index) => {
                    self.links[index].end(closed_here());
                    self.links.enqueue(index);
                }
                None => {}
            }
        }
    }

    /// Sends and reports all that is due.
    pub fn advance(&mut self, io: &mut Io<'_>, sink: &mut dyn Sink) {
        self.round += 1;
        if self.listener.deadline().is_some_and(|due| due <= io.now) {
            let waiting = self.listener.expire(io.now, &self.config, &mut self.links);
            self.open_waiting(io, waiting, sink);
        }
        self.links.enqueue_due(io.now);
        if io.deliver && std::mem::take(&mut self.owes_confirmations) {
            self.links.iter().for_each(|link| link.confirm(sink));
        }
        while let Some(index) = self.links.next_queued() {
            self.serve(io, index, sink);
        }
        self.made_room &= !io.deliver;
    }

    fn serve(&mut self, io: &mut Io<'_>, index: usize, sink: &mut dyn Sink) {
        let served = self.links[index].serve(io, &self.config, sink);
        if served.is_over {
            let link = self.links.remove(index);
            io.outlet.release(link.route());
            if let Some((theirs, reset)) = link.their_handle().zip(link.reset()) {
                self.farewells.remember(theirs, reset);
            }
            let waiting = self.listener.settled(link.peer(), index);
            return self.open_waiting(io, waiting, sink);
        }
        self.made_room |= served.made_room;
        if served.has_backlog {
            self.links.note_backlog(index);
        }
        self.links.schedule(index);
    }
}
