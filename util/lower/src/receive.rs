//! The slots that an endpoint receives into.
//!
//! ```text
//! Idle --post--> Posted --complete--> Filled --recycle--> Idle
//!                                       '--lend--> Lent --drop--> Idle
//! ```

use std::cell::Cell;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use weft_api::{Buffers, Flags, Message, PeerId, Result};

use crate::arena::Arena;
use crate::endpoint::Share;
use crate::{Completed, Report};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Idle,
    Posted,
    /// Its receive has ended, with this many bytes.
    Filled(usize),
    Lent,
}

/// The slots whose loans have been dropped.
type Returns = Arc<Mutex<Vec<usize>>>;

/// A slot that has received, while it is being consumed.
pub struct Filled<'a> {
    slots: &'a ReceiveSlots,
    slot: usize,
    len: usize,
    is_lent: Cell<bool>,
}

impl Filled<'_> {
    /// What it has received.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the provider has given the slot back, and nothing posts it while this lives.
        unsafe { &*self.slots.share.arena.payload(self.slot, self.len) }
    }

    /// Keeps the bytes where they are. Half of the slots are never lent, so that whatever a
    /// borrower waits for can arrive.
    pub fn lend(&self) -> Option<Loan> {
        let ReceiveSlots { share, states, lent, returns, .. } = self.slots;
        (*lent < states.len() / 2 && !self.is_lent.replace(true)).then(|| Loan {
            arena: share.arena.clone(),
            returns: returns.clone(),
            slot: self.slot,
            len: self.len,
        })
    }
}

/// A slot's bytes. It is posted again once this is dropped.
pub struct Loan {
    arena: Arc<Arena>,
    returns: Returns,
    slot: usize,
    len: usize,
}

impl Loan {
    /// What the slot has received.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: a lent slot is not posted, and the loan keeps its memory.
        unsafe { &*self.arena.payload(self.slot, self.len) }
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes in slot {}", self.len, self.slot)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.returns.lock().unwrap_or_else(PoisonError::into_inner).push(self.slot);
    }
}

/// The receiving half of an endpoint. Slots are numbered from zero.
pub struct ReceiveSlots {
    share: Share,
    states: Box<[State]>,
    idle: Vec<usize>,
    lent: usize,
    returns: Returns,
}

impl ReceiveSlots {
    pub(crate) fn new(share: Share) -> Self {
        let count = share.arena.layout().receives;
        let (states, idle) = (vec![State::Idle; count].into(), (0..count).rev().collect());
        Self { share, states, idle, lent: 0, returns: Returns::default() }
    }

    pub(crate) fn release_endpoint(&mut self) {
        self.share.release_endpoint();
    }

    /// Posts the idle slots, and names each to `posted`. Those left after an error stay idle.
    #[inline]
    pub fn post(&mut self, mut posted: impl FnMut(usize)) -> Result<()> {
        if self.lent > 0 {
            for slot in self.returns.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
                (self.states[slot], self.lent) = (State::Idle, self.lent - 1);
                self.idle.push(slot);
            }
        }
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

    /// Shows what a slot has received, and then recycles it unless it was lent.
    #[inline]
    pub fn consume(&mut self, slot: usize, take: impl FnOnce(&Filled<'_>)) {
        let state = std::mem::replace(&mut self.states[slot], State::Lent);
        let State::Filled(len) = state else { panic!("a slot was consumed while {state:?}") };
        let filled = Filled { slots: self, slot, len, is_lent: Cell::new(false) };
        take(&filled);
        if filled.is_lent.get() {
            self.lent += 1;
        } else {
            self.states[slot] = State::Idle;
            self.idle.push(slot);
        }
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
