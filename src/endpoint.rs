//! An endpoint, and every call that it offers.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use weft_api::{Access, AtomicClass, AvFlags, CollectiveOp, Completion, Flags, PeerId, Threading};

use crate::collective::{self, Call};
use crate::directory::{Directory, Removal};
use crate::driver::{Driver, SlotId, State, Wish, Work};
use crate::operation::Finish;
use crate::raw::Parts;
use crate::{
    Address, AtomicOp, Batch, Buffer, Caps, Element, EndpointType, Envelope, Errno, Group, Handle,
    Info, Key, Local, Messages, Operation, Outcome, Peer, Region, Result, Shared, rma,
};

/// A message that has arrived.
#[derive(Debug)]
#[non_exhaustive]
pub struct Received {
    /// The receive's buffer, with the message as its contents.
    pub buffer: Buffer,
    /// The sender, if the endpoint has [`Caps::SOURCE`] and knows it as a peer. [`Messages`] needs neither.
    pub source: Option<Peer>,
    /// The message's tag, or zero if it has none.
    pub tag: u64,
    /// What the sender gave to [`Envelope::with_data`].
    pub data: Option<u64>,
}

/// One end of any number of conversations. `T` is its threading level, [`Local`] or [`Shared`].
///
/// Open one with [`Query::open`](crate::Query::open). Calls that start an operation never block and
/// never fail: what the provider has no room for waits its turn, and errors come with the outcome.
///
/// Dropping it ends all operations and closes all regions, so first wait for what must arrive.
pub struct Endpoint<T = Local> {
    pub(crate) driver: Arc<Driver>,
    info: Box<Info>,
    directory: Arc<Directory>,
    closer: Closer,
    level: PhantomData<T>,
}

/// Regions and the reactor also hold the driver, but the endpoint closes with its own handle.
struct Closer(Arc<Driver>);

impl Drop for Closer {
    fn drop(&mut self) {
        if let Some(state) = self.0.take() {
            state.close();
        }
    }
}

impl Endpoint<Local> {
    /// Lets any threads use the endpoint at once, for the price of a lock in each call.
    pub fn into_shared(self) -> Endpoint<Shared> {
        self.driver.start_locking();
        self.at_level()
    }
}

impl<T> Endpoint<T> {
    /// Unless `T` is `Local`, the caller has the driver start locking before two threads can reach it.
    pub(crate) fn new(state: State) -> Self {
        let (info, directory) =
            (Box::new(state.parts.info.clone()), Arc::clone(&state.peers.directory));
        let driver = Arc::new(Driver::new(state));
        if info.domain.threading == Threading::SAFE {
            // The other endpoints of its domain enter it to remove a peer.
            driver.start_locking();
        }
        directory.join(&driver);
        Self { closer: Closer(Arc::clone(&driver)), driver, info, directory, level: PhantomData }
    }

    pub(crate) fn at_level<U>(self) -> Endpoint<U> {
        let Self { driver, info, directory, closer, .. } = self;
        Endpoint { driver, info, directory, closer, level: PhantomData }
    }

    /// Makes it one that tasks can clone, and whose operations they can spawn.
    pub fn into_handle(self) -> Handle {
        self.driver.start_locking();
        Handle::new(self.at_level())
    }

    /// Its provider, capabilities and limits.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// The address at which peers reach it. Pass its bytes to them by any means.
    pub fn address(&self) -> Result<Address> {
        Ok(self.driver.with(|state| state.parts.endpoint.address())?)
    }

    /// Makes a peer of the endpoint at `address`. Nothing is sent until the first operation.
    pub fn insert(&self, address: &[u8]) -> Result<Peer> {
        Ok(self.directory.insert(&self.driver, |all| all.insert(address, AvFlags::empty()))?)
    }

    /// Makes a peer of the endpoint that was opened with [`Query::local`](crate::Query::local) at
    /// this host and port. Looking up a name may block.
    pub fn resolve(&self, host: &str, port: u16) -> Result<Peer> {
        let (node, service) = (host.trim(), port.to_string());
        Ok(self.directory.insert(&self.driver, |all| {
            all.insert_service(Some(node), Some(&service), AvFlags::empty())
        })?)
    }

