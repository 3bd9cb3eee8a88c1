//! Opening, binding, enabling and closing endpoints and their contexts.

use std::sync::{Arc, Mutex, OnceLock};

use rustix::rand::{GetRandomFlags, getrandom};
use weft_api::{
    Bind, Caps, Endpoint, EndpointType, Errno, Info, QueueAttr, Resource, Result, RxAttr,
    SHARED_CONTEXT, Token, downcast,
};
use weft_domain::Events;

use super::bindings::Bindings;
use super::domain::DomainHandle;
use super::endpoint::{EndpointHandle, Role};
use super::inject::Injector;
use super::{Retained, locked};
use crate::engine::{Engine, NO_PORT, View};
use crate::inbox::{Inbox, InboxId};
use crate::limits::CONTEXTS;
use crate::port::{EventTarget, Port, PortId, Receiver, Station};
use crate::report::{Owner, Reporter};

impl DomainHandle {
    pub fn own_endpoint(&self, endpoint: Arc<dyn Endpoint>) -> Result<Arc<EndpointHandle>> {
        let endpoint = downcast::<EndpointHandle>(endpoint)?;
        if !Arc::ptr_eq(&endpoint.core, &self.core) {
            return Err(Errno::EINVAL.because("the endpoint belongs to another domain"));
        }
        Ok(endpoint)
    }
}

impl EndpointHandle {
    fn new(domain: Arc<DomainHandle>, role: Role, caps: Caps) -> Arc<Self> {
        let core = domain.core.clone();
        Arc::new(Self {
            view: OnceLock::new(),
            injector: OnceLock::new(),
            core,
            devices: domain.devices.clone(),
            role,
            caps,
            bindings: Mutex::default(),
            retained: Retained::default(),
            domain,
        })
    }

    pub fn open(
        domain: Arc<DomainHandle>,
        info: &Info,
        token: Token,
        scalable: bool,
    ) -> Result<Arc<Self>> {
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
        let mut life = [0; 8];
        getrandom(&mut life, GetRandomFlags::empty())?;
        let transport = domain.network.open(&info)?;
        // The request now belongs to the transport.
        info.handle = None;
        let caps = info.caps;
        let port = {
            let Engine { ports, common, .. } = &mut domain.core.lock().endpoints;
            let receiver = |_| Receiver {
                inbox: common.inboxes.insert(Inbox::new()),
                shared: false,
                reporter: Reporter::default(),
                counters: Default::default(),
            };
            let mut station = Station {
                peer_to_peer: domain.devices.is_some() && weft_hmem::peer_to_peer_allowed(),
                id: ports.vacant_key(),
                caps,
                connected: info.endpoint.kind == EndpointType::MSG,
                receivers: (0..counts[1]).map(receiver).collect(),
                ..Station::default()
            };
            station.directory.turn.life = u64::from_ne_bytes(life);
            ports.insert(Port { transport, station })
        };
        Ok(Self::new(
            domain,
            Role::Endpoint { port, info, token, contexts: scalable.then_some(counts) },
            caps,
        ))
    }

    pub fn shared_tx(domain: Arc<DomainHandle>) -> Arc<Self> {
        Self::new(domain, Role::SharedTx, Caps::empty())
    }

    pub fn shared_rx(domain: Arc<DomainHandle>, attr: &RxAttr) -> Arc<Self> {
        let inbox = domain.core.lock().endpoints.common.inboxes.insert(Inbox::new());
        let caps = if attr.caps.is_empty() { domain.info.caps } else { attr.caps };
        Self::new(domain, Role::SharedRx(inbox), caps)
    }

    pub fn context(self: Arc<Self>, index: usize, receives: bool) -> Result<Arc<dyn Endpoint>> {
        let Role::Endpoint { contexts: Some(counts), .. } = self.role else {
            return Err(Errno::ENOSYS.because("only a scalable endpoint has contexts"));
        };
        let count = counts[usize::from(receives)];
        if index >= count {
            return Err(Errno::EINVAL
                .because(format!("context {index} is not among the endpoint's {count}")));
        }
        let (domain, caps) = (self.domain.clone(), self.caps);
        Ok(Self::new(domain, if receives { Role::Rx(self, index) } else { Role::Tx(self) }, caps))
    }

