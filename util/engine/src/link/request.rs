//! An operation that the application has posted, as the frame that it has to write next.

use weft_api::{Flags, Result, headroom};

use super::{Credits, Outlet};
use crate::completion::Report;
use crate::memory::{Buffer, Outflow, Pool, Run};
use crate::wire::{Envelope, Frame, Head};

pub struct Request {
    awaited: Awaited,
    kind: Kind,
    order: Order,
    /// The credits that it has spent.
    cost: Credits,
    /// Whether it has yet to spend them, since the peer had not been heard from.
    is_unpaid: bool,
    /// Whether the peer answers its last frame.
    answered: bool,

    /// The frame: a head, then `body_len` bytes of the payload. Of these, `written` have left.
    head: Head,
    body_len: usize,
    written: usize,
    payload: Buffer,
    /// If not empty, this is the payload instead.
    copy: Vec<u8>,
    is_inject: bool,
    /// Whether the application takes it as sent, while we still hold its payload.
    unsent_inject: bool,
}

/// What a request's frame is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Its only one.
    Whole,
    /// An eager message that waits for byte credits. Those behind it wait too, since credits that
    /// they held could never come back.
    Unfunded(Envelope),
    /// The announcement of the long send with this number.
    ReadyToSend(u32),
    /// The payload that the peer has asked for, or that is handed over.
    Data,
}

/// What a request waits for, beyond its turn on the link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// Nothing. Messages are ordered by matching, which their announcements already settle.
    Turn,
    /// The payloads of earlier messages that have a receive, which an access must not overtake.
    AfterPayloads,
    /// The end of all earlier requests.
    Fence,
}

/// All that is left of a request once it is written: what its end completes.
pub struct Awaited {
    pub report: Report,
    /// The length to report.
    pub len: usize,
    pub result: ResultRoom,
}

impl Awaited {
    /// Lets go of the report, and of the room for the result.
    pub(super) fn disown(&mut self) {
        let len = self.result.buffer().len();
        if len > 0 {
            self.result = ResultRoom::Other(Box::new(Buffer::nowhere(len)));
        }
        self.report = Report::default();
    }
}

/// Where the result of a read or of a fetching atomic goes. That of a write is an empty run.
pub enum ResultRoom {
    Run(Run),
    /// Several ranges, or device memory. This is rare, and boxed to keep the others small.
    Other(Box<Buffer>),
}

impl ResultRoom {
    pub const NONE: Self = Self::Run(Run::EMPTY);

    #[inline]
    pub fn new(buffer: &Buffer) -> Self {
        buffer.as_run().map_or_else(|| Self::Other(Box::new(*buffer)), Self::Run)
    }

    pub fn buffer(&self) -> Buffer {
        match self {
            Self::Run(run) => Buffer::from(*run),
            Self::Other(buffer) => **buffer,
        }
    }
}

impl Request {
    /// A read, write or atomic operation that was posted with `flags`.
    #[inline(always)]
    pub fn access(awaited: Awaited, head: Head, payload: Buffer, flags: Flags) -> Self {
        Self {
            awaited,
            kind: Kind::Whole,
            order: if flags.contains(Flags::FENCE) { Order::Fence } else { Order::AfterPayloads },
            cost: Credits::default(),
            is_unpaid: false,
            answered: true,
            head,
            body_len: payload.len(),
            written: 0,
            payload,
            copy: Vec::new(),
            is_inject: flags.contains(Flags::INJECT),
            unsent_inject: false,
        }
    }

    /// An eager message, whose credits are at hand. With `ack`, its head asks for an answer.
    #[inline(always)]
    pub fn message(report: Report, head: Head, payload: Buffer, flags: Flags, ack: bool) -> Self {
        let awaited = Awaited { report, len: payload.len(), result: ResultRoom::NONE };
        Self {
            order: if flags.contains(Flags::FENCE) { Order::Fence } else { Order::Turn },
            cost: Credits::of(payload.len()),
            answered: ack,
            ..Self::access(awaited, head, payload, flags)
        }
    }

    /// Makes a message wait for its byte credits.
    #[inline(always)]
    pub fn unfunded(self, envelope: Envelope) -> Self {
        Self { kind: Kind::Unfunded(envelope), cost: Credits::ANNOUNCEMENT, ..self }
    }

    /// Makes a message, whose head is an announcement, send only its lead for now.
    #[inline(always)]
    pub fn announcing(self, send: u32, lead: usize) -> Self {
        Self { kind: Kind::ReadyToSend(send), cost: Credits::ANNOUNCEMENT, body_len: lead, ..self }
    }

    /// Gives it a payload that is already a copy.
    #[inline(always)]
    pub fn with_copy(self, copy: Vec<u8>) -> Self {
        Self { body_len: copy.len(), copy, ..self }
    }

