//! The frames of a link, version [`WIRE_VERSION`](weft_transport::WIRE_VERSION).
//!
//! A frame is a head of little-endian 64-bit words, then its payload. The first word holds, from
//! the lowest bit, the kind (8 bits), flags (8), the receive context (8) and a length (40), and so
//! gives the size of the head.

mod head;
#[cfg(test)]
mod tests;

use weft_api::{Access, AtomicClass, AtomicOp, Datatype, Errno, Error, RemoteSegment};
use weft_transport::GRANT_LIMIT;

pub use self::head::Head;
use crate::limits::SEGMENTS;

pub const WORD: usize = 8;
/// The size of the longest head.
pub const HEAD_LIMIT: usize = 4 * WORD + GRANT_LIMIT;

/// In an announcement, beside the length of its grant or lead.
const AWAITS_MATCH: u32 = 1 << 31;

pub const MESSAGE: u8 = 1;
const READY_TO_SEND: u8 = 2;
const CLEAR_TO_SEND: u8 = 3;
const DATA: u8 = 4;
pub const WRITE: u8 = 5;
pub const READ: u8 = 6;
const ATOMIC: u8 = 7;
pub const REPLY: u8 = 8;
const ACK: u8 = 9;
const CREDIT: u8 = 10;
const UNEXPECTED: u8 = 11;
const PADDING: u8 = 12;
const ROUTE: u8 = 13;
const OPEN: u8 = 14;
const GAP: u8 = 15;
const HANDOVER: u8 = 16;
const GOODBYE: u8 = 17;
const LONG_WRITE: u8 = 18;
const PIECE: u8 = 19;
const DEFERRED: u8 = 20;
const RESULT: u8 = 21;
const RESULT_END: u8 = 22;
const NOTICE: u8 = 23;
const ASK: u8 = 24;
const GRANT: u8 = 25;
const REVOKE: u8 = 26;
const RELEASE: u8 = 27;
const MEMBER: u8 = 28;
/// One more than the last kind.
#[cfg(test)]
const KINDS: u8 = 29;

const PADDING_SIZE: usize = 4 * WORD;
/// A payload this long may get padding before its frame.
pub const PADDED_FROM: usize = 32 << 10;

pub const TAGGED: u8 = 1;
pub const HAS_DATA: u8 = 2;
/// The one yes-or-no of each kind: acknowledge, has a grant, finish, or full.
pub const MARK: u8 = 4;
const KEPT_LEAD: u8 = 8;
/// The rights in a grant.
const RIGHTS: [(u8, Access); 2] = [(1, Access::REMOTE_READ), (8, Access::REMOTE_WRITE)];
/// The upper flags of a remote access count its segments.
pub const COUNT_SHIFT: u8 = 4;

const CLASSES: [AtomicClass; 3] = [AtomicClass::Base, AtomicClass::Fetch, AtomicClass::Compare];

/// How a peer broke the protocol.
pub type Violation = &'static str;

/// What a receiver matches and reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub tagged: bool,
    pub context: u8,
    pub len: usize,
    pub tag: u64,
    pub data: Option<u64>,
}

/// The memory that a remote access names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The sum of the segments' lengths.
    pub len: usize,
    pub data: Option<u64>,
    pub segments: [RemoteSegment; SEGMENTS],
    pub count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    pub class: AtomicClass,
    pub datatype: Datatype,
    pub op: AtomicOp,
}

impl Arithmetic {
    /// The lengths of the operands and of the comparands, for a target of `len` bytes.
    pub fn inputs(self, len: usize) -> (usize, usize) {
        (
            if self.op == AtomicOp::READ { 0 } else { len },
            if self.class == AtomicClass::Compare { len } else { 0 },
        )
    }
}

/// A link's place among those that one endpoint has sent its requests on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RouteClaim {
    /// Tells the endpoint from earlier ones at its address.
    pub incarnation: u64,
    /// A digest of the address by which it knows us. It may know several, and use a link for each.
    pub alias: u64,
    pub number: usize,
    /// What it sent on the links before this one.
    pub earlier: Tally,
}

/// How many messages and writes one endpoint has posted to one incarnation of a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// The peer's, or zero if that was never heard.
    pub incarnation: u64,
    pub count: u64,
}

impl RouteClaim {
    /// Whether it is a later claim of the same endpoint, for the same address of ours.
    pub fn supersedes(self, other: Self) -> bool {
        (self.incarnation, self.alias) == (other.incarnation, other.alias)
            && self.number > other.number
    }
}

/// What a peer may do in a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The address that peers give for the first byte.
    pub base: u64,
    pub len: u64,
    pub rights: Access,
}

