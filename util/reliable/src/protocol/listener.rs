//! Callers, from their hello until their link opens: who is refused, let in, or made to wait.

use std::time::{Duration, Instant};

use weft_api::{Address, Errno, Error};
use weft_connect::{Admission, Crossings, Refusal, RefusalLog, handshake_timed_out};
use weft_transport::{LinkId, WIRE_VERSION};
use zerocopy::IntoBytes;

use super::handshake::{VERSIONS, is_sane};
use super::links::Links;
use super::wire::{Greeting, Handle, Rejection, VERSION, kind};
use super::{Config, Io, Nanos, Route};

/// Datagrams have no backlog, and a half-open caller holds no descriptor.
const HALF_OPEN_LIMIT: usize = 4096;

pub struct Listener {
    admission: Admission<usize, Nanos>,
    /// A caller that waits may be reset meanwhile, so it is named by its handle.
    crossings: Crossings<Vec<u8>, Handle>,
    refusals: RefusalLog,
    /// Whether the endpoint can serve new peers.
    admits: bool,
    /// The instant that is time zero.
    epoch: Instant,
    /// What the two above last gave as their deadline, since every poll asks.
    deadline: Option<Nanos>,
}

impl Listener {
    pub fn new(config: &Config, epoch: Instant) -> Self {
        Self {
            admission: Admission::without_eviction(HALF_OPEN_LIMIT),
            crossings: Crossings::new(config.address.to_vec()),
            refusals: RefusalLog::new(config.policy.provider),
            admits: true,
            epoch,
            deadline: None,
        }
    }

    pub fn admits(&self) -> bool {
        self.admits
    }

    pub fn set_admits(&mut self, admits: bool) {
        self.admits = admits;
    }

    /// Deals with a hello. Gives the caller's address and a route to it if it is to get a link.
    /// `claimed` is the address that it calls its own, `source` the one it was seen at.
    pub fn on_hello(
        &mut self,
        io: &mut Io<'_>,
        (config, links): (&Config, &mut Links),
        (theirs, claimed): (&Greeting, &[u8]),
        source: Option<&[u8]>,
    ) -> Option<(Address, Route)> {
        let (Ok(peer), true) = (config.addressing.canonical(claimed), is_sane(theirs)) else {
            io.counts.malformed += 1;
            return None;
        };
        let source = source.unwrap_or(&peer);
        let versions = [VERSION.into(), theirs.engine_version.get()];
        let has_one_key = theirs.keyed != u8::from(config.key.is_some());
        let refusal = Refusal::check_version(versions, VERSIONS).err();
        if let Some(refusal) = refusal.or(has_one_key.then_some(Refusal::OneKey)) {
            self.refuse(io, config, (source, theirs.handle), refusal.into());
            return None;
        }
        if !self.admits {
            defer(io, (source, theirs.handle));
            return None;
        }
        // A route is costly. But a caller that has a place may have missed our answer.
        if !self.admission.has_room() && links.known_as(theirs.handle).next().is_none() {
            io.counts.refused += 1;
            return None;
        }
        let route = io.outlet.route(source).inspect_err(|_| io.counts.refused += 1).ok()?;
        let known = links.on_route(route).find(|&(handle, _)| handle == theirs.handle);
        match known.map(|(_, index)| &mut links[index]) {
            None if self.admission.has_room() => return Some((peer, route)),
            // It will call again.
            None => io.counts.refused += 1,
            Some(link) if link.is_answering() => link.ask(io, config),
            Some(_) => io.counts.stale += 1,
        }
        io.outlet.release(route);
        None
    }

    /// Turns away the caller with this address and handle.
    pub fn refuse(
        &mut self,
        io: &mut Io<'_>,
        config: &Config,
        (caller, handle): (&[u8], Handle),
        cause: Error,
    ) {
        let is_key = cause.errno() == Errno::EKEYREJECTED;
        let reason = if is_key { Rejection::KEY } else { Rejection::VERSION };
        reject(io, (caller, handle), reason);
        self.refusals.record(config.display(caller), &cause);
    }

    /// A datagram of another protocol or version has come, and cannot be answered.
    #[cold]
    pub fn on_foreign(&mut self, io: &mut Io<'_>, config: &Config, source: Option<&[u8]>) {
        io.counts.foreign += 1;
        let cause = Refusal::Stranger.into();
        match source {
            Some(source) => self.refusals.record(config.display(source), &cause),
            None => self.refusals.record("a datagram", &cause),
        }
    }

    /// A caller has got the link at this index.
    pub fn admit(&mut self, index: usize, now: Nanos) {
        self.admission.enter(index, now);
        self.update_deadline();
    }

    /// We have begun to call a peer on the link at this index.
    pub fn call_started(&mut self, peer: &[u8], index: usize) {
        self.crossings.call_started(&peer.to_vec(), LinkId(index as u32));
    }

    /// A caller has proved itself. Returns whether its link opens now, or waits for our own call.
    pub fn proved(
        &mut self,
        io: &mut Io<'_>,
        config: &Config,
        links: &mut Links,
        index: usize,
    ) -> bool {
        self.admission.leave(&index);
        let (peer, handle) = (links[index].peer().to_vec(), links[index].handle());
        let now = self.instant(io.now);
        let given_back = self.crossings.hold(&peer, handle, now, |call| {
            // The peer may have only just started, when our next hello is a long way off.
            let call = &mut links[call.0 as usize];
            if call.is_calling() {
                call.ask(io, config);
            }
            true
        });
        self.update_deadline();
        given_back.is_some()
    }

    /// A link has opened or been removed. Gives the caller that waited for it.
    pub fn settled(&mut self, peer: &[u8], index: usize) -> Option<Handle> {
        self.admission.leave(&index);
        let waiting = self.crossings.call_ended(&peer.to_vec(), LinkId(index as u32));
        self.update_deadline();
        waiting
    }

    #[inline]
    pub fn deadline(&self) -> Option<Nanos> {
        self.deadline
    }

    /// Ends the links of callers that stayed silent. Gives the callers that have waited enough.
    pub fn expire(&mut self, now: Nanos, config: &Config, links: &mut Links) -> Vec<Handle> {
        for index in self.admission.take_expired(now) {
            self.refusals.record(config.display(links[index].peer()), &handshake_timed_out());
            links[index].end(handshake_timed_out());
            links.enqueue(index);
        }
        let waiting = self.crossings.take_expired(self.instant(now));
        self.update_deadline();
        waiting
    }

    fn instant(&self, now: Nanos) -> Instant {
        self.epoch + Duration::from_nanos(now)
    }

    fn update_deadline(&mut self) {
        let crossing = self.crossings.deadline().map(|due| (due - self.epoch).as_nanos() as Nanos);
        self.deadline = self.admission.deadline().into_iter().chain(crossing).min();
    }
}

/// Has a caller call again. Being answered, it does not take this endpoint for unreachable.
pub fn defer(io: &mut Io<'_>, caller: (&[u8], Handle)) {
    reject(io, caller, Rejection::BUSY);
}

fn reject(io: &mut Io<'_>, (caller, handle): (&[u8], Handle), reason: u8) {
    let rejection = Rejection { reason, version: VERSION, engine_version: WIRE_VERSION.into() };
    io.answer(caller, kind::REFUSE, handle, rejection.as_bytes());
    io.counts.refused += 1;
}
