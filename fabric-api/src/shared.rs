//! A provider's object as the data path calls it.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

/// An `Arc` that remembers where its value lies. For a trait object, `Arc` itself works that out
/// from the vtable in every call.
pub struct Shared<T: ?Sized> {
    value: NonNull<T>,
    owner: Arc<T>,
}

// SAFETY: it gives what an `Arc<T>` gives, under the same bounds.
unsafe impl<T: ?Sized + Send + Sync> Send for Shared<T> {}

impl<T: ?Sized> Shared<T> {
    /// Takes a reference over.
    pub fn new(owner: Arc<T>) -> Self {
        Self { value: NonNull::from(&*owner), owner }
    }

    /// The reference.
    pub fn arc(&self) -> &Arc<T> {
        &self.owner
    }
}

impl<T: ?Sized> Deref for Shared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `owner` keeps the value alive and in its place.
        unsafe { self.value.as_ref() }
    }
}
