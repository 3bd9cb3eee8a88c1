//! What follows when a peer is missing: one warning, and later the end.

use std::fmt::Display;
use std::mem;
use std::time::Duration;

use weft_api::Result;

use crate::policy::{Policy, log};

/// The symptom of a peer that has never answered.
pub const NO_ANSWER: &str = "it does not answer";
/// The symptom of a peer whose link was open.
pub const STOPPED_ANSWERING: &str = "it has stopped answering";

/// Judges how long one peer has been missing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Liveness {
    warned: bool,
}

impl Liveness {
    /// The peer has answered, so its next silence draws a warning again.
    #[inline]
    pub fn heard(&mut self) {
        self.warned = false;
    }

    /// Warns once when that is due. After `FI_PEER_TIMEOUT` it gives up, with `EHOSTUNREACH`.
    pub fn review(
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

    /// How long the peer must have been missing for `review` to have something to do.
    pub(crate) fn next_step(self, policy: Policy) -> Option<Duration> {
        if self.warned { policy.timeout.0 } else { Some(policy.timeout.warning_after()) }
    }
}
