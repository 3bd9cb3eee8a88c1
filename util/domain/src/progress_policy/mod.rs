//! When the service thread attends to a worker, and whether it drives progress there. This reads no
//! clock and makes no system call.
//!
//! At each *tick* the thread reads the worker's count of polls, without the lock. A *visit* takes the
//! lock and does the upkeep. Visits revoke the lock's bias, so they are rare while the application
//! polls. Once it has made no call for a second, the worker is *dormant*: the ticks stop until its
//! next call.
//!
//! Under `FI_PROGRESS_AUTO`, the thread *stands in* for an application whose memory peers may access,
//! and which polls only now and then. It then drives progress between the polls.

use std::mem::{replace, take};
use std::time::{Duration, Instant};

use self::poll_rate::PollRate;
use crate::Upkeep;

mod poll_rate;
#[cfg(test)]
mod tests;

/// Between ticks.
const TICK: Duration = Duration::from_millis(8);
/// Between ticks, if the application's calls have lately held output back.
const SHORT_TICK: Duration = Duration::from_millis(2);
/// The longest time between visits while the application polls or output is blocked.
const VISIT_INTERVAL: Duration = Duration::from_millis(100);
/// How long the polls must have stopped before input is taken in. An application that has only
/// lost its core for a time slice is spared the copy, and its peers the system calls.
const ABSENCE: Duration = Duration::from_millis(30);
/// The shortest time between retries of blocked output.
const SHORTEST_RETRY: Duration = Duration::from_micros(250);
/// How long ticks go on after the last call. Starting them again costs the application a system call.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// What the application's calls tell the policy. It is kept under the worker's lock.
pub struct Activity {
    /// Whether there was a call since the last visit.
    called: bool,
    /// Whether output was held since the last visit.
    held_output: bool,
    dormant: bool,
    /// Whether the thread stands in. A poll may end its watch on the descriptors.
    stands_in: bool,
    short_ticks: bool,
}

impl Default for Activity {
    fn default() -> Self {
        Self {
            called: false,
            held_output: false,
            dormant: true,
            stands_in: false,
            short_ticks: false,
        }
    }
}

impl Activity {
    /// Returns whether the service thread must be woken, to start its ticks or renew its watch.
    #[must_use]
    pub fn record_call(&mut self) -> bool {
        self.called = true;
        take(&mut self.dormant) | take(&mut self.stands_in)
    }

    /// Returns whether the service thread must be woken, to shorten its ticks.
    #[inline]
    #[must_use]
    pub fn record_held_output(&mut self) -> bool {
        self.held_output = true;
        if self.short_ticks {
            return false;
        }
        self.short_ticks = true;
        true
    }
}

/// What the service thread can see of a worker without its lock.
#[derive(Clone, Copy)]
pub struct Observation {
    /// How often the application has polled, wrapping around.
    pub polls: u32,
    /// Whether a thread is inside a call.
    pub in_call: bool,
    /// Whether it was woken for the worker, or a descriptor that it watches is readable.
    pub prompted: bool,
}

/// What to do after an observation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Leave the worker alone until then.
    Wait(Instant),
    /// Take the lock, and do the upkeep between [`ProgressPolicy::begin_visit`] and `end_visit`.
    Visit,
}

/// The service thread's policy for one worker, and what it remembers between runs.
pub struct ProgressPolicy {
    /// Whether the domain has `FI_PROGRESS_AUTO`.
    automatic: bool,
    polls: u32,
    has_new_polls: bool,
    rate: PollRate,
    /// Whether the last visit found that peers may access the domain's memory, and nobody sleeps here.
    may_stand_in: bool,
    /// Whether `polls` changed between the last two observations, or had lately and a call is under
    /// way, and the thread does not stand in.
    polling: bool,
    /// The last observation at which it had.
    last_polled: Instant,
    /// When to visit even though the application is busy.
    next_visit: Instant,
    // The last visits that learnt of a call, of output that a call held, and of output that moved.
    last_call: Instant,
    last_held: Instant,
    last_moved: Instant,
    /// Since when the ticks have been short, if they are.
    short_since: Option<Instant>,
}

impl ProgressPolicy {
    pub fn new(automatic: bool, now: Instant) -> Self {
        Self {
            automatic,
            polls: 0,
            has_new_polls: false,
            rate: PollRate::new(now),
            may_stand_in: false,
            polling: false,
            last_polled: now,
            next_visit: now,
            last_call: now,
            last_held: now,
            last_moved: now,
            short_since: None,
        }
    }

