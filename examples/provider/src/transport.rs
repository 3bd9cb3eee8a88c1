//! One listening socket for each endpoint, and one connected socket for each link.

use std::io::{ErrorKind::WouldBlock, IoSlice};
use std::mem::{MaybeUninit, take};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno as OsError, read};
use rustix::net::{SendFlags, sockopt::socket_peercred};
use rustix::rand::{GetRandomFlags, getrandom};
use socket2::{Domain, SockAddr, SockRef, Socket, Type};
use weft::provider::{Addressing, CloseOnFork, LinkId, Redial};
use weft::provider::{Sink, Transport, WIRE_VERSION, Written};
use weft::raw::{Address, Errno, Error, Result};

use crate::ADDRESSING;

/// Each side of a link first sends these bytes, and then its own address.
const GREETING: [u8; 8] = (u64::from_be_bytes(*b"unix/1\0\0") | WIRE_VERSION as u64).to_be_bytes();

/// Stands in an epoll set for anything but a link.
const NO_LINK: LinkId = LinkId(u32::MAX);

pub struct Sockets {
    address: Address,
    listener: CloseOnFork,
    /// What the listener is watched for.
    interest: EventFlags,
    /// When to accept again, after running out of descriptors.
    deaf_until: Option<Instant>,
    /// A forked child that kept these open would hide this process's death.
    links: slab::Slab<CloseOnFork>,
    /// Links to peers that do not listen yet, with those peers' names.
    dialing: Vec<(LinkId, String, Redial)>,
    /// Links that the engine has closed, and has yet to hear the end of.
    closing: Vec<LinkId>,
    /// Watches the listener, and the links whose greeting has not come.
    setup: OwnedFd,
    /// Watches `setup`, and the links that have opened.
    traffic: OwnedFd,
    scratch: Box<[u8]>,
}

/// A name in the abstract namespace, which leaves no file behind.
fn name(address: &[u8]) -> String {
    address.iter().fold("weft-unix-".to_owned(), |name, byte| format!("{name}{byte:02x}"))
}

fn data(link: LinkId) -> EventData {
    EventData::new_u64(link.0.into())
}

/// A member of an epoll set that is ready. Members take turns.
fn ready(set: &OwnedFd) -> Option<(LinkId, EventFlags)> {
    let mut room = [MaybeUninit::uninit()];
    let event = *epoll::wait(set, &mut room, Some(&Default::default())).ok()?.0.first()?;
    Some((LinkId(event.data.u64() as u32), event.flags))
}

impl Sockets {
    pub fn open(chosen: Option<Address>) -> Result<Self> {
        let mut random = [0; ADDRESSING.len];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let address = ADDRESSING.canonical(chosen.as_deref().unwrap_or(&random))?;
        let listener = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        listener.bind(&SockAddr::unix(format!("\0{}", name(&address)))?)?;
        listener.listen(i32::MAX)?;
        let setup = epoll::create(CreateFlags::CLOEXEC)?;
        let traffic = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&setup, &listener, data(NO_LINK), EventFlags::IN)?;
        epoll::add(&traffic, &setup, data(NO_LINK), EventFlags::IN)?;
        let listener = OwnedFd::from(listener).into();
        let (deaf_until, links, dialing, closing) = Default::default();
        let (interest, scratch) = (EventFlags::IN, vec![0; 64 << 10].into());
        Ok(Self {
            address,
            listener,
            interest,
            deaf_until,
            links,
            dialing,
            closing,
            setup,
            traffic,
            scratch,
        })
    }

    /// Returns whether the link has connected. If not, `redial` says when to try again.
    fn dial(&self, link: LinkId, peer: &str, redial: &mut Redial) -> Result<bool> {
        let socket = SockRef::from(&self.links[link.0 as usize]);
        match socket.connect(&SockAddr::unix(format!("\0{peer}"))?) {
            Ok(()) => self.greet(link).map(|()| true),
            Err(error) => redial.set_back(error.into(), Instant::now()).map(|()| false),
        }
    }

    fn greet(&self, link: LinkId) -> Result<()> {
        let socket = &self.links[link.0 as usize];
        if socket_peercred(socket)?.uid != rustix::process::geteuid() {
            return Err(Errno::EACCES.because("the peer belongs to another user"));
        }
        rustix::io::ioctl_fionbio(socket, true)?;
        // The socket is empty, so this is sent, and later received, in one piece.
        rustix::net::send(socket, &[&GREETING, &self.address[..]].concat(), SendFlags::NOSIGNAL)?;
        Ok(epoll::add(&self.setup, socket, data(link), EventFlags::IN)?)
    }

    fn hear_greeting(&self, link: LinkId, sink: &mut dyn Sink) -> Result<()> {
        let socket = &self.links[link.0 as usize];
        let mut heard = [0; GREETING.len() + ADDRESSING.len];
        (read(socket, &mut heard) == Ok(heard.len())).then_some(()).ok_or(Errno::ECONNRESET)?;
        let stranger = || Errno::EPROTO.because("the peer speaks another version");
        let peer = heard.strip_prefix(&GREETING).ok_or_else(stranger)?;
        epoll::delete(&self.setup, socket)?;
        epoll::add(&self.traffic, socket, data(link), EventFlags::IN)?;
        sink.opened(link, peer, &[]);
        Ok(())
    }

    fn take_call(&mut self, now: Instant) {
        match SockRef::from(&self.listener).accept() {
            Ok((socket, _)) => {
                let link = LinkId(self.links.insert(OwnedFd::from(socket).into()) as u32);
                // A peer that is turned away sees its socket close.
                self.greet(link).unwrap_or_else(|_| drop(self.links.remove(link.0 as usize)));
            }
            Err(error) if error.kind() == WouldBlock => {}
            Err(error) => {
                tracing::warn!("a peer has to wait: {}", Error::from(error));
                let _ = epoll::delete(&self.setup, &self.listener);
                self.deaf_until = Some(now + Duration::from_secs(1));
            }
        }
    }

    fn end(&mut self, link: LinkId, cause: Error, sink: &mut dyn Sink) {
        let socket = self.links.remove(link.0 as usize);
        // Closing it is not enough while a child that is just being forked holds a copy.
        let _ = epoll::delete(&self.setup, &socket).or(epoll::delete(&self.traffic, &socket));
        self.dialing.retain(|dial| dial.0 != link);
        sink.closed(link, cause);
    }
}

