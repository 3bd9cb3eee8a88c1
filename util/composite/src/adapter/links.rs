//! Links made of a foreign endpoint's messages.

#![forbid(unsafe_code)]

use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use rustix::rand::{GetRandomFlags, getrandom};
use slab::Slab;
use weft_api::{Address, Addressing, AvFlags, Errno, Error, PeerId, Result};
use weft_connect::PeerTimeout;
use weft_transport::{LinkId, Sink, Transport, Written};
use zerocopy::IntoBytes;

use super::packet::{self, Header, Kind};
use super::port::{PACKET_LIMIT, Port, RECEIVES};

/// So that a peer that takes nothing cannot hold all the send buffers.
const SENDS_PER_LINK: usize = 32;
/// Between visits while something is under way. A foreign provider may need polls to move.
const BUSY_TICK: Duration = Duration::from_millis(2);
const IDLE_TICK: Duration = Duration::from_millis(20);
/// Enough to read 1 GiB that waits below, and an end even while other peers never pause.
const LAST_POLLS: u32 = 1024;
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Our request has not reached the peer since then.
    Calling(Instant),
    Called,
    Open,
    Ended,
}

struct Link {
    key: u64,
    peer: PeerId,
    address: Address,
    state: State,
    /// A control packet that found no room yet.
    owed: Option<Kind>,
    sending: usize,
    /// The numbers of the next packets. The endpoint below may lose some when it reconnects.
    next_out: u32,
    next_in: u32,
    /// Whether its data is delivered. That goes on after a send has failed, until the end is told.
    listening: bool,
    /// For how many more polls that find packets its end is put off, since its own may wait below.
    grace: u32,
    /// Why it ended, until the engine has been told.
    cause: Option<Error>,
}

pub struct Links {
    port: Port,
    addressing: Arc<dyn Addressing>,
    links: Slab<Link>,
    by_key: HashMap<u64, usize>,
    /// Links that owe a packet or have ended.
    unsettled: Vec<usize>,
    /// Sends that have ended, kept for the room.
    finished: Vec<(u64, Result<()>)>,
    last_visit: Instant,
    last_probes: Instant,
    /// Whether a packet waits that only `progress` may deliver.
    has_data: bool,
    /// Whether the last poll found any.
    found_packets: bool,
    patience: PeerTimeout,
}

impl Links {
    pub fn new(port: Port, addressing: Arc<dyn Addressing>) -> Self {
        Self {
            port,
            addressing,
            links: Slab::new(),
            by_key: HashMap::new(),
            unsettled: Vec::new(),
            finished: Vec::new(),
            last_visit: Instant::now(),
            last_probes: Instant::now(),
            has_data: false,
            found_packets: false,
            patience: PeerTimeout::configured(),
        }
    }

    fn add(&mut self, key: u64, address: Address, state: State, first: Kind) -> Result<usize> {
        let peer = self.port.peers.insert(&address, AvFlags::empty())?;
        let id = self.links.insert(Link {
            key,
            peer,
            address,
            state,
            owed: None,
            sending: 0,
            next_out: 0,
            next_in: 0,
            listening: state == State::Open,
            grace: LAST_POLLS,
            cause: None,
        });
        self.by_key.insert(key, id);
        self.owe(id, Some(first));
        Ok(id)
    }

    fn owe(&mut self, id: usize, packet: Option<Kind>) {
        self.links[id].owed = packet;
        if !self.unsettled.contains(&id) {
            self.unsettled.push(id);
        }
    }

    fn end(&mut self, id: usize, cause: Error, farewell: Option<Kind>) {
        let link = &mut self.links[id];
        if mem::replace(&mut link.state, State::Ended) != State::Ended {
            link.cause = Some(cause.during(self.addressing.display(&link.address)));
            self.owe(id, farewell);
        }
    }

    /// Returns whether the packet was taken.
    fn send(&mut self, id: usize, kind: Kind, head: &[u8], body: &[u8]) -> bool {
        let (link, address) = (&mut self.links[id], mem::take(&mut self.port.address));
        let header = Header::new(kind, link.key, link.next_out, &address);
        let outcome =
            self.port.send(link.peer, link.key, &[header.as_bytes(), &address, head, body]);
        self.port.address = address;
        match outcome {
            Ok(()) => {
                link.sending += 1;
                link.next_out = link.next_out.wrapping_add((kind != Kind::Open).into());
            }
            Err(error) if error.errno() == Errno::EAGAIN => return false,
            Err(error) => {
                link.owed = None;
                self.end(id, error, None);
                return false;
            }
        }
        true
    }

