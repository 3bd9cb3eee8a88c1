//! Who uses which part of an endpoint's buffer for long bodies.
//!
//! One pool serves all links, so memory does not grow with the square of the ranks. A link leases
//! whole chunks and fills each with pieces. It holds only so many, so a peer that stops reading
//! cannot take them all; and when none is left, its ring carries the bytes.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use crate::memory::LINE;

const CHUNK: usize = 32 << 10;
const CHUNKS: usize = 64;
const CHUNKS_PER_LINK: usize = 8;
/// The same while half of the pool is free. A line is cheaper to write once it has left its
/// reader's own cache, so a link cycles through more memory than that cache holds.
const CHUNKS_WHILE_HALF_FREE: usize = 24;

/// The bytes in a pool.
pub const LEN: usize = CHUNKS * CHUNK;

pub struct Pool {
    /// A stack, so that an endpoint with few busy links touches few pages.
    free: Vec<usize>,
    /// The link that leased each chunk last.
    holders: [usize; CHUNKS],
    /// How many chunks were leased with less than half free, since chunks were last reclaimed.
    scarce_leases: usize,
}

impl Pool {
    pub fn new() -> Self {
        Self { free: (0..CHUNKS).rev().collect(), holders: [0; CHUNKS], scarce_leases: 0 }
    }

    pub fn is_half_free(&self) -> bool {
        self.free.len() > CHUNKS / 2
    }

    /// The links that hold chunks, if none is free or few have been for a while. An idle link
    /// keeps the chunks that its peer has read until they are reclaimed.
    pub fn holders_to_reclaim(&mut self) -> Option<[usize; CHUNKS]> {
        (self.free.is_empty() || self.scarce_leases >= CHUNKS).then(|| {
            self.scarce_leases = 0;
            self.holders
        })
    }
}

struct Lease {
    chunk: usize,
    /// The chunk is in use until the ring is consumed up to here.
    until: u64,
}

/// One link's chunks, oldest first.
pub struct Leases {
    link: usize,
    held: VecDeque<Lease>,
    /// The bytes used of the newest.
    filled: usize,
}

impl Leases {
    pub fn new(link: usize) -> Self {
        Self { link, held: VecDeque::with_capacity(CHUNKS_WHILE_HALF_FREE), filled: CHUNK }
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Whether so many bytes fit in the newest chunk.
    #[inline(always)]
    pub fn has_room(&self, len: usize) -> bool {
        len <= CHUNK - self.filled
    }

    /// The offset and length of room for up to `wanted` bytes, in use until the ring is consumed
    /// up to `until`.
    #[inline]
    pub fn reserve(
        &mut self,
        pool: &mut Pool,
        wanted: usize,
        until: u64,
    ) -> Option<(usize, usize)> {
        if self.filled == CHUNK {
            let half_free = pool.is_half_free();
            if self.held.len() >= if half_free { CHUNKS_WHILE_HALF_FREE } else { CHUNKS_PER_LINK } {
                return None;
            }
            let chunk = pool.free.pop()?;
            pool.holders[chunk] = self.link;
            pool.scarce_leases += usize::from(!pool.is_half_free());
            self.held.push_back(Lease { chunk, until });
            self.filled = 0;
        }
        let newest = self.held.back_mut()?;
        let (offset, len) = (newest.chunk * CHUNK + self.filled, wanted.min(CHUNK - self.filled));
        newest.until = until;
        self.filled += len.next_multiple_of(LINE);
        Some((offset, len))
    }

    /// Gives back the chunks that the consumer is done with.
    pub fn release(&mut self, pool: &mut Pool, consumed: u64) {
        let done = self.held.partition_point(|lease| lease.until <= consumed);
        pool.free.extend(self.held.drain(..done).rev().map(|lease| lease.chunk));
        if self.held.is_empty() {
            self.filled = CHUNK;
        }
    }
}
