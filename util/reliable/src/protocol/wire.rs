//! The datagrams, all little-endian.
//!
//! [`Head`], the [`Rejection`] and the place of a hello's address are the same in every version, so
//! that peers of different versions can tell each other so.

use weft_auth::{Challenge, Proof};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The version of these datagrams.
pub const VERSION: u8 = 2;

/// The longest address that a handshake carries.
pub const ADDRESS_LIMIT: usize = 64;

/// The bytes before the ranges and the payload of a data packet.
pub const DATA_OVERHEAD: usize = size_of::<Head>() + size_of::<Report>();

/// The bytes before the payload of a [`Part`].
pub const PART_OVERHEAD: usize = size_of::<Head>() + size_of::<Part>();

/// The most ranges in one report.
pub const RANGE_LIMIT: usize = 48;

const MAGIC: [u8; 2] = [0xF7, b'W'];

macro_rules! layouts {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        $item
    )*};
}

layouts! {
    /// One side's name for a link. The random half tells it from earlier links at that index.
    pub struct Handle {
        pub index: U32,
        pub incarnation: U32,
    }

    /// Starts every datagram.
    pub struct Head {
        magic: [u8; 2],
        version: u8,
        kind: u8,
        /// The receiver's handle; in a hello, the sender's.
        pub link: Handle,
    }

    /// What each side says of itself.
    pub struct Greeting {
        pub handle: Handle,
        /// Changes when the endpoint restarts.
        pub endpoint: U64,
        /// Where the sender's offsets and serial numbers start.
        pub origin: U64,
        /// The bytes that it takes beyond those it has delivered.
        pub window: U32,
        /// The longest datagram that it receives.
        pub datagram: U32,
        pub engine_version: U16,
        /// One if it demands a proof.
        pub keyed: u8,
        pub challenge: Challenge,
    }

    /// The state of both directions. It is part of all data, and alone is an acknowledgement.
    pub struct Report {
        /// Where the payload belongs in the stream.
        pub offset: U64,
        /// Everything before this offset has arrived.
        pub acked: U64,
        /// The bytes that may follow `acked`.
        pub window: U32,
        /// Counts data packets and probes, so a retransmission has a number of its own.
        pub serial: U32,
        /// The newest serial number that has arrived.
        pub echo: U32,
        /// How many [`Range`]s follow. They are all that has arrived beyond `acked`.
        pub ranges: u8,
        /// Any of [`flag`].
        pub flags: u8,
    }

    /// Heads a payload that the device delivers. Without one it only gives room.
    pub struct Part {
        /// Where the payload belongs in the stream.
        pub offset: U64,
        /// The first offset that the sender has no room for.
        pub limit: U64,
    }

    /// Asks for a lease, or for a reset if the link is unknown. The sender's address follows.
    pub struct Ping {
        /// The sender's time.
        pub token: U64,
        pub sender: Handle,
    }

    /// Gives the lease that was asked for.
    pub struct Pong {
        pub token: U64,
        /// Everything before this offset has arrived.
        pub arrived: U64,
    }

    /// Says that a link is gone.
    pub struct Reset {
        /// The sender's handle for it.
        pub handle: Handle,
        /// One if the sender knows how much had arrived.
        has_acked: u8,
        acked: U64,
    }

    /// Bytes that arrived beyond a gap, counted from [`Report::acked`].
    pub struct Range {
        pub start: U32,
        pub end: U32,
    }

    /// Why a caller is turned away.
    pub struct Rejection {
        pub reason: u8,
        pub version: u8,
        pub engine_version: U16,
    }
}

impl Rejection {
    pub const VERSION: u8 = 1;
    pub const KEY: u8 = 2;
    /// The callee takes no new peers for now, and is to be called again.
    pub const BUSY: u8 = 3;
}

impl Reset {
    pub fn new(handle: Handle, acked: Option<u64>) -> Self {
        Self { handle, has_acked: acked.is_some().into(), acked: acked.unwrap_or(0).into() }
    }

    /// The link's last [`Report::acked`].
    pub fn acked(&self) -> Option<u64> {
        (self.has_acked != 0).then_some(self.acked.get())
    }
}

/// The flags of a [`Report`].
pub mod flag {
    /// The sender needs a report at once, to go on sending.
    pub const URGENT: u8 = 1;
    /// An operation completes on the acknowledgement, which a prompt reply may carry.
    pub const AWAITED: u8 = 2;
    /// The sender takes no more bytes, and stays only until its own are acknowledged.
    pub const CLOSED: u8 = 4;
    /// As [`AWAITED`], but the sender has gone on without the last report that it asked for. So
    /// this one can wait until its packets pause.
    pub const STREAMING: u8 = 8;
}

/// The kinds of datagram.
pub mod kind {
    pub const HELLO: u8 = 1;
    pub const REFUSE: u8 = 2;
    pub const WELCOME: u8 = 3;
    pub const CONFIRM: u8 = 4;
    pub const ACCEPT: u8 = 5;
    pub const DATA: u8 = 6;
    pub const PROBE: u8 = 7;
    pub const SIZE_PROBE: u8 = 8;
    pub const SIZE_ACK: u8 = 9;
    pub const RESET: u8 = 10;
    pub const PART: u8 = 11;
    pub const PING: u8 = 12;
    pub const PONG: u8 = 13;
}

