//! A receive queue that several pairs take from.

use std::sync::Arc;

use weft_api::{Message, Result};
use weft_domain::{Id, Resources};
use weft_ibverbs::SharedReceiveQueue;
use weft_ibverbs::sys::*;

use super::batch::Batch;
use super::pool::Reservation;
use super::receive::{Posted, Receives};
use super::{Limits, Reporter};

pub(super) struct Shared {
    device: Arc<SharedReceiveQueue>,
    limits: Limits,
    reservation: Reservation,
    receives: Receives,
    /// The pair that last took a receive, whose queue stands for those of all that share.
    last_taker: Option<Id>,
}

impl Shared {
    pub fn new(device: Arc<SharedReceiveQueue>, limits: Limits, reservation: Reservation) -> Self {
        Self { device, limits, reservation, receives: Receives::default(), last_taker: None }
    }

    pub fn device(&self) -> &Arc<SharedReceiveQueue> {
        &self.device
    }

    pub fn reservation(&self) -> &Reservation {
        &self.reservation
    }

    #[inline]
    pub fn last_taker(&self) -> Option<Id> {
        self.last_taker
    }

    /// Forgets a pair that has closed.
    pub fn forget(&mut self, pair: Id) {
        self.last_taker.take_if(|key| *key == pair);
    }

    /// How many more receives it takes.
    pub fn room(&self) -> usize {
        self.limits.receives - self.receives.len()
    }

    /// As [`Receives::add`].
    #[inline]
    pub fn add(
        &mut self,
        message: &Message<'_>,
        lead: Option<ibv_sge>,
        to: (&mut Batch<ibv_recv_wr>, u64),
    ) -> Result<bool> {
        self.receives.add(message, &self.limits, lead, to)
    }

    /// Hands the device a batch of its receives, and fails those that it refuses.
    ///
    /// # Safety
    /// Their memory must stay writable until they complete.
    #[inline]
    pub unsafe fn post(
        &mut self,
        resources: &mut Resources,
        batch: &mut Batch<ibv_recv_wr>,
        reporter: &Reporter,
    ) -> Result<()> {
        // SAFETY: the caller's promise; the chain is linked.
        batch.post_with(|chain| unsafe { self.device.receive(chain) }).map_err(
            |(error, refused)| {
                self.receives.refuse(&refused, resources, reporter, &error);
                error
            },
        )
    }

    /// Takes a receive out of the record, for the pair that has used it.
    #[inline]
    pub fn take(&mut self, number: u32, taker: Option<Id>) -> Option<Posted> {
        self.last_taker = taker.or(self.last_taker);
        self.receives.take(number)
    }
}
