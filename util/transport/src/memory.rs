//! The memory plane: reads and writes that go beside a link's stream, without the peer's processor.
//!
//! It is optional, and may decline or fail any transfer. The engine then takes the stream, where
//! the peer's software gives the true outcome. So a failure here must leave the link as it was.

use std::any::Any;
use std::sync::{Arc, Weak};

use weft_api::{DmaBuf, Placement, Segment};

use crate::{GRANT_LIMIT, LinkId, Ticket};

/// The one range of memory in a region.
#[derive(Clone, Copy, Debug)]
pub struct RegionSegment {
    /// Its addresses.
    pub segment: Segment,
    /// Where it lives.
    pub placement: Placement,
    /// The dma-buf behind it, if the application gave one.
    pub dmabuf: Option<DmaBuf>,
    /// Whether it is only for peers, and lies in a region that stays open for longer, with the same
    /// pages. Then it need not be pinned again.
    pub is_part: bool,
}

/// The engine keeps it for as long as a peer may use a grant. That outlasts the region, until the peer
/// says that it has heard of the closing and has no such transfer under way, or its link ends.
#[derive(Clone, Default)]
pub struct Lease(Arc<()>);

impl Lease {
    /// A reference whose strong count falls to zero when the lease ends.
    pub fn watch(&self) -> Weak<()> {
        Arc::downgrade(&self.0)
    }
}

/// A region, as its [`Network`](crate::Network) has registered it. Once it is dropped no peer
/// reaches the memory through it, not even with a transfer that had begun.
pub trait Registered: Any + Send + Sync {
    /// Whether a transfer from or into the region is faster if it is given this.
    fn serves_local_transfers(&self) -> bool {
        false
    }

    /// A key that tells a peer's transport all that it needs besides a virtual address. It is asked
    /// for only under `FI_MR_PROV_KEY` with `FI_MR_VIRT_ADDR`.
    fn key(&self) -> Option<u64> {
        None
    }

    /// Peers may from now on reach the region by `key`, and call its first byte `base`.
    fn publish(&self, _key: u64, _base: u64) {}

    /// Writes what lets a peer's transport reach the region, and returns its length.
    fn grant(&self, _grant: &mut [u8; GRANT_LIMIT], _lease: &Lease) -> Option<usize> {
        None
    }
}

/// This side's memory in a transfer.
#[derive(Clone, Copy)]
pub struct Local<'a> {
    /// Its addresses. It is not empty.
    pub segment: Segment,
    /// Where it lives.
    pub placement: Placement,
    /// The region that the application's descriptor names, which covers the segment. It may lack
    /// the access that the transfer needs. If it is dropped first, the transfer may fail.
    pub region: Option<&'a dyn Registered>,
}

/// The peer's memory in a transfer. All of it comes from outside, and is untrusted.
#[derive(Clone, Copy, Debug)]
pub enum Remote<'a> {
    /// A part of a region, in the application's words. Nobody has checked them: with a wrong key,
    /// range or right the transfer changes no memory, and is declined or fails.
    Key {
        /// The region's key.
        key: u64,
        /// An offset or a virtual address.
        address: u64,
    },
    /// A part of a region, which the engine has checked against its bounds and rights.
    Region {
        /// What the peer's [`Registered::grant`] wrote.
        grant: &'a [u8],
        /// From the region's first byte.
        offset: u64,
    },
    /// The start of a long message, with what the peer's [`RemoteMemory::offer`] wrote.
    Payload(&'a [u8]),
}

/// One read or write, of the length of its local memory.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    /// Whether it writes to the peer's memory. That of a [`Remote::Payload`] is only read.
    pub writes: bool,
    /// This side.
    pub local: Local<'a>,
    /// The other side.
    pub remote: Remote<'a>,
    /// Whether another transfer or a flush follows at once, so that they may leave as a batch.
    pub more: bool,
}

/// An application's read or write that has yet to choose its [`Path`].
#[derive(Clone, Copy, Debug)]
pub struct Intent {
    /// Whether it is a write.
    pub writes: bool,
    /// Its bytes, of which there is at least one.
    pub len: usize,
    /// Its key, if it has one segment on each side. Any other cannot go [`Path::ByKey`].
    pub key: Option<u64>,
    /// Whether the peer has answered all the accesses that the link has streamed. If not, a direct
    /// one may have to wait for that.
    pub is_quiet: bool,
}

/// How a read or write had best travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// In frames, which the peer's software carries out.
    Stream,
    /// As a [`Remote::Key`].
    ByKey,
    /// As a [`Remote::Region`], for which the engine asks the peer once.
    ByGrant,
}

/// What became of [`RemoteMemory::start`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The transport has no hold on the memory, and the stream is to carry all of the transfer.
    Declined,
    /// Its end will be reported: to [`Sink::fetched`](crate::Sink::fetched) for a payload, and
    /// otherwise to [`Sink::accessed`](crate::Sink::accessed).
    UnderWay,
    /// It has succeeded, and nothing will be reported. A payload never ends in this way.
    Done,
}

/// A [`Transport`](crate::Transport)'s direct transfers. The engine calls it only for open links.
///
/// To serve as one of several rails, it lets no write land once that write's link has been closed
/// or has ended at both ends, and soon ends its own transfers on such a link.
pub trait RemoteMemory {
    /// Chooses how an access travels. It is asked for each one, so it must be quick.
    fn path(&mut self, link: LinkId, intent: Intent) -> Path;

    /// Whether a link's accesses take effect in the order in which they started, except that a
    /// write may overtake a read. Then none succeeds that started between the start of one that
    /// fails and the report of that failure. If not, the engine waits wherever order matters.
    fn keeps_order(&mut self, link: LinkId) -> bool;

    /// Starts a transfer, or queues it: there is no limit but the engine's. A write ends only once
    /// the peer's memory has it. An access that fails only because another did gets `ECANCELED`.
    ///
    /// The tickets of accesses are counted for each link, and apart from those of payloads.
    ///
    /// # Safety
    /// The local memory stays valid for the transfer until its end is reported, or its link's, or
    /// until the transport is dropped.
    unsafe fn start(&mut self, link: LinkId, ticket: Ticket, transfer: Transfer<'_>) -> Start;

    /// The same for a write whose landing the peer's transport is to report, with `data`, in no
    /// order with the link's bytes. If it is declined, the engine starts it without.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[doc(hidden)]
    unsafe fn start_with_data(
        &mut self,
        _link: LinkId,
        _ticket: Ticket,
        _write: Transfer<'_>,
        _data: u32,
    ) -> Start {
        Start::Declined
    }

    /// Carries out a short access within this call, if it can, which spares the engine a request.
    /// It is tried before [`start`](Self::start), for a [`Path::ByKey`] on a link with nothing under way.
    ///
    /// # Safety
    /// The local memory is valid for the transfer during the call.
    unsafe fn finish_at_once(&mut self, _link: LinkId, _transfer: Transfer<'_>) -> bool {
        false
    }

    /// [`Transport::expose`](crate::Transport::expose), for a payload that may be registered. The
    /// engine calls this instead, and [`start`](Self::start) instead of `fetch`.
    ///
    /// # Safety
    /// As for `expose`.
    unsafe fn offer(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        payload: Local<'_>,
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize>;
}
