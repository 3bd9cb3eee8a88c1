//! When to ask a peer again, for a transport that sends its own probes.
//!
//! Times are nanoseconds since any start, because each packet moves the deadline.

use std::fmt::Display;
use std::time::Duration;

use weft_api::Result;

use crate::{Liveness, Policy, Stopwatch, USUAL_LATENESS};

/// The longest gap between two probes.
const LONGEST_RETRY: u64 = 500_000_000;
/// The longest silence on an idle link.
const LONGEST_IDLE: u64 = 30_000_000_000;
/// Stands for no timeout, and leaves room to add to it.
const NEVER: u64 = u64::MAX / 2;

/// One link's probes. A repeated greeting or a retransmission counts as one.
#[derive(Debug)]
pub struct Prober {
    policy: Policy,
    limit: u64,
    heard: u64,
    /// When the wait for news began, or the last probe was sent.
    waiting_since: u64,
    /// Probes since the last news. A peer whose window stays shut answers, but brings none.
    probes: u32,
    /// The silence before the first probe that has no answer, and the time since that probe.
    unanswered: Option<(Duration, Stopwatch<u64>)>,
    liveness: Liveness,
}

impl Prober {
    /// For a link that starts now.
    pub fn new(policy: Policy, now: u64) -> Self {
        let limit = policy.timeout.0.map_or(NEVER, |it| it.as_nanos().min(NEVER.into()) as u64);
        Self {
            policy,
            limit,
            heard: now,
            waiting_since: now,
            probes: 0,
            unanswered: None,
            liveness: Liveness::default(),
        }
    }

    /// The peer has answered. With `news`, it has also made progress, which ends the back-off.
    #[inline]
    pub fn heard(&mut self, now: u64, news: bool) {
        (self.heard, self.unanswered) = (now, None);
        self.liveness.heard();
        if news {
            self.begin_waiting(now);
        }
    }

    /// Something that needs an answer has been sent on an idle link.
    #[inline]
    pub fn begin_waiting(&mut self, now: u64) {
        (self.waiting_since, self.probes) = (now, 0);
    }

    /// When the next probe is due. If an answer is `expected`, it should take `round_trip`.
    #[inline]
    pub fn deadline(&self, expected: bool, round_trip: u64) -> u64 {
        if expected || self.unanswered.is_some() {
            let backed_off = round_trip.saturating_mul(1 << self.probes.min(20));
            self.waiting_since + backed_off.min(self.longest_retry())
        } else {
            self.heard + self.longest_idle()
        }
    }

    /// The deadline has passed. Unless this gives the peer up, the transport sends a probe.
    pub fn overdue(&mut self, peer: impl Display, symptom: &str, now: u64) -> Result<()> {
        (self.waiting_since, self.probes) = (now, self.probes.saturating_add(1));
        let [retry, idle] = [self.longest_retry(), self.longest_idle()].map(Duration::from_nanos);
        let (before, since) = self.unanswered.get_or_insert_with(|| {
            let silence = Duration::from_nanos(now.saturating_sub(self.heard));
            let was_stopped = silence > idle + retry + USUAL_LATENESS;
            (if was_stopped { Duration::ZERO } else { silence }, Stopwatch::start(retry, now))
        });
        let unanswered = since.read(now);
        // The silence of an idle link draws no warning.
        let is_suspect = unanswered >= Duration::from_nanos(self.limit / 2);
        let missing = if is_suspect { *before + unanswered } else { unanswered };
        self.liveness.judge(self.policy, peer, missing, symptom)
    }

    #[inline]
    fn longest_retry(&self) -> u64 {
        LONGEST_RETRY.min(self.limit / 16)
    }

    #[inline]
    fn longest_idle(&self) -> u64 {
        LONGEST_IDLE.min(self.limit / 4)
    }
}
