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
use weft_connect::{Interval, Policy, Redial, RefusalLog, Stopwatch};
use weft_connect::{closed_here, peer_left};
use weft_transport::{LinkId, RemoteMemory, SharedBytes, Sink, Ticket, Transport, Written};
use zerocopy::IntoBytes;

use super::direct::DirectTransfers;
use super::endpoint::{ForeignEndpoint, PACKET_LIMIT, RECEIVES};
use super::packet::{self, Header, Kind};
use super::unconfirmed::Unconfirmed;

/// So that a peer that takes nothing cannot hold all the send buffers.
const SENDS_PER_LINK: usize = 32;
/// The time between upkeeps while something is under way. A foreign provider may need polls to move.
const BUSY_TICK: Duration = Duration::from_millis(2);
const IDLE_TICK: Duration = Duration::from_millis(20);
/// For how many polls that find packets a broken link's end is put off, since some may be its own.
/// That reads 1 GiB, and still ends the link while other peers never pause.
const LAST_POLLS: u32 = 1024;
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Our request has yet to reach the peer.
    Calling,
    /// It has, and the answer is awaited.
    Called,
    /// It is a peer's call, of which the engine hears once callers are admitted.
    Waiting,
    Open,
    Ended,
}

struct Link {
    key: u64,
    peer: PeerId,
    address: Address,
    state: State,
    /// Present while it is calling.
    redial: Option<Redial>,
    /// A control packet that has yet to be sent.
    control: Option<Kind>,
    /// Its sends under way.
    sending: usize,
    /// Present from when the engine hears that it has opened, until it hears of the end.
    unconfirmed: Option<Unconfirmed>,
    /// Present while it is closed here, and the end waits for its last bytes.
    closing: Option<Stopwatch>,
    /// The numbers of the next packets. The endpoint below may lose some when it reconnects.
    next_out: u32,
    next_in: u32,
    /// Whether its data is delivered. That goes on after a send has failed, until the end is told.
    listening: bool,
    /// What is left of [`LAST_POLLS`].
    grace: u32,
    /// Why it ended, until the engine has been told.
    cause: Option<Error>,
}

pub struct Links {
    endpoint: ForeignEndpoint,
    address: Address,
    addressing: Arc<dyn Addressing>,
    links: Slab<Link>,
    by_key: HashMap<u64, usize>,
    /// Links that have a control packet to send, or have ended.
    unsettled: Vec<usize>,
    /// Sends that have ended. It is empty between polls, and kept for its allocation.
    finished: Vec<(u64, usize, Result<()>)>,
    /// The links that are calling, or were at the last review.
    calls: Vec<usize>,
    /// The links that are waiting, or were since callers were last admitted.
    callers: Vec<usize>,
    admits_callers: bool,
    /// Whether the next `progress` gives each link's figure of unconfirmed bytes.
    owes_figures: bool,
    last_upkeep: Instant,
    probes: Interval,
    /// Whether a packet waits that only `progress` may deliver.
    has_data: bool,
    /// Whether the last poll found any.
    found_packets: bool,
    policy: Policy,
    refusals: RefusalLog,
}

impl Links {
    pub fn new(
        endpoint: ForeignEndpoint,
        address: Address,
        addressing: Arc<dyn Addressing>,
        policy: Policy,
    ) -> Self {
        let now = Instant::now();
        Self {
            endpoint,
            address,
            addressing,
            links: Slab::new(),
            by_key: HashMap::new(),
            unsettled: Vec::new(),
            finished: Vec::new(),
            calls: Vec::new(),
            callers: Vec::new(),
            admits_callers: true,
            owes_figures: false,
            last_upkeep: now,
            probes: Interval::new(policy.timeout.fraction(2, IDLE_TICK, PROBE_INTERVAL), now),
            has_data: false,
            found_packets: false,
            policy,
            refusals: RefusalLog::new(policy.provider),
        }
    }

    fn add(
        &mut self,
        key: u64,
        address: Address,
        state: State,
        first: Option<Kind>,
    ) -> Result<usize> {
        let peer = self.endpoint.peers().insert(&address, AvFlags::empty())?;
        let id = self.links.insert(Link {
            key,
            peer,
            address,
            state,
            redial: (state == State::Calling).then(|| Redial::new(self.policy, Instant::now())),
            control: None,
            sending: 0,
            unconfirmed: None,
            closing: None,
            next_out: 0,
            next_in: 0,
            listening: false,
            grace: LAST_POLLS,
            cause: None,
        });
        self.by_key.insert(key, id);
        self.queue_control(id, first);
        Ok(id)
    }

    fn queue_control(&mut self, id: usize, packet: Option<Kind>) {
        self.links[id].control = packet;
        if !self.unsettled.contains(&id) {
            self.unsettled.push(id);
        }
    }

