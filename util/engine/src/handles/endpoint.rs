//! The application's calls on an endpoint or a context.

use std::sync::Arc;

use weft_api::insight::{Census, DataPath};
use weft_api::{
    Address, Atomic, Bind, Collective, Context, Endpoint, EndpointOption, EndpointType, Errno,
    Flags, Group, Message, PeerId, Resource, Result, Rma, RxAttr, Token, TxAttr,
};
use weft_domain::{Id, State};

use super::instance::Instance;
use super::setup::Setup;
use super::{Worker, connection, options};
use crate::endpoint::outbound;
use crate::engine::Engine;
use crate::limits::{POSTED, UNANSWERED};
use crate::message::Delivery;
use crate::offer::QUEUE_SIZE;

pub struct EndpointHandle {
    pub setup: Setup,
}

impl EndpointHandle {
    pub fn new(setup: Setup) -> Arc<Self> {
        Arc::new(Self { setup })
    }

    /// It stands apart so that `inject` is only a jump, and saves no registers.
    #[cold]
    #[inline(never)]
    fn inject_on_first_use(
        &self,
        payload: &[u8],
        peer: PeerId,
        tag: u64,
        data: u64,
        flags: Flags,
    ) -> Result<()> {
        self.setup.poster()?.inject(payload, peer, tag, data, flags)
    }

    /// Likewise for `recv`.
    ///
    /// # Safety
    /// As for posting the receive.
    #[cold]
    #[inline(never)]
    unsafe fn recv_on_first_use(&self, message: &Message<'_>) -> Result<()> {
        // Receives may precede the `fi_connect` or `fi_accept` that would enable it (fi_cm(3)).
        if self.setup.info().is_some_and(|info| info.endpoint.kind == EndpointType::MSG) {
            self.setup.enable()?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.setup.poster()?.recv(message) }
    }
}

