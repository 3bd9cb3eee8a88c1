//! The engine's limits. `docs/limits.md` states them for users.

use std::time::Duration;

use weft_api::{Errno, Flags, Result};

/// Local or remote segments in one operation, and segments in one region.
pub const SEGMENTS: usize = 4;
/// The longest transfer: a frame's length has 40 bits.
pub const MESSAGE: usize = (1 << 40) - 1;
/// The longest injected operation.
pub const INJECT: usize = 4096;
/// The longest atomic operation, in bytes.
pub const ATOMIC: usize = 16 << 10;
/// The most payload in one frame. Longer ones go in pieces, between which other frames pass.
pub const PIECE: usize = 1 << 20;
/// Grants of a peer's regions that one link remembers.
pub const GRANTS: usize = 16 << 10;
/// Transmit or receive contexts of a scalable endpoint.
pub const CONTEXTS: usize = 128;

/// A message this short is sent at once whatever the receiver holds: its announcement would be
/// hardly smaller.
pub const ALWAYS_EAGER: usize = 256;
/// Payload that a link may carry before the receiver has accepted it.
pub const BYTE_WINDOW: usize = 1 << 20;
/// The same, in messages and announcements.
pub const MESSAGE_WINDOW: usize = 16 << 10;
/// The part of each window that a sender has before it hears from its peer.
pub const FIRST_BYTES: usize = 256 << 10;
pub const FIRST_MESSAGES: usize = 1024;
/// An endpoint accepts one unexpected message or announcement for so many bytes of its budget.
pub const BYTES_PER_UNEXPECTED: usize = 256;

/// For how long a sender is refused for lack of message credits before it warns.
pub const HELD_BACK: Duration = Duration::from_secs(3);

/// Operations that may wait to start on one link.
pub const QUEUED: usize = 16 << 10;
/// Operations that may wait for an answer on one link.
pub const UNANSWERED: usize = 4096;
/// Bytes of injected payload that one link may hold copies of.
pub const COPIES: usize = 32 << 20;
/// Answers that a link holds before its peer must have ignored [`UNANSWERED`].
pub const REPLY_BYTES: usize = 2 * UNANSWERED * ATOMIC;
/// What a parting peer may hand over, with each payload counted as at least [`ALWAYS_EAGER`].
pub const HANDED_OVER: usize = 4 * COPIES;
/// Input that the service thread keeps for an absent application, before it delivers that itself.
pub const SPOOLED: usize = 16 << 20;
/// Receives that may be posted to one context.
pub const POSTED: usize = 1 << 22;
/// Unread completions past which a queue takes no more of peers' immediate data.
pub const UNREAD: usize = 1 << 20;
/// Collective operations that may wait in one group.
pub const QUEUED_COLLECTIVES: usize = 1024;
/// The bytes that one member may hold for one collective operation.
pub const COLLECTIVE_BYTES: usize = 1 << 32;

/// Checks the length of an operation that was posted with `flags`.
#[inline(always)]
pub fn check_length(len: usize, flags: Flags) -> Result<()> {
    let (limit, name) = match flags.contains(Flags::INJECT) {
        true => (INJECT, "inject_size"),
        false => (MESSAGE, "max_msg_size"),
    };
    if len > limit {
        return Err(Errno::EMSGSIZE.because(format!("{len} bytes are more than {name}, {limit}")));
    }
    Ok(())
}
