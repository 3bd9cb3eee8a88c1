//! What the conformance suite cannot see of verbs and efa. `make test-rdma` runs it, and `make
//! test-efa-all` the tests that need the emulated EFA.

mod cache;
mod connections;
mod device_memory;
mod efa;
mod emulator;
mod harness;
mod layouts;
mod limits;
mod raw_peer;
mod windows;
mod workers;
