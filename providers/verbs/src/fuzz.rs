//! The decoders of what a peer can send: connection data and datagram addresses.

use weft_api::Address;

use crate::connected::{unwrap, wrap};
use crate::datagram::Name;

/// Panics on a bug.
#[doc(hidden)]
pub fn fuzz(input: &[u8]) {
    let data = unwrap(input);
    assert!(input.get(1..).unwrap_or_default().starts_with(&data));
    if let Ok(wrapped) = wrap(&data) {
        assert_eq!(unwrap(&wrapped), data);
    }
    if let Ok(name) = Name::read(input) {
        assert_eq!(Name::read(&Address::from(name)), Ok(name));
    }
}
