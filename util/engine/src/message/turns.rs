//! Keeping a receive's completion entry behind earlier receives that write none.
//!
//! Under selective completion an entry is the only sign that those are filled (fi_endpoint(3)). A
//! short message overtakes the payload of a long one, so its entry waits its turn here.

use std::collections::VecDeque;

use hashbrown::HashMap;
use weft_api::Result;

use super::Delivery;
use super::delivery::Purpose;
use crate::link::Serial;

/// A delivery that is over, and its outcome.
type Ended = (Delivery, Result<()>);

#[derive(Default)]
pub struct Turns {
    /// Oldest first. None is empty.
    by_link: HashMap<Serial, VecDeque<Turn>>,
    numbered: u32,
}

enum Turn {
    /// A receive without an entry, whose payload is on its way.
    Silent(u32),
    Held(Box<Ended>),
}

impl Turns {
    /// Whether every entry may be written at once.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.by_link.is_empty()
    }

    /// Notes a receive that has to wait for its payload.
    pub fn begin(&mut self, delivery: &mut Delivery) {
        if !delivery.report.writes_entry && delivery.report.queue.is_some() {
            self.numbered = self.numbered.wrapping_add(1);
            delivery.purpose = Purpose::Silent(self.numbered);
            let turns = self.by_link.entry(delivery.origin.serial).or_default();
            turns.push_back(Turn::Silent(self.numbered));
        }
    }

    /// Gives a delivery back if it may be reported now. Either way, [`next`](Self::next) is due.
    pub fn end(&mut self, ended: Ended) -> Option<Ended> {
        let Some(turns) = self.by_link.get_mut(&ended.0.origin.serial) else { return Some(ended) };
        if let Purpose::Silent(number) = ended.0.purpose {
            let place =
                turns.iter().position(|it| matches!(*it, Turn::Silent(own) if own == number));
            turns.remove(place.expect("it has its turn"));
        } else if ended.0.report.writes_entry {
            turns.push_back(Turn::Held(Box::new(ended)));
            return None;
        }
        Some(ended)
    }

    /// Takes out a delivery whose turn has come.
    pub fn next(&mut self, link: Serial) -> Option<Ended> {
        let turns = self.by_link.get_mut(&link)?;
        let first = turns.pop_front_if(|it| matches!(it, Turn::Held(_)));
        if turns.is_empty() {
            self.by_link.remove(&link);
        }
        let Some(Turn::Held(ended)) = first else { return None };
        Some(*ended)
    }

    pub fn disown_receives(&mut self) {
        for turn in self.by_link.values_mut().flatten() {
            if let Turn::Held(ended) = turn {
                ended.0.disown();
            }
        }
    }
}
