//! The parts of the manual that are made from what the library itself says.

pub mod features;
pub mod settings;
