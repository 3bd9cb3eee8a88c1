//! Domains, address vectors and memory regions.

use std::sync::Arc;

use weft_api::{
    Address, AddressFormat, AddressVector, AtomicClass, AtomicOp, AvAttr, AvFlags, Bind,
    CollectiveOp, CompletionQueue, Context, Counter, CounterEvents, Datatype, Deferred, Descriptor,
    DeviceCopy, Domain, Endpoint, Info, MemoryRegion, MrMode, PeerId, QueueAttr, Registration,
    Resource, Result, RxAttr, Segment, Token, TxAttr, WaitObject, Work, downcast,
};

use super::endpoint::HookedEndpoint;
use super::queue::{HookedCounter, HookedQueue};
use super::{Hooked, Tag, unwrap_counter, unwrap_info, unwrap_resource};

pub struct HookedDomain {
    pub domain: Hooked<dyn Domain>,
    pub mr_mode: MrMode,
}

impl HookedDomain {
    fn tag(&self) -> &Tag {
        &self.domain.tag
    }

    fn inner(&self) -> Arc<dyn Domain> {
        self.domain.inner.clone()
    }

    fn adopt_endpoint(&self, class: &'static str, inner: Arc<dyn Endpoint>) -> Arc<dyn Endpoint> {
        Arc::new(HookedEndpoint::new(self.tag().adopt(class, inner), self.mr_mode))
    }
}

impl Domain for HookedDomain {
    fn endpoint(self: Arc<Self>, info: &Info, token: Token) -> Result<Arc<dyn Endpoint>> {
        let open = || self.inner().endpoint(&unwrap_info(info)?, token);
        let arguments = format_args!("{}, {:?}", info.endpoint.kind, info.caps);
        Ok(self.adopt_endpoint("endpoint", self.tag().control("endpoint", arguments, open)?))
    }

    fn scalable_endpoint(self: Arc<Self>, info: &Info, token: Token) -> Result<Arc<dyn Endpoint>> {
        let open = || self.inner().scalable_endpoint(&unwrap_info(info)?, token);
        let inner = self.tag().control("scalable_ep", format_args!("{:?}", info.caps), open)?;
        Ok(self.adopt_endpoint("scalable endpoint", inner))
    }

    fn shared_tx(self: Arc<Self>, attr: &TxAttr) -> Result<Arc<dyn Endpoint>> {
        let open = || self.inner().shared_tx(attr);
        let inner = self.tag().control("stx_context", format_args!(""), open)?;
        Ok(self.adopt_endpoint("shared transmit context", inner))
    }

    fn shared_rx(self: Arc<Self>, attr: &RxAttr) -> Result<Arc<dyn Endpoint>> {
        let open = || self.inner().shared_rx(attr);
        let inner = self.tag().control("srx_context", format_args!(""), open)?;
        Ok(self.adopt_endpoint("shared receive context", inner))
    }

    fn completion_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn CompletionQueue>> {
        let open = || self.inner().completion_queue(attr);
        let inner = self.tag().control("cq_open", format_args!("{attr:?}"), open)?;
        Ok(Arc::new(HookedQueue::new(self.tag().adopt("completion queue", inner))))
    }

    fn counter(
        self: Arc<Self>,
        events: CounterEvents,
        wait: WaitObject,
    ) -> Result<Arc<dyn Counter>> {
        let open = || self.inner().counter(events, wait);
        let inner = self.tag().control("cntr_open", format_args!("{events}, {wait}"), open)?;
        Ok(Arc::new(HookedCounter::new(self.tag().adopt("counter", inner))))
    }

    fn address_vector(self: Arc<Self>, attr: &AvAttr) -> Result<Arc<dyn AddressVector>> {
        let open = || self.inner().address_vector(attr);
        let inner = self.tag().control("av_open", format_args!("{attr:?}"), open)?;
        Ok(Arc::new(self.tag().adopt("address vector", inner)))
    }

    unsafe fn register(
        self: Arc<Self>,
        request: &Registration<'_>,
    ) -> Result<Arc<dyn MemoryRegion>> {
        // SAFETY: the wrapper keeps the region no longer than the caller does.
        let open = || unsafe { self.inner().register(request) };
        let arguments = format_args!("{:?}, {:?}", request.segments, request.access);
        let inner = self.tag().control("mr_reg", arguments, open)?;
        let region = self.tag().adopt("memory region", inner);
        self.tag().observer().registered(region.tag.object, region.inner.descriptor(), request);
        Ok(Arc::new(region))
    }

    fn atomic_limit(&self, class: AtomicClass, datatype: Datatype, op: AtomicOp) -> Result<usize> {
        let query = || self.domain.inner.atomic_limit(class, datatype, op);
        self.tag().control("query_atomic", format_args!("{class:?}, {datatype}, {op}"), query)
    }

    fn collective_limits(
        &self,
        kind: CollectiveOp,
        datatype: Datatype,
        op: AtomicOp,
    ) -> Result<(usize, usize)> {
        let query = || self.domain.inner.collective_limits(kind, datatype, op);
        self.tag().control("query_collective", format_args!("{kind}, {datatype}, {op}"), query)
    }

