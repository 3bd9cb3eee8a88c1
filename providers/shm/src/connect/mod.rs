//! How an endpoint's links come about: its calls, its callers, and crossings of the two.
//!
//! A step that fails for want of descriptors or memory changes nothing, and is tried again. From then on
//! calls start one at a time. The kernel limits the descriptors that all of a user's processes have in
//! flight, so every large job starts with a shortage, and would otherwise spend its time on attempts.

mod acceptor;
mod call;
pub mod hello;
pub mod identity;
pub mod listener;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weft_api::{Error, Result};
use weft_connect::{
    Crossings, Provider, SHORTAGE_PAUSE, Shortage, TICK_SPACING, Timer, closed_here, is_shortage,
};
use weft_transport::LinkId;

use self::acceptor::{Accepted, Acceptor};
use self::call::Call;
use self::identity::Identity;
use crate::link::Link;
use crate::links::Links;
use crate::name::Name;
use crate::poller::{Poller, Source};

/// A hello usually follows a connection within this time.
const HELLO_EXPECTED_FOR: Duration = Duration::from_millis(4);

/// How long a callee that does not answer holds up the queued calls.
const TURN: Duration = Duration::from_millis(250);

/// Owns each connection until its handshake ends, and then gives it to [`Links`]. Links open only in
/// [`handle`](Self::handle) and [`tick`](Self::tick).
pub struct Connector {
    me: Identity,
    calls: HashMap<usize, Call>,
    /// While calls start one at a time: whose turn it is, and until when if it gets no answer.
    turn: Option<(usize, Instant)>,
    /// The calls that have yet to start.
    queued: VecDeque<(usize, Name)>,
    acceptor: Acceptor,
    crossings: Crossings<Name, Accepted>,
    /// Callers to be welcomed at the next tick at which callers are admitted.
    deferred: Vec<Accepted>,
    shortage: Shortage,
    /// The earliest deadline of all these.
    timer: Timer,
    last_connection: Instant,
}

impl Connector {
    pub fn listen(me: Identity, poller: &Poller) -> Result<Self> {
        Ok(Self {
            calls: HashMap::new(),
            turn: None,
            queued: VecDeque::new(),
            acceptor: Acceptor::listen(&me, poller)?,
            crossings: Crossings::new(me.name().clone()),
            deferred: Vec::new(),
            shortage: Shortage::new(Provider::Shm),
            timer: Timer::default(),
            last_connection: Instant::now(),
            me,
        })
    }

    pub fn identity(&self) -> &Identity {
        &self.me
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timer.deadline()
    }

    /// Whether a hello is likely to come at any moment.
    pub fn expects_hello(&self, now: Instant) -> bool {
        (!self.calls.is_empty() || self.acceptor.has_half_open())
            && now < self.last_connection + HELLO_EXPECTED_FOR
    }

    /// Holds callers back, or lets them in. Returns whether a tick is now due.
    pub fn admit_callers(&mut self, admits: bool) -> bool {
        let restarts = admits && !self.acceptor.admits();
        if restarts {
            let now = Instant::now();
            self.acceptor.restart(now);
            self.timer.expire_by(now);
        } else if !admits {
            self.acceptor.stop();
        }
        restarts
    }

    /// Calls a peer, and gives the link's number.
    pub fn connect(&mut self, callee: Name, links: &mut Links, poller: &Poller) -> Result<usize> {
        let id = links.reserve()?;
        self.queued.push_back((id, callee));
        self.start_calls(Instant::now(), links, poller);
        Ok(id)
    }

    /// Gives up the call with that number, if there is one.
    pub fn cancel(&mut self, id: usize, links: &mut Links, poller: &Poller) {
        let now = Instant::now();
        let place = self.queued.iter().position(|&(queued, _)| queued == id);
        if let Some((_, callee)) = place.and_then(|place| self.queued.remove(place)) {
            links.fail(id, self.me.policy().name_peer(callee, closed_here()));
        }
        self.end_call(id, Err(closed_here()), now, links, poller);
        self.start_calls(now, links, poller);
    }

    /// Acts on an event of a socket that is not an open link's.
    pub fn handle(&mut self, source: Source, now: Instant, links: &mut Links, poller: &Poller) {
        match source {
            Source::Link(id) => {
                self.step_call(id, now, links, poller, |call, me| call.advance(now, me, poller));
            }
            Source::HalfOpen(index) => self.acceptor.advance(index, now, &self.me, poller),
            Source::Listener => {
                self.last_connection = now;
                self.acceptor.accept(now, &self.me, links, poller);
            }
        }
        self.welcome_callers(now, links, poller);
        self.start_calls(now, links, poller);
    }

