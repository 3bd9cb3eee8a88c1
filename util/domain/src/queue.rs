//! Completion queues. They grow as needed, since programs ask for sizes far below what they post.

use std::collections::VecDeque;
use std::mem::{self, MaybeUninit};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use weft_api::{
    Completion, CompletionQueue, Context, Errno, Failure, PeerId, Result, Waitable, headroom,
};

use crate::sleep::{self, Exported};
use crate::waiters::Waiters;
use crate::{Core, Endpoints, Fifo, Guard, QueueId, State, Worker};

/// A read that finds entries hands them out without driving the worker, but only this often in a
/// row: a queue that is never empty must not starve input.
const READS_WITHOUT_PROGRESS: u8 = 16;

/// Up to this many unread entries, growing is left to the spare memory.
const FEW_UNREAD: usize = 1024;

/// From this many unread entries on, [`Queue::admit`] holds operations back.
const MOST_UNREAD: usize = 1 << 20;

/// The contents of a completion queue.
#[derive(Default)]
pub struct Queue {
    entries: Fifo<(Completion, PeerId)>,
    /// Each failure, with how many successes had been reported in all before it.
    failures: VecDeque<(u64, Failure)>,
    entries_read: u64,
    failures_read: u64,
    /// The contexts that were cancelled while failures waited, each with how many there had been.
    cancelled: HashMap<usize, u64>,
    reads_since_progress: u8,
    /// Whether a signal has yet to end a wait.
    signalled: bool,
    /// How many signals there have been: each ends all the waits that are under way.
    signals: u64,
    waiters: Waiters,
}

impl Queue {
    /// Reports a success.
    #[inline(always)]
    pub fn push(&mut self, completion: Completion, source: PeerId) {
        self.entries.push((completion, source));
        self.waiters.wake();
    }

    /// Reports a success for each of `causes`, until `report` returns `None`. Returns their number.
    #[inline(always)]
    pub fn push_while<T>(
        &mut self,
        causes: impl ExactSizeIterator<Item = T>,
        report: impl FnMut(T) -> Option<(Completion, PeerId)>,
    ) -> usize {
        let count = self.entries.push_while(causes, report);
        if count > 0 {
            self.waiters.wake();
        }
        count
    }

    /// Reports a failure.
    #[cold]
    pub fn fail(&mut self, failure: Failure) {
        self.failures.push_back((self.entries_read + self.entries.items().len() as u64, failure));
        self.waiters.wake();
    }

    /// Has an unread failure with that context read as [`Failure::after_cancel`].
    pub fn cancel(&mut self, context: Context) {
        if !self.failures.is_empty() {
            self.cancelled.insert(context.0, self.failures_read + self.failures.len() as u64);
        }
    }

    fn take_failure(&mut self) -> Option<Failure> {
        let (_, failure) = self.failures.pop_front()?;
        let before = self.cancelled.remove(&failure.completion.context.0);
        let is_cancelled = before.is_some_and(|before| self.failures_read < before);
        self.failures_read += 1;
        if self.failures.is_empty() {
            self.cancelled = HashMap::new();
        }
        Some(if is_cancelled { failure.after_cancel() } else { failure })
    }

    /// Whether there is nothing to read.
    pub fn is_empty(&self) -> bool {
        !self.holds(1)
    }

    /// How many successes and failures wait to be read.
    #[inline(always)]
    fn unread(&self) -> usize {
        self.entries.items().len() + self.failures.len()
    }

    /// Makes sure that the next `count` successes allocate nothing, or fails with `ENOMEM`.
    #[inline(always)]
    pub fn try_reserve(&mut self, count: usize) -> Result<()> {
        self.entries.try_reserve(count)
    }

    /// The same for the next `count` failures.
    #[inline]
    fn try_reserve_failures(&mut self, count: usize) -> Result<()> {
        headroom::reserve_deque(&mut self.failures, count)
    }

    /// Checks that one more transmit may be posted that reports here. It gives `EAGAIN` while too
    /// much is unread, or there is no memory for more: reading the queue helps in both cases.
    #[inline(always)]
    pub fn admit(&mut self) -> Result<()> {
        if self.unread() < FEW_UNREAD { Ok(()) } else { self.admit_to_backlog(MOST_UNREAD) }
    }

