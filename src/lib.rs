//! libfabric in Rust.
