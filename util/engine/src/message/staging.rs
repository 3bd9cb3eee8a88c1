//! Fetching the payloads of announced messages that no receive has come for.
//!
//! Two peers that each wait for a long send before they receive would wait for ever. So the
//! receiver asks for a payload that has waited a while, and keeps it as it would an eager one.

use std::time::{Duration, Instant};

use slab::Slab;
use weft_api::{Segment, headroom};

use super::Delivery;
use crate::completion::RxId;
use crate::memory::{Buffer, Run};

/// An announcement waits between one and two of these. A receive that comes by then saves a copy.
const PERIOD: Duration = Duration::from_millis(20);
/// The same while the budget has no room.
const LONG_PERIOD: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Staging {
    /// The slots of the unexpected queue that have lately held an announcement, each once.
    candidates: Vec<u32>,
    /// Whether a slot is among those.
    is_listed: Vec<bool>,
    period: Period,
    period_ends: Option<Instant>,
    stages: Slab<Stage>,
}

/// A number that wraps around.
pub type Period = u32;

/// What has come of a look at a candidate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Review {
    Over,
    Young,
    NoRoom,
}

/// A payload on its way in.
pub struct Stage {
    /// Its delivery holds the only pointer to the bytes until that ends.
    pub payload: Vec<u8>,
    /// The sender's number for the message.
    pub send: u32,
    pub fate: Fate,
}

#[expect(clippy::large_enum_variant, reason = "there are few, and each has a long payload")]
pub enum Fate {
    /// The message is in this slot of this context's unexpected queue.
    Waiting(RxId, u32),
    Matched(Delivery),
    Discarded,
}

impl Staging {
    /// An announcement goes into that slot. Returns the present period.
    pub fn add_candidate(&mut self, slot: u32) -> Period {
        self.is_listed.resize(self.is_listed.len().max(slot as usize + 1), false);
        if !std::mem::replace(&mut self.is_listed[slot as usize], true) {
            self.candidates.push(slot);
        }
        self.period
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.period_ends
    }

    /// If the period is over, lends the candidates until [`start_period`](Self::start_period).
    pub fn end_period(&mut self, now: Instant) -> Option<Vec<u32>> {
        let is_over = !self.candidates.is_empty() && self.period_ends.is_none_or(|end| now >= end);
        is_over.then(|| std::mem::take(&mut self.candidates))
    }

    /// Whether an announcement of that period has waited for a whole one, at the end of this.
    pub fn is_old(&self, arrival: Period) -> bool {
        arrival != self.period
    }

    pub fn unlist(&mut self, slot: u32) {
        self.is_listed[slot as usize] = false;
    }

    pub fn start_period(&mut self, candidates: Vec<u32>, lacks_room: bool, now: Instant) {
        let length = if lacks_room { LONG_PERIOD } else { PERIOD };
        self.period_ends = (!candidates.is_empty()).then(|| now + length);
        (self.candidates, self.period) = (candidates, self.period.wrapping_add(1));
    }

    /// Sets memory aside, if there is some. Returns the stage's number, and the buffer to fill,
    /// which must be given up before [`end`](Self::end).
    pub fn begin(&mut self, len: usize, send: u32, fate: Fate) -> Option<(u32, Buffer)> {
        headroom::charge(len).ok()?;
        let mut payload = vec![0; len];
        // SAFETY: the bytes stay where they are, and nothing else refers to them, until `end`. The
        // matcher calls that when it has the delivery back, or else both go with their endpoint.
        let room = unsafe { Run::new(Segment { base: payload.as_mut_ptr(), len }) };
        Some((self.stages.insert(Stage { payload, send, fate }) as u32, room.into()))
    }

    /// Its message has left the unexpected queue.
    pub fn settle(&mut self, stage: u32, fate: Fate) {
        self.stages[stage as usize].fate = fate;
    }

    pub fn end(&mut self, stage: u32) -> Stage {
        self.stages.remove(stage as usize)
    }

    /// The receives that wait for a stage.
    pub fn deliveries(&self) -> impl Iterator<Item = &Delivery> {
        self.stages.iter().filter_map(|(_, stage)| match &stage.fate {
            Fate::Matched(delivery) => Some(delivery),
            Fate::Waiting(..) | Fate::Discarded => None,
        })
    }

    pub fn disown_receives(&mut self) {
        for (_, stage) in &mut self.stages {
            if let Fate::Matched(delivery) = &mut stage.fate {
                delivery.disown();
            }
        }
    }
}
