//! The record of a queue's posted receives.

use slab::Slab;
use weft_api::{Completion, Errno, Error, Flags, Message, Result};
use weft_domain::Resources;
use weft_ibverbs::sys::*;

use super::send::{UNSUPPORTED_FLAGS, gather, refusal, unregistered};
use super::{Limits, Reporter, SEGMENT_LIMIT};
use crate::region::REGISTERED;

pub(super) struct Posted {
    pub completion: Completion,
    pub flags: Flags,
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
    pub fn add(
        &mut self,
        message: &Message<'_>,
        limits: &Limits,
        header: Option<ibv_sge>,
        post: impl FnOnce(u32, &[ibv_sge]) -> Result<()>,
    ) -> Result<()> {
        let &Message { buffers, context, flags, .. } = message;
        if flags.intersects(UNSUPPORTED_FLAGS) || buffers.segments.len() > limits.receive_segments {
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

    #[inline]
    pub fn take(&mut self, number: u32) -> Option<Posted> {
        self.posted.try_remove(number as usize)
    }

    pub fn fail_all(&mut self, resources: &mut Resources, reporter: &Reporter, error: &Error) {
        let mut all: Vec<_> = self.posted.drain().collect();
        all.sort_unstable_by_key(|posted| posted.serial);
        all.into_iter()
            .for_each(|posted| reporter.fail(resources, posted.completion, error.clone(), 0));
    }
}
