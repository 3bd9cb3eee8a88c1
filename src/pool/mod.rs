//! Memory that is registered once, and handed out in slices. No two slices overlap.

mod free;

use std::fmt;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memmap2::{Advice, MmapMut, MmapOptions};
use weft_api::{Access, Descriptor, MemoryRegion, Placement, Registration, Segment};

use self::free::FreeRanges;
use crate::registrar::Registrar;
use crate::{Buffer, Domain, Errno, Result};

/// The size of a transparent huge page where pages have 4 KiB.
const HUGE_PAGE: usize = 2 << 20;

/// Memory that a [`Domain`] has registered once, for all its endpoints.
///
/// Its slices are [`Buffer`]s, which every operation takes and hands back. One that is dropped goes
/// back to the pool, with its bytes as they are. The memory lasts as long as any slice or clone.
///
/// ```no_run
/// use weft::{Pool, Query};
///
/// let domain = Query::new().open_domain()?;
/// let pool = Pool::new(&domain, 1 << 30)?;
/// let mut page = pool.take(64 << 10)?;
/// page.fill(7);
/// # Ok::<(), weft::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Memory>);

struct Memory {
    /// Before the owner, so that it closes first.
    region: Arc<dyn MemoryRegion>,
    registrar: Arc<Registrar>,
    whole: Segment,
    placement: Placement,
    free: Mutex<FreeRanges>,
    /// It is only ever dropped. The lock spares it from being `Sync`.
    _owner: Mutex<Box<dyn Send>>,
}

impl Pool {
    /// Allocates `len` zero bytes from the start of a page. They cost no memory until they are
    /// used, unless an RDMA device pins them.
    pub fn new(domain: &Domain, len: usize) -> Result<Self> {
        Self::from_mapping(domain, map(len)?, 0..len)
    }

    /// The same in huge pages: those that the system has reserved, or else transparent ones.
    pub fn with_huge_pages(domain: &Domain, len: usize) -> Result<Self> {
        let whole_pages = len.checked_next_multiple_of(HUGE_PAGE).unwrap_or(len);
        let shift = Some(HUGE_PAGE.ilog2() as u8);
        if let Ok(mapping) = MmapOptions::new().len(whole_pages).huge(shift).map_anon() {
            return Self::from_mapping(domain, mapping, 0..len);
        }
        let mapping = map(whole_pages.saturating_add(HUGE_PAGE))?;
        let advised = mapping.advise(Advice::HugePage).map_err(weft_api::Error::from);
        advised.map_err(|error| error.during("asking for transparent huge pages"))?;
        let start = mapping.as_ptr().align_offset(HUGE_PAGE);
        Self::from_mapping(domain, mapping, start..start + len)
    }

    fn from_mapping(domain: &Domain, mut mapping: MmapMut, part: Range<usize>) -> Result<Self> {
        let Segment { base, len } = Segment::from(&mut mapping[part]);
        // SAFETY: a mapping's memory stays where it is until that is dropped.
        unsafe { Self::from_raw_parts(domain, base, len, Placement::HOST, mapping) }
    }

    /// Takes over the program's own memory, such as a `Vec<u8>` or a mapped file.
    pub fn from_owner(domain: &Domain, owner: impl AsMut<[u8]> + Send + 'static) -> Result<Self> {
        // Unlike a `Box`, a `Vec` may move while there are pointers into it.
        let mut owner = vec![owner];
        let Segment { base, len } = Segment::from(owner[0].as_mut());
        // SAFETY: the owner stays where it is and is not used again, so its loan never ends.
        unsafe { Self::from_raw_parts(domain, base, len, Placement::HOST, owner) }
    }

