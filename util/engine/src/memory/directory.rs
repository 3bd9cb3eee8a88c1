//! A table of the domain's that workers read without a lock.
//!
//! Each worker has a [`View`], which remembers a bounded number of entries and leaves its mark on
//! them. Adding an entry concerns no worker. Whoever removes or replaces one then visits its users
//! to have them forget it, and after that no call is using it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry::{Occupied, Vacant};
use weft_api::{Result, headroom};
use weft_domain::{Mark, Users};

/// How many entries a view remembers, before it starts anew.
const REMEMBERED: usize = 3500;

struct Entry<T> {
    value: T,
    users: Users,
}

/// The key of an entry that is being removed has `None`.
type Entries<T> = HashMap<u64, Option<Arc<Entry<T>>>>;

pub struct Directory<T> {
    entries: RwLock<Entries<T>>,
    added: AtomicU64,
}

impl<T> Default for Directory<T> {
    fn default() -> Self {
        Self { entries: RwLock::default(), added: AtomicU64::new(0) }
    }
}

impl<T> Directory<T> {
    fn read(&self) -> RwLockReadGuard<'_, Entries<T>> {
        self.entries.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Entries<T>> {
        self.entries.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many entries have ever been added.
    pub fn added(&self) -> u64 {
        self.added.load(Relaxed)
    }

    pub fn is_empty(&self) -> bool {
        self.read().is_empty()
    }

    pub fn any(&self, test: impl Fn(&T) -> bool) -> bool {
        self.read().values().flatten().any(|entry| test(&entry.value))
    }

    /// Adds an entry under the first of those keys that is free, if one is.
    pub fn add(&self, keys: impl IntoIterator<Item = u64>, value: T) -> Result<Option<u64>> {
        headroom::charge(size_of::<Entry<T>>())?;
        let entry = Arc::new(Entry { value, users: Users::default() });
        for key in keys {
            let entries = &mut *self.write();
            headroom::charge_doubling::<(u64, usize)>(entries.len(), entries.capacity())?;
            entries.try_reserve(1).map_err(headroom::refused)?;
            if let Vacant(place) = entries.entry(key) {
                place.insert(Some(entry));
                self.added.fetch_add(1, Relaxed);
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    /// Gives an entry a new value. `forget` is to have the old one's users forget it.
    pub fn replace(&self, key: u64, change: impl FnOnce(&T) -> T, forget: impl FnOnce(&Users)) {
        let old = {
            let entries = &mut *self.write();
            let entry = entries.get_mut(&key).and_then(Option::as_mut).expect("it is its owner's");
            let new = Entry { value: change(&entry.value), users: Users::default() };
            new.users.extend(&entry.users);
            std::mem::replace(entry, Arc::new(new))
        };
        forget(&old.users);
    }

    /// The same, but leaves none. The key is free only once it can lead no worker to the old entry.
    pub fn remove(&self, key: u64, forget: impl FnOnce(&Users)) {
        let old = self.write().get_mut(&key).and_then(Option::take).expect("it is its owner's");
        forget(&old.users);
        self.write().remove(&key);
    }
}

pub struct View<T> {
    remembered: HashMap<u64, Arc<Entry<T>>>,
    directory: Arc<Directory<T>>,
    mark: Mark,
}

impl<T> View<T> {
    pub fn new(directory: Arc<Directory<T>>, mark: Mark) -> Self {
        Self { remembered: HashMap::new(), directory, mark }
    }

    pub fn directory(&self) -> &Directory<T> {
        &self.directory
    }

    /// Keeps it small. Call it before an operation, since what is forgotten may not be found again.
    #[inline(always)]
    pub fn trim(&mut self) -> &mut Self {
        if self.remembered.len() >= REMEMBERED {
            self.forget_all();
        }
        self
    }

    #[inline(always)]
    pub fn get(&mut self, key: u64) -> Option<&T> {
        let entry = match self.remembered.entry(key) {
            Occupied(known) => known.into_mut(),
            Vacant(place) => place.insert(look_up(&self.directory, key, self.mark)?),
        };
        Some(&entry.value)
    }

    pub fn forget(&mut self, key: u64) {
        self.remembered.remove(&key);
    }

    #[cold]
    fn forget_all(&mut self) {
        self.remembered.clear();
    }
}

#[cold]
#[inline(never)]
fn look_up<T>(directory: &Directory<T>, key: u64, mark: Mark) -> Option<Arc<Entry<T>>> {
    // The mark is left under the lock, so whoever takes the entry out sees it.
    directory.read().get(&key)?.as_ref().inspect(|entry| entry.users.add(mark)).cloned()
}
