//! Opens and ends one endpoint's links: calls, requests, connection events and their timers.

use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashSet;
use weft_api::{Address, Errno, Event, Handle, Info, Token};
use weft_connect::{Admission, Crossings, Interval, Policy, Provider, Redial, RefusalLog, Timer};
use weft_connect::{HALF_OPEN_LIMIT, closed_here, handshake_timed_out, peer_left};
use weft_transport::{LinkId, Sink};
use zerocopy::IntoBytes;

use crate::handshake::{Identity, Transcript};
use crate::link::{Link, SHORTEST_POLL, Status};
use crate::links::Links;
use crate::lower::Lower;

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
    crossings: Crossings<Vec<u8>, Token>,
    is_parting: bool,
    refusals: RefusalLog,
    attempts: usize,
    timer: Timer,
    probes: Interval,
}

impl Connector {
    pub fn new(lower: Arc<Lower>, identity: Identity) -> Self {
        let policy = Policy::configured(Provider::Rxm);
        Self {
            lower,
            crossings: Crossings::new(identity.address().to_vec()),
            admits_callers: true,
            is_parting: false,
            identity,
            policy,
            in_transition: HashSet::new(),
            admission: Admission::without_eviction(HALF_OPEN_LIMIT),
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
        !self.in_transition.is_empty()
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
        links.activate_all(Link::part);
    }

    fn watch(&mut self, id: LinkId) {
        self.in_transition.insert(id);
        self.timer.expire_by(Instant::now() + SHORTEST_POLL);
    }

    fn next_token(&mut self, id: LinkId) -> Token {
        self.attempts += 1;
        Token(self.attempts << LINK_BITS | id.0 as usize)
    }

    pub fn call(&mut self, links: &mut Links, peer: Address) -> LinkId {
        self.crossings.call_started(&peer.to_vec(), links.next_id());
        let id = links.insert(Link::new(peer, Some(Redial::new(self.policy, Instant::now()))));
        self.dial(id, &mut links[id]);
        id
    }

    fn dial(&mut self, id: LinkId, link: &mut Link) {
        link.dial(id, self.next_token(id), &self.lower, &self.identity);
        self.watch(id);
    }

    /// A request that is dropped is rejected, and its caller tries again.
    fn answer(&mut self, links: &mut Links, info: Info, data: &[u8]) {
        let Some(Handle::Request(request)) = info.handle.clone() else { return };
        let Ok(callee) = self.identity.terms() else { return };
        let from = info.dest_addr.clone().unwrap_or_default();
        let caller = match self.identity.read_terms(data) {
            Ok(caller) => caller,
            Err(refusal) => {
                // Our terms let the caller find the same fault.
                let _ = self.lower.listener().reject(request, callee.as_bytes());
                return self.refusals.record(self.identity.display(&from), &refusal.into());
            }
        };
        if !self.admits_callers || !self.admission.has_room() {
            let _ = self.lower.listener().reject(request, callee.as_bytes());
            return;
        }
        let (id, mut link) = (links.next_id(), Link::new(from, None));
        let token = self.next_token(id);
        if let Err(error) = link.accept(id, token, info, Transcript { caller, callee }, &self.lower)
        {
            return self.refusals.record(self.identity.display(link.peer()), &error);
        }
        self.admission.enter(links.insert(link).0, Instant::now());
        self.watch(id);
    }

    pub fn close(&mut self, links: &mut Links, id: LinkId) {
        if let Some(link) = links.activate(id) {
            link.close();
            self.watch(id);
        }
    }

    /// Disconnects a link that is closing at once, so that its peer reads no more of our memory.
    pub fn cut_if_closing(&mut self, links: &mut Links, id: LinkId) {
        if links.get_mut(id).is_some_and(|link| link.is_closing()) {
            self.catch_up(links);
            links.activate(id).into_iter().for_each(|link| link.fail(closed_here()));
            links.disconnect(id, self.lower.completions());
        }
    }

    pub fn read_events(&mut self, links: &mut Links) {
        loop {
            match self.lower.events().read(false) {
                Ok(None) => return,
                Ok(Some(Event::Request { info, data, .. })) => self.answer(links, *info, &data),
                Ok(Some(Event::Connected { source, data })) => {
                    with_link(links, source, |link| link.connected(&data, &self.identity));
                }
                Ok(Some(Event::Shutdown { source })) => {
                    with_link(links, source, |link| link.fail(peer_left()));
                }
                Ok(Some(_)) => {}
                Err(_) => {
                    let Some(failure) = self.lower.events().read_failure(false) else { return };
                    with_link(links, failure.source, |link| link.failed(failure, &self.identity));
                }
            }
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
        if links[id].is_due_to_disconnect() {
            // What came before the end still counts, and closing an endpoint may discard it.
            self.catch_up(links);
            links.disconnect(id, self.lower.completions());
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
        let link = &mut links[id];
        let cause = match link.serve_in_transition(id, (sink, deliver), &self.identity) {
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
        match links[id].read_greeting(&self.identity) {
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
        with_link(links, caller, |link| link.welcome(self.admits_callers));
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
        for caller in self.crossings.take_expired(now) {
            self.welcome(links, caller);
        }
        self.timer.expire_by(self.crossings.deadline());
        for id in self.in_transition.iter().copied().collect::<Vec<_>>() {
            let Some(link) = links.activate(id) else { continue };
            if link.review(now, &self.identity, self.policy) {
                self.dial(id, link);
            }
            self.timer.expire_by(link.next_review(now));
        }
        if self.probes.take_expired(now) {
            links.probe();
        }
        self.timer.expire_by((!links.is_empty()).then_some(self.probes.deadline()));
    }
}

/// Acts on the link whose present attempt has this token.
fn with_link(links: &mut Links, token: Token, action: impl FnOnce(&mut Link)) {
    let id = LinkId((token.0 & ((1 << LINK_BITS) - 1)) as u32);
    if let Some(link) = links.get_mut(id).filter(|link| link.token() == token) {
        action(link);
        links.activate(id);
    }
}
