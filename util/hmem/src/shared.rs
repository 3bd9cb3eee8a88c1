//! What threads that copy have in common, held so that none waits for another.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};
use weft_runtime::PerThread;

use crate::backend::Placement;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A table that copies look things up in, and that changes only when memory is first met or freed.
#[derive(Default)]
pub struct ReadMostly<T>(ShardedLock<T>);

impl<T> ReadMostly<T> {
    pub fn read(&self) -> ShardedLockReadGuard<'_, T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> ShardedLockWriteGuard<'_, T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Things of devices that are lent and never destroyed. Each thread has a free list, and looks in
/// the others only before it makes a new thing. So there are about as many as were ever in use at once.
pub struct Pool<T: Send> {
    lists: PerThread<FreeList<T>>,
    made: AtomicUsize,
}

/// A thing goes back to the list of the thread that borrowed it, whichever returns it.
pub struct FreeList<T> {
    /// By device. A process uses few devices.
    idle: Mutex<Vec<(Placement, Vec<T>)>>,
    lent: AtomicUsize,
}

impl<T: Send> Pool<T> {
    pub const fn new() -> Self {
        Self { lists: PerThread::new(), made: AtomicUsize::new(0) }
    }

    /// Gives a thing, and the list to return it to.
    pub fn borrow<E>(
        &self,
        placement: Placement,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<(T, &FreeList<T>), E> {
        let empty = || FreeList { idle: Mutex::default(), lent: AtomicUsize::new(0) };
        let own = self.lists.get_or(empty);
        let idle = [own].into_iter().chain(self.lists.iter()).find_map(|list| list.take(placement));
        let thing =
            idle.map_or_else(|| make().inspect(|_| _ = self.made.fetch_add(1, Relaxed)), Ok)?;
        own.lent.fetch_add(1, Relaxed);
        Ok((thing, own))
    }

    /// Whether fewer than `limit` are on loan.
    pub fn lends_fewer_than(&self, limit: usize) -> bool {
        self.made.load(Relaxed) < limit
            || self.lists.iter().map(|list| list.lent.load(Relaxed)).sum::<usize>() < limit
    }
}

impl<T> FreeList<T> {
    fn rows(&self) -> MutexGuard<'_, Vec<(Placement, Vec<T>)>> {
        lock(&self.idle)
    }

    fn take(&self, placement: Placement) -> Option<T> {
        self.rows().iter_mut().find(|row| row.0 == placement)?.1.pop()
    }

    pub fn give_back(&self, placement: Placement, thing: T) {
        self.lent.fetch_sub(1, Relaxed);
        let mut rows = self.rows();
        match rows.iter_mut().find(|row| row.0 == placement) {
            Some(row) => row.1.push(thing),
            None => rows.push((placement, vec![thing])),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;
    use std::thread;
    use std::time::Duration;

    use weft_api::MemoryKind;

    use super::*;

    const DEVICE: Placement = Placement { kind: MemoryKind::CUDA, device: 0 };

    fn borrow(pool: &Pool<u32>, new: u32) -> (u32, &FreeList<u32>) {
        pool.borrow(DEVICE, || Ok::<_, ()>(new)).unwrap()
    }

    #[test]
    fn a_thread_that_has_copied_before_needs_no_lock_of_another() {
        let pool = Pool::new();
        let (_, ours) = borrow(&pool, 1);
        let ((go, may_go), (done, is_done)) = (channel(), channel());
        thread::scope(|scope| {
            let pool = &pool;
            scope.spawn(move || {
                for new in may_go {
                    let (thing, list) = borrow(pool, new);
                    list.give_back(DEVICE, thing);
                    done.send(thing).unwrap();
                }
            });
            go.send(2).unwrap();
            assert_eq!(is_done.recv(), Ok(2));
            ours.give_back(DEVICE, 1);
            let _held = ours.rows();
            go.send(3).unwrap();
            drop(go);
            assert_eq!(is_done.recv_timeout(Duration::from_secs(10)), Ok(2));
        });
    }

    #[test]
    fn things_pass_between_threads_before_more_are_made() {
        let pool = Pool::new();
        for new in 1..20 {
            let (thing, list) =
                thread::scope(|scope| scope.spawn(|| borrow(&pool, new)).join().unwrap());
            assert!(thing == 1 && !pool.lends_fewer_than(1) && pool.lends_fewer_than(2));
            list.give_back(DEVICE, thing);
            let (thing, list) = borrow(&pool, new);
            list.give_back(DEVICE, thing);
            assert!(thing == 1 && pool.lends_fewer_than(1));
        }
        let other = Placement { device: 1, ..DEVICE };
        assert_eq!(pool.borrow(other, || Err("none")).map(|it| it.0), Err("none"));
        assert!(pool.lends_fewer_than(1));
    }
}
