//! What an endpoint's unmatched messages cost, and when that is too much.
//!
//! Bytes that a sender had credit for must be stored when they arrive, so memory cannot be allowed
//! to run out. As the backlog grows it checks for room to spare, and without any it stops early.

use crate::credit::Amount;
use crate::limits::{UNMATCHED_BYTES, UNMATCHED_MESSAGES};

/// The growth between two checks: about a mebibyte of either.
const STEP: Amount = Amount { bytes: 1 << 20, messages: 2048 };

/// How much of the room that a backlog once had is still counted on after it has shrunk.
const TRUSTED: Amount = Amount { bytes: 8 * STEP.bytes, messages: 8 * STEP.messages };

/// Above the sizes from which glibc's allocator learns, so that a check leaves no trace.
const SPARE: usize = 33 << 20;

pub struct Backlog {
    held: Amount,
    /// How much may be held before the next check.
    checked: Amount,
    budget: Amount,
    warned: bool,
}

const BUDGET: Amount = Amount { bytes: UNMATCHED_BYTES, messages: UNMATCHED_MESSAGES };

impl Default for Backlog {
    fn default() -> Self {
        Self { held: Amount::default(), checked: STEP, budget: BUDGET, warned: false }
    }
}

impl Backlog {
    /// Adds a message, and gives the part of its cost to withhold from the sender.
    #[inline]
    pub fn add(&mut self, cost: Amount) -> Amount {
        self.held.add(cost);
        if !self.checked.covers(self.held) {
            self.check();
        }
        Amount {
            bytes: if self.held.bytes > self.budget.bytes { cost.bytes } else { 0 },
            messages: if self.held.messages > self.budget.messages { cost.messages } else { 0 },
        }
    }

    #[inline]
    pub fn subtract(&mut self, cost: Amount) {
        self.held.subtract(cost);
        self.checked.bytes = self.checked.bytes.min(self.held.bytes + TRUSTED.bytes);
        self.checked.messages = self.checked.messages.min(self.held.messages + TRUSTED.messages);
    }

    /// Whether peers that are gone have left more than a whole budget: each of the `links` that
    /// live can have added only its window.
    pub fn is_swamped(&self, links: usize) -> bool {
        self.held.bytes > 2 * self.budget.bytes + links * Amount::WINDOW.bytes
            || self.held.messages > 2 * self.budget.messages + links * Amount::WINDOW.messages
    }

    #[cold]
    fn check(&mut self) {
        let mut spare = Vec::<u8>::new();
        let has_room = spare.try_reserve_exact(SPARE).is_ok();
        drop(std::hint::black_box(spare));
        if has_room {
            self.budget = BUDGET;
            self.checked.bytes = self.checked.bytes.max(self.held.bytes + STEP.bytes);
            self.checked.messages = self.checked.messages.max(self.held.messages + STEP.messages);
            return;
        }
        // `checked` stays, so each further message looks again whether memory is back.
        self.budget.bytes = self.checked.bytes.min(BUDGET.bytes);
        self.budget.messages = self.checked.messages.min(BUDGET.messages);
        if !std::mem::replace(&mut self.warned, true) {
            tracing::warn!(
                "memory is running out: senders keep their messages until they are matched"
            );
        }
    }
}
