//! Posting to a C endpoint: which function to call, and with which context.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU64, Ordering};

use weft_abi::{fid_ep, heap};
use weft_api::{
    Bind, Buffers, Collective, CollectiveOp, Context, Errno, Flags, Message, Operation,
    RemoteSegment, Resource, Result, Rma,
};

use crate::contexts::Loan;
use crate::endpoint::ForeignEndpoint;
use crate::request::{Arrays, Body, element_size, header};

/// For which directions a queue is bound, and for which selectively, as `Bind` bits.
#[derive(Default)]
pub struct Reporting {
    queued: AtomicU64,
    selective: AtomicU64,
}

impl Reporting {
    pub fn note(&self, resource: &Resource, flags: Bind) {
        if let Resource::CompletionQueue(_) = resource {
            let selective = flags.contains(Bind::SELECTIVE_COMPLETION);
            self.add(flags.bits(), if selective { flags.bits() } else { 0 });
        }
    }

    /// A shared or scalable context reports through its endpoint's queues.
    pub fn inherit(&self, other: &Self) {
        self.add(other.queued.load(Ordering::Relaxed), other.selective.load(Ordering::Relaxed));
    }

    fn add(&self, queued: u64, selective: u64) {
        self.queued.fetch_or(queued, Ordering::Relaxed);
        self.selective.fetch_or(selective, Ordering::Relaxed);
    }

    fn reports(&self, direction: Bind, flags: Flags) -> bool {
        let has = |bits: &AtomicU64| bits.load(Ordering::Relaxed) & direction.bits() != 0;
        has(&self.queued) && (!has(&self.selective) || flags.contains(Flags::COMPLETION))
    }
}

/// # Safety
/// As for the posting calls of `Endpoint`.
#[inline]
pub unsafe fn post(endpoint: &ForeignEndpoint, mut operation: Operation<'_>) -> Result<()> {
    let (ep, (context, &mut flags)) = (endpoint.transferring()?, header(&mut operation));
    if flags.contains(Flags::SILENT) {
        // SAFETY: the caller's promise.
        return unsafe { inject(ep, &operation) }.map(drop);
    }
    let direction = if let Operation::Recv(_) = operation { Bind::RECV } else { Bind::SEND };
    with_context(endpoint, direction, context, flags, |context| {
        let mut arrays = Arrays::default();
        // SAFETY: the caller's promise, and the arrays outlive the call.
        unsafe { Body::new(ep, &operation, context, &mut arrays)?.post() }
    })
}

#[inline]
fn with_context(
    endpoint: &ForeignEndpoint,
    direction: Bind,
    context: Context,
    flags: Flags,
    post: impl FnOnce(Context) -> Result<usize>,
) -> Result<()> {
    if endpoint.domain.hidden_modes.is_empty() {
        return post(context).map(drop);
    }
    let reports = |it: &ForeignEndpoint| it.reporting.reports(direction, flags);
    // The modes do not cover an operation whose success goes unreported.
    if !reports(endpoint)
        && !endpoint.parent.as_deref().is_some_and(reports)
        && !flags.intersects(Flags::PEEK | Flags::CLAIM)
    {
        return post(Context(0)).map(drop);
    }
    let kept = flags & (Flags::MULTI_RECV | Flags::PEEK | Flags::CLAIM);
    let kept = if direction == Bind::RECV { kept } else { Flags::empty() };
    let contexts = &endpoint.domain.contexts;
    let ours = contexts.lend(Loan::new(endpoint.object.raw() as usize, context, kept))?;
    post(ours).map(drop).inspect_err(|_| contexts.take_back(ours))
}

