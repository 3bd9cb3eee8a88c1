//! The decoders of what a peer can send: connection data and datagram addresses.

use weft_api::Address;

use crate::connected::private_data::{landmark_in, unwrap, wrap};
use crate::datagram::Name;

/// Panics on a bug.
#[doc(hidden)]
pub fn fuzz(input: &[u8]) {
    let data = unwrap(input);
    assert!(input.get(1..).unwrap_or_default().starts_with(&data));
    if let Ok(wrapped) = wrap(&data, landmark_in(input)) {
        assert_eq!(unwrap(&wrapped), data);
        assert_eq!(landmark_in(&wrapped).is_some(), landmark_in(input).is_some());
    }
    if let Ok(name) = Name::read(input) {
        assert_eq!(Name::read(&Address::from(name)), Ok(name));
    }
}
