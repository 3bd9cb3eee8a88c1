//! What one link's peer lets us reach without its processor.

use hashbrown::HashMap;
use weft_api::{Access, RemoteSegment};

use crate::limits::GRANTS;
use crate::wire::Terms;

#[derive(Default)]
pub struct Grants {
    /// Whether the peer allows direct accesses, once it has said.
    are_allowed: Option<bool>,
    /// `None` while the answer is awaited.
    by_key: HashMap<u64, Option<Grant>>,
}

/// Its bytes are for the transport, and empty if the region takes no direct accesses.
type Grant = (Terms, Box<[u8]>);

/// What is known of an access to one segment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing<'a> {
    Unknown,
    Asked,
    /// The region takes no direct accesses, or not this one.
    Denied,
    Granted {
        grant: &'a [u8],
        offset: u64,
    },
}

impl Grants {
    pub fn set_allowed(&mut self, are_allowed: bool) {
        self.are_allowed = Some(are_allowed);
    }

    #[inline(always)]
    pub fn are_allowed(&self) -> Option<bool> {
        self.are_allowed
    }

    pub fn standing(&self, segment: RemoteSegment, right: Access) -> Standing<'_> {
        let (terms, grant) = match self.by_key.get(&segment.key) {
            None => return Standing::Unknown,
            Some(None) => return Standing::Asked,
            Some(Some((terms, grant))) => (terms, grant),
        };
        let fits = |offset: &u64| {
            offset.checked_add(segment.len as u64).is_some_and(|end| end <= terms.len)
        };
        match segment.address.checked_sub(terms.base).filter(fits) {
            Some(offset) if terms.rights.contains(right) && !grant.is_empty() => {
                Standing::Granted { grant, offset }
            }
            _ => Standing::Denied,
        }
    }

    /// Forgets a key's grant. Says whether the peer is to be asked, which it has not been yet.
    pub fn ask(&mut self, key: u64) -> bool {
        if self.by_key.len() >= GRANTS {
            self.by_key.clear();
        }
        self.by_key.insert(key, None) != Some(None)
    }

    /// Keeps a grant that was asked for.
    pub fn grant_arrived(&mut self, key: u64, terms: Terms, grant: &[u8]) {
        if let Some(known) = self.by_key.get_mut(&key) {
            *known = Some((terms, grant.into()));
        }
    }

    pub fn revoke(&mut self, key: u64) {
        self.by_key.remove(&key);
    }
}
