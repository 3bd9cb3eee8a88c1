//! The functions that `libfabric.so.1` exports. Those named `weft_*` are reached through
//! `symbols.c`, which adds symbol versions and formats variadic arguments.
//!
//! # Safety
//! Each function asks what libfabric's manual asks of the call that it serves.

mod discovery;
mod log;
mod monitor;
mod parameters;
mod service;
mod sharing;
mod text;

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use weft_api::Result;
use weft_export::{Answer, Status};

/// Runs an exported function. Any of them can be a process's first call, even before `main`.
fn enter<R: Status, T: Answer<R>>(call: &'static str, body: impl FnOnce() -> Result<T>) -> R {
    static STARTED: Once = Once::new();
    weft_export::guard(call, || {
        STARTED.call_once(weft_api::logging::install);
        body()
    })
}

/// Text as a C string that is never freed, since callers keep such pointers. Each text is kept once.
fn intern(text: &str) -> &'static CStr {
    static STRINGS: Mutex<BTreeSet<&CStr>> = Mutex::new(BTreeSet::new());
    let text = CString::new(text.replace('\0', " ")).unwrap_or_default();
    let mut strings = locked(&STRINGS);
    strings.get(&*text).copied().unwrap_or_else(|| {
        let kept = &*Box::leak(text.into_boxed_c_str());
        strings.insert(kept);
        kept
    })
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
