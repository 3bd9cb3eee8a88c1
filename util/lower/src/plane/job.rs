//! One read or write, and how a piece of it is posted.

use weft_api::{
    Buffers, Context, Descriptor, Endpoint, Errno, Flags, PeerId, RemoteSegment, Result, Rma,
    Segment, stack,
};
use weft_transport::{LinkId, Ticket};

use super::sightings::Sightings;
use super::source::Source;

/// Where a transfer goes.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    /// What its end is reported on.
    pub link: LinkId,
    /// The peer's number below; `PeerId::ANY` on a connection.
    pub peer: PeerId,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Write,
    Read,
    Payload,
}

/// Whether a write's region has been seen open since the write started.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sighting {
    Unneeded,
    Lacking,
    Made,
}

pub(super) struct Job {
    pub to: Destination,
    pub ticket: Ticket,
    pub kind: Kind,
    pub local: Segment,
    pub source: Source,
    pub remote: RemoteSegment,
    /// The immediate data of a write in one piece.
    pub data: Option<u32>,
    /// The most bytes in a piece.
    pub piece: usize,
    /// The bytes that were posted, or never will be.
    pub posted: usize,
    /// Its pieces that have yet to take effect.
    pub unsettled: usize,
    /// Whether the provider has taken a piece, and is not known to have left the peer's memory alone.
    pub may_have_landed: bool,
    pub is_refused: bool,
    pub sighting: Sighting,
    /// The times of its start and of its first piece, as [`Sightings`] count them.
    pub started_at: u64,
    pub posted_at: u64,
    pub outcome: Result<()>,
}

impl Job {
    #[inline]
    pub fn is_sighted(&self, sightings: &Sightings) -> bool {
        match self.sighting {
            Sighting::Lacking => {
                sightings.has_seen((self.to.link, self.remote.key), self.started_at)
            }
            sighting => sighting == Sighting::Made,
        }
    }

    /// Whether its next piece is a head.
    #[inline]
    pub fn owes_head(&self, sightings: &Sightings) -> bool {
        self.sighting == Sighting::Lacking && self.posted == 0 && !self.is_sighted(sightings)
    }

    #[inline]
    pub fn writes(&self) -> bool {
        self.kind == Kind::Write
    }

    /// Posts the next `len` bytes.
    ///
    /// # Safety
    /// The local memory and the context stay valid until the piece completes.
    #[inline]
    pub unsafe fn post(
        &self,
        endpoint: &dyn Endpoint,
        len: usize,
        context: Context,
        flags: Flags,
    ) -> Result<()> {
        let address = self.remote.address + self.posted as u64;
        let remote = &[RemoteSegment { address, len, ..self.remote }];
        let post = |base: *mut u8, descriptors: &[Descriptor], flags| {
            let segments = &[Segment { base: base.wrapping_add(self.posted), len }];
            let buffers = Buffers { segments, descriptors };
            let data = self.data.unwrap_or(0).into();
            let rma = Rma { buffers, peer: self.to.peer, remote, data, context, flags };
            // SAFETY: the caller's promise; the job keeps its registration and its slot.
            unsafe {
                stack::switched(|| {
                    if self.kind == Kind::Write {
                        endpoint.write(&rma)
                    } else {
                        endpoint.read(&rma)
                    }
                })
            }
        };
        let base = self.local.base;
        match &self.source {
            Source::Unregistered => post(base, &[], flags),
            Source::Injected => post(base, &[], flags | Flags::INJECT),
            Source::Bounce(slot) => post(slot.base(), &[slot.descriptor()], flags),
            Source::Cached(region) => post(base, &[region.descriptor()], flags),
            Source::Region(loan) => loan
                .with_descriptor(|descriptor| post(base, &[descriptor], flags))
                .unwrap_or_else(|| Err(Errno::ECANCELED.because("the local region has closed"))),
        }
    }
}
