//! An endpoint's table of links, and how each is watched.
//!
//! A link that alone keeps having input is *favoured*: it leaves the epoll set and is read on every
//! poll, which saves one of two system calls for each message.

use std::net::SocketAddr;

use rustix::event::epoll::EventFlags;
use slab::Slab;
use weft_api::Result;
use weft_connect::PeerTimeout;
use weft_transport::LinkId;

use crate::link::Link;
use crate::liveness::silence;
use crate::poller::Poller;
use crate::socket::Socket;

/// How many reads in a row earn the favour; giving and withdrawing it costs about as much.
const STREAK: u32 = 8;

#[derive(Debug)]
pub struct Links {
    pub poller: Poller,
    /// `None` for a number whose link has yet to open, or whose end has yet to be reported.
    table: Slab<Option<Link>>,
    latest: LinkId,
    streak: u32,
}

impl Links {
    pub fn new() -> Result<Self> {
        Ok(Self { poller: Poller::new()?, table: Slab::new(), latest: LinkId(0), streak: 0 })
    }

    pub fn reserve(&mut self) -> LinkId {
        LinkId(self.table.insert(None) as u32)
    }

    pub fn release(&mut self, id: LinkId) {
        self.table.remove(id.0 as usize);
    }

    pub fn open(&mut self, id: LinkId, socket: Socket, peer: SocketAddr) -> Result<()> {
        socket.control().set_tcp_nodelay(true)?;
        self.poller.watch_hangup(&socket, id)?;
        self.table[id.0 as usize] = Some(Link::new(socket, peer));
        self.set_interest(id, EventFlags::IN, true);
        Ok(())
    }

    /// Takes a link out. Its number stays reserved.
    pub fn take(&mut self, id: LinkId) -> Option<Link> {
        let link = self.table.get_mut(id.0 as usize)?.take()?;
        self.poller.forget(&link.socket);
        if self.latest == id {
            self.streak = 0;
        }
        Some(link)
    }

    pub fn take_all(&mut self) -> Vec<Link> {
        self.table.drain().flatten().collect()
    }

    #[inline]
    pub fn get(&mut self, id: LinkId) -> Option<&mut Link> {
        self.table.get_mut(id.0 as usize)?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Link> {
        self.table.iter().filter_map(|(_, link)| link.as_ref())
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn set_interest(&mut self, id: LinkId, events: EventFlags, wanted: bool) {
        let Some(Some(link)) = self.table.get_mut(id.0 as usize) else { return };
        let interest = if wanted { link.interest | events } else { link.interest - events };
        match self.poller.change(&link.socket, id, link.interest, interest) {
            Ok(()) => link.interest = interest,
            // Upkeep hears of the hang-up that this makes.
            Err(error) => link.fail(error.during("watching a socket")),
        }
    }

    #[inline]
    pub fn favoured(&self) -> Option<LinkId> {
        (self.streak == STREAK).then_some(self.latest)
    }

    #[inline]
    pub fn note_input(&mut self, id: LinkId) {
        if id != self.latest {
            self.withdraw_favour();
            self.latest = id;
        } else if self.streak < STREAK {
            self.streak += 1;
            if self.streak == STREAK {
                self.set_interest(id, EventFlags::IN, false);
            }
        }
    }

    #[inline]
    pub fn withdraw_favour(&mut self) {
        if let Some(id) = self.favoured() {
            self.set_interest(id, EventFlags::IN, true);
        }
        self.streak = 0;
    }

    /// Warns of peers that have fallen silent, and fails those that have been so for too long.
    pub fn check_peers(&mut self, patience: PeerTimeout) {
        let open = self.table.iter_mut().filter_map(|(_, link)| link.as_mut());
        for link in open.filter(|link| link.fault.is_none()) {
            match silence(&link.socket) {
                None => link.warned = false,
                Some(silence) if patience.is_exhausted_by(silence) => {
                    let verdict = patience.verdict("its host stopped answering");
                    tracing::warn!("giving up on {}: {verdict}", link.peer);
                    // Stale bytes must not arrive once the path is mended.
                    link.socket.reset_on_close();
                    link.fail(verdict);
                }
                Some(silence) if silence >= patience.warning_after() && !link.warned => {
                    tracing::warn!("{} has not answered for {silence:.1?}", link.peer);
                    link.warned = true;
                }
                Some(_) => {}
            }
        }
    }
}
