//! The life of an endpoint or context: opening, binding, enabling and closing.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};
use weft_api::{
    Bind, Caps, EndpointType, Errno, Info, Protocol, QueueAttr, Resource, Result, RxAttr,
    SHARED_CONTEXT, Token, downcast, headroom,
};
use weft_connect::{POLLING_STEP, Stopwatch, polling_pause};
use weft_domain::{Events, State};
use weft_runtime::service::Layer;

use super::bindings::PendingBindings;
use super::domain::DomainHandle;
use super::endpoint::EndpointHandle;
use super::poster::Poster;
use super::{Retained, Worker, locked};
use crate::completion::{
    Bindings, CompletionRules, EndpointId, NO_ENDPOINT, Reporter, RxBinding, RxBindings, RxId,
    TxId, is_target,
};
use crate::endpoint::{Endpoint, EndpointSet, Occasion, Polled, contexts};
use crate::engine::Engine;
use crate::limits::CONTEXTS;
use crate::message::RxContext;

/// How long a context that closes waits for a direct transfer, before it ends the link.
const TRANSFER_GRACE: Duration = Duration::from_secs(3);

pub struct Setup {
    /// Set, with `pending` locked, when it is enabled.
    poster: OnceLock<Poster>,
    role: Role,
    caps: Caps,
    pending: Mutex<PendingBindings>,
    retained: Retained,
    worker: Worker,
    domain: Arc<DomainHandle>,
}

enum Role {
    Endpoint {
        endpoint: EndpointId,
        info: Box<Info>,
        token: Token,
        /// For a scalable endpoint, how many transmit and receive contexts it has.
        contexts: Option<[usize; 2]>,
    },
    /// The contexts of a scalable endpoint.
    Tx(Arc<EndpointHandle>, TxId),
    Rx(Arc<EndpointHandle>, usize),
    SharedTx,
    SharedRx(RxId),
}

impl Setup {
    fn new(domain: Arc<DomainHandle>, worker: Worker, role: Role, caps: Caps) -> Self {
        let (poster, pending, retained) = Default::default();
        Self { poster, role, caps, pending, retained, worker, domain }
    }

    pub fn open(
        domain: Arc<DomainHandle>,
        info: &Info,
        token: Token,
        scalable: bool,
    ) -> Result<Self> {
        headroom::charge(headroom::LARGE_OBJECT)?;
        let mut info = Box::new(info.clone());
        if info.endpoint.kind == EndpointType::UNSPEC {
            info.endpoint.kind = domain.info.endpoint.kind;
        }
        if info.endpoint.kind == EndpointType::DGRAM {
            return Err(Errno::EINVAL.because("this provider has no FI_EP_DGRAM endpoints"));
        }
        if info.endpoint.auth_key.0.is_empty() {
            info.endpoint.auth_key = domain.info.domain.auth_key.clone();
        }
        let counts = [info.endpoint.tx_ctx_cnt, info.endpoint.rx_ctx_cnt]
            .map(|count| if scalable { count.max(1) } else { 1 });
        if counts.iter().any(|&count| count > CONTEXTS) {
            return Err(Errno::EINVAL.because(format!(
                "a scalable endpoint has at most {CONTEXTS} contexts of each kind"
            )));
        }
        if info.caps.contains(Caps::HMEM) && domain.devices.is_none() {
            return Err(Errno::EINVAL.because("the domain was opened without FI_HMEM"));
        }
        let mut incarnation = [0; 8];
        getrandom(&mut incarnation, GetRandomFlags::empty())?;
        let transport = Polled::new(domain.network.open(&info)?, domain.paths.poller);
        // The request now belongs to the transport.
        info.handle = None;
        let (caps, connected) = (info.caps, info.endpoint.kind == EndpointType::MSG);
        let peer_to_peer = domain.devices.is_some() && weft_hmem::peer_to_peer_allowed();
        let (worker, endpoint) =
            domain.core.worker(|State { endpoints: Engine { set, .. }, resources }| {
                let context = |_| {
                    RxBinding::own(
                        set.worker.rx_contexts.insert(resources.new_id(), RxContext::default()),
                        Reporter::default(),
                    )
                };
                let mut rx =
                    RxBindings::new((0..counts[1]).map(context).collect(), caps, connected);
                if scalable && caps.contains(Caps::RMA_EVENT) {
                    rx.expect_counters();
                }
                let orders = (info.tx.msg_order | domain.info.tx.msg_order).into();
                let layer = match domain.info.endpoint.protocol {
                    _ if connected => Layer::Lower,
                    Protocol::LNX | Protocol::MRAIL => Layer::Composite,
                    _ => Layer::Upper,
                };
                let endpoint = set.open(
                    (resources.new_id(), transport),
                    rx,
                    (layer, orders),
                    u64::from_ne_bytes(incarnation),
                );
                set[endpoint].state.rendezvous.transfers.allow_peer_to_peer(peer_to_peer);
                endpoint
            })?;
        if is_target(caps) {
            domain.add_target(&worker);
        }
        let role = Role::Endpoint { endpoint, info, token, contexts: scalable.then_some(counts) };
        Ok(Self::new(domain, worker, role, caps))
    }

