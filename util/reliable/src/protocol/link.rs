//! One link, from its first greeting to its end.

use weft_api::{Address, Errno, Error};
use weft_auth::Proof;
use zerocopy::IntoBytes;

use super::liveness::{Advice, Liveness};
use super::round_trip::FIRST_TIMEOUT;
use super::stream::Stream;
use super::wire::{Greeting, kind};
use super::{Config, Io, Nanos, Route, SECOND};

/// How long a callee remembers a hello. A caller that takes longer is reset, and starts again.
const HALF_OPEN_LIFE: Nanos = 5 * SECOND;

#[derive(Debug)]
pub enum Phase {
    /// Sends hellos.
    Calling,
    /// Sends its proof.
    Confirming,
    /// Has welcomed a caller, and waits for its proof until then.
    Answering(Nanos),
    Open(Box<Stream>),
}

/// What the engine knows of the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Nothing yet, or nothing any more.
    Unknown,
    InUse,
    /// The engine has closed it, and awaits the confirmation.
    Closing,
}

#[derive(Debug)]
pub struct Link {
    pub ours: Greeting,
    /// All zero while calling.
    pub theirs: Greeting,
    /// Our side's proof, kept because the peer may miss it.
    pub proof: Proof,
    /// The address that we called, or that the caller calls its own.
    pub peer: Address,
    pub route: Route,
    pub phase: Phase,
    pub standing: Standing,
    pub liveness: Liveness,
    /// Why it has ended. It stays until its backlog is delivered.
    pub end: Option<Error>,
    /// Its entry among the timers.
    pub scheduled: Option<Nanos>,
    pub queued: bool,
    pub backlogged: bool,
    /// Whether its last write was cut short.
    pub starved: bool,
    /// The round of progress and the time of its last write.
    pub last_write: (u64, Nanos),
}

impl Link {
    pub fn new(now: Nanos, config: &Config, ours: Greeting, peer: Address, route: Route) -> Self {
        Self {
            ours,
            theirs: Greeting::default(),
            proof: Proof::default(),
            peer,
            route,
            phase: Phase::Calling,
            standing: Standing::Unknown,
            liveness: Liveness::new(now, config.peer_timeout),
            end: None,
            scheduled: None,
            queued: false,
            backlogged: false,
            starved: false,
            last_write: (0, 0),
        }
    }

    pub fn welcome(&mut self, now: Nanos, theirs: Greeting) {
        (self.theirs, self.phase) = (theirs, Phase::Answering(now + HALF_OPEN_LIFE));
    }

    pub fn stream(&mut self) -> Option<&mut Stream> {
        match &mut self.phase {
            Phase::Open(stream) => Some(stream),
            _ => None,
        }
    }

    /// Whether no byte that it took can still be lost.
    pub fn is_drained(&self) -> bool {
        self.end.is_some() || !matches!(&self.phase, Phase::Open(s) if !s.sender.is_drained())
    }

    pub fn owes_report(&self) -> bool {
        self.end.is_none() && matches!(&self.phase, Phase::Open(stream) if stream.owes_report())
    }

    fn try_due(&self) -> Nanos {
        match &self.phase {
            Phase::Calling | Phase::Confirming => self.liveness.deadline(true, FIRST_TIMEOUT),
            Phase::Answering(until) => *until,
            Phase::Open(stream) => {
                self.liveness.deadline(!stream.sender.is_drained(), stream.sender.timeout())
            }
        }
    }

    pub fn deadline(&self) -> Nanos {
        match &self.phase {
            Phase::Open(stream) => self.try_due().min(stream.deadline().unwrap_or(Nanos::MAX)),
            _ => self.try_due(),
        }
    }

    /// Sends what this phase waits for an answer to.
    pub fn ask(&mut self, io: &mut Io<'_>, config: &Config) {
        let (ours, theirs) = (self.ours.handle, self.theirs.handle);
        match &mut self.phase {
            Phase::Calling => {
                io.send(self.route, kind::HELLO, ours, [self.ours.as_bytes(), &config.address]);
            }
            Phase::Confirming => {
                let sender = [ours.as_bytes(), &config.address].concat();
                io.send(self.route, kind::CONFIRM, theirs, [&self.proof, &sender]);
            }
            Phase::Answering(_) => {
                io.send(self.route, kind::WELCOME, theirs, [self.ours.as_bytes(), &[]]);
            }
            Phase::Open(stream) => stream.probe(io, &config.address),
        }
    }

    /// Does what is due.
    pub fn advance(&mut self, io: &mut Io<'_>, config: &Config) {
        if let Some(stream) = self.stream() {
            stream.advance(io);
        }
        if io.now < self.try_due() {
            return;
        }
        if let Phase::Answering(_) = self.phase {
            self.end = Some(Errno::ETIMEDOUT.into());
            return;
        }
        let advice = self.liveness.overdue(io.now);
        if advice == Advice::Retry {
            return self.ask(io, config);
        }
        let peer = config.addressing.display(&self.peer);
        let (errno, trouble) = match self.phase {
            Phase::Open(_) => (Errno::ETIMEDOUT, format!("{peer} has stopped answering")),
            _ => (Errno::EHOSTUNREACH, format!("no Weft endpoint answers at {peer}")),
        };
        if advice == Advice::GiveUp {
            self.end = Some(errno.because(format!("{trouble}, and FI_PEER_TIMEOUT has passed")));
        } else {
            tracing::warn!("{trouble}; still trying");
            self.ask(io, config);
        }
    }

    /// Tells the peer that the link is gone. If this is lost, its next probe is answered so.
    pub fn send_reset(&self, io: &mut Io<'_>) {
        if let Phase::Open(_) | Phase::Confirming = self.phase {
            let own = self.ours.handle.as_bytes();
            io.send(self.route, kind::RESET, self.theirs.handle, [own, &[]]);
        }
    }
}
