//! How links open: hello, welcome, the caller's proof, the callee's proof.
//!
//! The caller repeats its part until it is answered. The callee proves nothing to a caller that
//! has not, and never answers a stranger with more bytes than it received.

use weft_api::{Address, Errno, Error, Result};
use weft_auth::{Exchange, Proof, Side};
use weft_transport::{LinkId, Sink, WIRE_VERSION};
use zerocopy::IntoBytes;

use super::link::{Link, Phase, Standing};
use super::stream::Stream;
use super::wire::{self, Greeting, Handle, Refusal, kind};
use super::{Config, Io, LEAST_DATAGRAM, Protocol, Route};

/// The most callers that have not yet confirmed. Further ones are ignored, and try again.
pub const HALF_OPEN_LIMIT: usize = 4096;

impl Protocol {
    /// Starts a link to a canonical address.
    pub fn connect(&mut self, io: &mut Io<'_>, peer: &[u8]) -> Result<LinkId> {
        let route = io.outlet.route(peer)?;
        let index = self.add_link(io, peer.into(), route)?;
        let link = &mut self.links[index];
        link.standing = Standing::InUse;
        link.ask(io, &self.config);
        self.schedule(index);
        Ok(LinkId(index as u32))
    }

    /// Takes over the route, or releases it.
    fn add_link(&mut self, io: &mut Io<'_>, peer: Address, route: Route) -> Result<usize> {
        let drawn = io.outlet.entropy().and_then(|first| Ok((first, io.outlet.entropy()?)));
        let (numbers, challenge) = drawn.inspect_err(|_| io.outlet.release(route))?;
        let numbers = u128::from_le_bytes(numbers);
        let index = self.links.vacant_key() as u32;
        let ours = Greeting {
            handle: Handle { index: index.into(), incarnation: ((numbers >> 64) as u32).into() },
            endpoint: self.incarnation.into(),
            origin: (numbers as u64).into(),
            window: (self.config.window as u32).into(),
            datagram: (self.config.datagram as u32).into(),
            engine_version: WIRE_VERSION.into(),
            keyed: self.config.key.is_some().into(),
            challenge,
        };
        self.last_traffic = io.now;
        Ok(self.links.insert(Link::new(io.now, &self.config, ours, peer, route)))
    }

    /// `claimed` is the address that the caller calls its own, `source` the one it was seen at.
    pub(super) fn on_hello(
        &mut self,
        io: &mut Io<'_>,
        theirs: &Greeting,
        claimed: &[u8],
        source: Option<&[u8]>,
    ) {
        let (Ok(peer), true) = (self.config.addressing.canonical(claimed), is_sane(theirs)) else {
            io.counts.malformed += 1;
            return;
        };
        let source = source.unwrap_or(&peer);
        if theirs.engine_version != WIRE_VERSION {
            return self.refuse(io, source, theirs.handle, Refusal::VERSION);
        }
        if theirs.keyed != u8::from(self.config.key.is_some()) {
            return self.refuse(io, source, theirs.handle, Refusal::KEY);
        }
        let Ok(route) = io.outlet.route(source) else {
            io.counts.refused += 1;
            return;
        };
        let same_call = (route, theirs.handle, 0)..(route, theirs.handle, usize::MAX);
        let known = self.by_peer.range(same_call).next().map(|entry| entry.2);
        if known.is_some() || self.half_open == HALF_OPEN_LIMIT {
            io.outlet.release(route);
            match known.map(|index| &mut self.links[index]) {
                Some(link) if matches!(link.phase, Phase::Answering(_)) => {
                    link.ask(io, &self.config);
                }
                Some(_) => io.counts.stale += 1,
                None => io.counts.refused += 1,
            }
        } else if let Ok(index) = self.add_link(io, peer, route) {
            self.links[index].welcome(io.now, *theirs);
            self.links[index].ask(io, &self.config);
            self.by_peer.insert((route, theirs.handle, index));
            self.half_open += 1;
            self.schedule(index);
        }
    }

    /// Turns a caller away. Only the first is logged as a warning, since anyone can call.
    pub(super) fn refuse(&mut self, io: &mut Io<'_>, caller: &[u8], handle: Handle, reason: u8) {
        let refusal =
            Refusal { reason, version: wire::VERSION, engine_version: WIRE_VERSION.into() };
        io.answer(caller, kind::REFUSE, handle, refusal.as_bytes());
        let why = match reason {
            Refusal::KEY => "it does not have the same authorization key",
            _ => "it speaks another wire version",
        };
        let caller = self.config.addressing.display(caller);
        match std::mem::replace(&mut self.has_refused, true) {
            false => tracing::warn!("refused {caller}: {why}"),
            true => tracing::debug!("refused {caller}: {why}"),
        }
        io.counts.refused += 1;
    }

    pub(super) fn on_welcome(&mut self, io: &mut Io<'_>, index: usize, theirs: &Greeting) {
        let link = &mut self.links[index];
        if !matches!(link.phase, Phase::Calling) {
            io.counts.stale += 1;
        } else if !is_sane(theirs) {
            io.counts.malformed += 1;
        } else {
            (link.theirs, link.phase) = (*theirs, Phase::Confirming);
            link.proof = prove(link, &self.config, Side::Caller);
            link.liveness.heard(io.now, true);
            link.ask(io, &self.config);
            self.by_peer.insert((link.route, theirs.handle, index));
        }
    }

