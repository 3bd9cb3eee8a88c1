//! The domain lock under loom, with `membarrier` modelled as a fence on both sides.

#[path = "../src/lock.rs"]
mod lock;

mod barrier {
    pub use loom::sync::atomic::{AtomicBool, AtomicUsize};
    use loom::sync::atomic::{Ordering, fence};
    pub use loom::sync::{Mutex, MutexGuard};

    pub const STREAK: u32 = 1;

    loom::thread_local!(static IDENTITY: Box<u64> = Box::new(0));

    pub fn thread_id() -> usize {
        IDENTITY.with(|identity| &raw const **identity as usize)
    }

    pub fn is_available() -> bool {
        true
    }

    pub fn light() {
        fence(Ordering::SeqCst);
    }

    pub fn heavy() {
        fence(Ordering::SeqCst);
    }

    pub fn back_off(_attempt: u32) {
        loom::thread::yield_now();
    }
}

use loom::cell::Cell;
use loom::sync::Arc;

type Counted = lock::Lock<Cell<u32>>;

fn call_twice(lock: &Counted) {
    for _ in 0..2 {
        let count = lock.enter_if_biased().unwrap_or_else(|| lock.enter());
        count.set(count.get() + 1);
    }
}

fn race(rival: fn(&Counted), expected: u32) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let lock = Arc::new(Counted::new(Cell::new(0)));
        let shared = lock.clone();
        let rival = loom::thread::spawn(move || rival(&shared));
        call_twice(&lock);
        rival.join().unwrap();
        assert!(!lock.seems_occupied());
        assert_eq!(lock.enter_for_service().get(), expected);
    });
}

#[test]
fn the_service_thread_never_overlaps_the_biased_thread() {
    race(
        |lock| {
            let count = lock.enter_for_service();
            count.set(count.get() + 1);
        },
        3,
    );
}

#[test]
fn the_bias_passes_between_threads() {
    race(call_twice, 4);
}

// A guard can be shared between threads only if what it guards can.
static_assertions::assert_not_impl_any!(weft_domain::Guard<'static, std::cell::Cell<u8>>: Sync);
static_assertions::assert_impl_all!(weft_domain::Guard<'static, u8>: Sync);
