//! C providers behind our traits, and the loading of plug-ins by libfabric's convention.
//!
//! A C program opens a C provider's fabric itself ([`Plugin::open`]) and never passes through
//! here again. Rust programs, layers and hooks get adapters, one for each kind of object.

#[macro_use]
mod object;

mod addresses;
mod contexts;
mod core;
mod deferred;
mod device_copy;
mod domain;
mod endpoint;
mod events;
mod fabric;
mod listener;
mod load;
mod plugin;
mod posting;
mod queue;
mod request;
mod waiting;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::core::{Core, file_of};
pub use load::load;
pub use plugin::Plugin;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
