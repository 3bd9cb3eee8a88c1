//! The one background thread of a process.
//!
//! It starts with the first task, blocks all signals, and sleeps until a task's time comes or one
//! of its descriptors is readable. At exit it lets each task finish, and ends. A forked child
//! forgets its parent's tasks and starts a thread of its own.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use rustix::event::{PollFd, PollFlags, epoll};
use weft_api::{Error, Result};

use crate::{CloseOnFork, Wakeup, sleep_on};

/// How long closing an endpoint, or exiting, waits for output that has been reported as sent.
pub const LINGER: Duration = Duration::from_secs(3);

/// Background work. It must not block, since all tasks share one thread.
pub trait Task: Send + Sync + 'static {
    /// Does what is due, and says when to run next if nothing prompts it sooner. `prompted` says
    /// that a watched descriptor is readable or that the task was woken.
    fn run(&self, now: Instant, prompted: bool) -> Option<Instant>;

    /// The process is about to exit. Called again and again, for a while, until it returns true.
    fn finish(&self) -> bool {
        true
    }
}

/// A task's place with the service thread. Dropping it ends the runs, except for one under way.
pub struct TaskHandle {
    service: &'static Service,
    post: Arc<Post>,
}

struct Post {
    task: Weak<dyn Task>,
    watched: CloseOnFork,
    woken: AtomicBool,
}

/// Gives a task to the service thread. It first runs when woken or prompted by a descriptor.
pub fn register(task: Weak<dyn Task>) -> Result<TaskHandle> {
    let watched = epoll::create(epoll::CreateFlags::CLOEXEC)
        .map_err(|error| Error::from(error).during("opening an epoll descriptor"))?;
    let service = Service::current()?;
    let post = Arc::new(Post { task, watched: watched.into(), woken: AtomicBool::new(false) });
    service.admit(&post)?;
    Ok(TaskHandle { service, post })
}

impl TaskHandle {
    /// Whether it came from the parent of a forked process.
    pub fn is_inherited(&self) -> bool {
        !ptr::eq(self.service, CURRENT.load(Acquire))
    }

    /// Has the task run soon.
    pub fn wake(&self) {
        if !self.post.woken.swap(true, AcqRel) {
            self.service.wakeup.raise();
        }
    }

    /// Has the task run whenever the descriptor is readable, until it is closed or unwatched.
    pub fn watch(&self, fd: BorrowedFd<'_>) -> Result<()> {
        watch_readable(self.post.watched.as_fd(), fd)
    }

    /// Stops watching a descriptor.
    pub fn unwatch(&self, fd: BorrowedFd<'_>) {
        // Fails only for one that was not watched.
        let _ = epoll::delete(&self.post.watched, fd);
    }
}

/// Adds a descriptor to an epoll set, unless it is there.
pub fn watch_readable(set: BorrowedFd<'_>, fd: BorrowedFd<'_>) -> Result<()> {
    match epoll::add(set, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
        Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
        Err(error) => Err(Error::from(error).during("watching a descriptor")),
    }
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        // In a forked child the parent's roster may be locked for good.
        if !self.is_inherited() {
            self.service.roster().posts.retain(|post| !Arc::ptr_eq(post, &self.post));
            self.service.wakeup.raise();
        }
    }
}

struct Service {
    roster: Mutex<Roster>,
    wakeup: Wakeup,
    /// Held while tasks run, and so while they hold locks.
    working: Mutex<()>,
}

