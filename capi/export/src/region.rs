//! `fid_mr`: registration, and keys in raw form, which are the eight bytes of the plain key.

use std::mem::offset_of;
use std::sync::{Once, OnceLock};

use weft_api::{Bind, DmaBuf, MemoryKind, MrFlags, Registration, Resource, Segment, Version};

use crate::base_region::{Base, Listed};
use crate::counter::Counter;
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::kind;
use crate::object::unknown_command;
use crate::prelude::*;

pub(crate) struct Region {
    inner: Arc<dyn api::MemoryRegion>,
    /// The address that peers give for the first byte.
    base: u64,
    listed: OnceLock<Listed>,
}

pub(crate) static REGISTRATION: fi_ops_mr = table!(fi_ops_mr {
    reg: |domain, buf, len, access, offset, requested_key, flags, out, context| {
        let segment = Segment { base: buf.cast_mut().cast(), len };
        let (mr_iov, rest) = (&raw const segment, fi_mr_attr::default());
        let attr =
            fi_mr_attr { mr_iov, iov_count: 1, access, offset, requested_key, context, ..rest };
        register(Object::at(domain.cast()), &attr, flags - MrFlags::DMABUF, out)
    },
    regv: |domain, mr_iov, iov_count, access, offset, requested_key, flags, out, context| {
        let rest = fi_mr_attr::default();
        let attr = fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, ..rest };
        register(Object::at(domain.cast()), &attr, flags - MrFlags::DMABUF, out)
    },
    regattr: |domain, attr, flags, out| {
        let domain = Object::<Domain>::at(domain.cast());
        let size = if domain.version < Version::new(1, 5) {
            offset_of!(fi_mr_attr, auth_key_size)
        } else if domain.version < Version::new(1, 10) || !domain.has_device_memory() {
            offset_of!(fi_mr_attr, iface)
        } else {
            offset_of!(fi_mr_attr, hmem_data)
        };
        let mut ours = heap::prefix(attr, size).ok_or_else(|| crate::entry::missing("attr"))?;
        if domain.bases.is_some() {
            ours.base_mr = (*attr).base_mr;
        }
        register(domain, &ours, flags, out)
    },
});

unsafe fn register(
    domain: &Object<Domain>,
    attr: &fi_mr_attr,
    flags: MrFlags,
    out: *mut *mut fid_mr,
) -> Result<()> {
    // SAFETY: the caller's promise, which covers the memory; the flags say what `mr_iov` is, and
    // each runtime's number for a device is an `int`.
    unsafe {
        let out = required_mut(out, "mr")?;
        let auth_key = heap::slice(attr.auth_key, attr.auth_key_size);
        if !auth_key.is_empty() && auth_key != domain.auth_key().0 {
            return Err(Errno::EINVAL.because("a region cannot have an auth_key of its own"));
        }
        let mapped;
        let (segments, dmabuf) = if flags.contains(MrFlags::DMABUF) {
            let [buffer] = *array(attr.mr_iov.cast::<fi_mr_dmabuf>(), attr.iov_count, "dmabuf")?
            else {
                return Err(Errno::EINVAL.because("FI_MR_DMABUF takes exactly one buffer"));
            };
            let base = buffer.base_addr.cast::<u8>().wrapping_add(buffer.offset as usize);
            mapped = [Segment { base, len: buffer.len }];
            (&mapped[..], Some(DmaBuf { fd: buffer.fd, offset: buffer.offset }))
        } else {
            (array(attr.mr_iov, attr.iov_count, "iov")?, None)
        };
        let device = if attr.iface == MemoryKind::SYSTEM { 0 } else { attr.device.cuda as u64 };
        let whole = base_of(domain, attr.base_mr);
        let (kind, device) = match &whole {
            None => (attr.iface, device),
            Some(_) if dmabuf.is_some() => {
                Err(Errno::EINVAL.because("FI_MR_DMABUF excludes base_mr"))?
            }
            Some(whole) if whole.contains(segments) => (whole.kind, whole.device),
            Some(_) => Err(Errno::EINVAL.because("the sub-region reaches outside its base_mr"))?,
        };
        let mut request = Registration::new(segments, attr.access)
            .with_offset(attr.offset)
            .with_key(attr.requested_key)
            .with_flags(flags - MrFlags::RETAIN)
            .on_device(kind, device);
        request.dmabuf = dmabuf;
        headroom::charge(size_of::<Object<Region>>())?;
        let inner = domain.inner.clone().register(&request)?;
        let base = match segments.first() {
            Some(first) if domain.has_virtual_addresses() => first.base as u64,
            _ => attr.offset,
        };
        let fid = fid_mr {
            fid: Object::<Region>::header(FI_CLASS_MR, attr.context),
            mem_desc: inner.descriptor(),
            key: inner.key(),
        };
        let region = Object::open(fid, Region { inner, base, listed: OnceLock::new() });
        *out = region.using(domain).as_ptr();
        if let Some(bases) = &domain.bases {
            region.listed.get_or_init(|| bases.list(*out, Base::new(segments, kind, device)));
        }
        if whole.is_some() {
            region.using(Object::<Region>::at(attr.base_mr));
        }
    }
    Ok(())
}

