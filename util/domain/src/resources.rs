//! What a domain's endpoints report to and look up in, and the descriptors that it sleeps on.

use std::ops::{Index, IndexMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Weak};

use rustix::event::epoll;
use slab::Slab;
use weft_api::Result;

use crate::{AddressTable, CounterState, Events, Queue};
use weft_runtime::CloseOnFork;
use weft_runtime::service::{TaskHandle, watch_readable};

/// A domain's queues, counters and address tables, indexed by their ids.
#[derive(Default)]
pub struct Resources {
    pub(crate) queues: Slab<Queue>,
    pub(crate) counters: Slab<CounterState>,
    pub(crate) tables: Slab<AddressTable>,
    pub(crate) event_queues: Vec<Weak<Events>>,
    pub(crate) attendance: Option<TaskHandle>,
    /// Readable when there is progress to make.
    pub(crate) descriptors: Vec<RawFd>,
    /// The epoll sets handed to the application. Each holds `descriptors` itself, because the
    /// kernel allows few levels of nesting and layered providers need them.
    pub(crate) exported: Vec<Weak<CloseOnFork>>,
    /// Whether the service thread sleeps on `descriptors`.
    pub(crate) standing_in: bool,
    /// Whether output was held since the service thread's last visit.
    pub(crate) held: bool,
    /// Whether the service thread comes often enough for held output.
    pub(crate) hurried: bool,
}

macro_rules! ids {
    ($($(#[$doc:meta])* $id:ident: $field:ident of $type:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $id(pub(crate) u32);

        impl Index<$id> for Resources {
            type Output = $type;

            #[inline]
            fn index(&self, id: $id) -> &$type {
                &self.$field[id.0 as usize]
            }
        }

        impl IndexMut<$id> for Resources {
            #[inline]
            fn index_mut(&mut self, id: $id) -> &mut $type {
                &mut self.$field[id.0 as usize]
            }
        }
    )*};
}

ids! {
    /// A completion queue's place, for as long as its handle lives.
    QueueId: queues of Queue;
    /// A counter's place, for as long as its handle lives.
    CounterId: counters of CounterState;
    /// An address vector's place, for as long as its handle lives.
    TableId: tables of AddressTable;
}

impl Resources {
    /// Says that output waits for a later call, which the application may never make.
    #[inline]
    pub fn output_held(&mut self) {
        self.held = true;
        if !self.hurried {
            self.hurried = true;
            self.request_upkeep();
        }
    }

    /// Asks for an upkeep soon, as when a new deadline was set. This is a system call.
    #[cold]
    pub fn request_upkeep(&self) {
        if let Some(attendance) = &self.attendance {
            attendance.wake();
        }
    }

    /// Adds a descriptor that is readable when an armed domain has progress to make. It must be
    /// unwatched before it is closed.
    pub fn watch(&mut self, fd: BorrowedFd<'_>) -> Result<()> {
        self.descriptors.push(fd.as_raw_fd());
        self.exported.retain(|set| set.strong_count() > 0);
        let mut sets = self.exported.iter().filter_map(Weak::upgrade);
        let watched = sets
            .try_for_each(|set| watch_readable(set.as_fd(), fd))
            .and_then(|()| if self.standing_in { self.watch_for_upkeep(fd) } else { Ok(()) });
        match watched {
            Ok(()) => self.rouse_sleepers(),
            Err(_) => self.unwatch(fd),
        }
        watched
    }

    /// Adds a descriptor that is readable only while upkeep has rare work.
    pub fn watch_for_upkeep(&self, fd: BorrowedFd<'_>) -> Result<()> {
        self.attendance.as_ref().map_or(Ok(()), |attendance| attendance.watch(fd))
    }

    /// Removes a descriptor of either kind.
    pub fn unwatch(&mut self, fd: BorrowedFd<'_>) {
        self.descriptors.retain(|&watched| watched != fd.as_raw_fd());
        for set in self.exported.iter().filter_map(Weak::upgrade) {
            // Fails only for one that was not in the set.
            let _ = epoll::delete(&set, fd);
        }
        if let Some(attendance) = &self.attendance {
            attendance.unwatch(fd);
        }
        self.rouse_sleepers();
    }

    /// Makes sleepers arm the domain again, and pick up its present descriptors.
    fn rouse_sleepers(&mut self) {
        self.queues.iter_mut().for_each(|(_, queue)| queue.waiters.wake());
        self.counters.iter_mut().for_each(|(_, tally)| tally.waiters.wake());
    }

    pub(crate) fn watched(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        // SAFETY: a descriptor is unwatched before it is closed, which needs `&mut self`.
        self.descriptors.iter().map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    pub(crate) fn export(&mut self, set: &Arc<CloseOnFork>) -> Result<()> {
        self.watched().try_for_each(|fd| watch_readable(set.as_fd(), fd))?;
        self.exported.push(Arc::downgrade(set));
        Ok(())
    }

    pub(crate) fn has_sleepers(&self) -> bool {
        self.queues.iter().any(|(_, queue)| queue.waiters.has_sleepers())
            || self.counters.iter().any(|(_, tally)| tally.waiters.has_sleepers())
            || self
                .event_queues
                .iter()
                .filter_map(Weak::upgrade)
                .any(|events| events.has_sleepers())
    }
}
