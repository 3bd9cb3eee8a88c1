//! Buffers in the chosen memory, registered where the provider needs that, and exposed regions.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use weft_api::{
    Access, Bind, Descriptor, MemoryKind, MemoryRegion, MrFlags, MrMode, Registration,
    RemoteSegment, Resource, Segment,
};

use super::memory::Memory;
use super::node::Node;
use super::pattern::pieces;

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

    /// Asserts that nothing has written to the range.
    #[track_caller]
    pub fn untouched(&self, range: Range<usize>) {
        assert!(self.read(range.clone()) == vec![0; range.len()], "{range:?} was written to");
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.region = None;
        // SAFETY: this is what `Node::buffer` allocated.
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
const LOCAL: Access = Access::SEND.union(Access::RECV).union(Access::READ).union(Access::WRITE);

impl Node<'_> {
    pub fn buffer(&self, len: usize) -> Buffer {
        let memory = self.memory;
        let mut buffer = Buffer { base: memory.allocate(len.max(1)), len, memory, region: None };
        if self.info.domain.mr_mode.contains(MrMode::LOCAL) || memory.kind() != MemoryKind::SYSTEM {
            let whole = Segment { base: buffer.base, len: len.max(1) };
            buffer.region = Some(self.register(&self.request(&[whole], LOCAL)));
        }
        buffer
    }

    /// A buffer with the payload of that seed.
    pub fn payload(&self, seed: usize, len: usize) -> Buffer {
        let buffer = self.buffer(len);
        buffer.fill(0..len, seed);
        buffer
    }

    pub fn holding(&self, bytes: &[u8]) -> Buffer {
        let buffer = self.buffer(bytes.len());
        buffer.write(0, bytes);
        buffer
    }

    /// A request for a region with a key of its own.
    pub fn request<'a>(&self, segments: &'a [Segment], access: Access) -> Registration<'a> {
        static KEYS: AtomicU64 = AtomicU64::new(1000);
        let (requested_key, kind) = (KEYS.fetch_add(1, Ordering::Relaxed), self.memory.kind());
        let flags = MrFlags::empty();
        Registration::new(segments, access)
            .with_key(requested_key)
            .with_flags(flags)
            .on_device(kind, 0)
    }

    #[track_caller]
    pub fn register(&self, request: &Registration<'_>) -> Arc<dyn MemoryRegion> {
        // SAFETY: cases drop a region before its buffer.
        let region = unsafe { self.domain.clone().register(request) }.unwrap();
        if self.info.domain.mr_mode.contains(MrMode::ENDPOINT) {
            region.bind(Resource::Endpoint(self.endpoint.clone()), Bind::empty()).unwrap();
            region.enable().unwrap();
        }
        region
    }

    /// What a peer needs to reach a region that starts with this span.
    pub fn remote(&self, first: Span, region: &Arc<dyn MemoryRegion>) -> Remote {
        let by_address = self.info.domain.mr_mode.intersects(MrMode::VIRT_ADDR | MrMode::BASIC);
        Remote { address: if by_address { first.0.base as u64 } else { 0 }, key: region.key() }
    }

    /// Every rank's region, in exchange for ours.
    #[track_caller]
    pub fn share(&self, first: Span, region: &Arc<dyn MemoryRegion>) -> Vec<Remote> {
        let all = self.swap(&self.remote(first, region).to_bytes());
        all.iter().map(|bytes| Remote::from_bytes(bytes)).collect()
    }

    #[track_caller]
    pub fn window(&self, buffer: Buffer) -> Window {
        let region = self.register(&self.request(&[buffer.all().0], REMOTE));
        Window { of: self.share(buffer.all(), &region), region: Some(region), buffer }
    }
}
