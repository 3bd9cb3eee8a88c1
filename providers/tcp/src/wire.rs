//! The greetings that open a connection. After them the stream is the engine's.
//!
//! The first twelve bytes keep their meaning in every version, so that any two releases can say
//! why they cannot talk.

use std::net::{Ipv6Addr, SocketAddr};

use weft_auth::{Challenge, Proof};
use weft_connect::Refusal;
use weft_transport::WIRE_VERSION;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The version of these greetings.
pub const VERSION: u16 = 2;

/// The most data that a connection request or its answer carries.
pub const DATA_LIMIT: usize = 256;

const MAGIC: [u8; 8] = *b"weft-tcp";
const BODY_LIMIT: usize = size_of::<HelloFields>() + DATA_LIMIT;

/// How libfabric's tcp starts a connection: control header version 3, type "request".
const LIBFABRIC_OPENING: [u8; 2] = [3, 0];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U16,
    engine_version: U16,
    kind: U16,
    body_len: U16,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct HelloFields {
    connected: u8,
    keyed: u8,
    port: U16,
    /// An IPv4 address is mapped into IPv6.
    ip: [u8; 16],
    challenge: Challenge,
    purpose: u8,
    token: Token,
    generation: U64,
    received: U64,
    oldest: U64,
}

/// A link's name, which its caller draws at random.
pub type Token = [u8; 16];

/// What a call is for. Its code is its place here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A new link.
    Open,
    /// A new connection for a link whose last was reset.
    Resume,
    /// The callee of such a link asks whether its caller still has it.
    Probe,
}

const PURPOSES: [Purpose; 3] = [Purpose::Open, Purpose::Resume, Purpose::Probe];

/// Where a link stands at one side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub token: Token,
    /// The number of the connection that is offered, or in a probe of the one that was reset.
    pub generation: u64,
    /// How many bytes this side has received.
    pub received: u64,
    /// The earliest position from which it can send again.
    pub oldest: u64,
}

/// A caller's first greeting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// Whether it asks for an `FI_EP_MSG` connection.
    pub connected: bool,
    /// Whether it holds a key.
    pub keyed: bool,
    /// What its endpoint calls itself.
    pub address: SocketAddr,
    /// Its part of the key exchange.
    pub challenge: Challenge,
    pub purpose: Purpose,
    /// The link that the call is about.
    pub standing: Standing,
    /// What goes with an `FI_EP_MSG` request.
    pub data: Vec<u8>,
}

/// The refusals that have a code, which is their index. Any other is sent as the first.
const REFUSAL_CODES: [Refusal; 4] =
    [Refusal::OutOfOrder, Refusal::EndpointType, Refusal::OneKey, Refusal::WrongKey];

/// One step of a handshake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Greeting {
    /// The caller introduces itself.
    Hello(Hello),
    /// A callee with a key asks for proof.
    Challenge(Challenge),
    /// The caller's proof.
    Proof(Proof),
    /// The callee admits the caller, with its own proof or else zeros.
    Welcome(Proof),
    /// The callee turns the caller away.
    Refusal(Refusal),
    /// The listening application takes an `FI_EP_MSG` request.
    Accept(Vec<u8>),
    /// The listening application turns it down.
    Reject(Vec<u8>),
    /// The callee asks to be called again.
    Later,
    /// The callee no longer has the link that the call is about.
    Gone,
    /// The link goes on. The callee has received this many bytes.
    Resumed(u64),
    /// The link ends, since bytes are missing. The callee has received this many.
    Gap(u64),
}

/// What the first bytes of a stream hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decoded {
    /// At least this many more bytes belong to the greeting.
    Missing(usize),
    /// All of it.
    Whole(Greeting),
}

/// As much of an application's data as a greeting carries; `fi_cm(3)` has the rest cut silently.
pub fn clip(data: &[u8]) -> Vec<u8> {
    data[..data.len().min(DATA_LIMIT)].to_vec()
}

