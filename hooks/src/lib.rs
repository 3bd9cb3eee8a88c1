//! Hooks: wrappers that measure, trace, check or disturb any provider.
//!
//! `wrap` implements the provider traits once. Each hook is an observer of the calls that pass.

mod debug;
mod fault;
mod ledger;
mod observer;
mod output;
mod perf;
mod trace;
mod wrap;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use weft_api::settings::Definition;
use weft_api::{Fabric, FabricAttr, Hook, Result};

use crate::observer::Observer;

/// Forwards every call and does nothing else, which shows what a hook costs.
pub fn noop() -> Arc<dyn Hook> {
    struct Noop;
    impl Observer for Noop {}
    Arc::new(Wrapper { name: "ofi_hook_noop", settings: Vec::new, start: |_| Ok(Box::new(Noop)) })
}

/// Reports calls, bytes, time and latency for each operation and size class.
pub fn perf() -> Arc<dyn Hook> {
    Arc::new(Wrapper { name: perf::NAME, settings: perf::settings, start: perf::start })
}

/// Records each call and completion.
pub fn trace() -> Arc<dyn Hook> {
    Arc::new(Wrapper { name: trace::NAME, settings: trace::settings, start: trace::start })
}

/// Names the application's mistakes.
pub fn debug() -> Arc<dyn Hook> {
    Arc::new(Wrapper { name: debug::NAME, settings: debug::settings, start: debug::start })
}

/// Refuses, delays and fails operations at random, from a seed.
pub fn fault() -> Arc<dyn Hook> {
    Arc::new(Wrapper { name: fault::NAME, settings: fault::settings, start: fault::start })
}

struct Wrapper {
    name: &'static str,
    settings: fn() -> Vec<Definition>,
    start: fn(&FabricAttr) -> Result<Box<dyn Observer>>,
}

impl Hook for Wrapper {
    fn name(&self) -> &str {
        self.name
    }

    fn settings(&self) -> Vec<Definition> {
        (self.settings)()
    }

    fn wrap(&self, fabric: Arc<dyn Fabric>, attr: &FabricAttr) -> Result<Arc<dyn Fabric>> {
        Ok(wrap::fabric(fabric, (self.start)(attr)?))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
