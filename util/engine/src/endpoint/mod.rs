//! One endpoint inside the engine: its transport, and the owners of its state.
//!
//! This module joins the layers below it. `inbound` hands each frame to its owner, `outbound` hands
//! requests to their links, and `lifecycle` tells every owner when a link ends. `parting` is the end
//! of the endpoint itself.

mod absence;
mod admission;
mod arrivals;
mod awaited_memory;
pub mod contexts;
mod description;
mod descriptors;
mod dismissals;
mod inbound;
mod ledger;
mod lifecycle;
pub mod outbound;
mod parking;
mod parting;
mod probes;
mod route_table;
mod routes;
mod set;
mod sieve;
#[allow(unsafe_code)]
mod sink;
mod spool;

use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_api::{Addressing, Errno, Event, EventFailure, PeerId, Result, Token, stack};
use weft_domain::{Events, IdMap, Resources, Upkeep};
use weft_runtime::service::Layer;
use weft_transport::{Lease, LinkId, Transport};

use self::absence::AbsentSink;
use self::admission::Admission;
use self::arrivals::Arrivals;
use self::dismissals::Dismissals;
pub use self::inbound::{NoShortcuts, Shortcuts};
use self::parking::Idleness;
pub use self::parting::Occasion;
use self::parting::Parting;
use self::probes::Probes;
pub use self::routes::Kinship;
use self::routes::Routes;
pub use self::set::EndpointSet;
pub use self::sink::{Polled, Poller};
use self::spool::Spool;
use crate::completion::{Audience, EndpointId, RxBindings};
use crate::device::Devices;
use crate::limits::{BYTE_WINDOW, INJECT};
use crate::link::{Link, Links, Orders};
use crate::memory::{Pool, Registrations};
use crate::message::{Delivery, Matcher, Pause, Rendezvous, Room, RxContext, UnexpectedBudget};
use crate::rma::{Immediates, Initiator, LongAccesses, Regions, Target};
use crate::wire::Frame;

/// The target of log lines. With "endpoint" in it they would count as `ep_ctrl`, and not `ep_data`.
const LOG: &str = "weft_engine";

pub struct Endpoint {
    transport: Polled,
    /// Whether the worker's shared sets stand for the transport's descriptors.
    shares_sets: bool,
    /// Apart from the transport, so that the transport can call into it.
    pub state: EndpointState,
}

impl Endpoint {
    pub fn transport(&self) -> &dyn Transport {
        self.transport.get()
    }

    #[inline(always)]
    pub fn parts(&mut self) -> (&mut EndpointState, &mut dyn Transport) {
        (&mut self.state, self.transport.get_mut())
    }

    /// Exchanges the transport of an endpoint that is not yet enabled. After that it stays.
    pub fn swap_transport(&mut self, transport: &mut Polled) {
        assert!(!self.state.is_enabled());
        std::mem::swap(&mut self.transport, transport);
    }

    fn enable(&mut self) {
        self.state.has_plane = self.transport.get_mut().remote_memory().is_some();
        self.state.eager_limit = self.eager_limit();
    }

    /// The longest eager message, also before it is enabled.
    pub fn eager_limit(&self) -> usize {
        self.transport().eager_limit().clamp(INJECT, BYTE_WINDOW / 2)
    }
}

/// The owners of an endpoint's state. Each keeps its own fields private.
pub struct EndpointState {
    id: EndpointId,
    /// `Lower` for an `FI_EP_MSG` endpoint.
    layer: Layer,
    /// Whether its transport has a memory plane.
    has_plane: bool,
    /// Zero until it is enabled.
    eager_limit: usize,
    /// Where it reports connections and joins.
    events: Option<(Arc<Events>, Token)>,
    idleness: Idleness,

    /// How long a peer may be unreachable, or `None` for ever.
    pub peer_timeout: Option<Duration>,
    /// Where it reports the loss of sends that have completed.
    pub tx: Audience,
    pub rx: RxBindings,
    pub links: Links,
    pub routes: Routes,
    pub rendezvous: Rendezvous,
    arrivals: Arrivals,
    pub budget: UnexpectedBudget,
    pause: Pause,
    long: LongAccesses,
    immediates: Immediates,
    spool: Spool,
    admission: Admission,
    probes: Probes,
    dismissals: Dismissals,
    /// Set from when it begins to close.
    parting: Option<Parting>,
}

