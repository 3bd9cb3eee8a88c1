//! One endpoint's links, and the path that bytes take through them.

mod attention;
mod chores;
mod device;
mod handshake;
mod sockets;

use std::collections::HashMap;
use std::hint::cold_path;
use std::mem;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Instant;

use slab::Slab;
use weft_api::{Address, Errno, Error, Placement, Result, Segment};
use weft_connect::PeerTimeout;
use weft_transport::{CellTransport, GRANT_LIMIT, LinkId, Sink, Ticket, Transport, Written};
use zerocopy::IntoBytes;

use self::attention::{Attention, Heat};
use self::device::DeviceCopies;
use self::handshake::{Crossing, Handshake, Retries};
use self::sockets::Sockets;
use crate::channel::Channel;
use crate::direct::{self, Grant, Offers};
use crate::hello::Job;
use crate::home::Home;
use crate::listener::{Listener, Venue};
use crate::name::Name;
use crate::pacing::Pacing;
use crate::pool::Pool;
use crate::settings;
use crate::socket::Socket;

pub struct SharedMemory {
    links: Slab<Slot>,
    attention: Attention,
    pacing: Pacing,
    home: Home,
    pool: Pool,
    /// Links whose last write was cut short, perhaps among others.
    blocked: Vec<usize>,
    /// Links whose end is still to be reported.
    ended: Vec<usize>,
    /// Direct reads that are still to be reported.
    fetched: Vec<(LinkId, Ticket)>,
    devices: DeviceCopies,
    /// The links that the doorbell has just named.
    rung: Vec<usize>,
    /// Whether a caller may be asleep on the descriptor.
    armed: bool,
    /// When to look for work that crossed with falling asleep.
    second_look: Option<Instant>,
    offers: Option<Offers>,
    uses_cma: bool,
    retries: Retries,
    /// Our calls to higher names.
    crossings: HashMap<Name, Crossing>,
    patience: PeerTimeout,
    name: Name,
    job: Job,
    venue: Venue,
    home_file: OwnedFd,
    listener: Listener,
    sockets: Sockets,
}

enum Slot {
    Starting(Box<Handshake>),
    Open(Link),
    /// It never opened, which is still to be reported.
    Failed(Error),
    /// We have closed it, and the peer has yet to read from our pool.
    Lingering(Link),
}

struct Link {
    channel: Channel,
    heat: Heat,
    /// The link's number in the peer's doorbell.
    bell: usize,
    /// How far the peer had consumed when a write was cut short, until one is not.
    blocked_at: Option<u64>,
    /// Whether it is listed in `blocked`.
    listed: bool,
    end: Option<End>,
    /// The peer's process, if its memory may be readable.
    process: Option<libc::pid_t>,
    /// The same, whether it is or not; zero in another namespace.
    owner: libc::pid_t,
    peer: Name,
    socket: Socket,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    /// What the peer wrote before is still delivered.
    PeerLeft,
    Closed,
    Garbled,
}

impl Link {
    /// Makes sure that the peer notices the records just written.
    #[inline(always)]
    fn announce(&self) {
        if !self.channel.outgoing.is_polled() {
            self.ring_doorbell();
        }
    }

    #[cold]
    #[inline(never)]
    fn ring_doorbell(&self) {
        if self.channel.peer.doorbell.ring(self.bell) {
            self.socket.wake_peer();
        }
    }
}

impl SharedMemory {
    pub fn open(name: Name, venue: Venue, job: Job, patience: PeerTimeout) -> Result<Self> {
        let listener = Listener::open(&venue, &name)?;
        let (home, home_file) = Home::create()?;
        Ok(Self {
            links: Slab::new(),
            attention: Attention::new(),
            pacing: Pacing::new(settings::YIELD.get()),
            home,
            pool: Pool::new(),
            blocked: Vec::new(),
            ended: Vec::new(),
            fetched: Vec::new(),
            devices: DeviceCopies::default(),
            rung: Vec::new(),
            armed: false,
            second_look: None,
            offers: None,
            uses_cma: !settings::DISABLE_CMA.get(),
            retries: Retries::default(),
            crossings: HashMap::new(),
            patience,
            name,
            job,
            venue,
            home_file,
            sockets: Sockets::new(&listener)?,
            listener,
        })
    }

