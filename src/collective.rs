//! Operations that every member of a group takes part in.

use std::ops::Range;

use weft_api::{CollectiveOp, Completion, Datatype, PeerId, headroom};

use crate::driver::{Membership, SlotId, State, Work};
use crate::element::{ALIGNMENT, aligned};
use crate::operation::Finish;
use crate::{AtomicOp, Buffer, Caps, Element, Endpoint, Errno, Operation, Outcome, Peer};

/// An endpoint's handle on a group that it has joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    stamp: u32,
    rank: usize,
    size: usize,
}

impl Group {
    /// This endpoint's place in the list of members.
    pub fn rank(self) -> usize {
        self.rank
    }

    /// How many members there are.
    pub fn size(self) -> usize {
        self.size
    }
}

pub(crate) fn join(state: &mut State, members: &[Peer]) -> SlotId {
    match place_among(state, members) {
        Ok((members, rank)) => state.join(members, rank),
        Err(error) => state.operations.refuse(error, Buffer::default()),
    }
}

pub(crate) fn leave(state: &mut State, group: Group) -> weft_api::Result<()> {
    if state.is_in_use(membership(state, group)?.group.address(), true) {
        return Err(Errno::EBUSY.because("an operation of the group is in flight"));
    }
    state.groups.remove(&group.stamp);
    Ok(())
}

/// The arguments of one collective operation, apart from its data.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    kind: CollectiveOp,
    group: Group,
    root: Option<usize>,
    op: AtomicOp,
}

impl Call {
    pub(crate) fn new(kind: CollectiveOp, group: Group) -> Self {
        Self { kind, group, root: None, op: AtomicOp::NOOP }
    }

    pub(crate) fn at(self, root: usize) -> Self {
        Self { root: Some(root), ..self }
    }

    pub(crate) fn by(self, op: AtomicOp) -> Self {
        Self { op, ..self }
    }

    pub(crate) fn start<'a, N: Element, R: Outcome, T>(
        self,
        endpoint: &'a Endpoint<T>,
        data: &[N],
    ) -> Operation<'a, R, T> {
        let Call { kind, group, root, op } = self;
        let (count, produced) = self.counts(data.len());
        let input_len = size_of_val(data).next_multiple_of(ALIGNMENT);
        let output_len = produced.saturating_mul(size_of::<N>());
        let len = output_len.saturating_add(ALIGNMENT + input_len);
        // The output is copied once more at the end, where nothing can be refused.
        if let Err(error) = headroom::charge(len.saturating_add(output_len)) {
            return Operation::start(endpoint, |state| {
                state.operations.refuse(error, Buffer::default())
            });
        }
        let mut buffer = Buffer::zeroed(len);
        let input = aligned(&buffer);
        for (value, bytes) in data.iter().zip(buffer[input..].chunks_mut(size_of::<N>())) {
            value.store(bytes);
        }
        let output = if kind == CollectiveOp::BROADCAST { input } else { input + input_len };
        let only_root = matches!(kind, CollectiveOp::REDUCE | CollectiveOp::GATHER);
        let kept = if only_root && root != Some(group.rank) { 0 } else { produced };
        let datatype = if kind == CollectiveOp::BARRIER { Datatype::VOID } else { N::DATATYPE };
        let start = |state: &mut State| match self.addresses(state, data.len()) {
            Ok((group, root)) => {
                let work = Work::Collective { kind, root, datatype, op, count, input, output };
                // SAFETY: the buffer has room for the input and the output that `count` stands for.
                let slot = unsafe { state.start(Caps::COLLECTIVE, Ok(group), work, buffer) };
                state.operations[slot].note = output..output + kept * size_of::<N>();
                slot
            }
            Err(error) => state.operations.refuse(error, Buffer::default()),
        };
        Operation::start(endpoint, start)
    }

    /// For an input of `len` elements, the count that the provider takes and the output's length.
    fn counts(self, len: usize) -> (usize, usize) {
        let size = self.group.size;
        match self.kind {
            CollectiveOp::ALLGATHER | CollectiveOp::GATHER => (len, len.strict_mul(size)),
            CollectiveOp::SCATTER => (len / size, len / size),
            CollectiveOp::REDUCE_SCATTER => (len, len / size),
            _ => (len, len),
        }
    }

    /// Checks the call, and gives the addresses of its group and its root.
    fn addresses(self, state: &State, len: usize) -> weft_api::Result<(PeerId, PeerId)> {
        let (joined, size) = (membership(state, self.group)?, self.group.size);
        let splits = [CollectiveOp::SCATTER, CollectiveOp::REDUCE_SCATTER, CollectiveOp::ALLTOALL];
        if splits.contains(&self.kind) && !len.is_multiple_of(size) {
            return Err(
                Errno::EINVAL.because(format!("{size} members cannot share {len} elements"))
            );
        }
        let root = self.root.map_or(Ok(PeerId::ANY), |rank| {
            let stranger =
                || Errno::EINVAL.because(format!("a group of {size} has no rank {rank}"));
            joined.members.get(rank).copied().ok_or_else(stranger)
        })?;
        Ok((joined.group.address(), root))
    }
}

fn membership(state: &State, group: Group) -> weft_api::Result<&Membership> {
    let joined = state.groups.get(&group.stamp).filter(|joined| joined.members.len() == group.size);
    joined.ok_or_else(|| Errno::EINVAL.because("the group was left, or is another endpoint's"))
}

/// The members' numbers, and which of them is this endpoint.
fn place_among(state: &mut State, members: &[Peer]) -> weft_api::Result<(Vec<PeerId>, usize)> {
    state.require(Caps::COLLECTIVE)?;
    let ids: Vec<_> = members.iter().map(|&peer| state.peers.id(peer)).collect::<Result<_, _>>()?;
    let (own, addresses) = (state.parts.endpoint.address()?, state.parts.addresses.as_deref());
    let is_own = |&id| addresses.is_some_and(|all| all.lookup(id).is_ok_and(|found| found == own));
    let rank = ids.iter().position(is_own);
    let absent = || Errno::EINVAL.because("the members do not include this endpoint's own address");
    Ok((ids, rank.ok_or_else(absent)?))
}

impl Finish for Group {
    fn finish(state: &mut State, slot: SlotId, _: Completion) -> Self {
        let stamp = state.operations[slot].note.start as u32;
        state.operations.release(slot);
        let Membership { rank, members, .. } = &state.groups[&stamp];
        Self { stamp, rank: *rank, size: members.len() }
    }
}

impl<N: Element> Finish for Vec<N> {
    fn finish(state: &mut State, slot: SlotId, _: Completion) -> Self {
        let range: Range<usize> = state.operations[slot].note.clone();
        state.operations.release(slot)[range].chunks_exact(size_of::<N>()).map(N::load).collect()
    }
}
