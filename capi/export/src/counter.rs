//! `fid_cntr`.

use std::time::Duration;

use crate::domain::Domain;
use crate::entry::missing;
use crate::kind;
use crate::object::pointer;
use crate::prelude::*;
use crate::wait::Waiting;

pub(crate) struct Counter {
    pub inner: Arc<dyn api::Counter>,
    waiting: Waiting,
}

impl Kind for Counter {
    kind!(Counter, fid_cntr, "counter");

    unsafe fn control(this: &Object<Self>, command: c_int, argument: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match command {
                // No flag is defined for a counter.
                FI_GETOPSFLAG => {
                    required_mut(argument.cast::<u64>(), "arg").map(|flags| *flags = 0)
                }
                FI_SETOPSFLAG => no_flags(*required(argument.cast(), "arg")?),
                _ => this.waiting.control::<Self>(command, argument),
            }
        }
    }
}

pub(crate) unsafe fn open(
    domain: &Object<Domain>,
    attr: *const fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: Context,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (attr, out) = unsafe { (fi_cntr_attr::before_xpu(attr), required_mut(out, "cntr")?) };
    let attr = attr.ok_or_else(|| missing("attr"))?;
    no_peer(attr.flags)?;
    no_flags(attr.flags)?;
    let open = |wait| {
        let counter = domain.inner.clone().counter(attr.events, wait)?;
        Ok((counter.clone(), counter as _))
    };
    // SAFETY: the caller's promise.
    let (inner, waiting) = unsafe { Waiting::open(attr.wait_obj, attr.wait_set, open) }?;
    let header = Object::<Counter>::header(FI_CLASS_CNTR, context);
    let fid = fid_cntr { fid: header, ops: pointer(&OPERATIONS) };
    *out = Object::open(fid, Counter { inner, waiting }).using(domain).as_ptr();
    Ok(())
}

static OPERATIONS: fi_ops_cntr = table!(data path: fi_ops_cntr {
    read: |counter| Ok(Object::<Counter>::at(counter).inner.read()),
    readerr: |counter| Ok(Object::<Counter>::at(counter).inner.read_errors()),
    add: |counter, value| Object::<Counter>::at(counter).inner.add(value),
    set: |counter, value| Object::<Counter>::at(counter).inner.set(value),
    adderr: |counter, value| Object::<Counter>::at(counter).inner.add_errors(value),
    seterr: |counter, value| Object::<Counter>::at(counter).inner.set_errors(value),
    export_xpu: |_counter, _flags, _out| no_xpu(),
    wait: |counter, threshold, timeout| {
        let timeout = u64::try_from(timeout).ok().map(Duration::from_millis);
        Object::<Counter>::at(counter).inner.wait(threshold, timeout)
    },
});
