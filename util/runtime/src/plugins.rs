//! One exit for cores and their plug-ins, each of which has a service thread of its own.
//!
//! An endpoint in one library may be built on an endpoint in another, either way round. So no order
//! of their exit handlers is right, and the first to run takes all of them through each stage.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use crate::{exit, service};

/// Takes a library, and all that it has joined, through all stages of exiting up to that one.
pub type ExitThrough = extern "C" fn(stage: u8);

static OTHERS: Mutex<Vec<ExitThrough>> = Mutex::new(Vec::new());

/// Has this library exit together with another, which stays loaded. That is to be given the result.
pub fn join(other: ExitThrough) -> ExitThrough {
    OTHERS.lock().unwrap_or_else(PoisonError::into_inner).push(other);
    exit::run_last(at_exit);
    exit_through
}

/// The same both ways, given the plug-in's [`join`].
pub fn adopt(plugin: extern "C" fn(ExitThrough) -> ExitThrough) {
    join(plugin(exit_through));
}

fn others() -> Vec<ExitThrough> {
    OTHERS.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

pub(crate) fn at_exit() {
    let first = if others().is_empty() { service::LAST_STAGE } else { 0 };
    (first..=service::LAST_STAGE).for_each(|stage| exit_through(stage));
}

extern "C" fn exit_through(stage: u8) {
    static BEGUN: AtomicU8 = AtomicU8::new(0);
    // The others call back.
    if BEGUN.fetch_max(stage.saturating_add(1), Relaxed) <= stage {
        service::exit_through(stage);
        others().into_iter().for_each(|exit_through| exit_through(stage));
    }
}
