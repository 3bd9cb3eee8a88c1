//! `fi_log` for C providers, and an application's logger, lent through `fi_open("logging")`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use weft_abi::*;
use weft_api::logging::{self, Level, Record, Sink, Subsystem};
use weft_api::{Errno, Result, Version};
use weft_export::{required, required_mut};

use crate::service::loan_operations;
use crate::{enter, intern, locked};

/// `None` for the core.
pub(crate) unsafe fn name_of<'a>(provider: *const fi_provider) -> Option<Cow<'a, str>> {
    // SAFETY: the provider is null or valid.
    unsafe { heap::text(provider.as_ref()?.name) }
}

/// Who logs, how much it matters and what it is about.
unsafe fn origin<'a>(
    provider: *const fi_provider,
    level: fi_log_level,
    subsystem: fi_log_subsys,
) -> (Cow<'a, str>, Level, Subsystem) {
    (
        // SAFETY: the caller's promise.
        unsafe { name_of(provider) }.unwrap_or("core".into()),
        Level::from_raw(level).unwrap_or(Level::Debug),
        Subsystem::from_raw(subsystem).unwrap_or(Subsystem::Core),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_log_enabled(
    provider: *const fi_provider,
    level: fi_log_level,
    subsystem: fi_log_subsys,
) -> c_int {
    enter("fi_log_enabled", || {
        // SAFETY: the caller's promise.
        let (name, level, subsystem) = unsafe { origin(provider, level, subsystem) };
        Ok(c_int::from(logging::enabled(&name, level, subsystem)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_log_ready(
    provider: *const fi_provider,
    level: fi_log_level,
    subsystem: fi_log_subsys,
    due: *mut u64,
) -> c_int {
    // SAFETY: the caller's promise; an imported logger is open.
    enter("fi_log_ready", || unsafe {
        let (name, level, subsystem) = origin(provider, level, subsystem);
        let due = required_mut(due, "showtime")?;
        let imported = locked(&CURRENT).and_then(|logger| logger.calls.ready);
        if let Some(ready) = imported {
            let flags = filter_flags(&name, subsystem);
            return Ok(ready(stand_in(&name), level as _, subsystem as _, flags, due));
        }
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let ready = now.as_millis() as u64 >= *due && logging::enabled(&name, level, subsystem);
        if ready {
            *due = (now + logging::interval()).as_millis() as u64;
        }
        Ok(c_int::from(ready))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn weft_log(
    provider: *const fi_provider,
    level: fi_log_level,
    subsystem: fi_log_subsys,
    function: *const c_char,
    line: c_int,
    message: *const c_char,
) {
    // SAFETY: the caller's promise.
    enter("fi_log", || unsafe {
        let (provider, level, subsystem) = origin(provider, level, subsystem);
        let function = &heap::text(function).unwrap_or_default();
        let (line, message) = (line as u32, &heap::text(message).unwrap_or_default());
        logging::emit(&Record { provider: &provider, level, subsystem, function, line, message });
        Ok(())
    })
}

static OPERATIONS: fi_ops = loan_operations(close);
static CURRENT: Mutex<Option<Logger>> = Mutex::new(None);

/// Callable until the application closes it. A call that it lacks is done our way.
#[derive(Clone, Copy)]
struct Logger {
    address: usize,
    calls: fi_ops_log,
}

/// A provider of that name to show to a logger, which may keep the pointer.
fn stand_in(name: &str) -> *const fi_provider {
    static PROVIDERS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
    let name = intern(name).as_ptr();
    let (version, fi_version) = (Version::PROVIDER, Version::API);
    let make =
        || heap::boxed(fi_provider { version, fi_version, name, ..Default::default() }) as usize;
    *locked(&PROVIDERS).entry(name as usize).or_insert_with(make) as _
}

fn filter_flags(provider: &str, subsystem: Subsystem) -> u64 {
    let left_out = !logging::chosen(provider, Level::Warn, subsystem);
    if left_out { FI_LOG_PROV_FILTERED } else { 0 }
}

impl Sink for Logger {
    fn enabled(&self, provider: &str, level: Level, subsystem: Subsystem, chosen: bool) -> bool {
        let Some(enabled) = self.calls.enabled else { return chosen };
        let flags = filter_flags(provider, subsystem);
        // SAFETY: the logger is open.
        unsafe { enabled(stand_in(provider), level as _, subsystem as _, flags) != 0 }
    }

    fn write(&self, record: &Record<'_>) {
        let Some(log) = self.calls.log else { return logging::print(record) };
        let &Record { provider, level, subsystem, function, line, message } = record;
        let message = format!("{}\n", message.trim_end().replace('\0', " "));
        let (message, function) = (CString::new(message).unwrap_or_default(), intern(function));
        let (function, message) = (function.as_ptr(), message.as_ptr());
        // SAFETY: the logger is open, and the strings outlast the call.
        unsafe { log(stand_in(provider), level as _, subsystem as _, function, line as _, message) }
    }
}

/// The last import wins.
pub(crate) unsafe fn import(lent: *mut fid) -> Result<()> {
    // SAFETY: the object is a logger, whose table starts with its size.
    let calls = unsafe {
        let table = (*lent.cast::<fid_logging>()).ops;
        heap::prefix(table, required(table, "the logger's ops")?.size).unwrap_or_default()
    };
    if calls.size < size_of::<fi_ops_log>() {
        return Err(Errno::EINVAL.because("the logger's ops->size is too small"));
    }
    // SAFETY: as above.
    unsafe { (*lent).ops = (&raw const OPERATIONS).cast_mut() };
    let logger = Logger { address: lent as usize, calls };
    *locked(&CURRENT) = Some(logger);
    logging::set_sink(Some(Arc::new(logger)));
    Ok(())
}

unsafe extern "C" fn close(lent: *mut fid) -> c_int {
    enter("fi_close", || {
        let ended = locked(&CURRENT).take_if(|logger| logger.address == lent as usize);
        if ended.is_some() {
            logging::set_sink(None);
        }
        Ok(())
    })
}
