//! Waiting without spinning, for threads and for tasks.

use std::future::poll_fn;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use async_io::{Async, Timer};
use rustix::event::{PollFd, PollFlags};

/// How often to look again at what no descriptor reports.
pub(super) const TICK: Duration = Duration::from_millis(1);

/// About the cost of falling asleep and being woken, so waiting never costs twice the least it could.
const POLL_BEFORE_SLEEP: Duration = Duration::from_micros(50);

pub(super) const POLLS_BETWEEN_CLOCK_READINGS: u32 = 32;

/// One thread's wait: it polls for a short while, and then sleeps.
pub(crate) struct Waiting {
    pub(super) deadline: Option<Instant>,
    polls: u32,
    since: Option<Instant>,
}

impl Waiting {
    #[inline]
    pub(crate) fn until(deadline: Option<Instant>) -> Self {
        Self { deadline, polls: 0, since: None }
    }

    /// Counts a fruitless poll, and says whether it is time to look at the clock.
    #[inline]
    pub(crate) fn is_due(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.polls.is_multiple_of(POLLS_BETWEEN_CLOCK_READINGS)
    }

    pub(super) fn has_polled_enough(&mut self, now: Instant) -> bool {
        now - *self.since.get_or_insert(now) >= POLL_BEFORE_SLEEP
    }

    pub(super) fn restart(&mut self) {
        self.since = None;
    }
}

/// Sleeps until a descriptor is readable, the timeout passes or a signal arrives.
pub(super) fn sleep_on<'a>(
    descriptors: impl Iterator<Item = BorrowedFd<'a>>,
    timeout: Option<Duration>,
) {
    let watched = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
    // The caller looks again whatever ended the sleep.
    let _ = rustix::event::poll(&mut watched.collect::<Vec<_>>(), timeout.as_ref());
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
pub(crate) struct Alarm {
    sources: Vec<Async<OwnedFd>>,
    /// Some queue has no descriptor that could be watched, so only the clock is left.
    partial: bool,
    tick: Timer,
}

impl Alarm {
    pub(crate) fn new<'a>(
        descriptors: impl ExactSizeIterator<Item = Option<BorrowedFd<'a>>>,
    ) -> Self {
        let wanted = descriptors.len();
        let watch = |fd: BorrowedFd<'_>| Async::new_nonblocking(fd.try_clone_to_owned()?);
        let sources: Vec<_> = descriptors.filter_map(|fd| watch(fd?).ok()).collect();
        Self { partial: sources.len() < wanted, sources, tick: Timer::never() }
    }

    /// Has the task woken by the next event, or with `tick` after a moment at the latest.
    pub(crate) fn set(&mut self, context: &mut Context<'_>, tick: bool) {
        let mut tick = tick || self.partial;
        for source in &self.sources {
            // A first answer may report an event that the caller has dealt with already.
            tick |= (0..2).all(|_| source.poll_readable(context).is_ready());
        }
        while tick {
            self.tick.set_after(TICK);
            tick = Pin::new(&mut self.tick).poll(context).is_ready();
        }
    }
}
