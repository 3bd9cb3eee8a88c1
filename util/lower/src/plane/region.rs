//! An application's region. Transfers and windows only borrow its registration, so that dropping
//! the region always ends the peers' access.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use slab::Slab;
use weft_api::{Access, Descriptor, MemoryRegion, RemoteSegment, Result, Segment, Window};
use weft_transport::{GRANT_LIMIT, Lease, RegionSegment, Registered};

use super::open_keys::Listing;
use super::retired::Retired;
use super::wire::{Grant, Key, REMOTE};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Open {
    /// First, so that a key which the device refuses is never listed.
    _listing: Option<Listing>,
    windows: Slab<Window>,
    registration: Arc<dyn MemoryRegion>,
}

/// A region's own registration, for as long as the region is open.
#[derive(Clone)]
pub struct Loan(Arc<Mutex<Option<Open>>>);

impl Loan {
    /// Keeps the region from closing while `action` uses its descriptor.
    #[inline]
    pub fn with_descriptor<T>(&self, action: impl FnOnce(Descriptor) -> T) -> Option<T> {
        lock(&self.0).as_ref().map(|open| action(open.registration.descriptor()))
    }

    /// Opens a window, and gives its key.
    pub fn window(&self, part: Segment) -> Option<(u64, LentWindow)> {
        let mut open = lock(&self.0);
        let Open { windows, registration, .. } = open.as_mut()?;
        let window = registration.clone().window(part).ok()?;
        Some((window.key(), LentWindow { loan: self.clone(), number: windows.insert(window) }))
    }
}

/// A window that closes when this is dropped, or with its region.
pub struct LentWindow {
    loan: Loan,
    number: usize,
}

impl Drop for LentWindow {
    fn drop(&mut self) {
        lock(&self.loan.0).as_mut().map(|open| open.windows.remove(self.number));
    }
}

/// A registration that lasts as long as its region.
pub struct Pinned {
    pub loan: Loan,
    /// All that it allows, which may be more than the application asked for.
    pub access: Access,
    /// The whole region, as a peer's device names it.
    pub remote: RemoteSegment,
}

impl Pinned {
    pub fn new(
        registration: Arc<dyn MemoryRegion>,
        access: Access,
        remote: RemoteSegment,
        listing: Option<Listing>,
    ) -> Self {
        let open = Open { _listing: listing, windows: Slab::new(), registration };
        Self { loan: Loan(Arc::new(Mutex::new(Some(open)))), access, remote }
    }
}

/// How often the provider's cache may lose a whole region in a row, before slices are used.
const LOSSES: usize = 3;

/// The registrations of a whole region that the provider's cache was asked for.
#[derive(Default)]
struct Cached {
    kept: Vec<Weak<dyn MemoryRegion>>,
    losses: usize,
}

pub struct Region {
    memory: RegionSegment,
    /// What the application lets peers do.
    rights: Access,
    pinned: Option<Pinned>,
    cached: Mutex<Cached>,
    /// Whether its key may describe itself.
    is_described: bool,
    serves_local_transfers: bool,
    /// Of the grants that peers may hold.
    leases: Mutex<Vec<Weak<()>>>,
    retired: Arc<Retired>,
}

impl Region {
    pub fn new(
        (memory, access): (RegionSegment, Access),
        pinned: Option<Pinned>,
        (is_described, serves_local_transfers): (bool, bool),
        retired: Arc<Retired>,
    ) -> Self {
        let (rights, cached, leases) = (access & REMOTE, Mutex::default(), Mutex::default());
        Self {
            memory,
            rights,
            pinned,
            cached,
            is_described,
            serves_local_transfers,
            leases,
            retired,
        }
    }

    /// Whether it was registered in the domain that keeps these keys.
    #[inline]
    pub fn belongs_with(&self, retired: &Arc<Retired>) -> bool {
        Arc::ptr_eq(&self.retired, retired)
    }

    pub fn memory(&self) -> &RegionSegment {
        &self.memory
    }

    /// Its own registration, if it has one with this access.
    #[inline]
    pub fn pinned_for(&self, access: Access) -> Option<&Pinned> {
        self.pinned.as_ref().filter(|pinned| pinned.access.contains(access))
    }

    /// Registers all of it through the provider's cache, so that every slice is a hit. That stops
    /// if it fails, as with unmapped pages, or if the cache turns out not to keep it.
    pub fn cache_whole(
        &self,
        register: impl FnOnce(Segment) -> Result<Arc<dyn MemoryRegion>>,
    ) -> Option<Arc<dyn MemoryRegion>> {
        let Cached { kept, losses } = &mut *lock(&self.cached);
        if *losses >= LOSSES {
            return None;
        }
        let whole = register(self.memory.segment).inspect_err(|_| *losses = LOSSES).ok()?;
        let weak = Arc::downgrade(&whole);
        if kept.iter().any(|other| other.ptr_eq(&weak)) {
            *losses = 0;
        } else {
            *losses += kept.extract_if(.., |other| other.strong_count() == 0).count();
            kept.push(weak);
        }
        Some(whole)
    }

    fn for_peers(&self) -> Option<RemoteSegment> {
        self.pinned.as_ref().filter(|_| !self.rights.is_empty()).map(|pinned| pinned.remote)
    }
}

impl Registered for Region {
    fn serves_local_transfers(&self) -> bool {
        self.serves_local_transfers
    }

    fn key(&self) -> Option<u64> {
        Key::encode(self.for_peers().filter(|_| self.is_described)?.key, self.rights)
    }

    fn grant(&self, grant: &mut [u8; GRANT_LIMIT], lease: &Lease) -> Option<usize> {
        let (leases, lease) = (&mut *lock(&self.leases), lease.watch());
        leases.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&lease));
        leases.push(lease);
        Some(Grant::write(self.for_peers()?, self.rights, grant))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // The key is retired before the device can give it out again.
        if let Some(remote) = self.for_peers() {
            lock(&self.leases).drain(..).for_each(|lease| self.retired.add(remote, lease));
        }
        // Posts need not wait for the system call.
        let open = self.pinned.as_ref().and_then(|pinned| lock(&pinned.loan.0).take());
        drop(open);
    }
}
