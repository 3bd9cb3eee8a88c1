//! Ordered, reliable byte streams out of datagrams.
//!
//! It is given the time and makes no system call, so a simulation runs it unchanged. Whatever a
//! datagram holds, the worst that follows is the end of the link that it names.
//!
//! [`Protocol`] hands each datagram to its `Link`, or to the `Listener` if it is a call. An open
//! link has a `Stream`, with a `Sender` and a `Receiver`, or on a reliable device a `Sequence`.

#![forbid(unsafe_code)]

mod acknowledgement;
mod congestion;
mod dispatch;
mod farewells;
mod flow;
mod handshake;
mod io;
mod lease;
mod link;
mod links;
mod listener;
mod path_size;
mod receiver;
mod reorder;
mod ring;
mod round_trip;
mod sender;
mod sequence;
mod stream;
mod wire;

pub use dispatch::Protocol;
pub use io::{Config, Counts, Delivery, Io, Outlet, Receipt, Route};
pub use wire::may_need_source;

/// A time, or a span of it, in nanoseconds.
pub type Nanos = u64;

pub const MICROSECOND: Nanos = 1000;
pub const MILLISECOND: Nanos = 1000 * MICROSECOND;
pub const SECOND: Nanos = 1000 * MILLISECOND;

/// The shortest datagram size that the protocol can work with.
pub const LEAST_DATAGRAM: usize = 256;
