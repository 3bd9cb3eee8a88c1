//! What the conformance suite cannot see of verbs and efa. `make test-rdma` runs it beside a device.

mod cache;
mod efa;
mod harness;
mod layouts;
mod limits;
mod raw_peer;
