//! Address ranges that may overlap, found in constant time and evicted by the clock algorithm.
//!
//! A range of at most 2^k bytes is filed under the one or two aligned cells of that size that it
//! touches. Whatever covers an address is then one hash probe away for each size in use, however
//! many ranges there are. Most lookups repeat a range's own start, which a second table answers;
//! it is small enough to stay in the processor's cache.
//!
//! A lookup only marks its range, so that threads can make them at once. Eviction takes the oldest
//! range, but gives a marked one a second chance as the newest.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hashbrown::HashTable;
use slab::Slab;
use weft_api::headroom;

const NONE: u32 = u32::MAX;
const SIZES: usize = usize::BITS as usize;

struct Node<T> {
    range: Range<usize>,
    older: u32,
    newer: u32,
    is_marked: AtomicBool,
    value: T,
}

pub(crate) struct Index<T> {
    nodes: Slab<Node<T>>,
    /// A cell's hash and a node, once for each cell that the node touches.
    cells: HashTable<(u64, u32)>,
    starts: HashTable<u32>,
    population: [u32; SIZES],
    /// Bit k is set while `population[k]` is not zero.
    sizes: u64,
    oldest: u32,
    newest: u32,
    bytes: usize,
}

fn size_of_range(range: &Range<usize>) -> u32 {
    (usize::BITS - range.len().saturating_sub(1).leading_zeros()).min(usize::BITS - 1)
}

fn cells_of(range: &Range<usize>, size: u32) -> Range<usize> {
    range.start >> size..((range.end - 1) >> size) + 1
}

#[inline]
fn hash(size: u32, cell: usize) -> u64 {
    let product = u128::from((cell as u64) << 6 | u64::from(size)) * 0x9E37_79B9_7F4A_7C15;
    product as u64 ^ (product >> 64) as u64
}

fn set_bits(mut bits: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros())?;
        bits &= bits - 1;
        Some(lowest)
    })
}

