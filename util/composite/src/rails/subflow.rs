//! One link of one rail, which carries frames both ways.

use weft_transport::{LinkId, Transport, Written};

use super::body::Body;
use super::frame::Control;
use super::reader::Reader;
use super::silence::Silence;
use super::writer::{Data, Writer};

/// A rail, and its number for a link.
pub type Place = (usize, LinkId);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The rail has yet to open it.
    Dialling,
    /// It is open, but the peer has not taken it into the link.
    Greeting,
    /// It takes data.
    Established,
    /// It is of no more use, and the rail is about to be told.
    Leaving { has_opened: bool },
}

pub struct Subflow {
    pub place: Place,
    /// What both sides call it.
    pub name: u64,
    pub reader: Reader,
    pub writer: Writer,
    pub silence: Silence,
    stage: Stage,
    /// Whether the peer's hello has come.
    is_greeted: bool,
    /// Whether data has arrived since our last ack on it.
    owes_ack: bool,
    /// Whether it has refused data since the last tick.
    has_refused: bool,
}

impl Subflow {
    pub fn new(place: Place, name: u64, stage: Stage) -> Self {
        let (reader, writer, silence, is_greeted, owes_ack, has_refused) = Default::default();
        Self { place, name, reader, writer, silence, stage, is_greeted, owes_ack, has_refused }
    }

    pub fn rail(&self) -> usize {
        self.place.0
    }

    /// Tells it from the other subflows of its rail, in a grant.
    pub fn tag(&self) -> u8 {
        self.name as u8
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn is_established(&self) -> bool {
        self.stage == Stage::Established
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Greeting | Stage::Established)
    }

    pub fn is_leaving(&self) -> bool {
        matches!(self.stage, Stage::Leaving { .. })
    }

    pub fn is_greeted(&self) -> bool {
        self.is_greeted
    }

    /// The rail has opened it. A link's first subflow takes data at once.
    pub fn opened(&mut self, is_first: bool) {
        self.stage = if is_first { Stage::Established } else { Stage::Greeting };
        // Our hello is answered like a probe.
        self.silence.probe();
    }

    /// The peer's hello has come.
    pub fn greeted(&mut self) {
        (self.stage, self.is_greeted) = (Stage::Established, true);
        self.silence.answered();
    }

    pub fn leave(&mut self) {
        if !self.is_leaving() {
            self.stage = Stage::Leaving { has_opened: self.is_open() };
        }
    }

    #[inline]
    pub fn owe_ack(&mut self) {
        self.owes_ack = true;
    }

    /// Queues an ack, if data has arrived since the last.
    pub fn acknowledge(&mut self, ack: u64) {
        if self.owes_ack {
            self.queue(&Control::Ack(ack));
        }
    }

    /// Queues a probe, unless one is unanswered.
    pub fn probe(&mut self, ack: u64) {
        if self.is_established() && self.silence.probe() {
            self.queue(&Control::Probe(ack));
        }
    }

    /// The peer has acknowledged up to `acked`, and `ack` is ours.
    pub fn tick(&mut self, acked: u64, ack: u64, peer_was_heard: bool) {
        self.silence.tick(self.writer.offset() > acked, peer_was_heard);
        // One that is broken may refuse data although all that it took has arrived.
        if std::mem::take(&mut self.has_refused) {
            self.probe(ack);
        }
    }

    pub fn queue(&mut self, control: &Control) {
        use Control::*;
        self.owes_ack &= !matches!(control, Ack(_) | Probe(_) | Answer(_) | Parting(_));
        self.writer.queue(control);
    }

    pub fn has_backlog(&self) -> bool {
        self.writer.has_backlog() && self.is_open()
    }

    /// Offers the backlog to the rail. Returns whether that took some.
    pub fn send_backlog(&mut self, rail: &mut dyn Transport) -> bool {
        if matches!(self.stage, Stage::Dialling | Stage::Leaving { has_opened: false }) {
            return false;
        }
        let written = self.writer.send_backlog(rail, self.place.1);
        // The engine knows nothing of these bytes, and so would not flush them.
        if written.held {
            rail.flush();
        }
        written.taken > 0
    }

    /// Writes one data frame, or none of it.
    #[inline]
    pub fn write(
        &mut self,
        rail: &mut dyn Transport,
        data: Data<'_, impl Body>,
        more: bool,
    ) -> Written {
        let written = self.writer.write((rail, self.place.1), data, more);
        self.owes_ack &= written.taken == 0;
        self.has_refused |= written.taken == 0;
        written
    }
}
