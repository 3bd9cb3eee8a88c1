//! `fid_domain`.

use weft_api::{
    AtomicClass, AuthKey, Bind, Caps, Datatype, Info, MemoryKind, MrMode, Segment, Version,
};

use crate::base_region::Bases;
use crate::directory::Registration;
use crate::event_queue::EventQueue;
use crate::fabric::{Fabric, description};
use crate::object::{pointer, unknown_command};
use crate::prelude::*;
use crate::{
    address_vector, completion_queue, counter, deferred, endpoint, kind, poll_set, region,
};

pub(crate) struct Domain {
    pub inner: Arc<dyn api::Domain>,
    pub version: Version,
    pub info: Info,
    /// For endpoints that bind no event queue of their own.
    pub events: Mutex<Option<Arc<dyn api::EventQueue>>>,
    /// From API 2.0 on, which has sub-regions.
    pub bases: Option<Bases>,
    _listed: Registration,
}

impl Domain {
    pub fn has_virtual_addresses(&self) -> bool {
        self.info.domain.mr_mode.intersects(MrMode::VIRT_ADDR | MrMode::BASIC)
    }

    pub fn has_device_memory(&self) -> bool {
        self.info.caps.contains(Caps::HMEM)
    }

    pub fn auth_key(&self) -> &AuthKey {
        &self.info.domain.auth_key
    }
}

pub(crate) unsafe fn open(
    fabric: &Object<Fabric>,
    info: *const fi_info,
    out: *mut *mut fid_domain,
    context: Context,
) -> Result<()> {
    headroom::charge(headroom::LARGE_OBJECT)?;
    let version = fabric.attr.api_version;
    // SAFETY: the caller's promise, which includes keeping to the threading level.
    let (out, info, inner) = unsafe {
        let (out, mut info) = (required_mut(out, "domain")?, description(info, version)?);
        let inner = fabric.inner.clone().domain(&info)?;
        // Kept, it would keep a listener's port bound after its closing.
        info.handle = None;
        (out, info, inner)
    };
    let fid = fid_domain {
        fid: Object::<Domain>::header(FI_CLASS_DOMAIN, context),
        ops: pointer(&OPERATIONS),
        mr: pointer(&region::REGISTRATION),
    };
    let domain = Object::open_named(context, |listed| {
        listed.describe(&fabric.attr, Some(info.domain.name.clone().unwrap_or_default()));
        let bases = (version >= Version::new(2, 0)).then(Bases::default);
        Ok((fid, Domain { inner, version, info, events: Mutex::default(), bases, _listed: listed }))
    })?;
    *out = domain.using(fabric).as_ptr();
    Ok(())
}

impl Kind for Domain {
    kind!(Domain, fid_domain, "domain");

    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        let queue = unsafe { Object::<EventQueue>::argument(other, "the object to bind") }?;
        if flags & FI_REG_MR != 0 {
            return lacks("memory registration is synchronous, so FI_REG_MR is not offered");
        }
        no_flags(flags & !(Bind::SEND | Bind::RECV).bits())?;
        *locked(&this.events) = Some(queue.inner.clone());
        this.using(queue);
        Ok(())
    }

    unsafe fn control(this: &Object<Self>, command: c_int, argument: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match command {
                FI_MAP_RAW_MR => region::map_raw_key(required(argument.cast(), "arg")?),
                FI_UNMAP_KEY => Ok(()),
                FI_QUEUE_WORK => deferred::queue(this, required(argument.cast(), "the work")?),
                FI_CANCEL_WORK => this.inner.cancel_deferred(Context(argument as usize)),
                FI_FLUSH_WORK => deferred::flush(this, argument),
                _ => unknown_command::<Self>(command),
            }
        }
    }

    unsafe fn set_operations(this: &Object<Self>, name: &str, table: *mut c_void) -> Result<()> {
        if name.as_bytes() != FI_SET_OPS_HMEM_OVERRIDE.to_bytes() {
            return lacks(&format!("a domain takes no operations named {name:?}"));
        }
        // SAFETY: the caller's promise; the table starts with its size.
        let table = unsafe { heap::prefix(table.cast(), *required(table.cast(), "ops")?) };
        match table.unwrap_or_default() {
            table @ fi_hmem_override_ops {
                copy_from_hmem_iov: Some(_),
                copy_to_hmem_iov: Some(_),
                ..
            } => this.inner.override_device_copy(Arc::new(DeviceCopy(table))),
            _ => Err(Errno::EINVAL.because("fi_hmem_override_ops needs its size and both copies")),
        }
    }
}

