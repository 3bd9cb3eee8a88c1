//! What belongs to the process: the service thread, and what happens at a fork and at exit.

mod close_on_fork;
mod credentials;
mod exit;
pub mod membarrier;
mod per_process;
mod per_thread;
pub mod plugins;
mod schedule;
pub mod service;
mod wakeup;

pub use close_on_fork::CloseOnFork;
pub use credentials::peer_credentials;
pub use per_process::PerProcess;
pub use per_thread::PerThread;
pub use wakeup::{Wakeup, sleep_on};
