//! `fi_open("weft_monitor")`: the process's one memory monitor, for Weft's own plug-ins.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use weft_abi::*;
use weft_api::{Context, Errno, Result};
use weft_export::required;
use weft_memory::{Monitor, Shared};

use crate::enter;
use crate::service::loan_operations;

static OPERATIONS: fi_ops = loan_operations(stay_open);
static CALLS: fi_ops_mem_monitor = fi_ops_mem_monitor {
    size: size_of::<fi_ops_mem_monitor>(),
    start: None,
    stop: None,
    subscribe: Some(subscribe),
    unsubscribe: Some(unsubscribe),
    valid: Some(valid),
};

/// `attr` is the plug-in's `fi_ops_mem_notify`, which is told of every change from now on.
pub(crate) unsafe fn open(attr: *mut c_void, len: usize, context: Context) -> Result<*mut fid> {
    let missing = || Errno::EINVAL.because("weft_monitor takes an fi_ops_mem_notify");
    if len != size_of::<fi_ops_mem_notify>() {
        return Err(missing());
    }
    // SAFETY: the caller's promise, for that length.
    let table = unsafe { required(attr.cast::<fi_ops_mem_notify>(), "attr") }?;
    let notify = table.notify.ok_or_else(missing)?;
    // SAFETY: a plug-in is never unloaded, and ignores the first argument.
    weft_memory::follow(move |at, len| unsafe { notify(std::ptr::null_mut(), at as _, len) })?;
    let fid =
        fid { fclass: FI_CLASS_MEM_MONITOR, context, ops: (&raw const OPERATIONS).cast_mut() };
    let export_ops = (&raw const CALLS).cast_mut();
    Ok(heap::boxed(fid_mem_monitor { fid, export_ops, ..Default::default() }).cast())
}

extern "C" fn stay_open(_: *mut fid) -> c_int {
    0
}

fn range(address: *const c_void, len: usize) -> Range<usize> {
    address as usize..(address as usize).saturating_add(len)
}

extern "C" fn subscribe(_: *mut fid_mem_monitor, address: *const c_void, len: usize) -> c_int {
    enter("subscribe", || Shared.watch(range(address, len)))
}

extern "C" fn unsubscribe(_: *mut fid_mem_monitor, address: *const c_void, len: usize) {
    Shared.unwatch(range(address, len));
}

extern "C" fn valid(_: *mut fid_mem_monitor, address: *const c_void, len: usize) -> bool {
    Shared.vouches_for(range(address, len))
}
