//! Work that waits for a counter: triggered operations and the deferred work queue.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{RangeBounds, RangeInclusive};
use std::time::{Duration, Instant};

use weft_api::{
    Atomic, Buffers, Context, Errno, Flags, Message, Operation, RemoteSegment, Result, Rma,
};
use weft_domain::{CounterId, Resources};

use crate::completion::{Bindings, Report, message_kind};
use crate::device::Devices;
use crate::endpoint::EndpointSet;
use crate::memory::Buffer;
use crate::post;
use crate::rma::{AtomicBuffers, atomic_report};

/// The counter, the threshold, and the order of arrival.
type Due = (CounterId, u64, u64);

/// The places of one counter's jobs.
fn of(trigger: CounterId) -> RangeInclusive<Due> {
    (trigger, 0, 0)..=(trigger, u64::MAX, u64::MAX)
}

/// Room usually comes with input, which wakes a sleeper; but another call may have read that.
const RETRY: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct TriggerQueue {
    jobs: BTreeMap<Due, Job>,
    /// For cancelling: the context of each, and its place.
    by_id: BTreeSet<(usize, Option<Due>)>,
    /// The jobs that found no room when they were last tried.
    stalled: Vec<Due>,
    added: u64,
}

pub struct Job {
    pub id: Context,
    /// For such work, failed operations count towards the threshold too.
    pub from_work_queue: bool,
    pub action: Action,
}

pub enum Action {
    Post(Bindings, Box<Saved>),
    Set(CounterId, u64),
    Add(CounterId, u64),
}

/// An operation that owns its lists.
pub struct Saved {
    /// Its lists are empty; these fields stand for them.
    operation: Operation<'static>,
    buffers: AtomicBuffers,
    remote: Vec<RemoteSegment>,
}

impl Saved {
    /// # Safety
    /// As for posting the operation.
    pub unsafe fn new(operation: &Operation<'_>, devices: Option<&Devices>) -> Result<Box<Self>> {
        let none = Buffers::default();
        let bare_message = |message: &Message<'_>| Message {
            buffers: none,
            flags: message.flags - Flags::TRIGGER,
            ..*message
        };
        let bare_rma = |rma: &Rma<'_>| Rma {
            buffers: none,
            remote: &[],
            flags: rma.flags - Flags::TRIGGER,
            ..*rma
        };
        let (bare, local, remote, flags) = match operation {
            Operation::Send(send) => (
                Operation::Send(bare_message(send)),
                [send.buffers, none, none],
                &[][..],
                send.flags,
            ),
            Operation::Recv(recv) => (
                Operation::Recv(bare_message(recv)),
                [recv.buffers, none, none],
                &[][..],
                Flags::empty(),
            ),
            Operation::Read(rma) => (
                Operation::Read(bare_rma(rma)),
                [rma.buffers, none, none],
                rma.remote,
                Flags::empty(),
            ),
            Operation::Write(rma) => {
                (Operation::Write(bare_rma(rma)), [rma.buffers, none, none], rma.remote, rma.flags)
            }
            Operation::Atomic(atomic) => {
                let Atomic { rma, class, datatype, op, compare, result } = atomic;
                let bare = Atomic {
                    rma: bare_rma(rma),
                    class: *class,
                    datatype: *datatype,
                    op: *op,
                    compare: none,
                    result: none,
                };
                (Operation::Atomic(bare), [rma.buffers, *compare, *result], rma.remote, rma.flags)
            }
        };
        if flags.contains(Flags::INJECT) {
            return Err(Errno::EBADFLAGS.because(
                "deferred work reads its buffer when it starts, so it cannot be injected",
            ));
        }
        // SAFETY: the caller's promise.
        let [operand, compare, result] =
            local.map(|buffers| unsafe { Buffer::new(&buffers, devices) });
        let buffers = AtomicBuffers { operand: operand?, compare: compare?, result: result? };
        Ok(Box::new(Self { operation: bare, buffers, remote: remote.to_vec() }))
    }

    fn post(
        &self,
        set: &mut EndpointSet,
        resources: &mut Resources,
        bindings: &Bindings,
    ) -> Result<()> {
        let (buffer, remote) = (&self.buffers.operand, &self.remote[..]);
        match self.operation {
            Operation::Send(message) => post::send(set, resources, bindings, &message, buffer),
            Operation::Recv(message) => post::receive(set, resources, bindings, &message, *buffer),
            Operation::Read(rma) => {
                post::read(set, resources, bindings, &Rma { remote, ..rma }, buffer)
            }
            Operation::Write(rma) => {
                post::write(set, resources, bindings, &Rma { remote, ..rma }, buffer)
            }
            Operation::Atomic(atomic) => {
                let atomic = Atomic { rma: Rma { remote, ..atomic.rma }, ..atomic };
                post::atomic(set, resources, bindings, &atomic, &self.buffers)
            }
        }
    }

    /// For an operation that never got as far as being posted.
    fn report(&self, set: &EndpointSet, bindings: &Bindings) -> Report {
        let kind = |message: Message<'_>| message_kind(message.flags);
        let (reporter, kind, context) = match self.operation {
            Operation::Send(message) => {
                (bindings.send, kind(message) | Flags::SEND, message.context)
            }
            Operation::Recv(message) => {
                let reporter =
                    bindings.rx.map(|rx| set.worker.rx_contexts[rx].reporter()).unwrap_or_default();
                (reporter.under(bindings.rules), kind(message) | Flags::RECV, message.context)
            }
            Operation::Read(rma) => (bindings.read, Flags::RMA | Flags::READ, rma.context),
            Operation::Write(rma) => (bindings.write, Flags::RMA | Flags::WRITE, rma.context),
            Operation::Atomic(atomic) => {
                let (reporter, kind) = atomic_report(bindings, atomic.class);
                (reporter, kind, atomic.rma.context)
            }
        };
        reporter.report(context, kind, Flags::empty())
    }
}

