//! A listening socket, and the handshakes of its callers.
//!
//! While no callers are wanted, or there is no room or descriptor for another, the listener is
//! not watched, and callers wait in the kernel's backlog.

use std::net::SocketAddr;
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use slab::Slab;
use weft_api::Result;
use weft_auth::Key;
use weft_connect::{
    Admission, Provider, Refusal, RefusalLog, SHORTAGE_PAUSE, Shortage, Timer, handshake_timed_out,
    is_shortage, with_local_scope,
};

use crate::handshake::{Callee, Credentials};
use crate::handshake_socket::HandshakeSocket;
use crate::poller::{Poller, Source};
use crate::socket::Socket;
use crate::wire::Greeting;

const ACCEPTS_PER_TURN: usize = 16;

/// A caller that has passed the handshake, and has yet to be told so.
#[derive(Debug)]
pub struct Accepted {
    pub socket: HandshakeSocket,
    /// Where its packets come from.
    pub from: SocketAddr,
    pub credentials: Credentials,
    welcome: Greeting,
}

impl Accepted {
    /// The address that it calls its own.
    pub fn peer(&self) -> SocketAddr {
        with_local_scope(self.credentials.hello.address, self.from)
    }

    /// Whether its packets come from another IP address than that.
    pub fn is_translated(&self) -> bool {
        self.credentials.hello.address.ip() != self.from.ip()
    }

    /// Ends the handshake. Returns whether the caller is still there.
    pub fn welcome(&self) -> bool {
        let sent = self.socket.send(&self.welcome);
        sent.inspect_err(|error| tracing::info!("{} connected and left: {error}", self.from))
            .is_ok()
    }

    /// Ends the handshake with another answer than a welcome.
    pub fn turn_away(self, answer: &Greeting) {
        // A caller that has left needs none.
        let _ = self.socket.send(answer);
    }
}

/// A caller whose handshake is under way.
#[derive(Debug)]
struct HalfOpen {
    socket: HandshakeSocket,
    from: SocketAddr,
    callee: Callee,
}

#[derive(Debug)]
pub struct Acceptor {
    listener: Socket,
    connected: bool,
    key: Option<Key>,
    half_open: Slab<HalfOpen>,
    admission: Admission<usize>,
    wants_callers: bool,
    /// When to watch the listener again, while it is paused.
    resume: Timer,
    shortage: Shortage,
    refusals: RefusalLog,
}

impl Acceptor {
    /// One for `FI_EP_MSG` requests if `connected`, else for `FI_EP_RDM` peers.
    pub fn new(listener: Socket, connected: bool, key: Option<Key>) -> Self {
        Self {
            listener,
            connected,
            key,
            half_open: Slab::new(),
            admission: Admission::default(),
            wants_callers: true,
            resume: Timer::default(),
            shortage: Shortage::new(Provider::Tcp),
            refusals: RefusalLog::new(Provider::Tcp),
        }
    }

    pub fn listener(&self) -> &Socket {
        &self.listener
    }

    pub fn replace_listener(&mut self, listener: Socket) {
        self.listener = listener;
    }

    /// The kernel lowers the backlog to `net.core.somaxconn`.
    pub fn listen(&self, backlog: i32, poller: &Poller) -> Result<()> {
        self.listener.listen(backlog)?;
        poller.watch(&self.listener, Source::Listener, EventFlags::IN)
    }

    /// Starts or stops taking callers from the backlog.
    pub fn want_callers(&mut self, wanted: bool, poller: &Poller) {
        match (std::mem::replace(&mut self.wants_callers, wanted), wanted) {
            (true, false) => {
                poller.forget(&self.listener);
                self.resume = Timer::default();
            }
            (false, true) => self.watch(Instant::now(), poller),
            _ => {}
        }
    }

