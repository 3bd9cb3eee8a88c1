//! Device memory: which device a buffer is on, and copies to and from it.
//!
//! Only a domain that was opened with `FI_HMEM` has [`Devices`]. A buffer
//! names its device by a number, so that it stays plain data. Numbers are looked up without a lock.

use std::num::NonZeroU32;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use slab::Slab;
use weft_api::{
    Caps, Descriptor, DeviceCopy, EndpointType, Errno, Info, MemoryKind, MrFlags, MrMode,
    Placement, Query, Registration, Result, Segment,
};
use weft_domain::Segments;

/// Every domain's devices, by their numbers.
static DEVICES: Segments<Slot> = Segments::new();
/// The numbers that are in use.
static NUMBERS: Mutex<Slab<()>> = Mutex::new(Slab::new());

/// What copies to and from device memory, in place of its runtime.
#[derive(Clone)]
pub enum Copier {
    /// The application's own copies, which replace every other way to the device.
    Application(Arc<dyn DeviceCopy>),
    /// The adapter, whose direct transfers go on.
    Adapter(Arc<dyn DeviceCopy>),
}

impl Deref for Copier {
    type Target = dyn DeviceCopy;

    fn deref(&self) -> &Self::Target {
        let (Self::Application(copy) | Self::Adapter(copy)) = self;
        &**copy
    }
}

/// It is written only when a domain first meets the device, or overrides its copies.
#[derive(Default)]
struct Slot {
    kind: AtomicU32,
    device: AtomicU64,
    has_copy: AtomicBool,
    copy: RwLock<Option<Copier>>,
}

impl Slot {
    fn placement(&self) -> Placement {
        Placement { kind: MemoryKind(self.kind.load(Relaxed)), device: self.device.load(Relaxed) }
    }

    fn set_copy(&self, copy: Option<Copier>) {
        let has_copy = copy.is_some();
        *self.copy.write().unwrap_or_else(PoisonError::into_inner) = copy;
        self.has_copy.store(has_copy, Release);
    }
}

/// The bits of a descriptor that say where its memory lives.
const PLACE: usize = u32::MAX as usize;
/// The descriptor of a region in host memory.
const HOST: Descriptor = Descriptor(PLACE);
/// The descriptor of a region whose segments are not all in one place.
const MIXED: Descriptor = Descriptor(PLACE - 1);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Adds `FI_HMEM` to the engine's offers if the query asks for it, which loads the device runtimes.
/// The error says why none works.
pub fn with_device_memory(mut offers: Vec<Info>, query: &Query<'_>) -> Result<Vec<Info>> {
    let asks = |hints: &&Info| (hints.caps | hints.tx.caps | hints.rx.caps).contains(Caps::HMEM);
    let Some(hints) = query.hints.filter(asks) else { return Ok(offers) };
    weft_hmem::available()?;
    for offer in offers.iter_mut().filter(|offer| offer.endpoint.kind != EndpointType::DGRAM) {
        for caps in [&mut offer.caps, &mut offer.tx.caps, &mut offer.rx.caps] {
            caps.insert(Caps::HMEM);
        }
        // Descriptors spare us a call to each runtime for each buffer, those of the host too.
        offer.domain.mr_mode |= hints.domain.mr_mode & MrMode::HMEM;
    }
    Ok(offers)
}

/// One device, as one domain reaches it.
#[derive(Clone)]
pub struct Device {
    pub placement: Placement,
    pub copy: Option<Copier>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceId(NonZeroU32);

impl DeviceId {
    fn slot(self) -> &'static Slot {
        DEVICES.get(self.0.get() - 1).expect("a number comes with its slot")
    }

    pub fn get(self) -> Device {
        let slot = self.slot();
        let copy = || slot.copy.read().unwrap_or_else(PoisonError::into_inner).clone();
        Device {
            placement: slot.placement(),
            copy: slot.has_copy.load(Acquire).then(copy).flatten(),
        }
    }
}

impl Device {
    /// # Safety
    /// `from` is readable memory of this device, as long as `to`.
    pub unsafe fn read(&self, from: *mut u8, to: &mut [u8]) -> Result<()> {
        let (Placement { kind, device }, len) = (self.placement, to.len());
        // SAFETY: the caller's promise.
        unsafe {
            match &self.copy {
                Some(copy) => copy.copy_from(to, kind, device, Segment { base: from, len }),
                None => weft_hmem::read(self.placement, from, to),
            }
        }
    }

    /// # Safety
    /// `to` is writable memory of this device, as long as `from`.
    pub unsafe fn write(&self, to: *mut u8, from: &[u8]) -> Result<()> {
        let (Placement { kind, device }, len) = (self.placement, from.len());
        // SAFETY: the caller's promise.
        unsafe {
            match &self.copy {
                Some(copy) => copy.copy_to(kind, device, Segment { base: to, len }, from),
                None => weft_hmem::write(self.placement, to, from),
            }
        }
    }
}

/// The devices that one domain has met.
pub struct Devices {
    /// Whether the application has promised a descriptor for every device buffer.
    pub described: bool,
    /// Their numbers, and then zeros.
    known: Segments<AtomicU32>,
    /// Also held to add a device.
    copy: Mutex<Option<Copier>>,
}

