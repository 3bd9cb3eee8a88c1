//! The memory of an endpoint's slots. The provider writes to it, so it is reached by pointer only.
//!
//! Slots are numbered receives first, then sends.

use std::ptr;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};
use weft_api::{
    Access, Bind, Context, Descriptor, Endpoint, Error, MemoryRegion, MrMode, Placement, Resource,
    Result, Segment,
};

use crate::LowerDomain;
use crate::contexts::Contexts;

/// How many slots an endpoint has, and how long they are.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Slots to receive into.
    pub receives: usize,
    /// Slots to send from.
    pub sends: usize,
    /// The most bytes in one message.
    pub capacity: usize,
}

pub struct Arena {
    /// Before the memory, so that it is dropped first.
    _region: Option<Arc<dyn MemoryRegion>>,
    descriptor: Option<Descriptor>,
    /// A mapping, since the allocator would keep the pages that a device has made resident.
    memory: MmapRaw,
    contexts: Contexts,
    stride: usize,
    prefix: usize,
    layout: Layout,
}

impl Arena {
    pub fn new(
        domain: &LowerDomain,
        endpoint: Option<&Arc<dyn Endpoint>>,
        layout: Layout,
        owner: u32,
    ) -> Result<Self> {
        let (prefix, buffers) = (domain.prefix(), layout.receives + layout.sends);
        let stride = (prefix + layout.capacity).next_multiple_of(64);
        let memory: MmapRaw = MmapMut::map_anon(buffers.saturating_mul(stride))
            .map_err(|error| Error::from(error).during("mapping buffers for the provider below"))?
            .into();
        let whole =
            (Segment { base: memory.as_mut_ptr(), len: memory.len() }, Placement::default());
        // SAFETY: the region is dropped before the memory, here as in `Self`.
        let region = unsafe { domain.register_local(whole, Access::SEND | Access::RECV) }?;
        if let (Some(region), Some(endpoint)) = (&region, endpoint)
            && domain.info().domain.mr_mode.contains(MrMode::ENDPOINT)
        {
            region.bind(Resource::Endpoint(endpoint.clone()), Bind::empty())?;
            region.enable()?;
        }
        Ok(Self {
            descriptor: region.as_ref().map(|region| region.descriptor()),
            _region: region,
            memory,
            contexts: Contexts::new(buffers, owner),
            stride,
            prefix,
            layout,
        })
    }

    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    #[inline]
    pub fn descriptors(&self) -> &[Descriptor] {
        self.descriptor.as_slice()
    }

    #[inline]
    pub fn context(&self, slot: usize) -> Context {
        self.contexts.get(slot)
    }

    /// The slot that a context names, if it is one of these.
    #[inline]
    pub fn slot_of(&self, context: Context) -> Option<usize> {
        self.contexts.index_of(context)
    }

    /// What the provider is given: its prefix, and the first `len` bytes of a slot's payload.
    #[inline]
    pub fn segment(&self, slot: usize, len: usize) -> Segment {
        assert!(slot < self.layout.receives + self.layout.sends && len <= self.layout.capacity);
        let base = self.memory.as_mut_ptr().wrapping_add(slot * self.stride);
        Segment { base, len: self.prefix + len }
    }

    /// The first `len` bytes of a slot's payload.
    #[inline]
    pub fn payload(&self, slot: usize, len: usize) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.segment(slot, len).base.wrapping_add(self.prefix), len)
    }

    /// The payload's share of the length that a completion reports, which counts the prefix.
    #[inline]
    pub fn payload_len(&self, reported: usize) -> usize {
        reported.saturating_sub(self.prefix).min(self.layout.capacity)
    }
}
