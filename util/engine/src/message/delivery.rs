//! A message that has met its receive, until that completes.

use weft_api::{Completion, Flags};
use weft_transport::LinkId;

use crate::completion::{COLLECTIVE_CONTEXT, EndpointId, Report, RxId};
use crate::link::{Link, Links, PeerAddress, Serial};
use crate::memory::Buffer;
use crate::wire::Envelope;

/// Who sent a message.
#[derive(Clone)]
pub struct Origin {
    pub endpoint: EndpointId,
    /// The link may have closed since, and its number may be another's.
    pub link: LinkId,
    pub serial: Serial,
    pub address: PeerAddress,
    pub source: u32,
}

impl Origin {
    pub fn new(endpoint: EndpointId, id: LinkId, link: &Link) -> Self {
        let (serial, address, source) = (link.serial(), link.name().clone(), link.source());
        Self { endpoint, link: id, serial, address, source }
    }

    /// Its link, unless that has closed.
    pub fn link_in<'a>(&self, links: &'a Links) -> Option<&'a Link> {
        links.get(self.link).filter(|link| link.serial() == self.serial)
    }

    /// Its link, unless that has closed or been given up.
    pub fn live_link(&self, links: &Links) -> Option<LinkId> {
        self.link_in(links).filter(|link| !link.is_abandoned()).map(|_| self.link)
    }
}

/// The duty to fill and complete one receive. It holds the engine's only pointer to the buffer, so
/// it cannot be cloned.
pub struct Delivery {
    /// The part of the receive's buffer that the message fills.
    pub buffer: Buffer,
    pub envelope: Envelope,
    pub origin: Origin,
    pub report: Report,
    /// The multi-receive buffer that it is a part of.
    pub part_of: Option<(RxId, u32)>,
    pub purpose: Purpose,
}

/// What the end of a delivery means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Receive,
    /// A receive that later ones wait for, with its number among the turns.
    Silent(u32),
    /// It fills the stage with this number, and no receive.
    Stage(u32),
}

impl Delivery {
    pub fn unreported(
        buffer: Buffer,
        envelope: Envelope,
        origin: Origin,
        purpose: Purpose,
    ) -> Self {
        Self { buffer, envelope, origin, report: Report::default(), part_of: None, purpose }
    }

    /// Lets go of the buffer and the report, if they are the application's, and says
    /// whether they are. The payload still comes, and is dropped.
    pub fn disown(&mut self) -> bool {
        let is_chosen = self.envelope.context != COLLECTIVE_CONTEXT
            && !matches!(self.purpose, Purpose::Stage(_));
        if is_chosen {
            (self.buffer, self.report) = (Buffer::nowhere(self.buffer.len()), Report::default());
        }
        is_chosen
    }

    /// Takes the duty out, and leaves one that drops the rest of the payload.
    pub fn take(&mut self) -> Self {
        let buffer = Buffer::nowhere(self.buffer.len());
        let (envelope, origin) = (self.envelope, self.origin.clone());
        let rest = Self::unreported(buffer, envelope, origin, Purpose::Receive);
        std::mem::replace(self, rest)
    }
}

/// A delivery whose payload is still with the sender.
pub struct LongReceive {
    pub delivery: Delivery,
    /// The sender's number for the message.
    pub send: u32,
    /// How much the lead and earlier pieces fill. `None` if it was not ready for a lead.
    pub kept: Option<usize>,
}

/// The completion of a receive of `len` bytes at the address `buffer`.
#[inline(always)]
pub fn entry_for(report: &Report, envelope: &Envelope, buffer: usize, len: usize) -> Completion {
    let flags =
        report.kind | if envelope.data.is_some() { Flags::REMOTE_CQ_DATA } else { Flags::empty() };
    let (data, tag) = (envelope.data.unwrap_or(0), envelope.tag);
    Completion { context: report.context, flags, len, buffer, data, tag }
}
