//! What every provider's domain shares: its lock, queues, counters and address vectors, and the
//! service thread.

mod addressing;

pub use addressing::{Addressing, OpaqueAddressing, SocketAddressing};
