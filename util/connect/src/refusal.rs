//! Why two peers cannot have a link, and the log of callers that were turned away.

use std::fmt::Display;

use weft_api::{Errno, Error};

use crate::is_hangup;
use crate::policy::{Provider, log};

/// Why a handshake cannot succeed. Both sides fail with the same error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The peer speaks some other protocol.
    Stranger,
    /// The peer speaks libfabric's protocol for this provider.
    Libfabric,
    /// Each side's versions: of its transport's format, and of the engine's frames.
    #[allow(missing_docs)]
    Version { theirs: [u16; 2], ours: [u16; 2] },
    /// A greeting cannot be read, or holds impossible values.
    Malformed,
    /// A greeting came when another was due.
    OutOfOrder,
    /// One side is `FI_EP_MSG` and the other `FI_EP_RDM`.
    EndpointType,
    /// Only one side has a key.
    OneKey,
    /// The keys differ.
    WrongKey,
}

impl Refusal {
    /// Refuses any versions but ours.
    pub fn check_version(theirs: [u16; 2], ours: [u16; 2]) -> Result<(), Self> {
        if theirs == ours { Ok(()) } else { Err(Self::Version { theirs, ours }) }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let (protocol, key) = (Errno::EPROTO, Errno::EKEYREJECTED);
        match refusal {
            Refusal::Stranger => protocol.because(
                "the peer does not speak Weft's protocol for this provider; libfabric's is another",
            ),
            Refusal::Libfabric => {
                protocol.because("the peer runs libfabric, whose protocol is not Weft's")
            }
            Refusal::Version { theirs, ours } => protocol.because(format!(
                "the peer has Weft's wire version {}.{}, and this side {}.{}",
                theirs[0], theirs[1], ours[0], ours[1]
            )),
            Refusal::Malformed => protocol.because("the peer's greeting is malformed"),
            Refusal::OutOfOrder => protocol.because("the handshake went out of order"),
            Refusal::EndpointType => {
                protocol.because("one endpoint is FI_EP_MSG and the other FI_EP_RDM")
            }
            Refusal::OneKey => key.because("only one side has an auth_key or an FI_AUTH_KEY_FILE"),
            Refusal::WrongKey => key.because("the two sides hold different keys"),
        }
    }
}

/// Logs the callers whose handshake failed. Whoever can reach an endpoint must not be able to fill
/// the log, so only the first four refusals, and then the 8th, the 16th and so on, are warnings.
#[derive(Debug)]
pub struct RefusalLog {
    provider: Provider,
    count: u64,
}

impl RefusalLog {
    /// For one endpoint.
    pub fn new(provider: Provider) -> Self {
        Self { provider, count: 0 }
    }

    /// A caller's handshake has failed. One that only hung up or stayed silent is no refusal.
    pub fn record(&mut self, caller: impl Display, cause: &Error) {
        if is_hangup(cause) || cause.errno() == Errno::ETIMEDOUT {
            return log!(self.provider, info, "{caller} did not finish its handshake: {cause}");
        }
        self.count += 1;
        let count = self.count;
        if count <= 4 || count.is_power_of_two() {
            log!(self.provider, warn, "refused {caller} (refusal {count}): {cause}");
        } else {
            log!(self.provider, debug, "refused {caller} (refusal {count}): {cause}");
        }
    }
}
