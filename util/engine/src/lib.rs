//! Reliable endpoints, written once over a transport that only moves bytes.

mod transport;

pub use transport::*;
