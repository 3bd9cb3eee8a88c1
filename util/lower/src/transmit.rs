//! The slots that an endpoint sends from, and its RMA reads.
//!
//! ```text
//! Free --claim--> Claimed --post--> Posted --complete--> Free
//! ```

use weft_api::{
    Buffers, Context, Descriptor, Endpoint, Errno, Flags, Message, PeerId, RemoteSegment, Result,
    Rma, Segment,
};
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

/// Which operation has ended. Sends and reads are each numbered from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transmitted {
    /// The send from this slot.
    Send(usize),
    /// The read with this number.
    Read(usize),
}

/// The transmitting half of an endpoint.
pub struct TransmitSlots {
    share: Share,
    /// The arena's number for the first of them.
    first: usize,
    sends: Box<[State]>,
    free: Vec<usize>,
    /// Whether each read is under way.
    reads: Box<[bool]>,
}

impl TransmitSlots {
    pub(crate) fn new(share: Share) -> Self {
        let layout = *share.arena.layout();
        Self {
            share,
            first: layout.receives,
            sends: vec![State::Free; layout.sends].into(),
            free: (0..layout.sends).rev().collect(),
            reads: vec![false; layout.reads].into(),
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
        unsafe { self.share.endpoint()?.send(&message) }?;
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

    #[inline]
    fn release(&mut self, slot: usize) {
        self.sends[slot] = State::Free;
        self.free.push(slot);
    }

    /// Starts an RMA read on a connected endpoint, and returns its number. `EAGAIN` says that
    /// there is no room.
    ///
    /// # Safety
    /// The memory stays writable, and registered if it has a descriptor, until the read has
    /// completed or the endpoint is closed.
    pub unsafe fn read(
        &mut self,
        (into, descriptor): (Segment, Option<Descriptor>),
        from: RemoteSegment,
    ) -> Result<usize> {
        let read = self.reads.iter().position(|&busy| !busy).ok_or(Errno::EAGAIN)?;
        let rma = Rma {
            buffers: Buffers { segments: &[into], descriptors: descriptor.as_slice() },
            peer: PeerId::ANY,
            remote: &[from],
            data: 0,
            context: self.share.arena.context(self.first + self.sends.len() + read),
            flags: Flags::COMPLETION,
        };
        // SAFETY: the caller's promise, and the context outlives the endpoint.
        unsafe { self.share.endpoint()?.read(&rma) }?;
        self.reads[read] = true;
        Ok(read)
    }

    /// Frees the slot of a send or read that has ended, even in failure. Returns the completion
    /// if it is not one of these.
    #[inline]
    pub fn complete(&mut self, completed: Completed) -> Result<(Transmitted, Report), Completed> {
        match self.take_back(completed.context()) {
            Some(which) => Ok((which, completed.into_report())),
            None => Err(completed),
        }
    }

    #[inline]
    fn take_back(&mut self, context: Context) -> Option<Transmitted> {
        let slot = self.share.arena.slot_of(context)?.checked_sub(self.first)?;
        if let Some(read) = slot.checked_sub(self.sends.len()) {
            return std::mem::take(&mut self.reads[read]).then_some(Transmitted::Read(read));
        }
        (self.sends[slot] == State::Posted).then(|| {
            self.release(slot);
            Transmitted::Send(slot)
        })
    }
}
