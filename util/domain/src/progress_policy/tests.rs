//! The policy on a virtual clock, against an application that the test plays.

use super::*;

const MS: Duration = Duration::from_millis(1);

/// One run of the service thread.
#[derive(Clone, Copy, Debug)]
struct Run {
    at: Duration,
    visited: bool,
    drove: bool,
}

struct Simulation {
    policy: ProgressPolicy,
    activity: Activity,
    start: Instant,
    now: Instant,
    next_run: Option<Instant>,
    seen: Observation,
    upkeep: Upkeep,
    has_sleepers: bool,
    visits_hold_output: bool,
    /// How often the application made a system call to wake the thread.
    wakes: usize,
}

impl Simulation {
    fn new(automatic: bool) -> Self {
        let start = Instant::now();
        Self {
            policy: ProgressPolicy::new(automatic, start),
            activity: Activity::default(),
            start,
            now: start,
            next_run: None,
            seen: Observation { polls: 0, in_call: false, prompted: false },
            upkeep: Upkeep::default(),
            has_sleepers: false,
            visits_hold_output: false,
            wakes: 0,
        }
    }

    fn wake_if(&mut self, wanted: bool) {
        self.seen.prompted |= wanted;
        self.wakes += usize::from(wanted);
    }

    fn call(&mut self) {
        let wake = self.activity.record_call();
        self.wake_if(wake);
    }

    fn poll(&mut self) {
        self.call();
        self.seen.polls = self.seen.polls.wrapping_add(1);
    }

    fn hold_output(&mut self) {
        self.call();
        let wake = self.activity.record_held_output();
        self.wake_if(wake);
    }

    fn run(&mut self) -> Run {
        let (now, mut run) =
            (self.now, Run { at: self.now - self.start, visited: false, drove: false });
        self.next_run = match self.policy.observe(self.seen, now) {
            Action::Wait(until) => Some(until),
            Action::Visit => {
                self.upkeep.deadline.take_if(|deadline| *deadline <= now);
                run.visited = true;
                self.policy.begin_visit(&mut self.activity, now);
                let wakes_itself = self.visits_hold_output && self.activity.record_held_output();
                assert!(!wakes_itself, "the thread would spin");
                run.drove = self.policy.drives_progress(self.upkeep, || self.has_sleepers);
                self.policy.end_visit(&mut self.activity, self.upkeep, self.has_sleepers, now)
            }
        };
        self.seen.prompted = false;
        run
    }

    /// Lets time pass, with `application` called each millisecond, and returns the thread's runs.
    fn pass(&mut self, millis: u32, mut application: impl FnMut(&mut Self)) -> Vec<Run> {
        let mut runs = Vec::new();
        for _ in 0..millis {
            let end = self.now + MS;
            application(self);
            if self.seen.prompted {
                runs.push(self.run());
            }
            while let Some(next) = self.next_run.filter(|&next| next < end) {
                self.now = next;
                runs.push(self.run());
            }
            self.now = end;
        }
        runs
    }

    fn idle(&mut self, millis: u32) -> Vec<Run> {
        self.pass(millis, |_| {})
    }
}

fn visits(runs: &[Run]) -> Vec<Run> {
    runs.iter().copied().filter(|run| run.visited).collect()
}

fn gaps(runs: &[Run]) -> Vec<Duration> {
    assert!(runs.len() > 2, "{runs:?}");
    runs.windows(2).map(|pair| pair[1].at - pair[0].at).collect()
}

#[track_caller]
fn assert_every(runs: &[Run], millis: u32) {
    assert!(gaps(runs).iter().all(|&gap| gap == millis * MS), "{:?}", gaps(runs));
}

#[test]
fn a_domain_is_dormant_until_its_first_call() {
    let mut simulation = Simulation::new(true);
    assert!(simulation.idle(5000).is_empty());
    simulation.call();
    assert_eq!((visits(&simulation.idle(1)).len(), simulation.wakes), (1, 1));
}

