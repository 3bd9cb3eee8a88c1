//! Finds an open region by an address in it.

use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock};

use weft_api::Segment;

use super::region::{Pinned, WhileOpen};

#[derive(Default)]
pub struct RegionIndex(RwLock<Index>);

#[derive(Default)]
struct Index {
    /// Under a serial number too, since regions may start at one address. Each has its length.
    regions: BTreeMap<(usize, u64), (usize, WhileOpen)>,
    serial: u64,
    /// The count at which those that have closed are next swept out.
    sweep_at: usize,
}

impl RegionIndex {
    pub fn add(&self, segment: Segment, pinned: &Pinned) {
        let index = &mut *self.0.write().unwrap_or_else(PoisonError::into_inner);
        if index.regions.len() >= index.sweep_at {
            index.regions.retain(|_, (_, region)| region.with_registration(|_| ()).is_some());
            index.sweep_at = 2 * index.regions.len() + 16;
        }
        index.serial += 1;
        index
            .regions
            .insert((segment.base.addr(), index.serial), (segment.len, pinned.while_open()));
    }

    /// Tries `action` on the regions that cover the range, some of which may have closed.
    pub fn find_map<T>(
        &self,
        range: Segment,
        action: impl Fn(&WhileOpen) -> Option<T>,
    ) -> Option<T> {
        let index = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let (start, end) = (range.base.addr(), range.base.addr() + range.len);
        let mut before = index.regions.range(..=(start, u64::MAX)).rev();
        before
            .find_map(|((first, _), (len, region))| (end <= first + len).then(|| action(region))?)
    }
}