    /// Notes that a fast path has written that much of its frame.
    #[inline(always)]
    pub fn begun(self, written: usize) -> Self {
        Self { written, ..self }
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn report(&self) -> &Report {
        &self.awaited.report
    }

    pub fn is_unsent_inject(&self) -> bool {
        self.unsent_inject
    }

    pub(super) fn is_inject(&self) -> bool {
        self.is_inject
    }

    pub(super) fn is_unpaid(&self) -> bool {
        self.is_unpaid
    }

    pub(super) fn set_unpaid(&mut self, is_unpaid: bool) {
        self.is_unpaid = is_unpaid;
    }

    pub(super) fn len(&self) -> usize {
        self.awaited.len
    }

    pub(super) fn order(&self) -> Order {
        self.order
    }

    pub(super) fn cost(&self) -> Credits {
        self.cost
    }

    pub(super) fn is_answered(&self) -> bool {
        self.answered
    }

    pub(super) fn has_begun(&self) -> bool {
        self.written > 0
    }

    /// Its byte credits have come, and are spent.
    pub(super) fn fund(&mut self) {
        assert!(matches!(self.kind, Kind::Unfunded(_)));
        (self.kind, self.cost) = (Kind::Whole, Credits::of(self.len()));
    }

    /// Its byte credits are withheld, so it is announced instead.
    pub(super) fn announce_instead(&mut self, send: u32) {
        let Kind::Unfunded(envelope) = self.kind else { panic!("it has its credits") };
        self.head = Frame::ReadyToSend { envelope, send, grant: &[], lead: 0 }.encode();
        (self.kind, self.body_len) = (Kind::ReadyToSend(send), 0);
    }

    /// The peer asks for the first `len` bytes of an announced payload, and may have kept the lead.
    pub fn clear_to_send(&mut self, receive: u32, len: usize, kept_lead: bool) {
        assert!(matches!(self.kind, Kind::ReadyToSend(_)) && len <= self.len());
        let kept = if kept_lead { self.body_len.min(len) } else { 0 };
        self.payload = self.payload.slice(kept, len - kept);
        self.copy.drain(..kept.min(self.copy.len()));
        self.head = Frame::Data { receive, len: len - kept, ack: self.answered }.encode();
        (self.kind, self.body_len, self.written) = (Kind::Data, len - kept, 0);
        self.pad();
    }

    /// Sends the payload of an announced inject without being asked.
    pub fn hand_over(&mut self) {
        let Kind::ReadyToSend(send) = self.kind else { panic!("it was not announced") };
        self.head = Frame::Handover { send, len: self.len() }.encode();
        (self.kind, self.body_len, self.written) = (Kind::Data, self.len(), 0);
    }

    #[inline(always)]
    pub(super) fn pad(&mut self) {
        if self.written == 0 {
            self.head.pad_for(self.payload.address(), self.body_len);
        }
    }

    /// Takes a copy of an injected payload, which is gone when the call returns. Returns its length.
    pub(super) fn hold_inject(&mut self, pool: &mut Pool) -> usize {
        if self.copy.is_empty() {
            self.copy = pool.take(self.payload.len());
            self.payload.append_to(&mut self.copy);
        }
        (self.payload, self.unsent_inject) = (Buffer::default(), true);
        self.copy.len()
    }

    /// Lets go of its report and of the application's memory, and goes on with a copy of the
    /// payload. After an error it has none, and its link must be given up.
    pub fn disown(&mut self) -> Result<()> {
        self.awaited.disown();
        let payload = std::mem::take(&mut self.payload);
        headroom::reserve(&mut self.copy, payload.len())?;
        payload.load(&mut self.copy)
    }

    /// Ends it. Returns what is left, and the length of an injected payload that it held.
    #[inline]
    pub(super) fn retire(&mut self, pool: &mut Pool) -> (Awaited, Option<usize>) {
        let injected = std::mem::take(&mut self.unsent_inject).then_some(self.copy.len());
        pool.give(std::mem::take(&mut self.copy));
        let spent = Awaited { report: Report::default(), len: 0, result: ResultRoom::NONE };
        (std::mem::replace(&mut self.awaited, spent), injected)
    }

    /// Writes what the link takes of the frame, and says whether that was all of it.
    #[inline]
    pub(super) fn write(
        &mut self,
        outlet: &mut Outlet<'_>,
        outflow: &mut Outflow,
        more: bool,
    ) -> bool {
        let total = self.head.len() + self.body_len;
        while self.written < total {
            let head = self.head.get(self.written..).unwrap_or_default();
            let offset = self.written.saturating_sub(self.head.len());
            let rest;
            let run = if !self.copy.is_empty() {
                &self.copy[offset..]
            } else if self.payload.is_host() {
                self.payload.run(offset)
            } else if head.is_empty() {
                rest = self.payload.slice(offset, self.body_len - offset);
                let Ok(run) = outflow.run(&rest) else { return false };
                run
            } else {
                // No device is read for a frame that may yet be overtaken.
                &[]
            };
            let body = &run[..run.len().min(self.body_len - offset)];
            let offered = head.len() + body.len();
            let taken = outlet.write(head, body, more || self.written + offered < total);
            self.written += taken;
            if taken < offered {
                return false;
            }
        }
        outflow.end();
        true
    }
}
