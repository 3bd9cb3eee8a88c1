//! What follows when a peer is missing: one warning, and later the end.

use std::fmt::Display;
use std::mem;
use std::time::Duration;

use weft_api::Result;

use crate::USUAL_LATENESS;
use crate::policy::{Policy, log};

/// The symptom of a peer that has never answered.
pub const NO_ANSWER: &str = "it does not answer";
/// The symptom of a peer whose link was open.
pub const STOPPED_ANSWERING: &str = "it has stopped answering";

/// Judges how long one peer has been missing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Liveness {
    warned: bool,
    /// The silence at the last review, and how much of it counted.
    reviewed: Option<(Duration, Duration)>,
}

impl Liveness {
    /// The peer has answered, so its next silence draws a warning again.
    #[inline]
    pub fn heard(&mut self) {
        (self.warned, self.reviewed) = (false, None);
    }

    /// Warns once when that is due. After `FI_PEER_TIMEOUT` it gives up, with `EHOSTUNREACH`.
    ///
    /// It is due every [`check_interval`](crate::PeerTimeout::check_interval). A silence that has
    /// grown by much more since the last review passed while this process was stopped.
    pub fn review(
        &mut self,
        policy: Policy,
        peer: impl Display,
        silence: Duration,
        symptom: impl Display,
    ) -> Result<()> {
        let interval = policy.timeout.check_interval();
        let missing_for = match self.reviewed.filter(|&(before, _)| before <= silence) {
            Some((before, counted)) => counted + (silence - before).min(interval + USUAL_LATENESS),
            // The layer below may take half of the timeout to suspect a peer.
            None => silence.min(policy.timeout.fraction(2, interval, Duration::MAX / 2) + interval),
        };
        self.reviewed = Some((silence, missing_for));
        self.judge(policy, peer, missing_for, symptom)
    }

    /// The same, given only the time for which this process has run.
    pub(crate) fn judge(
        &mut self,
        policy: Policy,
        peer: impl Display,
        missing_for: Duration,
        symptom: impl Display,
    ) -> Result<()> {
        if policy.timeout.is_exhausted_by(missing_for) {
            return Err(policy.give_up(peer, policy.timeout.verdict(symptom)));
        }
        if missing_for >= policy.timeout.warning_after() && !mem::replace(&mut self.warned, true) {
            let after = missing_for;
            log!(
                policy.provider,
                warn,
                "still trying to reach {peer} after {after:.1?}: {symptom}"
            );
        }
        Ok(())
    }

    /// How long the peer must have been missing for `judge` to have something to do.
    pub(crate) fn next_step(self, policy: Policy) -> Option<Duration> {
        if self.warned { policy.timeout.0 } else { Some(policy.timeout.warning_after()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{PeerTimeout, Provider};

    /// The silence, in seconds, at which a peer is given up after 80 s.
    fn given_up_at(silences: impl IntoIterator<Item = u64>) -> Option<u64> {
        let timeout = PeerTimeout(Some(Duration::from_secs(80)));
        let (policy, mut liveness) =
            (Policy { provider: Provider::Other, timeout }, Liveness::default());
        let mut silences = silences.into_iter();
        silences.find(|&it| liveness.review(policy, "", Duration::from_secs(it), "").is_err())
    }

    #[test]
    fn silence_during_a_stop_does_not_count() {
        let from = |first: u64| (first..9000).step_by(10);
        assert_eq!(given_up_at(from(40)), Some(80));
        assert_eq!(given_up_at([10, 20].into_iter().chain(from(5000))), Some(5050));
        assert_eq!(given_up_at(from(5000)), Some(5030));
    }
}
