//! The adapter's memory plane, over the foreign provider's reads and writes.
//!
//! A provider may answer a bad access by breaking a connection or stopping an endpoint. So transfers
//! leave from an endpoint of their own, which carries no link and is replaced after any failure.
//! Closing it is also the only way to get memory back from transfers whose link has ended.

use std::sync::Arc;

use hashbrown::HashMap;
use weft_api::{AddressVector, Info, PeerId, Token};
use weft_lower::{
    BareEndpoint, Bindings, Completed, Destination, Doubt, Exposed, LowerQueue, Pipeline,
    Registrar, Transfers,
};
use weft_transport::{
    GRANT_LIMIT, Intent, LinkId, Local, Path, RemoteMemory, Sink, Start, Ticket, Transfer,
};

/// The most operations that the provider has at once.
pub const DEPTH: usize = 64;
/// Where no device does the work, shorter accesses are faster in the stream.
const SHORTEST_IN_SOFTWARE: usize = 64 << 10;

enum Initiator {
    /// It opens with the next transfer.
    Closed,
    Open(BareEndpoint),
    /// It takes no new transfers, and closes once those of open links have ended.
    Draining(BareEndpoint),
    /// It has closed, and its last completions may be among so many more of the queue's.
    Closing(usize),
    Unavailable,
}

pub struct DirectTransfers {
    /// First, so that it is closed before its transfers are dropped.
    initiator: Initiator,
    transfers: Transfers,
    exposed: Exposed,
    /// The peers of the links that are open.
    peers: HashMap<LinkId, PeerId>,
    info: Info,
    addresses: Arc<dyn AddressVector>,
    queue: Arc<LowerQueue>,
    registrar: Arc<Registrar>,
}

impl DirectTransfers {
    /// The endpoint for transfers is to be opened from `info`, and bound to the other two.
    pub fn new(
        registrar: Arc<Registrar>,
        info: Info,
        addresses: Arc<dyn AddressVector>,
        queue: Arc<LowerQueue>,
    ) -> Self {
        let depth = info.tx.size.clamp(1, DEPTH);
        let pipeline = Pipeline { depth, piece: 1 << 30, is_ordered: false };
        Self {
            initiator: Initiator::Closed,
            transfers: Transfers::new(registrar.clone(), pipeline, 0),
            exposed: Exposed::new(registrar.clone()),
            peers: HashMap::new(),
            info,
            addresses,
            queue,
            registrar,
        }
    }

    pub fn link_opened(&mut self, link: LinkId, peer: PeerId) {
        self.peers.insert(link, peer);
    }

    /// Starts to take a link's transfers back.
    pub fn link_ended(&mut self, link: LinkId) {
        if self.peers.remove(&link).is_some() && self.transfers.withdraw(link) {
            self.retire_initiator();
        }
    }

    fn retire_initiator(&mut self) {
        // It may take nothing more, or an ended link's pieces may hold all its room.
        self.transfers.withdraw_waiting();
        self.initiator = match std::mem::replace(&mut self.initiator, Initiator::Closed) {
            Initiator::Open(endpoint) => Initiator::Draining(endpoint),
            other => other,
        };
    }

    /// Takes out a write that may have landed, for the caller to end its link.
    pub fn take_doubt(&mut self) -> Option<Doubt> {
        self.transfers.take_doubt()
    }

    /// Whether the end of a link has to wait for that of a transfer to be reported.
    pub fn holds(&self, link: LinkId) -> bool {
        self.has_ended() || self.transfers.links().any(|other| other == link)
    }

    fn open_initiator(&self) -> Initiator {
        let (addresses, queue) = (Some(&self.addresses), &*self.queue);
        let bindings =
            Bindings { addresses, events: None, transmits: queue, receives: Some(queue) };
        let endpoint = self.registrar.domain().endpoint(&self.info, Token(0), bindings);
        endpoint.map(Initiator::Open).unwrap_or_else(|error| {
            tracing::warn!("all transfers are copied, for want of a second endpoint: {error}");
            Initiator::Unavailable
        })
    }

    /// Takes in a completion that is not the stream's.
    pub fn complete(&mut self, completed: Completed) {
        _ = self.transfers.complete(completed);
    }

    /// Goes on after the queue was read. It had `count` entries, and holds at most `capacity`.
    pub fn advance(&mut self, count: usize, capacity: usize) {
        if self.transfers.take_provider_failure() {
            self.retire_initiator();
        }
        let is_open = |link| self.peers.contains_key(&link);
        match self.initiator {
            Initiator::Draining(_) if !self.transfers.links().any(is_open) => {
                self.initiator = Initiator::Closing(capacity);
            }
            Initiator::Closing(left) if (1..left).contains(&count) => {
                self.initiator = Initiator::Closing(left - count);
            }
            Initiator::Closing(_) => {
                self.transfers.abort();
                self.initiator = Initiator::Closed;
            }
            _ => self.post(),
        }
    }

    pub fn post(&mut self) {
        if let Initiator::Open(endpoint) | Initiator::Draining(endpoint) = &self.initiator {
            // SAFETY: it is of the registrar's domain, and see `initiator` and `advance`.
            unsafe { self.transfers.post(&**endpoint) };
        }
    }

    /// Reports the accesses that have ended, and with `payloads` those too.
    pub fn report(&mut self, sink: &mut dyn Sink, payloads: bool) {
        self.transfers.report(sink, payloads);
    }

    /// Whether the provider may need polls to move transfers.
    pub fn is_busy(&self) -> bool {
        !self.transfers.is_idle() || matches!(self.initiator, Initiator::Closing(_))
    }

    pub fn has_ended(&self) -> bool {
        self.transfers.has_ended() || self.transfers.doubt().is_some()
    }

    pub fn revoke(&mut self, ticket: Ticket) {
        self.exposed.revoke(ticket);
    }

    pub fn can_revoke(&self) -> bool {
        self.exposed.can_revoke()
    }
}

impl RemoteMemory for DirectTransfers {
    fn path(&mut self, _link: LinkId, intent: Intent) -> Path {
        let is_ready = matches!(self.initiator, Initiator::Closed | Initiator::Open(_));
        let is_worth_it = self.registrar.is_device() || intent.len >= SHORTEST_IN_SOFTWARE;
        if is_ready && is_worth_it { self.registrar.path(intent) } else { Path::Stream }
    }

    fn keeps_order(&mut self, _link: LinkId) -> bool {
        false
    }

    unsafe fn start(&mut self, link: LinkId, ticket: Ticket, transfer: Transfer<'_>) -> Start {
        if matches!(self.initiator, Initiator::Closed) {
            self.initiator = self.open_initiator();
        }
        // The pieces that leave no room may be a stopped peer's.
        let is_crowded_out =
            self.transfers.is_full() && !self.transfers.links().any(|it| it == link);
        let start = match (&self.initiator, self.peers.get(&link)) {
            _ if is_crowded_out => Start::Declined,
            // SAFETY: the caller's promise, and a link's end waits while this `holds` it.
            (Initiator::Open(_), Some(&peer)) => unsafe {
                self.transfers.start(Destination { link, peer }, ticket, transfer, None)
            },
            _ => Start::Declined,
        };
        if !transfer.more {
            self.post();
        }
        start
    }

    unsafe fn offer(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        payload: Local<'_>,
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.exposed.offer(link, ticket, payload, grant) }
    }
}
