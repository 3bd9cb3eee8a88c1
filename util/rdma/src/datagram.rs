//! A domain of datagram endpoints, in any provider's dialect.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weft_api::{
    Access, Address, AddressVector, Addressing, AvAttr, Bind, CompletionQueue, Context, Counter,
    CounterEvents, Domain, Endpoint, EndpointOption, EndpointType, Errno, Flags, Info,
    MemoryRegion, Message, PeerId, QueueAttr, Registration, Resource, Result, Rma, Token,
    WaitObject, headroom,
};
use weft_domain::{AddressChange, Core, Endpoints, IdMap, Resources, State, TableId, Upkeep};
use weft_ibverbs::sys::*;
use weft_ibverbs::{AddressHandle, PairAttr, ProtectionDomain, QueuePair};
use weft_runtime::service::Layer;

use crate::{
    EndpointBase, Limits, Notice, OpenDevice, PairId, Policy, Port, QueueOwner, Queues, Registrar,
    Request, Service,
};

/// Where an address leads.
pub struct Destination {
    /// The path to the peer's port.
    pub path: ibv_ah_attr,
    /// The number of its queue pair.
    pub pair: u32,
    /// That pair's key.
    pub key: u32,
}

/// What tells one provider's datagrams from another's.
pub trait Dialect: Addressing {
    /// The kind of its queue pairs.
    fn service(&self) -> Service;

    /// The most that an endpoint can have.
    fn limits(&self) -> Limits;

    /// Which of reading and writing its pairs can do.
    fn rma(&self) -> Access {
        Access::empty()
    }

    /// Opens a queue pair that is ready to send, and gives its address.
    fn open(&self, attr: PairAttr) -> Result<(QueuePair, Address)>;

    /// Reads a canonical address.
    fn destination(&self, address: &[u8]) -> Result<Destination>;
}

/// The address handle, which the domain keeps, the pair and the key of one peer.
#[derive(Clone, Copy)]
struct Route(ud_t);

// SAFETY: any thread may use an address handle.
unsafe impl Send for Route {}

#[derive(Default)]
struct Member {
    pair: Option<PairId>,
    table: Option<TableId>,
    /// By the numbers of the address vector, each found when it is first sent to.
    routes: Vec<Option<Route>>,
}

struct Datagrams {
    queues: Queues,
    members: IdMap<Member>,
}

impl QueueOwner for Datagrams {
    #[inline]
    fn queues(&mut self) -> &mut Queues {
        &mut self.queues
    }
}

impl Endpoints for Datagrams {
    fn absorb(&mut self, other: Self, resources: &mut Resources) {
        self.queues.absorb(other.queues, resources);
        self.members.absorb(other.members);
    }

    #[inline]
    fn progress(&mut self, resources: &mut Resources) {
        self.queues.progress(resources);
    }

    fn upkeep(&mut self, resources: &mut Resources, _now: Instant) -> Upkeep {
        self.queues.upkeep(resources);
        while let Some((owner, notice)) = self.queues.next_notice() {
            if let (Some(pair), Notice::Broken(cause)) = (self.members[owner].pair, notice) {
                self.queues.end(resources, pair, cause);
            }
        }
        Upkeep::default()
    }

    fn arm(&mut self, resources: &mut Resources) -> bool {
        self.queues.arm(resources)
    }

    fn part(&mut self, resources: &mut Resources, layer: Layer, now: Instant) -> Option<Duration> {
        if layer != Layer::Lower {
            return None;
        }
        self.queues.fetch_events();
        self.queues.part(resources, now)
    }

    fn address_changed(
        &mut self,
        _resources: &mut Resources,
        table: TableId,
        change: AddressChange,
    ) {
        let AddressChange::Removed(number) = change else { return };
        for (_, member) in self.members.iter_mut().filter(|(_, member)| member.table == Some(table))
        {
            member.routes.get_mut(number as usize).map(Option::take);
        }
    }
}

