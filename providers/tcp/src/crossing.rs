//! Settling on one connection when two peers call each other at once.
//!
//! The engine sends on whichever link to a peer opens first. Two peers that chose differently would
//! each pay for packets that only acknowledge. So the one with the lower address lets the other's
//! call wait for its welcome until its own is through, which then opens first at both ends.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weft_transport::LinkId;

use crate::lobby::Arrival;

/// How long a caller waits for our own call, which may never get through, as to a client behind NAT.
pub const RIGHT_OF_WAY: Duration = Duration::from_millis(100);

#[derive(Debug)]
struct Crossing {
    call: LinkId,
    waiting: Option<(Arrival, Instant)>,
}

/// Our calls to higher addresses.
#[derive(Debug, Default)]
pub struct Crossings(HashMap<SocketAddr, Crossing>);

impl Crossings {
    pub fn expect(&mut self, peer: SocketAddr, call: LinkId) {
        self.0.entry(peer).or_insert(Crossing { call, waiting: None });
    }

    /// Keeps a caller whom we are calling right now, and gives any other back.
    pub fn detain(
        &mut self,
        arrival: Arrival,
        is_ringing: impl FnOnce(LinkId) -> bool,
    ) -> Option<Arrival> {
        match self.0.get_mut(&arrival.peer()) {
            Some(Crossing { call, waiting: waiting @ None }) if is_ringing(*call) => {
                *waiting = Some((arrival, Instant::now() + RIGHT_OF_WAY));
                None
            }
            _ => Some(arrival),
        }
    }

    /// Our call has ended, one way or another. Gives the caller that waited for it.
    pub fn end(&mut self, peer: SocketAddr) -> Option<Arrival> {
        self.0.remove(&peer)?.waiting.map(|(arrival, _)| arrival)
    }

    /// The callers that have waited long enough.
    pub fn overdue(&mut self, now: Instant) -> Vec<Arrival> {
        let due = self.0.values_mut().filter_map(|it| it.waiting.take_if(|(_, due)| *due <= now));
        due.map(|(arrival, _)| arrival).collect()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.values().filter_map(|crossing| Some(crossing.waiting.as_ref()?.1)).min()
    }
}