impl Transport for Sockets {
    fn address(&self) -> Address {
        self.address.clone()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        let link = LinkId(self.links.insert(OwnedFd::from(socket).into()) as u32);
        let mut redial = Redial::start(Instant::now());
        let outcome = self.dial(link, &name(peer), &mut redial);
        if !outcome.inspect_err(|_| drop(self.links.remove(link.0 as usize)))? {
            self.dialing.push((link, name(peer), redial));
        }
        Ok(link)
    }

    /// Callers wait in the listener's backlog.
    fn admit_callers(&mut self, admits: bool) {
        self.interest = if admits { EventFlags::IN } else { EventFlags::empty() };
        let _ = epoll::modify(&self.setup, &self.listener, data(NO_LINK), self.interest);
    }

    fn close(&mut self, link: LinkId) {
        self.closing.extend((!self.closing.contains(&link)).then_some(link));
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], _more: bool) -> Written {
        let (socket, flags) = (&self.links[link.0 as usize], SendFlags::NOSIGNAL.bits() as i32);
        // A socket that has broken takes nothing, and says so when it is next read.
        let parts = [head, body].map(IoSlice::new);
        let taken = SockRef::from(socket).send_vectored_with_flags(&parts, flags).unwrap_or(0);
        if taken < head.len() + body.len() {
            let _ =
                epoll::modify(&self.traffic, socket, data(link), EventFlags::IN | EventFlags::OUT);
        }
        Written { taken, held: false }
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        if self.deadline().is_some() {
            self.upkeep(Instant::now(), sink);
        }
        let Some((link, events)) = ready(&self.traffic) else { return };
        let Some(socket) = self.links.get(link.0 as usize) else {
            return self.upkeep(Instant::now(), sink);
        };
        if events.contains(EventFlags::OUT) {
            let _ = epoll::modify(&self.traffic, socket, data(link), EventFlags::IN);
        }
        let room = &mut self.scratch[..];
        let outcome = match sink.landing(link) {
            // The rest of a long message goes straight to its buffer.
            Some(place) => read(socket, place).inspect(|&len| sink.landed(link, len)),
            None => read(socket, &mut *room).inspect(|&len| sink.receive(link, &room[..len])),
        };
        match outcome {
            Ok(0) => self.end(link, Errno::ECONNRESET.into(), sink),
            Err(error) if error != OsError::AGAIN => self.end(link, error.into(), sink),
            _ => {}
        }
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        for link in take(&mut self.closing) {
            self.end(link, Errno::ESHUTDOWN.into(), sink);
        }
        for (link, peer, mut redial) in take(&mut self.dialing) {
            let due = redial.review(&peer, now);
            match due.and_then(|due| Ok(due && self.dial(link, &peer, &mut redial)?)) {
                Ok(connected) => self.dialing.extend((!connected).then_some((link, peer, redial))),
                Err(cause) => self.end(link, cause, sink),
            }
        }
        if self.deaf_until.take_if(|until| *until <= now).is_some() {
            let _ = epoll::add(&self.setup, &self.listener, data(NO_LINK), self.interest);
        }
        match ready(&self.setup) {
            Some((NO_LINK, _)) => self.take_call(now),
            Some((link, _)) => {
                self.hear_greeting(link, sink).unwrap_or_else(|e| self.end(link, e, sink))
            }
            None => {}
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let closing = (!self.closing.is_empty()).then(Instant::now);
        let dials = self.dialing.iter().filter_map(|dial| dial.2.deadline());
        dials.chain(closing).chain(self.deaf_until).min()
    }

    /// What a Unix socket has taken is already in its peer's queue, and outlives this process. A
    /// transport that kept bytes in the process would have to call [`Sink::unconfirmed`].
    fn drained(&self) -> bool {
        true
    }

    fn arm(&mut self) -> bool {
        self.closing.is_empty()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.traffic.as_fd()
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.setup.as_fd())
    }
}
