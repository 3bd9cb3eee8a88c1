//! Weft's vocabulary, the traits that providers implement, and discovery.
//!
//! Numeric values are libfabric's, so the C boundary converts by a cast.

pub mod headroom;
#[doc(hidden)]
pub mod insight;
pub mod ip;
#[doc(hidden)]
pub mod layer_options;
pub mod logging;
pub mod settings;
#[doc(hidden)]
pub mod stack;
pub mod text;
pub mod topology;

mod address;
mod addressing;
mod completion;
mod discovery;
mod enums;
mod error;
mod flags;
mod info;
mod object;
mod operation;
mod placement;
mod provider;
mod shared;

pub use address::*;
pub use addressing::*;
pub use completion::*;
pub use discovery::{Answer, Origin, Refusal, Registry, RegistryBuilder, fit};
pub use enums::*;
pub use error::*;
pub use flags::*;
pub use info::*;
pub use object::*;
pub use operation::*;
pub use placement::Placement;
pub use provider::*;
pub use shared::Shared;

/// Property tests that do the same on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
