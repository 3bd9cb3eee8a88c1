//! The one message that each end of a link sends over the socket.
//!
//! Each comes with its endpoint's segment and its domain's table, and the caller's with the link's rings.
//! The magic and the versions keep their place in every version.

#![forbid(unsafe_code)]

use weft_api::{AuthKey, Result};
use weft_auth::{Exchange, Key, Proof, Side};
use weft_connect::Refusal;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::doorbell::LINK_LIMIT;
use crate::name::{self, Name};

/// The version of this message and of the segments' layout.
const VERSION: u16 = 3;

/// The most bytes in a hello.
pub const LIMIT: usize = size_of::<Fixed>() + name::LIMIT;

const MAGIC: [u8; 8] = *b"weft-shm";
const VERSIONS: [u16; 2] = [VERSION, weft_transport::WIRE_VERSION];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fixed {
    magic: [u8; 8],
    versions: [u16; 2],
    doorbell_bit: u32,
    process: u32,
    key: KeyDigest,
}

/// A digest of an endpoint's key, or zeros. It keeps one user's jobs apart. Since hellos go only
/// to processes that could read the key from our memory anyway, it needs no challenge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct KeyDigest(Proof);

impl KeyDigest {
    pub fn of(auth_key: &AuthKey) -> Result<Self> {
        let exchange = Exchange { protocol: "shm", caller: &[], callee: &[] };
        let key = Key::choose(auth_key)?;
        Ok(key.map_or_else(Self::default, |key| Self(key.prove(Side::Caller, &exchange))))
    }

    /// What a refused peer is shown: only whether there is a key, since it could repeat the digest.
    pub fn concealed(self) -> Self {
        if self == Self::default() { self } else { Self([0xff; _]) }
    }

    /// Refuses a peer whose digest is not this one.
    pub fn check(self, theirs: Self) -> Result<(), Refusal> {
        match [self, theirs].contains(&Self::default()) {
            _ if self == theirs => Ok(()),
            true => Err(Refusal::OneKey),
            false => Err(Refusal::WrongKey),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Hello {
    /// The link's number in the sender's doorbell.
    pub doorbell_bit: usize,
    /// The id that the sender knows itself by.
    pub process: u32,
    pub name: Name,
    pub key: KeyDigest,
}

impl Hello {
    pub fn new(doorbell_bit: usize, name: Name, key: KeyDigest) -> Self {
        Self { doorbell_bit, process: std::process::id(), name, key }
    }

    /// The sender's process id here, or zero, given the one that the kernel has `reported`. Older
    /// gVisor reports the id of whoever asks, and we would take our own memory for the sender's.
    pub fn sender(&self, reported: libc::pid_t) -> libc::pid_t {
        let is_mistaken = reported as u32 != self.process && reported as u32 == std::process::id();
        if is_mistaken { 0 } else { reported }
    }

    pub fn encode(&self) -> Vec<u8> {
        let fixed = Fixed {
            magic: MAGIC,
            versions: VERSIONS,
            doorbell_bit: self.doorbell_bit as u32,
            process: self.process,
            key: self.key,
        };
        [fixed.as_bytes(), self.name.as_str().as_bytes()].concat()
    }

    pub fn decode(message: &[u8]) -> Result<Self, Refusal> {
        let Ok((Fixed { magic: MAGIC, versions, doorbell_bit, process, key }, name)) =
            Fixed::read_from_prefix(message)
        else {
            return Err(Refusal::Stranger);
        };
        Refusal::check_version(versions, VERSIONS)?;
        match Name::parse(name) {
            Ok(name) if (doorbell_bit as usize) < LINK_LIMIT => {
                Ok(Self { doorbell_bit: doorbell_bit as usize, process, name, key })
            }
            _ => Err(Refusal::Malformed),
        }
    }
}
