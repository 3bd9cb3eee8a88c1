//! What peers reach memory with.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use weft_api::RemoteSegment;

use crate::{Errno, Error, Result};

/// Names a peer's [`Region`](crate::Region) or a buffer of its [`Lease`](crate::Lease), from some
/// offset to its end.
///
/// As text it is `KEY@ADDRESS+SIZE`, the first two in hexadecimal. serde writes that in formats for
/// people, and three numbers in others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    key: u64,
    address: u64,
    len: u64,
}

const KEY_FORMAT: u8 = 1;

impl Key {
    pub(crate) fn new(key: u64, address: u64, len: usize) -> Self {
        Self { key, address, len: len as u64 }
    }

    /// The same place, with at most `len` bytes.
    pub(crate) fn first(self, len: usize) -> Self {
        Self { len: self.len.min(len as u64), ..self }
    }

    /// The same region, from `offset` bytes further on.
    #[inline]
    #[must_use]
    pub fn at(self, offset: usize) -> Self {
        let offset = (offset as u64).min(self.len);
        Self { address: self.address.wrapping_add(offset), len: self.len - offset, ..self }
    }

    /// The bytes from here to the region's end.
    pub fn size(self) -> usize {
        self.len as usize
    }

    /// The key in a form to send: a format number, and then libfabric's key, the remote address
    /// and the size as little-endian 64-bit words.
    pub fn to_bytes(self) -> Vec<u8> {
        let words = [self.key, self.address, self.len].map(u64::to_le_bytes);
        [&[KEY_FORMAT], words.as_flattened()].concat()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if let [KEY_FORMAT, words @ ..] = bytes
            && let (&[key, address, len], []) = words.as_chunks()
        {
            let [key, address, len] = [key, address, len].map(u64::from_le_bytes);
            return Ok(Self { key, address, len });
        }
        Err(Errno::EINVAL.because(format!("these {} bytes are not a key", bytes.len())).into())
    }

    /// The first `len` bytes, if the region has that many left.
    #[inline]
    pub(crate) fn segment(self, len: usize) -> (RemoteSegment, weft_api::Result<()>) {
        let fits = match self.len {
            left if len as u64 <= left => Ok(()),
            left => {
                Err(Errno::EINVAL.because(format!("{len} bytes exceed the region's last {left}")))
            }
        };
        (RemoteSegment { address: self.address, len, key: self.key }, fits)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}@{:x}+{}", self.key, self.address, self.len)
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (key, rest) = text.split_once('@')?;
            let (address, len) = rest.split_once('+')?;
            let number = |digits: &str, radix| u64::from_str_radix(digits.trim(), radix).ok();
            Some(Self {
                key: number(key, 16)?,
                address: number(address, 16)?,
                len: number(len, 10)?,
            })
        };
        let fault = || Errno::EINVAL.because(format!("{text:?} is not a key: KEY@ADDRESS+SIZE"));
        Ok(parse().ok_or_else(fault)?)
    }
}

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.collect_str(self),
            false => (self.key, self.address, self.len).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return String::deserialize(deserializer)?.parse().map_err(de::Error::custom);
        }
        Deserialize::deserialize(deserializer).map(|(key, address, len)| Self { key, address, len })
    }
}
