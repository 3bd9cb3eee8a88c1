//! A lock that is biased towards the thread that keeps taking it, and that can be joined to another.
//!
//! An atomic read-modify-write waits for the store buffer to drain, which on shared memory means
//! waiting for the peer's cache. So the thread with the bias only sets its flag with a plain store,
//! and checks that it still has the bias. Any other thread takes the mutex, revokes the bias, forces
//! a fence on all threads and waits for that flag to clear. This is Dekker's algorithm with one
//! side's fence moved to the other.
//!
//! A flag belongs to one thread for good, so a thread that has not yet seen the loss of its bias
//! cannot clear the flag of its successor.
//!
//! A lock whose contents have moved is *retired*. Nobody has its bias, so all who come take the
//! mutex, and there they find its successor.
//!
//! A signal handler can ask whether its own thread is inside, and must then stay out.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError, TryLockError, Weak};

use crossbeam_utils::CachePadded;

use crate::barrier::{
    self, AtomicBool, AtomicPtr, AtomicU32, Claim, Moment, Mutex, MutexGuard, PATIENCE, SPINS,
    STREAK,
};

/// The most that [`STREAK`] grows to. So many entries take about 20 ms.
const LONGEST_STREAK: u32 = 1 << 20;

#[repr(C, align(128))]
pub struct Lock<T> {
    /// Null, or the flag of the thread that has the bias.
    bias: AtomicPtr<Flag>,
    /// Null, or that of the last thread to have had it.
    last_lent: AtomicPtr<Flag>,
    /// Counts the application's polls, so that others can see them without entering.
    polls: AtomicU32,
    /// How many threads wait for the mutex.
    waiting: AtomicU32,
    history: Mutex<History<T>>,
    value: UnsafeCell<T>,
}

// SAFETY: `value` is reached only through a `Guard`, and there is at most one at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

struct Flag {
    owner: usize,
    /// Set while the owner is inside without the mutex.
    is_set: AtomicBool,
}

/// Decides who gets the bias.
struct History<T> {
    /// One for each thread that has had the bias, of which only the last can be inside.
    flags: Vec<Arc<CachePadded<Flag>>>,
    /// Whether the last one's owner may be inside.
    is_lent: bool,
    /// When the lock was last lent.
    lent_at: Moment,
    /// The thread that last took the mutex, and how many times in a row it has.
    latest: Option<usize>,
    streak: u32,
    /// How long a streak earns the bias. It grows while threads take short turns.
    needed: u32,
    successor: Option<Arc<Lock<T>>>,
}

impl<T> History<T> {
    fn is_occupied(&self) -> bool {
        // Pairs with the release in `Guard::drop`.
        self.is_lent && self.flags.last().is_some_and(|flag| flag.is_set.load(Acquire))
    }

    /// Lends the lock to a thread, and gives its flag.
    fn lend(&mut self, owner: usize) -> *mut Flag {
        let flag = match self.flags.iter().rposition(|flag| flag.owner == owner) {
            Some(place) => self.flags.remove(place),
            None => Arc::new(Flag { owner, is_set: AtomicBool::new(false) }.into()),
        };
        (self.is_lent, self.lent_at) = (true, Moment::now());
        ptr::from_ref::<Flag>(self.flags.push_mut(flag)).cast_mut()
    }
}

/// The mutex, taken.
struct Held<'a, T> {
    history: MutexGuard<'a, History<T>>,
    _claim: Claim,
}

impl<T> Deref for Held<'_, T> {
    type Target = History<T>;

    fn deref(&self) -> &History<T> {
        &self.history
    }
}

impl<T> DerefMut for Held<'_, T> {
    fn deref_mut(&mut self) -> &mut History<T> {
        &mut self.history
    }
}

impl<T> Lock<T> {
    #[inline(always)]
    fn guard<'a>(&'a self, hold: Hold<'a, T>) -> Guard<'a, T> {
        Guard { lock: self, hold, value: PhantomData }
    }

