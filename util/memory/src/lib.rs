//! A cache of memory registrations, and the monitors that tell it when an address has come to
//! mean other pages.
//!
//! Monitors report from awkward places, such as the inside of `free`, so a report only joins a
//! queue ([`invalidate`]). Every lookup applies the queue before it trusts an entry.

mod cache;
mod changes;
mod index;
mod monitor;
pub mod settings;
mod watch;

pub use cache::{Allocations, Cache, Limits, Origin, Request, Statistics};
pub use changes::{evict, invalidate, statistics};
pub use monitor::{Import, Monitor, Shared, follow, import};

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};

/// A panic is reported where it happens; it must not also disable every later registration.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn read<T>(lock: &ShardedLock<T>) -> ShardedLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

fn write<T>(lock: &ShardedLock<T>) -> ShardedLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}

/// The whole pages that hold a range.
fn pages_of(range: &Range<usize>) -> Range<usize> {
    round_out(range, rustix::param::page_size())
}

/// The same, for pages of that size.
fn round_out(range: &Range<usize>, page: usize) -> Range<usize> {
    let mask = page - 1;
    range.start & !mask..range.end.saturating_add(mask) & !mask
}
