//! The one background thread of a process.
//!
//! It starts with the first task, blocks all signals, and sleeps until a task's time comes or one
//! of its descriptors is readable. When all exit handlers and destructors have run, it lets each task
//! part and finish, and ends. A forked child forgets its parent's tasks and starts a thread of its own.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak, mpsc};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};
use std::{hint, mem, ptr};

use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use weft_api::{Error, Result};

use crate::schedule::Schedule;
use crate::{CloseOnFork, Wakeup, exit, plugins, sleep_on};

/// How many steps exiting waits for tasks to [finish](Task::finish), and for a thread that is stuck.
/// Steps are counted, and not time, since the process may be stopped meanwhile.
const LINGER_STEPS: u32 = 3000;
const STEP: Duration = Duration::from_millis(1);

/// Which endpoints part at exit, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    /// Those that may be built on `FI_EP_RDM`.
    Composite,
    /// `FI_EP_RDM`.
    Upper,
    /// The other types, on which those may be built.
    Lower,
}

/// The stages of exiting, but for the last, in which tasks finish and the thread ends.
const LAYERS: [Layer; 3] = [Layer::Composite, Layer::Upper, Layer::Lower];
pub(crate) const LAST_STAGE: u8 = LAYERS.len() as u8;

/// Background work. It must not block, since all tasks share one thread.
pub trait Task: Send + Sync + 'static {
    /// Does what is due, and says when to run next if nothing prompts it sooner. `prompted` says
    /// that a watched descriptor is readable or that the task was woken.
    fn run(&self, now: Instant, prompted: bool) -> Option<Instant>;

    /// Called by the thread that exits. It may be in a signal handler, and what that has
    /// interrupted must be left alone from now on.
    fn exit_begins(&self) {}

    /// The process is about to exit: sees that what this layer and those before it have reported as
    /// sent arrives. Returns how long to pause before the next call, or `None` when it has done so
    /// or has given up. It is called until all tasks have.
    fn part(&self, _layer: Layer, _now: Instant) -> Option<Duration> {
        None
    }

    /// All tasks have parted. Called again and again, for a while, until it returns true.
    fn finish(&self) -> bool {
        true
    }
}

/// A registered task. After this is dropped, the task does not start another run.
pub struct TaskHandle {
    service: &'static Service,
    registration: Arc<Registration>,
}

/// What a task's handle and the service thread share.
struct Registration {
    task: Weak<dyn Task>,
    /// An epoll set of the task's descriptors.
    watched: CloseOnFork,
    woken: AtomicBool,
}

impl Registration {
    fn take_woken(&self) -> bool {
        self.woken.swap(false, AcqRel)
    }

    fn run(&self, now: Instant, prompted: bool) -> Option<Instant> {
        // The panic hook has reported a panic already, and the other tasks must go on.
        catch_unwind(AssertUnwindSafe(|| self.task.upgrade()?.run(now, prompted))).unwrap_or(None)
    }
}

/// Gives a task to the service thread. It first runs when woken or prompted by a descriptor.
pub fn register(task: Weak<dyn Task>) -> Result<TaskHandle> {
    let watched = epoll::create(epoll::CreateFlags::CLOEXEC)
        .map_err(|error| Error::from(error).during("opening an epoll descriptor"))?;
    let service = Service::current()?;
    let registration =
        Arc::new(Registration { task, watched: watched.into(), woken: AtomicBool::new(false) });
    service.add(&registration)?;
    Ok(TaskHandle { service, registration })
}

impl TaskHandle {
    /// Whether it came from the parent of a forked process.
    pub fn is_inherited(&self) -> bool {
        !ptr::eq(self.service, CURRENT.load(Acquire))
    }

    /// Has the task run soon.
    pub fn wake(&self) {
        if !self.registration.woken.swap(true, AcqRel) {
            self.service.wakeup.raise();
        }
    }

    /// Has the task run whenever the descriptor is readable, until it is closed or unwatched.
    pub fn watch(&self, fd: BorrowedFd<'_>) -> Result<()> {
        watch_readable(self.registration.watched.as_fd(), fd)
    }

    /// The same, with a number for [`readable`](Self::readable) to give.
    pub fn watch_as(&self, fd: BorrowedFd<'_>, number: u64) -> Result<()> {
        add_to_set(self.registration.watched.as_fd(), fd, number)
    }

