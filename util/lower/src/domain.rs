//! A domain of the provider below: it opens endpoints and registers memory as that provider asks.

use std::sync::Arc;

use rustix::rand::{GetRandomFlags, getrandom};
use weft_api::{
    Access, AddressVector, AvAttr, Bind, Descriptor, Domain, Errno, EventQueue, Fabric, Info,
    MemoryKind, MemoryRegion, Mode, MrFlags, MrMode, Placement, QueueAttr, Registration,
    RemoteSegment, Resource, Result, Segment, Threading, Token, WaitObject,
};

use crate::{BareEndpoint, LowerQueue};

/// What an endpoint is bound to.
#[derive(Clone, Copy)]
pub struct Bindings<'a> {
    /// The address vector of an unconnected endpoint.
    pub addresses: Option<&'a Arc<dyn AddressVector>>,
    /// The event queue of a connected one.
    pub events: Option<&'a Arc<dyn EventQueue>>,
    /// Where sends and reads complete.
    pub transmits: &'a LowerQueue,
    /// Where receives complete, if it posts any.
    pub receives: Option<&'a LowerQueue>,
}

/// A domain, and the offer that it was opened from.
pub struct LowerDomain {
    domain: Arc<dyn Domain>,
    info: Info,
}

impl LowerDomain {
    /// Opens the domain of an offer.
    ///
    /// # Safety
    /// Calls on it and on what is opened from it never overlap, as those on a transport do not.
    pub unsafe fn open(fabric: Arc<dyn Fabric>, info: Info) -> Result<Self> {
        let mut lower = info.clone();
        lower.domain.is_lower = true;
        // SAFETY: the caller's promise satisfies every threading level.
        Ok(Self { domain: unsafe { fabric.domain(&lower) }?, info })
    }

    /// Opens a domain for all the transports of a network, and for its [`Registrar`]. The offer
    /// must have `FI_THREAD_SAFE`.
    ///
    /// [`Registrar`]: crate::Registrar
    pub fn shared(fabric: Arc<dyn Fabric>, info: Info) -> Result<Arc<Self>> {
        if info.domain.threading != Threading::SAFE {
            return Err(Errno::EINVAL.because("the provider below lacks FI_THREAD_SAFE"));
        }
        // SAFETY: calls may overlap at that level.
        unsafe { Self::open(fabric, info) }.map(Arc::new)
    }

    /// The offer.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// Opens a completion queue that can be slept on. A size of zero is the provider's default.
    pub fn queue(&self, size: usize) -> Result<LowerQueue> {
        let queue = self.domain.clone().completion_queue(&QueueAttr::new(size, WaitObject::FD));
        queue.map(LowerQueue::new).map_err(|error| error.during("opening a queue with FI_WAIT_FD"))
    }

    /// Opens an address vector.
    pub fn address_vector(&self, attr: &AvAttr) -> Result<Arc<dyn AddressVector>> {
        self.domain.clone().address_vector(attr)
    }

    /// Opens, binds and enables an endpoint.
    pub fn endpoint(&self, info: &Info, token: Token, to: Bindings<'_>) -> Result<BareEndpoint> {
        self.endpoint_sharing(info, token, to, None)
    }

    /// Opens a shared receive context with room for `size` receives, or as many as it can have.
    pub fn shared_receives(&self, size: usize) -> Result<BareEndpoint> {
        let mut attr = self.info.rx.clone();
        (attr.size, attr.iov_limit) = (size, 1);
        self.domain.clone().shared_rx(&attr).map(BareEndpoint::new)
    }

    /// [`endpoint`](Self::endpoint), for one that may take its receives from a shared context.
    pub fn endpoint_sharing(
        &self,
        info: &Info,
        token: Token,
        to: Bindings<'_>,
        shared: Option<&BareEndpoint>,
    ) -> Result<BareEndpoint> {
        let endpoint = self.domain.clone().endpoint(info, token)?;
        shared.map(|shared| endpoint.bind(shared.resource(), Bind::empty())).transpose()?;
        if let Some(addresses) = to.addresses {
            endpoint.bind(Resource::AddressVector(addresses.clone()), Bind::empty())?;
        }
        if to.receives.is_some_and(|queue| std::ptr::eq(queue, to.transmits)) {
            endpoint.bind(to.transmits.resource(), Bind::SEND | Bind::RECV)?;
        } else {
            endpoint.bind(to.transmits.resource(), Bind::SEND)?;
            to.receives.map(|queue| endpoint.bind(queue.resource(), Bind::RECV)).transpose()?;
        }
        if let Some(events) = to.events {
            endpoint.bind(Resource::EventQueue(events.clone()), Bind::empty())?;
        }
        endpoint.enable()?;
        Ok(BareEndpoint::new(endpoint))
    }

    /// The bytes that the provider claims at the start of every message buffer.
    pub fn prefix(&self) -> usize {
        let info = &self.info;
        if info.mode.contains(Mode::MSG_PREFIX) { info.endpoint.msg_prefix_size } else { 0 }
    }

    /// Whether the buffers of this side's operations must be registered.
    pub fn needs_registration(&self) -> bool {
        self.info.domain.mr_mode.contains(MrMode::LOCAL) || self.info.mode.contains(Mode::LOCAL_MR)
    }

    /// The address that a peer gives for the start of a region over this segment.
    pub fn remote_address(&self, segment: Segment) -> u64 {
        if self.info.domain.mr_mode.contains(MrMode::VIRT_ADDR) { segment.base as u64 } else { 0 }
    }

    /// Registers memory for this side's operations, if the provider needs that.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    pub unsafe fn register_local(
        &self,
        memory: (Segment, Placement),
        access: Access,
    ) -> Result<Option<Arc<dyn MemoryRegion>>> {
        let needed = self.needs_registration() || memory.1.kind != MemoryKind::SYSTEM;
        // SAFETY: the caller's promise.
        needed.then(|| unsafe { self.register(memory, access) }).transpose()
    }

    /// Registers memory through the provider's cache, where remote access may outlast the region.
    ///
    /// # Safety
    /// The memory stays valid for the access until the region is dropped.
    pub unsafe fn register(
        &self,
        (segment, Placement { kind, device }): (Segment, Placement),
        access: Access,
    ) -> Result<Arc<dyn MemoryRegion>> {
        let segments = &[segment];
        let request = Registration::new(segments, access).on_device(kind, device);
        // SAFETY: the caller's promise.
        unsafe { self.register_as(request.with_flags(MrFlags::RETAIN)) }
    }

    /// Where the key is ours to choose it is random, so that no peer guesses it.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    pub(crate) unsafe fn register_as(
        &self,
        request: Registration<'_>,
    ) -> Result<Arc<dyn MemoryRegion>> {
        let mut key = [0; 8];
        if !self.info.domain.mr_mode.contains(MrMode::PROV_KEY) {
            let len = self.info.domain.mr_key_size.clamp(1, key.len());
            rustix::io::retry_on_intr(|| getrandom(&mut key[..len], GetRandomFlags::empty()))?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.domain.clone().register(&request.with_key(u64::from_le_bytes(key))) }
    }

    /// # Safety
    /// As for [`Domain::read_own`].
    pub(crate) unsafe fn read_own(
        &self,
        into: (Segment, Descriptor),
        from: RemoteSegment,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        weft_api::stack::switched(|| unsafe { self.domain.read_own(into, from) })
    }

    pub(crate) fn has_windows(&self) -> bool {
        self.domain.has_windows()
    }
}