    /// Forgets a peer. This fails while an operation that names it is in flight.
    pub fn remove(&self, peer: Peer) -> Result<()> {
        Ok(self.directory.remove(&self.driver, peer, Removal::IfUnused)?)
    }

    /// Forgets a peer without waiting for it, so it may be frozen. By the time this returns, its
    /// operations on all endpoints of the domain have ended, most with [`Errno::ECONNABORTED`],
    /// and what has yet to leave for it is discarded. It may call again, as a new peer.
    ///
    /// This fails for a member of a group. A vendor's provider may be unable to stop an operation.
    pub fn evict(&self, peer: Peer) -> Result<()> {
        Ok(self.directory.remove(&self.driver, peer, Removal::Eviction)?)
    }

    /// Sends the buffer's contents. The outcome is the buffer, free to use again.
    #[inline(always)]
    pub fn send(
        &self,
        to: impl Into<Envelope>,
        buffer: impl Into<Buffer>,
    ) -> Operation<'_, Buffer, T> {
        let (to, buffer) = (to.into(), buffer.into());
        let work = Work::Send { tag: to.tag, data: to.data, flags: to.flags };
        Operation::start(
            self,
            #[inline(always)]
            |state: &mut State| {
                let target = state.peers.id(to.peer);
                // SAFETY: a send names only the buffer's contents.
                unsafe { state.start(to.family(), target, work, buffer) }
            },
        )
    }

    /// Sends a copy of a message of up to `info().tx.inject_size` bytes, with no operation to wait
    /// for. This is the fastest way to send. If a link loses the message on its way to a living
    /// peer, a later operation to that peer fails; if the peer is gone, there is only a warning.
    ///
    /// [`Errno::EAGAIN`] says that there is no room just now: try again, or [`send`](Self::send).
    #[inline(always)]
    pub fn inject(&self, to: impl Into<Envelope>, message: &[u8]) -> Result<()> {
        let (to, limit) = (to.into(), self.info.tx.inject_size);
        if message.len() > limit {
            return Err(too_long_to_inject(message.len(), limit));
        }
        Ok(self.driver.with(
            #[inline(always)]
            |state| state.inject(&to, message),
        )?)
    }

    /// Receives the next matching message into the buffer's capacity. Naming a sender other than
    /// [`Peer::ANY`] needs [`Caps::DIRECTED_RECV`].
    #[inline(always)]
    pub fn recv(&self, from: impl Into<Envelope>, buffer: Buffer) -> Operation<'_, Received, T> {
        self.receive(from.into(), buffer, false)
    }

    /// Keeps receives posted for the matching messages, and tells who sent each.
    ///
    /// `first` is the first of its buffers. Up to 15 more have the same capacity, and come from the
    /// same pool while that has room.
    pub fn messages(&self, from: impl Into<Envelope>, first: Buffer) -> Messages<'_, T> {
        Messages::open(self, from.into(), first)
    }

    #[inline(always)]
    pub(crate) fn receive<R: Outcome>(
        &self,
        from: Envelope,
        buffer: Buffer,
        is_streamed: bool,
    ) -> Operation<'_, R, T> {
        let is_tagged = from.flags.contains(Flags::TAGGED);
        let wish = Wish { tag: from.tag, ignore: from.ignore, is_tagged, is_streamed };
        Operation::start(
            self,
            #[inline(always)]
            |state: &mut State| {
                let target = match from.peer {
                    Peer::ANY => Ok(PeerId::ANY),
                    peer if self.info.endpoint.kind == EndpointType::MSG => {
                        state.peers.id(peer).map(|_| PeerId::ANY)
                    }
                    peer => state.require(Caps::DIRECTED_RECV).and_then(|()| state.peers.id(peer)),
                };
                state.start_receive(from.family(), target, wish, buffer)
            },
        )
    }

    /// Drives the endpoint once without blocking. Under [`Progress::MANUAL`](crate::Progress::MANUAL)
    /// an endpoint serves its peers only during this call, or while an operation is waited for.
    pub fn progress(&self) {
        self.driver.with(State::advance);
    }

    /// The provider's own objects, for use with [`raw`](crate::raw). Regions close. Operations
    /// that were dropped unfinished leak their buffers, and may still appear in the queue.
    ///
    /// # Safety
    /// Calls on the parts, and dropping them, must never overlap: the domain is `FI_THREAD_DOMAIN`.
    pub unsafe fn into_raw(self) -> Parts {
        self.driver.take().expect("only its handle closes an endpoint").into_parts()
    }
}

