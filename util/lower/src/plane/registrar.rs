//! One domain's registrations. A buffer's own region serves it if it can, and else the provider's
//! cache, which is asked for the whole region so that no pool is registered slice by slice.

use std::any::Any;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Once, OnceLock};

use weft_api::insight::{Load, Verb, Way};
use weft_api::{
    Access, Caps, DeviceCopy, Errno, Info, MemoryRegion, MrFlags, MrMode, Placement, Protocol,
    Registration, RemoteSegment, Result, Segment, Threading,
};
use weft_runtime::PerThread;
use weft_transport::{Intent, Local, Path, RegionSegment, Registered, Remote};

use super::bounce::{Bounce, BouncePool};
use super::device_copy::AdapterCopy;
use super::index::RegionIndex;
use super::open_keys::OpenKeys;
use super::region::{Pinned, Region};
use super::retired::Retired;
use super::wire::{Grant, Key, REMOTE};
use crate::LowerDomain;

/// The shortest region that is made ready for long messages, which the receiver reads.
const LONG: usize = 64 << 10;
/// The longest region that is pinned whole, although the application did not say that it may be.
const LONGEST_CACHED: usize = 1 << 30;
/// How many times a region is registered, to get a key that no peer holds.
const ATTEMPTS: usize = 4;
/// The vendor of the kernel's siw. It finishes any read that it has begun to answer, and hands TCP
/// the pages themselves, so neither closing a region nor its connection ends that read.
const SIW: &str = "0x626d74";
/// That of Soft-RoCE. It checks only the bounds of a window's region, and does not wait for a write
/// when the window closes.
const SOFT_ROCE: &str = "0xffffff";

/// The part of the memory plane that a network's transports share.
pub struct Registrar {
    bounces: PerThread<Option<Arc<BouncePool>>>,
    device_regions: Arc<RegionIndex>,
    /// Those that were registered for windows, if a window is as good as a registration.
    windowed_regions: Option<RegionIndex>,
    /// Once there is one, nothing here calls a device's runtime but to register a region.
    adapter_copy: OnceLock<Arc<AdapterCopy>>,
    /// Only on iWARP.
    open_keys: Option<OpenKeys>,
    domain: Arc<LowerDomain>,
    retired: Arc<Retired>,
    /// Whether regions get a registration of their own.
    pins: bool,
    /// The rights that peers may be given on the device.
    grantable: Access,
    /// Whether keys describe themselves.
    describes_keys: bool,
    /// That of the next such key.
    generation: AtomicU8,
    /// Whether the application chooses keys, and so may give that of a closed region to a new one.
    pub(super) reuses_keys: bool,
    /// The longest access whose whole range the device checks before it moves a byte.
    longest_by_key: usize,
    warning: Once,
}

impl Registrar {
    /// For the domain `upper`, over a [shared](LowerDomain::shared) one. `None` if that has no RMA,
    /// or demands more of a region than its registration.
    pub fn new(domain: Arc<LowerDomain>, upper: &Info) -> Option<Arc<Self>> {
        let Info { domain: lower, endpoint, .. } = domain.info();
        let demands = MrMode::ENDPOINT | MrMode::RAW | MrMode::MMU_NOTIFY | MrMode::BASIC;
        if !domain.info().caps.contains(Caps::RMA)
            || lower.mr_mode.intersects(demands)
            || lower.threading != Threading::SAFE
        {
            return None;
        }
        let has =
            |mode| upper.domain.mr_mode == MrMode::BASIC || upper.domain.mr_mode.contains(mode);
        let described = MrMode::PROV_KEY | MrMode::VIRT_ADDR;
        let vendor = domain.info().nic.as_ref().and_then(|nic| nic.vendor_id.as_deref());
        Some(Arc::new(Self {
            bounces: PerThread::default(),
            device_regions: Arc::default(),
            windowed_regions: (vendor != Some(SOFT_ROCE)).then(RegionIndex::default),
            adapter_copy: OnceLock::new(),
            open_keys: (endpoint.protocol == Protocol::IWARP).then(OpenKeys::default),
            retired: Arc::default(),
            pins: has(MrMode::ALLOCATED) || !lower.mr_mode.contains(MrMode::ALLOCATED),
            grantable: if vendor == Some(SIW) { Access::REMOTE_WRITE } else { REMOTE },
            describes_keys: has(described)
                && matches!(upper.domain.mr_key_size, 0 | 8..)
                && lower.mr_mode.contains(described)
                && (1..=4).contains(&lower.mr_key_size),
            generation: AtomicU8::new(0),
            reuses_keys: !has(MrMode::PROV_KEY),
            longest_by_key: match endpoint.protocol {
                // It checks segment by segment, and a refusal leaves earlier writes in doubt.
                Protocol::IWARP => 0,
                _ => endpoint.max_msg_size,
            },
            warning: Once::new(),
            domain,
        }))
    }

    /// The domain below.
    pub fn domain(&self) -> &LowerDomain {
        &self.domain
    }

