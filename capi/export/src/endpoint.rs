//! `fid_ep`: endpoints, their contexts and their aliases, which differ only in default flags.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use weft_api::{AddressFormat, Bind, EndpointType, Handle, Info, Resource, Token};

use crate::address_vector::AddressVector;
use crate::completion_queue::CompletionQueue;
use crate::counter::Counter;
use crate::directory::Registration;
use crate::domain::Domain;
use crate::event_queue::EventQueue;
use crate::fabric::description;
use crate::listener::Request;
use crate::object::{pointer, unknown_command};
use crate::prelude::*;
use crate::{atomic, collective, connection, kind, message, option, rma};

/// Flags that the call itself chooses, whatever the application passes.
pub(crate) const RESERVED: Flags = Flags::SILENT.union(Flags::TAGGED).union(Flags::MSG);

/// The flags of the calls that take none.
pub(crate) struct Defaults(AtomicU64);

impl Defaults {
    fn new(flags: Flags) -> Self {
        Self(AtomicU64::new((flags - RESERVED - Flags::SEND - Flags::RECV).bits()))
    }

    #[inline(always)]
    pub fn get(&self) -> Flags {
        Flags::from_bits_retain(self.0.load(Relaxed))
    }
}

/// What an endpoint passes on to its contexts and aliases.
#[derive(Clone, Copy)]
pub(crate) struct Profile {
    pub format: AddressFormat,
    /// The length of its addresses, where the description gave one.
    pub address_len: Option<usize>,
    tx: Flags,
    rx: Flags,
}

impl Profile {
    fn of(info: &Info) -> Self {
        Self {
            format: info.addr_format,
            address_len: info.dest_addr.as_ref().or(info.src_addr.as_ref()).map(|it| it.len()),
            tx: info.tx.op_flags,
            rx: info.rx.op_flags,
        }
    }
}

pub(crate) struct Endpoint {
    pub inner: Shared<dyn api::Endpoint>,
    pub tx: Defaults,
    pub rx: Defaults,
    pub profile: Profile,
    /// Null for a shared transmit context, which MPICH closes after its domain.
    domain: *const Object<Domain>,
    has_events: AtomicBool,
    _listed: Registration,
}

fn create<'a>(
    domain: &Object<Domain>,
    (class, context): (usize, Context),
    profile: Profile,
    open: impl FnOnce(Token) -> Result<Arc<dyn api::Endpoint>>,
) -> Result<&'a Object<Endpoint>> {
    headroom::charge(headroom::LARGE_OBJECT)?;
    let fid = fid_ep {
        fid: Object::<Endpoint>::header(class, context),
        ops: pointer(&OPERATIONS),
        cm: pointer(&connection::OPERATIONS),
        msg: pointer(&message::UNTAGGED),
        rma: pointer(&rma::OPERATIONS),
        tagged: pointer(&message::TAGGED),
        atomic: pointer(&atomic::OPERATIONS),
        collective: pointer(&collective::OPERATIONS),
    };
    let holds_domain = class != FI_CLASS_STX_CTX;
    let endpoint = Object::open_named(context, |listed| {
        let endpoint = Endpoint {
            inner: Shared::new(open(listed.token())?),
            tx: Defaults::new(profile.tx),
            rx: Defaults::new(profile.rx),
            profile,
            domain: if holds_domain { domain } else { std::ptr::null() },
            has_events: AtomicBool::new(class != FI_CLASS_EP),
            _listed: listed,
        };
        Ok((fid, endpoint))
    })?;
    Ok(if holds_domain { endpoint.using(domain) } else { endpoint })
}

pub(crate) unsafe fn open(
    domain: &Object<Domain>,
    class: usize,
    info: *const fi_info,
    out: *mut *mut fid_ep,
    context: Context,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (out, ours) = unsafe { (required_mut(out, "ep")?, description(info, domain.version)?) };
    // SAFETY: `description` has checked the pointer.
    let handle = unsafe { (*info).handle };
    if !handle.is_null() && ours.handle.is_none() && ours.endpoint.kind == EndpointType::MSG {
        return Err(Errno::EINVAL.because("info->handle is not an open request or listener"));
    }
    let open = |token| match class {
        FI_CLASS_SEP => domain.inner.clone().scalable_endpoint(&ours, token),
        _ => domain.inner.clone().endpoint(&ours, token),
    };
    *out = create(domain, (class, context), Profile::of(&ours), open)?.as_ptr();
    match ours.handle {
        // SAFETY: the directory knows the handle as a request, which the endpoint has taken over.
        Some(Handle::Request(_)) => unsafe { Object::<Request>::close(handle) },
        _ => Ok(()),
    }
}

