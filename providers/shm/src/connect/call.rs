//! An outgoing connection, until the callee's hello has come.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use weft_api::{Errno, Error, Result};
use weft_connect::{Redial, Refusal, SHORTAGE_PAUSE, Timer, is_hangup, is_shortage};

use super::identity::Identity;
use crate::channel::{Channel, SEGMENT_LEN, Side};
use crate::endpoint_segment::EndpointSegment;
use crate::link::{Link, Peer};
use crate::name::Name;
use crate::poller::{Poller, Source};
use crate::regions::{Pass, PeerRegions};
use crate::segment::Segment;
use crate::socket::Socket;

const ABSENT: &str = "no Weft endpoint on this host and in this network namespace or FI_SHM_DIR \
                      has that name, and libfabric's shm is not compatible";

/// A connection on which our hello has been sent.
struct Attempt {
    socket: Socket,
    rings: Arc<Segment>,
    /// The callee may copy as soon as it has our hello.
    pass: Pass,
}

/// Its methods return an error only when the call has failed for good.
pub struct Call {
    link: usize,
    callee: Name,
    attempt: Option<Attempt>,
    redial: Redial,
    /// When to read again a hello that found no descriptors or memory.
    reread: Timer,
    /// What the last step lacked, until that has been reported.
    shortage: Option<Error>,
}

impl Call {
    pub fn new(link: usize, callee: Name, me: &Identity, now: Instant) -> Self {
        let redial = Redial::new(me.policy(), now);
        Self { link, callee, attempt: None, redial, reread: Timer::default(), shortage: None }
    }

    /// Whether an attempt is under way.
    pub fn is_under_way(&self) -> bool {
        self.attempt.is_some()
    }

    /// Whether it waits between attempts because the last one found no descriptors or memory.
    pub fn lacks_resources(&self) -> bool {
        self.redial.setback().is_some_and(is_shortage)
    }

    pub fn take_shortage(&mut self) -> Option<Error> {
        self.shortage.take()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.redial.deadline().into_iter().chain(self.reread.deadline()).min()
    }

    /// Makes an attempt.
    pub fn dial(&mut self, now: Instant, me: &Identity, poller: &Poller) -> Result<()> {
        match self.greet(me, poller) {
            Ok(attempt) => self.attempt = Some(attempt),
            Err(error) => self.attempt_failed(error, now, me)?,
        }
        Ok(())
    }

    /// Gives the link, if the callee's hello has come.
    pub fn advance(
        &mut self,
        now: Instant,
        me: &Identity,
        poller: &Poller,
    ) -> Result<Option<Link>> {
        let Some(attempt) = self.attempt.take() else { return Ok(None) };
        match attempt.read_hello(self.link, me, poller) {
            Ok(Some((peer, channel, regions))) => {
                return Ok(Some(Link::new(peer, channel, regions, attempt.pass, attempt.socket)));
            }
            Ok(None) => self.attempt = Some(attempt),
            // The callee has opened the link and may have written to it, so the attempt stays.
            Err(error) if is_shortage(&error) => {
                (self.attempt, self.shortage) = (Some(attempt), Some(error));
                self.reread.expire_by(now + SHORTAGE_PAUSE);
            }
            Err(error) => {
                poller.forget(&attempt.socket);
                self.attempt_failed(error, now, me)?;
            }
        }
        Ok(None)
    }

    /// Warns, gives up or tries again, as is due.
    pub fn tick(&mut self, now: Instant, me: &Identity, poller: &Poller) -> Result<Option<Link>> {
        self.reread.take_expired(now);
        // An answer may also have come while this process was stopped.
        let link = self.advance(now, me, poller)?;
        if link.is_none() && self.redial.review(&self.callee, now)? {
            self.dial(now, me, poller)?;
        }
        Ok(link)
    }

    /// Ends the call, and gives the callee's name.
    pub fn finish(self, poller: &Poller) -> Name {
        self.attempt.inspect(|attempt| poller.forget(&attempt.socket));
        self.callee
    }

    fn greet(&self, me: &Identity, poller: &Poller) -> Result<Attempt> {
        poller.prepare_waker()?;
        let socket = me.namespace().connect(&self.callee)?;
        let socket = socket.ok_or_else(|| Errno::ECONNREFUSED.because(ABSENT))?;
        let process = socket.identify()?;
        let (rings, file) = Segment::create(SEGMENT_LEN)?;
        let [_, theirs] = Side::Caller.slots(&rings);
        let pass = me.host().admit(self.link, theirs, process);
        poller.watch_handshake(Source::Link(self.link), &socket)?;
        me.send_hello(&socket, self.link, Some(file.as_fd()))
            .inspect_err(|_| poller.forget(&socket))?;
        Ok(Attempt { socket, rings, pass })
    }

    fn attempt_failed(&mut self, mut error: Error, now: Instant, me: &Identity) -> Result<()> {
        if is_shortage(&error) {
            self.shortage = Some(error.clone());
        } else if is_hangup(&error) {
            // Only Weft listens at these names, so hang-ups are no sign of another protocol.
            error = Errno::ECONNREFUSED.because("it hung up unanswered");
        } else if error.errno() != Errno::ECONNREFUSED {
            return Err(me.policy().give_up(&self.callee, error));
        }
        self.redial.attempt_failed(&self.callee, error, now)
    }

    pub fn setback(&self) -> Option<&Error> {
        self.redial.setback()
    }
}

impl Attempt {
    /// After an error the hello is still in the socket.
    fn read_hello(
        &self,
        link: usize,
        me: &Identity,
        poller: &Poller,
    ) -> Result<Option<(Peer, Channel, Box<PeerRegions>)>> {
        let Some((peer, files)) = me.peek_hello(&self.socket)? else { return Ok(None) };
        let [segment, table] = &files[..] else { return Err(Refusal::Malformed.into()) };
        let segment = EndpointSegment::map_peer(segment.as_fd())?;
        let [ours, _] = Side::Caller.slots(&self.rings);
        let regions =
            PeerRegions::map((&peer, &segment, table.as_fd()), ours, me.host().regions())?;
        poller.watch_link(link, &self.socket)?;
        self.socket.discard();
        Ok(Some((peer, Channel::new(link, Side::Caller, &self.rings, segment), regions)))
    }
}
