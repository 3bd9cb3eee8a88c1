//! The addresses behind the application's numbers for its peers.
//!
//! They are copied when they are inserted, since the watchdog's thread may not call the provider.

use std::fmt;

use hashbrown::HashMap;
use weft_api::PeerId;

use crate::observer::{Kind, Object, Summary};

#[derive(Default)]
pub struct Addresses {
    uses: HashMap<Object, Object>,
    vectors: HashMap<Object, HashMap<u32, String>>,
}

/// The high bits of a number may choose a receive context.
fn entry(peer: PeerId) -> u32 {
    peer.0 as u32
}

impl Addresses {
    pub fn bind(&mut self, user: Object, of: Object) {
        self.uses.insert(user, of);
    }

    pub fn insert(&mut self, vector: Object, peer: PeerId, address: String) {
        self.vectors.entry(vector).or_default().insert(entry(peer), address);
    }

    pub fn forget(&mut self, object: Object) {
        self.uses.remove(&object);
        self.vectors.remove(&object);
    }

    /// An operation, with its peer's address.
    pub fn describe(&self, summary: Summary) -> impl fmt::Display + use<> {
        let users = std::iter::successors(Some(&summary.endpoint), |user| self.uses.get(*user));
        let vector = users.last().filter(|_| summary.kind != Kind::Collective);
        let address =
            vector.and_then(|it| self.vectors.get(it)?.get(&entry(summary.peer))).cloned();
        fmt::from_fn(move |f| summary.write(f, address.as_deref()))
    }
}
