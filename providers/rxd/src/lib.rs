//! The `ofi_rxd` provider: reliable endpoints over any provider's `FI_EP_DGRAM` endpoints.
//!
//! The protocol is `weft_reliable`'s. This crate finds the offers below and describes its own.

#![forbid(unsafe_code)]

use std::sync::Arc;

use weft_api::settings::Definition;
use weft_api::{
    Caps, EndpointType, Errno, Fabric, FabricAttr, Info, Lookup, Mode, MrMode, Progress, Protocol,
    Provider, Query, Result, Role,
};
use weft_reliable::{Delivery, LEAST_DATAGRAM};

/// The provider.
pub fn provider() -> Arc<dyn Provider> {
    Arc::new(Rxd)
}

struct Rxd;

impl Provider for Rxd {
    fn name(&self) -> &str {
        "ofi_rxd"
    }

    fn role(&self) -> Role {
        Role::Layer
    }

    fn settings(&self) -> Vec<Definition> {
        weft_reliable::settings()
    }

    fn offers(&self, query: &Query<'_>, below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        let hints = lower_hints(query.hints.unwrap_or(&Info::default()));
        let lower = below.offers(&Query { hints: Some(&hints), ..*query })?;
        weft_engine::with_device_memory(lower.into_iter().map(offer).collect(), query)
    }

    fn fabric(&self, attr: &FabricAttr, below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        let (fabric, below) = (below.fabric(attr)?, below.clone());
        let lower = move |info: &Info| lower_offer(&*below, info);
        let kind = (weft_reliable::Provider::Rxd, Delivery::Lossy);
        Ok(weft_engine::fabric(weft_reliable::transport_fabric(fabric, kind, lower)))
    }
}

/// What this layer needs below, at the place that `upper` names.
fn lower_hints(upper: &Info) -> Info {
    let mut hints = Info::default();
    hints.caps = Caps::MSG;
    hints.mode = Mode::CONTEXT | Mode::CONTEXT2 | Mode::MSG_PREFIX | Mode::LOCAL_MR;
    hints.addr_format = upper.addr_format;
    (hints.src_addr, hints.dest_addr) = (upper.src_addr.clone(), upper.dest_addr.clone());
    hints.endpoint.kind = EndpointType::DGRAM;
    hints.endpoint.max_msg_size = LEAST_DATAGRAM;
    hints.domain.name = upper.domain.name.clone();
    hints.domain.mr_mode = MrMode::LOCAL | MrMode::VIRT_ADDR | MrMode::ALLOCATED | MrMode::PROV_KEY;
    hints.fabric.name = upper.fabric.name.clone();
    hints
}

fn offer(lower: Info) -> Info {
    let mut info = weft_engine::offer(EndpointType::RDM);
    let reach = (lower.caps | lower.domain.caps) & (Caps::LOCAL_COMM | Caps::REMOTE_COMM);
    info.caps |= reach;
    info.domain.caps |= reach;
    info.addr_format = lower.addr_format;
    (info.src_addr, info.dest_addr, info.nic) = (lower.src_addr, lower.dest_addr, lower.nic);
    info.endpoint.protocol = Protocol::RXD;

    (info.domain.name, info.domain.progress) = (lower.domain.name, Progress::MANUAL);
    (info.fabric.name, info.fabric.prov_name) = (lower.fabric.name, lower.fabric.prov_name);
    info
}

/// The datagram offer that `upper` was made from.
fn lower_offer(below: &dyn Lookup, upper: &Info) -> Result<Info> {
    let mut hints = lower_hints(upper);
    hints.dest_addr = None;
    let find = |caps| {
        let mut hints = hints.clone();
        hints.caps |= caps;
        let offers = below.offers(&Query { hints: Some(&hints), ..Query::default() })?;
        offers.into_iter().next().ok_or(Errno::ENODATA.into())
    };
    // Where the provider tells a datagram's source, answers reach a peer behind NAT.
    let found: Result<Info> =
        find(Caps::SOURCE | Caps::SOURCE_ERR).or_else(|_| find(Caps::empty()));
    let mut lower = found.map_err(|error| error.during("finding the datagram endpoint below"))?;
    lower.src_addr = hints.src_addr.or(lower.src_addr);
    Ok(lower)
}