    /// Decides whether this run is a visit.
    pub fn observe(&mut self, seen: Observation, now: Instant) -> Action {
        let polls = seen.polls.wrapping_sub(replace(&mut self.polls, seen.polls));
        self.rate.observe(polls, seen.in_call, now);
        // A poll that moves many long payloads can last for several ticks, and so can posting them.
        let is_at_work = seen.in_call && (self.polling || !self.is_application_absent(now));
        self.polling = (polls > 0 || is_at_work) && !self.stands_in();
        self.has_new_polls = polls > 0;
        if polls > 0 {
            self.last_polled = now;
        }
        // During a long call, waiting for the lock would keep taking the caller's core.
        let busy = self.polling || seen.in_call;
        if busy && !seen.prompted && now < self.next_visit {
            Action::Wait(now + self.tick())
        } else {
            Action::Visit
        }
    }

    fn tick(&self) -> Duration {
        if self.short_since.is_some() { SHORT_TICK } else { TICK }
    }

    fn stands_in(&self) -> bool {
        self.may_stand_in && self.rate.is_sparse()
    }

    /// Whether this visit also drives progress, which may fill the application's receive buffers.
    pub fn drives_progress(&self, upkeep: Upkeep, has_sleepers: impl FnOnce() -> bool) -> bool {
        !self.polling && (self.automatic || upkeep.needs_progress || has_sleepers())
    }

    /// Whether its input is to be taken in for it.
    pub fn is_application_absent(&self, now: Instant) -> bool {
        now - self.last_polled >= ABSENCE
    }

    /// For how long the application has made no call, at least.
    pub fn idle_time(&self, activity: &Activity, now: Instant) -> Duration {
        if activity.called { Duration::ZERO } else { now - self.last_call.max(self.last_polled) }
    }

    /// When that will be, if the application was polling at the last observation.
    pub fn present_until(&self) -> Option<Instant> {
        self.has_new_polls.then(|| self.last_polled + ABSENCE)
    }

    /// A visit has found the worker in a long call. Returns when to try again.
    pub fn postpone_visit(&mut self, now: Instant) -> Instant {
        self.next_visit = now;
        // That call may have held output.
        now + SHORT_TICK
    }

    /// Notes whether the application has held output. What the visit itself holds wakes nobody.
    pub fn begin_visit(&mut self, activity: &mut Activity, now: Instant) {
        if take(&mut activity.held_output) {
            self.last_held = now;
            self.short_since.get_or_insert(now);
        }
        activity.short_ticks = true;
    }

    /// Notes what the visit found, and returns when to run next if nothing prompts it sooner.
    pub fn end_visit(
        &mut self,
        activity: &mut Activity,
        upkeep: Upkeep,
        has_sleepers: bool,
        now: Instant,
    ) -> Option<Instant> {
        if take(&mut activity.called) {
            self.last_call = now;
        }
        if upkeep.moved {
            self.last_moved = now;
        }
        // Each tick takes a core from the application. So after one held write they are short only
        // briefly, and for longer the longer writes have been held.
        let patience = |since| self.last_held.duration_since(since).clamp(TICK, VISIT_INTERVAL);
        self.short_since = self.short_since.filter(|&since| now - self.last_held < patience(since));
        let interval = self.short_since.map_or(VISIT_INTERVAL, patience);
        activity.short_ticks = self.short_since.is_some();
        let is_blocked = take(&mut activity.held_output) || upkeep.blocked;
        // A sleeper makes system calls anyway, and a second of ticks would cost a percent of a core.
        activity.dormant = now - self.last_call > if has_sleepers { TICK } else { IDLE_TIMEOUT };
        self.may_stand_in = self.automatic && upkeep.is_target && !has_sleepers;
        activity.stands_in = self.stands_in();
        self.next_visit = upkeep.deadline.into_iter().fold(now + interval, Instant::min);

        let next_tick = now + self.tick();
        if self.polling {
            return Some(next_tick);
        }
        let retry = is_blocked.then(|| self.retry_time(now));
        let ticks = !activity.dormant || !has_sleepers && !self.is_application_absent(now);
        [upkeep.deadline, retry, ticks.then_some(next_tick)].into_iter().flatten().min()
    }

    /// Blocked output is tried again after an eighth of the time for which it has been stalled.
    fn retry_time(&self, now: Instant) -> Instant {
        let stalled_for = now - self.last_moved.max(self.last_call);
        now + (stalled_for / 8).clamp(SHORTEST_RETRY, VISIT_INTERVAL)
    }
}
