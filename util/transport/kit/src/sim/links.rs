//! The hosts of a world, and the life of the links between them.
//!
//! A *host* is one incarnation of an endpoint. Keys are never used again, so nothing that was meant
//! for a host or a link can reach its successor. Link ids are, as soon as the contract allows.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use slab::Slab;
use weft_api::{Errno, Error, Result};
use weft_connect::{Crossings, PeerTimeout, Policy, Provider, Redial, closed_here, peer_left};
use weft_transport::{LinkId, SharedBytes, Sink};

use super::accesses::Accesses;
use super::direct::Transfers;
use super::medium::Medium;
use super::pipe::Pipe;
use super::{NOTICE, PEER_TIMEOUT, address};

const POLICY: Policy =
    Policy { provider: Provider::Other, timeout: PeerTimeout(Some(PEER_TIMEOUT)) };

pub type HostKey = usize;
pub type LinkKey = usize;

struct Host {
    number: u16,
    /// By link id.
    links: Slab<LinkKey>,
    /// Peers' links that wait to be accepted, and when each call arrives.
    callers: Vec<(Instant, LinkKey)>,
    crossings: Crossings<u16, LinkKey>,
    admits_callers: bool,
}

/// One end of a link.
struct Link {
    host: HostKey,
    id: LinkId,
    peer: u16,
    stage: Stage,
    /// The other end, until either is closed or the link breaks.
    other: Option<LinkKey>,
    incoming: Pipe,
    /// Whether its last write was cut short.
    wants_room: bool,
    /// Its unconfirmed bytes as its owner knows them, and those that no other end will confirm.
    unconfirmed: usize,
    stranded: usize,
}

enum Stage {
    /// With the host that the present attempt has reached.
    Dialling(Redial, Option<HostKey>),
    /// The callee has accepted, and word of that arrives at this time.
    Answered(Instant),
    Open,
    /// Its end has yet to be reported.
    Closing(Error),
    Gone,
}

pub struct Links {
    pub medium: Medium,
    pub transfers: Transfers,
    pub accesses: Accesses,
    hosts: Vec<Host>,
    links: Vec<Link>,
    listening: BTreeMap<u16, HostKey>,
    /// Pairs of addresses, both ways round, between which nothing passes.
    stalled: BTreeSet<(u16, u16)>,
}

impl Links {
    pub fn new(medium: Medium) -> Self {
        let (transfers, accesses, hosts, links, listening, stalled) = Default::default();
        Self { medium, transfers, accesses, hosts, links, listening, stalled }
    }

    pub fn add_host(&mut self, number: Option<u16>) -> Result<(HostKey, u16)> {
        let unused = || self.hosts.iter().map(|host| host.number + 1).max().unwrap_or(0);
        let number = number.unwrap_or_else(unused);
        if self.listening.contains_key(&number) {
            return Err(Errno::EADDRINUSE.because(format!("the address {number} is taken")));
        }
        self.listening.insert(number, self.hosts.len());
        let (links, callers) = Default::default();
        let crossings = Crossings::new(number);
        self.hosts.push(Host { number, links, callers, crossings, admits_callers: true });
        Ok((self.hosts.len() - 1, number))
    }

    pub fn remove_host(&mut self, host: HostKey) {
        self.listening.remove(&self.hosts[host].number);
        let keys: Vec<_> = self.hosts[host].links.drain().collect();
        self.transfers.forget_host(host, &keys);
        for key in keys {
            self.accesses.forget(key);
            self.sever(key);
            self.links[key].stage = Stage::Gone;
        }
    }

    /// Ends a host's links as its death would. Nothing that it writes from now on arrives.
    pub fn kill(&mut self, host: HostKey) {
        for key in self.keys(host) {
            self.sever(key);
        }
        self.admit_callers(host, false);
    }

    pub fn admit_callers(&mut self, host: HostKey, admits: bool) {
        self.hosts[host].admits_callers = admits;
    }

