//! What a worker's endpoints report to and look up in, and the descriptors that it sleeps on.

use std::mem::take;
use std::ops::{Index, IndexMut};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use weft_api::Result;

use crate::id::IdSource;
use crate::neighbours::Neighbours;
use crate::progress_policy::Activity;
use crate::roster::{AnyDomain, Signs};
use crate::waiters::Waiters;
use crate::watch_list::{Attendance, WatchList};
use crate::{AddressTable, CounterState, Events, Id, IdMap, Mark, Queue};

/// A worker's queues and counters and the address tables that it uses, indexed by their ids.
pub struct Resources {
    queues: IdMap<Queue>,
    counters: IdMap<CounterState>,
    tables: IdMap<Arc<AddressTable>>,
    neighbours: Neighbours,
    activity: Activity,
    event_queues: Vec<Weak<Events>>,
    watch_list: WatchList,
    /// How many workers it has absorbed, with those that they had.
    weight: u64,
    signs: Arc<Signs>,
    ids: IdSource,
    domain: Weak<dyn AnyDomain>,
}

macro_rules! ids {
    ($($(#[$doc:meta])* $id:ident: $field:ident of $type:ty, $add:ident, $remove:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $id(Id);

        impl Resources {
            pub(crate) fn $add(&mut self, value: $type) -> $id {
                $id(self.$field.insert(self.ids.next(), value))
            }

            pub(crate) fn $remove(&mut self, id: $id) {
                self.$field.remove(id.0);
            }
        }

        impl Index<$id> for Resources {
            type Output = $type;

            #[inline(always)]
            fn index(&self, id: $id) -> &$type {
                &self.$field[id.0]
            }
        }

        impl IndexMut<$id> for Resources {
            #[inline(always)]
            fn index_mut(&mut self, id: $id) -> &mut $type {
                &mut self.$field[id.0]
            }
        }
    )*};
}

ids! {
    /// A completion queue's name.
    QueueId: queues of Queue, add_queue, remove_queue;
    /// A counter's name.
    CounterId: counters of CounterState, add_counter, remove_counter;
}

/// An address vector's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableId(pub(crate) Id);

impl Index<TableId> for Resources {
    type Output = AddressTable;

    #[inline(always)]
    fn index(&self, id: TableId) -> &AddressTable {
        &self.tables[id.0]
    }
}

impl Resources {
    pub(crate) fn new(
        signs: Arc<Signs>,
        (ids, domain): (IdSource, Weak<dyn AnyDomain>),
        attendance: Option<Arc<Attendance>>,
    ) -> Self {
        Self {
            queues: IdMap::default(),
            counters: IdMap::default(),
            tables: IdMap::default(),
            neighbours: Neighbours::default(),
            activity: Activity::default(),
            event_queues: Vec::new(),
            watch_list: WatchList::new(attendance, signs.clone()),
            weight: 0,
            signs,
            ids,
            domain,
        }
    }

    /// A name for a new object of the provider's.
    pub fn new_id(&self) -> Id {
        self.ids.next()
    }

    pub(crate) fn signs(&self) -> &Signs {
        &self.signs
    }

    pub(crate) fn mark(&self) -> Mark {
        Mark::of(self.signs.serial)
    }

    pub(crate) fn weight(&self) -> u64 {
        self.weight
    }

    /// Takes over all that another worker has.
    pub(crate) fn absorb(&mut self, other: &mut Self) {
        let had_work = !other.watch_list.is_empty() || other.has_sleepers();
        self.weight += other.weight + 1;
        self.queues.absorb(take(&mut other.queues));
        self.counters.absorb(take(&mut other.counters));
        self.tables.absorb(take(&mut other.tables));
        for events in take(&mut other.event_queues).iter().filter_map(Weak::upgrade) {
            self.add_event_queue(&events);
        }
        self.watch_list.absorb(&mut other.watch_list);
        if had_work {
            self.wake_sleepers();
            self.record_call();
            self.output_held();
            self.request_upkeep();
            // The service thread then forgets it.
            other.request_upkeep();
        }
    }

    pub(crate) fn add_table(&mut self, table: &Arc<AddressTable>) -> TableId {
        table.users().add(self.mark());
        TableId(self.tables.insert(table.id().0, table.clone()))
    }

    /// The entry of a peer's address. Only a worker that has asked for one in vain is sure to
    /// hear of [insertions](crate::AddressChange::Inserted).
    pub fn entry_of(&self, table: TableId, address: &[u8]) -> Option<u32> {
        self[table].ask(address, self.mark())
    }

    pub(crate) fn has_table(&self, id: TableId) -> bool {
        self.tables.get(id.0).is_some()
    }

    pub(crate) fn shared_table(&self, id: TableId) -> Arc<AddressTable> {
        self.tables[id.0].clone()
    }

    pub(crate) fn remove_table(&mut self, id: TableId) {
        self.tables.remove(id.0);
    }

    #[inline(always)]
    pub(crate) fn neighbours(&mut self) -> &mut Neighbours {
        &mut self.neighbours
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
        self.watch_list.wake_task();
    }

    /// Adds a descriptor that is readable when an armed worker has progress to make. It must be
    /// unwatched before it is closed.
    pub fn watch(&mut self, fd: BorrowedFd<'_>) -> Result<()> {
        let watched = self.watch_list.add(fd);
        match watched {
            Ok(()) => self.set_for_sleepers(fd, true),
            Err(_) => self.unwatch(fd),
        }
        watched
    }

    /// Says whether sleepers poll a descriptor, without a change to the epoll sets that hold it. So
    /// a provider's own set can stand for many, and yet be nested in no other. It must be
    /// unwatched before it is closed.
    pub fn set_for_sleepers(&mut self, fd: BorrowedFd<'_>, is_polled: bool) {
        self.watch_list.set_for_sleepers(fd, is_polled);
        self.wake_sleepers();
    }

    /// Adds a descriptor that only the service thread watches, and always. It must be readable only
    /// while upkeep has work.
    pub fn watch_for_upkeep(&mut self, fd: BorrowedFd<'_>) -> Result<()> {
        self.watch_list.add_for_upkeep(fd)
    }

    /// Adds one of each kind, or after a failure neither.
    pub fn watch_both(&mut self, fd: BorrowedFd<'_>, rare: Option<BorrowedFd<'_>>) -> Result<()> {
        self.watch(fd)?;
        rare.map_or(Ok(()), |rare| self.watch_for_upkeep(rare)).inspect_err(|_| self.unwatch(fd))
    }

    /// Removes a descriptor of either kind.
    pub fn unwatch(&mut self, fd: BorrowedFd<'_>) {
        self.watch_list.remove(fd);
        self.wake_sleepers();
    }

    pub(crate) fn watch_list(&mut self) -> &mut WatchList {
        &mut self.watch_list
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

    /// Counts the sleepers of an event queue as the worker's, and has its readers drive that.
    pub(crate) fn add_event_queue(&mut self, events: &Arc<Events>) {
        if !self.event_queues.iter().any(|known| known.as_ptr() == Arc::as_ptr(events)) {
            self.event_queues.retain(|queue| queue.strong_count() > 0);
            self.event_queues.push(Arc::downgrade(events));
            events.add_source(self.domain.clone(), self.signs.serial);
        }
    }

    pub(crate) fn has_sleepers(&mut self) -> bool {
        let on_own = self.waiters().any(|waiters| waiters.has_sleepers());
        let mut event_queues = self.event_queues.iter().filter_map(Weak::upgrade);
        on_own || event_queues.any(|events| events.has_sleepers())
    }

    /// Makes sleepers arm the worker again, and pick up its present descriptors.
    pub fn wake_sleepers(&mut self) {
        self.waiters().for_each(Waiters::wake);
    }

    fn waiters(&mut self) -> impl Iterator<Item = &mut Waiters> {
        let of_queues = self.queues.iter_mut().map(|(_, queue)| queue.waiters());
        of_queues.chain(self.counters.iter_mut().map(|(_, counter)| counter.waiters()))
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        self.domain.upgrade().inspect(|domain| domain.forget(self.signs.serial));
    }
}
