//! The application's calls on an endpoint or a context.

use std::sync::{Arc, Mutex, OnceLock};

use weft_api::{
    Address, Atomic, AtomicClass, AtomicOp, Bind, Buffers, Caps, Collective, Context, Endpoint,
    EndpointOption, Errno, Flags, Group, Info, Message, PeerId, Resource, Result, Rma, RxAttr,
    Token, TxAttr,
};
use weft_domain::{Resources, State};

use super::bindings::Bindings;
use super::domain::DomainHandle;
use super::inject::Injector;
use super::{Core, Retained, locked};
use crate::device::Devices;
use crate::engine::{Engine, View};
use crate::express::UNUSUAL;
use crate::inbox::InboxId;
use crate::limits::{ATOMIC, INJECT, MESSAGE, POSTED};
use crate::memory::{Buffer, Run};
use crate::offer::QUEUE_SIZE;
use crate::port::{Port, PortId};
use crate::transmit::AtomicBuffers;
use crate::{LinkId, Transport};

pub struct EndpointHandle {
    /// Set when it is enabled.
    pub view: OnceLock<View>,
    /// Set after that.
    pub injector: OnceLock<Injector>,
    pub core: Arc<Core>,
    /// The domain's.
    pub devices: Option<Arc<Devices>>,
    pub role: Role,
    pub caps: Caps,
    pub bindings: Mutex<Bindings>,
    pub(super) retained: Retained,
    pub domain: Arc<DomainHandle>,
}

pub enum Role {
    Endpoint {
        port: PortId,
        info: Box<Info>,
        token: Token,
        /// For a scalable endpoint, how many transmit and receive contexts it has.
        contexts: Option<[usize; 2]>,
    },
    /// A transmit context. Its operations belong to the scalable endpoint, and end with that.
    Tx(Arc<EndpointHandle>),
    Rx(Arc<EndpointHandle>, usize),
    SharedTx,
    SharedRx(InboxId),
}

impl EndpointHandle {
    #[inline(always)]
    pub fn view(&self) -> Result<&View> {
        match self.view.get() {
            Some(view) => Ok(view),
            None => self.view_on_first_use(),
        }
    }

    #[inline(always)]
    fn devices(&self) -> Option<&Devices> {
        self.devices.as_deref()
    }

    #[cold]
    fn view_on_first_use(&self) -> Result<&View> {
        match self.role {
            Role::SharedRx(_) => self.activate(),
            _ => Err(Errno::EOPBADSTATE.because("the endpoint is not enabled")),
        }
    }

    #[inline(always)]
    fn post(&self, post: impl Fn(&mut Engine, &mut Resources, &View) -> Result<()>) -> Result<()> {
        let view = self.view()?;
        self.post_locked(&mut self.core.lock(), view, post)
    }

    #[inline(always)]
    pub fn post_locked(
        &self,
        state: &mut State<Engine>,
        view: &View,
        post: impl Fn(&mut Engine, &mut Resources, &View) -> Result<()>,
    ) -> Result<()> {
        loop {
            match post(&mut state.endpoints, &mut state.resources, view) {
                Err(error) if error.errno() == Errno::EINVAL && self.learn_addresses(state) => {}
                outcome => return outcome,
            }
        }
    }

    /// The memory of a receive that can wait in line.
    ///
    /// # Safety
    /// As for posting the receive.
    #[inline(always)]
    unsafe fn plain_room(&self, message: &Message<'_>) -> Option<Run> {
        // SAFETY: the caller's promise.
        unsafe { self.host_run(&message.buffers) }.filter(|_| !message.flags.intersects(UNUSUAL))
    }

    /// The buffers, if they are plainly one range of host memory.
    ///
    /// # Safety
    /// As for [`Run::new`].
    #[inline(always)]
    unsafe fn host_run(&self, buffers: &Buffers<'_>) -> Option<Run> {
        let &[only] = buffers.segments else { return None };
        let descriptor = || buffers.descriptors.first().copied().unwrap_or_default();
        // SAFETY: the caller's promise.
        self.devices()
            .is_none_or(|devices| devices.means_host(descriptor()))
            .then(|| unsafe { Run::new(only) })
    }