impl Endpoint for EndpointHandle {
    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        self.setup.bind(resource, flags)
    }

    fn enable(&self) -> Result<()> {
        self.setup.enable()
    }

    fn address(&self) -> Result<Address> {
        self.setup.with_endpoint(|endpoint| endpoint.transport().address())
    }

    fn set_address(&self, address: &[u8]) -> Result<()> {
        self.setup.set_address(address)
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        options::get(&self.setup, option)
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<()> {
        options::set(&self.setup, option, value)
    }

    fn cancel(&self, context: Context) -> Result<()> {
        let bindings = self.setup.poster()?.bindings();
        let State { endpoints: Engine { set, triggers, .. }, resources, .. } =
            &mut *self.setup.worker().lock();
        let mut found =
            bindings.rx.is_some_and(|rx| set.worker.rx_contexts[rx].cancel(resources, context))
                || triggers.cancel(set, resources, bindings, context);
        // Injects have no context, and are not the application's to cancel.
        if !found && context.0 != 0 && set.get(bindings.endpoint).is_some() {
            found = outbound::cancel(&mut set.borrow(resources, bindings.endpoint).0, context);
            set.flush_output(resources, bindings.endpoint);
        }
        if !found && context.0 != 0 {
            let receives = bindings.rx.map(|rx| set.worker.rx_contexts[rx].reporter());
            let reporters =
                receives.into_iter().chain([bindings.send, bindings.read, bindings.write]);
            reporters.filter_map(|it| it.queue).for_each(|queue| resources[queue].cancel(context));
        }
        if found { Ok(()) } else { Err(Errno::ENOENT.into()) }
    }

    fn evict(&self, peer: PeerId) -> Result<()> {
        self.setup.poster()?;
        for Instance { worker, id } in self.setup.family()?.members() {
            let State { endpoints: Engine { set, .. }, resources } = &mut *worker.lock();
            set.evict(resources, id, peer)?;
        }
        Ok(())
    }

    fn incoming(&self) -> Vec<(Context, Address, u64)> {
        let describe = |it: &Delivery| {
            (it.report.context, Address::from(&*it.origin.address), it.envelope.tag)
        };
        self.setup
            .with_endpoint(|it| it.state.deliveries().map(describe).collect())
            .unwrap_or_default()
    }

    fn census(&self, envelopes: usize) -> Result<Census> {
        super::insight::census(&self.setup, envelopes)
    }

    fn data_paths(&self) -> Result<Vec<DataPath>> {
        super::insight::data_paths(&self.setup)
    }

    fn room(&self) -> Result<(usize, usize)> {
        let bindings = self.setup.poster()?.bindings();
        let set = &self.setup.worker().lock().endpoints.set;
        let requests =
            set.get(bindings.endpoint).map(|endpoint| endpoint.state.links.most_requests());
        let receives = bindings.rx.map(|rx| set.worker.rx_contexts[rx].posted.count());
        let left =
            |limit: usize, used: Option<usize>| used.map_or(0, |used| limit.saturating_sub(used));
        Ok((left(UNANSWERED, requests), left(POSTED, receives).min(QUEUE_SIZE)))
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.setup.poster()?.send(message) }
    }

    unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.setup.enabled() {
                Some(poster) => poster.recv(message),
                None => self.recv_on_first_use(message),
            }
        }
    }

    unsafe fn read(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.setup.poster()?.access(rma, false) }
    }

    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.setup.poster()?.access(rma, true) }
    }

    unsafe fn atomic(&self, atomic: &Atomic<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.setup.poster()?.atomic(atomic) }
    }

    unsafe fn collective(&self, collective: &Collective<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.setup.poster()?.collective(collective) }
    }

    fn inject(
        &self,
        payload: &[u8],
        peer: PeerId,
        tag: u64,
        data: u64,
        flags: Flags,
    ) -> Result<()> {
        match self.setup.enabled() {
            Some(poster) => poster.inject(payload, peer, tag, data, flags),
            None => self.inject_on_first_use(payload, peer, tag, data, flags),
        }
    }

    fn connect(&self, address: &[u8], data: &[u8]) -> Result<()> {
        connection::connect(&self.setup, address, data)
    }

    fn accept(&self, data: &[u8]) -> Result<()> {
        connection::accept(&self.setup, data)
    }

    fn shutdown(&self) -> Result<()> {
        connection::shutdown(&self.setup)
    }

    fn peer_address(&self) -> Result<Address> {
        connection::peer_address(&self.setup)
    }

    fn join_collective(
        self: Arc<Self>,
        members: &[PeerId],
        token: Token,
    ) -> Result<Arc<dyn Group>> {
        self.setup.poster()?;
        let Instance { worker, id } = self.setup.family()?.head().clone();
        let own = worker.core().addressing().canonical(&self.address()?)?;
        let group = {
            let State { endpoints: Engine { set, groups, .. }, resources, .. } =
                &mut *worker.lock();
            groups.join((set, resources), (id, &own), members, token)?
        };
        Ok(Arc::new(GroupHandle { worker, group, _endpoint: self }))
    }

    fn tx_context(
        self: Arc<Self>,
        index: usize,
        _attr: Option<&TxAttr>,
    ) -> Result<Arc<dyn Endpoint>> {
        Ok(Self::new(Setup::context(self, index, false)?))
    }

    fn rx_context(
        self: Arc<Self>,
        index: usize,
        _attr: Option<&RxAttr>,
    ) -> Result<Arc<dyn Endpoint>> {
        Ok(Self::new(Setup::context(self, index, true)?))
    }
}

struct GroupHandle {
    worker: Worker,
    /// `None` if the endpoint is no member.
    group: Option<Id>,
    _endpoint: Arc<EndpointHandle>,
}

impl Group for GroupHandle {
    fn address(&self) -> PeerId {
        self.group.map_or(PeerId::ANY, |group| PeerId(group.to_bits()))
    }
}

impl Drop for GroupHandle {
    fn drop(&mut self) {
        if let Some(group) = self.group
            && let Some(mut state) = self.worker.lock_to_close()
        {
            state.endpoints.groups.leave(group);
        }
    }
}
