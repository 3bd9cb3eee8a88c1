//! The listener, and the callers whose hello has yet to be read.
//!
//! The listener signals only new callers. So whenever some are left in its backlog, or a hello finds
//! no descriptors or memory, a timer is set to try again.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;
use weft_api::{Errno, Error, Result};
use weft_connect::{
    Admission, Provider, Refusal, RefusalLog, SHORTAGE_PAUSE, Shortage, Timer, handshake_timed_out,
    is_shortage,
};

use super::identity::Identity;
use super::listener::Listener;
use crate::channel::{Channel, SEGMENT_LEN, Side};
use crate::endpoint_segment::EndpointSegment;
use crate::link::{Link, Peer};
use crate::links::Links;
use crate::name::Name;
use crate::poller::{Poller, Source};
use crate::regions::{Pass, PeerRegions};
use crate::segment::Segment;
use crate::socket::Socket;

/// Bounds the time for which a flood of callers holds the worker's lock.
const ACCEPTS_PER_TURN: usize = 256;

/// A caller whose hello is in order, and that waits for ours.
pub struct Accepted {
    caller: Caller,
    socket: Socket,
}

/// What a caller's hello has brought.
struct Caller {
    peer: Peer,
    segment: EndpointSegment,
    regions: Box<PeerRegions>,
    rings: Arc<Segment>,
}

impl Accepted {
    pub fn name(&self) -> &Name {
        &self.caller.peer.name
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Sends our hello, with which the caller may copy. After an error, that can be tried again.
    pub fn welcome(&self, link: usize, me: &Identity, poller: &Poller) -> Result<Pass> {
        let [_, theirs] = Side::Callee.slots(&self.caller.rings);
        let pass = me.host().admit(link, theirs, self.caller.peer.process);
        poller.watch_link(link, &self.socket)?;
        me.send_hello(&self.socket, link, None)
            .inspect_err(|_| poller.forget_wakeups(&self.socket))?;
        Ok(pass)
    }

    pub fn into_link(self, link: usize, pass: Pass) -> Link {
        let Caller { peer, segment, regions, rings } = self.caller;
        Link::new(
            peer,
            Channel::new(link, Side::Callee, &rings, segment),
            regions,
            pass,
            self.socket,
        )
    }
}

pub struct Acceptor {
    listener: Listener,
    half_open: Slab<Socket>,
    admission: Admission<usize>,
    /// When to go on, while it is paused.
    resume: Timer,
    shortage: Shortage,
    refusals: RefusalLog,
    accepted: Vec<Accepted>,
    /// Without this, callers stay in the backlog.
    admits: bool,
}

impl Acceptor {
    pub fn listen(me: &Identity, poller: &Poller) -> Result<Self> {
        let listener = Listener::open(me.namespace(), me.name())?;
        poller.watch_handshake(Source::Listener, &listener)?;
        Ok(Self {
            listener,
            half_open: Slab::new(),
            admission: Admission::default(),
            resume: Timer::default(),
            shortage: Shortage::new(Provider::Shm),
            refusals: RefusalLog::new(Provider::Shm),
            accepted: Vec::new(),
            admits: true,
        })
    }

    pub fn admits(&self) -> bool {
        self.admits
    }

    /// Stops taking callers.
    pub fn stop(&mut self) {
        self.admits = false;
    }

    /// Goes on taking callers, at the next tick.
    pub fn restart(&mut self, now: Instant) {
        self.admits = true;
        self.resume.expire_by(now);
    }

    pub fn has_half_open(&self) -> bool {
        !self.half_open.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.admission.deadline().into_iter().chain(self.resume.deadline()).min()
    }

    /// The callers whose hello has been read since the last time.
    pub fn take_accepted(&mut self) -> Vec<Accepted> {
        std::mem::take(&mut self.accepted)
    }

