//! The `ofi_rxm` provider: unconnected reliable endpoints over any provider's `FI_EP_MSG` ones.
//!
//! Each peer gets a connection on first use. Short messages are copied through registered buffers
//! under credits. Long ones, reads and writes are the device's, on connections of their own.

mod buffers;
mod burst;
mod confirmations;
mod connection;
mod connector;
mod handshake;
mod initiator;
mod link;
mod links;
mod lower;
mod network;
mod settings;
mod target;
#[cfg(test)]
mod tests;
mod transport;
mod wire;

use std::sync::Arc;

use weft_api::settings::Definition;
use weft_api::{
    AddressFormat, Caps, EndpointType, Fabric, FabricAttr, Info, Lookup, MrMode, Progress,
    Protocol, Provider, Query, Result, Role,
};
use weft_engine::Plane;

use network::{RxmFabric, lower_hints};
pub use wire::fuzz;

/// The provider `ofi_rxm`.
pub fn provider() -> Arc<dyn Provider> {
    Arc::new(RxmProvider)
}

struct RxmProvider;

impl Provider for RxmProvider {
    fn name(&self) -> &str {
        "ofi_rxm"
    }

    fn role(&self) -> Role {
        Role::Layer
    }

    fn settings(&self) -> Vec<Definition> {
        settings::definitions()
    }

    fn offers(&self, query: &Query<'_>, below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        let find = |extra| {
            let hints = lower_hints(query.hints.unwrap_or(&Info::default()), extra);
            below.offers(&Query { hints: Some(&hints), ..*query })
        };
        // Only an offer with RMA says whether the provider chooses keys.
        let offers = find(Caps::RMA).or_else(|_| find(Caps::empty()))?.into_iter();
        // Addresses of varying length are not handled.
        let offers = offers
            .filter(|lower| lower.addr_format != AddressFormat::STR)
            .map(|lower| offer(lower, query));
        weft_engine::with_device_memory(offers.collect(), query)
    }

    fn fabric(&self, attr: &FabricAttr, below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        let transports = RxmFabric { fabric: below.fabric(attr)?, below: below.clone() };
        Ok(weft_engine::fabric(Arc::new(transports)))
    }
}

fn offer(lower: Info, query: &Query<'_>) -> Info {
    let mut info = weft_engine::offer(EndpointType::RDM);
    let pins = lower.domain.mr_mode.contains(MrMode::PROV_KEY);
    Plane { pins, keeps_order: lower::keeps_order(&lower) }.fit(&mut info, query);
    let reach = (lower.caps | lower.domain.caps) & (Caps::LOCAL_COMM | Caps::REMOTE_COMM);
    info.caps |= reach;
    info.domain.caps |= reach;
    info.addr_format = lower.addr_format;
    (info.src_addr, info.dest_addr, info.nic) = (lower.src_addr, lower.dest_addr, lower.nic);
    info.endpoint.protocol = Protocol::RXM;
    (info.domain.name, info.domain.progress) = (lower.domain.name, Progress::AUTO);
    (info.fabric.name, info.fabric.prov_name) = (lower.fabric.name, lower.fabric.prov_name);
    info
}
