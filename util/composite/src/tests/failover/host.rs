//! One end of the link under test: its rails, and a stand-in for the engine that checks each report.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use weft_api::{Error, Result};
use weft_transport::{LinkId, Network, Sink, Ticket, Transport};
use weft_transport_kit::sim::World;
use weft_transport_kit::{is_readable, pattern};

use super::rail::{Rail, Traits};
use crate::rails::Rails;

pub const LINK: LinkId = LinkId(0);

/// What the link has taken, delivered and said.
#[derive(Default)]
pub struct Ledger {
    pub is_open: bool,
    pub sent: usize,
    pub confirmed: usize,
    pub received: usize,
    pub cause: Option<Error>,
    /// The direct transfers that have ended.
    pub ended: Vec<(Ticket, Result<()>)>,
    /// How many of them were interrupted.
    pub interrupted: usize,
    /// The length of the landings that it offers.
    room: Vec<u8>,
}

impl Sink for Ledger {
    fn opened(&mut self, link: LinkId, _peer: &[u8], _data: &[u8]) {
        assert!(link == LINK && !self.is_open && self.cause.is_none(), "a second link opened");
        self.is_open = true;
    }

    fn receive(&mut self, link: LinkId, bytes: &[u8]) {
        assert!(link == LINK && self.is_open, "bytes came on a link that is not open");
        assert!(bytes == pattern(self.received, bytes.len()), "wrong bytes at {}", self.received);
        self.received += bytes.len();
    }

    fn landing(&mut self, _link: LinkId) -> Option<&mut [u8]> {
        Some(&mut self.room[..]).filter(|room| !room.is_empty())
    }

    fn landed(&mut self, link: LinkId, len: usize) {
        let room = std::mem::take(&mut self.room);
        self.receive(link, &room[..len]);
        self.room = room;
    }

    fn unconfirmed(&mut self, link: LinkId, len: usize) {
        assert_eq!(link, LINK);
        self.confirmed = self.sent.checked_sub(len).expect("more is unconfirmed than was taken");
    }

    fn awaits_confirmation(&mut self, _link: LinkId) -> bool {
        self.confirmed < self.sent
    }

    fn fetched(&mut self, link: LinkId, ticket: Ticket, outcome: Result<()>) {
        self.accessed(link, ticket, outcome);
    }

    fn accessed(&mut self, link: LinkId, ticket: Ticket, outcome: Result<()>) {
        assert!(link == LINK && self.is_open, "a transfer ended on a link that is not open");
        assert!(self.ended.iter().all(|(other, _)| *other != ticket), "a transfer ended twice");
        self.ended.push((ticket, outcome));
    }

    fn interrupted(&mut self, link: LinkId, ticket: Ticket, _stored: usize, cause: Error) {
        self.interrupted += 1;
        self.accessed(link, ticket, Err(cause));
    }

    fn closed(&mut self, link: LinkId, cause: Error) {
        assert!(link == LINK && self.cause.replace(cause).is_none(), "a second link closed");
        self.is_open = false;
    }

    fn rejected(&mut self, _link: LinkId, _data: &[u8]) {
        panic!("nothing is requested");
    }
}

pub struct Host {
    /// `None` once the endpoint is gone.
    pub rails: Option<Rails>,
    pub ledger: Ledger,
    /// How many bytes it wants to have sent, and in writes of which length.
    pub wanted: usize,
    pub piece: usize,
    /// Whether it polls only when its descriptor is readable, as the service thread does.
    pub sleeps: bool,
    pub is_stopped: bool,
    is_armed: bool,
    is_dead: Arc<AtomicBool>,
}

impl Host {
    pub fn new(worlds: &[World], traits: Traits, landing: usize) -> Self {
        let is_dead = Arc::<AtomicBool>::default();
        let rail =
            |world: &World| Rail::new(world.transport(None).unwrap(), traits, is_dead.clone());
        let rails = worlds.iter().map(|world| Box::new(rail(world)) as _).collect();
        Self {
            rails: Some(Rails::new(rails, worlds.iter().map(World::addressing).collect()).unwrap()),
            ledger: Ledger { room: vec![0; landing], ..Ledger::default() },
            wanted: 0,
            piece: 1,
            sleeps: false,
            is_stopped: false,
            is_armed: false,
            is_dead,
        }
    }

    pub fn transport(&mut self) -> &mut Rails {
        self.is_armed = false;
        self.rails.as_mut().expect("the endpoint is gone")
    }

    pub fn upkeep(&mut self, now: Instant) {
        self.is_armed = false;
        self.rails.iter_mut().for_each(|rails| rails.upkeep(now, &mut self.ledger));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.rails.as_ref().filter(|_| !self.is_stopped)?.deadline()
    }

    /// Does what is due. Returns whether bytes were taken or delivered.
    pub fn step(&mut self, now: Instant) -> bool {
        let before = (self.ledger.sent, self.ledger.received);
        if self.deadline().is_some_and(|due| due <= now) {
            self.upkeep(now);
        }
        let Some(rails) = self.rails.as_mut().filter(|_| !self.is_stopped) else { return false };
        let has_work = match (self.sleeps, self.is_armed) {
            (false, _) => true,
            (true, true) => is_readable(rails.descriptor()),
            (true, false) => !rails.arm(),
        };
        self.is_armed = !has_work;
        if has_work {
            rails.progress(&mut self.ledger);
            self.write();
        }
        before != (self.ledger.sent, self.ledger.received)
    }

    /// Writes until a write is cut short.
    pub fn write(&mut self) {
        while self.ledger.is_open && self.ledger.sent < self.wanted && !self.is_stopped {
            let bytes = pattern(self.ledger.sent, self.piece.min(self.wanted - self.ledger.sent));
            let (head, body) = bytes.split_at(bytes.len().min(16));
            let taken = self.transport().write(LINK, head, body, false).taken;
            self.ledger.sent += taken;
            if taken < bytes.len() {
                break;
            }
        }
    }

    /// Ends it without a further word.
    pub fn kill(&mut self) {
        self.is_dead.store(true, Relaxed);
        self.rails = None;
    }

    pub fn warnings(&self) -> usize {
        self.rails.as_ref().map_or(0, Rails::warnings)
    }
}