/// Requests that are answered (accesses, `Notice`, and whatever has `ack`) are answered in the order
/// of their last frames, by `Ack`, `Reply` or `Deferred`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// A message, with its payload.
    Message {
        envelope: Envelope,
        ack: bool,
    },
    /// A message whose payload stays with the sender until it is matched. Either it has a grant,
    /// or the first `lead` bytes of the payload follow.
    ReadyToSend {
        envelope: Envelope,
        send: u32,
        grant: &'a [u8],
        lead: usize,
        /// Whether the sender must not hear before a receive has matched.
        awaits_match: bool,
    },
    /// Asks for the start of an announced payload. With `kept_lead`, the lead was kept.
    ClearToSend {
        send: u32,
        receive: u32,
        len: usize,
        kept_lead: bool,
    },
    /// No more of an announced payload is needed.
    Finish {
        send: u32,
        error: Option<Errno>,
    },
    /// An announced message has no receive yet, so nothing need wait for its payload.
    Unexpected {
        send: u32,
    },
    /// The next piece of the payload that `ClearToSend` asked for, after any lead that was kept.
    Data {
        receive: u32,
        len: usize,
        ack: bool,
    },
    /// With its payload.
    Write(Remote),
    /// A write whose payload follows in pieces, but for that many bytes at its start, which went
    /// directly. No other access comes before the last piece.
    LongWrite(Remote, usize),
    Piece {
        len: usize,
    },
    /// The immediate data of a write of `len` bytes that went directly, and has ended.
    Notice {
        len: usize,
        data: u64,
    },
    Read(Remote),
    /// With its operands, then its comparands.
    Atomic(Remote, Arithmetic),
    /// The whole result of the oldest unanswered request.
    Reply {
        len: usize,
    },
    /// The oldest unanswered request is a read whose result follows in pieces.
    Deferred,
    /// The next piece for the oldest deferred read.
    Result {
        len: usize,
    },
    /// The outcome of the oldest deferred read.
    ResultEnd {
        error: Option<Errno>,
    },
    /// Asks for direct access to a region. `Grant` or `Revoke` follows.
    Ask {
        key: u64,
    },
    /// It holds until `Revoke`. An empty one leaves the region to the stream.
    Grant {
        key: u64,
        terms: Terms,
        grant: &'a [u8],
    },
    /// No grant for that key holds. If one `was_granted`, `Release` follows.
    Revoke {
        key: u64,
        was_granted: bool,
    },
    /// No transfer uses the grant any more that the oldest unanswered `Revoke` has ended.
    Release,
    /// The outcome of the oldest `count` unanswered requests.
    Ack {
        count: usize,
        error: Option<Errno>,
    },
    /// Reopens the sender's windows. With `full`, more bytes come only after a match.
    Credit {
        bytes: usize,
        messages: usize,
        full: bool,
    },
    /// The sender's requests take this link from now on.
    Route(RouteClaim),
    /// A member of a scalable endpoint says first which it is. The later ones add the name of the
    /// whole, and the first then gives the address of each other that receives.
    Member {
        number: u8,
        is_sender: bool,
        address: &'a [u8],
    },
    /// It follows those in each direction, between endpoints that are not connected.
    Open {
        incarnation: u64,
        /// Whether it need not hear of reads and writes.
        allows_direct: bool,
    },
    /// Answers a claim that counts earlier messages: how many of them never arrived.
    Gap {
        lost: u64,
    },
    /// The payload of an announced inject, whose sender is parting and reads no more verdicts.
    Handover {
        send: u32,
        len: usize,
    },
    /// The last frame of a sender that has parted, or that `stays` and only ends this link.
    Goodbye {
        stays: bool,
    },
    /// See [`Head::pad_for`].
    Padding,
}

/// The first word of a frame.
#[derive(Clone, Copy)]
pub struct Header(pub u64);

impl Header {
    pub const SIZE: usize = WORD;

    #[inline(always)]
    pub fn new(kind: u8, flags: u8, context: u8, len: usize) -> Self {
        Self(
            u64::from(kind) | u64::from(flags) << 8 | u64::from(context) << 16 | (len as u64) << 24,
        )
    }

    #[inline(always)]
    pub fn read(bytes: &[u8]) -> Option<Self> {
        bytes.first_chunk().map(|&word| Self(u64::from_le_bytes(word)))
    }

    pub fn kind(self) -> u8 {
        self.0 as u8
    }

    pub fn has(self, flag: u8) -> bool {
        (self.0 >> 8) as u8 & flag != 0
    }

