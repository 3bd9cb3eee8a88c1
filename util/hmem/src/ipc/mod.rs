//! Copies from one process's device memory to another's, without passing through the host.
//!
//! The owner describes a buffer in a *grant*; the other process maps the allocation and copies.
//! Mapping takes milliseconds, so mappings are kept until the owner frees the memory or leaves, or
//! room is needed.

mod copies;
mod importer;

use weft_api::{Errno, MemoryKind, Result, Segment};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::copies::{Fetch, PeerMemory};
pub use self::importer::{Importer, Source};
use crate::backend::{Allocation, IpcHandle};
use crate::runtimes::backend;

/// The length of a grant.
pub const GRANT_LEN: usize = size_of::<Grant>();

const GRANT_VERSION: u32 = 1;

#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Grant {
    version: u32,
    kind: u32,
    /// The allocation, as its owner knows it.
    id: u64,
    base: u64,
    len: u64,
    /// Where the buffer starts in it.
    offset: u64,
    handle: IpcHandle,
}

impl Grant {
    /// A peer's grant, if it is well formed and that many bytes stay in its allocation.
    fn covering(bytes: &[u8], len: usize) -> Result<Self> {
        Self::read_from_bytes(bytes)
            .ok()
            .filter(|grant| grant.version == GRANT_VERSION)
            .filter(|grant| grant.offset <= grant.len && len as u64 <= grant.len - grant.offset)
            .ok_or_else(|| Errno::EPROTO.because("the peer's grant of device memory is malformed"))
    }

    fn shares_allocation_with(&self, other: &Self) -> bool {
        (self.id, self.base, self.len) == (other.id, other.base, other.len)
    }

    /// Whether one owner's two allocations cannot both be live.
    fn excludes(&self, other: &Self) -> bool {
        let end = |grant: &Self| grant.base.saturating_add(grant.len);
        !self.shares_allocation_with(other) && self.base < end(other) && other.base < end(self)
    }
}

/// Reads the bytes as a length and a grant. It panics on a bug.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    if let Some((&len, grant)) = bytes.split_first_chunk()
        && let Ok(grant) = Grant::covering(grant, usize::from_le_bytes(len))
    {
        let end = grant.offset.checked_add(u64::from_le_bytes(len));
        assert!(end.is_some_and(|end| end <= grant.len));
    }
}

/// The allocation to export for a buffer, which must lie in just one.
pub fn allocation_of(kind: MemoryKind, buffer: Segment) -> Result<Allocation> {
    let holds = |it: &Allocation| {
        (buffer.base as usize).checked_sub(it.base).is_some_and(|at| buffer.len <= it.len - at)
    };
    Some(crate::resident(kind, buffer)?)
        .filter(holds)
        .ok_or_else(|| Errno::EOPNOTSUPP.because("the buffer is not within one allocation"))
}

/// An allocation that other processes can map. It is worth keeping, since making it takes system calls.
pub struct Export {
    allocation: Allocation,
    handle: IpcHandle,
}

impl Export {
    /// Exports an allocation. That does not keep it from being freed.
    pub fn new(allocation: Allocation) -> Result<Self> {
        Ok(Self { allocation, handle: backend(allocation.placement.kind)?.export(&allocation)? })
    }

    /// What has been exported.
    pub fn allocation(&self) -> &Allocation {
        &self.allocation
    }

    /// Describes a buffer within the allocation, for another process's [`Importer`].
    pub fn grant(&self, buffer: Segment) -> [u8; GRANT_LEN] {
        let Allocation { placement, base, len, id, .. } = self.allocation;
        zerocopy::transmute!(Grant {
            version: GRANT_VERSION,
            kind: placement.kind.0,
            id,
            base: base as u64,
            len: len as u64,
            offset: (buffer.base as usize - base) as u64,
            handle: self.handle,
        })
    }
}