    #[inline(always)]
    fn enter_if_biased(&self) -> Option<Guard<'_, T>> {
        let bias = self.bias.load(Acquire);
        // SAFETY: flags live as long as their lock.
        let flag = unsafe { bias.as_ref() }.filter(|flag| flag.owner == barrier::thread_id())?;
        if flag.is_set.load(Relaxed) {
            return None;
        }
        flag.is_set.store(true, Relaxed);
        barrier::light();
        if self.bias.load(Relaxed) != bias {
            flag.is_set.store(false, Release);
            return None;
        }
        Some(self.guard(Hold::Flag(&flag.is_set)))
    }

    fn is_held_by_this_thread(&self) -> bool {
        // SAFETY: flags live as long as their lock.
        let flag = unsafe { self.last_lent.load(Acquire).as_ref() };
        flag.is_some_and(|flag| flag.owner == barrier::thread_id() && flag.is_set.load(Relaxed))
            || Claim::exists(ptr::from_ref(self).addr())
    }

    fn try_mutex(&self) -> Option<Held<'_, T>> {
        let _claim = Claim::new(ptr::from_ref(self).addr());
        match self.history.try_lock() {
            Ok(history) => Some(Held { history, _claim }),
            Err(TryLockError::Poisoned(error)) => {
                Some(Held { history: error.into_inner(), _claim })
            }
            Err(TryLockError::WouldBlock) => None,
        }
    }

    fn wait_for_mutex(&self) -> Held<'_, T> {
        let _claim = Claim::new(ptr::from_ref(self).addr());
        Held { history: self.history.lock().unwrap_or_else(PoisonError::into_inner), _claim }
    }

    /// A thread that polls would take the mutex again before any other could, so it gives way to
    /// those that wait. Calls are short, so they spin before they sleep.
    fn take_mutex(&self) -> Held<'_, T> {
        (0..SPINS).take_while(|_| self.waiting.load(Relaxed) > 0).for_each(barrier::back_off);
        self.try_mutex().unwrap_or_else(|| {
            self.waiting.fetch_add(1, Relaxed);
            let spun = (0..SPINS).map(barrier::back_off).find_map(|()| self.try_mutex());
            let history = spun.unwrap_or_else(|| self.wait_for_mutex());
            self.waiting.fetch_sub(1, Relaxed);
            history
        })
    }

    /// Takes the bias away, with the mutex held. Returns whether another thread had it.
    fn revoke_bias(&self, history: &History<T>) -> bool {
        if self.bias.load(Relaxed).is_null() {
            return false;
        }
        self.bias.store(ptr::null_mut(), Relaxed);
        let was_other = history.flags.last().is_some_and(|it| it.owner != barrier::thread_id());
        if was_other {
            barrier::heavy();
        }
        was_other
    }

    /// Enters with the mutex, once the thread that had the bias has left.
    fn enter_with<'a>(&'a self, mut history: Held<'a, T>) -> Guard<'a, T> {
        let mut attempt = 0u32;
        while history.is_occupied() {
            barrier::back_off(attempt);
            attempt = attempt.saturating_add(1);
        }
        history.is_lent = false;
        self.guard(Hold::Mutex(history))
    }

    /// Enters for a call of the application, which gets the bias after enough of them in a row.
    fn enter<'a>(&'a self, mut history: Held<'a, T>) -> Guard<'a, T> {
        let me = barrier::thread_id();
        let has_paid = !self.bias.load(Relaxed).is_null() && history.lent_at.is_long_ago();
        if self.revoke_bias(&history) {
            let needed = if has_paid { history.needed / 2 } else { history.needed * 8 };
            history.needed = needed.clamp(STREAK, LONGEST_STREAK);
        }
        let is_unbroken = history.latest.replace(me).is_none_or(|latest| latest == me);
        history.streak = if is_unbroken { history.streak.saturating_add(1) } else { 1 };
        let earns_bias = history.streak >= history.needed && barrier::is_available();
        let mut guard = self.enter_with(history);
        if let (true, Hold::Mutex(history)) = (earns_bias, &mut guard.hold) {
            let bias = history.lend(me);
            // SAFETY: flags live as long as their lock.
            let flag = unsafe { &(*bias).is_set };
            self.last_lent.store(bias, Release);
            // The mutex publishes this to whoever comes next.
            flag.store(true, Relaxed);
            self.bias.store(bias, Release);
            guard.hold = Hold::Flag(flag);
        }
        guard
    }
}

/// A reference to a lock, which follows it to its successors.
pub struct LockRef<T> {
    /// `first`, or one that comes after it.
    current: AtomicPtr<Lock<T>>,
    first: Arc<Lock<T>>,
}

impl<T> From<Arc<Lock<T>>> for LockRef<T> {
    fn from(first: Arc<Lock<T>>) -> Self {
        Self { current: AtomicPtr::new(Arc::as_ptr(&first).cast_mut()), first }
    }
}

impl<T> Clone for LockRef<T> {
    fn clone(&self) -> Self {
        Self { current: AtomicPtr::new(self.current.load(Acquire)), first: self.first.clone() }
    }
}

impl<T> LockRef<T> {
    pub fn new(value: T) -> Self {
        let history = History {
            flags: Vec::new(),
            is_lent: false,
            lent_at: Moment::now(),
            latest: None,
            streak: STREAK,
            needed: STREAK,
            successor: None,
        };
        Self::from(Arc::new(Lock {
            bias: AtomicPtr::new(ptr::null_mut()),
            last_lent: AtomicPtr::new(ptr::null_mut()),
            polls: AtomicU32::new(0),
            waiting: AtomicU32::new(0),
            history: Mutex::new(history),
            value: UnsafeCell::new(value),
        }))
    }

    /// The lock that it was made for, without keeping that.
    pub fn downgrade(&self) -> Weak<Lock<T>> {
        Arc::downgrade(&self.first)
    }

