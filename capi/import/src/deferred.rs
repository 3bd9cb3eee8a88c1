//! Work that waits for a counter.

use std::ptr::null_mut;
use std::sync::Arc;

use weft_abi::*;
use weft_api::{Context, Counter, Deferred, Errno, Flags, Operation, Result, Work, downcast};

use crate::contexts::{Loan, Reserved};
use crate::domain::ForeignDomain;
use crate::endpoint::ForeignEndpoint;
use crate::queue::ForeignCounter;
use crate::request::{Arrays, Body, header};

/// What the provider may read until the work has been done.
struct Kept {
    body: Body,
    _arrays: Arrays,
}

// SAFETY: it is plain data, which we neither read nor write once the provider has it.
unsafe impl Send for Kept {}

fn raw_counter(counter: &Arc<dyn Counter>) -> Result<*mut fid_cntr> {
    Ok(downcast::<ForeignCounter>(counter.clone())?.object().raw())
}

/// # Safety
/// As for posting the operation itself.
pub unsafe fn queue(domain: &ForeignDomain, deferred: &Deferred<'_>) -> Result<()> {
    let (triggering_cntr, threshold) = (raw_counter(deferred.trigger)?, deferred.threshold);
    let counter = |counter, value| raw_counter(counter).map(|cntr| fi_op_cntr { cntr, value });
    let (mut arrays, mut completion_cntr) = (Arrays::lasting(), null_mut());
    let mut loan = Loan { name: (0, deferred.id), ..Loan::default() };
    let ours = Reserved::default();
    let body = match deferred.work {
        Work::Triggered(endpoint, operation) => {
            let endpoint = downcast::<ForeignEndpoint>(endpoint.clone())?;
            let condition =
                fi_trigger_threshold { cntr: triggering_cntr, threshold: threshold as usize };
            // SAFETY: the caller's promise.
            return unsafe { trigger(domain, &endpoint, operation, condition) };
        }
        Work::Queued(endpoint, mut operation, counter) => {
            completion_cntr = counter.map_or(Ok(null_mut()), raw_counter)?;
            loan.context = header(&mut operation).0;
            let endpoint = downcast::<ForeignEndpoint>(endpoint.clone())?.transferring()?;
            Body::new(endpoint, &operation, ours.context(), &mut arrays)?
        }
        Work::Set(target, value) => Body::Set(counter(target, value)?),
        Work::Add(target, value) => Body::Add(counter(target, value)?),
        _ => return Err(Errno::ENOSYS.into()),
    };
    // Unlike a box, a vector may be moved while pointers into it are out.
    let mut kept = vec![Kept { body, _arrays: arrays }];
    let (op_type, op) = kept[0].body.as_work();
    loan._kept = Some(Box::new(kept));
    let context = fi_context2::default();
    let work = domain.contexts.lend_reserved(ours, loan)?.0 as *mut fi_deferred_work;
    // SAFETY: a loan has room for this structure, and keeps all that it points to.
    unsafe {
        work.write(fi_deferred_work {
            context,
            threshold,
            triggering_cntr,
            completion_cntr,
            op_type,
            op,
        });
        domain.object.control(FI_QUEUE_WORK, work)
    }
    .inspect_err(|_| domain.contexts.take_back(Context(work as usize)))
}

unsafe fn trigger(
    domain: &ForeignDomain,
    endpoint: &ForeignEndpoint,
    mut operation: Operation<'_>,
    threshold: fi_trigger_threshold,
) -> Result<()> {
    let (context, flags) = header(&mut operation);
    *flags |= Flags::TRIGGER;
    let raw = endpoint.transferring()?;
    let ours =
        domain.contexts.lend(Loan::new(raw as usize, context, *flags & Flags::MULTI_RECV))?;
    let trigger = fi_trigger_condition2 { threshold };
    // SAFETY: a loan has room for this structure; the rest is the caller's promise.
    let post = || unsafe {
        let event_type = FI_TRIGGER_THRESHOLD;
        (ours.0 as *mut fi_triggered_context2).write(fi_triggered_context2 { event_type, trigger });
        Body::new(raw, &operation, ours, &mut Arrays::default())?.post()
    };
    post().map(drop).inspect_err(|_| domain.contexts.take_back(ours))
}

pub fn cancel(domain: &ForeignDomain, id: Context) -> Result<()> {
    let ours = domain.contexts.find(0, id).ok_or(Errno::ENOENT)?;
    // SAFETY: the loan is the structure that was queued.
    unsafe { domain.object.control(FI_CANCEL_WORK, ours.0 as *mut fi_deferred_work) }?;
    domain.contexts.take_back(ours);
    Ok(())
}

pub fn flush(domain: &ForeignDomain, trigger: Option<&Arc<dyn Counter>>) -> Result<()> {
    let counter = trigger.map_or(Ok(null_mut()), raw_counter)?;
    // SAFETY: the command takes a counter, or null for all.
    unsafe { domain.object.control(FI_FLUSH_WORK, counter) }
}
