//! An application's memory monitor, lent to the registration cache through `fi_open("mr_cache")`.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use weft_abi::*;
use weft_api::{Errno, Result};
use weft_export::required;
use weft_memory::{Import, Monitor};

use crate::service::loan_operations;
use crate::{enter, locked};

static OPERATIONS: fi_ops = loan_operations(close);
static NOTIFY: fi_ops_mem_notify =
    fi_ops_mem_notify { size: size_of::<fi_ops_mem_notify>(), notify: Some(notify) };

static CURRENT: Mutex<Option<(Import, Lent)>> = Mutex::new(None);

/// Valid until the application closes it.
#[derive(Clone, Copy)]
struct Lent {
    address: usize,
    calls: fi_ops_mem_monitor,
}

impl Lent {
    fn fid(&self) -> *mut fid_mem_monitor {
        self.address as *mut _
    }
}

fn checked(status: c_int, action: &str) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Errno::from_raw(status).because(format!("the imported monitor cannot {action}"))),
    }
}

impl Monitor for Lent {
    fn watch(&self, pages: Range<usize>) -> Result<()> {
        let Some(subscribe) = self.calls.subscribe else { return Ok(()) };
        // SAFETY: the monitor is open.
        checked(unsafe { subscribe(self.fid(), pages.start as _, pages.len()) }, "subscribe")
    }

    fn unwatch(&self, pages: Range<usize>) {
        if let Some(unsubscribe) = self.calls.unsubscribe {
            // SAFETY: the monitor is open.
            unsafe { unsubscribe(self.fid(), pages.start as _, pages.len()) }
        }
    }

    fn vouches_for(&self, range: Range<usize>) -> bool {
        // SAFETY: the monitor is open.
        self.calls
            .valid
            .is_none_or(|valid| unsafe { valid(self.fid(), range.start as _, range.len()) })
    }
}

pub(crate) unsafe fn import(lent: *mut fid) -> Result<()> {
    let monitor = lent.cast::<fid_mem_monitor>();
    let mut current = locked(&CURRENT);
    // SAFETY: the object is a monitor, whose table starts with its size.
    unsafe {
        let table = (*monitor).export_ops;
        let calls = heap::prefix(table, required(table, "export_ops")?.size).unwrap_or_default();
        if current.is_some() {
            return Err(Errno::EBUSY.because("a memory monitor is imported already"));
        }
        (*monitor).fid.ops = (&raw const OPERATIONS).cast_mut();
        (*monitor).import_ops = (&raw const NOTIFY).cast_mut();
        checked(calls.start.map_or(0, |start| start(monitor)), "start")?;
        let lent = Lent { address: monitor as usize, calls };
        *current = Some((weft_memory::import(Arc::new(lent))?, lent));
    }
    Ok(())
}

unsafe extern "C" fn close(monitor: *mut fid) -> c_int {
    enter("fi_close", || {
        let ended = locked(&CURRENT).take_if(|(_, lent)| lent.address == monitor as usize);
        if let Some((import, lent)) = ended {
            drop(import);
            if let Some(stop) = lent.calls.stop {
                // SAFETY: the monitor is open until this call returns.
                unsafe { stop(lent.fid()) }
            }
        }
        Ok(())
    })
}

/// Runs inside the application's `free`, so it neither locks nor allocates.
extern "C" fn notify(_: *mut fid_mem_monitor, address: *const c_void, len: usize) {
    weft_memory::invalidate(address as usize, len);
}
