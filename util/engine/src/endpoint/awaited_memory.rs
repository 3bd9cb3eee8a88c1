//! The memory that an endpoint's receives wait to have filled.
//!
//! An access may overtake a message only if nobody could tell, which is if it lies apart from this.

use std::ops::Range;

use weft_api::headroom;

use super::{EndpointState, WorkerState};
use crate::memory::Buffer;

pub struct AwaitedMemory {
    /// In rising order, and apart from each other.
    ranges: Vec<Range<usize>>,
    /// Whether any region overlaps them, once that has been asked.
    meets_regions: Option<bool>,
    generation: u64,
}

/// It grows with each receive and each region, which an application may add without a poll.
fn generation(state: &EndpointState, worker: &WorkerState) -> u64 {
    let posts = state.rx.all().map(|it| worker.rx_contexts[it.rx].posted.posts());
    posts.sum::<u64>() + worker.regions.opened()
}

impl AwaitedMemory {
    pub fn of(state: &EndpointState, worker: &WorkerState) -> Self {
        let posted = state.rx.all().flat_map(|it| worker.rx_contexts[it.rx].posted.buffers());
        let matched = state.deliveries().map(|delivery| &delivery.buffer);
        let mut ranges = Vec::new();
        for range in posted.chain(matched.copied()).flat_map(|it| Buffer::addresses(&it)) {
            if headroom::reserve(&mut ranges, 1).is_err() {
                ranges = Vec::from_iter(std::iter::once(0..usize::MAX));
                break;
            }
            ranges.push(range);
        }
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|later, earlier| {
            let joins = later.start <= earlier.end;
            earlier.end = if joins { earlier.end.max(later.end) } else { earlier.end };
            joins
        });
        Self { ranges, meets_regions: None, generation: generation(state, worker) }
    }

    pub fn is_current(&self, state: &EndpointState, worker: &WorkerState) -> bool {
        self.generation == generation(state, worker)
    }

    pub fn meets(&self, range: Range<usize>) -> bool {
        let next = self.ranges.partition_point(|own| own.end <= range.start);
        self.ranges.get(next).is_some_and(|own| own.start < range.end)
    }

    pub fn meets_regions(&mut self, worker: &WorkerState) -> bool {
        let meets = || worker.regions.any_address(|range| self.meets(range));
        let meets = self.meets_regions.unwrap_or_else(meets);
        *self.meets_regions.insert(meets)
    }
}
