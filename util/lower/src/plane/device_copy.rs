//! Copies to and from device memory that call no runtime. The adapter reads from itself, between the
//! application's region and a buffer of the host's.

use std::sync::{Arc, Mutex, PoisonError};

use memmap2::{MmapMut, MmapRaw};
use weft_api::{
    Access, DeviceCopy, Errno, MemoryKind, MemoryRegion, Registration, RemoteSegment, Result,
    Segment,
};

use super::index::RegionIndex;
use crate::LowerDomain;

/// The most bytes in one copy.
const PIECE: usize = 256 << 10;

/// Keeps a region that covers the range open during `action`.
fn with_region(
    regions: &RegionIndex,
    range: Segment,
    action: impl Fn(&dyn MemoryRegion) -> Result<()>,
) -> Result<()> {
    regions.find_map(range, |region| region.with_registration(&action)).unwrap_or_else(|| {
        Err(Errno::EOPNOTSUPP.because(format!(
            "the adapter has no registration of {:p}, and FI_OPT_CUDA_API_PERMITTED leaves no other way",
            range.base
        )))
    })
}

struct Stage {
    /// Before the memory, so that it is dropped first.
    region: Arc<dyn MemoryRegion>,
    memory: MmapRaw,
}

impl Stage {
    fn new(domain: &LowerDomain) -> Result<Self> {
        let memory: MmapRaw = MmapMut::map_anon(PIECE)?.into();
        let whole = [Segment { base: memory.as_mut_ptr(), len: PIECE }];
        let request = Registration::new(&whole, Access::READ | Access::REMOTE_READ);
        // SAFETY: the region is dropped before the memory.
        Ok(Self { region: unsafe { domain.register_as(request) }?, memory })
    }

    fn first(&self, len: usize) -> Segment {
        Segment { base: self.memory.as_mut_ptr(), len }
    }
}

pub struct AdapterCopy {
    /// Threads that copy at once take one each.
    stages: Mutex<Vec<Stage>>,
    regions: Arc<RegionIndex>,
    domain: Arc<LowerDomain>,
}

impl AdapterCopy {
    pub fn new(domain: Arc<LowerDomain>, regions: Arc<RegionIndex>) -> Result<Self> {
        // SAFETY: nothing is copied.
        unsafe { domain.read_own(Default::default(), RemoteSegment::default()) }?;
        Ok(Self { stages: Mutex::new(vec![Stage::new(&domain)?]), regions, domain })
    }

    fn with_stage(&self, action: impl FnOnce(&Stage) -> Result<()>) -> Result<()> {
        let stages = || self.stages.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = stages().pop();
        let stage = kept.map_or_else(|| Stage::new(&self.domain), Ok)?;
        let outcome = action(&stage);
        stages().push(stage);
        outcome
    }

    /// # Safety
    /// `into` is writable.
    unsafe fn copy(
        &self,
        into: (Segment, &dyn MemoryRegion),
        from: (Segment, &dyn MemoryRegion),
    ) -> Result<()> {
        let source =
            RemoteSegment { address: from.0.base as u64, len: from.0.len, key: from.1.key() };
        // SAFETY: the caller's promise.
        unsafe { self.domain.read_own((into.0, into.1.descriptor()), source) }
    }
}

fn piece_of(whole: Segment, number: usize, len: usize) -> Segment {
    Segment { base: whole.base.wrapping_add(number * PIECE), len }
}

impl DeviceCopy for AdapterCopy {
    unsafe fn copy_from(&self, to: &mut [u8], _: MemoryKind, _: u64, from: Segment) -> Result<()> {
        self.with_stage(|stage| {
            to.chunks_mut(PIECE).enumerate().try_for_each(|(number, to)| {
                let (from, staged) = (piece_of(from, number, to.len()), stage.first(to.len()));
                // SAFETY: the stage is this call's, and at least as long as a piece.
                with_region(&self.regions, from, |region| unsafe {
                    self.copy((staged, &*stage.region), (from, region))
                })?;
                // SAFETY: as above, and the adapter has finished.
                unsafe { staged.base.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
                Ok(())
            })
        })
    }

    unsafe fn copy_to(&self, _: MemoryKind, _: u64, to: Segment, from: &[u8]) -> Result<()> {
        self.with_stage(|stage| {
            from.chunks(PIECE).enumerate().try_for_each(|(number, from)| {
                let (to, staged) = (piece_of(to, number, from.len()), stage.first(from.len()));
                // SAFETY: the stage is this call's, and at least as long as a piece.
                unsafe { staged.base.copy_from_nonoverlapping(from.as_ptr(), from.len()) };
                // SAFETY: the caller's promise.
                with_region(&self.regions, to, |region| unsafe {
                    self.copy((to, region), (staged, &*stage.region))
                })
            })
        })
    }
}