    pub fn shared_tx(domain: Arc<DomainHandle>) -> Result<Self> {
        let (worker, ()) = domain.core.worker(|_| ())?;
        Ok(Self::new(domain, worker, Role::SharedTx, Caps::empty()))
    }

    pub fn shared_rx(domain: Arc<DomainHandle>, attr: &RxAttr) -> Result<Self> {
        let (worker, rx) = domain.core.worker(|State { endpoints, resources }| {
            endpoints.set.worker.rx_contexts.insert(resources.new_id(), RxContext::default())
        })?;
        let caps = if attr.caps.is_empty() { domain.info.caps } else { attr.caps };
        Ok(Self::new(domain, worker, Role::SharedRx(rx), caps))
    }

    /// A transmit or receive context of a scalable endpoint.
    pub fn context(parent: Arc<EndpointHandle>, index: usize, receives: bool) -> Result<Self> {
        let Role::Endpoint { contexts: Some(counts), .. } = parent.setup.role else {
            return Err(Errno::ENOSYS.because("only a scalable endpoint has contexts"));
        };
        let count = counts[usize::from(receives)];
        if index >= count {
            let fault = format!("context {index} is not among the endpoint's {count}");
            return Err(Errno::EINVAL.because(fault));
        }
        let (domain, caps) = (parent.setup.domain.clone(), parent.setup.caps);
        let worker = parent.setup.worker.clone();
        static OPENED: AtomicU32 = AtomicU32::new(0);
        let role = match receives {
            true => Role::Rx(parent, index),
            false => Role::Tx(parent, TxId(OPENED.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1)),
        };
        Ok(Self::new(domain, worker, role, caps))
    }

    pub fn domain(&self) -> &DomainHandle {
        &self.domain
    }

    pub fn worker(&self) -> &Worker {
        &self.worker
    }

    /// What an endpoint was opened with. A context has none.
    pub fn info(&self) -> Option<&Info> {
        if let Role::Endpoint { info, .. } = &self.role { Some(info) } else { None }
    }

    pub fn events(&self) -> Option<Arc<Events>> {
        locked(&self.pending).events.clone()
    }

    /// The data path, if it is enabled.
    #[inline(always)]
    pub fn enabled(&self) -> Option<&Poster> {
        self.poster.get()
    }

    /// The same, but a shared receive context is enabled by its first use.
    #[inline(always)]
    pub fn poster(&self) -> Result<&Poster> {
        self.poster.get().map_or_else(|| self.enable_on_first_use(), Ok)
    }

    #[cold]
    #[inline(never)]
    fn enable_on_first_use(&self) -> Result<&Poster> {
        match self.role {
            Role::SharedRx(_) => self.enable(),
            _ => Err(Errno::EOPBADSTATE.because("the endpoint is not enabled")),
        }
    }

    /// The endpoint that it is, or is a context of.
    pub fn endpoint(&self) -> Result<EndpointId> {
        match &self.role {
            Role::Endpoint { endpoint, .. } => Ok(*endpoint),
            Role::Tx(parent, _) | Role::Rx(parent, _) => parent.setup.endpoint(),
            Role::SharedTx | Role::SharedRx(_) => {
                Err(Errno::EINVAL.because("a shared context is not an endpoint"))
            }
        }
    }

    pub fn with_endpoint<T>(&self, act: impl FnOnce(&mut Endpoint) -> T) -> Result<T> {
        let id = self.endpoint()?;
        Ok(act(&mut self.worker.lock().endpoints.set[id]))
    }

