//! Flow control of messages on one link.
//!
//! A sender spends a message credit on each message or announcement, and byte credits on eager
//! payload. The receiver gives them back at once, unless it holds too many unexpected messages; then
//! it withholds them until a match, and says so. Without byte credits a sender waits for them, or
//! announces if they are withheld, so a message that nobody wants never blocks one behind it.
//!
//! A link starts with most of its credits withheld. The receiver gives them when the link opens,
//! unless departed peers have left it too much.

use crate::limits::{ALWAYS_EAGER, BYTE_WINDOW, FIRST_BYTES, FIRST_MESSAGES, MESSAGE_WINDOW};
use crate::wire::{Frame, Violation};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credits {
    pub bytes: usize,
    pub messages: usize,
}

impl Credits {
    pub const WINDOW: Self = Self { bytes: BYTE_WINDOW, messages: MESSAGE_WINDOW };
    pub const FIRST: Self = Self { bytes: FIRST_BYTES, messages: FIRST_MESSAGES };
    pub const ANNOUNCEMENT: Self = Self { bytes: 0, messages: 1 };

    /// The cost of an eager message.
    #[inline(always)]
    pub fn of(len: usize) -> Self {
        Self { bytes: if len > ALWAYS_EAGER { len } else { 0 }, messages: 1 }
    }

    #[inline(always)]
    pub fn covers(self, cost: Self) -> bool {
        self.bytes >= cost.bytes && self.messages >= cost.messages
    }

    #[inline(always)]
    pub fn add(&mut self, amount: Self) {
        self.bytes += amount.bytes;
        self.messages += amount.messages;
    }

    #[inline(always)]
    pub fn subtract(&mut self, amount: Self) {
        self.bytes -= amount.bytes;
        self.messages -= amount.messages;
    }
}

/// The receiver's account of what the sender has spent.
pub struct OwedCredits {
    owed: Credits,
    withheld: Credits,
    /// The message credits that the sender has had in all.
    given: u64,
}

impl OwedCredits {
    /// For a sender that starts with these credits.
    pub fn new(first: Credits) -> Self {
        let mut withheld = Credits::WINDOW;
        withheld.subtract(first);
        Self { owed: Credits::default(), withheld, given: first.messages as u64 }
    }

    /// How many messages and announcements have been matched or kept.
    pub fn messages_arrived(&self) -> u64 {
        self.given + (self.owed.messages + self.withheld.messages) as u64 - MESSAGE_WINDOW as u64
    }

    /// Checks a cost before memory is set aside for it.
    pub fn admit(&self, mut cost: Credits) -> Result<(), Violation> {
        cost.add(self.owed);
        cost.add(self.withheld);
        if Credits::WINDOW.covers(cost) {
            Ok(())
        } else {
            Err("more messages than it had credit for")
        }
    }

    /// Notes credit to give back. Returns whether that has become urgent.
    #[inline(always)]
    pub fn owe(&mut self, amount: Credits) -> bool {
        self.owed.add(amount);
        self.is_urgent()
    }

    /// Whether half of what the sender can still get is owed.
    #[inline(always)]
    pub fn is_urgent(&self) -> bool {
        2 * self.owed.bytes + self.withheld.bytes >= BYTE_WINDOW
            || 2 * self.owed.messages + self.withheld.messages >= MESSAGE_WINDOW
    }

    pub fn withhold(&mut self, amount: Credits) {
        self.withheld.add(amount);
    }

    /// An unexpected message of this cost was matched. Returns whether that frees withheld credit.
    pub fn release(&mut self, cost: Credits) -> bool {
        let Credits { bytes, messages } = self.withheld;
        let freed = Credits { bytes: bytes.min(cost.bytes), messages: messages.min(cost.messages) };
        self.withheld.subtract(freed);
        self.owed.add(freed);
        freed != Credits::default()
    }

    /// Whether enough is owed to send it along with a message that goes that way anyway.
    #[inline(always)]
    pub fn should_piggyback(&self) -> bool {
        self.owed.bytes >= BYTE_WINDOW / 4
    }

    /// The frame that gives back all that is owed.
    pub fn repay(&mut self) -> Frame<'static> {
        let Credits { bytes, messages } = std::mem::take(&mut self.owed);
        self.given += messages as u64;
        Frame::Credit { bytes, messages, full: self.withheld.bytes > 0 }
    }
}
