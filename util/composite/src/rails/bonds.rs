//! The state of bonded links, apart from the transports that carry them.
//!
//! A *bond* is what the engine sees as a link. A *lane* is one link of one rail. The main lane
//! runs both ways; each side dials further lanes for what it sends itself.

use std::collections::VecDeque;
use std::mem;

use hashbrown::HashMap;
use slab::Slab;
use weft_api::{Address, Errno, Error};
use weft_transport::{LinkId, Sink};

use super::frame::{self, Hello, Kind, Reader};

/// The most bytes of data frames that may be undelivered, and so the most that wait for their turn.
pub const WINDOW: usize = 8 << 20;

#[derive(Default)]
pub struct Bond {
    /// What the peer's further lanes must show: random bits above the bond's number.
    pub token: u64,
    /// The peer's hello, until our further lanes are dialled.
    pub hello: Option<Hello>,
    /// The main lane first.
    pub lanes: Vec<usize>,
    /// The lanes that take stripes, and which of them is next.
    pub usable: Vec<usize>,
    pub turn: usize,
    /// The places of the next data frames.
    pub next_out: u32,
    pub next_in: u32,
    pub uncredited: usize,
    /// Delivered bytes for which the peer has had no credit.
    pub owed: usize,
    /// Bytes that wait for their turn.
    pub early: usize,
    /// Why nothing more can be written.
    pub broken: Option<Error>,
}

#[derive(Default)]
pub struct Lane {
    pub rail: usize,
    /// `None` once the rail has reported it closed.
    pub link: Option<LinkId>,
    pub bond: Option<usize>,
    pub is_open: bool,
    /// Whether it is a further lane that we dialled, on which nothing arrives.
    pub is_outbound: bool,
    /// Whether to close it once the backlog has left, and whether that was done.
    pub closing: bool,
    pub closed: bool,
    /// The rest of a frame that the rail took only part of, and control frames.
    pub backlog: VecDeque<u8>,
    pub reader: Reader,
    /// Data that came before its turn.
    pub early: VecDeque<Early>,
    pub early_bytes: VecDeque<u8>,
}

pub struct Early {
    pub place: u32,
    pub len: usize,
    pub is_whole: bool,
}

pub struct Bonds {
    pub bonds: Slab<Bond>,
    pub lanes: Slab<Lane>,
    pub by_link: HashMap<(usize, LinkId), usize>,
    /// Lanes with a backlog, or that are to be closed.
    pub pending: Vec<usize>,
    /// Bonds whose end is still to be reported.
    pub ended: Vec<(usize, Error)>,
    /// Our rails after the main one.
    addresses: Vec<Address>,
    last_secret: u32,
}

impl Bonds {
    pub fn new(addresses: Vec<Address>, seed: u32) -> Self {
        Self {
            bonds: Slab::new(),
            lanes: Slab::new(),
            by_link: HashMap::new(),
            pending: Vec::new(),
            ended: Vec::new(),
            addresses,
            last_secret: seed,
        }
    }

    pub fn add_lane(&mut self, rail: usize, link: LinkId) -> usize {
        let lane = self.lanes.insert(Lane { rail, link: Some(link), ..Lane::default() });
        self.by_link.insert((rail, link), lane);
        lane
    }

    pub fn attach(&mut self, lane: usize, bond: usize) {
        self.lanes[lane].bond = Some(bond);
        self.bonds[bond].lanes.push(lane);
    }

    /// Starts a bond on a link of the main rail.
    pub fn add_bond(&mut self, link: LinkId) -> usize {
        let lane = self.add_lane(0, link);
        self.last_secret = self.last_secret.wrapping_add(1);
        let token = u64::from(self.last_secret) << 32 | self.bonds.vacant_key() as u64;
        let bond = self.bonds.insert(Bond { token, usable: vec![lane], ..Bond::default() });
        self.attach(lane, bond);
        let hello = Hello { token, rails: self.addresses.clone() };
        self.send(lane, Kind::Hello, frame::VERSION.into(), &hello.encode());
        bond
    }

    /// Queues a control frame.
    pub fn send(&mut self, lane: usize, kind: Kind, value: u32, body: &[u8]) {
        if !self.lanes[lane].closing {
            self.lanes[lane]
                .backlog
                .extend(frame::header(kind, body.len(), value).iter().chain(body));
            self.note_pending(lane);
        }
    }

    pub fn note_pending(&mut self, lane: usize) {
        if !self.pending.contains(&lane) {
            self.pending.push(lane);
        }
    }

    pub fn close_lane(&mut self, lane: usize) {
        self.lanes[lane].closing = true;
        self.note_pending(lane);
    }

    /// Ends a bond now. What it has taken still leaves.
    pub fn abort(&mut self, bond: usize, cause: Error) {
        let Some(state) = self.bonds.get_mut(bond).filter(|state| !state.lanes.is_empty()) else {
            return;
        };
        state.broken = Some(cause.clone());
        for lane in mem::take(&mut state.lanes) {
            self.lanes[lane].bond = None;
            self.close_lane(lane);
        }
        self.ended.push((bond, cause));
    }

    /// Stops sending, and has the peer do the same. The bond ends when nothing more can arrive.
    pub fn wind_down(&mut self, bond: usize, cause: Error) {
        let state = &mut self.bonds[bond];
        let is_news = state.broken.is_none();
        let (cause, lanes) = (state.broken.get_or_insert(cause).clone(), state.lanes.clone());
        if is_news {
            self.send(lanes[0], Kind::Bye, 0, &[]);
        }
        let mut listening = false;
        for lane in lanes {
            if self.lanes[lane].is_outbound {
                self.close_lane(lane);
            } else {
                listening |= self.lanes[lane].link.is_some();
            }
        }
        if !listening {
            self.abort(bond, cause);
        }
    }

    pub fn lane_closed(&mut self, lane: usize, cause: Error) {
        let state = &mut self.lanes[lane];
        let was_asked = mem::replace(&mut state.closing, true);
        state.link = None;
        let Some(bond) = state.bond else { return self.note_pending(lane) };
        if state.is_outbound && !self.bonds[bond].usable.contains(&lane) {
            if !was_asked && cause.errno() != Errno::ECONNRESET {
                tracing::warn!("rail {} is left out for one peer: {cause}", state.rail);
            }
            state.bond = None;
            self.bonds[bond].lanes.retain(|&other| other != lane);
            self.note_pending(lane);
        } else if was_asked || cause.errno() == Errno::ECONNRESET {
            // If the peer has left, its last bytes may still be under way on other rails.
            self.wind_down(bond, cause);
        } else {
            self.abort(bond, cause);
        }
    }

    pub fn report_ends(&mut self, sink: &mut dyn Sink) {
        for (bond, cause) in self.ended.drain(..) {
            self.bonds.remove(bond);
            sink.closed(LinkId(bond as u32), cause);
        }
    }
}