#[test]
fn a_polling_application_is_watched_every_8_ms_and_visited_at_the_first_tick_after_100() {
    let mut simulation = Simulation::new(true);
    let runs = simulation.pass(3000, Simulation::poll);
    assert_every(&runs, 8);
    assert_every(&visits(&runs), 104);
    assert!(runs.iter().all(|run| !run.drove));
    assert_eq!(simulation.wakes, 1);
}

#[test]
fn a_long_call_is_left_alone_as_polling_is() {
    let mut simulation = Simulation::new(false);
    simulation.call();
    simulation.seen.in_call = true;
    let runs = simulation.idle(500);
    assert_every(&runs, 8);
    assert_every(&visits(&runs), 104);
}

#[test]
fn a_long_poll_is_not_taken_for_a_pause() {
    let mut simulation = Simulation::new(true);
    simulation.pass(50, Simulation::poll);
    simulation.poll();
    simulation.seen.in_call = true;
    let runs = simulation.pass(50, |it| it.seen.prompted = true);
    assert!(!runs.is_empty() && runs.iter().all(|run| !run.drove));
    simulation.seen.in_call = false;
    assert!(simulation.idle(20).iter().any(|run| run.drove));
}

#[test]
fn held_output_shortens_the_ticks_to_2_ms_for_as_long_as_it_recurs() {
    let mut simulation = Simulation::new(false);
    simulation.pass(50, Simulation::poll);
    let holding = |application: &mut Simulation| {
        application.poll();
        application.hold_output();
    };
    assert_every(&simulation.pass(300, holding), 2);
    let runs = simulation.pass(2000, holding);
    assert_every(&runs, 2);
    assert_every(&visits(&runs), 100);
    assert_eq!(simulation.wakes, 2);

    assert_every(&simulation.pass(100, Simulation::poll), 2);
    simulation.pass(100, Simulation::poll);
    assert_every(&simulation.pass(100, Simulation::poll), 8);
}

#[test]
fn one_held_write_shortens_only_a_few_ticks() {
    let mut simulation = Simulation::new(false);
    simulation.pass(50, Simulation::poll);
    simulation.hold_output();
    assert_every(&simulation.pass(8, Simulation::poll), 2);
    assert_every(&simulation.pass(100, Simulation::poll), 8);
}

#[test]
fn output_that_the_service_thread_holds_is_retried_ever_more_rarely() {
    let mut simulation = Simulation::new(true);
    simulation.visits_hold_output = true;
    simulation.hold_output();
    assert!(simulation.idle(2000).len() < 200);
    assert_every(&simulation.idle(1000), 100);
}

#[test]
fn upkeep_follows_the_last_poll_within_two_ticks() {
    for (holds_output, tick) in [(false, TICK), (true, SHORT_TICK)] {
        for polling_time in 10..120 {
            let mut simulation = Simulation::new(true);
            simulation.pass(polling_time, |application| {
                application.poll();
                if holds_output {
                    application.hold_output();
                }
            });
            let first = simulation.idle(50).into_iter().find(|run| run.drove).unwrap();
            assert!(first.at <= polling_time * MS + 2 * tick, "{polling_time}: {first:?}");
        }
    }
}

#[test]
fn the_ticks_stop_a_second_after_the_last_call_and_start_with_the_next() {
    let mut simulation = Simulation::new(false);
    simulation.call();
    let runs = simulation.idle(10_000);
    assert_every(&runs, 8);
    assert_eq!((runs.last().unwrap().at, simulation.next_run), (1008 * MS, None));

    simulation.call();
    assert_every(&simulation.idle(900), 8);
    simulation.call();
    assert_every(&simulation.idle(900), 8);
    assert_eq!(simulation.wakes, 2, "only a call on a dormant domain wakes the thread");
}