/// A domain of datagram endpoints on one port.
pub struct DatagramDomain {
    core: Arc<Core<Datagrams>>,
    protection: Arc<ProtectionDomain>,
    registrar: Registrar,
    dialect: Arc<dyn Dialect>,
    /// One for each peer port, however many endpoints are here or there.
    paths: Mutex<HashMap<(ibv_gid, u16, u8), AddressHandle>>,
}

impl DatagramDomain {
    /// Opens one.
    pub fn open(
        port: &Port,
        dialect: Arc<dyn Dialect>,
        policy: Policy,
        info: &Info,
    ) -> Result<Arc<Self>> {
        let protection = ProtectionDomain::new(&weft_ibverbs::Context::open(&port.device.name)?)?;
        let device = OpenDevice::new(&protection, port, dialect.service(), None)?;
        let empty =
            move |_| Datagrams { queues: Queues::new(device.clone()), members: IdMap::default() };
        let core = Core::new(empty, info, dialect.clone())?;
        Ok(Arc::new(Self {
            core,
            registrar: Registrar::new(protection.clone(), port, policy),
            protection,
            dialect,
            paths: Mutex::default(),
        }))
    }

    fn route(&self, address: &[u8]) -> Result<Route> {
        let Destination { path, pair, key } = self.dialect.destination(address)?;
        let paths = || self.paths.lock().unwrap_or_else(PoisonError::into_inner);
        let port = (path.grh.dgid, path.dlid, path.sl);
        let known = paths().get(&port).map(AddressHandle::as_ptr);
        let ah = match known {
            Some(handle) => handle,
            None => {
                // On RoCE this may wait for the neighbour, so the others are not locked meanwhile.
                let handle = self.protection.address_handle(path);
                let handle = handle.map_err(|error| error.during(self.dialect.display(address)))?;
                paths().entry(port).or_insert(handle).as_ptr()
            }
        };
        Ok(Route(ud_t { ah, remote_qpn: pair, remote_qkey: key }))
    }
}

impl Domain for DatagramDomain {
    fn endpoint(self: Arc<Self>, info: &Info, _token: Token) -> Result<Arc<dyn Endpoint>> {
        if info.endpoint.kind != EndpointType::DGRAM {
            let asked = info.endpoint.kind;
            return Err(Errno::EINVAL
                .because(format!("this domain has FI_EP_DGRAM endpoints, not {asked}")));
        }
        let kind = (self.dialect.service(), self.dialect.limits());
        let base = EndpointBase::new(&self.core, kind, info, |all, label| {
            all.members.insert(label, Member::default());
        })?;
        Ok(Arc::new(DatagramEndpoint { base, address: OnceLock::new(), domain: self }))
    }

    fn completion_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn CompletionQueue>> {
        self.core.completion_queue(attr)
    }

    fn address_vector(self: Arc<Self>, attr: &AvAttr) -> Result<Arc<dyn AddressVector>> {
        self.core.address_vector(attr)
    }

    unsafe fn register(
        self: Arc<Self>,
        request: &Registration<'_>,
    ) -> Result<Arc<dyn MemoryRegion>> {
        // SAFETY: the caller's promise.
        unsafe { self.registrar.register(request) }
    }

    fn counter(
        self: Arc<Self>,
        events: CounterEvents,
        _wait: WaitObject,
    ) -> Result<Arc<dyn Counter>> {
        self.core.counter(events)
    }
}

struct DatagramEndpoint {
    base: EndpointBase<Datagrams>,
    address: OnceLock<Address>,
    domain: Arc<DatagramDomain>,
}

impl DatagramEndpoint {
    #[inline]
    unsafe fn post(&self, peer: PeerId, mut request: Request<'_>) -> Result<()> {
        let pair = self.base.pair()?;
        let mut guard = self.base.worker().lock();
        let Member { routes, table, .. } = &guard.endpoints.members[self.base.label()];
        let (known, table) = (routes.get(peer.0 as usize).copied().flatten(), *table);
        if let (None, Some(table)) = (known, table) {
            drop(guard);
            self.base.worker().refresh_addresses(table)?;
            guard = self.base.worker().lock();
        }
        let state = &mut *guard;
        request.target.ud = known.map_or_else(|| self.find_route(state, peer), Ok)?.0;
        // SAFETY: the caller's promise; the domain keeps the address handle.
        unsafe { state.endpoints.queues.post(&mut state.resources, pair, &request) }
    }

