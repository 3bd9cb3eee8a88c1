//! What the engine asks of a provider: ordered, reliable byte streams, and a way to sleep.
//!
//! A *link* is one two-way stream to one incarnation of one peer. The engine frames the bytes, so
//! a transport may split and join them as it likes. Two links may join the same pair of
//! endpoints: when both sides connect at once, each sends its requests on the one that opens first.
//!
//! A transport owns everything below that: retrying a peer that starts late, the handshake with
//! its wire version, authentication, and deciding that a peer is unreachable.
//!
//! Many methods have defaults, which a wrapper must not inherit by accident. So one that wraps a
//! sink is a [`Relay`], which passes on every call, and one that wraps a transport is marked
//! `#[deny(clippy::missing_trait_methods)]`.

mod cell;
mod copy;
mod gathering;
mod memory;
mod network;
mod relay;
mod shared;
mod sink;
mod transport;

pub use cell::{Cell, CellTransport};
pub use copy::{copy_bytes, copy_to_reader, overwrites_lines};
#[doc(hidden)]
pub use gathering::Gathering;
pub use memory::{
    Intent, Lease, Local, Path, RegionSegment, Registered, Remote, RemoteMemory, Start, Transfer,
};
pub use network::{Network, TransportFabric};
pub use relay::{Intercept, Relay};
pub use shared::{SharedBytes, SharedLanding};
pub use sink::Sink;
pub use transport::{
    GRANT_LIMIT, LinkFacts, LinkId, SharedSets, Ticket, Transport, WIRE_VERSION, Written,
};
