//! A counted reference for the data path.

use std::ops::Deref;
use std::sync::Arc;

/// An `Arc` that knows where its value is. For a trait object, finding out takes five instructions.
pub(crate) struct Shared<T: ?Sized> {
    value: *const T,
    owner: Arc<T>,
}

impl<T: ?Sized> Shared<T> {
    pub fn new(owner: Arc<T>) -> Self {
        Self { value: Arc::as_ptr(&owner), owner }
    }

    #[inline(always)]
    pub fn get(&self) -> &T {
        // SAFETY: `owner` keeps it alive.
        unsafe { &*self.value }
    }
}

impl<T: ?Sized> Deref for Shared<T> {
    type Target = Arc<T>;

    fn deref(&self) -> &Arc<T> {
        &self.owner
    }
}
