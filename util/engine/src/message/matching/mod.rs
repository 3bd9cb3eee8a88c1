//! Finding the oldest receive for a message, and the oldest message for a receive.
//!
//! Receives that ignore the same bits, and alike do or do not name a source, form a *shape*. Within
//! a shape matching is equality, so it is hashed. A program uses few shapes, so the cost does not
//! depend on how much is queued, with or without wildcards.

mod keyed;
#[cfg(test)]
mod tests;

use keyed::{Key, KeyedQueues};

use crate::completion::NO_SOURCE;

/// How many shapes unexpected messages are indexed for. Further ones are served by a scan.
const INDEXED_SHAPES: usize = 8;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default)]
pub struct Label {
    pub tag: u64,
    pub source: u32,
}

/// What a receive accepts.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub label: Label,
    pub ignore: u64,
}

/// The bits of a label that do not count.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    tag: u64,
    source: u32,
}

impl Pattern {
    #[inline(always)]
    pub fn accepts(self, label: Label) -> bool {
        (self.label.tag ^ label.tag) & !self.ignore == 0
            && (self.label.source == NO_SOURCE || self.label.source == label.source)
    }

    #[inline(always)]
    fn shape(self) -> Shape {
        Shape {
            tag: self.ignore,
            source: if self.label.source == NO_SOURCE { u32::MAX } else { 0 },
        }
    }
}

impl Shape {
    #[inline(always)]
    fn key(self, label: Label, index: usize) -> Key {
        Key(label.tag | self.tag, (index as u64) << 32 | u64::from(label.source | self.source))
    }
}

/// Posted receives, by slot number.
#[derive(Default)]
pub struct PostedIndex {
    /// Each with the number of its receives. A key holds its shape's index.
    shapes: Vec<(Shape, u32)>,
    queues: KeyedQueues,
    /// Each slot's place in the order of posting.
    ranks: Vec<u64>,
    next_rank: u64,
}

impl PostedIndex {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    #[inline(always)]
    pub fn push(&mut self, slot: u32, pattern: Pattern) {
        let shape = pattern.shape();
        let index = self
            .shapes
            .iter()
            .position(|known| known.0 == shape)
            .unwrap_or_else(|| self.add(shape));
        self.shapes[index].1 += 1;
        self.queues.push(slot, shape.key(pattern.label, index));
        if slot as usize >= self.ranks.len() {
            self.ranks.resize(slot as usize + 1, 0);
        }
        self.ranks[slot as usize] = self.next_rank;
        self.next_rank += 1;
    }

    /// Makes room for the slots below `count`.
    pub fn reserve(&mut self, count: usize) {
        self.queues.reserve(count);
        self.ranks.reserve_exact(count.saturating_sub(self.ranks.len()));
    }

    #[cold]
    fn add(&mut self, shape: Shape) -> usize {
        while self.shapes.pop_if(|known| known.1 == 0).is_some() {}
        let index = self.shapes.iter().position(|known| known.1 == 0).unwrap_or(self.shapes.len());
        match self.shapes.get_mut(index) {
            Some(unused) => *unused = (shape, 0),
            None => self.shapes.push((shape, 0)),
        }
        index
    }

    /// The oldest receive that accepts the label.
    #[inline(always)]
    pub fn first(&self, label: Label) -> Option<u32> {
        let mut oldest: Option<u32> = None;
        for (index, &(shape, count)) in self.shapes.iter().enumerate() {
            if count > 0
                && let Some(slot) = self.queues.front(shape.key(label, index))
                && oldest.is_none_or(|rival| self.ranks[slot as usize] < self.ranks[rival as usize])
            {
                oldest = Some(slot);
            }
        }
        oldest
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: u32) {
        self.shapes[(self.queues.key(slot).1 >> 32) as usize].1 -= 1;
        self.queues.remove(slot);
    }

    /// The source that a posted receive names, or [`NO_SOURCE`].
    pub fn source(&self, slot: u32) -> u32 {
        self.queues.key(slot).1 as u32
    }

    /// What a posted receive accepts, and how many were indexed before it.
    pub fn entry(&self, slot: u32) -> (Pattern, u64) {
        let Key(tag, rest) = self.queues.key(slot);
        let ignore = self.shapes[(rest >> 32) as usize].0.tag;
        let label = Label { tag: tag & !ignore, source: rest as u32 };
        (Pattern { label, ignore }, self.ranks[slot as usize])
    }

    /// How many receives it has had.
    pub fn pushed(&self) -> u64 {
        self.next_rank
    }

    pub fn names_any_source(&self) -> bool {
        self.shapes.iter().any(|&(shape, count)| count > 0 && shape.source == 0)
    }
}

/// Messages that wait for a receive, by slot number.
#[derive(Default)]
pub struct UnexpectedIndex {
    count: usize,
    labels: Vec<Label>,
    /// All of them, under the default key.
    arrivals: KeyedQueues,
    /// An index for each shape that has been asked for, built on first need.
    indexes: Vec<(Shape, KeyedQueues)>,
}

impl UnexpectedIndex {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn push(&mut self, slot: u32, label: Label) {
        if slot as usize >= self.labels.len() {
            self.labels.resize(slot as usize + 1, Label::default());
        }
        self.labels[slot as usize] = label;
        self.count += 1;
        self.arrivals.push(slot, Key::default());
        for (shape, index) in &mut self.indexes {
            index.push(slot, shape.key(label, 0));
        }
    }

    /// The oldest message that the pattern accepts.
    pub fn first(&mut self, pattern: Pattern) -> Option<u32> {
        let shape = pattern.shape();
        let wanted = shape.key(pattern.label, 0);
        if let Some((_, index)) = self.indexes.iter().find(|known| known.0 == shape) {
            return index.front(wanted);
        }
        let key_of = |slot: u32| shape.key(self.labels[slot as usize], 0);
        let mut arrivals = self.arrivals.iter(Key::default());
        if self.indexes.len() == INDEXED_SHAPES {
            return arrivals.find(|&slot| key_of(slot) == wanted);
        }
        let mut index = KeyedQueues::default();
        arrivals.for_each(|slot| index.push(slot, key_of(slot)));
        let first = index.front(wanted);
        self.indexes.push((shape, index));
        first
    }

    pub fn remove(&mut self, slot: u32) {
        self.count -= 1;
        self.arrivals.remove(slot);
        self.indexes.iter_mut().for_each(|(_, index)| index.remove(slot));
        if self.count == 0 && self.indexes.len() == INDEXED_SHAPES {
            // The shapes in use may have changed.
            self.indexes.clear();
        }
    }

    /// Gives every message its source anew.
    pub fn relabel(&mut self, mut source_of: impl FnMut(u32) -> u32) {
        for slot in self.arrivals.iter(Key::default()) {
            self.labels[slot as usize].source = source_of(slot);
        }
        self.indexes.retain(|(shape, _)| shape.source != 0);
    }
}
