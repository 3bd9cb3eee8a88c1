//! An endpoint's table of links, how each is watched, and what the engine has yet to be told.
//!
//! A link that is the only one to have had input several times in a row is *busy-polled*: it leaves
//! the epoll set and is read on every poll, which saves one of two system calls for each message.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use slab::Slab;
use weft_api::{Address, Error, Result};
use weft_connect::{Interval, Policy, is_hangup, peer_left};
use weft_transport::{LinkId, Sink};

use crate::link::Link;
use crate::poller::Poller;
use crate::socket::Socket;

/// The reads in a row that start busy-polling. Leaving and joining the set costs about as much.
const STREAK: u32 = 8;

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

    /// A number for a new link. It is free again once the link's end has been reported.
    pub fn reserve(&mut self) -> LinkId {
        LinkId(self.table.insert(None) as u32)
    }

    /// The handshake of a reserved number has succeeded.
    pub fn open(&mut self, id: LinkId, socket: Socket, peer: SocketAddr, data: Vec<u8>) {
        let no_delay = socket.control().set_tcp_nodelay(true).map_err(Error::from);
        if let Err(error) = no_delay.and_then(|()| self.poller.watch_hangup(&socket, id)) {
            return self.failed(id, peer, error);
        }
        self.table[id.0 as usize] = Some(Link::new(socket, peer));
        self.set_interest(id, EventFlags::IN, true);
        self.reports.push_back((id, Report::Opened(peer, data)));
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
        let cause = link.fault().cloned().unwrap_or(cause);
        self.reports.push_back((id, Report::Unacknowledged(link.unacknowledged())));
        self.failed(id, link.peer(), if is_hangup(&cause) { peer_left() } else { cause });
        Some(link)
    }

    pub fn take_all(&mut self) -> Vec<Link> {
        self.table.drain().flatten().collect()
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
                self.set_interest(id, EventFlags::IN, false);
            }
        }
    }

    #[inline]
    pub fn stop_busy_polling(&mut self) {
        if let Some(id) = self.busy_polled() {
            self.set_interest(id, EventFlags::IN, true);
        }
        self.streak = 0;
    }

    /// When [`check_liveness`](Self::check_liveness) is next due.
    pub fn deadline(&self) -> Option<Instant> {
        (!self.table.is_empty()).then(|| self.liveness_check.deadline())
    }

    /// If that is due, warns of silent peers, and fails those that have been so for too long.
    pub fn check_liveness(&mut self, now: Instant) {
        if self.liveness_check.take_expired(now) {
            let open = self.table.iter_mut().filter_map(|(_, link)| link.as_mut());
            open.for_each(|link| link.check_liveness(self.policy));
        }
    }
}