    /// Does what is due.
    pub fn tick(&mut self, now: Instant, links: &mut Links, poller: &Poller) {
        if !self.timer.take_expired(now) {
            return;
        }
        let deadlines = self.calls.iter().filter_map(|(&id, call)| Some((id, call.deadline()?)));
        for (id, deadline) in deadlines.collect::<Vec<_>>() {
            if deadline <= now {
                self.step_call(id, now, links, poller, |call, me| call.tick(now, me, poller));
            } else {
                self.timer.expire_by(deadline);
            }
        }
        self.deferred.extend(self.crossings.take_expired(now));
        self.timer.expire_by(self.crossings.deadline());
        for caller in std::mem::take(&mut self.deferred) {
            match self.deferred.is_empty() {
                true => self.welcome(caller, now, links, poller),
                false => self.deferred.push(caller),
            }
        }
        self.acceptor.tick(now, &self.me, links, poller);
        self.welcome_callers(now, links, poller);
        self.start_calls(now, links, poller);
        self.timer.delay_until(now + TICK_SPACING);
    }

    fn start_calls(&mut self, now: Instant, links: &mut Links, poller: &Poller) {
        while self.is_turn_over(now) {
            let Some((id, callee)) = self.queued.pop_front() else { return self.turn = None };
            self.turn = self.turn.map(|_| (id, now + TURN));
            self.crossings.call_started(&callee, LinkId(id as u32));
            self.calls.insert(id, Call::new(id, callee, &self.me, now));
            self.last_connection = now;
            self.step_call(id, now, links, poller, |call, me| {
                call.dial(now, me, poller).map(|()| None)
            });
        }
        self.timer.expire_by(self.turn.map(|(_, until)| until).filter(|&until| now < until));
    }

    fn is_turn_over(&self, now: Instant) -> bool {
        let Some((id, until)) = self.turn else { return true };
        let holds = |call: &Call| call.lacks_resources() || call.is_under_way() && now < until;
        !self.calls.get(&id).is_some_and(holds)
    }

    fn step_call(
        &mut self,
        id: usize,
        now: Instant,
        links: &mut Links,
        poller: &Poller,
        step: impl FnOnce(&mut Call, &Identity) -> Result<Option<Link>>,
    ) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        if let Some(outcome) = step(call, &self.me).transpose() {
            if let Err(cause) = &outcome
                && call.lacks_resources()
            {
                // The shortage has outlasted the timeout, which the queued calls need not each see.
                for (id, callee) in self.queued.drain(..) {
                    links.fail(id, self.me.policy().name_peer(callee, cause.clone()));
                }
            }
            return self.end_call(id, outcome, now, links, poller);
        }
        if call.lacks_resources() && self.turn.is_none_or(|(holder, _)| holder == id) {
            self.turn = Some((id, now + TURN));
        }
        if let Some(cause) = call.take_shortage() {
            self.shortage.report(&cause);
        }
        self.timer.expire_by(call.deadline());
    }

    fn end_call(
        &mut self,
        id: usize,
        outcome: Result<Link>,
        now: Instant,
        links: &mut Links,
        poller: &Poller,
    ) {
        let Some(call) = self.calls.remove(&id) else { return };
        let callee = call.finish(poller);
        let held = self.crossings.call_ended(&callee, LinkId(id as u32));
        match outcome {
            Ok(link) => {
                links.open(id, link);
                self.shortage.passed();
                held.into_iter().for_each(|caller| self.welcome(caller, now, links, poller));
            }
            Err(cause) => {
                links.fail(id, self.me.policy().name_peer(callee, cause));
                // A call can fail in `connect` or `cancel`, where no link may open.
                held.into_iter().for_each(|caller| self.defer(caller, now));
            }
        }
    }

    /// Welcomes the callers that the acceptor has let in, unless they must wait for our own call.
    fn welcome_callers(&mut self, now: Instant, links: &mut Links, poller: &Poller) {
        for caller in self.acceptor.take_accepted() {
            let is_under_way =
                |id: LinkId| self.calls.get(&(id.0 as usize)).is_some_and(Call::is_under_way);
            match self.crossings.hold(&caller.name().clone(), caller, now, is_under_way) {
                Some(caller) => self.welcome(caller, now, links, poller),
                None => self.timer.expire_by(self.crossings.deadline()),
            }
        }
        self.timer.expire_by(self.acceptor.deadline());
    }

    fn welcome(&mut self, caller: Accepted, now: Instant, links: &mut Links, poller: &Poller) {
        if !self.acceptor.admits() {
            return self.deferred.push(caller);
        }
        let welcomed = links.reserve().and_then(|id| {
            caller
                .welcome(id, &self.me, poller)
                .map(|pass| (id, pass))
                .inspect_err(|_| links.release(id))
        });
        match welcomed {
            Ok((id, pass)) => {
                links.open(id, caller.into_link(id, pass));
                self.shortage.passed();
            }
            Err(error) if is_shortage(&error) && !caller.socket().has_hung_up() => {
                self.shortage.report(&error);
                self.defer(caller, now + SHORTAGE_PAUSE);
            }
            Err(error) => {
                tracing::info!("{} connected and left: {error}", caller.name());
                poller.forget(caller.socket());
            }
        }
    }

    fn defer(&mut self, caller: Accepted, until: Instant) {
        self.deferred.push(caller);
        self.timer.expire_by(until);
    }

    /// Why the last attempt of a link's call has failed.
    pub fn setback(&self, link: usize) -> Option<&Error> {
        self.calls.get(&link)?.setback()
    }
}