    /// The same, but only a lack of memory holds the operation back.
    #[inline(always)]
    pub fn admit_without_limit(&mut self) -> Result<()> {
        if self.unread() < FEW_UNREAD { Ok(()) } else { self.admit_to_backlog(usize::MAX) }
    }

    #[cold]
    #[inline(never)]
    fn admit_to_backlog(&mut self, limit: usize) -> Result<()> {
        // The room is for what is in flight too, on every endpoint that reports here.
        let has_room = self.unread() < limit
            && self.try_reserve(self.entries.items().len() / 8).is_ok()
            && self.try_reserve_failures(self.failures.len() / 8).is_ok();
        if has_room { Ok(()) } else { Err(Errno::EAGAIN.into()) }
    }

    /// Takes a success, or else a failure, from a queue that the provider keeps for itself.
    pub fn pop(&mut self) -> Option<Result<Completion, Failure>> {
        let success = self.entries.front().map(|&(completion, _)| Ok(completion));
        self.entries.discard(1);
        success.or_else(|| self.take_failure().map(Err))
    }

    /// The newest unread success, and how many successes have been reported in all.
    pub fn newest(&self) -> Option<(&Completion, u64)> {
        let entries = self.entries.items();
        entries.last().map(|(completion, _)| (completion, self.entries_read + entries.len() as u64))
    }

    /// Whether at least `count` successes wait to be read.
    pub fn holds_successes(&self, count: usize) -> bool {
        self.entries.items().len() >= count
    }

    pub(crate) fn waiters(&mut self) -> &mut Waiters {
        &mut self.waiters
    }

    fn holds(&self, count: usize) -> bool {
        self.holds_successes(count) || !self.failures.is_empty()
    }

    #[inline(always)]
    fn read<'a>(
        &mut self,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
    ) -> Result<&'a mut [Completion]> {
        if self.entries.is_empty() && self.failures.is_empty() {
            return Ok(&mut []);
        }
        if let ([(only, _)], [slot, ..], []) = (self.entries.items(), &mut *entries, &*sources)
            && self.failures.is_empty()
        {
            // The entry was just stored word by word. Wider loads would defeat store forwarding.
            // SAFETY: a completion is plain words.
            unsafe {
                let from = std::ptr::from_ref(only).cast::<u64>();
                for word in 0..size_of::<Completion>() / 8 {
                    slot.as_mut_ptr().cast::<u64>().add(word).write(from.add(word).read_volatile());
                }
            }
            self.entries.discard(1);
            self.entries_read += 1;
            // SAFETY: it was just written.
            return Ok(unsafe { entries[..1].assume_init_mut() });
        }
        let ready = match self.failures.front() {
            None => self.entries.items().len(),
            Some(&(after, _)) if after == self.entries_read => return Err(Errno::EAVAIL.into()),
            Some(&(after, _)) => (after - self.entries_read) as usize,
        };
        let count = ready.min(entries.len());
        let taken = &self.entries.items()[..count];
        entries.iter_mut().zip(taken).for_each(|(slot, entry)| _ = slot.write(entry.0));
        sources.iter_mut().zip(taken).for_each(|(slot, entry)| *slot = entry.1);
        self.entries.discard(count);
        self.entries_read += count as u64;
        // SAFETY: the loop wrote that many.
        Ok(unsafe { entries[..count].assume_init_mut() })
    }
}

/// A completion queue of a [`Core`].
pub struct QueueHandle<E: Endpoints> {
    worker: Worker<E>,
    id: QueueId,
    exported: Exported,
}

impl<E: Endpoints> QueueHandle<E> {
    pub(crate) fn open(core: &Arc<Core<E>>) -> Result<Arc<Self>> {
        let (worker, id) = core.worker(|state| state.resources.add_queue(Queue::default()))?;
        Ok(Arc::new(Self { worker, id, exported: Exported::default() }))
    }

    /// The worker that it is part of.
    pub fn worker(&self) -> &Worker<E> {
        &self.worker
    }

    /// Its name in that worker's resources.
    pub fn id(&self) -> QueueId {
        self.id
    }

