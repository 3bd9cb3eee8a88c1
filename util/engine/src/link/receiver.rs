//! What arrives on one link: where the stream stands, and the credits that its messages cost.

use std::collections::VecDeque;

use hashbrown::HashMap;
use weft_transport::Lease;

use super::{Credits, OwedCredits};
use crate::limits::{ALWAYS_EAGER, HANDED_OVER, INJECT};
use crate::memory::take;
use crate::wire::{Frame, Head, Violation};

pub struct Receiver {
    position: Position,
    pub credits: OwedCredits,
    /// Receives that wait for the payload of a long message.
    long_receives: usize,
    /// How many payloads, pieces and long receives have ended.
    ended: u64,
    /// How many direct writes have brought their immediate data along.
    pub carried_writes: u64,
    /// The payloads that a parting peer has handed over, by its numbers for the sends.
    handed_over: HashMap<u32, Vec<u8>>,
    handed_over_bytes: usize,
    /// Of the grants that have been revoked, and that the peer may still be using. Oldest first.
    leases: VecDeque<Lease>,
}

/// A receiver's place in its stream, set aside while it reads other frames.
#[derive(Default)]
pub struct Bookmark(Position);

/// Where in a frame the next byte belongs.
#[derive(Default)]
enum Position {
    #[default]
    BetweenFrames,
    /// The start of a head whose rest has not arrived.
    InHead(Head),
    /// The payload that has this number among the endpoint's arrivals, and whether it is that of
    /// a matched message.
    InPayload(u32, bool),
    /// The endpoint is parting. That much of a payload is to be dropped, and then this head goes on.
    Skipping(usize, Head),
}

impl Receiver {
    pub(super) fn new(first: Credits) -> Self {
        Self {
            position: Position::BetweenFrames,
            credits: OwedCredits::new(first),
            long_receives: 0,
            ended: 0,
            carried_writes: 0,
            handed_over: HashMap::new(),
            handed_over_bytes: 0,
            leases: VecDeque::new(),
        }
    }

    pub fn await_release(&mut self, lease: Lease) {
        self.leases.push_back(lease);
    }

    pub fn awaits_release(&self) -> bool {
        !self.leases.is_empty()
    }

    pub fn release_arrived(&mut self) -> Result<(), Violation> {
        self.leases.pop_front().map(drop).ok_or("a release of no grant")
    }

    /// From now on drops all frames but those that tell of the peer's life, after that much of a
    /// payload.
    pub fn skip_frames(&mut self, payload: usize) {
        self.position = match std::mem::take(&mut self.position) {
            Position::BetweenFrames => Position::Skipping(payload, Head::default()),
            Position::InHead(head) => Position::Skipping(payload, head),
            skipping @ Position::Skipping(..) => skipping,
            Position::InPayload(..) => panic!("its payload has an owner"),
        };
    }

    #[inline(always)]
    pub fn is_between_frames(&self) -> bool {
        matches!(self.position, Position::BetweenFrames)
    }

    pub fn swap_place(&mut self, other: &mut Bookmark) {
        std::mem::swap(&mut self.position, &mut other.0);
    }

    /// Takes out the start of a head whose rest has not arrived, if there is one.
    pub fn take_partial_head(&mut self) -> Head {
        let Position::InHead(head) = self.position else { return Head::default() };
        self.position = Position::BetweenFrames;
        head
    }

    /// The number of the payload that is arriving.
    #[inline(always)]
    pub fn payload(&self) -> Option<u32> {
        if let Position::InPayload(arrival, _) = self.position { Some(arrival) } else { None }
    }

    #[inline]
    pub fn start_payload(&mut self, arrival: u32, is_matched: bool) {
        assert!(self.is_between_frames(), "a payload follows a whole head");
        self.position = Position::InPayload(arrival, is_matched);
    }

    pub fn note_payload_matched(&mut self) {
        if let Position::InPayload(_, is_matched) = &mut self.position {
            *is_matched = true;
        }
    }

    #[inline]
    pub fn end_payload(&mut self) -> Option<u32> {
        self.ended += 1;
        self.payload().inspect(|_| self.position = Position::BetweenFrames)
    }

    /// Collects a head that arrives in pieces, and gives it once it is whole.
    #[cold]
    pub fn collect_head(&mut self, bytes: &mut &[u8]) -> Result<Option<Head>, Violation> {
        match &mut self.position {
            Position::BetweenFrames => {
                self.position = Position::InHead(Head::default());
                self.collect_head(bytes)
            }
            Position::InHead(head) => {
                let whole = head.complete(bytes)?;
                whole.inspect(|_| self.position = Position::BetweenFrames);
                Ok(whole)
            }
            Position::InPayload(..) => panic!("a head follows a whole payload"),
            Position::Skipping(left, head) => {
                *left -= take(bytes, *left).len();
                let Some(whole) = head.complete(bytes)? else { return Ok(None) };
                let frame = whole.decode()?;
                (*left, *head) = (frame.payload_len(), Head::default());
                Ok(matches!(frame, Frame::Open { .. } | Frame::Goodbye { .. }).then_some(whole))
            }
        }
    }

    /// Checks a payload that is being handed over, before memory is set aside for it.
    pub fn admit_handover(&mut self, len: usize) -> Result<(), Violation> {
        self.handed_over_bytes += len.max(ALWAYS_EAGER);
        let is_possible = len <= INJECT && self.handed_over_bytes <= HANDED_OVER;
        if is_possible { Ok(()) } else { Err("more payload than it can have injected") }
    }

    pub fn keep_handover(&mut self, send: u32, payload: Vec<u8>) {
        self.handed_over.insert(send, payload);
    }

    pub fn take_handed_over(&mut self) -> HashMap<u32, Vec<u8>> {
        std::mem::take(&mut self.handed_over)
    }

    /// How many messages have arrived, without those whose receives still wait for the stream.
    pub fn whole_messages(&self) -> u64 {
        self.credits.messages_arrived() - self.incoming() as u64
    }

    /// How many receives wait for a payload on the stream.
    pub fn incoming(&self) -> usize {
        self.long_receives + usize::from(matches!(self.position, Position::InPayload(_, true)))
    }

    /// While any does, a number that changes when one has got further.
    pub(super) fn front(&self) -> Option<u64> {
        (self.incoming() > 0).then_some(self.ended)
    }

    pub fn long_receives(&self) -> usize {
        self.long_receives
    }

    pub fn note_long_receive(&mut self) {
        self.long_receives += 1;
    }

    pub fn note_long_receive_ended(&mut self) {
        self.long_receives = self.long_receives.checked_sub(1).expect("a long receive was noted");
        self.ended += 1;
    }
}
