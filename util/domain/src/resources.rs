//! What a domain's endpoints report to and look up in, and the descriptors that it sleeps on.

use std::ops::{Index, IndexMut};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use slab::Slab;
use weft_api::{Result, headroom};
use weft_runtime::service::TaskHandle;

use crate::progress_policy::Activity;
use crate::waiters::Waiters;
use crate::watch_list::WatchList;
use crate::{AddressTable, CounterState, Events, Queue};

/// A domain's queues, counters and address tables, indexed by their ids.
#[derive(Default)]
pub struct Resources {
    queues: Slab<Queue>,
    counters: Slab<CounterState>,
    tables: Slab<AddressTable>,
    event_queues: Vec<Weak<Events>>,
    watch_list: WatchList,
    activity: Activity,
}

macro_rules! ids {
    ($($(#[$doc:meta])* $id:ident: $field:ident of $type:ty, $add:ident, $remove:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $id(u32);

        impl Resources {
            pub(crate) fn $add(&mut self, value: $type) -> $id {
                $id(self.$field.insert(value) as u32)
            }

            pub(crate) fn $remove(&mut self, id: $id) {
                self.$field.remove(id.0 as usize);
            }
        }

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
    QueueId: queues of Queue, add_queue, remove_queue;
    /// A counter's place, for as long as its handle lives.
    CounterId: counters of CounterState, add_counter, remove_counter;
    /// An address vector's place, for as long as its handle lives.
    TableId: tables of AddressTable, add_table, remove_table;
}

/// Charges for one more object in `slab`.
fn charge_for_one<T>(slab: &Slab<T>) -> Result<()> {
    headroom::charge(headroom::SMALL_OBJECT)?;
    headroom::charge_doubling::<T>(slab.len(), slab.capacity())
}

impl Resources {
    pub(crate) fn charge_for_queue(&self) -> Result<()> {
        charge_for_one(&self.queues)
    }

    pub(crate) fn charge_for_counter(&self) -> Result<()> {
        charge_for_one(&self.counters)
    }

    pub(crate) fn charge_for_table(&self) -> Result<()> {
        charge_for_one(&self.tables)
    }

    /// Says that output waits for a later call, which the application may never make.
    #[inline]
    pub fn output_held(&mut self) {
        if self.activity.record_held_output() {
            self.request_upkeep();
        }
    }

    /// Asks for an upkeep soon, as when a new deadline was set. This is a system call.
    #[cold]
    pub fn request_upkeep(&self) {
        if let Some(task) = self.task() {
            task.wake();
        }
    }

    /// Adds a descriptor that is readable when an armed domain has progress to make. It must be
    /// unwatched before it is closed.
    pub fn watch(&mut self, fd: BorrowedFd<'_>) -> Result<()> {
        let watched = self.watch_list.add(fd);
        match watched {
            Ok(()) => self.wake_sleepers(),
            Err(_) => self.unwatch(fd),
        }
        watched
    }

    /// Adds a descriptor that only the service thread watches, and always. It must be readable only
    /// while upkeep has work.
    pub fn watch_for_upkeep(&self, fd: BorrowedFd<'_>) -> Result<()> {
        self.task().map_or(Ok(()), |task| task.watch(fd))
    }

    /// Removes a descriptor of either kind.
    pub fn unwatch(&mut self, fd: BorrowedFd<'_>) {
        self.watch_list.remove(fd);
        self.wake_sleepers();
    }

    pub(crate) fn watch_list(&mut self) -> &mut WatchList {
        &mut self.watch_list
    }

    pub(crate) fn set_task(&mut self, task: TaskHandle) {
        self.watch_list.set_task(task);
    }

    pub(crate) fn task(&self) -> Option<&TaskHandle> {
        self.watch_list.task()
    }

    pub(crate) fn activity(&mut self) -> &mut Activity {
        &mut self.activity
    }

    /// Tells the service thread that the application has called.
    pub(crate) fn record_call(&mut self) {
        if self.activity.record_call() {
            self.request_upkeep();
        }
    }

    /// Counts the sleepers of an event queue as the domain's.
    pub(crate) fn add_event_queue(&mut self, events: &Arc<Events>) {
        self.event_queues.retain(|queue| queue.strong_count() > 0);
        self.event_queues.push(Arc::downgrade(events));
    }

    pub(crate) fn has_sleepers(&mut self) -> bool {
        let on_own = self.waiters().any(|waiters| waiters.has_sleepers());
        let mut event_queues = self.event_queues.iter().filter_map(Weak::upgrade);
        on_own || event_queues.any(|events| events.has_sleepers())
    }

    /// Makes sleepers arm the domain again, and pick up its present descriptors.
    fn wake_sleepers(&mut self) {
        self.waiters().for_each(Waiters::wake);
    }

    fn waiters(&mut self) -> impl Iterator<Item = &mut Waiters> {
        let of_queues = self.queues.iter_mut().map(|(_, queue)| queue.waiters());
        of_queues.chain(self.counters.iter_mut().map(|(_, counter)| counter.waiters()))
    }
}
