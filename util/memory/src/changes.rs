//! The queue of changed address ranges, from monitors to every cache of the process.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crossbeam_queue::ArrayQueue;

use crate::{Statistics, lock};

/// Past this many unapplied changes, every cache is emptied instead.
const CAPACITY: usize = 4096;

/// Allocated with the first cache, since a report may not allocate.
static QUEUE: OnceLock<ArrayQueue<Range<usize>>> = OnceLock::new();
static OVERFLOWED: AtomicBool = AtomicBool::new(false);
/// In a forked child the queue may have a place that a thread of the parent never filled.
static IS_FORKED: AtomicBool = AtomicBool::new(false);
static REPORTED: AtomicU64 = AtomicU64::new(0);
static APPLIED: AtomicU64 = AtomicU64::new(0);
/// Held while changes are applied, so that no lookup gets ahead of one that was taken off the queue.
static CACHES: Mutex<Vec<Weak<dyn Audience>>> = Mutex::new(Vec::new());

/// Entries that have left a cache. Dropping them calls drivers, so it waits until no lock is held.
pub(crate) type Discarded = Box<dyn Send>;

/// A cache of any kind of registration.
pub(crate) trait Audience: Send + Sync {
    fn forget(&self, changed: &[Range<usize>]) -> Discarded;
    fn statistics(&self) -> Statistics;
}

/// Reports that a range of host or device addresses is losing, or has lost, its memory.
///
/// It neither locks nor allocates, so it may be called from inside an allocator.
pub fn invalidate(address: usize, len: usize) {
    let changed = address..address.saturating_add(len);
    if QUEUE.get().is_some_and(|queue| IS_FORKED.load(Acquire) || queue.push(changed).is_err()) {
        OVERFLOWED.store(true, Release);
    }
    // Pairs with the first load of `apply`.
    REPORTED.fetch_add(1, Release);
    crate::monitor::tell_followers(address, len);
}

/// Drops the cached registrations of a range before it returns. Unlike [`invalidate`], it locks.
pub fn evict(address: usize, len: usize) {
    invalidate(address, len);
    apply();
}

/// The counts of all the caches that are open, added up.
pub fn statistics() -> Statistics {
    apply();
    let caches: Vec<_> = lock(&CACHES).iter().filter_map(Weak::upgrade).collect();
    caches.iter().map(|cache| cache.statistics()).sum()
}

/// How many changes were ever reported.
pub(crate) fn reported() -> u64 {
    REPORTED.load(Acquire)
}

pub(crate) fn subscribe(cache: Weak<dyn Audience>) {
    extern "C" fn in_child() {
        IS_FORKED.store(true, Release);
        OVERFLOWED.store(true, Release);
    }
    QUEUE.get_or_init(|| {
        // SAFETY: the handler only stores to atomics.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        ArrayQueue::new(CAPACITY)
    });
    let mut caches = lock(&CACHES);
    caches.retain(|cache| cache.strong_count() > 0);
    caches.push(cache);
}

/// Returns once no cache holds an entry that a change reported so far has touched.
#[inline]
pub(crate) fn apply() {
    if REPORTED.load(Acquire) != APPLIED.load(Acquire) {
        apply_queue();
    }
}

#[cold]
fn apply_queue() {
    let Some(queue) = QUEUE.get() else { return };
    let caches = lock(&CACHES);
    let reported = reported();
    let overflowed = OVERFLOWED.swap(false, Acquire);
    let most = if IS_FORKED.load(Acquire) { 0 } else { CAPACITY };
    let mut changed: Vec<_> = std::iter::from_fn(|| queue.pop()).take(most).collect();
    if overflowed {
        changed.clear();
        changed.push(0..usize::MAX);
    }
    let open: Vec<Arc<dyn Audience>> = caches.iter().filter_map(Weak::upgrade).collect();
    let discarded: Vec<_> = open.iter().map(|cache| cache.forget(&changed)).collect();
    APPLIED.store(reported, Release);
    drop(caches);
    drop(discarded);
}
