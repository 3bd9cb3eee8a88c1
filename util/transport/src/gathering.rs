//! Whether to hold back a write that closely follows another, so that they leave together.
//!
//! That makes a stream ten times as fast. But a program that sends and then computes leaves the
//! bytes behind, until its next call or the service thread's visit. So an account is kept of what
//! holding has saved and cost, and it is done only while that pays.

use std::time::{Duration, Instant};

/// A burst that the application ends within this time of its last write leaves nothing behind.
const PROMPT: Duration = Duration::from_micros(1);
/// Gathering begins after so many writes in a row, of which none would have been left behind. Each
/// burst that is not ended promptly doubles the number, since that program can be prompt by chance.
const EVIDENCE: u32 = 128;
const MOST_DOUBTS: u32 = 4;
/// What a short send costs in the kernel, at least.
const SAVING: Duration = Duration::from_micros(2);
/// The most savings that are remembered. They cover a stream that loses its core now and then.
const MOST_CREDIT: Duration = Duration::from_millis(20);
/// A delay that they do not cover stops gathering for so many times its length: at first, and at
/// each further one.
const BAN_FACTORS: [u32; 4] = [32, 128, 512, 2048];
const LONGEST_BAN: Duration = Duration::from_secs(10);

/// One endpoint's account.
#[derive(Debug, Default)]
pub struct Gathering {
    credit: Duration,
    banned_until: Option<Instant>,
    /// The bans since the credit was last full.
    bans: usize,
    /// The writes that have followed another, since a burst last was not ended promptly.
    evidence: u32,
    /// The bursts that were not, since the credit was last full.
    doubts: u32,
    /// Whether this burst has had such writes, and how many of them were held.
    has_followers: bool,
    held: u32,
}

impl Gathering {
    /// A write follows another back to back. Says whether to hold it.
    #[inline]
    pub fn holds(&mut self, now: Instant) -> bool {
        (self.has_followers, self.evidence) = (true, self.evidence.saturating_add(1));
        let holds = self.held > 0
            || (self.evidence > EVIDENCE << self.doubts || !self.credit.is_zero())
                && self.banned_until.is_none_or(|until| now >= until);
        self.held = self.held.saturating_add(holds.into());
        holds
    }

    /// All that was held is about to leave. The clock is read only if writes have followed each other.
    #[inline]
    pub fn burst_ended(&mut self, last_write: Instant, now: impl FnOnce() -> Instant) {
        if std::mem::take(&mut self.has_followers) {
            self.settle(last_write, now());
        }
    }

    fn settle(&mut self, last_write: Instant, now: Instant) {
        let held = std::mem::take(&mut self.held);
        self.credit = (self.credit + SAVING * held).min(MOST_CREDIT);
        if self.credit == MOST_CREDIT {
            (self.bans, self.doubts) = (0, 0);
        }
        let delay = now - last_write;
        if delay <= PROMPT {
            return;
        }
        (self.evidence, self.credit) = (0, self.credit.saturating_sub(delay));
        self.doubts = MOST_DOUBTS.min(self.doubts + 1);
        if held > 0 && self.credit.is_zero() {
            let factor = BAN_FACTORS[self.bans.min(BAN_FACTORS.len() - 1)];
            self.banned_until = Some(now + delay.saturating_mul(factor).min(LONGEST_BAN));
            self.bans += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Until the service thread comes.
    const RESCUE: Duration = Duration::from_millis(4);

    struct Program(Gathering, Instant);

    impl Program {
        fn new() -> Self {
            Self(Gathering::default(), Instant::now())
        }

        /// Returns how many writes were held. `pause` is told whether any was.
        fn burst(&mut self, writes: u32, pause: impl Fn(bool) -> Duration) -> u32 {
            let held = (1..writes).filter(|_| self.0.holds(self.1)).count() as u32;
            let last_write = self.1 + SAVING * (writes - held);
            self.1 = last_write + pause(held > 0);
            self.0.burst_ended(last_write, || self.1);
            held
        }
    }

    #[test]
    fn a_program_that_computes_after_its_sends_is_never_delayed() {
        let mut program = Program::new();
        assert!((0..1000).all(|_| program.burst(64, |_| Duration::from_micros(50)) == 0));
    }

    #[test]
    fn nor_is_one_that_is_often_prompt_but_a_stream_that_follows_is_gathered() {
        let mut program = Program::new();
        let pause =
            |burst: u32| Duration::from_micros(if burst.is_multiple_of(4) { 50 } else { 0 });
        assert!((0..1000).all(|burst| program.burst(64, |_| pause(burst)) == 0));
        assert_eq!((0..100).position(|_| program.burst(64, |_| Duration::ZERO) > 0), Some(29));
    }

    #[test]
    fn a_stream_is_gathered_from_its_third_window_and_survives_losing_its_core() {
        let mut program = Program::new();
        let pause = |window: u32| if window % 200 == 199 { RESCUE } else { Duration::ZERO };
        let held: Vec<u32> = (0..1000).map(|window| program.burst(64, |_| pause(window))).collect();
        assert!(held[..2] == [0, 0] && held[3..].iter().all(|&held| held == 63));
        assert_eq!(Program::new().burst(1000, |_| RESCUE), 999 - EVIDENCE);
    }

    #[test]
    fn a_program_that_waits_outside_for_its_messages_loses_next_to_nothing() {
        let (mut program, mut caught) = (Program::new(), 0);
        let end = program.1 + Duration::from_secs(20);
        (0..1000).for_each(|_| _ = program.burst(64, |_| Duration::ZERO));
        while program.1 < end {
            let held = program.burst(64, |held| if held { RESCUE } else { Duration::ZERO });
            caught += u32::from(held > 0);
        }
        assert!((6..=12).contains(&caught), "{caught}");
    }
}
