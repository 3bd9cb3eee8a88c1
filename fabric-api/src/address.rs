//! Endpoint addresses, and the numbers that address vectors give them.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::ops::Deref;
use std::str::FromStr;

use serde::de::{self, Deserialize, Deserializer};

use crate::{Errno, Error};

/// An address vector's number for a peer: `fi_addr_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct PeerId(pub u64);

impl PeerId {
    /// No peer in particular: any source in a receive, an unknown one in a completion.
    pub const ANY: Self = Self(u64::MAX);
}

/// An endpoint's address, in its provider's format.
///
/// As text it is `10.0.0.1:7471`, a name such as `fi_shm://17:1`, or else `0x` and its bytes. serde
/// writes the bytes, and reads those or the text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
pub struct Address(Box<[u8]>);

const SOCKADDR_IN_LEN: usize = size_of::<libc::sockaddr_in>();
const SOCKADDR_IN6_LEN: usize = size_of::<libc::sockaddr_in6>();
const SCOPE_AT: usize = std::mem::offset_of!(libc::sockaddr_in6, sin6_scope_id);

fn is_link_local(address: &[u8]) -> bool {
    address.len() == SOCKADDR_IN6_LEN
        && matches!(Address::parse_socket(address), Some(SocketAddr::V6(it)) if it.ip().is_unicast_link_local())
}

impl Address {
    /// Reads a `sockaddr_in` or `sockaddr_in6`, leaving out padding and the flow label.
    pub fn parse_socket(bytes: &[u8]) -> Option<SocketAddr> {
        fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
            bytes.get(at..)?.first_chunk().copied()
        }
        let port = u16::from_be_bytes(field(bytes, 2)?);
        match i32::from(u16::from_ne_bytes(field(bytes, 0)?)) {
            libc::AF_INET if bytes.len() >= SOCKADDR_IN_LEN => {
                Some((Ipv4Addr::from(field::<4>(bytes, 4)?), port).into())
            }
            libc::AF_INET6 => {
                let ip = Ipv6Addr::from(field::<16>(bytes, 8)?);
                let scope = u32::from_ne_bytes(field(bytes, 24)?);
                Some(SocketAddrV6::new(ip, port, 0, scope).into())
            }
            _ => None,
        }
    }

    /// The IP address and port, if this is a socket address.
    pub fn to_socket(&self) -> Option<SocketAddr> {
        Self::parse_socket(self)
    }

    /// The bytes that are the same on every host, which leaves out a link-local address's scope.
    #[doc(hidden)]
    pub fn without_scope(&self) -> &[u8] {
        if is_link_local(self) { &self[..SCOPE_AT] } else { self }
    }

    /// An address that another host has written, with the scope of one of that host's which we use.
    #[doc(hidden)]
    pub fn in_scope_of(address: &[u8], known: &[u8]) -> Self {
        match is_link_local(address) && is_link_local(known) {
            true => [&address[..SCOPE_AT], &known[SCOPE_AT..]].concat().into(),
            false => address.into(),
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        let mut bytes = [0; SOCKADDR_IN6_LEN];
        bytes[2..4].copy_from_slice(&socket.port().to_be_bytes());
        let (family, len) = match socket {
            SocketAddr::V4(v4) => {
                bytes[4..8].copy_from_slice(&v4.ip().octets());
                (libc::AF_INET, SOCKADDR_IN_LEN)
            }
            SocketAddr::V6(v6) => {
                bytes[8..24].copy_from_slice(&v6.ip().octets());
                bytes[24..].copy_from_slice(&v6.scope_id().to_ne_bytes());
                (libc::AF_INET6, SOCKADDR_IN6_LEN)
            }
        };
        bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        bytes[..len].into()
    }
}

impl From<&[u8]> for Address {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

impl From<Vec<u8>> for Address {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }
}

impl Deref for Address {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Address {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The text of an address that is a name, which ends with a zero byte.
fn name_in(address: &[u8]) -> Option<&str> {
    let name = str::from_utf8(address.strip_suffix(&[0])?).ok()?;
    (name.contains("://") && name.bytes().all(|byte| byte.is_ascii_graphic())).then_some(name)
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.to_socket().filter(|&socket| *self == socket.into()), name_in(self)) {
            (Some(socket), _) => socket.fmt(f),
            (None, Some(name)) => f.pad(name),
            (None, None) => f.pad(&format!("0x{}", hex::encode(self))),
        }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let digits = || text.strip_prefix("0x").or(text.strip_prefix("0X"));
        let name = || Some([text.as_bytes(), &[0]].concat()).filter(|it| name_in(it).is_some());
        let bytes = || name().or_else(|| hex::decode(digits()?).ok()).map(Self::from);
        text.parse::<SocketAddr>().ok().map(Self::from).or_else(bytes).ok_or_else(|| {
            Errno::EINVAL.because(format!(
                "{text:?} is neither an IP address with a port, a name with ://, nor 0x and bytes"
            ))
        })
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(serde::Deserialize)]
        #[serde(untagged, expecting = "an address, as text or as bytes")]
        enum Readable {
            Text(String),
            Bytes(Vec<u8>),
        }
        if !deserializer.is_human_readable() {
            return Vec::deserialize(deserializer).map(Self::from);
        }
        match Readable::deserialize(deserializer)? {
            Readable::Text(text) => text.parse().map_err(de::Error::custom),
            Readable::Bytes(bytes) => Ok(bytes.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn socket_addresses_round_trip_whatever_their_padding() {
        for text in ["10.1.2.3:4567", "[fe80::1%3]:80"] {
            let socket: SocketAddr = text.parse().unwrap();
            let mut bytes = Address::from(socket).to_vec();
            bytes[if socket.is_ipv4() { 12 } else { 5 }] = 0xAA;
            assert_eq!(Address::parse_socket(&bytes), Some(socket));
            assert_eq!(Address::parse_socket(&bytes[..bytes.len() - 1]), None);
        }
    }
}
