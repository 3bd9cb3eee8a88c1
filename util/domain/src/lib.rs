//! What every provider's domain shares: its lock, queues, counters and address vectors, and the
//! service thread.
//!
//! A provider keeps its endpoints' state in a type that implements [`Endpoints`] and wraps it in a
//! [`Core`]. All of a domain's state then sits behind one lock, which costs a thread that has the
//! domain to itself two plain stores.

mod address_log;
mod address_table;
mod address_vector;
mod barrier;
mod core;
mod counter;
mod events;
mod fifo;
mod lock;
mod progress_policy;
mod progress_task;
mod queue;
mod resources;
mod sleep;
mod waiters;
mod watch_list;

pub use address_log::fuzz_address_log;
pub use address_table::{AddressChange, AddressTable};
pub use address_vector::AddressVectorHandle;
pub use counter::{CounterHandle, CounterState};
pub use events::Events;
pub use fifo::Fifo;
pub use lock::Guard;
pub use queue::{Queue, QueueHandle};
pub use resources::{CounterId, QueueId, Resources, TableId};

pub use crate::core::{Core, Endpoints, Intake, State, Upkeep};
