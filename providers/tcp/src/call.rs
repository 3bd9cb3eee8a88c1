//! An outgoing connection, until its handshake ends.
//!
//! An `FI_EP_RDM` peer may not have started yet, so it is tried again until `FI_PEER_TIMEOUT`. An
//! `FI_EP_MSG` request is made once. A peer whose link was reset had started, so a refusal is final.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use weft_api::{Errno, Error, Result};
use weft_auth::Key;
use weft_connect::{Policy, Redial, is_shortage, peer_left};
use weft_transport::LinkId;

use crate::handshake::{Caller, CallerStep};
use crate::handshake_socket::HandshakeSocket;
use crate::keepalive::enable_keepalive;
use crate::poller::{Poller, Source};
use crate::resume::{Recall, not_called_again};
use crate::socket::Socket;
use crate::wire::{Hello, Purpose, Standing, Token};

/// The kernel's pauses between SYNs grow to a minute; starting afresh finds a mended path sooner.
const SYN_TIMEOUT: Duration = Duration::from_secs(8);

const HUNG_UP: &str =
    "the peer hung up unanswered; libfabric's tcp does, as it cannot talk to Weft";

/// What all of an endpoint's calls share.
#[derive(Debug)]
pub struct Identity {
    /// Where its sockets are bound.
    pub bound: SocketAddr,
    /// What peers call it.
    pub address: SocketAddr,
    pub key: Option<Key>,
    pub policy: Policy,
}

/// What a call is for.
#[derive(Debug)]
pub enum Errand {
    /// A new `FI_EP_RDM` link.
    Link,
    /// An `FI_EP_MSG` request, with its data.
    Request(Vec<u8>),
    /// A link whose connection was reset.
    Recall(Recall),
}

/// How a call ended.
#[derive(Debug)]
pub enum Outcome {
    /// With a token if the link can be resumed.
    Open(Socket, Option<Token>, Vec<u8>),
    /// With the connection's generation, and how much the peer has received.
    Resumed(Socket, u64, u64),
    /// With how much the peer has received.
    Gap(u64),
    Rejected(Vec<u8>),
    Failed(Error),
}

#[derive(Debug)]
struct Attempt {
    socket: HandshakeSocket,
    caller: Caller,
    started: Instant,
    greeted: bool,
}

#[derive(Debug)]
pub struct Call {
    peer: SocketAddr,
    link: LinkId,
    errand: Errand,
    attempt: Option<Attempt>,
    redial: Redial,
}

impl Call {
    pub fn new(link: LinkId, peer: SocketAddr, errand: Errand, me: &Identity) -> Self {
        Self { peer, link, errand, attempt: None, redial: Redial::new(me.policy, Instant::now()) }
    }

    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    pub fn recall(&self) -> Option<&Recall> {
        match &self.errand {
            Errand::Recall(recall) => Some(recall),
            _ => None,
        }
    }

    fn recall_mut(&mut self) -> Option<&mut Recall> {
        match &mut self.errand {
            Errand::Recall(recall) => Some(recall),
            _ => None,
        }
    }

    fn is_request(&self) -> bool {
        matches!(self.errand, Errand::Request(_))
    }

    /// Makes an attempt, from the given socket or a new one.
    pub fn dial(
        &mut self,
        from: Option<Socket>,
        me: &Identity,
        poller: &Poller,
    ) -> Option<Outcome> {
        match self.connect(from, me) {
            Ok(attempt) => {
                self.attempt = Some(attempt);
                self.advance(me, poller)
            }
            Err(error) => self.attempt_failed(error),
        }
    }

    fn connect(&mut self, from: Option<Socket>, me: &Identity) -> Result<Attempt> {
        let socket = from.map_or_else(|| self.socket_from(me.bound), Ok)?;
        enable_keepalive(&socket, me.policy.timeout)?;
        socket.start_connecting(self.peer)?;
        // The kernel may pick the very port that is dialled as the source, and connect it to itself.
        if socket.local()? == self.peer {
            socket.reset_on_close();
            return Err(Errno::ECONNREFUSED.into());
        }
        let ((purpose, standing), data) = match &mut self.errand {
            Errand::Link => {
                let standing = Standing { token: weft_auth::challenge()?, ..Standing::default() };
                ((Purpose::Open, standing), Vec::new())
            }
            Errand::Request(data) => ((Purpose::Open, Standing::default()), data.clone()),
            Errand::Recall(recall) => (recall.next_call(), Vec::new()),
        };
        let caller = Caller::new(Hello {
            connected: self.is_request(),
            keyed: me.key.is_some(),
            address: me.address,
            challenge: weft_auth::challenge()?,
            purpose,
            standing,
            data,
        });
        Ok(Attempt { socket: socket.into(), caller, started: Instant::now(), greeted: false })
    }