impl EndpointState {
    /// `incarnation` tells the endpoint from earlier ones at its address.
    fn new(
        id: EndpointId,
        rx: RxBindings,
        (layer, orders, budget): (Layer, Orders, UnexpectedBudget),
        incarnation: u64,
    ) -> Self {
        Self {
            id,
            layer,
            has_plane: false,
            eager_limit: 0,
            events: None,
            idleness: Idleness::default(),
            peer_timeout: None,
            tx: Audience::default(),
            rx,
            links: Links::new(orders),
            routes: Routes::new(incarnation),
            rendezvous: Rendezvous::default(),
            arrivals: Arrivals::default(),
            budget,
            pause: Pause::default(),
            long: LongAccesses::default(),
            immediates: Immediates::default(),
            spool: Spool::default(),
            admission: Admission::default(),
            probes: Probes::default(),
            dismissals: Dismissals::default(),
            parting: None,
        }
    }

    #[inline(always)]
    pub fn id(&self) -> EndpointId {
        self.id
    }

    pub fn is_connected(&self) -> bool {
        self.layer == Layer::Lower
    }

    pub fn is_enabled(&self) -> bool {
        self.eager_limit > 0
    }

    #[inline(always)]
    pub fn has_plane(&self) -> bool {
        self.has_plane
    }

    /// The longest eager message.
    #[inline(always)]
    pub fn eager_limit(&self) -> usize {
        self.eager_limit
    }

    /// Whether the transport needs a call that is not a poll.
    #[inline(always)]
    pub fn has_output(&self) -> bool {
        !self.links.pending().is_empty() || self.rendezvous.transfers.needs_call()
    }

    /// Whether a link could write more at once, which no descriptor will announce.
    fn has_yielded(&self) -> bool {
        self.links.has_yielded() && self.has_output()
    }

    #[inline(always)]
    pub fn is_parked(&self) -> bool {
        self.idleness.is_parked()
    }

    pub fn bind_events(&mut self, events: Option<(Arc<Events>, Token)>) {
        self.events = events;
    }

    pub fn has_events(&self) -> bool {
        self.events.is_some()
    }

    /// Writes to the event queue, if there is one. `event` gets the endpoint's token.
    pub fn push_event(&self, event: impl FnOnce(Token) -> Result<Event, EventFailure>) {
        let Some((queue, token)) = &self.events else { return };
        match event(*token) {
            Ok(event) => queue.push(event),
            Err(failure) => queue.fail(failure),
        }
    }

    /// Tells the peers that their reads and writes must take the stream from now on. Each link keeps
    /// the lease until its peer has heard that, and has no direct access under way.
    pub fn forbid_direct(&mut self, lease: Lease) {
        if !self.has_plane || self.is_connected() || self.parting.is_some() {
            return;
        }
        let open = Frame::Open { incarnation: self.routes.incarnation(), allows_direct: false };
        let usable = self.links.ids().filter(|&id| self.links[id].is_usable());
        for id in usable.collect::<Vec<_>>() {
            self.links[id].receiver.await_release(lease.clone());
            self.links.reply(id, open);
        }
    }

    /// Gives up the links whose peers have not answered that.
    pub fn abandon_unreleased(&mut self) {
        let late = self.links.ids().filter(|&id| self.links[id].receiver.awaits_release());
        for id in late.collect::<Vec<_>>() {
            let cause = "the peer did not hear in time of a new counter of its accesses";
            self.links.abandon(id, Errno::EHOSTUNREACH.because(cause));
        }
    }

    /// The receives that have matched, and whose payloads are still coming.
    pub fn deliveries(&self) -> impl Iterator<Item = &Delivery> {
        self.arrivals.deliveries().chain(self.rendezvous.deliveries())
    }

    /// Waits until no copy to or from a device is under way, so that a region can close.
    pub fn release_device_memory(&mut self) {
        self.arrivals.release_device_memory();
        self.links.release_device_memory();
        self.long.release_device_memory();
    }
}

/// What the endpoints of a worker share.
pub struct WorkerState {
    pub rx_contexts: IdMap<RxContext>,
    pub regions: Regions,
    pub registrations: Registrations,
    pub pool: Pool,
    pub devices: Option<Arc<Devices>>,
    /// `FI_RM_ENABLED`: transmits wait while their queue has too much that is unread.
    pub holds_senders_back: bool,
    /// For naming peers in errors.
    pub addressing: Arc<dyn Addressing>,
}

/// A borrow of all that one endpoint's protocol works on.
pub struct EndpointMut<'a> {
    pub state: &'a mut EndpointState,
    pub worker: &'a mut WorkerState,
    pub resources: &'a mut Resources,
}

