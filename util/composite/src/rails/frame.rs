//! What travels along a subflow.
//!
//! Each frame starts with eight bytes, little-endian: a kind (1), a length (3) and a value (4). An
//! *offset* counts the bytes of one direction of a link, and an *ack* is the offset up to which the
//! frame's sender has delivered the other direction.

use weft_api::{Address, Errno, Error, Result};
use weft_connect::Refusal;
use weft_transport::WIRE_VERSION;

/// The version of these frames.
const VERSION: u16 = 2;
/// The most rails of one endpoint.
pub const RAIL_LIMIT: usize = 16;
/// The most bytes after a header.
pub const BODY_LIMIT: usize = 64 << 10;
/// Writes and transfers up to this long stay on one rail, and no stripe is cut shorter.
pub const SHORTEST_STRIPE: usize = 16 << 10;
pub const HEADER: usize = 8;
/// The most bytes that may be unacknowledged, and so the most that wait for their turn.
pub const WINDOW: u64 = 8 << 20;

const MAGIC: [u8; 4] = *b"rail";

/// Bytes of the link, from where the subflow's last ones ended. The values of a subflow's data
/// frames add up to an ack.
pub const DATA: u8 = 0xA0;
/// Its body is the offset of the subflow's next data.
pub const SEEK: u8 = 0xA2;
const HELLO: u8 = 0xA1;
const UNKNOWN: u8 = 0xA3;
const ACK: u8 = 0xA4;
const PROBE: u8 = 0xA5;
const ANSWER: u8 = 0xA6;
const PARTING: u8 = 0xA7;
const LEAVE: u8 = 0xA8;
const BYE: u8 = 0xA9;
const GONE: u8 = 0xAA;

#[derive(Clone, Copy)]
pub struct Header {
    pub kind: u8,
    pub len: usize,
    pub value: u32,
}

impl Header {
    pub fn encode(self) -> [u8; HEADER] {
        (u64::from(self.kind) | (self.len as u64) << 8 | u64::from(self.value) << 32).to_le_bytes()
    }

    pub fn decode(bytes: [u8; HEADER]) -> Result<Self> {
        let word = u64::from_le_bytes(bytes);
        let (kind, len, value) = (bytes[0], (word as u32 >> 8) as usize, (word >> 32) as u32);
        match (kind, len) {
            (DATA..=GONE, 1..=BODY_LIMIT) | (UNKNOWN, 0) => Ok(Self { kind, len, value }),
            _ => Err(malformed()),
        }
    }
}

pub fn malformed() -> Error {
    Errno::EPROTO.because("the peer does not speak Weft's multi-rail protocol")
}

/// Every frame but data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Control {
    Hello(Hello),
    /// In place of a hello: the link to be joined is not here.
    Unknown,
    Seek(u64),
    Ack(u64),
    /// An ack that asks for an `Answer` on the same subflow.
    Probe(u64),
    Answer(u64),
    /// An ack that asks for all further data to be acknowledged at once.
    Parting(u64),
    /// The sender has given up the subflow of this name.
    Leave(u64),
    /// Answers a `Leave`: the sender has closed that subflow, so no write on it can land.
    Gone(u64),
    /// The sender's stream ends at `end`, and it delivers nothing after `ack`.
    Bye {
        end: u64,
        ack: u64,
    },
}

impl Control {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let (kind, words): (u8, &[u64]) = match *self {
            Self::Hello(ref hello) => return hello.encode(out),
            Self::Unknown => (UNKNOWN, &[]),
            Self::Seek(offset) => (SEEK, &[offset]),
            Self::Ack(ack) => (ACK, &[ack]),
            Self::Probe(ack) => (PROBE, &[ack]),
            Self::Answer(ack) => (ANSWER, &[ack]),
            Self::Parting(ack) => (PARTING, &[ack]),
            Self::Leave(name) => (LEAVE, &[name]),
            Self::Gone(name) => (GONE, &[name]),
            Self::Bye { end, ack } => (BYE, &[end, ack]),
        };
        out.extend(Header { kind, len: size_of_val(words), value: 0 }.encode());
        out.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    }

    pub fn decode(header: Header, body: &[u8]) -> Result<Self> {
        let word = u64::from_le_bytes;
        Ok(match (header.kind, header.value, body.as_chunks()) {
            (HELLO, version, _) => Self::Hello(Hello::decode(version, body)?),
            (UNKNOWN, 0, ([], [])) => Self::Unknown,
            // The bound leaves room to add lengths to it.
            (SEEK, 0, (&[offset], [])) if word(offset) < 1 << 63 => Self::Seek(word(offset)),
            (ACK, 0, (&[ack], [])) => Self::Ack(word(ack)),
            (PROBE, 0, (&[ack], [])) => Self::Probe(word(ack)),
            (ANSWER, 0, (&[ack], [])) => Self::Answer(word(ack)),
            (PARTING, 0, (&[ack], [])) => Self::Parting(word(ack)),
            (LEAVE, 0, (&[name], [])) => Self::Leave(word(name)),
            (GONE, 0, (&[name], [])) => Self::Gone(word(name)),
            (BYE, 0, (&[end, ack], [])) => Self::Bye { end: word(end), ack: word(ack) },
            _ => return Err(malformed()),
        })
    }
}

/// The first frame each way on a subflow. The side that dialled speaks first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// What the sender calls the link. It is never zero.
    pub token: u64,
    /// What the receiver calls it, or zero for a new link.
    pub joins: u64,
    /// What both call the subflow.
    pub name: u64,
    /// The sender's rails after the main one.
    pub rails: Vec<Address>,
}

impl Hello {
    fn encode(&self, out: &mut Vec<u8>) {
        let mut body = MAGIC.to_vec();
        body.extend([self.token, self.joins, self.name].into_iter().flat_map(u64::to_le_bytes));
        for address in &self.rails {
            body.extend((address.len() as u16).to_le_bytes());
            body.extend_from_slice(address);
        }
        out.extend(Header { kind: HELLO, len: body.len(), value: VERSION.into() }.encode());
        out.extend(body);
    }

    fn decode(version: u32, body: &[u8]) -> Result<Self> {
        let mut rest = body.strip_prefix(&MAGIC).ok_or_else(malformed)?;
        let theirs = version.try_into().unwrap_or(u16::MAX);
        Refusal::check_version([theirs, WIRE_VERSION], [VERSION, WIRE_VERSION])?;
        let mut word = || -> Result<u64> {
            let (word, after) = rest.split_first_chunk().ok_or_else(malformed)?;
            rest = after;
            Ok(u64::from_le_bytes(*word))
        };
        let mut hello = Self { token: word()?, joins: word()?, name: word()?, rails: Vec::new() };
        while let Some((len, after)) = rest.split_first_chunk()
            && hello.rails.len() < RAIL_LIMIT
        {
            let (address, after) =
                after.split_at_checked(u16::from_le_bytes(*len).into()).ok_or_else(malformed)?;
            hello.rails.push(address.into());
            rest = after;
        }
        if rest.is_empty() && hello.token != 0 { Ok(hello) } else { Err(malformed()) }
    }
}
