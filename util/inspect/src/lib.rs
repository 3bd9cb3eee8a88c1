//! What a running process tells `fi_top`, and the socket on which it does.
//!
//! Each copy of the library in a process listens on one abstract Unix socket while it has a domain
//! open. A reader sends [`REQUEST`], and gets a line of JSON for each [`Record`]. The service thread
//! makes them in short steps, and only as fast as they are read.
#![forbid(unsafe_code)]

mod identity;
mod reader;
pub mod record;
mod request;
mod responder;

pub use identity::{Incarnation, Library, SocketName};
pub use record::Record;
pub use request::{REQUEST, fuzz};
pub use responder::{Publication, Source, Survey, publish};
