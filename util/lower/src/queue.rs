//! A completion queue of the provider below.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use weft_api::{CompletionQueue, Context, Error, Failure, Flags, PeerId, Resource, Result, stack};

use crate::contexts::Contexts;

/// An operation that the provider has ended, and whose slot it has given back.
///
/// Only a [`LowerQueue`] makes one. Hand it to the slots before they are dropped, or not at all.
#[derive(Debug)]
pub struct Completed {
    context: Context,
    len: usize,
    /// The immediate data of a peer's write, which has taken this receive.
    written: Option<u32>,
    report: Report,
}

/// How an operation ended. Unlike a [`Completed`], it has no power over a slot.
#[derive(Debug)]
pub struct Report {
    source: PeerId,
    failure: Option<Fault>,
}

/// What a layer needs of a [`Failure`]. It is small enough not to be boxed, since on EFA a send that
/// fails is everyday flow control.
#[derive(Debug)]
pub struct Fault {
    /// Why the operation failed.
    pub error: Error,
    /// Whether it was a receive.
    pub is_receive: bool,
    /// As [`Failure::data`].
    pub data: Box<[u8]>,
}

impl Completed {
    /// The operation's context.
    #[inline]
    pub fn context(&self) -> Context {
        self.context
    }

    /// The number that its slots were given, which tells apart the endpoints that share a queue.
    ///
    /// # Safety
    /// All operations in the queue were posted through slots or transfers, and those are still alive.
    #[inline]
    pub unsafe fn owner(&self) -> Option<u32> {
        // SAFETY: the caller's promise.
        unsafe { Contexts::owner_of(self.context) }
    }

    /// The length and the immediate data of a peer's write, if that is what took this receive.
    #[inline]
    pub fn written(&self) -> Option<(usize, u32)> {
        self.written.map(|data| (self.len, data))
    }

    /// How it ended.
    #[inline]
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Uses it up, so that it cannot be presented again once its slot is posted anew.
    #[inline]
    pub fn into_report(self) -> Report {
        self.report
    }

    #[inline]
    pub(crate) fn reported_len(&self) -> usize {
        self.len
    }
}

impl Report {
    /// The sender of a message, if that was asked for and is known.
    #[inline]
    pub fn source(&self) -> Option<PeerId> {
        (self.source != PeerId::ANY).then_some(self.source)
    }

    /// What the provider reported, if it failed.
    #[inline]
    pub fn failure(&self) -> Option<&Fault> {
        self.failure.as_ref()
    }

    /// Whether it succeeded.
    #[inline]
    pub fn outcome(&self) -> Result<()> {
        self.failure().map_or(Ok(()), |failure| Err(failure.error.clone()))
    }
}

/// A completion queue with a descriptor to sleep on.
pub struct LowerQueue(Arc<dyn CompletionQueue>);

impl LowerQueue {
    pub(crate) fn new(queue: Arc<dyn CompletionQueue>) -> Self {
        Self(queue)
    }

    pub(crate) fn resource(&self) -> Resource {
        Resource::CompletionQueue(self.0.clone())
    }

    /// Hands over up to `BATCH` completions, or else the failures that are next. Returns how many.
    #[inline]
    pub fn read<const BATCH: usize>(&self, each: impl FnMut(Completed)) -> usize {
        stack::switched(|| self.read_batch::<BATCH>(&mut [], each))
    }

    /// The same, with the [`source`](Report::source) of each message.
    #[inline]
    pub fn read_with_sources<const BATCH: usize>(&self, each: impl FnMut(Completed)) -> usize {
        stack::switched(|| self.read_batch::<BATCH>(&mut [PeerId::ANY; BATCH], each))
    }

    #[inline]
    fn read_batch<const BATCH: usize>(
        &self,
        sources: &mut [PeerId],
        mut each: impl FnMut(Completed),
    ) -> usize {
        let mut entries = [MaybeUninit::uninit(); BATCH];
        let Ok(entries) = self.0.read(&mut entries, sources) else {
            return self.read_failures(&mut each);
        };
        for (index, entry) in entries.iter().enumerate() {
            let source = sources.get(index).copied().unwrap_or(PeerId::ANY);
            let report = Report { source, failure: None };
            let written = entry.flags.contains(Flags::REMOTE_WRITE).then_some(entry.data as u32);
            each(Completed { context: entry.context, len: entry.len, written, report });
        }
        entries.len()
    }

    #[cold]
    fn read_failures(&self, each: &mut dyn FnMut(Completed)) -> usize {
        let mut count = 0;
        while let Some(Failure { completion, error, data, .. }) = self.0.read_failure() {
            let (context, len) = (completion.context, completion.len);
            let is_receive = completion.flags.contains(Flags::RECV);
            let failure = Some(Fault { error, is_receive, data: data.into() });
            let report = Report { source: PeerId::ANY, failure };
            each(Completed { context, len, written: None, report });
            count += 1;
        }
        count
    }

    /// The descriptor to sleep on.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.0.descriptor()
    }

    /// Prepares to sleep on the descriptor. Returns false if there is something to read already.
    pub fn arm(&self) -> bool {
        self.0.try_wait().is_ok()
    }

    /// Wakes whoever sleeps on the descriptor.
    pub fn signal(&self) -> Result<()> {
        self.0.signal()
    }
}
