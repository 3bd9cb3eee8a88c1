//! Reliable, ordered links over datagrams: the transport of `ofi_rxd` and `efa`.
//!
//! The protocol itself is pure. [`ReliableTransport`] joins it to any [`Datagrams`], which is a
//! provider's `FI_EP_DGRAM` endpoint ([`LowerEndpoint`]) or a simulated network.

mod carrier;
mod lower;
mod protocol;
mod slots;
mod transport;

pub use carrier::{addressing, carrier, open, settings};
pub use lower::LowerEndpoint;
pub use protocol::{Config, Counts, Delivery, LEAST_DATAGRAM, Nanos, Outlet, Receipt, Route};
pub use transport::{Arrival, Datagrams, ReliableTransport};
