//! What two endpoints say before their link opens.
//!
//! ```text
//! request: terms ->    <- accept or reject: terms    proof, address ->    <- proof
//! ```
//!
//! The caller proves itself first, so a stranger gets nothing to guess the key from. Without a key
//! the proofs are zeros. The callee's is its *welcome*: it opens its link as it sends that, and the
//! caller opens only on receiving it.

use std::sync::Arc;

use weft_api::{Address, Addressing, Result};
use weft_auth::{Exchange, Key, Proof, Side};
use weft_connect::{Refusal, with_local_scope};
use zerocopy::IntoBytes;

use crate::lower::Limits;
use crate::wire::Terms;

/// Both sides' terms, which the proofs vouch for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transcript {
    pub caller: Terms,
    pub callee: Terms,
}

impl Transcript {
    fn with_exchange<T>(&self, address: &[u8], action: impl FnOnce(&Exchange<'_>) -> T) -> T {
        let caller = &[self.caller.as_bytes(), address].concat();
        action(&Exchange { protocol: "rxm", caller, callee: self.callee.as_bytes() })
    }
}

/// What an endpoint says of itself, and how it checks its peers.
pub struct Identity {
    address: Address,
    addressing: Arc<dyn Addressing>,
    key: Option<Key>,
    limits: Limits,
}

impl Identity {
    pub fn new(
        address: Address,
        addressing: Arc<dyn Addressing>,
        key: Option<Key>,
        limits: Limits,
    ) -> Self {
        Self { address, addressing, key, limits }
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    fn is_keyed(&self) -> bool {
        self.key.is_some()
    }

    /// A peer's address, for a message.
    pub fn display(&self, address: &[u8]) -> String {
        let socket = Address::parse_socket(address);
        socket.map_or_else(|| self.addressing.display(address), |socket| socket.to_string())
    }

    /// Our terms, with a new challenge.
    pub fn terms(&self) -> Result<Terms> {
        let Limits { window, slots, .. } = self.limits;
        Ok(Terms::new(slots.capacity, window, self.is_keyed(), weft_auth::challenge()?))
    }

    pub fn read_terms(&self, bytes: &[u8]) -> Result<Terms, Refusal> {
        Terms::decode(bytes, self.is_keyed())
    }

    /// Our first frame as the caller.
    pub fn caller_greeting(&self, terms: &Transcript) -> Vec<u8> {
        let proof = self.prove(Side::Caller, terms, &self.address);
        [&proof.unwrap_or_default()[..], &self.address].concat()
    }

    /// Checks the first frame of a caller that was `seen` at that address. Gives the address that
    /// it calls its own, and our welcome.
    pub fn check_caller(
        &self,
        terms: &Transcript,
        greeting: &[u8],
        seen: &Address,
    ) -> Result<(Address, Proof), Refusal> {
        let (proof, claimed) = greeting.split_first_chunk().ok_or(Refusal::Malformed)?;
        self.check(Side::Caller, terms, claimed, proof)?;
        let peer = self.addressing.canonical(claimed).map_err(|_| Refusal::Malformed)?;
        let peer = match (peer.to_socket(), seen.to_socket()) {
            (Some(peer), Some(seen)) => with_local_scope(peer, seen).into(),
            _ => peer,
        };
        Ok((peer, self.prove(Side::Callee, terms, claimed).unwrap_or_default()))
    }

    /// Checks the first frame of a callee.
    pub fn check_callee(&self, terms: &Transcript, greeting: &[u8]) -> Result<(), Refusal> {
        let proof = greeting.first_chunk().ok_or(Refusal::Malformed)?;
        self.check(Side::Callee, terms, &self.address, proof)
    }

    fn prove(&self, side: Side, terms: &Transcript, caller: &[u8]) -> Option<Proof> {
        let key = self.key.as_ref()?;
        Some(terms.with_exchange(caller, |exchange| key.prove(side, exchange)))
    }

    fn check(
        &self,
        side: Side,
        terms: &Transcript,
        caller: &[u8],
        proof: &Proof,
    ) -> Result<(), Refusal> {
        let accepts = |key: &Key| terms.with_exchange(caller, |it| key.accepts(side, it, proof));
        if self.key.as_ref().is_none_or(accepts) { Ok(()) } else { Err(Refusal::WrongKey) }
    }
}
