//! What the cases are written with.

pub mod buffer;
pub mod costs;
mod credits;
pub mod faults;
pub mod hosts;
pub mod job;
pub mod ledger;
pub mod memory;
pub mod node;
pub mod options;
pub mod pattern;
pub mod post;
pub mod process;
pub mod runner;
pub mod seat;
pub mod wish;

/// What nearly every case uses.
pub mod prelude {
    pub use std::sync::Arc;
    pub use std::time::{Duration, Instant};

    pub use weft_api::*;

    pub use super::buffer::{Buffer, Span};
    pub use super::job::Job;
    pub use super::ledger::Op;
    pub use super::node::Node;
    pub use super::pattern::{ANNOUNCED, KIB, MIB, pattern};
    pub use super::runner::{Case, Kinds};
    pub use super::seat::Seat;
    pub use super::wish::Wish;
    pub(crate) use crate::harness::runner::case;

    pub fn millis(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// The code of a call that has to fail.
    #[track_caller]
    pub fn refusal<T>(outcome: Result<T>) -> Errno {
        outcome.err().expect("the call should have been refused").errno()
    }
}