    /// # Safety
    /// As for posting the receive.
    #[cold]
    #[inline(never)]
    unsafe fn recv_slowly(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let buffer = unsafe { Buffer::new(&message.buffers, self.devices()) }?;
        // SAFETY: as above.
        let room = unsafe { self.plain_room(message) };
        self.post(|engine, resources, view| {
            if let Some(room) = room {
                engine.widen_line(view, message.flags);
                let tagged = message.flags.contains(Flags::TAGGED);
                if engine.line_up(resources, view, message, (room, tagged), true) {
                    return Ok(());
                }
            }
            engine.receive(resources, view, message, buffer)
        })
    }

    /// # Safety
    /// As for posting the read or write.
    #[inline(always)]
    unsafe fn access(&self, rma: &Rma<'_>, writes: bool) -> Result<()> {
        let view = self.view()?;
        // SAFETY: the caller's promise; the engine copies an injected payload before returning.
        let Some(local) = (unsafe { self.host_run(&rma.buffers) }) else {
            // SAFETY: as above.
            let local = unsafe { Buffer::new(&rma.buffers, self.devices()) }?;
            return self.access_slowly(&mut self.core.lock(), view, rma, (&local, 0), writes);
        };
        let state = &mut *self.core.lock();
        (state.endpoints.access_at_once(&mut state.resources, view, rma, (local, writes))).or_else(
            |written| self.access_slowly(state, view, rma, (&local.into(), written), writes),
        )
    }

    #[inline(never)]
    fn access_slowly(
        &self,
        state: &mut State<Engine>,
        view: &View,
        rma: &Rma<'_>,
        local: (&Buffer, usize),
        writes: bool,
    ) -> Result<()> {
        self.post_locked(state, view, |engine, resources, view| match writes {
            true => engine.write(resources, view, rma, local),
            false => engine.read(resources, view, rma, local),
        })
    }

    /// Another process may have inserted the peer into a shared address vector.
    #[cold]
    fn learn_addresses(&self, state: &mut State<Engine>) -> bool {
        let table = self
            .inbox(&state.endpoints)
            .and_then(|inbox| state.endpoints.common.inboxes[inbox].table);
        table.is_some_and(|table| state.refresh_addresses(table) == Ok(true))
    }

    /// Starts a connected endpoint's one link.
    fn open_link(
        &self,
        peer: &[u8],
        data: &[u8],
        open: impl FnOnce(&mut dyn Transport, &[u8]) -> Result<LinkId>,
    ) -> Result<()> {
        let id = self.port()?;
        if !self.core.lock().endpoints.ports[id].station.connected {
            return Err(Errno::EOPNOTSUPP.because("only an FI_EP_MSG endpoint has a connection"));
        }
        self.activate()?;
        let state = &mut *self.core.lock();
        state.endpoints.unpark(&mut state.resources, id);
        let Port { transport, station } = &mut state.endpoints.ports[id];
        if station.directory.used {
            return Err(Errno::EISCONN.because("the endpoint has had its connection"));
        }
        // The manual has excess data cut off, not refused.
        let data = &data[..data.len().min(transport.connection_data_limit())];
        station.add_only_link(open(&mut **transport, data)?, peer);
        state.resources.request_upkeep();
        Ok(())
    }

    fn with_port<T>(&self, read: impl FnOnce(&Port) -> T) -> Result<T> {
        let id = self.port()?;
        Ok(read(&self.core.lock().endpoints.ports[id]))
    }
}

