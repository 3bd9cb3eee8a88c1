//! One direction of a link: the writes under way, and then perhaps its end.

use std::collections::VecDeque;
use std::time::Instant;

use weft_api::Error;
use weft_transport::{Cell, LinkId, Sink};

use super::medium::Medium;

/// The most writes that are delivered in one call of the sink.
const BURST: usize = 20;

/// Writes stay apart, since the engine's fast paths need a frame as it was written.
struct Write {
    bytes: Vec<u8>,
    head: usize,
    delivered: usize,
    due: Instant,
}

impl Write {
    fn rest(&self) -> &[u8] {
        &self.bytes[self.delivered..]
    }
}

#[derive(Default)]
pub struct Pipe {
    writes: VecDeque<Write>,
    len: usize,
    /// How many of the last bytes their sender does not know to have arrived.
    unconfirmed: usize,
    end: Option<(Instant, Error)>,
}

impl Pipe {
    /// The bytes under way.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds a write, of which `head` bytes were its head.
    pub fn push(&mut self, bytes: Vec<u8>, head: usize, due: Instant) {
        if !bytes.is_empty() {
            (self.len, self.unconfirmed) = (self.len + bytes.len(), self.unconfirmed + bytes.len());
            self.writes.push_back(Write { bytes, head, delivered: 0, due });
        }
    }

    pub fn unconfirmed(&self) -> usize {
        self.unconfirmed.min(self.len)
    }

    /// How many bytes would be unconfirmed if the sender heard of all that have arrived.
    pub fn unarrived(&self, now: Instant) -> usize {
        self.len - self.arrivals(now).map(<[u8]>::len).sum::<usize>()
    }

    pub fn confirm_arrivals(&mut self, now: Instant) {
        self.unconfirmed = self.unconfirmed.min(self.unarrived(now));
    }

    /// Loses all but the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        while self.len > len {
            let last = self.writes.back_mut().expect("the bytes are in some write");
            let lost = last.rest().len().min(self.len - len);
            last.bytes.truncate(last.bytes.len() - lost);
            self.len -= lost;
            if last.rest().is_empty() {
                self.writes.pop_back();
            }
        }
    }

    /// Makes what is still under way arrive no earlier than `due`.
    pub fn delay_until(&mut self, due: Instant) {
        self.writes.iter_mut().for_each(|write| write.due = write.due.max(due));
    }

    /// Ends it behind the bytes under way, unless it has an end already.
    pub fn finish(&mut self, due: Instant, cause: Error) {
        self.end.get_or_insert((due, cause));
    }

    /// When the end arrives, if no byte is left before it.
    pub fn end(&self) -> Option<&(Instant, Error)> {
        self.end.as_ref().filter(|_| self.len == 0)
    }

    /// Whether the reader could know by now that the link has ended.
    pub fn has_ended(&self, now: Instant) -> bool {
        self.end.as_ref().is_some_and(|&(due, _)| due <= now)
    }

    pub fn has_arrivals(&self, now: Instant) -> bool {
        self.arrivals(now).next().is_some()
    }

    /// Delivers one poll's bytes, in each of the forms that a sink takes.
    pub fn deliver(&mut self, link: LinkId, sink: &mut dyn Sink, medium: &mut Medium) {
        if !self.has_arrivals(medium.now) {
            return;
        }
        let mut budget = medium.conditions.piece(&mut medium.rng).min(medium.conditions.pace);
        while budget > 0 && self.has_arrivals(medium.now) {
            let len = match medium.rng.u8(..8) {
                0 | 1 => self.land(link, sink, budget, medium),
                2 | 3 => self.land_shared(link, sink, budget, medium),
                4 | 5 => self.deliver_cells(link, sink, budget, medium.now),
                6 => self.deliver_joined(link, sink, budget, medium.now),
                _ => None,
            };
            let len = len.unwrap_or_else(|| self.deliver_write(link, sink, budget, medium));
            self.consume(len);
            budget -= len;
            if sink.prefers_pause() && medium.rng.bool() {
                return;
            }
        }
    }

    fn arrivals(&self, now: Instant) -> impl Iterator<Item = &[u8]> {
        self.writes.iter().take_while(move |write| write.due <= now).map(Write::rest)
    }

    fn front(&self, budget: usize) -> &[u8] {
        let rest = self.writes[0].rest();
        &rest[..rest.len().min(budget)]
    }

    fn consume(&mut self, mut len: usize) {
        self.len -= len;
        while len > 0 {
            let write = &mut self.writes[0];
            let part = write.rest().len().min(len);
            write.delivered += part;
            len -= part;
            if write.rest().is_empty() {
                self.writes.pop_front();
            }
        }
    }

    fn land(
        &self,
        link: LinkId,
        sink: &mut dyn Sink,
        budget: usize,
        medium: &mut Medium,
    ) -> Option<usize> {
        let (bytes, room) = (self.front(budget), sink.landing(link)?);
        medium.note_slice(room);
        let len = Some(bytes.len().min(room.len())).filter(|&len| len > 0)?;
        room[..len].copy_from_slice(&bytes[..len]);
        sink.landed(link, len);
        medium.counts.landed += len;
        Some(len)
    }

    fn land_shared(
        &self,
        link: LinkId,
        sink: &mut dyn Sink,
        budget: usize,
        medium: &mut Medium,
    ) -> Option<usize> {
        let len = sink.shared_landing(link)?.copy_from(self.front(budget));
        (len > 0).then(|| {
            sink.landed(link, len);
            medium.counts.landed_shared += len;
            len
        })
    }

    fn deliver_cells(
        &self,
        link: LinkId,
        sink: &mut dyn Sink,
        budget: usize,
        now: Instant,
    ) -> Option<usize> {
        let (mut cells, mut len) = (Vec::new(), 0);
        for bytes in self.arrivals(now).take(BURST) {
            if bytes.len() > Cell::ROOM.min(budget - len) {
                break;
            }
            // A ring leaves old bytes behind the new ones, and keeps its own bits in the mark.
            let mut room = [0xee; Cell::ROOM];
            room[..bytes.len()].copy_from_slice(bytes);
            cells.push(Cell { mark: 0xeeee_0000_eeee_eeee | (bytes.len() as u64) << 32, room });
            len += bytes.len();
        }
        (len > 0).then(|| sink.receive_cells(link, &cells)).map(|()| len)
    }

    fn deliver_joined(
        &self,
        link: LinkId,
        sink: &mut dyn Sink,
        budget: usize,
        now: Instant,
    ) -> Option<usize> {
        let mut run = Vec::new();
        for bytes in self.arrivals(now).take(BURST) {
            run.extend_from_slice(&bytes[..bytes.len().min(budget - run.len())]);
        }
        sink.receive(link, &run);
        Some(run.len())
    }

    fn deliver_write(
        &self,
        link: LinkId,
        sink: &mut dyn Sink,
        budget: usize,
        medium: &mut Medium,
    ) -> usize {
        let (bytes, write) = (self.front(budget), &self.writes[0]);
        let split = match medium.conditions.piece(&mut medium.rng) {
            usize::MAX => write.head.saturating_sub(write.delivered),
            anywhere => anywhere,
        };
        match bytes.split_at_checked(split).filter(|_| medium.rng.bool()) {
            Some((head, body)) => sink.receive_split(link, head, body),
            None => sink.receive(link, bytes),
        }
        bytes.len()
    }
}
