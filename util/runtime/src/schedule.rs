//! Which of the service thread's tasks run, and when it wakes next. This reads no clock and makes
//! no system call.

use std::sync::Arc;
use std::time::Instant;

/// The tasks in order of registration, each with what makes it run next.
pub struct Schedule<T> {
    entries: Vec<Entry<T>>,
}

struct Entry<T> {
    task: Arc<T>,
    /// The time that its last run asked for.
    deadline: Option<Instant>,
    /// Whether one of its descriptors was readable when the last sleep ended.
    readable: bool,
}

impl<T> Default for Schedule<T> {
    fn default() -> Self {
        Self { entries: Vec::new() }
    }
}

impl<T> Schedule<T> {
    /// Drops the tasks that are no longer in `registered`, and adds the new ones at its end.
    pub fn set_tasks(&mut self, registered: &[Arc<T>]) {
        let mut tasks = registered.iter().peekable();
        self.entries.retain(|entry| tasks.next_if(|task| Arc::ptr_eq(task, &entry.task)).is_some());
        let new = tasks.map(|task| Entry { task: task.clone(), deadline: None, readable: false });
        self.entries.extend(new);
    }

    pub fn tasks(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().map(|entry| &*entry.task)
    }

    /// Records whether each of [`tasks`](Self::tasks) has a readable descriptor.
    pub fn set_readable(&mut self, readable: impl IntoIterator<Item = bool>) {
        self.entries.iter_mut().zip(readable).for_each(|(entry, ready)| entry.readable = ready);
    }

    /// Runs each task whose deadline has come, or that is prompted: woken or readable. `run` is
    /// told whether it was prompted, and returns the task's next deadline.
    pub fn run_due(
        &mut self,
        now: Instant,
        take_woken: impl Fn(&T) -> bool,
        mut run: impl FnMut(&T, bool) -> Option<Instant>,
    ) {
        for entry in &mut self.entries {
            let prompted = take_woken(&entry.task) | std::mem::take(&mut entry.readable);
            if prompted || entry.deadline.is_some_and(|deadline| deadline <= now) {
                entry.deadline = run(&entry.task, prompted);
            }
        }
    }

    /// When to wake if nothing prompts a task sooner.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.entries.iter().filter_map(|entry| entry.deadline).min()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;
    use std::time::Duration;

    use super::*;

    /// Asks to run again after `period` milliseconds, or with zero not at all.
    struct Periodic {
        period: u64,
        woken: AtomicBool,
    }

    struct Simulation {
        schedule: Schedule<Periodic>,
        tasks: Vec<Arc<Periodic>>,
        start: Instant,
    }

    impl Simulation {
        fn new(periods: &[u64], woken: bool) -> Self {
            let task = |&period| Arc::new(Periodic { period, woken: woken.into() });
            let tasks: Vec<_> = periods.iter().map(task).collect();
            let mut schedule = Schedule::default();
            schedule.set_tasks(&tasks);
            Self { schedule, tasks, start: Instant::now() }
        }

        /// The periods of the tasks that run at that time, and whether each was prompted.
        fn run_at(&mut self, millis: u64) -> Vec<(u64, bool)> {
            let (now, mut runs) = (self.start + Duration::from_millis(millis), Vec::new());
            let take_woken = |task: &Periodic| task.woken.swap(false, Relaxed);
            self.schedule.run_due(now, take_woken, |task, prompted| {
                runs.push((task.period, prompted));
                (task.period > 0).then(|| now + Duration::from_millis(task.period))
            });
            runs
        }

        fn next_deadline(&self) -> Option<u128> {
            self.schedule.next_deadline().map(|deadline| (deadline - self.start).as_millis())
        }
    }

    #[test]
    fn a_task_first_runs_when_it_is_woken_or_readable() {
        let mut simulation = Simulation::new(&[5, 7], false);
        assert_eq!((simulation.run_at(1000), simulation.next_deadline()), (vec![], None));
        simulation.tasks[1].woken.store(true, Relaxed);
        assert_eq!(simulation.run_at(1000), [(7, true)]);
        simulation.schedule.set_readable([true, false]);
        assert_eq!(simulation.run_at(1001), [(5, true)]);
        assert_eq!(simulation.run_at(1002), []);
    }

    #[test]
    fn the_thread_wakes_for_the_earliest_deadline_and_runs_only_what_is_due() {
        let mut simulation = Simulation::new(&[5, 0, 7], true);
        assert_eq!(simulation.run_at(0).len(), 3);
        assert_eq!((simulation.run_at(4), simulation.next_deadline()), (vec![], Some(5)));
        assert_eq!(simulation.run_at(5), [(5, false)]);
        assert_eq!(simulation.next_deadline(), Some(7));
        assert_eq!(simulation.run_at(60), [(5, false), (7, false)]);
    }

    #[test]
    fn a_prompted_run_replaces_the_deadline() {
        let mut simulation = Simulation::new(&[5], true);
        simulation.run_at(0);
        simulation.tasks[0].woken.store(true, Relaxed);
        simulation.schedule.set_readable([true]);
        assert_eq!(simulation.run_at(3), [(5, true)]);
        assert_eq!((simulation.run_at(5), simulation.next_deadline()), (vec![], Some(8)));
    }

    #[test]
    fn tasks_keep_their_deadlines_as_others_come_and_go() {
        let mut simulation = Simulation::new(&[5, 7, 9], true);
        simulation.run_at(0);
        simulation.tasks.remove(0);
        simulation.tasks.push(Arc::new(Periodic { period: 20, woken: true.into() }));
        simulation.schedule.set_tasks(&simulation.tasks);
        assert_eq!(simulation.next_deadline(), Some(7));
        assert_eq!(simulation.run_at(8), [(7, false), (20, true)]);
    }
}
