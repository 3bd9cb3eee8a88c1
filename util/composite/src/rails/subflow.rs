//! One link of one rail: its backlog, what has arrived on it, and its way from dialling to its end.

use std::mem;

use weft_transport::{LinkId, Transport, Written};

use super::body::Body;
use super::frame::{self, Kind, Reader};
use super::reorder::ReorderQueue;

/// How near a subflow is to its end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    InUse(LinkId),
    /// It is to be closed once its backlog has left.
    Draining(LinkId),
    /// We have closed it, and await the rail's confirmation.
    Closing(LinkId),
    Closed,
}

pub struct Subflow {
    rail: usize,
    stage: Stage,
    /// The striped link that it carries.
    owner: Option<usize>,
    has_opened: bool,
    /// Whether it is a further subflow that we dialled, on which nothing arrives.
    is_outbound: bool,
    /// Control frames, and the rest of a frame that the rail took only part of.
    backlog: Vec<u8>,
    /// How much of the backlog has left.
    sent: usize,
    reader: Reader,
    reorder: ReorderQueue,
}

impl Subflow {
    pub fn new(rail: usize, link: LinkId, is_outbound: bool) -> Self {
        Self {
            rail,
            stage: Stage::InUse(link),
            owner: None,
            has_opened: false,
            is_outbound,
            backlog: Vec::new(),
            sent: 0,
            reader: Reader::default(),
            reorder: ReorderQueue::default(),
        }
    }

    pub fn rail(&self) -> usize {
        self.rail
    }

    pub fn owner(&self) -> Option<usize> {
        self.owner
    }

    pub fn set_owner(&mut self, owner: Option<usize>) {
        self.owner = owner;
    }

    pub fn is_outbound(&self) -> bool {
        self.is_outbound
    }

    /// Whether the rail has reported its end.
    pub fn is_closed(&self) -> bool {
        self.stage == Stage::Closed
    }

    /// Whether what arrives on it is of no use any more.
    pub fn is_abandoned(&self) -> bool {
        self.owner.is_none() && !matches!(self.stage, Stage::InUse(_))
    }

    pub fn reader(&mut self) -> &mut Reader {
        &mut self.reader
    }

    pub fn reorder(&mut self) -> &mut ReorderQueue {
        &mut self.reorder
    }

    pub fn opened(&mut self) {
        self.has_opened = true;
    }

    /// Has it closed once its backlog has left.
    pub fn close(&mut self) {
        if let Stage::InUse(link) = self.stage {
            self.stage = Stage::Draining(link);
        }
    }

    /// The rail has reported its end. Returns whether we had asked for that.
    pub fn closed(&mut self) -> bool {
        !matches!(mem::replace(&mut self.stage, Stage::Closed), Stage::InUse(_))
    }

    pub fn queue_control(&mut self, kind: Kind, value: u32, body: &[u8]) {
        if let Stage::InUse(_) = self.stage {
            self.backlog.extend(frame::header(kind, body.len(), value).iter().chain(body));
        }
    }

    /// The rail's link, while it may be written to.
    fn writable_link(&self) -> Option<LinkId> {
        match self.stage {
            Stage::InUse(link) | Stage::Draining(link) if self.has_opened => Some(link),
            _ => None,
        }
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty() && self.writable_link().is_some()
    }

    /// Offers the backlog to the rail. Returns whether the rail holds some of it back.
    pub fn send_backlog(&mut self, rail: &mut dyn Transport) -> bool {
        let Some(link) = self.writable_link().filter(|_| !self.backlog.is_empty()) else {
            return false;
        };
        let written = rail.write(link, &[], &self.backlog[self.sent..], false);
        self.sent += written.taken;
        if self.sent >= self.backlog.len() {
            self.backlog.clear();
            self.sent = 0;
        }
        written.held
    }

    /// Carries out a [`close`](Self::close) if the backlog has left.
    pub fn finish_closing(&mut self, rail: &mut dyn Transport) {
        if let Stage::Draining(link) = self.stage
            && !self.has_backlog()
        {
            self.stage = Stage::Closing(link);
            rail.close(link);
        }
    }

    /// Writes a frame, unless there is a backlog. If the rail takes any of it, all of it counts as
    /// taken, and the rest becomes the backlog.
    pub fn write(
        &mut self,
        rail: &mut dyn Transport,
        head: &[u8],
        body: impl Body,
        more: bool,
    ) -> Written {
        let Some(link) = self.writable_link().filter(|_| self.backlog.is_empty()) else {
            return Written::default();
        };
        let (written, len) = (body.write(rail, link, head, more), head.len() + body.len());
        if written.taken == 0 {
            return written;
        }
        if written.taken < len {
            self.backlog.extend_from_slice(&head[written.taken.min(head.len())..]);
            body.split(written.taken.saturating_sub(head.len())).1.append_to(&mut self.backlog);
        }
        Written { taken: len, held: written.held || written.taken < len }
    }
}