    /// A socket with the endpoint's IP address, if that can reach the peer. Routes may depend on it.
    fn socket_from(&self, mut source: SocketAddr) -> Result<Socket> {
        let socket = Socket::new(self.peer)?;
        let (ours, theirs) = (source.ip(), self.peer.ip());
        if theirs.is_loopback() || theirs == ours {
            socket.stay_on_this_host();
        }
        if ours.is_ipv4() == theirs.is_ipv4() && ours.is_loopback() == theirs.is_loopback() {
            source.set_port(0);
            // Leaves the port to `connect`, which can give one port to many peers. A sandbox may refuse.
            let _ = socket.set_option(libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
            socket.control().bind(&source.into())?;
        }
        Ok(socket)
    }

    /// Takes the present attempt as far as it will go.
    pub fn advance(&mut self, me: &Identity, poller: &Poller) -> Option<Outcome> {
        let mut attempt = self.hang_up(poller)?;
        let Standing { token, generation, .. } = attempt.caller.standing();
        let waiting = match attempt.advance(me.key.as_ref()) {
            Ok(CallerStep::Open(data)) => {
                let token = (!self.is_request()).then_some(token);
                return Some(Outcome::Open(attempt.socket.into_inner(), token, data));
            }
            Ok(CallerStep::Resumed(received)) => {
                return Some(Outcome::Resumed(attempt.socket.into_inner(), generation, received));
            }
            Ok(CallerStep::Gap(received)) => return Some(Outcome::Gap(received)),
            Ok(CallerStep::Gone) => Err(Errno::ECONNREFUSED.into()),
            Ok(CallerStep::Rejected(data)) => return Some(Outcome::Rejected(data)),
            Ok(CallerStep::Continue(_)) => {
                let events = if attempt.greeted { EventFlags::IN } else { EventFlags::OUT };
                poller.watch(attempt.socket.inner(), Source::Call(self.link), events)
            }
            Err(error) if self.recall().is_some() => Err(error),
            Err(error)
                if error.errno() == Errno::ECONNRESET && !attempt.caller.awaits_application() =>
            {
                Err(Errno::ECONNRESET.because(HUNG_UP))
            }
            Err(error) => Err(error),
        };
        match waiting {
            Ok(()) => self.attempt = Some(attempt),
            Err(error) => return self.attempt_failed(error),
        }
        None
    }

    fn attempt_failed(&mut self, error: Error) -> Option<Outcome> {
        let now = Instant::now();
        let is_refusal =
            [Errno::ECONNREFUSED, Errno::EPROTO, Errno::EKEYREJECTED].contains(&error.errno());
        let is_in_grace = self.recall_mut().is_some_and(|recall| recall.is_in_grace(now));
        let error = match &self.errand {
            Errand::Request(_) => return Some(Outcome::Failed(error)),
            _ if is_in_grace => Errno::EAGAIN.because(error.to_string()),
            // Whatever has the address now is not the peer.
            Errand::Recall(_) if is_refusal => return Some(Outcome::Failed(peer_left())),
            _ => error,
        };
        self.redial.attempt_failed(self.peer, error, now).err().map(Outcome::Failed)
    }

    pub fn deadline(&self) -> Option<Instant> {
        // The application may take its time to accept; the kernel's probes notice a lost host.
        if self.attempt.as_ref().is_some_and(|attempt| attempt.caller.awaits_application()) {
            return None;
        }
        let recall = self.recall().and_then(Recall::deadline);
        [self.redial.deadline(), self.syn_deadline(), recall].into_iter().flatten().min()
    }

    fn syn_deadline(&self) -> Option<Instant> {
        let attempt = self.attempt.as_ref()?;
        (!attempt.greeted && !self.is_request()).then(|| attempt.started + SYN_TIMEOUT)
    }

    /// Warns, gives up or tries again, as is due.
    pub fn tick(&mut self, now: Instant, me: &Identity, poller: &Poller) -> Option<Outcome> {
        // An answer may have come while this process was stopped.
        let outcome = self.advance(me, poller);
        if outcome.is_some() || self.deadline().is_none() {
            return outcome;
        }
        if self.recall_mut().is_some_and(|recall| recall.is_overdue(now)) {
            return Some(Outcome::Failed(not_called_again()));
        }
        match self.redial.review(self.peer, now) {
            Ok(false) if self.syn_deadline().is_none_or(|deadline| now < deadline) => None,
            Ok(_) => {
                self.hang_up(poller);
                self.dial(None, me, poller)
            }
            Err(error) => Some(Outcome::Failed(error)),
        }
    }

    /// Whether an attempt is under way.
    pub fn is_under_way(&self) -> bool {
        self.attempt.is_some()
    }

    /// The last attempt's error, if it failed for want of descriptors or memory.
    pub fn shortage(&self) -> Option<&Error> {
        self.redial.setback().filter(|error| is_shortage(error))
    }

    fn hang_up(&mut self, poller: &Poller) -> Option<Attempt> {
        self.attempt.take().inspect(|attempt| poller.forget(attempt.socket.inner()))
    }

    pub fn abandon(mut self, poller: &Poller) {
        self.hang_up(poller);
    }

    pub fn setback(&self) -> Option<&Error> {
        self.redial.setback()
    }
}

impl Attempt {
    fn advance(&mut self, key: Option<&Key>) -> Result<CallerStep> {
        if !self.greeted {
            match self.socket.send(&self.caller.opening()) {
                Err(error) if error.errno() == Errno::EAGAIN => {
                    return Ok(CallerStep::Continue(None));
                }
                said => said?,
            }
            self.greeted = true;
        }
        while let Some(greeting) = self.socket.receive()? {
            match self.caller.receive(greeting, key)? {
                CallerStep::Continue(None) => {}
                CallerStep::Continue(Some(answer)) => self.socket.send(&answer)?,
                end => return Ok(end),
            }
        }
        Ok(CallerStep::Continue(None))
    }
}
