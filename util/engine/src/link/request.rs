//! An operation that the application has posted, as the frame that it has to write next.

use weft_api::{Flags, Result, headroom};

use super::{Credits, Outlet};
use crate::completion::Report;
use crate::limits::PIECE;
use crate::memory::{Buffer, Outflow, Pool, Run};
use crate::wire::{Envelope, Frame, Head, Remote};

pub struct Request {
    awaited: Awaited,
    /// Its link counts what it accepts, from one.
    number: u64,
    kind: Kind,
    order: Order,
    /// The credits that it has spent.
    cost: Credits,
    /// Whether it has yet to spend them, since the peer had not been heard from.
    is_unpaid: bool,
    /// Whether the peer answers its last frame.
    answered: bool,

    /// The frame: a head, then `body_len` bytes from `offset` of the payload. Of these, `written`
    /// have left.
    head: Head,
    offset: usize,
    body_len: usize,
    written: usize,
    /// The bytes that are left for later pieces.
    rest: usize,
    /// That of an undecided read is the room for its result.
    payload: Buffer,
    /// If not empty, this is the payload instead.
    copy: Vec<u8>,
    is_inject: bool,
    /// Whether the application takes it as sent, while we still hold its payload.
    unsent_inject: bool,
    /// Whether it asks for `FI_DELIVERY_COMPLETE`.
    awaits_delivery: bool,
    /// Whether it, or a later access, may go directly only after a probe.
    needs_probe: bool,
    /// Whether the transport has taken its immediate data along with it.
    carries_data: bool,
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
    /// A piece of the payload that the receive with this number has asked for.
    Data(u32),
    /// The payload of an announced inject, which nobody has asked for.
    Handover,
    /// A read or write that may yet go directly. It may have asked for its grants.
    Undecided { has_asked: bool },
    /// A piece of a long write.
    Piece,
    /// The immediate data of a write that went directly.
    Notice,
}

/// The kind of such a request's report.
pub(super) const FETCHING_ATOMIC: Flags = Flags::ATOMIC.union(Flags::READ);

