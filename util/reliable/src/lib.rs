//! Reliable, ordered links over datagrams: the transport of `ofi_rxd` and `efa`.
//!
//! The protocol itself is pure. [`ReliableTransport`] joins it to any [`Datagrams`], which is a
//! provider's `FI_EP_DGRAM` endpoint ([`DatagramEndpoint`]) or a simulated network.

mod bad_news;
mod endpoint;
mod network;
mod outlet;
mod protocol;
mod sleep_set;
mod transport;

pub use endpoint::DatagramEndpoint;
pub use network::{open, settings, transport_fabric};
pub use protocol::{Config, Counts, Delivery, LEAST_DATAGRAM, Nanos, Outlet, Receipt, Route};
pub use transport::{Arrival, Datagrams, ReliableTransport};
pub use weft_connect::{PeerTimeout, Policy, Provider};
