//! The life of a link, for all transports. Nothing here makes a system call or reads a clock.

mod patience;

pub use patience::{Patience, Redial};
