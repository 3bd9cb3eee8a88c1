//! The cache. Drivers and monitors are called, and registrations dropped, only outside its lock.

use std::iter::Sum;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use weft_api::{Errno, Result, headroom};

use crate::changes::{self, Audience, Discarded};
use crate::index::Index;
use crate::monitor::{self, Monitor};
use crate::{lock, pages_of, settings};

/// How much a cache keeps. A registration that is still in use outlives its place in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most registrations; zero turns the cache off.
    pub count: usize,
    /// The most registered bytes.
    pub bytes: usize,
}

/// Where memory lives, which decides how its end is noticed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Host memory, which the process's monitor watches.
    Host,
    /// Device memory, with a number that changes whenever its address is given out again.
    Device {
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
    /// Whether a hit is worth a system call that rules out a change still on its way to the cache.
    pub confirm: bool,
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

/// Pages that a monitor watches until this is dropped.
struct Watch {
    monitor: &'static dyn Monitor,
    pages: Range<usize>,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.monitor.unwatch(self.pages.clone());
    }
}

struct Entry<T> {
    registration: Arc<T>,
    rights: u32,
    origin: Origin,
    last_user: usize,
    watch: Option<Watch>,
}

struct State<T> {
    entries: Index<Entry<T>>,
    counts: Statistics,
}

/// Registrations of type `T`, each of which ends when it is dropped.
pub struct Cache<T> {
    limits: Limits,
    state: Mutex<State<T>>,
}

/// A number that no other running thread has.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl<T: Send + Sync + 'static> Cache<T> {
    /// A cache with the limits that the environment sets.
    pub fn new() -> Arc<Self> {
        Self::with_limits(settings::limits())
    }

    /// A cache with the given limits.
    pub fn with_limits(limits: Limits) -> Arc<Self> {
        let state = State { entries: Index::new(), counts: Statistics::default() };
        let cache = Arc::new(Self { limits, state: Mutex::new(state) });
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
        let mut state = lock(&self.state);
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

    fn find(&self, request: &Request) -> Option<Arc<T>> {
        let suits =
            |entry: &Entry<T>| entry.rights == request.rights && entry.origin == request.origin;
        let thread = this_thread();
        let mut vouched = false;
        loop {
            monitor::settle();
            changes::apply();
            let mut state = lock(&self.state);
            let entry = state.entries.touch(&request.range, suits)?;
            let suspect = request.confirm || entry.last_user != thread;
            let doubter = entry.watch.as_ref().map(|watch| watch.monitor);
            let Some(monitor) = doubter.filter(|monitor| !vouched && monitor.doubts(suspect))
            else {
                entry.last_user = thread;
                let registration = Arc::clone(&entry.registration);
                state.counts.hits += 1;
                return Some(registration);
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
        let watch = (fits && origin == Origin::Host).then(|| watch(&range)).flatten();
        let registration = Arc::new(self.bypass(register)?);
        if !fits || (origin == Origin::Host && watch.is_none()) {
            lock(&self.state).counts.uncached += 1;
            return Ok(registration);
        }
        if origin != Origin::Host {
            self.discard(&range, |entry| entry.origin != origin);
        }

        let mut evicted = Vec::new();
        let mut state = lock(&self.state);
        if !state.entries.may_grow() {
            evicted.extend(state.entries.remove_oldest());
        }
        while state.entries.len() >= self.limits.count
            || state.entries.bytes() > self.limits.bytes - range.len()
        {
            evicted.extend(state.entries.remove_oldest());
        }
        let (kept, last_user) = (Arc::clone(&registration), this_thread());
        state.entries.insert(range, Entry { registration: kept, rights, origin, last_user, watch });
        state.counts.misses += 1;
        state.counts.evictions += evicted.len() as u64;
        drop(state);
        Ok(registration)
    }

    fn discard(&self, range: &Range<usize>, choose: impl Fn(&Entry<T>) -> bool) {
        let mut discarded = Vec::new();
        let mut state = lock(&self.state);
        state.entries.remove_overlapping(range, choose, &mut discarded);
        state.counts.invalidations += discarded.len() as u64;
        drop(state);
    }
}

fn watch(range: &Range<usize>) -> Option<Watch> {
    let (monitor, pages) = (monitor::current()?, pages_of(range));
    match monitor.watch(pages.clone()) {
        Ok(()) => Some(Watch { monitor, pages }),
        Err(error) => {
            tracing::debug!("{range:#x?} cannot be watched, so it is not cached: {error}");
            None
        }
    }
}

impl<T: Send + Sync + 'static> Audience for Cache<T> {
    fn forget(&self, changed: &[Range<usize>]) -> Discarded {
        let mut discarded = Vec::new();
        let mut state = lock(&self.state);
        for range in changed {
            state.entries.remove_overlapping(range, |_| true, &mut discarded);
        }
        state.counts.invalidations += discarded.len() as u64;
        Box::new(discarded)
    }

    fn statistics(&self) -> Statistics {
        let state = lock(&self.state);
        Statistics { entries: state.entries.len(), bytes: state.entries.bytes(), ..state.counts }
    }
}
