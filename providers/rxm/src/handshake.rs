//! What two endpoints say before their link opens.
//!
//! ```text
//! request: terms, seal ->    <- accept or reject: terms, seal    proof, address ->    <- proof
//! ```
//!
//! The caller proves itself first, so a stranger gets nothing to guess the key from. Without a key
//! the proofs are zeros. The callee's is its *welcome*: it opens its link as it sends that, and the
//! caller opens only on receiving it.
//!
//! A device lets every connection reach the domain's regions. So the seals keep one who lacks the
//! key from being connected at all, and the proofs then keep out one who has replayed a request.

use std::sync::Arc;

use weft_api::{Address, Addressing, Result};
use weft_auth::{Exchange, Key, Proof, Side};
use weft_connect::{Refusal, with_local_scope};
use weft_transport::LinkId;
use zerocopy::{FromBytes, IntoBytes};

use crate::wire::{Hello, Seal, Terms, WRONG_KEY};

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

fn seal(key: &Key, side: Side, exchange: &Exchange<'_>) -> Seal {
    *key.prove(side, exchange).first_chunk().expect("a proof is longer")
}

/// Takes the same time wherever they differ.
pub fn are_same(ours: Seal, theirs: Seal) -> bool {
    u128::from_ne_bytes(ours) ^ u128::from_ne_bytes(theirs) == 0
}

/// What a link's handshake has agreed, and admits its RMA connections.
#[derive(Clone, Copy)]
pub struct Secret {
    pub ours: Terms,
    pub theirs: Terms,
}

impl Secret {
    /// The same, as the peer has it.
    pub fn reversed(self) -> Self {
        Self { ours: self.theirs, theirs: self.ours }
    }
}

/// What an endpoint says of itself, and how it checks its peers.
pub struct Identity {
    address: Address,
    addressing: Arc<dyn Addressing>,
    key: Option<Key>,
}

impl Identity {
    pub fn new(address: Address, addressing: Arc<dyn Addressing>, key: Option<Key>) -> Self {
        Self { address, addressing, key }
    }

    pub fn check_callee_address(&self, callee: &[u8]) -> Result<()> {
        weft_api::ip::check_callee(self.addressing.format(), callee)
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

    /// Our terms for a link, with a new challenge.
    pub fn terms(&self, room: (usize, u16), link: LinkId) -> Result<Terms> {
        Ok(Terms::new(room, link, self.is_keyed(), weft_auth::challenge()?))
    }

    /// Our request, or our acceptance of that of a `caller`.
    pub fn hello(&self, terms: Terms, caller: Option<&Terms>) -> Hello {
        let (side, caller, callee) = match caller {
            None => (Side::Caller, terms.as_bytes(), &[][..]),
            Some(caller) => (Side::Callee, caller.as_bytes(), terms.as_bytes()),
        };
        let exchange = Exchange { protocol: "rxm request", caller, callee };
        let seal = self.key.as_ref().map(|key| seal(key, side, &exchange));
        Hello { terms, seal: seal.unwrap_or_default() }
    }

    /// Reads a request, or the acceptance of our own as the `caller`.
    pub fn read_hello(&self, bytes: &[u8], caller: Option<&Terms>) -> Result<Terms, Refusal> {
        let terms = Terms::decode(bytes, self.is_keyed())?;
        let (hello, _) = Hello::read_from_prefix(bytes).map_err(|_| Refusal::Malformed)?;
        let is_sealed = are_same(self.hello(terms, caller).seal, hello.seal);
        is_sealed.then_some(terms).ok_or(Refusal::WrongKey)
    }

    /// What is amiss between us and a callee that has rejected us with these bytes.
    pub fn read_rejection(&self, bytes: &[u8]) -> Result<(), Refusal> {
        Terms::decode(bytes, self.is_keyed())?;
        match Hello::read_from_prefix(bytes) {
            Ok((hello, _)) if hello.seal == WRONG_KEY => Err(Refusal::WrongKey),
            _ => Ok(()),
        }
    }

    /// One side's seal on an attempt at the RMA connection whose initiator has this secret.
    /// Without a key it rests on the two challenges, which no third party was sent.
    pub fn seal_pass(&self, side: Side, secret: Secret, attempt: u64) -> Seal {
        let caller = &[secret.ours.as_bytes(), &attempt.to_le_bytes()].concat();
        let exchange = Exchange { protocol: "rxm rma", caller, callee: secret.theirs.as_bytes() };
        seal(self.key.as_ref().unwrap_or(&Key::new(&[])), side, &exchange)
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