    /// The numbers of some descriptors that are readable. The others come in later calls.
    pub fn readable(&self) -> Vec<u64> {
        let mut events = [MaybeUninit::uninit(); 64];
        let ready =
            epoll::wait(&self.registration.watched, &mut events, Some(&Timespec::default()));
        ready.iter().flat_map(|(ready, _)| ready.iter()).map(|event| { event.data }.u64()).collect()
    }

    /// Stops watching a descriptor.
    pub fn unwatch(&self, fd: BorrowedFd<'_>) {
        // Fails only for one that was not watched.
        let _ = epoll::delete(&self.registration.watched, fd);
    }
}

/// Adds a descriptor to an epoll set, unless it is there.
pub fn watch_readable(set: BorrowedFd<'_>, fd: BorrowedFd<'_>) -> Result<()> {
    add_to_set(set, fd, 0)
}

fn add_to_set(set: BorrowedFd<'_>, fd: BorrowedFd<'_>, number: u64) -> Result<()> {
    match epoll::add(set, fd, epoll::EventData::new_u64(number), epoll::EventFlags::IN) {
        Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
        Err(error) => Err(Error::from(error).during("watching a descriptor")),
    }
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        // In a forked child the parent's registry may be locked for good.
        if !self.is_inherited() {
            self.service.registry().tasks.retain(|known| !Arc::ptr_eq(known, &self.registration));
            self.service.wakeup.raise();
        }
    }
}

struct Service {
    registry: Mutex<Registry>,
    wakeup: Wakeup,
    /// Held while tasks run, and so while they hold locks.
    working: Mutex<()>,
    /// Counts the thread's steps at exit.
    heartbeat: AtomicU64,
    /// How many stages of exiting are over.
    stages_done: AtomicU8,
}

#[derive(Default)]
struct Registry {
    /// In order of registration.
    tasks: Vec<Arc<Registration>>,
    thread: Option<JoinHandle<()>>,
    /// How many stages of exiting the thread is to go through, and who waits for that.
    stages_due: u8,
    exiting: Option<Thread>,
}

/// Null, or a leaked service. A pointer, so that a forked child can drop it without a lock.
static CURRENT: AtomicPtr<Service> = AtomicPtr::new(ptr::null_mut());

impl Service {
    fn running() -> Option<&'static Self> {
        // SAFETY: a published service is never freed.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    fn current() -> Result<&'static Self> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            exit::run_last(plugins::at_exit);
            // SAFETY: the handlers are sound to call at any time.
            unsafe {
                libc::pthread_atfork(
                    Some(pause_for_fork),
                    Some(resume_after_fork),
                    Some(forget_parent),
                )
            };
        });
        loop {
            if let Some(service) = Self::running() {
                return Ok(service);
            }
            let fresh = Box::into_raw(Box::new(Self {
                registry: Mutex::default(),
                wakeup: Wakeup::new()?,
                working: Mutex::default(),
                heartbeat: AtomicU64::new(0),
                stages_done: AtomicU8::new(0),
            }));
            if CURRENT.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire).is_err() {
                // SAFETY: it was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&'static self, registration: &Arc<Registration>) -> Result<()> {
        let mut registry = self.registry();
        if registry.thread.is_none() && registry.exiting.is_none() {
            // Register for membarrier now: with a second thread, the kernel waits for an RCU grace period.
            crate::membarrier::is_available();
            let builder = thread::Builder::new().name("weft-service".into());
            let (starting, started) = mpsc::channel::<()>();
            let body = move || {
                drop((hint::black_box(Box::new(0)), starting));
                self.serve();
            };
            let thread = with_signals_blocked(|| builder.spawn(body));
            // A thread's first allocation reserves an arena of 64 MiB. Under a cap on the address
            // space that must be over before anyone is told how much is left.
            let _ = started.recv();
            let thread =
                thread.map_err(|error| Error::from(error).during("starting the service thread"))?;
            registry.thread = Some(thread);
        }
        registry.tasks.push(registration.clone());
        self.wakeup.raise();
        Ok(())
    }

    fn serve(&self) {
        let mut schedule = Schedule::default();
        for stage in 0..=LAST_STAGE {
            while self.update(&mut schedule) <= stage {
                while !self.run_and_sleep(&mut schedule) {}
            }
            let tasks: Vec<_> = schedule.tasks().filter_map(|entry| entry.task.upgrade()).collect();
            match LAYERS.get(usize::from(stage)) {
                Some(&layer) => self.part(&tasks, layer),
                None => self.finish(&tasks),
            }
            self.stages_done.store(stage + 1, Release);
            self.registry().exiting.iter().for_each(Thread::unpark);
        }
    }

    /// One task's output may pass through another, so all go on until all are done.
    fn part(&self, tasks: &[Arc<dyn Task>], layer: Layer) {
        while let Some(pause) = tasks.iter().filter_map(|it| it.part(layer, Instant::now())).min() {
            self.pause(pause);
        }
    }

    fn finish(&self, tasks: &[Arc<dyn Task>]) {
        for _ in 0..LINGER_STEPS {
            if tasks.iter().filter(|task| !task.finish()).count() == 0 {
                break;
            }
            self.pause(STEP);
        }
    }

    fn pause(&self, pause: Duration) {
        self.heartbeat.fetch_add(1, Relaxed);
        thread::sleep(pause);
    }

    /// Brings the schedule in line with the registry. Returns how many stages of exiting are due.
    fn update(&self, schedule: &mut Schedule<Registration>) -> u8 {
        self.wakeup.lower();
        let registry = self.registry();
        schedule.set_tasks(&registry.tasks);
        registry.stages_due
    }

    /// Runs what is due and sleeps once. Returns whether the registry may have changed.
    fn run_and_sleep(&self, schedule: &mut Schedule<Registration>) -> bool {
        let working = self.working.lock();
        let now = Instant::now();
        schedule.run_due(now, Registration::take_woken, |entry, prompted| entry.run(now, prompted));
        drop(working);
        let watched =
            schedule.tasks().map(|entry| entry.watched.as_fd()).chain([self.wakeup.as_fd()]);
        let mut descriptors: Vec<_> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // The only error is a signal, and this thread blocks them all.
        let _ = sleep_on(&mut descriptors, schedule.next_deadline());
        let mut ready: Vec<bool> = descriptors.iter().map(|fd| !fd.revents().is_empty()).collect();
        let changed = ready.pop() == Some(true);
        schedule.set_readable(ready);
        changed
    }
}

