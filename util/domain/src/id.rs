//! The names of a domain's objects. None is given out twice, so an object keeps its name when its
//! worker joins another, and a stale name leads nowhere.

use std::hint::cold_path;
use std::num::NonZeroU64;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

/// The name of one object in a domain. It is its own hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(NonZeroU64);

impl Id {
    /// The name of nothing.
    pub const NONE: Self = Self(NonZeroU64::MAX);

    /// It as a number, for the application or the kernel to hand back.
    pub fn to_bits(self) -> u64 {
        self.0.get()
    }

    /// The reverse. Any number will do.
    pub fn from_bits(bits: u64) -> Self {
        NonZeroU64::new(bits).map_or(Self::NONE, Self)
    }
}

/// Gives out the names of one domain.
#[derive(Clone, Default)]
pub(crate) struct IdSource(Arc<AtomicU64>);

impl IdSource {
    pub fn next(&self) -> Id {
        // Fibonacci hashing, with the good bits moved to where a mask finds them.
        let count = self.0.fetch_add(1, Relaxed) + 1;
        Id::from_bits(count.wrapping_mul(0x9e37_79b9_7f4a_7c15).reverse_bits())
    }
}

/// A worker's objects of one kind. A lookup costs about as much as indexing a vector, and no two
/// objects share a cache line, though one thread may have opened those of many workers.
pub struct IdMap<T> {
    /// Most workers have one of a kind, which is found here with two loads fewer.
    first: Slot<T>,
    /// Open addressing. Their number is zero or a power of two, and at least half are empty.
    slots: Box<[Slot<T>]>,
    len: usize,
}

type Slot<T> = Option<(Id, Box<CachePadded<T>>)>;

impl<T> Default for IdMap<T> {
    fn default() -> Self {
        Self { first: None, slots: Box::default(), len: 0 }
    }
}

impl<T> IdMap<T> {
    /// How many objects it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    fn is_first(&self, id: Id) -> bool {
        matches!(self.first, Some((known, _)) if known == id)
    }

    #[inline(always)]
    fn wrap(&self, place: usize) -> usize {
        place & self.slots.len().wrapping_sub(1)
    }

    /// The slot that has the id, or else the empty one where it would go.
    #[inline(always)]
    fn place(&self, id: Id) -> usize {
        self.find(id).unwrap_or_else(|empty| empty)
    }

    /// The same, saying which. It makes no call, so that a fast path need save no registers.
    #[inline(always)]
    fn find(&self, id: Id) -> Result<usize, usize> {
        let mut place = self.wrap(id.to_bits() as usize);
        while let Some(Some((known, _))) = self.slots.get(place) {
            if *known == id {
                return Ok(place);
            }
            cold_path();
            place = self.wrap(place + 1);
        }
        Err(place)
    }

    /// The object with that name, if it is here.
    #[inline(always)]
    pub fn get(&self, id: Id) -> Option<&T> {
        match &self.first {
            Some((known, value)) if *known == id => Some(value),
            _ => Some(&self.slots.get(self.find(id).ok()?)?.as_ref()?.1),
        }
    }

    /// The same, to change it.
    #[inline(always)]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        if self.is_first(id) {
            return Some(&mut self.first.as_mut()?.1);
        }
        let place = self.find(id).ok()?;
        Some(&mut self.slots.get_mut(place)?.as_mut()?.1)
    }

    /// Adds an object, unless there is one of that name. Returns the name.
    pub fn insert(&mut self, id: Id, value: T) -> Id {
        self.put(id, Box::new(CachePadded::new(value)));
        id
    }

    fn put(&mut self, id: Id, value: Box<CachePadded<T>>) {
        if self.get(id).is_some() {
            return;
        }
        self.len += 1;
        if self.first.is_none() {
            self.first = Some((id, value));
            return;
        }
        if 2 * self.len > self.slots.len() {
            let larger = (0..(2 * self.slots.len()).max(8)).map(|_| None).collect();
            for entry in std::mem::replace(&mut self.slots, larger).into_iter().flatten() {
                self.settle(entry);
            }
        }
        self.settle((id, value));
    }

    fn settle(&mut self, entry: (Id, Box<CachePadded<T>>)) {
        let place = self.place(entry.0);
        self.slots[place] = Some(entry);
    }

    /// Takes over all that another has.
    pub fn absorb(&mut self, other: Self) {
        let entries = other.first.into_iter().chain(other.slots.into_iter().flatten());
        entries.for_each(|(id, value)| self.put(id, value));
    }

    /// Takes an object out.
    pub fn remove(&mut self, id: Id) -> Option<T> {
        if let Some((_, value)) = self.first.take_if(|first| first.0 == id) {
            self.len -= 1;
            return Some(value.into_inner());
        }
        let mut place = self.place(id);
        let (_, value) = self.slots.get_mut(place)?.take()?;
        self.len -= 1;
        // The gap would hide those that came after it.
        loop {
            place = self.wrap(place + 1);
            let Some(later) = self.slots[place].take() else { return Some(value.into_inner()) };
            self.settle(later);
        }
    }

    /// All of them, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.first.iter().chain(self.slots.iter().flatten()).map(|(id, value)| (*id, &***value))
    }

    /// The same, to change them.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Id, &mut T)> {
        self.first
            .iter_mut()
            .chain(self.slots.iter_mut().flatten())
            .map(|(id, value)| (*id, &mut ***value))
    }
}

impl<T> Index<Id> for IdMap<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id) -> &T {
        self.get(id).expect("the worker has that object")
    }
}

impl<T> IndexMut<Id> for IdMap<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.get_mut(id).expect("the worker has that object")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_names_of_every_sixteenth_object_rarely_collide() {
        let (source, mut map) = (IdSource::default(), IdMap::default());
        (0..16_000).map(|_| source.next()).step_by(16).for_each(|id| _ = map.insert(id, ()));
        let at_home = map.iter().filter(|&(id, ())| map.place(id) == map.wrap(id.0.get() as usize));
        assert!(at_home.count() > 750);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn behaves_as_a_plain_map(steps in prop::collection::vec((any::<bool>(), 1u64..24), 0..200)) {
            // These collide, and wrap around the table's end.
            let name = |number: u64| Id::from_bits(number * 4 + 3);
            let (mut map, mut plain) = (IdMap::default(), BTreeMap::new());
            for (step, (inserts, number)) in steps.into_iter().enumerate() {
                if inserts {
                    plain.entry(map.insert(name(number), step)).or_insert(step);
                } else {
                    prop_assert_eq!(map.remove(name(number)), plain.remove(&name(number)));
                }
                for id in (1..24).map(name).chain([Id::NONE]) {
                    prop_assert_eq!(map.get(id), plain.get(&id));
                }
                prop_assert_eq!((map.len(), map.iter().count()), (plain.len(), plain.len()));
            }
        }
    }
}
