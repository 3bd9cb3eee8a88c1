//! The slots that an endpoint receives into.
//!
//! ```text
//! Idle --post--> Posted --complete--> Filled --recycle--> Idle
//! ```

use weft_api::{Buffers, Flags, Message, PeerId, Result};

use crate::endpoint::Share;
use crate::{Completed, Report};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Idle,
    Posted,
    /// Its receive has ended, with this many bytes.
    Filled(usize),
}

/// The receiving half of an endpoint. Slots are numbered from zero.
pub struct ReceiveSlots {
    share: Share,
    states: Box<[State]>,
    idle: Vec<usize>,
}

impl ReceiveSlots {
    pub(crate) fn new(share: Share) -> Self {
        let count = share.arena.layout().receives;
        Self { share, states: vec![State::Idle; count].into(), idle: (0..count).rev().collect() }
    }

    pub(crate) fn release_endpoint(&mut self) {
        self.share.release_endpoint();
    }

    /// Posts the idle slots, and names each to `posted`. Those left after an error stay idle.
    #[inline]
    pub fn post(&mut self, mut posted: impl FnMut(usize)) -> Result<()> {
        let arena = &*self.share.arena;
        while let Some(&slot) = self.idle.last() {
            let segments = [arena.segment(slot, arena.layout().capacity)];
            let buffers = Buffers { segments: &segments, descriptors: arena.descriptors() };
            let mut message = Message::new(buffers, PeerId::ANY, arena.context(slot));
            message.flags = Flags::COMPLETION;
            message.flags.set(Flags::MORE, self.idle.len() > 1);
            // SAFETY: a posted slot is left alone until it completes, and outlives the endpoint.
            unsafe { self.share.endpoint()?.recv(&message) }?;
            self.idle.pop();
            self.states[slot] = State::Posted;
            posted(slot);
        }
        Ok(())
    }

    /// Takes back the slot of a receive that has ended, even in failure. Returns the completion
    /// if it is not one of these.
    #[inline]
    pub fn complete(&mut self, completed: Completed) -> Result<(usize, Report), Completed> {
        let slot = self.share.arena.slot_of(completed.context());
        let Some(slot) = slot.filter(|&slot| self.states.get(slot) == Some(&State::Posted)) else {
            return Err(completed);
        };
        self.states[slot] = State::Filled(self.share.arena.payload_len(completed.reported_len()));
        Ok((slot, completed.into_report()))
    }

    /// What a slot has received, between its completion and its recycling.
    #[inline]
    pub fn received(&self, slot: usize) -> Option<&[u8]> {
        let State::Filled(len) = self.states[slot] else { return None };
        // SAFETY: the provider has given the slot back, and posting it again takes `&mut self`.
        Some(unsafe { &*self.share.arena.payload(slot, len) })
    }

    /// Discards what a slot has received. The next [`post`](Self::post) uses it again.
    #[inline]
    pub fn recycle(&mut self, slot: usize) {
        let state = self.states[slot];
        assert!(matches!(state, State::Filled(_)), "a slot was recycled while {state:?}");
        self.states[slot] = State::Idle;
        self.idle.push(slot);
    }
}
