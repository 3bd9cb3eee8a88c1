//! Descriptions of transfers, borrowed for the length of one call.
//!
//! Flags are always complete: a caller that has default flags for an endpoint merges them in.

use std::os::fd::RawFd;
use std::sync::Arc;

use crate::{
    Access, AtomicOp, CollectiveOp, Counter, Datatype, Endpoint, Flags, MemoryKind, MrFlags, PeerId,
};

/// The caller's name for an operation, handed back in its completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Context(pub usize);

/// A provider's handle on registered memory; zero for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Descriptor(pub usize);

/// A range of local memory, laid out as `struct iovec`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Segment {
    /// The first byte.
    pub base: *mut u8,
    /// The length in bytes.
    pub len: usize,
}

// SAFETY: a segment only names memory; each call that reaches through one is itself unsafe.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl From<&[u8]> for Segment {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self { base: bytes.as_ptr().cast_mut(), len: bytes.len() }
    }
}

impl From<&mut [u8]> for Segment {
    #[inline]
    fn from(bytes: &mut [u8]) -> Self {
        Self { base: bytes.as_mut_ptr(), len: bytes.len() }
    }
}

/// A range of a peer's region, laid out as `struct fi_rma_iov`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct RemoteSegment {
    /// An offset, or a virtual address under `MrMode::VIRT_ADDR`.
    pub address: u64,
    /// The length in bytes.
    pub len: usize,
    /// The region's key.
    pub key: u64,
}

/// The local memory of an operation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffers<'a> {
    /// The ranges, in order.
    pub segments: &'a [Segment],
    /// One for each segment, or none at all.
    pub descriptors: &'a [Descriptor],
}

impl<'a> Buffers<'a> {
    /// Memory without descriptors.
    #[inline]
    pub fn new(segments: &'a [Segment]) -> Self {
        Self { segments, descriptors: &[] }
    }

    /// The bytes in all segments, or `usize::MAX` if the sum overflows.
    #[inline]
    pub fn total(&self) -> usize {
        self.segments.iter().fold(0, |sum, segment| sum.saturating_add(segment.len))
    }
}

/// A send or a receive. `Flags::TAGGED` makes it a tagged one.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// The payload, or room for it.
    pub buffers: Buffers<'a>,
    /// The destination, or the source to match.
    pub peer: PeerId,
    /// The tag.
    pub tag: u64,
    /// Tag bits that a receive does not compare.
    pub ignore: u64,
    /// Immediate data, sent under `Flags::REMOTE_CQ_DATA`.
    pub data: u64,
    /// Handed back in the completion.
    pub context: Context,
    /// How to carry it out.
    pub flags: Flags,
}

impl<'a> Message<'a> {
    /// An untagged message without flags.
    #[inline]
    pub fn new(buffers: Buffers<'a>, peer: PeerId, context: Context) -> Self {
        Self { buffers, peer, tag: 0, ignore: 0, data: 0, context, flags: Flags::empty() }
    }
}

/// A read or a write of a peer's memory.
#[derive(Clone, Copy, Debug)]
pub struct Rma<'a> {
    /// The local side.
    pub buffers: Buffers<'a>,
    /// The target.
    pub peer: PeerId,
    /// The remote side.
    pub remote: &'a [RemoteSegment],
    /// Immediate data, sent under `Flags::REMOTE_CQ_DATA`.
    pub data: u64,
    /// Handed back in the completion.
    pub context: Context,
    /// How to carry it out.
    pub flags: Flags,
}

/// The three families of atomic calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicClass {
    /// Changes the target and returns nothing.
    Base,
    /// Also returns the old value.
    Fetch,
    /// Also takes a comparand.
    Compare,
}

/// An atomic operation. Every length is in bytes, not in elements.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<'a> {
    /// The operands, the target and the rest. `AtomicOp::READ` ignores the operands.
    pub rma: Rma<'a>,
    /// Which of the buffers below are used.
    pub class: AtomicClass,
    /// The element type.
    pub datatype: Datatype,
    /// The operation.
    pub op: AtomicOp,
    /// The comparands.
    pub compare: Buffers<'a>,
    /// Room for the old values.
    pub result: Buffers<'a>,
}

