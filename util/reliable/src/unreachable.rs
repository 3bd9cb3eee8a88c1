//! Reports of closed ports, held until the datagrams that they overtook have been read.
//!
//! A socket gives its errors first. But a peer that has just ended may have sent its last bytes and
//! acknowledgements before, and those count only while its link lives.

use weft_api::Errno;
use weft_lower::Report;

/// The most reports held. One that is dropped comes again with its link's next probe.
const LIMIT: usize = 1024;

/// Polls that empty any socket's buffer once, for an endpoint that never finds it empty.
const LONGEST_HOLD: u32 = 4096;

/// The starts of datagrams that found nobody at their port.
#[derive(Default)]
pub struct HeldQuotes {
    quotes: Vec<Vec<u8>>,
    /// How many of the first were there when `polls` was last zero.
    aged: usize,
    polls: u32,
}

impl HeldQuotes {
    pub fn is_empty(&self) -> bool {
        self.quotes.is_empty()
    }

    /// Takes the report of an operation that nobody posted, if it is about a closed port.
    pub fn hold(&mut self, report: &Report) -> bool {
        let failure = report
            .failure()
            .filter(|failure| failure.error.errno() == Errno::ECONNREFUSED && failure.is_receive);
        if let Some(failure) = failure.filter(|_| self.quotes.len() < LIMIT) {
            self.quotes.push(failure.data.to_vec());
        }
        failure.is_some()
    }

    /// Follows each poll, and gives the quotes that nothing can be waiting behind any more.
    #[inline]
    pub fn release(&mut self, found_nothing: bool, mut each: impl FnMut(&[u8])) {
        if self.quotes.is_empty() {
            return;
        }
        if self.polls == 0 || found_nothing {
            self.aged = self.quotes.len();
        }
        self.polls += 1;
        if found_nothing || self.polls == LONGEST_HOLD {
            self.polls = 0;
            self.quotes.drain(..self.aged).for_each(|quote| each(&quote));
        }
    }
}
