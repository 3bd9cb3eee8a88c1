//! Memory regions. The engine knows those that peers may reach, and those that the network has
//! registered. Registering and its end can be slow, so they happen outside all locks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::rand::{GetRandomFlags, getrandom};
use weft_api::{
    Access, Bind, Buffers, Descriptor, Errno, MemoryKind, MemoryRegion, MrFlags, MrMode,
    Registration, Resource, Result, Segment,
};
use weft_domain::{State, Users};
use weft_transport::{RegionSegment, Registered};

use super::domain::DomainHandle;
use super::{Retained, locked};
use crate::engine::Engine;
use crate::memory::{self, Buffer, RegistrationId};
use crate::rma::Region;

const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

pub struct RegionHandle {
    key: u64,
    descriptor: Descriptor,
    /// Whether it is among the domain's regions.
    remote: bool,
    on_device: bool,
    /// Its place among the domain's registrations.
    id: Option<RegistrationId>,
    /// The engine's references are dropped first, so this one ends the registration.
    registered: Mutex<Option<Held>>,
    counters: Retained,
    domain: Arc<DomainHandle>,
}

/// A registration with the network, and what it was made for.
struct Held {
    own: Arc<dyn Registered>,
    memory: RegionSegment,
    access: Access,
}

impl Held {
    /// # Safety
    /// As for `Network::register`.
    unsafe fn new(domain: &DomainHandle, memory: RegionSegment, access: Access) -> Option<Self> {
        // SAFETY: the caller's promise.
        let own = unsafe { domain.network.register(memory, access) }?.into();
        Some(Self { own, memory, access })
    }