/// One member's part in a collective operation.
#[derive(Clone, Copy, Debug)]
pub struct Collective<'a> {
    /// The operation.
    pub kind: CollectiveOp,
    /// The address of a joined [`Group`](crate::Group).
    pub group: PeerId,
    /// The root, for operations that have one.
    pub root: PeerId,
    /// The element type.
    pub datatype: Datatype,
    /// The reduction, for operations that have one.
    pub op: AtomicOp,
    /// The element count, as the C call of this operation takes it.
    pub count: usize,
    /// This member's data; for a broadcast, also where the data arrives.
    pub input: *mut u8,
    /// Room for the result.
    pub output: *mut u8,
    /// The descriptors of `input` and `output`, or none.
    pub descriptors: &'a [Descriptor],
    /// Handed back in the completion.
    pub context: Context,
    /// How to carry it out.
    pub flags: Flags,
}

/// Any transfer that can be deferred.
#[derive(Clone, Copy, Debug)]
pub enum Operation<'a> {
    /// A send.
    Send(Message<'a>),
    /// A receive.
    Recv(Message<'a>),
    /// A read.
    Read(Rma<'a>),
    /// A write.
    Write(Rma<'a>),
    /// An atomic operation.
    Atomic(Atomic<'a>),
}

/// What happens when a counter reaches its threshold.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Work<'a> {
    /// A triggered operation, which completes like any other of its endpoint.
    Triggered(&'a Arc<dyn Endpoint>, Operation<'a>),
    /// An entry of the deferred work queue. It is counted by the given counter alone, and writes
    /// a completion only under `Flags::COMPLETION`.
    Queued(&'a Arc<dyn Endpoint>, Operation<'a>, Option<&'a Arc<dyn Counter>>),
    /// Sets a counter.
    Set(&'a Arc<dyn Counter>, u64),
    /// Adds to a counter.
    Add(&'a Arc<dyn Counter>, u64),
}

/// Work that waits for a counter.
#[derive(Clone, Copy)]
pub struct Deferred<'a> {
    /// The name to cancel it by.
    pub id: Context,
    /// The counter to watch.
    pub trigger: &'a Arc<dyn Counter>,
    /// The value at which the work starts.
    pub threshold: u64,
    /// The work.
    pub work: Work<'a>,
}

/// Memory exported by a device driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DmaBuf {
    /// The dma-buf.
    pub fd: RawFd,
    /// Where the registered segment starts in it.
    pub offset: u64,
}

/// A request to register memory.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Registration<'a> {
    /// The ranges, which peers see as one.
    pub segments: &'a [Segment],
    /// What the region may be used for.
    pub access: Access,
    /// The address that peers give for the first byte, unless they use virtual addresses.
    pub offset: u64,
    /// The key, unless the provider chooses it.
    pub requested_key: u64,
    /// Options.
    pub flags: MrFlags,
    /// Where the memory lives.
    pub kind: MemoryKind,
    /// Which device of that kind.
    pub device: u64,
    /// The dma-buf behind the one segment, under `MrFlags::DMABUF`.
    pub dmabuf: Option<DmaBuf>,
    /// Whether [`MemoryRegion::window`](crate::MemoryRegion::window) may be called on it.
    #[doc(hidden)]
    pub windows: bool,
    /// Whether it is only for peers, and lies in a region that stays open for longer, with the same
    /// pages. Then a window of that region may serve.
    #[doc(hidden)]
    pub is_part: bool,
}

impl<'a> Registration<'a> {
    /// Host memory, with the key zero unless the provider chooses it.
    pub fn new(segments: &'a [Segment], access: Access) -> Self {
        Self { segments, access, ..Self::default() }
    }

    /// Asks for this key.
    #[must_use]
    pub fn with_key(self, requested_key: u64) -> Self {
        Self { requested_key, ..self }
    }

    /// Gives the first byte this address.
    #[must_use]
    pub fn with_offset(self, offset: u64) -> Self {
        Self { offset, ..self }
    }

    /// Replaces the options.
    #[must_use]
    pub fn with_flags(self, flags: MrFlags) -> Self {
        Self { flags, ..self }
    }

    /// Prepares it for windows, if the domain has them.
    #[doc(hidden)]
    #[must_use]
    pub fn with_windows(self) -> Self {
        Self { windows: true, ..self }
    }

    /// Says where the memory lives.
    #[must_use]
    pub fn on_device(self, kind: MemoryKind, device: u64) -> Self {
        Self { kind, device, ..self }
    }
}
