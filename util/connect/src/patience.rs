//! How long to wait for a peer, and when to try again one that may not have started yet.

use std::fmt::Display;
use std::time::{Duration, Instant};

use weft_api::{Errno, Error, Result, settings};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// A peer of ours hangs up unanswered only as it dies or is crowded; libfabric always does.
const HANGUP_LIMIT: u32 = 8;

/// `FI_PEER_TIMEOUT`, and the shorter times that follow from it.
#[derive(Clone, Copy, Debug)]
pub struct Patience(pub Option<Duration>);

impl Patience {
    /// What the user has set.
    pub fn configured() -> Self {
        Self(settings::peer_timeout())
    }

    /// A part of the timeout, within bounds.
    pub fn share(self, divisor: u32, least: Duration, most: Duration) -> Duration {
        self.0.map_or(most, |limit| (limit / divisor).clamp(least, most))
    }

    /// Whether a peer that has been missing for this long is given up.
    pub fn is_exhausted_by(self, wait: Duration) -> bool {
        self.0.is_some_and(|limit| wait >= limit)
    }

    /// How long a peer may be missing before the user is told.
    pub fn warning_after(self) -> Duration {
        self.share(4, Duration::ZERO, Duration::from_secs(10))
    }

    /// How often to look for signs of life.
    pub fn check_interval(self) -> Duration {
        self.share(8, Duration::from_millis(100), Duration::from_secs(15))
    }

    /// What an unreachable peer's operations fail with.
    pub fn verdict(self, obstacle: impl Display) -> Error {
        let limit = self.0.unwrap_or_default();
        Errno::EHOSTUNREACH
            .because(format!("unreachable for {limit:?} (FI_PEER_TIMEOUT): {obstacle}"))
    }
}

/// The attempts to connect to one peer.
#[derive(Debug)]
pub struct Redial {
    patience: Patience,
    started: Instant,
    pause: Duration,
    /// When to try again, and why the last attempt failed; `None` during an attempt.
    rest: Option<(Instant, Error)>,
    hangups: u32,
    warned: bool,
}

impl Redial {
    /// Starts the clock of `FI_PEER_TIMEOUT`, with the first attempt under way.
    pub fn start(now: Instant) -> Self {
        Self::new(Patience::configured(), now)
    }

    /// The same, with this patience.
    #[doc(hidden)]
    pub fn new(patience: Patience, now: Instant) -> Self {
        Self {
            patience,
            started: now,
            pause: Duration::ZERO,
            rest: None,
            hangups: 0,
            warned: false,
        }
    }

    /// Takes note of a failed attempt, and gives the error back if another would be in vain.
    pub fn set_back(&mut self, error: Error, now: Instant) -> Result<()> {
        self.hangups = if error.errno() == Errno::ECONNRESET { self.hangups + 1 } else { 0 };
        let is_final = [Errno::EINVAL, Errno::EPROTO, Errno::EKEYREJECTED].contains(&error.errno());
        if is_final || self.hangups == HANGUP_LIMIT {
            return Err(error);
        }
        self.pause = (self.pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.rest = Some((now + self.pause, error));
        Ok(())
    }

    /// Why the last attempt failed, until the next one starts.
    pub fn setback(&self) -> Option<&Error> {
        self.rest.as_ref().map(|(_, error)| error)
    }

    /// When [`review`](Self::review) next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let wait = if self.warned { self.patience.0 } else { Some(self.patience.warning_after()) };
        let verdict = wait.and_then(|wait| self.started.checked_add(wait));
        verdict.into_iter().chain(self.rest.as_ref().map(|&(until, _)| until)).min()
    }

    /// Warns or gives up as is due, and says whether to start another attempt now.
    pub fn review(&mut self, peer: impl Display, now: Instant) -> Result<bool> {
        let waited = now.saturating_duration_since(self.started);
        let obstacle = self.setback().map_or("it does not answer".to_owned(), Error::to_string);
        if self.patience.is_exhausted_by(waited) {
            return Err(self.patience.verdict(obstacle));
        }
        if waited >= self.patience.warning_after() && !std::mem::replace(&mut self.warned, true) {
            tracing::warn!("still trying to reach {peer} after {waited:.1?}: {obstacle}");
        }
        Ok(self.rest.take_if(|(until, _)| *until <= now).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Refuses every attempt for an hour. Gives their number, and when and how it ended.
    fn refuse(patience: Patience, errno: Errno) -> (u32, Duration, Option<Errno>) {
        let start = Instant::now();
        let (mut redial, mut now, mut attempts) = (Redial::new(patience, start), start, 0);
        let mut due = Ok(true);
        while now - start < Duration::from_secs(3600) {
            if due == Ok(true) {
                attempts += 1;
                due = redial.set_back(errno.into(), now).map(|()| false);
            }
            if let Err(error) = due {
                return (attempts, now - start, Some(error.errno()));
            }
            now = redial.deadline().unwrap();
            due = redial.review("peer", now);
        }
        (attempts, now - start, None)
    }

    #[test]
    fn attempts_slow_down_and_end_with_the_timeout() {
        let limit = Duration::from_secs(2);
        let ended = refuse(Patience(Some(limit)), Errno::ECONNREFUSED);
        assert_eq!(ended, (15, limit, Some(Errno::EHOSTUNREACH)));
        assert_eq!(refuse(Patience(None), Errno::ECONNREFUSED).2, None);
    }

    #[test]
    fn a_peer_that_will_never_have_us_ends_them_early() {
        assert_eq!(refuse(Patience(None), Errno::EKEYREJECTED).0, 1);
        assert_eq!(refuse(Patience(None), Errno::ECONNRESET).0, HANGUP_LIMIT);
    }
}