    fn end(&mut self, id: usize, cause: Error, last_packet: Option<Kind>) {
        let link = &mut self.links[id];
        let before = mem::replace(&mut link.state, State::Ended);
        if before != State::Ended {
            let cause = self.policy.name_peer(self.addressing.display(&link.address), cause);
            (link.redial, link.cause) = (None, (before != State::Waiting).then_some(cause));
            self.queue_control(id, last_packet);
            self.endpoint.direct.iter_mut().for_each(|it| it.link_ended(LinkId(id as u32)));
        }
    }

    /// Tells the engine of a link to the peer that calls itself `peer`.
    fn open(&mut self, id: usize, peer: &[u8], sink: &mut dyn Sink) {
        let link = &mut self.links[id];
        (link.state, link.listening) = (State::Open, true);
        (link.redial, link.control, link.unconfirmed) = (None, None, Some(Unconfirmed::default()));
        self.endpoint.direct.iter_mut().for_each(|it| it.link_opened(LinkId(id as u32), link.peer));
        sink.opened(LinkId(id as u32), peer, &[]);
        sink.unconfirmed(LinkId(id as u32), 0);
    }

    fn welcome_callers(&mut self, sink: &mut dyn Sink) {
        if !self.admits_callers {
            return;
        }
        for id in mem::take(&mut self.callers) {
            if let Some(link) = self.links.get(id).filter(|link| link.state == State::Waiting) {
                self.open(id, &link.address.clone(), sink);
                self.queue_control(id, Some(Kind::Accept));
            }
        }
    }

    /// Returns whether the packet was taken.
    fn send(&mut self, id: usize, kind: Kind, head: &[u8], body: SharedBytes<'_>) -> bool {
        let link = &mut self.links[id];
        let header = Header::new(kind, link.key, link.next_out, &self.address);
        let parts = [header.as_bytes().into(), (*self.address).into(), head.into(), body];
        match self.endpoint.send(link.peer, link.key, &parts) {
            Ok(slot) => {
                link.sending += 1;
                if let Some(unconfirmed) = link.unconfirmed.as_mut().filter(|_| kind == Kind::Data)
                {
                    unconfirmed.push(slot, head.len() + body.len());
                }
                link.next_out = link.next_out.wrapping_add((kind != Kind::Open).into());
            }
            Err(error) if error.errno() == Errno::EAGAIN => return false,
            Err(error) => {
                link.control = None;
                self.end(id, error, None);
                return false;
            }
        }
        true
    }

    fn send_control(&mut self, id: usize, kind: Kind) -> bool {
        self.send(id, kind, &[], SharedBytes::from(&[][..]))
    }

    fn note_finished_sends(&mut self, mut sink: Option<&mut dyn Sink>) {
        let mut finished = mem::take(&mut self.finished);
        self.endpoint.poll(|key, slot, outcome| finished.push((key, slot, outcome)));
        for (key, slot, outcome) in finished.drain(..) {
            let Some(&id) = self.by_key.get(&key) else { continue };
            let link = &mut self.links[id];
            link.sending -= 1;
            if let (Some(unconfirmed), Some(sink)) = (&mut link.unconfirmed, &mut sink)
                && unconfirmed.finish(slot, outcome.is_ok())
            {
                sink.unconfirmed(LinkId(id as u32), unconfirmed.len());
            }
            let outcome = match (outcome, &mut link.redial) {
                (Ok(()), Some(_)) => {
                    (link.state, link.redial) = (State::Called, None);
                    Ok(())
                }
                (Err(error), Some(redial)) => {
                    let peer = self.addressing.display(&link.address);
                    redial.attempt_failed(peer, error, Instant::now())
                }
                (outcome, None) => outcome,
            };
            outcome.unwrap_or_else(|error| self.end(id, error, None));
        }
        self.finished = finished;
        while let Some(doubt) = self.endpoint.direct.as_mut().and_then(DirectTransfers::take_doubt)
        {
            self.end(doubt.link.0 as usize, doubt.verdict(), Some(Kind::Close));
        }
    }

    /// Deals with the packets that have arrived; unless `delivering`, only up to the first data.
    fn read_packets(&mut self, sink: &mut dyn Sink, delivering: bool) {
        let mut next = 0;
        (self.has_data, self.found_packets) = (false, self.endpoint.packet(0).is_some());
        while let Some((position, bytes)) = self.endpoint.packet(next) {
            next = position;
            let Some((header, address, payload)) = packet::parse(bytes) else {
                self.endpoint.discard_packet(position);
                continue;
            };
            let id = self.by_key.get(&header.key()).copied();
            let ours = id.filter(|_| header.check_version().is_ok());
            match ours.map(|id| (id, header.gap_after(self.links[id].next_in) as usize)) {
                // Those before it may be in earlier receives, which have yet to end.
                Some((_, gap @ 1..RECEIVES)) if gap <= position => {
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
                        address.and_then(|address| self.on_control(id, &header, address, sink))
                    {
                        tracing::info!("a peer's packet is dropped: {error}");
                    }
                }
            }
            self.endpoint.discard_packet(position);
        }
    }

