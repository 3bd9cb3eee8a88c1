//! The cache. Drivers and monitors are called, and registrations dropped, only outside its lock.
//!
//! A hit takes only its thread's shard of that lock, and counts itself in its thread's own line.

use std::iter::Sum;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use crossbeam_utils::sync::ShardedLock;
use hashbrown::HashMap;
use weft_api::{Errno, MemoryKind, Result, headroom};
use weft_runtime::PerThread;
use weft_runtime::service::{self, Task, TaskHandle};

use crate::changes::{self, Audience, Discarded};
use crate::index::Index;
use crate::watch::Watch;
use crate::{monitor, read, settings, write};

/// How often the service thread looks for device memory that has been freed. No driver reports
/// that, and a registration keeps the memory from being allocated again.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);

/// Gives the vendor's number for the allocation that is at a device address now.
pub type Allocations = fn(MemoryKind, usize) -> Option<u64>;

/// How much a cache keeps. A registration that is still in use outlives its place in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most registrations; zero turns the cache off.
    pub count: usize,
    /// The most registered bytes.
    pub bytes: usize,
}

/// Where memory lives, which decides how its end is noticed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// Host memory, which the process's monitor watches.
    Host,
    /// Device memory, with a number that changes whenever its address is given out again.
    Device {
        /// The vendor.
        kind: MemoryKind,
        /// The vendor's number for the allocation.
        allocation: u64,
    },
}

/// What a registration must cover.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The addresses.
    pub range: Range<usize>,
    /// The driver's access bits. Only a registration with exactly these will do.
    pub rights: u32,
    /// Where the memory lives.
    pub origin: Origin,
}

/// What a cache has done, and what it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// Requests answered from the cache.
    pub hits: u64,
    /// Requests that were registered and kept.
    pub misses: u64,
    /// Requests that were registered but could not be kept.
    pub uncached: u64,
    /// Entries dropped because their memory changed.
    pub invalidations: u64,
    /// Entries dropped to make room.
    pub evictions: u64,
    /// Entries held now.
    pub entries: usize,
    /// Bytes in those entries.
    pub bytes: usize,
}

impl Sum for Statistics {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            hits: sum.hits + part.hits,
            misses: sum.misses + part.misses,
            uncached: sum.uncached + part.uncached,
            invalidations: sum.invalidations + part.invalidations,
            evictions: sum.evictions + part.evictions,
            entries: sum.entries + part.entries,
            bytes: sum.bytes + part.bytes,
        })
    }
}

struct Entry<T> {
    registration: Arc<T>,
    rights: u32,
    origin: Origin,
    watch: Option<Watch>,
}

struct State<T> {
    entries: Index<Entry<T>>,
    /// All but the hits.
    counts: Statistics,
    /// Whether a sweep is due, which is so while there are entries for device memory.
    is_swept: bool,
}

/// Registrations of type `T`, each of which ends when it is dropped.
pub struct Cache<T> {
    limits: Limits,
    state: ShardedLock<State<T>>,
    hits: PerThread<AtomicU64>,
    allocations: Allocations,
    this: Weak<Self>,
    /// Made with the first entry for device memory.
    sweeper: OnceLock<Result<TaskHandle>>,
}

