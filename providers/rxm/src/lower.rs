//! The objects of the provider below that a domain and an endpoint own. They never change once open.

use std::sync::Arc;

use weft_api::{
    Address, EndpointOption, Errno, EventQueue, Fabric, Info, MrMode, Order, PassiveEndpoint,
    Protocol, QueueAttr, Result, SHARED_CONTEXT, Token, WaitObject,
};
use weft_lower::{BareEndpoint, Bindings, LowerDomain, LowerQueue, Pipeline, Registrar};

use crate::settings;
use crate::wire::{Hello, LEAST_FRAME, LEAST_WINDOW};

/// Receives beyond the window, for frames that only return credits. Each returns at least half a
/// window, or the credit of a last probe, so no more than three can be under way.
pub const CREDIT_RECEIVES: usize = 3;
/// Reads and writes under way on an RMA connection. A device's queue has a power of two of entries,
/// and verbs keeps one.
const TRANSFERS: usize = 63;
/// What a buffer has beyond its nominal size, so that headers do not split a message of that size.
const HEADROOM: usize = 64;

/// Whether a connection's reads and writes keep order, and none succeeds after one has failed.
pub fn keeps_order(offer: &Info) -> bool {
    let (endpoint, longest) = (&offer.endpoint, offer.endpoint.max_msg_size);
    matches!(endpoint.protocol, Protocol::RDMA_CM_IB_RC | Protocol::IWARP)
        && offer.tx.msg_order.contains(Order::RAR | Order::RAW | Order::WAW)
        && endpoint.max_order_raw_size.min(endpoint.max_order_waw_size) >= longest
}

/// The sizes of each connection, within the limits of the provider below.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many frames a peer may send before it gets credits back, at most.
    pub window: u16,
    /// The bytes in a frame.
    pub capacity: usize,
    /// How many frames a connection may be sending.
    pub sends: usize,
    pub transfers: Pipeline,
    /// Whether it is InfiniBand or RoCE. There a send waits for a receive, and its completion is the
    /// peer's acknowledgement.
    pub is_infiniband: bool,
    /// Whether it is iWARP, which does not say why a connection has ended.
    pub is_iwarp: bool,
    /// Whether buffers are pinned, and so cost memory even while they are empty.
    pub pins: bool,
}

impl Limits {
    fn within(offer: &Info) -> Result<Self> {
        let room = offer.rx.size.saturating_sub(CREDIT_RECEIVES);
        let window = usize::from(settings::WINDOW.get()).min(room);
        let capacity = (settings::BUFFER_SIZE.get() + HEADROOM).min(offer.endpoint.max_msg_size);
        if window < LEAST_WINDOW.into() || offer.tx.size < 2 || capacity < LEAST_FRAME {
            return Err(Errno::EINVAL.because("the queues or messages below ofi_rxm are too small"));
        }
        let depth = TRANSFERS.min(offer.tx.size);
        Ok(Self {
            window: window as u16,
            capacity,
            sends: (window / 2 + 2).min(offer.tx.size),
            transfers: Pipeline { depth, piece: usize::MAX, is_ordered: keeps_order(offer) },
            is_infiniband: offer.endpoint.protocol == Protocol::RDMA_CM_IB_RC,
            is_iwarp: offer.endpoint.protocol == Protocol::IWARP,
            pins: offer.domain.mr_mode.contains(MrMode::LOCAL | MrMode::ALLOCATED),
        })
    }
}

/// The work queues of a connection.
#[derive(Clone, Copy)]
pub struct Queues<'a> {
    pub transmits: usize,
    pub receives: usize,
    /// Where it takes its receives from instead.
    pub shared: Option<&'a BareEndpoint>,
}

/// What a domain's endpoints share, so that one registration serves them all.
pub struct Shared {
    fabric: Arc<dyn Fabric>,
    domain: Arc<LowerDomain>,
    /// `None` if the provider below has no RMA.
    pub registrar: Option<Arc<Registrar>>,
}

