//! A domain: a provider's endpoints and the shared resources, behind one lock.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use weft_api::{
    AddressVector, Addressing, AvAttr, CompletionQueue, Counter, CounterEvents, Errno, Info,
    Progress, QueueAttr, Result,
};
use weft_runtime::service::{self, Layer, Task, TaskHandle};

use crate::events::Source;
use crate::lock::{Guard, Lock};
use crate::progress_task::ProgressTask;
use crate::{
    AddressChange, AddressVectorHandle, CounterHandle, Events, QueueHandle, Resources, TableId,
};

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

    /// Makes room for senders without touching the application's buffers, and prepares to sleep.
    fn take_in(&mut self, _resources: &mut Resources) -> Intake {
        Intake::Unneeded
    }

    /// As [`Task::part`].
    fn part(
        &mut self,
        _resources: &mut Resources,
        _layer: Layer,
        _now: Instant,
    ) -> Option<Duration> {
        None
    }

    /// Whether no output is held, of endpoints that promise no delivery.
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

/// What [`Endpoints::upkeep`] found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Upkeep {
    /// When the next upkeep is due.
    pub deadline: Option<Instant>,
    /// Output still waits for room.
    pub blocked: bool,
    /// Some output was sent.
    pub moved: bool,
    /// An operation without a completion waits for the peer, so progress is needed even though the
    /// application asked to drive it itself.
    pub needs_progress: bool,
    /// Peers may access memory here, and need this side's processor for that.
    pub is_target: bool,
}

impl Upkeep {
    /// Adds what another endpoint's upkeep found.
    pub fn merge(&mut self, other: Self) {
        self.deadline = self.deadline.into_iter().chain(other.deadline).min();
        self.blocked |= other.blocked;
        self.moved |= other.moved;
        self.needs_progress |= other.needs_progress;
        self.is_target |= other.is_target;
    }
}

/// How [`Endpoints::take_in`] has left things.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Intake {
    /// No sender waits for these endpoints.
    #[default]
    Unneeded,
    /// The watched descriptors become readable when there is more.
    Armed,
    /// There is more already.
    Unfinished,
}

/// Everything under a domain's lock.
pub struct State<E> {
    /// The provider's part.
    pub endpoints: E,
    /// The shared part.
    pub resources: Resources,
}

impl<E: Endpoints> State<E> {
    /// Catches up with a shared address vector, and says whether it had changed.
    pub fn refresh_addresses(&mut self, table: TableId) -> Result<bool> {
        let changes = self.resources[table].refresh()?;
        for &change in &changes {
            self.endpoints.address_changed(&mut self.resources, table, change);
        }
        Ok(!changes.is_empty())
    }
}

/// A domain.
pub struct Core<E> {
    lock: Lock<State<E>>,
    task: ProgressTask,
    addressing: Arc<dyn Addressing>,
}

impl<E: Endpoints> Core<E> {
    /// A domain whose upkeep the service thread does, and its progress under `FI_PROGRESS_AUTO`.
    pub fn new(endpoints: E, info: &Info, addressing: Arc<dyn Addressing>) -> Result<Arc<Self>> {
        let core = Self::unattended(endpoints, info, addressing);
        let task = service::register(Arc::downgrade(&core) as Weak<Self>)?;
        core.lock.enter_for_service().resources.set_task(task);
        Ok(core)
    }

    /// A domain that only the application's calls drive.
    pub fn unattended(endpoints: E, info: &Info, addressing: Arc<dyn Addressing>) -> Arc<Self> {
        Arc::new(Self {
            lock: Lock::new(State { endpoints, resources: Resources::default() }),
            task: ProgressTask::new(info.domain.progress == Progress::AUTO, Instant::now()),
            addressing,
        })
    }

