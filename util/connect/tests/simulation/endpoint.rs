//! The least transport that uses all of the crate. It is woken only by packets and deadlines.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use weft_api::{Errno, Error};
use weft_connect::*;
use weft_transport::LinkId;

use crate::network::{Connection, Host, LONGEST_LATENCY, Network, Packet};

pub const TIMEOUT: Duration = Duration::from_secs(4);
const POLICY: Policy = Policy { provider: Provider::Other, timeout: PeerTimeout(Some(TIMEOUT)) };
const ROUND_TRIP: u64 = 2 * LONGEST_LATENCY.as_nanos() as u64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Opened(Connection),
    CallFailed { peer: Host, errno: Errno, after: Duration },
    Closed { peer: Host, errno: Errno, silent_for: Duration },
}

struct Call {
    id: LinkId,
    started: Duration,
    redial: Redial,
    attempt: Option<Connection>,
}

struct Link {
    prober: Prober,
    heard: Duration,
}

pub struct Endpoint {
    pub key: u8,
    pub version: u16,
    pub events: Vec<(Duration, Event)>,
    pub attempts: usize,
    /// When its last stop ended.
    pub resumed: Duration,
    pub host: Host,
    calls: BTreeMap<Host, Call>,
    /// Connections that found no room, and whatever has come on them.
    backlog: VecDeque<(Connection, Vec<Packet>)>,
    admission: Admission<Connection>,
    half_open: Vec<Connection>,
    crossings: Crossings<Host, (Connection, Duration)>,
    held: Vec<Connection>,
    links: BTreeMap<Connection, Link>,
}

impl Endpoint {
    pub fn new(host: Host) -> Self {
        Self {
            key: 1,
            version: 1,
            events: Vec::new(),
            attempts: 0,
            resumed: Duration::ZERO,
            host,
            calls: BTreeMap::new(),
            backlog: VecDeque::new(),
            admission: Admission::default(),
            half_open: Vec::new(),
            crossings: Crossings::new(host),
            held: Vec::new(),
            links: BTreeMap::new(),
        }
    }

    pub fn links(&self) -> impl Iterator<Item = Connection> {
        self.links.keys().copied()
    }

    /// The link to that peer that opened first, on which the engine would send.
    pub fn route(&self, peer: Host) -> Option<Connection> {
        self.events.iter().find_map(|&(_, event)| match event {
            Event::Opened(it) if it.peer_of(self.host) == peer && self.links.contains_key(&it) => {
                Some(it)
            }
            _ => None,
        })
    }

    /// Whether no handshake is under way.
    pub fn is_settled(&self) -> bool {
        self.calls.is_empty()
            && self.backlog.is_empty()
            && (self.admission.deadline(), self.crossings.deadline()) == (None, None)
            && (self.half_open.len(), self.held.len()) == (0, 0)
    }

    /// Calls a peer, as the engine does when it has neither a link to it nor a call.
    pub fn reach(&mut self, peer: Host, net: &mut Network) {
        if self.route(peer).is_none() && !self.calls.contains_key(&peer) {
            let (id, redial) = (LinkId(self.attempts as u32), Redial::new(POLICY, net.now()));
            self.crossings.call_started(&peer, id);
            self.calls.insert(peer, Call { id, started: net.elapsed, redial, attempt: None });
            self.dial(peer, net);
        }
    }

    /// What the kernel does for a process that has died.
    pub fn hang_up_all(self, net: &mut Network) {
        let calls = self.calls.values().filter_map(|call| call.attempt);
        let callers = self.backlog.iter().map(|it| &it.0).chain(&self.half_open).chain(&self.held);
        for connection in calls.chain(callers.copied()).chain(self.links()) {
            net.send(self.host, connection, Packet::HangUp);
        }
    }

    pub fn deadline(&self, net: &Network) -> Option<Duration> {
        let calls = self.calls.values().map(|call| call.redial.deadline());
        let handshakes = calls.chain([self.admission.deadline(), self.crossings.deadline()]);
        let probes = self.links.values().map(|link| link.prober.deadline(false, ROUND_TRIP));
        handshakes
            .flatten()
            .map(|it| net.since_start(it))
            .chain(probes.map(Duration::from_nanos))
            .min()
    }

    pub fn tick(&mut self, net: &mut Network) {
        for peer in self.calls.keys().copied().collect::<Vec<_>>() {
            match self.calls.get_mut(&peer).unwrap().redial.review(peer, net.now()) {
                Ok(true) => self.dial(peer, net),
                Ok(false) => {}
                Err(cause) => self.end_call(peer, Err(cause), net),
            }
        }
        for caller in self.crossings.take_expired(net.now()) {
            self.welcome(caller, net);
        }
        for caller in self.admission.take_expired(net.now()) {
            self.half_open.retain(|&other| other != caller);
            net.send(self.host, caller, Packet::HangUp);
        }
        self.admit(net);
        for connection in self.links().collect::<Vec<_>>() {
            let prober = &mut self.links.get_mut(&connection).unwrap().prober;
            if prober.deadline(false, ROUND_TRIP) <= net.nanos() {
                match prober.overdue(connection.number, STOPPED_ANSWERING, net.nanos()) {
                    Ok(()) => net.send(self.host, connection, Packet::Probe),
                    Err(cause) => self.close(connection, &cause, net),
                }
            }
        }
    }

