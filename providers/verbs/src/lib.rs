//! The verbs provider: `FI_EP_MSG` on reliable connections and `FI_EP_DGRAM` on unreliable
//! datagrams, over InfiniBand, RoCE and iWARP. Payloads are bare, so it talks to libfabric's.

mod connected;
mod datagram;
mod device;
mod fuzz;
mod offers;
mod settings;

use std::sync::Arc;

use weft_api::settings::Definition;
use weft_api::{
    Domain, EndpointType, EventQueue, Fabric, FabricAttr, Info, Lookup, PassiveEndpoint, Provider,
    Query, QueueAttr, Result, Token,
};
use weft_domain::Events;

pub use fuzz::fuzz;

/// The provider.
pub fn provider() -> Arc<dyn Provider> {
    Arc::new(Verbs)
}

/// Both the provider and each of its fabrics, which have no state.
struct Verbs;

impl Provider for Verbs {
    fn name(&self) -> &str {
        "verbs"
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

impl Fabric for Verbs {
    unsafe fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>> {
        let name = info.domain.name.as_deref().unwrap_or_default().trim();
        match name.strip_suffix(datagram::SUFFIX) {
            Some(device) => datagram::domain(device, info),
            None if info.endpoint.kind == EndpointType::DGRAM => datagram::domain(name, info),
            None => connected::domain(name, info),
        }
    }

    fn event_queue(self: Arc<Self>, _attr: &QueueAttr) -> Result<Arc<dyn EventQueue>> {
        Ok(Events::new()?)
    }

    fn passive_endpoint(
        self: Arc<Self>,
        info: &Info,
        token: Token,
    ) -> Result<Arc<dyn PassiveEndpoint>> {
        Ok(connected::Listener::open(info, token)?)
    }
}
