//! The efa provider, on the Elastic Fabric Adapter's scalable reliable datagrams (SRD).
//!
//! An endpoint of the fabric `efa-direct`, and an `FI_EP_DGRAM` one, is a bare SRD queue pair.
//! `FI_EP_RDM` of the fabric `efa` is the engine on `weft_reliable`, which puts those datagrams
//! back in order, beside the device's reads and writes, and on shm for peers on this host.

mod adapter;
mod address;
mod fuzz;
mod lanes;
mod network;
mod offers;
mod options;
mod settings;
mod transport;

use std::sync::Arc;

use weft_api::settings::Definition;
use weft_api::{
    Domain, EndpointType, EventQueue, Fabric, FabricAttr, Info, Lookup, Provider, Query, QueueAttr,
    Result,
};
use weft_domain::Events;
use weft_transport::Network;

use crate::adapter::Adapter;
pub use crate::fuzz::fuzz;

/// The provider.
pub fn provider() -> Arc<dyn Provider> {
    Arc::new(Efa)
}

/// What lies under a reliable offer's domain, for the transports' contract.
#[doc(hidden)]
pub fn network(info: &Info) -> Result<Arc<dyn Network>> {
    network::Reliable(Adapter::of_domain(info)?).device(info)
}

/// Both the provider and its fabrics, which have no state.
struct Efa;

impl Provider for Efa {
    fn name(&self) -> &str {
        "efa"
    }

    fn settings(&self) -> Vec<Definition> {
        settings::definitions()
    }

    fn offers(&self, query: &Query<'_>, _below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        offers::all(query)
    }

    fn fabric(&self, _attr: &FabricAttr, _below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        Ok(Arc::new(Self))
    }
}

impl Fabric for Efa {
    unsafe fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>> {
        let adapter = Adapter::of_domain(info)?;
        let fabric = info.fabric.name.as_deref().unwrap_or_default().trim();
        if info.endpoint.kind == EndpointType::DGRAM || fabric.eq_ignore_ascii_case(offers::DIRECT)
        {
            return adapter.domain(info);
        }
        // SAFETY: the caller's promise.
        unsafe { weft_engine::fabric(Arc::new(network::Reliable(adapter))).domain(info) }
    }

    fn event_queue(self: Arc<Self>, _attr: &QueueAttr) -> Result<Arc<dyn EventQueue>> {
        Ok(Events::new()?)
    }
}
