//! The addresses of an address vector: canonical ones, numbered from zero.
//!
//! An address costs its bytes without trailing zeros, an eight-byte entry and a slot of the hash
//! index. The lowest free number is always given out next, as `FI_AV_TABLE` demands.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use weft_api::{Address, Errno, Result, headroom};

/// How many addresses enter the main index together.
const BATCH: usize = 256;

/// What happened to an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressChange {
    /// The number now names an address.
    Inserted(u32),
    /// The number is free.
    Removed(u32),
}

#[derive(Clone, Copy, Default)]
struct Entry {
    offset: u32,
    stored: u8,
    len: u8,
    /// Insertions not yet removed; zero for a free number.
    uses: u16,
}

impl Entry {
    fn bytes(self, arena: &[u8]) -> &[u8] {
        &arena[self.offset as usize..][..self.stored.into()]
    }
}

fn trimmed(address: &[u8]) -> &[u8] {
    &address[..address.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}

#[derive(Default)]
pub struct AddressIndex {
    entries: Vec<Entry>,
    arena: Vec<u8>,
    garbage: usize,
    index: HashTable<u32>,
    /// What the index holds when it has no tombstones.
    index_room: usize,
    /// The newest entries, with their hashes. A large index outgrows the caches, and its misses
    /// overlap only when many entries go in back to back.
    recent: HashTable<(u64, u32)>,
    hasher: DefaultHashBuilder,
    free: BinaryHeap<Reverse<u32>>,
}

impl AddressIndex {
    /// The address of an entry, if that is in use.
    pub fn address(&self, number: u32) -> Option<Address> {
        let entry = self.entries.get(number as usize).filter(|entry| entry.uses > 0)?;
        let mut bytes = entry.bytes(&self.arena).to_vec();
        bytes.resize(entry.len.into(), 0);
        Some(bytes.into())
    }

    /// The entry of a canonical address.
    pub fn find(&self, address: &[u8]) -> Option<u32> {
        let wanted = trimmed(address);
        let same = |&number: &u32| self.entries[number as usize].bytes(&self.arena) == wanted;
        let hash = self.hasher.hash_one(wanted);
        let recent = self.recent.find(hash, |(known, number)| *known == hash && same(number));
        recent.map(|(_, number)| number).or_else(|| self.index.find(hash, same)).copied()
    }

    /// The highest number that the next address could get.
    pub fn end(&self) -> u32 {
        self.entries.len() as u32
    }

    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        (0..).zip(&self.entries).filter(|(_, entry)| entry.uses > 0).map(|(number, _)| number)
    }

    pub fn insert(&mut self, address: &[u8]) -> Result<Option<AddressChange>> {
        if let Some(number) = self.find(address) {
            let uses = &mut self.entries[number as usize].uses;
            *uses = uses.saturating_add(1);
            return Ok(None);
        }
        let len = u8::try_from(address.len())
            .map_err(|_| Errno::EINVAL.because("an address may have at most 255 bytes"))?;
        let stored = trimmed(address);
        self.make_room(stored.len())?;
        let offset = u32::try_from(self.arena.len())
            .map_err(|_| Errno::ENOSPC.because("the address vector holds 4 GiB of addresses"))?;
        self.arena.extend_from_slice(stored);
        let number = self.free.pop().map_or(self.entries.len() as u32, |Reverse(number)| number);
        if number as usize == self.entries.len() {
            self.entries.push(Entry::default());
        }
        self.entries[number as usize] = Entry { offset, stored: stored.len() as u8, len, uses: 1 };
        let hash = self.hasher.hash_one(stored);
        self.recent.insert_unique(hash, (hash, number), |&(hash, _)| hash);
        Ok(Some(AddressChange::Inserted(number)))
    }

    /// Makes sure that a new address of `len` bytes, and its removal, need no table to grow.
    pub fn make_room(&mut self, len: usize) -> Result<()> {
        if self.recent.len() == BATCH {
            self.settle_recent()?;
        }
        if self.free.is_empty() {
            headroom::reserve(&mut self.entries, 1)?;
            if self.free.capacity() <= self.entries.len() {
                headroom::charge(self.entries.capacity() * size_of::<u32>())?;
                self.free.try_reserve_exact(self.entries.capacity()).map_err(headroom::refused)?;
            }
        }
        headroom::reserve(&mut self.arena, len).or_else(|error| {
            // A sixteenth of garbage pays for compacting, as there is no other way.
            if self.garbage < len.max(self.arena.len() / 16) {
                return Err(error);
            }
            self.compact()
        })
    }

    fn settle_recent(&mut self) -> Result<()> {
        let Self { entries, arena, index, index_room, recent, hasher, .. } = self;
        let hash = |&number: &u32| hasher.hash_one(entries[number as usize].bytes(arena));
        let add = |index: &mut HashTable<u32>, batch: &[(u64, u32)]| {
            batch.iter().for_each(|&(known, number)| _ = index.insert_unique(known, number, hash));
        };
        let used = index.len() + recent.len();
        if used <= index.capacity() {
            add(index, &recent.drain().collect::<Vec<_>>());
            return Ok(());
        }
        // Left to grow by itself, the index would reread the addresses in its own random order.
        // Its size counts free entries too, so that rebuilding costs a constant for each insertion.
        if used * 3 / 2 > *index_room {
            let (mut larger, wanted) = (HashTable::new(), entries.len() * 3 / 2);
            let slots = (wanted * 8 / 7).next_power_of_two();
            headroom::charge(slots * (size_of::<u32>() + 1))?;
            larger.try_reserve(wanted, hash).map_err(headroom::refused)?;
            (*index_room, *index) = (larger.capacity(), larger);
        }
        index.clear();
        recent.clear();
        let mut batch = Vec::new();
        for (first, entries) in (0..).step_by(BATCH).zip(entries.chunks(BATCH)) {
            let used = (first..).zip(entries).filter(|(_, entry)| entry.uses > 0);
            batch.clear();
            batch.extend(used.map(|(number, _)| (hash(&number), number)));
            add(index, &batch);
        }
        Ok(())
    }

    pub fn remove(&mut self, number: u32) -> Option<AddressChange> {
        let entry = self.entries.get_mut(number as usize)?;
        entry.uses = entry.uses.checked_sub(1)?;
        if entry.uses > 0 {
            return None;
        }
        let hash = self.hasher.hash_one(entry.bytes(&self.arena));
        match self.recent.find_entry(hash, |&(_, known)| known == number) {
            Ok(recent) => _ = recent.remove(),
            Err(_) => _ = self.index.find_entry(hash, |&known| known == number).ok()?.remove(),
        }
        self.garbage += usize::from(entry.stored);
        self.free.push(Reverse(number));
        // Compacting visits every entry, so it waits until that much garbage pays for it.
        if self.garbage > (self.arena.len() / 2).max(self.entries.len()) {
            // Without memory for that, the garbage stays.
            let _ = self.compact();
        }
        Some(AddressChange::Removed(number))
    }

    /// Moves the addresses in use to the start of the arena, in place.
    fn compact(&mut self) -> Result<()> {
        let mut order = Vec::new();
        order.try_reserve_exact(self.entries.len() - self.free.len()).map_err(headroom::refused)?;
        order.extend(self.numbers());
        order.sort_unstable_by_key(|&number| self.entries[number as usize].offset);
        let mut end = 0;
        for number in order {
            let entry = &mut self.entries[number as usize];
            let (from, len) = (entry.offset as usize, usize::from(entry.stored));
            self.arena.copy_within(from..from + len, end);
            entry.offset = end as u32;
            end += len;
        }
        self.arena.truncate(end);
        self.garbage = 0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn addresses_stay_findable_as_the_index_grows_around_removals() {
        let mut table = AddressIndex::default();
        let mut numbers: Vec<Option<u32>> = Vec::new();
        for host in 0..20 * BATCH {
            let Ok(Some(AddressChange::Inserted(number))) = table.insert(&host.to_be_bytes())
            else {
                panic!("host {host} is not new");
            };
            numbers.push(Some(number));
            // One that is still recent, or one that has long been in the main index.
            let victim = match host % 5 {
                1 => host - 1,
                3 => host / 2,
                _ => continue,
            };
            if let Some(number) = numbers[victim].take() {
                assert_eq!(table.remove(number), Some(AddressChange::Removed(number)));
            }
        }
        for (host, &number) in numbers.iter().enumerate() {
            assert_eq!(table.find(&host.to_be_bytes()), number, "host {host}");
        }
        assert_eq!(table.index.len() + table.recent.len(), numbers.iter().flatten().count());
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn behaves_as_a_plain_list(steps in prop::collection::vec((any::<bool>(), 0u8..12), 0..200)) {
            let mut table = AddressIndex::default();
            let mut plain: Vec<(Vec<u8>, u32)> = Vec::new();
            for (insert, value) in steps {
                if insert {
                    let address = vec![7, 0, value, 0];
                    table.insert(&address).unwrap();
                    let known = plain.iter().position(|(known, uses)| *known == address && *uses > 0);
                    match known.or(plain.iter().position(|(_, uses)| *uses == 0)) {
                        Some(at) => plain[at] = (address, plain[at].1 + 1),
                        None => plain.push((address, 1)),
                    }
                } else {
                    table.remove(value.into());
                    if let Some((_, uses)) = plain.get_mut(usize::from(value)) {
                        *uses = uses.saturating_sub(1);
                    }
                }
                for (number, (address, uses)) in (0..).zip(&plain) {
                    prop_assert_eq!(table.address(number).is_some(), *uses > 0);
                    if *uses > 0 {
                        prop_assert_eq!(&*table.address(number).unwrap(), &address[..]);
                        prop_assert_eq!(table.find(address), Some(number));
                    }
                }
            }
        }
    }
}