    /// Takes the lock for one of the application's calls.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, State<E>> {
        match self.lock.enter_if_biased() {
            Some(state) => state,
            None => self.lock_slowly(),
        }
    }

    /// Takes the lock if this thread has the bias, which costs only two stores.
    #[inline(always)]
    pub fn lock_if_biased(&self) -> Option<Guard<'_, State<E>>> {
        self.lock.enter_if_biased()
    }

    /// Each visit of the service thread revokes the bias, so the first call after it comes here.
    /// That is why the fast path need not record calls.
    #[cold]
    fn lock_slowly(&self) -> Guard<'_, State<E>> {
        let mut state = self.lock.enter();
        state.resources.record_call();
        state
    }

    /// Drives the endpoints on the application's behalf.
    #[inline(always)]
    pub fn progress(&self, state: &mut State<E>) {
        self.task.count_poll();
        state.endpoints.progress(&mut state.resources);
    }

    /// Drives the domain for a call that must wait, as a close does. `step` says how long to pause
    /// before its next turn, or `None` to end the wait.
    pub fn linger(&self, mut step: impl FnMut(&mut State<E>, Instant) -> Option<Duration>) {
        loop {
            let mut state = self.lock();
            // A forked child shares memory with its parent's peers, and must leave it alone.
            if state.resources.task().is_some_and(TaskHandle::is_inherited) {
                return;
            }
            let Some(pause) = step(&mut state, Instant::now()) else { return };
            // Nothing moves in a simulation meanwhile.
            if state.resources.task().is_none() {
                return;
            }
            self.progress(&mut state);
            drop(state);
            thread::sleep(pause);
        }
    }

    /// Connects an event queue that this domain reports to. Reading it then drives the domain, and
    /// while a thread sleeps on it, the service thread does.
    pub fn feed(self: &Arc<Self>, events: &Arc<Events>) {
        if events.add_source(Arc::downgrade(self) as Weak<Self>) {
            self.lock().resources.add_event_queue(events);
        }
    }

    /// How the domain's addresses are written.
    pub fn addressing(&self) -> &dyn Addressing {
        &*self.addressing
    }

    /// Opens a completion queue.
    pub fn completion_queue(
        self: &Arc<Self>,
        _attr: &QueueAttr,
    ) -> Result<Arc<dyn CompletionQueue>> {
        Ok(QueueHandle::open(self)?)
    }

    /// Opens a counter.
    pub fn counter(self: &Arc<Self>, events: CounterEvents) -> Result<Arc<dyn Counter>> {
        Ok(CounterHandle::open(self, events)?)
    }

    /// Opens an address vector.
    pub fn address_vector(self: &Arc<Self>, attr: &AvAttr) -> Result<Arc<dyn AddressVector>> {
        Ok(AddressVectorHandle::open(self, attr)?)
    }

    /// Recognises one of this domain's completion queues.
    pub fn own_queue(
        self: &Arc<Self>,
        queue: Arc<dyn CompletionQueue>,
    ) -> Result<Arc<QueueHandle<E>>> {
        QueueHandle::downcast(self, queue)
    }

    /// Recognises one of this domain's counters.
    pub fn own_counter(
        self: &Arc<Self>,
        counter: Arc<dyn Counter>,
    ) -> Result<Arc<CounterHandle<E>>> {
        CounterHandle::downcast(self, counter)
    }

    /// Recognises one of this domain's address vectors.
    pub fn own_address_vector(
        self: &Arc<Self>,
        vector: Arc<dyn AddressVector>,
    ) -> Result<Arc<AddressVectorHandle<E>>> {
        AddressVectorHandle::downcast(self, vector)
    }

    pub(crate) fn check_owns(self: &Arc<Self>, owner: &Arc<Self>, what: &str) -> Result<()> {
        if Arc::ptr_eq(self, owner) {
            Ok(())
        } else {
            Err(Errno::EINVAL.because(format!("the {what} belongs to another domain")))
        }
    }
}

impl<E: Endpoints> Task for Core<E> {
    fn run(&self, now: Instant, prompted: bool) -> Option<Instant> {
        self.task.run(&self.lock, now, prompted)
    }

    fn part(&self, layer: Layer, now: Instant) -> Option<Duration> {
        let State { endpoints, resources } = &mut *self.lock.enter_for_service();
        endpoints.part(resources, layer, now)
    }

    fn finish(&self) -> bool {
        ProgressTask::finish(&self.lock, Instant::now())
    }
}

impl<E: Endpoints> Source for Core<E> {
    fn poll(&self) {
        self.progress(&mut self.lock());
    }
}
