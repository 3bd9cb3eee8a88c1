//! What belongs to the process: the service thread, and what happens at a fork and at exit.

mod close_on_fork;
mod exit;
pub mod membarrier;
mod per_thread;
pub mod plugins;
mod schedule;
pub mod service;
mod wakeup;

pub use close_on_fork::CloseOnFork;
pub use per_thread::PerThread;
pub use wakeup::{Wakeup, sleep_on};
