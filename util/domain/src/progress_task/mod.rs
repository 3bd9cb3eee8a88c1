//! A domain's task on the service thread. For each worker that is due it carries out what that
//! worker's [`ProgressPolicy`] decides, and it waits for none of them for long.
//!
//! Programs expect a poll of any queue to move all of the domain. So while the application polls or
//! sleeps on one worker, those that it has left alone get full progress here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::progress_policy::{Action, Observation, ProgressPolicy};
use crate::roster::{Member, Roster};
use crate::{Endpoints, Intake, State, Upkeep};

#[cfg(test)]
mod tests;

/// Workers are named by their serials.
#[derive(Default)]
pub struct ProgressTask {
    deadlines: BTreeSet<(Instant, u64)>,
    deadline_of: BTreeMap<u64, Instant>,
    /// The workers that threads slept on at their last visits.
    slept_on: BTreeSet<u64>,
    /// Until when the application's last poll of any worker counts as its presence.
    present_until: Option<Instant>,
    was_present: bool,
}

impl ProgressTask {
    /// As [`Task::run`](weft_runtime::service::Task::run).
    pub fn run<E: Endpoints>(
        &mut self,
        roster: &Roster<E>,
        prompts: Vec<u64>,
        now: Instant,
    ) -> Option<Instant> {
        self.was_present &= self.is_application_present(now);
        let late = self.deadlines.range(..=(now, u64::MAX)).map(|&(_, serial)| (serial, false));
        let due: BTreeMap<_, _> = late.chain(prompts.into_iter().map(|it| (it, true))).collect();
        for (serial, prompted) in due {
            match roster.get(serial) {
                Some(worker) => self.attend(&worker, prompted, now),
                None => {
                    self.slept_on.remove(&serial);
                    self.set_deadline(serial, None);
                }
            }
        }
        let is_present = self.is_application_present(now);
        if !std::mem::replace(&mut self.was_present, is_present) && is_present {
            // What was only taken in for them may now be delivered.
            let watched = roster.select(|signs| signs.is_watched.load(Relaxed));
            for worker in watched {
                if !self.slept_on.contains(&worker.signs.serial) {
                    self.attend(&worker, false, now);
                }
            }
        }
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    fn is_application_present(&self, now: Instant) -> bool {
        !self.slept_on.is_empty() || self.present_until.is_some_and(|until| now < until)
    }

    fn set_deadline(&mut self, serial: u64, deadline: Option<Instant>) {
        if let Some(old) = self.deadline_of.remove(&serial) {
            self.deadlines.remove(&(old, serial));
        }
        self.deadline_of.extend(deadline.map(|deadline| (serial, deadline)));
        self.deadlines.extend(deadline.map(|deadline| (deadline, serial)));
    }

    fn attend<E: Endpoints>(&mut self, worker: &Member<E>, prompted: bool, now: Instant) {
        let Member { lock, signs } = worker;
        let policy = &mut *signs.policy.lock().unwrap_or_else(PoisonError::into_inner);
        let seen = Observation { polls: lock.polls(), in_call: lock.seems_occupied(), prompted };
        let action = policy.observe(seen, now);
        self.present_until = self.present_until.max(policy.present_until());
        let deadline = match action {
            Action::Wait(until) => Some(until),
            Action::Visit => {
                signs.owes_upkeep.store(true, Relaxed);
                match lock.try_visit() {
                    // It may have joined another meanwhile, which is due too.
                    Some(state) if state.resources.signs().serial != signs.serial => Some(now),
                    Some(mut state) => self.visit(&mut state, policy, now),
                    None => Some(policy.postpone_visit(now)),
                }
            }
        };
        self.set_deadline(signs.serial, deadline);
    }

    fn visit<E: Endpoints>(
        &mut self,
        State { endpoints, resources }: &mut State<E>,
        policy: &mut ProgressPolicy,
        now: Instant,
    ) -> Option<Instant> {
        let serial = resources.signs().serial;
        resources.signs().owes_upkeep.store(false, Relaxed);
        self.slept_on.remove(&serial);
        policy.begin_visit(resources.activity(), now);
        let mut upkeep = endpoints.upkeep(resources, now);
        let is_absent = policy.is_application_absent(now);
        let is_elsewhere = is_absent && self.is_application_present(now);
        let drives = policy.drives_progress(upkeep, || is_elsewhere || resources.has_sleepers());
        let mut intake = Intake::Unneeded;
        if drives {
            endpoints.progress(resources);
        } else if is_absent {
            intake = endpoints.take_in(resources);
        }
        let watches = drives || intake != Intake::Unneeded;
        resources.watch_list().set_task_watches(watches);
        if watches {
            // Input may have set a deadline or held output. Blocked output needs no retries now,
            // since the watched descriptors report room.
            upkeep = Upkeep { blocked: false, ..endpoints.upkeep(resources, now) };
            let has_work = match drives {
                true => !endpoints.arm(resources),
                false => intake == Intake::Unfinished || upkeep.needs_progress,
            };
            if has_work {
                upkeep.deadline = Some(now);
            }
        }
        let has_sleepers = resources.has_sleepers();
        self.slept_on.extend(has_sleepers.then_some(serial));
        policy.end_visit(resources.activity(), upkeep, has_sleepers, now)
    }
}

/// As [`Task::finish`](weft_runtime::service::Task::finish), for one worker.
pub fn finish<E: Endpoints>(State { endpoints, resources }: &mut State<E>, now: Instant) -> bool {
    if !endpoints.drained() {
        endpoints.upkeep(resources, now);
    }
    endpoints.drained()
}
