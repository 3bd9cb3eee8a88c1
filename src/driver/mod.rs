//! What stands between the safe handles and a provider.
//!
//! Each endpoint has a domain to itself, opened for one caller at a time, and the driver owns every
//! object in it. All soundness rests on three rules kept here: calls into the domain never overlap,
//! a buffer stays in its slot for as long as the provider may reach it, and the provider's objects
//! close before any such memory is freed.

mod batch;
mod finish;
mod gate;
mod memory;
mod peers;
mod sleep;
mod slots;
mod start;
mod state;
mod watch;
mod work;

use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::Instant;

pub(crate) use gate::{Driver, Entry};
pub(crate) use memory::{Lease, Words};
pub(crate) use sleep::{Alarm, block_on};
pub(crate) use slots::SlotId;
pub(crate) use state::{Membership, State};
pub(crate) use work::{ATOMIC_STRIDE, Work};

use sleep::{POLLS_BETWEEN_CLOCK_READINGS, Waiting};

impl Driver {
    /// Whether the slot's operation has ended. If not, `waker` is woken when it does.
    pub(crate) fn poll(self: &Arc<Self>, slot: SlotId, waker: &Waker) -> Poll<()> {
        if self.with(|state| state.advance_to(slot, 1)) {
            return Poll::Ready(());
        }
        self.share();
        let waker = waker.clone();
        self.with(|state| state.subscribe(slot, waker, || Arc::clone(self).into()))
    }

    /// Waits for the slot's operation to end, and says whether it did before the deadline.
    pub(crate) fn wait(self: &Arc<Self>, slot: SlotId, deadline: Option<Instant>) -> bool {
        self.wait_inside(self.enter(), slot, deadline).map(Entry::leave).is_some()
    }

    /// As [`wait`](Self::wait), for a caller that has entered and goes on once the operation ends.
    #[inline(always)]
    pub(crate) fn wait_inside<'a>(
        self: &'a Arc<Self>,
        mut entry: Entry<'a>,
        slot: SlotId,
        deadline: Option<Instant>,
    ) -> Option<Entry<'a>> {
        let mut waiting = Waiting::until(deadline);
        loop {
            // Other threads get their turn after each poll.
            let polls = if self.is_shared() { 1 } else { POLLS_BETWEEN_CLOCK_READINGS };
            if entry.advance_to(slot, polls) {
                return Some(entry);
            }
            entry.leave();
            if (!self.is_shared() || waiting.is_due()) && !self.rest(slot, &mut waiting) {
                return None;
            }
            entry = self.enter();
        }
    }

    /// Sleeps if polling has gone on for long enough. Returns false once the deadline has passed.
    #[cold]
    fn rest(self: &Arc<Self>, slot: SlotId, waiting: &mut Waiting) -> bool {
        let may_sleep = self.with(|state| {
            state.read_events();
            state.may_sleep
        });
        if !may_sleep && waiting.deadline.is_none() {
            return true;
        }
        let now = Instant::now();
        if waiting.deadline.is_some_and(|deadline| now >= deadline) {
            return false;
        }
        if may_sleep && waiting.has_polled_enough(now) {
            if self.is_shared() {
                // Other threads need the state meanwhile, so this one sleeps as a task does.
                block_on(waiting.deadline, |context| self.poll(slot, context.waker()));
            } else {
                self.with(|state| state.sleep(slot, waiting.deadline));
            }
            waiting.restart();
        }
        true
    }
}

/// The provider's descriptors wake the driver, which then wakes only the tasks that can go on.
impl Wake for Driver {
    fn wake(self: Arc<Self>) {
        self.if_open(|_| {});
    }
}
