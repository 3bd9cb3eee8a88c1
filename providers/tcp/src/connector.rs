//! How an endpoint's links come about: its calls, its callers, and crossings of the two. Calls
//! that resume a link come this way too.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashMap;
use weft_api::{Errno, Error, Result};
use weft_connect::{Crossings, Shortage, TICK_SPACING, Timer, closed_here};
use weft_transport::LinkId;

use crate::acceptor::{Accepted, Acceptor};
use crate::call::{Call, Errand, Identity, Outcome};
use crate::keepalive::enable_keepalive;
use crate::links::Links;
use crate::passive::Request;
use crate::poller::{Poller, Source};
use crate::resume::{Lineage, Role, gap};
use crate::socket::Socket;
use crate::wire::{self, Greeting, Purpose};

/// Where an endpoint's links come from.
pub enum Origin {
    /// `FI_EP_RDM`: its own listener, and calls.
    Acceptor(Box<Acceptor>),
    /// `FI_EP_MSG`: a request to be made from this socket.
    Socket(Socket),
    /// `FI_EP_MSG`: a peer's request.
    Request(Arc<Request>),
    /// `FI_EP_MSG`: it has had its one link.
    Spent,
}

/// Owns each connection until its handshake ends, and then gives it to [`Links`].
pub struct Connector {
    me: Identity,
    origin: Origin,
    calls: HashMap<LinkId, Call>,
    crossings: Crossings<SocketAddr, Accepted>,
    admits_callers: bool,
    /// How many of the calls are about a suspended link.
    recalls: usize,
    shortage: Shortage,
    /// The earliest deadline of the calls, the crossings and the acceptor.
    timer: Timer,
}

