//! A domain's regions, as their target keeps them. Once one is dropped, no copy of it goes on.

#![forbid(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use slab::Slab;
use weft_api::{Access, Placement, Result};
use weft_connect::PeerTimeout;
use weft_transport::{GRANT_LIMIT, Lease, RegionSegment, Registered};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::canary::Canary;
use super::device::DeviceGrant;
use super::process::{self, Owner};
use super::table::{self, Entry, Listing, Writer};
use super::visitors::Visitors;
use crate::memory::LINE;
use crate::segment::{Segment, Window};

pub type Line = Window<LINE>;

/// Turns an offset in a region back into the application's words, which the table is asked in.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Grant {
    pub key: u64,
    pub base: u64,
}

pub struct Regions {
    state: Mutex<State>,
    file: OwnedFd,
    uses_cma: bool,
    timeout: PeerTimeout,
    owner: Owner,
    _canary: Canary,
}

struct State {
    table: Writer<Window<{ table::LEN }>>,
    endpoints: Slab<Visitors<Line>>,
}

impl Regions {
    /// Without `uses_cma` the domain's endpoints make no such call, and peers make none to them.
    pub fn new(uses_cma: bool, timeout: PeerTimeout) -> Result<Arc<Self>> {
        let ((segment, file), canary) = (Segment::create_read_only(table::LEN)?, Canary::new()?);
        let table = Writer::new(segment.window(0), canary.address());
        let state = Mutex::new(State { table, endpoints: Slab::new() });
        let owner = Owner::current();
        Ok(Arc::new(Self { state, file, uses_cma, timeout, owner, _canary: canary }))
    }

    /// The table's file.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn uses_cma(&self) -> bool {
        self.uses_cma
    }

    pub fn timeout(&self) -> PeerTimeout {
        self.timeout
    }

    pub(super) fn owner(&self) -> Owner {
        self.owner
    }

    /// A region that peers can be let at, if it has a remote right and no dma-buf stands for it.
    pub fn register(self: &Arc<Self>, memory: RegionSegment, access: Access) -> Option<Region> {
        let rights = access & (Access::REMOTE_READ | Access::REMOTE_WRITE);
        (self.uses_cma && memory.dmabuf.is_none() && !rights.is_empty()).then(|| Region {
            regions: self.clone(),
            address: memory.segment.base.expose_provenance() as u64,
            len: memory.segment.len as u64,
            rights: if memory.placement.is_host() { rights } else { rights | table::ON_DEVICE },
            placement: memory.placement,
            published: OnceLock::new(),
            exported: OnceLock::new(),
        })
    }

    /// Lends the visitors of all endpoints, except in a forked child.
    pub(super) fn with_endpoints<T>(
        &self,
        borrower: impl FnOnce(&mut Slab<Visitors<Line>>) -> T,
    ) -> Option<T> {
        self.lock().map(|mut state| borrower(&mut state.endpoints))
    }

    /// A forked child gets nothing, since the table is still its parent's.
    fn lock(&self) -> Option<MutexGuard<'_, State>> {
        self.owner.is_current().then(|| self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn withdraw(&self, listing: Listing) {
        let mut visits = Vec::new();
        if let Some(mut state) = self.lock() {
            state.table.remove(listing);
            for (_, visitors) in &mut state.endpoints {
                visitors.evict(listing.serial, &mut visits);
            }
        }
        process::await_end(visits, self.timeout);
    }
}

pub struct Region {
    regions: Arc<Regions>,
    address: u64,
    len: u64,
    rights: Access,
    placement: Placement,
    /// Holds nothing if the table had no room.
    published: OnceLock<Option<(Listing, Grant)>>,
    /// For device memory, from when a peer first asks.
    exported: OnceLock<Option<Box<DeviceGrant>>>,
}

impl Registered for Region {
    fn publish(&self, key: u64, base: u64) {
        let Self { address, len, rights, .. } = *self;
        self.published.get_or_init(|| {
            let listing =
                self.regions.lock()?.table.insert(Entry { key, base, address, len, rights });
            Some((listing?, Grant { key, base }))
        });
    }

    fn grant(&self, room: &mut [u8; GRANT_LIMIT], _: &Lease) -> Option<usize> {
        let (listing, grant) = (*self.published.get()?)?;
        let export = || {
            let base = std::ptr::without_provenance_mut(self.address as usize);
            let memory = weft_api::Segment { base, len: self.len as usize };
            DeviceGrant::new(grant.key, listing, (memory, self.placement)).map(Box::new)
        };
        let bytes = match self.placement.is_host() {
            true => grant.as_bytes(),
            false => self.exported.get_or_init(export).as_ref()?.as_bytes(),
        };
        bytes.write_to_prefix(room).ok().map(|()| bytes.len())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some(&Some((listing, _))) = self.published.get() {
            self.regions.withdraw(listing);
        }
    }
}
