//! One of the engine's endpoints, as a handle reaches it: through its worker's lock.

use std::time::Duration;

use weft_api::{EndpointType, Info, Protocol, Result, headroom, settings};
use weft_connect::{POLLING_STEP, Stopwatch, polling_pause};
use weft_domain::{AddressVectorHandle, State, TableId};
use weft_inspect::Incarnation;
use weft_runtime::service::Layer;
use weft_transport::Lease;

use super::Worker;
use super::bindings::PendingBindings;
use super::domain::DomainHandle;
use crate::completion::{EndpointId, Reporter, RxBinding, RxBindings, RxId, TxId, is_target};
use crate::endpoint::{Endpoint, Occasion, Polled, contexts};
use crate::engine::Engine;
use crate::limits::BYTE_WINDOW;
use crate::message::{RxContext, UnexpectedBudget};

/// How long a context that closes waits for its direct transfers, before it ends their links.
const TRANSFER_GRACE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Instance {
    pub worker: Worker,
    pub id: EndpointId,
}

impl Instance {
    /// Opens one in a worker of its own. A later member of a scalable endpoint has its `head`.
    pub fn open(domain: &DomainHandle, info: &Info, head: Option<EndpointId>) -> Result<Self> {
        headroom::charge(headroom::LARGE_OBJECT)?;
        let transport = Polled::new(domain.network.open(info)?, domain.paths.poller);
        let connected = info.endpoint.kind == EndpointType::MSG;
        let peer_to_peer = domain.devices.is_some() && weft_hmem::peer_to_peer_allowed();
        let orders = (info.tx.msg_order | domain.info.tx.msg_order).into();
        let budget = UnexpectedBudget::new(match info.rx.total_buffered_recv {
            0 => settings::unexpected_memory(),
            bytes => bytes.clamp(BYTE_WINDOW, usize::MAX >> 8),
        });
        let layer = match domain.info.endpoint.protocol {
            _ if connected => Layer::Lower,
            Protocol::LNX | Protocol::MRAIL => Layer::Composite,
            _ => Layer::Upper,
        };
        let (worker, id) =
            domain.core.worker(|State { endpoints: Engine { set, .. }, resources }| {
                let rx = set.worker.rx_contexts.insert(resources.new_id(), RxContext::default());
                let (id, own) = (resources.new_id(), RxBinding::own(rx, Reporter::default()));
                let rx = RxBindings::new(head.unwrap_or(id), own, info.caps, connected);
                set.open((id, transport), rx, (layer, orders, budget), Incarnation::next().0.0);
                set[id].state.peer_timeout = info.endpoint.peer_timeout();
                set[id].state.rendezvous.transfers.allow_peer_to_peer(peer_to_peer);
                id
            })?;
        if is_target(info.caps) {
            domain.add_target(&worker);
        }
        Ok(Self { worker, id })
    }

    pub fn with<T>(&self, act: impl FnOnce(&mut Endpoint) -> T) -> T {
        act(&mut self.worker.lock().endpoints.set[self.id])
    }

    pub fn with_rx<T>(&self, act: impl FnOnce(&mut RxContext) -> T) -> T {
        let set = &mut self.worker.lock().endpoints.set;
        let rx = set[self.id].state.rx.own().rx;
        act(&mut set.worker.rx_contexts[rx])
    }

    pub fn bind_addresses(&self, vector: &AddressVectorHandle<Engine>) -> TableId {
        let table = self.worker.bind_addresses(vector);
        if !self.with(|endpoint| endpoint.state.is_connected()) {
            self.with(|endpoint| endpoint.state.rx.bind_table(table));
            self.with_rx(|context| context.bind_table(table));
        }
        table
    }

    /// Has its own receive context report to these, and returns that.
    pub fn bind_rx(&self, pending: &PendingBindings) -> RxId {
        let set = &mut self.worker.lock().endpoints.set;
        let bindings = &mut set[self.id].state.rx;
        let own = RxBinding::own(bindings.own().rx, pending.recv);
        bindings.bind_own(RxBinding { counters: pending.remote, ..own });
        set.worker.rx_contexts[own.rx].bind_reporter(pending.recv);
        own.rx
    }

