//! The decoders of what a peer can send: grants and addresses.

use weft_api::Address;

use crate::address::Name;
use crate::reads::Grant;

/// Panics on a bug.
#[doc(hidden)]
pub fn fuzz(input: &[u8]) {
    let grant = &input[..input.len().min(size_of::<Grant>())];
    if let Some(remote) = Grant::covering(grant, input.len()) {
        assert!(
            remote.len == input.len() && remote.address.checked_add(remote.len as u64).is_some()
        );
    }
    if let Ok(name) = Name::read(input) {
        assert_eq!(Name::read(&Address::from(name)), Ok(name));
    }
}
