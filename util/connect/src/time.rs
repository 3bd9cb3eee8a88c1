//! Points in time, and two kinds of timer. The caller reads the clock.

use std::time::{Duration, Instant};

/// The least time between two passes over an endpoint's calls, since each pass visits them all.
pub const TICK_SPACING: Duration = Duration::from_millis(1);

/// A point in time: an `Instant`, or nanoseconds since any start.
pub trait Time: Copy + Ord {
    /// The time that much later.
    fn after(self, span: Duration) -> Self;

    /// How long after `earlier` it is, or zero.
    fn since(self, earlier: Self) -> Duration;
}

impl Time for Instant {
    fn after(self, span: Duration) -> Self {
        self + span
    }

    fn since(self, earlier: Self) -> Duration {
        self.saturating_duration_since(earlier)
    }
}

impl Time for u64 {
    fn after(self, span: Duration) -> Self {
        self.saturating_add(span.as_nanos().try_into().unwrap_or(Self::MAX))
    }

    fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.saturating_sub(earlier))
    }
}

/// The earliest of the deadlines that were set since it last expired.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timer(Option<Instant>);

impl Timer {
    /// Makes it expire no later than `deadline`, if there is one.
    pub fn expire_by(&mut self, deadline: impl Into<Option<Instant>>) {
        self.0 = self.0.into_iter().chain(deadline.into()).min();
    }

    /// Makes it expire no earlier than `earliest`.
    pub fn delay_until(&mut self, earliest: Instant) {
        self.0 = self.0.map(|due| due.max(earliest));
    }

    /// When it expires.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.0
    }

    /// Whether it has expired. It is then unset.
    #[inline]
    pub fn take_expired(&mut self, now: Instant) -> bool {
        self.0.take_if(|due| *due <= now).is_some()
    }
}

/// A timer that starts again whenever it is found expired.
#[derive(Clone, Copy, Debug)]
pub struct Interval {
    period: Duration,
    due: Instant,
}

impl Interval {
    /// One that first expires a period from now.
    pub fn new(period: Duration, now: Instant) -> Self {
        Self { period, due: now + period }
    }

    /// When it next expires.
    pub fn deadline(&self) -> Instant {
        self.due
    }

    /// Whether it has expired. It then starts again from now.
    pub fn take_expired(&mut self, now: Instant) -> bool {
        let expired = self.due <= now;
        if expired {
            self.due = now + self.period;
        }
        expired
    }
}
