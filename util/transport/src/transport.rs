//! The trait that moves one endpoint's bytes.

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use weft_api::insight::{Load, Way};
use weft_api::{Address, EndpointOption, Errno, Error, Placement, Result, Segment};

use crate::{RemoteMemory, SharedBytes, Sink};

/// The version of the engine's frames. A transport's handshake refuses a peer with another.
pub const WIRE_VERSION: u16 = 2;

/// The most bytes that [`Transport::expose`] may write.
pub const GRANT_LIMIT: usize = 120;

/// A transport's number for a link. The engine indexes a table by it, so numbers stay small, and
/// below [`LinkId::LIMIT`]. One is given out again only after [`Sink::closed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId(pub u32);

impl LinkId {
    /// The first number that the engine refuses.
    pub const LIMIT: u32 = 1 << 22;
}

/// What became of a [`Transport::write`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Written {
    /// How many bytes were taken, counted from the start of the head.
    pub taken: usize,
    /// Whether bytes now wait in the transport for a later flush, progress or upkeep.
    pub held: bool,
}

/// The engine's number for one direct transfer. Its low bits are small, and its high bits tell it
/// from earlier transfers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub u32);

/// What a transport adds to the engine's description of a link.
#[doc(hidden)]
#[derive(Default)]
pub struct LinkFacts {
    /// Its name, where the provider has several.
    pub transport: Option<&'static str>,
    /// Why the last attempt to connect has failed.
    pub setback: Option<Error>,
    /// Packets that were sent again.
    pub retransmissions: Option<u64>,
    /// The rails on which it is up, and how many there are.
    pub rails: Option<(usize, usize)>,
}

/// Two epoll sets that a worker's connected endpoints share, so that each costs only its socket.
#[doc(hidden)]
#[derive(Clone)]
pub struct SharedSets {
    /// It stands for each one's [`descriptor`](Transport::descriptor).
    pub progress: Arc<dyn AsFd + Send + Sync>,
    /// The same for [`upkeep_descriptor`](Transport::upkeep_descriptor).
    pub upkeep: Arc<dyn AsFd + Send + Sync>,
}

/// Moves one endpoint's bytes. Calls never overlap and never block, but come from any thread.
///
/// Dropping a transport closes its links so that bytes already taken still arrive. The engine
/// first calls [`part`](Self::part), and polls until what it has reported as sent is confirmed. If
/// the transport makes no [confirmations](Sink::unconfirmed), it polls until that is
/// [`drained`](Self::drained).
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

    /// Says whether the endpoint can serve new peers. While it cannot, a caller is left waiting, or
    /// made to call again, before its link opens on either side. Our own calls go on.
    fn admit_callers(&mut self, _admits: bool) {}

    /// Whether an endpoint has that address right now, if that can be told without waiting.
    fn is_listening(&self, _peer: &[u8]) -> Option<bool> {
        None
    }

    /// Ends a link once the bytes taken have left. Nothing more is received on it, and
    /// [`Sink::closed`] follows from the next progress or upkeep.
    fn close(&mut self, link: LinkId);

    /// The same for a peer that is given up, and may be frozen. Nothing waits for it, and bytes
    /// that have not left are better discarded. It may follow a `close` that is taking long.
    fn abort(&mut self, link: LinkId) {
        self.close(link);
    }

    /// Takes as much of `head` and then `body` as there is room for, keeping no reference to
    /// either. Only links that have opened are written to; one that has broken takes nothing.
    ///
    /// With `more`, another write or a flush follows at once.
    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written;

    /// The same for a body that another thread may be changing, as when a peer reads a memory
    /// region. By default it is copied, piece by piece, and given to `write`.
    fn write_shared(
        &mut self,
        link: LinkId,
        mut head: &[u8],
        mut body: SharedBytes<'_>,
        more: bool,
    ) -> Written {
        weft_api::stack::switched(|| {
            let (mut room, mut total) = ([0; 16 << 10], Written::default());
            loop {
                let len = body.copy_to(&mut room);
                body = body.skip(len);
                let written = self.write(link, head, &room[..len], more || !body.is_empty());
                let offered = std::mem::take(&mut head).len() + len;
                total.taken += written.taken.min(offered);
                total.held |= written.held;
                if written.taken < offered || body.is_empty() {
                    return total;
                }
            }
        })
    }

    /// Sends what is held. Returns whether some of it has to stay.
    fn flush(&mut self) -> bool {
        false
    }

    /// Sends what is held, delivers what has arrived, and does whatever is due. This is the
    /// polling path: it does a bounded amount of work, and next to none when idle.
    fn progress(&mut self, sink: &mut dyn Sink);

    /// Does for an absent application all that `progress` does except delivering bytes: it
    /// accepts, connects, flushes, retransmits and answers for this process being alive. It may
    /// report links that open, and links that close with nothing left to deliver.
    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink);

    /// When `upkeep` is next due, if ever. It is asked after each upkeep, after a connect, and
    /// within a few milliseconds of the application's last call.
    fn deadline(&self) -> Option<Instant>;

    /// The endpoint is about to close, or the process to exit. From now on a byte is
    /// [unconfirmed](Sink::unconfirmed) until the peer's side has acknowledged it. The next
    /// `progress` gives that figure for every link that has one, and later ones each change.
    fn part(&mut self) {}

    /// Whether all bytes taken would reach their peers even if this process ended now.
    fn drained(&self) -> bool;

    /// Whether some link takes no more bytes until `progress` has read what its peer sent.
    fn awaits_input(&self) -> bool {
        false
    }

    /// Prepares to sleep, until the next `progress`. Returns false if there is work already.
    /// Otherwise the descriptor becomes readable when there is, which includes room on a link
    /// whose last write was cut short, and a confirmation that the sink awaits.
    fn arm(&mut self) -> bool;

    /// The descriptor to sleep on, the same for the transport's life.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// A descriptor, the same for the transport's life, that is readable only while `upkeep` has
    /// rare work such as a new connection. The service thread always watches it.
    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// The transports that it consists of. If there are any, the engine watches their descriptors
    /// and never asks for its own.
    #[doc(hidden)]
    fn components(&self) -> &[Box<dyn Transport>] {
        &[]
    }

    /// Its memory plane, if it has one. The answer is the same for the transport's life.
    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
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

    /// Whether [`revoke`](Self::revoke) keeps the peer from the payload while the link goes on. If
    /// not, nothing is exposed for a transmit context, which may close before its link does.
    fn can_revoke(&self, _link: LinkId) -> bool {
        true
    }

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

    /// Describes a link, which may have ended.
    #[doc(hidden)]
    fn link_facts(&self, _link: LinkId) -> LinkFacts {
        LinkFacts::default()
    }

    /// How it would move a load, in the order of its preference.
    #[doc(hidden)]
    fn ways(&self, _load: Load) -> Vec<Way> {
        vec![Way { through: "the provider's stream", ..Way::default() }]
    }

    // Connections need a listener, which only Weft's own providers can make.

    /// `FI_EP_MSG`: the most data that a request or its answer carries.
    #[doc(hidden)]
    fn connection_data_limit(&self) -> usize {
        0
    }

    /// `FI_EP_MSG`, before it connects: has it put its descriptors in these sets, under `token`,
    /// for as long as it lives. Returns whether it does. It never takes events from them.
    #[doc(hidden)]
    fn share_sets(&mut self, _sets: &SharedSets, _token: u64) -> bool {
        false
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
