//! Word that a peer is gone, held until the datagrams that it overtook have been read.
//!
//! A socket gives its errors first, and a device has a queue for each direction. But a peer that has
//! just ended may have sent its last bytes before, and those count only while its link lives.

use weft_api::{Errno, Error};
use weft_lower::Report;

use crate::{Arrival, Receipt};

/// The most quotes held. One that is dropped comes again with its link's next probe.
const LIMIT: usize = 1024;

/// Polls that empty any socket's buffer once, for an endpoint that never finds it empty.
const LONGEST_HOLD: u32 = 4096;

enum Item {
    /// The start of a datagram that found nobody at its port.
    Quote(Vec<u8>),
    Failure(Receipt, Error),
}

#[derive(Default)]
pub struct BadNews {
    items: Vec<Item>,
    /// How many of the first were there when `polls` was last zero.
    aged: usize,
    polls: u32,
}

impl BadNews {
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Takes the report of an operation that nobody posted, if it is about a closed port.
    pub fn hold_quote(&mut self, report: &Report) -> bool {
        let failure = report
            .failure()
            .filter(|failure| failure.error.errno() == Errno::ECONNREFUSED && failure.is_receive);
        if let Some(failure) = failure.filter(|_| self.items.len() < LIMIT) {
            self.items.push(Item::Quote(failure.data.to_vec()));
        }
        failure.is_some()
    }

    pub fn hold_failure(&mut self, receipt: Receipt, cause: Error) {
        self.items.push(Item::Failure(receipt, cause));
    }

    /// Follows each poll, and gives what nothing can be waiting behind any more.
    #[inline]
    pub fn release(&mut self, found_nothing: bool, mut each: impl FnMut(Arrival<'_>)) {
        if self.items.is_empty() {
            return;
        }
        if self.polls == 0 || found_nothing {
            self.aged = self.items.len();
        }
        self.polls += 1;
        if found_nothing || self.polls == LONGEST_HOLD {
            self.polls = 0;
            self.items.drain(..self.aged).for_each(|item| match &item {
                Item::Quote(quote) => each(Arrival::Unreachable(quote)),
                Item::Failure(receipt, cause) => each(Arrival::Failed(*receipt, cause)),
            });
        }
    }
}
