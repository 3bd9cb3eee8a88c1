//! Callers that have yet to finish their handshake.
//!
//! Anyone can call, so such *half-open* callers are limited in number and in time. One that finds
//! no room waits in a backlog or calls again.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::{Stopwatch, Time};

/// The most half-open callers of one endpoint, where each holds a connection.
pub const HALF_OPEN_LIMIT: usize = 256;
/// How long a caller has for its handshake.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it has while others wait in a backlog.
const TIMEOUT_WHEN_CROWDED: Duration = Duration::from_secs(1);
/// The step of the stopwatch, which is short beside either time.
const STEP: Duration = Duration::from_millis(250);

/// One endpoint's half-open callers, by the transport's keys `K`.
#[derive(Debug)]
pub struct Admission<K, T = Instant> {
    limit: usize,
    timeout_when_crowded: Duration,
    is_short: bool,
    /// Runs while there are callers.
    clock: Option<Stopwatch<T>>,
    /// What it read when each came.
    callers: BTreeMap<K, Duration>,
    by_arrival: BTreeSet<(Duration, K)>,
}

/// For a listening socket, whose silent callers soon make way for those in its backlog.
impl<K, T> Default for Admission<K, T> {
    fn default() -> Self {
        Self {
            timeout_when_crowded: TIMEOUT_WHEN_CROWDED,
            ..Self::without_eviction(HALF_OPEN_LIMIT)
        }
    }
}

impl<K, T> Admission<K, T> {
    /// One whose callers get their full time even in a crowd, when their answers are most likely
    /// to wait in a queue.
    pub fn without_eviction(limit: usize) -> Self {
        Self {
            limit,
            timeout_when_crowded: HANDSHAKE_TIMEOUT,
            is_short: false,
            clock: None,
            callers: BTreeMap::new(),
            by_arrival: BTreeSet::new(),
        }
    }
}

impl<K: Copy + Ord, T: Time> Admission<K, T> {
    /// Whether another caller may enter.
    pub fn has_room(&self) -> bool {
        self.callers.len() < self.limit
    }

    /// Says whether others wait for want of descriptors or memory, which is a crowd too.
    pub fn set_shortage(&mut self, is_short: bool) {
        self.is_short = is_short;
    }

    /// A caller begins its handshake. There must be room.
    pub fn enter(&mut self, caller: K, now: T) {
        assert!(self.has_room(), "too many half-open callers");
        let now = self.read_clock(now);
        assert!(self.callers.insert(caller, now).is_none(), "a caller entered twice");
        self.by_arrival.insert((now, caller));
    }

    /// A handshake has ended, well or badly. Returns whether that was a half-open caller.
    pub fn leave(&mut self, caller: &K) -> bool {
        self.callers.remove(caller).is_some_and(|since| self.by_arrival.remove(&(since, *caller)))
    }

    /// When [`take_expired`](Self::take_expired) is next due. It may come closer when a crowd forms.
    pub fn deadline(&self) -> Option<T> {
        let &(since, _) = self.by_arrival.first()?;
        Some(self.clock?.deadline(since + self.timeout()))
    }

    /// Removes the callers whose time is up, for the transport to drop.
    pub fn take_expired(&mut self, now: T) -> Vec<K> {
        let (now, timeout) = (self.read_clock(now), self.timeout());
        let expired = self.by_arrival.iter().take_while(|(since, _)| *since + timeout <= now);
        let expired: Vec<_> = expired.map(|&(_, caller)| caller).collect();
        for caller in &expired {
            self.leave(caller);
        }
        expired
    }

    fn read_clock(&mut self, now: T) -> Duration {
        self.clock.take_if(|_| self.callers.is_empty());
        self.clock.get_or_insert(Stopwatch::start(STEP, now)).read(now)
    }

    fn timeout(&self) -> Duration {
        let is_crowded = self.is_short || !self.has_room();
        if is_crowded { self.timeout_when_crowded } else { HANDSHAKE_TIMEOUT }
    }
}

/// The address that a caller `claimed`, as this host must write it. A link-local address needs the
/// number that this host gives the interface, which is that of the address it was `seen` at.
pub fn with_local_scope(mut claimed: SocketAddr, seen: SocketAddr) -> SocketAddr {
    if let (SocketAddr::V6(claimed), SocketAddr::V6(seen)) = (&mut claimed, seen)
        && claimed.ip().is_unicast_link_local()
    {
        claimed.set_scope_id(seen.scope_id());
    }
    claimed
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// Follows the deadlines until callers are dropped.
    fn next_drop(admission: &mut Admission<u8, u64>) -> (u64, Vec<u8>) {
        loop {
            let now = admission.deadline().unwrap();
            let expired = admission.take_expired(now);
            if !expired.is_empty() {
                return (now, expired);
            }
        }
    }

    #[test]
    fn a_stop_leaves_callers_their_time() {
        let mut admission = Admission::default();
        admission.enter(1, 0);
        assert!(admission.take_expired(1000 * SECOND).is_empty());
        assert!((1009 * SECOND..1010 * SECOND).contains(&next_drop(&mut admission).0));
    }

    #[test]
    fn without_eviction_a_crowd_shortens_nobodys_time() {
        let mut admission = Admission::without_eviction(3);
        [(7, 0), (5, 1), (6, 2)].into_iter().for_each(|(caller, now)| admission.enter(caller, now));
        assert!(!admission.has_room());
        assert_eq!([5, 5].map(|caller| admission.leave(&caller)), [true, false]);
        assert_eq!(next_drop(&mut admission), (10 * SECOND, vec![7]));
        assert_eq!(next_drop(&mut admission), (10 * SECOND + 2, vec![6]));
        assert_eq!(admission.deadline(), None);
    }

    #[test]
    fn callers_have_a_second_while_a_shortage_lasts() {
        for (is_short, deadline) in [(true, SECOND), (false, 10 * SECOND)] {
            let mut admission = Admission::default();
            admission.enter(1, 0);
            admission.set_shortage(is_short);
            assert_eq!(next_drop(&mut admission), (deadline, vec![1]));
        }
    }
}
