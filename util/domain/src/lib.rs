//! What every provider's domain shares: its lock, queues, counters and address vectors, and the
//! service thread.
//!
//! A provider keeps its endpoints' state in a type that implements [`Endpoints`] and wraps it in a
//! [`Core`]. All of a domain's state then sits behind one lock, which costs a thread that has the
//! domain to itself two plain stores.

mod address_log;
mod address_table;
mod address_vector;
mod addressing;
mod attendant;
mod barrier;
mod bell;
mod close_on_fork;
mod copy;
mod core;
mod counter;
mod events;
mod fifo;
mod lock;
mod patience;
mod queue;
mod resources;
pub mod service;
mod sleep;

pub use address_log::fuzz_address_log;
pub use address_table::{AddressChange, AddressTable};
pub use address_vector::AddressVectorHandle;
pub use addressing::{Addressing, OpaqueAddressing, SocketAddressing};
pub use close_on_fork::CloseOnFork;
pub use copy::copy_bytes;
pub use counter::{CounterHandle, Tally};
pub use events::Events;
pub use fifo::Fifo;
pub use lock::Guard;
pub use patience::{Patience, Redial};
pub use queue::{Queue, QueueHandle};
pub use resources::{CounterId, QueueId, Resources, TableId};

pub use crate::core::{Core, Endpoints, State, Upkeep};
