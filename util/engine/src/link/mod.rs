//! The engine's state for one link: an ordered stream to one incarnation of one peer.
//!
//! Frames never interleave. When one ends, replies go first. Then requests, in the order in which
//! they were posted, take turns with the pieces of long payloads.

mod announcements;
mod answers;
mod cancel_index;
mod confirmations;
mod credits;
mod direct;
mod grants;
mod orders;
mod outlet;
mod probing;
mod receiver;
mod replies;
mod request;
mod sender;
mod table;
mod turns;

use std::sync::Arc;

use weft_api::Error;

pub use announcements::Announcements;
pub use answers::{Answers, ResultPlace};
pub use confirmations::Confirmations;
pub use credits::{Credits, OwedCredits};
pub use direct::{DirectAccesses, Shortfall};
pub use grants::{Grants, Standing};
pub use orders::Orders;
pub use outlet::Outlet;
pub use probing::Probing;
pub use receiver::{Bookmark, Receiver};
pub use replies::Replies;
pub use request::{Awaited, Kind, Request, ResultRoom};
pub use sender::{CreditStatus, Needs, Sender};
pub use table::Links;
pub use turns::SendTurns;

use crate::ages::{Fronts, Standstill};
use crate::wire::Violation;

/// A peer's canonical address, shared by whatever came from it.
pub type PeerAddress = Arc<[u8]>;

/// One of the engine's endpoints in another process, as this one knows it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Peer {
    /// Its entry in the address vector, or `NO_SOURCE`.
    pub entry: u32,
    /// Zero, but for the later members of a scalable endpoint.
    pub member: u8,
}

impl Peer {
    pub fn head(entry: u32) -> Self {
        Self { entry, member: 0 }
    }
}

/// Tells a link from all others that its endpoint has had, since link numbers are used again.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Serial(u64);

impl Serial {
    /// No link has it.
    pub const NONE: Self = Self(0);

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
    /// The same, but direct accesses are under way, which a new frame may have to wait for.
    Direct,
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
    /// What the peer goes by in address vectors, and which member of that endpoint it is.
    name: PeerAddress,
    member: u8,
    is_in_family: bool,
    source: u32,
    /// If the peer is the first member of a scalable endpoint, the addresses of the next ones.
    members: Vec<PeerAddress>,
    has_opened: bool,
    /// The peer's, or zero until it has said.
    peer_incarnation: u64,
    /// Whether the peer has said goodbye.
    peer_has_parted: bool,
    /// Whether that was only to this link.
    peer_stays: bool,
    /// Where in the stream our own goodbye starts.
    goodbye_at: Option<u64>,
    /// Whether it writes nothing more.
    is_muted: bool,
    is_evicted: bool,
    /// Why we gave it up.
    cause: Option<Error>,
    /// The bytes of requests that may leave before the next piece does.
    allowance: usize,
    /// Whether the last piece was of a read's result.
    has_served_read: bool,
    pub sender: Sender,
    pub receiver: Receiver,
    /// [`Links::replies`] adds to them, and sees to it that they leave.
    replies: Replies,
    pub standstill: Standstill,
}

/// Why [`Link::write`] has stopped.
pub enum Step {
    /// All of this request's frame has left.
    Written(Box<Request>),
    /// The first queued message, of this length, is to be announced: see
    /// [`Sender::announce_first`].
    Unfunded(usize),
    /// The first queued access has to choose its path: see [`Sender::undecided`].
    Undecided,
    /// The first queued access waits for an announcement: see `Announcements::take_probe`.
    Probe,
    /// A piece of this long read is next: see [`Replies::end_piece`].
    Read(u32),
    /// A piece has left, and another is to come.
    Piece,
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

    pub fn name(&self) -> &PeerAddress {
        &self.name
    }

    pub fn peer(&self) -> Peer {
        Peer { entry: self.source, member: self.member }
    }

    pub fn set_identity(&mut self, name: PeerAddress, peer: Peer) {
        (self.name, self.source, self.member) = (name, peer.entry, peer.member);
    }

    /// Whether the peer has said that it is a member of a scalable endpoint.
    pub fn is_in_family(&self) -> bool {
        self.is_in_family
    }

    pub fn note_family(&mut self) {
        self.is_in_family = true;
    }

