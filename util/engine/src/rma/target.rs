//! The target's side of reads, writes and atomics. A refused access changes no memory, is answered
//! with an error, and leaves the link as it was.

use slab::Slab;
use weft_api::{Access, AtomicClass, AtomicOp, Completion, Errno, Flags, Result};
use weft_domain::Resources;
use weft_transport::LinkId;

use super::region::{Regions, Span};
use crate::completion::{EndpointId, RemoteCounters, RxBindings};
use crate::limits::{ATOMIC, UNREAD};
use crate::link::{Links, Outlet, Replies};
use crate::memory::{Outflow, Pool, RegionMemory, WORDWISE, take};
use crate::wire::{Arithmetic, Frame, Remote, Violation};

/// What stands in for the rest of a read whose region has closed.
static FILLER: [u8; 4096] = [0; 4096];

/// Serves peers for one endpoint. It has no state of its own, and borrows the owners that take part.
pub struct Target<'a> {
    pub endpoint: EndpointId,
    pub rx: &'a RxBindings,
    pub links: &'a mut Links,
    pub reads: &'a mut LongReads,
    pub regions: &'a mut Regions,
    pub pool: &'a mut Pool,
    pub resources: &'a mut Resources,
}

/// Where the payload of an access goes, if it did not come whole with its head.
pub enum Incoming {
    /// Into regions, piece by piece.
    Write(Remote, Span),
    /// A write that is stored once it is whole, so that no word of it is torn.
    ShortWrite(Remote, Vec<u8>),
    /// The inputs of an atomic operation, which is applied once they are whole.
    Atomic(Remote, Arithmetic, Vec<u8>),
    /// Nowhere.
    Refused(Errno),
}

/// An endpoint's answers to reads that are taken from their regions as their links have room.
#[derive(Default)]
pub struct LongReads(Slab<LongRead>);

struct LongRead {
    span: Span,
    counters: RemoteCounters,
    len: usize,
    sent: usize,
    /// Whether its region has closed. The rest is then filler, and its outcome an error.
    revoked: bool,
    /// All of a short one that had to wait its turn, since the link may cut a word in two.
    snapshot: Vec<u8>,
    outflow: Outflow,
}

impl LongReads {
    /// Drops those of a link that has closed.
    pub fn forget(&mut self, replies: &Replies) {
        replies.long_reads().for_each(|read| drop(self.0.remove(read as usize)));
    }

    /// Waits until none is being read from a device.
    pub fn release_device_memory(&mut self) {
        self.0.iter_mut().for_each(|(_, read)| read.outflow.end());
    }
}

