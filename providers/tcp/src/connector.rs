//! How an endpoint's links come about: its calls, its callers, and crossings of the two.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashMap;
use weft_api::{Errno, Result};
use weft_connect::{Crossings, Shortage, TICK_SPACING, Timer, closed_here};
use weft_transport::LinkId;

use crate::acceptor::{Accepted, Acceptor};
use crate::call::{Call, Identity, Outcome};
use crate::keepalive::enable_keepalive;
use crate::links::Links;
use crate::passive::Request;
use crate::poller::{Poller, Source};
use crate::socket::Socket;
use crate::wire::{self, Greeting};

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
        if let Origin::Acceptor(acceptor) = &mut self.origin {
            acceptor.want_callers(admits, links.poller());
            self.timer.expire_by(acceptor.deadline());
        }
    }

    /// `FI_EP_RDM`: calls a peer.
    pub fn connect(&mut self, peer: SocketAddr, links: &mut Links) -> LinkId {
        let id = links.reserve();
        self.crossings.call_started(&peer, id);
        self.calls.insert(id, Call::new(id, peer, None, &self.me));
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
        self.calls.insert(id, Call::new(id, peer, Some(wire::clip(data)), &self.me));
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
        self.open_incoming(socket, peer, links)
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
            accepted.into_iter().for_each(|caller| self.welcome_or_hold(caller, links));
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

    fn end_call(&mut self, id: LinkId, outcome: Outcome, links: &mut Links) {
        let Some(call) = self.calls.remove(&id) else { return };
        let peer = call.peer();
        call.abandon(links.poller());
        if self.calls.is_empty() {
            self.shortage.passed();
        }
        let held = self.crossings.call_ended(&peer, id);
        match outcome {
            Outcome::Open(socket, data) => {
                links.open(id, socket, peer, data);
                held.into_iter().for_each(|caller| self.welcome(caller, links));
            }
            Outcome::Rejected(data) => links.rejected(id, data),
            Outcome::Failed(cause) => {
                // The peer's call opens first, so the engine can move there what waits for ours.
                held.into_iter().for_each(|caller| self.welcome(caller, links));
                links.failed(id, peer, cause);
            }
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
        let peer = caller.peer();
        if caller.welcome()
            && let Err(error) = self.open_incoming(caller.socket.into_inner(), peer, links)
        {
            tracing::warn!("dropped the connection from {peer}: {error}");
        }
    }

    fn open_incoming(&self, socket: Socket, peer: SocketAddr, links: &mut Links) -> Result<LinkId> {
        enable_keepalive(&socket, self.me.policy.timeout)?;
        let id = links.reserve();
        links.open(id, socket, peer, Vec::new());
        Ok(id)
    }
}
