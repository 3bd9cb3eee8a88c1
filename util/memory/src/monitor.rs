//! The choice of monitor. A process has one of its own, started with the first cached
//! registration, unless the application lends one.

mod coverage;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod hooks;
mod imported;
mod mappings;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod memhooks;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod patch;
mod shared;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod system_call;
mod userfaultfd;

use std::ops::Range;
use std::sync::OnceLock;

use weft_api::Result;

pub use imported::{Import, import};
pub(crate) use shared::tell_followers;
pub use shared::{Shared, follow};
pub(crate) use userfaultfd::settle;

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use self::memhooks::start as start_memhooks;
use crate::settings::MONITOR;

/// Something that calls [`invalidate`](crate::invalidate) when watched host memory changes.
pub trait Monitor: Send + Sync {
    /// Starts to watch whole pages, which may be watched already.
    fn watch(&self, pages: Range<usize>) -> Result<()>;

    /// Undoes one [`watch`](Self::watch). The pages may be gone.
    fn unwatch(&self, pages: Range<usize>);

    /// Whether a hit needs [`vouches_for`](Self::vouches_for). It is asked while the cache is locked.
    fn doubts(&self) -> bool {
        true
    }

    /// Whether every change to the range so far has been reported.
    fn vouches_for(&self, range: Range<usize>) -> bool;
}

/// The monitor for new entries, if there is one that works.
pub(crate) fn current() -> Option<&'static dyn Monitor> {
    static OWN: OnceLock<Option<&'static dyn Monitor>> = OnceLock::new();
    imported::current().or_else(|| *OWN.get_or_init(start))
}

fn start() -> Option<&'static dyn Monitor> {
    let started = match MONITOR.get().as_deref() {
        Some("disabled") => return None,
        Some("userfaultfd") => userfaultfd::start(),
        Some(_) => start_memhooks(),
        None => userfaultfd::start().or_else(|first| {
            tracing::info!("the memory monitor is memhooks: {first}");
            start_memhooks().map_err(|error| error.during(format_args!("{first}; memhooks")))
        }),
    };
    if let Err(error) = &started {
        tracing::warn!(
            "registrations are not cached, since the monitor cannot start: {error}; \
             FI_MR_CACHE_MONITOR chooses it"
        );
    }
    started.ok()
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn start_memhooks() -> Result<&'static dyn Monitor> {
    Err(weft_api::Errno::ENOSYS.because("it is not made for this processor"))
}
