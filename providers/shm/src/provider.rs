//! What discovery and the engine see of the provider.

use std::sync::Arc;

use weft_api::settings::Definition;
use weft_api::{
    Access, AddressFormat, Addressing, Caps, EndpointType, Errno, Fabric, FabricAttr, Info, Lookup,
    Progress, Protocol, Provider, Query, QueryFlags, Result,
};
use weft_connect::PeerTimeout;
use weft_engine::Plane;
use weft_transport::{Network, RegionSegment, Registered, Transport, TransportFabric};

use crate::connect::hello::KeyDigest;
use crate::connect::listener::Namespace;
use crate::name::{self, Name, Names};
use crate::regions::Regions;
use crate::settings;
use crate::transport::SharedMemory;

const NAME: &str = "shm";

/// The `shm` provider.
pub fn provider() -> Arc<dyn Provider> {
    Arc::new(Shm)
}

/// What lies under a domain, for a provider that reaches the peers on its host through it.
#[doc(hidden)]
pub fn network(info: &Info) -> Result<Arc<dyn Network>> {
    Shm.network(info)
}

pub struct Shm;

impl Provider for Shm {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> Vec<Definition> {
        settings::definitions()
    }

    fn offers(&self, query: &Query<'_>, _below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        let mut offer = weft_engine::offer(EndpointType::RDM);
        for caps in [&mut offer.caps, &mut offer.domain.caps] {
            caps.insert(Caps::LOCAL_COMM);
            caps.remove(Caps::REMOTE_COMM);
        }
        offer.addr_format = AddressFormat::STR;
        offer.endpoint.protocol = Protocol::SHM;
        offer.domain.progress = Progress::MANUAL;
        offer.domain.name = Some(NAME.into());
        offer.fabric.name = Some(NAME.into());
        Plane { pins: false, keeps_order: true }.fit(&mut offer, query);

        if let Some(hints) = query.hints {
            if ![AddressFormat::UNSPEC, AddressFormat::STR].contains(&hints.addr_format) {
                let asked = hints.addr_format;
                return Err(Errno::ENODATA.because(format!("its addresses are text, not {asked}")));
            }
            offer.src_addr.clone_from(&hints.src_addr);
            offer.dest_addr.clone_from(&hints.dest_addr);
        }
        if query.node.is_some() || query.service.is_some() {
            let is_source = query.flags.contains(QueryFlags::SOURCE);
            let named = if is_source { &mut offer.src_addr } else { &mut offer.dest_addr };
            *named = Some(name::address_of(query.node, query.service)?);
        }
        for address in offer.src_addr.iter().chain(&offer.dest_addr) {
            Name::parse(address)?;
        }
        if offer.src_addr.is_none() {
            offer.src_addr = Some(name::address_of(None, None)?);
        }
        weft_engine::with_device_memory(vec![offer], query)
    }

    fn fabric(&self, _attr: &FabricAttr, _below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        Ok(weft_engine::cell_fabric::<SharedMemory>(Arc::new(Self)))
    }
}

impl TransportFabric for Shm {
    fn network(&self, _info: &Info) -> Result<Arc<dyn Network>> {
        // Not an endpoint's own, which may be too short to wait for a copy that has begun.
        let timeout = PeerTimeout(weft_api::settings::peer_timeout());
        let regions = Regions::new(!settings::DISABLE_CMA.get(), timeout)?;
        Ok(Arc::new(Domain(regions)))
    }
}

pub struct Domain(pub Arc<Regions>);

impl Network for Domain {
    fn addressing(&self) -> Arc<dyn Addressing> {
        Arc::new(Names)
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        let name = Name::for_endpoint(info.src_addr.as_deref())?;
        let namespace = settings::DIRECTORY.get().map_or(Namespace::Abstract, Namespace::Directory);
        let key = KeyDigest::of(&info.endpoint.auth_key)?;
        Ok(Box::new(SharedMemory::open(
            name,
            namespace,
            (key, PeerTimeout::of(info)),
            self.0.clone(),
        )?))
    }

    unsafe fn register(
        &self,
        memory: RegionSegment,
        access: Access,
    ) -> Option<Box<dyn Registered>> {
        Some(Box::new(self.0.register(memory, access)?))
    }
}
