//! An application's region. Transfers and windows only borrow its registration, so that dropping
//! the region always ends the peers' access.
//!
//! What a transfer writes to is kept for each thread, so threads that use one region share no lock.

use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, Weak};

use crossbeam_utils::CachePadded;
use slab::Slab;
use weft_api::{Access, Descriptor, MemoryRegion, RemoteSegment, Result, Segment, Window};
use weft_runtime::PerThread;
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
    windows: Mutex<Slab<Window>>,
    registration: Arc<dyn MemoryRegion>,
}

/// A region's own registration, for as long as the region is open.
#[derive(Clone)]
pub struct WhileOpen(Arc<RwLock<Option<Open>>>);

impl WhileOpen {
    fn with<T>(&self, action: impl FnOnce(&Open) -> Option<T>) -> Option<T> {
        action(self.0.read().unwrap_or_else(PoisonError::into_inner).as_ref()?)
    }

    pub fn with_registration<T>(&self, action: impl FnOnce(&dyn MemoryRegion) -> T) -> Option<T> {
        self.with(|open| Some(action(&*open.registration)))
    }

    pub fn window(&self, part: Segment, access: Access) -> Option<LentWindow> {
        self.with(|Open { windows, registration, .. }| {
            let window = registration.clone().window(part, access).ok()?;
            let (key, descriptor) = (window.key(), registration.descriptor());
            let number = lock(windows).insert(window);
            Some(LentWindow { region: self.clone(), number, key, descriptor })
        })
    }

    fn take(&self) -> Option<Open> {
        self.0.write().unwrap_or_else(PoisonError::into_inner).take()
    }
}

/// The descriptor of that registration, for the transfers that one thread starts.
#[derive(Clone)]
pub struct Loan(Arc<CachePadded<Mutex<Option<Descriptor>>>>);

impl Loan {
    /// Keeps the region from closing while `action` uses its descriptor.
    #[inline]
    pub fn with_descriptor<T>(&self, action: impl FnOnce(Descriptor) -> T) -> Option<T> {
        lock(&self.0).as_ref().map(|&descriptor| action(descriptor))
    }
}

/// A window that closes when this is dropped, or with its region.
pub struct LentWindow {
    region: WhileOpen,
    number: usize,
    key: u64,
    descriptor: Descriptor,
}

impl MemoryRegion for LentWindow {
    fn key(&self) -> u64 {
        self.key
    }

    fn descriptor(&self) -> Descriptor {
        self.descriptor
    }
}

impl Drop for LentWindow {
    fn drop(&mut self) {
        self.region.with(|open| {
            // Closing it waits for the device, so the others are not locked meanwhile.
            let window = lock(&open.windows).try_remove(self.number);
            window.map(drop)
        });
    }
}

/// A registration that lasts as long as its region.
pub struct Pinned {
    open: WhileOpen,
    descriptor: Descriptor,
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
        let descriptor = registration.descriptor();
        let open = Open { _listing: listing, windows: Mutex::default(), registration };
        Self { open: WhileOpen(Arc::new(Some(open).into())), descriptor, access, remote }
    }

    pub fn while_open(&self) -> WhileOpen {
        self.open.clone()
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

/// One thread's use of a region.
struct Use {
    loan: Loan,
    cached: Mutex<Cached>,
}

pub struct Region {
    memory: RegionSegment,
    /// What the application lets peers do.
    rights: Access,
    pinned: Option<Pinned>,
    uses: PerThread<Use>,
    /// That of its key, if the key may describe itself.
    generation: Option<u8>,
    serves_local_transfers: bool,
    /// Of the grants that peers may hold.
    leases: Mutex<Vec<Weak<()>>>,
    retired: Arc<Retired>,
}

impl Region {
    pub fn new(
        (memory, access): (RegionSegment, Access),
        pinned: Option<Pinned>,
        (generation, serves_local_transfers): (Option<u8>, bool),
        retired: Arc<Retired>,
    ) -> Self {
        let (rights, uses, leases) = (access & REMOTE, PerThread::default(), Mutex::default());
        Self { memory, rights, pinned, uses, generation, serves_local_transfers, leases, retired }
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

    /// The descriptor of that registration.
    #[inline]
    pub fn lend_for(&self, access: Access) -> Option<Loan> {
        self.pinned_for(access).map(|_| self.own_use().loan.clone())
    }

    #[inline]
    fn own_use(&self) -> &Use {
        self.uses.get_or(|| {
            let descriptor = Mutex::new(self.pinned.as_ref().map(|pinned| pinned.descriptor));
            Use { loan: Loan(Arc::new(descriptor.into())), cached: Mutex::default() }
        })
    }

    /// Registers all of it through the provider's cache, so that every slice is a hit. That stops
    /// if it fails, as with unmapped pages, or if the cache turns out not to keep it.
    pub fn cache_whole(
        &self,
        register: impl FnOnce(Segment) -> Result<Arc<dyn MemoryRegion>>,
    ) -> Option<Arc<dyn MemoryRegion>> {
        let Cached { kept, losses } = &mut *lock(&self.own_use().cached);
        if *losses >= LOSSES {
            return None;
        }
        let whole = register(self.memory.segment).inspect_err(|_| *losses = LOSSES).ok()?;
        if kept.iter().any(|other| ptr::addr_eq(other.as_ptr(), &*whole)) {
            *losses = 0;
        } else {
            *losses += kept.extract_if(.., |other| other.strong_count() == 0).count();
            kept.push(Arc::downgrade(&whole));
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
        Key::encode(self.for_peers()?.key, self.rights, self.generation?)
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
        self.uses.iter().for_each(|it| *lock(&it.loan.0) = None);
        drop(self.pinned.as_ref().and_then(|pinned| pinned.open.take()));
    }
}
