//! The fabric, the domain and its memory regions.

use std::sync::Arc;

use weft_api::{
    AddressVector, AvAttr, CompletionQueue, Counter, CounterEvents, Descriptor, Domain, Endpoint,
    Errno, EventQueue, Fabric, Info, MemoryKind, MemoryRegion, Progress, QueueAttr, Registration,
    Result, Token, WaitObject, ip,
};
use weft_domain::{Core, Events};

use crate::endpoint::UdpEndpoint;
use crate::endpoint_set::UdpEndpoints;

pub struct UdpFabric;

impl Fabric for UdpFabric {
    unsafe fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>> {
        let addressing = Arc::new(ip::ScopedAddressing::new(info));
        // Under manual progress an endpoint has no work for the service thread.
        let core = match info.domain.progress {
            Progress::AUTO => Core::new(|_| UdpEndpoints::default(), info, addressing)?,
            _ => Core::unattended(|_| UdpEndpoints::default(), info, addressing),
        };
        core.publish(info);
        Ok(Arc::new(UdpDomain(core)))
    }

    fn event_queue(self: Arc<Self>, _attr: &QueueAttr) -> Result<Arc<dyn EventQueue>> {
        Ok(Events::new()?)
    }
}

struct UdpDomain(Arc<Core<UdpEndpoints>>);

impl Domain for UdpDomain {
    fn endpoint(self: Arc<Self>, info: &Info, _token: Token) -> Result<Arc<dyn Endpoint>> {
        Ok(Arc::new(UdpEndpoint::open(&self.0, info)?))
    }

    fn completion_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn CompletionQueue>> {
        self.0.completion_queue(attr)
    }

    fn address_vector(self: Arc<Self>, attr: &AvAttr) -> Result<Arc<dyn AddressVector>> {
        self.0.address_vector(attr)
    }

    fn counter(self: Arc<Self>, events: CounterEvents, _: WaitObject) -> Result<Arc<dyn Counter>> {
        self.0.counter(events)
    }

    unsafe fn register(
        self: Arc<Self>,
        request: &Registration<'_>,
    ) -> Result<Arc<dyn MemoryRegion>> {
        if request.kind != MemoryKind::SYSTEM {
            return Err(Errno::ENOSYS.because("udp reaches only host memory"));
        }
        Ok(Arc::new(Region { key: request.requested_key }))
    }
}

/// Sockets need no registration and peers reach no memory, so a region is only its key.
struct Region {
    key: u64,
}

impl MemoryRegion for Region {
    fn key(&self) -> u64 {
        self.key
    }

    fn descriptor(&self) -> Descriptor {
        Descriptor::default()
    }
}
