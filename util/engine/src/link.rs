//! The engine's state for each link of an endpoint.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use weft_api::Error;

use crate::LinkId;
use crate::answers::Awaited;
use crate::credit::{Amount, Debt};
use crate::device::{Inflow, Outflow};
use crate::inbound::Payload;
use crate::replies::Replies;
use crate::wire::Turn;

/// A peer's canonical address, shared by whatever came from it.
pub type PeerAddress = Arc<[u8]>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Connecting,
    /// Nothing waits to be written, so a new frame may go straight to the transport.
    Idle,
    /// It is on the endpoint's list of links to write to.
    Busy,
    /// We have given it up, and wait for the transport to close it.
    Abandoned,
}

pub struct Link {
    pub phase: Phase,
    /// Tells this link from earlier ones with its number.
    pub serial: u64,
    pub address: PeerAddress,
    /// The peer's entry in the address vector, or `NO_SOURCE`.
    pub source: u32,
    pub credit: Amount,
    /// Whether the peer withholds byte credits.
    pub peer_is_full: bool,
    /// Whether it had a receive ready for the last announcement that it spoke of.
    pub peer_was_ready: bool,
    pub debt: Debt,
    /// Whether our requests take it, and its turn if the peer's do.
    pub is_route: bool,
    pub peer_turn: Option<Turn>,

    /// The start of a head whose rest has not arrived.
    pub partial_head: Vec<u8>,
    /// The payload that is arriving.
    pub payload: Option<Payload>,
    pub inflow: Inflow,
    pub outflow: Outflow,

    pub replies: Replies,
    /// The request whose frame is partly written. These are all slots of the endpoint's requests.
    pub writing: Option<u32>,
    /// Announced sends that the peer has asked for.
    pub fetched: VecDeque<u32>,
    /// Requests that have not started.
    pub queued: VecDeque<u32>,
    /// Requests that are written and wait for their answer, oldest first.
    pub awaiting: VecDeque<Awaited>,
    /// All of its requests, queued or started.
    pub requests: usize,
    /// Those that will need an answer.
    pub unanswered: usize,
    /// Those in `Stage::Announced`.
    pub undecided: usize,
    /// Those in `Stage::Unfunded`.
    pub unfunded: usize,
    /// The bytes of injected payload that they hold.
    pub copied: usize,
    /// Receives that wait for an announced payload.
    pub deliveries: usize,
    /// Why it was abandoned.
    pub cause: Option<Error>,
}

impl Link {
    /// Whether a plain message of that cost may go straight to the transport.
    #[inline(always)]
    pub fn takes_at_once(&self, cost: Amount) -> bool {
        self.phase == Phase::Idle && self.credit.covers(cost) && !self.debt.is_worth_a_ride()
    }

    pub fn has_requests_to_write(&self) -> bool {
        self.writing.is_some() || !self.fetched.is_empty() || !self.queued.is_empty()
    }

    /// Whether its next bytes are wanted, and start a frame.
    #[inline(always)]
    pub fn is_between_frames(&self) -> bool {
        matches!(self.phase, Phase::Idle | Phase::Busy)
            && self.payload.is_none()
            && self.partial_head.is_empty()
    }
}

#[derive(Default)]
pub struct Links {
    slots: Vec<Option<Box<Link>>>,
    opened: u64,
}

impl Links {
    pub fn insert(&mut self, id: LinkId, address: PeerAddress, source: u32) {
        let index = id.0 as usize;
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, || None);
        }
        self.opened += 1;
        self.slots[index] = Some(Box::new(Link {
            phase: Phase::Connecting,
            serial: self.opened,
            address,
            source,
            credit: Amount::WINDOW,
            peer_is_full: false,
            peer_was_ready: true,
            debt: Debt::default(),
            is_route: false,
            peer_turn: None,
            partial_head: Vec::new(),
            payload: None,
            inflow: Inflow::default(),
            outflow: Outflow::default(),
            replies: Replies::default(),
            writing: None,
            fetched: VecDeque::new(),
            queued: VecDeque::new(),
            awaiting: VecDeque::new(),
            requests: 0,
            unanswered: 0,
            undecided: 0,
            unfunded: 0,
            copied: 0,
            deliveries: 0,
            cause: None,
        }));
    }

    pub fn swap(&mut self, first: LinkId, second: LinkId) {
        self.slots.swap(first.0 as usize, second.0 as usize);
    }

    pub fn remove(&mut self, id: LinkId) -> Option<Box<Link>> {
        self.slots.get_mut(id.0 as usize)?.take()
    }

    #[inline(always)]
    pub fn get(&self, id: LinkId) -> Option<&Link> {
        self.slots.get(id.0 as usize)?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.slots.get_mut(id.0 as usize)?.as_deref_mut()
    }

    /// The most requests that any one link has.
    pub fn most_requests(&self) -> usize {
        self.slots.iter().flatten().map(|link| link.requests).max().unwrap_or(0)
    }

    pub fn ids(&self) -> impl Iterator<Item = LinkId> {
        (0..).zip(&self.slots).filter(|(_, link)| link.is_some()).map(|(index, _)| LinkId(index))
    }
}

impl Index<LinkId> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, id: LinkId) -> &Link {
        self.get(id).expect("a link is used only until it closes")
    }
}

impl IndexMut<LinkId> for Links {
    #[inline(always)]
    fn index_mut(&mut self, id: LinkId) -> &mut Link {
        self.get_mut(id).expect("a link is used only until it closes")
    }
}
