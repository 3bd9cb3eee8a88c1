//! Tells a subflow that is cut from a peer that is slow.
//!
//! Time is counted in ticks. However long this process was stopped, that makes one tick.

use std::mem;
use std::time::Duration;

/// The least time between two ticks. Whoever has received data says so by its next tick.
pub const TICK: Duration = Duration::from_millis(100);
/// Ticks without an answer that is due, after which all rails are dialled and probed.
pub const SUSPECT_AFTER: u8 = 4;
/// Ticks in which the peer was heard elsewhere, after which a probed subflow is given up.
const LOST_AFTER: u8 = 6;

/// How long one subflow has been silent.
#[derive(Default)]
pub struct Silence {
    was_heard: bool,
    has_moved: bool,
    is_probed: bool,
    quiet: u8,
    missed: u8,
}

impl Silence {
    #[inline]
    pub fn heard(&mut self) {
        self.was_heard = true;
    }

    /// A direct transfer has got through. That shows the rail to work, but not the peer to listen.
    #[inline]
    pub fn moved(&mut self) {
        self.has_moved = true;
    }

    /// Whether one has since the last tick.
    pub fn has_moved(&self) -> bool {
        self.has_moved
    }

    pub fn answered(&mut self) {
        self.is_probed = false;
    }

    /// Whether anything has arrived since the last tick.
    pub fn was_heard(&self) -> bool {
        self.was_heard
    }

    /// Notes a frame that the peer answers at once. Returns false if one is unanswered already.
    pub fn probe(&mut self) -> bool {
        !mem::replace(&mut self.is_probed, true)
    }

    pub fn is_probed(&self) -> bool {
        self.is_probed
    }

    pub fn tick(&mut self, awaits_ack: bool, peer_was_heard: bool) {
        let works = mem::take(&mut self.was_heard) | mem::take(&mut self.has_moved);
        if works || !(awaits_ack || self.is_probed) {
            (self.quiet, self.missed) = (0, 0);
        } else {
            self.quiet = self.quiet.saturating_add(1);
            self.missed = self.missed.saturating_add((self.is_probed && peer_was_heard).into());
        }
    }

    pub fn is_suspect(&self) -> bool {
        self.quiet >= SUSPECT_AFTER
    }

    pub fn is_lost(&self) -> bool {
        self.missed >= LOST_AFTER
    }
}
