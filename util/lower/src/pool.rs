//! Slots that all the endpoints of a layer share. The pool grows by chunks, and never shrinks.
//!
//! ```text
//! Free --claim--> Claimed --send--> Sending --complete--> Claimed --release--> Free
//!                    '--receive--> Receiving --complete--> Filled --receive--> Receiving
//! ```

use std::sync::Arc;

use weft_api::{Buffers, Endpoint, Flags, Message, PeerId, Result};

use crate::arena::Arena;
use crate::{Completed, Layout, LowerDomain, Report};

/// The slots that are mapped and registered together.
const CHUNK: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Free,
    Claimed,
    Sending {
        user: u32,
    },
    Receiving {
        user: u32,
    },
    /// Its receive has ended, with this many bytes.
    Filled(usize),
}

/// A slot that the provider has given back.
#[derive(Debug)]
pub struct Returned {
    /// Which.
    pub slot: usize,
    /// The number that it was posted with.
    pub user: u32,
    /// Whether it was posted to receive.
    pub is_receive: bool,
    /// How that ended.
    pub report: Report,
}

/// The slots. [`Completed::owner`] says of them the number of their chunk, which is small.
pub struct SlotPool {
    chunks: Vec<Arena>,
    states: Vec<State>,
    /// The last that was released comes first, as it is still in the processor's cache.
    free: Vec<usize>,
    capacity: usize,
    domain: Arc<LowerDomain>,
}

impl SlotPool {
    /// An empty pool, of slots for `capacity` bytes. The domain must not have `FI_MR_ENDPOINT`.
    pub fn new(domain: Arc<LowerDomain>, capacity: usize) -> Self {
        Self { chunks: Vec::new(), states: Vec::new(), free: Vec::new(), capacity, domain }
    }

    /// Grows until it has that many slots, free or not.
    #[cold]
    pub fn grow_to(&mut self, slots: usize) -> Result<()> {
        while self.states.len() < slots {
            let layout = Layout { receives: CHUNK, sends: 0, capacity: self.capacity };
            let owner = self.chunks.len() as u32;
            self.chunks.push(Arena::new(&self.domain, None, layout, owner)?);
            let first = self.states.len();
            self.free.splice(..0, (first..first + CHUNK).rev());
            self.states.resize(first + CHUNK, State::Free);
        }
        Ok(())
    }

    /// Takes a free slot, and grows if there is none.
    #[inline]
    pub fn claim(&mut self) -> Result<usize> {
        if self.free.is_empty() {
            self.grow_to(self.states.len() + 1)?;
        }
        let slot = self.free.pop().expect("it has just grown");
        self.states[slot] = State::Claimed;
        Ok(slot)
    }

    #[inline]
    fn place(&self, slot: usize) -> (&Arena, usize) {
        (&self.chunks[slot / CHUNK], slot % CHUNK)
    }

    /// The first `len` bytes of a claimed slot.
    #[inline]
    pub fn buffer(&mut self, slot: usize, len: usize) -> &mut [u8] {
        assert_eq!(self.states[slot], State::Claimed);
        let (chunk, index) = self.place(slot);
        // SAFETY: the provider does not have the slot, and posting it takes `&mut self`.
        unsafe { &mut *chunk.payload(index, len) }
    }

    /// What a slot has received, from its completion until it is posted or released.
    #[inline]
    pub fn received(&self, slot: usize) -> Option<&[u8]> {
        let State::Filled(len) = self.states[slot] else { return None };
        let (chunk, index) = self.place(slot);
        // SAFETY: the provider has given the slot back, and posting it takes `&mut self`.
        Some(unsafe { &*chunk.payload(index, len) })
    }

    #[inline]
    fn post(
        &self,
        (slot, len): (usize, usize),
        flags: Flags,
        post: impl FnOnce(&Message<'_>) -> Result<()>,
    ) -> Result<()> {
        assert!(matches!(self.states[slot], State::Claimed | State::Filled(_)));
        let (chunk, index) = self.place(slot);
        let segments = [chunk.segment(index, len)];
        let buffers = Buffers { segments: &segments, descriptors: chunk.descriptors() };
        let message = Message::new(buffers, PeerId::ANY, chunk.context(index));
        post(&Message { flags: flags | Flags::COMPLETION, ..message })
    }

    /// Sends the first `len` bytes of a claimed slot on a connection. After an error it stays claimed.
    ///
    /// # Safety
    /// The endpoint is of the pool's domain, and is closed before the pool is dropped.
    #[inline]
    pub unsafe fn send(
        &mut self,
        (slot, len): (usize, usize),
        endpoint: &dyn Endpoint,
        flags: Flags,
        user: u32,
    ) -> Result<()> {
        // SAFETY: a posted slot is left alone until it completes, and outlives the endpoint.
        self.post((slot, len), flags, |message| unsafe { endpoint.send(message) })?;
        self.states[slot] = State::Sending { user };
        Ok(())
    }

    /// Posts a slot that is claimed or filled, to receive. After an error it stays as it was.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    #[inline]
    pub unsafe fn receive(
        &mut self,
        slot: usize,
        endpoint: &dyn Endpoint,
        user: u32,
    ) -> Result<()> {
        let whole = (slot, self.capacity);
        // SAFETY: a posted slot is left alone until it completes, and outlives the endpoint.
        self.post(whole, Flags::empty(), |message| unsafe { endpoint.recv(message) })?;
        self.states[slot] = State::Receiving { user };
        Ok(())
    }

    /// Takes back the slot of an operation that has ended, even in failure. `chunk` is its owner.
    #[inline]
    pub fn complete(&mut self, chunk: u32, completed: Completed) -> Option<Returned> {
        let arena = self.chunks.get(chunk as usize)?;
        let slot = chunk as usize * CHUNK + arena.slot_of(completed.context())?;
        let (user, state) = match self.states[slot] {
            State::Sending { user } => (user, State::Claimed),
            State::Receiving { user } => {
                (user, State::Filled(arena.payload_len(completed.reported_len())))
            }
            _ => return None,
        };
        self.states[slot] = state;
        let is_receive = state != State::Claimed;
        Some(Returned { slot, user, is_receive, report: completed.into_report() })
    }

    /// Frees a slot that is claimed or filled.
    #[inline]
    pub fn release(&mut self, slot: usize) {
        assert!(matches!(self.states[slot], State::Claimed | State::Filled(_)));
        self.states[slot] = State::Free;
        self.free.push(slot);
    }

    /// Frees a slot that may be posted, and will never complete.
    ///
    /// # Safety
    /// The endpoint that it was last posted to is closed, and its completions have left the queue.
    pub unsafe fn reclaim(&mut self, slot: usize) {
        assert_ne!(self.states[slot], State::Free);
        self.states[slot] = State::Claimed;
        self.release(slot);
    }
}
