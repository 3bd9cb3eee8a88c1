//! What `lnx`, `ofi_mrail` and `efa` share: finding the providers below, a transport over each, and one
//! over several.
//!
//! A provider that is built on the engine lends its own transport, so there is one matcher and no
//! extra copy. Any other reliable provider is reached through an adapter.

mod adapter;
mod descriptors;
mod linked;
mod member;
pub mod options;
mod rails;

#[cfg(test)]
mod tests;

pub use descriptors::Descriptors;
pub use linked::link;
pub use member::{Member, choose, offer_over};
pub use rails::{Bundle, bundle};

/// Reads the bytes as what a peer sends to the adapter and along a rail. It panics on a bug.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    adapter::fuzz(bytes);
    rails::fuzz(bytes);
}