impl Head {
    pub fn new(kind: u8, link: Handle) -> Self {
        Self { magic: MAGIC, version: VERSION, kind, link }
    }
}

/// Enough to answer a sender whose link we do not know.
#[derive(Clone, Copy, Debug)]
pub struct Sender<'a> {
    pub handle: Handle,
    pub address: &'a [u8],
}

/// What follows the head.
#[derive(Clone, Copy, Debug)]
pub enum Body<'a> {
    /// A call, with the caller's address.
    Hello(&'a Greeting, &'a [u8]),
    /// A call in this other version, with the caller's address if it has one in the usual place.
    ForeignHello(u8, Option<&'a [u8]>),
    Refuse(&'a Rejection),
    Welcome(&'a Greeting),
    /// The caller's proof.
    Confirm(&'a Proof, Sender<'a>),
    /// The callee's proof.
    Accept(&'a Proof),
    Data(&'a Report, &'a [Range], &'a [u8]),
    /// Asks for a report at once.
    Probe(&'a Report, &'a [Range], Sender<'a>),
    /// Padding that tries whether the path carries a datagram of this length.
    SizeProbe(usize),
    /// A size probe of this length arrived.
    SizeAck(usize),
    Reset(&'a Reset),
    Part(&'a Part, &'a [u8]),
    Ping(u64, Sender<'a>),
    Pong(&'a Pong),
}

/// Why a datagram cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    Foreign,
    Malformed,
}

/// Whether the datagram is a caller's, whose source is worth looking up.
pub fn may_need_source(datagram: &[u8]) -> bool {
    Head::ref_from_prefix(datagram)
        .is_ok_and(|(head, _)| matches!(head.kind, kind::HELLO | kind::CONFIRM))
}

/// The peer's handle in the start of a datagram that we sent, if that was on an open link.
pub fn quoted_handle(quote: &[u8]) -> Option<Handle> {
    let (head, _) = Head::ref_from_prefix(quote).ok()?;
    let is_ours = *head == Head::new(head.kind, head.link);
    (is_ours && matches!(head.kind, kind::DATA | kind::PROBE | kind::SIZE_PROBE))
        .then_some(head.link)
}

#[inline]
pub fn parse(datagram: &[u8]) -> Result<(Handle, Body<'_>), Unreadable> {
    if !datagram.starts_with(&MAGIC) {
        return Err(Unreadable::Foreign);
    }
    let (head, rest) = split::<Head>(datagram)?;
    let body = match head.kind {
        kind::REFUSE => Body::Refuse(split(rest)?.0),
        kind::HELLO if head.version != VERSION => {
            let claimed = split::<Greeting>(rest).and_then(|(_, rest)| address(rest));
            Body::ForeignHello(head.version, claimed.ok())
        }
        _ if head.version != VERSION => return Err(Unreadable::Foreign),
        kind::DATA | kind::PROBE => {
            let (report, rest) = split::<Report>(rest)?;
            let (ranges, rest) = <[Range]>::ref_from_prefix_with_elems(rest, report.ranges.into())
                .map_err(|_| Unreadable::Malformed)?;
            match head.kind {
                kind::DATA => Body::Data(report, ranges, rest),
                _ => Body::Probe(report, ranges, sender(rest)?),
            }
        }
        kind::PART => {
            let (part, payload) = split(rest)?;
            Body::Part(part, payload)
        }
        kind::PING => {
            let (ping, rest) = split::<Ping>(rest)?;
            Body::Ping(ping.token.get(), Sender { handle: ping.sender, address: address(rest)? })
        }
        kind::PONG => Body::Pong(whole(rest)?),
        kind::HELLO => {
            let (greeting, rest) = split(rest)?;
            Body::Hello(greeting, address(rest)?)
        }
        kind::WELCOME => Body::Welcome(whole(rest)?),
        kind::CONFIRM => {
            let (proof, rest) = split(rest)?;
            Body::Confirm(proof, sender(rest)?)
        }
        kind::ACCEPT => Body::Accept(whole(rest)?),
        kind::SIZE_PROBE => Body::SizeProbe(datagram.len()),
        kind::SIZE_ACK => Body::SizeAck(whole::<U32>(rest)?.get() as usize),
        kind::RESET => Body::Reset(whole(rest)?),
        _ => return Err(Unreadable::Malformed),
    };
    Ok((head.link, body))
}

fn split<T: FromBytes + KnownLayout + Immutable>(bytes: &[u8]) -> Result<(&T, &[u8]), Unreadable> {
    T::ref_from_prefix(bytes).map_err(|_| Unreadable::Malformed)
}

fn whole<T: FromBytes + KnownLayout + Immutable>(bytes: &[u8]) -> Result<&T, Unreadable> {
    T::ref_from_bytes(bytes).map_err(|_| Unreadable::Malformed)
}

fn address(bytes: &[u8]) -> Result<&[u8], Unreadable> {
    (1..=ADDRESS_LIMIT).contains(&bytes.len()).then_some(bytes).ok_or(Unreadable::Malformed)
}

fn sender(bytes: &[u8]) -> Result<Sender<'_>, Unreadable> {
    let (&handle, rest) = split(bytes)?;
    Ok(Sender { handle, address: address(rest)? })
}