impl<T> Index<T> {
    pub fn new() -> Self {
        Self {
            nodes: Slab::new(),
            cells: HashTable::new(),
            starts: HashTable::new(),
            population: [0; SIZES],
            sizes: 0,
            oldest: NONE,
            newest: NONE,
            bytes: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// The lengths of all ranges, added up.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Range<usize>, &T)> {
        self.nodes.iter().map(|(_, node)| (&node.range, &node.value))
    }

    /// Whether there is memory for one more range, with its two cells and its start.
    pub fn may_grow(&self) -> bool {
        let (len, capacity) = (self.nodes.len(), self.nodes.capacity());
        headroom::charge_doubling::<(Node<T>, [(u64, u32); 3])>(len, capacity).is_ok()
    }

    /// Adds a range that is not empty, as the newest.
    pub fn insert(&mut self, range: Range<usize>, value: T) {
        let size = size_of_range(&range);
        let cells = cells_of(&range, size);
        self.bytes += range.len();
        let node = Node { range, older: NONE, newer: NONE, is_marked: false.into(), value };
        let id = self.nodes.insert(node) as u32;
        for cell in cells {
            self.cells.insert_unique(hash(size, cell), (hash(size, cell), id), |entry| entry.0);
        }
        let by_start = |&id: &u32| hash(0, self.nodes[id as usize].range.start);
        self.starts.insert_unique(by_start(&id), id, by_start);
        self.population[size as usize] += 1;
        self.sizes |= 1 << size;
        self.append(id);
    }

    /// Finds an accepted value whose range holds all of `wanted`, and marks it.
    #[inline]
    pub fn touch(&self, wanted: &Range<usize>, accept: impl Fn(&T) -> bool) -> Option<&T> {
        let suits = |&id: &u32| {
            let Node { range, value, .. } = &self.nodes[id as usize];
            range.start <= wanted.start && wanted.end <= range.end && accept(value)
        };
        let id = self.starts.find(hash(0, wanted.start), suits).copied().or_else(|| {
            set_bits(self.sizes & u64::MAX << size_of_range(wanted)).find_map(|size| {
                let hash = hash(size, wanted.start >> size);
                Some(self.cells.find(hash, |(filed, id)| *filed == hash && suits(id))?.1)
            })
        })?;
        let Node { is_marked, value, .. } = &self.nodes[id as usize];
        // A store would take the line from the other threads.
        if !is_marked.load(Relaxed) {
            is_marked.store(true, Relaxed);
        }
        Some(value)
    }

    pub fn remove_oldest(&mut self) -> Option<T> {
        while std::mem::take(self.nodes.get_mut(self.oldest as usize)?.is_marked.get_mut()) {
            let id = self.oldest;
            self.unlink(id);
            self.append(id);
        }
        Some(self.remove(self.oldest))
    }

    /// Moves to `removed` every value that overlaps `changed` and is chosen.
    pub fn remove_overlapping(
        &mut self,
        changed: &Range<usize>,
        choose: impl Fn(&T) -> bool,
        removed: &mut Vec<T>,
    ) {
        if changed.is_empty() {
            return;
        }
        let probes = set_bits(self.sizes).map(|size| cells_of(changed, size).len());
        let mut ids: Vec<u32> = if probes.fold(0, usize::saturating_add) > self.len() {
            self.nodes.iter().map(|(id, _)| id as u32).collect()
        } else {
            set_bits(self.sizes)
                .flat_map(|size| cells_of(changed, size).map(move |cell| hash(size, cell)))
                .flat_map(|hash| self.cells.iter_hash(hash).map(|entry| entry.1))
                .collect()
        };
        ids.retain(|&id| {
            let Node { range, value, .. } = &self.nodes[id as usize];
            range.start < changed.end && changed.start < range.end && choose(value)
        });
        ids.sort_unstable();
        ids.dedup();
        removed.extend(ids.into_iter().map(|id| self.remove(id)));
    }

    fn remove(&mut self, id: u32) -> T {
        self.unlink(id);
        let Node { range, value, .. } = self.nodes.remove(id as usize);
        let size = size_of_range(&range);
        for hash in cells_of(&range, size).map(|cell| hash(size, cell)) {
            if let Ok(entry) = self.cells.find_entry(hash, |&entry| entry == (hash, id)) {
                entry.remove();
            }
        }
        if let Ok(entry) = self.starts.find_entry(hash(0, range.start), |&known| known == id) {
            entry.remove();
        }
        self.bytes -= range.len();
        self.population[size as usize] -= 1;
        if self.population[size as usize] == 0 {
            self.sizes &= !(1 << size);
        }
        value
    }

    fn unlink(&mut self, id: u32) {
        let Node { older, newer, .. } = self.nodes[id as usize];
        *self.nodes.get_mut(older as usize).map_or(&mut self.oldest, |node| &mut node.newer) =
            newer;
        *self.nodes.get_mut(newer as usize).map_or(&mut self.newest, |node| &mut node.older) =
            older;
    }

    fn append(&mut self, id: u32) {
        let older = std::mem::replace(&mut self.newest, id);
        *self.nodes.get_mut(older as usize).map_or(&mut self.oldest, |node| &mut node.newer) = id;
        let node = &mut self.nodes[id as usize];
        (node.older, node.newer) = (older, NONE);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 200,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn behaves_like_a_list_with_second_chances(
            steps in prop::collection::vec((0..8, 0..2000_usize, 1..600_usize, 0..8_usize), 1..200),
        ) {
            let mut index = Index::new();
            let mut list: Vec<(Range<usize>, usize)> = Vec::new();
            let mut marked = std::collections::HashSet::new();
            for (name, (action, start, len, shrink)) in steps.into_iter().enumerate() {
                let range = start..start + (len >> shrink).max(1);
                match action {
                    0..=3 => {
                        index.insert(range.clone(), name);
                        list.push((range, name));
                    }
                    4 | 5 => {
                        let covers = |held: &Range<usize>| held.start <= start && range.end <= held.end;
                        match index.touch(&range, |name| name % 3 != 0) {
                            Some(&found) => {
                                let entry = list.iter().find(|e| e.1 == found).unwrap();
                                prop_assert!(covers(&entry.0) && found % 3 != 0);
                                marked.insert(found);
                            }
                            None => prop_assert!(!list.iter().any(|e| covers(&e.0) && e.1 % 3 != 0)),
                        }
                    }
                    6 => {
                        let mut removed = Vec::new();
                        index.remove_overlapping(&range, |_| true, &mut removed);
                        let overlapping = list.extract_if(.., |e| e.0.start < range.end && start < e.0.end);
                        let mut expected: Vec<_> = overlapping.map(|entry| entry.1).collect();
                        removed.sort_unstable();
                        expected.sort_unstable();
                        prop_assert_eq!(removed, expected);
                    }
                    _ => {
                        while list.first().is_some_and(|entry| marked.remove(&entry.1)) {
                            list.rotate_left(1);
                        }
                        prop_assert_eq!(index.remove_oldest(), (!list.is_empty()).then(|| list.remove(0).1));
                    }
                }
                prop_assert_eq!(index.len(), list.len());
                prop_assert_eq!(index.bytes(), list.iter().map(|entry| entry.0.len()).sum::<usize>());
            }
        }
    }
}
