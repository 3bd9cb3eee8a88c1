//! Cutting a link's bytes into frames, and steering each payload to its place.

use weft_api::{Completion, Errno, Error, Flags, Result};

use crate::credit::Amount;
use crate::deliver::Delivery;
use crate::link::{Link, Phase};
use crate::port::{Receiver, Scope, Station};
use crate::region::Span;
use crate::wire::{Arithmetic, Envelope, Frame, HEAD_LIMIT, Header, Remote, Violation, Words};
use crate::{Cell, LinkId, Sink, Ticket, memory};

/// How many cells are joined at a time.
const JOINED: usize = 16;

/// A payload of which `arrived` bytes are in.
pub struct Payload {
    pub len: usize,
    pub arrived: usize,
    pub place: Place,
    /// Whether the peer waits for an answer.
    pub answer: bool,
}

pub enum Place {
    /// A matched receive.
    Receive(Delivery),
    /// A message that had no receive when it began to arrive.
    Unmatched(Envelope, Vec<u8>),
    /// The target of a write, with the memory last lent to the transport.
    Region(Remote, Span, memory::Buffer),
    /// The inputs of an atomic operation, which is applied when they are whole.
    Operands(Remote, Arithmetic, Vec<u8>),
    /// The result of one of our requests, and whether it ends that request.
    Result(memory::Buffer, bool),
    /// It was refused, and is skipped.
    Nowhere(Errno),
}

impl Sink for Scope<'_> {
    fn opened(&mut self, link: LinkId, peer: &[u8], data: &[u8]) {
        self.link_opened(link, peer, data);
    }

    #[inline(always)]
    fn receive(&mut self, id: LinkId, bytes: &[u8]) {
        self.station.idle_polls = 0;
        if !self.deliver_tagged(id, bytes, None) {
            self.receive_otherwise(id, bytes);
        }
    }

    fn receive_split(&mut self, id: LinkId, head: &[u8], body: &[u8]) {
        (self.station.idle_polls, self.station.just_streamed) = (0, true);
        if !self.deliver_tagged(id, head, Some(body)) {
            self.receive_apart(id, head, body);
        }
    }

    fn receive_cells(&mut self, id: LinkId, cells: &[Cell]) {
        self.station.idle_polls = 0;
        let delivered = self.deliver_cells(id, cells);
        if delivered < cells.len() {
            self.receive_joined(id, &cells[delivered..]);
        }
    }

    fn prefers_pause(&mut self) -> bool {
        let Station { just_kept, just_streamed, busy, links, .. } = &mut *self.station;
        let has_output = || busy.first().is_some_and(|&id| links[id].has_requests_to_write());
        just_kept.take().is_some_and(|queue| !self.resources[queue].is_empty())
            || std::mem::take(just_streamed) && has_output()
            || self.has_filled_last_receive()
    }

    fn landing(&mut self, id: LinkId) -> Option<&mut [u8]> {
        let link = self.station.links.get_mut(id).filter(|link| link.phase != Phase::Abandoned)?;
        let (Payload { len, arrived, place, .. }, inflow) =
            (link.payload.as_mut()?, &mut link.inflow);
        let run = match place {
            Place::Receive(delivery) => inflow.landing(&mut delivery.buffer, *arrived),
            Place::Region(_, span, lent) => {
                *lent = self.common.regions.window(span, *arrived)?;
                inflow.landing(lent, 0)
            }
            Place::Result(result, _) => inflow.landing(result, *arrived),
            Place::Unmatched(..) | Place::Operands(..) | Place::Nowhere(_) => None,
        }?;
        let wanted = run.len().min(*len - *arrived);
        Some(&mut run[..wanted])
    }

    fn landed(&mut self, id: LinkId, len: usize) {
        self.station.idle_polls = 0;
        self.station.links[id].inflow.landed(len);
        if let Err(violation) = self.advance_payload(id, len) {
            self.link_violated(id, violation);
        }
    }

    fn fetched(&mut self, link: LinkId, ticket: Ticket, outcome: Result<()>) {
        self.direct_transfer_ended(link, ticket.0, outcome);
    }

    fn closed(&mut self, link: LinkId, cause: Error) {
        self.link_closed(link, cause, &[]);
    }

    fn rejected(&mut self, link: LinkId, data: &[u8]) {
        self.link_closed(
            link,
            Errno::ECONNREFUSED.because("the listener rejected the request"),
            data,
        );
    }
}

