//! What each of a domain's objects holds: its way to the worker that it is part of.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use weft_api::{Errno, Result};

use crate::lock::{Guard, LockRef};
use crate::{AddressVectorHandle, Core, Endpoints, Events, State, TableId};

/// How many workers one look for a neighbour considers.
const NEIGHBOURHOOD: usize = 64;

/// A reference to a worker, which stays right when that joins others.
///
/// No thread holds the locks of two workers of one domain, except in [`join`](Self::join).
pub struct Worker<E> {
    lock: LockRef<State<E>>,
    core: Arc<Core<E>>,
}

impl<E> Clone for Worker<E> {
    fn clone(&self) -> Self {
        Self { lock: self.lock.clone(), core: self.core.clone() }
    }
}

impl<E: Endpoints> Worker<E> {
    pub(crate) fn new(lock: LockRef<State<E>>, core: Arc<Core<E>>) -> Self {
        Self { lock, core }
    }

    /// Its domain.
    pub fn core(&self) -> &Arc<Core<E>> {
        &self.core
    }

    /// Takes the lock for one of the application's calls.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, State<E>> {
        match self.lock.enter_if_biased() {
            Some(state) => state,
            None => lock_slowly(&self.lock),
        }
    }

    /// Takes the lock to close an object. If a signal handler has interrupted a call here, the
    /// object must stay instead, and the worker then lasts until the process ends.
    pub fn lock_to_close(&self) -> Option<Guard<'_, State<E>>> {
        let state = self.lock.enter_if_biased().or_else(|| enter_slowly(&self.lock));
        if state.is_none() {
            mem::forget(self.clone());
        }
        state
    }

    /// Takes the lock if this thread has the bias, which costs only two stores.
    #[inline(always)]
    pub fn lock_if_biased(&self) -> Option<Guard<'_, State<E>>> {
        self.lock.enter_if_biased()
    }

    /// Whether the two are one worker now.
    pub fn is(&self, other: &Self) -> bool {
        self.lock.is(&other.lock).unwrap_or_else(|| back_out())
    }

    /// Makes one worker of two of the same domain. The one that has absorbed fewer moves, so no
    /// reference follows a long chain of retired locks.
    pub fn join(&self, other: &Self) {
        let _alone = self.core.exclude_joins();
        let joined = self.lock.join(&other.lock, |ours, theirs| {
            let stays = ours.resources.weight() >= theirs.resources.weight();
            let (survivor, absorbed) = if stays { (ours, theirs) } else { (theirs, ours) };
            let State { endpoints, resources } = survivor;
            self.core.roster().merge(resources.signs(), absorbed.resources.signs());
            resources.absorb(&mut absorbed.resources);
            let none = self.core.no_endpoints(resources.mark());
            endpoints.absorb(mem::replace(&mut absorbed.endpoints, none), resources);
            stays
        });
        joined.unwrap_or_else(|| back_out());
    }

    /// Lets its endpoints use an address vector, for as long as that is open.
    pub fn bind_addresses(&self, vector: &AddressVectorHandle<E>) -> TableId {
        self.lock().resources.add_table(vector.table())
    }

    /// Catches up with what other processes did to a named address vector, and says whether that
    /// was anything. The caller holds no worker's lock.
    pub fn refresh_addresses(&self, table: TableId) -> Result<bool> {
        let table = self.lock().resources.shared_table(table);
        table.edit(&*self.core).refresh()
    }

    /// Connects an event queue that it reports to. Reading that then drives it, and while a thread
    /// sleeps on that, the service thread does.
    pub fn feed(&self, events: &Arc<Events>) {
        self.lock().resources.add_event_queue(events);
    }

    /// Drives it for a call that must wait, as a close does. `step` says how long to pause before
    /// its next turn, or `None` to end the wait.
    pub fn linger(&self, mut step: impl FnMut(&mut State<E>, Instant) -> Option<Duration>) {
        while let Some(mut state) = self.lock_to_close() {
            // A forked child shares memory with its parent's peers, and must leave it alone.
            if self.core.is_inherited() {
                return;
            }
            let Some(pause) = step(&mut state, Instant::now()) else { return };
            // Nothing moves in a simulation meanwhile.
            if !self.core.is_attended() {
                return;
            }
            state.poll();
            self.drive_neighbour(state);
            thread::sleep(pause);
        }
    }

    /// Leaves this worker, and drives a neighbour if one is neglected. Returns whether it has any.
    #[cold]
    #[inline(never)]
    pub(crate) fn drive_neighbour(&self, mut state: Guard<'_, State<E>>) -> bool {
        let own = state.resources.signs().serial;
        let neighbours = state.resources.neighbours();
        let found = self.core.roster().next((&mut neighbours.cursor, NEIGHBOURHOOD), |signs| {
            signs.serial != own && signs.is_left_to_this_thread()
        });
        let is_needed = found.as_ref().is_some_and(|found| found.is_neglected());
        neighbours.looked(is_needed);
        drop(state);
        let Some(found) = found else { return false };
        let enter = || found.lock.enter_if_biased().or_else(|| found.lock.try_visit());
        if let Some(mut state) = is_needed.then(enter).flatten()
            && state.resources.signs().is_left_to_this_thread()
        {
            // It counts as no poll, so the service thread takes over if the neglect goes on.
            let State { endpoints, resources } = &mut *state;
            endpoints.progress(resources);
        }
        true
    }
}

/// Ends a call from a signal handler that has interrupted another on the same worker. It unwinds,
/// so that no other call need check for that, and the C library returns the code.
fn back_out() -> ! {
    std::panic::resume_unwind(Box::new(Errno::EAGAIN))
}

#[cold]
fn lock_slowly<E: Endpoints>(lock: &LockRef<State<E>>) -> Guard<'_, State<E>> {
    enter_slowly(lock).unwrap_or_else(|| back_out())
}

/// Each visit of the service thread revokes the bias, so the first call after it comes here. That is
/// why the fast path need not record calls.
pub(crate) fn enter_slowly<E: Endpoints>(lock: &LockRef<State<E>>) -> Option<Guard<'_, State<E>>> {
    let mut state = lock.enter()?;
    let State { endpoints, resources } = &mut *state;
    resources.signs().note_caller();
    resources.record_call();
    if resources.signs().owes_upkeep.load(Relaxed) {
        resources.signs().owes_upkeep.store(false, Relaxed);
        endpoints.upkeep(resources, Instant::now());
    }
    Some(state)
}
