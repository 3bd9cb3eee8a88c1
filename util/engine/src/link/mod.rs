//! The engine's state for one link: an ordered stream to one incarnation of one peer.
//!
//! Frames never interleave. When one ends, replies go first, then payloads that the peer has asked
//! for, then new requests in the order in which they were posted.

mod announcements;
mod confirmations;
mod credits;
mod outlet;
mod receiver;
mod replies;
mod request;
mod sender;
mod table;

use std::sync::Arc;

use weft_api::Error;

pub use announcements::Announcements;
pub use confirmations::Confirmations;
pub use credits::{Credits, OwedCredits};
pub use outlet::Outlet;
pub use receiver::Receiver;
pub use replies::Replies;
pub use request::{Awaited, Kind, Request, ResultRoom};
pub use sender::{CreditStatus, Needs, Sender};
pub use table::Links;

/// A peer's canonical address, shared by whatever came from it.
pub type PeerAddress = Arc<[u8]>;

/// Tells a link from all others that its endpoint has had, since link numbers are used again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Serial(u64);

impl Serial {
    pub fn is_before(self, other: Self) -> bool {
        self.0 < other.0
    }
}

/// Only [`Links`] changes it, since that keeps the list of the links that need a call.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    /// Nothing waits to be written, so a new frame may go straight to the transport.
    Idle,
    /// It is on the list, with something to write.
    Busy,
    /// The transport has closed it, and its last input waits in the spool.
    Ended,
    /// We have given it up, and it is on the list until the transport has been told.
    Closing,
    /// We wait for the transport to close it, or it has.
    Closed,
}

pub struct Link {
    phase: Phase,
    serial: Serial,
    address: PeerAddress,
    source: u32,
    has_opened: bool,
    /// The peer's, or zero until it has said.
    peer_incarnation: u64,
    /// Whether the peer has said goodbye.
    peer_has_parted: bool,
    /// Where in the stream our own goodbye starts.
    goodbye_at: Option<u64>,
    /// Whether it writes nothing more.
    is_muted: bool,
    /// Why we gave it up.
    cause: Option<Error>,
    pub sender: Sender,
    pub receiver: Receiver,
    /// [`Links::replies`] adds to them, and sees to it that they leave.
    replies: Replies,
}

/// Why [`Link::write`] has stopped.
pub enum Step {
    /// All of this request's frame has left.
    Written(Box<Request>),
    /// The first queued message, of this length, is to be announced: see
    /// [`Sender::announce_first`].
    Unfunded(usize),
    /// The payload of this long read is next: see [`Replies::finish_read`].
    Read(u32),
    /// The link is full, or the next request must wait.
    Blocked,
    /// Nothing is left.
    Done,
}

impl Link {
    #[inline(always)]
    pub fn serial(&self) -> Serial {
        self.serial
    }

    pub fn address(&self) -> &PeerAddress {
        &self.address
    }

    /// The peer's entry in the address vector, or `NO_SOURCE`.
    #[inline(always)]
    pub fn source(&self) -> u32 {
        self.source
    }

    pub fn set_source(&mut self, source: u32) {
        self.source = source;
    }

    /// A connected endpoint learns its peer's own address only when the link opens.
    pub fn set_address(&mut self, address: &[u8]) {
        self.address = address.into();
    }

    #[inline(always)]
    pub fn replies(&self) -> &Replies {
        &self.replies
    }

    pub fn has_opened(&self) -> bool {
        self.has_opened
    }

    pub fn peer_incarnation(&self) -> u64 {
        self.peer_incarnation
    }

    pub fn set_peer_incarnation(&mut self, incarnation: u64) {
        self.peer_incarnation = incarnation;
    }

    pub fn peer_has_parted(&self) -> bool {
        self.peer_has_parted
    }

    pub fn goodbye_arrived(&mut self) {
        self.peer_has_parted = true;
    }

    pub fn goodbye_at(&self) -> Option<u64> {
        self.goodbye_at
    }

    pub fn mute(&mut self) {
        self.is_muted = true;
    }

    pub fn is_muted(&self) -> bool {
        self.is_muted
    }

    pub fn is_connecting(&self) -> bool {
        self.phase == Phase::Connecting
    }

    /// Whether its input is wanted.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Idle | Phase::Busy | Phase::Ended)
    }

    /// Whether its end waits in the spool.
    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    /// Whether the transport may be given its number.
    #[inline(always)]
    pub fn is_usable(&self) -> bool {
        matches!(self.phase, Phase::Idle | Phase::Busy)
    }

    /// Whether it is open and has nothing to write.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.phase == Phase::Idle
    }

    /// Whether it is open and has something to write.
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.phase == Phase::Busy
    }

    /// Whether we have given it up, or it has closed.
    pub fn is_abandoned(&self) -> bool {
        matches!(self.phase, Phase::Closing | Phase::Closed)
    }

    /// Whether its next bytes are wanted, and start a frame.
    #[inline(always)]
    pub fn is_between_frames(&self) -> bool {
        self.is_open() && self.receiver.is_between_frames()
    }

    /// Writes frames until something needs the endpoint's attention.
    #[inline]
    pub fn write(&mut self, outlet: &mut Outlet<'_>) -> Step {
        if self.is_muted {
            return Step::Blocked;
        }
        loop {
            if self.sender.is_writing() {
                return self.sender.write(outlet).map_or(Step::Blocked, Step::Written);
            } else if !self.replies.is_empty() {
                match self.replies.write(outlet) {
                    replies::Progress::Written => {}
                    replies::Progress::Blocked => return Step::Blocked,
                    replies::Progress::Read(read) => return Step::Read(read),
                }
            } else {
                match self.sender.start_next() {
                    sender::Next::Started => {}
                    sender::Next::Unfunded(len) => return Step::Unfunded(len),
                    sender::Next::HeldBack => return Step::Blocked,
                    sender::Next::Nothing => return Step::Done,
                }
            }
        }
    }
}
