//! An endpoint's table of links, how each is watched, and what the engine has yet to be told.
//!
//! A link that is the only one to have had input several times in a row is *busy-polled*: it leaves
//! the epoll sets and is read on every poll, which saves one of two system calls for each message, and
//! the kernel a callback for each packet. It returns to them before a sleep, and at each upkeep.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Instant;

use hashbrown::HashMap;
use rustix::event::epoll::EventFlags;
use slab::Slab;
use weft_api::{Address, Error, Result};
use weft_connect::{Interval, Policy};
use weft_transport::{LinkId, Sink};

use crate::link::Link;
use crate::poller::Poller;
use crate::resume::{Lineage, Recall, Role};
use crate::socket::Socket;
use crate::wire::Token;

/// The reads in a row that start busy-polling. Leaving and joining the set costs about as much.
const STREAK: u32 = 8;
/// How much output a link keeps to send again. The most is little enough to stay in the cache.
const KEEP: (usize, usize) = (8 << 10, 128 << 10);
/// Between those, a new link's share of this.
const KEEP_SHARED: usize = 8 << 20;

#[derive(Debug)]
enum Report {
    Opened(SocketAddr, Vec<u8>),
    Rejected(Vec<u8>),
    Unacknowledged(usize),
    Closed(Error),
}

#[derive(Debug)]
pub struct Links {
    poller: Poller,
    /// `None` for a number whose link has yet to open, or whose end has yet to be reported.
    table: Slab<Option<Link>>,
    /// The links that can be resumed.
    by_token: HashMap<(Token, Role), LinkId>,
    /// Links that have input from an earlier connection.
    salvaged: Vec<LinkId>,
    /// Links that have a new connection, and have yet to send on it.
    resumed: Vec<LinkId>,
    /// The link that had input last, and how often in a row.
    latest: LinkId,
    streak: u32,
    reports: VecDeque<(LinkId, Report)>,
    policy: Policy,
    liveness_check: Interval,
}

impl Links {
    pub fn new(policy: Policy) -> Result<Self> {
        Ok(Self {
            poller: Poller::new()?,
            table: Slab::new(),
            by_token: HashMap::new(),
            salvaged: Vec::new(),
            resumed: Vec::new(),
            latest: LinkId(0),
            streak: 0,
            reports: VecDeque::new(),
            policy,
            liveness_check: Interval::new(policy.timeout.check_interval(), Instant::now()),
        })
    }

    #[inline]
    pub fn poller(&self) -> &Poller {
        &self.poller
    }

    /// Replaces sets that are still empty.
    pub fn set_poller(&mut self, poller: Poller) {
        assert!(self.table.is_empty());
        self.poller = poller;
    }

    /// A number for a new link. It is free again once the link's end has been reported.
    pub fn reserve(&mut self) -> LinkId {
        LinkId(self.table.insert(None) as u32)
    }

    /// The handshake of a reserved number has succeeded.
    pub fn open(
        &mut self,
        id: LinkId,
        socket: Socket,
        peer: SocketAddr,
        lineage: Option<Lineage>,
        data: Vec<u8>,
    ) {
        if let Err(error) = self.prepare(&socket, id) {
            return self.failed(id, peer, error);
        }
        // A token that is taken stays with its first link.
        let lineage = lineage.filter(|lineage| self.by_token.try_insert(lineage.key(), id).is_ok());
        let keep = (KEEP_SHARED / self.table.len()).clamp(KEEP.0, KEEP.1);
        self.table[id.0 as usize] = Some(Link::new(socket, peer, lineage, keep));
        self.set_interest(id, EventFlags::IN, true);
        self.reports.push_back((id, Report::Opened(peer, data)));
    }

    fn prepare(&self, socket: &Socket, id: LinkId) -> Result<()> {
        socket.control().set_tcp_nodelay(true)?;
        self.poller.watch_hangup(socket, id)
    }

    /// The link in which this side has that role, unless it is ending.
    pub fn find(&mut self, token: Token, role: Role) -> Option<(LinkId, Lineage)> {
        let id = *self.by_token.get(&(token, role))?;
        Some((id, *self.get(id).filter(|link| link.fault().is_none())?.lineage()?))
    }

    /// Takes a link's connection out of use. Gives the calls to make, unless that has ended it.
    pub fn suspend(&mut self, id: LinkId) -> Option<Recall> {
        let link = self.table.get_mut(id.0 as usize)?.as_mut()?;
        let recall = link.suspend(&self.poller);
        if link.input().has_salvaged() {
            self.salvaged.push(id);
        }
        if self.latest == id {
            self.streak = 0;
        }
        recall.map_err(|error| self.abandon(id, error)).ok()
    }

    /// Gives a new connection to a suspended link that has been rewound.
    pub fn resume(&mut self, id: LinkId, socket: Socket, generation: u64) {
        if let Err(error) = self.prepare(&socket, id) {
            return self.abandon(id, error);
        }
        let Some(link) = self.get(id) else { return };
        link.resume(socket, generation);
        tracing::info!("resumed the link to {} after a reset", link.peer());
        self.set_interest(id, EventFlags::IN, true);
        self.resumed.push(id);
    }