static OPERATIONS: fi_ops_domain = table!(fi_ops_domain {
    av_open: |domain, attr, out, context| {
        address_vector::open(Object::at(domain), attr, out, context)
    },
    cq_open: |domain, attr, out, context| {
        completion_queue::open(Object::at(domain), attr, out, context)
    },
    cntr_open: |domain, attr, out, context| counter::open(Object::at(domain), attr, out, context),
    poll_open: |domain, attr, out| poll_set::open(Object::at(domain), attr, out),
    endpoint: |domain, info, out, context| {
        endpoint::open(Object::at(domain), FI_CLASS_EP, info, out, context)
    },
    endpoint2: |domain, info, out, flags, context| {
        no_flags(flags)?;
        endpoint::open(Object::at(domain), FI_CLASS_EP, info, out, context)
    },
    scalable_ep: |domain, info, out, context| {
        endpoint::open(Object::at(domain), FI_CLASS_SEP, info, out, context)
    },
    stx_ctx: |domain, attr, out, context| {
        endpoint::open_shared_tx(Object::at(domain), attr, out.cast(), context)
    },
    srx_ctx: |domain, attr, out, context| {
        endpoint::open_shared_rx(Object::at(domain), attr, out, context)
    },
    xpu_ctx: |_domain, _attr, _out, _context| no_xpu(),
    query_atomic: |domain, datatype, op, attr, flags| {
        if flags & Flags::TAGGED.bits() != 0 {
            return lacks("atomics on tagged buffers are not offered");
        }
        no_flags(flags & !(FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC))?;
        let class = match flags {
            0 => AtomicClass::Base,
            FI_FETCH_ATOMIC => AtomicClass::Fetch,
            FI_COMPARE_ATOMIC => AtomicClass::Compare,
            _ => Err(Errno::EBADFLAGS.because("FI_FETCH_ATOMIC excludes FI_COMPARE_ATOMIC"))?,
        };
        let count = Object::<Domain>::at(domain).inner.atomic_limit(class, datatype, op)?;
        if let Some(attr) = attr.as_mut() {
            *attr = element_limits(count, datatype);
        }
        Ok(())
    },
    query_collective: |domain, kind, attr, flags| {
        no_flags(flags)?;
        let (domain, attr) = (Object::<Domain>::at(domain), required_mut(attr, "attr")?);
        let (count, members) = domain.inner.collective_limits(kind, attr.datatype, attr.op)?;
        (attr.datatype_attr, attr.max_members) = (element_limits(count, attr.datatype), members);
        Ok(())
    },
});

fn element_limits(count: usize, datatype: Datatype) -> fi_atomic_attr {
    fi_atomic_attr { count, size: datatype.size().unwrap_or_default() }
}

/// The application's copies, both of which are present.
struct DeviceCopy(fi_hmem_override_ops);

fn copied(status: Option<isize>, wanted: usize) -> Result<()> {
    match status.unwrap_or_default() {
        count if count as usize == wanted => Ok(()),
        error @ ..0 => Err(Errno::from_raw(error as i32).because("the application's copy failed")),
        count => Err(Errno::ETRUNC
            .because(format!("the application's copy moved {count} of {wanted} bytes"))),
    }
}

impl api::DeviceCopy for DeviceCopy {
    unsafe fn copy_from(
        &self,
        to: &mut [u8],
        kind: MemoryKind,
        device: u64,
        from: Segment,
    ) -> Result<()> {
        let len = to.len();
        // SAFETY: both ranges are valid, which is all that the application's copy may ask.
        let run = |copy: unsafe extern "C" fn(_, _, _, _, _, _, _) -> _| unsafe {
            copy(to.as_mut_ptr().cast(), len, kind, device, &raw const from, 1, 0)
        };
        copied(self.0.copy_from_hmem_iov.map(run), len)
    }

    unsafe fn copy_to(
        &self,
        kind: MemoryKind,
        device: u64,
        to: Segment,
        from: &[u8],
    ) -> Result<()> {
        // SAFETY: as above.
        let run = |copy: unsafe extern "C" fn(_, _, _, _, _, _, _) -> _| unsafe {
            copy(kind, device, &raw const to, 1, 0, from.as_ptr().cast(), from.len())
        };
        copied(self.0.copy_to_hmem_iov.map(run), from.len())
    }
}