    pub fn is_drained(&self, host: HostKey) -> bool {
        self.keys(host).into_iter().all(|key| self.unconfirmed(key) == 0)
    }

    fn keys(&self, host: HostKey) -> Vec<LinkKey> {
        self.hosts[host].links.iter().map(|(_, &key)| key).collect()
    }

    pub fn host_at(&self, number: u16) -> Option<HostKey> {
        self.listening.get(&number).copied()
    }

    /// The key of a link that has not been reported closed.
    #[track_caller]
    pub fn key(&self, host: HostKey, id: LinkId) -> LinkKey {
        let key = self.hosts[host].links.get(id.0 as usize);
        *key.unwrap_or_else(|| panic!("{id:?} has closed, or never was"))
    }

    pub fn connect(&mut self, host: HostKey, peer: u16) -> LinkId {
        let key = self.add_link(host, peer, Stage::Dialling(Redial::new(POLICY, self.now()), None));
        let id = self.links[key].id;
        self.hosts[host].crossings.call_started(&peer, id);
        self.attempt(key);
        id
    }

    pub fn close(&mut self, key: LinkKey) {
        self.hang_up(key);
        self.links[key].stage = Stage::Closing(closed_here());
    }

    /// Takes as much as there is room for, or with `whole` all or nothing.
    pub fn write(
        &mut self,
        key: LinkKey,
        head: &[u8],
        body: SharedBytes<'_>,
        whole: bool,
    ) -> usize {
        let is_open = matches!(self.links[key].stage, Stage::Open | Stage::Closing(_));
        assert!(is_open, "{:?} was written to before it had opened", self.links[key].id);
        let offered = head.len() + body.len();
        let piece = self.medium.conditions.piece(&mut self.medium.rng);
        let taken = offered.min(piece).min(self.room(key));
        if whole && taken < offered {
            return 0;
        }
        let mut bytes = Vec::with_capacity(taken);
        bytes.extend_from_slice(&head[..head.len().min(taken)]);
        body.take(taken - bytes.len()).append_to(&mut bytes);
        self.send(key, bytes, head.len());
        self.links[key].wants_room = taken < offered;
        self.medium.counts.written += taken;
        taken
    }

    /// Sends bytes, whatever the room. A broken link loses them.
    pub fn send(&mut self, key: LinkKey, bytes: Vec<u8>, head: usize) {
        self.links[key].unconfirmed += bytes.len();
        let Some(other) = self.links[key].other else {
            return self.links[key].stranded += bytes.len();
        };
        let due = self.medium.arrival();
        self.links[other].incoming.push(bytes, head, due);
    }

    pub fn stall(&mut self, a: u16, b: u16) {
        self.stalled.extend([(a, b), (b, a)]);
    }

    pub fn resume(&mut self, a: u16, b: u16) {
        self.stalled.retain(|&pair| pair != (a, b) && pair != (b, a));
    }

    /// Breaks the links between two addresses. Each end finds out in its own time.
    pub fn reset(&mut self, a: u16, b: u16) {
        for key in 0..self.links.len() {
            let link = &self.links[key];
            if [(a, b), (b, a)].contains(&(self.hosts[link.host].number, link.peer)) {
                self.links[key].stranded = self.unconfirmed(key);
            }
        }
        let Medium { now, rng, conditions, .. } = &mut self.medium;
        let was_stalled = self.stalled.contains(&(a, b));
        for link in &mut self.links {
            if [(a, b), (b, a)].contains(&(self.hosts[link.host].number, link.peer))
                && link.other.take().is_some()
            {
                let most = if was_stalled { 0 } else { link.incoming.len() };
                link.incoming.truncate(rng.usize(..=most));
                let noticed = *now + conditions.delay(rng) * if rng.bool() { 1 } else { NOTICE };
                // Stale bytes may arrive after those of the link that follows.
                link.incoming.delay_until(noticed);
                link.incoming.finish(noticed, Errno::ECONNRESET.because("the link has broken"));
            }
        }
        self.resume(a, b);
    }

