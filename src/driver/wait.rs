//! Waiting for one operation, as a thread or as a task.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::lock::{Driver, Guard};
use super::sleep::block_on;
use super::slots::SlotId;

/// About the cost of falling asleep and being woken. Polling for this long first keeps the cost of
/// any wait within twice the least possible.
const POLL_BEFORE_SLEEP: Duration = Duration::from_micros(50);

const POLLS_BETWEEN_CLOCK_READINGS: u32 = 32;

/// Counts polls that found nothing, so that costlier checks are made only now and then.
#[derive(Default)]
pub(super) struct PollCount(u32);

impl PollCount {
    /// Counts one, and says whether the checks are due.
    #[inline]
    pub(super) fn count(&mut self) -> bool {
        self.0 = self.0.wrapping_add(1);
        self.0.is_multiple_of(POLLS_BETWEEN_CLOCK_READINGS)
    }
}

/// Whether the slot's operation has ended. If not, `waker` is woken when it does.
pub(crate) fn poll(driver: &Arc<Driver>, slot: SlotId, waker: &Waker) -> Poll<()> {
    if driver.with(|state| state.advance_to(slot, 1)) {
        return Poll::Ready(());
    }
    subscribe(driver, slot, waker)
}

/// The same without driving the endpoint first.
pub(crate) fn subscribe(driver: &Arc<Driver>, slot: SlotId, waker: &Waker) -> Poll<()> {
    let waker = waker.clone();
    enter_watched(driver).finish(|state| state.subscribe(slot, waker))
}

/// Has the reactor drive the endpoint for an operation that nobody waits for.
pub(crate) fn leave_to_reactor(driver: &Arc<Driver>) {
    enter_watched(driver).leave();
}

/// From now on the reactor's thread may enter the driver, when a descriptor is readable.
fn enter_watched(driver: &Arc<Driver>) -> Guard<'_> {
    driver.start_locking();
    let mut guard = driver.enter();
    guard.watch(|| Arc::clone(driver).into());
    guard
}

/// Waits for the slot's operation to end, and says whether it did before the deadline.
pub(crate) fn block(driver: &Arc<Driver>, slot: SlotId, deadline: Option<Instant>) -> bool {
    block_inside(driver, driver.enter(), slot, deadline).map(Guard::leave).is_some()
}

/// As [`block`], for a caller that has entered and goes on once the operation ends.
#[inline(always)]
pub(crate) fn block_inside<'a>(
    driver: &'a Arc<Driver>,
    mut guard: Guard<'a>,
    slot: SlotId,
    deadline: Option<Instant>,
) -> Option<Guard<'a>> {
    let (mut rounds, mut backoff) = (PollCount::default(), Backoff { deadline, since: None });
    loop {
        // Other threads get their turn after each poll.
        let polls = if driver.is_locking() { 1 } else { POLLS_BETWEEN_CLOCK_READINGS };
        if guard.advance_to(slot, polls) {
            return Some(guard);
        }
        guard.leave();
        if (!driver.is_locking() || rounds.count()) && !backoff.pause(driver, slot) {
            return None;
        }
        guard = driver.enter();
    }
}

/// When a thread that polls goes to sleep, and when it gives up.
struct Backoff {
    deadline: Option<Instant>,
    /// The first reading of the clock since the last sleep.
    since: Option<Instant>,
}

impl Backoff {
    /// Sleeps if polling has gone on for long enough. Returns false once the deadline has passed.
    #[cold]
    fn pause(&mut self, driver: &Arc<Driver>, slot: SlotId) -> bool {
        let may_sleep = driver.with(|state| {
            state.read_events();
            state.may_sleep()
        });
        if !may_sleep && self.deadline.is_none() {
            return true;
        }
        let now = Instant::now();
        if self.deadline.is_some_and(|deadline| now >= deadline) {
            return false;
        }
        if may_sleep && now - *self.since.get_or_insert(now) >= POLL_BEFORE_SLEEP {
            if driver.is_locking() {
                // Other threads need the state meanwhile, so this one sleeps as a task does.
                block_on(self.deadline, |context| poll(driver, slot, context.waker()));
            } else {
                driver.with(|state| state.sleep(slot, self.deadline));
            }
            self.since = None;
        }
        true
    }
}