#[derive(Default)]
struct Roster {
    posts: Vec<Arc<Post>>,
    /// The thread, and a channel that closes when it ends.
    thread: Option<(JoinHandle<()>, Receiver<()>)>,
    exiting: bool,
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
        // SAFETY: the handlers are sound to call at any time, and glibc drops them on `dlclose`.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(
                Some(pause_for_fork),
                Some(resume_after_fork),
                Some(forget_parent),
            );
            libc::atexit(stop);
        });
        loop {
            if let Some(service) = Self::running() {
                return Ok(service);
            }
            let fresh = Box::into_raw(Box::new(Self {
                roster: Mutex::default(),
                wakeup: Wakeup::new()?,
                working: Mutex::default(),
            }));
            if CURRENT.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire).is_err() {
                // SAFETY: it was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    fn roster(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn admit(&'static self, post: &Arc<Post>) -> Result<()> {
        let mut roster = self.roster();
        if roster.thread.is_none() && !roster.exiting {
            // Registering is instant with one thread, and waits for a grace period with two.
            crate::membarrier::is_available();
            let (alive, ended) = mpsc::channel();
            let builder = thread::Builder::new().name("weft-service".into());
            let thread = with_signals_blocked(|| {
                builder.spawn(move || {
                    self.serve();
                    drop(alive);
                })
            });
            let thread =
                thread.map_err(|error| Error::from(error).during("starting the service thread"))?;
            roster.thread = Some((thread, ended));
        }
        roster.posts.push(post.clone());
        self.wakeup.raise();
        Ok(())
    }

    fn serve(&self) {
        let mut duties: Vec<Duty> = Vec::new();
        while self.review(&mut duties) {
            while !self.round(&mut duties) {}
        }
        let deadline = Instant::now() + LINGER;
        let tasks: Vec<_> = duties.iter().filter_map(|duty| duty.post.task.upgrade()).collect();
        // One task's output may pass through another, so all go on until all are done.
        while tasks.iter().filter(|task| !task.finish()).count() > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(200));
        }
    }

    /// Brings the duties in line with the roster. Returns false at exit.
    fn review(&self, duties: &mut Vec<Duty>) -> bool {
        self.wakeup.lower();
        let roster = self.roster();
        // Both lists are in order of admission.
        let mut posts = roster.posts.iter().peekable();
        duties.retain(|duty| posts.next_if(|post| Arc::ptr_eq(post, &duty.post)).is_some());
        duties.extend(posts.map(|post| Duty { post: post.clone(), due: None, readable: false }));
        !roster.exiting
    }

    /// Runs what is due and sleeps once. Returns whether the roster may have changed.
    fn round(&self, duties: &mut [Duty]) -> bool {
        let working = self.working.lock();
        let now = Instant::now();
        for duty in duties.iter_mut() {
            let prompted = duty.post.woken.swap(false, AcqRel) | duty.readable;
            if prompted || duty.due.is_some_and(|due| due <= now) {
                // A panic has been reported by the hook; the other tasks must go on.
                let run = || duty.post.task.upgrade()?.run(now, prompted);
                duty.due = catch_unwind(AssertUnwindSafe(run)).unwrap_or(None);
            }
        }
        drop(working);
        let watched =
            duties.iter().map(|duty| duty.post.watched.as_fd()).chain([self.wakeup.as_fd()]);
        let mut descriptors: Vec<_> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // This thread blocks all signals.
        let _ = sleep_on(&mut descriptors, duties.iter().filter_map(|duty| duty.due).min());
        let mut ready: Vec<bool> = descriptors.iter().map(|fd| !fd.revents().is_empty()).collect();
        let changed = ready.pop() == Some(true);
        duties.iter_mut().zip(ready).for_each(|(duty, readable)| duty.readable = readable);
        changed
    }
}

struct Duty {
    post: Arc<Post>,
    due: Option<Instant>,
    readable: bool,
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

/// A child that was forked during a visit would find that domain locked for good, and hang if it
/// closed it. The wait is bounded, since a task may need a lock that another fork handler has taken.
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

extern "C" fn stop() {
    let Some(service) = Service::running() else { return };
    let thread = {
        let mut roster = service.roster();
        roster.exiting = true;
        roster.thread.take()
    };
    service.wakeup.raise();
    // A signal handler may call `exit` while its thread is inside a domain, so the wait is bounded.
    if let Some((thread, ended)) = thread
        && ended.recv_timeout(LINGER + Duration::from_millis(200))
            == Err(RecvTimeoutError::Disconnected)
    {
        let _ = thread.join();
    }
}
