//! What the engine asks of a provider: ordered, reliable byte streams, and a way to sleep.
//!
//! A *link* is one two-way stream to one incarnation of one peer. The engine frames the bytes, so
//! a transport may split and join them as it likes. Two links may join the same pair of
//! endpoints: when both sides connect at once, each sends its requests on the one that opens first.
//!
//! A transport owns everything below that: retrying a peer that starts late, the handshake with
//! its wire version, authentication, and deciding that a peer is unreachable.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use weft_api::{
    Address, EndpointOption, Errno, Error, Info, PassiveEndpoint, Result, Segment, Token,
};
use weft_domain::Addressing;
pub use weft_hmem::Placement;
use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::Shortcut;
use crate::port::Scope;

/// The version of the engine's frames. A transport's handshake refuses a peer with another.
pub const WIRE_VERSION: u16 = 1;

/// The most bytes that [`Transport::expose`] may write.
pub const GRANT_LIMIT: usize = 120;

/// A transport's number for a link. The engine indexes a table by it, so numbers stay small; one
/// is given out again only after [`Sink::closed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId(pub u32);

/// A provider's fabric, as far as the engine needs one.
pub trait Carrier: Send + Sync + 'static {
    /// Opens what the endpoints of one domain share.
    fn network(&self, info: &Info) -> Result<Arc<dyn Network>>;

    /// Opens a listener for `FI_EP_MSG` connections.
    fn passive_endpoint(&self, _info: &Info, _token: Token) -> Result<Arc<dyn PassiveEndpoint>> {
        Err(Errno::ENOSYS.because("this provider has no connected endpoints"))
    }
}

/// A provider's domain, as far as the engine needs one.
pub trait Network: Send + Sync + 'static {
    /// How its addresses are written.
    fn addressing(&self) -> Arc<dyn Addressing>;

    /// Opens one endpoint's transport at `info.src_addr`, or from `info.handle`.
    /// `info.endpoint.auth_key` already falls back on the domain's.
    fn open(&self, info: &Info) -> Result<Box<dyn Transport>>;

    /// Whether the service thread attends to the domain. A simulation says no, to stay repeatable.
    #[doc(hidden)]
    fn wants_service_thread(&self) -> bool {
        true
    }
}

/// What became of a [`Transport::write`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Written {
    /// How many bytes were taken, counted from the start of the head.
    pub taken: usize,
    /// Whether bytes now wait in the transport for a later flush, progress or upkeep.
    pub held: bool,
}

/// A cache line that carries bytes of a link, as they lie in a ring.
#[doc(hidden)]
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Cell {
    /// Its bits 32 to 47 are the length, and the others are the transport's.
    pub mark: u64,
    pub room: [u8; Self::ROOM],
}

impl Cell {
    pub const ROOM: usize = 56;

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        // SAFETY: it is a reference. The peer can write there, so the load must not be repeated.
        let mark = unsafe { std::ptr::from_ref(&self.mark).read_volatile() };
        usize::from((mark >> 32) as u16)
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.room[..self.len().min(Self::ROOM)]
    }
}

/// The engine's number for one direct transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub u32);

/// Moves one endpoint's bytes. Calls never overlap and never block, but come from any thread.
///
/// Dropping a transport closes its links so that bytes already taken still arrive. The engine
/// first gives it a few seconds in which to become [`drained`](Self::drained).
pub trait Transport: Any + Send {
    /// The address at which peers reach it.
    fn address(&self) -> Address;

    /// The longest message worth sending before the receiver has asked for it. Nearly as much of
    /// a longer one may go ahead, unless the transport exposes it.
    fn eager_limit(&self) -> usize {
        128 << 10
    }

    /// Starts a link to a canonical address. [`Sink::opened`] or [`Sink::closed`] follows.
    fn connect(&mut self, peer: &[u8]) -> Result<LinkId>;

    /// Whether an endpoint has that address right now, if that can be told without waiting.
    fn is_listening(&self, _peer: &[u8]) -> Option<bool> {
        None
    }

    /// Ends a link once the bytes taken have left. Nothing more is received on it, and
    /// [`Sink::closed`] follows from the next progress or upkeep.
    fn close(&mut self, link: LinkId);

    /// Takes as much of `head` and then `body` as there is room for, keeping no reference to
    /// either. Only links that have opened are written to; one that has broken takes nothing.
    ///
    /// With `more`, another write or a flush follows at once. `body` may lie in a region that
    /// its owner is changing, so only copy it.
    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written;

    /// Sends a whole frame as one [`Cell`] if that is quick, and otherwise does nothing.
    #[doc(hidden)]
    fn write_cell(&mut self, _link: LinkId, _head: &[u8], _body: &[u8]) -> bool {
        false
    }

    /// `Shortcut::of::<Self>()`, if it writes cells.
    #[doc(hidden)]
    fn shortcut(&self) -> Option<Shortcut> {
        None
    }

    /// Sends what is held. Returns whether some of it has to stay.
    fn flush(&mut self) -> bool {
        false
    }

    /// Sends what is held, delivers what has arrived, and does whatever is due. This is the
    /// polling path: it does a bounded amount of work, and next to none when idle.
    fn progress(&mut self, sink: &mut dyn Sink);

    /// The same. It is compiled for each transport, so that calls to the engine can be inlined.
    #[doc(hidden)]
    fn progress_of(&mut self, scope: &mut Scope<'_>) {
        self.progress(scope);
    }