/// Transmit attributes, which a program for an API before 1.9 has without `tclass`.
unsafe fn tx_attr(attr: *const fi_tx_attr, version: api::Version) -> Option<api::TxAttr> {
    let is_old = version < api::Version::new(1, 9);
    let size =
        if is_old { std::mem::offset_of!(fi_tx_attr, tclass) } else { size_of::<fi_tx_attr>() };
    // SAFETY: the caller's promise.
    unsafe { Some(heap::prefix(attr, size)?.read()) }
}

pub(crate) unsafe fn open_shared_tx(
    domain: &Object<Domain>,
    attr: *const fi_tx_attr,
    out: *mut *mut fid_ep,
    context: Context,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (attr, out) = unsafe { (tx_attr(attr, domain.version), required_mut(out, "stx")?) };
    let attr = attr.unwrap_or_else(|| domain.info.tx.clone());
    let profile = Profile { tx: attr.op_flags, ..Profile::of(&domain.info) };
    let open = |_| domain.inner.clone().shared_tx(&attr);
    *out = create(domain, (FI_CLASS_STX_CTX, context), profile, open)?.as_ptr();
    Ok(())
}

pub(crate) unsafe fn open_shared_rx(
    domain: &Object<Domain>,
    attr: *const fi_rx_attr,
    out: *mut *mut fid_ep,
    context: Context,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (attr, out) = unsafe { (attr.as_ref().map(|it| it.read()), required_mut(out, "rx_ep")?) };
    let attr = attr.unwrap_or_else(|| domain.info.rx.clone());
    no_peer(attr.op_flags.bits())?;
    let profile = Profile { rx: attr.op_flags, ..Profile::of(&domain.info) };
    let open = |_| domain.inner.clone().shared_rx(&attr);
    *out = create(domain, (FI_CLASS_SRX_CTX, context), profile, open)?.as_ptr();
    Ok(())
}

impl Endpoint {
    /// The endpoint whose own table the call came through.
    #[inline(always)]
    pub unsafe fn at<'a>(ep: *const fid_ep) -> &'a Object<Self> {
        // SAFETY: the caller's promise.
        unsafe { Object::at(ep) }
    }

    pub fn domain(&self) -> Result<&Object<Domain>> {
        // SAFETY: an endpoint that knows its domain keeps it open.
        unsafe { self.domain.as_ref() }.ok_or_else(|| {
            Errno::ENOSYS.because("a shared transmit context is only for endpoints to bind")
        })
    }

    /// Binds the domain's event queue, if the endpoint has none of its own.
    pub fn inherit_events(&self) -> Result<()> {
        let events = self.domain().ok().and_then(|domain| locked(&domain.events).clone());
        match events {
            Some(queue) if !self.has_events.swap(true, Relaxed) => {
                self.inner.bind(Resource::EventQueue(queue), Bind::empty())
            }
            _ => Ok(()),
        }
    }

    fn direction(&self, flags: Flags) -> Result<&Defaults> {
        match flags & (Flags::SEND | Flags::RECV) {
            Flags::SEND => Ok(&self.tx),
            Flags::RECV => Ok(&self.rx),
            _ => Err(Errno::EINVAL.because("the flags need either FI_TRANSMIT or FI_RECV")),
        }
    }

    fn set_defaults(&self, flags: Flags) -> Result<()> {
        self.direction(flags)?.0.store(Defaults::new(flags).get().bits(), Relaxed);
        Ok(())
    }

    fn inheritance(&self) -> Profile {
        Profile { tx: self.tx.get(), rx: self.rx.get(), ..self.profile }
    }
}

