//! Two-sided messages: from a send to a request, and from a frame to a receive.
//!
//! A short message is *eager*: its payload goes with its envelope, and is kept by the receiver if
//! it is unexpected. A long one goes by [`Rendezvous`].

mod budget;
mod delivery;
mod matcher;
mod matching;
mod pause;
mod posted;
mod rendezvous;
mod rx_context;
mod send;
#[allow(unsafe_code)]
mod staging;
#[allow(unsafe_code)]
mod transfer;
mod turns;
mod unexpected;

pub use budget::{Room, UnexpectedBudget};
pub use delivery::{Delivery, Origin, entry_for};
pub use matcher::{Incoming, Matcher};
pub use matching::{Label, Pattern, PostedIndex};
pub use pause::Pause;
pub use posted::{PlainReceive, Receive};
pub use rendezvous::{Rendezvous, Verdict};
pub use rx_context::RxContext;
pub use send::{ACKNOWLEDGED, Outgoing, envelope, send_report};
pub use unexpected::{Content, Unexpected};