impl Greeting {
    /// The bytes to send.
    pub fn encode(&self) -> Vec<u8> {
        let (kind, body) = match self {
            Self::Hello(hello) => (1, hello.encode()),
            Self::Challenge(challenge) => (2, challenge.to_vec()),
            Self::Proof(proof) => (3, proof.to_vec()),
            Self::Welcome(proof) => (4, proof.to_vec()),
            Self::Refusal(refusal) => {
                (5, vec![REFUSAL_CODES.iter().position(|it| it == refusal).unwrap_or(0) as u8])
            }
            Self::Accept(data) => (6, clip(data)),
            Self::Reject(data) => (7, clip(data)),
            Self::Later => (8, Vec::new()),
            Self::Gone => (9, Vec::new()),
            Self::Resumed(received) => (10, received.to_le_bytes().to_vec()),
            Self::Gap(received) => (11, received.to_le_bytes().to_vec()),
        };
        let header = Header {
            magic: MAGIC,
            version: VERSION.into(),
            engine_version: WIRE_VERSION.into(),
            kind: U16::new(kind),
            body_len: U16::new(body.len() as u16),
        };
        [header.as_bytes(), &body].concat()
    }

    /// Reads untrusted bytes. A stranger is recognised from the first two.
    pub fn decode(bytes: &[u8]) -> Result<Decoded, Refusal> {
        if bytes.starts_with(&LIBFABRIC_OPENING) {
            return Err(Refusal::Libfabric);
        }
        if bytes.len() > 1 && bytes.iter().zip(MAGIC).any(|(&byte, expected)| byte != expected) {
            return Err(Refusal::Stranger);
        }
        let Ok((header, rest)) = Header::ref_from_prefix(bytes) else {
            return Ok(Decoded::Missing(size_of::<Header>() - bytes.len()));
        };
        let versions = [header.version.get(), header.engine_version.get()];
        Refusal::check_version(versions, [VERSION, WIRE_VERSION])?;
        let body_len = usize::from(header.body_len.get());
        if body_len <= BODY_LIMIT && rest.len() < body_len {
            return Ok(Decoded::Missing(body_len - rest.len()));
        }
        match rest.get(..body_len).and_then(|body| Self::from_body(header.kind.get(), body)) {
            Some(greeting) => Ok(Decoded::Whole(greeting)),
            None => Err(Refusal::Malformed),
        }
    }

    fn from_body(kind: u16, body: &[u8]) -> Option<Self> {
        Some(match (kind, body) {
            (1, _) => Self::Hello(Hello::decode(body)?),
            (2, _) => Self::Challenge(body.try_into().ok()?),
            (3, _) => Self::Proof(body.try_into().ok()?),
            (4, _) => Self::Welcome(body.try_into().ok()?),
            (5, &[code]) => Self::Refusal(*REFUSAL_CODES.get(usize::from(code))?),
            (6, _) if body.len() <= DATA_LIMIT => Self::Accept(body.to_vec()),
            (7, _) if body.len() <= DATA_LIMIT => Self::Reject(body.to_vec()),
            (8, []) => Self::Later,
            (9, []) => Self::Gone,
            (10, _) => Self::Resumed(u64::from_le_bytes(body.try_into().ok()?)),
            (11, _) => Self::Gap(u64::from_le_bytes(body.try_into().ok()?)),
            _ => return None,
        })
    }
}

impl Hello {
    /// That of an `FI_EP_RDM` caller without a key, for tests and the fuzzer.
    pub fn example() -> Self {
        let address = ([127, 0, 0, 1], 1).into();
        Self {
            connected: false,
            keyed: false,
            address,
            challenge: [1; 16],
            purpose: Purpose::Open,
            standing: Standing::default(),
            data: Vec::new(),
        }
    }

    fn encode(&self) -> Vec<u8> {
        let ip = match self.address {
            SocketAddr::V4(v4) => v4.ip().to_ipv6_mapped(),
            SocketAddr::V6(v6) => *v6.ip(),
        };
        let fields = HelloFields {
            connected: self.connected.into(),
            keyed: self.keyed.into(),
            port: self.address.port().into(),
            ip: ip.octets(),
            challenge: self.challenge,
            purpose: self.purpose as u8,
            token: self.standing.token,
            generation: self.standing.generation.into(),
            received: self.standing.received.into(),
            oldest: self.standing.oldest.into(),
        };
        [fields.as_bytes(), &clip(&self.data)].concat()
    }

