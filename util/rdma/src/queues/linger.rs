//! The wait, at a close or at exit, for messages that the application takes as sent: those that
//! were injected, and on iWARP those that have only completed locally.

use std::time::{Duration, Instant};

use weft_connect::{POLLING_STEP, Stopwatch, polling_pause};

#[derive(Default)]
pub struct Linger {
    waited: Option<Stopwatch>,
    has_given_up: bool,
}

impl Linger {
    /// Some have yet to leave. Returns how long to pause, or `None` after the peer time-out.
    pub fn pause(&mut self, now: Instant, timeout: Option<Duration>) -> Option<Duration> {
        let waited = self.waited.get_or_insert(Stopwatch::start(POLLING_STEP, now)).read(now);
        if timeout.is_none_or(|limit| waited < limit) {
            return Some(polling_pause(waited));
        }
        if !std::mem::replace(&mut self.has_given_up, true) {
            tracing::warn!("closing with messages that a peer has not taken in {waited:.1?}");
        }
        None
    }
}
