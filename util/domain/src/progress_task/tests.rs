use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use weft_api::{AddressFormat, Info, Progress, SocketAddressing};

use super::*;
use crate::{Core, Queue, Resources, Worker};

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
    fn absorb(&mut self, _: Self, _: &mut Resources) {}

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

/// A domain, with the test in the place of the service thread.
struct Bench {
    core: Arc<Core<Recorder>>,
    task: ProgressTask,
    opened: u64,
}

impl Bench {
    fn new(progress: Progress) -> Self {
        let mut info = Info::default();
        info.domain.progress = progress;
        let addressing = Arc::new(SocketAddressing(AddressFormat::SOCKADDR_IN));
        let core = Core::unattended(|_| Recorder::default(), &info, addressing);
        Self { core, task: ProgressTask::default(), opened: 0 }
    }

    fn worker(&mut self, endpoints: Recorder) -> Worker<Recorder> {
        self.opened += 1;
        self.core.worker(|state| state.endpoints = endpoints).unwrap().0
    }

    /// Runs the task with every worker prompted, or none.
    fn run(&mut self, now: Instant, prompted: bool) -> Option<Instant> {
        let prompts = (0..self.opened).filter(|_| prompted).collect();
        self.task.run(self.core.roster(), prompts, now)
    }
}

fn calls(worker: &Worker<Recorder>) -> Vec<&'static str> {
    take(&mut worker.lock().endpoints.calls)
}

fn poll(worker: &Worker<Recorder>) {
    worker.lock().count_poll();
}

#[test]
fn manual_progress_is_left_to_the_application_unless_an_inject_or_a_sleeper_needs_it() {
    let (now, mut bench) = (Instant::now(), Bench::new(Progress::MANUAL));
    let worker = bench.worker(Recorder::default());
    let mut visit = || {
        bench.run(now, true);
        calls(&worker)
    };
    assert_eq!(visit(), ["upkeep"]);

    worker.lock().endpoints.upkeep.needs_progress = true;
    assert_eq!(visit(), DRIVEN);
    worker.lock().endpoints.upkeep.needs_progress = false;

    let queue = worker.lock().resources.add_queue(Queue::default());
    let wakeup = worker.lock().resources[queue].waiters().lend().unwrap();
    assert_eq!(visit(), DRIVEN);
    worker.lock().resources[queue].waiters().take_back(wakeup);
    assert_eq!(visit(), ["upkeep"]);
}

#[test]
fn a_tick_during_polls_calls_nothing() {
    let mut bench = Bench::new(Progress::AUTO);
    let (worker, tick) = (bench.worker(Recorder::default()), Duration::from_millis(8));
    let now = Instant::now();
    poll(&worker);
    assert_eq!((bench.run(now, true), calls(&worker)), (Some(now + tick), vec!["upkeep"]));
    poll(&worker);
    assert_eq!((bench.run(now + tick, false), calls(&worker)), (Some(now + 2 * tick), vec![]));
    bench.run(now + 2 * tick, false);
    assert_eq!(calls(&worker), DRIVEN);
}

#[test]
fn automatic_progress_sleeps_on_the_descriptors_unless_there_is_work() {
    let upkeep = Upkeep { blocked: true, ..Upkeep::default() };
    let mut bench = Bench::new(Progress::AUTO);
    let worker = bench.worker(Recorder { upkeep, ..Recorder::default() });
    let now = Instant::now() + Duration::from_secs(2);
    assert_eq!((bench.run(now, true), calls(&worker)), (None, DRIVEN.to_vec()));
    worker.lock().endpoints.has_work = true;
    assert_eq!(bench.run(now, true), Some(now));
}

#[test]
fn an_absent_application_has_its_input_taken_in() {
    let mut bench = Bench::new(Progress::MANUAL);
    let worker = bench.worker(Recorder { intake: Intake::Armed, ..Recorder::default() });
    let now = Instant::now() + Duration::from_secs(2);
    let taken_in = vec!["upkeep", "take_in", "upkeep"];
    assert_eq!((bench.run(now, true), calls(&worker)), (None, taken_in));
    worker.lock().endpoints.intake = Intake::Unfinished;
    assert_eq!(bench.run(now, true), Some(now));
    calls(&worker);
    poll(&worker);
    bench.run(now, true);
    assert_eq!(calls(&worker), ["upkeep"]);
}

#[test]
fn a_worker_that_is_left_alone_gets_progress_while_another_is_polled() {
    let mut bench = Bench::new(Progress::MANUAL);
    let polled = bench.worker(Recorder::default());
    let left = bench.worker(Recorder { intake: Intake::Armed, ..Recorder::default() });
    let now = Instant::now() + Duration::from_secs(2);
    bench.run(now, true);
    assert_eq!(calls(&left), ["upkeep", "take_in", "upkeep"]);
    poll(&polled);
    bench.task.run(bench.core.roster(), vec![0], now);
    assert_eq!(calls(&left), DRIVEN);
    bench.run(now + Duration::from_millis(30), true);
    assert_eq!(calls(&left), ["upkeep", "take_in", "upkeep"]);
}

#[test]
fn a_worker_in_a_long_call_holds_no_other_up_and_does_its_own_upkeep() {
    let (now, mut bench) = (Instant::now(), Bench::new(Progress::MANUAL));
    let [busy, other] = [(); 2].map(|()| bench.worker(Recorder::default()));
    let call = busy.lock();
    std::thread::scope(|scope| scope.spawn(|| bench.run(now, true)).join().unwrap());
    assert_eq!((call.endpoints.calls.len(), calls(&other)), (0, vec!["upkeep"]));
    drop(call);
    assert_eq!((calls(&busy), calls(&busy)), (vec!["upkeep"], vec![]));
}

#[test]
fn at_exit_held_output_gets_upkeep() {
    let (now, mut bench) = (Instant::now(), Bench::new(Progress::MANUAL));
    let idle = bench.worker(Recorder::default());
    let is_finished = finish(&mut idle.lock(), now);
    assert_eq!((is_finished, calls(&idle)), (true, vec![]));

    let busy = bench.worker(Recorder { holds_output: true, ..Recorder::default() });
    let is_finished = finish(&mut busy.lock(), now);
    assert_eq!((is_finished, calls(&busy)), (false, vec!["upkeep"]));
}
