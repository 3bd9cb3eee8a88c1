//! What rxm sends: terms with a connection request and its answer, then frames.

use weft_api::{Errno, Error, Result};
use weft_auth::Challenge;
use weft_connect::Refusal;
use weft_transport::{LinkId, WIRE_VERSION};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The version of terms, frames, passes and grants.
const VERSION: u16 = 2;
const MAGIC: [u8; 4] = *b"wrxm";
const PASS_MAGIC: [u8; 4] = *b"wrma";

/// The shortest frame that a side may offer to receive.
pub const LEAST_FRAME: usize = 256;
/// The fewest frames.
pub const LEAST_WINDOW: u16 = 2;

/// What one side says of itself. The first eight bytes keep their meaning in every version.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Terms {
    magic: [u8; 4],
    version: U16,
    engine_version: U16,
    frame_len: U32,
    window: U16,
    keyed: U16,
    link: U32,
    challenge: Challenge,
}

impl Terms {
    pub fn new(
        (frame_len, window): (usize, u16),
        link: LinkId,
        keyed: bool,
        challenge: Challenge,
    ) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION.into(),
            engine_version: WIRE_VERSION.into(),
            frame_len: U32::new(frame_len as u32),
            window: window.into(),
            keyed: U16::new(keyed.into()),
            link: link.0.into(),
            challenge,
        }
    }

    /// Reads a peer's terms, which InfiniBand pads, and checks that we can work with them.
    pub fn decode(bytes: &[u8], keyed: bool) -> Result<Self, Refusal> {
        let (versions, _) = (bytes.strip_prefix(&MAGIC))
            .and_then(|rest| <[U16; 2]>::read_from_prefix(rest).ok())
            .ok_or(Refusal::Stranger)?;
        Refusal::check_version(versions.map(U16::get), [VERSION, WIRE_VERSION])?;
        let (terms, _) = Self::read_from_prefix(bytes).map_err(|_| Refusal::Malformed)?;
        if terms.frame_len() < LEAST_FRAME || terms.window() < LEAST_WINDOW {
            return Err(Refusal::Malformed);
        }
        if terms.keyed != u16::from(keyed) {
            return Err(Refusal::OneKey);
        }
        Ok(terms)
    }

    /// The longest frame that this side receives.
    pub fn frame_len(&self) -> usize {
        self.frame_len.get() as usize
    }

    /// How many frames it has room for.
    pub fn window(&self) -> u16 {
        self.window.get()
    }

    /// What frames to this side bear.
    pub fn label(&self) -> Label {
        let (nonce, _) = self.challenge.split_first_chunk().expect("a challenge is longer");
        Label { link: self.link, nonce: *nonce }
    }
}

/// A proof, cut short to fit a request. It is zeros where there is no key.
pub type Seal = [u8; 16];

/// What goes with a request for a link, and with its answer.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Hello {
    pub terms: Terms,
    pub seal: Seal,
}

/// In place of the seal of a rejection, says that the caller's was wrong.
pub const WRONG_KEY: Seal = [0xff; 16];

/// Names the connection of a frame, which a shared receive context does not tell.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(C)]
pub struct Label {
    link: U32,
    /// Tells it from the link's earlier connections, and keeps other peers from using it.
    nonce: [u8; 8],
}

impl Label {
    /// The receiver's number for the link.
    #[inline]
    pub fn link(&self) -> LinkId {
        LinkId(self.link.get())
    }
}

/// The start of every frame; a piece of the link's stream follows.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    /// How many more frames the receiver may send.
    pub credits: U16,
    /// One if the frame spent a credit. Zero if it only returns some, and has nothing else.
    pub cost: U16,
    pub label: Label,
}

pub const HEADER_LEN: usize = size_of::<Header>();

impl Header {
    #[inline]
    pub fn label_of(frame: &[u8]) -> Option<Label> {
        Self::read_from_prefix(frame).ok().map(|(header, _)| header.label)
    }

