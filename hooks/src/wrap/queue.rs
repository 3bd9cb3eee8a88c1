//! Completion queues, counters and event queues.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use weft_api::{
    Completion, CompletionQueue, Counter, Event, EventFailure, EventQueue, Failure, PeerId, Result,
    Waitable,
};

use super::Hooked;

pub struct HookedQueue {
    /// What the application reads; endpoints are bound to `queue`.
    reader: Arc<dyn CompletionQueue>,
    pub queue: Hooked<dyn CompletionQueue>,
}

impl HookedQueue {
    pub fn new(queue: Hooked<dyn CompletionQueue>) -> Self {
        Self { reader: queue.tag.observer().intercept(queue.inner.clone()), queue }
    }
}

impl Waitable for HookedQueue {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.reader.descriptor()
    }

    fn try_wait(&self) -> Result<()> {
        self.queue.tag.arm(|| self.reader.try_wait())
    }
}

impl CompletionQueue for HookedQueue {
    fn read<'a>(
        &self,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
    ) -> Result<&'a mut [Completion]> {
        let tag = &self.queue.tag;
        let completions =
            tag.poll("cq_read", || self.reader.read(entries, sources), |found| found.len())?;
        for completion in &*completions {
            tag.observer().completed(tag.object, completion, None);
        }
        Ok(completions)
    }

    fn read_failure(&self) -> Option<Failure> {
        let tag = &self.queue.tag;
        let read = || Ok(self.reader.read_failure());
        let failure = tag.poll("cq_readerr", read, |failure| failure.iter().len()).ok()??;
        tag.observer().completed(tag.object, &failure.completion, Some(&failure.error));
        Some(failure)
    }

    fn wait(&self, threshold: usize, timeout: Option<Duration>) -> Result<()> {
        let wait = || self.reader.wait(threshold, timeout);
        self.queue.tag.wait("cq_sread", format_args!("threshold {threshold}"), wait)
    }

    fn signal(&self) -> Result<()> {
        self.queue.tag.control("cq_signal", format_args!(""), || self.reader.signal())
    }
}

pub struct HookedCounter {
    pub counter: Hooked<dyn Counter>,
    /// The successes and the failures when last read: a change is progress.
    seen: [AtomicU64; 2],
}

impl HookedCounter {
    pub fn new(counter: Hooked<dyn Counter>) -> Self {
        Self { counter, seen: Default::default() }
    }

    fn poll(&self, name: &'static str, seen: &AtomicU64, read: fn(&dyn Counter) -> u64) -> u64 {
        let value = || Ok(read(&*self.counter.inner));
        let changed = |value: &u64| usize::from(seen.swap(*value, Ordering::Relaxed) != *value);
        self.counter.tag.poll(name, value, changed).expect("no observer fails a poll")
    }

    fn change(
        &self,
        name: &'static str,
        value: u64,
        change: fn(&dyn Counter, u64) -> Result<()>,
    ) -> Result<()> {
        let Hooked { inner, tag } = &self.counter;
        tag.control(name, format_args!("{value}"), || change(&**inner, value))
    }
}

impl Waitable for HookedCounter {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.counter.inner.descriptor()
    }

    fn try_wait(&self) -> Result<()> {
        self.counter.tag.arm(|| self.counter.inner.try_wait())
    }
}

impl Counter for HookedCounter {
    fn read(&self) -> u64 {
        self.poll("cntr_read", &self.seen[0], Counter::read)
    }

    fn read_errors(&self) -> u64 {
        self.poll("cntr_readerr", &self.seen[1], Counter::read_errors)
    }

    fn add(&self, value: u64) -> Result<()> {
        self.change("cntr_add", value, Counter::add)
    }

    fn set(&self, value: u64) -> Result<()> {
        self.change("cntr_set", value, Counter::set)
    }

    fn add_errors(&self, value: u64) -> Result<()> {
        self.change("cntr_adderr", value, Counter::add_errors)
    }

    fn set_errors(&self, value: u64) -> Result<()> {
        self.change("cntr_seterr", value, Counter::set_errors)
    }

    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<()> {
        let wait = || self.counter.inner.wait(threshold, timeout);
        self.counter.tag.wait("cntr_wait", format_args!("threshold {threshold}"), wait)
    }
}

impl Waitable for Hooked<dyn EventQueue> {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.inner.descriptor()
    }

    fn try_wait(&self) -> Result<()> {
        self.tag.arm(|| self.inner.try_wait())
    }
}

impl EventQueue for Hooked<dyn EventQueue> {
    fn read(&self, peek: bool) -> Result<Option<Event>> {
        self.tag.poll("eq_read", || self.inner.read(peek), |event| event.iter().len())
    }

    fn read_failure(&self, peek: bool) -> Option<EventFailure> {
        let read = || Ok(self.inner.read_failure(peek));
        self.tag.poll("eq_readerr", read, |failure| failure.iter().len()).ok()?
    }

    fn write(&self, kind: u32, bytes: &[u8]) -> Result<()> {
        self.tag.control("eq_write", format_args!("event {kind}"), || self.inner.write(kind, bytes))
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        self.tag.wait("eq_sread", format_args!(""), || self.inner.wait(timeout))
    }
}
