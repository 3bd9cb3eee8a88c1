//! Counters of finished operations.

use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_api::{Counter, CounterEvents, Errno, Result, Waitable};

use crate::sleep::{self, Exported};
use crate::waiters::Waiters;
use crate::{Core, CounterId, Endpoints, Worker};

/// The contents of a counter.
#[derive(Default)]
pub struct CounterState {
    value: u64,
    errors: u64,
    counts_bytes: bool,
    /// Whether each count has changed since the application last read it.
    unseen: bool,
    errors_unseen: bool,
    /// The error count that the application has been told of.
    errors_reported: u64,
    waiters: Waiters,
}

impl CounterState {
    /// Counts a success that moved `len` bytes.
    #[inline]
    pub fn count(&mut self, len: usize) {
        self.add(if self.counts_bytes { len as u64 } else { 1 });
    }

    /// Counts a failure.
    pub fn count_error(&mut self) {
        self.set_errors(self.errors.wrapping_add(1));
    }

    /// The successes.
    pub fn value(&self) -> u64 {
        self.value
    }

    /// The failures.
    pub fn errors(&self) -> u64 {
        self.errors
    }

    /// Adds to the successes.
    #[inline]
    pub fn add(&mut self, amount: u64) {
        self.set(self.value.wrapping_add(amount));
    }

    /// Sets the successes.
    #[inline]
    pub fn set(&mut self, value: u64) {
        self.value = value;
        self.unseen = true;
        self.waiters.wake();
    }

    pub(crate) fn waiters(&mut self) -> &mut Waiters {
        &mut self.waiters
    }

    fn set_errors(&mut self, errors: u64) {
        self.errors = errors;
        self.errors_unseen = true;
        self.waiters.wake();
    }
}

/// A counter of a [`Core`].
pub struct CounterHandle<E: Endpoints> {
    worker: Worker<E>,
    id: CounterId,
    exported: Exported,
}

impl<E: Endpoints> CounterHandle<E> {
    pub(crate) fn open(core: &Arc<Core<E>>, events: CounterEvents) -> Result<Arc<Self>> {
        if events.name().is_none() {
            return Err(Errno::EINVAL.because(format!("cannot count events of kind {}", events.0)));
        }
        let counts_bytes = events == CounterEvents::BYTES;
        let counter = CounterState { counts_bytes, ..CounterState::default() };
        let (worker, id) = core.worker(|state| state.resources.add_counter(counter))?;
        Ok(Arc::new(Self { worker, id, exported: Exported::default() }))
    }

    /// The worker that it is part of.
    pub fn worker(&self) -> &Worker<E> {
        &self.worker
    }

    /// Its name in that worker's resources.
    pub fn id(&self) -> CounterId {
        self.id
    }

    fn progress_and_read<T>(&self, read: impl FnOnce(&mut CounterState) -> T) -> T {
        let mut state = self.worker.lock();
        state.poll();
        let counter = &mut state.resources[self.id];
        let (has_changed, read) = (counter.unseen, read(counter));
        if state.resources.neighbours().count_poll(has_changed) {
            self.worker.drive_neighbour(state);
        }
        read
    }

    fn change(&self, change: impl FnOnce(&mut CounterState)) -> Result<()> {
        let mut state = self.worker.lock();
        change(&mut state.resources[self.id]);
        // Work that waits for the new value starts now.
        state.poll();
        Ok(())
    }

    /// Errors that the application sets count as reported: they end a wait under way, but no later one.
    fn change_errors(&self, new: impl FnOnce(u64) -> u64) -> Result<()> {
        self.change(|counter| {
            let errors = new(counter.errors);
            counter.errors_reported = errors;
            counter.set_errors(errors);
        })
    }
}

impl<E: Endpoints> Counter for CounterHandle<E> {
    fn read(&self) -> u64 {
        self.progress_and_read(|counter| {
            counter.unseen = false;
            counter.value
        })
    }

    fn read_errors(&self) -> u64 {
        self.progress_and_read(|counter| {
            (counter.errors_reported, counter.errors_unseen) = (counter.errors, false);
            counter.errors
        })
    }

    fn add(&self, value: u64) -> Result<()> {
        self.change(|counter| counter.add(value))
    }

    fn set(&self, value: u64) -> Result<()> {
        self.change(|counter| counter.set(value))
    }

    fn add_errors(&self, value: u64) -> Result<()> {
        self.change_errors(|errors| errors.wrapping_add(value))
    }

    fn set_errors(&self, value: u64) -> Result<()> {
        self.change_errors(|_| value)
    }

    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<()> {
        // A failure that came before the call and was never reported ends the wait too: the
        // threshold may be out of reach because of it.
        let known_errors = self.worker.lock().resources[self.id].errors_reported;
        let start = Instant::now();
        loop {
            let outcome = sleep::wait(
                &self.worker,
                timeout.map(|timeout| timeout.saturating_sub(start.elapsed())),
                |resources| &mut resources[self.id].waiters,
                |resources| {
                    let counter = &mut resources[self.id];
                    if counter.value >= threshold {
                        return Some(Ok(()));
                    }
                    counter.errors_reported = counter.errors;
                    (counter.errors != known_errors).then(|| Err(Errno::EAVAIL.into()))
                },
            );
            // Only a queue's wait is ended by a signal.
            if outcome != Err(Errno::EINTR.into()) {
                return outcome;
            }
        }
    }
}

impl<E: Endpoints> Waitable for CounterHandle<E> {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.exported.descriptor(&self.worker)
    }

    fn try_wait(&self) -> Result<()> {
        self.exported.try_wait(
            &self.worker,
            |resources| &mut resources[self.id].waiters,
            |resources| {
                let counter = &mut resources[self.id];
                mem::take(&mut counter.unseen) | mem::take(&mut counter.errors_unseen)
            },
        )
    }
}

impl<E: Endpoints> Drop for CounterHandle<E> {
    fn drop(&mut self) {
        if let Some(mut state) = self.worker.lock_to_close() {
            state.resources.remove_counter(self.id);
        }
    }
}
