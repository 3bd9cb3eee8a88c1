//! Where an operation's outcome goes.

use weft_api::{Completion, Context, Error, Failure, Flags, PeerId, Result};
use weft_domain::{CounterId, QueueId, Resources};

/// Tells a transmit context of a scalable endpoint from all others. The default is no such context.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct TxId(pub u32);

/// The queue and the counter bound for one kind of operation.
#[derive(Clone, Copy, Default)]
pub struct Reporter {
    pub queue: Option<QueueId>,
    pub selective: bool,
    pub counter: Option<CounterId>,
    pub tx: TxId,
}

/// Whose rules an operation completes by.
#[derive(Clone, Copy)]
pub enum CompletionRules {
    Endpoint,
    /// The deferred work queue, with the counter that it was given.
    WorkQueue(Option<CounterId>),
}

impl Reporter {
    #[inline(always)]
    pub fn under(self, rules: CompletionRules) -> Self {
        match rules {
            CompletionRules::Endpoint => self,
            CompletionRules::WorkQueue(counter) => Self { selective: true, counter, ..self },
        }
    }

    /// The report of an operation of this `kind` that was posted with `flags`.
    #[inline(always)]
    pub fn report(self, context: Context, kind: Flags, flags: Flags) -> Report {
        let writes_entry = !flags.contains(Flags::SILENT)
            && (!self.selective || flags.contains(Flags::COMPLETION));
        Report {
            queue: self.queue,
            counter: self.counter,
            writes_entry,
            is_cancelled: false,
            context,
            kind,
            tx: self.tx,
        }
    }

    /// Checks that its queue can take the entry of a new operation. With `holds_back`, an
    /// application that has left too much unread must read first.
    #[inline(always)]
    pub fn admit(&self, resources: &mut Resources, holds_back: bool) -> Result<()> {
        match self.queue {
            Some(queue) if holds_back => resources[queue].admit(),
            Some(queue) => resources[queue].admit_without_limit(),
            None => Ok(()),
        }
    }
}

/// The duty to report one operation, which doing so uses up. A failure always writes an entry.
#[derive(Default)]
pub struct Report {
    pub queue: Option<QueueId>,
    pub counter: Option<CounterId>,
    pub writes_entry: bool,
    /// Whether the application has tried to cancel it, after it had begun.
    pub is_cancelled: bool,
    pub context: Context,
    pub kind: Flags,
    pub tx: TxId,
}

impl Report {
    #[inline(always)]
    pub fn entry(&self) -> Completion {
        Completion { context: self.context, flags: self.kind, ..Completion::default() }
    }

    /// Reports to nobody from now on.
    pub fn disown(&mut self) {
        *self = Self { kind: self.kind, ..Self::default() };
    }

    /// A second report of its operation, for a failure that comes after this one has succeeded.
    pub fn for_late_failure(&self) -> Self {
        Self { queue: self.queue, kind: self.kind, tx: self.tx, ..Self::default() }
    }

    /// Whether the application can tell when it has succeeded.
    #[inline(always)]
    pub fn shows_success(&self) -> bool {
        self.writes_entry && self.queue.is_some() || self.counter.is_some()
    }

    /// Reports a transmit operation that moved `len` bytes.
    #[inline(always)]
    pub fn succeed(self, resources: &mut Resources, len: usize) {
        let entry = Completion { len, ..self.entry() };
        self.succeed_with(resources, entry, PeerId::ANY);
    }

    #[inline(always)]
    pub fn succeed_with(self, resources: &mut Resources, entry: Completion, source: PeerId) {
        if let (true, Some(queue)) = (self.writes_entry, self.queue) {
            resources[queue].push(entry, source);
        }
        if let Some(counter) = self.counter {
            resources[counter].count(entry.len);
        }
    }

    #[inline(always)]
    pub fn finish(self, resources: &mut Resources, len: usize, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.succeed(resources, len),
            Err(error) => self.fail(resources, error),
        }
    }

    pub fn fail(self, resources: &mut Resources, error: Error) {
        let failure = Failure::new(self.entry(), error);
        self.fail_with(resources, failure);
    }

    #[cold]
    pub fn fail_with(self, resources: &mut Resources, failure: Failure) {
        if let Some(queue) = self.queue {
            resources[queue].fail(if self.is_cancelled { failure.after_cancel() } else { failure });
        }
        if let Some(counter) = self.counter {
            resources[counter].count_error();
        }
    }
}

/// The queues and counters of several contexts, each once.
#[derive(Default)]
pub struct Audience {
    queues: Vec<QueueId>,
    counters: Vec<CounterId>,
}

impl Audience {
    pub fn add(&mut self, Reporter { queue, counter, .. }: Reporter) {
        self.queues.extend(queue.filter(|queue| !self.queues.contains(queue)));
        self.counters.extend(counter.filter(|counter| !self.counters.contains(counter)));
    }

    pub fn tell(&self, resources: &mut Resources, failure: impl Fn() -> Failure) {
        self.queues.iter().for_each(|&queue| resources[queue].fail(failure()));
        self.counters.iter().for_each(|&counter| resources[counter].count_error());
    }
}

/// The counters of the accesses that peers make.
#[derive(Clone, Copy, Default)]
pub struct RemoteCounters {
    pub read: Option<CounterId>,
    pub write: Option<CounterId>,
}

impl RemoteCounters {
    #[inline]
    pub fn count(self, resources: &mut Resources, wrote: bool, len: usize) {
        if let Some(counter) = if wrote { self.write } else { self.read } {
            resources[counter].count(len);
        }
    }
}

/// `FI_TAGGED` or `FI_MSG`, for an operation that was posted with `flags`.
#[inline(always)]
pub fn message_kind(flags: Flags) -> Flags {
    if flags.contains(Flags::TAGGED) { Flags::TAGGED } else { Flags::MSG }
}
