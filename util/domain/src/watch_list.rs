//! A domain's descriptors, and the epoll sets that must hold them.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Weak};

use rustix::event::epoll;
use weft_api::Result;
use weft_runtime::CloseOnFork;
use weft_runtime::service::{TaskHandle, watch_readable};

#[derive(Default)]
pub struct WatchList {
    /// Readable when there is progress to make. One that endpoints share is there once for each.
    descriptors: Vec<RawFd>,
    /// The epoll sets handed to the application. Each holds `descriptors` itself, because the
    /// kernel allows few levels of nesting and layered providers need them.
    exported: Vec<Weak<CloseOnFork>>,
    /// The domain's task on the service thread, if it has one.
    task: Option<TaskHandle>,
    /// Whether that task watches `descriptors`, as it does while it reads input.
    task_watches: bool,
}

impl WatchList {
    pub fn set_task(&mut self, task: TaskHandle) {
        assert!(self.task.replace(task).is_none(), "a domain has one task");
    }

    pub fn task(&self) -> Option<&TaskHandle> {
        self.task.as_ref()
    }

    pub fn descriptors(&self) -> &[RawFd] {
        &self.descriptors
    }

    /// Adds a descriptor to the list and to every set. After a failure the caller removes it.
    pub fn add(&mut self, fd: BorrowedFd<'_>) -> Result<()> {
        self.descriptors.push(fd.as_raw_fd());
        self.exported.retain(|set| set.strong_count() > 0);
        let mut sets = self.exported.iter().filter_map(Weak::upgrade);
        sets.try_for_each(|set| watch_readable(set.as_fd(), fd))?;
        self.task().filter(|_| self.task_watches).map_or(Ok(()), |task| task.watch(fd))
    }

    pub fn remove(&mut self, fd: BorrowedFd<'_>) {
        let place = self.descriptors.iter().position(|&watched| watched == fd.as_raw_fd());
        place.map(|place| self.descriptors.remove(place));
        if self.descriptors.contains(&fd.as_raw_fd()) {
            return;
        }
        for set in self.exported.iter().filter_map(Weak::upgrade) {
            // Fails only for one that was not in the set.
            let _ = epoll::delete(&set, fd);
        }
        if let Some(task) = &self.task {
            task.unwatch(fd);
        }
    }

    /// Keeps the descriptors, present and future, in an application's epoll set.
    pub fn export(&mut self, set: &Arc<CloseOnFork>) -> Result<()> {
        self.borrowed().try_for_each(|fd| watch_readable(set.as_fd(), fd))?;
        self.exported.push(Arc::downgrade(set));
        Ok(())
    }

    /// Starts or stops the service thread's watch on the descriptors.
    pub fn set_task_watches(&mut self, watches: bool) {
        let Some(task) = self.task().filter(|_| self.task_watches != watches) else { return };
        for fd in self.borrowed() {
            if !watches {
                task.unwatch(fd);
            } else if let Err(error) = task.watch(fd) {
                tracing::warn!("progress in the background will be late: {error}");
            }
        }
        self.task_watches = watches;
    }

    fn borrowed(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        // SAFETY: a descriptor is removed before it is closed, which needs `&mut self`.
        self.descriptors.iter().map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }
}
