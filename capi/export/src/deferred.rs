//! Triggered operations, and a domain's queue of deferred work.

use weft_api::{Deferred, Operation, Work};

use crate::atomic::{self, Extras};
use crate::counter::Counter;
use crate::domain::Domain;
use crate::endpoint::{Endpoint, RESERVED};
use crate::prelude::*;
use crate::{message, rma};

unsafe fn counter<'a>(fid: *const fid_cntr, name: &str) -> Result<&'a Arc<dyn api::Counter>> {
    // SAFETY: the caller's promise.
    Ok(&unsafe { Object::<Counter>::argument(fid, name) }?.inner)
}

/// Once its counter is reached, an operation is posted like any other.
fn untriggered(mut operation: Operation<'_>) -> Operation<'_> {
    match &mut operation {
        Operation::Send(message) | Operation::Recv(message) => message.flags -= Flags::TRIGGER,
        Operation::Read(rma) | Operation::Write(rma) => rma.flags -= Flags::TRIGGER,
        Operation::Atomic(atomic) => atomic.rma.flags -= Flags::TRIGGER,
    }
    operation
}

/// Posts an operation with `FI_TRIGGER`, whose context is a `fi_triggered_context`.
#[cold]
pub(crate) unsafe fn trigger(
    ep: &Endpoint,
    context: Context,
    operation: Operation<'_>,
) -> Result<()> {
    // SAFETY: the caller's promise; the event type says which condition is set.
    unsafe {
        let condition = required(context.0 as *const fi_triggered_context, "the context")?;
        if condition.event_type != FI_TRIGGER_THRESHOLD {
            return lacks("only FI_TRIGGER_THRESHOLD can trigger an operation");
        }
        let fi_trigger_threshold { cntr, threshold } = condition.trigger.threshold;
        ep.domain()?.inner.defer(&Deferred {
            id: context,
            trigger: counter(cntr, "the trigger's cntr")?,
            threshold: threshold as u64,
            work: Work::Triggered(ep.inner.arc(), untriggered(operation)),
        })
    }
}

/// `FI_QUEUE_WORK`.
pub(crate) unsafe fn queue(domain: &Domain, work: &fi_deferred_work) -> Result<()> {
    // SAFETY: the caller's promise; `op_type` says which member of `op` is set.
    unsafe {
        let trigger = counter(work.triggering_cntr, "triggering_cntr")?;
        let completion = work.completion_cntr;
        let completion = (!completion.is_null()).then(|| counter(completion, "completion_cntr"));
        let completion = completion.transpose()?;
        let (id, threshold) = (Context(std::ptr::from_ref(work) as usize), work.threshold);
        let defer = |work: Work<'_>| domain.inner.defer(&Deferred { id, trigger, threshold, work });
        let transfer = |ep: *mut fid_ep, operation: Operation<'_>| {
            let endpoint = Object::<Endpoint>::argument(ep, "ep")?.inner.arc();
            defer(Work::Queued(endpoint, untriggered(operation), completion))
        };
        let atomic = |ep, msg: &fi_msg_atomic, extras, flags: Flags| {
            atomic::describe(msg, extras, flags - RESERVED, |it| {
                transfer(ep, Operation::Atomic(*it))
            })
        };
        let results = |list: &fi_msg_fetch| (list.msg_iov as _, list.desc as _, list.iov_count);

        match work.op_type {
            kind @ (FI_OP_SEND | FI_OP_RECV) => {
                let op = required(work.op.msg, "op.msg")?;
                let direction = if kind == FI_OP_SEND { Operation::Send } else { Operation::Recv };
                transfer(op.ep, direction(message::untagged(&raw const op.msg, op.flags)?))
            }
            kind @ (FI_OP_TSEND | FI_OP_TRECV) => {
                let op = required(work.op.tagged, "op.tagged")?;
                let direction = if kind == FI_OP_TSEND { Operation::Send } else { Operation::Recv };
                transfer(op.ep, direction(message::tagged(&raw const op.msg, op.flags)?))
            }
            kind @ (FI_OP_WRITE | FI_OP_READ) => {
                let op = required(work.op.rma, "op.rma")?;
                let direction =
                    if kind == FI_OP_WRITE { Operation::Write } else { Operation::Read };
                transfer(op.ep, direction(rma::described(&raw const op.msg, op.flags)?))
            }
            FI_OP_ATOMIC => {
                let op = required(work.op.atomic, "op.atomic")?;
                atomic(op.ep, &op.msg, Extras::BASE, op.flags)
            }
            FI_OP_FETCH_ATOMIC => {
                let op = required(work.op.fetch_atomic, "op.fetch_atomic")?;
                atomic(op.ep, &op.msg, Extras::fetch(results(&op.fetch)), op.flags)
            }
            FI_OP_COMPARE_ATOMIC => {
                let op = required(work.op.compare_atomic, "op.compare_atomic")?;
                let compare = (op.compare.msg_iov, op.compare.desc as _, op.compare.iov_count);
                atomic(op.ep, &op.msg, Extras::compare(compare, results(&op.fetch)), op.flags)
            }
            FI_OP_CNTR_SET | FI_OP_CNTR_ADD if completion.is_some() => {
                Err(Errno::EINVAL.because("work on a counter takes no completion_cntr"))
            }
            kind @ (FI_OP_CNTR_SET | FI_OP_CNTR_ADD) => {
                let op = required(work.op.cntr, "op.cntr")?;
                let change = if kind == FI_OP_CNTR_SET { Work::Set } else { Work::Add };
                defer(change(counter(op.cntr, "op.cntr->cntr")?, op.value))
            }
            other => lacks(&format!("there is no op_type {other}")),
        }
    }
}

/// `FI_FLUSH_WORK`. The manual does not say how a counter is named, so both ways are taken: the
/// counter itself, or work whose `triggering_cntr` it is.
pub(crate) unsafe fn flush(domain: &Domain, argument: *mut c_void) -> Result<()> {
    // SAFETY: the argument is null or one of those two, and both are as long as a `fid`.
    let trigger = unsafe {
        match (Object::<Counter>::find(argument), argument.cast::<fi_deferred_work>()) {
            (Some(counter), _) => Some(&counter.inner),
            (None, work) if work.is_null() || (*work).triggering_cntr.is_null() => None,
            (None, work) => Some(counter((*work).triggering_cntr, "triggering_cntr")?),
        }
    };
    domain.inner.flush_deferred(trigger)
}
