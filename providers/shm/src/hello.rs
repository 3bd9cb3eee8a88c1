//! The one message that each end of a link sends over the socket.
//!
//! The caller's comes with its home segment and the link's, the callee's with its home segment.
//! The magic and the versions keep their place in every version.

#![forbid(unsafe_code)]

use weft_api::{AuthKey, Errno, Result};
use weft_auth::{Exchange, Key, Proof, Side};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::doorbell::LINK_LIMIT;
use crate::name::{self, Name};

/// The version of this message and of the segments' layout.
const VERSION: u16 = 1;

/// The most bytes in a hello.
pub const LIMIT: usize = size_of::<Fixed>() + name::LIMIT;

const MAGIC: [u8; 8] = *b"weft-shm";
const VERSIONS: [u16; 2] = [VERSION, weft_transport::WIRE_VERSION];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fixed {
    magic: [u8; 8],
    versions: [u16; 2],
    bell: u32,
    job: Job,
}

/// A digest of an endpoint's key, or zeros. It keeps one user's jobs apart; since hellos go only
/// to processes that could read the key from our memory anyway, it needs no challenge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Job(Proof);

impl Job {
    /// What a refused peer is shown, since it could repeat the real one.
    pub const REFUSING: Self = Self([0xff; _]);

    pub fn of(auth_key: &AuthKey) -> Result<Self> {
        let exchange = Exchange { protocol: "shm", caller: &[], callee: &[] };
        let key = Key::choose(auth_key)?;
        Ok(key.map_or_else(Self::default, |key| Self(key.prove(Side::Caller, &exchange))))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Hello {
    /// The link's number in the sender's doorbell.
    pub bell: usize,
    pub name: Name,
    pub job: Job,
}

impl Hello {
    pub fn encode(&self) -> Vec<u8> {
        let fixed =
            Fixed { magic: MAGIC, versions: VERSIONS, bell: self.bell as u32, job: self.job };
        [fixed.as_bytes(), self.name.as_str().as_bytes()].concat()
    }

    pub fn decode(message: &[u8]) -> Result<Self> {
        let Ok((Fixed { magic: MAGIC, versions, bell, job }, name)) =
            Fixed::read_from_prefix(message)
        else {
            return Err(Errno::EPROTO.because("it does not speak Weft's shm protocol"));
        };
        if versions != VERSIONS {
            let ([link, frames], [our_link, our_frames]) = (versions, VERSIONS);
            return Err(Errno::EPROTO.because(format!(
                "its wire version is {link}.{frames} and ours is {our_link}.{our_frames}"
            )));
        }
        match Name::parse(name) {
            Ok(name) if (bell as usize) < LINK_LIMIT => Ok(Self { bell: bell as usize, name, job }),
            _ => Err(Errno::EPROTO.because("its greeting is malformed")),
        }
    }
}