impl Devices {
    pub fn of(info: &Info) -> Option<Arc<Self>> {
        let described = info.domain.mr_mode.contains(MrMode::HMEM);
        let new = || Arc::new(Self { described, known: Segments::new(), copy: Mutex::default() });
        info.caps.contains(Caps::HMEM).then(new)
    }

    fn known(&self) -> impl Iterator<Item = DeviceId> {
        (0..).map_while(|at| NonZeroU32::new(self.known.get(at)?.load(Acquire)).map(DeviceId))
    }

    /// The application's copies stay, once it has given them.
    pub fn override_copies(&self, copy: Copier) {
        let own = &mut *lock(&self.copy);
        if !matches!((&own, &copy), (Some(Copier::Application(_)), Copier::Adapter(_))) {
            *own = Some(copy);
            self.known().for_each(|id| id.slot().set_copy(own.clone()));
        }
    }

    /// Whether the adapter makes the copies.
    pub fn avoid_runtimes(&self) -> bool {
        matches!(*lock(&self.copy), Some(Copier::Adapter(_)))
    }

    /// `None` for the host.
    fn id(&self, placement: Placement) -> Result<Option<DeviceId>> {
        let find = || self.known().find(|id| id.slot().placement() == placement);
        if placement.is_host() || find().is_some() {
            return Ok(find());
        }
        let copy = lock(&self.copy);
        if find().is_none() {
            let (place, numbers) =
                (self.known.make(self.known().count() as u32)?, &mut *lock(&NUMBERS));
            let slot = DEVICES.make(numbers.vacant_key() as u32)?;
            slot.kind.store(placement.kind.0, Relaxed);
            slot.device.store(placement.device, Relaxed);
            slot.set_copy(copy.clone());
            place.store(numbers.insert(()) as u32 + 1, Release);
        }
        Ok(find())
    }

    /// The device of an operation's segment.
    pub fn find(&self, segment: Segment, descriptor: Descriptor) -> Result<Option<DeviceId>> {
        let descriptor = Descriptor(descriptor.0 & PLACE);
        match descriptor {
            _ if segment.len == 0 => Ok(None),
            _ if self.means_host(descriptor) => Ok(None),
            Descriptor(0) | MIXED => self.id(weft_hmem::locate(segment)?),
            _ => {
                let id = self.known().find(|&id| describe(Some(id)) == descriptor);
                let stray =
                    || Errno::EINVAL.because("the descriptor is of no region of this domain");
                id.map(Some).ok_or_else(stray)
            }
        }
    }

    /// Whether a descriptor says that its buffer is the host's, with no lookup.
    #[inline(always)]
    pub fn means_host(&self, descriptor: Descriptor) -> bool {
        descriptor.0 & PLACE == HOST.0 || self.described && descriptor == Descriptor(0)
    }

    /// A descriptor for each segment of a new region, and the one for all of them.
    pub fn register(&self, request: &Registration<'_>) -> Result<(Vec<Descriptor>, Descriptor)> {
        let place = |&segment| Ok(describe(self.id(self.place(request, segment)?)?));
        let each: Vec<_> = request.segments.iter().map(place).collect::<Result<_>>()?;
        let first = each.first().copied().unwrap_or(HOST);
        let whole = if each.iter().all(|&other| other == first) { first } else { MIXED };
        Ok((each, whole))
    }

    fn place(&self, request: &Registration<'_>, segment: Segment) -> Result<Placement> {
        let Registration { kind, device, flags, .. } = *request;
        let wrong = |what: String| Errno::EINVAL.because(format!("{:p} {what}", segment.base));
        // The segment starts that far after `base_addr`.
        let offset = request.dmabuf.map_or(0, |dmabuf| dmabuf.offset);
        if flags.contains(MrFlags::DMABUF) && segment.base as u64 == offset {
            return Err(Errno::EINVAL.because("this provider reaches a dma-buf by its base_addr"));
        }
        if segment.len == 0 || flags.contains(MrFlags::HMEM_HOST_ALLOC) {
            return Ok(Placement::HOST);
        }
        if kind == MemoryKind::SYSTEM {
            let found = weft_hmem::locate(segment)?;
            return match self.described && !found.is_host() {
                true => Err(wrong(format!("is {} memory, which iface must say", found.kind))),
                false => Ok(found),
            };
        }
        if matches!(*lock(&self.copy), Some(Copier::Application(_)))
            && weft_hmem::supports(kind).is_err()
        {
            return Ok(Placement { kind, device });
        }
        let found = weft_hmem::verify(kind, segment)?;
        if flags.contains(MrFlags::HMEM_DEVICE_ONLY)
            && (found.is_host() || !weft_hmem::allocation(kind, segment.base as usize)?.resident)
        {
            return Err(wrong("is host or managed memory, not FI_HMEM_DEVICE_ONLY".into()));
        }
        Ok(found)
    }
}

fn describe(device: Option<DeviceId>) -> Descriptor {
    device.map_or(HOST, |id| Descriptor(id.0.get() as usize))
}

impl Drop for Devices {
    fn drop(&mut self) {
        for id in self.known() {
            id.slot().set_copy(None);
            lock(&NUMBERS).remove(id.0.get() as usize - 1);
        }
    }
}

/// Keeps the read, the arithmetic and the write of one atomic operation on a device together.
pub fn exclusively<T>(change: impl FnOnce() -> T) -> T {
    static ATOMICS: Mutex<()> = Mutex::new(());
    let _held = lock(&ATOMICS);
    change()
}
