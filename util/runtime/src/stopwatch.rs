//! Timing a wait for a peer.

use std::time::{Duration, Instant};

/// Between two readings of a wait that is running, never this much time passes.
const LONGEST_STEP: Duration = Duration::from_millis(250);

/// The length of a wait, without the time for which this process was stopped.
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch {
    last: Instant,
    elapsed: Duration,
}

impl Stopwatch {
    /// One that starts now.
    pub fn start(now: Instant) -> Self {
        Self { last: now, elapsed: Duration::ZERO }
    }

    /// The time so far. It must be read after every [pause](Self::pause_after).
    pub fn read(&mut self, now: Instant) -> Duration {
        let step = now.saturating_duration_since(std::mem::replace(&mut self.last, now));
        self.elapsed += step.min(LONGEST_STEP);
        self.elapsed
    }

    /// How long to sleep before looking again at something that has stood still for that long.
    pub fn pause_after(stalled: Duration) -> Duration {
        (stalled / 8).clamp(Duration::from_micros(10), Duration::from_millis(10))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_counts_as_one_step() {
        let (start, millis) = (Instant::now(), Duration::from_millis);
        let mut watch = Stopwatch::start(start);
        assert_eq!(watch.read(start + millis(10)), millis(10));
        assert_eq!(watch.read(start + millis(600_010)), millis(260));
        assert_eq!(watch.read(start + millis(600_020)), millis(270));
    }
}