    #[cold]
    fn find_route(&self, state: &mut State<Datagrams>, peer: PeerId) -> Result<Route> {
        let table = state.endpoints.members[self.base.label()].table.ok_or(Errno::ENOAV)?;
        let unknown =
            || Errno::EINVAL.because(format!("the address vector has no entry {}", peer.0));
        let number = state.resources[table].entry(peer).ok_or_else(unknown)? as usize;
        let address = state.resources[table].address(number as u32).ok_or_else(unknown)?;
        let route = self.domain.route(&address)?;
        let routes = &mut state.endpoints.members[self.base.label()].routes;
        let missing = (number + 1).saturating_sub(routes.len());
        headroom::reserve(routes, missing)?;
        routes.resize(routes.len() + missing, None);
        Ok(*routes[number].insert(route))
    }
}

impl Endpoint for DatagramEndpoint {
    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        match resource {
            Resource::AddressVector(vector) => {
                let vector = self.domain.core.own_address_vector(vector)?;
                self.base.hold(vector.clone())?;
                let id = self.base.worker().bind_addresses(&vector);
                match *self.base.worker().lock().endpoints.members[self.base.label()]
                    .table
                    .get_or_insert(id)
                {
                    table if table == id => Ok(()),
                    _ => Err(Errno::EINVAL.because("the endpoint has an address vector already")),
                }
            }
            Resource::EventQueue(events) => self.base.hold(events),
            other => self.base.bind(other, flags),
        }
    }

    fn enable(&self) -> Result<()> {
        if self.base.worker().lock().endpoints.members[self.base.label()].table.is_none() {
            return Err(Errno::ENOAV.because("the endpoint has no address vector"));
        }
        let pair = self.base.enable(|attr| {
            let (pair, address) = self.domain.dialect.open(attr)?;
            self.address.get_or_init(|| address);
            Ok(pair)
        })?;
        self.base.worker().lock().endpoints.members[self.base.label()].pair = Some(pair);
        Ok(())
    }

    fn address(&self) -> Result<Address> {
        let early = || {
            Errno::EOPBADSTATE
                .because("the device gives an endpoint its address when it is enabled")
        };
        self.address.get().cloned().ok_or_else(early)
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        self.base.option(option)
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<()> {
        self.base.set_option(option, value)
    }

    fn cancel(&self, _context: Context) -> Result<()> {
        Err(crate::cannot_cancel())
    }

    fn room(&self) -> Result<(usize, usize)> {
        self.base.room()
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.post(message.peer, Request::send(message)) }
    }

    unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.base.receive(message) }
    }

    unsafe fn read(&self, rma: &Rma<'_>) -> Result<()> {
        if !self.domain.dialect.rma().contains(Access::READ) {
            return Err(Errno::ENOSYS.because("the device cannot read from a datagram peer"));
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.post(rma.peer, Request::rma(IBV_WR_RDMA_READ, Flags::RMA | Flags::READ, rma)?)
        }
    }

    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        if !self.domain.dialect.rma().contains(Access::WRITE) {
            return Err(Errno::ENOSYS.because("the device cannot write to a datagram peer"));
        }
        if rma.flags.contains(Flags::REMOTE_CQ_DATA) {
            return Err(
                Errno::EOPNOTSUPP.because("a write to a datagram peer has no immediate data")
            );
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.post(rma.peer, Request::rma(IBV_WR_RDMA_WRITE, Flags::RMA | Flags::WRITE, rma)?)
        }
    }
}

impl Drop for DatagramEndpoint {
    fn drop(&mut self) {
        self.base.linger();
        let state = &mut *self.base.worker().lock();
        self.base.close(state);
        state.endpoints.members.remove(self.base.label());
    }
}
