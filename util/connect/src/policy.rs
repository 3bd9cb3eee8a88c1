//! What all links of an endpoint have in common: how long they wait, and under which name they log.

use std::fmt::Display;
use std::time::Duration;

use weft_api::{Errno, Error, Info};

/// `FI_PEER_TIMEOUT`, or `None` for ever, and the shorter times that follow from it.
#[derive(Clone, Copy, Debug)]
pub struct PeerTimeout(pub Option<Duration>);

impl PeerTimeout {
    /// That of the endpoint which `info` describes.
    pub fn of(info: &Info) -> Self {
        Self(info.endpoint.peer_timeout())
    }

    /// A part of the timeout, within bounds.
    pub fn fraction(self, divisor: u32, least: Duration, most: Duration) -> Duration {
        self.0.map_or(most, |limit| (limit / divisor).clamp(least, most))
    }

    /// Whether a peer that has been missing for this long is given up.
    pub fn is_exhausted_by(self, wait: Duration) -> bool {
        self.0.is_some_and(|limit| wait >= limit)
    }

    /// How long a peer may be missing before the user is told.
    pub fn warning_after(self) -> Duration {
        self.fraction(4, Duration::ZERO, Duration::from_secs(10))
    }

    /// How often to look for signs of life.
    pub fn check_interval(self) -> Duration {
        self.fraction(8, Duration::from_millis(100), Duration::from_secs(15))
    }

    /// The step of a [`Stopwatch`](crate::Stopwatch) that measures a wait against it.
    pub fn stopwatch_step(self) -> Duration {
        self.fraction(16, Duration::from_millis(50), Duration::from_secs(1))
    }

    /// What an unreachable peer's operations fail with.
    pub fn verdict(self, symptom: impl Display) -> Error {
        let limit = self.0.unwrap_or_default();
        Errno::EHOSTUNREACH
            .because(format!("unreachable for {limit:?} (FI_PEER_TIMEOUT): {symptom}"))
    }
}

/// The provider that a log line or an error is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Provider {
    Shm,
    Tcp,
    Rxm,
    Rxd,
    Efa,
    Lnx,
    Mrail,
    /// A plug-in, or a layer that serves several providers.
    Other,
}

/// Logs as if from the provider's own crate. Filters go by an event's target, which must be a
/// constant, so each provider gets a call site.
macro_rules! log {
    ($provider:expr, $level:ident, $($message:tt)+) => {{
        use $crate::Provider::*;
        match $provider {
            Shm => tracing::$level!(target: "weft_shm::connect", $($message)+),
            Tcp => tracing::$level!(target: "weft_tcp::connect", $($message)+),
            Rxm => tracing::$level!(target: "weft_rxm::connect", $($message)+),
            Rxd => tracing::$level!(target: "weft_rxd::connect", $($message)+),
            Efa => tracing::$level!(target: "weft_efa::connect", $($message)+),
            Lnx => tracing::$level!(target: "weft_lnx::connect", $($message)+),
            Mrail => tracing::$level!(target: "weft_mrail::connect", $($message)+),
            Other => tracing::$level!($($message)+),
        }
    }};
}
pub(crate) use log;

/// One endpoint's provider and timeout.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// Whom its log lines and errors name.
    pub provider: Provider,
    /// How long a peer may be missing.
    pub timeout: PeerTimeout,
}

impl Policy {
    /// That of the endpoint which `info` describes.
    pub fn of(provider: Provider, info: &Info) -> Self {
        Self { provider, timeout: PeerTimeout::of(info) }
    }

    /// Logs that a peer is not tried again, and gives the cause back.
    pub fn give_up(self, peer: impl Display, cause: Error) -> Error {
        log!(self.provider, warn, "giving up on {peer}: {cause}");
        cause
    }

    /// The cause of a link's end as the engine is told it: with the provider and the peer.
    pub fn name_peer(self, peer: impl Display, cause: Error) -> Error {
        let provider = match self.provider {
            Provider::Shm => "shm ",
            Provider::Tcp => "tcp ",
            Provider::Rxm => "ofi_rxm ",
            Provider::Rxd => "ofi_rxd ",
            Provider::Efa => "efa ",
            Provider::Lnx => "lnx ",
            Provider::Mrail => "ofi_mrail ",
            Provider::Other => "",
        };
        cause.during(format_args!("{provider}peer {peer}"))
    }
}
