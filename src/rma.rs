//! One-sided operations: reads, writes and atomics on a peer's region.

use weft_api::{AtomicClass, Completion, Flags, RemoteSegment};

use crate::driver::{ATOMIC_STRIDE, SlotId, State, Work};
use crate::element::{ALIGNMENT, aligned};
use crate::operation::Finish;
use crate::{AtomicOp, Buffer, Caps, Element, Endpoint, Key, Operation, Outcome, Peer};

/// Room for an operand, a comparand and a result, however the allocation is aligned.
const OPERANDS_LEN: usize = ALIGNMENT + 3 * ATOMIC_STRIDE;

#[inline(always)]
pub(crate) fn transfer<T>(
    endpoint: &Endpoint<T>,
    peer: Peer,
    key: Key,
    buffer: Buffer,
    work: impl FnOnce(RemoteSegment, Flags) -> Work,
) -> Operation<'_, Buffer, T> {
    let (remote, fits) = key.segment(buffer.len());
    let start = |state: &mut State| {
        let target = fits.and_then(|()| state.peers.id(peer));
        // SAFETY: reads and writes name only the buffer's contents.
        unsafe { state.start(Caps::RMA, target, work(remote, Flags::empty()), buffer) }
    };
    Operation::start(endpoint, start)
}

pub(crate) fn atomic<N: Element, R: Outcome, T>(
    endpoint: &Endpoint<T>,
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
    Operation::start(endpoint, start)
}

/// The most buffers for operands that an endpoint keeps for reuse.
const MOST_SPARES: usize = 1 << 14;

/// The end of an update, or of a barrier.
impl Finish for () {
    fn finish(state: &mut State, slot: SlotId, _: Completion) {
        let buffer = state.operations.release(slot);
        if buffer.len() == OPERANDS_LEN && state.spare.len() < MOST_SPARES {
            state.spare.push(buffer);
        }
    }
}

/// The number as it was before.
impl<N: Element> Finish for N {
    fn finish(state: &mut State, slot: SlotId, completion: Completion) -> N {
        let buffer = &state.operations[slot].buffer;
        let value = N::load(&buffer[aligned(buffer) + 2 * ATOMIC_STRIDE..]);
        <()>::finish(state, slot, completion);
        value
    }
}