fn base_of(domain: &Domain, base_mr: *const fid_mr) -> Option<Base> {
    let found = domain.bases.as_ref().filter(|_| !base_mr.is_null())?.find(base_mr);
    if found.is_none() {
        static WARNED: Once = Once::new();
        WARNED
            .call_once(|| tracing::warn!("base_mr is no region of this domain; it counts as NULL"));
    }
    found
}

impl Kind for Region {
    kind!(Region, fid_mr, "memory region");

    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        let endpoint = unsafe { Object::<Endpoint>::find(other) };
        let resource = match endpoint {
            Some(endpoint) => Resource::Endpoint(endpoint.inner.arc().clone()),
            None => {
                // SAFETY: the caller's promise.
                let counter = unsafe { Object::<Counter>::argument(other, "bfid") }?;
                Resource::Counter(counter.inner.clone())
            }
        };
        this.inner.bind(resource, Bind::from_bits_retain(flags))?;
        // The region keeps the provider's endpoint open, receives and all. A counter does no harm.
        if let Some(endpoint) = endpoint {
            this.using(endpoint);
        }
        Ok(())
    }

    unsafe fn control(this: &Object<Self>, command: c_int, argument: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match command {
                FI_ENABLE => {
                    this.inner.enable()?;
                    // A foreign provider may choose the key only now.
                    (*this.as_ptr()).key = this.inner.key();
                    Ok(())
                }
                FI_GET_RAW_MR => this.raw_key(required(argument.cast(), "arg")?),
                FI_GET_MR_XPU_DESC => no_xpu(),
                FI_REFRESH => {
                    let attr = &raw const (*argument.cast::<fi_mr_modify>()).attr;
                    this.inner.refresh(array((*attr).mr_iov, (*attr).iov_count, "iov")?)
                }
                _ => unknown_command::<Self>(command),
            }
        }
    }
}

impl Region {
    unsafe fn raw_key(&self, attr: &fi_mr_raw_attr) -> Result<()> {
        no_flags(attr.flags)?;
        let key = self.inner.key().to_le_bytes();
        // SAFETY: the caller's promise.
        unsafe {
            if std::mem::replace(required_mut(attr.key_size, "key_size")?, key.len()) < key.len() {
                return Err(Errno::ETOOSMALL.because("a raw key has 8 bytes"));
            }
            *required_mut(attr.raw_key.cast(), "raw_key")? = key;
            *required_mut(attr.base_addr, "base_addr")? = self.base;
        }
        Ok(())
    }
}

pub(crate) unsafe fn map_raw_key(map: &fi_mr_map_raw) -> Result<()> {
    no_flags(map.flags)?;
    // SAFETY: the caller's promise.
    unsafe {
        let key = array(map.raw_key, map.key_size, "raw_key")?.try_into();
        let key = key.map_err(|_| Errno::EINVAL.because("a raw key has 8 bytes"))?;
        *required_mut(map.key, "key")? = u64::from_le_bytes(key);
    }
    Ok(())
}
