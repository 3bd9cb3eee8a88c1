//! The `lnx` provider: one endpoint that reaches peers on this host through a local provider, and
//! the rest through a network.
//!
//! Its address is its network address. Its local endpoint is named after that address, so whoever
//! finds that name knows that the peer is near.

mod local;
mod offers;
mod regions;
mod transport;

use std::sync::Arc;

use weft_api::settings::Definition;
use weft_api::{
    Access, Addressing, Fabric, FabricAttr, Info, Lookup, Provider, Query, Result, Role,
};
use weft_composite::{Member, bundle};
use weft_transport::{Network, RegionSegment, Registered, Transport, TransportFabric};

use crate::local::LocalNames;
use crate::regions::LinkedRegion;
use crate::transport::Linked;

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
        let names = LocalNames::new(&members, near.addressing());
        Ok(Arc::new(NearAndFar { near, far, names }))
    }
}

struct NearAndFar {
    near: Arc<dyn Network>,
    far: Arc<dyn Network>,
    names: LocalNames,
}

impl Network for NearAndFar {
    fn addressing(&self) -> Arc<dyn Addressing> {
        self.far.addressing()
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        let far = self.far.open(info)?;
        let mut local = info.clone();
        local.src_addr = Some(self.names.name_for(&far.address())?);
        Ok(Box::new(Linked::new(self.near.open(&local)?, far, self.names.clone())))
    }

    unsafe fn register(
        &self,
        memory: RegionSegment,
        access: Access,
    ) -> Option<Box<dyn Registered>> {
        // SAFETY: the caller's promise is passed on, and both are dropped with the result.
        LinkedRegion::of(
            [&self.near, &self.far].map(|side| unsafe { side.register(memory, access) }),
        )
    }
}
