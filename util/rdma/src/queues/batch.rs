//! Work requests that wait, under `FI_MORE`, to ring the device's doorbell together.

use std::ptr;

use weft_api::Error;
use weft_ibverbs::sys::*;
use weft_ibverbs::{QueuePair, efa};

use super::{SEGMENT_LIMIT, Service};

const CAPACITY: usize = 16;

/// Requests for one pair.
pub(super) struct Batch {
    pair: usize,
    len: usize,
    requests: Box<[ibv_send_wr; CAPACITY]>,
    sources: Box<[rdma_t; CAPACITY]>,
    segments: Box<[[ibv_sge; SEGMENT_LIMIT]; CAPACITY]>,
}

// SAFETY: its pointers are to its own arrays, or to address handles, which any thread may use.
unsafe impl Send for Batch {}

impl Batch {
    pub fn new() -> Self {
        Self {
            pair: 0,
            len: 0,
            requests: Box::default(),
            sources: Box::default(),
            segments: Box::default(),
        }
    }

    /// The key of the pair whose requests it holds.
    #[inline]
    pub fn pair(&self) -> usize {
        self.pair
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether one more request fills it.
    #[inline]
    pub fn nearly_full(&self) -> bool {
        self.len + 1 == CAPACITY
    }

    /// The next request, to be filled in and then added with [`keep`](Self::keep).
    #[inline]
    pub fn next(&mut self) -> (&mut ibv_send_wr, &mut rdma_t, &mut [ibv_sge; SEGMENT_LIMIT]) {
        (&mut self.requests[self.len], &mut self.sources[self.len], &mut self.segments[self.len])
    }

    #[inline]
    pub fn keep(&mut self, pair: usize) {
        (self.pair, self.len) = (pair, self.len + 1);
    }

    /// Hands all to the device. On failure, also says how many at the end it did not take.
    ///
    /// # Safety
    /// What the requests name must stay valid until they complete.
    #[inline]
    pub unsafe fn post(
        &mut self,
        pair: &QueuePair,
        service: Service,
    ) -> Result<(), (Error, usize)> {
        let len = std::mem::take(&mut self.len);
        let (first, segments) = (self.requests.as_mut_ptr(), self.segments.as_mut_ptr());
        // SAFETY: the caller's promise; every index is below `len`, which is within the arrays.
        unsafe {
            for index in 0..len {
                (*first.add(index)).sg_list = segments.add(index).cast();
                (*first.add(index)).next =
                    if index + 1 < len { first.add(index + 1) } else { ptr::null_mut() };
            }
            if service == Service::Scalable {
                return efa::send(pair, &self.requests[..len], &self.sources[..len])
                    .map_err(|error| (error, len));
            }
            pair.send(first)
                .map_err(|(error, refused)| (error, len - refused.offset_from_unsigned(first)))
        }
    }
}