    /// Ends a suspended link, once what it has received is delivered.
    pub fn abandon(&mut self, id: LinkId, cause: Error) {
        match self.get(id) {
            Some(link) if link.input().has_salvaged() => link.abandon(cause),
            _ => _ = self.end(id, cause),
        }
    }

    #[inline]
    pub fn has_salvaged(&self) -> bool {
        !self.salvaged.is_empty()
    }

    #[inline]
    pub fn next_salvaged(&mut self) -> Option<LinkId> {
        self.salvaged.pop()
    }

    pub fn next_resumed(&mut self) -> Option<LinkId> {
        self.resumed.pop()
    }

    /// The listening application has turned down the request of a reserved number.
    pub fn rejected(&mut self, id: LinkId, data: Vec<u8>) {
        self.reports.push_back((id, Report::Rejected(data)));
    }

    /// A reserved number will have no link, or no longer has one.
    pub fn failed(&mut self, id: LinkId, peer: SocketAddr, cause: Error) {
        self.reports.push_back((id, Report::Closed(self.policy.name_peer(peer, cause))));
    }

    /// Takes an open link out. Its end is reported with its earlier fault, or else with `cause`.
    pub fn end(&mut self, id: LinkId, cause: Error) -> Option<Link> {
        let link = self.table.get_mut(id.0 as usize)?.take()?;
        self.poller.forget(link.socket());
        if self.latest == id {
            self.streak = 0;
        }
        if let Some(lineage) = link.lineage() {
            self.by_token.remove(&lineage.key());
        }
        self.reports.push_back((id, Report::Unacknowledged(link.unacknowledged())));
        self.failed(id, link.peer(), link.cause(cause));
        Some(link)
    }

    pub fn take_all(&mut self) -> Vec<Link> {
        self.table.drain().flatten().inspect(|link| self.poller.forget(link.socket())).collect()
    }

    pub fn has_reports(&self) -> bool {
        !self.reports.is_empty()
    }

    /// Tells the engine which links have opened and ended.
    #[inline]
    pub fn report(&mut self, sink: &mut dyn Sink) {
        while let Some((id, report)) = self.reports.pop_front() {
            match report {
                Report::Opened(peer, data) => {
                    sink.opened(id, &Address::from(peer), &data);
                    sink.unconfirmed(id, 0);
                    continue;
                }
                Report::Unacknowledged(len) => {
                    sink.unconfirmed(id, len);
                    continue;
                }
                Report::Rejected(data) => sink.rejected(id, &data),
                Report::Closed(cause) => sink.closed(id, cause),
            }
            self.table.remove(id.0 as usize);
        }
    }

    #[inline]
    pub fn get(&mut self, id: LinkId) -> Option<&mut Link> {
        self.table.get_mut(id.0 as usize)?.as_mut()
    }

    /// The kernel's count for a link's present socket.
    pub fn retransmissions(&self, id: LinkId) -> Option<u64> {
        let link = self.table.get(id.0 as usize)?.as_ref()?;
        Some(link.socket().statistics().tcpi_total_retrans.into())
    }

    pub fn open_ids(&self) -> impl Iterator<Item = LinkId> {
        self.table.iter().filter(|(_, link)| link.is_some()).map(|(index, _)| LinkId(index as u32))
    }

    pub fn are_drained(&self) -> bool {
        self.table.iter().filter_map(|(_, link)| link.as_ref()).all(Link::is_drained)
    }

    /// Starts or stops watching a link for these events.
    pub fn set_interest(&mut self, id: LinkId, events: EventFlags, wanted: bool) {
        let Some(Some(link)) = self.table.get_mut(id.0 as usize) else { return };
        link.set_interest(&self.poller, id, events, wanted);
    }

    #[inline]
    pub fn busy_polled(&self) -> Option<LinkId> {
        (self.streak == STREAK).then_some(self.latest)
    }

    #[inline]
    pub fn note_input(&mut self, id: LinkId) {
        if id != self.latest {
            self.stop_busy_polling();
            self.latest = id;
        } else if self.streak < STREAK {
            self.streak += 1;
            if self.streak == STREAK {
                self.set_watched(id, false);
            }
        }
    }

    #[inline]
    pub fn stop_busy_polling(&mut self) {
        if let Some(id) = self.busy_polled() {
            self.set_watched(id, true);
        }
        self.streak = 0;
    }

    fn set_watched(&mut self, id: LinkId, is_watched: bool) {
        let Some(Some(link)) = self.table.get_mut(id.0 as usize) else { return };
        link.set_watched(&self.poller, id, is_watched);
    }

    /// When [`check_liveness`](Self::check_liveness) is next due.
    pub fn deadline(&self) -> Option<Instant> {
        (!self.table.is_empty()).then(|| self.liveness_check.deadline())
    }

    /// If that is due, warns of silent peers, and fails those that have been so for too long.
    /// Idle links give their memory back.
    pub fn check_liveness(&mut self, now: Instant) {
        if self.liveness_check.take_expired(now) {
            let open = self.table.iter_mut().filter_map(|(_, link)| link.as_mut());
            for link in open {
                link.check_liveness(self.policy);
                link.release_if_idle();
            }
        }
    }
}