impl EndpointMut<'_> {
    #[inline(always)]
    pub fn reborrow(&mut self) -> EndpointMut<'_> {
        EndpointMut { state: self.state, worker: self.worker, resources: self.resources }
    }

    #[inline(always)]
    pub fn matcher(&mut self) -> Matcher<'_> {
        let EndpointState { id, rx, links, budget, rendezvous, pause, .. } = &mut *self.state;
        let WorkerState { rx_contexts: contexts, pool, .. } = &mut *self.worker;
        let (endpoint, resources) = (*id, &mut *self.resources);
        Matcher { endpoint, rx, links, budget, rendezvous, pause, contexts, pool, resources }
    }

    #[inline(always)]
    fn target(&mut self) -> Target<'_> {
        let EndpointState { id, rx, links, long, immediates, .. } = &mut *self.state;
        let WorkerState { regions, pool, .. } = &mut *self.worker;
        let (endpoint, resources) = (*id, &mut *self.resources);
        Target { endpoint, rx, links, long, immediates, regions, pool, resources }
    }

    fn initiator(&mut self) -> Initiator<'_> {
        let EndpointState { links, rendezvous, .. } = &mut *self.state;
        let WorkerState { registrations, pool, .. } = &mut *self.worker;
        let peer_to_peer = rendezvous.transfers.peer_to_peer();
        Initiator { links, registrations, peer_to_peer, pool, resources: self.resources }
    }

    /// Whether it need not hear of peers' reads and writes.
    fn allows_direct(&self) -> bool {
        let EndpointState { has_plane, rx, rendezvous, .. } = &*self.state;
        let forbids_peers = self.worker.devices.is_some() && !rendezvous.transfers.peer_to_peer();
        *has_plane && !forbids_peers && !rx.counts_accesses()
    }

    /// The link for a peer, connecting on first use. It is `None` while its address is asked for.
    #[inline]
    pub fn route(&mut self, transport: &mut dyn Transport, peer: PeerId) -> Result<Option<LinkId>> {
        let EndpointState { links, probes, .. } = &*self.state;
        // A probe goes to a member's old address, which it has no more if the peer has restarted.
        let is_doubtful = |id, link: &Link| link.peer().member > 0 && probes.is_bare(links, id);
        let is_known =
            |&id: &LinkId| links.get(id).is_some_and(|it| !it.has_ended() && !is_doubtful(id, it));
        match self.state.routes.get(peer).filter(is_known) {
            Some(id) => Ok(Some(id)),
            None => stack::switched(|| lifecycle::dial(self, transport, peer)),
        }
    }
}

/// Does for one endpoint of an absent application all but deliver what has arrived.
fn upkeep(endpoint: &mut EndpointMut<'_>, transport: &mut dyn Transport, now: Instant) -> Upkeep {
    transport.upkeep(now, &mut AbsentSink(endpoint.reborrow()));
    let EndpointState { links, routes, rx, budget, admission, probes, spool, parting, .. } =
        &mut *endpoint.state;
    // A parting endpoint keeps nothing, and its callers may be parting too.
    let room = if parting.is_some() { Room::Ample } else { budget.room_for_peer(links.count()) };
    admission.review(links, transport, room);
    let probing = rx.table().filter(|_| !probes.is_empty() && !spool.holds_an_end());
    let probe_deadline = probing.and_then(|table| {
        probes.advance((links, routes), (transport, &endpoint.resources[table]), now)
    });
    let stages = endpoint.state.parting.is_none();
    if stages {
        endpoint.matcher().stage_waiting(now);
        let EndpointState { links, routes, dismissals, spool, .. } = &mut *endpoint.state;
        dismissals.advance(links, routes, |id| spool.has_track(id));
    }
    let moved = endpoint.state.has_output() && outbound::write_out(endpoint, transport);
    let dismissal = endpoint.state.dismissals.close(&mut endpoint.state.links, now);
    let state = &*endpoint.state;
    let next_piece = state.has_yielded().then_some(now);
    let staging = state.rendezvous.staging.deadline().filter(|_| stages);
    Upkeep {
        blocked: transport.flush()
            || state.has_output()
            || state.links.has_unsent_injects()
            || state.links.has_direct_accesses(),
        moved,
        is_target: !endpoint.worker.regions.is_empty(),
        deadline: [transport.deadline(), probe_deadline, next_piece, staging, dismissal]
            .into_iter()
            .flatten()
            .min(),
        needs_progress: state.spool.needs_reader()
            || outbound::has_stranded_inject(state, transport),
    }
}
