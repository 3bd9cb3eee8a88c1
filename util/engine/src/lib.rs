//! Reliable endpoints, written once over a transport that only moves bytes.
//!
//! A provider implements the traits of `weft_transport`, starts its offers from [`offer`], and gets
//! its fabric from [`fabric`]. The engine adds messages, tags, RMA, atomics, counters, triggers,
//! collectives, flow control and the handling of failed peers.
//!
//! Every accepted operation completes exactly once, and a failure stays with its link. The protocol
//! decides by no clock, and is safe code: the application's memory is reached only through `memory` and
//! `device`.
//!
//! A module uses only those that are declared after it here. `docs/architecture.md` follows
//! operations through them.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod handles;

mod engine;

mod collective;
mod fast_path;
#[allow(unsafe_code)]
mod trigger;

mod post;

mod endpoint;

mod message;
mod rma;

mod link;

mod completion;
mod memory;
mod offer;

#[allow(unsafe_code)]
mod device;
mod wire;

mod limits;

mod ages;

pub use device::with_device_memory;
pub use handles::{by_hand, cell_fabric, fabric, fabric_without_fast_paths, transport_fabric_of};
pub use offer::{Plane, offer};
