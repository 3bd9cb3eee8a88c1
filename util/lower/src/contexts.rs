//! The `fi_context2`s that name operations. They never move, and the provider may write to them.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use weft_api::Context;

/// What a context points to. It is apart from any buffer, whose pages may then stay untouched.
#[repr(C)]
struct Record {
    /// A `struct fi_context2`, for providers that ask for one.
    scratch: [AtomicUsize; 8],
    owner: u32,
}

pub struct Contexts(Arc<[Record]>);

impl Contexts {
    pub fn new(count: usize, owner: u32) -> Self {
        Self((0..count).map(|_| Record { scratch: Default::default(), owner }).collect())
    }

    #[inline]
    pub fn get(&self, index: usize) -> Context {
        Context(ptr::from_ref(&self.0[index]).expose_provenance())
    }

    /// The number of a context, if it is one of these.
    #[inline]
    pub fn index_of(&self, context: Context) -> Option<usize> {
        let index = context.0.checked_sub(self.0.as_ptr().addr())? / size_of::<Record>();
        (index < self.0.len()).then_some(index)
    }

    /// The owner that a context was made with.
    ///
    /// # Safety
    /// The context is zero, or came from a set that is still alive.
    #[inline]
    pub unsafe fn owner_of(context: Context) -> Option<u32> {
        // SAFETY: the caller's promise.
        unsafe { ptr::with_exposed_provenance::<Record>(context.0).as_ref() }.map(|it| it.owner)
    }
}
