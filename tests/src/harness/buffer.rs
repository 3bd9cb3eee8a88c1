//! Buffers in the chosen memory, registered where the provider needs that, and exposed regions.

use std::ops::Range;
use std::sync::Arc;

use weft_api::{Access, Descriptor, MemoryRegion, RemoteSegment, Segment};

use super::memory::Memory;
use super::pattern::{pattern, pieces};

/// Part of a buffer, as an operation takes it.
#[derive(Clone, Copy, Debug)]
pub struct Span(pub Segment, pub Descriptor);

/// Memory that starts as zeros. A case keeps it until the operations on it have ended.
pub struct Buffer {
    base: *mut u8,
    pub len: usize,
    memory: &'static dyn Memory,
    region: Option<Arc<dyn MemoryRegion>>,
}

impl Buffer {
    /// `register` is given the memory, and makes a region of it if one is needed.
    pub fn new(
        memory: &'static dyn Memory,
        len: usize,
        register: impl FnOnce(Segment) -> Option<Arc<dyn MemoryRegion>>,
    ) -> Self {
        let base = memory.allocate(len.max(1));
        Self { base, len, memory, region: register(Segment { base, len: len.max(1) }) }
    }

    pub fn all(&self) -> Span {
        self.part(0..self.len)
    }

    pub fn part(&self, range: Range<usize>) -> Span {
        assert!(range.start <= range.end && range.end <= self.len);
        let segment = Segment { base: self.base.wrapping_add(range.start), len: range.len() };
        Span(segment, self.region.as_ref().map(|region| region.descriptor()).unwrap_or_default())
    }

    /// The buffer in `count` uneven parts, some of them empty if it is short.
    pub fn split(&self, count: usize) -> Vec<Span> {
        let cut = |index: usize| self.len * index * index / (count * count);
        (0..count).map(|index| self.part(cut(index)..cut(index + 1))).collect()
    }

    pub fn address(&self) -> usize {
        self.base as usize
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `part` checks the range.
        unsafe { self.memory.upload(self.part(offset..offset + bytes.len()).0.base, bytes) }
    }

    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        // SAFETY: `part` checks the range.
        unsafe { self.memory.download(&mut bytes, self.part(range).0.base) };
        bytes
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.read(0..self.len)
    }

    pub fn word(&self, index: usize) -> u64 {
        u64::from_ne_bytes(self.read(8 * index..8 * index + 8).try_into().unwrap())
    }

    pub fn fill(&self, range: Range<usize>, seed: usize) {
        pieces(seed, range.len()).for_each(|(at, piece)| self.write(range.start + at, piece));
    }

    /// Asserts that the range holds the payload of that seed.
    #[track_caller]
    pub fn check(&self, range: Range<usize>, seed: usize) {
        for (at, piece) in pieces(seed, range.len()) {
            let found = self.read(range.start + at..range.start + at + piece.len());
            if found != piece {
                let wrong = at + found.iter().zip(piece).position(|(a, b)| a != b).unwrap();
                panic!("byte {wrong} of payload {seed}, {} bytes long, is wrong", range.len());
            }
        }
    }

    #[track_caller]
    pub fn holds(&self, seed: usize) {
        self.check(0..self.len, seed);
    }

    /// Asserts that each byte is either untouched or that of the seed's payload.
    #[track_caller]
    pub fn holds_parts_of(&self, seed: usize) {
        const ZEROS: &[u8] = &[0; 4096];
        let (found, whole) = (self.bytes(), pattern(seed, self.len));
        for (found, whole) in found.chunks(ZEROS.len()).zip(whole.chunks(ZEROS.len())) {
            let is_either = |(&found, &whole): (&u8, &u8)| found == whole || found == 0;
            assert!(
                found == whole
                    || ZEROS.starts_with(found)
                    || found.iter().zip(whole).all(is_either),
                "{} bytes hold more than parts of payload {seed}",
                self.len
            );
        }
    }

    /// Asserts that nothing has written to the range.
    #[track_caller]
    pub fn untouched(&self, range: Range<usize>) {
        assert!(self.read(range.clone()) == vec![0; range.len()], "{range:?} was written to");
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.region = None;
        // SAFETY: this is what `new` allocated.
        unsafe { self.memory.free(self.base, self.len.max(1)) }
    }
}

/// Where a peer's region starts, and its key.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    pub address: u64,
    pub key: u64,
}

impl Remote {
    pub fn at(self, offset: usize, len: usize) -> RemoteSegment {
        RemoteSegment { address: self.address + offset as u64, len, key: self.key }
    }

    pub fn to_bytes(self) -> Vec<u8> {
        [self.address.to_ne_bytes(), self.key.to_ne_bytes()].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        let word = |at: usize| u64::from_ne_bytes(bytes[at..at + 8].try_into().unwrap());
        Self { address: word(0), key: word(8) }
    }
}

/// A buffer of each rank, open to all of them.
pub struct Window {
    pub region: Option<Arc<dyn MemoryRegion>>,
    pub buffer: Buffer,
    pub of: Vec<Remote>,
}

pub const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);
pub const LOCAL: Access = Access::SEND.union(Access::RECV).union(Access::READ).union(Access::WRITE);