/// What a request waits for beyond its turn on the link, as far as the endpoint keeps that order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// Earlier writes. Messages are ordered by matching, which their announcements already settle.
    Message,
    /// Earlier accesses, and the payloads of earlier messages that have a receive.
    Access,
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
    /// Nobody is told of its end.
    pub fn nothing() -> Self {
        Self { report: Report::default(), len: 0, result: ResultRoom::NONE }
    }

    /// For the answer to a request that is reported apart from it. Only a failure shows.
    pub(super) fn for_late_failure(&self) -> Self {
        Self { report: self.report.for_late_failure(), ..Self::nothing() }
    }

    /// Lets go of the report, and of the room for the result.
    pub(super) fn disown(&mut self) {
        let len = self.result.buffer().len();
        if len > 0 {
            self.result = ResultRoom::Other(Box::new(Buffer::nowhere(len)));
        }
        self.report.disown();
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
            number: 0,
            kind: Kind::Whole,
            order: if flags.contains(Flags::FENCE) { Order::Fence } else { Order::Access },
            cost: Credits::default(),
            is_unpaid: false,
            answered: true,
            head,
            offset: 0,
            body_len: payload.len(),
            written: 0,
            rest: 0,
            payload,
            copy: Vec::new(),
            is_inject: flags.contains(Flags::INJECT),
            unsent_inject: false,
            awaits_delivery: flags.contains(Flags::DELIVERY_COMPLETE),
            needs_probe: false,
            carries_data: false,
        }
    }

    /// An eager message, whose credits are at hand. With `ack`, its head asks for an answer.
    #[inline(always)]
    pub fn message(report: Report, head: Head, payload: Buffer, flags: Flags, ack: bool) -> Self {
        let awaited = Awaited { report, len: payload.len(), result: ResultRoom::NONE };
        Self {
            order: if flags.contains(Flags::FENCE) { Order::Fence } else { Order::Message },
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

    /// Lets a read or write of this memory choose its path when its turn has come.
    #[inline(always)]
    pub fn undecided(self, local: &Buffer) -> Self {
        Self { kind: Kind::Undecided { has_asked: false }, payload: *local, ..self }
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

    pub(super) fn number(&self) -> u64 {
        self.number
    }

    pub(super) fn set_number(&mut self, number: u64) {
        self.number = number;
    }

    pub fn report(&self) -> &Report {
        &self.awaited.report
    }

    pub fn report_mut(&mut self) -> &mut Report {
        &mut self.awaited.report
    }

    /// The length of its operation.
    pub fn reported_len(&self) -> usize {
        self.awaited.len
    }

    /// The envelope of the message that it announces.
    pub fn announced(&self) -> Option<Envelope> {
        let Ok(Frame::ReadyToSend { envelope, .. }) = self.head.unpadded().decode() else {
            return None;
        };
        Some(envelope)
    }

    pub fn is_unsent_inject(&self) -> bool {
        self.unsent_inject
    }

    pub fn is_inject(&self) -> bool {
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

    pub(super) fn is_access(&self) -> bool {
        self.report().kind.intersects(Flags::RMA | Flags::ATOMIC)
    }

    pub(super) fn is_answered(&self) -> bool {
        self.answered
    }

    pub(super) fn has_begun(&self) -> bool {
        self.written > 0 || self.offset > 0
    }

    /// Its byte credits have come, and are spent.
    pub(super) fn fund(&mut self) {
        assert!(matches!(self.kind, Kind::Unfunded(_)));
        (self.kind, self.cost) = (Kind::Whole, Credits::of(self.len()));
    }

    /// Its byte credits are withheld, so it is announced instead.
    pub(super) fn announce_instead(&mut self, send: u32) {
        let Kind::Unfunded(envelope) = self.kind else { panic!("it has its credits") };
        self.head = Frame::ReadyToSend { envelope, send, grant: &[], lead: 0, awaits_match: false }
            .encode();
        (self.kind, self.body_len) = (Kind::ReadyToSend(send), 0);
    }

    /// The peer asks for the first `len` bytes of an announced payload, and may have kept the lead.
    pub fn clear_to_send(&mut self, receive: u32, len: usize, kept_lead: bool) {
        assert!(matches!(self.kind, Kind::ReadyToSend(_)) && len <= self.len());
        self.body_len = if kept_lead { self.body_len.min(len) } else { 0 };
        (self.kind, self.rest) = (Kind::Data(receive), len - self.body_len);
        self.next_piece(Head::default());
    }

    /// Sends the payload of an announced inject without being asked.
    pub fn hand_over(&mut self) {
        let Kind::ReadyToSend(send) = self.kind else { panic!("it was not announced") };
        self.head = Frame::Handover { send, len: self.len() }.encode();
        (self.kind, self.body_len, self.written) = (Kind::Handover, self.len(), 0);
    }

    /// Whether a piece is to follow its present frame.
    #[inline(always)]
    pub(super) fn has_more_pieces(&self) -> bool {
        self.rest > 0
    }

    /// Makes its frame the piece after the present body. `head` goes before that.
    pub(super) fn next_piece(&mut self, mut head: Head) {
        let len = self.rest.min(PIECE);
        (self.offset, self.rest) = (self.offset + self.body_len, self.rest - len);
        let frame = match self.kind {
            Kind::Data(receive) => {
                Frame::Data { receive, len, ack: self.answered && self.rest == 0 }
            }
            _ => Frame::Piece { len },
        };
        head.extend(&frame.encode());
        head.pad_for(self.payload.address().wrapping_add(self.offset), len);
        (self.head, self.body_len, self.written) = (head, len, 0);
    }

    /// Readies a new request's first frame for the stream.
    #[inline(always)]
    pub(super) fn prepare(&mut self) {
        match self.kind {
            Kind::Undecided { .. } => {}
            _ if self.written > 0 => {}
            _ if self.body_len > PIECE || self.offset > 0 => {
                let head = Frame::LongWrite(self.remote(), self.offset).encode();
                (self.kind, self.rest, self.body_len) =
                    (Kind::Piece, self.body_len - self.offset, 0);
                self.next_piece(head);
            }
            _ => self.head.pad_for(self.payload.address(), self.body_len),
        }
    }

    /// What a read or write names at its peer, until it is prepared for the stream.
    pub fn remote(&self) -> Remote {
        match self.head.decode() {
            Ok(Frame::Read(remote) | Frame::Write(remote)) => remote,
            _ => panic!("it is no read or write"),
        }
    }

    /// This side's memory in an undecided access, and the engine's own copy if that stands for it.
    pub fn local(&self) -> (&Buffer, &[u8]) {
        (&self.payload, &self.copy)
    }

    pub fn is_write(&self) -> bool {
        self.awaited.report.kind.contains(Flags::WRITE)
    }

    /// An undecided access has asked for its grants.
    pub(super) fn note_asked(&mut self) {
        assert!(matches!(self.kind, Kind::Undecided { .. }));
        self.kind = Kind::Undecided { has_asked: true };
    }

    /// That many bytes of a write that has failed have landed, and are not to be stored again.
    pub fn skip(&mut self, landed: usize) {
        assert!(matches!(self.kind, Kind::Undecided { .. }) && landed < self.body_len);
        self.offset = landed;
    }

    /// An undecided access takes the stream, perhaps after it has failed to go directly.
    pub fn take_stream(&mut self) {
        assert!(matches!(self.kind, Kind::Undecided { .. }));
        self.kind = Kind::Whole;
        self.prepare();
    }

    /// A write has gone directly. Says whether it has immediate data, which is then its frame.
    pub fn leave_notice(&mut self) -> bool {
        let (Remote { len, data: Some(data), .. }, false) = (self.remote(), self.carries_data)
        else {
            return false;
        };
        self.head = Frame::Notice { len, data }.encode();
        (self.kind, self.body_len, self.payload) = (Kind::Notice, 0, Buffer::default());
        true
    }

    pub fn carries_data(&self) -> bool {
        self.carries_data
    }

    pub(super) fn note_data_carried(&mut self) {
        self.carries_data = true;
    }

    pub(super) fn awaits_delivery(&self) -> bool {
        self.awaits_delivery
    }

    pub(super) fn needs_probe(&mut self) -> &mut bool {
        &mut self.needs_probe
    }

    /// The bytes in its present frame.
    pub(super) fn frame_len(&self) -> usize {
        self.head.len() + self.body_len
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
        if self.awaited.report.kind.contains(Flags::READ) {
            return Ok(());
        }
        headroom::reserve(&mut self.copy, payload.len())?;
        payload.load(&mut self.copy)
    }

    /// Ends it. Returns what is left, and the length of an injected payload that it held.
    #[inline]
    pub(super) fn retire(&mut self, pool: &mut Pool) -> (Awaited, Option<usize>) {
        let injected = std::mem::take(&mut self.unsent_inject).then_some(self.copy.len());
        pool.give(std::mem::take(&mut self.copy));
        (std::mem::replace(&mut self.awaited, Awaited::nothing()), injected)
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
            let done = self.written.saturating_sub(self.head.len());
            let (offset, left) = (self.offset + done, self.body_len - done);
            let rest;
            let run = if !self.copy.is_empty() {
                &self.copy[offset..]
            } else if self.payload.is_host() {
                self.payload.run(offset)
            } else if head.is_empty() {
                rest = self.payload.slice(offset, left);
                let Ok(run) = outflow.run(&rest) else { return false };
                run
            } else {
                // No device is read for a frame that may yet be overtaken.
                &[]
            };
            let body = &run[..run.len().min(left)];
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