    fn note_finished_sends(&mut self) {
        let mut finished = mem::take(&mut self.finished);
        self.port.poll(|key, outcome| finished.push((key, outcome)));
        for (key, outcome) in finished.drain(..) {
            let Some(&id) = self.by_key.get(&key) else { continue };
            let link = &mut self.links[id];
            link.sending -= 1;
            match (outcome, link.state) {
                (Ok(()), State::Calling(_)) => link.state = State::Called,
                (Ok(()), _) => {}
                (Err(_), State::Calling(_)) => self.owe(id, Some(Kind::Open)),
                (Err(error), _) => self.end(id, error, None),
            }
        }
        self.finished = finished;
    }

    /// Deals with the packets that have arrived; unless `delivering`, only up to the first data.
    fn read_packets(&mut self, sink: &mut dyn Sink, delivering: bool) {
        let mut next = 0;
        (self.has_data, self.found_packets) = (false, self.port.packet(0).is_some());
        while let Some((place, bytes)) = self.port.packet(next) {
            next = place;
            let Some((header, address, payload)) = packet::parse(bytes) else {
                self.port.discard_packet(place);
                continue;
            };
            let id = self.by_key.get(&header.key()).copied();
            let ours = id.filter(|_| header.has_our_version());
            match ours.map(|id| (id, header.gap_after(self.links[id].next_in) as usize)) {
                // Those before it may be in earlier receives, which have yet to end.
                Some((_, gap @ 1..RECEIVES)) if gap <= place => {
                    next += 1;
                    continue;
                }
                Some((id, 1..)) => {
                    self.links[id].listening = false;
                    self.end(id, Errno::ECONNRESET.because("packets were lost"), Some(Kind::Close));
                }
                Some((id, _)) if header.kind == Kind::Data && self.links[id].listening => {
                    if !delivering {
                        self.has_data = true;
                        return;
                    }
                    let link = &mut self.links[id];
                    link.next_in = link.next_in.wrapping_add(1);
                    sink.receive(LinkId(id as u32), payload);
                }
                _ => {
                    if let Some(link) = ours.map(|id| &mut self.links[id]) {
                        link.next_in =
                            link.next_in.wrapping_add((header.kind != Kind::Open).into());
                    }
                    let address = self.addressing.canonical(address);
                    if let Err(error) =
                        address.and_then(|address| self.control(id, &header, address, sink))
                    {
                        tracing::info!("a peer's packet is dropped: {error}");
                    }
                }
            }
            self.port.discard_packet(place);
        }
    }

    fn control(
        &mut self,
        id: Option<usize>,
        header: &Header,
        address: Address,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let known = id.map(|id| (id, self.links[id].state));
        if !header.has_our_version() {
            tracing::warn!("{} has another wire version", self.addressing.display(&address));
        }
        match (known, header.kind) {
            (None, Kind::Close) => {}
            (None, Kind::Open) if header.has_our_version() => {
                let id = self.add(header.key(), address, State::Open, Kind::Accept)?;
                sink.opened(LinkId(id as u32), &self.links[id].address, &[]);
            }
            // The link was with an earlier endpoint at our address, or is refused.
            (None, _) => drop(self.add(header.key(), address, State::Ended, Kind::Close)?),
            (Some((id, _)), _) if !header.has_our_version() => {
                self.end(id, Errno::EPROTO.because("it has another wire version"), None);
            }
            (Some((id, State::Calling(_) | State::Called)), Kind::Accept) => {
                let link = &mut self.links[id];
                (link.state, link.owed, link.listening) = (State::Open, None, true);
                sink.opened(LinkId(id as u32), &address, &[]);
            }
            (Some((id, _)), Kind::Close) => self.end(id, Errno::ECONNRESET.into(), None),
            (Some(_), _) => {}
        }
        Ok(())
    }

