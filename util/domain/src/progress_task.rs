//! A domain's task on the service thread. It carries out what the [`ProgressPolicy`] decides.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use crate::lock::Lock;
use crate::progress_policy::{Action, Observation, ProgressPolicy};
use crate::{Endpoints, Intake, State, Upkeep};

pub struct ProgressTask {
    /// Counts the application's polls, so that the service thread can see them without the lock.
    polls: AtomicU32,
    /// Only the service thread takes it.
    policy: Mutex<ProgressPolicy>,
}

impl ProgressTask {
    pub fn new(automatic: bool, now: Instant) -> Self {
        Self { polls: AtomicU32::new(0), policy: Mutex::new(ProgressPolicy::new(automatic, now)) }
    }

    /// The caller holds the domain's lock, so no read-modify-write is needed.
    #[inline(always)]
    pub fn count_poll(&self) {
        self.polls.store(self.polls.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// As [`Task::run`](weft_runtime::service::Task::run).
    pub fn run<E: Endpoints>(
        &self,
        lock: &Lock<State<E>>,
        now: Instant,
        prompted: bool,
    ) -> Option<Instant> {
        let mut policy = self.policy.lock().unwrap_or_else(PoisonError::into_inner);
        let (polls, in_call) = (self.polls.load(Relaxed), lock.seems_occupied());
        if let Action::Wait(until) = policy.observe(Observation { polls, in_call, prompted }, now) {
            return Some(until);
        }

        let State { endpoints, resources } = &mut *lock.enter_for_service();
        let mut upkeep = endpoints.upkeep(resources, now);
        let drives = policy.drives_progress(upkeep, || resources.has_sleepers());
        let mut intake = Intake::Unneeded;
        if drives {
            endpoints.progress(resources);
        } else if policy.is_application_absent(now) {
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
        policy.end_visit(resources.activity(), upkeep, has_sleepers, now)
    }

    /// As [`Task::finish`](weft_runtime::service::Task::finish).
    pub fn finish<E: Endpoints>(lock: &Lock<State<E>>, now: Instant) -> bool {
        let State { endpoints, resources } = &mut *lock.enter_for_service();
        if !endpoints.drained() {
            endpoints.upkeep(resources, now);
        }
        endpoints.drained()
    }
}

#[cfg(test)]
mod tests {
    use std::mem::take;
    use std::time::Duration;

    use super::*;
    use crate::{Queue, Resources};

    /// Records what the service thread calls.
    #[derive(Default)]
    struct Recorder {
        calls: Vec<&'static str>,
        upkeep: Upkeep,
        intake: Intake,
        has_work: bool,
        holds_output: bool,
    }

    impl Endpoints for Recorder {
        fn progress(&mut self, _: &mut Resources) {
            self.calls.push("progress");
            self.holds_output = false;
        }

        fn upkeep(&mut self, _: &mut Resources, _: Instant) -> Upkeep {
            self.calls.push("upkeep");
            self.upkeep
        }

        fn arm(&mut self, _: &mut Resources) -> bool {
            self.calls.push("arm");
            !self.has_work
        }

        fn take_in(&mut self, _: &mut Resources) -> Intake {
            self.calls.push("take_in");
            self.intake
        }

        fn drained(&self) -> bool {
            !self.holds_output
        }
    }

    const DRIVEN: [&str; 4] = ["upkeep", "progress", "upkeep", "arm"];

    fn domain(endpoints: Recorder) -> Lock<State<Recorder>> {
        Lock::new(State { endpoints, resources: Resources::default() })
    }

    fn calls(domain: &Lock<State<Recorder>>) -> Vec<&'static str> {
        take(&mut domain.enter_for_service().endpoints.calls)
    }

    #[test]
    fn manual_progress_is_left_to_the_application_unless_an_inject_or_a_sleeper_needs_it() {
        let (domain, now) = (domain(Recorder::default()), Instant::now());
        let task = ProgressTask::new(false, now);
        let visit = || {
            task.run(&domain, now, true);
            calls(&domain)
        };
        assert_eq!(visit(), ["upkeep"]);

        domain.enter().endpoints.upkeep.needs_progress = true;
        assert_eq!(visit(), DRIVEN);
        domain.enter().endpoints.upkeep.needs_progress = false;

        let queue = domain.enter().resources.add_queue(Queue::default());
        let wakeup = domain.enter().resources[queue].waiters().lend().unwrap();
        assert_eq!(visit(), DRIVEN);
        domain.enter().resources[queue].waiters().take_back(wakeup);
        assert_eq!(visit(), ["upkeep"]);
    }

    #[test]
    fn a_tick_during_polls_calls_nothing() {
        let (domain, now) = (domain(Recorder::default()), Instant::now());
        let (task, tick) = (ProgressTask::new(true, now), Duration::from_millis(8));
        task.count_poll();
        assert_eq!(
            (task.run(&domain, now, true), calls(&domain)),
            (Some(now + tick), vec!["upkeep"])
        );
        task.count_poll();
        assert_eq!(
            (task.run(&domain, now + tick, false), calls(&domain)),
            (Some(now + 2 * tick), vec![])
        );
        task.run(&domain, now + 2 * tick, false);
        assert_eq!(calls(&domain), DRIVEN);
    }

    #[test]
    fn automatic_progress_sleeps_on_the_descriptors_unless_there_is_work() {
        let upkeep = Upkeep { blocked: true, ..Upkeep::default() };
        let (domain, start) = (domain(Recorder { upkeep, ..Recorder::default() }), Instant::now());
        let (task, now) = (ProgressTask::new(true, start), start + Duration::from_secs(2));
        assert_eq!((task.run(&domain, now, true), calls(&domain)), (None, DRIVEN.to_vec()));
        domain.enter().endpoints.has_work = true;
        assert_eq!(task.run(&domain, now, true), Some(now));
    }

    #[test]
    fn an_absent_application_has_its_input_taken_in() {
        let recorder = Recorder { intake: Intake::Armed, ..Recorder::default() };
        let (domain, start) = (domain(recorder), Instant::now());
        let (task, now) = (ProgressTask::new(false, start), start + Duration::from_secs(2));
        let taken_in = vec!["upkeep", "take_in", "upkeep"];
        assert_eq!((task.run(&domain, now, true), calls(&domain)), (None, taken_in));
        domain.enter_for_service().endpoints.intake = Intake::Unfinished;
        assert_eq!(task.run(&domain, now, true), Some(now));
        calls(&domain);
        task.count_poll();
        task.run(&domain, now, true);
        assert_eq!(calls(&domain), ["upkeep"]);
    }

    #[test]
    fn at_exit_held_output_gets_upkeep() {
        let (idle, now) = (domain(Recorder::default()), Instant::now());
        assert_eq!((ProgressTask::finish(&idle, now), calls(&idle)), (true, vec![]));

        let busy = domain(Recorder { holds_output: true, ..Recorder::default() });
        assert_eq!((ProgressTask::finish(&busy, now), calls(&busy)), (false, vec!["upkeep"]));
    }
}
