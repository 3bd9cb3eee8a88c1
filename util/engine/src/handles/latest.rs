//! A value that is seldom replaced, and read without a lock.

use std::hint::cold_path;
use std::sync::OnceLock;

/// Earlier values stay until it is dropped, since a reader may still be using one.
pub struct Latest<T> {
    value: OnceLock<T>,
    successor: OnceLock<Box<Self>>,
}

impl<T> Default for Latest<T> {
    fn default() -> Self {
        Self { value: OnceLock::new(), successor: OnceLock::new() }
    }
}

impl<T> Latest<T> {
    #[inline(always)]
    fn last(&self) -> &Self {
        let mut last = self;
        while let Some(next) = last.successor.get() {
            cold_path();
            last = next;
        }
        last
    }

    #[inline(always)]
    pub fn get(&self) -> Option<&T> {
        self.last().value.get()
    }

    /// Calls must not overlap.
    pub fn set(&self, value: T) {
        let last = self.last();
        if let Err(value) = last.value.set(value) {
            let next = Box::new(Self { value: value.into(), successor: OnceLock::new() });
            assert!(last.successor.set(next).is_ok(), "two values were set at once");
        }
    }
}
