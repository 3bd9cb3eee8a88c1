//! The decoder of what a peer can send: addresses.

use weft_api::Address;

use crate::address::Name;

/// Panics on a bug.
#[doc(hidden)]
pub fn fuzz(input: &[u8]) {
    if let Ok(name) = Name::read(input) {
        assert_eq!(Name::read(&Address::from(name)), Ok(name));
    }
}