impl Target<'_> {
    fn check(&mut self, remote: &Remote, rights: Access) -> Result<Span, Errno> {
        let binding = self.rx.contexts().get(usize::from(remote.context));
        let queue = remote.data.and(binding.ok_or(Errno::EADDRNOTAVAIL)?.reporter.queue);
        if queue.is_some_and(|queue| self.resources[queue].holds_successes(UNREAD)) {
            return Err(Errno::EOVERRUN);
        }
        self.regions.check(remote, rights, self.endpoint).inspect_err(|errno| {
            let (len, address) = (remote.len, remote.segments[0].address);
            tracing::info!("refused a peer's access to {len} bytes at {address:#x}: {errno}");
        })
    }

    /// The head of a write has arrived, and `bytes` follow. Takes its payload from them and answers,
    /// or says where the payload goes.
    pub fn write_arrived(
        &mut self,
        id: LinkId,
        remote: &Remote,
        bytes: &mut &[u8],
    ) -> Option<Incoming> {
        let whole = remote.len <= bytes.len();
        if !whole && remote.len <= WORDWISE {
            return Some(Incoming::ShortWrite(*remote, self.pool.take(remote.len)));
        }
        match self.check(remote, Access::REMOTE_WRITE) {
            Ok(span) if whole && !span.is_on_device() => {
                self.regions.write(&span, 0, take(bytes, remote.len), RegionMemory::write);
                self.write_ended(id, remote, &span, Ok(()));
                None
            }
            Ok(span) => Some(Incoming::Write(*remote, span)),
            Err(errno) => Some(Incoming::Refused(errno)),
        }
    }

    /// The same for an atomic operation.
    pub fn atomic_arrived(
        &mut self,
        id: LinkId,
        (remote, arithmetic): (&Remote, Arithmetic),
        bytes: &mut &[u8],
    ) -> Result<Option<(Incoming, usize)>, Violation> {
        let Arithmetic { class, datatype, op } = arithmetic;
        if remote.len > ATOMIC || !weft_atomics::supports(class, datatype, op) {
            return Err("an atomic operation that it should have refused");
        }
        let (operands, comparands) = arithmetic.inputs(remote.len);
        let len = operands + comparands;
        if len > bytes.len() {
            return Ok(Some((Incoming::Atomic(*remote, arithmetic, self.pool.take(len)), len)));
        }
        self.apply(id, remote, arithmetic, take(bytes, len));
        Ok(None)
    }

    /// All of a payload has arrived; `stored` says whether it reached its region. Answers it.
    pub fn payload_arrived(&mut self, id: LinkId, incoming: Incoming, stored: Result<()>) {
        match incoming {
            Incoming::Write(remote, span) => self.write_ended(id, &remote, &span, stored),
            Incoming::ShortWrite(remote, payload) => {
                match self.check(&remote, Access::REMOTE_WRITE) {
                    Ok(span) => {
                        let mut rest = &payload[..];
                        let stored = (self.regions.windows(&span))
                            .try_for_each(|window| window.store(take(&mut rest, window.len())));
                        self.write_ended(id, &remote, &span, stored);
                    }
                    Err(errno) => self.links.replies(id).answer(Err(errno)),
                }
                self.pool.give(payload);
            }
            Incoming::Atomic(remote, arithmetic, inputs) => {
                self.apply(id, &remote, arithmetic, &inputs);
                self.pool.give(inputs);
            }
            Incoming::Refused(errno) => self.links.replies(id).answer(Err(errno)),
        }
    }

    #[inline]
    fn write_ended(&mut self, id: LinkId, remote: &Remote, span: &Span, stored: Result<()>) {
        match &stored {
            Ok(()) => self.count(id, remote, span, (Flags::RMA, true)),
            Err(error) => tracing::warn!("a peer's write has failed: {error}"),
        }
        self.links.replies(id).answer(stored.map_err(|_| Errno::EIO));
    }

    pub fn read_arrived(&mut self, id: LinkId, remote: &Remote) {
        let (checked, len) = (self.check(remote, Access::REMOTE_READ), remote.len);
        let replies = self.links.replies(id);
        match checked {
            Ok(span) if replies.may_copy(len) && !span.is_on_device() || len == 0 => {
                let bytes = replies.push(Frame::Reply { len, last: true });
                self.regions.windows(&span).for_each(|window| window.append_to(bytes));
                self.count(id, remote, &span, (Flags::RMA, false));
            }
            Ok(span) => {
                let counters = self.rx.contexts()[usize::from(remote.context)].counters;
                let (snapshot, outflow) = Default::default();
                let read =
                    LongRead { span, counters, len, sent: 0, revoked: false, snapshot, outflow };
                replies.push_read(self.reads.0.insert(read) as u32, len);
            }
            Err(errno) => replies.answer(Err(errno)),
        }
    }

    /// Writes the next run of a long read, and says whether the link took all of that. After an
    /// error half a frame has left, and the rest cannot follow.
    pub fn write_read(&mut self, outlet: &mut Outlet<'_>, number: u32) -> Result<bool> {
        let read = &mut self.reads.0[number as usize];
        let window = self.regions.window(&read.span, read.sent).filter(|_| !read.revoked);
        if read.len <= WORDWISE && read.sent == 0 && !read.span.is_on_device() {
            read.snapshot.clear();
            self.regions.windows(&read.span).for_each(|part| part.append_to(&mut read.snapshot));
        }
        let has_snapshot = read.snapshot.len() == read.len;
        read.revoked = !has_snapshot && window.is_none();
        let run = match &window {
            _ if has_snapshot => read.snapshot[read.sent..].into(),
            Some(window) => read.outflow.shared_run(window)?,
            None => FILLER[..FILLER.len().min(read.len - read.sent)].into(),
        };
        let (offered, taken) = (run.len(), outlet.write_shared(run));
        read.sent += taken;
        if read.sent == read.len {
            let LongRead { span, counters, len, revoked, .. } =
                self.reads.0.remove(number as usize);
            let outcome = if revoked { Err(Errno::EKEYREJECTED) } else { Ok(()) };
            self.links.replies(outlet.link()).finish_read(outcome);
            if !revoked {
                counters.count(self.resources, false, len);
                self.regions.count(&span, self.resources, false);
            }
        }
        Ok(taken == offered)
    }

    /// Carries out an atomic operation, and answers it.
    fn apply(&mut self, id: LinkId, remote: &Remote, arithmetic: Arithmetic, inputs: &[u8]) {
        let fetches = arithmetic.class != AtomicClass::Base;
        let len = if fetches { remote.len } else { 0 };
        let mut old = self.pool.take(len);
        old.resize(len, 0);
        match self.try_apply(remote, arithmetic, inputs, &mut old) {
            Ok(span) => {
                let replies = self.links.replies(id);
                match fetches {
                    true => replies.push(Frame::Reply { len, last: true }).extend_from_slice(&old),
                    false => replies.answer(Ok(())),
                }
                // As at the initiator, whatever fetches counts as a read.
                self.count(id, remote, &span, (Flags::ATOMIC, !fetches));
            }
            Err(errno) => self.links.replies(id).answer(Err(errno)),
        }
        self.pool.give(old);
    }

    fn try_apply(
        &mut self,
        remote: &Remote,
        arithmetic: Arithmetic,
        inputs: &[u8],
        mut old: &mut [u8],
    ) -> Result<Span, Errno> {
        let mut rights = Access::empty();
        rights.set(Access::REMOTE_READ, arithmetic.class != AtomicClass::Base);
        rights.set(Access::REMOTE_WRITE, arithmetic.op != AtomicOp::READ);
        let (span, size) = (self.check(remote, rights)?, arithmetic.datatype.size().unwrap_or(1));
        if !self.regions.windows(&span).all(|window| window.holds_whole_elements(size)) {
            return Err(Errno::EINVAL);
        }
        let (mut operands, mut comparands) = inputs.split_at(arithmetic.inputs(remote.len).0);
        for window in self.regions.windows(&span) {
            let inputs = (take(&mut operands, window.len()), take(&mut comparands, window.len()));
            let old = old.split_off_mut(..window.len()).unwrap_or_default();
            window.apply(arithmetic, inputs, old).map_err(|error| {
                tracing::warn!("a peer's atomic operation has failed: {error}");
                Errno::EIO
            })?;
        }
        Ok(span)
    }

    /// Counts an access that has been made, and reports its immediate data.
    #[inline]
    fn count(&mut self, id: LinkId, remote: &Remote, span: &Span, (kind, wrote): (Flags, bool)) {
        let binding = &self.rx.contexts()[usize::from(remote.context)];
        binding.counters.count(self.resources, wrote, remote.len);
        self.regions.count(span, self.resources, wrote);
        if let (Some(data), Some(queue)) = (remote.data, binding.reporter.queue) {
            let direction = if wrote { Flags::REMOTE_WRITE } else { Flags::REMOTE_READ };
            let flags = kind | direction | Flags::REMOTE_CQ_DATA;
            let entry = Completion { flags, len: remote.len, data, ..Completion::default() };
            let source = self.rx.name_of(self.resources, self.links[id].source());
            self.resources[queue].push(entry, source);
        }
    }
}
