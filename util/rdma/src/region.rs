//! Memory registration, through the cache wherever that gives peers no more access.

use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use rustix::thread::{MembarrierCommand, membarrier};
use weft_api::{
    Access, Buffers, Descriptor, DmaBuf, Errno, MemoryKind, MemoryRegion, MrFlags, Registration,
    RemoteSegment, Result, Segment, Window,
};
use weft_ibverbs::sys::*;
use weft_ibverbs::{PairAttr, ProtectionDomain, QueuePair, Region};
use weft_inspect::{Publication, Record, Source, Survey, record};
use weft_memory::{Cache, Origin, Request};

use crate::Port;
use crate::loopback::Loopback;
use crate::window::Windows;

/// A descriptor holds the local key itself, so that posting follows no pointer.
pub(crate) const REGISTERED: usize = 1 << 32;
/// Marks the descriptor of memory that the processor must not read.
pub(crate) const ON_DEVICE: usize = 1 << 33;

/// Whether any of the buffers is memory that the processor must not read.
pub fn any_on_device(buffers: &Buffers<'_>) -> bool {
    buffers.descriptors.iter().any(|descriptor| descriptor.0 & ON_DEVICE != 0)
}

/// The smallest page of any processor. Rounding to it never leaves a buffer's own pages.
const PAGE: usize = 4096;

/// Beside the device's rights: reads need a second registration, which peers' responses can write.
const READ_SINK: u32 = 1 << 31;

/// How a domain turns what is asked for into the device's rights.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// Whether peers that may both read and write may also use atomics.
    pub atomics: bool,
    /// Whether a read's response arrives as a remote write, as on iWARP.
    pub reads_arrive_as_writes: bool,
    /// Whether host memory is paged on demand, not pinned.
    pub on_demand: bool,
    /// Whether the device may reorder its writes to memory.
    pub relaxed_ordering: bool,
    /// Whether device memory is first tried as a dma-buf.
    pub dmabuf: bool,
}

impl Policy {
    fn rights(self, access: Access) -> u32 {
        let written = access.intersects(Access::RECV | Access::READ | Access::REMOTE_WRITE);
        let read_sink = self.reads_arrive_as_writes
            && access & (Access::READ | Access::REMOTE_WRITE) == Access::READ;
        let atomics = self.atomics && access.contains(Access::REMOTE_READ | Access::REMOTE_WRITE);
        [
            (IBV_ACCESS_LOCAL_WRITE, written),
            (IBV_ACCESS_REMOTE_READ, access.contains(Access::REMOTE_READ)),
            (IBV_ACCESS_REMOTE_WRITE, access.contains(Access::REMOTE_WRITE)),
            (READ_SINK, read_sink),
            (IBV_ACCESS_REMOTE_ATOMIC, atomics),
            (IBV_ACCESS_RELAXED_ORDERING, self.relaxed_ordering),
        ]
        .into_iter()
        .filter_map(|(right, granted)| granted.then_some(right))
        .sum()
    }
}

/// Registers a domain's memory.
pub struct Registrar {
    domain: Arc<ProtectionDomain>,
    policy: Policy,
    cache: Arc<Cache<Handle>>,
    /// Where windows are tried, when they are first asked for.
    port: Port,
    windows: OnceLock<Option<Arc<Windows>>>,
    loopback: Loopback,
    _view: (Arc<CacheView>, Option<Publication>),
}

/// What `fi_top` is told of a registrar.
struct CacheView {
    device: String,
    cache: Weak<Cache<Handle>>,
}

impl Source for CacheView {
    fn survey(self: Arc<Self>) -> Survey {
        let record = self.cache.upgrade().and_then(|cache| cache.glance()).map(|it| {
            Record::Cache(record::Cache {
                device: self.device.clone(),
                entries: it.entries,
                bytes: it.bytes,
                hits: it.hits,
                misses: it.misses + it.uncached,
                invalidations: it.invalidations,
                evictions: it.evictions,
            })
        });
        Box::new(std::iter::once(Vec::from_iter(record)))
    }
}

/// The cache holds these, so that a hit allocates nothing.
struct Handle {
    /// The device cannot register an empty range, and nothing needs it to.
    region: Option<Region>,
    /// The registration for local use, if that has a right which the key must not give.
    sink: Option<Region>,
    marks: usize,
    /// If windows can be bound to it, what binds them and its addresses.
    windows: Option<(Arc<Windows>, Range<usize>)>,
    /// Last, so that it passes after the registration has ended.
    _grace: Option<GracePeriod>,
}

/// siw ends a registration without waiting for a write that it is placing. It places those with
/// preemption off, so they have ended after an RCU grace period, which dropping this waits for.
struct GracePeriod;

impl Drop for GracePeriod {
    fn drop(&mut self) {
        if let Err(error) = membarrier(MembarrierCommand::Global) {
            tracing::debug!("not waiting for siw's writes to a closed region: {error}");
        }
    }
}

