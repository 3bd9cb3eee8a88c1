//! Cutting a link's bytes into frames, and steering each payload to its place.

use weft_api::{Errno, Error, Flags, Result};

use crate::announce::Verdict;
use crate::credit::Amount;
use crate::deliver::Delivery;
use crate::link::{Link, Phase};
use crate::port::Scope;
use crate::region::Span;
use crate::wire::{Arithmetic, Envelope, Frame, HEAD_LIMIT, Header, Remote, Violation, Words};
use crate::{LinkId, memory};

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
    /// As much of a receive in host memory as keeps the lead of its message; the rest is skipped.
    Lead(memory::Buffer),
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

impl Scope<'_> {
    #[inline(never)]
    pub fn receive_frames(&mut self, id: LinkId, mut bytes: &[u8]) {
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
    pub fn dispatch(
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
            Frame::Announce { envelope, send, grant, lead } => {
                self.announcement_arrived(id, envelope, send, grant, lead)
            }
            Frame::Fetch { send, delivery, len, ready } => {
                self.verdict_arrived(id, send, Verdict::Fetch { delivery, len, ready })
            }
            Frame::Done { send, error } => self.verdict_arrived(id, send, Verdict::Done(error)),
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
            Place::Lead(buffer) | Place::Result(buffer, _) => {
                inflow.write(buffer, *arrived, piece, last)
            }
            Place::Nowhere(_) => {}
        }
        self.advance_payload(id, piece.len())
    }

    pub fn advance_payload(&mut self, id: LinkId, len: usize) -> Result<(), Violation> {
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
            Place::Lead(_) | Place::Result(_, false) => {}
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
