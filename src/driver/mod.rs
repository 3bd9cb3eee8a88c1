//! What stands between the safe handles and a provider.
//!
//! Each endpoint has a domain to itself, opened for one caller at a time, and the driver owns every
//! object in it. All soundness rests on three rules kept here: calls into the domain never overlap,
//! a buffer stays in its slot for as long as the provider may reach it, and the provider's objects
//! close before any such memory is freed.

mod finish;
mod memory;
mod peers;
mod sleep;
mod slots;
mod start;
mod state;
mod watch;
mod work;

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Wake, Waker};
use std::time::Instant;

pub(crate) use memory::{Lease, Words};
pub(crate) use sleep::{Alarm, Waiting, block_on};
pub(crate) use slots::{Slot, SlotId};
pub(crate) use state::{Membership, State};
pub(crate) use work::{ATOMIC_STRIDE, Work};

/// One endpoint's state, and the lock that it takes only once another thread can reach it.
pub(crate) struct Driver {
    /// Only the thread of the `Local` handles can reach the state. Never set again once cleared.
    exclusive: AtomicBool,
    lock: Mutex<()>,
    /// `None` once the endpoint is dropped. The cell catches re-entry from a log subscriber.
    state: RefCell<Option<State>>,
}

// SAFETY: the state is reached either under the lock, or while `exclusive` is set. Until `share`
// clears that, the driver is held only by handles that cannot leave their thread, or by one
// `Connecting`, which reaches it through `&mut self`.
unsafe impl Sync for Driver {}

impl Driver {
    pub(crate) fn new(state: State) -> Arc<Self> {
        let state = RefCell::new(Some(state));
        Arc::new(Self { exclusive: AtomicBool::new(true), lock: Mutex::new(()), state })
    }

    /// From now on any thread may call.
    pub(crate) fn share(&self) {
        if self.exclusive.load(Ordering::Relaxed) {
            // A log subscriber could get here from inside a call that has taken no lock.
            drop(self.state.borrow_mut());
            // Whatever hands the driver to another thread also publishes this store.
            self.exclusive.store(false, Ordering::Relaxed);
        }
    }

    /// Runs `action` on the state of an endpoint that the caller knows to be open.
    #[inline(always)]
    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        self.enter(
            #[inline(always)]
            |state| action(state.as_mut().expect("an endpoint outlives its operations")),
        )
    }

    /// Runs `action` on the state, which is gone if the endpoint was dropped.
    #[inline(always)]
    pub(crate) fn enter<R>(&self, action: impl FnOnce(&mut Option<State>) -> R) -> R {
        let guard = (!self.exclusive.load(Ordering::Relaxed)).then(|| self.lock());
        let outcome = action(&mut self.state.borrow_mut());
        if let Some(guard) = guard {
            self.unlock(guard);
        }
        outcome
    }

    #[inline(never)]
    fn lock(&self) -> MutexGuard<'_, ()> {
        self.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline(never)]
    fn unlock(&self, guard: MutexGuard<'_, ()>) {
        // Any call into the provider may undo its preparation to sleep.
        let due = self.state.borrow_mut().as_mut().map(State::watch);
        // An executor may run a task as it is woken, so the lock must be free by then.
        drop(guard);
        due.into_iter().flatten().for_each(Waker::wake);
    }

    /// Whether the slot's operation has ended. If not, `waker` is woken when it does.
    pub(crate) fn poll(self: &Arc<Self>, slot: SlotId, waker: &Waker) -> Poll<()> {
        if self.with(|state| state.advance_to(slot)) {
            return Poll::Ready(());
        }
        self.share();
        let waker = waker.clone();
        self.with(|state| state.subscribe(slot, waker, || Arc::clone(self).into()))
    }

    /// Waits for the slot's operation to end, and says whether it did before the deadline.
    #[inline]
    pub(crate) fn wait(self: &Arc<Self>, slot: SlotId, deadline: Option<Instant>) -> bool {
        let mut waiting = Waiting::until(deadline);
        while !self.with(|state| state.advance_to(slot)) {
            if waiting.is_due() && !self.rest(slot, &mut waiting) {
                return false;
            }
        }
        true
    }

    /// Sleeps if polling has gone on for long enough. Returns false once the deadline has passed.
    #[cold]
    pub(crate) fn rest(self: &Arc<Self>, slot: SlotId, waiting: &mut Waiting) -> bool {
        let may_sleep = self.with(|state| {
            state.read_events();
            state.may_sleep
        });
        let now = Instant::now();
        if waiting.deadline.is_some_and(|deadline| now >= deadline) {
            return false;
        }
        if may_sleep && waiting.has_polled_enough(now) {
            if self.exclusive.load(Ordering::Relaxed) {
                self.with(|state| state.sleep(slot, waiting.deadline));
            } else {
                // Other threads need the state meanwhile, so this one sleeps as a task does.
                block_on(waiting.deadline, |context| self.poll(slot, context.waker()));
            }
            waiting.restart();
        }
        true
    }
}

/// The provider's descriptors wake the driver, which then wakes only the tasks that can go on.
impl Wake for Driver {
    fn wake(self: Arc<Self>) {
        self.unlock(self.lock());
    }
}
