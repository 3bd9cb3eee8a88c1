//! Long messages, which the receiver reads from the sender's memory by RMA.
//!
//! A provider may keep a dropped registration in its cache, where its key stays valid. So a read
//! that the peer may still make is stopped only by the end of its connection.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use weft_api::{Access, Errno, MemoryRegion, Placement, RemoteSegment, Result, Segment};
use weft_lower::{LowerDomain, TransmitSlots};
use weft_transport::{LinkId, Ticket};
use zerocopy::FromBytes;

use crate::lower::Lower;
use crate::wire::Grant;

/// The sender's side: the payloads that peers may read.
#[derive(Default)]
pub struct Exposed(HashMap<Ticket, (LinkId, Arc<dyn MemoryRegion>)>);

impl Exposed {
    /// Registers a payload for the peer to read. Returns `None` if it is to be streamed instead:
    /// when it fits one transmit slot, or the lower provider cannot read or register it.
    ///
    /// # Safety
    /// The memory stays readable until it is revoked, or this is dropped.
    pub unsafe fn expose(
        &mut self,
        lower: &Lower,
        (link, ticket): (LinkId, Ticket),
        memory: (Segment, Placement),
    ) -> Option<Grant> {
        let (domain, payload) = (lower.domain(), memory.0);
        if payload.len <= lower.limits().slots.capacity || !domain.can_read(memory) {
            return None;
        }
        // SAFETY: the caller keeps the memory until `revoke` drops the region.
        let region = unsafe { domain.register(memory, Access::REMOTE_READ) };
        let region =
            region.inspect_err(|error| tracing::debug!("copying a message: {error}")).ok()?;
        let (address, len) = (domain.remote_address(payload).into(), (payload.len as u64).into());
        let grant = Grant { key: region.key().into(), address, len };
        self.0.insert(ticket, (link, region));
        Some(grant)
    }

    /// Returns the link on which it was offered.
    pub fn revoke(&mut self, ticket: Ticket) -> Option<LinkId> {
        self.0.remove(&ticket).map(|(link, _)| link)
    }
}

/// One read of a peer's payload.
pub struct Read {
    ticket: Ticket,
    into: Segment,
    region: Option<Arc<dyn MemoryRegion>>,
    from: RemoteSegment,
}

impl Read {
    /// Checks an untrusted grant, and registers the buffer.
    ///
    /// # Safety
    /// The memory stays writable until the read is dropped, or given out by
    /// [`Reads::take_finished`].
    pub unsafe fn new(
        domain: &LowerDomain,
        ticket: Ticket,
        grant: &[u8],
        into: (Segment, Placement),
    ) -> Option<Self> {
        let (grant, len) = (Grant::read_from_bytes(grant).ok()?, into.0.len);
        if len == 0 || grant.len.get() < len as u64 || !domain.can_read(into) {
            return None;
        }
        // SAFETY: the caller's promise, since the region is dropped with the read.
        let region = unsafe { domain.register_local(into, Access::READ) }.ok()?;
        let from = RemoteSegment { address: grant.address.get(), len, key: grant.key.get() };
        Some(Self { ticket, into: into.0, region, from })
    }
}

/// The receiver's side: one connection's reads, which wait, are posted, and finish.
pub struct Reads {
    waiting: VecDeque<Read>,
    /// By the number that the slots gave each.
    posted: Box<[Option<Read>]>,
    finished: Vec<(Ticket, Result<()>)>,
}

impl Reads {
    pub fn new(limit: usize) -> Self {
        let posted = (0..limit).map(|_| None).collect();
        Self { waiting: VecDeque::new(), posted, finished: Vec::new() }
    }

    pub fn push(&mut self, read: Read) {
        self.waiting.push_back(read);
    }

    /// Posts those that wait. `EAGAIN` says that some still do.
    ///
    /// # Safety
    /// The slots' endpoint is closed before [`abort`](Self::abort), and before this is dropped.
    #[inline]
    pub unsafe fn post(&mut self, slots: &mut TransmitSlots) -> Result<()> {
        while let Some(read) = self.waiting.front() {
            let descriptor = read.region.as_ref().map(|region| region.descriptor());
            // SAFETY: the read keeps its memory and region until it completes or, by the caller's
            // promise, the endpoint is closed.
            let number = unsafe { slots.read((read.into, descriptor), read.from) }?;
            self.posted[number] = self.waiting.pop_front();
        }
        Ok(())
    }

    pub fn complete(&mut self, number: usize, outcome: Result<()>) {
        self.finished.extend(self.posted[number].take().map(|read| (read.ticket, outcome)));
    }

    /// Fails those that a closed endpoint has left.
    pub fn abort(&mut self) {
        let left = self.posted.iter_mut().filter_map(Option::take).chain(self.waiting.drain(..));
        self.finished.extend(left.map(|read| (read.ticket, Err(Errno::ECANCELED.into()))));
    }

    pub fn are_under_way(&self) -> bool {
        !self.waiting.is_empty() || self.posted.iter().any(Option::is_some)
    }

    #[inline]
    pub fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    #[inline]
    pub fn take_finished(&mut self) -> impl Iterator<Item = (Ticket, Result<()>)> {
        self.finished.drain(..)
    }
}