    pub fn port(&self) -> Result<PortId> {
        match &self.role {
            Role::Endpoint { port, .. } => Ok(*port),
            Role::Tx(parent) | Role::Rx(parent, _) => parent.port(),
            Role::SharedTx | Role::SharedRx(_) => {
                Err(Errno::EINVAL.because("a shared context is not an endpoint"))
            }
        }
    }

    /// The inbox that its options apply to.
    pub fn inbox(&self, engine: &Engine) -> Option<InboxId> {
        let index = match self.role {
            Role::SharedRx(inbox) => return Some(inbox),
            Role::Rx(_, index) => index,
            _ => 0,
        };
        Some(engine.ports[self.port().ok()?].station.receivers[index].inbox)
    }

    /// Keeps an object for as long as an operation posted here may name it.
    pub fn retain(&self, object: Arc<dyn std::any::Any + Send + Sync>) {
        match &self.role {
            Role::Tx(parent) | Role::Rx(parent, _) => parent.retain(object),
            _ => self.retained.keep(object),
        }
    }

    pub fn attach(&self, resource: Resource, flags: Bind) -> Result<()> {
        let bindings = &mut *locked(&self.bindings);
        if self.view.get().is_some() {
            return Err(Errno::EOPBADSTATE.because("the endpoint is already enabled"));
        }
        match resource {
            Resource::AddressVector(vector) => {
                let vector = self.core.own_address_vector(vector)?;
                if bindings.table.is_some() {
                    return Err(Errno::EINVAL.because("the endpoint already has an address vector"));
                }
                bindings.table = Some(vector.id());
                if let Role::Endpoint { port, .. } = self.role {
                    // Contexts may be enabled, and post receives, before their endpoint is.
                    let Engine { ports, common, .. } = &mut self.core.lock().endpoints;
                    let station = &mut ports[port].station;
                    station.table = bindings.table.filter(|_| !station.connected);
                    station
                        .receivers
                        .iter()
                        .for_each(|receiver| common.inboxes[receiver.inbox].table = station.table);
                }
                self.retain(vector);
            }
            Resource::CompletionQueue(queue) => {
                let queue = self.core.own_queue(queue)?;
                bindings.bind_queue(queue.id(), flags)?;
                self.retain(queue);
            }
            Resource::Counter(counter) => {
                let counter = self.core.own_counter(counter)?;
                bindings.bind_counter(counter.id(), flags)?;
                self.retain(counter);
            }
            Resource::EventQueue(queue) => bindings.events = Some(downcast::<Events>(queue)?),
            Resource::Endpoint(context) => {
                let context = self.domain.own_endpoint(context)?;
                match (&self.role, &context.role) {
                    // Every endpoint can transmit by itself, so sharing changes nothing.
                    (Role::Endpoint { .. }, Role::SharedTx) => {}
                    (Role::Endpoint { contexts: None, .. }, Role::SharedRx(_)) => {
                        bindings.shared_rx = Some(context)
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

    pub fn activate(&self) -> Result<&View> {
        let bindings = &*locked(&self.bindings);
        if let Some(view) = self.view.get() {
            return Ok(view);
        }
        let (port, inbox) = match &self.role {
            Role::Endpoint { port, info, token, contexts } => {
                let inbox =
                    self.activate_endpoint(*port, info, *token, bindings, contexts.is_some())?;
                if contexts.is_some() { (NO_PORT, None) } else { (*port, Some(inbox)) }
            }
            Role::Tx(parent) => (parent.port()?, None),
            Role::Rx(parent, index) => (
                NO_PORT,
                Some(connect_receiver(
                    &mut self.core.lock().endpoints,
                    parent.port()?,
                    *index,
                    bindings,
                )),
            ),
            Role::SharedTx => (NO_PORT, None),
            Role::SharedRx(inbox) => {
                let shared = &mut self.core.lock().endpoints.common.inboxes[*inbox];
                if bindings.recv.queue.is_some() {
                    shared.reporter = bindings.recv;
                }
                (NO_PORT, Some(*inbox))
            }
        };
        let directed = [Caps::DIRECTED_RECV, Caps::DIRECTED_RECV | Caps::TAGGED_DIRECTED_RECV]
            .map(|caps| self.caps.intersects(caps));
        let Bindings { send, read, write, .. } = *bindings;
        let view = self.view.get_or_init(|| View {
            port,
            inbox,
            send,
            read,
            write,
            owner: Owner::Endpoint,
            directed,
            context: None,
        });
        self.injector.get_or_init(|| {
            // Without FI_MR_HMEM, an injected payload may be on a device too.
            let assumes_host = self.devices.as_ref().is_none_or(|devices| devices.described);
            // A context's endpoint may yet take another address, and with it another transport.
            let is_settled = matches!(self.role, Role::Endpoint { .. });
            let ports = &self.core.lock().endpoints.ports;
            let transport = ports.get(port).filter(|_| is_settled).map(|port| &*port.transport);
            Injector::choose(view, transport, self.domain.shortcut, assumes_host)
        });
        Ok(view)
    }

    fn activate_endpoint(
        &self,
        port: PortId,
        info: &Info,
        token: Token,
        bindings: &Bindings,
        scalable: bool,
    ) -> Result<InboxId> {
        let connected = info.endpoint.kind == EndpointType::MSG;
        if !connected && bindings.table.is_none() {
            return Err(Errno::ENOAV.because("the endpoint has no address vector"));
        }
        if connected && bindings.events.is_none() {
            return Err(Errno::ENOEQ.because("a connected endpoint needs an event queue"));
        }
        if !scalable && !bindings.reports_anything() {
            return Err(
                Errno::ENOCQ.because("the endpoint has neither a completion queue nor a counter")
            );
        }
        if info.endpoint.rx_ctx_cnt == SHARED_CONTEXT && bindings.shared_rx.is_none() {
            return Err(Errno::EINVAL
                .because("the endpoint was opened for a shared receive context, and has none"));
        }
        let mut collective_queue = None;
        if self.caps.contains(Caps::COLLECTIVE) && !connected {
            let queue = self.core.own_queue(self.core.completion_queue(&QueueAttr::default())?)?;
            collective_queue = Some(queue.id());
            self.retain(queue);
        }
        let shared = bindings
            .shared_rx
            .as_ref()
            .map(|shared| self.share_with(shared, bindings))
            .transpose()?;
        if let Some(events) =
            bindings.events.as_ref().filter(|_| connected || collective_queue.is_some())
        {
            self.core.feed(events);
        }

        let state = &mut *self.core.lock();
        let engine = &mut state.endpoints;
        engine.enable_port(&mut state.resources, port)?;
        let station = &mut engine.ports[port].station;
        station.events = bindings.events.clone().map(|queue| EventTarget { queue, token });
        if let Some((inbox, reporter)) = shared {
            engine.common.inboxes.remove(station.receivers[0].inbox);
            station.receivers[0] =
                Receiver { inbox, shared: true, reporter, counters: bindings.remote };
        } else if !scalable {
            connect_receiver(engine, port, 0, bindings);
        }
        if let Some(queue) = collective_queue {
            engine.prepare_collectives(port, queue);
        }
        Ok(engine.ports[port].station.receivers[0].inbox)
    }

    /// Joins a shared receive context. Returns its inbox, and where this endpoint's messages go.
    fn share_with(&self, shared: &Self, bindings: &Bindings) -> Result<(InboxId, Reporter)> {
        let id = shared.activate()?.inbox.ok_or(Errno::EINVAL)?;
        let (reporter, borrows) = {
            let inbox = &mut self.core.lock().endpoints.common.inboxes[id];
            if inbox.table.zip(bindings.table).is_some_and(|(theirs, ours)| theirs != ours) {
                return Err(Errno::EINVAL.because(
                    "endpoints that share a receive context must share their address vector",
                ));
            }
            let borrows =
                inbox.reporter.queue.is_none() || inbox.table.is_none() && bindings.table.is_some();
            inbox.table = inbox.table.or(bindings.table);
            if inbox.reporter.queue.is_none() {
                inbox.reporter = bindings.recv;
            }
            (if bindings.recv.queue.is_some() { bindings.recv } else { inbox.reporter }, borrows)
        };
        if borrows {
            // The context now names our queue or address vector, and may outlive us.
            locked(&self.retained.0).iter().for_each(|object| shared.retain(object.clone()));
        }
        Ok((id, reporter))
    }

    pub fn set_source_address(&self, address: &[u8]) -> Result<()> {
        let Role::Endpoint { port, info, .. } = &self.role else {
            return Err(Errno::EINVAL.because("a context has its endpoint's address"));
        };
        let _bindings = locked(&self.bindings);
        if self.view.get().is_some() {
            return Err(Errno::EOPBADSTATE.because("the endpoint is already enabled"));
        }
        if *self.address()? == *address {
            return Ok(());
        }
        let mut info = info.clone();
        info.src_addr = Some(address.into());
        let mut transport = self.domain.network.open(&info)?;
        std::mem::swap(&mut self.core.lock().endpoints.ports[*port].transport, &mut transport);
        Ok(())
    }
}

fn connect_receiver(
    engine: &mut Engine,
    port: PortId,
    index: usize,
    bindings: &Bindings,
) -> InboxId {
    let receiver = &mut engine.ports[port].station.receivers[index];
    (receiver.reporter, receiver.counters) = (bindings.recv, bindings.remote);
    engine.common.inboxes[receiver.inbox].reporter = bindings.recv;
    receiver.inbox
}

/// Drops an inbox's posted receives without a report.
fn discard_receives(state: &mut weft_domain::State<Engine>, inbox: InboxId) {
    let inbox = &mut state.endpoints.common.inboxes[inbox];
    inbox.reporter = Reporter::default();
    inbox.fail_receives(&mut state.resources, &Errno::ECANCELED.into(), |_| true);
}

impl Drop for EndpointHandle {
    fn drop(&mut self) {
        match self.role {
            Role::Endpoint { port, .. } => {
                let mut state = self.core.lock();
                let station = &mut state.endpoints.ports[port].station;
                station.events = None;
                let own: Vec<_> = station
                    .receivers
                    .iter()
                    .filter(|receiver| !receiver.shared)
                    .map(|receiver| receiver.inbox)
                    .collect();
                own.into_iter().for_each(|inbox| discard_receives(&mut state, inbox));
                state.endpoints.agenda.forget(|view| view.port == port);
                drop(state);
                if !self.core.linger(|state| state.endpoints.ports[port].drained()) {
                    tracing::info!("an endpoint closes with output that its peer has not taken");
                }
                let state = &mut *self.core.lock();
                state.endpoints.remove_port(&mut state.resources, port);
            }
            Role::Rx(..) => {
                if let Some(&View { inbox: Some(inbox), .. }) = self.view.get() {
                    let state = &mut *self.core.lock();
                    discard_receives(state, inbox);
                    state.endpoints.agenda.forget(|view| view.inbox == Some(inbox));
                }
            }
            Role::SharedRx(inbox) => {
                let engine = &mut self.core.lock().endpoints;
                engine.agenda.forget(|view| view.inbox == Some(inbox));
                engine.common.inboxes.remove(inbox);
            }
            Role::Tx(_) | Role::SharedTx => {}
        }
    }
}
