//! The core's memory monitor. Two in one process would fight over the same pages and functions.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use weft_abi::{fi_ops_mem_monitor, fi_ops_mem_notify, fid_mem_monitor};
use weft_api::{Context, Errno, Result};
use weft_import::Core;
use weft_memory::Monitor;

struct Shared {
    address: usize,
    calls: fi_ops_mem_monitor,
}

/// libfabric's core has no such service, and the plug-in then has a monitor of its own.
pub fn share(core: &Core) {
    let Some(open) = core.open else { return };
    let mut ours = fi_ops_mem_notify { size: size_of::<fi_ops_mem_notify>(), notify: Some(notify) };
    let (attr, mut theirs) = ((&raw mut ours).cast(), std::ptr::null_mut());
    // SAFETY: the service takes this table, and gives a monitor that lasts as long as the process.
    let shared = unsafe {
        if open(core.version, c"weft_monitor".as_ptr(), attr, ours.size, 0, &mut theirs, Context(0))
            != 0
        {
            return;
        }
        Shared { address: theirs as usize, calls: *(*theirs.cast::<fid_mem_monitor>()).export_ops }
    };
    std::mem::forget(weft_memory::import(Arc::new(shared)));
}

extern "C" fn notify(_: *mut fid_mem_monitor, address: *const c_void, len: usize) {
    weft_memory::invalidate(address as usize, len);
}

impl Monitor for Shared {
    fn watch(&self, pages: Range<usize>) -> Result<()> {
        let subscribe = self.calls.subscribe.ok_or(Errno::ENOSYS)?;
        // SAFETY: the monitor is open.
        match unsafe { subscribe(self.address as _, pages.start as _, pages.len()) } {
            0 => Ok(()),
            status => Err(Errno::from_raw(status).because("the core's monitor cannot watch it")),
        }
    }

    fn unwatch(&self, pages: Range<usize>) {
        if let Some(unsubscribe) = self.calls.unsubscribe {
            // SAFETY: the monitor is open.
            unsafe { unsubscribe(self.address as _, pages.start as _, pages.len()) }
        }
    }

    fn vouches_for(&self, range: Range<usize>) -> bool {
        // SAFETY: the monitor is open.
        self.calls
            .valid
            .is_some_and(|valid| unsafe { valid(self.address as _, range.start as _, range.len()) })
    }
}
