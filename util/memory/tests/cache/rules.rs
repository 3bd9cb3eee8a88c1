//! What the cache keeps, shares and evicts, whichever the monitor.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_api::{MemoryKind, Result};
use weft_memory::{Monitor, import};

use crate::*;

/// Keeps a lookup inside the cache until a second one is there too.
#[derive(Default)]
struct Meeting(AtomicU64);

impl Monitor for Meeting {
    fn watch(&self, _pages: Range<usize>) -> Result<()> {
        Ok(())
    }

    fn unwatch(&self, _pages: Range<usize>) {}

    fn doubts(&self) -> bool {
        let start = Instant::now();
        self.0.fetch_add(1, SeqCst);
        while self.0.load(SeqCst) < 2 {
            assert!(start.elapsed() < Duration::from_secs(10), "one lookup waits for the other");
            thread::yield_now();
        }
        false
    }

    fn vouches_for(&self, _range: Range<usize>) -> bool {
        true
    }
}

#[test]
fn two_threads_look_up_at_the_same_time() {
    under(&[""], || {
        let meeting = Arc::new(Meeting::default());
        let _imported = import(meeting.clone()).unwrap();
        let (cache, request) = (Cache::with_limits(ROOMY), host(map(0, MIB), MIB));
        cache.get(&request, || Ok(0)).unwrap();
        let look_up = || assert!(is_cached(&cache, &request));
        thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(look_up)));
        assert_eq!((meeting.0.load(SeqCst), cache.statistics().hits), (2, 2));
    });
}

fn device(range: Range<usize>, allocation: u64) -> Request {
    Request { range, rights: 1, origin: Origin::Device { kind: MemoryKind::CUDA, allocation } }
}

#[test]
fn rights_and_allocations_must_match_exactly() {
    // The first allocation starts at 100, and the second at 99.
    let cache = Cache::<u8>::with_devices(ROOMY, |_, at| Some(if at == 99 { 2 } else { 1 }));
    cache.get(&Request { rights: 3, ..device(100..200, 1) }, || Ok(0)).unwrap();
    assert!(is_cached(&cache, &Request { rights: 3, ..device(150..200, 1) }));
    assert!(!is_cached(&cache, &Request { rights: 3, ..device(150..201, 1) }));
    assert!(!is_cached(&cache, &device(100..200, 1)));
    cache.get(&Request { rights: 3, ..device(99..200, 2) }, || Ok(0)).unwrap();
    assert_eq!((cache.statistics().invalidations, cache.statistics().entries), (1, 1));
}

#[test]
fn the_oldest_unused_go_first_under_both_limits() {
    let cache = Cache::<u8>::with_devices(Limits { count: 3, bytes: 100 }, |_, _| Some(1));
    let add = |range| cache.get(&device(range, 1), || Ok(0)).unwrap();
    let held = [0..10, 10..20, 20..30, 0..10, 30..40].map(add);
    assert_eq!(held.each_ref().map(Arc::strong_count), [3, 1, 2, 3, 2]);
    add(100..185);
    assert_eq!((cache.statistics().entries, cache.statistics().bytes), (2, 95));
    assert_eq!(Arc::strong_count(&add(200..301)), 1);
}

#[test]
fn a_registrar_may_use_the_cache_and_gets_room_when_memory_is_short() {
    let cache = Cache::<u8>::with_devices(ROOMY, |_, _| Some(1));
    cache.get(&device(0..10, 1), || Ok(0)).unwrap();
    let needs_room = || match cache.statistics().entries {
        0 => Ok(9),
        _ => Err(Errno::ENOMEM.into()),
    };
    assert_eq!(*cache.get(&device(10..20, 1), needs_room).unwrap(), 9);
}

#[test]
fn device_memory_that_is_freed_is_let_go_without_a_further_call() {
    /// Allocation `n` lies at `100 * n`, unless it is below this.
    static FIRST: AtomicU64 = AtomicU64::new(0);
    let cache = Cache::<u8>::with_devices(ROOMY, |_, at| {
        Some(at as u64 / 100).filter(|&allocation| allocation >= FIRST.load(SeqCst))
    });
    let add =
        |at| Arc::downgrade(&cache.get(&device(at..at + 10, at as u64 / 100), || Ok(0)).unwrap());
    let free = |allocation: u64, entries: &[std::sync::Weak<u8>]| {
        let start = Instant::now();
        FIRST.store(allocation + 1, SeqCst);
        while entries.iter().any(|entry| entry.strong_count() > 0) {
            assert!(start.elapsed() < Duration::from_secs(30), "it stays registered");
            thread::sleep(Duration::from_millis(5));
        }
    };
    let entries = [100, 150, 200].map(add);
    free(1, &entries[..2]);
    assert!(is_cached(&cache, &device(200..210, 2)));
    free(2, &entries[2..]);
    // By now the sweeps have stopped, and must start again.
    thread::sleep(Duration::from_millis(250));
    free(3, &[add(300)]);
}