impl<T> Endpoint<T> {
    /// Makes `len` zero bytes that peers may read, write and update with the region's key.
    /// Needs [`Caps::RMA`] or [`Caps::ATOMIC`].
    pub fn expose(&self, len: usize) -> Result<Region<T>> {
        Region::open(self, len, Access::REMOTE_READ | Access::REMOTE_WRITE)
    }

    /// As [`expose`](Self::expose), but peers may only read.
    pub fn expose_read_only(&self, len: usize) -> Result<Region<T>> {
        Region::open(self, len, Access::REMOTE_READ)
    }
}

/// Reads and writes need [`Caps::RMA`], and the rest [`Caps::ATOMIC`].
impl<T> Endpoint<T> {
    /// Fills the buffer's length from a peer's region.
    #[inline]
    pub fn read(&self, peer: Peer, from: Key, buffer: Buffer) -> Operation<'_, Buffer, T> {
        rma::transfer(self, peer, from, buffer, Work::Read)
    }

    /// Copies the buffer's contents to a peer's region. When it ends, they are visible there.
    #[inline]
    pub fn write(
        &self,
        peer: Peer,
        to: Key,
        buffer: impl Into<Buffer>,
    ) -> Operation<'_, Buffer, T> {
        rma::transfer(self, peer, to, buffer.into(), Work::Write)
    }

    /// Starts a batch's reads and writes of a peer's memory. It ends once all have, with the first
    /// error; its buffers are then in [`Error::into_buffers`](crate::Error::into_buffers).
    pub fn submit(&self, peer: Peer, batch: Batch) -> Operation<'_, Batch, T> {
        Operation::start(self, |state| state.start_batch(peer, batch))
    }

    /// Combines a number in a peer's region with `operand`.
    pub fn update<N: Element>(
        &self,
        peer: Peer,
        at: Key,
        op: AtomicOp,
        operand: N,
    ) -> Operation<'_, (), T> {
        rma::atomic(self, peer, at, (AtomicClass::Base, op), [operand, N::default()])
    }

    /// As [`update`](Self::update), and the outcome is the number as it was before.
    /// [`AtomicOp::READ`] leaves it unchanged, and [`AtomicOp::WRITE`] swaps it.
    pub fn fetch_update<N: Element>(
        &self,
        peer: Peer,
        at: Key,
        op: AtomicOp,
        operand: N,
    ) -> Operation<'_, N, T> {
        rma::atomic(self, peer, at, (AtomicClass::Fetch, op), [operand, N::default()])
    }

    /// Replaces a number in a peer's region with `new` if it equals `expected`. The outcome is the
    /// number as it was before.
    pub fn compare_swap<N: Element>(
        &self,
        peer: Peer,
        at: Key,
        expected: N,
        new: N,
    ) -> Operation<'_, N, T> {
        rma::atomic(self, peer, at, (AtomicClass::Compare, AtomicOp::CSWAP), [new, expected])
    }
}

