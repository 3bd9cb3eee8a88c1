//! When to ask a peer again, and when to give up on it.

use super::{MILLISECOND, Nanos, SECOND};

/// The longest gap between two tries.
const LONGEST_RETRY: Nanos = 500 * MILLISECOND;

/// The longest silence on an idle link.
const LONGEST_IDLE: Nanos = 30 * SECOND;

/// The longest wait before a silent peer is mentioned.
const LATEST_WARNING: Nanos = 10 * SECOND;

/// What to do about a peer that has not answered in time.
#[derive(Debug, PartialEq, Eq)]
pub enum Advice {
    Retry,
    RetryAndWarn,
    GiveUp,
}

#[derive(Debug)]
pub struct Liveness {
    /// `Nanos::MAX / 2` for never.
    limit: Nanos,
    heard: Nanos,
    /// When the wait for news began, or the last try was made.
    waiting_since: Nanos,
    /// Tries since the last news. A peer whose window stays shut answers, but brings none.
    tries: u32,
    first_unanswered: Option<Nanos>,
    warned: bool,
}

impl Liveness {
    pub fn new(now: Nanos, limit: Option<Nanos>) -> Self {
        Self {
            limit: limit.unwrap_or(Nanos::MAX).min(Nanos::MAX / 2),
            heard: now,
            waiting_since: now,
            tries: 0,
            first_unanswered: None,
            warned: false,
        }
    }

    pub fn heard(&mut self, now: Nanos, news: bool) {
        (self.heard, self.first_unanswered, self.warned) = (now, None, false);
        if news {
            self.begin_waiting(now);
        }
    }

    pub fn begin_waiting(&mut self, now: Nanos) {
        (self.waiting_since, self.tries) = (now, 0);
    }

    /// When the next try is due. `timeout` is how long an answer should take.
    pub fn deadline(&self, expecting: bool, timeout: Nanos) -> Nanos {
        if expecting || self.first_unanswered.is_some() {
            let backed_off = timeout.saturating_mul(1 << self.tries.min(20));
            self.waiting_since + backed_off.min(LONGEST_RETRY).min(self.limit / 16)
        } else {
            self.heard + LONGEST_IDLE.min(self.limit / 4)
        }
    }

    /// Counts a try, now that the deadline has passed.
    pub fn overdue(&mut self, now: Nanos) -> Advice {
        (self.waiting_since, self.tries) = (now, self.tries.saturating_add(1));
        // Time in which this process was suspended, and asked nothing, is not held against the peer.
        let unanswered = now - *self.first_unanswered.get_or_insert(now);
        if now - self.heard >= self.limit && unanswered >= self.limit / 2 {
            Advice::GiveUp
        } else if !self.warned && unanswered >= LATEST_WARNING.min(self.limit / 4) {
            self.warned = true;
            Advice::RetryAndWarn
        } else {
            Advice::Retry
        }
    }
}
