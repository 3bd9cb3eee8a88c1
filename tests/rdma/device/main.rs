//! What the conformance suite cannot see of verbs and efa. `make test-rdma-all` runs it.

mod cache;
mod efa;
mod harness;
mod layouts;
mod limits;
mod raw_peer;
