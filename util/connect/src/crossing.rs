//! Settling on one link when two peers call each other at once.
//!
//! The engine sends on whichever link to a peer opens first. If the two ends chose differently,
//! each link would carry one direction, and pay for its own acknowledgements or polls. So the peer
//! with the lower address holds the other's call back until its own is through, which then opens
//! first at both ends.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use weft_transport::LinkId;

/// How long a caller is held. Our own call may never get through, as to a client behind NAT.
/// A stop of this process may cut that short, which only lets the caller in sooner.
pub const CROSSING_TIMEOUT: Duration = Duration::from_millis(100);

/// One endpoint's calls to higher addresses `A`, and the callers `C` that wait for them.
#[derive(Debug)]
pub struct Crossings<A, C> {
    own: A,
    calls: BTreeMap<A, LinkId>,
    held: BTreeMap<A, (C, Instant)>,
    /// Oldest first. The first is that of a held caller; others may have been given back.
    deadlines: VecDeque<(A, Instant)>,
}

impl<A: Ord + Clone, C> Crossings<A, C> {
    /// For the endpoint with this address.
    pub fn new(own: A) -> Self {
        Self { own, calls: BTreeMap::new(), held: BTreeMap::new(), deadlines: VecDeque::new() }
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
            self.deadlines.push_back((peer.clone(), now + CROSSING_TIMEOUT));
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
        self.release(peer)
    }

    /// When the next caller has waited long enough.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadlines.front().map(|&(_, due)| due)
    }

    /// Gives back the callers that have waited long enough, to be welcomed.
    pub fn take_expired(&mut self, now: Instant) -> Vec<C> {
        let mut expired = Vec::new();
        while let Some((peer, _)) = self.deadlines.front().filter(|(_, due)| *due <= now).cloned() {
            expired.extend(self.release(&peer));
        }
        expired
    }

    fn release(&mut self, peer: &A) -> Option<C> {
        let (caller, _) = self.held.remove(peer)?;
        while let Some((first, due)) = self.deadlines.front()
            && self.held.get(first).is_none_or(|(_, held_until)| held_until != due)
        {
            self.deadlines.pop_front();
        }
        Some(caller)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_is_held_again_waits_its_full_time() {
        let (mut crossings, start) = (Crossings::new(0), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        for (peer, millis) in [(1, 0), (2, 10), (3, 20), (2, 30)] {
            crossings.call_ended(&peer, LinkId(peer));
            crossings.call_started(&peer, LinkId(peer));
            assert_eq!(crossings.hold(&peer, millis, at(millis), |_| true), None);
        }
        assert_eq!(crossings.call_ended(&1, LinkId(1)), Some(0));
        assert_eq!(crossings.deadline(), Some(at(120)));
        assert_eq!(crossings.take_expired(at(129)), [20]);
        assert_eq!(crossings.take_expired(at(130)), [30]);
        assert_eq!(crossings.deadline(), None);
    }
}
