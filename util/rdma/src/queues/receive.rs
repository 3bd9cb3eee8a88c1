//! The record of a queue's posted receives.

use slab::Slab;
use weft_api::{Completion, Errno, Error, Flags, Message, Result};
use weft_domain::Resources;
use weft_ibverbs::sys::*;

use super::batch::Batch;
use super::send::{UNSUPPORTED_FLAGS, gather, refusal, unregistered};
use super::{Limits, Reporter};
use crate::region::REGISTERED;

pub(super) struct Posted {
    pub completion: Completion,
    pub flags: Flags,
    /// Its place in the order of posting.
    serial: u64,
}

impl Posted {
    /// Stands for the receive that an unsolicited write did not take.
    pub fn none() -> Self {
        Self { completion: Completion::default(), flags: Flags::empty(), serial: 0 }
    }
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

    /// Checks and records a receive, and adds it to the batch, which holds no other queue's. Returns
    /// whether it may wait there for more.
    #[inline]
    pub fn add(
        &mut self,
        message: &Message<'_>,
        limits: &Limits,
        lead: Option<ibv_sge>,
        (batch, queue): (&mut Batch<ibv_recv_wr>, u64),
    ) -> Result<bool> {
        let &Message { buffers, context, flags, .. } = message;
        if flags.intersects(UNSUPPORTED_FLAGS) || buffers.segments.len() > limits.receive_segments {
            return Err(refusal(flags, buffers.segments.len(), limits.receive_segments));
        }
        if self.len() >= limits.receives {
            return Err(Errno::EAGAIN.into());
        }
        let hold = flags.contains(Flags::MORE) && !batch.nearly_full();
        let (segments, skip) = (batch.segments(), usize::from(lead.is_some()));
        segments[0] = lead.unwrap_or_default();
        let (count, all, _) = gather(&buffers, &mut segments[skip..]);
        if all & REGISTERED == 0 {
            return Err(unregistered());
        }
        let work = batch.add(queue);
        (work.wr_id, work.num_sge) =
            (queue | self.posted.vacant_key() as u64, (skip + count) as i32);
        let buffer = buffers.segments.first().map_or(0, |segment| segment.base.addr());
        let completion = Completion {
            context,
            flags: Flags::MSG | Flags::RECV,
            buffer,
            ..Completion::default()
        };
        self.serial += 1;
        self.posted.insert(Posted { completion, flags, serial: self.serial });
        Ok(hold)
    }

    #[inline]
    pub fn take(&mut self, number: u32) -> Option<Posted> {
        self.posted.try_remove(number as usize)
    }

    /// Fails receives that never reached the device.
    pub fn refuse(
        &mut self,
        numbers: &[u32],
        resources: &mut Resources,
        reporter: &Reporter,
        error: &Error,
    ) {
        for posted in numbers.iter().filter_map(|&number| self.take(number)) {
            reporter.fail(resources, posted.completion, error.clone(), 0);
        }
    }

    pub fn fail_all(&mut self, resources: &mut Resources, reporter: &Reporter, error: &Error) {
        let mut all: Vec<_> = self.posted.drain().collect();
        all.sort_unstable_by_key(|posted| posted.serial);
        all.into_iter()
            .for_each(|posted| reporter.fail(resources, posted.completion, error.clone(), 0));
    }
}
