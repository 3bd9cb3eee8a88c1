//! What the engine can do, as the start of a provider's offers.

use weft_api::{
    Caps, EndpointType, Flags, Info, MrMode, Order, Progress, Query, ResourceManagement, Threading,
};

use crate::limits::{CONTEXTS, INJECT, MESSAGE, SEGMENTS};
use weft_transport::WIRE_VERSION;

/// The queue depth that offers state. The real limits are for each link.
pub const QUEUE_SIZE: usize = 1 << 16;

/// All that the engine offers on an `FI_EP_RDM` or `FI_EP_MSG` endpoint. The provider adds its
/// names, protocol and addresses, `LOCAL_COMM` and `REMOTE_COMM`, and its default progress.
pub fn offer(kind: EndpointType) -> Info {
    let kinds = Caps::MSG | Caps::TAGGED | Caps::RMA | Caps::ATOMIC | Caps::TRIGGER;
    let mut tx = kinds | Caps::SEND | Caps::READ | Caps::WRITE | Caps::FENCE;
    let mut rx = kinds | Caps::RECV | Caps::REMOTE_READ | Caps::REMOTE_WRITE | Caps::RMA_EVENT;
    rx |= Caps::MULTI_RECV | Caps::TAGGED_MULTI_RECV;
    let mut info = Info::default();
    let contexts = if kind == EndpointType::RDM {
        tx |= Caps::COLLECTIVE | Caps::NAMED_RX_CTX;
        rx |= Caps::COLLECTIVE
            | Caps::SOURCE
            | Caps::SOURCE_ERR
            | Caps::DIRECTED_RECV
            | Caps::TAGGED_DIRECTED_RECV;
        info.domain.caps = Caps::SHARED_AV | Caps::AV_USER_ID;
        CONTEXTS
    } else {
        1
    };
    info.caps = tx | rx | info.domain.caps;

    // A long read is copied from its region as the link has room, so a write may overtake it.
    // Atomics take effect on arrival, and keep every order among themselves.
    let order =
        (Order::RAR | Order::RAW | Order::RAS | Order::WAW | Order::WAS | Order::SAW | Order::SAS)
            | (Order::RMA_RAR | Order::RMA_RAW | Order::RMA_WAW)
            | (Order::ATOMIC_RAR | Order::ATOMIC_RAW | Order::ATOMIC_WAR | Order::ATOMIC_WAW);
    (info.tx.caps, info.rx.caps) = (tx, rx);
    (info.tx.msg_order, info.rx.msg_order) = (order, order);
    (info.tx.size, info.rx.size) = (QUEUE_SIZE, QUEUE_SIZE);
    (info.tx.iov_limit, info.tx.rma_iov_limit, info.rx.iov_limit) = (SEGMENTS, SEGMENTS, SEGMENTS);
    info.tx.op_flags = Flags::COMPLETION
        | Flags::INJECT
        | Flags::INJECT_COMPLETE
        | Flags::TRANSMIT_COMPLETE
        | Flags::DELIVERY_COMPLETE
        | Flags::MATCH_COMPLETE;
    info.rx.op_flags = Flags::COMPLETION | Flags::MULTI_RECV;
    info.tx.inject_size = INJECT;
    info.rx.total_buffered_recv = weft_api::settings::unexpected_memory();

    let endpoint = &mut info.endpoint;
    endpoint.kind = kind;
    endpoint.protocol_version = PROTOCOL_VERSION_BASE + u32::from(WIRE_VERSION);
    endpoint.max_msg_size = MESSAGE;
    (endpoint.max_order_raw_size, endpoint.max_order_waw_size) = (MESSAGE, MESSAGE);
    endpoint.max_order_war_size = crate::limits::ATOMIC;
    endpoint.mem_tag_format = 0xaaaa_aaaa_aaaa_aaaa;
    (endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt) = (1, 1);

    let domain = &mut info.domain;
    domain.threading = Threading::SAFE;
    (domain.control_progress, domain.progress) = (Progress::AUTO, Progress::AUTO);
    domain.resource_mgmt = ResourceManagement::ENABLED;
    (domain.mr_key_size, domain.cq_data_size) = (8, 8);
    (domain.cq_cnt, domain.cntr_cnt, domain.ep_cnt, domain.mr_cnt) =
        (1 << 16, 1 << 16, 1 << 16, 1 << 24);
    (domain.tx_ctx_cnt, domain.rx_ctx_cnt) = (1 << 16, 1 << 16);
    (domain.max_ep_tx_ctx, domain.max_ep_rx_ctx) = (contexts, contexts);
    (domain.max_ep_stx_ctx, domain.max_ep_srx_ctx) = (1 << 16, 1 << 16);
    domain.mr_iov_limit = SEGMENTS;
    domain.max_err_data = 256;
    (domain.max_cntr_value, domain.max_err_cntr_value) = (u64::MAX, u64::MAX);
    info
}

/// What a transport's [memory plane](weft_transport::RemoteMemory) is like.
#[derive(Clone, Copy, Debug)]
pub struct Plane {
    /// Whether a device pins each region, and has its own key for it.
    pub pins: bool,
    /// Whether it [keeps order](weft_transport::RemoteMemory::keeps_order).
    pub keeps_order: bool,
}

impl Plane {
    /// Fits an offer to it. An order that makes direct transfers wait is reported only if the
    /// hints ask for it, and a registration mode that spares the target only if they allow it.
    pub fn fit(self, offer: &mut Info, query: &Query<'_>) {
        let Some(hints) = query.hints else { return };
        // Only an answer tells that a message has arrived, and that takes the target's processor.
        let mut dear = Order::RAS | Order::WAS;
        if !self.keeps_order {
            dear |= Order::RAR | Order::RAW | Order::WAW | Order::SAW;
            dear |= Order::RMA_RAR | Order::RMA_RAW | Order::RMA_WAW;
        }
        let unasked = dear - hints.tx.msg_order - hints.rx.msg_order;
        offer.tx.msg_order -= unasked;
        offer.rx.msg_order -= unasked;
        if self.pins {
            let wanted = MrMode::VIRT_ADDR | MrMode::ALLOCATED | MrMode::PROV_KEY;
            offer.domain.mr_mode |= hints.domain.mr_mode & wanted;
        }
    }
}

/// Keeps our versions of a protocol apart from libfabric's, which count from one.
const PROTOCOL_VERSION_BASE: u32 = 1000;
