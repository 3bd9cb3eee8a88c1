//! One-sided operations: reads, writes and atomics on a peer's region.

use weft_api::{AtomicClass, Completion, RemoteSegment};

use crate::driver::{ATOMIC_STRIDE, SlotId, State, Work};
use crate::element::{ALIGNMENT, aligned};
use crate::operation::Finish;
use crate::{AtomicOp, Buffer, Caps, Element, Endpoint, Key, Operation, Outcome, Peer};

/// Room for an operand, a comparand and a result, however the allocation is aligned.
const OPERANDS_LEN: usize = ALIGNMENT + 3 * ATOMIC_STRIDE;

/// Reads and writes need [`Caps::RMA`], and the rest [`Caps::ATOMIC`].
impl<T> Endpoint<T> {
    /// Fills the buffer's length from a peer's region.
    #[inline]
    pub fn read(&self, peer: Peer, from: Key, buffer: Buffer) -> Operation<'_, Buffer, T> {
        self.transfer(peer, from, buffer, Work::Read)
    }

    /// Copies the buffer's contents to a peer's region. When it ends, they are visible there.
    #[inline]
    pub fn write(
        &self,
        peer: Peer,
        to: Key,
        buffer: impl Into<Buffer>,
    ) -> Operation<'_, Buffer, T> {
        self.transfer(peer, to, buffer.into(), Work::Write)
    }

    /// Combines a number in a peer's region with `operand`.
    pub fn update<N: Element>(
        &self,
        peer: Peer,
        at: Key,
        op: AtomicOp,
        operand: N,
    ) -> Operation<'_, (), T> {
        self.atomic(peer, at, (AtomicClass::Base, op), [operand, N::default()])
    }

    /// As [`update`](Self::update), and the outcome is the number as it was before.
    /// [`AtomicOp::READ`] leaves it unchanged, and [`AtomicOp::WRITE`] swaps it.
    pub fn fetch_update<N: Element>(
        &self,
        peer: Peer,
        at: Key,
        op: AtomicOp,
        operand: N,
    ) -> Operation<'_, N, T> {
        self.atomic(peer, at, (AtomicClass::Fetch, op), [operand, N::default()])
    }

    /// Replaces a number in a peer's region with `new` if it equals `expected`. The outcome is the
    /// number as it was before.
    pub fn compare_swap<N: Element>(
        &self,
        peer: Peer,
        at: Key,
        expected: N,
        new: N,
    ) -> Operation<'_, N, T> {
        self.atomic(peer, at, (AtomicClass::Compare, AtomicOp::CSWAP), [new, expected])
    }

    #[inline(always)]
    fn transfer(
        &self,
        peer: Peer,
        key: Key,
        buffer: Buffer,
        work: impl FnOnce(RemoteSegment) -> Work,
    ) -> Operation<'_, Buffer, T> {
        let (remote, fits) = key.segment(buffer.len());
        let start = |state: &mut State| {
            let target = fits.and_then(|()| state.peers.id(peer));
            // SAFETY: reads and writes name only the buffer's contents.
            unsafe { state.start(Caps::RMA, target, work(remote), buffer) }
        };
        Operation::start(self, start)
    }

    fn atomic<N: Element, R: Outcome>(
        &self,
        peer: Peer,
        key: Key,
        (class, op): (AtomicClass, AtomicOp),
        [operand, comparand]: [N; 2],
    ) -> Operation<'_, R, T> {
        let (remote, fits) = key.segment(size_of::<N>());
        let start = |state: &mut State| {
            let target = state.require(Caps::ATOMIC).and(fits).and_then(|()| {
                let limit = state.parts.domain.atomic_limit(class, N::DATATYPE, op);
                limit.map_err(|error| error.during(format_args!("{op} on {}", N::DATATYPE)))?;
                state.peers.id(peer)
            });
            let mut buffer = state.spare.pop().unwrap_or_else(|| Buffer::zeroed(OPERANDS_LEN));
            let at = aligned(&buffer);
            operand.store(&mut buffer[at..]);
            comparand.store(&mut buffer[at + ATOMIC_STRIDE..]);
            let work = Work::Atomic { remote, class, datatype: N::DATATYPE, op, at };
            // SAFETY: every spare buffer has `OPERANDS_LEN` bytes, and no element exceeds the stride.
            unsafe { state.start(Caps::ATOMIC, target, work, buffer) }
        };
        Operation::start(self, start)
    }
}

/// The end of an update, or of a barrier.
impl Finish for () {
    fn finish(state: &mut State, slot: SlotId, _: Completion) {
        let buffer = state.slots.release(slot);
        if buffer.len() == OPERANDS_LEN {
            state.spare.push(buffer);
        }
    }
}

/// The number as it was before.
impl<N: Element> Finish for N {
    fn finish(state: &mut State, slot: SlotId, completion: Completion) -> N {
        let buffer = &state.slots[slot].buffer;
        let value = N::load(&buffer[aligned(buffer) + 2 * ATOMIC_STRIDE..]);
        <()>::finish(state, slot, completion);
        value
    }
}
