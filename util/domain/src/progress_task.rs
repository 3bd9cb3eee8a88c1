//! When the service thread visits a domain, and what it does there.
//!
//! While the application polls or is in a call, the thread only looks at that. Once it stops, it
//! does the upkeep; and under automatic progress, or for a sleeper, it stands in: it drives the
//! domain and sleeps on its descriptors. After a second without a call it stops looking.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::{Core, Endpoints, Resources, State, Upkeep};
use weft_runtime::service::Task;

/// Between looks at an active domain.
const TICK: Duration = Duration::from_millis(8);
/// The same, when it has lately held output back.
const HURRIED_TICK: Duration = Duration::from_millis(2);
/// The longest time between visits while the application polls or output is blocked.
const LONGEST_ABSENCE: Duration = Duration::from_millis(100);
/// How long after the last call the looks go on, so that a pause costs no system call to end.
const GRACE: Duration = Duration::from_secs(1);

/// The service thread's memory of one domain.
pub struct Pace {
    polls: u32,
    tick: Duration,
    next_visit: Instant,
    last_touched: Instant,
    last_held: Instant,
    last_moved: Instant,
}

impl Pace {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            polls: 0,
            tick: TICK,
            next_visit: now,
            last_touched: now,
            last_held: now,
            last_moved: now,
        }
    }

    /// Takes note of a visit, and gives the time of the next look.
    fn plan<E>(&mut self, state: &mut State<E>, upkeep: Upkeep, now: Instant) -> Option<Instant> {
        if std::mem::take(&mut state.touched) {
            self.last_touched = now;
        }
        if std::mem::take(&mut state.resources.held) && self.last_touched == now {
            self.last_held = now;
        }
        if upkeep.moved {
            self.last_moved = now;
        }
        state.resources.hurried &= now - self.last_held < GRACE;
        // A sleeper makes system calls anyway, and the looks would cost it a percent of a core.
        let grace = if state.resources.has_sleepers() { TICK } else { GRACE };
        state.dormant = now - self.last_touched > grace;
        self.tick = if state.resources.hurried { HURRIED_TICK } else { TICK };
        self.next_visit = upkeep.deadline.into_iter().fold(now + LONGEST_ABSENCE, Instant::min);

        let stalled_for = now - self.last_moved.max(self.last_touched);
        let retry = now + (stalled_for / 8).clamp(HURRIED_TICK / 8, LONGEST_ABSENCE);
        [
            upkeep.deadline,
            upkeep.blocked.then_some(retry),
            (!state.dormant).then_some(now + self.tick),
        ]
        .into_iter()
        .flatten()
        .min()
    }
}

impl<E: Endpoints> Task for Core<E> {
    fn run(&self, now: Instant, prompted: bool) -> Option<Instant> {
        let mut pace = self.pace.lock().unwrap_or_else(PoisonError::into_inner);
        let polls = self.polls.load(Relaxed);
        let polled = std::mem::replace(&mut pace.polls, polls) != polls;
        // Waiting for a long call to end would keep taking its core.
        if (polled || self.lock.seems_occupied()) && !prompted && now < pace.next_visit {
            return Some(now + pace.tick);
        }

        let state = &mut *self.lock.visit();
        let State { endpoints, resources, .. } = state;
        let mut upkeep = endpoints.upkeep(resources, now);
        let stand_in =
            !polled && (self.automatic || upkeep.needs_progress || resources.has_sleepers());
        set_standing_in(resources, stand_in);
        if stand_in {
            endpoints.progress(resources);
            // Progress may have set a deadline or held output.
            upkeep = Upkeep { blocked: false, ..endpoints.upkeep(resources, now) };
            if !endpoints.arm(resources) {
                upkeep.deadline = Some(now);
            }
        }
        let next = pace.plan(state, upkeep, now);
        if polled { Some(now + pace.tick) } else { next }
    }

    fn finish(&self) -> bool {
        let State { endpoints, resources, .. } = &mut *self.lock.visit();
        // The application's buffers may be gone by now, so only a need justifies progress.
        if !endpoints.drained() && endpoints.upkeep(resources, Instant::now()).needs_progress {
            endpoints.progress(resources);
        }
        endpoints.drained()
    }
}

fn set_standing_in(resources: &mut Resources, wanted: bool) {
    let Some(attendance) = &resources.attendance else { return };
    if resources.standing_in == wanted {
        return;
    }
    for fd in resources.watched() {
        if !wanted {
            attendance.unwatch(fd);
        } else if let Err(error) = attendance.watch(fd) {
            tracing::warn!("automatic progress will be late: {error}");
        }
    }
    resources.standing_in = wanted;
}