impl Scope<'_> {
    /// Whether the next message would find no receive, unless the application hears of the last.
    /// It says so once, since the application may not be reading that queue.
    fn has_filled_last_receive(&mut self) -> bool {
        let Station { receivers, paused_for, .. } = &mut *self.station;
        let Some(Receiver { inbox, reporter, .. }) = receivers.first() else { return false };
        let newest = reporter.queue.and_then(|queue| self.resources[queue].newest());
        let Some((&Completion { flags, .. }, number)) = newest else { return false };
        let (inbox, kind) =
            (&self.common.inboxes[*inbox], usize::from(flags.contains(Flags::TAGGED)));
        flags.contains(Flags::RECV)
            && inbox.lines[kind].is_empty()
            && inbox.posted[kind].is_empty()
            && std::mem::replace(paused_for, number) != number
    }

    /// Not rare, but saying so gives the registers to the shortest way.
    #[cold]
    #[inline(never)]
    fn receive_otherwise(&mut self, id: LinkId, bytes: &[u8]) {
        self.receive_frames(id, bytes);
    }

    #[inline(never)]
    fn receive_apart(&mut self, id: LinkId, head: &[u8], mut body: &[u8]) {
        match Header::read(head) {
            Some(header)
                if header.head_size() == Ok(head.len())
                    && self.station.links.get(id).is_some_and(|link| link.is_between_frames()) =>
            {
                let words = Words(&head[Header::SIZE..]);
                if let Err(violation) = self.dispatch(id, header, words, &mut body) {
                    return self.link_violated(id, violation);
                }
            }
            _ => self.receive_frames(id, head),
        }
        if !body.is_empty() {
            self.receive_frames(id, body);
        }
    }

    /// Frames cost less as one run of bytes than one by one.
    #[inline(never)]
    fn receive_joined(&mut self, id: LinkId, cells: &[Cell]) {
        if let [only] = cells {
            return self.receive_frames(id, only.bytes());
        }
        let mut run = [0; JOINED * Cell::ROOM];
        for cells in cells.chunks(JOINED) {
            let mut len = 0;
            for cell in cells {
                run[len..][..Cell::ROOM].copy_from_slice(&cell.room);
                len += cell.bytes().len();
            }
            self.receive_frames(id, &run[..len]);
        }
    }

    #[inline(never)]
    fn receive_frames(&mut self, id: LinkId, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let Some(link) = self.station.links.get_mut(id) else { return };
            let outcome = if !matches!(link.phase, Phase::Idle | Phase::Busy) {
                return;
            } else if link.payload.is_some() {
                self.continue_payload(id, &mut bytes)
            } else if link.partial_head.is_empty() {
                self.take_frame(id, &mut bytes)
            } else {
                self.continue_head(id, &mut bytes)
            };
            if let Err(violation) = outcome {
                return self.link_violated(id, violation);
            }
        }
    }

    /// Handles the frame that `bytes` start with.
    #[inline(always)]
    fn take_frame(&mut self, id: LinkId, bytes: &mut &[u8]) -> Result<(), Violation> {
        if self.serve_at_once(id, bytes) {
            return Ok(());
        }
        let plain = Envelope::split_plain(bytes);
        if plain.is_some_and(|(first, _)| self.deliver_run(id, first.style(), bytes)) {
            return Ok(());
        }
        let Some(header) = Header::read(bytes) else { return self.continue_head(id, bytes) };
        let size = header.head_size()?;
        let Some((head, rest)) = bytes.split_at_checked(size) else {
            return self.continue_head(id, bytes);
        };
        *bytes = rest;
        let mut words = Words(&head[Header::SIZE..]);
        if header.is_plain_message() {
            self.message_arrived(id, Envelope::decode(header, &mut words), false, bytes)
        } else if let Some(len) = header.whole_result() {
            self.reply_arrived(id, len, true, bytes)
        } else {
            self.dispatch(id, header, words, bytes)
        }
    }

    /// Collects a head that arrives in pieces.
    #[cold]
    fn continue_head(&mut self, id: LinkId, bytes: &mut &[u8]) -> Result<(), Violation> {
        let partial = &mut self.station.links[id].partial_head;
        loop {
            let header = Header::read(partial);
            let size = header.map_or(Ok(Header::SIZE), Header::head_size)?;
            if let Some(header) = header.filter(|_| partial.len() == size) {
                let mut head = [0; HEAD_LIMIT];
                head[..size].copy_from_slice(partial);
                partial.clear();
                return self.dispatch(id, header, Words(&head[Header::SIZE..size]), bytes);
            }
            if bytes.is_empty() {
                return Ok(());
            }
            partial.extend_from_slice(take(bytes, size - partial.len()));
        }
    }

    /// `bytes` follow the head; a handler may take its whole payload from them.
    #[inline(never)]
    fn dispatch(
        &mut self,
        id: LinkId,
        header: Header,
        words: Words<'_>,
        bytes: &mut &[u8],
    ) -> Result<(), Violation> {
        if self.station.links[id].replies.is_overrun() {
            return Err("requests without reading the answers");
        }
        match Frame::decode(header, words)? {
            Frame::Message { envelope, ack: false }
                if let Some((payload, rest)) = bytes.split_at_checked(envelope.len)
                    && self.deliver_in_line(id, envelope, payload) =>
            {
                *bytes = rest;
                Ok(())
            }
            Frame::Message { envelope, ack } => self.message_arrived(id, envelope, ack, bytes),
            Frame::Announce { envelope, send, grant } => {
                self.announcement_arrived(id, envelope, send, grant)
            }
            Frame::Fetch { send, delivery, len } => self.fetch_arrived(id, send, delivery, len),
            Frame::Done { send, error } => self.done_arrived(id, send, error),
            Frame::Route(turn) => self.route_arrived(id, turn),
            Frame::Padding => Ok(()),
            Frame::Unmatched { send } => self.unmatched_arrived(id, send),
            Frame::Data { delivery, len, ack } => self.data_arrived(id, delivery, len, ack),
            Frame::Write(remote) => self.write_arrived(id, &remote, bytes),
            Frame::Read(remote) => {
                self.read_arrived(id, &remote);
                Ok(())
            }
            Frame::Atomic(remote, arithmetic) => self.atomic_arrived(id, &remote, arithmetic),
            Frame::Reply { len, last } => self.reply_arrived(id, len, last, bytes),
            Frame::Ack { count, error } => self.ack_arrived(id, count, error),
            Frame::Credit { bytes, messages, full } => {
                self.credit_arrived(id, Amount { bytes, messages }, full)
            }
        }
    }

    /// Says where the next `len` bytes of the link go.
    pub fn expect_payload(
        &mut self,
        id: LinkId,
        len: usize,
        place: Place,
        answer: bool,
    ) -> Result<(), Violation> {
        self.station.links[id].payload = Some(Payload { len, arrived: 0, place, answer });
        self.advance_payload(id, 0)
    }

    #[inline(never)]
    fn continue_payload(&mut self, id: LinkId, bytes: &mut &[u8]) -> Result<(), Violation> {
        let Link { payload, inflow, .. } = &mut self.station.links[id];
        let Some(Payload { len, arrived, place, .. }) = payload else {
            return Ok(());
        };
        let piece = take(bytes, *len - *arrived);
        let last = *arrived + piece.len() == *len;
        match place {
            Place::Receive(delivery) => inflow.write(&delivery.buffer, *arrived, piece, last),
            Place::Unmatched(_, staged) | Place::Operands(_, _, staged) => {
                staged.extend_from_slice(piece)
            }
            Place::Region(_, span, _) => {
                let write = |window: &_, piece: &_| inflow.write(window, 0, piece, last);
                if !self.common.regions.write(span, *arrived, piece, write) {
                    *place = Place::Nowhere(Errno::EKEYREJECTED);
                }
            }
            Place::Result(result, _) => inflow.write(result, *arrived, piece, last),
            Place::Nowhere(_) => {}
        }
        self.advance_payload(id, piece.len())
    }

    fn advance_payload(&mut self, id: LinkId, len: usize) -> Result<(), Violation> {
        let link = &mut self.station.links[id];
        let finished = link.payload.take_if(|payload| {
            payload.arrived += len;
            payload.arrived >= payload.len
        });
        let Some(Payload { place, answer, .. }) = finished else { return Ok(()) };
        let mut outcome = Ok(());
        let stored = link.inflow.finish();
        match place {
            Place::Receive(delivery) => self.finish_delivery(delivery, stored),
            Place::Region(..) if let Err(error) = &stored => {
                tracing::warn!("a peer's write has failed: {error}");
                outcome = Err(Errno::EIO);
            }
            // Its outcome is the peer's to give, in a frame that cannot be told to fail.
            Place::Result(..) if let Err(error) = stored => self.station.abandon(id, error),
            Place::Unmatched(envelope, bytes) => self.staged_message_arrived(id, envelope, bytes),
            Place::Region(remote, span, _) => {
                self.access_ended(id, &remote, &span, Flags::RMA, true)
            }
            Place::Operands(remote, arithmetic, inputs) => {
                self.apply_atomic(id, &remote, arithmetic, inputs)
            }
            Place::Result(_, true) => return self.ack_arrived(id, 1, None),
            Place::Result(_, false) => {}
            Place::Nowhere(errno) => outcome = Err(errno),
        }
        if answer {
            self.answer(id, outcome);
        }
        Ok(())
    }

    #[inline]
    pub fn answer(&mut self, id: LinkId, outcome: Result<(), Errno>) {
        self.station.links[id].replies.answer(outcome);
        self.station.mark_busy(id);
    }

    /// Ends the payload that a closed link has cut short.
    pub fn fail_payload(&mut self, id: LinkId, cause: &Error) {
        self.station.links[id].inflow = Default::default();
        if let Some(Payload { place: Place::Receive(delivery), .. }) =
            self.station.links[id].payload.take()
        {
            self.finish_delivery(delivery, Err(cause.clone()));
        }
    }
}

/// Splits off at most `len` bytes.
#[inline(always)]
pub fn take<'a>(bytes: &mut &'a [u8], len: usize) -> &'a [u8] {
    let piece;
    (piece, *bytes) = bytes.split_at(len.min(bytes.len()));
    piece
}
