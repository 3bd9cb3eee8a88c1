//! A domain of reliable endpoints. They share one protection domain, so a region is registered once.

use std::sync::Arc;

use weft_api::{Access, Addressing, Caps, DeviceCopy, Errno, Info, Progress, Result, Threading};
use weft_lower::{LowerDomain, Registrar};
use weft_rdma::Dialect;
use weft_reliable::{DatagramEndpoint, Delivery, Provider};
use weft_transport::{Network, RegionSegment, Registered, Transport, TransportFabric};

use crate::adapter::Adapter;
use crate::transport::{EfaTransport, Plane};
use crate::{Efa, offers, settings};

/// The reliable endpoints of one adapter.
pub struct Reliable(pub Arc<Adapter>);

struct EfaNetwork {
    adapter: Arc<Adapter>,
    /// What each endpoint is opened from.
    datagrams: Info,
    domain: Arc<LowerDomain>,
    /// `None` if the device cannot read, or is not to.
    registrar: Option<Arc<Registrar>>,
}

impl TransportFabric for Reliable {
    fn network(&self, info: &Info) -> Result<Arc<dyn Network>> {
        let device = self.device(info)?;
        if !settings::ENABLE_SHM_TRANSFER.get() {
            return Ok(device);
        }
        Ok(weft_composite::link(weft_shm::network(info)?, device, "efa"))
    }
}

impl Reliable {
    /// The way through the device, without shared memory.
    pub fn device(&self, info: &Info) -> Result<Arc<dyn Network>> {
        let adapter = self.0.clone();
        let datagrams = offers::below_the_engine(&adapter, info);
        let mut lower = datagrams.clone();
        (lower.domain.threading, lower.domain.progress) = (Threading::SAFE, Progress::MANUAL);
        // No offer has these, since a read or a write may be longer than a datagram.
        if adapter.rma().contains(Access::READ) && settings::USE_DEVICE_RDMA.get() {
            lower.caps |= Caps::RMA;
            lower.endpoint.max_msg_size = adapter.limits().rma;
            if adapter.reaches_device_memory() {
                lower.caps |= info.caps & Caps::HMEM;
            }
        }
        let domain = LowerDomain::shared(Arc::new(Efa), lower)?;
        let registrar = Registrar::new(domain.clone(), info);
        Ok(Arc::new(EfaNetwork { adapter, datagrams, domain, registrar }))
    }
}

impl Network for EfaNetwork {
    fn addressing(&self) -> Arc<dyn Addressing> {
        self.adapter.clone()
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        let below = DatagramEndpoint::open_in(&self.domain, &self.datagrams, Delivery::Unordered)?;
        let kind = (Provider::Efa, Delivery::Unordered);
        let links = weft_reliable::open(below, info, self.addressing(), kind)?;
        let can_write = self.adapter.rma().contains(Access::WRITE);
        let plane = |registrar| Plane::new(registrar, self.datagrams.tx.size, can_write);
        Ok(Box::new(EfaTransport::new(links, self.registrar.clone().map(plane))))
    }

    fn device_copy(&self) -> Result<Arc<dyn DeviceCopy>> {
        let lacks = || Errno::EOPNOTSUPP.because("the device does not read");
        self.registrar.as_ref().ok_or_else(lacks)?.device_copy()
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