    /// Takes memory that Rust does not own, on a device or on the host. Device memory needs
    /// [`Caps::HMEM`](crate::Caps::HMEM). `owner` is dropped once nothing reaches the memory.
    ///
    /// # Safety
    /// The `len` bytes at `base` live where `placement` says, are initialised, and can be read and
    /// written from any thread until `owner` is dropped. Nothing else touches a part while a slice
    /// has it, except through that slice's address, and as its borrow allows.
    pub unsafe fn from_raw_parts(
        domain: &Domain,
        base: *mut u8,
        len: usize,
        placement: Placement,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        if len == 0 {
            return Err(Errno::EINVAL.because("a pool has at least one byte").into());
        }
        let (whole, registrar) = (Segment { base, len }, Arc::clone(domain.registrar()));
        let (segments, access) =
            ([whole], Access::SEND | Access::RECV | Access::READ | Access::WRITE);
        let request =
            Registration::new(&segments, access).on_device(placement.kind, placement.device);
        // SAFETY: the region closes before the owner goes, and only operations that own a slice name it.
        let region = unsafe { registrar.register(request) }
            .map_err(|error| error.during(format_args!("registering a pool of {len} bytes")))?;
        let mut free = FreeRanges::default();
        free.give(base.addr()..base.addr() + len);
        let (free, _owner) = (Mutex::new(free), Mutex::new(Box::new(owner) as _));
        Ok(Self(Arc::new(Memory { region, registrar, whole, placement, free, _owner })))
    }

    /// A slice of `len` bytes from wherever there is room, or else [`Errno::ENOSPC`]. Its address is
    /// a multiple of the largest power of two that divides `len`, up to a page and as far as the
    /// pool's own address is.
    pub fn take(&self, len: usize) -> Result<Buffer> {
        if len == 0 {
            return Ok(Buffer::default());
        }
        let bits = len | self.0.whole.base.addr() | rustix::param::page_size();
        let mut free = self.free();
        let range = free.take_any(len, 1 << bits.trailing_zeros()).ok_or_else(|| {
            let (left, size) = (free.total(), self.size());
            Errno::ENOSPC.because(format!(
                "the pool has no {len} bytes in a row: {left} of its {size} are free"
            ))
        })?;
        drop(free);
        Ok(Buffer::of_slice(Slice { pool: self.clone(), range }))
    }

    /// The slice at these offsets, or [`Errno::EBUSY`] while another has a part of it.
    pub fn take_at(&self, offsets: Range<usize>) -> Result<Buffer> {
        let (base, size) = (self.0.whole.base.addr(), self.size());
        if offsets.start > offsets.end || offsets.end > size {
            let fault = format!("{offsets:?} is not within a pool of {size} bytes");
            return Err(Errno::EINVAL.because(fault).into());
        } else if offsets.is_empty() {
            return Ok(Buffer::default());
        }
        let range = base + offsets.start..base + offsets.end;
        if !self.free().take(range.clone()) {
            return Err(Errno::EBUSY.because(format!("a slice has a part of {offsets:?}")).into());
        }
        Ok(Buffer::of_slice(Slice { pool: self.clone(), range }))
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.whole.len
    }

    /// How many of those no slice has.
    pub fn available(&self) -> usize {
        self.free().total()
    }

    fn free(&self) -> MutexGuard<'_, FreeRanges> {
        self.0.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn placement(&self) -> Placement {
        self.0.placement
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Its descriptor, if it is of that domain. Any other may use its host memory as a plain buffer.
    #[inline]
    pub(crate) fn descriptor_in(
        &self,
        domain: &Arc<Registrar>,
    ) -> weft_api::Result<Option<Descriptor>> {
        if Arc::ptr_eq(&self.0.registrar, domain) {
            return Ok(Some(self.0.region.descriptor()));
        }
        let foreign = || Errno::EINVAL.because("the device memory is in a pool of another domain");
        self.placement().is_host().then_some(None).ok_or_else(foreign)
    }
}

fn map(len: usize) -> weft_api::Result<MmapMut> {
    let mapped = MmapMut::map_anon(len).map_err(weft_api::Error::from);
    mapped.map_err(|error| error.during(format_args!("allocating a pool of {len} bytes")))
}

// A panic leaves the free ranges whole, and a buffer must stay as safe to unwind as a vector.
impl UnwindSafe for Pool {}
impl RefUnwindSafe for Pool {}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} of {} bytes free)", self.available(), self.size())
    }
}

/// The sole right to a part of a pool, until it is dropped.
pub(crate) struct Slice {
    pool: Pool,
    /// Its addresses.
    range: Range<usize>,
}

impl Slice {
    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(crate) fn segment(&self) -> Segment {
        Segment { base: self.pool.0.whole.base.with_addr(self.range.start), len: self.range.len() }
    }
}

impl Drop for Slice {
    fn drop(&mut self) {
        self.pool.free().give(self.range.clone());
    }
}
