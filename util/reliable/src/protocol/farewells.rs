//! How much had arrived on the links that ended last.
//!
//! A reset carries the last acknowledgement. If it is lost, the peer probes a link that is gone,
//! and would take bytes that did arrive for lost unless the answer says the same.

use std::collections::{BTreeMap, VecDeque};

use super::wire::{Handle, Reset};

/// The most links that are remembered.
const LIMIT: usize = 4096;

#[derive(Default)]
pub struct Farewells {
    /// By our handle and the peer's.
    resets: BTreeMap<(Handle, Handle), Reset>,
    oldest_first: VecDeque<(Handle, Handle)>,
}

impl Farewells {
    pub fn remember(&mut self, theirs: Handle, reset: Reset) {
        if self.oldest_first.len() == LIMIT {
            self.oldest_first.pop_front().map(|oldest| self.resets.remove(&oldest));
        }
        self.oldest_first.push_back((reset.handle, theirs));
        self.resets.insert((reset.handle, theirs), reset);
    }

    /// What to answer a peer that uses a link which is gone.
    pub fn reset(&self, ours: Handle, theirs: Handle) -> Reset {
        self.resets.get(&(ours, theirs)).copied().unwrap_or(Reset::new(ours, None))
    }
}
