//! Opening links: calling a peer until it answers, and answering callers.
//!
//! A step that fails for want of descriptors or memory changes nothing, and is tried again.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_api::{Errno, Error, Result};
use weft_transport::{LinkId, Sink};

use super::attention::Heat;
use super::{Link, SharedMemory, Slot};
use crate::channel::{Channel, SEGMENT_LEN, Side};
use crate::doorbell::LINK_LIMIT;
use crate::hello::{Hello, Job};
use crate::home::Home;
use crate::name::Name;
use crate::segment::Segment;
use crate::socket::Socket;

const FIRST_RETRY: Duration = Duration::from_millis(4);
const LAST_RETRY: Duration = Duration::from_millis(128);
/// How long a caller may stay silent. A real one calls again.
const SILENCE: Duration = Duration::from_secs(10);
/// How long a caller waits for our own call to it.
const RIGHT_OF_WAY: Duration = Duration::from_millis(100);
/// So that a flood of callers cannot hold the domain's lock.
const CALLERS_AT_ONCE: usize = 256;

pub struct Handshake {
    /// Whom we call, or `None` if the peer has called.
    callee: Option<Name>,
    socket: Option<Socket>,
    /// The link's segment, once a caller has sent it.
    rings: Option<Arc<Segment>>,
    started: Instant,
    warned: bool,
}

impl Handshake {
    fn start(callee: Option<Name>, socket: Option<Socket>) -> Slot {
        let started = Instant::now();
        Slot::Starting(Box::new(Self { callee, socket, rings: None, started, warned: false }))
    }
}

/// When to go over the handshakes again.
#[derive(Default)]
pub struct Retries {
    due: Option<Instant>,
    pause: Duration,
    /// How many hellos are expected any moment.
    prompt_hellos: usize,
    /// Whether a shortage has been reported, and has not passed.
    short: bool,
    /// Whether callers may wait in the listener's backlog, which signals only new ones.
    callers_wait: bool,
    refusals: u64,
}

/// Of two endpoints that call each other at once, the one with the lower name answers only when
/// its own call is through. That link then opens first at both ends, and carries both directions.
pub struct Crossing {
    call: usize,
    waiting: Option<usize>,
}

impl Retries {
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn awaits_hello(&self) -> bool {
        self.prompt_hellos > 0
    }

    fn soon(&mut self) {
        let soon = Instant::now() + FIRST_RETRY;
        self.due = Some(self.due.map_or(soon, |due| due.min(soon)));
        self.pause = FIRST_RETRY;
    }

    fn note_shortage(&mut self, name: &Name, cause: &Error) {
        if !std::mem::replace(&mut self.short, true) {
            tracing::warn!("{name} can open no more links until this passes: {cause}");
        }
        self.due.get_or_insert_with(|| Instant::now() + LAST_RETRY);
    }
}

fn is_shortage(error: &Error) -> bool {
    use libc::{EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC, ETOOMANYREFS};
    matches!(error.errno().raw(), EMFILE | ENFILE | ENOBUFS | ENOMEM | ENOSPC | ETOOMANYREFS)
}

fn is_departure(error: &Error) -> bool {
    matches!(error.errno().raw(), libc::ECONNRESET | libc::EPIPE)
}

impl SharedMemory {
    fn check_room(&self) -> Result<()> {
        if self.links.len() == LINK_LIMIT {
            return Err(
                Errno::ENOSPC.because(format!("an endpoint has at most {LINK_LIMIT} links"))
            );
        }
        Ok(())
    }

    fn handshake(&mut self, id: usize) -> Option<&mut Handshake> {
        match self.links.get_mut(id) {
            Some(Slot::Starting(handshake)) => Some(handshake),
            _ => None,
        }
    }

    pub(super) fn call(&mut self, callee: Name) -> Result<usize> {
        self.check_room()?;
        if self.name < callee {
            let call = self.links.vacant_key();
            self.crossings.insert(callee.clone(), Crossing { call, waiting: None });
        }
        let id = self.links.insert(Handshake::start(Some(callee), None));
        self.retries.soon();
        self.retries.prompt_hellos += 1;
        if let Err(error) = self.dial(id) {
            self.setback(id, error);
        }
        Ok(id)
    }

