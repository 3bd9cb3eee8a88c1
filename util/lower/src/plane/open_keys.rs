//! The device's keys of the regions that are open. An iWARP peer learns of a refusal only by asking.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Clone, Default)]
pub struct OpenKeys(Arc<Mutex<HashSet<u64>>>);

/// Keeps a key among them.
pub struct Listing(OpenKeys, u64);

impl OpenKeys {
    fn lock(&self) -> MutexGuard<'_, HashSet<u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn list(&self, key: u64) -> Listing {
        self.lock().insert(key);
        Listing(self.clone(), key)
    }

    pub fn has(&self, key: u64) -> bool {
        self.lock().contains(&key)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}
