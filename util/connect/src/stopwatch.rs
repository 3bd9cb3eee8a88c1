//! Time for which this process has run, which is all that counts against a peer.
//!
//! The clock goes on while a process is stopped by a signal, a debugger or a frozen cgroup, and
//! nothing says that it was. So a wait asks to be looked at in short steps, and takes a look that
//! comes much too late for a stop.

use std::time::{Duration, Instant};

use crate::Time;

/// How late a look may be in a process that runs. The service thread visits a domain whose
/// application is polling every 100 ms.
pub const USUAL_LATENESS: Duration = Duration::from_millis(200);

/// Measures one wait. A stop of any length adds at most a step and [`USUAL_LATENESS`] to it.
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch<T = Instant> {
    step: Duration,
    last_look: T,
    elapsed: Duration,
}

impl<T: Time> Stopwatch<T> {
    /// Starts one that is to be [read](Self::read) at least once in each `step`.
    pub fn start(step: Duration, now: T) -> Self {
        Self { step, last_look: now, elapsed: Duration::ZERO }
    }

    /// For how long this process has run since the start.
    pub fn read(&mut self, now: T) -> Duration {
        self.elapsed += now.since(self.last_look).min(self.step + USUAL_LATENESS);
        self.last_look = self.last_look.max(now);
        self.elapsed
    }

    /// When to read it next, in order to see it reach `limit`.
    pub fn deadline(&self, limit: Duration) -> T {
        self.last_look.after(limit.saturating_sub(self.elapsed).min(self.step))
    }
}

/// The longest [`polling_pause`], and so the step of a stopwatch for a wait that polls.
pub const POLLING_STEP: Duration = Duration::from_millis(10);

/// How long to sleep before polling again for something that has stood still for that long.
pub fn polling_pause(stalled: Duration) -> Duration {
    (stalled / 8).clamp(Duration::from_micros(10), POLLING_STEP)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: u64 = 1_000_000;

    #[test]
    fn usual_lateness_counts_and_a_stop_does_not() {
        let mut watch = Stopwatch::start(Duration::from_millis(100), 0);
        let readings = [100, 400, 50, 1_000_000].map(|ms| watch.read(ms * MILLISECOND).as_millis());
        assert_eq!(readings, [100, 400, 400, 700]);
        let due =
            [600, 730, 9000].map(|ms| watch.deadline(Duration::from_millis(ms)) / MILLISECOND);
        assert_eq!(due, [1_000_000, 1_000_030, 1_000_100]);
    }
}
