//! Domains and memory regions.

use std::any::Any;
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use weft_abi::*;
use weft_api::{
    AddressFormat, AddressVector, AtomicClass, AtomicOp, AvAttr, Bind, CollectiveOp,
    CompletionQueue, Context, Counter, CounterEvents, Datatype, Deferred, Descriptor, DeviceCopy,
    Domain, Endpoint, Errno, Handle, Info, MemoryRegion, Mode, MrFlags, QueueAttr, Registration,
    Resource, Result, RxAttr, Segment, Token, TxAttr, WaitObject, downcast,
};

use crate::addresses::ForeignVector;
use crate::contexts::Contexts;
use crate::endpoint::ForeignEndpoint;
use crate::events::ForeignEvents;
use crate::fabric::ForeignFabric;
use crate::listener::Request;
use crate::object::Object;
use crate::queue::{ForeignCounter, ForeignQueue};
use crate::{deferred, device_copy, lock};

pub struct ForeignDomain {
    pub object: Object<fid_domain>,
    pub fabric: Arc<ForeignFabric>,
    pub contexts: Contexts,
    /// Where there are any, every operation gets a context of ours.
    pub hidden_modes: Mode,
    pub format: AddressFormat,
    /// The length of the last address that an endpoint gave, or else of the offer's.
    pub address_len: AtomicUsize,
    device_copy: Mutex<Option<Arc<dyn DeviceCopy>>>,
}

/// What an object is bound to, kept until that object has closed.
#[derive(Default)]
pub struct Bindings(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Bindings {
    pub fn bind<T>(&self, object: &Object<T>, resource: Resource, flags: Bind) -> Result<()> {
        let flags = flags.bits();
        let kept: Arc<dyn Any + Send + Sync> = match resource {
            Resource::AddressVector(it) => {
                object.bind(&downcast::<ForeignVector>(it.clone())?.object, flags).map(|()| it)?
            }
            Resource::CompletionQueue(it) => {
                object.bind(downcast::<ForeignQueue>(it.clone())?.object(), flags).map(|()| it)?
            }
            Resource::Counter(it) => {
                object.bind(downcast::<ForeignCounter>(it.clone())?.object(), flags).map(|()| it)?
            }
            Resource::EventQueue(it) => {
                object.bind(downcast::<ForeignEvents>(it.clone())?.object(), flags).map(|()| it)?
            }
            Resource::Endpoint(it) => {
                object.bind(&downcast::<ForeignEndpoint>(it.clone())?.object, flags).map(|()| it)?
            }
            _ => return Err(Errno::ENOSYS.into()),
        };
        lock(&self.0).push(kept);
        Ok(())
    }

    pub fn find<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        lock(&self.0).iter().find_map(|bound| bound.clone().downcast().ok())
    }
}

impl ForeignDomain {
    pub fn open(fabric: Arc<ForeignFabric>, info: &Info) -> Result<Self> {
        let (parent, hidden_modes) = (fabric.object.raw(), fabric.hidden_modes(info));
        // SAFETY: the fabric is open.
        let object = unsafe {
            fabric.open_from(info, hidden_modes, |info, out| {
                call!((*parent).ops, domain(parent, info, out, Context(0)))
            })
        }?;
        let address = info.src_addr.as_deref().or(info.dest_addr.as_deref());
        Ok(Self {
            object,
            fabric,
            contexts: Contexts::default(),
            hidden_modes,
            format: info.addr_format,
            address_len: address.map_or(0, <[u8]>::len).into(),
            device_copy: Mutex::default(),
        })
    }
}

impl Domain for ForeignDomain {
    fn endpoint(self: Arc<Self>, info: &Info, token: Token) -> Result<Arc<dyn Endpoint>> {
        let parent = self.object.raw();
        // SAFETY: the domain is open.
        let object = unsafe {
            self.fabric.open_from(info, self.hidden_modes, |info, out| {
                call!((*parent).ops, endpoint(parent, info, out, Context(token.0)))
            })
        }?;
        if let Some(Handle::Request(request)) = &info.handle {
            downcast::<Request>(request.clone())?.answer();
        }
        Ok(ForeignEndpoint::new(object, self, None))
    }

    fn scalable_endpoint(self: Arc<Self>, info: &Info, token: Token) -> Result<Arc<dyn Endpoint>> {
        let parent = self.object.raw();
        // SAFETY: the domain is open.
        let object = unsafe {
            self.fabric.open_from(info, self.hidden_modes, |info, out| {
                call!((*parent).ops, scalable_ep(parent, info, out, Context(token.0)))
            })
        }?;
        Ok(ForeignEndpoint::new(object, self, None))
    }

    fn shared_tx(self: Arc<Self>, attr: &TxAttr) -> Result<Arc<dyn Endpoint>> {
        let (parent, mut attr) = (self.object.raw(), fi_tx_attr::from(attr));
        attr.mode |= self.hidden_modes;
        // SAFETY: the domain is open. The adapter reads no further than an `fid_stx` goes.
        let object = unsafe {
            Object::<fid_ep>::open(|out| {
                call!((*parent).ops, stx_ctx(parent, &mut attr, out.cast(), Context(0)))
            })
        }?;
        Ok(ForeignEndpoint::new(object, self, None))
    }

    fn shared_rx(self: Arc<Self>, attr: &RxAttr) -> Result<Arc<dyn Endpoint>> {
        let (parent, mut attr) = (self.object.raw(), fi_rx_attr::from(attr));
        attr.mode |= self.hidden_modes;
        // SAFETY: the domain is open.
        let object = unsafe {
            Object::open(|out| call!((*parent).ops, srx_ctx(parent, &mut attr, out, Context(0))))
        }?;
        Ok(ForeignEndpoint::new(object, self, None))
    }