    /// Acts on the receive context that its options apply to.
    pub fn with_rx<T>(&self, act: impl FnOnce(&mut RxContext) -> T) -> Option<T> {
        let set = &mut self.worker.lock().endpoints.set;
        let own = |index: usize| Some(set[self.endpoint().ok()?].state.rx.contexts()[index].rx);
        let rx = match self.role {
            Role::SharedRx(rx) => rx,
            Role::Rx(_, index) => own(index)?,
            _ => own(0)?,
        };
        Some(act(&mut set.worker.rx_contexts[rx]))
    }

    /// Keeps an object for as long as an operation posted here may name it.
    pub fn retain(&self, object: Arc<dyn std::any::Any + Send + Sync>) {
        match &self.role {
            Role::Tx(parent, _) | Role::Rx(parent, _) => parent.setup.retain(object),
            _ => self.retained.keep(object),
        }
    }

    pub fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        let pending = &mut *locked(&self.pending);
        if self.poster.get().is_some() {
            return Err(Errno::EOPBADSTATE.because("the endpoint is already enabled"));
        }
        match resource {
            Resource::AddressVector(vector) => {
                let vector = self.domain.core.own_address_vector(vector)?;
                if pending.table.is_some() {
                    return Err(Errno::EINVAL.because("the endpoint already has an address vector"));
                }
                let table = *pending.table.insert(self.worker.bind_addresses(&vector));
                if let Role::Endpoint { endpoint, .. } = self.role {
                    // Contexts may be enabled, and post receives, before their endpoint is.
                    let set = &mut self.worker.lock().endpoints.set;
                    if !set[endpoint].state.is_connected() {
                        set[endpoint].state.rx.bind_table(table);
                        for binding in set[endpoint].state.rx.contexts().to_vec() {
                            set.worker.rx_contexts[binding.rx].bind_table(table);
                        }
                    }
                }
                self.retain(vector);
            }
            Resource::CompletionQueue(queue) => {
                let queue = self.domain.core.own_queue(queue)?;
                pending.bind_queue(queue.id(), flags)?;
                self.worker.join(queue.worker());
                self.retain(queue);
            }
            Resource::Counter(counter) => {
                let counter = self.domain.core.own_counter(counter)?;
                pending.bind_counter(counter.id(), flags)?;
                self.worker.join(counter.worker());
                self.retain(counter);
            }
            Resource::EventQueue(queue) => pending.events = Some(downcast::<Events>(queue)?),
            Resource::Endpoint(context) => {
                let context = self.domain.own_endpoint(context)?;
                match (&self.role, &context.setup.role) {
                    // Every endpoint can transmit by itself, so sharing changes nothing.
                    (Role::Endpoint { .. }, Role::SharedTx) => {}
                    (Role::Endpoint { contexts: None, .. }, Role::SharedRx(_)) => {
                        self.worker.join(&context.setup.worker);
                        pending.shared_rx = Some(context);
                    }
                    _ => {
                        return Err(Errno::EINVAL
                            .because("only a shared context can be bound to an endpoint"));
                    }
                }
            }
            _ => return Err(Errno::ENOSYS.into()),
        }
        Ok(())
    }

    pub fn enable(&self) -> Result<&Poster> {
        let pending = &*locked(&self.pending);
        if let Some(poster) = self.poster.get() {
            return Ok(poster);
        }
        let (endpoint, rx) = match &self.role {
            Role::Endpoint { endpoint, info, token, contexts } => {
                let rx =
                    self.enable_endpoint(*endpoint, info, *token, pending, contexts.is_some())?;
                if contexts.is_some() { (NO_ENDPOINT, None) } else { (*endpoint, Some(rx)) }
            }
            Role::Tx(parent, _) => (parent.setup.endpoint()?, None),
            Role::Rx(parent, index) => {
                let (endpoint, engine) =
                    (parent.setup.endpoint()?, &mut self.worker.lock().endpoints);
                (NO_ENDPOINT, Some(bind_rx(&mut engine.set, endpoint, *index, pending)))
            }
            Role::SharedTx => (NO_ENDPOINT, None),
            Role::SharedRx(rx) => {
                if pending.recv.queue.is_some() {
                    self.with_rx(|context| context.bind_reporter(pending.recv));
                }
                (NO_ENDPOINT, Some(*rx))
            }
        };
        let directed = [Caps::DIRECTED_RECV, Caps::DIRECTED_RECV | Caps::TAGGED_DIRECTED_RECV]
            .map(|caps| self.caps.intersects(caps));
        let tx = if let Role::Tx(_, tx) = self.role { tx } else { TxId::default() };
        let [send, read, write] =
            [pending.send, pending.read, pending.write].map(|reporter| Reporter { tx, ..reporter });
        let rules = CompletionRules::Endpoint;
        let bindings = Bindings { endpoint, rx, send, read, write, rules, directed, context: None };
        if let Some(endpoint) = self.worker.lock().endpoints.set.get_mut(endpoint) {
            endpoint.state.tx.add(send);
        }
        Ok(self.poster.get_or_init(|| Poster::new(bindings, self.worker.clone(), &self.domain)))
    }

    /// Returns the endpoint's first receive context.
    fn enable_endpoint(
        &self,
        endpoint: EndpointId,
        info: &Info,
        token: Token,
        pending: &PendingBindings,
        scalable: bool,
    ) -> Result<RxId> {
        let connected = info.endpoint.kind == EndpointType::MSG;
        if !connected && pending.table.is_none() {
            return Err(Errno::ENOAV.because("the endpoint has no address vector"));
        }
        if connected && pending.events.is_none() {
            return Err(Errno::ENOEQ.because("a connected endpoint needs an event queue"));
        }
        if !scalable && !pending.reports_anything() {
            return Err(
                Errno::ENOCQ.because("the endpoint has neither a completion queue nor a counter")
            );
        }
        if info.endpoint.rx_ctx_cnt == SHARED_CONTEXT && pending.shared_rx.is_none() {
            return Err(Errno::EINVAL
                .because("the endpoint was opened for a shared receive context, and has none"));
        }
        let mut collective_queue = None;
        if self.caps.contains(Caps::COLLECTIVE) && !connected {
            let queue = self
                .domain
                .core
                .own_queue(self.domain.core.completion_queue(&QueueAttr::default())?)?;
            self.worker.join(queue.worker());
            collective_queue = Some(queue.id());
            self.retain(queue);
        }
        let shared = pending
            .shared_rx
            .as_ref()
            .map(|shared| self.share_with(&shared.setup, pending))
            .transpose()?;
        if let Some(events) =
            pending.events.as_ref().filter(|_| connected || collective_queue.is_some())
        {
            self.worker.feed(events);
        }

        let State { endpoints: Engine { set, .. }, resources, .. } = &mut *self.worker.lock();
        set.enable(resources, endpoint)?;
        set[endpoint].state.bind_events(pending.events.clone().map(|queue| (queue, token)));
        if let Some((rx, reporter)) = shared {
            set.worker.rx_contexts.remove(set[endpoint].state.rx.contexts()[0].rx);
            let binding = RxBinding { rx, shared: true, reporter, counters: pending.remote };
            set[endpoint].state.rx.bind_context(0, binding);
        } else if !scalable {
            bind_rx(set, endpoint, 0, pending);
        }
        if let (Some(queue), Some(table)) = (collective_queue, pending.table) {
            let (mut context, reporter) =
                (RxContext::default(), Reporter { queue: Some(queue), ..Reporter::default() });
            context.bind_reporter(reporter);
            context.bind_table(table);
            let binding = RxBinding::own(
                set.worker.rx_contexts.insert(resources.new_id(), context),
                reporter,
            );
            set[endpoint].state.rx.bind_collective(binding);
        }
        Ok(set[endpoint].state.rx.contexts()[0].rx)
    }

    /// Joins a shared receive context. Returns that, and where this endpoint's messages are reported.
    fn share_with(&self, shared: &Self, pending: &PendingBindings) -> Result<(RxId, Reporter)> {
        let id = shared.enable()?.bindings().rx.ok_or(Errno::EINVAL)?;
        let (reporter, borrows) = {
            let context = &mut self.worker.lock().endpoints.set.worker.rx_contexts[id];
            if context.table().zip(pending.table).is_some_and(|(theirs, ours)| theirs != ours) {
                return Err(Errno::EINVAL.because(
                    "endpoints that share a receive context must share their address vector",
                ));
            }
            let lacks_queue = context.reporter().queue.is_none();
            let borrows = lacks_queue || context.table().is_none() && pending.table.is_some();
            pending.table.into_iter().for_each(|table| context.bind_table(table));
            if lacks_queue {
                context.bind_reporter(pending.recv);
            }
            (if pending.recv.queue.is_some() { pending.recv } else { context.reporter() }, borrows)
        };
        if borrows {
            // The context now names our queue or address vector, and may outlive us.
            locked(&self.retained.0).iter().for_each(|object| shared.retain(object.clone()));
        }
        Ok((id, reporter))
    }

    pub fn set_address(&self, address: &[u8]) -> Result<()> {
        let info = self.info();
        let info =
            info.ok_or_else(|| Errno::EINVAL.because("a context has its endpoint's address"))?;
        let _pending = locked(&self.pending);
        if self.poster.get().is_some() {
            return Err(Errno::EOPBADSTATE.because("the endpoint is already enabled"));
        }
        if *self.with_endpoint(|endpoint| endpoint.transport().address())? == *address {
            return Ok(());
        }
        let mut info = info.clone();
        info.src_addr = Some(address.into());
        let mut transport = Polled::new(self.domain.network.open(&info)?, self.domain.paths.poller);
        self.with_endpoint(|endpoint| endpoint.swap_transport(&mut transport))
    }

    fn close_endpoint(&self, id: EndpointId) {
        {
            let State { endpoints: Engine { set, triggers, .. }, resources, .. } =
                &mut *self.worker.lock();
            set[id].state.bind_events(None);
            for (index, binding) in (0..).zip(set[id].state.rx.contexts().to_vec()) {
                if !binding.shared {
                    set.worker.rx_contexts[binding.rx].discard_receives(resources);
                    contexts::close_rx(&mut set[id].state, index, false);
                }
            }
            triggers.forget(|bindings| bindings.endpoint == id);
        }
        self.worker.linger(|state, now| {
            state.endpoints.set.part(&mut state.resources, id, Occasion::Close, now)
        });
        let State { endpoints: engine, resources, .. } = &mut *self.worker.lock();
        engine.remove_endpoint(resources, id);
    }

    fn close_tx(&self, id: EndpointId, tx: TxId) {
        let mut waited = None;
        self.worker.linger(
            |State { endpoints: Engine { set, triggers, groups }, resources }, now| {
                triggers.forget(|bindings| bindings.send.tx == tx);
                groups.disown(tx);
                let waited = waited.get_or_insert(Stopwatch::start(POLLING_STEP, now)).read(now);
                let endpoint = &mut set.borrow(resources, id).0;
                let is_reached = contexts::close_tx(endpoint, tx, waited >= TRANSFER_GRACE);
                set.flush_output(resources, id);
                is_reached.then(|| {
                    resources.request_upkeep();
                    polling_pause(waited)
                })
            },
        );
    }

    fn close_rx(&self, id: EndpointId, index: usize) {
        let mut waited = None;
        self.worker.linger(|State { endpoints: Engine { set, triggers, .. }, resources }, now| {
            if waited.is_none() {
                let rx = set[id].state.rx.contexts()[index].rx;
                triggers.forget(|bindings| bindings.rx == Some(rx));
                set.worker.rx_contexts[rx].discard_receives(resources);
            }
            let waited = waited.get_or_insert(Stopwatch::start(POLLING_STEP, now)).read(now);
            let is_filling =
                contexts::close_rx(&mut set[id].state, index as u8, waited >= TRANSFER_GRACE);
            is_filling.then(|| polling_pause(waited))
        });
    }

    fn close_shared_rx(&self, rx: RxId) {
        let Engine { set, triggers, .. } = &mut self.worker.lock().endpoints;
        triggers.forget(|bindings| bindings.rx == Some(rx));
        set.worker.rx_contexts.remove(rx);
    }
}

/// Binds one of an endpoint's own receive contexts, and returns it.
fn bind_rx(
    set: &mut EndpointSet,
    endpoint: EndpointId,
    index: usize,
    pending: &PendingBindings,
) -> RxId {
    let bindings = &mut set[endpoint].state.rx;
    let own = RxBinding::own(bindings.contexts()[index].rx, pending.recv);
    bindings.bind_context(index, RxBinding { counters: pending.remote, ..own });
    set.worker.rx_contexts[own.rx].bind_reporter(pending.recv);
    own.rx
}

impl Drop for Setup {
    fn drop(&mut self) {
        match (&self.role, self.enabled().and_then(|_| self.endpoint().ok())) {
            (&Role::Endpoint { endpoint, .. }, _) => self.close_endpoint(endpoint),
            (&Role::Tx(_, tx), Some(endpoint)) => self.close_tx(endpoint, tx),
            (&Role::Rx(_, index), Some(endpoint)) => self.close_rx(endpoint, index),
            (&Role::SharedRx(rx), _) => self.close_shared_rx(rx),
            (Role::Tx(..) | Role::Rx(..) | Role::SharedTx, _) => {}
        }
    }
}