    /// Splits an untrusted frame.
    #[inline]
    pub fn decode(frame: &[u8]) -> Result<(Self, &[u8])> {
        let parts = Self::read_from_prefix(frame).ok();
        let is_sound = |(header, rest): &(Self, &[u8])| {
            header.cost == 1 || (header.cost == 0 && rest.is_empty())
        };
        parts.filter(is_sound).ok_or_else(|| violation("a malformed frame"))
    }
}

/// What goes with a request for a link's RMA connection.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Pass {
    magic: [u8; 4],
    /// The target's number for the link.
    pub link: U32,
    /// Rises with each request, so that none serves twice.
    pub attempt: U64,
    /// On iWARP, the device's key of the writes that the last connection left in doubt, if any.
    pub doubted: U64,
    pub seal: Seal,
}

impl Pass {
    pub fn new(link: LinkId, attempt: u64, doubted: u64, seal: Seal) -> Self {
        let (attempt, doubted) = (attempt.into(), doubted.into());
        Self { magic: PASS_MAGIC, link: link.0.into(), attempt, doubted, seal }
    }

    /// `None` if the request is for something else.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Self::read_from_prefix(bytes).ok().map(|(pass, _)| pass).filter(|it| it.magic == PASS_MAGIC)
    }
}

/// What goes with the acceptance of a [`Pass`].
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Entry {
    pub seal: Seal,
    /// One if no region has the doubted key any more.
    pub has_closed: u8,
}

#[cold]
pub fn violation(what: &str) -> Error {
    Errno::EPROTO.because(format!("the peer sent {what}"))
}

/// Reads the bytes as terms, as a pass and as a frame. It panics on a bug.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    let ours = Terms::new((LEAST_FRAME, LEAST_WINDOW), LinkId(0), false, Challenge::default());
    // Random bytes would rarely get past the magic number.
    for bytes in [bytes, &[&ours.as_bytes()[..8], bytes].concat()] {
        if let Ok(terms) = Terms::decode(bytes, false) {
            assert!(bytes.starts_with(terms.as_bytes()) && Terms::decode(bytes, true).is_err());
            assert!(terms.frame_len() > HEADER_LEN && terms.window() > 0);
        }
    }
    let as_pass = [&PASS_MAGIC, bytes].concat();
    if let Some(pass) = Pass::decode(&as_pass) {
        assert!(as_pass.starts_with(pass.as_bytes()) && Terms::decode(&as_pass, false).is_err());
    }
    if let Ok((header, rest)) = Header::decode(bytes) {
        assert_eq!([header.as_bytes(), rest].concat(), bytes);
        assert!(rest.is_empty() || header.cost == 1);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn terms_round_trip_through_padding(
            (frame_len, window) in (LEAST_FRAME..1 << 30, LEAST_WINDOW..),
            (keyed, challenge, padding) in (any::<bool>(), any::<Challenge>(), 0..100usize),
        ) {
            let terms = Terms::new((frame_len, window), LinkId(7), keyed, challenge);
            let read = Terms::decode(&[terms.as_bytes(), &vec![0; padding]].concat(), keyed).unwrap();
            prop_assert_eq!((read, read.frame_len(), read.window()), (terms, frame_len, window));
        }

        #[test]
        fn any_bytes_are_refused_or_sound(bytes in vec(prop_oneof![0..2u8, any::<u8>()], 0..40)) {
            fuzz(&bytes);
        }
    }

    #[test]
    fn strangers_are_told_apart() {
        let reason = |bytes: &[u8]| Terms::decode(bytes, false).unwrap_err();
        assert_eq!(reason(&[1; 24]), Refusal::Stranger);
        let (version, engine_version) = (U16::new(1), U16::new(1));
        let older =
            Terms { version, engine_version, ..Terms::new((4096, 8), LinkId(0), false, [0; 16]) };
        assert_eq!(
            reason(&older.as_bytes()[..32]),
            Refusal::Version { theirs: [1, 1], ours: [2, 2] }
        );
    }
}
