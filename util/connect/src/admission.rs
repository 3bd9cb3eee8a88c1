//! Callers that have yet to finish their handshake.
//!
//! Anyone can call, so such *half-open* callers are limited in number and in time. One that finds
//! no room waits in a backlog or calls again.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::Time;

/// The most half-open callers of one endpoint.
pub const HALF_OPEN_LIMIT: usize = 256;
/// How long a caller has for its handshake.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it has while there is no room for others.
const TIMEOUT_WHEN_FULL: Duration = Duration::from_secs(1);

/// One endpoint's half-open callers, by the transport's keys `K`.
#[derive(Debug)]
pub struct Admission<K, T = Instant> {
    /// With the time at which each came, oldest first.
    callers: VecDeque<(K, T)>,
}

impl<K, T> Default for Admission<K, T> {
    fn default() -> Self {
        Self { callers: VecDeque::new() }
    }
}

impl<K: PartialEq, T: Time> Admission<K, T> {
    /// Whether another caller may enter.
    pub fn has_room(&self) -> bool {
        self.callers.len() < HALF_OPEN_LIMIT
    }

    /// A caller begins its handshake. There must be room.
    pub fn enter(&mut self, caller: K, now: T) {
        assert!(self.has_room(), "too many half-open callers");
        debug_assert!(self.callers.iter().all(|(other, _)| *other != caller), "it is here already");
        self.callers.push_back((caller, now));
    }

    /// A handshake has ended, well or badly. Returns whether that was a half-open caller.
    pub fn leave(&mut self, caller: &K) -> bool {
        let place = self.callers.iter().position(|(other, _)| other == caller);
        place.and_then(|place| self.callers.remove(place)).is_some()
    }

    /// When the next caller's time is up. It comes closer when the last place is taken.
    pub fn deadline(&self) -> Option<T> {
        self.callers.front().map(|&(_, since)| since.after(self.timeout()))
    }

    /// Removes the callers whose time is up, for the transport to drop.
    pub fn take_expired(&mut self, now: T) -> Vec<K> {
        let timeout = self.timeout();
        let expired = self.callers.iter().take_while(|(_, since)| since.after(timeout) <= now);
        let count = expired.count();
        self.callers.drain(..count).map(|(caller, _)| caller).collect()
    }

    fn timeout(&self) -> Duration {
        if self.has_room() { HANDSHAKE_TIMEOUT } else { TIMEOUT_WHEN_FULL }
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
