//! The receive side.

use slab::Slab;
use weft_api::{Completion, Errno, Error, Flags, Message, Result};
use weft_domain::Resources;
use weft_ibverbs::sys::*;

use super::report::error_of;
use super::send::{BEYOND_THE_DEVICE, gather, refusal, unregistered};
use super::{
    Limits, Notice, Pair, PairId, Queues, RECEIVE, ROUTING_HEADER, Reporter, SEGMENT_LIMIT, SHARED,
    Service, Shared, SharedId, request_id,
};
use crate::region::REGISTERED;

struct Posted {
    completion: Completion,
    flags: Flags,
    /// Its place in the order of posting.
    serial: u64,
}

/// A queue's posted receives.
#[derive(Default)]
pub(super) struct Receives {
    posted: Slab<Posted>,
    serial: u64,
}

impl Receives {
    pub fn len(&self) -> usize {
        self.posted.len()
    }

    /// Checks and records a receive, which `post` gives to the device under a number.
    #[inline]
    fn add(
        &mut self,
        message: &Message<'_>,
        limits: &Limits,
        header: Option<ibv_sge>,
        post: impl FnOnce(u32, &[ibv_sge]) -> Result<()>,
    ) -> Result<()> {
        let &Message { buffers, context, flags, .. } = message;
        if flags.intersects(BEYOND_THE_DEVICE) || buffers.segments.len() > limits.receive_segments {
            return Err(refusal(flags, buffers.segments.len(), limits.receive_segments));
        }
        if self.len() >= limits.receives {
            return Err(Errno::EAGAIN.into());
        }
        let mut segments = [header.unwrap_or_default(); SEGMENT_LIMIT];
        let skip = usize::from(header.is_some());
        let (count, all, _) = gather(&buffers, &mut segments[skip..]);
        if all & REGISTERED == 0 {
            return Err(unregistered());
        }
        post(self.posted.vacant_key() as u32, &segments[..skip + count])?;
        let buffer = buffers.segments.first().map_or(0, |segment| segment.base.addr());
        let completion = Completion {
            context,
            flags: Flags::MSG | Flags::RECV,
            buffer,
            ..Completion::default()
        };
        self.serial += 1;
        self.posted.insert(Posted { completion, flags, serial: self.serial });
        Ok(())
    }

    pub fn abandon(&mut self, resources: &mut Resources, reporter: &Reporter, error: &Error) {
        let mut all: Vec<_> = self.posted.drain().collect();
        all.sort_unstable_by_key(|posted| posted.serial);
        all.into_iter()
            .for_each(|posted| reporter.fail(resources, posted.completion, error.clone(), 0));
    }
}

impl Queues {
    /// Posts a receive to a pair, or to the shared queue that it takes from.
    ///
    /// # Safety
    /// As for the posting calls of [`weft_api::Endpoint`].
    #[inline]
    pub(crate) unsafe fn receive(&mut self, id: PairId, message: &Message<'_>) -> Result<()> {
        let plan = &self.pairs[id.0].plan;
        if let Some(shared) = plan.shared {
            // SAFETY: the caller's promise.
            return unsafe { self.receive_shared(shared, message) };
        }
        let header = (plan.service == Service::Datagram).then(|| self.sink(ROUTING_HEADER));
        let Pair { device, plan, receives, .. } = &mut self.pairs[id.0];
        let device = device.as_ref().map_err(Error::clone)?;
        receives.add(message, &plan.limits, header, |number, segments| {
            // SAFETY: the caller's promise; the sink outlives every pair.
            unsafe { device.receive(request_id(RECEIVE, id.0, number), segments) }
        })
    }

    /// Posts a receive to a shared queue.
    ///
    /// # Safety
    /// As for the posting calls of [`weft_api::Endpoint`].
    #[inline]
    pub unsafe fn receive_shared(&mut self, id: SharedId, message: &Message<'_>) -> Result<()> {
        let Shared { device, limits, receives, .. } = &mut self.shared[id.0];
        receives.add(message, limits, None, |number, segments| {
            // SAFETY: the caller's promise.
            unsafe { device.receive(request_id(RECEIVE | SHARED, id.0, number), segments) }
        })
    }

    #[inline]
    pub(super) fn received(
        &mut self,
        resources: &mut Resources,
        queue: usize,
        number: u32,
        entry: &ibv_wc,
    ) {
        let (receives, key) = match entry.wr_id & SHARED {
            0 => (self.pairs.get_mut(queue).map(|pair| &mut pair.receives), Some(queue)),
            _ => (
                self.shared.get_mut(queue).map(|shared| &mut shared.receives),
                self.sharers.get(&entry.qp_num).copied(),
            ),
        };
        let posted = receives.and_then(|receives| receives.posted.try_remove(number as usize));
        let Some((Posted { mut completion, flags, .. }, key)) = posted.zip(key) else { return };
        let Pair { plan, heard_from_peer, .. } = &mut self.pairs[key];
        if entry.status != IBV_WC_SUCCESS {
            plan.receive.fail(resources, completion, error_of(entry), entry.status);
            return self.after_error(key, entry);
        }
        if !std::mem::replace(heard_from_peer, true) {
            self.notices.push((plan.owner, Notice::FirstData));
        }
        let header = if plan.service == Service::Datagram { ROUTING_HEADER } else { 0 };
        completion.len = (entry.byte_len as usize).saturating_sub(header);
        let written = entry.opcode == IBV_WC_RECV_RDMA_WITH_IMM;
        if written {
            (completion.flags, completion.buffer) = (Flags::RMA | Flags::REMOTE_WRITE, 0);
        }
        let with_data = entry.wc_flags & IBV_WC_WITH_IMM != 0;
        if with_data {
            completion.flags |= Flags::REMOTE_CQ_DATA;
            completion.data = u32::from_be(entry.imm_data).into();
        }
        plan.receive.succeed(
            resources,
            completion,
            completion.len,
            with_data || plan.receive.wants_entry(flags),
        );
    }
}