/// A new thread inherits its creator's mask; blocking inside it would leave a gap.
fn with_signals_blocked<T>(action: impl FnOnce() -> T) -> T {
    // SAFETY: the sets are plain data, and the old mask is put back.
    unsafe {
        let (mut all, mut old) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut old);
        let result = action();
        libc::pthread_sigmask(libc::SIG_SETMASK, &old, ptr::null_mut());
        result
    }
}

thread_local! {
    static PAUSE: Cell<Option<MutexGuard<'static, ()>>> = const { Cell::new(None) };
}

/// Holds a fork back until no task runs. Otherwise the child could find a worker locked for good, and
/// hang when it closed it. The wait is bounded, since a task may need a lock that another fork
/// handler has taken.
extern "C" fn pause_for_fork() {
    let Some(service) = Service::running() else { return };
    let pause = (0..1000).find_map(|_| {
        service.working.try_lock().inspect_err(|_| thread::sleep(Duration::from_micros(50))).ok()
    });
    let _ = PAUSE.try_with(|held| held.set(pause));
}

extern "C" fn resume_after_fork() {
    let _ = PAUSE.try_with(Cell::take);
}

extern "C" fn forget_parent() {
    resume_after_fork();
    CURRENT.store(ptr::null_mut(), Release);
}

/// Has the thread go through all stages of exiting up to this one, and waits for that.
pub(crate) fn exit_through(stage: u8) {
    let Some(service) = Service::running() else { return };
    let due = stage.min(LAST_STAGE) + 1;
    let tasks = service.registry().tasks.clone();
    tasks.into_iter().filter_map(|it| it.task.upgrade()).for_each(|task| task.exit_begins());
    let thread = {
        let mut registry = service.registry();
        (registry.stages_due, registry.exiting) =
            (due.max(registry.stages_due), Some(thread::current()));
        registry.thread.take()
    };
    service.wakeup.raise();
    let Some(thread) = thread else { return };
    // A signal handler may call `exit` while its thread holds some other lock. The service thread then
    // never gets that, so it is waited for only while it takes steps.
    let (mut heartbeat, mut stuck) = (0, 0);
    while service.stages_done.load(Acquire) < due && !thread.is_finished() {
        thread::park_timeout(STEP);
        let beats = service.heartbeat.load(Relaxed);
        stuck = if mem::replace(&mut heartbeat, beats) == beats { stuck + 1 } else { 0 };
        if stuck == LINGER_STEPS {
            return;
        }
    }
    if due > LAST_STAGE {
        let _ = thread.join();
    } else {
        service.registry().thread = Some(thread);
    }
}