    /// Connects and sends our hello, if the callee is there.
    fn dial(&mut self, id: usize) -> Result<()> {
        let Some(Slot::Starting(handshake)) = self.links.get_mut(id) else { return Ok(()) };
        let (Some(callee), None) = (&handshake.callee, &handshake.socket) else { return Ok(()) };
        let Some(socket) = self.venue.call(callee)? else { return Ok(()) };
        socket.identify()?;
        let (rings, file) = Segment::create(SEGMENT_LEN)?;
        self.sockets.await_hello(id, &socket)?;
        let hello = Hello { bell: id, name: self.name.clone(), job: self.job };
        socket.send(&hello.encode(), &[self.home_file.as_fd(), file.as_fd()])?;
        (handshake.socket, handshake.rings) = (Some(socket), Some(rings));
        Ok(())
    }

    pub(super) fn accept_callers(&mut self, sink: &mut dyn Sink) {
        self.retries.callers_wait = true;
        for _ in 0..CALLERS_AT_ONCE {
            let socket = match self.check_room().and_then(|()| self.listener.accept()) {
                Ok(Some(socket)) => socket,
                Ok(None) => return self.retries.callers_wait = false,
                Err(error) => return self.retries.note_shortage(&self.name, &error),
            };
            let id = self.links.vacant_key();
            let admitted = socket.identify().and_then(|_| self.sockets.await_hello(id, &socket));
            self.links.insert(Handshake::start(None, Some(socket)));
            match admitted {
                Ok(()) => self.advance(id, sink),
                Err(error) => self.fail(id, error),
            }
            if self.handshake(id).is_some() {
                self.retries.soon();
                self.retries.prompt_hellos += 1;
            }
        }
        self.retries.soon();
    }

    /// Opens the link if the peer's hello has come.
    pub(super) fn advance(&mut self, id: usize, sink: &mut dyn Sink) {
        match self.read_hello(id) {
            Ok(None) => {}
            Ok(Some(link)) => {
                sink.opened(LinkId(id as u32), &link.peer.address(), &[]);
                let crossing = self.crossings.remove(&link.peer);
                self.links[id] = Slot::Open(link);
                self.retries.short = false;
                self.retries.prompt_hellos = self.retries.prompt_hellos.saturating_sub(1);
                // The callee may have rung before we knew the link as open.
                if self.home.doorbell.ring(id) {
                    self.sockets.nudge();
                }
                if let Some(caller) = crossing.and_then(|crossing| crossing.waiting) {
                    self.advance(caller, sink);
                }
            }
            Err(error) => self.setback(id, error),
        }
    }

    fn read_hello(&mut self, id: usize) -> Result<Option<Link>> {
        let Some(Slot::Starting(handshake)) = self.links.get(id) else { return Ok(None) };
        let Some(socket) = &handshake.socket else { return Ok(None) };
        let Some(letter) = socket.peek()? else { return Ok(None) };
        let ours = |job| Hello { bell: id, name: self.name.clone(), job }.encode();
        let theirs = Hello::decode(&letter.message).and_then(|theirs| {
            let stranger = || Errno::EACCES.because("it does not hold the same key");
            if theirs.job == self.job { Ok(theirs) } else { Err(stranger()) }
        });
        let theirs = theirs.inspect_err(|_| {
            // The answer shows a caller why. Closing with unread input would hide it.
            socket.discard();
            let _ = socket.send(&ours(Job::REFUSING), &[]);
        })?;
        if handshake.callee.is_none()
            && handshake.started.elapsed() < RIGHT_OF_WAY
            && let Some(crossing) = self.crossings.get_mut(&theirs.name)
            && matches!(self.links.get(crossing.call), Some(Slot::Starting(call)) if call.socket.is_some())
        {
            crossing.waiting = Some(id);
            return Ok(None);
        }
        let (side, home, rings) = match (&handshake.rings, &letter.files[..]) {
            (Some(rings), [home]) => (Side::Caller, home, rings.clone()),
            (None, [home, rings]) => {
                (Side::Callee, home, Segment::adopt(rings.as_fd(), SEGMENT_LEN)?)
            }
            _ => return Err(Errno::EPROTO.because("its greeting lacks its shared memory")),
        };
        let channel = Channel::new(id, side, &rings, Home::adopt(home.as_fd())?);
        let owner = socket.identify()?;
        let process = Some(owner).filter(|&process| self.uses_cma && process != 0);
        self.sockets.await_wakeups(id, socket)?;
        if side == Side::Callee {
            let sent = socket.send(&ours(self.job), &[self.home_file.as_fd()]);
            sent.inspect_err(|_| self.sockets.ignore_wakeups(socket))?;
        }
        socket.discard();
        Ok(self.handshake(id).and_then(|handshake| handshake.socket.take()).map(|socket| Link {
            channel,
            heat: Heat::default(),
            bell: theirs.bell,
            blocked_at: None,
            listed: false,
            end: None,
            process,
            owner,
            peer: theirs.name,
            socket,
        }))
    }

