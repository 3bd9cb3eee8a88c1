//! The causes with which links end, other than a refusal or an unreachable peer.

use weft_api::{Errno, Error};

const PEER_LEFT: &str = "it has closed its endpoint, restarted or died";

/// The engine has closed the link.
pub fn closed_here() -> Error {
    Errno::ECONNABORTED.because("this side closed the connection")
}

/// The peer's endpoint is gone.
pub fn peer_left() -> Error {
    Errno::ECONNRESET.because(PEER_LEFT)
}

/// Whether an error is [`peer_left`], perhaps with the peer's name. A connection that broke between
/// living peers has the same code.
pub fn is_peer_left(error: &Error) -> bool {
    error.reason().is_some_and(|reason| reason.ends_with(PEER_LEFT))
}

/// A caller has not finished its handshake in time.
pub fn handshake_timed_out() -> Error {
    Errno::ETIMEDOUT.because("it stayed silent")
}

/// Whether an error means that the peer has closed its side.
pub fn is_hangup(error: &Error) -> bool {
    matches!(error.errno().raw(), libc::ECONNRESET | libc::EPIPE)
}