    fn completion_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn CompletionQueue>> {
        Ok(Arc::new(ForeignQueue::open(self, attr)?))
    }

    fn counter(
        self: Arc<Self>,
        events: CounterEvents,
        wait: WaitObject,
    ) -> Result<Arc<dyn Counter>> {
        Ok(Arc::new(ForeignCounter::open(self, events, wait)?))
    }

    fn address_vector(self: Arc<Self>, attr: &AvAttr) -> Result<Arc<dyn AddressVector>> {
        Ok(Arc::new(ForeignVector::open(self, attr)?))
    }

    unsafe fn register(
        self: Arc<Self>,
        request: &Registration<'_>,
    ) -> Result<Arc<dyn MemoryRegion>> {
        let mut attr = fi_mr_attr {
            mr_iov: request.segments.as_ptr(),
            iov_count: request.segments.len(),
            access: request.access,
            offset: request.offset,
            requested_key: request.requested_key,
            iface: request.kind,
            device: fi_mr_device { reserved: request.device },
            ..Default::default()
        };
        let flags = request.flags - MrFlags::RETAIN;
        let dmabuf = request.dmabuf.zip(request.segments.first()).map(|(it, segment)| {
            let base_addr = segment.base.wrapping_sub(it.offset as usize).cast();
            fi_mr_dmabuf { fd: it.fd, offset: it.offset, len: segment.len, base_addr }
        });
        if flags.contains(MrFlags::DMABUF) {
            let missing = || Errno::EINVAL.because("FI_MR_DMABUF needs a dma-buf and a segment");
            attr.mr_iov = std::ptr::from_ref(dmabuf.as_ref().ok_or_else(missing)?).cast();
        }
        let parent = self.object.raw();
        // SAFETY: the domain is open; the memory is the caller's promise.
        let object = unsafe {
            Object::open(|out| call!((*parent).mr, regattr(parent.cast(), &attr, flags, out)))
        }?;
        Ok(Arc::new(Region { object, bindings: Bindings::default(), _domain: self }))
    }

    fn atomic_limit(&self, class: AtomicClass, datatype: Datatype, op: AtomicOp) -> Result<usize> {
        let flags = match class {
            AtomicClass::Base => 0,
            AtomicClass::Fetch => FI_FETCH_ATOMIC,
            AtomicClass::Compare => FI_COMPARE_ATOMIC,
        };
        let (domain, mut attr) = (self.object.raw(), fi_atomic_attr::default());
        // SAFETY: the domain is open, and the attributes are a local.
        unsafe { call!((*domain).ops, newer query_atomic(domain, datatype, op, &mut attr, flags)) }
            .map(|_| attr.count)
            .map_err(|_| Errno::EOPNOTSUPP.into())
    }

    fn collective_limits(
        &self,
        kind: CollectiveOp,
        datatype: Datatype,
        op: AtomicOp,
    ) -> Result<(usize, usize)> {
        let (domain, mut attr) =
            (self.object.raw(), fi_collective_attr { op, datatype, ..Default::default() });
        // SAFETY: the domain is open, and the attributes are a local.
        unsafe { call!((*domain).ops, newer query_collective(domain, kind, &mut attr, 0)) }?;
        Ok((attr.datatype_attr.count, attr.max_members))
    }

    unsafe fn defer(&self, deferred: &Deferred<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { deferred::queue(self, deferred) }
    }

    fn cancel_deferred(&self, id: Context) -> Result<()> {
        deferred::cancel(self, id)
    }

    fn flush_deferred(&self, trigger: Option<&Arc<dyn Counter>>) -> Result<()> {
        deferred::flush(self, trigger)
    }

    fn override_device_copy(&self, copy: Arc<dyn DeviceCopy>) -> Result<()> {
        let table = std::ptr::from_ref(device_copy::table(&copy)?).cast_mut().cast();
        let (fid, name) = (self.object.fid(), FI_SET_OPS_HMEM_OVERRIDE.as_ptr());
        // SAFETY: the domain is open, and the table is a static that the provider only reads.
        unsafe { call!((*fid).ops, newer ops_set(fid, name, 0, table, Context(0))) }?;
        *lock(&self.device_copy) = Some(copy);
        Ok(())
    }
}

struct Region {
    object: Object<fid_mr>,
    bindings: Bindings,
    _domain: Arc<ForeignDomain>,
}

impl MemoryRegion for Region {
    fn key(&self) -> u64 {
        // SAFETY: the region is open.
        unsafe { (*self.object.raw()).key }
    }

    fn descriptor(&self) -> Descriptor {
        // SAFETY: the region is open.
        unsafe { (*self.object.raw()).mem_desc }
    }

    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        self.bindings.bind(&self.object, resource, flags)
    }

    fn enable(&self) -> Result<()> {
        // SAFETY: the command takes no argument.
        match unsafe { self.object.control::<()>(FI_ENABLE, null_mut()) } {
            // The provider's regions need no such step.
            Err(error) if error.errno() == Errno::ENOSYS => Ok(()),
            outcome => outcome,
        }
    }

    fn refresh(&self, segments: &[Segment]) -> Result<()> {
        let attr = fi_mr_attr {
            mr_iov: segments.as_ptr(),
            iov_count: segments.len(),
            ..Default::default()
        };
        // SAFETY: the command takes this structure.
        unsafe { self.object.control(FI_REFRESH, &mut fi_mr_modify { flags: 0, attr }) }
    }
}
