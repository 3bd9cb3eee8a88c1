//! Opens and ends one endpoint's links: calls, requests, connection events and their timers.

use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashSet;
use weft_api::{Address, Errno, Error, Event, Handle, Info, Result, Token, stack};
use weft_connect::{Admission, Crossings, Interval, Policy, Provider, Redial, RefusalLog, Timer};
use weft_connect::{HALF_OPEN_LIMIT, Refusal, handshake_timed_out, peer_left};
use weft_transport::{LinkId, Sink};
use zerocopy::IntoBytes;

use crate::buffers::Buffers;
use crate::handshake::{Identity, Transcript};
use crate::link::{Link, SHORTEST_POLL, Status};
use crate::links::Links;
use crate::lower::Lower;
use crate::wire::{Hello, Pass, Seal, WRONG_KEY};

/// A token's low half names the link, and its high half the attempt.
const LINK_BITS: u32 = usize::BITS / 2;

pub struct Connector {
    lower: Arc<Lower>,
    identity: Identity,
    policy: Policy,
    /// The links that are opening or closing.
    in_transition: HashSet<LinkId>,
    admission: Admission<u32>,
    admits_callers: bool,
    /// The links whose initiators are dialling, which have as long as a caller.
    dialling: Admission<u32>,
    crossings: Crossings<Vec<u8>, Token>,
    is_parting: bool,
    refusals: RefusalLog,
    attempts: usize,
    timer: Timer,
    probes: Interval,
}

impl Connector {
    pub fn new(lower: Arc<Lower>, identity: Identity) -> Self {
        let policy = Policy::of(Provider::Rxm, lower.info());
        Self {
            lower,
            crossings: Crossings::new(identity.address().to_vec()),
            admits_callers: true,
            is_parting: false,
            identity,
            policy,
            in_transition: HashSet::new(),
            admission: Admission::without_eviction(HALF_OPEN_LIMIT),
            dialling: Admission::without_eviction(usize::MAX),
            refusals: RefusalLog::new(policy.provider),
            attempts: 0,
            timer: Timer::default(),
            probes: Interval::new(policy.timeout.check_interval(), Instant::now()),
        }
    }

    pub fn address(&self) -> &Address {
        self.identity.address()
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.in_transition.is_empty() || self.dialling.deadline().is_some()
    }

