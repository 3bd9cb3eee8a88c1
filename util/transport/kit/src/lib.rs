//! What tests of transports, and of the code above them, share.
//!
//! - [`Contract`] checks a real transport against the documentation of
//!   [`Transport`](weft_transport::Transport).
//! - [`Node`] drives one transport by hand, and its [`Recorder`] keeps and checks what it reports.

mod contract;
mod node;
mod recorder;

pub use contract::{Clock, Contract};
pub use node::{Node, is_readable, pattern};
pub use recorder::{Landings, LinkRecord, Recorder};
