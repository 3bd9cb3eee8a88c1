//! Domains, and the deferred work that they hold.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use weft_api::{
    AddressVector, AtomicClass, AtomicOp, AvAttr, CollectiveOp, CompletionQueue, Context, Counter,
    CounterEvents, Datatype, Deferred, DeviceCopy, Domain, Endpoint, EndpointType, Errno, Info,
    MemoryRegion, QueueAttr, Registration, ResourceManagement, Result, RxAttr, Token, TxAttr,
    WaitObject, Work, downcast, headroom,
};
use weft_domain::{CounterHandle, CounterId, State};
use weft_transport::{Network, TransportFabric};

use super::endpoint::EndpointHandle;
use super::poster::Paths;
use super::region::RegionHandle;
use super::setup::Setup;
use super::{Core, locked};
use crate::completion::{Bindings, CompletionRules};
use crate::device::Devices;
use crate::engine::Engine;
use crate::limits::ATOMIC;
use crate::trigger::{Action, Job, Saved};

type Watched = HashMap<CounterId, Arc<CounterHandle<Engine>>>;

pub struct DomainHandle {
    pub core: Arc<Core>,
    pub info: Info,
    pub paths: Paths,
    pub network: Arc<dyn Network>,
    pub devices: Option<Arc<Devices>>,
    /// Whether a descriptor has named a registration. Until then they need not even be readable.
    pub has_registrations: Arc<AtomicBool>,
    /// The counters that deferred work names.
    watched: Mutex<Watched>,
    _fabric: Arc<dyn TransportFabric>,
}

impl DomainHandle {
    pub fn new(fabric: Arc<dyn TransportFabric>, paths: Paths, info: &Info) -> Result<Self> {
        headroom::charge(headroom::LARGE_OBJECT)?;
        let network = fabric.network(info)?;
        let core = if network.wants_service_thread() {
            Core::new(Engine::default(), info, network.addressing())?
        } else {
            Core::unattended(Engine::default(), info, network.addressing())
        };
        let devices = Devices::of(info);
        {
            let shared = &mut core.lock().endpoints.set.domain;
            (shared.devices, shared.addressing) = (devices.clone(), Some(network.addressing()));
            shared.holds_senders_back = info.domain.resource_mgmt != ResourceManagement::DISABLED;
        }
        let mut info = info.clone();
        info.handle = None;
        let (has_registrations, watched) = Default::default();
        Ok(Self {
            paths,
            core,
            info,
            network,
            devices,
            has_registrations,
            watched,
            _fabric: fabric,
        })
    }

    pub fn own_endpoint(&self, endpoint: Arc<dyn Endpoint>) -> Result<Arc<EndpointHandle>> {
        let endpoint = downcast::<EndpointHandle>(endpoint)?;
        if !Arc::ptr_eq(endpoint.setup.core(), &self.core) {
            return Err(Errno::EINVAL.because("the endpoint belongs to another domain"));
        }
        Ok(endpoint)
    }

    fn watch(&self, watched: &mut Watched, counter: &Arc<dyn Counter>) -> Result<CounterId> {
        let counter = self.core.own_counter(counter.clone())?;
        Ok(watched.entry(counter.id()).or_insert(counter).id())
    }
}

impl Drop for DomainHandle {
    fn drop(&mut self) {
        // Before the counters that it names go.
        self.core.lock().endpoints.triggers = Default::default();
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
        Ok(EndpointHandle::new(Setup::shared_tx(self)))
    }

    fn shared_rx(self: Arc<Self>, attr: &RxAttr) -> Result<Arc<dyn Endpoint>> {
        Ok(EndpointHandle::new(Setup::shared_rx(self, attr)))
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
        headroom::charge(size_of::<Saved>() + 2 * size_of::<Job>())?;
        let watched = &mut *locked(&self.watched);
        let idle = self.core.lock().endpoints.triggers.is_empty();
        if idle {
            watched.clear();
        }
        let trigger = self.watch(watched, deferred.trigger)?;
        // SAFETY: the caller's promise.
        let save = |operation| unsafe { Saved::new(&operation, self.devices.as_deref()) };
        let action = match deferred.work {
            Work::Set(counter, value) => Action::Set(self.watch(watched, counter)?, value),
            Work::Add(counter, value) => Action::Add(self.watch(watched, counter)?, value),
            Work::Triggered(endpoint, operation) => Action::Post(
                *self.own_endpoint(endpoint.clone())?.setup.poster()?.bindings(),
                save(operation)?,
            ),
            Work::Queued(endpoint, operation, counter) => {
                let endpoint = self.own_endpoint(endpoint.clone())?;
                let counter =
                    counter.map(|counter| self.core.own_counter(counter.clone())).transpose()?;
                let rules =
                    CompletionRules::WorkQueue(counter.as_ref().map(|counter| counter.id()));
                // The operation outlives its place in the queue.
                counter.into_iter().for_each(|counter| endpoint.setup.retain(counter));
                let bindings = *endpoint.setup.poster()?.bindings();
                let [send, read, write] = [bindings.send, bindings.read, bindings.write]
                    .map(|reporter| reporter.under(rules));
                Action::Post(Bindings { send, read, write, rules, ..bindings }, save(operation)?)
            }
            _ => return Err(Errno::ENOSYS.into()),
        };
        let job = Job {
            id: deferred.id,
            from_work_queue: !matches!(deferred.work, Work::Triggered(..)),
            action,
        };
        let State { endpoints: Engine { set, triggers, .. }, resources, .. } =
            &mut *self.core.lock();
        triggers.add(trigger, deferred.threshold, job);
        triggers.start_due(set, resources);
        Ok(())
    }

    fn override_device_copy(&self, copy: Arc<dyn DeviceCopy>) -> Result<()> {
        // A domain without FI_HMEM makes no such copies.
        self.devices.iter().for_each(|devices| devices.override_copies(copy.clone()));
        Ok(())
    }

    fn cancel_deferred(&self, id: Context) -> Result<()> {
        let job = self.core.lock().endpoints.triggers.take(|job| job.id == id);
        job.map(drop)
            .ok_or_else(|| Errno::ENOENT.because("that work is not queued, or has started"))
    }

    fn flush_deferred(&self, trigger: Option<&Arc<dyn Counter>>) -> Result<()> {
        let trigger = trigger.map(|counter| self.core.own_counter(counter.clone())).transpose()?;
        let trigger = trigger.map(|counter| counter.id());
        self.core.lock().endpoints.triggers.flush(trigger);
        Ok(())
    }
}
