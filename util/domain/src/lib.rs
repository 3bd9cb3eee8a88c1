//! What every provider's domain shares: its workers, queues, counters and address vectors, and when
//! the service thread attends to them.
//!
//! A *worker* is a set of endpoints, queues and counters that are bound to each other. All of its
//! state sits behind one lock, which costs a thread that has the worker to itself two plain stores.
//! Each object starts in a worker of its own, and binding joins two. A provider keeps a worker's
//! endpoints in a type that implements [`Endpoints`], and gets its workers from a [`Core`].

mod address_index;
mod address_log;
mod address_table;
mod address_vector;
mod barrier;
mod claims;
mod core;
mod counter;
mod endpoints;
mod events;
mod fifo;
mod id;
mod lock;
mod neighbours;
mod progress_policy;
mod progress_task;
mod queue;
mod resources;
mod roster;
mod segments;
mod sleep;
mod survey;
mod waiters;
mod watch_list;
mod worker;

pub use address_index::AddressChange;
pub use address_log::fuzz_address_log;
pub use address_table::AddressTable;
pub use address_vector::AddressVectorHandle;
pub use counter::{CounterHandle, CounterState};
pub use endpoints::{Endpoints, Intake, State, Upkeep};
pub use events::Events;
pub use fifo::Fifo;
pub use id::{Id, IdMap};
pub use lock::Guard;
pub use queue::{Queue, QueueHandle};
pub use resources::{CounterId, QueueId, Resources, TableId};
pub use roster::{Mark, Users};
pub use segments::Segments;
pub use survey::Cursor;
pub use worker::Worker;

pub use crate::core::Core;
