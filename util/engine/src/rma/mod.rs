//! One-sided operations: reads, writes and atomics. The target's software checks and carries out
//! each one, and answers in order.

mod initiator;
mod region;
mod target;

pub use initiator::{AtomicBuffers, Operation, atomic_report, reply_arrived};
pub use region::{Region, Regions, Span};
pub use target::{Incoming, LongReads, Target};
