//! A domain: a provider's endpoints and the shared resources, behind one lock.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use weft_api::{Addressing, Errno, Info, Progress, Result};

use crate::events::Source;
use crate::lock::{Guard, Lock};
use crate::progress_task::Pace;
use crate::{AddressChange, Events, Resources, TableId};
use weft_runtime::service::{self, LINGER, TaskHandle};

/// The state of all of a domain's endpoints, and how to drive it.
///
/// These run under the domain's lock, so they must not drop the last handle of one of the
/// domain's objects: keep handles in the endpoint's own handle, and ids here.
pub trait Endpoints: Send + 'static {
    /// Moves operations forward. This is the polling path.
    fn progress(&mut self, resources: &mut Resources);

    /// Does what cannot wait for the application, leaving its receive buffers alone.
    fn upkeep(&mut self, _resources: &mut Resources, _now: Instant) -> Upkeep {
        Upkeep::default()
    }

    /// Prepares to sleep on the watched descriptors. Returns false if there is work already.
    fn arm(&mut self, resources: &mut Resources) -> bool;

    /// Whether all that was reported as sent would arrive even if the process ended now.
    fn drained(&self) -> bool {
        true
    }

    /// An address vector has gained or lost an entry.
    fn address_changed(
        &mut self,
        _resources: &mut Resources,
        _table: TableId,
        _change: AddressChange,
    ) {
    }
}

/// What an upkeep found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Upkeep {
    /// When the next one is due.
    pub deadline: Option<Instant>,
    /// Output still waits for room.
    pub blocked: bool,
    /// Some output left.
    pub moved: bool,
    /// An operation without a completion waits for the peer, so progress is needed even though the
    /// application asked to drive it itself.
    pub needs_progress: bool,
}

/// Everything under a domain's lock.
pub struct State<E> {
    /// The provider's part.
    pub endpoints: E,
    /// The shared part.
    pub resources: Resources,
    /// Whether the application has called since the service thread's last visit.
    pub(crate) touched: bool,
    /// Whether the service thread has stopped looking in.
    pub(crate) dormant: bool,
}

/// A domain.
pub struct Core<E> {
    pub(crate) lock: Lock<State<E>>,
    /// Counts the application's polls, so that the service thread can stand back without a visit.
    pub(crate) polls: AtomicU32,
    pub(crate) automatic: bool,
    pub(crate) pace: Mutex<Pace>,
    pub(crate) addressing: Arc<dyn Addressing>,
}

impl<E: Endpoints> Core<E> {
    /// A domain that the service thread attends to, and drives under `FI_PROGRESS_AUTO`.
    pub fn new(endpoints: E, info: &Info, addressing: Arc<dyn Addressing>) -> Result<Arc<Self>> {
        let core = Self::unattended(endpoints, info, addressing);
        let attendance = service::register(Arc::downgrade(&core) as Weak<Self>)?;
        core.lock.visit().resources.attendance = Some(attendance);
        Ok(core)
    }

    /// A domain that only the application's calls drive.
    pub fn unattended(endpoints: E, info: &Info, addressing: Arc<dyn Addressing>) -> Arc<Self> {
        let state =
            State { endpoints, resources: Resources::default(), touched: false, dormant: true };
        Arc::new(Self {
            lock: Lock::new(state),
            polls: AtomicU32::new(0),
            automatic: info.domain.progress == Progress::AUTO,
            pace: Mutex::new(Pace::new()),
            addressing,
        })
    }

    /// Takes the lock for one of the application's calls.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, State<E>> {
        match self.lock.enter_favoured() {
            Some(state) => state,
            None => self.lock_slowly(),
        }
    }

    /// The same, if that takes only two stores.
    #[inline(always)]
    pub fn lock_if_biased(&self) -> Option<Guard<'_, State<E>>> {
        self.lock.enter_favoured()
    }

    /// Every first call after a visit comes this way, so the fast path needs no bookkeeping.
    #[cold]
    fn lock_slowly(&self) -> Guard<'_, State<E>> {
        let mut state = self.lock.enter();
        state.touched = true;
        if std::mem::take(&mut state.dormant) {
            state.resources.request_upkeep();
        }
        state
    }

    /// Drives the endpoints on the application's behalf.
    #[inline(always)]
    pub fn progress(&self, state: &mut State<E>) {
        // Only the lock's holder writes it.
        self.polls.store(self.polls.load(Relaxed).wrapping_add(1), Relaxed);
        state.endpoints.progress(&mut state.resources);
    }

    /// Drives the domain until `done` holds or [`LINGER`] has passed, and says which.
    pub fn linger(&self, mut done: impl FnMut(&mut State<E>) -> bool) -> bool {
        let start = Instant::now();
        loop {
            let mut state = self.lock();
            if done(&mut state) {
                return true;
            }
            // A forked child shares memory with its parent's peers, and must leave it alone.
            if state.resources.attendance.as_ref().is_some_and(TaskHandle::is_inherited) {
                return false;
            }
            self.progress(&mut state);
            if state.resources.attendance.is_none() || start.elapsed() > LINGER {
                return done(&mut state);
            }
            drop(state);
            thread::sleep((start.elapsed() / 8).min(Duration::from_millis(2)));
        }
    }

    /// Has reads of an event queue drive this domain, and its sleepers keep the domain driven.
    pub fn feed(self: &Arc<Self>, events: &Arc<Events>) {
        if events.add_source(Arc::downgrade(self) as Weak<Self>) {
            let queues = &mut self.lock().resources.event_queues;
            queues.retain(|queue| queue.strong_count() > 0);
            queues.push(Arc::downgrade(events));
        }
    }

    /// How the domain's addresses are written.
    pub fn addressing(&self) -> &dyn Addressing {
        &*self.addressing
    }

    pub(crate) fn check_owns(self: &Arc<Self>, owner: &Arc<Self>, what: &str) -> Result<()> {
        if Arc::ptr_eq(self, owner) {
            Ok(())
        } else {
            Err(Errno::EINVAL.because(format!("the {what} belongs to another domain")))
        }
    }
}

impl<E: Endpoints> Source for Core<E> {
    fn poll(&self) {
        self.progress(&mut self.lock());
    }
}
