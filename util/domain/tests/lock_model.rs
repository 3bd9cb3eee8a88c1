//! A worker's lock under loom, with `membarrier` modelled as a fence on both sides.

#[path = "../src/lock.rs"]
#[expect(dead_code, reason = "the models need only a part")]
mod lock;

mod barrier {
    pub use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
    use loom::sync::atomic::{Ordering, fence};
    pub use loom::sync::{Mutex, MutexGuard};

    pub const STREAK: u32 = 1;
    pub const SPINS: u32 = 0;
    pub const PATIENCE: u32 = 0;

    loom::thread_local!(static IDENTITY: Box<u64> = Box::new(0));

    pub fn thread_id() -> usize {
        IDENTITY.with(|identity| &raw const **identity as usize)
    }

    /// The models have no signals.
    pub struct Claim;

    impl Claim {
        pub fn new(_mutex: usize) -> Self {
            Self
        }

        pub fn exists(_mutex: usize) -> bool {
            false
        }
    }

    pub struct Moment;

    impl Moment {
        pub fn now() -> Self {
            Self
        }

        pub fn is_long_ago(&self) -> bool {
            false
        }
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

type Counted = lock::LockRef<Cell<u32>>;

fn count(count: &Cell<u32>) {
    count.set(count.get() + 1);
}

fn call(lock: &Counted) {
    count(&lock.enter_if_biased().or_else(|| lock.enter()).unwrap());
}

fn call_twice(lock: &Counted) {
    call(lock);
    call(lock);
}

fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

/// `rival` says how often it has counted.
fn race(rival: fn(&Counted) -> u32) {
    check(move || {
        let lock = Counted::new(Cell::new(0));
        let shared = lock.clone();
        let rival = loom::thread::spawn(move || rival(&shared));
        call_twice(&lock);
        let expected = 2 + rival.join().unwrap();
        assert!(!lock.seems_occupied());
        assert_eq!(lock.visit().unwrap().get(), expected);
    });
}

#[test]
fn a_visit_never_overlaps_the_biased_thread() {
    race(|lock| {
        count(&lock.visit().unwrap());
        1
    });
}

#[test]
fn a_visit_that_gives_up_leaves_the_biased_thread_to_be_waited_for() {
    race(|lock| {
        let visits = lock.try_visit().inspect(|it| count(it)).into_iter().count();
        call(lock);
        1 + visits as u32
    });
}

#[test]
fn the_bias_passes_between_threads() {
    race(|lock| {
        call_twice(lock);
        2
    });
}

#[test]
fn no_call_reaches_a_lock_whose_contents_have_moved() {
    for first_stays in [false, true] {
        check(move || {
            let [first, second] = [(); 2].map(|()| Counted::new(Cell::new(0)));
            let used = second.clone();
            let user = loom::thread::spawn(move || call_twice(&used));
            first.join(&second, |first, second| {
                let sum = first.take() + second.take();
                if first_stays { first } else { second }.set(sum);
                first_stays
            });
            call(&first);
            user.join().unwrap();
            assert_eq!(first.is(&second), Some(true));
            assert_eq!(second.visit().unwrap().get(), 3);
        });
    }
}

// A guard can be shared between threads only if what it guards can.
static_assertions::assert_not_impl_any!(weft_domain::Guard<'static, std::cell::Cell<u8>>: Sync);
static_assertions::assert_impl_all!(weft_domain::Guard<'static, u8>: Sync);
