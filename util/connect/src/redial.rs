//! When to call again a peer that may not have started yet.

use std::fmt::Display;
use std::time::{Duration, Instant};

use weft_api::{Errno, Error, Info, Result};

use crate::{Liveness, NO_ANSWER, Policy, Provider, Stopwatch};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// Hang-ups in a row that end the attempts. Weft hangs up without an answer only when it dies or
/// has too many callers, but libfabric always does.
const HANGUP_LIMIT: u32 = 8;

/// The attempts to connect to one peer.
#[derive(Debug)]
pub struct Redial {
    policy: Policy,
    waited: Stopwatch,
    pause: Duration,
    /// When to try again, and why the last attempt failed; `None` during an attempt.
    paused: Option<(Instant, Error)>,
    hangups: u32,
    liveness: Liveness,
}

impl Redial {
    /// Starts the clock of `FI_PEER_TIMEOUT`, with the first attempt under way.
    pub fn start(now: Instant) -> Self {
        Self::start_for(&Info::default(), now)
    }

    /// The same for an endpoint that may have a time-out of its own.
    pub fn start_for(endpoint: &Info, now: Instant) -> Self {
        Self::new(Policy::of(Provider::Other, endpoint), now)
    }

    /// The same, with this policy.
    #[doc(hidden)]
    pub fn new(policy: Policy, now: Instant) -> Self {
        let (pause, liveness) = (Duration::ZERO, Liveness::default());
        let waited = Stopwatch::start(policy.timeout.stopwatch_step(), now);
        Self { policy, waited, pause, paused: None, hangups: 0, liveness }
    }

    /// Takes note of a failed attempt, and gives the error back if another would be in vain.
    pub fn set_back(&mut self, error: Error, now: Instant) -> Result<()> {
        self.hangups = if error.errno() == Errno::ECONNRESET { self.hangups + 1 } else { 0 };
        let is_final = [Errno::EINVAL, Errno::EPROTO, Errno::EKEYREJECTED].contains(&error.errno());
        if is_final || self.hangups == HANGUP_LIMIT {
            return Err(error);
        }
        self.pause = (self.pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.paused = Some((now + self.pause, error));
        Ok(())
    }

    /// The same, and logs it if that ends the attempts, as `review` does.
    #[doc(hidden)]
    pub fn attempt_failed(&mut self, peer: impl Display, error: Error, now: Instant) -> Result<()> {
        self.set_back(error, now).map_err(|error| self.policy.give_up(peer, error))
    }

    /// Why the last attempt failed, until the next one starts.
    pub fn setback(&self) -> Option<&Error> {
        self.paused.as_ref().map(|(_, error)| error)
    }

    /// When [`review`](Self::review) is next due. Time by which that is much too late counts as a
    /// stop of this process, and not against the peer.
    pub fn deadline(&self) -> Option<Instant> {
        let wait = self.liveness.next_step(self.policy);
        let verdict = wait.map(|wait| self.waited.deadline(wait));
        verdict.into_iter().chain(self.paused.as_ref().map(|&(until, _)| until)).min()
    }

    /// Warns or gives up as is due, and says whether to start another attempt now.
    pub fn review(&mut self, peer: impl Display, now: Instant) -> Result<bool> {
        let waited = self.waited.read(now);
        let symptom: &dyn Display = self.paused.as_ref().map_or(&NO_ANSWER, |(_, error)| error);
        self.liveness.judge(self.policy, peer, waited, symptom)?;
        Ok(self.paused.take_if(|(until, _)| *until <= now).is_some())
    }
}
