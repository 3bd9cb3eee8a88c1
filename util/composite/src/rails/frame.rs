//! What travels along a rail, and reading it in whatever pieces it comes.
//!
//! Each frame starts with eight bytes, little-endian: a kind (1), a length (3) and a value (4).

use weft_api::{Address, Errno, Result};
use weft_connect::Refusal;
use weft_transport::WIRE_VERSION;

/// The version of these frames.
pub const VERSION: u8 = 1;
/// The most rails of one endpoint.
pub const RAIL_LIMIT: usize = 16;
/// The most bytes after a header.
pub const BODY_LIMIT: usize = 64 << 10;
pub const HEADER: usize = 8;

const MAGIC: [u8; 4] = *b"rail";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Bytes of the link. The value is the frame's sequence number.
    Data = 0xA0,
    /// First on the main rail. The value is the version; the body a [`Hello`].
    Hello,
    /// First on another rail. The body is the token of the receiver's hello.
    Join,
    /// The rail whose number is the value may be used.
    Joined,
    /// So many more bytes of data frames have been delivered.
    Credit,
    /// The sender will write no more, because a rail has closed.
    Bye,
}

pub fn header(kind: Kind, len: usize, value: u32) -> [u8; HEADER] {
    (kind as u64 | (len as u64) << 8 | u64::from(value) << 32).to_le_bytes()
}

pub fn malformed() -> weft_api::Error {
    Errno::EPROTO.because("the peer does not speak Weft's multi-rail protocol")
}

/// Where an endpoint's other rails are, and what to tell it there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub token: u64,
    pub rails: Vec<Address>,
}

impl Hello {
    pub fn encode(&self) -> Vec<u8> {
        let mut body = [&MAGIC[..], &self.token.to_le_bytes()].concat();
        for address in &self.rails {
            body.extend((address.len() as u16).to_le_bytes());
            body.extend_from_slice(address);
        }
        body
    }

    pub fn decode(version: u32, body: &[u8]) -> Result<Self> {
        let body = body.strip_prefix(&MAGIC).ok_or_else(malformed)?;
        let theirs = version.try_into().unwrap_or(u16::MAX);
        Refusal::check_version([theirs, WIRE_VERSION], [VERSION.into(), WIRE_VERSION])?;
        let (token, mut rest) = body.split_first_chunk().ok_or_else(malformed)?;
        let mut rails = Vec::new();
        while let Some((len, after)) = rest.split_first_chunk()
            && rails.len() < RAIL_LIMIT
        {
            let (address, after) =
                after.split_at_checked(u16::from_le_bytes(*len).into()).ok_or_else(malformed)?;
            rails.push(address.into());
            rest = after;
        }
        if rest.is_empty() {
            Ok(Self { token: u64::from_le_bytes(*token), rails })
        } else {
            Err(malformed())
        }
    }
}

pub enum Item<'a> {
    /// The next bytes of a data frame.
    Data { sequence: u32, bytes: &'a [u8], is_last: bool },
    /// All of another frame.
    Control { kind: Kind, value: u32, body: Vec<u8> },
}

#[derive(Default)]
pub struct Reader {
    /// The part of a header or of a control frame's body that has come.
    partial: Vec<u8>,
    /// The kind, the value and the bytes still to come of the frame being read.
    frame: Option<(Kind, u32, usize)>,
}

impl Reader {
    /// The sequence number and the remaining length of the data frame being read.
    pub fn within_data(&self) -> Option<(u32, usize)> {
        self.frame.filter(|frame| frame.0 == Kind::Data).map(|(_, sequence, left)| (sequence, left))
    }

    /// Counts bytes of the data frame as read. Returns whether they were its last.
    pub fn skip(&mut self, len: usize) -> bool {
        self.frame.iter_mut().for_each(|frame| frame.2 -= len);
        self.frame.take_if(|frame| frame.2 == 0).is_some()
    }

    /// Takes the next item off `input`, or else all of it.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Item<'a>>> {
        let mut take = |most: usize| input.split_off(..most.min(input.len())).unwrap_or_default();
        if self.frame.is_none() {
            self.partial.extend_from_slice(take(HEADER - self.partial.len()));
            let Some(&header) = self.partial.first_chunk() else { return Ok(None) };
            self.partial.clear();
            self.frame = Some(parse(header)?);
        }
        let Some((kind, value, left)) = self.frame else { return Ok(None) };
        let bytes = take(left);
        let is_last = self.skip(bytes.len());
        if kind == Kind::Data {
            return Ok((!bytes.is_empty()).then_some(Item::Data {
                sequence: value,
                bytes,
                is_last,
            }));
        }
        self.partial.extend_from_slice(bytes);
        let item = is_last.then(|| Item::Control { kind, value, body: self.partial.split_off(0) });
        Ok(item)
    }
}

fn parse(header: [u8; HEADER]) -> Result<(Kind, u32, usize)> {
    use Kind::*;
    let word = u64::from_le_bytes(header);
    let kind =
        [Data, Hello, Join, Joined, Credit, Bye].into_iter().find(|&kind| kind as u8 == header[0]);
    match (kind, (word as u32 >> 8) as usize) {
        (Some(Data), 0) => Err(malformed()),
        (Some(kind), len @ ..=BODY_LIMIT) => Ok((kind, (word >> 32) as u32, len)),
        _ => Err(malformed()),
    }
}