    #[cold]
    #[inline(never)]
    fn read_slowly<'a>(
        &self,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
    ) -> Result<&'a mut [Completion]> {
        self.read_locked(self.worker.lock(), entries, sources)
    }

    #[inline(always)]
    fn read_locked<'a>(
        &self,
        mut state: Guard<'_, State<E>>,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
    ) -> Result<&'a mut [Completion]> {
        let queue = &mut state.resources[self.id];
        if queue.entries.is_empty()
            || entries.is_empty()
            || queue.reads_since_progress == READS_WITHOUT_PROGRESS
        {
            queue.reads_since_progress = 0;
            state.poll();
        } else {
            queue.reads_since_progress += 1;
        }
        let read = state.resources[self.id].read(entries, sources);
        if state.resources.neighbours().count_poll(!matches!(read, Ok([]))) {
            self.worker.drive_neighbour(state);
        }
        read
    }
}

impl<E: Endpoints> CompletionQueue for QueueHandle<E> {
    fn read<'a>(
        &self,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
    ) -> Result<&'a mut [Completion]> {
        match self.worker.lock_if_biased() {
            Some(state) => self.read_locked(state, entries, sources),
            None => self.read_slowly(entries, sources),
        }
    }

    fn read_failure(&self) -> Option<Failure> {
        self.worker.lock().resources[self.id].take_failure()
    }

    fn wait(&self, threshold: usize, timeout: Option<Duration>) -> Result<()> {
        let mut signals_before = None;
        sleep::wait(
            &self.worker,
            timeout,
            |resources| &mut resources[self.id].waiters,
            |resources| {
                let queue = &mut resources[self.id];
                if queue.holds(threshold.max(1)) {
                    Some(Ok(()))
                } else {
                    let is_new = *signals_before.get_or_insert(queue.signals) != queue.signals;
                    (mem::take(&mut queue.signalled) || is_new)
                        .then(|| Err(Errno::ECANCELED.into()))
                }
            },
        )
    }

    fn signal(&self) -> Result<()> {
        let queue = &mut self.worker.lock().resources[self.id];
        queue.signalled = true;
        queue.signals += 1;
        queue.waiters.wake();
        Ok(())
    }
}

impl<E: Endpoints> Waitable for QueueHandle<E> {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.exported.descriptor(&self.worker)
    }

    fn try_wait(&self) -> Result<()> {
        self.exported.try_wait(
            &self.worker,
            |resources| &mut resources[self.id].waiters,
            |resources| resources[self.id].holds(1) || mem::take(&mut resources[self.id].signalled),
        )
    }
}

impl<E: Endpoints> Drop for QueueHandle<E> {
    fn drop(&mut self) {
        if let Some(mut state) = self.worker.lock_to_close() {
            state.resources.remove_queue(self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operations_are_held_back_until_the_queue_is_read() {
        let mut queue = Queue::default();
        while queue.admit().is_ok() {
            queue.push_while(0..FEW_UNREAD, |_| Some((Completion::default(), PeerId::ANY)));
        }
        assert_eq!((queue.admit(), queue.unread()), (Err(Errno::EAGAIN.into()), MOST_UNREAD));
        queue.pop().unwrap().unwrap();
        assert_eq!(queue.admit(), Ok(()));
    }

    #[test]
    fn a_cancel_changes_only_a_loss_that_was_already_waiting() {
        let mut queue = Queue::default();
        let fail = |queue: &mut Queue, context, errno: Errno| {
            let completion = Completion { context: Context(context), ..Completion::default() };
            queue.fail(Failure::new(completion, errno));
        };
        fail(&mut queue, 1, Errno::ECONNRESET);
        fail(&mut queue, 2, Errno::ECONNRESET);
        fail(&mut queue, 3, Errno::ETRUNC);
        (2..=4).for_each(|context| queue.cancel(Context(context)));
        fail(&mut queue, 4, Errno::ECONNRESET);
        let read = std::iter::from_fn(|| queue.take_failure()).map(|it| it.error.errno());
        assert!(read.eq([Errno::ECONNRESET, Errno::ECANCELED, Errno::ETRUNC, Errno::ECONNRESET]));
    }
}
