//! What an endpoint's unexpected messages cost, and when that is too much.
//!
//! Bytes that a sender had credit for must be stored when they arrive, so memory cannot be allowed
//! to run out. As they grow, the budget checks that there is room to spare, and without any it
//! closes the windows early.

use weft_api::headroom;

use crate::limits::BYTES_PER_UNEXPECTED;
use crate::link::Credits;

/// The growth between two checks: about a mebibyte of either.
const STEP: Credits = Credits { bytes: 1 << 20, messages: 2048 };

/// How much of the room that was once found is still counted on when less is held.
const TRUSTED: Credits = Credits { bytes: 8 * STEP.bytes, messages: 8 * STEP.messages };

/// Room for the windows of some peers, beyond what the process keeps to spare.
const SPARE: usize = 24 << 20;
/// What the tables of unexpected messages need for each, when they double.
const BYTES_PER_MESSAGE: usize = 512;

pub struct UnexpectedBudget {
    held: Credits,
    /// How much may be held before the next check.
    checked: Credits,
    /// `limit`, or less while memory is short.
    budget: Credits,
    limit: Credits,
    /// Whether it has said that memory is short.
    warned: bool,
}

/// What the messages of departed peers leave for a new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Room {
    /// Its whole windows.
    #[default]
    Ample,
    /// Only its first credits, which serve the messages that have receives.
    Scarce,
    /// Nothing, so it must wait.
    None,
}

impl UnexpectedBudget {
    pub fn new(bytes: usize) -> Self {
        let limit = Credits { bytes, messages: bytes / BYTES_PER_UNEXPECTED };
        Self { held: Credits::default(), checked: STEP, budget: limit, limit, warned: false }
    }

    /// The bytes that may be held of payloads that could as well stay with their senders.
    pub fn optional_bytes(&self) -> usize {
        self.budget.bytes / 2
    }

    pub fn messages(&self) -> usize {
        self.limit.messages
    }

    /// What senders wait beyond.
    pub fn allowed(&self) -> Credits {
        self.budget
    }

    pub fn held(&self) -> Credits {
        self.held
    }

    pub fn held_bytes(&self) -> usize {
        self.held.bytes
    }

    /// Adds a message, and gives the part of its cost to withhold from the sender.
    #[inline]
    pub fn add(&mut self, cost: Credits) -> Credits {
        self.held.add(cost);
        if !self.checked.covers(self.held) {
            self.check();
        }
        Credits {
            bytes: if self.held.bytes > self.budget.bytes { cost.bytes } else { 0 },
            messages: if self.held.messages > self.budget.messages { cost.messages } else { 0 },
        }
    }

    #[inline]
    pub fn subtract(&mut self, cost: Credits) {
        self.held.subtract(cost);
        self.checked.bytes = self.checked.bytes.min(self.held.bytes + TRUSTED.bytes);
        self.checked.messages = self.checked.messages.min(self.held.messages + TRUSTED.messages);
    }

    /// Each of the `links` that live can have added only its window, so anything past that was left
    /// by peers that are gone.
    pub fn room_for_peer(&self, links: usize) -> Room {
        let exceeds = |budgets: usize| {
            let Self { held, budget, .. } = self;
            held.bytes > budgets * budget.bytes + links * Credits::WINDOW.bytes
                || held.messages > budgets * budget.messages + links * Credits::WINDOW.messages
        };
        match exceeds(2) {
            false => Room::Ample,
            true if self.budget == self.limit && !exceeds(8) => Room::Scarce,
            true => Room::None,
        }
    }

    #[cold]
    fn check(&mut self) {
        if headroom::charge(SPARE + self.held.messages * BYTES_PER_MESSAGE).is_ok() {
            self.budget = self.limit;
            self.checked.bytes = self.checked.bytes.max(self.held.bytes + STEP.bytes);
            self.checked.messages = self.checked.messages.max(self.held.messages + STEP.messages);
            return;
        }
        // `checked` stays, so each further message looks again whether memory is back.
        self.budget.bytes = self.checked.bytes.min(self.limit.bytes);
        self.budget.messages = self.checked.messages.min(self.limit.messages);
        if !std::mem::replace(&mut self.warned, true) {
            tracing::warn!(
                "memory is running out: senders keep their messages until they are matched"
            );
        }
    }
}
