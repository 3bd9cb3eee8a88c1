//! The efa provider, on the Elastic Fabric Adapter's scalable reliable datagrams (SRD).
//!
//! `FI_EP_DGRAM` is an SRD queue pair. `FI_EP_RDM` is the engine on `weft_reliable`'s window,
//! which puts those datagrams back in order, with the device's reads for long payloads.

mod adapter;
mod address;
mod fuzz;
mod offers;
mod options;
mod reads;
mod settings;
mod transport;

use std::sync::Arc;

use weft_api::settings::Definition;
use weft_api::{
    Domain, EndpointType, EventQueue, Fabric, FabricAttr, Info, Lookup, Provider, Query, QueueAttr,
    Result,
};
use weft_domain::Events;

use crate::adapter::Adapter;
pub use crate::fuzz::fuzz;

/// The provider.
pub fn provider() -> Arc<dyn Provider> {
    Arc::new(Efa)
}

/// Both the provider and its one fabric, which has no state.
struct Efa;

impl Provider for Efa {
    fn name(&self) -> &str {
        "efa"
    }

    fn settings(&self) -> Vec<Definition> {
        settings::definitions()
    }

    fn offers(&self, query: &Query<'_>, _below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        weft_engine::with_device_memory(offers::all(query)?, query)
    }

    fn fabric(&self, _attr: &FabricAttr, _below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        Ok(Arc::new(Self))
    }
}

impl Fabric for Efa {
    unsafe fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>> {
        let adapter = Adapter::of_domain(info)?;
        if info.endpoint.kind == EndpointType::DGRAM {
            return adapter.domain(info);
        }
        // SAFETY: the caller's promise.
        unsafe { weft_engine::fabric(Arc::new(transport::Reliable(adapter))).domain(info) }
    }

    fn event_queue(self: Arc<Self>, _attr: &QueueAttr) -> Result<Arc<dyn EventQueue>> {
        Ok(Events::new()?)
    }
}
