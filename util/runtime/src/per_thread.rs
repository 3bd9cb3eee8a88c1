//! A value for each thread, so that threads write to no cache line in common.
//!
//! The `thread_local` crate panics once a thread's destructors have run, and programs still transfer
//! from their exit handlers. Here such a thread shares a value, as do those beyond [`PLACES`].

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

const PLACES: usize = 32;

/// How many threads have each place.
static HOLDERS: [AtomicUsize; PLACES] = [const { AtomicUsize::new(0) }; PLACES];

struct Place(usize);

impl Place {
    /// The first of those that have the fewest holders, so a thread inherits what an ended one made.
    fn take() -> Self {
        loop {
            let counts = HOLDERS.iter().map(|holders| holders.load(Relaxed));
            let (count, place) = counts.zip(0..).min().expect("there are places");
            if HOLDERS[place].compare_exchange(count, count + 1, Relaxed, Relaxed).is_ok() {
                return Self(place);
            }
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        HOLDERS[self.0].fetch_sub(1, Relaxed);
    }
}

thread_local! {
    static PLACE: Place = Place::take();
}

/// A value for each thread, which several may come to share.
pub struct PerThread<T>([OnceLock<Box<CachePadded<T>>>; PLACES]);

impl<T> Default for PerThread<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> PerThread<T> {
    /// With no value yet.
    pub const fn new() -> Self {
        Self([const { OnceLock::new() }; PLACES])
    }

    /// This thread's, which is made at its first use.
    #[inline]
    pub fn get_or(&self, make: impl FnOnce() -> T) -> &T {
        let place = PLACE.try_with(|place| place.0).unwrap_or(0);
        self.0[place].get_or_init(|| Box::new(make().into()))
    }

    /// All that were made.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(OnceLock::get).map(|value| &***value)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, LazyLock};
    use std::thread;

    use super::*;

    static USES: LazyLock<PerThread<AtomicUsize>> = LazyLock::new(PerThread::default);

    fn count_use() {
        USES.get_or(AtomicUsize::default).fetch_add(1, Relaxed);
    }

    struct LastUse;

    impl Drop for LastUse {
        fn drop(&mut self) {
            count_use();
        }
    }

    #[test]
    fn threads_have_a_value_each_pass_it_on_and_have_one_to_their_end() {
        thread_local!(static LAST: LastUse = const { LastUse });
        static TOGETHER: Barrier = Barrier::new(4);
        let work = || {
            // Destructors run in reverse, so this one runs when the place is gone.
            LAST.with(|_| count_use());
            TOGETHER.wait();
        };
        for _ in 0..3 {
            [work; 4].map(thread::spawn).into_iter().for_each(|it| it.join().unwrap());
        }
        let uses: Vec<_> = USES.iter().map(|uses| uses.load(Relaxed)).collect();
        assert_eq!((uses.len(), uses.iter().sum()), (4, 24));
    }
}
