//! The round-trip time, smoothed as in RFC 6298.

use super::{MICROSECOND, MILLISECOND, Nanos};

/// How long a receiver waits for data to piggyback its acknowledgement on.
pub const ACK_DELAY: Nanos = 200 * MICROSECOND;

/// The timeout before anything was measured.
pub const FIRST_TIMEOUT: Nanos = 2 * MILLISECOND;

/// Jitter below this is the scheduler's, not the path's.
const LEAST_MARGIN: Nanos = 100 * MICROSECOND;

#[derive(Debug, Default)]
pub struct RoundTrip {
    /// Zero until the first sample.
    smoothed: Nanos,
    variation: Nanos,
}

impl RoundTrip {
    pub fn sample(&mut self, sample: Nanos) {
        if self.smoothed == 0 {
            (self.smoothed, self.variation) = (sample, sample / 2);
            return;
        }
        // A peer that was away from the library answers late, which says nothing of the path.
        let sample = sample.min(4 * self.smoothed + LEAST_MARGIN);
        self.variation = (3 * self.variation + self.smoothed.abs_diff(sample)) / 4;
        self.smoothed = (7 * self.smoothed + sample) / 8;
    }

    pub fn smoothed(&self) -> Nanos {
        self.smoothed
    }

    /// How long an answer that is sent at once may take.
    pub fn timeout(&self) -> Nanos {
        match self.smoothed {
            0 => FIRST_TIMEOUT,
            smoothed => smoothed + (4 * self.variation).max(LEAST_MARGIN),
        }
    }
}
