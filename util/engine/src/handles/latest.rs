//! A value that is replaced now and then, and read without a lock.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use super::locked;

/// Earlier values stay until it is dropped, since a reader may still be using one.
pub struct Latest<T> {
    /// Null, or one of `all`.
    newest: AtomicPtr<T>,
    all: Mutex<Vec<Arc<T>>>,
}

impl<T> Default for Latest<T> {
    fn default() -> Self {
        Self { newest: AtomicPtr::new(ptr::null_mut()), all: Mutex::default() }
    }
}

impl<T> Latest<T> {
    #[inline(always)]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: `all` keeps the value for as long as `self`, and lends it only shared.
        unsafe { self.newest.load(Acquire).as_ref() }
    }

    pub fn set(&self, value: T) {
        let (mut all, value) = (locked(&self.all), Arc::new(value));
        all.push(value.clone());
        self.newest.store(Arc::as_ptr(&value).cast_mut(), Release);
    }
}