impl Registrar {
    /// A registrar with an empty cache.
    pub fn new(domain: Arc<ProtectionDomain>, port: &Port, policy: Policy) -> Self {
        let (cache, windows, loopback) = (Cache::new(), OnceLock::new(), Loopback::default());
        let view =
            Arc::new(CacheView { device: port.device.name.clone(), cache: Arc::downgrade(&cache) });
        let publication = weft_inspect::publish(Arc::<CacheView>::downgrade(&view));
        Self {
            domain,
            policy,
            cache,
            port: port.clone(),
            windows,
            loopback,
            _view: (view, publication),
        }
    }

    /// Carries out [`weft_api::Domain::read_own`] for a domain of connections.
    ///
    /// # Safety
    /// As for that call.
    pub unsafe fn read_own(&self, into: (Segment, Descriptor), from: RemoteSegment) -> Result<()> {
        let open = || {
            if self.port.is_iwarp() {
                return Err(Errno::EOPNOTSUPP.because("an iWARP device cannot read from itself"));
            }
            // Otherwise a driver may store a short response itself.
            let attr = PairAttr { device_memory: true, ..PairAttr::minimal(&self.domain)? };
            let pair = QueuePair::new(attr, IBV_QPT_RC)?;
            pair.connect_to_itself(self.port.path_to_itself(), self.port.attr.active_mtu, true)?;
            Ok((pair, None))
        };
        // SAFETY: the caller's promise.
        unsafe { self.loopback.read(into, from, open) }
    }

    /// Carries out [`weft_api::Domain::has_windows`].
    pub fn has_windows(&self) -> bool {
        self.windows().is_some()
    }

    fn windows(&self) -> Option<&Arc<Windows>> {
        let open = || {
            let name = &self.port.device.name;
            Windows::open(&self.domain, &self.port)
                .inspect_err(|error| tracing::info!("no memory windows on {name}: {error}"))
        };
        self.windows.get_or_init(|| open().ok().map(Arc::new)).as_ref()
    }