    /// Does a host's `progress`, or without `delivers` its `upkeep`.
    pub fn poll(&mut self, host: HostKey, sink: &mut dyn Sink, delivers: bool) {
        let mut keys = self.keys(host);
        self.medium.rng.shuffle(&mut keys);
        for key in keys {
            self.redial(key);
            self.open_if_answered(key, sink);
            self.confirm(key, sink);
            if self.can_access(key) {
                self.accesses.poll((key, self.links[key].id), sink, &mut self.medium);
            }
            self.deliver(key, sink, delivers);
            self.report_end(key, sink);
        }
        self.take_calls(host, sink);
    }

    /// When a host's `upkeep` next has something to do.
    pub fn deadline(&self, host: HostKey) -> Option<Instant> {
        let Host { links, callers, crossings, .. } = &self.hosts[host];
        let of_links = links.iter().filter_map(|(_, &key)| match &self.links[key].stage {
            Stage::Closing(_) => Some(self.now()),
            Stage::Dialling(_, Some(callee)) if !self.is_alive(*callee) => Some(self.now()),
            Stage::Dialling(redial, _) => redial.deadline(),
            _ if self.is_stalled(key) || self.transfers.is_fetching(key) => None,
            Stage::Answered(due) => Some(*due),
            Stage::Open | Stage::Gone => self.links[key].incoming.end().map(|&(due, _)| due),
        });
        let calls = callers.iter().filter(|call| self.is_audible(host, call.1)).map(|call| call.0);
        of_links.chain(calls).chain(crossings.deadline()).min()
    }

    /// Whether a host's `progress` has something to do, or its owner room to write.
    pub fn has_work(&self, host: HostKey) -> bool {
        let has_work = |key: LinkKey| {
            let link = &self.links[key];
            self.transfers.is_fetching(key)
                || self.can_access(key)
                || self.can_confirm(key)
                || link.wants_room && self.room(key) > 0
                || matches!(link.stage, Stage::Open)
                    && !self.is_stalled(key)
                    && self.medium.conditions.pace > 0
                    && link.incoming.has_arrivals(self.now())
        };
        self.deadline(host).is_some_and(|due| due <= self.now())
            || self.hosts[host].links.iter().any(|(_, &key)| has_work(key))
    }

    /// How long it is until the next timer of any host expires. `None` if there is none.
    pub fn next_timer(&self) -> Option<Duration> {
        let next = self.listening.values().filter_map(|&host| self.deadline(host)).min();
        next.map(|due| due.saturating_duration_since(self.now()))
    }

    /// Whether no bytes, calls, ends or transfers are under way, except those that are stalled.
    pub fn is_quiet(&self) -> bool {
        let is_busy = |key: LinkKey| {
            let link = &self.links[key];
            self.transfers.is_fetching(key)
                || self.can_access(key)
                || self.can_confirm(key)
                || !self.is_stalled(key) && (link.incoming.len() > 0 || link.wants_room)
        };
        let is_idle = |&host: &HostKey| {
            self.deadline(host).is_none() && !self.hosts[host].links.iter().any(|it| is_busy(*it.1))
        };
        self.listening.values().all(is_idle)
    }

    fn now(&self) -> Instant {
        self.medium.now
    }

    fn is_alive(&self, host: HostKey) -> bool {
        self.host_at(self.hosts[host].number) == Some(host)
    }

    fn is_stalled(&self, key: LinkKey) -> bool {
        let link = &self.links[key];
        self.stalled.contains(&(self.hosts[link.host].number, link.peer))
    }

    /// Whether the other end of a link can be reached at this moment.
    pub fn is_reachable(&self, key: LinkKey) -> bool {
        self.links[key].other.is_some() && !self.is_stalled(key)
    }

    fn can_access(&self, key: LinkKey) -> bool {
        self.accesses.are_under_way(key) && self.is_reachable(key)
    }

    fn is_audible(&self, host: HostKey, caller: LinkKey) -> bool {
        self.hosts[host].admits_callers && !self.is_stalled(caller)
    }

