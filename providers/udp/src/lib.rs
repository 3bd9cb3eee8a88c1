//! The `udp` provider: `FI_EP_DGRAM` endpoints whose messages are bare UDP payloads.

mod domain;
mod endpoint;
mod endpoint_set;
mod group;
mod receive_batch;
mod report;
mod send_batch;
mod socket;
mod state;
mod unreachable;

use std::sync::Arc;

use weft_api::settings::{Definition, Setting};
use weft_api::{
    AddressFormat, Caps, EndpointType, Fabric, FabricAttr, Info, Lookup, Progress, Protocol,
    Provider, Query, ResourceManagement, Result, Threading, ip,
};

static IFACE: Setting<Vec<String>> =
    Setting::new("FI_UDP_IFACE", "", "The interfaces that udp may use, by name or subnet.");

/// The most segments in one operation.
const SEGMENT_LIMIT: usize = 4;

/// The most receives that can be posted, unless the endpoint asks for more.
const QUEUE_SIZE: usize = 1024;

/// The most that it can ask for.
const LONGEST_QUEUE: usize = 1 << 16;

/// What IPv4 carries on Ethernet, and what other libraries' udp endpoints expect.
const CUSTOMARY_SIZE: usize = 1472;

/// The provider.
pub fn provider() -> Arc<dyn Provider> {
    Arc::new(Udp)
}

struct Udp;

impl Provider for Udp {
    fn name(&self) -> &str {
        "udp"
    }

    fn settings(&self) -> Vec<Definition> {
        vec![IFACE.definition()]
    }

    fn offers(&self, query: &Query<'_>, _below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        let mut offers = ip::offers(&[template(query.hints)], query, &IFACE)?;
        let sized =
            query.hints.is_some_and(|h| h.endpoint.max_msg_size > 0 || h.tx.inject_size > 0);
        for offer in &mut offers {
            let size = longest_payload(offer).min(if sized { usize::MAX } else { CUSTOMARY_SIZE });
            (offer.endpoint.max_msg_size, offer.tx.inject_size) = (size, size);
        }
        Ok(offers)
    }

    fn fabric(&self, _attr: &FabricAttr, _below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        Ok(Arc::new(domain::UdpFabric))
    }
}

/// What fits one packet of the offer's interface.
fn longest_payload(offer: &Info) -> usize {
    let mtu = offer.nic.as_ref().map(|nic| nic.mtu).filter(|&mtu| mtu > 0).unwrap_or(1500);
    let headers = if offer.addr_format == AddressFormat::SOCKADDR_IN { 20 + 8 } else { 40 + 8 };
    mtu.min(u16::MAX.into()).saturating_sub(headers)
}

fn template(hints: Option<&Info>) -> Info {
    let queue_size = |hint: Option<usize>| hint.unwrap_or(0).clamp(QUEUE_SIZE, LONGEST_QUEUE);
    let mut info = Info::default();
    info.caps = Caps::MSG | Caps::MULTICAST | Caps::SEND | Caps::RECV;
    info.caps |= Caps::SOURCE | Caps::SOURCE_ERR | Caps::LOCAL_COMM | Caps::REMOTE_COMM;
    info.tx.size = queue_size(hints.map(|hints| hints.tx.size));
    info.rx.size = queue_size(hints.map(|hints| hints.rx.size));
    (info.tx.iov_limit, info.rx.iov_limit) = (SEGMENT_LIMIT, SEGMENT_LIMIT);
    (info.endpoint.kind, info.endpoint.protocol) = (EndpointType::DGRAM, Protocol::UDP);
    (info.endpoint.tx_ctx_cnt, info.endpoint.rx_ctx_cnt) = (1, 1);

    let domain = &mut info.domain;
    domain.threading = Threading::SAFE;
    (domain.control_progress, domain.progress) = (Progress::AUTO, Progress::AUTO);
    domain.resource_mgmt = ResourceManagement::ENABLED;
    (domain.mr_key_size, domain.mr_iov_limit, domain.mr_cnt) = (8, SEGMENT_LIMIT, 1 << 16);
    (domain.cq_cnt, domain.cntr_cnt, domain.ep_cnt) = (1024, 1024, 1024);
    (domain.tx_ctx_cnt, domain.rx_ctx_cnt) = (1024, 1024);
    (domain.max_ep_tx_ctx, domain.max_ep_rx_ctx) = (1, 1);
    domain.max_err_data = size_of::<libc::sockaddr_in6>();
    (domain.max_cntr_value, domain.max_err_cntr_value) = (u64::MAX, u64::MAX);
    info
}
