//! The slots that an endpoint sends from.
//!
//! ```text
//! Free --claim--> Claimed --post--> Posted --complete--> Free
//! ```

use weft_api::{Buffers, Endpoint, Errno, Flags, Message, PeerId, Result, stack};
use weft_transport::SharedBytes;

use crate::endpoint::Share;
use crate::{Completed, Report};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Free,
    /// The caller is filling it.
    Claimed,
    Posted,
}

/// The transmitting half of an endpoint. Slots are numbered from zero.
pub struct TransmitSlots {
    share: Share,
    /// The arena's number for the first of them.
    first: usize,
    sends: Box<[State]>,
    free: Vec<usize>,
}

impl TransmitSlots {
    pub(crate) fn new(share: Share) -> Self {
        let layout = *share.arena.layout();
        Self {
            share,
            first: layout.receives,
            sends: vec![State::Free; layout.sends].into(),
            free: (0..layout.sends).rev().collect(),
        }
    }

    pub(crate) fn release_endpoint(&mut self) {
        self.share.release_endpoint();
    }

    /// The endpoint, for what needs no slot. `ENOTCONN` once it is closed.
    #[inline]
    pub fn endpoint(&self) -> Result<&dyn Endpoint> {
        self.share.endpoint()
    }

    /// Whether [`claim`](Self::claim) would give a slot.
    #[inline]
    pub fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    /// Whether no send slot is claimed or posted.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.free.len() == self.sends.len()
    }

    /// Takes a free slot, to fill and then post.
    #[inline]
    pub fn claim(&mut self) -> Option<usize> {
        let slot = self.free.pop()?;
        self.sends[slot] = State::Claimed;
        Some(slot)
    }

    /// The first `len` bytes of a claimed slot.
    #[inline]
    pub fn buffer(&mut self, slot: usize, len: usize) -> &mut [u8] {
        assert_eq!(self.sends[slot], State::Claimed);
        // SAFETY: the provider does not have the slot, and posting it takes `&mut self`.
        unsafe { &mut *self.share.arena.payload(self.first + slot, len) }
    }

    /// Sends the first `len` bytes of a claimed slot. After an error it stays claimed.
    #[inline]
    pub fn post(&mut self, slot: usize, len: usize, to: PeerId, flags: Flags) -> Result<()> {
        assert_eq!(self.sends[slot], State::Claimed);
        let arena = &*self.share.arena;
        let segments = [arena.segment(self.first + slot, len)];
        let buffers = Buffers { segments: &segments, descriptors: arena.descriptors() };
        let mut message = Message::new(buffers, to, arena.context(self.first + slot));
        message.flags = flags | Flags::COMPLETION;
        // SAFETY: a posted slot is left alone until it completes, and outlives the endpoint.
        stack::switched(|| unsafe { self.share.endpoint()?.send(&message) })?;
        self.sends[slot] = State::Posted;
        Ok(())
    }

    /// Sends the parts as one message, and returns its slot. `EAGAIN` says that there is no room.
    #[inline]
    pub fn send(&mut self, parts: &[SharedBytes<'_>], to: PeerId, flags: Flags) -> Result<usize> {
        let slot = self.claim().ok_or(Errno::EAGAIN)?;
        let buffer = self.buffer(slot, parts.iter().map(|part| part.len()).sum());
        let len = parts.iter().fold(0, |len, part| len + part.copy_to(&mut buffer[len..]));
        self.post(slot, len, to, flags).map(|()| slot).inspect_err(|_| self.release(slot))
    }

    /// Claims the slot that has just completed, with what it held.
    pub fn reclaim(&mut self, slot: usize) {
        assert_eq!(self.claim(), Some(slot), "another slot has been used meanwhile");
    }

    /// Frees a claimed slot.
    #[inline]
    pub fn release(&mut self, slot: usize) {
        self.sends[slot] = State::Free;
        self.free.push(slot);
    }

    /// Frees the slot of a send that has ended, even in failure. Returns the completion if it is
    /// not one of these.
    #[inline]
    pub fn complete(&mut self, completed: Completed) -> Result<(usize, Report), Completed> {
        let slot = self.share.arena.slot_of(completed.context());
        let slot = slot.and_then(|slot| slot.checked_sub(self.first));
        let Some(slot) = slot.filter(|&slot| self.sends[slot] == State::Posted) else {
            return Err(completed);
        };
        self.release(slot);
        Ok((slot, completed.into_report()))
    }
}
