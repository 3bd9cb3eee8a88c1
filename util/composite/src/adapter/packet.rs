//! The adapter's messages: a header, the sender's address, then bytes of a link.
//!
//! The header is the same in every version, so that a refusal is understood.

#![forbid(unsafe_code)]

use weft_connect::Refusal;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

const MAGIC: [u8; 4] = *b"weft";
const VERSION: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Kind {
    Open,
    Accept,
    Data,
    /// Only its sending matters: that fails if the peer is gone.
    Probe,
    Close,
}

#[derive(TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    magic: [u8; 4],
    version: u8,
    pub kind: Kind,
    engine_version: U16,
    /// The receiver's name for the link. The sender's differs in the lowest bit.
    key: U64,
    /// How many packets the sender has sent on the link before, not counting `Open`.
    number: U32,
    address_len: U16,
}

impl Header {
    /// For a link that the sender calls `key`.
    pub fn new(kind: Kind, key: u64, number: u32, address: &[u8]) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION,
            kind,
            engine_version: weft_transport::WIRE_VERSION.into(),
            key: (key ^ 1).into(),
            number: number.into(),
            address_len: (address.len() as u16).into(),
        }
    }

    pub fn key(&self) -> u64 {
        self.key.get()
    }

    /// How many packets lie between the expected one and this. An old one seems far ahead.
    pub fn gap_after(&self, expected: u32) -> u32 {
        if self.kind == Kind::Open { 0 } else { self.number.get().wrapping_sub(expected) }
    }

    pub fn check_version(&self) -> Result<(), Refusal> {
        let theirs = [self.version.into(), self.engine_version.get()];
        Refusal::check_version(theirs, [VERSION.into(), weft_transport::WIRE_VERSION])
    }
}

/// The header, the sender's address and the payload.
pub fn parse(packet: &[u8]) -> Option<(Header, &[u8], &[u8])> {
    let (header, rest) = Header::try_read_from_prefix(packet).ok()?;
    let (address, payload) = rest.split_at_checked(header.address_len.get().into())?;
    (header.magic == MAGIC).then_some((header, address, payload))
}
