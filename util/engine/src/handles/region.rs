//! Memory regions. Only those that peers may reach are known to the engine.

use std::sync::Arc;

use rustix::rand::{GetRandomFlags, getrandom};
use weft_api::{
    Access, Bind, Buffers, Descriptor, Errno, MemoryKind, MemoryRegion, MrFlags, MrMode,
    Registration, Resource, Result, Segment,
};

use super::Retained;
use super::domain::DomainHandle;
use crate::memory::Buffer;
use crate::rma::{Region, Regions};

pub struct RegionHandle {
    domain: Arc<DomainHandle>,
    key: u64,
    descriptor: Descriptor,
    remote: bool,
    on_device: bool,
    counters: Retained,
}

impl RegionHandle {
    /// # Safety
    /// As for `Domain::register`.
    pub unsafe fn open(domain: Arc<DomainHandle>, request: &Registration<'_>) -> Result<Self> {
        if request.flags.contains(MrFlags::RMA_PMEM) {
            return Err(Errno::ENOSYS.because("persistent memory cannot be registered"));
        }
        let (descriptors, descriptor) = match &domain.devices {
            Some(devices) => devices.register(request)?,
            None if request.kind != MemoryKind::SYSTEM
                || request.flags.contains(MrFlags::DMABUF) =>
            {
                return Err(Errno::ENOSYS.because("device memory needs a domain with FI_HMEM"));
            }
            None => Default::default(),
        };
        let buffers = Buffers { segments: request.segments, descriptors: &descriptors };
        // SAFETY: the caller's promise lasts until `drop` closes the region.
        let memory = unsafe { Buffer::new(&buffers, domain.devices.as_deref()) }?;
        let mode = domain.info.domain.mr_mode;
        let basic = mode == MrMode::BASIC;
        let remote = request.access.intersects(Access::REMOTE_READ | Access::REMOTE_WRITE);
        let mut key = request.requested_key;
        if remote {
            let regions = &mut domain.core.lock().endpoints.set.domain.regions;
            if basic || mode.contains(MrMode::PROV_KEY) {
                key = unguessable_key(regions, domain.info.domain.mr_key_size)?;
            }
            let base = if basic || mode.contains(MrMode::VIRT_ADDR) {
                memory.address() as u64
            } else {
                request.offset
            };
            let single_use = request.flags.contains(MrFlags::SINGLE_USE);
            regions.open(key, Region::new(memory.into(), base, request.access, single_use))?;
        }
        Ok(Self {
            domain,
            key,
            descriptor,
            remote,
            on_device: !memory.is_host(),
            counters: Retained::default(),
        })
    }

    fn change(&self, change: impl FnOnce(&mut Region)) {
        if self.remote {
            self.domain.core.lock().endpoints.set.domain.regions.get_mut(self.key).map(change);
        }
    }
}

fn unguessable_key(regions: &Regions, size: usize) -> Result<u64> {
    let size = if size == 0 { 8 } else { size.min(8) };
    // Only keys of one or two bytes can run out.
    for _ in 0..1024 {
        let mut bytes = [0; 8];
        getrandom(&mut bytes[..size], GetRandomFlags::empty())?;
        let key = u64::from_le_bytes(bytes);
        if key != u64::MAX && !regions.has(key) {
            return Ok(key);
        }
    }
    Err(Errno::ENOKEY.because(format!("the keys of {size} bytes are used up")))
}

impl MemoryRegion for RegionHandle {
    fn key(&self) -> u64 {
        self.key
    }

    fn descriptor(&self) -> Descriptor {
        self.descriptor
    }

    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        match resource {
            Resource::Counter(counter) => {
                if flags.is_empty() || !(Bind::REMOTE_READ | Bind::REMOTE_WRITE).contains(flags) {
                    return Err(Errno::EBADFLAGS
                        .because("a region counts FI_REMOTE_WRITE or FI_REMOTE_READ"));
                }
                let counter = self.domain.core.own_counter(counter)?;
                self.change(|region| region.bind_counter(counter.id(), flags));
                self.counters.keep(counter);
            }
            Resource::Endpoint(endpoint) => {
                let endpoint = self.domain.own_endpoint(endpoint)?.setup.endpoint()?;
                self.change(|region| region.bind_endpoint(endpoint));
            }
            _ => return Err(Errno::EINVAL.because("a region binds a counter or an endpoint")),
        }
        Ok(())
    }

    /// Accesses go through the page tables, so there is nothing to bring up to date.
    fn refresh(&self, _segments: &[Segment]) -> Result<()> {
        Ok(())
    }
}

impl Drop for RegionHandle {
    fn drop(&mut self) {
        if self.remote {
            let engine = &mut self.domain.core.lock().endpoints;
            if self.on_device {
                engine.set.release_device_memory();
            }
            engine.set.domain.regions.close(self.key);
        }
    }
}
