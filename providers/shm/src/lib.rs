//! The `shm` provider: links between the processes of one host, through shared memory.
//!
//! A Unix socket introduces two endpoints, wakes a sleeper and reports a death. Bytes go through
//! a ring for each direction of a link, and long bodies through the sender's pool. Where a peer is
//! not polling, the kernel copies from and into its own memory instead.
//!
//! Whatever a peer can write is checked, so it cannot make this process touch other memory. Peers
//! are not protected from each other: each maps this endpoint's whole pool and doorbell writable,
//! and so can read or change the long payloads meant for others, and delay their messages. It
//! can also hide their copies from a close.
//!
//! | Type | Owns |
//! |---|---|
//! | `SharedMemory` | The types below, and the order in which a poll visits them |
//! | `Connector` | Connections in their handshake: each `Call`, and the `Acceptor` with its callers |
//! | `Links` | Each `Link`, and the openings and ends that the engine has yet to be told |
//! | `Channel` | One link's two rings, its part of the pool, and its timings |
//! | `EndpointSegment` | An endpoint's doorbell, heartbeat and pool memory |
//! | `PollSet` | Which links are polled, and which ring the doorbell |
//! | `Sender` | The pool's free chunks, and the links that had no room |
//! | `DirectTransfers` | Payloads that are exposed, and fetches that are under way |
//! | `Accesses` | Reads and writes of peers' regions that take several polls |
//! | `Pacing` | When a poll looks at sockets and timers, and when it yields the core |
//!
//! `regions` has what a domain's endpoints share. The timers and errors of a link's life are those of `weft_connect`.

mod channel;
mod connect;
mod decoders;
mod direct;
mod distance;
mod doorbell;
mod endpoint_segment;
mod link;
mod links;
mod memory;
mod name;
mod pacing;
mod poll_set;
mod poller;
mod pool;
mod provider;
mod race;
mod regions;
mod ring;
mod segment;
mod sender;
mod settings;
mod socket;
mod speeds;
mod transport;
mod turnaround;

#[cfg(test)]
mod tests;

#[doc(hidden)]
pub use decoders::fuzz;
pub use provider::{network, provider};
