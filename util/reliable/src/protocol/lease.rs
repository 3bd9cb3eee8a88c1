//! For how long each side of a link knows that the other has not given it up.
//!
//! A receiver's device reads a long message from the sender's memory, and nothing can take that key
//! from it. A sender that gave the link up unheard would get its buffer back, and the read other
//! bytes. So a read counts only under a lease, and a sender outwaits the leases that it has given.

use std::ops::Range;

use super::{Nanos, SECOND};

/// What the giver waits, and the shorter time that the holder relies on.
const PROMISED: Nanos = 5 * SECOND;
const TRUSTED: Nanos = 4 * SECOND;

/// The age from which one that is in use is renewed.
const RENEW_AFTER: Nanos = SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Request {
    None,
    Due,
    Sent,
}

#[derive(Debug)]
pub struct Lease {
    /// When we asked for the one that we hold, which is before the peer gave it.
    held_since: Nanos,
    request: Request,
    given_at: Nanos,
    /// Whether the peer may have been offered something to read.
    has_offered: bool,
    /// The token of the peer's request.
    asked: Option<u64>,
}

impl Lease {
    /// The handshake gives each side its first.
    pub fn new(handshake: Range<Nanos>) -> Self {
        let (held_since, given_at) = (handshake.start, handshake.end);
        Self { held_since, request: Request::None, given_at, has_offered: false, asked: None }
    }

    /// Whether we hold one. It is renewed if it is old, and the second answer says so.
    pub fn rely(&mut self, now: Nanos) -> (bool, bool) {
        let age = now.saturating_sub(self.held_since);
        let renews = age >= RENEW_AFTER && self.request == Request::None;
        if renews {
            self.request = Request::Due;
        }
        (age < TRUSTED, renews)
    }

    #[inline]
    pub fn is_request_due(&self) -> bool {
        self.request == Request::Due
    }

    pub fn requested(&mut self) {
        self.request = Request::Sent;
    }

    pub fn on_answer(&mut self, now: Nanos, token: u64) {
        (self.held_since, self.request) = (token.clamp(self.held_since, now), Request::None);
    }

    pub fn set_offered(&mut self, has_offered: bool) {
        self.has_offered = has_offered;
    }

    pub fn on_request(&mut self, token: u64) {
        self.asked = self.asked.max(Some(token));
    }

    /// The token to send back.
    #[inline]
    pub fn answer_due(&self) -> Option<u64> {
        self.asked
    }

    pub fn answered(&mut self, now: Nanos) {
        (self.asked, self.given_at) = (None, now);
    }

    /// Until when the peer may trust what it reads here.
    pub fn promised_until(&self) -> Option<Nanos> {
        self.has_offered.then_some(self.given_at + PROMISED)
    }
}
