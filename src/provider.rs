//! What the author of a transport needs.
//!
//! A [`Transport`] only moves bytes, in order and without loss. Weft's engine turns it into
//! endpoints with tagged messages, RMA, atomics, counters and collectives. The vocabulary that
//! these traits use is in [`raw`](crate::raw).

pub use weft_api::{Lookup, Provider};
pub use weft_domain::{
    Addressing, CloseOnFork, OpaqueAddressing, Patience, Redial, SocketAddressing,
};
pub use weft_dso::{export_hook, export_provider};
pub use weft_engine::{
    Carrier, GRANT_LIMIT, LinkId, Network, Placement, Sink, Ticket, Transport, WIRE_VERSION,
    Written, fabric, offer,
};

pub use crate::builtin::register;
