//! A static that a forked child starts afresh, whatever locks in it the parent's threads held.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Each process's own `T`, which starts as its default and is never freed.
pub struct PerProcess<T>(AtomicPtr<(u64, T)>, PhantomData<T>);

impl<T: Default + Sync> PerProcess<T> {
    /// No value yet.
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// This process's.
    pub fn get(&'static self) -> &'static T {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Relaxed);
        }
        static HANDLER: Once = Once::new();
        // SAFETY: the handler is async-signal-safe.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        let generation = GENERATION.load(Relaxed);
        loop {
            let known = self.0.load(Acquire);
            // SAFETY: a published value is never freed.
            if let Some((_, value)) = unsafe { known.as_ref() }.filter(|it| it.0 == generation) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((generation, T::default())));
            if self.0.compare_exchange(known, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: it was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

#[test]
fn a_child_does_not_inherit_a_held_lock() {
    static COUNT: PerProcess<std::sync::Mutex<u32>> = PerProcess::new();
    let mut held = COUNT.get().lock().unwrap();
    *held = 7;
    // SAFETY: the child only allocates, which glibc allows after a fork, and ends.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::_exit(COUNT.get().try_lock().map_or(1, |count| *count as i32));
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
}