    fn unconfirmed(&self, key: LinkKey) -> usize {
        let link = &self.links[key];
        match link.other {
            _ if !self.medium.conditions.confirms => 0,
            Some(other) => self.links[other].incoming.unconfirmed(),
            None => link.stranded,
        }
    }

    fn can_confirm(&self, key: LinkKey) -> bool {
        let link = &self.links[key];
        let is_behind =
            |other: LinkKey| self.links[other].incoming.unarrived(self.now()) < link.unconfirmed;
        self.medium.conditions.confirms
            && matches!(link.stage, Stage::Open)
            && !self.is_stalled(key)
            && link.other.is_some_and(is_behind)
    }

    fn confirm(&mut self, key: LinkKey, sink: &mut dyn Sink) {
        if !self.medium.conditions.confirms || !matches!(self.links[key].stage, Stage::Open) {
            return;
        }
        if let Some(other) = self.links[key].other.filter(|_| !self.is_stalled(key)) {
            self.links[other].incoming.confirm_arrivals(self.medium.now);
        }
        self.links[key].unconfirmed = self.unconfirmed(key);
        sink.unconfirmed(self.links[key].id, self.links[key].unconfirmed);
    }

    /// Until its end is known, a broken link takes bytes as a socket does.
    fn room(&self, key: LinkKey) -> usize {
        let link = &self.links[key];
        if !matches!(link.stage, Stage::Open) || link.incoming.has_ended(self.now()) {
            return 0;
        }
        let under_way = link.other.map_or(0, |other| self.links[other].incoming.len());
        self.medium.conditions.capacity.saturating_sub(under_way)
    }

    fn add_link(&mut self, host: HostKey, peer: u16, stage: Stage) -> LinkKey {
        let key = self.links.len();
        let id = LinkId(self.hosts[host].links.insert(key) as u32);
        let (other, incoming, wants_room, unconfirmed, stranded) = Default::default();
        self.links.push(Link {
            host,
            id,
            peer,
            stage,
            other,
            incoming,
            wants_room,
            unconfirmed,
            stranded,
        });
        key
    }

    /// Tells the other end, behind the bytes that it has yet to read.
    fn hang_up(&mut self, key: LinkKey) {
        for key in self.links[key].other.into_iter().chain([key]) {
            self.links[key].stranded = self.unconfirmed(key);
        }
        self.links[key].incoming = Pipe::default();
        if let Some(other) = self.links[key].other.take() {
            let due = self.medium.arrival();
            self.links[other].other = None;
            self.links[other].incoming.finish(due, peer_left());
        }
    }

    /// The same, but its unconfirmed bytes are lost.
    fn sever(&mut self, key: LinkKey) {
        if let Some(other) = self.links[key].other {
            let (lost, pipe) = (self.unconfirmed(key), &mut self.links[other].incoming);
            pipe.truncate(pipe.len() - lost);
        }
        self.hang_up(key);
    }

    fn attempt(&mut self, key: LinkKey) {
        let Some(host) = self.host_at(self.links[key].peer) else {
            return self.set_back(key, Errno::ECONNREFUSED.because("nobody has that address"));
        };
        if let Stage::Dialling(_, callee) = &mut self.links[key].stage {
            *callee = Some(host);
            self.hosts[host].callers.push((self.medium.arrival(), key));
        }
    }

    fn set_back(&mut self, key: LinkKey, error: Error) {
        let link = &mut self.links[key];
        let Stage::Dialling(redial, callee) = &mut link.stage else { return };
        *callee = None;
        self.medium.counts.setbacks += 1;
        if let Err(cause) = redial.set_back(error, self.medium.now) {
            link.stage = Stage::Closing(cause);
        }
    }

    fn redial(&mut self, key: LinkKey) {
        if matches!(self.links[key].stage, Stage::Dialling(_, Some(host)) if !self.is_alive(host)) {
            self.set_back(key, peer_left());
        }
        let link = &mut self.links[key];
        let Stage::Dialling(redial, _) = &mut link.stage else { return };
        match redial.review(link.peer, self.medium.now) {
            Ok(true) => self.attempt(key),
            Ok(false) => {}
            Err(cause) => link.stage = Stage::Closing(cause),
        }
    }