/// Collectives need [`Caps::COLLECTIVE`]. Every member starts the same operations in the same
/// order, with inputs of the same length; a `root` is a member's rank.
impl<T> Endpoint<T> {
    /// Forms a group. Each member lists all members, itself included, in the same order.
    pub fn join(&self, members: &[Peer]) -> Operation<'_, Group, T> {
        Operation::start(self, |state| collective::join(state, members))
    }

    /// Leaves a group. This fails while one of its operations is in flight.
    pub fn leave(&self, group: Group) -> Result<()> {
        Ok(self.driver.with(|state| collective::leave(state, group))?)
    }

    /// Ends once every member has started it.
    pub fn barrier(&self, group: Group) -> Operation<'_, (), T> {
        Call::new(CollectiveOp::BARRIER, group).start::<u8, _, _>(self, &[])
    }

    /// Gives every member the root's `data`. Of the others' `data` only the length counts.
    pub fn broadcast<N: Element>(
        &self,
        group: Group,
        root: usize,
        data: &[N],
    ) -> Operation<'_, Vec<N>, T> {
        Call::new(CollectiveOp::BROADCAST, group).at(root).start(self, data)
    }

    /// Combines the members' `data` element by element, and gives every member the result.
    pub fn allreduce<N: Element>(
        &self,
        group: Group,
        op: AtomicOp,
        data: &[N],
    ) -> Operation<'_, Vec<N>, T> {
        Call::new(CollectiveOp::ALLREDUCE, group).by(op).start(self, data)
    }

    /// As [`allreduce`](Self::allreduce), but the outcome is empty except at the root.
    pub fn reduce<N: Element>(
        &self,
        group: Group,
        root: usize,
        op: AtomicOp,
        data: &[N],
    ) -> Operation<'_, Vec<N>, T> {
        Call::new(CollectiveOp::REDUCE, group).at(root).by(op).start(self, data)
    }

    /// As [`allreduce`](Self::allreduce), but each member gets only its equal share of the result.
    pub fn reduce_scatter<N: Element>(
        &self,
        group: Group,
        op: AtomicOp,
        data: &[N],
    ) -> Operation<'_, Vec<N>, T> {
        Call::new(CollectiveOp::REDUCE_SCATTER, group).by(op).start(self, data)
    }

    /// Gives every member all members' `data`, in order of rank.
    pub fn allgather<N: Element>(&self, group: Group, data: &[N]) -> Operation<'_, Vec<N>, T> {
        Call::new(CollectiveOp::ALLGATHER, group).start(self, data)
    }

    /// As [`allgather`](Self::allgather), but the outcome is empty except at the root.
    pub fn gather<N: Element>(
        &self,
        group: Group,
        root: usize,
        data: &[N],
    ) -> Operation<'_, Vec<N>, T> {
        Call::new(CollectiveOp::GATHER, group).at(root).start(self, data)
    }

    /// Gives each member its equal share of the root's `data`. Of the others' `data` only the
    /// length counts.
    pub fn scatter<N: Element>(
        &self,
        group: Group,
        root: usize,
        data: &[N],
    ) -> Operation<'_, Vec<N>, T> {
        Call::new(CollectiveOp::SCATTER, group).at(root).start(self, data)
    }

    /// Gives each member its equal share of every member's `data`, in order of rank.
    pub fn alltoall<N: Element>(&self, group: Group, data: &[N]) -> Operation<'_, Vec<N>, T> {
        Call::new(CollectiveOp::ALLTOALL, group).start(self, data)
    }
}

impl Finish for Received {
    #[inline(always)]
    fn finish(state: &mut State, id: SlotId, completion: Completion) -> Self {
        let Completion { flags, len, tag, data, .. } = completion;
        let source = state.operations[id].source;
        let mut buffer = state.operations.release(id);
        buffer.set_received(len);
        Self {
            buffer,
            source: state.peers.handle(source),
            tag: if flags.contains(Flags::TAGGED) { tag } else { 0 },
            data: flags.contains(Flags::REMOTE_CQ_DATA).then_some(data),
        }
    }
}

#[cold]
fn too_long_to_inject(len: usize, limit: usize) -> crate::Error {
    Errno::EMSGSIZE.because(format!("{len} bytes exceed the inject size of {limit}")).into()
}

impl<T> fmt::Debug for Endpoint<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("provider", &self.info.fabric.prov_name)
            .field("domain", &self.info.domain.name)
            .finish_non_exhaustive()
    }
}
