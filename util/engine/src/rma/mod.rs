//! One-sided operations: reads, writes and atomics. On the stream, the target's software checks and
//! carries out each one, and answers in order. A read or write may instead go directly.

#[allow(unsafe_code)]
mod direct;
mod initiator;
mod long;
mod region;
mod target;

pub use direct::{Initiator, finish_at_once, likely_path};
pub use initiator::{AtomicBuffers, Operation, atomic_report};
pub use long::LongAccesses;
pub use region::{Region, Regions, Span};
pub use target::{Immediates, Incoming, Target};
