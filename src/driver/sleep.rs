//! Waiting without spinning, for threads and for tasks.

use std::future::poll_fn;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use async_io::{Async, Timer};
use rustix::event::{PollFd, PollFlags};
use weft_api::{Errno, Waitable};

use crate::raw::Parts;

/// How often to poll for what no descriptor reports.
const TICK: Duration = Duration::from_millis(1);

/// An endpoint's completion queue and event queue, as things to sleep on.
pub(super) struct WaitSet<'a> {
    completions: &'a dyn Waitable,
    events: Option<&'a dyn Waitable>,
}

impl<'a> WaitSet<'a> {
    pub(super) fn of(parts: &'a Parts) -> Self {
        let events = parts.events.as_deref().map(|events| events as &dyn Waitable);
        Self { completions: &*parts.queue, events }
    }

    fn queues(&self) -> impl Iterator<Item = &'a dyn Waitable> {
        [self.completions].into_iter().chain(self.events)
    }

    /// Prepares the descriptors for a sleep. Returns false if there is something to read.
    pub(super) fn arm(&self) -> bool {
        !self.queues().any(|queue| queue.try_wait().is_err_and(|e| e.errno() == Errno::EAGAIN))
    }

    /// Sleeps until a descriptor is readable, the deadline passes or a signal arrives. With `tick`,
    /// or if a queue has no descriptor, it sleeps for a [`TICK`] at most.
    pub(super) fn sleep(&self, deadline: Option<Instant>, tick: bool) {
        let descriptors = self.queues().filter_map(|queue| queue.descriptor().ok());
        let mut watched: Vec<_> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let tick = (tick || watched.len() < self.queues().count()).then_some(TICK);
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = tick.into_iter().chain(left).min().and_then(|time| time.try_into().ok());
        // The caller polls again whatever ended the sleep.
        let _ = rustix::event::poll(&mut watched, timeout.as_ref());
    }

    pub(super) fn readiness(&self) -> Readiness {
        Readiness::new(self.queues().map(|queue| queue.descriptor().ok()))
    }
}

/// Runs `poll` as a task on this thread. `None` says that the deadline came first.
pub(crate) fn block_on<R>(
    deadline: Option<Instant>,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<R>,
) -> Option<R> {
    let mut timer = deadline.map_or_else(Timer::never, Timer::at);
    async_io::block_on(poll_fn(|context| match poll(context) {
        Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
        Poll::Pending => Pin::new(&mut timer).poll(context).map(|_| None),
    }))
}

/// Wakes a task when a provider's descriptors are readable.
pub(crate) struct Readiness {
    sources: Vec<Async<OwnedFd>>,
    /// Some queue has no descriptor that could be watched, so it must be polled at each tick.
    partial: bool,
    tick: Timer,
}

impl Readiness {
    pub(crate) fn new<'a>(descriptors: impl IntoIterator<Item = Option<BorrowedFd<'a>>>) -> Self {
        let watch = |fd: BorrowedFd<'_>| Async::new_nonblocking(fd.try_clone_to_owned()?);
        let sources: Vec<_> = descriptors.into_iter().map(|fd| watch(fd?).ok()).collect();
        let partial = sources.iter().any(Option::is_none);
        Self { sources: sources.into_iter().flatten().collect(), partial, tick: Timer::never() }
    }

    /// Has the task woken by the next event, or with `tick` after a [`TICK`] at the latest.
    pub(crate) fn register(&mut self, context: &mut Context<'_>, tick: bool) {
        let mut tick = tick || self.partial;
        for source in &self.sources {
            // The first poll may report an event that the caller has dealt with. The second registers.
            tick |= (0..2).all(|_| source.poll_readable(context).is_ready());
        }
        while tick {
            self.tick.set_after(TICK);
            tick = Pin::new(&mut self.tick).poll(context).is_ready();
        }
    }
}