    fn decode(body: &[u8]) -> Option<Self> {
        let (fields, data) = HelloFields::ref_from_prefix(body).ok()?;
        (data.len() <= DATA_LIMIT).then_some(Self {
            connected: fields.connected.try_into().ok()?,
            keyed: fields.keyed.try_into().ok()?,
            address: (Ipv6Addr::from(fields.ip).to_canonical(), fields.port.get()).into(),
            challenge: fields.challenge,
            purpose: *PURPOSES.get(usize::from(fields.purpose))?,
            standing: Standing {
                token: fields.token,
                generation: fields.generation.get(),
                received: fields.received.get(),
                oldest: fields.oldest.get(),
            },
            data: data.to_vec(),
        })
    }
}

#[cfg(test)]
pub mod tests {
    use std::net::IpAddr;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use weft_api::{Errno, Error};

    use super::*;

    pub fn greetings() -> impl Strategy<Value = Greeting> {
        let data = || vec(any::<u8>(), 0..=DATA_LIMIT);
        let standing =
            any::<(Token, [u64; 3])>().prop_map(|(token, [generation, received, oldest])| {
                Standing { token, generation, received, oldest }
            });
        let link = (prop::sample::select(&PURPOSES[..]), standing);
        let hello = (any::<(bool, bool, IpAddr, u16, Challenge)>(), link, data());
        prop_oneof![
            hello.prop_map(
                |((connected, keyed, ip, port, challenge), (purpose, standing), data)| {
                    let address = (ip.to_canonical(), port).into();
                    Greeting::Hello(Hello {
                        connected,
                        keyed,
                        address,
                        challenge,
                        purpose,
                        standing,
                        data,
                    })
                }
            ),
            any::<Challenge>().prop_map(Greeting::Challenge),
            any::<Proof>().prop_map(Greeting::Proof),
            any::<Proof>().prop_map(Greeting::Welcome),
            prop::sample::select(&REFUSAL_CODES[..]).prop_map(Greeting::Refusal),
            data().prop_map(Greeting::Accept),
            data().prop_map(Greeting::Reject),
            prop::sample::select(vec![Greeting::Later, Greeting::Gone]),
            any::<u64>().prop_map(Greeting::Resumed),
            any::<u64>().prop_map(Greeting::Gap),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_greeting_round_trips_and_never_asks_past_its_end(greeting in greetings()) {
            let bytes = greeting.encode();
            for len in 0..bytes.len() {
                let decoded = Greeting::decode(&bytes[..len]).unwrap();
                prop_assert!(matches!(decoded, Decoded::Missing(n) if (1..=bytes.len() - len).contains(&n)));
            }
            prop_assert_eq!(Greeting::decode(&bytes).unwrap(), Decoded::Whole(greeting));
        }

        /// Proofs cover the re-encoded greeting, so no two spellings may mean the same.
        #[test]
        fn damage_is_refused_or_means_what_it_says(
            greeting in greetings(),
            damage in vec((0..60usize, any::<u8>()), 1..3),
        ) {
            let mut bytes = greeting.encode();
            for (at, byte) in damage {
                let at = at % bytes.len();
                bytes[at] = byte;
            }
            match Greeting::decode(&bytes) {
                Ok(Decoded::Whole(read)) => prop_assert!(bytes.starts_with(&read.encode())),
                Ok(Decoded::Missing(n)) => prop_assert!(n <= BODY_LIMIT),
                Err(refusal) => prop_assert_eq!(Error::from(refusal).errno(), Errno::EPROTO),
            }
        }
    }

    #[test]
    fn strangers_are_told_apart() {
        let reason = |bytes: &[u8]| Error::from(Greeting::decode(bytes).unwrap_err()).to_string();
        assert!(reason(&[3, 0, 0, 12]).contains("runs libfabric"));
        assert!(reason(b"GE").contains("does not speak"));
        let mut older = Greeting::Accept(Vec::new()).encode();
        (older[8], older[10]) = (1, 1);
        assert!(reason(&older).contains("wire version 1.1, and this side 2.2"));
    }
}
