//! The objects of the provider below that one rxm endpoint owns.

use std::sync::Arc;

use weft_api::{
    Access, Address, Bind, Caps, CompletionQueue, Domain, Endpoint, EndpointOption, Errno,
    EventQueue, Fabric, Info, MemoryKind, MemoryRegion, MrFlags, MrMode, PassiveEndpoint,
    Placement, QueueAttr, Registration, Resource, Result, Segment, Token, WaitObject,
};

use crate::settings;
use crate::wire::{LEAST_FRAME, LEAST_WINDOW, Terms};

/// Receives beyond the window, for frames that only return credits. Each returns at least half a
/// window, or the credit of a last probe, so no more than three can be under way.
const CREDIT_RECEIVES: usize = 3;
/// RMA reads under way on one connection.
const READS: usize = 4;
/// What a buffer has beyond its nominal size, so that headers do not split a message of that size.
const HEADROOM: usize = 64;

/// The sizes of each connection, within the limits of the provider below.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub frame_len: usize,
    pub window: u16,
    pub receives: usize,
    pub sends: usize,
    pub reads: usize,
}

impl Shape {
    fn within(offer: &Info) -> Result<Self> {
        let room = offer.rx.size.saturating_sub(CREDIT_RECEIVES);
        let window = usize::from(settings::WINDOW.get()).min(room);
        let reads = READS.min(offer.tx.size / 2);
        let frame_len = (settings::BUFFER_SIZE.get() + HEADROOM).min(offer.endpoint.max_msg_size);
        if window < LEAST_WINDOW.into() || reads == 0 || frame_len < LEAST_FRAME {
            return Err(Errno::EINVAL.because("the queues or messages below ofi_rxm are too small"));
        }
        let sends = (window / 2 + 2).min(offer.tx.size - reads);
        Ok(Self {
            frame_len,
            window: window as u16,
            receives: window + CREDIT_RECEIVES,
            sends,
            reads,
        })
    }
}

pub struct Lower {
    pub listener: Arc<dyn PassiveEndpoint>,
    pub completions: Arc<dyn CompletionQueue>,
    pub events: Arc<dyn EventQueue>,
    domain: Arc<dyn Domain>,
    pub info: Info,
    pub shape: Shape,
}

impl Lower {
    /// Starts to listen at the offer's address.
    pub fn open(fabric: &Arc<dyn Fabric>, mut info: Info) -> Result<Self> {
        let shape = Shape::within(&info)?;
        (info.tx.size, info.rx.size) = (shape.sends + shape.reads, shape.receives);
        let sleeping = QueueAttr::new(0, WaitObject::FD);
        // SAFETY: the domain serves one transport, whose calls never overlap.
        let domain = unsafe { fabric.clone().domain(&info) }?;
        let completions = domain.clone().completion_queue(&sleeping)?;
        let events = fabric.clone().event_queue(&sleeping)?;
        let listener = fabric.clone().passive_endpoint(&info, Token(0))?;
        if listener.option(EndpointOption::CM_DATA_SIZE).is_ok_and(|len| len < size_of::<Terms>()) {
            return Err(Errno::EINVAL.because("requests below ofi_rxm carry too little data"));
        }
        // Both are asked for now, so that they cannot fail later.
        completions.descriptor().and(events.descriptor())?;
        listener.bind(events.clone())?;
        listener.listen()?;
        // The listener has the port; calls come from any.
        if let Some(mut source) = info.src_addr.as_ref().and_then(Address::to_socket) {
            source.set_port(0);
            info.src_addr = Some(source.into());
        }
        Ok(Self { listener, completions, events, domain, info, shape })
    }

    /// An enabled endpoint, for a call or from a request.
    pub fn endpoint(&self, mut info: Info, token: Token) -> Result<Arc<dyn Endpoint>> {
        (info.tx.size, info.rx.size) = (self.info.tx.size, self.info.rx.size);
        let endpoint = self.domain.clone().endpoint(&info, token)?;
        endpoint.bind(Resource::EventQueue(self.events.clone()), Bind::empty())?;
        endpoint
            .bind(Resource::CompletionQueue(self.completions.clone()), Bind::SEND | Bind::RECV)?;
        endpoint.enable()?;
        Ok(endpoint)
    }

    /// Whether one RMA read can move this memory.
    pub fn can_read(&self, (segment, place): (Segment, Placement)) -> bool {
        self.info.caps.contains(Caps::RMA)
            && segment.len <= self.info.endpoint.max_msg_size
            && (place.kind == MemoryKind::SYSTEM || self.info.caps.contains(Caps::HMEM))
    }

    /// The address that a peer gives for the start of a region.
    pub fn remote_address(&self, segment: Segment) -> u64 {
        if self.info.domain.mr_mode.contains(MrMode::VIRT_ADDR) { segment.base as u64 } else { 0 }
    }

    /// Registers memory for this side's operations, if the provider needs that.
    ///
    /// # Safety
    /// As for [`Domain::register`].
    pub unsafe fn register_local(
        &self,
        memory: (Segment, Placement),
        access: Access,
    ) -> Result<Option<Arc<dyn MemoryRegion>>> {
        let needed =
            self.info.domain.mr_mode.contains(MrMode::LOCAL) || memory.1.kind != MemoryKind::SYSTEM;
        // SAFETY: the caller's promise.
        needed.then(|| unsafe { self.register(memory, access) }).transpose()
    }

    /// # Safety
    /// As for [`Domain::register`].
    pub unsafe fn register(
        &self,
        (segment, Placement { kind, device }): (Segment, Placement),
        access: Access,
    ) -> Result<Arc<dyn MemoryRegion>> {
        let mut key = [0; 8];
        if !self.info.domain.mr_mode.contains(MrMode::PROV_KEY) {
            let len = self.info.domain.mr_key_size.clamp(1, key.len());
            key[..len].copy_from_slice(&weft_auth::challenge()?[..len]);
        }
        let segments = &[segment];
        // Programs send from the same buffers again and again, and registering is slow.
        let request = Registration::new(segments, access)
            .with_key(u64::from_le_bytes(key))
            .with_flags(MrFlags::RETAIN)
            .on_device(kind, device);
        // SAFETY: the caller's promise.
        unsafe { self.domain.clone().register(&request) }
    }
}
