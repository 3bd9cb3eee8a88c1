//! Sleeping on a queue or counter. The sleeper itself waits on the worker's descriptors, so a
//! message wakes it directly.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, epoll};
use weft_api::{Errno, Result};

use crate::waiters::Waiters;
use crate::{Endpoints, Resources, State, Worker};
use weft_runtime::service::watch_readable;
use weft_runtime::{CloseOnFork, Wakeup, sleep_on};

/// A reply often comes sooner than a thread can go to sleep and wake again.
const SPIN: Duration = Duration::from_micros(10);
/// The shortest sleep of a thread that has other workers to drive.
const NAP: Duration = Duration::from_micros(50);

pub fn deadline_after(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}

/// The descriptor that an object hands to the application, made on first need.
#[derive(Default)]
pub struct Exported(OnceLock<(Arc<CloseOnFork>, Arc<Wakeup>)>);

impl Exported {
    fn parts(&self, resources: &mut Resources) -> Result<&(Arc<CloseOnFork>, Arc<Wakeup>)> {
        if let Some(parts) = self.0.get() {
            return Ok(parts);
        }
        let set = Arc::new(CloseOnFork::from(epoll::create(epoll::CreateFlags::CLOEXEC)?));
        let wakeup = Arc::new(Wakeup::new()?);
        watch_readable(set.as_fd(), wakeup.as_fd())?;
        resources.watch_list().export(&set)?;
        Ok(self.0.get_or_init(|| (set, wakeup)))
    }

    pub fn descriptor<E: Endpoints>(&self, worker: &Worker<E>) -> Result<BorrowedFd<'_>> {
        match self.0.get() {
            Some((set, _)) => Ok(set.as_fd()),
            None => Ok(self.parts(&mut worker.lock().resources)?.0.as_fd()),
        }
    }

    pub fn try_wait<E: Endpoints>(
        &self,
        worker: &Worker<E>,
        waiters: impl Fn(&mut Resources) -> &mut Waiters,
        is_ready: impl FnOnce(&mut Resources) -> bool,
    ) -> Result<()> {
        let mut state = worker.lock();
        let (_, wakeup) = self.parts(&mut state.resources)?;
        state.poll();
        let State { endpoints, resources } = &mut *state;
        if !endpoints.arm(resources) || is_ready(resources) {
            return Err(Errno::EAGAIN.into());
        }
        waiters(resources).arm(wakeup);
        Ok(())
    }
}

/// Drives the worker, sleeping when it is idle, until `outcome` gives one or a signal comes.
pub fn wait<E: Endpoints>(
    worker: &Worker<E>,
    timeout: Option<Duration>,
    waiters: impl Fn(&mut Resources) -> &mut Waiters,
    mut outcome: impl FnMut(&mut Resources) -> Option<Result<()>>,
) -> Result<()> {
    let deadline = deadline_after(timeout);
    let start = Instant::now();
    let mut descriptors = Vec::new();
    loop {
        let mut guard = worker.lock();
        guard.poll();
        let state = &mut *guard;
        if let Some(outcome) = outcome(&mut state.resources) {
            return outcome;
        }
        let now = Instant::now();
        if deadline.is_some_and(|deadline| deadline <= now) {
            return Err(Errno::ETIMEDOUT.into());
        }
        if now < start + SPIN || !state.endpoints.arm(&mut state.resources) {
            continue;
        }
        // Arming may itself have completed something.
        if let Some(outcome) = outcome(&mut state.resources) {
            return outcome;
        }
        let wakeup = waiters(&mut state.resources).lend()?;
        state.resources.watch_list().for_sleepers().clone_into(&mut descriptors);
        // A neighbour needs this thread until the service thread has taken it over.
        let nap = worker.drive_neighbour(guard).then(|| now + NAP.max((now - start) / 4));

        // SAFETY: they are only polled. One that is closed meanwhile was unwatched first, which
        // raises the wakeup, so whatever its number then names is harmless.
        let watched = descriptors.iter().map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) });
        let mut polled: Vec<_> = watched
            .chain([wakeup.as_fd()])
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        let slept = sleep_on(&mut polled, deadline.into_iter().chain(nap).min());
        drop(polled);
        waiters(&mut worker.lock().resources).take_back(wakeup);
        slept?;
    }
}
