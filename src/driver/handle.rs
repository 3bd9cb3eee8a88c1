//! A provider's object as the data path calls it.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

/// An `Arc` that remembers where its value lies. For a trait object, `Arc` itself works that out
/// from the vtable in every call.
pub(super) struct Handle<T: ?Sized> {
    value: NonNull<T>,
    _owner: Arc<T>,
}

// SAFETY: it gives what an `Arc<T>` gives, under the same bounds.
unsafe impl<T: ?Sized + Send + Sync> Send for Handle<T> {}

impl<T: ?Sized> Handle<T> {
    pub(super) fn new(owner: &Arc<T>) -> Self {
        Self { value: NonNull::from(&**owner), _owner: Arc::clone(owner) }
    }
}

impl<T: ?Sized> Deref for Handle<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `_owner` keeps the value alive and in its place.
        unsafe { self.value.as_ref() }
    }
}