    fn on_control(
        &mut self,
        id: Option<usize>,
        header: &Header,
        address: Address,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let known = id.map(|id| (id, self.links[id].state));
        let refusal = header.check_version().err().map(Error::from);
        if let Some(refusal) = &refusal {
            self.refusals.record(self.addressing.display(&address), refusal);
        }
        match (known, header.kind) {
            (None, Kind::Close) => {}
            (None, Kind::Open) if refusal.is_none() => {
                let id = self.add(header.key(), address, State::Waiting, None)?;
                self.callers.push(id);
            }
            // The link was with an earlier endpoint at our address, or is refused.
            (None, _) => drop(self.add(header.key(), address, State::Ended, Some(Kind::Close))?),
            (Some((id, _)), _) if refusal.is_some() => {
                refusal.into_iter().for_each(|refusal| self.end(id, refusal, None));
            }
            (Some((id, State::Calling | State::Called)), Kind::Accept) => {
                self.open(id, &address, sink)
            }
            (Some((id, _)), Kind::Close) => self.end(id, peer_left(), None),
            (Some(_), _) => {}
        }
        Ok(())
    }

    /// Sends control packets, reports ends, and frees the links that are done with.
    fn settle(&mut self, mut sink: Option<&mut dyn Sink>) {
        for id in self.unsettled.clone() {
            if let Some(kind) = self.links[id].control
                && self.send_control(id, kind)
            {
                self.links[id].control = None;
            }
            let link = &mut self.links[id];
            link.closing.take_if(|_| {
                link.sending == 0 || link.unconfirmed.as_ref().is_none_or(|it| it.len() == 0)
            });
            if self.found_packets && link.cause.is_some() && link.listening && link.grace > 0 {
                link.grace -= 1;
            } else if let Some(sink) = &mut sink
                && link.closing.is_none()
                && !self.endpoint.direct.as_ref().is_some_and(|it| it.holds(LinkId(id as u32)))
                && let Some(cause) = link.cause.take()
            {
                link.listening = false;
                if let Some(unconfirmed) = link.unconfirmed.take() {
                    sink.unconfirmed(LinkId(id as u32), unconfirmed.len());
                }
                sink.closed(LinkId(id as u32), cause);
            }
            let is_ended = link.state == State::Ended;
            if link.control.is_some() || is_ended && (link.sending > 0 || link.cause.is_some()) {
                continue;
            }
            self.unsettled.retain(|&other| other != id);
            if is_ended {
                let link = self.links.remove(id);
                self.by_key.remove(&link.key);
                if self.links.iter().all(|(_, other)| other.peer != link.peer) {
                    let _ = self.endpoint.peers().remove(link.peer);
                }
            }
        }
    }

    /// Calls again, warns or gives up as is due.
    fn review_calls(&mut self, now: Instant) {
        for id in mem::take(&mut self.calls) {
            let Some(Link { redial: Some(redial), address, .. }) = self.links.get_mut(id) else {
                continue;
            };
            match redial.review(self.addressing.display(address), now) {
                Ok(true) => self.queue_control(id, Some(Kind::Open)),
                Ok(false) => {}
                Err(error) => self.end(id, error, None),
            }
            self.calls.push(id);
        }
    }

    /// Stops waiting for the last bytes of a closed link whose peer does not take them.
    fn review_closings(&mut self, now: Instant) {
        for &id in &self.unsettled {
            let link = &mut self.links[id];
            if link
                .closing
                .take_if(|it| self.policy.timeout.is_exhausted_by(it.read(now)))
                .is_some()
            {
                let left = link.unconfirmed.as_ref().map_or(0, Unconfirmed::len);
                let cause =
                    self.policy.timeout.verdict(format!("it has not acknowledged {left} bytes"));
                self.policy.give_up(self.addressing.display(&link.address), cause);
            }
        }
    }

    fn probe_peers(&mut self) {
        for id in self.links.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            match &mut self.links[id] {
                Link {
                    state: State::Called | State::Waiting | State::Open,
                    control: None,
                    sending: 0,
                    ..
                } => {
                    self.queue_control(id, Some(Kind::Probe));
                }
                // A last packet that has found no room for this long is given up.
                Link { state: State::Ended, control, sending: 0, .. } => *control = None,
                _ => {}
            }
        }
    }
}