    fn setback(&mut self, id: usize, error: Error) {
        let Some(Slot::Starting(handshake)) = self.links.get_mut(id) else { return };
        if is_shortage(&error) {
            self.retries.note_shortage(&self.name, &error);
        } else if is_departure(&error) && handshake.callee.is_some() {
            // Its successor may answer.
            handshake.rings = None;
            handshake.socket.take().inspect(|socket| self.sockets.ignore(socket));
        } else {
            self.fail(id, error);
        }
    }

    /// Gives a handshake up. The engine hears of it only if it asked for the link.
    pub(super) fn fail(&mut self, id: usize, cause: Error) {
        let Some(Slot::Starting(handshake)) = self.links.get_mut(id) else { return };
        handshake.socket.take().inspect(|socket| self.sockets.ignore(socket));
        let is_refusal = matches!(cause.errno(), Errno::EACCES | Errno::EPROTO);
        let Some(callee) = handshake.callee.take() else {
            self.retries.refusals += u64::from(is_refusal);
            if is_refusal && self.retries.refusals.is_power_of_two() {
                let count = self.retries.refusals;
                tracing::warn!("{} refused a peer ({count} so far): {cause}", self.name);
            }
            self.links.remove(id);
            return;
        };
        self.crossings.remove(&callee);
        let cause = cause.during(format_args!("cannot reach {callee}"));
        if is_refusal {
            tracing::warn!("{cause}");
        }
        self.links[id] = Slot::Failed(cause);
        self.ended.push(id);
        self.request_chores();
    }

    /// Goes over the handshakes, if that is due.
    pub(super) fn retry(&mut self, now: Instant, sink: &mut dyn Sink) {
        if self.retries.due.take_if(|due| *due <= now).is_none() {
            return;
        }
        self.retries.prompt_hellos = 0;
        if self.retries.callers_wait {
            self.accept_callers(sink);
        }
        let starting = self.links.iter().filter(|(_, slot)| matches!(slot, Slot::Starting(_)));
        let starting: Vec<usize> = starting.map(|(id, _)| id).collect();
        for &id in &starting {
            match self.dial(id) {
                Ok(()) => self.advance(id, sink),
                Err(error) => self.setback(id, error),
            }
            self.check_patience(id, now);
        }
        if starting.into_iter().any(|id| self.handshake(id).is_some()) {
            self.retries.pause = (2 * self.retries.pause).clamp(FIRST_RETRY, LAST_RETRY);
            self.retries.due = Some(now + self.retries.pause);
        }
    }

    fn check_patience(&mut self, id: usize, now: Instant) {
        let patience = self.patience;
        let Some(handshake) = self.handshake(id) else { return };
        let waited = now - handshake.started;
        let Some(callee) = &handshake.callee else {
            if waited >= SILENCE {
                self.fail(id, Errno::ETIMEDOUT.into());
            }
            return;
        };
        let symptom = match handshake.socket {
            Some(_) => "it does not answer",
            None => {
                "no Weft endpoint on this host and in this network namespace or FI_SHM_DIR has that \
                 name, and libfabric's shm is not compatible"
            }
        };
        if patience.is_exhausted_by(waited) {
            self.fail(id, patience.verdict(symptom));
        } else if waited >= patience.warning_after() && !handshake.warned {
            tracing::warn!("still trying to reach {callee}: {symptom}");
            handshake.warned = true;
        }
    }
}