impl Kind for Endpoint {
    kind!(Endpoint, fid_ep, "endpoint");

    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result<()> {
        fn bind<T: Kind>(
            this: &Object<Endpoint>,
            other: &Object<T>,
            resource: Resource,
            flags: u64,
        ) -> Result<()> {
            this.inner.bind(resource, Bind::from_bits_retain(flags))?;
            this.using(other);
            Ok(())
        }
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(it) = Object::<CompletionQueue>::find(other) {
                bind(this, it, Resource::CompletionQueue(it.inner.arc().clone()), flags)
            } else if let Some(it) = Object::<AddressVector>::find(other) {
                bind(this, it, Resource::AddressVector(it.inner.clone()), flags)
            } else if let Some(it) = Object::<Counter>::find(other) {
                bind(this, it, Resource::Counter(it.inner.clone()), flags)
            } else if let Some(it) = Object::<Endpoint>::find(other) {
                bind(this, it, Resource::Endpoint(it.inner.arc().clone()), flags)
            } else if let Some(it) = Object::<EventQueue>::find(other) {
                bind(this, it, Resource::EventQueue(it.inner.clone()), flags)?;
                this.has_events.store(true, Relaxed);
                Ok(())
            } else {
                Err(Errno::EINVAL.because(
                    "an endpoint binds only its own provider's queues, counters, address vectors \
                     and shared contexts",
                ))
            }
        }
    }

    fn open_operations(this: &Object<Self>, name: &str, context: Context) -> Option<*mut c_void> {
        crate::profile::open(this.inner.arc(), name, context)
    }

    unsafe fn control(this: &Object<Self>, command: c_int, argument: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match command {
                FI_ENABLE => this.inherit_events().and_then(|()| this.inner.enable()),
                FI_SETOPSFLAG => this.set_defaults(*required(argument.cast(), "arg")?),
                FI_GETOPSFLAG => {
                    let flags = required_mut(argument.cast(), "arg")?;
                    *flags = this.direction(*flags)?.get();
                    Ok(())
                }
                FI_ALIAS => {
                    let request = required(argument.cast::<fi_alias>(), "arg")?;
                    let out = required_mut(request.fid, "alias_fid")?;
                    let flags = Flags::from_bits_retain(request.flags);
                    this.direction(flags)?;
                    let identity = ((*this.as_ptr()).fid.fclass, this.context());
                    let same = |_| Ok(this.inner.arc().clone());
                    let alias = create(this.domain()?, identity, this.inheritance(), same)?;
                    alias.has_events.store(true, Relaxed);
                    *out = alias.using(this).as_ptr().cast();
                    alias.set_defaults(flags)
                }
                _ => unknown_command::<Self>(command),
            }
        }
    }
}

fn context_index(index: c_int) -> Result<usize> {
    index.try_into().map_err(|_| Errno::EINVAL.because(format!("there is no context {index}")))
}

static OPERATIONS: fi_ops_ep = table!(fi_ops_ep {
    cancel: |ep, context| match Endpoint::at(ep.cast()).inner.cancel(context) {
        // The operation has finished or started, and its completion tells how it went.
        Err(error) if error.errno() == Errno::ENOENT => Ok(()),
        other => other,
    },
    getopt: |ep, level, name, value, len| {
        option::get(level, name, value, len, |option| Endpoint::at(ep.cast()).inner.option(option))
    },
    setopt: |ep, level, name, value, len| {
        let (option, value) = option::read(level, name, value, len)?;
        Endpoint::at(ep.cast()).inner.set_option(option, value)
    },
    tx_ctx: |sep, index, attr, out, context| {
        let (sep, out) = (Endpoint::at(sep), required_mut(out, "tx_ep")?);
        let (attr, mut profile) = (tx_attr(attr, sep.domain()?.version), sep.inheritance());
        profile.tx = attr.as_ref().map_or(profile.tx, |attr| attr.op_flags);
        let open = |_| sep.inner.arc().clone().tx_context(context_index(index)?, attr.as_ref());
        *out =
            create(sep.domain()?, (FI_CLASS_TX_CTX, context), profile, open)?.using(sep).as_ptr();
        Ok(())
    },
    rx_ctx: |sep, index, attr, out, context| {
        let (sep, out) = (Endpoint::at(sep), required_mut(out, "rx_ep")?);
        let (attr, mut profile) = (attr.as_ref().map(|attr| attr.read()), sep.inheritance());
        profile.rx = attr.as_ref().map_or(profile.rx, |attr| attr.op_flags);
        let open = |_| sep.inner.arc().clone().rx_context(context_index(index)?, attr.as_ref());
        *out =
            create(sep.domain()?, (FI_CLASS_RX_CTX, context), profile, open)?.using(sep).as_ptr();
        Ok(())
    },
    tx_size_left: |ep| Ok(Endpoint::at(ep).inner.room()?.0),
    rx_size_left: |ep| Ok(Endpoint::at(ep).inner.room()?.1),
    export_xpu: |_ep, _flags, _out| no_xpu(),
});
