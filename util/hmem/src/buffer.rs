//! Device memory of our own, for benchmarks and tests.

use weft_api::{Result, Segment, headroom};

use crate::backend::Placement;
use crate::runtimes::backend;

/// An allocation on a device, freed when dropped.
#[derive(Debug)]
pub struct DeviceBuffer {
    placement: Placement,
    segment: Segment,
}

impl DeviceBuffer {
    /// Allocates `len` bytes of unspecified content.
    pub fn new(placement: Placement, len: usize) -> Result<Self> {
        let base = backend(placement.kind)?.allocate(placement.device, len.max(1))?;
        Ok(Self { placement, segment: Segment { base: base as *mut u8, len } })
    }

    /// The device.
    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// The range, which the processor must not touch.
    pub fn segment(&self) -> Segment {
        self.segment
    }

    /// Overwrites the bytes from `offset` on.
    ///
    /// # Panics
    /// If they run past the end.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset <= self.segment.len && bytes.len() <= self.segment.len - offset);
        // SAFETY: the range lies within the allocation.
        unsafe { crate::write(self.placement, self.segment.base.wrapping_add(offset), bytes) }
    }

    /// A copy of all the bytes.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        headroom::reserve(&mut bytes, self.segment.len)?;
        bytes.resize(self.segment.len, 0);
        // SAFETY: the range is the allocation.
        unsafe { crate::read(self.placement, self.segment.base, &mut bytes) }?;
        Ok(bytes)
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        let Placement { kind, device } = self.placement;
        // SAFETY: whoever hands the segment to an operation keeps the buffer until it ends.
        let free =
            backend(kind).and_then(|it| unsafe { it.free(device, self.segment.base as usize) });
        if let Err(error) = free {
            tracing::warn!("device memory was not freed: {error}");
        }
    }
}
