//! Puts the engine on a provider's datagram fabric.

use std::sync::Arc;

use weft_api::settings::{Definition, Setting};
use weft_api::{AddressFormat, Addressing, Errno, Fabric, Info, Result};
use weft_auth::Key;
use weft_transport::{Network, Transport, TransportFabric};

use crate::{Config, DatagramEndpoint, Delivery, Policy, Provider, ReliableTransport};

static WINDOW: Setting<usize> = Setting::new(
    "FI_OFI_RXD_WINDOW",
    "1m",
    "The most bytes in flight to one peer. Raise it on a path with a long round trip.",
)
.within(4 << 10, 1 << 30);

/// The settings that the transport reads.
pub fn settings() -> Vec<Definition> {
    vec![WINDOW.definition()]
}

/// Gives the `FI_EP_DGRAM` offer, source address included, that lies below a reliable one.
type FindOffer = dyn Fn(&Info) -> Result<Info> + Send + Sync;

#[derive(Clone)]
struct DatagramFabric {
    fabric: Arc<dyn Fabric>,
    provider: Provider,
    delivery: Delivery,
    lower: Arc<FindOffer>,
}

/// A fabric over a provider's datagram endpoints. `lower` gives the `FI_EP_DGRAM` offer, source
/// address included, that lies below a reliable one.
pub fn transport_fabric(
    fabric: Arc<dyn Fabric>,
    (provider, delivery): (Provider, Delivery),
    lower: impl Fn(&Info) -> Result<Info> + Send + Sync + 'static,
) -> Arc<dyn TransportFabric> {
    Arc::new(DatagramFabric { fabric, provider, delivery, lower: Arc::new(lower) })
}

impl TransportFabric for DatagramFabric {
    fn network(&self, info: &Info) -> Result<Arc<dyn Network>> {
        let addressing = addressing(self.fabric.clone(), &(self.lower)(info)?)?;
        Ok(Arc::new(DatagramNetwork { fabric: self.clone(), addressing }))
    }
}

struct DatagramNetwork {
    fabric: DatagramFabric,
    addressing: Arc<dyn Addressing>,
}

impl Network for DatagramNetwork {
    fn addressing(&self) -> Arc<dyn Addressing> {
        self.addressing.clone()
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        let DatagramFabric { fabric, provider, delivery, lower } = &self.fabric;
        let below = DatagramEndpoint::open(fabric.clone(), &lower(info)?)?;
        Ok(Box::new(open(below, info, self.addressing(), (*provider, *delivery))?))
    }
}

/// How the addresses of a datagram offer are written.
fn addressing(fabric: Arc<dyn Fabric>, lower: &Info) -> Result<Arc<dyn Addressing>> {
    let format = lower.addr_format;
    weft_lower::addressing(lower, || {
        if let Some(address) = &lower.src_addr {
            return Ok(address.len());
        }
        // SAFETY: the domain does not leave this function.
        let addresses = unsafe { fabric.domain(lower) }?.address_vector(&Default::default())?;
        let len = addresses.address_len();
        len.ok_or_else(|| Errno::ENOSYS.because(format!("{format} has no fixed length")))
    })
}

/// Opens the transport of the reliable endpoint `info` on a datagram endpoint.
pub fn open(
    below: DatagramEndpoint,
    info: &Info,
    addressing: Arc<dyn Addressing>,
    (provider, delivery): (Provider, Delivery),
) -> Result<ReliableTransport<DatagramEndpoint>> {
    let key = Key::choose(&info.endpoint.auth_key)?;
    let address = addressing.canonical(&below.address()?)?;
    let config = Config {
        // An EFA address goes on with a queue key, after its GID and its pair's number.
        sender_len: if addressing.format() == AddressFormat::EFA { 18 } else { address.len() },
        address,
        addressing,
        delivery,
        datagram: below.longest(),
        window: WINDOW.given().unwrap_or(WINDOW.get().min(below.capacity())),
        policy: Policy::of(provider, info),
        key,
    };
    ReliableTransport::new(below, config)
}