    fn count(self) -> usize {
        usize::from((self.0 >> 8) as u8 >> COUNT_SHIFT)
    }

    pub fn context(self) -> u8 {
        (self.0 >> 16) as u8
    }

    pub fn len(self) -> usize {
        (self.0 >> 24) as usize
    }

    #[inline(always)]
    pub fn is_unacknowledged_message(&self) -> bool {
        self.kind() == MESSAGE && !self.has(MARK)
    }

    /// The size of the whole head.
    #[inline(always)]
    pub fn head_size(self) -> Result<usize, Violation> {
        let data = usize::from(self.has(HAS_DATA));
        let words = match self.kind() {
            MESSAGE => 2 + data,
            READY_TO_SEND => 3 + data + if self.has(MARK) { GRANT_LIMIT / WORD } else { 0 },
            CLEAR_TO_SEND | UNEXPECTED | DATA | REPLY | ACK | CREDIT => 2,
            OPEN | GAP | HANDOVER | GOODBYE => 2,
            PIECE | DEFERRED | RESULT | RESULT_END | NOTICE | ASK | REVOKE | RELEASE => 2,
            MEMBER => 2 + GRANT_LIMIT / WORD,
            GRANT => 4 + GRANT_LIMIT / WORD,
            ROUTE => 5,
            PADDING => PADDING_SIZE / WORD,
            WRITE | LONG_WRITE | READ | ATOMIC if self.count() <= SEGMENTS => {
                3 * self.count().max(1)
                    + data
                    + usize::from(matches!(self.kind(), ATOMIC | LONG_WRITE))
            }
            _ => return Err("an unknown kind of frame"),
        };
        Ok(words * WORD)
    }
}

/// The words of a head after the first. [`Header::head_size`] has made sure of their number.
pub struct Words<'a>(pub &'a [u8]);

impl Words<'_> {
    #[inline(always)]
    pub fn next(&mut self) -> u64 {
        let Some((&word, rest)) = self.0.split_first_chunk() else { return 0 };
        self.0 = rest;
        u64::from_le_bytes(word)
    }

    fn halves(&mut self) -> (u32, u32) {
        let word = self.next();
        (word as u32, (word >> 32) as u32)
    }
}

impl Envelope {
    #[inline(always)]
    pub fn header(&self, kind: u8, mark: bool) -> Header {
        let flags =
            flag(TAGGED, self.tagged) | flag(HAS_DATA, self.data.is_some()) | flag(MARK, mark);
        Header::new(kind, flags, self.context, self.len)
    }

    #[inline(always)]
    pub fn decode(header: Header, words: &mut Words<'_>) -> Self {
        let tag = words.next();
        let data = header.has(HAS_DATA).then(|| words.next());
        Self { tagged: header.has(TAGGED), context: header.context(), len: header.len(), tag, data }
    }
}

impl Remote {
    /// An access to no region.
    pub fn nothing() -> Self {
        Self { len: 0, data: None, segments: Default::default(), count: 0 }
    }

    fn encode(&self, kind: u8, head: &mut Head) {
        let flags = flag(HAS_DATA, self.data.is_some()) | (self.count as u8) << COUNT_SHIFT;
        head.push([Header::new(kind, flags, 0, self.len).0]);
        // The first segment's length is what the others leave.
        head.push([self.segments[0].key, self.segments[0].address]);
        for segment in self.segments[..self.count].iter().skip(1) {
            head.push([segment.key, segment.address, segment.len as u64]);
        }
        head.push(self.data);
    }

    fn decode(header: Header, words: &mut Words<'_>) -> Result<Self, Violation> {
        let (len, count) = (header.len(), header.count());
        let mut segments = [RemoteSegment::default(); SEGMENTS];
        segments[0] = RemoteSegment { key: words.next(), address: words.next(), len };
        for index in 1..count {
            let segment = RemoteSegment {
                key: words.next(),
                address: words.next(),
                len: words.next() as usize,
            };
            segments[0].len =
                segments[0].len.checked_sub(segment.len).ok_or("segments longer than their sum")?;
            segments[index] = segment;
        }
        if count == 0 && len > 0 {
            return Err("an access without a segment");
        }
        let data = header.has(HAS_DATA).then(|| words.next());
        Ok(Self { len, data, segments, count })
    }
}

#[inline(always)]
pub fn flag(bit: u8, set: bool) -> u8 {
    if set { bit } else { 0 }
}

