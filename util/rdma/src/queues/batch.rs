//! Work requests that wait, under `FI_MORE`, to ring the device's doorbell together.

use std::ptr;

use weft_ibverbs::sys::*;
use weft_ibverbs::{QueuePair, Refusal, efa};

use super::{SEGMENT_LIMIT, Service, number_in};

const CAPACITY: usize = 16;

/// A kind of work request.
pub(super) trait Work: Default {
    fn id(&self) -> u64;

    fn link(&mut self, segments: *mut ibv_sge, next: *mut Self);
}

macro_rules! work {
    ($($type:ty),*) => {$(
        impl Work for $type {
            fn id(&self) -> u64 {
                self.wr_id
            }

            #[inline]
            fn link(&mut self, segments: *mut ibv_sge, next: *mut Self) {
                (self.sg_list, self.next) = (segments, next);
            }
        }
    )*};
}

work!(ibv_send_wr, ibv_recv_wr);

/// Requests for one work queue. The last place is kept for a receipt. It has no places until
/// [`allocate`](Self::allocate), since most workers only ever join another.
#[derive(Default)]
pub(super) struct Batch<W: Work> {
    /// The work queue, as the ids of its requests begin.
    queue: u64,
    len: usize,
    requests: Box<[W]>,
    segments: Box<[[ibv_sge; SEGMENT_LIMIT]]>,
    /// The peer's memory, for a request whose own place for that holds the peer.
    remotes: Box<[rdma_t]>,
}

// SAFETY: its pointers are to its own arrays, or to address handles, which any thread may use.
unsafe impl<W: Work> Send for Batch<W> {}

impl<W: Work> Batch<W> {
    /// Makes its places, unless it has them.
    pub fn allocate(&mut self) {
        if self.requests.is_empty() {
            self.requests = (0..=CAPACITY).map(|_| W::default()).collect();
            self.segments = vec![Default::default(); CAPACITY + 1].into();
            self.remotes = vec![rdma_t::default(); CAPACITY].into();
        }
    }

    /// The work queue whose requests it holds, if it holds any.
    #[inline]
    pub fn queue(&self) -> Option<u64> {
        (self.len > 0).then_some(self.queue)
    }

    /// Whether one more request fills it.
    #[inline]
    pub fn nearly_full(&self) -> bool {
        self.len + 1 == CAPACITY
    }

    /// The segments of the next request, to be filled in before it is added.
    #[inline]
    pub fn segments(&mut self) -> &mut [ibv_sge; SEGMENT_LIMIT] {
        &mut self.segments[self.len]
    }

    /// Adds a request, which is as the last in its place was until the caller has filled it in.
    #[inline]
    pub fn add(&mut self, queue: u64) -> &mut W {
        let request = &mut self.requests[self.len];
        (self.queue, self.len) = (queue, self.len + 1);
        request
    }

    /// Empties it into `post`. A refusal comes with the numbers of the requests that were not taken.
    #[inline]
    pub fn post_with(
        &mut self,
        post: impl FnOnce(*mut [W]) -> Result<(), Refusal>,
    ) -> Result<(), (weft_api::Error, Vec<u32>)> {
        let len = std::mem::take(&mut self.len);
        let (first, segments) = (self.requests.as_mut_ptr(), self.segments.as_mut_ptr());
        for index in 0..len {
            // SAFETY: every index is below `len`, which is within the arrays.
            unsafe {
                let next = if index + 1 < len { first.add(index + 1) } else { ptr::null_mut() };
                (*first.add(index)).link(segments.add(index).cast(), next);
            }
        }
        post(ptr::slice_from_raw_parts_mut(first, len)).map_err(|Refusal { error, taken }| {
            let refused = self.requests[..len].iter().skip(taken);
            (error, refused.map(|request| number_in(request.id())).collect())
        })
    }
}

impl Batch<ibv_send_wr> {
    /// Gives the next request the peer's memory.
    #[inline]
    pub fn set_remote(&mut self, remote: rdma_t) {
        self.remotes[self.len] = remote;
    }

    /// Hands all to the device.
    ///
    /// # Safety
    /// What the requests name must stay valid until they complete.
    #[inline]
    pub unsafe fn post(
        &mut self,
        pair: &QueuePair,
        service: Service,
    ) -> Result<(), (weft_api::Error, Vec<u32>)> {
        let remotes = &raw const *self.remotes;
        // SAFETY: the caller's promise; the chain is linked, and nothing changes `remotes`.
        self.post_with(|chain| unsafe {
            match service {
                Service::Scalable => {
                    efa::send(pair, &*chain, &*remotes).map_err(|error| Refusal { error, taken: 0 })
                }
                _ => pair.send(chain),
            }
        })
    }
}
