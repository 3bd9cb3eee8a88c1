//! What the conformance suite cannot see of verbs and efa. `make test-rdma` runs it.

mod cache;
mod connections;
mod device_memory;
mod efa;
mod harness;
mod layouts;
mod limits;
mod raw_peer;
mod windows;
mod workers;
