//! The settings of the registration cache.

use weft_api::settings::{Definition, Setting};

use crate::Limits;

static MAX_COUNT: Setting<usize> = Setting::new(
    "FI_MR_CACHE_MAX_COUNT",
    "1024",
    "The most registrations that a domain keeps for reuse; 0 keeps none.",
);

static MAX_SIZE: Setting<Option<usize>> = Setting::new(
    "FI_MR_CACHE_MAX_SIZE",
    "",
    "The most registered bytes that a domain keeps for reuse; no limit if unset.",
);

pub(crate) static MONITOR: Setting<Option<String>> = Setting::new(
    "FI_MR_CACHE_MONITOR",
    "",
    "How the registration cache learns that memory was freed; disabled turns the cache off. If \
     unset, userfaultfd where that works, and else memhooks.",
)
.one_of(&["userfaultfd", "memhooks", "disabled"]);

/// The settings, for a provider that uses the cache to list among its own.
pub fn definitions() -> [Definition; 3] {
    [MAX_COUNT.definition(), MAX_SIZE.definition(), MONITOR.definition()]
}

pub(crate) fn limits() -> Limits {
    let count = if MONITOR.get().as_deref() == Some("disabled") { 0 } else { MAX_COUNT.get() };
    Limits { count, bytes: MAX_SIZE.get().unwrap_or(usize::MAX) }
}
