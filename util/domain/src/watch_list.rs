//! A worker's descriptors, and the epoll sets that must hold them.

use std::mem::take;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rustix::event::epoll;
use weft_api::Result;
use weft_runtime::CloseOnFork;
use weft_runtime::service::{TaskHandle, watch_readable};

use crate::roster::Signs;

/// A domain's one task on the service thread, and which of its workers that is wanted for.
pub struct Attendance {
    task: TaskHandle,
    woken: Mutex<Vec<Arc<Signs>>>,
}

impl Attendance {
    pub fn new(task: TaskHandle) -> Self {
        Self { task, woken: Mutex::default() }
    }

    pub fn task(&self) -> &TaskHandle {
        &self.task
    }

    pub fn wake(&self, worker: &Arc<Signs>) {
        // In a forked child the list may be locked for good.
        if !self.task.is_inherited() && !worker.is_woken.swap(true, AcqRel) {
            self.woken.lock().unwrap_or_else(PoisonError::into_inner).push(worker.clone());
            self.task.wake();
        }
    }

    /// The serials of the workers that were woken, or have a watched descriptor that is readable.
    pub fn take_prompts(&self) -> Vec<u64> {
        // The list keeps its memory, so that an application's call need allocate none.
        let woken: Vec<_> =
            self.woken.lock().unwrap_or_else(PoisonError::into_inner).drain(..).collect();
        let woken = woken.iter().filter(|worker| worker.is_woken.swap(false, AcqRel));
        woken.map(|worker| worker.serial).chain(self.task.readable()).collect()
    }
}

pub struct WatchList {
    /// Readable when there is progress to make.
    descriptors: Vec<RawFd>,
    /// What a sleeper polls: the same, but a provider may have one set stand for many of them.
    for_sleepers: Vec<RawFd>,
    /// Readable when upkeep has work. The service thread always watches them.
    for_upkeep: Vec<RawFd>,
    /// The epoll sets handed to the application. Each holds `descriptors` itself, because the
    /// kernel allows few levels of nesting and layered providers need them.
    exported: Vec<Weak<CloseOnFork>>,
    attendance: Option<Arc<Attendance>>,
    /// They say whether the service thread watches `descriptors`, as it does while it reads input.
    signs: Arc<Signs>,
}

fn borrowed(descriptors: &[RawFd]) -> impl Iterator<Item = BorrowedFd<'_>> {
    // SAFETY: a descriptor is removed from the lists before it is closed, under the worker's lock.
    descriptors.iter().map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) })
}

impl WatchList {
    pub fn new(attendance: Option<Arc<Attendance>>, signs: Arc<Signs>) -> Self {
        let (descriptors, for_sleepers, for_upkeep, exported) = Default::default();
        Self { descriptors, for_sleepers, for_upkeep, exported, attendance, signs }
    }

    pub fn is_empty(&self) -> bool {
        self.descriptors.is_empty()
    }

    pub fn for_sleepers(&self) -> &[RawFd] {
        &self.for_sleepers
    }

    pub fn set_for_sleepers(&mut self, fd: BorrowedFd<'_>, is_polled: bool) {
        match is_polled {
            true => self.for_sleepers.push(fd.as_raw_fd()),
            false => self.for_sleepers.retain(|&polled| polled != fd.as_raw_fd()),
        }
    }

    /// Has the service thread attend to the worker soon, if the domain has a task there.
    pub fn wake_task(&self) {
        self.attendance.iter().for_each(|attendance| attendance.wake(&self.signs));
    }

    fn task_watch(&self, fd: BorrowedFd<'_>) -> Result<()> {
        self.attendance.iter().try_for_each(|it| it.task.watch_as(fd, self.signs.serial))
    }

    fn task_unwatch(&self, fd: BorrowedFd<'_>) {
        self.attendance.iter().for_each(|attendance| attendance.task.unwatch(fd));
    }

    /// Adds a descriptor to every set. After a failure the caller removes it.
    pub fn add(&mut self, fd: BorrowedFd<'_>) -> Result<()> {
        self.descriptors.push(fd.as_raw_fd());
        self.exported.retain(|set| set.strong_count() > 0);
        let mut sets = self.exported.iter().filter_map(Weak::upgrade);
        sets.try_for_each(|set| watch_readable(set.as_fd(), fd))?;
        if self.signs.is_watched.load(Relaxed) { self.task_watch(fd) } else { Ok(()) }
    }

    pub fn add_for_upkeep(&mut self, fd: BorrowedFd<'_>) -> Result<()> {
        self.task_watch(fd).map(|()| self.for_upkeep.push(fd.as_raw_fd()))
    }

    /// Removes a descriptor of either kind.
    pub fn remove(&mut self, fd: BorrowedFd<'_>) {
        let is_other = |&watched: &RawFd| watched != fd.as_raw_fd();
        self.descriptors.retain(is_other);
        self.for_sleepers.retain(is_other);
        self.for_upkeep.retain(is_other);
        for set in self.exported.iter().filter_map(Weak::upgrade) {
            // Fails only for one that was not in the set.
            let _ = epoll::delete(&set, fd);
        }
        self.task_unwatch(fd);
    }

    /// Keeps the descriptors, present and future, in an application's epoll set.
    pub fn export(&mut self, set: &Arc<CloseOnFork>) -> Result<()> {
        self.exported.push(Arc::downgrade(set));
        borrowed(&self.descriptors).try_for_each(|fd| watch_readable(set.as_fd(), fd))
    }

    /// Takes over another worker's descriptors and sets.
    pub fn absorb(&mut self, other: &mut Self) {
        other.set_task_watches(false);
        self.for_sleepers.append(&mut other.for_sleepers);
        let mut outcome = Ok(());
        for set in take(&mut other.exported).iter().filter_map(Weak::upgrade) {
            outcome = outcome.and(self.export(&set));
        }
        for fd in borrowed(&take(&mut other.descriptors)) {
            outcome = outcome.and(self.add(fd));
        }
        for fd in borrowed(&take(&mut other.for_upkeep)) {
            other.task_unwatch(fd);
            outcome = outcome.and(self.add_for_upkeep(fd));
        }
        if let Err(error) = outcome {
            tracing::warn!("sleepers may miss an endpoint's messages: {error}");
        }
    }

    /// Starts or stops the service thread's watch on the descriptors.
    pub fn set_task_watches(&mut self, watches: bool) {
        if self.signs.is_watched.swap(watches, Relaxed) == watches {
            return;
        }
        for fd in borrowed(&self.descriptors) {
            if !watches {
                self.task_unwatch(fd);
            } else if let Err(error) = self.task_watch(fd) {
                tracing::warn!("progress in the background will be late: {error}");
            }
        }
    }
}