    /// When [`run_timers`](Self::run_timers) next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        self.timer.deadline()
    }

    pub fn admit_callers(&mut self, admits: bool) {
        self.admits_callers = admits;
    }

    /// From now on bytes are confirmed only by the peer, also on the links that have yet to open.
    pub fn part(&mut self, links: &mut Links) {
        self.is_parting = true;
        links.activate_all(|link, _| link.part());
    }

    fn watch(&mut self, id: LinkId) {
        self.in_transition.insert(id);
        self.timer.expire_by(Instant::now() + SHORTEST_POLL);
    }

    fn next_token(&mut self, id: LinkId) -> Token {
        self.attempts += 1;
        Token(self.attempts << LINK_BITS | id.0 as usize)
    }

    pub fn call(&mut self, links: &mut Links, peer: Address) -> Result<LinkId> {
        self.identity.check_callee_address(&peer)?;
        self.crossings.call_started(&peer.to_vec(), links.next_id());
        let id = links.insert(Link::new(peer, Some(Redial::new(self.policy, Instant::now()))));
        self.dial(links, id);
        Ok(id)
    }

    fn dial(&mut self, links: &mut Links, id: LinkId) {
        let ((link, buffers), token) = (links.with_buffers(id), self.next_token(id));
        link.dial(id, token, (&self.lower, &self.identity), buffers);
        self.watch(id);
    }

    /// Has a link's initiator call the peer's target.
    #[cold]
    pub fn dial_target(&mut self, link: &mut Link, id: LinkId) {
        stack::switched(|| link.dial_target(self.next_token(id), &self.lower, &self.identity));
        self.dialling.leave(&id.0);
        self.dialling.enter(id.0, Instant::now());
        self.timer.expire_by(self.dialling.deadline());
    }

    /// A request that is dropped is rejected, and its caller tries again.
    fn answer(&mut self, links: &mut Links, info: Info, data: &[u8]) {
        if let Some(pass) = Pass::decode(data) {
            return self.answer_initiator(links, info, pass);
        }
        let Some(Handle::Request(request)) = info.handle.clone() else { return };
        let id = links.next_id();
        let Ok(callee) = self.identity.terms(links.buffers.room(), id) else { return };
        let from = info.dest_addr.clone().unwrap_or_default();
        // Our terms let the caller find the same fault.
        let reject = |seal| {
            _ = self.lower.listener().reject(request, Hello { terms: callee, seal }.as_bytes());
        };
        let caller = match self.identity.read_hello(data, None) {
            Ok(caller) => caller,
            Err(refusal) => {
                reject(if refusal == Refusal::WrongKey { WRONG_KEY } else { Seal::default() });
                return self.refusals.record(self.identity.display(&from), &refusal.into());
            }
        };
        if !self.admits_callers || !self.admission.has_room() {
            return reject(Seal::default());
        }
        let (mut link, request) = (Link::new(from, None), (info, self.next_token(id)));
        let (terms, us) = (Transcript { caller, callee }, (&*self.lower, &self.identity));
        if let Err(error) = link.accept(request, terms, us, &mut links.buffers) {
            return self.refusals.record(self.identity.display(link.peer()), &error);
        }
        self.admission.enter(links.insert(link).0, Instant::now());
        self.watch(id);
    }

    /// Its caller may be the peer of a link that has just ended, so a refusal is no news.
    fn answer_initiator(&mut self, links: &mut Links, info: Info, pass: Pass) {
        let id = LinkId(pass.link.get());
        if let Some(link) = links.get_mut(id)
            && let token = self.next_token(id)
            && let Err(error) =
                link.admit_initiator((info, pass), token, &self.lower, &self.identity)
        {
            tracing::info!("refusing an RMA connection: {error}");
        }
    }

    pub fn close(&mut self, links: &mut Links, id: LinkId, close: fn(&mut Link, &mut Buffers)) {
        if let Some((link, buffers)) = links.activate(id) {
            close(link, buffers);
            self.watch(id);
        }
    }

    /// Opening a connection takes more stack than the data path has.
    pub fn read_events(&mut self, links: &mut Links) {
        stack::switched(|| self.handle_events(links));
    }

    fn handle_events(&mut self, links: &mut Links) {
        loop {
            match self.lower.events().read(false) {
                Ok(None) => return,
                Ok(Some(Event::Request { info, data, .. })) => self.answer(links, *info, &data),
                Ok(Some(Event::Connected { source, data })) => self.connected(links, source, &data),
                Ok(Some(Event::Shutdown { source })) => {
                    ended(links, source, &peer_left(), |link| link.fail(peer_left()));
                }
                Ok(Some(_)) => {}
                Err(_) => {
                    let Some(failure) = self.lower.events().read_failure(false) else { return };
                    let (source, cause) = (failure.source, failure.error.clone());
                    ended(links, source, &cause, |link| link.failed(failure, &self.identity));
                }
            }
        }
    }

    fn connected(&mut self, links: &mut Links, token: Token, data: &[u8]) {
        let id = link_of(token);
        let Some((link, buffers)) = links.activate(id) else { return };
        if link.token() == token {
            return link.connected(data, &self.identity, buffers);
        }
        link.rma_connected(token, data, &self.lower, &self.identity);
        if link.initiator().is_none_or(|it| !it.is_dialling()) {
            self.dialling.leave(&id.0);
        }
    }

    /// The same, and has the next event wake the service thread.
    pub fn read_events_and_arm(&mut self, links: &mut Links) {
        self.read_events(links);
        while self.lower.events().try_wait().is_err_and(|error| error.errno() == Errno::EAGAIN) {
            self.read_events(links);
        }
    }

    /// Serves a link that is opening, closing or broken. Returns whether it has more to do.
    #[cold]
    pub fn serve(
        &mut self,
        links: &mut Links,
        id: LinkId,
        sink: &mut dyn Sink,
        deliver: bool,
    ) -> bool {
        let (link, buffers) = links.with_buffers(id);
        if link.is_due_to_disconnect(buffers) {
            // What came before the end still counts, and closing an endpoint may discard it.
            self.catch_up(links);
            links.disconnect(id, self.lower.completions());
        }
        if links[id].initiator().is_some_and(|it| it.is_due_to_disconnect()) {
            while links.read_completions(self.lower.completions()) {}
            links.disconnect_initiator(id, self.lower.completions());
            self.dialling.leave(&id.0);
            if links[id].settle_doubts(&self.lower) {
                self.dial_target(&mut links[id], id);
            }
        }
        self.read_greeting(links, id);
        if links[id].try_open() {
            self.timer.expire_by(self.probes.deadline());
            sink.opened(id, links[id].peer(), &[]);
            sink.unconfirmed(id, 0);
            if self.is_parting {
                links[id].part();
            }
            self.settled(links, id);
        }
        let (link, buffers) = links.with_buffers(id);
        // SAFETY: a link is disconnected only above, which empties the queue.
        let status =
            unsafe { link.serve_in_transition(id, (sink, deliver), &self.identity, buffers) };
        let cause = match status {
            Status::Ended(cause) => cause,
            Status::Busy => return true,
            Status::Idle => {
                if self.in_transition.contains(&id) {
                    self.timer.expire_by(link.next_review(Instant::now()));
                }
                return false;
            }
        };
        self.settled(links, id);
        let link = links.remove(id);
        let peer = self.identity.display(link.peer());
        if link.is_known_to_engine() {
            sink.closed(id, self.policy.name_peer(peer, cause));
        } else if !link.is_refused() {
            self.refusals.record(peer, &cause);
        }
        false
    }

    /// Empties both queues.
    fn catch_up(&mut self, links: &mut Links) {
        while links.read_completions(self.lower.completions()) {}
        self.read_events(links);
    }

    /// Reads a greeting, and welcomes its caller unless that must wait for our own call.
    fn read_greeting(&mut self, links: &mut Links, id: LinkId) {
        let (link, buffers) = links.with_buffers(id);
        match link.read_greeting(&self.identity, buffers) {
            Ok(false) => {}
            Ok(true) => {
                self.admission.leave(&id.0);
                let (peer, token) = (links[id].peer().to_vec(), links[id].token());
                let is_under_way = |call| links[call].is_calling();
                match self.crossings.hold(&peer, token, Instant::now(), is_under_way) {
                    Some(caller) => self.welcome(links, caller),
                    None => self.timer.expire_by(self.crossings.deadline()),
                }
            }
            Err(refusal) => {
                self.refusals.record(self.identity.display(links[id].peer()), &refusal.into());
            }
        }
    }

    fn welcome(&self, links: &mut Links, caller: Token) {
        with_link(links, caller, |link, buffers| link.welcome(self.admits_callers, buffers));
    }

    /// A link has opened or ended.
    fn settled(&mut self, links: &mut Links, id: LinkId) {
        self.in_transition.remove(&id);
        self.admission.leave(&id.0);
        if let Some(caller) = self.crossings.call_ended(&links[id].peer().to_vec(), id) {
            self.welcome(links, caller);
        }
    }

    /// Says whether [`run_timers`](Self::run_timers) is due, and must now be called.
    #[inline]
    pub fn take_due(&mut self, now: Instant) -> bool {
        self.timer.take_expired(now)
    }

    /// Dials again, gives up and probes as is due.
    pub fn run_timers(&mut self, links: &mut Links, now: Instant) {
        for id in self.admission.take_expired(now) {
            links[LinkId(id)].fail(handshake_timed_out());
        }
        for id in self.dialling.take_expired(now) {
            let initiator = links.activate(LinkId(id)).and_then(|(link, _)| link.initiator());
            let late = initiator.filter(|it| it.is_dialling());
            late.into_iter().for_each(|it| it.fail(&handshake_timed_out()));
        }
        self.timer.expire_by(self.dialling.deadline());
        for caller in self.crossings.take_expired(now) {
            self.welcome(links, caller);
        }
        self.timer.expire_by(self.crossings.deadline());
        for id in self.in_transition.iter().copied().collect::<Vec<_>>() {
            let Some((link, _)) = links.activate(id) else { continue };
            if link.review(now, &self.identity, self.policy) {
                self.dial(links, id);
            }
            self.timer.expire_by(links[id].next_review(now));
        }
        if self.probes.take_expired(now) {
            links.probe();
        }
        self.timer.expire_by((!links.is_empty()).then_some(self.probes.deadline()));
    }
}

fn link_of(token: Token) -> LinkId {
    LinkId((token.0 & ((1 << LINK_BITS) - 1)) as u32)
}

/// Acts on the link whose present attempt has this token.
fn with_link(links: &mut Links, token: Token, action: impl FnOnce(&mut Link, &mut Buffers)) {
    if let Some((link, buffers)) = links.activate(link_of(token)).filter(|it| it.0.token() == token)
    {
        action(link, buffers);
    }
}

/// A connection has ended. `fail` acts on its link, unless it was only for RMA.
fn ended(links: &mut Links, token: Token, cause: &Error, fail: impl FnOnce(&mut Link)) {
    match links.activate(link_of(token)) {
        Some((link, _)) if link.token() == token => fail(link),
        Some((link, _)) => link.rma_failed(token, cause),
        None => {}
    }
}
