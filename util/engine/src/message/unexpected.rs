//! The messages of one context that came before their receives.

use std::ops::Range;

use hashbrown::{HashMap, HashSet};
use slab::Slab;
use weft_api::Context;

use super::Origin;
use super::matching::{Label, Pattern, UnexpectedIndex};
use super::staging::Period;
use crate::completion::{EndpointId, NO_SOURCE};
use crate::link::Credits;
use crate::wire::Envelope;

pub struct Unexpected {
    pub envelope: Envelope,
    pub origin: Origin,
    pub content: Content,
}

pub enum Content {
    /// That of an eager message.
    Payload(Vec<u8>),
    /// The sender's number for a long message, its grant, which may be empty, and when it came,
    /// unless it is not to be staged.
    Announcement { send: u32, grant: Vec<u8>, arrival: Option<Period> },
    /// The stage that its payload is coming into.
    Staged(u32),
}

impl Unexpected {
    pub fn cost(&self) -> Credits {
        match self.content {
            Content::Payload(_) => Credits::of(self.envelope.len),
            Content::Announcement { .. } | Content::Staged(_) => Credits::ANNOUNCEMENT,
        }
    }
}

#[derive(Default)]
pub struct UnexpectedQueue {
    messages: Slab<Unexpected>,
    /// Those that a receive can match: untagged, then tagged.
    indexes: [UnexpectedIndex; 2],
    /// The others, which `FI_CLAIM` has reserved.
    claimed: HashMap<Context, u32>,
    /// Whether the address vector has changed since the messages got their sources.
    stale: bool,
}

impl UnexpectedQueue {
    /// Whether a receive of that kind could find a message.
    #[inline(always)]
    pub fn has_any(&self, tagged: bool) -> bool {
        !self.indexes[usize::from(tagged)].is_empty()
    }

    pub fn count(&self) -> usize {
        self.messages.len()
    }

    /// One more than the highest slot that a message may have.
    pub fn slots(&self) -> usize {
        if self.messages.is_empty() { 0 } else { self.messages.capacity() }
    }

    pub fn among(&self, slots: Range<usize>) -> impl Iterator<Item = &Unexpected> {
        slots.filter_map(|slot| self.messages.get(slot))
    }

    pub fn get(&self, slot: u32) -> &Unexpected {
        &self.messages[slot as usize]
    }

    pub(super) fn get_mut(&mut self, slot: u32) -> Option<&mut Unexpected> {
        self.messages.get_mut(slot as usize)
    }

    /// The slot that the next message will get.
    pub(super) fn next_slot(&self) -> u32 {
        self.messages.vacant_key() as u32
    }

    /// All of them, to change their contents.
    pub(super) fn messages_mut(&mut self) -> impl Iterator<Item = &mut Unexpected> {
        self.messages.iter_mut().map(|(_, message)| message)
    }

    pub fn push(&mut self, message: Unexpected) {
        let label = Label { tag: message.envelope.tag, source: message.origin.source };
        let index = &mut self.indexes[usize::from(message.envelope.tagged)];
        index.push(self.messages.insert(message) as u32, label);
    }

    /// The slot of the oldest message that the pattern accepts. `source_of` looks an address up.
    pub(super) fn first(
        &mut self,
        tagged: bool,
        pattern: Pattern,
        source_of: impl Fn(&[u8]) -> u32,
    ) -> Option<u32> {
        if pattern.label.source != NO_SOURCE && std::mem::take(&mut self.stale) {
            for index in &mut self.indexes {
                index.relabel(|slot| source_of(&self.messages[slot as usize].origin.address));
            }
        }
        self.indexes[usize::from(tagged)].first(pattern)
    }

    /// Takes out a message that is not claimed.
    pub fn take(&mut self, slot: u32) -> Unexpected {
        let message = self.messages.remove(slot as usize);
        self.indexes[usize::from(message.envelope.tagged)].remove(slot);
        message
    }

    /// Reserves a message for the receive that will name this context.
    pub fn claim(&mut self, slot: u32, context: Context) {
        self.indexes[usize::from(self.messages[slot as usize].envelope.tagged)].remove(slot);
        assert!(self.claimed.insert(context, slot).is_none());
    }

    pub fn has_claim(&self, context: Context) -> bool {
        self.claimed.contains_key(&context)
    }

    pub fn take_claimed(&mut self, context: Context) -> Option<Unexpected> {
        Some(self.messages.remove(self.claimed.remove(&context)? as usize))
    }

    pub fn addresses_changed(&mut self) {
        self.stale |= !self.messages.is_empty();
    }

    /// Drops the messages that came through an endpoint which is closing.
    pub fn forget_endpoint(&mut self, endpoint: EndpointId) {
        let claimed: HashSet<u32> = self.claimed.values().copied().collect();
        self.claimed.retain(|_, slot| self.messages[*slot as usize].origin.endpoint != endpoint);
        self.messages.retain(|slot, message| {
            let stays = message.origin.endpoint != endpoint;
            if !stays && !claimed.contains(&(slot as u32)) {
                self.indexes[usize::from(message.envelope.tagged)].remove(slot as u32);
            }
            stays
        });
    }
}