    /// Does for an absent application all that `progress` does except delivering bytes: it
    /// accepts, connects, flushes, retransmits and answers for this process being alive. It may
    /// report links that open, and links that close with nothing left to deliver.
    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink);

    /// When `upkeep` is next due, if ever. It is asked after each upkeep, after a connect, and
    /// within a few milliseconds of the application's last call.
    fn deadline(&self) -> Option<Instant>;

    /// Whether all bytes taken would reach their peers even if this process ended now.
    fn drained(&self) -> bool;

    /// Whether some link takes no more bytes until `progress` has read what its peer sent.
    fn awaits_input(&self) -> bool {
        false
    }

    /// Prepares to sleep, until the next `progress`. Returns false if there is work already.
    /// Otherwise the descriptor becomes readable when there is, which includes room on a link
    /// whose last write was cut short.
    fn arm(&mut self) -> bool;

    /// The descriptor to sleep on, the same for the transport's life.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// A descriptor, the same for the transport's life, that is readable only while `upkeep` has
    /// rare work such as a new connection. The service thread always watches it.
    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Offers the payload of a long message for the peer to [`fetch`](Self::fetch). Returns the
    /// length of the grant written, or `None` to have the payload streamed.
    ///
    /// # Safety
    /// The memory stays readable until [`revoke`](Self::revoke), or until the transport is dropped.
    unsafe fn expose(
        &mut self,
        _link: LinkId,
        _ticket: Ticket,
        _payload: (Segment, Placement),
        _grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        None
    }

    /// Withdraws an exposed payload. Its link may have closed.
    fn revoke(&mut self, _ticket: Ticket) {}

    /// Starts to fill a buffer from the start of what a peer exposed; the grant is untrusted.
    /// Returns false to have the payload streamed instead. Otherwise [`Sink::fetched`] follows,
    /// and comes before the link's [`Sink::closed`].
    ///
    /// # Safety
    /// The memory stays writable until `fetched`, or until the transport is dropped.
    unsafe fn fetch(
        &mut self,
        _link: LinkId,
        _ticket: Ticket,
        _grant: &[u8],
        _into: (Segment, Placement),
    ) -> bool {
        false
    }

    /// Reads an option that the engine does not know.
    fn option(&self, _option: EndpointOption) -> Result<usize> {
        Err(Errno::ENOPROTOOPT.into())
    }

    /// Sets an option that the engine does not know.
    fn set_option(&mut self, _option: EndpointOption, _value: usize) -> Result<()> {
        Err(Errno::ENOPROTOOPT.into())
    }

    // Connections need a listener, which only Weft's own providers can make.

    /// `FI_EP_MSG`: the most data that a request or its answer carries.
    #[doc(hidden)]
    fn connection_data_limit(&self) -> usize {
        0
    }

    /// `FI_EP_MSG`: asks a listener for the endpoint's one link. [`Sink::opened`],
    /// [`Sink::rejected`] or [`Sink::closed`] follows.
    #[doc(hidden)]
    fn request(&mut self, _listener: &[u8], _data: &[u8]) -> Result<LinkId> {
        Err(Errno::ENOSYS.because("this provider has no connected endpoints"))
    }

    /// `FI_EP_MSG`: accepts the request that the transport was opened from. [`Sink::opened`] or
    /// [`Sink::closed`] follows.
    #[doc(hidden)]
    fn accept(&mut self, _data: &[u8]) -> Result<LinkId> {
        Err(Errno::ENOSYS.because("this provider has no connected endpoints"))
    }
}

/// Where a transport reports what happened. Only Weft implements it, and may add methods.
pub trait Sink {
    /// A link, ours or a peer's, is ready. `peer` is the canonical address that the peer's
    /// endpoint calls its own; `data` is what an accepting `FI_EP_MSG` peer sent along.
    fn opened(&mut self, link: LinkId, peer: &[u8], data: &[u8]);

    /// The next bytes of a link. All of them are consumed, and each is read at most once, so they
    /// may lie in memory that the peer can still write.
    fn receive(&mut self, link: LinkId, bytes: &[u8]);

    /// The same for two runs, which is faster than two calls if they are a write's head and body.
    fn receive_split(&mut self, link: LinkId, head: &[u8], body: &[u8]) {
        self.receive(link, head);
        self.receive(link, body);
    }

    /// The same for the bytes of each cell, which is fastest if each is a write.
    #[doc(hidden)]
    fn receive_cells(&mut self, link: LinkId, cells: &[Cell]) {
        cells.iter().for_each(|cell| self.receive(link, cell.bytes()));
    }

    /// Whether what else has arrived had better wait for the next `progress`, if it can. Messages
    /// would find no receive, and the application has yet to hear of others that did; long
    /// payloads go both ways, and must take turns; or a sender waits to hear that it may go on.
    fn prefers_pause(&mut self) -> bool {
        false
    }

    /// Where the next bytes of a link will end up, if they are payload with a known place. A
    /// transport may read into it, and then call [`landed`](Self::landed) before anything else.
    fn landing(&mut self, link: LinkId) -> Option<&mut [u8]>;

    /// That many bytes were written to the start of the landing.
    fn landed(&mut self, link: LinkId, len: usize);

    /// A direct transfer has ended. After an error the engine has the payload streamed.
    fn fetched(&mut self, link: LinkId, ticket: Ticket, outcome: Result<()>);

    /// A link has ended, after all that arrived on it was delivered, or it never opened.
    fn closed(&mut self, link: LinkId, cause: Error);

    /// `FI_EP_MSG`: the listener turned the request down. This also closes the link.
    #[doc(hidden)]
    fn rejected(&mut self, link: LinkId, data: &[u8]);
}
