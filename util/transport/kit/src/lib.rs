//! What tests of transports, and of the code above them, share.
//!
//! - [`Contract`] checks a real transport against the documentation of
//!   [`Transport`](weft_transport::Transport).
//! - [`Node`] drives one transport by hand, and its [`Recorder`] keeps and checks what it reports.
//! - [`sim`] is a network with a seed and a virtual clock, for the code above a transport.
//! - [`Liar`] wraps any network, and breaks the rules in each way that the engine can notice.

mod contract;
mod liar;
mod node;
mod recorder;
pub mod sim;

pub use contract::{Clock, Contract};
pub use liar::{Liar, Lie, OVERDUE_POLLS};
pub use node::{Node, is_readable, pattern};
pub use recorder::{Landings, LinkRecord, Recorder};