    /// Sends what is owed, reports ends, and frees the links that are done with.
    fn settle(&mut self, mut sink: Option<&mut dyn Sink>) {
        for id in self.unsettled.clone() {
            if let Some(kind) = self.links[id].owed
                && self.send(id, kind, &[], &[])
            {
                self.links[id].owed = None;
            }
            let link = &mut self.links[id];
            if self.found_packets && link.cause.is_some() && link.listening && link.grace > 0 {
                link.grace -= 1;
            } else if let Some(sink) = &mut sink
                && let Some(cause) = link.cause.take()
            {
                link.listening = false;
                sink.closed(LinkId(id as u32), cause);
            }
            let is_ended = link.state == State::Ended;
            if link.owed.is_some() || is_ended && (link.sending > 0 || link.cause.is_some()) {
                continue;
            }
            self.unsettled.retain(|&other| other != id);
            if is_ended {
                let link = self.links.remove(id);
                self.by_key.remove(&link.key);
                if self.links.iter().all(|(_, other)| other.peer != link.peer) {
                    let _ = self.port.peers.remove(link.peer);
                }
            }
        }
    }

    fn check_on_peers(&mut self, now: Instant) {
        let patience = self.patience;
        for id in self.links.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            match &mut self.links[id] {
                Link { state: State::Calling(since), .. }
                    if patience.is_exhausted_by(now - *since) =>
                {
                    self.end(id, patience.verdict("it takes no message"), None);
                }
                Link { state: State::Called | State::Open, owed: None, sending: 0, .. } => {
                    self.owe(id, Some(Kind::Probe));
                }
                // A farewell that has found no room for this long never will.
                Link { state: State::Ended, owed, sending: 0, .. } => *owed = None,
                _ => {}
            }
        }
    }
}

impl Transport for Links {
    fn address(&self) -> Address {
        let own = &self.port.address;
        self.addressing.canonical(own).unwrap_or_else(|_| own.clone())
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        let mut key = [0; 8];
        getrandom(&mut key, GetRandomFlags::empty())?;
        let id = self.add(
            u64::from_ne_bytes(key),
            peer.into(),
            State::Calling(Instant::now()),
            Kind::Open,
        )?;
        self.settle(None);
        Ok(LinkId(id as u32))
    }

    fn close(&mut self, link: LinkId) {
        if let Some(closing) = self.links.get_mut(link.0 as usize) {
            closing.listening = false;
            self.end(link.0 as usize, Errno::ESHUTDOWN.into(), Some(Kind::Close));
        }
    }

    fn write(&mut self, link: LinkId, mut head: &[u8], mut body: &[u8], _more: bool) -> Written {
        let (id, mut taken) = (link.0 as usize, 0);
        let room = PACKET_LIMIT - size_of::<Header>() - self.port.address.len();
        let has_room = |link: &Link| {
            link.state == State::Open
                && link.owed != Some(Kind::Accept)
                && link.sending < SENDS_PER_LINK
        };
        while head.len() + body.len() > 0 && self.links.get(id).is_some_and(has_room) {
            let (first, second);
            (first, head) = head.split_at(room.min(head.len()));
            (second, body) = body.split_at((room - first.len()).min(body.len()));
            if !self.send(id, Kind::Data, first, second) {
                break;
            }
            taken += first.len() + second.len();
        }
        Written { taken, held: taken > 0 }
    }

    fn flush(&mut self) -> bool {
        !self.drained()
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.note_finished_sends();
        self.read_packets(sink, true);
        self.settle(Some(sink));
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.last_visit = now;
        self.note_finished_sends();
        self.read_packets(sink, false);
        if now - self.last_probes >= self.patience.fraction(2, IDLE_TICK, PROBE_INTERVAL) {
            self.last_probes = now;
            self.check_on_peers(now);
        }
        self.settle((!self.has_data).then_some(sink));
    }

    fn deadline(&self) -> Option<Instant> {
        let is_busy = self.port.is_sending() || !self.unsettled.is_empty();
        Some(self.last_visit + if is_busy { BUSY_TICK } else { IDLE_TICK })
    }

    fn drained(&self) -> bool {
        self.links
            .iter()
            .all(|(_, link)| link.sending == 0 || matches!(link.state, State::Calling(_)))
    }

    fn arm(&mut self) -> bool {
        !self.has_data
            && self.unsettled.iter().all(|&id| self.links[id].cause.is_none())
            && self.port.arm()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.port.descriptor()
    }
}

impl Drop for Links {
    /// A peer that misses the farewell finds out by its next probe.
    fn drop(&mut self) {
        for id in self.links.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            if self.links[id].state == State::Open {
                self.send(id, Kind::Close, &[], &[]);
            }
        }
        self.note_finished_sends();
    }
}
