//! The life of an endpoint or context: opening, binding, enabling and closing.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use weft_api::{
    Bind, Caps, EndpointType, Errno, Info, QueueAttr, Resource, Result, RxAttr, SHARED_CONTEXT,
    Token, downcast, stack,
};
use weft_domain::{Events, State};

use super::bindings::PendingBindings;
use super::domain::DomainHandle;
use super::endpoint::EndpointHandle;
use super::family::Family;
use super::instance::Instance;
use super::latest::Latest;
use super::poster::Poster;
use super::{Retained, Worker, locked};
use crate::completion::{
    Bindings, CompletionRules, EndpointId, NO_ENDPOINT, Reporter, RxBinding, RxId, TxId,
};
use crate::endpoint::{Endpoint, Polled};
use crate::engine::Engine;
use crate::limits::CONTEXTS;
use crate::message::RxContext;

pub struct Setup {
    /// Set, with `pending` locked, when it is enabled, or for some contexts at their first use.
    /// Each counter that is bound later brings a new one.
    poster: Latest<Poster>,
    /// Before what is retained, since its endpoints name that until they have closed.
    role: Role,
    caps: Caps,
    pending: Mutex<PendingBindings>,
    retained: Retained,
    worker: Worker,
    domain: Arc<DomainHandle>,
}