impl TriggerQueue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Takes over the jobs of another worker, which wait for other counters.
    pub fn absorb(&mut self, other: Self) {
        self.jobs.extend(other.jobs);
        self.by_id.extend(other.by_id);
        self.stalled.extend(other.stalled);
        self.added = self.added.max(other.added);
    }

    pub fn add(&mut self, trigger: CounterId, threshold: u64, job: Job) {
        self.added += 1;
        self.insert((trigger, threshold, self.added), job);
    }

    fn insert(&mut self, due: Due, job: Job) {
        self.by_id.insert((job.id.0, Some(due)));
        self.jobs.insert(due, job);
    }

    fn remove(&mut self, due: Due) -> Option<Job> {
        self.jobs.remove(&due).inspect(|job| _ = self.by_id.remove(&(job.id.0, Some(due))))
    }

    /// Takes out the first chosen job with that context.
    pub fn take(&mut self, id: Context, chosen: impl Fn(&Job) -> bool) -> Option<Job> {
        let own = self.by_id.range((id.0, None)..).take_while(|(other, _)| *other == id.0);
        let due = own.filter_map(|&(_, due)| due).find(|due| chosen(&self.jobs[due]))?;
        self.remove(due)
    }

    fn discard(&mut self, places: impl RangeBounds<Due>, chosen: impl Fn(&Job) -> bool) {
        for (due, job) in self.jobs.extract_if(places, |_, job| chosen(job)) {
            self.by_id.remove(&(job.id.0, Some(due)));
        }
    }

    /// Drops the work queue's entries that wait for one counter.
    pub fn flush(&mut self, trigger: CounterId) {
        self.discard(of(trigger), |job| job.from_work_queue);
    }

    pub fn forget(&mut self, closing: impl Fn(&Bindings) -> bool) {
        self.discard(.., |job| matches!(&job.action, Action::Post(own, _) if closing(own)));
    }

    /// The first job after `after` that leads its counter's list and has reached its threshold.
    fn next_due(&self, resources: &Resources, mut after: Option<CounterId>) -> Option<Due> {
        loop {
            let (&due, job) = match after {
                Some(counter) => self.jobs.range((counter, u64::MAX, u64::MAX)..).next()?,
                None => self.jobs.first_key_value()?,
            };
            let counter = &resources[due.0];
            if counter.value().saturating_add(if job.from_work_queue {
                counter.errors()
            } else {
                0
            }) >= due.1
            {
                return Some(due);
            }
            after = Some(due.0);
        }
    }

    /// Whether some job could start that has not been tried.
    pub fn is_due(&self, resources: &Resources) -> bool {
        let next = |due: &Due| self.next_due(resources, Some(due.0));
        std::iter::successors(self.next_due(resources, None), next)
            .any(|due| !self.stalled.contains(&due))
    }

    pub fn next_attempt(&self, now: Instant) -> Option<Instant> {
        self.stalled.iter().any(|due| self.jobs.contains_key(due)).then(|| now + RETRY)
    }

    /// Starts all the work whose counter has reached its threshold.
    #[inline(never)]
    pub fn start_due(&mut self, set: &mut EndpointSet, resources: &mut Resources) {
        let mut blocked = None;
        self.stalled.clear();
        while let Some(due) = self.next_due(resources, blocked) {
            let Some(job) = self.remove(due) else { return };
            match &job.action {
                Action::Set(counter, value) => resources[*counter].set(*value),
                Action::Add(counter, value) => resources[*counter].add(*value),
                Action::Post(bindings, saved) => match saved.post(set, resources, bindings) {
                    Ok(()) => {}
                    Err(error) if error.errno() == Errno::EAGAIN => {
                        // It keeps its place, so that this counter's work starts in order.
                        self.insert(due, job);
                        self.stalled.push(due);
                        blocked = Some(due.0);
                    }
                    Err(error) => saved.report(set, bindings).fail(resources, error),
                },
            }
        }
    }

    /// Cancels a triggered operation that has not started.
    pub fn cancel(
        &mut self,
        set: &EndpointSet,
        resources: &mut Resources,
        bindings: &Bindings,
        context: Context,
    ) -> bool {
        let posted_here = |job: &Job| matches!(&job.action, Action::Post(own, _) if (own.endpoint, own.rx) == (bindings.endpoint, bindings.rx));
        let job = self.take(context, |job| !job.from_work_queue && posted_here(job));
        let Some(Job { action: Action::Post(bindings, saved), .. }) = job else { return false };
        saved.report(set, &bindings).fail(resources, Errno::ECANCELED.into());
        true
    }
}