    pub fn receive(&mut self, connection: Connection, packet: Packet, net: &mut Network) {
        let peer = connection.peer_of(self.host);
        if packet == Packet::Open {
            self.backlog.push_back((connection, Vec::new()));
        } else if let Some((_, unread)) = self.backlog.iter_mut().find(|it| it.0 == connection) {
            unread.push(packet);
        } else if self.admission.leave(&connection) {
            self.half_open.retain(|&other| other != connection);
            self.answer_caller(connection, packet, net);
        } else if self.calls.get(&peer).is_some_and(|call| call.attempt == Some(connection)) {
            self.call_answered(connection, packet, net);
        } else if let Some(link) = self.links.get_mut(&connection) {
            if packet == Packet::HangUp {
                return self.close(connection, &peer_left(), net);
            }
            link.prober.heard(net.nanos(), true);
            link.heard = net.elapsed;
            if packet == Packet::Probe {
                net.send(self.host, connection, Packet::Answer);
            }
        } else if packet != Packet::HangUp {
            net.send(self.host, connection, Packet::HangUp);
        }
        self.admit(net);
    }

    fn dial(&mut self, peer: Host, net: &mut Network) {
        let connection = net.open(self.host, peer);
        net.send(self.host, connection, Packet::Hello { key: self.key, version: self.version });
        let earlier = self.calls.get_mut(&peer).unwrap().attempt.replace(connection);
        assert_eq!(earlier, None, "an attempt began during another");
        self.attempts += 1;
    }

    fn call_answered(&mut self, connection: Connection, packet: Packet, net: &mut Network) {
        let peer = connection.callee;
        let call = self.calls.get_mut(&peer).unwrap();
        call.attempt = None;
        let error = match packet {
            Packet::Welcome => return self.end_call(peer, Ok(connection), net),
            Packet::Refused(refusal) => refusal.into(),
            Packet::NobodyListens => Errno::ECONNREFUSED.into(),
            _ => peer_left(),
        };
        if let Err(cause) = call.redial.attempt_failed(peer, error, net.now()) {
            self.end_call(peer, Err(cause), net);
        }
    }

    fn end_call(&mut self, peer: Host, outcome: Result<Connection, Error>, net: &mut Network) {
        let call = self.calls.remove(&peer).unwrap();
        call.attempt.inspect(|&attempt| net.send(self.host, attempt, Packet::HangUp));
        match outcome {
            Ok(connection) => self.open(connection, net),
            Err(cause) => {
                let (errno, after) = (cause.errno(), net.elapsed - call.started);
                self.events.push((net.elapsed, Event::CallFailed { peer, errno, after }));
            }
        }
        if let Some(caller) = self.crossings.call_ended(&peer, call.id) {
            self.welcome(caller, net);
        }
    }

    fn admit(&mut self, net: &mut Network) {
        while self.admission.has_room()
            && let Some((connection, unread)) = self.backlog.pop_front()
        {
            self.admission.enter(connection, net.now());
            self.half_open.push(connection);
            assert!(self.half_open.len() <= HALF_OPEN_LIMIT);
            unread.into_iter().for_each(|packet| self.receive(connection, packet, net));
        }
    }

    fn answer_caller(&mut self, connection: Connection, packet: Packet, net: &mut Network) {
        let Packet::Hello { key, version } = packet else { return };
        let verdict = Refusal::check_version([version, 1], [self.version, 1])
            .and(if key == self.key { Ok(()) } else { Err(Refusal::WrongKey) });
        if let Err(refusal) = verdict {
            return net.send(self.host, connection, Packet::Refused(refusal));
        }
        self.held.push(connection);
        let is_under_way =
            |id| self.calls.values().any(|call| call.id == id && call.attempt.is_some());
        let caller = (connection, net.elapsed);
        if let Some(caller) =
            self.crossings.hold(&connection.caller, caller, net.now(), is_under_way)
        {
            self.welcome(caller, net);
        }
    }

    fn welcome(&mut self, (connection, since): (Connection, Duration), net: &mut Network) {
        let held_for = net.elapsed - since.max(self.resumed);
        assert!(held_for <= CROSSING_TIMEOUT, "a caller was held for too long");
        let place = self.held.iter().position(|&held| held == connection);
        self.held.remove(place.expect("a caller was given back twice"));
        net.send(self.host, connection, Packet::Welcome);
        self.open(connection, net);
    }

    fn open(&mut self, connection: Connection, net: &Network) {
        let link = Link { prober: Prober::new(POLICY, net.nanos()), heard: net.elapsed };
        self.links.insert(connection, link);
        self.events.push((net.elapsed, Event::Opened(connection)));
    }

    fn close(&mut self, connection: Connection, cause: &Error, net: &mut Network) {
        let silent_for = net.elapsed - self.links.remove(&connection).unwrap().heard;
        let (peer, errno) = (connection.peer_of(self.host), cause.errno());
        self.events.push((net.elapsed, Event::Closed { peer, errno, silent_for }));
        net.send(self.host, connection, Packet::HangUp);
    }
}
