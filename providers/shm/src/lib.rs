//! The `shm` provider: links between the processes of one host, through shared memory.
//!
//! A Unix socket introduces two endpoints, wakes a sleeper and reports a death. Bytes go through
//! a ring for each direction of a link, and long bodies through the sender's pool. Whatever a
//! peer can write is untrusted: it may garble its own link, and nothing else.

mod channel;
mod decoders;
mod direct;
mod distance;
mod doorbell;
mod hello;
mod home;
mod listener;
mod memory;
mod name;
mod pacing;
mod pool;
mod provider;
mod ring;
mod segment;
mod settings;
mod socket;
mod speeds;
mod transport;
mod turnaround;

#[cfg(test)]
mod tests;

#[doc(hidden)]
pub use decoders::fuzz;
pub use provider::provider;