    /// Carries out [`weft_api::Domain::register`].
    ///
    /// # Safety
    /// As for that call.
    pub unsafe fn register(&self, request: &Registration<'_>) -> Result<Arc<dyn MemoryRegion>> {
        let &[segment] = request.segments else {
            let count = request.segments.len();
            return Err(Errno::EINVAL.because(format!("a region has one segment, not {count}")));
        };
        let lacking = request.flags
            & (MrFlags::RMA_EVENT | MrFlags::RMA_PMEM | MrFlags::SINGLE_USE | MrFlags::AUTH_KEY);
        if !lacking.is_empty() {
            return Err(
                Errno::EBADFLAGS.because(format!("the device cannot register with {lacking:?}"))
            );
        }
        let start = segment.base.addr();
        let end = start.checked_add(segment.len);
        let range = start
            ..end.ok_or_else(|| {
                Errno::EINVAL.because("the region wraps around the address space")
            })?;
        if range.is_empty() {
            return Ok(Arc::new(Handle {
                region: None,
                sink: None,
                marks: REGISTERED,
                windows: None,
                _grace: None,
            }));
        }

        let rights = self.policy.rights(request.access);
        let remote = request.access.intersects(Access::REMOTE_READ | Access::REMOTE_WRITE);
        let on_device = request.kind != MemoryKind::SYSTEM
            && (request.dmabuf.is_some()
                || weft_hmem::verify(request.kind, segment)?.kind != MemoryKind::SYSTEM);
        // Whole pages cost no more, and serve the buffer's neighbours. Peers get only what was asked.
        let whole_pages =
            !remote && !on_device && request.dmabuf.is_none() && rights & READ_SINK == 0;
        let range = if whole_pages {
            range.start / PAGE * PAGE..range.end.div_ceil(PAGE).saturating_mul(PAGE)
        } else {
            range
        };

        let unreadable = on_device || request.dmabuf.is_some();
        let marks = REGISTERED | if unreadable { ON_DEVICE } else { 0 };
        // SAFETY: the caller's promise.
        let register = |rights| unsafe {
            match request.dmabuf {
                Some(dmabuf) => self.domain.register(range.clone(), Some(dmabuf), rights),
                None if on_device => self.register_device(request.kind, segment, rights),
                None => self.register_host(range.clone(), rights),
            }
        };
        // The kernel refuses a dma-buf the right to bind, and device memory is tried as one.
        let windows = if request.windows && !unreadable { self.windows() } else { None };
        let make = || {
            // That right has the pages pinned for writing, which a read-only mapping refuses.
            if let Some(windows) = windows
                && let Ok(region) = register(rights | IBV_ACCESS_MW_BIND)
            {
                let windows = Some((windows.clone(), range.clone()));
                return Ok(Handle {
                    region: Some(region),
                    sink: None,
                    marks,
                    windows,
                    _grace: None,
                });
            }
            let region = Some(register(rights & !READ_SINK)?);
            let sink = (rights & READ_SINK != 0)
                .then(|| register(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
            let sink = sink.transpose()?;
            let is_written_late = self.port.is_siw() && rights & IBV_ACCESS_REMOTE_WRITE != 0;
            let _grace = is_written_late.then(|| GracePeriod);
            Ok(Handle { region, sink, marks, windows: None, _grace })
        };
        let rights = rights | windows.map_or(0, |_| IBV_ACCESS_MW_BIND);
        let for_a_layer = request.flags.contains(MrFlags::RETAIN);
        if request.dmabuf.is_some() || (remote && !for_a_layer) {
            return Ok(Arc::new(self.cache.bypass(make)?));
        }
        let origin = match on_device {
            true => Origin::Device {
                kind: request.kind,
                allocation: weft_hmem::allocation(request.kind, start)?.id,
            },
            false => Origin::Host,
        };
        let wanted = Request { range: range.clone(), rights, origin };
        Ok(self.cache.get(&wanted, make)?)
    }

    unsafe fn register_host(&self, range: Range<usize>, rights: u32) -> Result<Region> {
        let paging = if self.policy.on_demand { IBV_ACCESS_ON_DEMAND } else { 0 };
        // SAFETY: the caller's promise.
        unsafe { self.domain.register(range, None, rights | paging) }
    }

    unsafe fn register_device(
        &self,
        kind: MemoryKind,
        segment: Segment,
        rights: u32,
    ) -> Result<Region> {
        if !weft_hmem::peer_to_peer_allowed() {
            return Err(Errno::EOPNOTSUPP
                .because("FI_HMEM_DISABLE_P2P keeps the device from device memory"));
        }
        let range = segment.base.addr()..segment.base.addr() + segment.len;
        if !weft_hmem::allocation(kind, range.start)?.resident {
            return Err(
                Errno::EOPNOTSUPP.because("managed memory migrates, so it cannot be registered")
            );
        }
        // SAFETY: the caller's promise.
        let register =
            |dmabuf: Option<DmaBuf>| unsafe { self.domain.register(range.clone(), dmabuf, rights) };
        if self.policy.dmabuf {
            // The registration holds the dma-buf, so its descriptor can go.
            match weft_hmem::dmabuf(kind, segment)
                .and_then(|(dmabuf, _owner)| register(Some(dmabuf)))
            {
                Ok(region) => return Ok(region),
                Err(error) => tracing::debug!("trying a peer-memory driver instead: {error}"),
            }
        }
        register(None).map_err(|error| {
            error.during(format_args!("{kind} memory needs dma-buf or a peer-memory driver"))
        })
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        tracing::info!("registration cache: {:?}", self.cache.statistics());
    }
}

impl MemoryRegion for Handle {
    fn key(&self) -> u64 {
        self.region.as_ref().map_or(0, |region| region.remote_key().into())
    }

    fn descriptor(&self) -> Descriptor {
        let local = self.sink.as_ref().or(self.region.as_ref());
        Descriptor(local.map_or(0, |region| region.local_key() as usize) | self.marks)
    }

    fn window(self: Arc<Self>, part: Segment, access: Access) -> Result<Window> {
        let (Some(region), Some((windows, whole))) = (&self.region, &self.windows) else {
            return Err(Errno::EOPNOTSUPP.because("the region has no windows"));
        };
        let part = part.base.addr()..part.base.addr().saturating_add(part.len);
        if part.is_empty() || part.start < whole.start || part.end > whole.end {
            return Err(Errno::EINVAL.because("the window is empty, or leaves its region"));
        }
        let rights = Policy::default().rights(access) & !IBV_ACCESS_LOCAL_WRITE;
        // SAFETY: the result keeps the region until it has unbound the window.
        let (key, number) = unsafe { windows.bind(region, (part, rights)) }?;
        // SAFETY: it has just been bound.
        Ok(unsafe { Window::new(self, key.into(), number) })
    }

    unsafe fn close_window(&self, number: usize) {
        if let (Some(region), Some((windows, _))) = (&self.region, &self.windows)
            // SAFETY: by the caller's promise it was bound to this region.
            && let Err(error) = unsafe { windows.unbind(number, region) }
        {
            tracing::debug!("a memory window was closed, not kept: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_right_is_granted_that_was_not_asked_for() {
        let policy = Policy { atomics: true, ..Policy::default() };
        assert_eq!(policy.rights(Access::SEND | Access::WRITE), 0);
        assert_eq!(policy.rights(Access::RECV | Access::READ), IBV_ACCESS_LOCAL_WRITE);
        assert_eq!(policy.rights(Access::REMOTE_READ), IBV_ACCESS_REMOTE_READ);
        assert_eq!(
            policy.rights(Access::REMOTE_WRITE),
            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE
        );
    }
}