    pub(super) fn on_confirm(
        &mut self,
        io: &mut Io<'_>,
        index: usize,
        (proof, source): (&Proof, &[u8]),
        sink: &mut dyn Sink,
    ) {
        let link = &mut self.links[index];
        if let Phase::Answering(_) = link.phase {
            if !accepts(link, &self.config, Side::Callee, proof) {
                let caller = link.theirs.handle;
                return self.refuse(io, source, caller, Refusal::KEY);
            }
            link.proof = prove(link, &self.config, Side::Callee);
            link.standing = Standing::InUse;
            self.half_open -= 1;
            self.open(io, index, sink);
        }
        let link = &self.links[index];
        if let Phase::Open(_) = link.phase {
            io.send(link.route, kind::ACCEPT, link.theirs.handle, [&link.proof, &[]]);
        }
    }

    pub(super) fn on_accept(
        &mut self,
        io: &mut Io<'_>,
        index: usize,
        proof: &Proof,
        sink: &mut dyn Sink,
    ) {
        let link = &mut self.links[index];
        if !matches!(link.phase, Phase::Confirming) || link.standing != Standing::InUse {
            io.counts.stale += 1;
        } else if accepts(link, &self.config, Side::Caller, proof) {
            self.open(io, index, sink);
        } else {
            link.end = Some(wrong_key(&self.config.addressing.display(&link.peer)));
        }
    }

    pub(super) fn on_refusal(&mut self, io: &mut Io<'_>, index: usize, refusal: &Refusal) {
        let link = &mut self.links[index];
        if !matches!(link.phase, Phase::Calling | Phase::Confirming) {
            io.counts.stale += 1;
            return;
        }
        let peer = self.config.addressing.display(&link.peer);
        link.end = Some(match refusal.reason {
            Refusal::KEY => wrong_key(&peer),
            _ => Errno::ECONNREFUSED.because(format!(
                "{peer} speaks wire version {}.{}, and this library {}.{WIRE_VERSION}",
                refusal.version,
                refusal.engine_version,
                wire::VERSION,
            )),
        });
    }

    pub(super) fn on_reset(&mut self, io: &mut Io<'_>, index: usize, from: Handle) {
        let link = &mut self.links[index];
        match link.phase {
            _ if from != link.theirs.handle => io.counts.stale += 1,
            Phase::Confirming => {
                self.by_peer.remove(&(link.route, from, index));
                (link.theirs, link.phase) = (Greeting::default(), Phase::Calling);
            }
            _ => {
                let peer = self.config.addressing.display(&link.peer);
                link.end = Some(Errno::ECONNRESET.because(format!("{peer} closed or restarted")));
            }
        }
    }

    fn open(&mut self, io: &mut Io<'_>, index: usize, sink: &mut dyn Sink) {
        self.end_links_to_predecessor(io, index, sink);
        let link = &mut self.links[index];
        let stream = Stream::new(link.route, &link.ours, &link.theirs, self.config.delivery);
        link.phase = Phase::Open(Box::new(stream));
        link.liveness.heard(io.now, true);
        sink.opened(LinkId(index as u32), &link.peer, &[]);
    }

    /// Without this, answers to a restarted peer would be sent on a link that it does not know.
    fn end_links_to_predecessor(&mut self, io: &mut Io<'_>, index: usize, sink: &mut dyn Sink) {
        let (route, endpoint) = (self.links[index].route, self.links[index].theirs.endpoint);
        let neighbours = self.by_peer.range((route, Handle::default(), 0)..);
        let outdated: Vec<usize> = neighbours
            .map_while(|&(other_route, _, other)| (other_route == route).then_some(other))
            .filter(|&other| matches!(self.links[other].phase, Phase::Open(_)))
            .filter(|&other| self.links[other].theirs.endpoint != endpoint)
            .collect();
        for other in outdated {
            let peer = self.config.addressing.display(&self.links[other].peer);
            self.links[other].end = Some(Errno::ECONNRESET.because(format!("{peer} restarted")));
            self.tend(io, other, sink);
        }
    }
}

fn is_sane(greeting: &Greeting) -> bool {
    greeting.datagram.get() as usize >= LEAST_DATAGRAM && greeting.window >= greeting.datagram
}

fn wrong_key(peer: &str) -> Error {
    Errno::EKEYREJECTED.because(format!("{peer} does not have the same authorization key"))
}

/// Calls `with` on the two greetings as `we` saw them; the caller's includes its address.
fn exchange<T>(link: &Link, config: &Config, we: Side, with: impl Fn(&Exchange<'_>) -> T) -> T {
    let (caller, address, callee) = match we {
        Side::Caller => (&link.ours, &config.address, &link.theirs),
        Side::Callee => (&link.theirs, &link.peer, &link.ours),
    };
    let caller = [caller.as_bytes(), address].concat();
    with(&Exchange { protocol: "rxd", caller: &caller, callee: callee.as_bytes() })
}

fn prove(link: &Link, config: &Config, we: Side) -> Proof {
    let Some(key) = &config.key else { return Proof::default() };
    exchange(link, config, we, |exchange| key.prove(we, exchange))
}

fn accepts(link: &Link, config: &Config, we: Side, proof: &Proof) -> bool {
    let they = if we == Side::Caller { Side::Callee } else { Side::Caller };
    let Some(key) = &config.key else { return true };
    exchange(link, config, we, |exchange| key.accepts(they, exchange, proof))
}
