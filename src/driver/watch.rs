//! Sleeping on the provider's queues, for one thread or for any number of tasks.

use std::mem::{replace, take};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use weft_api::{Errno, Waitable};

use super::sleep::{Alarm, TICK, sleep_on};
use super::slots::{SlotId, Taker};
use super::state::State;

/// How often to empty the queues before a sleep, so that a busy peer cannot hold the lock.
const ATTEMPTS_TO_SLEEP: usize = 16;

impl State {
    fn queues(&self) -> impl ExactSizeIterator<Item = &dyn Waitable> {
        let queue: &dyn Waitable = &*self.parts.queue;
        let events = self.parts.events.as_deref().map(|events| events as &dyn Waitable);
        [queue, events.unwrap_or(queue)].into_iter().take(1 + usize::from(events.is_some()))
    }

    /// Prepares the descriptors for a sleep. Returns false if there is something to read.
    fn arm(&self) -> bool {
        !self.queues().any(|queue| queue.try_wait().is_err_and(|e| e.errno() == Errno::EAGAIN))
    }

    /// Room for a transmit may come without any completion, so no descriptor reports it.
    fn waits_for_room(&self) -> bool {
        self.backlog.last_key_value().is_some_and(|(lane, _)| lane.is_some())
    }

    /// Sleeps on this thread until the slot may have ended.
    pub(super) fn sleep(&mut self, id: SlotId, deadline: Option<Instant>) {
        if self.slots[id].has_ended() || !self.arm() {
            return;
        }
        let blind = self.waits_for_room() || self.queues().any(|queue| queue.descriptor().is_err());
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = blind.then_some(TICK).into_iter().chain(left).min();
        sleep_on(self.queues().filter_map(|queue| queue.descriptor().ok()), timeout);
    }

    /// Has `waker` woken when the slot ends. `driver` makes the waker that calls [`watch`](Self::watch).
    pub(super) fn subscribe(
        &mut self,
        id: SlotId,
        waker: Waker,
        driver: impl FnOnce() -> Waker,
    ) -> Poll<()> {
        self.end_batch();
        if self.alarm.is_none() {
            let alarm = Alarm::new(self.queues().map(|queue| queue.descriptor().ok()));
            self.alarm = Some((alarm, driver()));
        }
        let slot = &mut self.slots[id];
        if slot.has_ended() {
            return Poll::Ready(());
        }
        if !matches!(&slot.taker, Taker::Task(known) if known.will_wake(&waker)) {
            self.unsubscribe(id);
            self.slots[id].taker = Taker::Task(waker);
            self.sleepers += 1;
        }
        Poll::Pending
    }

    /// Dropping a waker may drop a task with operations of its own, so even that waits for `due`.
    pub(super) fn unsubscribe(&mut self, id: SlotId) {
        match replace(&mut self.slots[id].taker, Taker::Handle) {
            Taker::Task(waker) => {
                self.sleepers -= 1;
                self.due.push(waker);
            }
            other => self.slots[id].taker = other,
        }
    }

    /// Makes sure that sleeping tasks will be woken, and returns those to wake now.
    #[inline]
    pub(super) fn watch(&mut self) -> Vec<Waker> {
        if self.sleepers > 0 {
            self.set_alarm();
        }
        take(&mut self.due)
    }

    fn set_alarm(&mut self) {
        let armed = (0..ATTEMPTS_TO_SLEEP).any(|_| {
            self.advance();
            self.read_events();
            self.sleepers == 0 || self.arm()
        });
        let tick = !armed || self.waits_for_room();
        if let (Some((alarm, driver)), 1..) = (&mut self.alarm, self.sleepers) {
            alarm.set(&mut Context::from_waker(driver), tick);
        }
    }
}
