//! Posting a batch: its reads and writes, each in a slot of its own, and then its notification.

use weft_api::{Access, Flags, PeerId, Result};

use super::posting::Posting;
use super::slots::SlotId;
use super::work::Work;
use crate::Batch;

/// Starts all parts, or none if any is seen to be wrong.
pub(super) fn start(posting: &mut Posting<'_>, target: Result<PeerId>, mut batch: Batch) -> SlotId {
    let (count, id) = match target.and_then(|target| prepare(posting, &mut batch).map(|()| target))
    {
        Ok(target) => (batch.len(), posting.operations.begin_batch(target, batch)),
        Err(error) => return posting.operations.refuse_batch(error, batch),
    };
    for place in 0..count {
        let access = &posting.operations[id].batch.accesses[place];
        let (remote, _) = access.key.segment(access.buffer.len());
        // A device is told of them all at once.
        let flags = if place + 1 < count { Flags::MORE } else { Flags::empty() };
        let work =
            if access.writes { Work::Write(remote, flags) } else { Work::Read(remote, flags) };
        start_part(posting, id, place, work);
    }
    posting.operations.end_part(id);
    notify(posting);
    id
}

/// Does all that can fail before a part reaches the provider, which may wait for the last one.
fn prepare(posting: &mut Posting<'_>, batch: &mut Batch) -> Result<()> {
    for access in &mut batch.accesses {
        access.key.segment(access.buffer.len()).1?;
        if !access.writes {
            posting.operations.unshare(&mut access.buffer)?;
        }
        posting.memory.descriptor(&mut access.buffer, Access::empty())?;
    }
    posting.operations.make_room()
}

/// `work` is a read, a write or a send. Nothing more of a batch starts once it has failed.
#[inline]
fn start_part(posting: &mut Posting<'_>, batch: SlotId, place: usize, work: Work) {
    let Posting { operations, submitter, memory, .. } = posting;
    if operations[batch].error.is_none()
        && let Some(id) = operations.begin_part(batch, place)
    {
        // SAFETY: those name only the buffer's contents, and that of a read is not shared.
        unsafe { submitter.submit(operations, memory, id, work) };
    }
}

/// Sends the notifications of the batches that have landed.
pub(super) fn notify(posting: &mut Posting<'_>) {
    while let Some((batch, tag)) = posting.operations.take_landed_batch() {
        start_part(posting, batch, usize::MAX, Work::Send { tag, data: 0, flags: Flags::TAGGED });
        posting.operations.end_part(batch);
    }
}