impl Transport for Links {
    fn address(&self) -> Address {
        let own = &self.address;
        self.addressing.canonical(own).unwrap_or_else(|_| own.clone())
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        let mut key = [0; 8];
        getrandom(&mut key, GetRandomFlags::empty())?;
        let id =
            self.add(u64::from_ne_bytes(key), peer.into(), State::Calling, Some(Kind::Open))?;
        if !self.calls.contains(&id) {
            self.calls.push(id);
        }
        self.settle(None);
        Ok(LinkId(id as u32))
    }

    fn admit_callers(&mut self, admits: bool) {
        self.admits_callers = admits;
    }

    fn close(&mut self, link: LinkId) {
        if let Some(closing) = self.links.get_mut(link.0 as usize) {
            closing.listening = false;
            if closing.state == State::Open {
                closing.closing = Some(Stopwatch::start(IDLE_TICK, Instant::now()));
            }
            self.end(link.0 as usize, closed_here(), Some(Kind::Close));
        }
    }

    fn abort(&mut self, link: LinkId) {
        self.close(link);
        self.links.get_mut(link.0 as usize).into_iter().for_each(|it| it.closing = None);
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        self.write_shared(link, head, body.into(), more)
    }

    fn write_shared(
        &mut self,
        link: LinkId,
        mut head: &[u8],
        mut body: SharedBytes<'_>,
        _more: bool,
    ) -> Written {
        let (id, mut taken) = (link.0 as usize, 0);
        let room = PACKET_LIMIT - size_of::<Header>() - self.address.len();
        let has_room = |link: &Link| {
            link.state == State::Open
                && link.control != Some(Kind::Accept)
                && link.sending < SENDS_PER_LINK
        };
        while head.len() + body.len() > 0 && self.links.get(id).is_some_and(has_room) {
            let (first, second);
            (first, head) = head.split_at(room.min(head.len()));
            (second, body) = (body.take(room - first.len()), body.skip(room - first.len()));
            if !self.send(id, Kind::Data, first, second) {
                break;
            }
            taken += first.len() + second.len();
        }
        Written { taken, held: taken > 0 }
    }

    fn flush(&mut self) -> bool {
        self.endpoint.direct.iter_mut().for_each(DirectTransfers::post);
        !self.drained()
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.note_finished_sends(Some(sink));
        if mem::take(&mut self.owes_figures) {
            for (id, link) in &self.links {
                link.unconfirmed
                    .iter()
                    .for_each(|it| sink.unconfirmed(LinkId(id as u32), it.len()));
            }
        }
        self.read_packets(sink, true);
        self.welcome_callers(sink);
        if !self.calls.is_empty() {
            self.review_calls(Instant::now());
        }
        self.endpoint.direct.iter_mut().for_each(|direct| direct.report(sink, true));
        self.settle(Some(sink));
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.last_upkeep = now;
        self.note_finished_sends(Some(sink));
        self.read_packets(sink, false);
        self.welcome_callers(sink);
        self.review_closings(now);
        self.review_calls(now);
        if self.probes.take_expired(now) {
            self.probe_peers();
        }
        self.endpoint.direct.iter_mut().for_each(|direct| direct.report(sink, false));
        self.settle((!self.has_data).then_some(sink));
    }

    fn deadline(&self) -> Option<Instant> {
        let is_busy = self.endpoint.is_busy() || !self.unsettled.is_empty();
        Some(self.last_upkeep + if is_busy { BUSY_TICK } else { IDLE_TICK })
    }

    /// The figures count only the peer's acknowledgements already.
    fn part(&mut self) {
        self.owes_figures = true;
    }

    fn drained(&self) -> bool {
        self.links.iter().all(|(_, link)| link.sending == 0 || link.state == State::Calling)
    }

    fn arm(&mut self) -> bool {
        let has_ended = |link: &Link| link.cause.is_some() && link.closing.is_none();
        !self.has_data
            && !self.owes_figures
            && (self.callers.is_empty() || !self.admits_callers)
            && !self.unsettled.iter().any(|&id| has_ended(&self.links[id]))
            && self.endpoint.arm()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.endpoint.descriptor()
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(self.endpoint.direct.as_mut()?)
    }

    fn revoke(&mut self, ticket: Ticket) {
        self.endpoint.direct.iter_mut().for_each(|direct| direct.revoke(ticket));
    }

    fn can_revoke(&self, _link: LinkId) -> bool {
        self.endpoint.direct.as_ref().is_none_or(DirectTransfers::can_revoke)
    }
}

impl Drop for Links {
    /// A peer that misses the `Close` finds out by its next probe.
    fn drop(&mut self) {
        for id in self.links.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            if matches!(self.links[id].state, State::Waiting | State::Open) {
                self.send_control(id, Kind::Close);
            }
        }
        self.note_finished_sends(None);
    }
}
