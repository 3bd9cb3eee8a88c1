//! A worker's receives, and the check that a message which was reported as sent arrives, or that
//! somebody is told.
//!
//! A message's tag is its sender's name. Its data is a [`Stamp`].

use std::collections::{HashMap, VecDeque};

use super::{LONGEST, RANKS, rank_of};
use crate::harness::ledger::Outcome;
use crate::harness::prelude::*;

/// A message's number among those to one peer, from one, and that of the last reported before it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stamp {
    pub number: u32,
    pub reported: u32,
}

impl Stamp {
    pub fn data(self) -> u64 {
        u64::from(self.number) | u64::from(self.reported) << 32
    }

    pub fn seed(self, name: u64) -> usize {
        (name + u64::from(self.number)) as usize
    }
}

struct Receive {
    op: Op,
    buffer: Buffer,
    /// With the last calm round before it was read.
    outcome: Option<(Outcome, u64)>,
}

impl Receive {
    fn post(node: &Node, buffer: Buffer) -> Self {
        Self { op: node.any().tag(0).ignore(u64::MAX).recv(&buffer), buffer, outcome: None }
    }
}

#[derive(Default)]
pub struct Inbox {
    /// In the order of posting, which is the order of matching.
    receives: VecDeque<Receive>,
    round: u64,
    /// The last round in which no message waited for a receive. An error may overtake one that does.
    calm: u64,
    /// By the sender's name: the number of its last message, and a round before which that had not come.
    last: HashMap<u64, (u32, u64)>,
    /// By rank: the last round in which an error told of a loss from it.
    told: [u64; RANKS],
    /// How many gaps there have been, each with its error.
    pub gaps: usize,
}

impl Inbox {
    pub fn new(node: &Node) -> Self {
        let receives = (0..16).map(|_| Receive::post(node, node.buffer(LONGEST))).collect();
        Self { receives, round: 1, calm: 1, ..Self::default() }
    }

    pub fn note_loss(&mut self, rank: usize) {
        self.told[rank] = self.round;
    }

    /// Whether a sender's message of that number has come, or an error since the last that did.
    pub fn accounts_for(&self, name: u64, number: u32) -> bool {
        let (last, round) = self.last.get(&name).copied().unwrap_or((0, 1));
        number <= last || self.told[rank_of(name)] >= round
    }

    /// Checks what has arrived. The errors that were read with it must have been noted.
    pub fn check(&mut self, node: &Node) {
        for receive in self.receives.iter_mut().filter(|receive| receive.outcome.is_none()) {
            receive.outcome = node.take(receive.op).map(|outcome| (outcome, self.calm));
            if let Some((Err(failure), _)) = &receive.outcome {
                self.told[rank_of(failure.completion.tag)] = self.round;
            }
        }
        // Each peer has at most one long message under way, so some of these have not matched.
        if self.receives.iter().filter(|receive| receive.outcome.is_none()).count() > RANKS {
            self.calm = self.round;
        }
        while let Some(receive) = self.receives.pop_front_if(|receive| receive.outcome.is_some()) {
            if let Some((Ok((entry, _)), round)) = receive.outcome {
                let stamp =
                    Stamp { number: entry.data as u32, reported: (entry.data >> 32) as u32 };
                receive.buffer.check(0..entry.len, stamp.seed(entry.tag));
                self.arrived(entry.tag, stamp, round);
            }
            self.receives.push_back(Receive::post(node, receive.buffer));
        }
        self.round += 1;
    }

    fn arrived(&mut self, name: u64, stamp: Stamp, round: u64) {
        // What came before a sender's first may have gone to an earlier life of this worker.
        if let Some(&(last, _)) = self.last.get(&name) {
            assert!(stamp.number > last, "{stamp:?} of {name:#x} came after {last}");
            let is_told = self.accounts_for(name, stamp.reported);
            assert!(is_told, "{stamp:?} of {name:#x} came after {last}, without an error");
            self.gaps += usize::from(stamp.reported > last);
        }
        self.last.insert(name, (stamp.number, round));
    }
}
