//! A domain: it opens workers, and reaches them when something changes that they share.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use weft_api::{
    AddressVector, Addressing, AvAttr, CompletionQueue, Counter, CounterEvents, Errno, Info,
    Progress, QueueAttr, Result, downcast, headroom,
};
use weft_inspect::Publication;
use weft_runtime::service::{self, Layer, Task};

use crate::address_table::Readers;
use crate::id::IdSource;
use crate::lock::LockRef;
use crate::progress_policy::ProgressPolicy;
use crate::progress_task::{self, ProgressTask};
use crate::roster::{AnyDomain, Member, Roster, Signs};
use crate::survey::Names;
use crate::watch_list::Attendance;
use crate::{
    AddressChange, AddressVectorHandle, CounterHandle, Endpoints, Id, Mark, QueueHandle, Resources,
    State, TableId, Users, Worker,
};

/// A domain.
pub struct Core<E> {
    roster: Roster<E>,
    /// Makes the endpoints of a new worker, of which there are none yet.
    no_endpoints: Box<dyn Fn(Mark) -> E + Send + Sync>,
    joining: Mutex<()>,
    workers_opened: AtomicU64,
    ids: IdSource,
    is_automatic: bool,
    attendance: OnceLock<Arc<Attendance>>,
    task: Mutex<ProgressTask>,
    addressing: Arc<dyn Addressing>,
    names: Names,
    publication: OnceLock<Option<Publication>>,
    this: Weak<Self>,
}

impl<E: Endpoints> Core<E> {
    /// A domain whose upkeep the service thread does, and its progress under `FI_PROGRESS_AUTO`.
    pub fn new(
        no_endpoints: impl Fn(Mark) -> E + Send + Sync + 'static,
        info: &Info,
        addressing: Arc<dyn Addressing>,
    ) -> Result<Arc<Self>> {
        let core = Self::unattended(no_endpoints, info, addressing);
        let task = service::register(core.this.clone())?;
        core.attendance.get_or_init(|| Arc::new(Attendance::new(task)));
        core.publish(info);
        Ok(core)
    }

    /// Has `fi_top` list its endpoints, unless those of a layer stand for them.
    pub fn publish(&self, info: &Info) {
        if !info.domain.is_lower {
            self.publication.get_or_init(|| weft_inspect::publish(self.this.clone()));
        }
    }

    /// A domain that only the application's calls drive.
    pub fn unattended(
        no_endpoints: impl Fn(Mark) -> E + Send + Sync + 'static,
        info: &Info,
        addressing: Arc<dyn Addressing>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            roster: Roster::default(),
            no_endpoints: Box::new(no_endpoints),
            joining: Mutex::default(),
            workers_opened: AtomicU64::new(0),
            ids: IdSource::default(),
            is_automatic: info.domain.progress == Progress::AUTO,
            attendance: OnceLock::new(),
            task: Mutex::default(),
            addressing,
            names: Names {
                provider: info.fabric.prov_name.clone().unwrap_or_default(),
                domain: info.domain.name.clone().unwrap_or_default(),
            },
            publication: OnceLock::new(),
            this: this.clone(),
        })
    }

    /// Opens a worker. `fill` puts its first object in.
    pub fn worker<T>(
        self: &Arc<Self>,
        fill: impl FnOnce(&mut State<E>) -> T,
    ) -> Result<(Worker<E>, T)> {
        headroom::charge(headroom::SMALL_OBJECT + size_of::<State<E>>())?;
        let policy = ProgressPolicy::new(self.is_automatic, Instant::now());
        let signs = Arc::new(Signs::new(self.workers_opened.fetch_add(1, Relaxed), policy));
        let domain = (self.ids.clone(), self.this.clone() as Weak<dyn AnyDomain>);
        let resources = Resources::new(signs.clone(), domain, self.attendance.get().cloned());
        let mut state = State { endpoints: self.no_endpoints(resources.mark()), resources };
        let filled = fill(&mut state);
        let lock = LockRef::new(state);
        self.roster.add(&lock, signs);
        Ok((Worker::new(lock, self.clone()), filled))
    }

    /// Acts on each of those workers in turn. The caller holds no worker's lock, unless it is a
    /// signal handler, and that worker is then left out.
    pub fn visit(&self, users: &Users, mut act: impl FnMut(&mut State<E>)) {
        for Member { lock, .. } in self.roster.users(users) {
            if let Some(mut state) = lock.enter_if_biased().or_else(|| lock.visit()) {
                state.resources.record_call();
                act(&mut state);
            }
        }
    }

    /// All its workers.
    pub fn workers(self: &Arc<Self>) -> Vec<Worker<E>> {
        let members = self.roster.select(|_| true).into_iter();
        members.map(|member| Worker::new(member.lock, self.clone())).collect()
    }

    pub(crate) fn roster(&self) -> &Roster<E> {
        &self.roster
    }

    pub(crate) fn names(&self) -> &Names {
        &self.names
    }

    pub(crate) fn no_endpoints(&self, mark: Mark) -> E {
        (self.no_endpoints)(mark)
    }

    pub(crate) fn exclude_joins(&self) -> MutexGuard<'_, ()> {
        self.joining.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn new_id(&self) -> Id {
        self.ids.next()
    }

    pub(crate) fn is_attended(&self) -> bool {
        self.attendance.get().is_some()
    }

    /// Whether it came from the parent of a forked process.
    pub(crate) fn is_inherited(&self) -> bool {
        self.attendance.get().is_some_and(|attendance| attendance.task().is_inherited())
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
        let queue = downcast::<QueueHandle<E>>(queue)?;
        self.check_owns(queue.worker().core(), "completion queue").map(|()| queue)
    }

    /// Recognises one of this domain's counters.
    pub fn own_counter(
        self: &Arc<Self>,
        counter: Arc<dyn Counter>,
    ) -> Result<Arc<CounterHandle<E>>> {
        let counter = downcast::<CounterHandle<E>>(counter)?;
        self.check_owns(counter.worker().core(), "counter").map(|()| counter)
    }

    /// Recognises one of this domain's address vectors.
    pub fn own_address_vector(
        self: &Arc<Self>,
        vector: Arc<dyn AddressVector>,
    ) -> Result<Arc<AddressVectorHandle<E>>> {
        let vector = downcast::<AddressVectorHandle<E>>(vector)?;
        self.check_owns(vector.core(), "address vector").map(|()| vector)
    }

    fn check_owns(self: &Arc<Self>, owner: &Arc<Self>, what: &str) -> Result<()> {
        if Arc::ptr_eq(self, owner) {
            Ok(())
        } else {
            Err(Errno::EINVAL.because(format!("the {what} belongs to another domain")))
        }
    }
}

