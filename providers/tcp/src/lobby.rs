//! A listener, and the connections that have yet to say who they are.
//!
//! Strangers can hold only so many descriptors, for only so long. When there is no room the
//! listener rests and callers wait in the kernel's backlog.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use slab::Slab;
use weft_api::{Errno, Result};
use weft_auth::Key;

use crate::handshake::{Admission, Callee};
use crate::line::Line;
use crate::poller::{Poller, Subject};
use crate::socket::Socket;
use crate::wire::{Greeting, Refusal};

/// The most handshakes under way.
pub const GUEST_LIMIT: usize = 256;
/// How long a handshake may take.
const GUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it may take when others wait for its place.
const CROWDED_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the listener rests when there is no room.
const REST: Duration = Duration::from_millis(20);
const ACCEPTS_PER_TURN: usize = 16;

/// A caller that has been let in, and waits to be told so.
#[derive(Debug)]
pub struct Arrival {
    pub line: Line,
    /// Where its packets come from.
    pub from: SocketAddr,
    pub admission: Admission,
    welcome: Greeting,
}

impl Arrival {
    /// The address that it calls its own.
    pub fn peer(&self) -> SocketAddr {
        let mut peer = self.admission.hello.address;
        // A link-local address means something only with the number that this host gives the link.
        if let (SocketAddr::V6(peer), SocketAddr::V6(from)) = (&mut peer, self.from)
            && peer.ip().is_unicast_link_local()
        {
            peer.set_scope_id(from.scope_id());
        }
        peer
    }

    /// Ends the handshake. Returns whether the caller is still there.
    pub fn welcome(&self) -> bool {
        let said = self.line.say(&self.welcome);
        said.inspect_err(|error| tracing::info!("{} connected and left: {error}", self.from))
            .is_ok()
    }
}

#[derive(Debug)]
struct Guest {
    line: Line,
    from: SocketAddr,
    callee: Callee,
    since: Instant,
}

#[derive(Debug)]
pub struct Lobby {
    listener: Socket,
    connected: bool,
    key: Option<Key>,
    guests: Slab<Guest>,
    resting_until: Option<Instant>,
    /// Whether the present shortage has been reported.
    short: bool,
    refusals: u64,
}

impl Lobby {
    /// A lobby for `FI_EP_MSG` requests if `connected`, else for `FI_EP_RDM` peers.
    pub fn new(listener: Socket, connected: bool, key: Option<Key>) -> Self {
        let guests = Slab::new();
        Self { listener, connected, key, guests, resting_until: None, short: false, refusals: 0 }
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
        poller.watch(&self.listener, Subject::Listener, EventFlags::IN)
    }

    /// Acts on an event of the listener or of a guest.
    pub fn attend(&mut self, subject: Subject, poller: &Poller, arrivals: &mut Vec<Arrival>) {
        match subject {
            Subject::Guest(guest) => arrivals.extend(self.converse(guest as usize, poller)),
            _ => self.accept(poller, arrivals),
        }
    }

    fn accept(&mut self, poller: &Poller, arrivals: &mut Vec<Arrival>) {
        let now = Instant::now();
        for _ in 0..ACCEPTS_PER_TURN {
            if self.guests.len() >= GUEST_LIMIT {
                return self.rest(now, poller);
            }
            match self.seat_next(now, poller) {
                Ok(Some(guest)) => arrivals.extend(self.converse(guest, poller)),
                Ok(None) => return self.short = false,
                Err(error) => {
                    if !std::mem::replace(&mut self.short, true) {
                        tracing::warn!("new peers must wait: {error}");
                    }
                    return self.rest(now, poller);
                }
            }
        }
    }

    fn seat_next(&mut self, now: Instant, poller: &Poller) -> Result<Option<usize>> {
        let Some((socket, from)) = self.listener.accept()? else { return Ok(None) };
        let callee = Callee::new(self.connected, weft_auth::challenge()?);
        poller.watch(&socket, Subject::Guest(self.guests.vacant_key() as u32), EventFlags::IN)?;
        Ok(Some(self.guests.insert(Guest { line: Line::new(socket), from, callee, since: now })))
    }

    fn rest(&mut self, now: Instant, poller: &Poller) {
        poller.forget(&self.listener);
        self.resting_until = Some(now + REST);
        self.dismiss_older_than(CROWDED_TIMEOUT, now, poller);
    }

    fn dismiss_older_than(&mut self, age: Duration, now: Instant, poller: &Poller) {
        self.guests.retain(|_, guest| {
            let stays = now < guest.since + age;
            if !stays {
                tracing::info!("dropped a connection from {} that stayed silent", guest.from);
                poller.forget(&guest.line.socket);
            }
            stays
        });
    }

    fn converse(&mut self, index: usize, poller: &Poller) -> Option<Arrival> {
        let outcome = self.guests.get_mut(index)?.converse(self.key.as_ref()).transpose()?;
        let Guest { line, from, .. } = self.guests.remove(index);
        poller.forget(&line.socket);
        match outcome {
            Ok((welcome, admission)) => return Some(Arrival { line, from, admission, welcome }),
            Err(error) if error.errno() == Errno::ECONNRESET => {
                tracing::info!("{from} connected and left");
            }
            Err(error) => {
                self.refusals += 1;
                // Whoever can reach the port must not be able to fill the log.
                if self.refusals <= 4 || self.refusals.is_power_of_two() {
                    tracing::warn!("refused {from} (refusal {}): {error}", self.refusals);
                }
            }
        }
        None
    }

    pub fn deadline(&self) -> Option<Instant> {
        let expiries = self.guests.iter().map(|(_, guest)| guest.since + GUEST_TIMEOUT);
        expiries.chain(self.resting_until).min()
    }

    pub fn tick(&mut self, now: Instant, poller: &Poller) {
        self.dismiss_older_than(GUEST_TIMEOUT, now, poller);
        if self.resting_until.take_if(|until| *until <= now).is_some()
            && poller.watch(&self.listener, Subject::Listener, EventFlags::IN).is_err()
        {
            self.rest(now, poller);
        }
    }
}

impl Guest {
    fn converse(&mut self, key: Option<&Key>) -> Result<Option<(Greeting, Admission)>> {
        let (refusal, error) = match self.line.hear() {
            Ok(None) => return Ok(None),
            Ok(Some(greeting)) => match self.callee.hear(greeting, key) {
                Ok((welcome, Some(admission))) => return Ok(Some((welcome, admission))),
                Ok((answer, None)) => return self.line.say(&answer).map(|()| None),
                Err(refusal) => (refusal, refusal.into()),
            },
            Err(error) => (Refusal::Unintelligible, error),
        };
        // A courtesy: it tells a peer of another version ours.
        let _ = self.line.say(&Greeting::Refusal(refusal));
        Err(error)
    }
}