/// # Safety
/// As for the posting calls of `Endpoint`.
pub unsafe fn post_collective(endpoint: &ForeignEndpoint, it: &Collective<'_>) -> Result<()> {
    let Collective { group, root, datatype: ty, op, count: n, flags, .. } = *it;
    let (ep, from, to) = (endpoint.transferring()?, it.input.cast(), it.output.cast());
    let [d, e] = [0, 1].map(|place| it.descriptors.get(place).copied().unwrap_or_default());
    // SAFETY: the caller's promise.
    with_context(endpoint, Bind::SEND, it.context, flags, |c| unsafe {
        let table = (*ep).collective;
        match it.kind {
            CollectiveOp::BARRIER if flags.is_empty() => call!(table, barrier(ep, group, c)),
            CollectiveOp::BARRIER => call!(table, newer barrier2(ep, group, flags, c)),
            CollectiveOp::BROADCAST => {
                call!(table, broadcast(ep, from, n, d, group, root, ty, flags, c))
            }
            CollectiveOp::ALLTOALL => {
                call!(table, alltoall(ep, from, n, d, to, e, group, ty, flags, c))
            }
            CollectiveOp::ALLREDUCE => {
                call!(table, allreduce(ep, from, n, d, to, e, group, ty, op, flags, c))
            }
            CollectiveOp::ALLGATHER => {
                call!(table, allgather(ep, from, n, d, to, e, group, ty, flags, c))
            }
            CollectiveOp::REDUCE_SCATTER => {
                call!(table, reduce_scatter(ep, from, n, d, to, e, group, ty, op, flags, c))
            }
            CollectiveOp::REDUCE => {
                call!(table, reduce(ep, from, n, d, to, e, group, root, ty, op, flags, c))
            }
            CollectiveOp::SCATTER => {
                call!(table, scatter(ep, from, n, d, to, e, group, root, ty, flags, c))
            }
            CollectiveOp::GATHER => {
                call!(table, gather(ep, from, n, d, to, e, group, root, ty, flags, c))
            }
            kind => Err(Errno::EOPNOTSUPP.because(format!("{kind} is no collective operation"))),
        }
    })
}

/// The payload in one piece, as the `fi_inject` family takes it.
unsafe fn gathered<'a>(buffers: Buffers<'a>) -> Cow<'a, [u8]> {
    // SAFETY: the caller's promise that the segments are readable.
    let mut pieces =
        buffers.segments.iter().map(|it| unsafe { heap::slice(it.base.cast_const(), it.len) });
    match buffers.segments.len() {
        0 | 1 => pieces.next().unwrap_or_default().into(),
        _ => pieces.flatten().copied().collect(),
    }
}

fn one_target(rma: &Rma<'_>) -> Result<RemoteSegment> {
    match rma.remote {
        &[target] => Ok(target),
        _ => Err(Errno::EINVAL.because("an operation without a completion has one remote segment")),
    }
}

/// Posts an operation that has no completion.
#[inline]
unsafe fn inject(ep: *mut fid_ep, operation: &Operation<'_>) -> Result<usize> {
    // SAFETY: the caller's promise; each payload outlives its call.
    unsafe {
        match operation {
            &Operation::Send(Message { buffers, peer, tag, data, flags, .. }) => {
                let payload = gathered(buffers);
                let (from, len) = (payload.as_ptr().cast(), payload.len());
                match (flags.contains(Flags::TAGGED), flags.contains(Flags::REMOTE_CQ_DATA)) {
                    (false, false) => call!((*ep).msg, inject(ep, from, len, peer)),
                    (false, true) => call!((*ep).msg, injectdata(ep, from, len, data, peer)),
                    (true, false) => call!((*ep).tagged, inject(ep, from, len, peer, tag)),
                    (true, true) => call!((*ep).tagged, injectdata(ep, from, len, data, peer, tag)),
                }
            }
            Operation::Write(it) => {
                let (payload, RemoteSegment { address, key, .. }) =
                    (gathered(it.buffers), one_target(it)?);
                let (from, len) = (payload.as_ptr().cast(), payload.len());
                if it.flags.contains(Flags::REMOTE_CQ_DATA) {
                    call!((*ep).rma, injectdata(ep, from, len, it.data, it.peer, address, key))
                } else {
                    call!((*ep).rma, inject(ep, from, len, it.peer, address, key))
                }
            }
            Operation::Atomic(it) if it.result.segments.is_empty() => {
                let (payload, RemoteSegment { address, key, .. }) =
                    (gathered(it.rma.buffers), one_target(&it.rma)?);
                let (from, count) = (payload.as_ptr().cast(), payload.len() / element_size(it)?);
                call!(
                    (*ep).atomic,
                    inject(ep, from, count, it.rma.peer, address, key, it.datatype, it.op)
                )
            }
            _ => Err(Errno::EBADFLAGS.because("an operation that returns data has a completion")),
        }
    }
}