    /// Takes callers from the backlog, unless it is paused.
    pub fn accept(&mut self, now: Instant, me: &Identity, links: &Links, poller: &Poller) {
        if !self.admits {
            return;
        }
        // With no link to be had, callers would only pile up with their descriptors and mappings.
        if let Err(error) = links.check_room() {
            return self.pause_for(&error, now);
        }
        for _ in 0..ACCEPTS_PER_TURN {
            if self.resume.deadline().is_some() || !self.admission.has_room() {
                return self.pause(now);
            }
            match self.listener.accept() {
                Ok(Some(socket)) => self.admit(socket, now, me, poller),
                Ok(None) => return self.shortage.passed(),
                Err(error) => return self.pause_for(&error, now),
            }
        }
        self.resume.expire_by(now);
    }

    /// Leaves callers in the backlog for a while.
    fn pause(&mut self, now: Instant) {
        self.resume.expire_by(now + SHORTAGE_PAUSE);
    }

    /// Reads a half-open caller's hello, if it has come.
    pub fn advance(&mut self, index: usize, now: Instant, me: &Identity, poller: &Poller) {
        let Some(socket) = self.half_open.get(index) else { return };
        match read_hello(socket, me) {
            Ok(None) => {}
            Ok(Some(caller)) => {
                self.admission.leave(&index);
                self.accepted.push(Accepted { caller, socket: self.half_open.remove(index) });
            }
            Err(error) if is_shortage(&error) => self.pause_for(&error, now),
            Err(error) => {
                if matches!(error.errno(), Errno::EPROTO | Errno::EKEYREJECTED) {
                    me.send_refusal(socket);
                }
                self.admission.leave(&index);
                self.drop_caller(index, &error, me, poller);
            }
        }
    }

    /// Drops the callers whose time is up, and ends a pause that is over.
    pub fn tick(&mut self, now: Instant, me: &Identity, links: &Links, poller: &Poller) {
        for index in self.admission.take_expired(now) {
            self.drop_caller(index, &handshake_timed_out(), me, poller);
        }
        if self.resume.take_expired(now) {
            let half_open: Vec<_> = self.half_open.iter().map(|(index, _)| index).collect();
            half_open.into_iter().for_each(|index| self.advance(index, now, me, poller));
            self.accept(now, me, links, poller);
        }
    }

    fn admit(&mut self, socket: Socket, now: Instant, me: &Identity, poller: &Poller) {
        let index = self.half_open.vacant_key();
        let watched = socket
            .identify()
            .and_then(|_| poller.watch_handshake(Source::HalfOpen(index), &socket));
        self.half_open.insert(socket);
        match watched {
            Ok(()) => {
                self.admission.enter(index, now);
                self.advance(index, now, me, poller);
            }
            Err(error) => self.drop_caller(index, &error, me, poller),
        }
    }

    fn pause_for(&mut self, shortage: &Error, now: Instant) {
        self.shortage.report(shortage);
        self.pause(now);
    }

    fn drop_caller(&mut self, index: usize, cause: &Error, me: &Identity, poller: &Poller) {
        poller.forget(&self.half_open.remove(index));
        self.refusals.record(format_args!("a caller of {}", me.name()), cause);
    }
}

/// After an error the hello is still in the socket.
fn read_hello(socket: &Socket, me: &Identity) -> Result<Option<Caller>> {
    let Some((peer, files)) = me.peek_hello(socket)? else { return Ok(None) };
    let [segment, table, rings] = &files[..] else { return Err(Refusal::Malformed.into()) };
    let segment = EndpointSegment::map_peer(segment.as_fd())?;
    let rings = Segment::map_peer(rings.as_fd(), SEGMENT_LEN)?;
    let [ours, _] = Side::Callee.slots(&rings);
    let regions = PeerRegions::map((&peer, &segment, table.as_fd()), ours, me.host().regions())?;
    // Unread files count against the user's limit of descriptors in flight, which our answer needs.
    socket.discard();
    Ok(Some(Caller { peer, segment, regions, rings }))
}
