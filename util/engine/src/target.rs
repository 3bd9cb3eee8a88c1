//! The target's side of reads, writes and atomics. A refused access changes no memory, is answered
//! with an error, and leaves the link as it was.

use weft_api::{Access, AtomicClass, AtomicOp, Completion, Errno, Flags};

use crate::LinkId;
use crate::inbound::{Place, take};
use crate::limits::{ATOMIC, UNREAD};
use crate::memory::Buffer;
use crate::port::Scope;
use crate::region::Span;
use crate::wire::{Arithmetic, Frame, Remote, Violation};

impl Scope<'_> {
    fn check(&mut self, remote: &Remote, rights: Access) -> Result<Span, Errno> {
        let receiver = self.station.receivers.get(usize::from(remote.context));
        let queue = remote.data.and(receiver.ok_or(Errno::EADDRNOTAVAIL)?.reporter.queue);
        if queue.is_some_and(|queue| self.resources[queue].holds_successes(UNREAD)) {
            return Err(Errno::EOVERRUN);
        }
        self.common.regions.check(remote, rights, self.station.id).inspect_err(|errno| {
            let first = remote.segments[0];
            tracing::info!(
                "refused a peer's access to {} bytes at {:#x}: {errno}",
                remote.len,
                first.address
            );
        })
    }

    pub fn write_arrived(
        &mut self,
        id: LinkId,
        remote: &Remote,
        bytes: &mut &[u8],
    ) -> Result<(), Violation> {
        let place = match self.check(remote, Access::REMOTE_WRITE) {
            Ok(span) if remote.len <= bytes.len() && !span.on_device => {
                let write = |window: &Buffer, piece: &_| window.write(0, piece);
                self.common.regions.write(&span, 0, take(bytes, remote.len), write);
                self.access_ended(id, remote, &span, Flags::RMA, true);
                self.answer(id, Ok(()));
                return Ok(());
            }
            Ok(span) => Place::Region(*remote, span, Buffer::default()),
            Err(errno) => Place::Nowhere(errno),
        };
        self.expect_payload(id, remote.len, place, true)
    }

    pub fn read_arrived(&mut self, id: LinkId, remote: &Remote) {
        let span = match self.check(remote, Access::REMOTE_READ) {
            Ok(span) => span,
            Err(errno) => return self.answer(id, Err(errno)),
        };
        let replies = &mut self.station.links[id].replies;
        if replies.may_copy(remote.len) && !span.on_device || remote.len == 0 {
            let bytes = replies.push(Frame::Reply { len: remote.len, last: true });
            self.common.regions.windows(&span).for_each(|window| window.append_to(bytes));
            self.access_ended(id, remote, &span, Flags::RMA, false);
        } else {
            replies.push_read(
                span,
                remote.len,
                self.station.receivers[usize::from(remote.context)].counters,
            );
        }
        self.station.mark_busy(id);
    }

    pub fn atomic_arrived(
        &mut self,
        id: LinkId,
        remote: &Remote,
        arithmetic: Arithmetic,
    ) -> Result<(), Violation> {
        if remote.len > ATOMIC
            || !weft_atomics::supports(arithmetic.class, arithmetic.datatype, arithmetic.op)
        {
            return Err("an atomic operation that it should have refused");
        }
        let (operands, comparands) = arithmetic.inputs(remote.len);
        let inputs = self.common.pool.take(operands + comparands);
        self.expect_payload(
            id,
            operands + comparands,
            Place::Operands(*remote, arithmetic, inputs),
            false,
        )
    }

    pub fn apply_atomic(
        &mut self,
        id: LinkId,
        remote: &Remote,
        arithmetic: Arithmetic,
        inputs: Vec<u8>,
    ) {
        let (fetches, writes) =
            (arithmetic.class != AtomicClass::Base, arithmetic.op != AtomicOp::READ);
        let mut rights = Access::empty();
        rights.set(Access::REMOTE_READ, fetches);
        rights.set(Access::REMOTE_WRITE, writes);
        let size = arithmetic.datatype.size().unwrap_or(1);
        let checked = self.check(remote, rights).and_then(|span| {
            let whole =
                self.common.regions.windows(&span).all(|window| window.holds_whole_elements(size));
            if whole { Ok(span) } else { Err(Errno::EINVAL) }
        });
        let span = match checked {
            Ok(span) if span.on_device => {
                return self.apply_on_device(id, remote, &span, arithmetic, inputs);
            }
            Ok(span) => span,
            Err(errno) => return self.answer(id, Err(errno)),
        };

        let replies = &mut self.station.links[id].replies;
        let mut old: &mut [u8] = if fetches {
            let bytes = replies.push(Frame::Reply { len: remote.len, last: true });
            let start = bytes.len();
            bytes.resize(start + remote.len, 0);
            &mut bytes[start..]
        } else {
            replies.answer(Ok(()));
            &mut []
        };
        let (mut operands, mut comparands) = inputs.split_at(arithmetic.inputs(remote.len).0);
        for window in self.common.regions.windows(&span) {
            let old = old.split_off_mut(..window.len()).unwrap_or_default();
            window.apply(
                arithmetic,
                take(&mut operands, window.len()),
                take(&mut comparands, window.len()),
                old,
            );
        }
        self.common.pool.give(inputs);
        self.station.mark_busy(id);
        // As at the initiator, whatever fetches counts as a read.
        self.access_ended(id, remote, &span, Flags::ATOMIC, !fetches);
    }

    /// The copies can fail, so the answer is written last.
    #[cold]
    fn apply_on_device(
        &mut self,
        id: LinkId,
        remote: &Remote,
        span: &Span,
        arithmetic: Arithmetic,
        inputs: Vec<u8>,
    ) {
        let fetches = arithmetic.class != AtomicClass::Base;
        let mut old = vec![0; if fetches { remote.len } else { 0 }];
        let (mut operands, mut comparands) = inputs.split_at(arithmetic.inputs(remote.len).0);
        let mut room = &mut old[..];
        let applied = self.common.regions.windows(span).try_for_each(|window| {
            let (len, old) = (window.len(), room.split_off_mut(..window.len()).unwrap_or_default());
            window.apply_anywhere(
                arithmetic,
                take(&mut operands, len),
                take(&mut comparands, len),
                old,
            )
        });
        self.common.pool.give(inputs);
        if let Err(error) = applied {
            tracing::warn!("a peer's atomic operation has failed: {error}");
            return self.answer(id, Err(Errno::EIO));
        }
        if fetches {
            let reply = Frame::Reply { len: remote.len, last: true };
            self.station.links[id].replies.push(reply).extend_from_slice(&old);
            self.station.mark_busy(id);
        } else {
            self.answer(id, Ok(()));
        }
        self.access_ended(id, remote, span, Flags::ATOMIC, !fetches);
    }

    /// Counts an access, and reports its immediate data.
    #[inline]
    pub fn access_ended(
        &mut self,
        id: LinkId,
        remote: &Remote,
        span: &Span,
        kind: Flags,
        wrote: bool,
    ) {
        let receiver = &self.station.receivers[usize::from(remote.context)];
        receiver.counters.count(self.resources, wrote, remote.len);
        self.common.regions.count(span, self.resources, wrote);
        if let (Some(data), Some(queue)) = (remote.data, receiver.reporter.queue) {
            let flags = kind
                | Flags::REMOTE_CQ_DATA
                | if wrote { Flags::REMOTE_WRITE } else { Flags::REMOTE_READ };
            let source = self.reported_source(self.station.links[id].source);
            self.resources[queue]
                .push(Completion { flags, len: remote.len, data, ..Completion::default() }, source);
        }
    }
}
