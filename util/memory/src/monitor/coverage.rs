//! How many watches cover each address, so that pages are released with their last watch.

use std::collections::BTreeMap;
use std::ops::Range;

/// A step function: each key's count holds up to the next key.
#[derive(Default)]
pub(super) struct Coverage(BTreeMap<usize, usize>);

impl Coverage {
    pub fn add(&mut self, range: Range<usize>) {
        self.split(&range);
        self.0.range_mut(range.clone()).for_each(|(_, count)| *count += 1);
        self.join(&range);
    }

    /// Undoes one `add`, and gives the parts that nothing covers any more.
    pub fn remove(&mut self, range: Range<usize>) -> Vec<Range<usize>> {
        self.split(&range);
        self.0.range_mut(range.clone()).for_each(|(_, count)| *count -= 1);
        let steps = self.0.range(range.start..=range.end);
        let bare = steps.clone().zip(steps.skip(1)).filter(|((_, count), _)| **count == 0);
        let bare = bare.map(|((&start, _), (&end, _))| start..end).collect();
        self.join(&range);
        bare
    }

    /// The parts of a range that some watch covers.
    pub fn covered(&self, range: Range<usize>) -> Vec<Range<usize>> {
        if range.is_empty() {
            return Vec::new();
        }
        let first = (range.start, self.before(range.start + 1));
        let inner = self.0.range(range.start + 1..range.end).map(|(&at, &count)| (at, count));
        let ends = inner.clone().map(|(at, _)| at).chain([range.end]);
        let steps = [first].into_iter().chain(inner).zip(ends);
        steps.filter(|((_, count), _)| *count > 0).map(|((start, _), end)| start..end).collect()
    }

    fn before(&self, address: usize) -> usize {
        self.0.range(..address).next_back().map_or(0, |(_, &count)| count)
    }

    fn split(&mut self, range: &Range<usize>) {
        for edge in [range.start, range.end] {
            let count = self.before(edge);
            self.0.entry(edge).or_insert(count);
        }
    }

    fn join(&mut self, range: &Range<usize>) {
        for edge in [range.start, range.end] {
            if self.0.get(&edge) == Some(&self.before(edge)) {
                self.0.remove(&edge);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_no_other_watch_covers_is_released() {
        let mut coverage = Coverage::default();
        [0..10, 3..5, 3..5, 8..12].into_iter().for_each(|range| coverage.add(range));
        assert_eq!(coverage.covered(3..20), [3..5, 5..8, 8..10, 10..12]);
        assert_eq!(coverage.covered(12..20), []);
        assert_eq!(coverage.remove(3..5), []);
        assert_eq!(coverage.remove(0..10), [0..3, 5..8]);
        assert_eq!(coverage.remove(8..12).pop(), Some(8..12));
        assert_eq!(coverage.remove(3..5).pop(), Some(3..5));
        assert!(coverage.0.is_empty());
    }
}
