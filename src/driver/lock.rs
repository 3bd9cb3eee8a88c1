//! Keeps calls into one endpoint apart: by a plain flag while only one thread can reach it, and by
//! a mutex from then on.

use std::cell::UnsafeCell;
use std::mem::{ManuallyDrop, transmute};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Wake;

use super::operations::Leftovers;
use super::state::State;

/// Only one thread can reach the state, the endpoint is open, and no call is under way.
const FREE: u8 = 0;
/// That thread is inside a call, from which a log subscriber could try to enter again.
const IN_CALL: u8 = 1;
/// Every call takes the lock, for good.
const LOCKING: u8 = 2;

/// One endpoint's state, and the lock that it takes only once another thread can reach it.
pub(crate) struct Driver {
    mode: AtomicU8,
    /// The mutex's guard while it is held. As a field of [`Guard`] it would cost every call registers.
    held: UnsafeCell<Option<MutexGuard<'static, ()>>>,
    lock: Mutex<()>,
    /// `None` once the endpoint is dropped.
    state: UnsafeCell<Option<State>>,
}

// SAFETY: the cells are reached either under the lock, or before `start_locking`. Until then the driver is
// held only by handles that cannot leave their thread, or by one `Connecting`, which reaches it
// through `&mut self`. A directory reaches it for a call on another endpoint only after that.
unsafe impl Sync for Driver {}
// SAFETY: the mutex's guard is there only during a call, whose thread also takes it out.
unsafe impl Send for Driver where State: Send {}

/// Sole access to an open endpoint's state. It ends with [`leave`](Self::leave), or by unwinding.
pub(crate) struct Guard<'a>(&'a Driver);

impl Driver {
    pub(crate) fn new(state: State) -> Self {
        let (held, state) = (None.into(), Some(state).into());
        Self { mode: AtomicU8::new(FREE), held, lock: Mutex::new(()), state }
    }

    #[inline(always)]
    pub(super) fn is_locking(&self) -> bool {
        self.mode.load(Relaxed) == LOCKING
    }

    /// From now on any thread may call.
    pub(crate) fn start_locking(&self) {
        if !self.is_locking() {
            self.with(|state| state.operations.start_locking());
            // Whatever hands the driver to another thread also publishes this store.
            self.mode.store(LOCKING, Relaxed);
        }
    }

    /// Enters an endpoint that the caller knows to be open.
    #[inline(always)]
    pub(crate) fn enter(&self) -> Guard<'_> {
        self.enter_if_open().expect("an endpoint outlives its operations")
    }

    /// Runs `action` on the state of an endpoint that the caller knows to be open.
    #[inline(always)]
    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        self.enter().finish(action)
    }

    /// Runs `action` on the state, unless the endpoint was dropped.
    pub(crate) fn if_open(&self, action: impl FnOnce(&mut State)) {
        if let Some(guard) = self.enter_if_open() {
            guard.finish(action);
        }
    }

    /// The same, but the leftovers are the caller's to finish.
    pub(crate) fn quietly<R>(
        &self,
        leftovers: &mut Vec<Leftovers>,
        action: impl FnOnce(&mut State) -> R,
    ) -> Option<R> {
        let mut guard = self.enter_if_open()?;
        let outcome = action(&mut guard);
        leftovers.extend(Some(guard.rearm()).filter(|it| !it.is_empty()));
        Some(outcome)
    }

    /// Takes the state out, if it is still there.
    pub(crate) fn take(&self) -> Option<State> {
        self.start_locking();
        let _guard = self.enter_if_open()?;
        // SAFETY: the guard keeps others out, and is only dropped from here on.
        unsafe { (*self.state.get()).take() }
    }

    #[inline(always)]
    fn enter_if_open(&self) -> Option<Guard<'_>> {
        if self.mode.load(Relaxed) == FREE {
            self.mode.store(IN_CALL, Relaxed);
        } else if !self.lock_if_open() {
            return None;
        }
        Some(Guard(self))
    }

    #[cold]
    #[inline(never)]
    fn lock_if_open(&self) -> bool {
        self.refuse_reentry();
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the mode is `LOCKING` and the mutex is held. The `Guard` that follows borrows the
        // driver, and takes the mutex's guard out as it ends.
        unsafe {
            let is_open = (*self.state.get()).is_some();
            if is_open {
                *self.held.get() = Some(transmute::<MutexGuard<'_, ()>, MutexGuard<'_, ()>>(guard));
            }
            is_open
        }
    }

    fn refuse_reentry(&self) {
        let is_inside = self.mode.load(Relaxed) == IN_CALL;
        assert!(!is_inside, "an endpoint was entered from inside one of its own calls");
    }
}

/// The provider's descriptors wake the driver. Leaving it then wakes only the tasks that can go on.
impl Wake for Driver {
    fn wake(self: Arc<Self>) {
        self.if_open(|_| {});
    }
}

impl Guard<'_> {
    /// Runs `action`, and leaves.
    #[inline(always)]
    pub(crate) fn finish<R>(mut self, action: impl FnOnce(&mut State) -> R) -> R {
        // The outcome leaks if a waker panics. Dropping it on that path would keep it out of registers.
        let outcome = ManuallyDrop::new(action(&mut self));
        self.leave();
        ManuallyDrop::into_inner(outcome)
    }

    #[inline(always)]
    pub(crate) fn leave(self) {
        if self.0.is_locking() {
            return self.unlock_and_wake();
        }
        ManuallyDrop::new(self).0.mode.store(FREE, Relaxed);
    }

    #[cold]
    #[inline(never)]
    fn unlock_and_wake(mut self) {
        // Any call into the provider may undo its preparation to sleep.
        let leftovers = self.rearm();
        drop(self);
        leftovers.finish();
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the only guard, and stays so until the mutex's guard is out of the cell.
        match unsafe { (*self.0.held.get()).take() } {
            Some(guard) => drop(guard),
            None => self.0.mode.store(FREE, Relaxed),
        }
    }
}

impl Deref for Guard<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        // SAFETY: this is the only guard, and none is made without a state.
        unsafe { (*self.0.state.get()).as_ref().unwrap_unchecked() }
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        // SAFETY: as in `deref`.
        unsafe { (*self.0.state.get()).as_mut().unwrap_unchecked() }
    }
}
