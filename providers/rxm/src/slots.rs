//! A connection's buffers, and the contexts that name its operations below.
//!
//! Slots are numbered receives first, then sends, then reads, which have no buffer. While a slot's
//! operation is under way, its buffer and context belong to the provider below.

use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use weft_api::{Access, Context, Descriptor, MemoryRegion, Placement, Result, Segment};
use weft_transport::LinkId;

use crate::lower::Lower;

#[repr(C)]
struct Record {
    /// A `struct fi_context2`, for providers that ask for one.
    scratch: [AtomicUsize; 8],
    link: LinkId,
    slot: usize,
}

struct Memory(NonNull<[u8]>);

// SAFETY: it is an owned allocation of plain bytes.
unsafe impl Send for Memory {}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

pub struct Slots {
    /// Before the memory, so that it is dropped first.
    _region: Option<Arc<dyn MemoryRegion>>,
    memory: Memory,
    records: Arc<[Record]>,
    pub descriptor: Descriptor,
    frame_len: usize,
}

impl Slots {
    pub fn new(lower: &Lower, link: LinkId) -> Result<Self> {
        let shape = lower.shape;
        let buffers = shape.receives + shape.sends;
        let memory =
            Memory(Box::leak(vec![0; buffers * shape.frame_len].into_boxed_slice()).into());
        let whole = Segment { base: memory.0.as_ptr().cast(), len: memory.0.len() };
        // SAFETY: the region is dropped before the memory.
        let region = unsafe {
            lower.register_local((whole, Placement::default()), Access::SEND | Access::RECV)
        }?;
        let record = |slot| Record { scratch: Default::default(), link, slot };
        Ok(Self {
            descriptor: region.as_ref().map(|region| region.descriptor()).unwrap_or_default(),
            _region: region,
            memory,
            records: (0..buffers + shape.reads).map(record).collect(),
            frame_len: shape.frame_len,
        })
    }

    #[inline]
    pub fn context(&self, slot: usize) -> Context {
        Context(ptr::from_ref(&self.records[slot]).expose_provenance())
    }

    /// The link and the slot that a context names.
    ///
    /// # Safety
    /// The context is zero, or came from slots that are still alive.
    #[inline]
    pub unsafe fn owner(context: Context) -> Option<(LinkId, usize)> {
        // SAFETY: the caller's promise.
        let record = unsafe { ptr::with_exposed_provenance::<Record>(context.0).as_ref() }?;
        Some((record.link, record.slot))
    }

    /// The first `len` bytes of a slot's buffer.
    #[inline]
    pub fn segment(&self, slot: usize, len: usize) -> Segment {
        assert!(len <= self.frame_len && (slot + 1) * self.frame_len <= self.memory.0.len());
        Segment {
            base: self.memory.0.as_ptr().cast::<u8>().wrapping_add(slot * self.frame_len),
            len,
        }
    }

    /// # Safety
    /// The slot has no operation under way.
    #[inline]
    pub unsafe fn bytes(&mut self, slot: usize, len: usize) -> &mut [u8] {
        // SAFETY: the segment is within the allocation, and nobody else uses it.
        unsafe { slice::from_raw_parts_mut(self.segment(slot, len).base, len) }
    }
}
