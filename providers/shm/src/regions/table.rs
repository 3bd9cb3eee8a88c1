//! The table in which a domain publishes its regions. Only the domain writes it, and never reads it.
//!
//! It is a series of hash tables, each four times as large as the last. A region goes in the first
//! whose bucket for its key has room, so few regions touch few pages, and no entry ever moves.
//!
//! | Offset | Content |
//! |---|---|
//! | 0 | The address of the domain's canary |
//! | 8 | How many levels have been used |
//! | 512 | Buckets of eight entries. An entry is a line: serial number, key, base, address, length, rights. |
//!
//! Peers map it read-only, where only relaxed loads are allowed. So they order theirs with fences.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use weft_api::Access;

use crate::memory::{LINE, Memory};

const CANARY: usize = 0;
const DEPTH: usize = 8;
const WAYS: usize = u8::BITS as usize;
const BUCKET: usize = WAYS * LINE;
/// The first bucket of each level, and the end of the last. The head and the first level are a page.
const LEVELS: [usize; 6] = [1, 8, 40, 168, 680, 2728];
const BUCKETS: usize = LEVELS[LEVELS.len() - 1];

/// The bytes in a table.
pub const LEN: usize = BUCKETS * BUCKET;

/// Tells a region from all others that its domain has had. It is never zero.
pub type Serial = u64;

/// Among the rights of a region that the kernel cannot copy, and a device can.
pub const ON_DEVICE: Access = Access::from_bits_retain(1 << 63);

/// What peers know of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: u64,
    /// What peers call its first byte.
    pub base: u64,
    /// Where that byte is in its process.
    pub address: u64,
    pub len: u64,
    pub rights: Access,
}

impl Entry {
    pub fn is_on_device(&self) -> bool {
        self.rights.contains(ON_DEVICE)
    }

    /// Where an access starts in the region's process, if the region allows it.
    pub fn locate(&self, address: u64, len: usize, right: Access) -> Option<u64> {
        let offset = address.checked_sub(self.base)?;
        (self.rights.contains(right) && len as u64 <= self.len.checked_sub(offset)?)
            .then(|| self.address.wrapping_add(offset))
    }
}

/// Where a region stands in the table, for as long as its serial number does.
#[derive(Clone, Copy, Debug)]
pub struct Listing {
    offset: usize,
    pub serial: Serial,
}

/// A key's bucket in each level.
fn buckets(key: u64) -> impl Iterator<Item = usize> {
    // This spreads the small numbers that applications choose evenly.
    let hash = key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    LEVELS
        .windows(2)
        .map(move |ends| ends[0] + ((hash * (ends[1] - ends[0]) as u64) >> 32) as usize)
}

/// The domain's side.
pub struct Writer<M> {
    memory: M,
    /// For each bucket, a bit for each entry that is in use.
    used: Box<[u8]>,
    depth: usize,
    last_serial: Serial,
}

impl<M: Memory> Writer<M> {
    pub fn new(memory: M, canary: u64) -> Self {
        memory.store(CANARY, canary, Relaxed);
        Self { memory, used: vec![0; BUCKETS].into(), depth: 0, last_serial: 0 }
    }

    /// Publishes a region, unless all of its key's buckets are full.
    pub fn insert(&mut self, entry: Entry) -> Option<Listing> {
        let has_room = |&(_, bucket): &(usize, usize)| self.used[bucket] != u8::MAX;
        let (level, bucket) = buckets(entry.key).enumerate().find(has_room)?;
        let way = self.used[bucket].trailing_ones() as usize;
        self.used[bucket] |= 1 << way;
        if level == self.depth {
            self.depth += 1;
            self.memory.store(DEPTH, self.depth as u64, Relaxed);
        }
        let Entry { key, base, address, len, rights } = entry;
        let offset = bucket * BUCKET + way * LINE;
        // A reader that sees one of these words must also see that the last region here has gone.
        M::fence(Release);
        for (place, word) in (1..).zip([key, base, address, len, rights.bits()]) {
            self.memory.store(offset + 8 * place, word, Relaxed);
        }
        self.last_serial += 1;
        self.memory.store(offset, self.last_serial, Release);
        Some(Listing { offset, serial: self.last_serial })
    }

    /// Withdraws a region. Whoever enters a slot too late to be seen after this call sees that.
    pub fn remove(&mut self, listing: Listing) {
        self.used[listing.offset / BUCKET] &= !(1 << (listing.offset % BUCKET / LINE));
        self.memory.store(listing.offset, 0, Relaxed);
        M::fence(SeqCst);
    }
}

/// A peer's side. What it reads says only which of the table's owner's memory is touched.
pub struct Reader<M>(pub M);

impl<M: Memory> Reader<M> {
    pub fn canary(&self) -> u64 {
        self.0.load(CANARY, Relaxed)
    }

    /// Looks a key up. The entry may be a mix of two, unless it is then seen to be [listed](Self::lists).
    pub fn find(&self, key: u64) -> Option<(Listing, Entry)> {
        let levels = buckets(key).take(self.0.load(DEPTH, Relaxed) as usize);
        let mut offsets = levels.flat_map(|at| (at * BUCKET..(at + 1) * BUCKET).step_by(LINE));
        offsets.find_map(|offset| {
            let word = |place: usize| self.0.load(offset + 8 * place, Relaxed);
            let serial = word(0);
            M::fence(Acquire);
            (serial != 0 && word(1) == key).then(|| {
                let rights = Access::from_bits_retain(word(5));
                let entry = Entry { key, base: word(2), address: word(3), len: word(4), rights };
                (Listing { offset, serial }, entry)
            })
        })
    }

    /// Whether a region is still published. A fence comes between this and finding it.
    pub fn lists(&self, listing: Listing) -> bool {
        self.0.load(listing.offset, Relaxed) == listing.serial
    }
}