    /// Whether a device stands below, whose registrations are slow to make and are cached.
    pub fn is_device(&self) -> bool {
        self.domain.info().domain.mr_mode.contains(MrMode::PROV_KEY)
    }

    /// Whether the device may answer peers' reads, of regions and of long messages.
    pub(super) fn serves_reads(&self) -> bool {
        self.grantable.contains(Access::REMOTE_READ)
    }

    /// Carries out [`weft_transport::RemoteMemory::path`].
    #[inline]
    pub fn path(&self, intent: Intent) -> Path {
        match intent.key {
            // Peers run in the same mode, and so have nothing to grant.
            _ if !self.pins => Path::Stream,
            Some(key) if self.describes_keys => {
                let device = Key::decode(key).and_then(|key| key.for_access(intent.writes));
                let is_checked = intent.len <= self.longest_by_key;
                device
                    .map_or(Path::Stream, |_| if is_checked { Path::ByKey } else { Path::ByGrant })
            }
            _ => Path::ByGrant,
        }
    }

    /// The direct transfer that a load would get, if the layer offers it for one.
    pub fn way(&self, load: Load) -> Option<Way> {
        let intent =
            Intent { writes: load.verb == Verb::Write, len: load.len, key: None, is_quiet: true };
        let is_possible = load.may_be_direct
            && (!load.is_on_device || self.domain.info().caps.contains(Caps::HMEM))
            && (load.verb == Verb::Write || self.serves_reads())
            && (load.verb == Verb::Send || self.path(intent) != Path::Stream);
        let through = match (self.is_device(), load.verb) {
            (true, Verb::Write) => "an RDMA write",
            (true, _) => "an RDMA read",
            (false, _) => "the RMA of the provider below",
        };
        is_possible.then(|| Way { copies_below: !self.is_device(), ..Way::direct(through, 0) })
    }

    /// Carries out [`weft_transport::Network::register`]. Where a device has no windows, one that
    /// is given the key of a long region for sending can read all of it.
    ///
    /// # Safety
    /// As for that call.
    pub unsafe fn register(
        &self,
        memory: RegionSegment,
        access: Access,
    ) -> Option<Box<dyn Registered>> {
        let access = access - (REMOTE - self.grantable);
        let is_local = self.needs_registration(memory.placement) || self.is_device();
        let is_useful = is_local || access.intersects(REMOTE);
        if memory.segment.len == 0 || !is_useful || !self.reaches(memory.placement) {
            return None;
        }
        // SAFETY: the caller's promise, since the region ends its registration.
        let pinned = self.pins.then(|| unsafe { self.pin(&memory, access) }).transpose();
        let pinned = pinned.unwrap_or_else(|error| {
            let warn = || tracing::warn!("peers reach a region only through its owner: {error}");
            self.warning.call_once(warn);
            None
        });
        if let Some(pinned) =
            pinned.as_ref().filter(|_| !memory.placement.is_host() && !memory.is_part)
        {
            self.device_regions.add(memory.segment, pinned);
        }
        let is_local = is_local && !memory.is_part;
        let generation = self.describes_keys.then(|| self.generation.fetch_add(1, Relaxed));
        let (uses, retired) = ((generation, is_local), self.retired.clone());
        Some(Box::new(Region::new((memory, access), pinned, uses, retired)))
    }

    /// # Safety
    /// The memory stays valid for the access until the registration ends.
    unsafe fn pin(&self, memory: &RegionSegment, asked: Access) -> Result<Pinned> {
        let RegionSegment { segment, placement, dmabuf, is_part } = *memory;
        let is_long = segment.len >= LONG && self.is_device();
        let sends = is_long && asked.contains(Access::SEND) && self.serves_reads();
        let windows = sends && placement.is_host() && dmabuf.is_none() && self.domain.has_windows();
        // Being the source of a write takes no right of the device's.
        let mut access = asked & (REMOTE | Access::READ) | Access::WRITE;
        if is_long && asked.contains(Access::RECV) {
            access |= Access::READ;
        }
        if sends && !windows {
            access |= Access::REMOTE_READ;
        }
        // The adapter may come to be the only way to it.
        if !placement.is_host() && self.is_device() {
            access |= Access::READ | (self.grantable & Access::REMOTE_READ);
        }

        let segments = [segment];
        let mut request = Registration::new(&segments, access);
        request = request.on_device(placement.kind, placement.device);
        request.flags.set(MrFlags::DMABUF, dmabuf.is_some());
        (request.dmabuf, request.windows) = (dmabuf, windows);
        // While these are open, the device cannot give their keys again.
        let mut passed_over = Vec::new();
        while passed_over.len() < ATTEMPTS {
            let registration = match is_part.then(|| self.window(segment, access)).flatten() {
                Some(window) => window,
                // SAFETY: the caller's promise.
                None => unsafe { self.domain.register_as(request) }?,
            };
            let remote = self.remote(segment, registration.key());
            if !access.intersects(REMOTE) || !self.is_stale(remote) {
                let listing = self.open_keys.as_ref().map(|keys| keys.list(remote.key));
                let pinned = Pinned::new(registration, access, remote, listing);
                if let Some(regions) = self.windowed_regions.as_ref().filter(|_| windows) {
                    regions.add(segment, &pinned);
                }
                return Ok(pinned);
            }
            passed_over.push(registration);
        }
        Err(Errno::ENOKEY.because("peers still hold the device's free keys"))
    }

