//! The parts of a pool that no slice has.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Ranges of addresses, none of which touches another.
#[derive(Default)]
pub(super) struct FreeRanges {
    ends_by_start: BTreeMap<usize, usize>,
    /// Lengths and starts.
    by_len: BTreeSet<(usize, usize)>,
    total: usize,
}

impl FreeRanges {
    pub(super) fn total(&self) -> usize {
        self.total
    }

    /// Takes `len` bytes at a multiple of `alignment`, from the shortest range that has them.
    pub(super) fn take_any(&mut self, len: usize, alignment: usize) -> Option<Range<usize>> {
        let wanted = self.by_len.range((len, 0)..).find_map(|&(room, start)| {
            let first = start.checked_next_multiple_of(alignment)?;
            (first - start <= room - len).then(|| first..first + len)
        })?;
        self.take(wanted.clone()).then_some(wanted)
    }

    /// Takes a range, if all of it is free.
    pub(super) fn take(&mut self, wanted: Range<usize>) -> bool {
        let Some(free) = self.last_from(wanted.start).filter(|free| wanted.end <= free.end) else {
            return false;
        };
        self.remove(&free);
        self.insert(free.start..wanted.start);
        self.insert(wanted.end..free.end);
        true
    }

    pub(super) fn give(&mut self, mut range: Range<usize>) {
        if let Some(before) = self.last_from(range.start).filter(|it| it.end == range.start) {
            self.remove(&before);
            range.start = before.start;
        }
        if let Some(&end) = self.ends_by_start.get(&range.end) {
            self.remove(&(range.end..end));
            range.end = end;
        }
        self.insert(range);
    }

    /// The last range that starts at or before an address.
    fn last_from(&self, address: usize) -> Option<Range<usize>> {
        self.ends_by_start.range(..=address).next_back().map(|(&start, &end)| start..end)
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.ends_by_start.insert(range.start, range.end);
            self.by_len.insert((range.len(), range.start));
            self.total += range.len();
        }
    }

    fn remove(&mut self, range: &Range<usize>) {
        self.ends_by_start.remove(&range.start);
        self.by_len.remove(&(range.len(), range.start));
        self.total -= range.len();
    }
}
