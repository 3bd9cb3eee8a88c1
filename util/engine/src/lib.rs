//! Reliable endpoints, written once over a transport that only moves bytes.
//!
//! A provider implements [`TransportFabric`], [`Network`] and [`Transport`], starts its offers from
//! [`offer`], and gets its fabric from [`fabric`]. The engine adds messages, tags, RMA, atomics,
//! counters, triggers, collectives, flow control and the handling of failed peers.
//!
//! Every accepted operation completes exactly once, and a failure stays with its link. The
//! protocol has no timers, makes no system call and is safe code: the application's memory is
//! reached only through `memory` and `device`.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod agenda;
mod announce;
mod answers;
mod backlog;
mod collective;
mod credit;
mod deliver;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod direct;
mod engine;
mod express;
mod express_access;
#[allow(unsafe_code)]
mod handles;
mod inbound;
mod inbox;
mod lane;
mod limits;
mod link;
mod matching;
#[allow(unsafe_code)]
mod memory;
mod offer;
mod outbound;
mod parking;
mod pause;
mod peers;
mod pool;
mod port;
mod receive;
mod region;
mod replies;
mod report;
mod routes;
mod sink;
mod target;
mod transmit;
mod wire;

pub use device::with_device_memory;
pub use handles::{cell_fabric, fabric, transport_fabric_of};
pub use offer::offer;
use weft_api::Placement;
use weft_transport::*;
