//! A domain of datagram endpoints, in any provider's dialect.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use weft_api::{
    Access, Address, AddressVector, Addressing, AvAttr, Bind, Caps, CompletionQueue, Context,
    Counter, CounterEvents, Descriptor, Domain, Endpoint, EndpointOption, EndpointType, Errno,
    Flags, Info, MemoryRegion, Message, PeerId, QueueAttr, Registration, RemoteSegment, Resource,
    Result, Rma, Segment, Token, WaitObject, headroom,
};
use weft_domain::{
    AddressChange, Core, Cursor, Endpoints, Id, IdMap, Resources, State, TableId, Upkeep,
};
use weft_ibverbs::sys::*;
use weft_ibverbs::{PairAttr, ProtectionDomain};
use weft_inspect::Record;
use weft_runtime::service::Layer;

use crate::loopback::Loopback;
use crate::paths::{Paths, Route};
use crate::queues::Arrivals;
use crate::{
    Dialect, EndpointBase, Notice, OpenDevice, PairId, Policy, Port, QueueOwner, Queues, Registrar,
    Request, Service, Tuning,
};

#[derive(Default)]
struct Member {
    pair: Option<PairId>,
    address: Option<Address>,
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

    fn ids(&self) -> Vec<Id> {
        self.members.iter().map(|(id, _)| id).collect()
    }

    fn describe(
        &self,
        (_, addressing): (&Resources, &dyn Addressing),
        (id, _): (Id, Cursor),
        records: &mut Vec<Record>,
    ) -> Option<Cursor> {
        let member = self.members.get(id)?;
        let address = addressing.display(member.address.as_ref()?);
        records.push(Record::Endpoint(self.queues.describe(member.pair?, address)));
        None
    }
}

/// A domain of datagram endpoints on one port.
pub struct DatagramDomain {
    core: Arc<Core<Datagrams>>,
    registrar: Registrar,
    dialect: Arc<dyn Dialect>,
    /// Before the paths, which its pairs use.
    loopback: Loopback,
    paths: Arc<Paths>,
    protection: Arc<ProtectionDomain>,
    /// What its endpoints are called: reliable datagrams may be offered as `FI_EP_RDM`.
    kind: EndpointType,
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
        let paths = Paths::new(protection.clone(), dialect.clone());
        let core = Core::new(empty, info, paths.clone())?;
        let registrar = Registrar::new(protection.clone(), port, policy);
        let (loopback, kind) = (Loopback::default(), info.endpoint.kind);
        Ok(Arc::new(Self { core, registrar, dialect, loopback, paths, protection, kind }))
    }
}

impl Domain for DatagramDomain {
    fn endpoint(self: Arc<Self>, info: &Info, _token: Token) -> Result<Arc<dyn Endpoint>> {
        let (kind, asked) = (self.kind, info.endpoint.kind);
        if asked != kind {
            return Err(
                Errno::EINVAL.because(format!("this domain has {kind} endpoints, not {asked}"))
            );
        }
        let kind = (self.dialect.service(), self.dialect.limits());
        let base = EndpointBase::new(&self.core, kind, info, |all, label| {
            all.members.insert(label, Member::default());
        })?;
        let (tuning, address) = (Mutex::new(self.dialect.tuning(info)), OnceLock::new());
        Ok(Arc::new(DatagramEndpoint { base, info: info.clone(), tuning, address, domain: self }))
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
        let mut request = *request;
        // EFA's driver refuses a right that the device cannot serve.
        if self.dialect.service() == Service::Scalable {
            let served = self.dialect.rma();
            for (own, peers) in
                [(Access::READ, Access::REMOTE_READ), (Access::WRITE, Access::REMOTE_WRITE)]
            {
                request.access.set(peers, request.access.contains(peers) && served.contains(own));
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.registrar.register(&request) }
    }

    fn counter(
        self: Arc<Self>,
        events: CounterEvents,
        _wait: WaitObject,
    ) -> Result<Arc<dyn Counter>> {
        self.core.counter(events)
    }

    unsafe fn read_own(&self, into: (Segment, Descriptor), from: RemoteSegment) -> Result<()> {
        let open = || {
            if !self.dialect.rma().contains(Access::READ) {
                return Err(Errno::EOPNOTSUPP.because("the device cannot read"));
            }
            let attr = PairAttr::minimal(&self.protection)?;
            let (pair, address) = self.dialect.open(attr, Tuning::default())?;
            Ok((pair, Some(self.paths.route(&address)?)))
        };
        // SAFETY: the caller's promise, and the paths outlive the loopback.
        unsafe { self.loopback.read(into, from, open) }
    }
}

struct DatagramEndpoint {
    base: EndpointBase<Datagrams>,
    info: Info,
    tuning: Mutex<Tuning>,
    address: OnceLock<Address>,
    domain: Arc<DatagramDomain>,
}

impl DatagramEndpoint {
    fn tuning(&self) -> MutexGuard<'_, Tuning> {
        self.tuning.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    unsafe fn post(&self, peer: PeerId, mut request: Request<'_>) -> Result<()> {
        if request.flags.contains(Flags::FENCE)
            && self.domain.dialect.service() == Service::Scalable
        {
            return Err(
                Errno::EOPNOTSUPP.because("EFA keeps no order, so this endpoint has no FI_FENCE")
            );
        }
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
        let route = self.domain.paths.route(&address)?;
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
        let table = self.base.worker().lock().endpoints.members[self.base.label()].table;
        let table =
            table.ok_or_else(|| Errno::ENOAV.because("the endpoint has no address vector"))?;
        let tuning = *self.tuning();
        let arrivals = Arrivals {
            is_unsolicited: tuning.is_unsolicited,
            sources: (self.domain.dialect.service() == Service::Scalable)
                .then(|| (self.domain.paths.clone(), table)),
            names_all: self.info.caps.contains(Caps::SOURCE),
        };
        let pair = self.base.enable_with(arrivals, |attr| {
            let (pair, address) = self.domain.dialect.open(attr, tuning)?;
            self.address.get_or_init(|| address);
            Ok(pair)
        })?;
        let member = &mut self.base.worker().lock().endpoints.members[self.base.label()];
        (member.pair, member.address) = (Some(pair), self.address.get().cloned());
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
        match self.base.option(option) {
            Err(error) if error.errno() == Errno::ENOPROTOOPT => {
                self.domain.dialect.option(&self.tuning(), option)
            }
            answer => answer,
        }
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<()> {
        match self.base.set_option(option, value) {
            Err(error) if error.errno() == Errno::ENOPROTOOPT => {}
            outcome => return outcome,
        }
        let mut tuning = self.tuning();
        let mut wanted = *tuning;
        self.domain.dialect.set_option((&self.info, &mut wanted), option, value)?;
        if wanted != *tuning && self.base.pair().is_ok() {
            return Err(Errno::EOPBADSTATE.because("the endpoint is enabled already"));
        }
        *tuning = wanted;
        Ok(())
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
        let with_data = rma.flags.contains(Flags::REMOTE_CQ_DATA);
        let opcode = if with_data { IBV_WR_RDMA_WRITE_WITH_IMM } else { IBV_WR_RDMA_WRITE };
        // SAFETY: the caller's promise.
        unsafe { self.post(rma.peer, Request::rma(opcode, Flags::RMA | Flags::WRITE, rma)?) }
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
