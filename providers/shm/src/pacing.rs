//! When a poll takes the slow path, and when it offers the core to other threads.
//!
//! While messages flow there is no system call. Once polls have found nothing for a while, the
//! peer that we wait for may be waiting for this very core.

#![forbid(unsafe_code)]

use std::thread;
use std::time::{Duration, Instant};

/// Polls between two looks at the clock.
const POLLS: u32 = 256;
/// How long polls must find nothing before the core is offered.
const IDLE_AFTER: Duration = Duration::from_micros(50);
/// Polls between two looks at the clock while other threads want the core.
const CONTENDED_POLLS: u32 = 16;
/// A yield that took this long ran another thread.
const SWITCHED: Duration = Duration::from_micros(2);
/// How long the core counts as contended after such a yield.
const CONTENDED_FOR: Duration = Duration::from_millis(1);

pub struct Pacing {
    countdown: u32,
    busy: bool,
    idle_since: Instant,
    contended_until: Instant,
    may_yield: bool,
}

impl Pacing {
    pub fn new(may_yield: bool) -> Self {
        let now = Instant::now();
        Self { countdown: POLLS, busy: false, idle_since: now, contended_until: now, may_yield }
    }

    /// Counts a poll. Returns whether it is to take the slow path.
    #[inline(always)]
    pub fn tick(&mut self) -> bool {
        self.countdown -= 1;
        self.countdown == 0
    }

    /// Has the next poll take the slow path.
    pub fn expedite(&mut self) {
        self.countdown = 1;
    }

    /// Notes that bytes have moved.
    #[inline(always)]
    pub fn note_traffic(&mut self) {
        self.busy = true;
    }

    /// Starts the next round of polls. Returns whether there has been no traffic for a while.
    pub fn restart(&mut self, now: Instant) -> bool {
        let contended = now < self.contended_until;
        self.countdown = if contended { CONTENDED_POLLS } else { POLLS };
        if std::mem::take(&mut self.busy) {
            self.idle_since = now;
            return false;
        }
        contended || now - self.idle_since >= IDLE_AFTER
    }

    /// Lets another thread have the core, if one wants it.
    pub fn yield_core(&mut self) {
        let before = Instant::now();
        if self.may_yield {
            thread::yield_now();
        }
        self.idle_since = Instant::now();
        let switched = self.idle_since - before >= SWITCHED;
        self.contended_until = if switched { self.idle_since + CONTENDED_FOR } else { before };
    }
}
