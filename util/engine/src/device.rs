//! Device memory: which device a buffer is on, and copies to and from it.
//!
//! Only a domain that was opened with `FI_HMEM` has [`Devices`]. A buffer
//! names its device by a number, so that it stays plain data.

use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use slab::Slab;
use weft_api::{
    Caps, Descriptor, DeviceCopy, EndpointType, Errno, Info, MemoryKind, MrFlags, MrMode,
    Placement, Query, Registration, Result, Segment,
};

/// Every domain's devices.
static DEVICES: Mutex<Slab<Device>> = Mutex::new(Slab::new());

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
    /// The application's own copies, which replace every other way to the device.
    pub copy: Option<Arc<dyn DeviceCopy>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceId(NonZeroU32);

impl DeviceId {
    fn slot(self) -> usize {
        self.0.get() as usize - 1
    }

    pub fn get(self) -> Device {
        lock(&DEVICES)[self.slot()].clone()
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
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    devices: Vec<(Placement, DeviceId)>,
    copy: Option<Arc<dyn DeviceCopy>>,
}

impl Devices {
    pub fn of(info: &Info) -> Option<Arc<Self>> {
        let described = info.domain.mr_mode.contains(MrMode::HMEM);
        info.caps
            .contains(Caps::HMEM)
            .then(|| Arc::new(Self { described, known: Mutex::default() }))
    }

    pub fn override_copies(&self, copy: Arc<dyn DeviceCopy>) {
        let mut known = lock(&self.known);
        for (_, id) in &known.devices {
            lock(&DEVICES)[id.slot()].copy = Some(copy.clone());
        }
        known.copy = Some(copy);
    }

    /// `None` for the host.
    fn id(&self, placement: Placement) -> Option<DeviceId> {
        if placement.is_host() {
            return None;
        }
        let mut known = lock(&self.known);
        if let Some(&(_, id)) = known.devices.iter().find(|entry| entry.0 == placement) {
            return Some(id);
        }
        let slot = lock(&DEVICES).insert(Device { placement, copy: known.copy.clone() });
        let id = DeviceId(NonZeroU32::MIN.saturating_add(slot as u32));
        known.devices.push((placement, id));
        Some(id)
    }

    /// The device of an operation's segment.
    pub fn find(&self, segment: Segment, descriptor: Descriptor) -> Result<Option<DeviceId>> {
        let descriptor = Descriptor(descriptor.0 & PLACE);
        match descriptor {
            _ if segment.len == 0 => Ok(None),
            _ if self.means_host(descriptor) => Ok(None),
            Descriptor(0) | MIXED => Ok(self.id(weft_hmem::locate(segment)?)),
            _ => {
                let known = lock(&self.known);
                let mut ids = known.devices.iter().map(|entry| entry.1);
                let id = ids.find(|&id| describe(Some(id)) == descriptor);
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
        let place = |&segment| Ok(describe(self.id(self.place(request, segment)?)));
        let each: Vec<_> = request.segments.iter().map(place).collect::<Result<_>>()?;
        let first = each.first().copied().unwrap_or(HOST);
        let whole = if each.iter().all(|&other| other == first) { first } else { MIXED };
        Ok((each, whole))
    }

    fn place(&self, request: &Registration<'_>, segment: Segment) -> Result<Placement> {
        let Registration { kind, device, flags, .. } = *request;
        let wrong = |what: String| Errno::EINVAL.because(format!("{:p} {what}", segment.base));
        if flags.contains(MrFlags::DMABUF) && segment.base.is_null() {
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
        if lock(&self.known).copy.is_some() && weft_hmem::supports(kind).is_err() {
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
        lock(&self.known).devices.iter().for_each(|(_, id)| drop(lock(&DEVICES).remove(id.slot())));
    }
}

/// Keeps the read, the arithmetic and the write of one atomic operation on a device together.
pub fn exclusively<T>(change: impl FnOnce() -> T) -> T {
    static ATOMICS: Mutex<()> = Mutex::new(());
    let _held = lock(&ATOMICS);
    change()
}