    unsafe fn defer(&self, deferred: &Deferred<'_>) -> Result<()> {
        let trigger = &unwrap_counter(deferred.trigger)?;
        let queue = |work: Work<'_>| {
            let arguments =
                format_args!("context {:#x}, threshold {}", deferred.id.0, deferred.threshold);
            // SAFETY: the caller's own work, with the provider's own objects.
            let defer =
                || unsafe { self.domain.inner.defer(&Deferred { trigger, work, ..*deferred }) };
            self.tag().control("queue_work", arguments, defer)
        };
        match deferred.work {
            Work::Triggered(endpoint, operation) => {
                let hooked = downcast::<HookedEndpoint>(endpoint.clone())?;
                let work = Work::Triggered(&hooked.endpoint.inner, operation);
                hooked.post_triggered(operation, &|| queue(work))
            }
            Work::Queued(endpoint, operation, counter) => {
                let hooked = downcast::<HookedEndpoint>(endpoint.clone())?;
                let counter = counter.map(unwrap_counter).transpose()?;
                queue(Work::Queued(&hooked.endpoint.inner, operation, counter.as_ref()))
            }
            Work::Set(counter, value) => queue(Work::Set(&unwrap_counter(counter)?, value)),
            Work::Add(counter, value) => queue(Work::Add(&unwrap_counter(counter)?, value)),
            _ => Err(weft_api::Errno::ENOSYS.into()),
        }
    }

    fn cancel_deferred(&self, id: Context) -> Result<()> {
        let cancel = || self.domain.inner.cancel_deferred(id);
        self.tag().control("cancel_work", format_args!("context {:#x}", id.0), cancel)
    }

    fn flush_deferred(&self, trigger: Option<&Arc<dyn Counter>>) -> Result<()> {
        let trigger = trigger.map(unwrap_counter).transpose()?;
        let flush = || self.domain.inner.flush_deferred(trigger.as_ref());
        self.tag().control("flush_work", format_args!(""), flush)
    }

    fn override_device_copy(&self, copy: Arc<dyn DeviceCopy>) -> Result<()> {
        let set = || self.domain.inner.override_device_copy(copy);
        self.tag().control("set_ops", format_args!("hmem_override_ops"), set)
    }
}

impl AddressVector for Hooked<dyn AddressVector> {
    fn format(&self) -> AddressFormat {
        self.inner.format()
    }

    fn address_len(&self) -> Option<usize> {
        self.inner.address_len()
    }

    fn insert(&self, address: &[u8], flags: AvFlags) -> Result<PeerId> {
        let text = std::fmt::from_fn(|f| f.write_str(&self.inner.display(address)));
        let insert = || self.inner.insert(address, flags);
        let peer = self.tag.control("av_insert", format_args!("{text}"), insert)?;
        self.tag.observer().inserted(self.tag.object, peer, &|| text.to_string());
        Ok(peer)
    }

    fn insert_service(
        &self,
        node: Option<&str>,
        service: Option<&str>,
        flags: AvFlags,
    ) -> Result<PeerId> {
        let insert = || self.inner.insert_service(node, service, flags);
        let peer =
            self.tag.control("av_insertsvc", format_args!("{node:?}, {service:?}"), insert)?;
        let text = || self.inner.lookup(peer).map(|it| self.inner.display(&it)).unwrap_or_default();
        self.tag.observer().inserted(self.tag.object, peer, &text);
        Ok(peer)
    }

    fn remove(&self, peer: PeerId) -> Result<()> {
        self.tag.control("av_remove", format_args!("peer {}", peer.0), || self.inner.remove(peer))
    }

    fn lookup(&self, peer: PeerId) -> Result<Address> {
        self.tag.control("av_lookup", format_args!("peer {}", peer.0), || self.inner.lookup(peer))
    }

    fn peers(&self) -> Result<Vec<PeerId>> {
        self.inner.peers()
    }

    fn set_user_id(&self, peer: PeerId, id: PeerId) -> Result<()> {
        let set = || self.inner.set_user_id(peer, id);
        self.tag.control("av_set_user_id", format_args!("peer {}, id {}", peer.0, id.0), set)
    }

    fn display(&self, address: &[u8]) -> String {
        self.inner.display(address)
    }
}

impl MemoryRegion for Hooked<dyn MemoryRegion> {
    fn key(&self) -> u64 {
        self.inner.key()
    }

    fn descriptor(&self) -> Descriptor {
        self.inner.descriptor()
    }

    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        let (resource, object) = unwrap_resource(resource)?;
        let bind = || self.inner.bind(resource, flags);
        self.tag.control("mr_bind", format_args!("{object}, {flags:?}"), bind)
    }

    fn enable(&self) -> Result<()> {
        self.tag.control("mr_enable", format_args!(""), || self.inner.enable())
    }

    fn refresh(&self, segments: &[Segment]) -> Result<()> {
        let refresh = || self.inner.refresh(segments);
        self.tag.control("mr_refresh", format_args!("{segments:?}"), refresh)
    }
}