impl<E: Endpoints> Readers for Core<E> {
    fn tell(&self, users: &Users, table: TableId, changes: &[AddressChange]) {
        self.visit(users, |State { endpoints, resources }| {
            if resources.has_table(table) {
                changes.iter().for_each(|&it| endpoints.address_changed(resources, table, it));
            }
        });
    }
}

impl<E: Endpoints> Task for Core<E> {
    fn run(&self, now: Instant, prompted: bool) -> Option<Instant> {
        let prompts = self.attendance.get().filter(|_| prompted).map(|it| it.take_prompts());
        let task = &mut self.task.lock().unwrap_or_else(PoisonError::into_inner);
        task.run(&self.roster, prompts.unwrap_or_default(), now)
    }

    fn exit_begins(&self) {
        let workers = self.roster.select(|_| true).into_iter();
        let interrupted = workers.filter(|it| it.lock.is_held_by_this_thread());
        interrupted.for_each(|it| self.roster.remove(it.signs.serial));
    }

    fn part(&self, layer: Layer, now: Instant) -> Option<Duration> {
        let part = |member: Member<E>| {
            let State { endpoints, resources } = &mut *member.lock.visit()?;
            endpoints.part(resources, layer, now)
        };
        self.roster.select(|_| true).into_iter().filter_map(part).min()
    }

    fn finish(&self) -> bool {
        let is_unfinished = |member: &Member<E>| {
            let state = member.lock.visit();
            state.is_some_and(|mut state| !progress_task::finish(&mut state, Instant::now()))
        };
        self.roster.select(|_| true).into_iter().filter(is_unfinished).count() == 0
    }
}

impl<E: Endpoints> AnyDomain for Core<E> {
    fn prompt(&self, serial: u64) -> bool {
        let Some(Member { signs, .. }) = self.roster.get(serial) else { return false };
        self.attendance.get().inspect(|attendance| attendance.wake(&signs));
        true
    }

    fn forget(&self, serial: u64) {
        // In a forked child the roster may be locked for good.
        if !self.is_inherited() {
            self.roster.remove(serial);
        }
    }

    fn poll(&self, serial: u64) -> bool {
        let Some(member) = self.roster.get(serial) else { return false };
        // Entering a worker that another thread polls would only slow that down.
        if member.is_neglected() || member.signs.is_left_to_this_thread() {
            let lock = &member.lock;
            let state = lock.enter_if_biased().or_else(|| crate::worker::enter_slowly(lock));
            state.into_iter().for_each(|mut state| state.poll());
            member.note_polls();
        }
        true
    }
}
