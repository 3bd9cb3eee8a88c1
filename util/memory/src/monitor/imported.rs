//! A monitor that the application lends, as Open MPI does through `fi_open("mr_cache")`.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crossbeam_utils::sync::ShardedLock;
use weft_api::{Errno, Result};

use super::Monitor;
use crate::{changes, lock, read, write};

static CURRENT: Mutex<Option<&'static Loan>> = Mutex::new(None);
/// Loans are never freed. Listing them keeps an application's leak checker quiet.
static EVER: Mutex<Vec<&'static Loan>> = Mutex::new(Vec::new());

/// Outlives the lent monitor, since entries that are on their way out still refer to it.
struct Loan(ShardedLock<Option<Arc<dyn Monitor>>>);

impl Loan {
    fn with<R>(&self, call: impl FnOnce(&dyn Monitor) -> R) -> Option<R> {
        read(&self.0).as_deref().map(call)
    }
}

impl Monitor for Loan {
    fn watch(&self, pages: Range<usize>) -> Result<()> {
        self.with(|monitor| monitor.watch(pages))
            .unwrap_or_else(|| Err(Errno::ESHUTDOWN.because("the imported monitor was closed")))
    }

    fn unwatch(&self, pages: Range<usize>) {
        self.with(|monitor| monitor.unwatch(pages));
    }

    fn doubts(&self) -> bool {
        self.with(|monitor| monitor.doubts()) != Some(false)
    }

    fn vouches_for(&self, range: Range<usize>) -> bool {
        self.with(|monitor| monitor.vouches_for(range)) == Some(true)
    }
}

/// Keeps an imported monitor in charge. Once this is dropped, the monitor is never called again.
#[must_use = "the import ends when this is dropped"]
pub struct Import(&'static Loan);

/// Has the application's monitor watch host memory in place of Weft's own.
pub fn import(monitor: Arc<dyn Monitor>) -> Result<Import> {
    let mut current = lock(&CURRENT);
    if current.is_some() {
        return Err(Errno::EBUSY.because("a memory monitor is imported already"));
    }
    let loan = &*Box::leak(Box::new(Loan(ShardedLock::new(Some(monitor)))));
    lock(&EVER).push(loan);
    Ok(Import(current.insert(loan)))
}

impl Drop for Import {
    fn drop(&mut self) {
        *lock(&CURRENT) = None;
        changes::evict(0, usize::MAX);
        *write(&self.0.0) = None;
    }
}

pub(super) fn current() -> Option<&'static dyn Monitor> {
    lock(&CURRENT).map(|loan| loan as &dyn Monitor)
}
