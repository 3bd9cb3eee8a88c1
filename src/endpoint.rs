//! An endpoint, its peers and its messages.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use weft_api::{AddressVector, AvFlags, Completion, Flags, PeerId};

use crate::driver::{Driver, SlotId, State, Work};
use crate::operation::Finish;
use crate::raw::Parts;
use crate::{
    Address, Buffer, Caps, EndpointType, Envelope, Errno, Info, Local, Operation, Peer, Result,
    Shared,
};

/// A message that has arrived.
#[derive(Debug)]
#[non_exhaustive]
pub struct Received {
    /// The receive's buffer, with the message as its contents.
    pub buffer: Buffer,
    /// The sender, if the endpoint has [`Caps::SOURCE`] and knows it as a peer.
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
        self.driver.share();
        self.at_level()
    }
}

impl<T> Endpoint<T> {
    /// Unless `T` is `Local`, the caller shares the driver before two threads can reach it.
    pub(crate) fn new(state: State) -> Self {
        let info = Box::new(state.parts.info.clone());
        let driver = Arc::new(Driver::new(state));
        Self { closer: Closer(Arc::clone(&driver)), driver, info, level: PhantomData }
    }

    pub(crate) fn at_level<U>(self) -> Endpoint<U> {
        Endpoint { driver: self.driver, info: self.info, closer: self.closer, level: PhantomData }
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
        self.admit(|addresses| addresses.insert(address, AvFlags::empty()))
    }

    /// Makes a peer of the endpoint that was opened with [`Query::local`](crate::Query::local) at
    /// this host and port. Looking up a name may block.
    pub fn resolve(&self, host: &str, port: u16) -> Result<Peer> {
        let (node, service) = (host.trim(), port.to_string());
        self.admit(|addresses| {
            addresses.insert_service(Some(node), Some(&service), AvFlags::empty())
        })
    }

    fn admit(
        &self,
        insert: impl FnOnce(&dyn AddressVector) -> weft_api::Result<PeerId>,
    ) -> Result<Peer> {
        Ok(self.driver.with(|state| {
            let addresses = addresses(&state.parts)?;
            let id = insert(addresses)?;
            match state.peers.handle(id) {
                // The vector counts insertions, but one removal must be enough.
                Some(known) => addresses.remove(id).map(|()| known),
                None => state.peers.admit(id),
            }
        })?)
    }

    /// Forgets a peer. This fails while an operation that names it is in flight.
    pub fn remove(&self, peer: Peer) -> Result<()> {
        Ok(self.driver.with(|state| {
            let id = state.peers.id(peer)?;
            let is_member = state.groups.values().any(|group| group.members.contains(&id));
            if is_member || state.is_in_use(id, false) {
                return Err(Errno::EBUSY.because("an operation or a group still names the peer"));
            }
            addresses(&state.parts)?.remove(id).map(|()| state.peers.forget(peer))
        })?)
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
    /// for. This is the fastest way to send, but a failure after the call is not reported.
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
        let from = from.into();
        let work =
            Work::Recv { tag: from.tag, ignore: from.ignore, flags: from.flags & Flags::TAGGED };
        Operation::start(
            self,
            #[inline(always)]
            |state: &mut State| {
                let target = match from.peer {
                    Peer::ANY => Ok(PeerId::ANY),
                    peer if self.info.endpoint.kind == EndpointType::MSG => state.peers.id(peer),
                    peer => state.require(Caps::DIRECTED_RECV).and_then(|()| state.peers.id(peer)),
                };
                // SAFETY: a receive names only the buffer's capacity.
                unsafe { state.start(from.family(), target, work, buffer) }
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

fn addresses(parts: &Parts) -> weft_api::Result<&dyn AddressVector> {
    let connected = || Errno::EOPNOTSUPP.because("a connection has exactly one peer");
    parts.addresses.as_deref().ok_or_else(connected)
}

impl Finish for Received {
    #[inline(always)]
    fn finish(state: &mut State, id: SlotId, completion: Completion) -> Self {
        let Completion { flags, len, tag, data, .. } = completion;
        let source = state.slots[id].source;
        let mut buffer = state.slots.release(id);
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
