//! Domains, and what their workers share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use weft_api::{
    AddressVector, AtomicClass, AtomicOp, AvAttr, CollectiveOp, CompletionQueue, Context, Counter,
    CounterEvents, Datatype, Deferred, DeviceCopy, Domain, Endpoint, EndpointType, Errno, Info,
    MemoryRegion, QueueAttr, Registration, ResourceManagement, Result, RxAttr, Token, TxAttr,
    WaitObject, downcast, headroom,
};
use weft_domain::{IdMap, Mark};
use weft_transport::{Network, TransportFabric};

use super::deferred::DeferredWork;
use super::endpoint::EndpointHandle;
use super::poster::Paths;
use super::region::RegionHandle;
use super::setup::Setup;
use super::{Core, Worker, locked};
use crate::device::{Copier, Devices};
use crate::endpoint::WorkerState;
use crate::engine::Engine;
use crate::limits::ATOMIC;
use crate::memory::{self, Directory, Pool, View};
use crate::rma::{Region, Regions};

pub struct DomainHandle {
    pub core: Arc<Core>,
    pub info: Info,
    pub paths: Paths,
    pub network: Arc<dyn Network>,
    pub devices: Option<Arc<Devices>>,
    /// Whether a descriptor has named a registration. Until then they need not even be readable.
    pub has_registrations: Arc<AtomicBool>,
    pub regions: Arc<Directory<Region>>,
    pub registrations: Arc<Directory<memory::Registration>>,
    /// Once a region has had a counter: the worker of such counters, and of all targets of accesses.
    counting: Mutex<Option<Worker>>,
    deferred: DeferredWork,
    _fabric: Arc<dyn TransportFabric>,
}

impl DomainHandle {
    pub fn new(fabric: Arc<dyn TransportFabric>, paths: Paths, info: &Info) -> Result<Self> {
        headroom::charge(headroom::LARGE_OBJECT)?;
        let network = fabric.network(info)?;
        let (devices, addressing) = (Devices::of(info), network.addressing());
        let (regions, registrations) =
            (Arc::new(Directory::default()), Arc::new(Directory::default()));
        let holds_senders_back = info.domain.resource_mgmt != ResourceManagement::DISABLED;
        let shared = (Arc::clone(&regions), Arc::clone(&registrations), devices.clone());
        let no_endpoints = move |mark: Mark| {
            Engine::new(WorkerState {
                rx_contexts: IdMap::default(),
                regions: Regions::new(View::new(shared.0.clone(), mark)),
                registrations: View::new(shared.1.clone(), mark),
                pool: Pool::default(),
                devices: shared.2.clone(),
                holds_senders_back,
                addressing: addressing.clone(),
            })
        };
        let core = if network.wants_service_thread() {
            Core::new(no_endpoints, info, network.addressing())?
        } else {
            Core::unattended(no_endpoints, info, network.addressing())
        };
        let mut info = info.clone();
        info.handle = None;
        let (has_registrations, counting, deferred) = Default::default();
        Ok(Self {
            paths,
            core,
            info,
            network,
            devices,
            has_registrations,
            regions,
            registrations,
            counting,
            deferred,
            _fabric: fabric,
        })
    }

    /// A counter is being bound to a region. An access through any endpoint may then count, and
    /// reading the counter must drive that endpoint, so they all become one worker.
    pub fn count_regions_in(&self, worker: &Worker) {
        let counting = &mut *locked(&self.counting);
        let counting = counting.get_or_insert_with(|| {
            worker.lock().endpoints.set.worker.regions.start_counting();
            for other in self.core.workers() {
                let has_target = other.lock().endpoints.set.has_target();
                has_target.then(|| worker.join(&other));
            }
            worker.clone()
        });
        counting.join(worker);
    }

    /// A worker has got an endpoint that peers may access regions through.
    pub fn add_target(&self, worker: &Worker) {
        locked(&self.counting).iter().for_each(|counting| counting.join(worker));
    }

    pub fn own_endpoint(&self, endpoint: Arc<dyn Endpoint>) -> Result<Arc<EndpointHandle>> {
        let endpoint = downcast::<EndpointHandle>(endpoint)?;
        if !Arc::ptr_eq(&endpoint.setup.domain().core, &self.core) {
            return Err(Errno::EINVAL.because("the endpoint belongs to another domain"));
        }
        Ok(endpoint)
    }
}

impl Domain for DomainHandle {
    fn endpoint(self: Arc<Self>, info: &Info, token: Token) -> Result<Arc<dyn Endpoint>> {
        Ok(EndpointHandle::new(Setup::open(self, info, token, false)?))
    }

    fn scalable_endpoint(self: Arc<Self>, info: &Info, token: Token) -> Result<Arc<dyn Endpoint>> {
        if info.endpoint.kind == EndpointType::MSG {
            return Err(Errno::ENOSYS.because("a connected endpoint cannot be scalable"));
        }
        Ok(EndpointHandle::new(Setup::open(self, info, token, true)?))
    }

    fn shared_tx(self: Arc<Self>, _attr: &TxAttr) -> Result<Arc<dyn Endpoint>> {
        Ok(EndpointHandle::new(Setup::shared_tx(self)?))
    }

    fn shared_rx(self: Arc<Self>, attr: &RxAttr) -> Result<Arc<dyn Endpoint>> {
        Ok(EndpointHandle::new(Setup::shared_rx(self, attr)?))
    }

    fn completion_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn CompletionQueue>> {
        self.core.completion_queue(attr)
    }

    fn address_vector(self: Arc<Self>, attr: &AvAttr) -> Result<Arc<dyn AddressVector>> {
        self.core.address_vector(attr)
    }

    fn counter(
        self: Arc<Self>,
        events: CounterEvents,
        _wait: WaitObject,
    ) -> Result<Arc<dyn Counter>> {
        self.core.counter(events)
    }

    unsafe fn register(
        self: Arc<Self>,
        request: &Registration<'_>,
    ) -> Result<Arc<dyn MemoryRegion>> {
        // SAFETY: the caller's promise.
        Ok(Arc::new(unsafe { RegionHandle::open(self, request) }?))
    }

    fn atomic_limit(&self, class: AtomicClass, datatype: Datatype, op: AtomicOp) -> Result<usize> {
        let size = datatype.size().filter(|_| weft_atomics::supports(class, datatype, op));
        size.map(|size| ATOMIC / size).ok_or(Errno::EOPNOTSUPP.into())
    }

    fn collective_limits(
        &self,
        kind: CollectiveOp,
        datatype: Datatype,
        op: AtomicOp,
    ) -> Result<(usize, usize)> {
        Ok((crate::collective::limit(kind, datatype, op)?, i32::MAX as usize))
    }

    unsafe fn defer(&self, deferred: &Deferred<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.deferred.add(self, deferred) }
    }

    fn override_device_copy(&self, copy: Arc<dyn DeviceCopy>) -> Result<()> {
        // A domain without FI_HMEM makes no such copies.
        self.devices
            .iter()
            .for_each(|devices| devices.override_copies(Copier::Application(copy.clone())));
        Ok(())
    }

    fn cancel_deferred(&self, id: Context) -> Result<()> {
        self.deferred.cancel(id)
    }

    fn flush_deferred(&self, trigger: Option<&Arc<dyn Counter>>) -> Result<()> {
        let trigger = trigger.map(|counter| self.core.own_counter(counter.clone())).transpose()?;
        self.deferred.flush(trigger.map(|counter| counter.id()));
        Ok(())
    }
}