    /// Acts on an event of the listener or of a half-open caller.
    pub fn handle(&mut self, source: Source, poller: &Poller, accepted: &mut Vec<Accepted>) {
        match source {
            Source::HalfOpen(index) => accepted.extend(self.advance(index as usize, poller)),
            _ if self.wants_callers => self.accept(poller, accepted),
            _ => {}
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.admission.deadline().into_iter().chain(self.resume.deadline()).min()
    }

    /// Drops the callers whose time is up, and ends a pause that is over.
    pub fn tick(&mut self, now: Instant, poller: &Poller) {
        for index in self.admission.take_expired(now) {
            let caller = self.remove(index, poller);
            self.refusals.record(caller.from, &handshake_timed_out());
        }
        if self.resume.take_expired(now) {
            self.watch(now, poller);
        }
    }

    fn watch(&mut self, now: Instant, poller: &Poller) {
        if poller.watch(&self.listener, Source::Listener, EventFlags::IN).is_err() {
            self.pause(now, poller);
        }
    }

    fn accept(&mut self, poller: &Poller, accepted: &mut Vec<Accepted>) {
        let now = Instant::now();
        for _ in 0..ACCEPTS_PER_TURN {
            if !self.admission.has_room() {
                return self.pause(now, poller);
            }
            let outcome = self.accept_one(now, poller);
            // Silent callers may hold the very descriptors that are lacking.
            self.admission.set_shortage(outcome.as_ref().is_err_and(is_shortage));
            match outcome {
                Ok(Some(index)) => accepted.extend(self.advance(index, poller)),
                Ok(None) => return self.shortage.passed(),
                Err(error) => {
                    self.shortage.report(&error);
                    return self.pause(now, poller);
                }
            }
        }
    }

    fn accept_one(&mut self, now: Instant, poller: &Poller) -> Result<Option<usize>> {
        let Some((socket, from)) = self.listener.accept()? else { return Ok(None) };
        let callee = Callee::new(self.connected, weft_auth::challenge()?);
        let index = self.half_open.vacant_key();
        poller.watch(&socket, Source::HalfOpen(index as u32), EventFlags::IN)?;
        self.half_open.insert(HalfOpen { socket: socket.into(), from, callee });
        self.admission.enter(index, now);
        Ok(Some(index))
    }

    fn pause(&mut self, now: Instant, poller: &Poller) {
        poller.forget(&self.listener);
        self.resume.expire_by(now + SHORTAGE_PAUSE);
    }

    fn advance(&mut self, index: usize, poller: &Poller) -> Option<Accepted> {
        let outcome = self.half_open.get_mut(index)?.advance(self.key.as_ref()).transpose()?;
        self.admission.leave(&index);
        let HalfOpen { socket, from, .. } = self.remove(index, poller);
        let (welcome, credentials) =
            outcome.inspect_err(|it| self.refusals.record(from, it)).ok()?;
        Some(Accepted { socket, from, credentials, welcome })
    }

    fn remove(&mut self, index: usize, poller: &Poller) -> HalfOpen {
        let caller = self.half_open.remove(index);
        poller.forget(caller.socket.inner());
        caller
    }
}

impl HalfOpen {
    /// Answers the caller's next greeting, but returns the welcome instead of sending it.
    fn advance(&mut self, key: Option<&Key>) -> Result<Option<(Greeting, Credentials)>> {
        let (refusal, error) = match self.socket.receive() {
            Ok(None) => return Ok(None),
            Ok(Some(greeting)) => match self.callee.receive(greeting, key) {
                Ok((welcome, Some(credentials))) => return Ok(Some((welcome, credentials))),
                Ok((answer, None)) => return self.socket.send(&answer).map(|()| None),
                Err(refusal) => (refusal, refusal.into()),
            },
            Err(error) => (Refusal::Malformed, error),
        };
        // Even a caller of another version can read this greeting's header, which holds ours.
        let _ = self.socket.send(&Greeting::Refusal(refusal));
        Err(error)
    }
}