    /// The address of one of the peer's later members, if it has that one.
    pub fn member_address(&self, member: u8) -> Option<&PeerAddress> {
        self.members.get(usize::from(member).checked_sub(1)?)
    }

    pub fn member_arrived(&mut self, number: u8, address: &[u8]) -> Result<(), Violation> {
        let is_next = usize::from(number) == self.members.len() + 1;
        let address = weft_api::Address::in_scope_of(address, &self.address);
        is_next.then(|| self.members.push((*address).into())).ok_or("its members out of order")
    }

    pub fn set_source(&mut self, source: u32) {
        self.source = source;
    }

    /// A connected endpoint learns its peer's own address only when the link opens.
    pub fn set_address(&mut self, address: &[u8]) {
        self.address = address.into();
        self.name = self.address.clone();
    }

    #[inline(always)]
    pub fn replies(&self) -> &Replies {
        &self.replies
    }

    pub fn has_opened(&self) -> bool {
        self.has_opened
    }

    /// Why we have given it up.
    pub fn cause(&self) -> Option<&Error> {
        self.cause.as_ref()
    }

    /// What is oldest in each of its queues, but for announcements.
    pub fn fronts(&self) -> Fronts {
        let [unwritten, answer, confirmation, direct, credit] = self.sender.fronts();
        [unwritten, answer, confirmation, direct, credit, self.receiver.front()]
    }

    /// Whether the application has given its peer up.
    pub fn is_evicted(&self) -> bool {
        self.is_evicted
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

    pub fn peer_stays(&self) -> bool {
        self.peer_stays
    }

    pub fn goodbye_arrived(&mut self, stays: bool) {
        (self.peer_has_parted, self.peer_stays) = (true, stays);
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
        matches!(self.phase, Phase::Idle | Phase::Direct | Phase::Busy | Phase::Ended)
    }

    /// Whether its end waits in the spool.
    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    /// Whether the transport may be given its number.
    #[inline(always)]
    pub fn is_usable(&self) -> bool {
        matches!(self.phase, Phase::Idle | Phase::Direct | Phase::Busy)
    }

    /// Whether it is open and has nothing to write, and no direct access under way.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.phase == Phase::Idle
    }

    /// Whether it is open and has nothing to write.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        matches!(self.phase, Phase::Idle | Phase::Direct)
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

    /// Writes frames until something needs the endpoint's attention. With `is_held`, the first
    /// queued request has been found to wait.
    #[inline]
    pub fn write(&mut self, outlet: &mut Outlet<'_>, is_held: bool) -> Step {
        if self.is_muted {
            return Step::Blocked;
        }
        loop {
            if self.sender.is_writing() {
                return match self.sender.write(outlet) {
                    sender::Written::Part => Step::Blocked,
                    sender::Written::Piece => Step::Piece,
                    sender::Written::All(request) => Step::Written(request),
                };
            } else if self.replies.has_frames() {
                match self.replies.write(outlet) {
                    replies::Progress::Written => {}
                    replies::Progress::Blocked => return Step::Blocked,
                    replies::Progress::Read(read) => return Step::Read(read),
                }
            } else if self.allowance > 0 || !self.start_piece() {
                match if is_held { sender::Next::HeldBack } else { self.sender.start_request() } {
                    sender::Next::Started(len) => {
                        self.allowance = self.allowance.saturating_sub(len)
                    }
                    sender::Next::Unfunded(len) => return Step::Unfunded(len),
                    sender::Next::Undecided => return Step::Undecided,
                    sender::Next::Probe => return Step::Probe,
                    sender::Next::HeldBack if !self.start_piece() => return Step::Blocked,
                    sender::Next::Nothing if !self.start_piece() => return Step::Done,
                    sender::Next::HeldBack | sender::Next::Nothing => {}
                }
            }
        }
    }

    /// Begins a piece, if any waits. Ours and the results of the peer's reads take turns.
    #[inline]
    fn start_piece(&mut self) -> bool {
        let (has_own, has_read) = (self.sender.has_pieces(), self.replies.has_long_reads());
        if has_own || has_read {
            self.has_served_read = has_read && !(has_own && self.has_served_read);
            self.allowance = match self.has_served_read {
                true => self.replies.start_piece(),
                false => self.sender.start_piece(),
            };
        }
        has_own || has_read
    }
}
