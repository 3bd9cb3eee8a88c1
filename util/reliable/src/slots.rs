//! Buffers lent to a provider: equal slots of one registered allocation, each with its context.

use std::sync::Arc;
use std::{ptr, slice};

use memmap2::{MmapMut, MmapRaw};
use weft_api::{
    Access, Context, Descriptor, Domain, Error, Info, MemoryRegion, Mode, MrMode, Registration,
    Result, Segment,
};

/// A slot starts with the `fi_context2` that the provider may scribble on.
const CONTEXT_BYTES: usize = 64;

pub struct Slots {
    /// Before the memory, so that it is dropped first.
    region: Option<Arc<dyn MemoryRegion>>,
    /// A mapping, since the allocator would keep the pages that a device has made resident.
    memory: MmapRaw,
    descriptor: Descriptor,
    stride: usize,
    prefix: usize,
    capacity: usize,
}

impl Slots {
    /// `count` slots, each for the longest message and the prefix that `info` asks for.
    pub fn new(domain: &Arc<dyn Domain>, info: &Info, count: usize, key: u64) -> Result<Self> {
        let prefix = prefix(info);
        let capacity = info.endpoint.max_msg_size;
        let stride = (CONTEXT_BYTES + prefix + capacity).next_multiple_of(64);
        let memory = MmapMut::map_anon(count * stride)
            .map_err(|error| Error::from(error).during("mapping buffers for datagrams"))?
            .into();
        let descriptor = Descriptor::default();
        let mut slots = Self { memory, region: None, descriptor, stride, prefix, capacity };
        if needs_registration(info) && count > 0 {
            let segments = &[Segment { base: slots.start(0), len: count * stride }];
            let request = Registration::new(segments, Access::SEND | Access::RECV).with_key(key);
            // SAFETY: the region is dropped before the memory.
            let region = unsafe { domain.clone().register(&request) }?;
            (slots.descriptor, slots.region) = (region.descriptor(), Some(region));
        }
        Ok(slots)
    }

    pub fn count(&self) -> usize {
        self.memory.len() / self.stride
    }

    fn start(&self, index: usize) -> *mut u8 {
        debug_assert!(index < self.count());
        self.memory.as_mut_ptr().wrapping_add(index * self.stride)
    }

    pub fn context(&self, index: usize) -> Context {
        Context(self.start(index).expose_provenance())
    }

    /// The slot whose context this is.
    pub fn index(&self, context: Context) -> Option<usize> {
        let offset = context.0.checked_sub(self.memory.as_ptr().addr())?;
        (offset < self.memory.len()).then(|| offset / self.stride)
    }

    /// The prefix and `len` bytes of payload, or all the room.
    pub fn buffer(&self, index: usize, len: Option<usize>) -> (Segment, Descriptor) {
        let base = self.start(index).wrapping_add(CONTEXT_BYTES);
        (Segment { base, len: self.prefix + len.unwrap_or(self.capacity) }, self.descriptor)
    }

    /// The payload of a receive whose completion gave this length, which counts the prefix.
    ///
    /// # Safety
    /// The slot exists, and is not lent to the provider while the bytes are in use.
    pub unsafe fn payload(&self, index: usize, len: usize) -> &[u8] {
        let len = len.saturating_sub(self.prefix).min(self.capacity);
        // SAFETY: the range lies within the slot, which nobody writes.
        unsafe { slice::from_raw_parts(self.start(index).add(CONTEXT_BYTES + self.prefix), len) }
    }

    /// Makes the parts a slot's payload, and returns its length.
    ///
    /// # Safety
    /// The slot exists, and is not lent to the provider.
    pub unsafe fn fill(&mut self, index: usize, parts: [&[u8]; 3]) -> usize {
        parts.into_iter().fold(0, |len, part| {
            assert!(len + part.len() <= self.capacity, "a datagram outgrew its slot");
            let to = self.start(index).wrapping_add(CONTEXT_BYTES + self.prefix + len);
            // SAFETY: the range lies within the slot, which nobody else reaches.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), to, part.len()) };
            len + part.len()
        })
    }
}

pub fn prefix(info: &Info) -> usize {
    if info.mode.contains(Mode::MSG_PREFIX) { info.endpoint.msg_prefix_size } else { 0 }
}

pub fn needs_registration(info: &Info) -> bool {
    info.domain.mr_mode.contains(MrMode::LOCAL) || info.mode.contains(Mode::LOCAL_MR)
}
