//! Puts the engine on a provider's datagram fabric.

use std::sync::Arc;

use weft_api::settings::{Definition, Setting, peer_timeout};
use weft_api::{
    AddressFormat, Addressing, Errno, Fabric, Info, OpaqueAddressing, Result, SocketAddressing,
};
use weft_auth::Key;
use weft_transport::{Network, Transport, TransportFabric};

use crate::{Config, Delivery, LowerEndpoint, Nanos, ReliableTransport};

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
type Lower = dyn Fn(&Info) -> Result<Info> + Send + Sync;

#[derive(Clone)]
struct DatagramCarrier {
    fabric: Arc<dyn Fabric>,
    delivery: Delivery,
    lower: Arc<Lower>,
}

/// A carrier over the fabric's datagram endpoints. `lower` gives the `FI_EP_DGRAM` offer, source
/// address included, that lies below a reliable one.
pub fn carrier(
    fabric: Arc<dyn Fabric>,
    delivery: Delivery,
    lower: impl Fn(&Info) -> Result<Info> + Send + Sync + 'static,
) -> Arc<dyn TransportFabric> {
    Arc::new(DatagramCarrier { fabric, delivery, lower: Arc::new(lower) })
}

impl TransportFabric for DatagramCarrier {
    fn network(&self, info: &Info) -> Result<Arc<dyn Network>> {
        let addressing = addressing(self.fabric.clone(), &(self.lower)(info)?)?;
        Ok(Arc::new(DatagramNetwork { carrier: self.clone(), addressing }))
    }
}

struct DatagramNetwork {
    carrier: DatagramCarrier,
    addressing: Arc<dyn Addressing>,
}

impl Network for DatagramNetwork {
    fn addressing(&self) -> Arc<dyn Addressing> {
        self.addressing.clone()
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        let DatagramCarrier { fabric, delivery, lower } = &self.carrier;
        Ok(Box::new(open(fabric.clone(), &lower(info)?, info, self.addressing(), *delivery)?))
    }
}

/// How the addresses of a datagram offer are written.
pub fn addressing(fabric: Arc<dyn Fabric>, lower: &Info) -> Result<Arc<dyn Addressing>> {
    use AddressFormat as Format;
    let format = lower.addr_format;
    if let Format::SOCKADDR | Format::SOCKADDR_IN | Format::SOCKADDR_IN6 | Format::SOCKADDR_IP =
        format
    {
        return Ok(Arc::new(SocketAddressing(format)));
    }
    let len = match &lower.src_addr {
        Some(address) => Some(address.len()),
        // SAFETY: the domain does not leave this function.
        None => unsafe { fabric.domain(lower) }?.address_vector(&Default::default())?.address_len(),
    };
    let len = len.ok_or_else(|| Errno::ENOSYS.because(format!("{format} has no fixed length")))?;
    Ok(Arc::new(OpaqueAddressing { format, len }))
}

/// Opens the transport of the reliable endpoint `info` on the datagram offer `lower`.
pub fn open(
    fabric: Arc<dyn Fabric>,
    lower: &Info,
    info: &Info,
    addressing: Arc<dyn Addressing>,
    delivery: Delivery,
) -> Result<ReliableTransport<LowerEndpoint>> {
    let key = Key::choose(&info.endpoint.auth_key)?;
    let below = LowerEndpoint::open(fabric, lower)?;
    let config = Config {
        address: addressing.canonical(&below.endpoint().address()?)?,
        addressing,
        delivery,
        datagram: lower.endpoint.max_msg_size,
        window: WINDOW.given().unwrap_or(WINDOW.get().min(below.capacity())),
        peer_timeout: peer_timeout().and_then(|limit| Nanos::try_from(limit.as_nanos()).ok()),
        key,
    };
    ReliableTransport::new(below, config)
}
