//! Whether an application's polls are so far apart that peers would wait for them.

use std::time::{Duration, Instant};

use super::TICK;

/// Polls that are further apart than this are sparse. It is many times what a wake-up takes.
const GAP: Duration = Duration::from_micros(200);
/// How many polls are enough to judge by.
const SAMPLE: u32 = 16;
/// How many samples in a row must be sparse.
const STREAK: u8 = 2;

pub struct PollRate {
    /// The start of the present sample, and its polls.
    since: Instant,
    polls: u32,
    streak: u8,
}

impl PollRate {
    pub fn new(now: Instant) -> Self {
        Self { since: now, polls: 0, streak: 0 }
    }

    pub fn is_sparse(&self) -> bool {
        self.streak == STREAK
    }

    /// Counts new polls. Few of them are not sparse if the application is found `in_call`, since
    /// they may be long.
    pub fn observe(&mut self, polls: u32, in_call: bool, now: Instant) {
        self.polls = self.polls.saturating_add(polls);
        let span = now - self.since;
        if self.polls < SAMPLE && span < TICK {
            return;
        }
        if self.polls > 0 {
            // Once they are sparse, it is a call that has woken the thread.
            let is_sparse = span / self.polls > GAP && (self.is_sparse() || !in_call);
            self.streak = if is_sparse { STREAK.min(self.streak + 1) } else { 0 };
        }
        (self.since, self.polls) = (now, 0);
    }
}