    /// Delivers what has arrived on a link. Only one that is polled again may leave some of it.
    #[inline(always)]
    fn deliver(&mut self, id: usize, sink: &mut dyn Sink, polled: bool) {
        let Some(link) = open(&mut self.links, id) else { return };
        let Some(first) = link.channel.incoming.peek() else { return };
        if !matches!(link.end, None | Some(End::PeerLeft)) {
            return;
        }
        let outcome = link.channel.read(first, (sink, LinkId(id as u32)), polled);
        link.heat.note_traffic();
        self.pacing.note_traffic();
        if outcome.is_err() {
            self.end(id, End::Garbled);
        } else if link.channel.incoming.take_starving() {
            cold_path();
            link.socket.wake_peer();
        }
    }

    #[inline(never)]
    fn deliver_polled(&mut self, sink: &mut dyn Sink) {
        let mut place = 0;
        while let Some(id) = self.attention.polled(place) {
            self.deliver(id, sink, true);
            place += 1;
        }
    }

    #[cold]
    #[inline(never)]
    fn answer_doorbell(&mut self, sink: &mut dyn Sink) {
        let mut rung = mem::take(&mut self.rung);
        self.home.doorbell.answer(|id| rung.push(id));
        for id in rung.drain(..) {
            if let Some(link) = open(&mut self.links, id) {
                self.attention.note_ring(id, link);
                self.deliver(id, sink, false);
            }
        }
        self.rung = rung;
    }

    #[cold]
    #[inline(never)]
    fn write_any(&mut self, id: usize, head: &[u8], body: &[u8]) -> Written {
        let Some(link) = open(&mut self.links, id).filter(|link| link.end.is_none()) else {
            return Written::default();
        };
        if link.channel.write_short(head, body) || link.channel.write_whole(head, body) {
            self.pacing.note_traffic();
            link.announce();
            return Written { taken: head.len() + body.len(), held: false };
        }
        self.write_long(id, head, body)
    }

    #[inline(never)]
    fn write_long(&mut self, id: usize, mut head: &[u8], mut body: &[u8]) -> Written {
        let len = head.len() + body.len();
        for holder in self.pool.holders_to_ask().iter().flatten() {
            if let Some(Slot::Open(link) | Slot::Lingering(link)) = self.links.get_mut(*holder) {
                link.channel.reclaim(&mut self.pool);
            }
        }
        let Some(link) = open(&mut self.links, id) else { return Written::default() };
        link.blocked_at = None;
        while head.len() + body.len() > 0 {
            let taken = link.channel.write_some(&self.home, &mut self.pool, head, body);
            if taken == 0 {
                link.blocked_at = Some(link.channel.outgoing.consumed());
                if !mem::replace(&mut link.listed, true) {
                    self.blocked.push(id);
                }
                break;
            }
            link.announce();
            self.home.beat();
            self.pacing.note_traffic();
            let of_head = taken.min(head.len());
            (head, body) = (&head[of_head..], &body[taken - of_head..]);
        }
        if link.blocked_at.is_none() {
            link.channel.prepare_pool(&self.home, &mut self.pool, len);
        }
        Written { taken: len - head.len() - body.len(), held: false }
    }
}

#[inline(always)]
fn open(links: &mut Slab<Slot>, id: usize) -> Option<&mut Link> {
    match links.get_mut(id) {
        Some(Slot::Open(link)) => Some(link),
        _ => None,
    }
}

impl CellTransport for SharedMemory {
    #[inline(always)]
    fn write_cell(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> bool {
        let Some(link) = open(&mut self.links, link.0 as usize) else { return false };
        let written = link.end.is_none() && link.channel.write_short(head, body);
        if written {
            self.pacing.note_traffic();
            link.announce();
        }
        written
    }
}

impl Transport for SharedMemory {
    fn address(&self) -> Address {
        self.name.address()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        self.call(Name::parse(peer)?).map(|id| LinkId(id as u32))
    }

