//! Reliable connections, and their domain.

mod atomic;
mod connection;
mod endpoint;
mod listener;
pub mod private_data;
mod shared;

use std::net::SocketAddr;
use std::sync::Arc;

use weft_api::{
    Address, AddressFormat, AddressVector, AtomicClass, AtomicOp, AvAttr, Caps, CompletionQueue,
    Counter, CounterEvents, Datatype, Descriptor, Domain, Endpoint, Errno, Info, MemoryRegion,
    QueueAttr, Registration, RemoteSegment, Result, RxAttr, Segment, SocketAddressing, Token,
    WaitObject,
};
use weft_domain::Core;
use weft_ibverbs::{Context, ProtectionDomain, cm};
use weft_rdma::{Limits, OpenDevice, Port, Queues, Registrar, Service};

use connection::{Abilities, Connections};
pub use listener::Listener;

use crate::device;

fn socket(address: &[u8]) -> Result<SocketAddr> {
    Address::parse_socket(address)
        .ok_or_else(|| Errno::EINVAL.because("the address is not an IPv4 or IPv6 socket address"))
}

/// The address of an info if it names a host, or else the best one of its device, with its port.
fn own_address(device: &str, info: &Info, channel: &Arc<cm::Channel>) -> Result<SocketAddr> {
    let given = info.src_addr.as_deref().map(socket).transpose()?;
    if let Some(given) = given.filter(|given| !given.ip().is_unspecified()) {
        return Ok(given);
    }
    let ipv4 =
        given.map_or(info.addr_format != AddressFormat::SOCKADDR_IN6, |given| given.is_ipv4());
    let ports = device::ports_of(device)?;
    let all = device::interfaces(&ports, channel)?;
    let best = all.iter().find(|(interface, _)| interface.ip.is_ipv4() == ipv4);
    let missing = || {
        Errno::EADDRNOTAVAIL
            .because(format!("{} has no IP address of that family", ports[0].device.name))
    };
    Ok(best.ok_or_else(missing)?.0.socket(given.map_or(0, |given| given.port())))
}

struct ConnectedDomain {
    core: Arc<Core<Connections>>,
    channel: Arc<cm::Channel>,
    registrar: Registrar,
    port: Port,
    limits: Limits,
}

pub fn domain(name: &str, info: &Info) -> Result<Arc<dyn Domain>> {
    let port = device::ports_of(name)?.swap_remove(0);
    let protection = ProtectionDomain::new(&Context::open(&port.device.name)?)?;
    let channel = cm::Channel::new()?;
    let open = OpenDevice::new(&protection, &port, Service::Connected, Some(channel.clone()))?;
    let abilities = Abilities::of(&port);
    let empty = move |_| Connections::new(Queues::new(open.clone()), abilities);
    let core = Core::new(empty, info, Arc::new(SocketAddressing(info.addr_format)))?;
    let policy = device::policy(&port, Service::Connected, info.caps.contains(Caps::ATOMIC));
    let (registrar, limits) =
        (Registrar::new(protection, &port, policy), device::limits(&port, Service::Connected)?);
    Ok(Arc::new(ConnectedDomain { core, channel, registrar, port, limits }))
}

impl Domain for ConnectedDomain {
    fn endpoint(self: Arc<Self>, info: &Info, token: Token) -> Result<Arc<dyn Endpoint>> {
        Ok(Arc::new(endpoint::Connected::open(self, info, token)?))
    }

    fn completion_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn CompletionQueue>> {
        self.core.completion_queue(attr)
    }

    fn address_vector(self: Arc<Self>, attr: &AvAttr) -> Result<Arc<dyn AddressVector>> {
        self.core.address_vector(attr)
    }

    unsafe fn register(
        self: Arc<Self>,
        request: &Registration<'_>,
    ) -> Result<Arc<dyn MemoryRegion>> {
        // SAFETY: the caller's promise.
        unsafe { self.registrar.register(request) }
    }

    fn counter(
        self: Arc<Self>,
        events: CounterEvents,
        _wait: WaitObject,
    ) -> Result<Arc<dyn Counter>> {
        self.core.counter(events)
    }

    fn has_windows(&self) -> bool {
        self.registrar.has_windows()
    }

    unsafe fn read_own(&self, into: (Segment, Descriptor), from: RemoteSegment) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.registrar.read_own(into, from) }
    }

    fn shared_rx(self: Arc<Self>, attr: &RxAttr) -> Result<Arc<dyn Endpoint>> {
        Ok(Arc::new(shared::SharedReceives::open(self, attr)?))
    }

    fn atomic_limit(&self, class: AtomicClass, datatype: Datatype, op: AtomicOp) -> Result<usize> {
        let supported = device::has_atomics(&self.port) && atomic::supports(class, datatype, op);
        supported.then_some(1).ok_or_else(|| Errno::EOPNOTSUPP.into())
    }
}
