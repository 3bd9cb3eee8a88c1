//! Mutual proof that two peers hold the same key: HMAC-SHA-256 over both sides' challenges.
//!
//! Each side sends a fresh [`Challenge`] and answers with a [`Proof`] of the whole [`Exchange`].
//! A proof names its protocol and its side, so it serves neither twice nor reflected. This admits
//! peers; it neither hides nor signs what they send afterwards.

#![forbid(unsafe_code)]

mod file;

use std::fmt;

use hmac::{Hmac, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::Sha256;
use weft_api::{AuthKey, Error, Result};

pub use file::{KEY_FILE, KEY_FILE_LIMIT};

/// One side's random contribution to an exchange.
pub type Challenge = [u8; 16];

/// Shows that its maker holds the key.
pub type Proof = [u8; 32];

/// A challenge that nobody can predict.
pub fn challenge() -> Result<Challenge> {
    let mut challenge = Challenge::default();
    // getrandom(2) never cuts short a request of up to 256 bytes.
    rustix::io::retry_on_intr(|| getrandom(&mut challenge[..], GetRandomFlags::empty()))
        .map_err(|error| Error::from(error).during("drawing a challenge"))?;
    Ok(challenge)
}

/// Who makes a proof.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The peer that started the exchange.
    Caller,
    /// The peer that was called.
    Callee,
}

/// What both proofs vouch for. Each greeting must hold its sender's challenge; whatever else is in
/// it, such as an address, is vouched for too.
#[derive(Clone, Copy, Debug)]
pub struct Exchange<'a> {
    /// The protocol's name, such as `tcp`.
    pub protocol: &'a str,
    /// The caller's greeting.
    pub caller: &'a [u8],
    /// The callee's greeting.
    pub callee: &'a [u8],
}

/// The secret of one job.
#[derive(Clone)]
pub struct Key(Hmac<Sha256>);

impl Key {
    /// A key of any length.
    pub fn new(secret: &[u8]) -> Self {
        Self(Hmac::new_from_slice(secret).expect("HMAC takes keys of every length"))
    }

    /// An endpoint's key: its `auth_key`, else what `FI_AUTH_KEY_FILE` holds, else none.
    pub fn choose(auth_key: &AuthKey) -> Result<Option<Self>> {
        if !auth_key.0.is_empty() {
            return Ok(Some(Self::new(&auth_key.0)));
        }
        Ok(file::configured_secret()?.as_deref().map(Self::new))
    }

    /// One side's proof.
    pub fn prove(&self, side: Side, exchange: &Exchange<'_>) -> Proof {
        self.digest(side, exchange).finalize().into_bytes().into()
    }

    /// Whether that side made the proof with this key. The comparison takes constant time.
    #[must_use]
    pub fn accepts(&self, side: Side, exchange: &Exchange<'_>, proof: &[u8]) -> bool {
        self.digest(side, exchange).verify_slice(proof).is_ok()
    }

    fn digest(&self, side: Side, exchange: &Exchange<'_>) -> Hmac<Sha256> {
        let side: &[u8] = match side {
            Side::Caller => b"weft 1 caller",
            Side::Callee => b"weft 1 callee",
        };
        let mut digest = self.0.clone();
        for field in [side, exchange.protocol.as_bytes(), exchange.caller, exchange.callee] {
            digest.update(&(field.len() as u64).to_le_bytes());
            digest.update(field);
        }
        digest
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXCHANGE: Exchange<'_> = Exchange { protocol: "tcp", caller: b"ab", callee: b"cd" };

    #[test]
    fn a_proof_serves_only_its_key_side_and_exchange() {
        let key = Key::new(b"secret");
        let proof = key.prove(Side::Caller, &EXCHANGE);
        assert!(key.accepts(Side::Caller, &EXCHANGE, &proof));
        assert!(!key.accepts(Side::Callee, &EXCHANGE, &proof));
        assert!(!key.accepts(Side::Caller, &EXCHANGE, &proof[..31]));
        assert!(!Key::new(b"secreT").accepts(Side::Caller, &EXCHANGE, &proof));
        for other in [
            Exchange { protocol: "rxm", ..EXCHANGE },
            Exchange { caller: b"aB", ..EXCHANGE },
            Exchange { callee: b"cD", ..EXCHANGE },
            Exchange { caller: b"abc", callee: b"d", ..EXCHANGE },
        ] {
            assert!(!key.accepts(Side::Caller, &other, &proof), "{other:?}");
        }
    }

    #[test]
    fn challenges_differ() {
        assert_ne!(challenge().unwrap(), challenge().unwrap());
    }
}
