//! What two endpoints say before their link opens: hello, welcome, the caller's proof, the callee's.
//!
//! The caller repeats its part until it is answered. The callee proves nothing to a caller that
//! has not, and never answers a stranger with more bytes than it received.

use weft_api::Result;
use weft_auth::{Exchange, Proof, Side};
use weft_transport::WIRE_VERSION;
use zerocopy::IntoBytes;

use super::wire::{Greeting, Handle, VERSION};
use super::{Config, LEAST_DATAGRAM, Outlet};

/// The versions of our datagrams and of the engine's frames.
pub const VERSIONS: [u16; 2] = [VERSION as u16, WIRE_VERSION];

/// Our greeting for the link at `index` of the endpoint with this `incarnation`.
pub fn greeting(
    outlet: &mut dyn Outlet,
    config: &Config,
    incarnation: u64,
    index: usize,
) -> Result<Greeting> {
    let (numbers, challenge) = (u128::from_le_bytes(outlet.entropy()?), outlet.entropy()?);
    Ok(Greeting {
        handle: Handle {
            index: (index as u32).into(),
            incarnation: ((numbers >> 64) as u32).into(),
        },
        endpoint: incarnation.into(),
        origin: (numbers as u64).into(),
        window: (config.window as u32).into(),
        datagram: (config.datagram as u32).into(),
        engine_version: WIRE_VERSION.into(),
        keyed: config.key.is_some().into(),
        challenge,
    })
}

/// Whether a peer's sizes are ones that a link can work with.
pub fn is_sane(greeting: &Greeting) -> bool {
    greeting.datagram.get() as usize >= LEAST_DATAGRAM && greeting.window >= greeting.datagram
}

/// What both proofs vouch for.
pub struct Transcript<'a> {
    pub caller: &'a Greeting,
    pub callers_address: &'a [u8],
    pub callee: &'a Greeting,
}

impl Transcript<'_> {
    /// That side's proof, which is all zero without a key.
    pub fn prove(&self, config: &Config, side: Side) -> Proof {
        let proof = config.key.as_ref().map(|key| self.with_exchange(|it| key.prove(side, it)));
        proof.unwrap_or_default()
    }

    pub fn accepts(&self, config: &Config, side: Side, proof: &Proof) -> bool {
        config.key.as_ref().is_none_or(|key| self.with_exchange(|it| key.accepts(side, it, proof)))
    }

    fn with_exchange<T>(&self, action: impl FnOnce(&Exchange<'_>) -> T) -> T {
        let caller = &[self.caller.as_bytes(), self.callers_address].concat();
        action(&Exchange { protocol: "rxd", caller, callee: self.callee.as_bytes() })
    }
}
