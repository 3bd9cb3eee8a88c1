//! A lock that favours the thread that keeps taking it.
//!
//! An atomic read-modify-write waits for the store buffer to drain, which on shared memory means
//! waiting for the peer's cache. So the favoured thread only marks its seat with a plain store and
//! checks that it is still favoured. Anyone else takes the mutex, withdraws the favour, forces a
//! fence on all threads and waits for that seat to empty: Dekker's algorithm with one side's fence
//! moved to the other.
//!
//! A seat belongs to one thread for good, so a thread that acts on a stale favour cannot clear the
//! mark of its successor.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::barrier::{self, AtomicBool, AtomicUsize, Mutex, MutexGuard, STREAK};

const SEATS: usize = 8;
const NOBODY: usize = 0;

pub struct Lock<T> {
    /// The favoured thread's id, with its seat number in the low bits.
    favoured: AtomicUsize,
    seats: [AtomicBool; SEATS],
    claims: Mutex<Claims>,
    value: UnsafeCell<T>,
}

// SAFETY: `value` is reached only through a `Guard`, and there is at most one at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

struct Claims {
    seat_owners: [usize; SEATS],
    latest: usize,
    streak: u32,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self {
            favoured: AtomicUsize::new(NOBODY),
            seats: std::array::from_fn(|_| AtomicBool::new(false)),
            claims: Mutex::new(Claims {
                seat_owners: [NOBODY; SEATS],
                latest: NOBODY,
                streak: STREAK,
            }),
            value: UnsafeCell::new(value),
        }
    }

    /// Enters if this thread is the favoured one.
    #[inline(always)]
    pub fn enter_favoured(&self) -> Option<Guard<'_, T>> {
        let me = barrier::thread_id();
        let favoured = self.favoured.load(Relaxed);
        if favoured & !(SEATS - 1) != me {
            return None;
        }
        let seat = &self.seats[favoured % SEATS];
        assert!(!seat.load(Relaxed), "a domain was entered from inside one of its own calls");
        seat.store(true, Relaxed);
        barrier::light();
        if self.favoured.load(Relaxed) != favoured {
            seat.store(false, Release);
            return None;
        }
        Some(Guard { lock: self, hold: Hold::Seat(seat) })
    }

    /// Enters through the mutex, and earns the favour by doing so often.
    pub fn enter(&self) -> Guard<'_, T> {
        let me = barrier::thread_id();
        let mut claims = self.exclude_others();
        let unbroken = claims.latest == me || claims.latest == NOBODY;
        claims.streak = if unbroken { claims.streak.saturating_add(1) } else { 1 };
        claims.latest = me;
        if claims.streak >= STREAK
            && barrier::is_available()
            && let Some(index) =
                claims.seat_owners.iter().position(|&owner| owner == me || owner == NOBODY)
        {
            claims.seat_owners[index] = me;
            // The mutex publishes both stores to whoever comes next.
            self.seats[index].store(true, Relaxed);
            self.favoured.store(me | index, Relaxed);
            return Guard { lock: self, hold: Hold::Seat(&self.seats[index]) };
        }
        Guard { lock: self, hold: Hold::Mutex { _claims: claims } }
    }

    /// Enters without breaking anyone's streak. The next entry of any other kind finds no favour.
    pub fn visit(&self) -> Guard<'_, T> {
        Guard { lock: self, hold: Hold::Mutex { _claims: self.exclude_others() } }
    }

    /// Whether the favoured thread was inside a moment ago.
    pub fn seems_occupied(&self) -> bool {
        let favoured = self.favoured.load(Relaxed);
        favoured != NOBODY && self.seats[favoured % SEATS].load(Relaxed)
    }

    fn exclude_others(&self) -> MutexGuard<'_, Claims> {
        let claims = self.claims.lock().unwrap_or_else(PoisonError::into_inner);
        let favoured = self.favoured.load(Relaxed);
        if favoured != NOBODY {
            self.favoured.store(NOBODY, Relaxed);
            barrier::heavy();
            let mut attempt = 0u32;
            // Pairs with the release in `Guard::drop`.
            while self.seats[favoured % SEATS].load(Acquire) {
                barrier::back_off(attempt);
                attempt = attempt.saturating_add(1);
            }
        }
        claims
    }
}

/// Sole access to a domain's state.
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    hold: Hold<'a>,
}

enum Hold<'a> {
    Seat(&'a AtomicBool),
    Mutex { _claims: MutexGuard<'a, Claims> },
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Hold::Seat(seat) = self.hold {
            seat.store(false, Release);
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
