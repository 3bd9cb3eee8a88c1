//! Event queues. Anyone may push to one, from any thread and under any worker's lock.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use weft_api::{Errno, Event, EventFailure, EventQueue, Result, Waitable, headroom};

use crate::roster::AnyDomain;
use crate::sleep::deadline_after;
use crate::waiters::Waiters;
use weft_runtime::{Wakeup, sleep_on};

/// Peeking copies an event. Up to this length, that is left to the spare memory.
const LONG_EVENT: usize = 64 << 10;

/// How many workers one read drives, at most. They take turns.
const POLLED: usize = 8;

/// An event queue. Its sleepers rely on the service thread to drive the workers that feed it, so
/// that a thread which waits for connections is not woken by every message.
pub struct Events {
    contents: Mutex<Contents>,
    /// Readable while there are entries, also for programs that do not call `fi_trywait`.
    exported: Arc<Wakeup>,
    /// Taken to report a request; see [`hold_requests`](Self::hold_requests).
    requests: Mutex<()>,
}

#[derive(Default)]
struct Contents {
    entries: VecDeque<Result<Event, EventFailure>>,
    /// The workers that feed it, each by its domain and serial. The next to be driven is first.
    sources: VecDeque<(Weak<dyn AnyDomain>, u64)>,
    waiters: Waiters,
}

impl Contents {
    /// Tells the service thread of a new sleeper. For each domain, a visit to one worker does that.
    fn announce_sleeper(&self) {
        // The first stands apart, so that a queue of one domain allocates nothing.
        let (mut first, mut others) = (None::<&Weak<dyn AnyDomain>>, Vec::new());
        for (domain, serial) in &self.sources {
            if !first.iter().chain(&others).any(|told| told.ptr_eq(domain))
                && domain.upgrade().is_some_and(|domain| domain.prompt(*serial))
            {
                others.extend(first.replace(domain));
            }
        }
    }
}

impl Events {
    /// An empty queue.
    pub fn new() -> Result<Arc<Self>> {
        headroom::charge(headroom::SMALL_OBJECT)?;
        let exported = Arc::new(Wakeup::new()?);
        Ok(Arc::new(Self { contents: Mutex::default(), exported, requests: Mutex::default() }))
    }

    /// Reports an event.
    pub fn push(&self, event: Event) {
        let _held = matches!(event, Event::Request { .. }).then(|| self.hold_requests());
        self.append(Ok(event));
    }

    /// Makes new requests wait. A peer may ask again as soon as it is accepted, and servers expect
    /// to hear of the first connection before the second request.
    pub fn hold_requests(&self) -> MutexGuard<'_, ()> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reports a failure.
    pub fn fail(&self, failure: EventFailure) {
        self.append(Err(failure));
    }

    fn append(&self, entry: Result<Event, EventFailure>) {
        self.add(&mut self.contents(), entry);
    }

    fn add(&self, contents: &mut Contents, entry: Result<Event, EventFailure>) {
        contents.entries.push_back(entry);
        contents.waiters.wake();
        self.exported.raise();
    }

    fn remove(&self, contents: &mut Contents, index: usize) -> Option<Result<Event, EventFailure>> {
        if contents.entries.len() == 1 {
            self.exported.lower();
        }
        contents.entries.remove(index)
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The contents, after driving the sources if there were none.
    fn polled(&self) -> MutexGuard<'_, Contents> {
        let mut contents = self.contents();
        let count = if contents.entries.is_empty() { contents.sources.len() } else { 0 };
        for _ in 0..count.min(POLLED) {
            let Some((domain, serial)) = contents.sources.pop_front() else { break };
            // Sources push under their own locks, so ours is not held meanwhile.
            drop(contents);
            let is_open = domain.upgrade().is_some_and(|domain| domain.poll(serial));
            contents = self.contents();
            contents.sources.extend(is_open.then_some((domain, serial)));
        }
        contents
    }

    pub(crate) fn add_source(&self, domain: Weak<dyn AnyDomain>, serial: u64) {
        self.contents().sources.push_back((domain, serial));
    }

    pub(crate) fn has_sleepers(&self) -> bool {
        self.contents().waiters.has_sleepers()
    }
}

impl EventQueue for Events {
    fn read(&self, peek: bool) -> Result<Option<Event>> {
        let contents = &mut *self.polled();
        match contents.entries.front() {
            None => Ok(None),
            Some(Err(_)) => Err(Errno::EAVAIL.into()),
            Some(Ok(event @ Event::Other { bytes, .. })) if peek && bytes.len() > LONG_EVENT => {
                headroom::charge(bytes.len()).map(|()| Some(event.clone()))
            }
            Some(Ok(event)) if peek => Ok(Some(event.clone())),
            Some(Ok(_)) => Ok(self.remove(contents, 0).and_then(Result::ok)),
        }
    }

    fn read_failure(&self, peek: bool) -> Option<EventFailure> {
        let contents = &mut *self.contents();
        let index = contents.entries.iter().position(Result::is_err)?;
        if peek {
            contents.entries[index].clone().err()
        } else {
            self.remove(contents, index)?.err()
        }
    }

    fn write(&self, kind: u32, bytes: &[u8]) -> Result<()> {
        let mut copy = Vec::new();
        headroom::reserve(&mut copy, bytes.len().max(1))?;
        copy.extend_from_slice(bytes);
        let contents = &mut *self.contents();
        // Providers' events cannot be refused, so some room is left for them.
        let room = 1 + contents.entries.len() / 8;
        headroom::reserve_deque(&mut contents.entries, room)?;
        self.add(contents, Ok(Event::Other { kind, bytes: copy }));
        Ok(())
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let deadline = deadline_after(timeout);
        loop {
            let mut contents = self.polled();
            if !contents.entries.is_empty() {
                return Ok(());
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Err(Errno::ETIMEDOUT.into());
            }
            let wakeup = contents.waiters.lend()?;
            contents.announce_sleeper();
            drop(contents);
            let slept = sleep_on(&mut [PollFd::new(&wakeup, PollFlags::IN)], deadline);
            self.contents().waiters.take_back(wakeup);
            slept?;
        }
    }
}

impl Waitable for Events {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.exported.as_fd())
    }

    fn try_wait(&self) -> Result<()> {
        let mut contents = self.polled();
        if !contents.entries.is_empty() {
            return Err(Errno::EAGAIN.into());
        }
        contents.waiters.arm(&self.exported);
        contents.announce_sleeper();
        Ok(())
    }
}
