//! What is open. Events and `fi_info`s can outlive the objects that they name, so a name is
//! looked up here and never followed as a pointer.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use weft_api::{FabricAttr, Handle, Token};

use crate::prelude::*;

/// An open object.
#[derive(Clone, Default)]
pub(crate) struct Entry {
    address: usize,
    pub context: Context,
    /// For a fabric or a domain.
    pub fabric: Option<FabricAttr>,
    /// For a domain.
    pub domain: Option<String>,
}

impl Entry {
    pub fn fid<F>(&self) -> *mut F {
        self.address as *mut F
    }
}

static OBJECTS: Mutex<BTreeMap<usize, Entry>> = Mutex::new(BTreeMap::new());
static HANDLES: Mutex<BTreeMap<usize, Handle>> = Mutex::new(BTreeMap::new());

/// Lists an object until it is dropped.
pub(crate) struct Registration {
    token: Token,
    address: usize,
}

impl Registration {
    pub fn new(fid: *mut fid, context: Context) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let (token, address) = (Token(NEXT.fetch_add(1, Ordering::Relaxed)), fid as usize);
        locked(&OBJECTS).insert(token.0, Entry { address, context, ..Entry::default() });
        Self { token, address }
    }

    /// The object's name in events. It is never given out again.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Lets discovery find it as an open fabric, or with a name as an open domain.
    pub fn describe(&self, fabric: &FabricAttr, domain: Option<String>) {
        if let Some(entry) = locked(&OBJECTS).get_mut(&self.token.0) {
            (entry.fabric, entry.domain) = (Some(fabric.clone()), domain);
        }
    }

    /// Lets the object stand for `handle` in an `fi_info`.
    pub fn stand_for(&self, handle: Handle) {
        locked(&HANDLES).insert(self.address, handle);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        locked(&OBJECTS).remove(&self.token.0);
        // The provider's object may go with it, which must not happen under the lock.
        let handle = locked(&HANDLES).remove(&self.address);
        drop(handle);
    }
}

/// The object that an event names, unless it has been closed.
pub(crate) fn named(token: Token) -> Option<Entry> {
    locked(&OBJECTS).get(&token.0).cloned()
}

/// What the `handle` of an `fi_info` stands for, unless it has been closed or used up.
pub(crate) fn handle(fid: *const fid) -> Option<Handle> {
    locked(&HANDLES).get(&(fid as usize)).cloned()
}

/// The open fabrics and domains, oldest first.
pub(crate) fn fabrics_and_domains() -> Vec<Entry> {
    locked(&OBJECTS).values().filter(|entry| entry.fabric.is_some()).cloned().collect()
}
