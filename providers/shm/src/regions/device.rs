//! Reads and writes from device to device: the initiator maps the region's allocation, and copies.
//!
//! The table lists such a region but has no room for its handle, so that comes in a grant. Each
//! piece is copied within one call and within the link's slot, as the kernel's pieces are.

use rustix::process::Pid;
use weft_api::{Access, Placement, Result, Segment};
use weft_hmem::ipc::{self, Export, GRANT_LEN, Importer, PeerMemory, Source};
use weft_transport::{GRANT_LIMIT, Remote, Transfer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::slot::Piece;
use super::table::{self, Entry, Listing, Reader, Serial};
use crate::segment::Window;

/// The most that one poll copies. It takes about 100 microseconds over a link between GPUs.
const PIECE: usize = 16 << 20;
/// Up to this length an access costs one short copy on each side when it is streamed.
const SHORT: usize = 4096;
/// After this many have been declined in a row, only one access in `RETRY_EVERY` tries.
const DECLINES: u32 = 4;
const RETRY_EVERY: u32 = 64;

pub fn is_worth_mapping(len: usize) -> bool {
    len > SHORT
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DeviceGrant {
    key: u64,
    /// The key may have come to name another region, in another allocation.
    serial: Serial,
    memory: [u8; GRANT_LEN],
}

const _: () = assert!(size_of::<DeviceGrant>() <= GRANT_LIMIT);

impl DeviceGrant {
    pub fn new(
        key: u64,
        listing: Listing,
        (memory, placement): (Segment, Placement),
    ) -> Option<Self> {
        let export = (ipc::allocation_of(placement.kind, memory).and_then(Export::new))
            .inspect_err(|error| tracing::debug!("a device region is streamed: {error}"))
            .ok()?;
        Some(Self { key, serial: listing.serial, memory: export.grant(memory) })
    }

    /// The grant of a transfer to a device, with the offset in its region.
    pub fn of(remote: Remote<'_>) -> Option<(Self, u64)> {
        let Remote::Region { grant, offset } = remote else { return None };
        Some((Self::read_from_bytes(grant).ok()?, offset))
    }
}

/// An access that the peer's table allows, or what is left of one.
pub struct DeviceSpan {
    writes: bool,
    local: Segment,
    region: Listing,
    memory: PeerMemory,
    offset: usize,
    copied: usize,
}

impl DeviceSpan {
    pub fn writes(&self) -> bool {
        self.writes
    }

    pub fn copied(&self) -> usize {
        self.copied
    }

    pub fn is_empty(&self) -> bool {
        self.local.len == 0
    }

    pub fn is_one_piece(&self) -> bool {
        self.local.len <= PIECE
    }

    /// What the slot is to show. It names no memory, since the kernel copies none.
    pub fn piece(&self) -> Piece {
        Piece { region: self.region, address: 0, len: 0 }
    }

    /// Copies a piece off its start.
    ///
    /// # Safety
    /// Its local memory is valid for it.
    pub unsafe fn advance(&mut self) -> Result<()> {
        let (Segment { base, len: all }, len) = (self.local, self.local.len.min(PIECE));
        // SAFETY: the caller's promise.
        unsafe { self.memory.copy(self.offset + self.copied, Segment { base, len }, self.writes) }?;
        self.local = Segment { base: base.wrapping_add(len), len: all - len };
        self.copied += len;
        Ok(())
    }
}

/// One link's mappings of its peer's device regions.
pub struct DeviceRegions {
    /// Nothing if it is in another namespace.
    owner: Option<Pid>,
    importer: Importer,
    /// How many accesses in a row have been declined, or have not tried for that reason.
    declined: u32,
}

impl DeviceRegions {
    pub fn new(process: libc::pid_t) -> Self {
        Self { owner: Pid::from_raw(process), importer: Importer::default(), declined: 0 }
    }

    /// Whether an access should try. Where our side of it lives is not known yet. One from the host
    /// waits for the stream to be quiet and is then declined, so a run of those must stop trying.
    pub fn attracts(
        &mut self,
        table: &Reader<Window<{ table::LEN }>>,
        key: u64,
        len: usize,
    ) -> bool {
        if !is_worth_mapping(len) || !table.find(key).is_some_and(|(_, entry)| entry.is_on_device())
        {
            return false;
        }
        let tries = self.declined < DECLINES || self.declined.is_multiple_of(RETRY_EVERY);
        self.declined = self.declined.wrapping_add((!tries).into());
        tries
    }

    /// Checks an access against the peer's table, and maps its region.
    pub fn locate(
        &mut self,
        table: &Reader<Window<{ table::LEN }>>,
        transfer: Transfer<'_>,
    ) -> Option<DeviceSpan> {
        let span = self.map(table, transfer);
        self.declined = if span.is_some() { 0 } else { self.declined.wrapping_add(1) };
        span
    }

    fn map(
        &mut self,
        table: &Reader<Window<{ table::LEN }>>,
        transfer: Transfer<'_>,
    ) -> Option<DeviceSpan> {
        let Transfer { writes, local, remote, .. } = transfer;
        let (grant, offset) = DeviceGrant::of(remote).filter(|_| !local.placement.is_host())?;
        let (region, entry) = table.find(grant.key).filter(|it| it.0.serial == grant.serial)?;
        let right = if writes { Access::REMOTE_WRITE } else { Access::REMOTE_READ };
        Entry { base: 0, ..entry }.locate(offset, local.segment.len, right)?;
        let (table, offset) = (Reader(table.0.clone()), offset as usize);
        let is_live = Box::new(move || table.lists(region));
        let source = Source { owner: self.owner?, grant: &grant.memory, lasts: true, is_live };
        let memory = (self.importer.reach(source, offset + local.segment.len, local.placement))
            .inspect_err(|error| {
                tracing::info!("cannot map a peer's region, so it serves it: {error}")
            })
            .ok()?;
        Some(DeviceSpan { writes, local: local.segment, region, memory, offset, copied: 0 })
    }
}
