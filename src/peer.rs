//! Whom a message is for, and what travels with it.

use weft_api::{Caps, Flags};

/// An endpoint's handle on another. It means nothing to any endpoint outside that
/// one's [`Domain`](crate::Domain).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub(crate) index: u32,
    /// Tells this handle from those of other endpoints, and of earlier holders of the index.
    pub(crate) stamp: u32,
}

impl Peer {
    /// In a receive, any sender.
    pub const ANY: Self = Self { index: u32::MAX, stamp: 0 };

    /// Addresses a tagged message to or from this peer. Needs [`Caps::TAGGED`](crate::Caps::TAGGED).
    #[inline]
    pub fn tag(self, tag: u64) -> Envelope {
        Envelope { tag, flags: Flags::TAGGED, ..self.into() }
    }
}

/// A peer and the options of one message. A bare [`Peer`] is the envelope of an untagged message.
///
/// ```
/// // Any tag from 0x100 to 0x1ff, from anyone.
/// let wanted = weft::Peer::ANY.tag(0x100).ignoring(0xff);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub(crate) peer: Peer,
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
    pub(crate) data: u64,
    pub(crate) flags: Flags,
}

impl Envelope {
    /// For a receive: leaves these bits of the tag out of the comparison.
    #[inline]
    #[must_use]
    pub fn ignoring(self, bits: u64) -> Self {
        Self { ignore: bits, ..self }
    }

    /// For a send: adds a word that arrives in [`Received::data`](crate::Received::data). The
    /// provider carries its low `domain.cq_data_size` bytes.
    #[inline]
    #[must_use]
    pub fn with_data(self, data: u64) -> Self {
        Self { data, flags: self.flags | Flags::REMOTE_CQ_DATA, ..self }
    }

    /// For a send: completes only once the peer's endpoint has the message, not as soon as the
    /// buffer is free.
    #[inline]
    #[must_use]
    pub fn acknowledged(self) -> Self {
        Self { flags: self.flags | Flags::TRANSMIT_COMPLETE, ..self }
    }

    /// The capability that its message needs.
    #[inline]
    pub(crate) fn family(&self) -> Caps {
        if self.flags.contains(Flags::TAGGED) { Caps::TAGGED } else { Caps::MSG }
    }
}

impl From<Peer> for Envelope {
    #[inline]
    fn from(peer: Peer) -> Self {
        Self { peer, tag: 0, ignore: 0, data: 0, flags: Flags::empty() }
    }
}