impl Shared {
    /// Opens the domain of an offer, for the domain `upper`.
    pub fn open(fabric: Arc<dyn Fabric>, offer: Info, upper: &Info) -> Result<Self> {
        // Connections share their buffers, and so one region.
        if offer.domain.mr_mode.contains(MrMode::ENDPOINT) {
            return Err(Errno::EINVAL.because("the provider below ofi_rxm needs FI_MR_ENDPOINT"));
        }
        let domain = LowerDomain::shared(fabric.clone(), offer)?;
        Ok(Self { fabric, registrar: Registrar::new(domain.clone(), upper), domain })
    }
}

pub struct Lower {
    listener: Arc<dyn PassiveEndpoint>,
    completions: LowerQueue,
    events: Arc<dyn EventQueue>,
    domain: Arc<LowerDomain>,
    registrar: Option<Arc<Registrar>>,
    /// The domain's offer, at this endpoint's address.
    info: Info,
    limits: Limits,
}

impl Lower {
    /// Starts to listen at the address of the endpoint `upper`, or else at that of the domain's offer.
    pub fn open(shared: &Shared, upper: &Info) -> Result<Self> {
        let Shared { fabric, domain, registrar } = shared;
        let queue = domain.queue(0)?;
        // It is asked for now, so that asking cannot fail later.
        queue.descriptor()?;
        let mut info = domain.info().clone();
        info.src_addr = upper.src_addr.clone().or(info.src_addr);
        info.endpoint.own_peer_timeout = upper.endpoint.own_peer_timeout;
        let limits = Limits::within(&info)?;
        let events = fabric.clone().event_queue(&QueueAttr::new(0, WaitObject::FD))?;
        let listener = fabric.clone().passive_endpoint(&info, Token(0))?;
        if listener.option(EndpointOption::CM_DATA_SIZE).is_ok_and(|len| len < size_of::<Hello>()) {
            return Err(Errno::EINVAL.because("requests below ofi_rxm carry too little data"));
        }
        events.descriptor()?;
        listener.bind(events.clone())?;
        listener.listen()?;
        let (completions, domain, registrar) = (queue, domain.clone(), registrar.clone());
        Ok(Self { listener, completions, events, domain, registrar, info, limits })
    }

    pub fn info(&self) -> &Info {
        &self.info
    }

    pub fn listener(&self) -> &dyn PassiveEndpoint {
        &*self.listener
    }

    #[inline]
    pub fn completions(&self) -> &LowerQueue {
        &self.completions
    }

    pub fn events(&self) -> &dyn EventQueue {
        &*self.events
    }

    pub fn domain(&self) -> &Arc<LowerDomain> {
        &self.domain
    }

    /// `None` if the provider below has no RMA.
    #[inline]
    pub fn registrar(&self) -> Option<&Arc<Registrar>> {
        self.registrar.as_ref()
    }

    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// What describes an endpoint that is to call this peer.
    pub fn info_for_call(&self, peer: &Address) -> Info {
        let mut info = self.info.clone();
        info.dest_addr = Some(peer.clone());
        // The listener has our port, so a call takes any other.
        if let Some(mut source) = info.src_addr.as_ref().and_then(Address::to_socket) {
            source.set_port(0);
            info.src_addr = Some(source.into());
        }
        info
    }

    /// An enabled endpoint, for a call or from a request. Its events name `token`.
    pub fn endpoint(
        &self,
        mut info: Info,
        token: Token,
        queues: Queues<'_>,
    ) -> Result<BareEndpoint> {
        info.endpoint.own_peer_timeout = self.info.endpoint.own_peer_timeout;
        // Each segment makes every entry of a device's queues longer.
        (info.tx.size, info.tx.iov_limit) = (queues.transmits, 1);
        (info.rx.size, info.rx.iov_limit) = (queues.receives, 1);
        if queues.shared.is_some() {
            info.endpoint.rx_ctx_cnt = SHARED_CONTEXT;
        }
        let bindings = Bindings {
            addresses: None,
            events: Some(&self.events),
            transmits: &self.completions,
            receives: Some(&self.completions),
        };
        self.domain.endpoint_sharing(&info, token, bindings, queues.shared)
    }
}