    fn open_if_answered(&mut self, key: LinkKey, sink: &mut dyn Sink) {
        if matches!(self.links[key].stage, Stage::Answered(due) if due <= self.now())
            && !self.is_stalled(key)
        {
            self.links[key].stage = Stage::Open;
            sink.opened(self.links[key].id, &address(self.links[key].peer), &[]);
            self.confirm(key, sink);
            self.end_call(key, sink);
        }
    }

    fn deliver(&mut self, key: LinkKey, sink: &mut dyn Sink, delivers: bool) {
        let is_stalled = self.is_stalled(key);
        let link = &mut self.links[key];
        if !matches!(link.stage, Stage::Open) {
            return;
        }
        if delivers {
            link.wants_room = false;
            self.transfers.poll((key, link.id), sink, &mut self.medium);
        }
        if delivers && !is_stalled {
            link.incoming.deliver(link.id, sink, &mut self.medium);
        }
        if let Some((due, cause)) = link.incoming.end()
            && *due <= self.medium.now
            && !is_stalled
            && (delivers || !self.transfers.is_fetching(key))
        {
            link.stage = Stage::Closing(cause.clone());
        }
    }

    fn report_end(&mut self, key: LinkKey, sink: &mut dyn Sink) {
        let link = &mut self.links[key];
        let Stage::Closing(cause) = &link.stage else { return };
        let cause = POLICY.name_peer(link.peer, cause.clone());
        link.stage = Stage::Gone;
        self.hosts[link.host].links.remove(link.id.0 as usize);
        self.transfers.abort((key, link.id), sink, &mut self.medium);
        self.accesses.forget(key);
        sink.closed(link.id, cause);
        self.end_call(key, sink);
    }

    fn end_call(&mut self, key: LinkKey, sink: &mut dyn Sink) {
        let Link { host, id, peer, .. } = self.links[key];
        if let Some(caller) = self.hosts[host].crossings.call_ended(&peer, id) {
            self.accept(host, caller, sink);
        }
    }

    fn take_calls(&mut self, host: HostKey, sink: &mut dyn Sink) {
        let now = self.now();
        for (due, caller) in std::mem::take(&mut self.hosts[host].callers) {
            if due > now || !self.is_audible(host, caller) {
                self.hosts[host].callers.push((due, caller));
                continue;
            }
            let peer = self.hosts[self.links[caller].host].number;
            let is_crossing = self.hosts[host].links.iter().any(|(_, &key)| {
                let ours = &self.links[key];
                let is_calling =
                    matches!(ours.stage, Stage::Dialling(_, Some(_)) | Stage::Answered(_));
                is_calling && ours.peer == peer && key != caller
            });
            self.medium.counts.crossings += usize::from(is_crossing);
            let holds = is_crossing && self.medium.conditions.settles_crossings;
            if let Some(caller) = self.hosts[host].crossings.hold(&peer, caller, now, |_| holds) {
                self.accept(host, caller, sink);
            }
        }
        for caller in self.hosts[host].crossings.take_expired(now) {
            self.accept(host, caller, sink);
        }
    }

    /// Opens a link for a caller, unless that has given up meanwhile.
    fn accept(&mut self, host: HostKey, caller: LinkKey, sink: &mut dyn Sink) {
        if !matches!(self.links[caller].stage, Stage::Dialling(_, Some(callee)) if callee == host) {
            return;
        }
        let peer = self.hosts[self.links[caller].host].number;
        let key = self.add_link(host, peer, Stage::Open);
        (self.links[key].other, self.links[caller].other) = (Some(caller), Some(key));
        self.links[caller].stage = Stage::Answered(self.medium.arrival());
        self.medium.counts.accepted += 1;
        sink.opened(self.links[key].id, &address(peer), &[]);
        self.confirm(key, sink);
    }
}