    /// The registration, if peers may use it.
    fn for_peers(&self) -> Option<&Arc<dyn Registered>> {
        self.access.intersects(REMOTE).then_some(&self.own)
    }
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
        // Only the target's software can count accesses.
        let is_counted = request.flags.intersects(MrFlags::RMA_EVENT | MrFlags::SINGLE_USE);
        let access = if is_counted { request.access - REMOTE } else { request.access };
        let peer_to_peer = domain.devices.is_some() && weft_hmem::peer_to_peer_allowed();
        let held = memory.contiguous(peer_to_peer).and_then(|(segment, placement)| {
            let memory = RegionSegment {
                segment,
                placement,
                dmabuf: request.dmabuf,
                is_part: request.is_part,
            };
            // SAFETY: as above.
            unsafe { Held::new(&domain, memory, access) }
        });
        let mut handle = Self {
            key: request.requested_key,
            descriptor,
            remote: false,
            on_device: !memory.is_host(),
            id: None,
            registered: Mutex::default(),
            counters: Retained::default(),
            domain,
        };
        if let Some(Held { own, memory, .. }) = &held
            && own.serves_local_transfers()
        {
            let registration =
                memory::Registration { memory: memory.segment, own: Some(own.clone()) };
            let id = registration.add_to(&handle.domain.registrations)?;
            (handle.id, handle.descriptor) = (Some(id), id.added_to(descriptor));
            // The data path reads it, so it is written once.
            if !handle.domain.has_registrations.load(Relaxed) {
                handle.domain.has_registrations.store(true, Relaxed);
            }
        }
        let for_peers = held.as_ref().and_then(Held::for_peers).cloned();
        handle.registered = Mutex::new(held);
        if request.access.intersects(REMOTE) {
            handle.open_to_peers(request, memory, for_peers)?;
        }
        Ok(handle)
    }

    fn open_to_peers(
        &mut self,
        request: &Registration<'_>,
        memory: Buffer,
        registered: Option<Arc<dyn Registered>>,
    ) -> Result<()> {
        let (mode, key_size) =
            (self.domain.info.domain.mr_mode, self.domain.info.domain.mr_key_size);
        let has = |bit| mode == MrMode::BASIC || mode.contains(bit);
        let base = if has(MrMode::VIRT_ADDR) { memory.address() as u64 } else { request.offset };
        let single_use = request.flags.contains(MrFlags::SINGLE_USE);
        let mut region = Region::new(memory.into(), base, request.access, single_use);
        region.set_registered(registered.clone());
        self.key = if has(MrMode::PROV_KEY) {
            let fits = has(MrMode::VIRT_ADDR) && !(1..8).contains(&key_size);
            let own = registered.as_ref().filter(|_| fits).and_then(|it| it.key());
            let size = if key_size == 0 { 8 } else { key_size.min(8) };
            let keys = own.into_iter().chain(unguessable_keys(size)).filter(|&key| key != u64::MAX);
            let used_up = || Errno::ENOKEY.because(format!("the keys of {size} bytes are used up"));
            self.domain.regions.add(keys, region)?.ok_or_else(used_up)?
        } else {
            let taken =
                || Errno::ENOKEY.because(format!("another region has the key {:#x}", self.key));
            self.domain.regions.add([self.key], region)?.ok_or_else(taken)?
        };
        self.remote = true;
        registered.inspect(|registered| registered.publish(self.key, base));
        Ok(())
    }

    /// Makes a change after which the target's software must see every access.
    fn restrict(&self, change: impl FnOnce(&mut Region)) {
        if !self.remote {
            return;
        }
        let held = &mut *locked(&self.registered);
        let open_to_peers = held.take_if(|held| held.for_peers().is_some());
        if let Some(Held { memory, access, .. }) = open_to_peers {
            // SAFETY: the promise of `open`, which lasts as long as this handle.
            *held = unsafe { Held::new(&self.domain, memory, access - REMOTE) };
        }
        let restricted = |region: &Region| {
            let mut region = region.clone();
            region.set_registered(None);
            change(&mut region);
            region
        };
        self.domain.regions.replace(self.key, restricted, |users| self.withdraw_region(users));
        if let Some(id) = self.id {
            let own = held.as_ref().map(|held| held.own.clone());
            let renewed = |old: &memory::Registration| memory::Registration { own, ..*old };
            let withdraw = |users: &Users| self.withdraw_registration(id, users);
            self.domain.registrations.replace(id.key(), renewed, withdraw);
        }
    }

    /// Has the workers that have served the region let go of what they knew of it.
    fn withdraw_region(&self, users: &Users) {
        self.domain.core.visit(users, |State { endpoints: Engine { set, .. }, resources }| {
            if self.on_device {
                set.release_device_memory();
            }
            set.forget_region(resources, self.key);
        });
    }

    fn withdraw_registration(&self, id: RegistrationId, users: &Users) {
        self.domain.core.visit(users, |it| it.endpoints.set.worker.registrations.forget(id.key()));
    }
}

/// Only keys of one or two bytes can run out.
fn unguessable_keys(size: usize) -> impl Iterator<Item = u64> {
    (0..1024).filter_map(move |_| {
        let mut bytes = [0; 8];
        getrandom(&mut bytes[..size], GetRandomFlags::empty()).ok()?;
        Some(u64::from_le_bytes(bytes))
    })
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
                if self.remote {
                    self.domain.count_regions_in(counter.worker());
                }
                self.restrict(|region| region.bind_counter(counter.id(), flags));
                self.counters.keep(counter);
            }
            Resource::Endpoint(endpoint) => {
                let endpoint = self.domain.own_endpoint(endpoint)?.setup.endpoint()?;
                self.restrict(|region| region.bind_endpoint(endpoint));
            }
            _ => return Err(Errno::EINVAL.because("a region binds a counter or an endpoint")),
        }
        Ok(())
    }

    /// Pages that may change are reached through the page tables, so nothing is out of date.
    fn refresh(&self, _segments: &[Segment]) -> Result<()> {
        Ok(())
    }
}

impl Drop for RegionHandle {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.domain
                .registrations
                .remove(id.key(), |users| self.withdraw_registration(id, users));
        }
        if self.remote {
            self.domain.regions.remove(self.key, |users| self.withdraw_region(users));
        }
    }
}