enum Role {
    Endpoint {
        family: Family,
        info: Box<Info>,
        token: Token,
        /// For a scalable endpoint, how many transmit and receive contexts it has.
        contexts: Option<[usize; 2]>,
    },
    /// The contexts of a scalable endpoint, each with its index.
    Tx(Arc<EndpointHandle>, usize),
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
        let family = Family::open(&domain, &info, counts[1])?;
        if scalable && info.caps.contains(Caps::RMA_EVENT) {
            family.receivers().iter().for_each(|it| it.with(|it| it.state.rx.expect_counters()));
        }
        // The request now belongs to the transport.
        info.handle = None;
        let (caps, worker) = (info.caps, family.head().worker.clone());
        let role = Role::Endpoint { family, info, token, contexts: scalable.then_some(counts) };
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
        let Role::Endpoint { contexts: Some(counts), family, .. } = &parent.setup.role else {
            return Err(Errno::ENOSYS.because("only a scalable endpoint has contexts"));
        };
        let count = counts[usize::from(receives)];
        if index >= count {
            let fault = format!("context {index} is not among the endpoint's {count}");
            return Err(Errno::EINVAL.because(fault));
        }
        let (domain, caps) = (parent.setup.domain.clone(), parent.setup.caps);
        let (worker, role) = match receives {
            true => (family.receivers()[index].worker.clone(), Role::Rx(parent, index)),
            false => (domain.core.worker(|_| ())?.0, Role::Tx(parent, index)),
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

    /// The same, but a shared receive context is enabled by its first use. Only then, too, does a
    /// transmit context choose its member, when it is known which are bound to its queue.
    #[inline(always)]
    pub fn poster(&self) -> Result<&Poster> {
        self.poster.get().map_or_else(|| self.enable_on_first_use(), Ok)
    }

    #[cold]
    #[inline(never)]
    fn enable_on_first_use(&self) -> Result<&Poster> {
        let pending = &mut *locked(&self.pending);
        match &self.role {
            _ if self.poster.get().is_some() => {}
            Role::SharedRx(_) => self.enable_with(pending)?,
            Role::Tx(parent, index) if pending.is_enabled && parent.setup.enabled().is_some() => {
                let info = parent.setup.info().expect("it is an endpoint");
                let (family, own) = (self.family()?, (*index, &self.worker));
                let member = stack::switched(|| family.sender_for((&self.domain, info), own))?;
                static OPENED: AtomicU32 = AtomicU32::new(0);
                let tx = TxId(OPENED.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1);
                self.start_posting(pending, (member.id, tx), None);
            }
            _ => {}
        }
        self.poster.get().ok_or_else(|| Errno::EOPBADSTATE.because("the endpoint is not enabled"))
    }

    /// That of the endpoint that it is, or is a context of.
    pub fn family(&self) -> Result<&Family> {
        match &self.role {
            Role::Endpoint { family, .. } => Ok(family),
            Role::Tx(parent, _) | Role::Rx(parent, _) => parent.setup.family(),
            Role::SharedTx | Role::SharedRx(_) => {
                Err(Errno::EINVAL.because("a shared context is not an endpoint"))
            }
        }
    }

    /// That family's head.
    pub fn endpoint(&self) -> Result<EndpointId> {
        Ok(self.family()?.head().id)
    }

    pub fn with_endpoint<T>(&self, act: impl FnOnce(&mut Endpoint) -> T) -> Result<T> {
        Ok(self.family()?.head().with(act))
    }

    /// Acts on each receive context that its options apply to, and gives the last result.
    pub fn with_rx<T>(&self, mut act: impl FnMut(&mut RxContext) -> T) -> Option<T> {
        match self.role {
            Role::SharedRx(rx) => {
                Some(act(&mut self.worker.lock().endpoints.set.worker.rx_contexts[rx]))
            }
            Role::Rx(_, index) => Some(self.family().ok()?.receivers()[index].with_rx(act)),
            _ => self
                .family()
                .ok()?
                .receivers()
                .iter()
                .rev()
                .fold(None, |_, it| Some(it.with_rx(&mut act))),
        }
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
        let is_shared = matches!(self.role, Role::SharedRx(_));
        if pending.is_enabled && (is_shared || !matches!(resource, Resource::Counter(_))) {
            return Err(Errno::EOPBADSTATE.because("the endpoint is already enabled"));
        }
        match resource {
            Resource::AddressVector(vector) => {
                let vector = self.domain.core.own_address_vector(vector)?;
                if pending.table.is_some() {
                    return Err(Errno::EINVAL.because("the endpoint already has an address vector"));
                }
                pending.table = Some(match &self.role {
                    // Contexts may be enabled, and post receives, before their endpoint is.
                    Role::Endpoint { family, .. } => family.bind_addresses(&vector),
                    _ => self.worker.bind_addresses(&vector),
                });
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
                self.start_counting(pending);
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

    /// Has the operations from now on report to a counter that was bound after enabling, as
    /// Sandia OpenSHMEM does it.
    fn start_counting(&self, pending: &PendingBindings) {
        let Some(&Bindings { endpoint, send, rx, .. }) = self.enabled().map(Poster::bindings)
        else {
            return;
        };
        self.start_posting(pending, (endpoint, send.tx), rx);
        if let (Some(_), Ok(family)) = (rx, self.family()) {
            let index = if let Role::Rx(_, index) = self.role { index } else { 0 };
            family.receivers()[index].bind_rx_counters(pending);
        }
    }

    pub fn enable(&self) -> Result<()> {
        self.enable_with(&mut locked(&self.pending))
    }

    fn enable_with(&self, pending: &mut PendingBindings) -> Result<()> {
        if pending.is_enabled {
            return Ok(());
        }
        let nowhere = (NO_ENDPOINT, TxId::default());
        match &self.role {
            Role::Endpoint { family, info, token, contexts } => {
                let rx = self.enable_endpoint(family, info, *token, pending, contexts.is_some())?;
                match contexts {
                    Some(_) => self.start_posting(pending, nowhere, None),
                    None => self.start_posting(pending, (family.head().id, nowhere.1), Some(rx)),
                }
            }
            Role::Tx(..) => {}
            Role::Rx(_, index) => {
                let rx = self.family()?.receivers()[*index].bind_rx(pending);
                self.start_posting(pending, nowhere, Some(rx));
            }
            Role::SharedTx => self.start_posting(pending, nowhere, None),
            Role::SharedRx(rx) => {
                if pending.recv.queue.is_some() {
                    self.with_rx(|context| context.bind_reporter(pending.recv));
                }
                self.start_posting(pending, nowhere, Some(*rx));
            }
        }
        pending.is_enabled = true;
        Ok(())
    }

    fn start_posting(
        &self,
        pending: &PendingBindings,
        (endpoint, tx): (EndpointId, TxId),
        rx: Option<RxId>,
    ) {
        let directed = [Caps::DIRECTED_RECV, Caps::DIRECTED_RECV | Caps::TAGGED_DIRECTED_RECV]
            .map(|caps| self.caps.intersects(caps));
        let [send, read, write] =
            [pending.send, pending.read, pending.write].map(|reporter| Reporter { tx, ..reporter });
        let rules = CompletionRules::Endpoint;
        let bindings = Bindings { endpoint, rx, send, read, write, rules, directed, context: 0 };
        if let Some(endpoint) = self.worker.lock().endpoints.set.get_mut(endpoint) {
            endpoint.state.tx.add(send);
        }
        self.poster.set(Poster::new(bindings, self.worker.clone(), &self.domain));
    }

    /// Returns the head's receive context.
    fn enable_endpoint(
        &self,
        family: &Family,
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

        if scalable {
            family.enable_later_members(&self.domain)?;
        } else if shared.is_none() {
            family.head().bind_rx(pending);
        }

        let endpoint = family.head().id;
        let State { endpoints: Engine { set, .. }, resources, .. } = &mut *self.worker.lock();
        set.enable(resources, endpoint)?;
        set[endpoint].state.bind_events(pending.events.clone().map(|queue| (queue, token)));
        if let Some((rx, reporter)) = shared {
            set.worker.rx_contexts.remove(set[endpoint].state.rx.own().rx);
            let binding = RxBinding { rx, shared: true, reporter, counters: pending.remote };
            set[endpoint].state.rx.bind_own(binding);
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
        Ok(set[endpoint].state.rx.own().rx)
    }

    /// Joins a shared receive context. Returns that, and where this endpoint's messages are reported.
    fn share_with(&self, shared: &Self, pending: &PendingBindings) -> Result<(RxId, Reporter)> {
        let id = shared.poster()?.bindings().rx.ok_or(Errno::EINVAL)?;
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

    fn close_shared_rx(&self, rx: RxId) {
        let Some(mut state) = self.worker.lock_to_close() else { return };
        let Engine { set, triggers, .. } = &mut state.endpoints;
        triggers.forget(|bindings| bindings.rx == Some(rx));
        set.worker.rx_contexts.remove(rx);
    }
}

impl Drop for Setup {
    fn drop(&mut self) {
        let bindings = self.enabled().map(Poster::bindings);
        match (&self.role, bindings, self.family()) {
            (Role::Tx(..), Some(bindings), _) => {
                Instance { worker: self.worker.clone(), id: bindings.endpoint }
                    .close_tx(bindings.send.tx);
            }
            (&Role::Rx(_, index), Some(_), Ok(family)) => family.receivers()[index].close_rx(),
            (&Role::SharedRx(rx), ..) => self.close_shared_rx(rx),
            _ => {}
        }
    }
}
