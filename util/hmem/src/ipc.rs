//! Copies from one process's device memory to another's, without passing through the host.
//!
//! The owner describes a buffer in a *grant*; the other process maps the allocation and copies.
//! Mapping takes milliseconds, so mappings are kept until the owner's address names another
//! allocation, the owner leaves, or room is needed.

use std::sync::Arc;

use rustix::process::{Pid, getpid};
use weft_api::{Errno, MemoryKind, Result, Segment};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::backend::{Direction, Imported, IpcHandle, Placement};
use crate::pool::Copier;
use crate::runtimes::backend;

/// The length of a grant.
pub const GRANT_LEN: usize = size_of::<Grant>();

const GRANT_VERSION: u32 = 1;

/// A mapping keeps the owner's memory from being given back to the device.
const MAPPING_LIMIT: usize = 64;

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Grant {
    version: u32,
    kind: u32,
    /// The allocation, as its owner knows it.
    id: u64,
    base: u64,
    len: u64,
    /// The buffer within it.
    offset: u64,
    granted: u64,
    handle: IpcHandle,
}

impl Grant {
    /// A peer's grant, if it is well formed and has that many bytes.
    fn covering(bytes: &[u8], len: usize) -> Result<Self> {
        Self::read_from_bytes(bytes)
            .ok()
            .filter(|grant| grant.version == GRANT_VERSION && len as u64 <= grant.granted)
            .filter(|grant| grant.offset <= grant.len && grant.granted <= grant.len - grant.offset)
            .ok_or_else(|| Errno::EPROTO.because("the peer's grant of device memory is malformed"))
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

/// Describes a device buffer for another process's [`Importer`].
pub fn grant(kind: MemoryKind, buffer: Segment) -> Result<[u8; GRANT_LEN]> {
    let allocation = crate::resident(kind, buffer)?;
    Ok(zerocopy::transmute!(Grant {
        version: GRANT_VERSION,
        kind: kind.0,
        id: allocation.id,
        base: allocation.base as u64,
        len: allocation.len as u64,
        offset: (buffer.base as usize - allocation.base) as u64,
        granted: buffer.len as u64,
        handle: backend(kind)?.export(&allocation)?,
    }))
}

struct Mapping {
    placement: Placement,
    imported: Imported,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (Placement { kind, device }, address) = (self.placement, self.imported.address);
        // SAFETY: each copy from the mapping holds it until the copy has ended.
        if let Err(error) = backend(kind).and_then(|it| unsafe { it.unimport(device, address) }) {
            tracing::info!("a peer's device memory stays mapped: {error}");
        }
    }
}

struct Entry {
    owner: Pid,
    grant: Grant,
    mapping: Arc<Mapping>,
}

/// The mappings of other processes' allocations, the most recently used last.
#[derive(Default)]
pub struct Importer {
    entries: Vec<Entry>,
}

impl Importer {
    /// Starts to fill a device buffer from the start of what `owner` granted. The grant is
    /// untrusted, but `owner` must come from the kernel.
    ///
    /// # Safety
    /// The buffer stays writable until the copy has finished or is dropped.
    pub unsafe fn fetch(
        &mut self,
        owner: Pid,
        grant: &[u8],
        into: Segment,
        placement: Placement,
    ) -> Result<Fetch> {
        let grant = Grant::covering(grant, into.len)?;
        let (kind, offset) = (MemoryKind(grant.kind), grant.offset as usize);
        if kind != placement.kind {
            let reason = format!("{kind} memory cannot be copied straight to {}", placement.kind);
            return Err(Errno::EOPNOTSUPP.because(reason));
        }
        let (base, mapping) = if owner == getpid() {
            (Self::own(&grant, placement)?, None)
        } else {
            let mapping = self.map(owner, grant, placement)?;
            (mapping.imported.address, Some(mapping))
        };
        let mut copier = Copier::borrow(placement)?;
        // SAFETY: the caller vouches for the target, and the source lies within the allocation.
        unsafe {
            copier.start(into.base as usize, base + offset, into.len, Direction::BetweenDevices)
        }?;
        Ok(Fetch { running: Some((copier, mapping)), outcome: Ok(()) })
    }

    /// Lets go of the memory of a process that has left.
    pub fn forget(&mut self, owner: Pid) {
        self.entries.retain(|entry| entry.owner != owner);
    }

    /// A process cannot import its own allocations, and has no need to.
    fn own(grant: &Grant, placement: Placement) -> Result<usize> {
        let own = crate::allocation(placement.kind, grant.base as usize)?;
        let granted = (grant.id, grant.base as usize, grant.len as usize, placement);
        if (own.id, own.base, own.len, own.placement) != granted {
            return Err(Errno::EOPNOTSUPP.because("the granted memory is not on this device"));
        }
        Ok(own.base)
    }

    fn map(&mut self, owner: Pid, grant: Grant, placement: Placement) -> Result<Arc<Mapping>> {
        let name = |grant: &Grant| (grant.id, grant.base, grant.len);
        let wanted = |entry: &Entry| {
            (entry.owner, entry.mapping.placement, name(&entry.grant))
                == (owner, placement, name(&grant))
        };
        if let Some(place) = self.entries.iter().rposition(wanted) {
            let mapping = self.entries[place].mapping.clone();
            self.entries[place..].rotate_left(1);
            return Ok(mapping);
        }
        // The owner has reused these addresses, so it has freed the allocations that overlap them.
        let end = |grant: &Grant| grant.base.saturating_add(grant.len);
        self.entries.retain(|Entry { owner: other, grant: old, .. }| {
            *other != owner
                || name(old) == name(&grant)
                || end(old) <= grant.base
                || end(&grant) <= old.base
        });
        if self.entries.len() == MAPPING_LIMIT {
            self.entries.remove(0);
        }
        let (backend, len) = (backend(placement.kind)?, grant.len as usize);
        let imported = backend.import(placement.device, owner, &grant.handle, len)?;
        let mapping = Arc::new(Mapping { placement, imported });
        // CUDA maps what the handle names, whatever length the grant claims.
        crate::verify(placement.kind, Segment { base: mapping.imported.address as *mut u8, len })?;
        self.entries.push(Entry { owner, grant, mapping: mapping.clone() });
        Ok(mapping)
    }
}

/// A copy. Dropping it waits for its end.
pub struct Fetch {
    /// The stream and the mapping, until it has ended.
    running: Option<(Copier, Option<Arc<Mapping>>)>,
    outcome: Result<()>,
}

impl Fetch {
    /// How it ended, once it has.
    pub fn outcome(&mut self) -> Option<Result<()>> {
        if let Some((copier, _)) = &mut self.running {
            self.outcome = copier.poll().map(|ended| ended.then_some(())).transpose()?;
            self.running = None;
        }
        Some(self.outcome.clone())
    }

    /// Returns when it has ended.
    pub fn wait(&mut self) {
        while self.outcome().is_none() {
            std::hint::spin_loop();
        }
    }
}
