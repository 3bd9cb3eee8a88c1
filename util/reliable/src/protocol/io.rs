//! What the protocol is given: its settings, the time, and the layer below.

use std::fmt;
use std::sync::Arc;

use weft_api::{Address, Addressing, Result};
use weft_auth::Key;
use weft_connect::Policy;
use weft_transport::SharedBytes;
use zerocopy::IntoBytes;

use super::Nanos;
use super::wire::{Handle, Head};

/// What the layer below promises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// Nothing: datagrams may be lost, doubled and reordered.
    Lossy,
    /// Each datagram arrives, in any order, or its send fails, and it says which. It waits for a
    /// receiver that is not ready until the route is released, and controls congestion itself.
    Unordered,
}

/// The lower layer's number for a destination. Equal addresses have equal routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Route(pub u64);

/// Names a packet, for the lower layer to hand back with what became of it.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    pub(super) link: Handle,
    pub(super) offset: u64,
}

impl Receipt {
    /// Stands for the offset of a packet without payload.
    pub(super) const CONTROL: u64 = u64::MAX;
}

/// Where datagrams leave, and where randomness comes from.
pub trait Outlet {
    /// The route to an address, until it is released as often as it was given.
    fn route(&mut self, address: &[u8]) -> Result<Route>;

    /// Gives up a route. What was sent on it still leaves.
    fn release(&mut self, route: Route);

    /// Sends the parts as one datagram, or returns false if there is no room for it now.
    fn send(&mut self, to: Route, parts: [&[u8]; 3], receipt: Option<Receipt>, more: bool) -> bool;

    /// The same under [`Delivery::Unordered`]. The receipt comes back in either case.
    fn transmit(
        &mut self,
        to: Route,
        parts: [SharedBytes<'_>; 3],
        receipt: Receipt,
        more: bool,
    ) -> bool;

    /// Lets go what was transmitted with `more`.
    fn flush(&mut self) {}

    /// Bytes that nobody can predict.
    fn entropy(&mut self) -> Result<[u8; 16]>;
}

/// One endpoint's settings.
#[derive(Clone)]
pub struct Config {
    /// Its canonical address.
    pub address: Address,
    /// How addresses are written.
    pub addressing: Arc<dyn Addressing>,
    /// How many of an address's first bytes the device knows of a write's sender.
    pub sender_len: usize,
    /// What the layer below promises.
    pub delivery: Delivery,
    /// The longest datagram that the layer below carries.
    pub datagram: usize,
    /// The most bytes in flight on one link, each way.
    pub window: usize,
    /// Its provider's name, and how long a peer may be unreachable.
    pub policy: Policy,
    /// What peers must prove that they hold.
    pub key: Option<Key>,
}

impl Config {
    /// An address for a message. It is written out only if that is.
    pub(super) fn display<'a>(&'a self, address: &'a [u8]) -> impl fmt::Display + 'a {
        struct Lazy<'a>(&'a dyn Addressing, &'a [u8]);
        impl fmt::Display for Lazy<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0.display(self.1))
            }
        }
        Lazy(&*self.addressing, address)
    }
}

/// What an endpoint has dropped and repeated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Datagrams of another protocol or version.
    pub foreign: u64,
    /// Datagrams that break this protocol.
    pub malformed: u64,
    /// Datagrams for a link that has ended or moved on.
    pub stale: u64,
    /// Calls turned away.
    pub refused: u64,
    /// Data packets sent again.
    pub retransmitted: u64,
}

/// The time and the layer below, for the length of one call.
pub struct Io<'a> {
    pub now: Nanos,
    pub outlet: &'a mut dyn Outlet,
    pub counts: &'a mut Counts,
    /// Whether the engine takes bytes now. Otherwise they are acknowledged and held.
    pub deliver: bool,
}

impl Io<'_> {
    /// Sends a datagram whose loss a timer makes up for.
    pub fn send(&mut self, to: Route, kind: u8, link: Handle, [first, second]: [&[u8]; 2]) {
        self.outlet.send(to, [Head::new(kind, link).as_bytes(), first, second], None, false);
    }

    /// The same for the link that we call `ours`, which is to hear if a reliable device fails.
    pub fn send_for(
        &mut self,
        (ours, delivery): (Handle, Delivery),
        (to, kind, link): (Route, u8, Handle),
        [first, second]: [&[u8]; 2],
    ) {
        if delivery == Delivery::Lossy {
            return self.send(to, kind, link, [first, second]);
        }
        let (head, receipt) =
            (Head::new(kind, link), Receipt { link: ours, offset: Receipt::CONTROL });
        let parts = [head.as_bytes(), first, second].map(SharedBytes::from);
        self.outlet.transmit(to, parts, receipt, false);
    }

    /// Answers someone to whom there is no link.
    pub fn answer(&mut self, address: &[u8], kind: u8, link: Handle, body: &[u8]) {
        if let Ok(route) = self.outlet.route(address) {
            self.send(route, kind, link, [body, &[]]);
            self.outlet.release(route);
        }
    }
}
