//! The objects of the provider below that one rxm endpoint owns. They never change once it is open.

use std::sync::Arc;

use weft_api::{
    Address, EndpointOption, Errno, EventQueue, Fabric, Info, MrMode, PassiveEndpoint, Protocol,
    QueueAttr, Result, Token, WaitObject,
};
use weft_lower::{Bindings, Layout, LowerDomain, LowerEndpoint, LowerQueue};
use weft_transport::LinkId;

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
pub struct Limits {
    /// How many frames a peer may send before it gets credits back.
    pub window: u16,
    pub slots: Layout,
    /// Whether each send's completion is the peer's acknowledgement, as on InfiniBand and RoCE.
    pub sent_is_acknowledged: bool,
}

impl Limits {
    fn within(offer: &Info) -> Result<Self> {
        let room = offer.rx.size.saturating_sub(CREDIT_RECEIVES);
        let window = usize::from(settings::WINDOW.get()).min(room);
        let reads = READS.min(offer.tx.size / 2);
        let capacity = (settings::BUFFER_SIZE.get() + HEADROOM).min(offer.endpoint.max_msg_size);
        if window < LEAST_WINDOW.into() || reads == 0 || capacity < LEAST_FRAME {
            return Err(Errno::EINVAL.because("the queues or messages below ofi_rxm are too small"));
        }
        let sends = (window / 2 + 2).min(offer.tx.size - reads);
        let slots = Layout { receives: window + CREDIT_RECEIVES, sends, reads, capacity };
        let sent_is_acknowledged = offer.endpoint.protocol == Protocol::RDMA_CM_IB_RC;
        Ok(Self { window: window as u16, slots, sent_is_acknowledged })
    }
}

pub struct Lower {
    listener: Arc<dyn PassiveEndpoint>,
    completions: LowerQueue,
    events: Arc<dyn EventQueue>,
    domain: LowerDomain,
    limits: Limits,
}

impl Lower {
    /// Starts to listen at the offer's address.
    pub fn open(fabric: &Arc<dyn Fabric>, mut info: Info) -> Result<Self> {
        // A region would hold a closed connection open, while reads' buffers are given back.
        if info.domain.mr_mode.contains(MrMode::ENDPOINT) {
            return Err(Errno::EINVAL.because("the provider below ofi_rxm needs FI_MR_ENDPOINT"));
        }
        let limits = Limits::within(&info)?;
        let Layout { receives, sends, reads, .. } = limits.slots;
        (info.tx.size, info.rx.size) = (sends + reads, receives);
        // SAFETY: the domain serves one transport, whose calls never overlap.
        let domain = unsafe { LowerDomain::open(fabric.clone(), info) }?;
        let completions = domain.queue(0)?;
        let events = fabric.clone().event_queue(&QueueAttr::new(0, WaitObject::FD))?;
        let listener = fabric.clone().passive_endpoint(domain.info(), Token(0))?;
        if listener.option(EndpointOption::CM_DATA_SIZE).is_ok_and(|len| len < size_of::<Terms>()) {
            return Err(Errno::EINVAL.because("requests below ofi_rxm carry too little data"));
        }
        // Both descriptors are asked for now, so that asking cannot fail later.
        completions.descriptor().and(events.descriptor())?;
        listener.bind(events.clone())?;
        listener.listen()?;
        Ok(Self { listener, completions, events, domain, limits })
    }

    pub fn listener(&self) -> &dyn PassiveEndpoint {
        &*self.listener
    }

    /// The one queue of all connections.
    #[inline]
    pub fn completions(&self) -> &LowerQueue {
        &self.completions
    }

    pub fn events(&self) -> &dyn EventQueue {
        &*self.events
    }

    pub fn domain(&self) -> &LowerDomain {
        &self.domain
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// What describes an endpoint that is to call this peer.
    pub fn info_for_call(&self, peer: &Address) -> Info {
        let mut info = self.domain.info().clone();
        info.dest_addr = Some(peer.clone());
        // The listener has our port, so a call takes any other.
        if let Some(mut source) = info.src_addr.as_ref().and_then(Address::to_socket) {
            source.set_port(0);
            info.src_addr = Some(source.into());
        }
        info
    }

    /// An enabled endpoint, for a call or from a request. Its completions name `link`, and its
    /// events `token`.
    pub fn endpoint(&self, mut info: Info, link: LinkId, token: Token) -> Result<LowerEndpoint> {
        let ours = self.domain.info();
        (info.tx.size, info.rx.size) = (ours.tx.size, ours.rx.size);
        let bindings = Bindings {
            addresses: None,
            events: Some(&self.events),
            transmits: &self.completions,
            receives: Some(&self.completions),
        };
        let endpoint = self.domain.endpoint(&info, token, bindings)?;
        endpoint.with_slots(&self.domain, self.limits.slots, link.0)
    }
}