impl Connector {
    pub fn new(me: Identity, origin: Origin, poller: &Poller) -> Result<Self> {
        if let Origin::Acceptor(acceptor) = &origin {
            acceptor.listen(i32::MAX, poller)?;
        }
        Ok(Self {
            origin,
            calls: HashMap::new(),
            crossings: Crossings::new(me.address),
            admits_callers: true,
            recalls: 0,
            shortage: Shortage::new(me.policy.provider),
            timer: Timer::default(),
            me,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.me.address
    }

    #[inline]
    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Says whether new links may come from peers' calls.
    pub fn admit_callers(&mut self, admits: bool, links: &Links) {
        self.admits_callers = admits;
        self.update_listener(links);
    }

    /// The peer of a suspended link has to get through, even if no new one may.
    fn update_listener(&mut self, links: &Links) {
        if let Origin::Acceptor(acceptor) = &mut self.origin {
            acceptor.want_callers(self.admits_callers || self.recalls > 0, links.poller());
            self.timer.expire_by(acceptor.deadline());
        }
    }

    /// `FI_EP_RDM`: calls a peer.
    pub fn connect(&mut self, peer: SocketAddr, links: &mut Links) -> LinkId {
        let id = links.reserve();
        self.crossings.call_started(&peer, id);
        self.calls.insert(id, Call::new(id, peer, Errand::Link, &self.me));
        self.step_call(id, links, |call, me, poller| call.dial(None, me, poller));
        id
    }

    /// `FI_EP_MSG`: asks a listener for the endpoint's one link.
    pub fn request(&mut self, peer: SocketAddr, data: &[u8], links: &mut Links) -> Result<LinkId> {
        let socket = match std::mem::replace(&mut self.origin, Origin::Spent) {
            Origin::Socket(socket) => socket,
            other => {
                self.origin = other;
                return Err(Errno::EOPBADSTATE.because("only a new FI_EP_MSG endpoint can connect"));
            }
        };
        let id = links.reserve();
        self.calls.insert(id, Call::new(id, peer, Errand::Request(wire::clip(data)), &self.me));
        self.step_call(id, links, |call, me, poller| call.dial(Some(socket), me, poller));
        Ok(id)
    }

    /// `FI_EP_MSG`: accepts the request that the endpoint was opened from.
    pub fn accept(&mut self, data: &[u8], links: &mut Links) -> Result<LinkId> {
        let Origin::Request(request) = &self.origin else {
            return Err(Errno::EOPBADSTATE.because("the endpoint has no request to accept"));
        };
        let (socket, peer) = request.accept(data)?;
        self.origin = Origin::Spent;
        self.open_incoming(socket, peer, None, links)
    }

    /// A link's connection was reset. Starts to call its peer, unless that is under way.
    pub fn recall(&mut self, id: LinkId, links: &mut Links) {
        if !self.calls.contains_key(&id)
            && let Some(recall) = links.suspend(id)
            && let Some(link) = links.get(id)
        {
            self.calls.insert(id, Call::new(id, link.peer(), Errand::Recall(recall), &self.me));
            self.recalls += 1;
            self.update_listener(links);
            self.step_call(id, links, |call, me, poller| call.dial(None, me, poller));
        }
    }

    /// Drops all calls without a report.
    pub fn abandon_calls(&mut self, poller: &Poller) {
        self.calls.drain().for_each(|(_, call)| call.abandon(poller));
    }

    /// Gives up the call with that number, if there is one.
    pub fn cancel(&mut self, id: LinkId, links: &mut Links) {
        self.end_call(id, Outcome::Failed(closed_here()), links);
    }

    /// Acts on an event of a socket that is not an open link's.
    #[cold]
    pub fn handle(&mut self, source: Source, links: &mut Links) {
        if let Source::Call(id) = source {
            self.step_call(id, links, Call::advance);
        } else if let Origin::Acceptor(acceptor) = &mut self.origin {
            let mut accepted = Vec::new();
            acceptor.handle(source, links.poller(), &mut accepted);
            self.timer.expire_by(acceptor.deadline());
            accepted.into_iter().for_each(|caller| self.answer(caller, links));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timer.deadline()
    }

    /// Does what is due.
    #[cold]
    pub fn tick(&mut self, now: Instant, links: &mut Links) {
        if !self.timer.take_expired(now) {
            return;
        }
        let deadlines = self.calls.iter().filter_map(|(&id, call)| Some((id, call.deadline()?)));
        for (id, deadline) in deadlines.collect::<Vec<_>>() {
            if deadline <= now {
                self.step_call(id, links, |call, me, poller| call.tick(now, me, poller));
            } else {
                self.timer.expire_by(deadline);
            }
        }
        self.crossings.take_expired(now).into_iter().for_each(|it| self.welcome(it, links));
        self.timer.expire_by(self.crossings.deadline());
        if let Origin::Acceptor(acceptor) = &mut self.origin {
            acceptor.tick(now, links.poller());
            self.timer.expire_by(acceptor.deadline());
        }
        self.timer.delay_until(now + TICK_SPACING);
    }

    fn step_call(
        &mut self,
        id: LinkId,
        links: &mut Links,
        step: impl FnOnce(&mut Call, &Identity, &Poller) -> Option<Outcome>,
    ) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        if let Some(outcome) = step(call, &self.me, links.poller()) {
            return self.end_call(id, outcome, links);
        }
        if let Some(cause) = call.shortage() {
            self.shortage.report(cause);
        }
        self.timer.expire_by(call.deadline());
    }

    /// Returns the call's peer, and whether it was about a suspended link.
    fn remove_call(&mut self, id: LinkId, links: &Links) -> Option<(SocketAddr, bool)> {
        let call = self.calls.remove(&id)?;
        let (peer, is_recall) = (call.peer(), call.recall().is_some());
        call.abandon(links.poller());
        if self.calls.is_empty() {
            self.shortage.passed();
        }
        if is_recall {
            self.recalls -= 1;
            self.update_listener(links);
        }
        Some((peer, is_recall))
    }

    fn end_call(&mut self, id: LinkId, outcome: Outcome, links: &mut Links) {
        let Some((peer, is_recall)) = self.remove_call(id, links) else { return };
        let rewind = |links: &mut Links, to| links.get(id).is_some_and(|link| link.rewind(to));
        match outcome {
            Outcome::Open(socket, token, data) => {
                let lineage = token.map(Lineage::of_caller);
                links.open(id, socket, peer, lineage, data);
                self.settle_crossing(peer, id, links);
            }
            Outcome::Rejected(data) => links.rejected(id, data),
            Outcome::Resumed(socket, generation, received) => match rewind(links, received) {
                true => links.resume(id, socket, generation),
                false => links.abandon(id, gap()),
            },
            Outcome::Gap(received) => {
                // The link's last figure is then exact.
                rewind(links, received);
                links.abandon(id, gap());
            }
            Outcome::Failed(cause) if is_recall => links.abandon(id, cause),
            Outcome::Failed(cause) => {
                // The peer's call opens first, so the engine can move there what waits for ours.
                self.settle_crossing(peer, id, links);
                links.failed(id, peer, cause);
            }
        }
    }

    /// Our call has ended, so a caller that was held back for it gets in.
    fn settle_crossing(&mut self, peer: SocketAddr, id: LinkId, links: &mut Links) {
        let held = self.crossings.call_ended(&peer, id);
        held.into_iter().for_each(|caller| self.welcome(caller, links));
    }

    fn answer(&mut self, caller: Accepted, links: &mut Links) {
        let (purpose, theirs) =
            (caller.credentials.hello.purpose, caller.credentials.hello.standing);
        let our_role = match purpose {
            Purpose::Open => return self.welcome_or_hold(caller, links),
            Purpose::Resume => Role::Callee,
            Purpose::Probe => Role::Caller,
        };
        match links.find(theirs.token, our_role) {
            None => caller.turn_away(&Greeting::Gone),
            Some((_, ours)) if !ours.is_superseded_by(&theirs) => {
                caller.turn_away(&Greeting::Later)
            }
            Some((id, _)) if purpose == Purpose::Resume => self.resume(id, caller, links),
            Some((id, _)) => {
                caller.turn_away(&Greeting::Later);
                self.recall(id, links);
            }
        }
    }

    /// Goes on with a link over its caller's new connection, if each side has what the other lacks.
    fn resume(&mut self, id: LinkId, caller: Accepted, links: &mut Links) {
        self.remove_call(id, links);
        let Some(link) = links.suspend(id).and_then(|_| links.get(id)) else {
            return caller.turn_away(&Greeting::Gone);
        };
        let (theirs, received) = (caller.credentials.hello.standing, link.input().received());
        let is_whole = link.rewind(theirs.received) && theirs.oldest <= received;
        let answer = if is_whole { Greeting::Resumed(received) } else { Greeting::Gap(received) };
        let is_answered = caller.welcome() && caller.socket.send(&answer).is_ok();
        let socket = caller.socket.into_inner();
        match enable_keepalive(&socket, self.me.policy.timeout) {
            _ if !is_whole => links.abandon(id, gap()),
            // This connection was reset too.
            _ if !is_answered => self.recall(id, links),
            Ok(()) => links.resume(id, socket, theirs.generation),
            Err(error) => links.abandon(id, error),
        }
    }

    fn welcome_or_hold(&mut self, caller: Accepted, links: &mut Links) {
        let is_under_way = |id| self.calls.get(&id).is_some_and(Call::is_under_way);
        match self.crossings.hold(&caller.peer(), caller, Instant::now(), is_under_way) {
            Some(caller) => self.welcome(caller, links),
            None => self.timer.expire_by(self.crossings.deadline()),
        }
    }

    fn welcome(&self, caller: Accepted, links: &mut Links) {
        if !self.admits_callers {
            return caller.turn_away(&Greeting::Later);
        }
        let (peer, token) = (caller.peer(), caller.credentials.hello.standing.token);
        let lineage = Some(Lineage::of_callee(token, caller.is_translated()));
        if caller.welcome()
            && let Err(error) = self.open_incoming(caller.socket.into_inner(), peer, lineage, links)
        {
            tracing::warn!("dropped the connection from {peer}: {error}");
        }
    }

    fn open_incoming(
        &self,
        socket: Socket,
        peer: SocketAddr,
        lineage: Option<Lineage>,
        links: &mut Links,
    ) -> Result<LinkId> {
        enable_keepalive(&socket, self.me.policy.timeout)?;
        let id = links.reserve();
        links.open(id, socket, peer, lineage, Vec::new());
        Ok(id)
    }

    /// Why the last attempt of a link's call has failed.
    pub fn setback(&self, link: LinkId) -> Option<&Error> {
        self.calls.get(&link)?.setback()
    }
}
