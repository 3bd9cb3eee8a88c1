//! One endpoint that reaches peers on this host through a local provider, and the rest through a
//! network.
//!
//! Its address is its network address. Its local endpoint is named after that address, so whoever
//! finds that name knows that the peer is near.

mod local;
mod nowhere;
mod regions;
mod transport;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use weft_api::{Access, Addressing, DeviceCopy, Info, Result};
use weft_transport::{Network, RegionSegment, Registered, Transport};

use local::LocalNames;
use regions::LinkedRegion;
use transport::Linked;

/// Joins two domains. Only endpoints of one `family` find each other locally.
pub fn link(near: Arc<dyn Network>, far: Arc<dyn Network>, family: &str) -> Arc<dyn Network> {
    let names = LocalNames::new(family, near.addressing());
    Arc::new(NearAndFar { near, far, names, avoids_runtimes: AtomicBool::new(false) })
}

struct NearAndFar {
    near: Arc<dyn Network>,
    far: Arc<dyn Network>,
    names: LocalNames,
    /// Whether device memory is kept from the local side, which would ask its runtime about it.
    avoids_runtimes: AtomicBool,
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

    fn device_copy(&self) -> Result<Arc<dyn DeviceCopy>> {
        self.far.device_copy().inspect(|_| self.avoids_runtimes.store(true, Relaxed))
    }

    unsafe fn register(
        &self,
        memory: RegionSegment,
        access: Access,
    ) -> Option<Box<dyn Registered>> {
        let is_near = memory.placement.is_host() || !self.avoids_runtimes.load(Relaxed);
        let sides = [is_near.then_some(&self.near), Some(&self.far)];
        // SAFETY: the caller's promise is passed on, and both are dropped with the result.
        LinkedRegion::of(sides.map(|side| unsafe { side?.register(memory, access) }))
    }
}
