//! Registered slots, through which short buffers are copied faster than they could be registered.
//! Each thread has a pool for all its transports. A slot has one holder, and any thread may return it.

use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use memmap2::{MmapMut, MmapRaw};
use weft_api::{Access, Descriptor, MemoryRegion, Placement, Result, Segment};

use crate::LowerDomain;

/// The bytes in a slot.
pub const CAPACITY: usize = 4096;
const SLOTS: usize = 256;

pub struct BouncePool {
    /// Before the memory, so that it is dropped first.
    region: Arc<dyn MemoryRegion>,
    memory: MmapRaw,
    free: ArrayQueue<usize>,
}

impl BouncePool {
    pub fn new(domain: &LowerDomain) -> Result<Arc<Self>> {
        let memory: MmapRaw = MmapMut::map_anon(SLOTS * CAPACITY)?.into();
        let whole = (Segment { base: memory.as_mut_ptr(), len: memory.len() }, Placement::HOST);
        // SAFETY: the region is dropped before the memory.
        let region = unsafe { domain.register(whole, Access::READ | Access::WRITE) }?;
        let free = ArrayQueue::new(SLOTS);
        (0..SLOTS).for_each(|slot| _ = free.push(slot));
        Ok(Arc::new(Self { region, memory, free }))
    }

    pub fn take(self: &Arc<Self>) -> Option<Bounce> {
        self.free.pop().map(|slot| Bounce { pool: self.clone(), slot })
    }
}

/// One slot, which goes back when it is dropped.
pub struct Bounce {
    pool: Arc<BouncePool>,
    slot: usize,
}

impl Bounce {
    /// The first of its [`CAPACITY`] bytes.
    pub fn base(&self) -> *mut u8 {
        self.pool.memory.as_mut_ptr().wrapping_add(self.slot * CAPACITY)
    }

    pub fn descriptor(&self) -> Descriptor {
        self.pool.region.descriptor()
    }
}

impl Drop for Bounce {
    fn drop(&mut self) {
        _ = self.pool.free.push(self.slot);
    }
}
