//! Which mutexes this thread holds or is taking, so that its signal handler does not wait for one.
//!
//! A mutex that recorded its holder would do so an instruction too late, and that is where signals
//! tend to strike.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

/// More than layers ever nest.
const DEPTH: usize = 16;

thread_local! {
    static CLAIMED: [Cell<usize>; DEPTH] = const { [const { Cell::new(0) }; DEPTH] };
}

/// Made before a mutex is taken, and dropped after it is released.
pub struct Claim {
    place: Option<usize>,
    stays_on_its_thread: PhantomData<MutexGuard<'static, ()>>,
}

impl Claim {
    pub fn new(mutex: usize) -> Self {
        let place = CLAIMED.with(|claimed| {
            claimed.iter().position(|it| it.get() == 0).inspect(|&free| claimed[free].set(mutex))
        });
        compiler_fence(SeqCst);
        Self { place, stays_on_its_thread: PhantomData }
    }

    pub fn exists(mutex: usize) -> bool {
        CLAIMED.with(|claimed| claimed.iter().any(|it| it.get() == mutex))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        compiler_fence(SeqCst);
        self.place.inspect(|&place| CLAIMED.with(|claimed| claimed[place].set(0)));
    }
}
