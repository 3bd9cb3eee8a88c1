//! The general path of each operation that the application posts. It is right for all of them.

mod receive;
mod transmit;

pub use receive::receive;
pub use transmit::{atomic, read, send, start, write};
