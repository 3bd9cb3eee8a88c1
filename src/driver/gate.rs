//! Keeps calls into one endpoint apart: by a plain mark while only one thread can reach it, and by
//! a mutex from then on.

use std::cell::UnsafeCell;
use std::mem::{ManuallyDrop, transmute};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use super::state::State;

/// Only one thread can reach the state, the endpoint is open, and no call is under way.
const FREE: u8 = 0;
/// That thread is inside a call, from which a log subscriber could try to enter again.
const TAKEN: u8 = 1;
/// Every call takes the lock, for good.
const SHARED: u8 = 2;

/// One endpoint's state, and the lock that it takes only once another thread can reach it.
pub(crate) struct Driver {
    gate: AtomicU8,
    /// The guard of `lock` while it is held. In an [`Entry`] it would cost every call registers.
    held: UnsafeCell<Option<MutexGuard<'static, ()>>>,
    lock: Mutex<()>,
    /// `None` once the endpoint is dropped.
    state: UnsafeCell<Option<State>>,
}

// SAFETY: the cells are reached either under the lock, or before `share`. Until then the driver is
// held only by handles that cannot leave their thread, or by one `Connecting`, which reaches it
// through `&mut self`.
unsafe impl Sync for Driver {}
// SAFETY: the guard is there only during a call, whose thread also takes it out.
unsafe impl Send for Driver where State: Send {}

/// Sole access to an open endpoint's state. It ends with [`leave`](Self::leave), or by unwinding.
pub(crate) struct Entry<'a>(&'a Driver);

impl Driver {
    pub(crate) fn new(state: State) -> Self {
        let (held, state) = (None.into(), Some(state).into());
        Self { gate: AtomicU8::new(FREE), held, lock: Mutex::new(()), state }
    }

    #[inline(always)]
    pub(super) fn is_shared(&self) -> bool {
        self.gate.load(Relaxed) == SHARED
    }

    /// From now on any thread may call.
    pub(crate) fn share(&self) {
        if !self.is_shared() {
            self.refuse_reentry();
            // Whatever hands the driver to another thread also publishes this store.
            self.gate.store(SHARED, Relaxed);
        }
    }

    /// Enters an endpoint that the caller knows to be open.
    #[inline(always)]
    pub(crate) fn enter(&self) -> Entry<'_> {
        self.enter_if_open().expect("an endpoint outlives its operations")
    }

    /// Runs `action` on the state of an endpoint that the caller knows to be open.
    #[inline(always)]
    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        self.enter().finish(action)
    }

    /// Runs `action` on the state, unless the endpoint was dropped.
    pub(crate) fn if_open(&self, action: impl FnOnce(&mut State)) {
        if let Some(entry) = self.enter_if_open() {
            entry.finish(action);
        }
    }

    /// Takes the state out, if it is still there.
    pub(crate) fn take(&self) -> Option<State> {
        self.share();
        let _entry = self.enter_if_open()?;
        // SAFETY: the entry keeps others out, and is only dropped from here on.
        unsafe { (*self.state.get()).take() }
    }

    #[inline(always)]
    fn enter_if_open(&self) -> Option<Entry<'_>> {
        if self.gate.load(Relaxed) == FREE {
            self.gate.store(TAKEN, Relaxed);
        } else if !self.lock_if_open() {
            return None;
        }
        Some(Entry(self))
    }

    #[cold]
    #[inline(never)]
    fn lock_if_open(&self) -> bool {
        self.refuse_reentry();
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the gate is shared and the lock held. The entry that follows borrows the driver,
        // and takes the guard out as it ends.
        unsafe {
            let is_open = (*self.state.get()).is_some();
            if is_open {
                *self.held.get() = Some(transmute::<MutexGuard<'_, ()>, MutexGuard<'_, ()>>(guard));
            }
            is_open
        }
    }

    fn refuse_reentry(&self) {
        let is_inside = self.gate.load(Relaxed) == TAKEN;
        assert!(!is_inside, "an endpoint was entered from inside one of its own calls");
    }
}

impl Entry<'_> {
    /// Runs `action`, and leaves.
    #[inline(always)]
    pub(crate) fn finish<R>(mut self, action: impl FnOnce(&mut State) -> R) -> R {
        // It leaks if a waker panics. A path that dropped it would keep it out of registers.
        let outcome = ManuallyDrop::new(action(&mut self));
        self.leave();
        ManuallyDrop::into_inner(outcome)
    }

    #[inline(always)]
    pub(crate) fn leave(self) {
        if self.0.is_shared() {
            return self.unlock_and_wake();
        }
        ManuallyDrop::new(self).0.gate.store(FREE, Relaxed);
    }

    #[cold]
    #[inline(never)]
    fn unlock_and_wake(mut self) {
        // Any call into the provider may undo its preparation to sleep.
        let due = self.watch();
        // An executor may run a task as it is woken, so the lock must be free by then.
        drop(self);
        due.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Entry<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the only entry, and stays so until the guard is out of the cell.
        match unsafe { (*self.0.held.get()).take() } {
            Some(guard) => drop(guard),
            None => self.0.gate.store(FREE, Relaxed),
        }
    }
}

impl Deref for Entry<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        // SAFETY: this is the only entry, and none is made without a state.
        unsafe { (*self.0.state.get()).as_ref().unwrap_unchecked() }
    }
}

impl DerefMut for Entry<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        // SAFETY: as in `deref`.
        unsafe { (*self.0.state.get()).as_mut().unwrap_unchecked() }
    }
}
