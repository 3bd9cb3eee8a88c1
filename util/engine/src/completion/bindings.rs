//! The queues, counters, receive contexts and address vector that an endpoint works with.

use weft_api::{Caps, Errno, Error, PeerId};
use weft_domain::{Id, Resources, TableId};

use super::{CompletionRules, RemoteCounters, Reporter};

/// An endpoint's name in its domain.
pub type EndpointId = Id;
/// A receive context's name in its domain.
pub type RxId = Id;

/// In [`Bindings`], no endpoint.
pub const NO_ENDPOINT: EndpointId = Id::NONE;
/// A *source* is a peer's entry in the address vector. This stands for a peer without one, and in
/// a receive for any peer.
pub const NO_SOURCE: u32 = u32::MAX;
/// The receive context that collective operations use.
pub const COLLECTIVE_CONTEXT: u8 = u8::MAX;

/// What posting through an endpoint or context needs to know. It is fixed when that is enabled.
#[derive(Clone, Copy)]
pub struct Bindings {
    /// The endpoint that transmits.
    pub endpoint: EndpointId,
    pub rx: Option<RxId>,
    pub send: Reporter,
    pub read: Reporter,
    pub write: Reporter,
    pub rules: CompletionRules,
    /// Whether untagged and tagged receives honour the source that they name.
    pub directed: [bool; 2],
    /// Which of the peer's receive contexts messages go to: zero, or [`COLLECTIVE_CONTEXT`].
    pub context: u8,
}

/// One receive context of an endpoint, and where what arrives for it is reported.
#[derive(Clone, Copy)]
pub struct RxBinding {
    pub rx: RxId,
    /// Whether it is a shared context, which outlives the endpoint.
    pub shared: bool,
    pub reporter: Reporter,
    pub counters: RemoteCounters,
}

impl RxBinding {
    pub fn own(rx: RxId, reporter: Reporter) -> Self {
        Self { rx, shared: false, reporter, counters: RemoteCounters::default() }
    }
}

/// An endpoint's receive contexts, and how it names senders.
pub struct RxBindings {
    /// The endpoint that regions are bound to: this one, or the first member of its family.
    head: EndpointId,
    own: RxBinding,
    collective: Option<RxBinding>,
    table: Option<TableId>,
    /// `FI_SOURCE`.
    names_sources: bool,
    /// `FI_SOURCE_ERR`: a message from a peer that is not in the address vector is an error.
    reports_strangers: bool,
    /// Whether its capabilities let peers access regions.
    is_target: bool,
    /// Whether a context that counts peers' accesses may be enabled after links have opened.
    may_count_later: bool,
}

impl RxBindings {
    pub fn new(head: EndpointId, own: RxBinding, caps: Caps, connected: bool) -> Self {
        Self {
            is_target: is_target(caps),
            may_count_later: false,
            head,
            own,
            collective: None,
            table: None,
            names_sources: caps.contains(Caps::SOURCE),
            reports_strangers: caps.contains(Caps::SOURCE_ERR) && !connected,
        }
    }

    #[inline(always)]
    pub fn head(&self) -> EndpointId {
        self.head
    }

    /// The application's context.
    #[inline(always)]
    pub fn own(&self) -> &RxBinding {
        &self.own
    }

    pub fn collective(&self) -> Option<RxBinding> {
        self.collective
    }

    /// The context that a message names.
    #[inline(always)]
    pub fn get(&self, context: u8) -> Option<&RxBinding> {
        match context {
            0 => Some(&self.own),
            COLLECTIVE_CONTEXT => self.collective.as_ref(),
            _ => None,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &RxBinding> {
        std::iter::once(&self.own).chain(&self.collective)
    }

    pub fn bind_own(&mut self, binding: RxBinding) {
        self.own = binding;
    }

    pub fn bind_collective(&mut self, binding: RxBinding) {
        self.collective = Some(binding);
    }

    pub fn bind_table(&mut self, table: TableId) {
        self.table = Some(table);
    }

    /// The address vector. A connected endpoint has none.
    pub fn table(&self) -> Option<TableId> {
        self.table
    }

    /// As `FI_SOURCE` with `FI_SOURCE_ERR`, from now on.
    pub fn report_strangers(&mut self) {
        (self.names_sources, self.reports_strangers) = (true, self.table.is_some());
    }

    #[inline(always)]
    pub fn reports_strangers(&self) -> bool {
        self.reports_strangers
    }

    pub fn is_target(&self) -> bool {
        self.is_target
    }

    /// Whether a counter of peers' accesses is bound, or may yet be.
    pub fn counts_accesses(&self) -> bool {
        self.may_count_later || self.own.counters.read.or(self.own.counters.write).is_some()
    }

    pub fn expect_counters(&mut self) {
        self.may_count_later = true;
    }

    /// The source of a peer with that address.
    pub fn source_of(&self, resources: &Resources, address: &[u8]) -> u32 {
        self.table.and_then(|table| resources.entry_of(table, address)).unwrap_or(NO_SOURCE)
    }

    /// The name by which a completion tells the application of a source.
    #[inline(always)]
    pub fn name_of(&self, resources: &Resources, source: u32) -> PeerId {
        match self.table {
            Some(table) if self.names_sources && source != NO_SOURCE => {
                resources[table].source(source)
            }
            _ => PeerId::ANY,
        }
    }
}

/// Whether an endpoint with those capabilities lets peers access regions.
pub fn is_target(caps: Caps) -> bool {
    let only_initiates = caps.intersects(Caps::READ | Caps::WRITE);
    caps.is_empty()
        || caps.intersects(Caps::REMOTE_READ | Caps::REMOTE_WRITE)
        || caps.intersects(Caps::RMA | Caps::ATOMIC) && !only_initiates
}

pub fn unknown_peer(peer: PeerId) -> Error {
    Errno::EINVAL.because(format!("the address vector has no entry {:#x}", peer.0))
}
