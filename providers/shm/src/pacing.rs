//! When a polling endpoint stops to do its chores, and when it offers its core to others.
//!
//! While messages flow there is no system call. Once polls have found nothing for a while, the
//! peer that we wait for may be waiting for this very core.

#![forbid(unsafe_code)]

use std::thread;
use std::time::{Duration, Instant};

/// Polls between two looks at the clock.
const POLLS: u32 = 256;
const PATIENCE: Duration = Duration::from_micros(50);
/// The same, while other threads want the core.
const CROWDED_POLLS: u32 = 16;
/// A yield that took this long ran another thread.
const SWITCHED: Duration = Duration::from_micros(2);
const CROWDED_FOR: Duration = Duration::from_millis(1);

pub struct Pacing {
    countdown: u32,
    busy: bool,
    idle_since: Instant,
    crowded_until: Instant,
    may_yield: bool,
}

impl Pacing {
    pub fn new(may_yield: bool) -> Self {
        let now = Instant::now();
        Self { countdown: POLLS, busy: false, idle_since: now, crowded_until: now, may_yield }
    }

    /// Counts a poll. Returns whether chores are due.
    #[inline(always)]
    pub fn tick(&mut self) -> bool {
        self.countdown -= 1;
        self.countdown == 0
    }

    /// Has the next poll do the chores.
    pub fn hurry(&mut self) {
        self.countdown = 1;
    }

    /// Notes that bytes have moved.
    #[inline(always)]
    pub fn note_traffic(&mut self) {
        self.busy = true;
    }

    /// Starts the next round of polls. Returns whether there has been no traffic for a while.
    pub fn restart(&mut self, now: Instant) -> bool {
        let crowded = now < self.crowded_until;
        self.countdown = if crowded { CROWDED_POLLS } else { POLLS };
        if std::mem::take(&mut self.busy) {
            self.idle_since = now;
            return false;
        }
        crowded || now - self.idle_since >= PATIENCE
    }

    /// Lets another thread have the core, if one wants it.
    pub fn give_way(&mut self) {
        let before = Instant::now();
        if self.may_yield {
            thread::yield_now();
        }
        self.idle_since = Instant::now();
        let switched = self.idle_since - before >= SWITCHED;
        self.crowded_until = if switched { self.idle_since + CROWDED_FOR } else { before };
    }
}
