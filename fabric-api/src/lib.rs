//! Weft's vocabulary, the traits that providers implement, and discovery.
//!
//! Numeric values are libfabric's, so the C boundary converts by a cast.

mod address;
mod completion;
mod enums;
mod error;
mod flags;
mod info;
mod object;
mod operation;
mod provider;

pub use address::*;
pub use completion::*;
pub use enums::*;
pub use error::*;
pub use flags::*;
pub use info::*;
pub use object::*;
pub use operation::*;
pub use provider::*;