    /// A part of an open region under a key of its own, which costs no system call.
    fn window(&self, part: Segment, access: Access) -> Option<Arc<dyn MemoryRegion>> {
        let window = self
            .windowed_regions
            .as_ref()?
            .find_map(part, |it| it.window(part, access & REMOTE))?;
        Some(Arc::new(window))
    }

    /// Carries out [`weft_transport::Network::device_copy`].
    pub fn device_copy(&self) -> Result<Arc<dyn DeviceCopy>> {
        if !self.domain.info().caps.contains(Caps::HMEM) {
            return Err(Errno::EOPNOTSUPP.because("the adapter cannot reach device memory"));
        } else if !self.pins {
            return Err(Errno::EOPNOTSUPP.because("the adapter needs FI_MR_ALLOCATED to reach it"));
        }
        let open =
            || AdapterCopy::new(self.domain.clone(), self.device_regions.clone()).map(Arc::new);
        let copy = self.adapter_copy.get().cloned().map_or_else(open, Ok)?;
        Ok(self.adapter_copy.get_or_init(|| copy).clone())
    }

    /// A registration of that memory, as a peer's device names it.
    pub(super) fn remote(&self, segment: Segment, key: u64) -> RemoteSegment {
        RemoteSegment { address: self.domain.remote_address(segment), len: segment.len, key }
    }

    /// Whether the provider can reach such memory at all.
    #[inline]
    pub(super) fn reaches(&self, placement: Placement) -> bool {
        placement.is_host() || self.domain.info().caps.contains(Caps::HMEM)
    }

    #[inline]
    pub(super) fn needs_registration(&self, placement: Placement) -> bool {
        self.domain.needs_registration() || !placement.is_host()
    }

    /// Whether a peer's engine may take this registration for a region which has closed.
    pub(super) fn is_stale(&self, registration: RemoteSegment) -> bool {
        self.retired.reaches(registration)
    }

    /// The region that a buffer's descriptor names, if it is one of this domain's.
    #[inline]
    pub(super) fn region_of<'a>(&self, local: &Local<'a>) -> Option<&'a Region> {
        let region: &Region = (local.region? as &dyn Any).downcast_ref()?;
        region.belongs_with(&self.retired).then_some(region)
    }

    /// The peer's memory in the device's terms, unless the words for it are unsound.
    #[inline]
    pub(super) fn locate(&self, of: Remote<'_>, len: usize, writes: bool) -> Option<RemoteSegment> {
        match of {
            Remote::Key { key, address } => {
                address.checked_add(len as u64).filter(|_| self.describes_keys)?;
                Some(RemoteSegment { address, len, key: Key::decode(key)?.for_access(writes)? })
            }
            Remote::Region { grant, offset } => Grant::part(grant, offset, len, writes),
            Remote::Payload(grant) => Grant::part(grant, 0, len, writes),
        }
    }

    /// A registration from the provider's cache that covers a buffer, and the range that it was
    /// asked for.
    ///
    /// # Safety
    /// The buffer stays valid for the access until the registration is dropped.
    pub(super) unsafe fn cached(
        &self,
        local: &Local<'_>,
        access: Access,
        windows: bool,
    ) -> Option<(Arc<dyn MemoryRegion>, Segment)> {
        if !local.placement.is_host() && self.adapter_copy.get().is_some() {
            return None;
        }
        let register = |segment| {
            let segments = [segment];
            let mut request = Registration::new(&segments, access).with_flags(MrFlags::RETAIN);
            request.windows = windows;
            let Placement { kind, device } = local.placement;
            // SAFETY: the caller's promise; no more than the buffer is reached.
            unsafe { self.domain.register_as(request.on_device(kind, device)) }
        };
        let is_modest = |region: &&Region| region.memory().segment.len <= LONGEST_CACHED;
        if let Some(region) = self.region_of(local).filter(is_modest).filter(|_| self.is_device())
            && let Some(whole) = region.cache_whole(register)
        {
            return Some((whole, region.memory().segment));
        }
        let slice = register(local.segment);
        Some((
            slice.inspect_err(|error| tracing::debug!("streaming: {error}")).ok()?,
            local.segment,
        ))
    }

    /// A free bounce slot of this thread's.
    pub(super) fn bounce(&self) -> Option<Bounce> {
        let open = || {
            let pool = BouncePool::new(&self.domain);
            pool.inspect_err(|error| tracing::debug!("no bounce slots: {error}")).ok()
        };
        self.bounces.get_or(open).as_ref()?.take()
    }

    /// Whether no region is known to have this key of the device's. Only iWARP keeps track.
    pub fn has_closed(&self, key: u64) -> bool {
        self.open_keys.as_ref().is_some_and(|keys| !keys.has(key))
    }
}