    #[inline(always)]
    fn lock(&self) -> &Lock<T> {
        // SAFETY: `first` keeps its successor alive, and so on.
        unsafe { &*self.current.load(Acquire) }
    }

    /// Takes the mutex of the lock that is not retired, unless this thread is inside that.
    fn follow<'a>(
        &'a self,
        take: impl Fn(&'a Lock<T>) -> Option<Held<'a, T>>,
    ) -> Option<(&'a Lock<T>, Held<'a, T>)> {
        loop {
            let lock = Some(self.lock()).filter(|lock| !lock.is_held_by_this_thread())?;
            let history = take(lock)?;
            match &history.successor {
                Some(next) => self.current.store(Arc::as_ptr(next).cast_mut(), Release),
                None => return Some((lock, history)),
            }
        }
    }

    fn take_mutex(&self) -> Option<(&Lock<T>, Held<'_, T>)> {
        self.follow(|lock| Some(lock.take_mutex()))
    }

    /// Enters if this thread has the bias.
    #[inline(always)]
    pub fn enter_if_biased(&self) -> Option<Guard<'_, T>> {
        self.lock().enter_if_biased()
    }

    /// Enters for a call of the application, through the mutex. Like all that follow, it fails if
    /// this thread is inside already.
    pub fn enter(&self) -> Option<Guard<'_, T>> {
        self.take_mutex().map(|(lock, history)| lock.enter(history))
    }

    /// Enters without ending any thread's streak. The bias is revoked, so the application's next
    /// call goes through [`enter`](Self::enter), which gives it back at once.
    pub fn visit(&self) -> Option<Guard<'_, T>> {
        let (lock, history) = self.take_mutex()?;
        lock.revoke_bias(&history);
        Some(lock.enter_with(history))
    }

    /// The same, unless a call goes on for long. The bias may be revoked even then.
    pub fn try_visit(&self) -> Option<Guard<'_, T>> {
        let attempts = || std::iter::once(()).chain((0..PATIENCE).map(barrier::back_off));
        let (lock, mut history) = self.follow(|lock| attempts().find_map(|()| lock.try_mutex()))?;
        if lock.revoke_bias(&history) {
            history.needed = STREAK.max(history.needed / 2);
        }
        attempts().any(|()| !history.is_occupied()).then(|| lock.enter_with(history))
    }

    /// Enters two locks, unless they are one. `merge` moves the contents of one to the other, and
    /// says whether the first is the one that stays. Joins of related locks must not overlap.
    pub fn join(&self, other: &Self, merge: impl FnOnce(&mut T, &mut T) -> bool) -> Option<()> {
        let (first, second) = (self.resolve()?, other.resolve()?);
        if Arc::ptr_eq(&first, &second) {
            return Some(());
        }
        let (mut ours, mut theirs) = (self.visit()?, other.visit()?);
        let (retired, successor) =
            if merge(&mut ours, &mut theirs) { (&mut theirs, first) } else { (&mut ours, second) };
        let Hold::Mutex(history) = &mut retired.hold else { unreachable!("a visit has the mutex") };
        history.successor = Some(successor);
        Some(())
    }

    /// Whether they lead to one lock.
    pub fn is(&self, other: &Self) -> Option<bool> {
        Some(Arc::ptr_eq(&self.resolve()?, &other.resolve()?))
    }

    /// The lock that is not retired.
    fn resolve(&self) -> Option<Arc<Lock<T>>> {
        let mut lock = self.first.clone();
        while !lock.is_held_by_this_thread() {
            let Some(next) = lock.take_mutex().successor.clone() else { return Some(lock) };
            lock = next;
        }
        None
    }

    /// Whether a signal handler has interrupted this thread inside.
    pub fn is_held_by_this_thread(&self) -> bool {
        self.lock().is_held_by_this_thread()
    }

    /// How often the application has polled, wrapping around.
    pub fn polls(&self) -> u32 {
        self.lock().polls.load(Relaxed)
    }

    /// Whether a thread was inside a moment ago.
    pub fn seems_occupied(&self) -> bool {
        self.lock().try_mutex().is_none_or(|history| history.is_occupied())
    }
}

/// Sole access to a worker's state.
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    hold: Hold<'a, T>,
    /// The lock is `Sync` for any `T: Send`, but a guard hands out `&T`, so it needs `T: Sync`.
    value: PhantomData<&'a mut T>,
}

enum Hold<'a, T> {
    Flag(&'a AtomicBool),
    Mutex(Held<'a, T>),
}

impl<T> Guard<'_, T> {
    /// Nobody else counts meanwhile, so no read-modify-write is needed.
    #[inline(always)]
    pub(crate) fn count_poll(&self) {
        self.lock.polls.store(self.lock.polls.load(Relaxed).wrapping_add(1), Relaxed);
    }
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