#[test]
fn the_ticks_stop_almost_at_once_for_a_sleeper() {
    let mut simulation = Simulation::new(false);
    simulation.call();
    simulation.has_sleepers = true;
    assert_eq!(simulation.idle(2000).last().unwrap().at, 16 * MS);
}

#[test]
fn progress_is_driven_only_after_the_polls_stop_and_only_for_a_reason() {
    for case in 0..8 {
        let [automatic, has_sleepers, needs_progress] = [1, 2, 4].map(|bit| case & bit != 0);
        let mut simulation = Simulation::new(automatic);
        (simulation.has_sleepers, simulation.upkeep.needs_progress) =
            (has_sleepers, needs_progress);
        assert!(simulation.pass(300, Simulation::poll).iter().all(|run| !run.drove), "{case}");
        assert_eq!(simulation.idle(2000).iter().any(|run| run.drove), case != 0, "{case}");
    }
}

#[test]
fn a_prompt_brings_a_visit_at_once_even_while_the_application_polls() {
    let mut simulation = Simulation::new(false);
    simulation.pass(20, Simulation::poll);
    simulation.seen.prompted = true;
    let visits = visits(&simulation.pass(50, Simulation::poll));
    assert_eq!(visits.iter().map(|visit| visit.at).collect::<Vec<_>>(), [20 * MS]);
}

#[test]
fn blocked_output_is_retried_ever_more_slowly_and_quickly_again_once_it_moves() {
    let mut simulation = Simulation::new(false);
    simulation.upkeep.blocked = true;
    simulation.call();
    let waits = gaps(&simulation.idle(5000));
    assert!(waits.is_sorted(), "{waits:?}");
    assert_eq!((waits[0], *waits.last().unwrap()), (MS / 4, 100 * MS));

    simulation.upkeep.moved = true;
    assert!(gaps(&simulation.idle(110)).iter().all(|&gap| gap == MS / 4));

    simulation.upkeep = Upkeep::default();
    assert_eq!((simulation.idle(1000).len(), simulation.next_run), (1, None));
}

#[test]
fn a_deadline_is_met_exactly_even_on_a_dormant_domain() {
    for deadline in [13 * MS, 5003 * MS] {
        let mut simulation = Simulation::new(false);
        simulation.upkeep.deadline = Some(simulation.start + deadline);
        simulation.call();
        assert!(visits(&simulation.idle(6000)).iter().any(|visit| visit.at == deadline));
        assert_eq!(simulation.next_run, None);
    }
}

#[test]
fn a_deadline_is_met_at_the_next_tick_while_the_application_polls() {
    let mut simulation = Simulation::new(false);
    simulation.upkeep.deadline = Some(simulation.start + 35 * MS);
    assert_eq!(visits(&simulation.pass(100, Simulation::poll))[1].at, 40 * MS);
}

#[test]
fn the_thread_stands_in_for_a_target_that_polls_now_and_then() {
    let mut simulation = Simulation::new(true);
    simulation.upkeep.is_target = true;
    simulation.pass(30, Simulation::poll);
    let runs = simulation.pass(100, Simulation::poll);
    assert!(runs.len() >= 100 && runs.iter().all(|run| run.drove));

    let poll_often = |application: &mut Simulation| (0..100).for_each(|_| application.poll());
    simulation.pass(2, poll_often);
    let wakes = simulation.wakes;
    let runs = simulation.pass(500, poll_often);
    assert!(runs.iter().all(|run| !run.drove) && simulation.wakes == wakes);
}

#[test]
fn it_stands_in_for_no_other_application() {
    let changes: [fn(&mut Simulation); 4] = [
        |it| it.policy.automatic = false,
        |it| it.upkeep.is_target = false,
        |it| it.has_sleepers = true,
        |it| it.seen.in_call = true,
    ];
    for change in changes {
        let mut simulation = Simulation::new(true);
        simulation.upkeep.is_target = true;
        change(&mut simulation);
        assert!(simulation.pass(500, Simulation::poll).iter().all(|run| !run.drove));
    }
}