    fn is_listening(&self, peer: &[u8]) -> Option<bool> {
        let socket = self.venue.call(&Name::parse(peer).ok()?).ok()?;
        Some(socket.is_some_and(|socket| socket.identify().is_ok()))
    }

    fn close(&mut self, link: LinkId) {
        let id = link.0 as usize;
        match self.links.get(id) {
            Some(Slot::Starting(_)) => self.fail(id, Errno::ECANCELED.into()),
            _ => self.end(id, End::Closed),
        }
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], _more: bool) -> Written {
        // The arms are compiled apart, and each is then far shorter.
        let whole = match head.len() {
            16 => self.write_cell(link, head, body),
            24 => self.write_cell(link, head, body),
            _ => false,
        };
        match whole {
            true => Written { taken: head.len() + body.len(), held: false },
            false => self.write_any(link.0 as usize, head, body),
        }
    }

    #[inline(always)]
    fn progress(&mut self, sink: &mut dyn Sink) {
        self.home.beat();
        if self.home.doorbell.has_rung() {
            self.answer_doorbell(sink);
        }
        if let &[only] = self.attention.all_polled() {
            if let Some(link) = open(&mut self.links, only) {
                link.channel.await_answer();
                self.deliver(only, sink, true);
            }
        } else {
            cold_path();
            self.deliver_polled(sink);
        }
        if self.pacing.tick() {
            self.do_chores(sink);
        }
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.keep_up(now, sink);
    }

    fn deadline(&self) -> Option<Instant> {
        self.retries.due().into_iter().chain(self.second_look).min()
    }

    fn drained(&self) -> bool {
        true
    }

    fn arm(&mut self) -> bool {
        self.prepare_to_sleep()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.sockets.for_sleepers()
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.sockets.for_upkeep())
    }

    unsafe fn expose(
        &mut self,
        _link: LinkId,
        ticket: Ticket,
        (payload, placement): (Segment, Placement),
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        if !placement.is_host() {
            return device::expose(payload, placement, grant);
        }
        if !self.uses_cma {
            return None;
        }
        if self.offers.is_none() {
            self.offers = Offers::new().ok();
        }
        let made = self.offers.as_mut()?.make(ticket, payload)?;
        made.write_to_prefix(grant).ok().map(|()| size_of_val(&made))
    }

    fn revoke(&mut self, ticket: Ticket) {
        if let Some(offers) = &mut self.offers {
            offers.withdraw(ticket);
        }
    }

    unsafe fn fetch(
        &mut self,
        id: LinkId,
        ticket: Ticket,
        grant: &[u8],
        (into, placement): (Segment, Placement),
    ) -> bool {
        if device::is_grant(grant) {
            // SAFETY: the caller's promise.
            return unsafe { self.fetch_from_device(id, ticket, grant, (into, placement)) };
        }
        let Some(link) = open(&mut self.links, id.0 as usize) else { return false };
        let (Some(process), Some(grant)) = (link.process, Grant::parse(grant)) else {
            return false;
        };
        if !placement.is_host() {
            return false;
        }
        let Channel { speeds, peer, .. } = &mut link.channel;
        let sending = self.offers.as_ref().is_some_and(Offers::any_stands);
        if speeds.favours_pool(sending) && direct::is_attentive(peer, &self.home) {
            speeds.ask(into.len);
            return false;
        }
        // SAFETY: the caller vouches for `into`.
        let read = || unsafe { direct::read(process, grant, into) };
        if let Err(error) = speeds.read(into.len, read) {
            tracing::info!("cannot read the memory of {}, so it must stream: {error}", link.peer);
            link.process = None;
            return false;
        }
        self.fetched.push((id, ticket));
        self.pacing.note_traffic();
        self.request_chores();
        true
    }
}
