//! Which of an endpoint's grants of device memory still hold.
//!
//! A peer's mapping of an allocation outlasts any grant, and its copy cannot be stopped from here.
//! So each grant has a serial number, which stands in the endpoint's segment until it is revoked.
//! A copy counts only if the number is still there when the copy has ended.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;

use hashbrown::HashMap;
use weft_transport::Ticket;

use crate::endpoint_segment::{EndpointSegment, SERIALS};
use crate::memory::Memory;
use crate::segment::Window;

/// Never zero. Its remainder by [`SERIALS`] is its place.
pub type Serial = u64;

fn offset(serial: Serial) -> usize {
    8 * (serial % SERIALS as u64) as usize
}

/// Whether a peer's grant still holds.
pub fn holds(peer: &EndpointSegment, serial: Serial) -> bool {
    // The copy's loads come first.
    fence(Acquire);
    serial != 0 && peer.serials.load(offset(serial), SeqCst) == serial
}

/// The sender's side.
pub struct ValidGrants {
    serials: Window<{ 8 * SERIALS }>,
    by_ticket: HashMap<Ticket, Serial>,
    last: Serial,
}

impl ValidGrants {
    pub fn new(own: &EndpointSegment) -> Self {
        Self { serials: own.serials.clone(), by_ticket: HashMap::new(), last: 0 }
    }

    /// A number for a new grant, unless its place is taken.
    pub fn issue(&mut self, ticket: Ticket) -> Option<Serial> {
        self.last += 1;
        (self.serials.load(offset(self.last), SeqCst) == 0).then(|| {
            self.serials.store(offset(self.last), self.last, SeqCst);
            self.by_ticket.insert(ticket, self.last);
            self.last
        })
    }

    #[inline]
    pub fn revoke(&mut self, ticket: Ticket) {
        if let Some(serial) = self.by_ticket.remove(&ticket) {
            self.serials.store(offset(serial), 0, SeqCst);
            // The peer must see this before any change to the payload.
            fence(Release);
        }
    }
}

impl Drop for ValidGrants {
    fn drop(&mut self) {
        self.by_ticket.values().for_each(|&serial| self.serials.store(offset(serial), 0, SeqCst));
        fence(Release);
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_peer_sees_a_grant_hold_until_it_is_revoked_or_dropped() {
        let (own, file) = EndpointSegment::create().unwrap();
        let peer = EndpointSegment::map_peer(file.as_fd()).unwrap();
        let mut grants = ValidGrants::new(&own);
        let [first, second] = [1, 2].map(|ticket| grants.issue(Ticket(ticket)).unwrap());
        grants.revoke(Ticket(1));
        // Later grants take the place of the first, and pass over that of the second.
        let later = (3..).take(SERIALS).filter_map(|ticket| grants.issue(Ticket(ticket)));
        assert_eq!(later.count(), SERIALS - 1);
        assert_eq!([0, first, second].map(|serial| holds(&peer, serial)), [false, false, true]);
        drop(grants);
        assert!(!holds(&peer, second));
    }
}
