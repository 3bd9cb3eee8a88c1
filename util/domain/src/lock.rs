//! A lock that is biased towards the thread that keeps taking it.
//!
//! An atomic read-modify-write waits for the store buffer to drain, which on shared memory means
//! waiting for the peer's cache. So the thread with the bias only sets its flag with a plain store,
//! and checks that it still has the bias. Any other thread takes the mutex, revokes the bias, forces
//! a fence on all threads and waits for that flag to clear. This is Dekker's algorithm with one
//! side's fence moved to the other.
//!
//! A flag belongs to one thread for good, so a thread that has not yet seen the loss of its bias
//! cannot clear the flag of its successor.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{PoisonError, TryLockError};

use crate::barrier::{self, AtomicBool, AtomicUsize, Mutex, MutexGuard, STREAK};

/// How many threads can ever get the bias.
const FLAGS: usize = 8;
const NOBODY: usize = 0;

pub struct Lock<T> {
    /// The id of the thread that has the bias, with the number of its flag in the low bits.
    bias: AtomicUsize,
    /// Each is set while its thread is inside without the mutex.
    flags: [AtomicBool; FLAGS],
    history: Mutex<History>,
    value: UnsafeCell<T>,
}

// SAFETY: `value` is reached only through a `Guard`, and there is at most one at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

/// Decides who gets the bias.
struct History {
    flag_owners: [usize; FLAGS],
    /// The thread that last took the mutex, and how many times in a row it has.
    latest: usize,
    streak: u32,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self {
            bias: AtomicUsize::new(NOBODY),
            flags: std::array::from_fn(|_| AtomicBool::new(false)),
            history: Mutex::new(History {
                flag_owners: [NOBODY; FLAGS],
                latest: NOBODY,
                streak: STREAK,
            }),
            value: UnsafeCell::new(value),
        }
    }

    /// Enters if this thread has the bias.
    #[inline(always)]
    pub fn enter_if_biased(&self) -> Option<Guard<'_, T>> {
        let me = barrier::thread_id();
        let bias = self.bias.load(Relaxed);
        if bias & !(FLAGS - 1) != me {
            return None;
        }
        let flag = &self.flags[bias % FLAGS];
        assert!(!flag.load(Relaxed), "a domain was entered from inside one of its own calls");
        flag.store(true, Relaxed);
        barrier::light();
        if self.bias.load(Relaxed) != bias {
            flag.store(false, Release);
            return None;
        }
        Some(self.guard(Hold::Flag(flag)))
    }

    /// Enters through the mutex, and gets the bias after doing so [`STREAK`] times in a row.
    pub fn enter(&self) -> Guard<'_, T> {
        let me = barrier::thread_id();
        let mut history = self.revoke_bias();
        let unbroken = history.latest == me || history.latest == NOBODY;
        history.streak = if unbroken { history.streak.saturating_add(1) } else { 1 };
        history.latest = me;
        if history.streak >= STREAK
            && barrier::is_available()
            && let Some(index) =
                history.flag_owners.iter().position(|&owner| owner == me || owner == NOBODY)
        {
            history.flag_owners[index] = me;
            // The mutex publishes both stores to whoever comes next.
            self.flags[index].store(true, Relaxed);
            self.bias.store(me | index, Relaxed);
            return self.guard(Hold::Flag(&self.flags[index]));
        }
        self.guard(Hold::Mutex { _history: history })
    }

    /// Enters without ending any thread's streak. The bias is revoked, so the application's next
    /// call goes through [`enter`](Self::enter), which gives it back at once.
    pub fn enter_for_service(&self) -> Guard<'_, T> {
        self.guard(Hold::Mutex { _history: self.revoke_bias() })
    }

    /// Whether a thread was inside a moment ago.
    pub fn seems_occupied(&self) -> bool {
        let bias = self.bias.load(Relaxed);
        if bias == NOBODY {
            return matches!(self.history.try_lock(), Err(TryLockError::WouldBlock));
        }
        self.flags[bias % FLAGS].load(Relaxed)
    }

    #[inline(always)]
    fn guard<'a>(&'a self, hold: Hold<'a>) -> Guard<'a, T> {
        Guard { lock: self, hold, value: PhantomData }
    }

    /// Takes the mutex, and waits until no thread is inside without it.
    fn revoke_bias(&self) -> MutexGuard<'_, History> {
        let history = self.history.lock().unwrap_or_else(PoisonError::into_inner);
        let bias = self.bias.load(Relaxed);
        if bias != NOBODY {
            self.bias.store(NOBODY, Relaxed);
            barrier::heavy();
            let mut attempt = 0u32;
            // Pairs with the release in `Guard::drop`.
            while self.flags[bias % FLAGS].load(Acquire) {
                barrier::back_off(attempt);
                attempt = attempt.saturating_add(1);
            }
        }
        history
    }
}

/// Sole access to a domain's state.
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    hold: Hold<'a>,
    /// The lock is `Sync` for any `T: Send`, but a guard hands out `&T`, so it needs `T: Sync`.
    value: PhantomData<&'a mut T>,
}

enum Hold<'a> {
    Flag(&'a AtomicBool),
    Mutex { _history: MutexGuard<'a, History> },
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Hold::Flag(flag) = self.hold {
            flag.store(false, Release);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard, and it is borrowed mutably.
        unsafe { &mut *self.lock.value.get() }
    }
}