    /// The same for the counters alone, when links may be open. A peer that has yet to hear of a
    /// counter of accesses would bypass it, so this waits for the peers.
    pub fn bind_rx_counters(&self, pending: &PendingBindings) {
        let lease = Lease::default();
        let unheard = lease.watch();
        {
            let State { endpoints: Engine { set, .. }, resources } = &mut *self.worker.lock();
            let bindings = &mut set[self.id].state.rx;
            let (mut own, counted) = (*bindings.own(), bindings.counts_accesses());
            own.reporter.counter = pending.recv.counter.or(own.reporter.counter);
            bindings.bind_own(RxBinding { counters: pending.remote, ..own });
            let is_news = bindings.counts_accesses() && !counted;
            if !own.shared {
                set.worker.rx_contexts[own.rx].bind_reporter(own.reporter);
            }
            if !is_news {
                return;
            }
            set[self.id].state.forbid_direct(lease);
            set.flush_output(resources, self.id);
        }
        self.wait_while(self.with(|it| it.state.peer_timeout), |state, is_late| {
            let is_unheard = unheard.strong_count() > 0;
            if is_unheard && is_late {
                state.endpoints.set[self.id].state.abandon_unreleased();
            }
            is_unheard
        });
    }

    /// Drives the worker while `is_busy`, which is told when `patience` has run out.
    fn wait_while(
        &self,
        patience: Option<Duration>,
        mut is_busy: impl FnMut(&mut State<Engine>, bool) -> bool,
    ) {
        let mut stopwatch = None;
        self.worker.linger(|state, now| {
            let waited = stopwatch.get_or_insert(Stopwatch::start(POLLING_STEP, now)).read(now);
            let is_late = patience.is_some_and(|patience| waited >= patience);
            is_busy(state, is_late).then(|| polling_pause(waited))
        });
    }

    pub fn enable(&self) -> Result<()> {
        let State { endpoints: Engine { set, .. }, resources } = &mut *self.worker.lock();
        if set[self.id].state.is_enabled() { Ok(()) } else { set.enable(resources, self.id) }
    }

    /// Lets go of the application's operations, and begins to part.
    pub fn begin_close(&self) {
        self.worker.linger(|State { endpoints: Engine { set, triggers, .. }, resources }, now| {
            set[self.id].state.bind_events(None);
            if let RxBinding { rx, shared: false, .. } = *set[self.id].state.rx.own() {
                set.worker.rx_contexts[rx].discard_receives(resources);
                contexts::close_rx(&mut set[self.id].state, false);
            }
            triggers.forget(|bindings| bindings.endpoint == self.id);
            set.part(resources, self.id, Occasion::Close, now);
            None
        });
    }

    /// Waits until it has parted.
    pub fn part(&self) {
        self.worker.linger(|state, now| {
            state.endpoints.set.part(&mut state.resources, self.id, Occasion::Close, now)
        });
    }

    pub fn remove(&self) {
        let Some(mut state) = self.worker.lock_to_close() else { return };
        let State { endpoints: engine, resources } = &mut *state;
        engine.remove_endpoint(resources, self.id);
    }

    pub fn close_tx(&self, tx: TxId) {
        self.wait_while(Some(TRANSFER_GRACE), |State { endpoints, resources }, is_late| {
            let Engine { set, triggers, groups } = endpoints;
            triggers.forget(|bindings| bindings.send.tx == tx);
            groups.disown(tx);
            let is_reached = contexts::close_tx(&mut set.borrow(resources, self.id).0, tx, is_late);
            set.flush_output(resources, self.id);
            if is_reached {
                resources.request_upkeep();
            }
            is_reached
        });
    }

    pub fn close_rx(&self) {
        self.wait_while(Some(TRANSFER_GRACE), |State { endpoints, resources }, is_late| {
            let Engine { set, triggers, .. } = endpoints;
            let rx = set[self.id].state.rx.own().rx;
            triggers.forget(|bindings| bindings.rx == Some(rx));
            set.worker.rx_contexts[rx].discard_receives(resources);
            contexts::close_rx(&mut set[self.id].state, is_late)
        });
    }
}