impl Endpoint for EndpointHandle {
    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        self.attach(resource, flags)
    }

    fn enable(&self) -> Result<()> {
        self.activate().map(drop)
    }

    fn address(&self) -> Result<Address> {
        self.with_port(|port| port.transport.address())
    }

    fn set_address(&self, address: &[u8]) -> Result<()> {
        self.set_source_address(address)
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        match option {
            EndpointOption::MIN_MULTI_RECV => {
                let engine = &self.core.lock().endpoints;
                Ok(engine.common.inboxes[self.inbox(engine).ok_or(Errno::ENOPROTOOPT)?]
                    .min_multi_recv)
            }
            EndpointOption::CM_DATA_SIZE => {
                self.with_port(|port| port.transport.connection_data_limit())
            }
            EndpointOption::TX_SIZE | EndpointOption::RX_SIZE => Ok(QUEUE_SIZE),
            EndpointOption::FI_HMEM_P2P => self.peer_to_peer(),
            _ => size_limit(option).map_or_else(
                || {
                    self.with_port(|port| port.transport.option(option))
                        .unwrap_or(Err(Errno::ENOPROTOOPT.into()))
                },
                Ok,
            ),
        }
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<()> {
        match (option, size_limit(option)) {
            (EndpointOption::MIN_MULTI_RECV, _) => {
                let engine = &mut self.core.lock().endpoints;
                let inbox = self.inbox(engine).ok_or(Errno::ENOPROTOOPT)?;
                engine.common.inboxes[inbox].min_multi_recv = value;
                Ok(())
            }
            (EndpointOption::FI_HMEM_P2P, _) => self.set_peer_to_peer(value),
            (EndpointOption::CUDA_API_PERMITTED, _) => self.permit_cuda(value != 0),
            // A lower limit is the application's promise, which we need not hold it to.
            (_, Some(limit)) if value <= limit => Ok(()),
            (_, Some(limit)) => Err(Errno::EINVAL.because(format!("{option} is at most {limit}"))),
            _ => {
                let port = self.port().map_err(|_| Errno::ENOPROTOOPT)?;
                self.core.lock().endpoints.ports[port].transport.set_option(option, value)
            }
        }
    }

    fn cancel(&self, context: Context) -> Result<()> {
        let view = self.view()?;
        let State { endpoints: engine, resources, .. } = &mut *self.core.lock();
        let mut found =
            view.inbox.is_some_and(|inbox| engine.cancel_receive(resources, inbox, context))
                || engine.cancel_triggered(resources, view, context);
        // Injects have no context, and are not the application's to cancel.
        if let (false, 1.., Some(port)) = (found, context.0, engine.ports.get_mut(view.port)) {
            found = port.split(&mut engine.common, resources).0.cancel_request(context);
            engine.settle(resources, view.port);
        }
        if found { Ok(()) } else { Err(Errno::ENOENT.into()) }
    }

    fn room(&self) -> Result<(usize, usize)> {
        let view = self.view()?;
        let engine = &self.core.lock().endpoints;
        let requests = engine.ports.get(view.port).map(|port| port.station.links.most_requests());
        let receives = view.inbox.map(|inbox| engine.common.inboxes[inbox].receive_count());
        let left =
            |limit: usize, used: Option<usize>| used.map_or(0, |used| limit.saturating_sub(used));
        Ok((left(crate::limits::UNANSWERED, requests), left(POSTED, receives).min(QUEUE_SIZE)))
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise; the engine copies an injected payload before returning.
        let payload = unsafe { Buffer::new(&message.buffers, self.devices()) }?;
        self.post(|engine, resources, view| engine.send(resources, view, message, &payload))
    }

    fn inject(
        &self,
        payload: &[u8],
        peer: PeerId,
        tag: u64,
        data: u64,
        flags: Flags,
    ) -> Result<()> {
        self.inject_somehow(payload, peer, tag, data, flags)
    }

    unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        if let Some(view) = self.view.get()
            // SAFETY: the caller's promise.
            && let Some(room) = unsafe { self.plain_room(message) }
            && let Some(mut state) = self.core.lock_if_biased()
            && let State { endpoints: engine, resources, .. } = &mut *state
            // The arms are compiled apart, and each is then far shorter.
            && match message.flags.contains(Flags::TAGGED) {
                true => engine.line_up(resources, view, message, (room, true), false),
                false => engine.line_up(resources, view, message, (room, false), false),
            }
        {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.recv_slowly(message) }
    }

    unsafe fn read(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.access(rma, false) }
    }

    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.access(rma, true) }
    }

    unsafe fn atomic(&self, atomic: &Atomic<'_>) -> Result<()> {
        let used = [
            (atomic.op != AtomicOp::READ, atomic.rma.buffers),
            (atomic.class == AtomicClass::Compare, atomic.compare),
            (atomic.class != AtomicClass::Base, atomic.result),
        ];
        // SAFETY: the caller's promise covers the buffers that the operation uses.
        let [operand, compare, result] = used.map(|(used, buffers)| unsafe {
            Buffer::new(&if used { buffers } else { Buffers::default() }, self.devices())
        });
        let buffers = AtomicBuffers { operand: operand?, compare: compare?, result: result? };
        self.post(|engine, resources, view| engine.atomic(resources, view, atomic, &buffers))
    }

    unsafe fn collective(&self, collective: &Collective<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.post(|engine, resources, view| unsafe {
            engine.collective(resources, view, collective)
        })
    }

    fn connect(&self, address: &[u8], data: &[u8]) -> Result<()> {
        self.open_link(address, data, |transport, data| transport.request(address, data))
    }

    fn accept(&self, data: &[u8]) -> Result<()> {
        let peer = match &self.role {
            Role::Endpoint { info, .. } => info.dest_addr.as_deref().unwrap_or_default(),
            _ => &[],
        };
        let events = locked(&self.bindings).events.clone();
        let _requests = events.as_ref().map(|events| events.hold_requests());
        self.open_link(peer, data, |transport, data| transport.accept(data))?;
        let State { endpoints: engine, resources, .. } = &mut *self.core.lock();
        engine.poll_port(resources, self.port()?);
        Ok(())
    }

    fn shutdown(&self) -> Result<()> {
        let id = self.port()?;
        if !self.with_port(|port| port.station.directory.used)? {
            return Err(Errno::ENOTCONN.because("the endpoint was never connected"));
        }
        self.core.linger(|state| state.endpoints.ports[id].drained());
        let State { endpoints: engine, resources, .. } = &mut *self.core.lock();
        let station = &mut engine.ports[id].station;
        if let Some(link) = station.directory.only {
            station.abandon(link, Errno::ESHUTDOWN.because("the connection was shut down"));
            engine.settle(resources, id);
            engine.poll_port(resources, id);
        }
        Ok(())
    }

    fn peer_address(&self) -> Result<Address> {
        let peer = self.with_port(|Port { station, .. }| {
            Some(Address::from(&*station.links[station.directory.only?].address))
        })?;
        peer.ok_or_else(|| Errno::ENOTCONN.because("the endpoint is not connected"))
    }

    fn join_collective(
        self: Arc<Self>,
        members: &[PeerId],
        token: Token,
    ) -> Result<Arc<dyn Group>> {
        self.view()?;
        let (port, own) = (self.port()?, self.core.addressing().canonical(&self.address()?)?);
        let slot = {
            let State { endpoints: engine, resources, .. } = &mut *self.core.lock();
            engine.join(resources, port, &own, members, token)?
        };
        Ok(Arc::new(GroupHandle { endpoint: self, slot }))
    }

    fn tx_context(
        self: Arc<Self>,
        index: usize,
        _attr: Option<&TxAttr>,
    ) -> Result<Arc<dyn Endpoint>> {
        self.context(index, false)
    }

    fn rx_context(
        self: Arc<Self>,
        index: usize,
        _attr: Option<&RxAttr>,
    ) -> Result<Arc<dyn Endpoint>> {
        self.context(index, true)
    }
}

fn size_limit(option: EndpointOption) -> Option<usize> {
    use EndpointOption as O;
    match option {
        O::MAX_MSG_SIZE | O::MAX_TAGGED_SIZE | O::MAX_RMA_SIZE => Some(MESSAGE),
        O::MAX_ATOMIC_SIZE => Some(ATOMIC),
        O::INJECT_MSG_SIZE | O::INJECT_TAGGED_SIZE | O::INJECT_RMA_SIZE | O::INJECT_ATOMIC_SIZE => {
            Some(INJECT)
        }
        _ => None,
    }
}

struct GroupHandle {
    endpoint: Arc<EndpointHandle>,
    slot: usize,
}

impl Group for GroupHandle {
    fn address(&self) -> PeerId {
        PeerId(self.slot as u64)
    }
}

impl Drop for GroupHandle {
    fn drop(&mut self) {
        self.endpoint.core.lock().endpoints.groups.leave(self.slot);
    }
}
