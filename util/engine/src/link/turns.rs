//! Keeping a send's completion entry behind earlier sends that write none.
//!
//! Under selective completion an entry is the only sign that their buffers are free (fi_endpoint(3)).
//! A later message overtakes a long one that waits for its match, so its entry waits its turn here.

use std::collections::{BTreeMap, BTreeSet};

use super::{Awaited, Request};

/// Requests go by their numbers.
#[derive(Default)]
pub struct SendTurns {
    /// The announced sends without an entry, whose buffers are still in use.
    silent: BTreeSet<u64>,
    held: BTreeMap<u64, Held>,
}

/// A send that has left.
pub struct Held {
    pub awaited: Awaited,
    pub stand_in: StandIn,
}

/// What waits in the place of a held send for its usual end. If that is still there when the turn
/// has come, the send takes its place back.
pub enum StandIn {
    None,
    /// Among the confirmations, for that place in the stream.
    Unconfirmed(u64),
    /// Among the answers, with that number.
    Unanswered(u64),
}

impl SendTurns {
    /// Whether every entry may be written at once.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.silent.is_empty()
    }

    pub fn announced(&mut self, request: &Request) {
        let report = request.report();
        if !report.writes_entry && report.queue.is_some() && !request.is_inject() {
            self.silent.insert(request.number());
        }
    }

    #[inline(always)]
    pub(super) fn ended(&mut self, request: &Request) {
        if !self.is_clear() {
            self.silent.remove(&request.number());
        }
    }

    #[inline(always)]
    pub(super) fn must_hold(&self, request: &Request) -> bool {
        self.silent.first().is_some_and(|&first| first < request.number())
            && request.report().writes_entry
            && !request.is_access()
    }

    pub(super) fn hold(&mut self, number: u64, held: Held) {
        self.held.insert(number, held);
    }

    #[inline(always)]
    pub(super) fn held(&self) -> usize {
        self.held.len()
    }

    /// Takes out a send whose turn has come.
    pub fn next(&mut self) -> Option<Held> {
        let oldest = self.held.first_entry()?;
        self.silent.first().is_none_or(|first| first > oldest.key()).then(|| oldest.remove())
    }

    pub(super) fn held_mut(&mut self) -> impl Iterator<Item = &mut Awaited> {
        self.held.values_mut().map(|held| &mut held.awaited)
    }
}
