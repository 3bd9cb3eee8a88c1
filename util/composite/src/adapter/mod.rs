//! A transport over any provider's reliable endpoint, for providers that have no transport to lend.
//!
//! It needs only `FI_MSG` in send order and `FI_WAIT_FD`, and copies through its own buffers. If the
//! provider has `FI_RMA` too, that can serve as a memory plane.

mod direct;
mod endpoint;
mod links;
mod packet;
mod unconfirmed;

use std::sync::Arc;

use weft_api::{
    Access, Address, AddressFormat, Addressing, EndpointType, Errno, Fabric, Info, MrMode, Result,
    ip,
};
use weft_connect::{Policy, Provider};
use weft_lower::{LowerDomain, Registrar};
use weft_transport::{Network, RegionSegment, Registered, Transport};

use self::endpoint::ForeignEndpoint;
use self::links::Links;

pub struct Adapted {
    fabric: Arc<dyn Fabric>,
    addressing: Arc<dyn Addressing>,
    /// Present if there is a memory plane.
    registrar: Option<Arc<Registrar>>,
}

impl Adapted {
    pub fn new(fabric: Arc<dyn Fabric>, offer: &Info) -> Result<Self> {
        let addressing = match offer.addr_format {
            AddressFormat::STR => Arc::new(Text),
            // Only an endpoint knows how long its address is.
            _ => weft_lower::addressing(offer, || {
                Ok(ForeignEndpoint::open(fabric.clone(), offer)?.address()?.len())
            })?,
        };
        Ok(Self { fabric, addressing, registrar: None })
    }

    /// Whether an offer's RMA can serve as a memory plane. Closing a region must stop the transfers
    /// that have begun, which a device does, and our engine, but not other software.
    pub fn can_use_rma(offer: &Info) -> bool {
        let ours = weft_engine::offer(EndpointType::RDM).endpoint.protocol_version;
        offer.domain.mr_mode.contains(MrMode::PROV_KEY | MrMode::ALLOCATED)
            || offer.endpoint.protocol_version == ours
    }

    /// Opens it with a memory plane for the domain `upper`, if the offer allows one.
    pub fn with_plane(fabric: Arc<dyn Fabric>, offer: &Info, upper: &Info) -> Result<Self> {
        let registrar = Registrar::new(LowerDomain::shared(fabric.clone(), offer.clone())?, upper);
        Ok(Self { registrar, ..Self::new(fabric, offer)? })
    }
}

impl Network for Adapted {
    fn addressing(&self) -> Arc<dyn Addressing> {
        self.addressing.clone()
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        let endpoint = match &self.registrar {
            Some(registrar) => ForeignEndpoint::with_plane(registrar, info)?,
            None => ForeignEndpoint::open(self.fabric.clone(), info)?,
        };
        let mut address = endpoint.address()?;
        if let Some(bound) = address.to_socket().filter(|bound| bound.ip().is_unspecified()) {
            address = ip::advertised(bound).into();
        }
        Ok(Box::new(Links::new(
            endpoint,
            address,
            self.addressing.clone(),
            Policy::of(Provider::Other, info),
        )))
    }

    unsafe fn register(
        &self,
        memory: RegionSegment,
        access: Access,
    ) -> Option<Box<dyn Registered>> {
        // SAFETY: the caller's promise.
        unsafe { self.registrar.as_ref()?.register(memory, access) }
    }
}

/// Addresses that are text up to a zero byte.
struct Text;

impl Addressing for Text {
    fn format(&self) -> AddressFormat {
        AddressFormat::STR
    }

    fn address_len(&self) -> Option<usize> {
        None
    }

    fn canonical(&self, address: &[u8]) -> Result<Address> {
        match self.display(address).trim() {
            "" => Err(Errno::EINVAL.because("the address is empty")),
            text => Ok(format!("{text}\0").into_bytes().into()),
        }
    }

    fn display(&self, address: &[u8]) -> String {
        String::from_utf8_lossy(address.split(|&byte| byte == 0).next().unwrap_or_default()).into()
    }
}

pub fn fuzz(bytes: &[u8]) {
    if let Some((_, address, payload)) = packet::parse(bytes) {
        assert_eq!(size_of::<packet::Header>() + address.len() + payload.len(), bytes.len());
        let _ = Text.canonical(address);
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use weft_api::{AuthKey, Query, Registry};
    use weft_transport_kit::Node;

    use super::*;

    #[test]
    fn a_wrong_key_ends_a_call_at_once() {
        let [mut caller, mut callee] = ["key", "kez"].map(|key| {
            let mut registry = Registry::builder();
            registry.provider(weft_shm::provider());
            let registry = registry.build();
            let mut offer = registry.offers(&Query::default()).unwrap().swap_remove(0);
            offer.endpoint.auth_key = AuthKey(key.into());
            let network = Adapted::new(registry.fabric(&offer.fabric).unwrap(), &offer).unwrap();
            Node::new(network.open(&offer).unwrap())
        });
        let (call, start) = (caller.connect(&callee.transport.address()), Instant::now());
        while caller.cause(call).is_none() {
            assert!(start.elapsed() < Duration::from_secs(20), "the call goes on");
            caller.progress();
            callee.progress();
        }
        assert_eq!(caller.cause(call).unwrap().errno(), Errno::EKEYREJECTED);
        assert!(callee.record.links().is_empty());
    }
}
