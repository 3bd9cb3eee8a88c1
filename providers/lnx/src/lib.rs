//! The `lnx` provider: one endpoint that reaches peers on this host through a local provider, and
//! the rest through a network.

mod offers;

use std::sync::Arc;

use weft_api::settings::Definition;
use weft_api::{Fabric, FabricAttr, Info, Lookup, Provider, Query, Result, Role};
use weft_composite::{Member, bundle, link};
use weft_transport::{Network, TransportFabric};

/// The `lnx` provider.
pub fn provider() -> Arc<dyn Provider> {
    Arc::new(Lnx)
}

struct Lnx;

impl Provider for Lnx {
    fn name(&self) -> &str {
        "lnx"
    }

    fn role(&self) -> Role {
        Role::Composite
    }

    fn settings(&self) -> Vec<Definition> {
        vec![offers::LINKS.definition(), offers::DISABLE_SHM.definition()]
    }

    fn offers(&self, query: &Query<'_>, below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        weft_engine::with_device_memory(offers::list(&**below, query)?, query)
    }

    fn fabric(&self, _attr: &FabricAttr, below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        Ok(weft_engine::fabric(Arc::new(LnxFabric(below.clone()))))
    }
}

struct LnxFabric(Arc<dyn Lookup>);

impl TransportFabric for LnxFabric {
    fn network(&self, info: &Info) -> Result<Arc<dyn Network>> {
        let below = &*self.0;
        let (local, members) = offers::split(below, Member::listed_in(info)?)?;
        let far = match &members[..] {
            [only] => only.network(below, info, true)?,
            several => bundle(below, several, info)?,
        };
        let Some(local) = local else { return Ok(far) };
        let near = local.network(below, info, false)?;
        // Two providers may have the same address on one host, as TCP and UDP ports do.
        let provider = members.first().and_then(|main| main.provider.as_deref()).unwrap_or("");
        Ok(link(near, far, &format!("lnx.{provider}")))
    }
}