/// The error for which a peer's answer stands.
#[cold]
pub fn refusal(errno: Errno) -> Error {
    errno.because(match errno {
        Errno::EKEYREJECTED => "the peer has no region with that key",
        Errno::EACCES => "the access is outside the region's bounds or rights",
        Errno::EADDRNOTAVAIL => "the peer has no such receive context",
        Errno::EOVERRUN => "the peer has too many unread completions for more immediate data",
        Errno::EIO => "the peer could not reach its device memory",
        Errno::EINVAL => "an element straddles two segments of the target",
        _ => "the peer refused the operation",
    })
}

fn error_code(error: Option<Errno>) -> u32 {
    error.map_or(0, |errno| errno.raw() as u32)
}

fn error_of(code: u32) -> Option<Errno> {
    (code != 0).then(|| Errno::from_raw(code as i32))
}

fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn encode(&self) -> Head {
        let mut head = Head::default();
        let control = |kind, mark, len| Header::new(kind, flag(MARK, mark), 0, len).0;
        match *self {
            Self::Message { envelope, ack } => {
                head.push([envelope.header(MESSAGE, ack).0, envelope.tag]);
                head.push(envelope.data);
            }
            Self::ReadyToSend { envelope, send, grant, lead, awaits_match } => {
                head.push([envelope.header(READY_TO_SEND, !grant.is_empty()).0, envelope.tag]);
                head.push(envelope.data);
                let size = grant.len().max(lead) as u32;
                head.push([join(send, if awaits_match { size | AWAITS_MATCH } else { size })]);
                if !grant.is_empty() {
                    head.push_grant(grant);
                }
            }
            Self::ClearToSend { send, receive, len, kept_lead } => {
                head.push([
                    Header::new(CLEAR_TO_SEND, flag(KEPT_LEAD, kept_lead), 0, len).0,
                    join(send, receive),
                ]);
            }
            Self::Finish { send, error } => {
                head.push([control(CLEAR_TO_SEND, true, 0), join(send, error_code(error))]);
            }
            Self::Data { receive, len, ack } => {
                head.push([control(DATA, ack, len), receive.into()])
            }
            Self::Route(RouteClaim { incarnation, alias, number, earlier }) => {
                head.push([control(ROUTE, false, number), incarnation, alias]);
                head.push([earlier.incarnation, earlier.count]);
            }
            Self::Member { number, is_sender, address } => {
                head.push([control(MEMBER, is_sender, address.len()), number.into()]);
                head.push_grant(address);
            }
            Self::Open { incarnation, allows_direct } => {
                head.push([control(OPEN, allows_direct, 0), incarnation])
            }
            Self::Gap { lost } => head.push([control(GAP, false, 0), lost]),
            Self::Handover { send, len } => head.push([control(HANDOVER, false, len), send.into()]),
            Self::Goodbye { stays } => head.push([control(GOODBYE, stays, 0), 0]),
            Self::Padding => head.push([control(PADDING, false, 0), 0, 0, 0]),
            Self::Unexpected { send } => head.push([control(UNEXPECTED, false, 0), send.into()]),
            Self::Write(remote) => remote.encode(WRITE, &mut head),
            Self::Read(remote) => remote.encode(READ, &mut head),
            Self::Atomic(remote, Arithmetic { class, datatype, op }) => {
                remote.encode(ATOMIC, &mut head);
                head.push([join(datatype.0, op.0 << 8 | class as u32)]);
            }
            Self::LongWrite(remote, landed) => {
                remote.encode(LONG_WRITE, &mut head);
                head.push([landed as u64]);
            }
            Self::Piece { len } => head.push([control(PIECE, false, len), 0]),
            Self::Notice { len, data } => head.push([control(NOTICE, false, len), data]),
            Self::Reply { len } => head.push([control(REPLY, false, len), 0]),
            Self::Deferred => head.push([control(DEFERRED, false, 0), 0]),
            Self::Result { len } => head.push([control(RESULT, false, len), 0]),
            Self::ResultEnd { error } => {
                head.push([control(RESULT_END, false, 0), error_code(error).into()]);
            }
            Self::Ask { key } => head.push([control(ASK, false, 0), key]),
            Self::Grant { key, terms: Terms { base, len, rights }, grant } => {
                let flags = RIGHTS.map(|(bit, right)| flag(bit, rights.contains(right)));
                head.push([
                    Header::new(GRANT, flags.iter().sum(), 0, grant.len()).0,
                    key,
                    base,
                    len,
                ]);
                head.push_grant(grant);
            }
            Self::Revoke { key, was_granted } => head.push([control(REVOKE, was_granted, 0), key]),
            Self::Release => head.push([control(RELEASE, false, 0), 0]),
            Self::Ack { count, error } => {
                head.push([control(ACK, false, count), error_code(error).into()]);
            }
            Self::Credit { bytes, messages, full } => {
                head.push([control(CREDIT, full, bytes), messages as u64])
            }
        }
        head
    }

    /// How many bytes follow its head.
    pub fn payload_len(&self) -> usize {
        match *self {
            Self::Message { envelope, .. } => envelope.len,
            Self::ReadyToSend { lead, .. } => lead,
            Self::Data { len, .. } | Self::Handover { len, .. } => len,
            Self::Piece { len } | Self::Reply { len } | Self::Result { len } => len,
            Self::Write(remote) => remote.len,
            Self::Atomic(remote, arithmetic) => {
                let (operands, comparands) = arithmetic.inputs(remote.len);
                operands + comparands
            }
            _ => 0,
        }
    }

    #[inline]
    pub fn decode(header: Header, mut words: Words<'a>) -> Result<Self, Violation> {
        let (len, mark) = (header.len(), header.has(MARK));
        Ok(match header.kind() {
            MESSAGE => Self::Message { envelope: Envelope::decode(header, &mut words), ack: mark },
            READY_TO_SEND => {
                let envelope = Envelope::decode(header, &mut words);
                let (send, size) = words.halves();
                let (size, awaits_match) = (size & !AWAITS_MATCH, size & AWAITS_MATCH != 0);
                let (grant_len, lead) = if mark { (size as usize, 0) } else { (0, size as usize) };
                let grant = words.0.get(..grant_len).ok_or("an overlong grant")?;
                if lead > len {
                    return Err("a lead longer than its message");
                }
                Self::ReadyToSend { envelope, send, grant, lead, awaits_match }
            }
            CLEAR_TO_SEND if mark => {
                let (send, code) = words.halves();
                Self::Finish { send, error: error_of(code) }
            }
            CLEAR_TO_SEND => {
                let (send, receive) = words.halves();
                Self::ClearToSend { send, receive, len, kept_lead: header.has(KEPT_LEAD) }
            }
            ROUTE => Self::Route(RouteClaim {
                number: len,
                incarnation: words.next(),
                alias: words.next(),
                earlier: Tally { incarnation: words.next(), count: words.next() },
            }),
            MEMBER => {
                let number = words.next() as u8;
                let address = words.0.get(..len).ok_or("an overlong address")?;
                Self::Member { number, is_sender: mark, address }
            }
            OPEN => Self::Open { incarnation: words.next(), allows_direct: mark },
            GAP => Self::Gap { lost: words.next() },
            HANDOVER => Self::Handover { send: words.halves().0, len },
            GOODBYE => Self::Goodbye { stays: mark },
            PADDING => Self::Padding,
            UNEXPECTED => Self::Unexpected { send: words.halves().0 },
            DATA => Self::Data { receive: words.halves().0, len, ack: mark },
            WRITE => Self::Write(Remote::decode(header, &mut words)?),
            READ => Self::Read(Remote::decode(header, &mut words)?),
            ATOMIC => {
                let remote = Remote::decode(header, &mut words)?;
                let (datatype, action) = words.halves();
                let class =
                    *CLASSES.get(action as u8 as usize).ok_or("an unknown class of atomic")?;
                Self::Atomic(
                    remote,
                    Arithmetic { class, datatype: Datatype(datatype), op: AtomicOp(action >> 8) },
                )
            }
            LONG_WRITE => {
                Self::LongWrite(Remote::decode(header, &mut words)?, words.next() as usize)
            }
            PIECE => Self::Piece { len },
            NOTICE => Self::Notice { len, data: words.next() },
            REPLY => Self::Reply { len },
            DEFERRED => Self::Deferred,
            RESULT => Self::Result { len },
            RESULT_END => Self::ResultEnd { error: error_of(words.halves().0) },
            ASK => Self::Ask { key: words.next() },
            GRANT => {
                let granted = RIGHTS.iter().filter(|(bit, _)| header.has(*bit));
                let (key, rights) = (words.next(), granted.map(|&(_, right)| right).collect());
                let terms = Terms { base: words.next(), len: words.next(), rights };
                Self::Grant { key, terms, grant: words.0.get(..len).ok_or("an overlong grant")? }
            }
            REVOKE => Self::Revoke { key: words.next(), was_granted: mark },
            RELEASE => Self::Release,
            ACK => Self::Ack { count: len, error: error_of(words.halves().0) },
            CREDIT => Self::Credit { bytes: len, messages: words.halves().0 as usize, full: mark },
            _ => return Err("an unknown kind of frame"),
        })
    }
}
