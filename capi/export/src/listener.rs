//! `fid_pep`, and the handles of the requests that it hears.

use weft_api::{ConnectionRequest, Handle, PassiveEndpoint};

use crate::directory::{self, Registration};
use crate::event_queue::EventQueue;
use crate::fabric::{Fabric, description};
use crate::object::{pointer, unknown_command};
use crate::prelude::*;
use crate::{connection, kind, option};

/// A request that has not been answered. Closing it rejects it.
pub(crate) struct Request {
    _listed: Registration,
}

impl Kind for Request {
    kind!(Request, fid, "connection request");
}

impl Request {
    pub fn open(request: Arc<dyn ConnectionRequest>) -> Result<*mut fid> {
        let object = Object::open_named(Context(0), |listed| {
            listed.stand_for(Handle::Request(request));
            Ok((Object::<Self>::header(FI_CLASS_CONNREQ, Context(0)), Self { _listed: listed }))
        });
        object.map(Object::as_ptr)
    }
}

pub(crate) struct Listener {
    inner: Arc<dyn PassiveEndpoint>,
    _listed: Registration,
}

impl Kind for Listener {
    kind!(Listener, fid_pep, "passive endpoint");

    unsafe fn bind(this: &Object<Self>, other: *mut fid, _flags: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        let queue = unsafe { Object::<EventQueue>::argument(other, "the object to bind") }?;
        this.inner.bind(queue.inner.clone())?;
        this.using(queue);
        Ok(())
    }

    unsafe fn control(this: &Object<Self>, command: c_int, argument: *mut c_void) -> Result<()> {
        if command != FI_BACKLOG {
            return unknown_command::<Self>(command);
        }
        // SAFETY: the caller's promise.
        let backlog = usize::try_from(*unsafe { required(argument.cast::<c_int>(), "arg") }?);
        this.inner
            .set_backlog(backlog.map_err(|_| Errno::EINVAL.because("the backlog is negative"))?)
    }
}

pub(crate) unsafe fn open(
    fabric: &Object<Fabric>,
    info: *const fi_info,
    out: *mut *mut fid_pep,
    context: Context,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (out, info) =
        unsafe { (required_mut(out, "pep")?, description(info, fabric.attr.api_version)?) };
    headroom::charge(headroom::LARGE_OBJECT)?;
    let fid = fid_pep {
        fid: Object::<Listener>::header(FI_CLASS_PEP, context),
        ops: pointer(&OPERATIONS),
        cm: pointer(&CONNECTIONS),
    };
    let listener = Object::open_named(context, |listed| {
        let inner = fabric.inner.clone().passive_endpoint(&info, listed.token())?;
        listed.stand_for(Handle::Listener(inner.clone()));
        Ok((fid, Listener { inner, _listed: listed }))
    })?;
    *out = listener.using(fabric).as_ptr();
    Ok(())
}

unsafe fn listener<'a, F>(pep: *const F) -> &'a dyn PassiveEndpoint {
    // SAFETY: the call came through a listener's table.
    unsafe { &*Object::<Listener>::at(pep.cast()).inner }
}

fn only_listens() -> Result<()> {
    lacks("a passive endpoint only listens")
}

static OPERATIONS: fi_ops_ep = table!(fi_ops_ep {
    getopt: |pep, level, name, value, len| {
        option::get(level, name, value, len, |option| listener(pep).option(option))
    },
    setopt: |_pep, _level, _name, _value, _len| {
        Err::<(), _>(Errno::ENOPROTOOPT.because("a passive endpoint has no option to set"))
    },
    cancel: |_pep, _context| only_listens(),
    tx_ctx: |_pep, _index, _attr, _out, _context| only_listens(),
    rx_ctx: |_pep, _index, _attr, _out, _context| only_listens(),
    tx_size_left: |_pep| only_listens(),
    rx_size_left: |_pep| only_listens(),
    export_xpu: |_pep, _flags, _out| only_listens(),
});

static CONNECTIONS: fi_ops_cm = table!(fi_ops_cm {
    setname: |pep, address, len| listener(pep).set_address(array(address.cast(), len, "addr")?),
    getname: |pep, out, len| connection::name(&listener(pep).address()?, out, len),
    listen: |pep| listener(pep).listen(),
    reject: |pep, handle, data, len| {
        let Some(Handle::Request(request)) = directory::handle(handle) else {
            return Err(Errno::EINVAL.because("the handle is not an open connection request"));
        };
        listener(pep).reject(request, array(data.cast(), len, "param")?)?;
        Object::<Request>::close(handle)
    },
    getpeer: |_pep, _out, _len| only_listens(),
    connect: |_pep, _address, _data, _len| only_listens(),
    accept: |_pep, _data, _len| only_listens(),
    shutdown: |_pep, _flags| only_listens(),
    join: |_pep, _address, _flags, _out, _context| only_listens(),
});
