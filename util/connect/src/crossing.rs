//! Settling on one link when two peers call each other at once.
//!
//! The engine sends on whichever link to a peer opens first. If the two ends chose differently,
//! each link would carry one direction, and pay for its own acknowledgements or polls. So the peer
//! with the lower address holds the other's call back until its own is through, which then opens
//! first at both ends.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::{Duration, Instant};

use weft_transport::LinkId;

/// How long a caller is held. Our own call may never get through, as to a client behind NAT.
pub const CROSSING_TIMEOUT: Duration = Duration::from_millis(100);

/// One endpoint's calls to higher addresses `A`, and the callers `C` that wait for them.
#[derive(Debug)]
pub struct Crossings<A, C> {
    own: A,
    calls: BTreeMap<A, LinkId>,
    held: BTreeMap<A, (C, Instant)>,
}

impl<A: Ord + Clone, C> Crossings<A, C> {
    /// For the endpoint with this address.
    pub fn new(own: A) -> Self {
        Self { own, calls: BTreeMap::new(), held: BTreeMap::new() }
    }

    /// We have begun to call a peer.
    pub fn call_started(&mut self, peer: &A, call: LinkId) {
        if self.own < *peer {
            self.calls.entry(peer.clone()).or_insert(call);
        }
    }

    /// A caller has proved itself. Holds it if our call to it goes first and `is_under_way`, which
    /// it is not between attempts. Otherwise gives it back, to be welcomed.
    pub fn hold(
        &mut self,
        peer: &A,
        caller: C,
        now: Instant,
        is_under_way: impl FnOnce(LinkId) -> bool,
    ) -> Option<C> {
        if self.calls.get(peer).is_some_and(|&call| is_under_way(call))
            && let Entry::Vacant(place) = self.held.entry(peer.clone())
        {
            place.insert((caller, now + CROSSING_TIMEOUT));
            return None;
        }
        Some(caller)
    }

    /// Our call has opened, failed or been closed. Gives the caller that waited for it.
    pub fn call_ended(&mut self, peer: &A, call: LinkId) -> Option<C> {
        if self.calls.get(peer) != Some(&call) {
            return None;
        }
        self.calls.remove(peer);
        self.held.remove(peer).map(|(caller, _)| caller)
    }

    /// When the next caller has waited long enough.
    pub fn deadline(&self) -> Option<Instant> {
        self.held.values().map(|&(_, due)| due).min()
    }

    /// Gives back the callers that have waited long enough, to be welcomed.
    pub fn take_expired(&mut self, now: Instant) -> Vec<C> {
        let expired = self.held.extract_if(.., |_, (_, due)| *due <= now);
        expired.map(|(_, (caller, _))| caller).collect()
    }
}