impl<T: Send + Sync + 'static> Cache<T> {
    /// A cache with the limits that the environment sets.
    pub fn new() -> Arc<Self> {
        Self::with_limits(settings::limits())
    }

    /// A cache with the given limits.
    pub fn with_limits(limits: Limits) -> Arc<Self> {
        Self::with_devices(limits, |kind, at| Some(weft_hmem::allocation(kind, at).ok()?.id))
    }

    /// The same, with a stand-in for the vendors' drivers.
    pub fn with_devices(limits: Limits, allocations: Allocations) -> Arc<Self> {
        let state = State { entries: Index::new(), counts: Statistics::default(), is_swept: false };
        let cache = Arc::new_cyclic(|this| Self {
            limits,
            state: ShardedLock::new(state),
            hits: PerThread::new(),
            allocations,
            this: this.clone(),
            sweeper: OnceLock::new(),
        });
        changes::subscribe(Arc::downgrade(&cache) as Weak<dyn Audience>);
        cache
    }

    /// A registration that covers the request: one that is held, or else what `register` makes.
    ///
    /// If `register` runs out of memory that may be locked, the cache is emptied and it is tried
    /// once more.
    #[inline]
    pub fn get(&self, request: &Request, register: impl Fn() -> Result<T>) -> Result<Arc<T>> {
        match self.find(request) {
            Some(registration) => Ok(registration),
            None => self.add(request, &register),
        }
    }

    /// Makes a registration that is not kept, with the same second try as [`get`](Self::get).
    pub fn bypass(&self, register: impl Fn() -> Result<T>) -> Result<T> {
        let register = || headroom::charge(headroom::SMALL_OBJECT).and_then(|()| register());
        match register() {
            Err(error) if error.errno() == Errno::ENOMEM && self.clear() > 0 => register(),
            outcome => outcome,
        }
    }

    /// Drops every entry, and says how many there were.
    pub fn clear(&self) -> usize {
        let mut state = write(&self.state);
        let entries = std::mem::replace(&mut state.entries, Index::new());
        state.counts.evictions += entries.len() as u64;
        drop(state);
        entries.len()
    }

    /// What the cache has done so far.
    pub fn statistics(&self) -> Statistics {
        monitor::settle();
        changes::apply();
        Audience::statistics(self)
    }

    /// The same without the changes of memory that it has yet to hear of, so that no driver is
    /// called. `None` while it is being changed.
    pub fn glance(&self) -> Option<Statistics> {
        Some(self.count(&*self.state.try_read().ok()?))
    }

    fn count(&self, State { entries, counts, .. }: &State<T>) -> Statistics {
        let hits = self.hits.iter().map(|hits| hits.load(Relaxed)).sum();
        Statistics { hits, entries: entries.len(), bytes: entries.bytes(), ..*counts }
    }

    fn find(&self, request: &Request) -> Option<Arc<T>> {
        let suits =
            |entry: &Entry<T>| entry.rights == request.rights && entry.origin == request.origin;
        let (hits, mut vouched) = (self.hits.get_or(AtomicU64::default), false);
        loop {
            monitor::settle();
            changes::apply();
            let state = read(&self.state);
            let entry = state.entries.touch(&request.range, suits)?;
            let doubter = entry.watch.as_ref().map(Watch::monitor);
            let Some(monitor) = doubter.filter(|monitor| !vouched && monitor.doubts()) else {
                hits.store(hits.load(Relaxed) + 1, Relaxed);
                return Some(Arc::clone(&entry.registration));
            };
            drop(state);
            // The monitor may have reported the entry's end while it answered, so look again.
            vouched = monitor.vouches_for(request.range.clone());
            if !vouched {
                self.discard(&request.range, suits);
                return None;
            }
        }
    }

    #[cold]
    fn add(&self, request: &Request, register: &dyn Fn() -> Result<T>) -> Result<Arc<T>> {
        let Request { range, rights, origin, .. } = request.clone();
        let fits = self.limits.count > 0 && (1..=self.limits.bytes).contains(&range.len());
        // Watching starts first, so that no change can fall between the two.
        let watch = (fits && origin == Origin::Host).then(|| Watch::start(&range)).flatten();
        let sweeper = (fits && origin != Origin::Host).then(|| self.sweeper()).flatten();
        let registration = Arc::new(self.bypass(register)?);
        if watch.is_none() && sweeper.is_none() {
            write(&self.state).counts.uncached += 1;
            return Ok(registration);
        }
        if origin != Origin::Host {
            self.discard(&range, |entry| entry.origin != origin);
        }

        let mut evicted = Vec::new();
        let mut state = write(&self.state);
        if !state.entries.may_grow() {
            evicted.extend(state.entries.remove_oldest());
        }
        while state.entries.len() >= self.limits.count
            || state.entries.bytes() > self.limits.bytes - range.len()
        {
            evicted.extend(state.entries.remove_oldest());
        }
        let kept = Arc::clone(&registration);
        state.entries.insert(range, Entry { registration: kept, rights, origin, watch });
        state.counts.misses += 1;
        state.counts.evictions += evicted.len() as u64;
        let resting = sweeper.filter(|_| !std::mem::replace(&mut state.is_swept, true));
        drop(state);
        resting.into_iter().for_each(TaskHandle::wake);
        Ok(registration)
    }

    fn sweeper(&self) -> Option<&TaskHandle> {
        self.sweeper.get_or_init(|| service::register(self.this.clone())).as_ref().ok()
    }

    fn discard(&self, range: &Range<usize>, choose: impl Fn(&Entry<T>) -> bool) {
        let mut discarded = Vec::new();
        let mut state = write(&self.state);
        state.entries.remove_overlapping(range, choose, &mut discarded);
        state.counts.invalidations += discarded.len() as u64;
        drop(state);
    }
}

impl<T: Send + Sync + 'static> Task for Cache<T> {
    /// Drops the entries of device memory that has been freed. It asks once for each allocation.
    fn run(&self, now: Instant, _prompted: bool) -> Option<Instant> {
        let mut state = write(&self.state);
        let on_devices = state.entries.iter().filter(|(_, entry)| entry.origin != Origin::Host);
        let mut spans = HashMap::new();
        for (range, entry) in on_devices {
            let span = spans.entry(entry.origin).or_insert_with(|| range.clone());
            *span = span.start.min(range.start)..span.end.max(range.end);
        }
        state.is_swept = !spans.is_empty();
        drop(state);
        for (&origin, span) in &spans {
            if let Origin::Device { kind, allocation } = origin
                && (self.allocations)(kind, span.start) != Some(allocation)
            {
                self.discard(span, |entry| entry.origin == origin);
            }
        }
        (!spans.is_empty()).then(|| now + SWEEP_INTERVAL)
    }
}

impl<T: Send + Sync + 'static> Audience for Cache<T> {
    fn forget(&self, changed: &[Range<usize>]) -> Discarded {
        let mut discarded = Vec::new();
        let mut state = write(&self.state);
        for range in changed {
            state.entries.remove_overlapping(range, |_| true, &mut discarded);
        }
        state.counts.invalidations += discarded.len() as u64;
        Box::new(discarded)
    }

    fn statistics(&self) -> Statistics {
        self.count(&read(&self.state))
    }
}
