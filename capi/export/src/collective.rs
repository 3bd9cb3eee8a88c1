//! `fi_ops_collective`.

use weft_api::{AtomicOp, Collective, CollectiveOp, Datatype, Descriptor};

use crate::endpoint::{Endpoint, RESERVED};
use crate::prelude::*;

/// The input, its count of elements, and the output, each buffer with its descriptor.
type Data = ((*const c_void, Descriptor), usize, (*mut c_void, Descriptor));

const NO_DATA: Data = ((std::ptr::null(), Descriptor(0)), 0, (std::ptr::null_mut(), Descriptor(0)));
const NO_ROOT: PeerId = PeerId::ANY;

unsafe fn post(
    ep: *mut fid_ep,
    (kind, group, root): (CollectiveOp, PeerId, PeerId),
    (input, count, output): Data,
    (datatype, op): (Datatype, AtomicOp),
    (flags, context): (Flags, Context),
) -> Result<()> {
    if flags.contains(Flags::TRIGGER) {
        return Err(Errno::EBADFLAGS.because("a collective operation cannot be triggered"));
    }
    // SAFETY: the caller's promise.
    unsafe {
        Endpoint::at(ep).inner.collective(&Collective {
            kind,
            group,
            root,
            datatype,
            op,
            count,
            input: input.0.cast_mut().cast(),
            output: output.0.cast(),
            descriptors: &[input.1, output.1],
            context,
            flags: flags - RESERVED,
        })
    }
}

unsafe fn post_barrier(
    ep: *mut fid_ep,
    group: PeerId,
    flags: Flags,
    context: Context,
) -> Result<()> {
    let (who, what) = ((CollectiveOp::BARRIER, group, NO_ROOT), (Datatype::VOID, AtomicOp::NOOP));
    // SAFETY: the caller's promise.
    unsafe { post(ep, who, NO_DATA, what, (flags, context)) }
}

/// The one buffer of a list, or a null one.
unsafe fn only(
    ranges: *const fi_ioc,
    descriptors: *const Descriptor,
    count: usize,
) -> Result<(fi_ioc, Descriptor)> {
    // SAFETY: the caller's promise.
    match unsafe { (array(ranges, count, "iov")?, heap::slice(descriptors, count).first()) } {
        ([], _) => Ok(Default::default()),
        ([range], descriptor) => Ok((*range, descriptor.copied().unwrap_or_default())),
        _ => Err(Errno::EINVAL.because("a collective operation takes one buffer on each side")),
    }
}

pub(crate) static OPERATIONS: fi_ops_collective = table!(fi_ops_collective {
    barrier: |ep, group, context| {
        post_barrier(ep, group, Endpoint::at(ep).tx.get() & Flags::COMPLETION, context)
    },
    barrier2: |ep, group, flags, context| post_barrier(ep, group, flags, context),
    broadcast: |ep, buf, count, desc, group, root, kind, flags, context| {
        let (who, data) = ((CollectiveOp::BROADCAST, group, root), (buf.cast_const(), desc));
        post(ep, who, (data, count, (buf, desc)), (kind, AtomicOp::NOOP), (flags, context))
    },
    alltoall: |ep, buf, count, desc, out, out_desc, group, kind, flags, context| {
        let (who, what) = ((CollectiveOp::ALLTOALL, group, NO_ROOT), (kind, AtomicOp::NOOP));
        post(ep, who, ((buf, desc), count, (out, out_desc)), what, (flags, context))
    },
    allreduce: |ep, buf, count, desc, out, out_desc, group, kind, op, flags, context| {
        let who = (CollectiveOp::ALLREDUCE, group, NO_ROOT);
        post(ep, who, ((buf, desc), count, (out, out_desc)), (kind, op), (flags, context))
    },
    allgather: |ep, buf, count, desc, out, out_desc, group, kind, flags, context| {
        let (who, what) = ((CollectiveOp::ALLGATHER, group, NO_ROOT), (kind, AtomicOp::NOOP));
        post(ep, who, ((buf, desc), count, (out, out_desc)), what, (flags, context))
    },
    reduce_scatter: |ep, buf, count, desc, out, out_desc, group, kind, op, flags, context| {
        let who = (CollectiveOp::REDUCE_SCATTER, group, NO_ROOT);
        post(ep, who, ((buf, desc), count, (out, out_desc)), (kind, op), (flags, context))
    },
    reduce: |ep, buf, count, desc, out, out_desc, group, root, kind, op, flags, context| {
        let who = (CollectiveOp::REDUCE, group, root);
        post(ep, who, ((buf, desc), count, (out, out_desc)), (kind, op), (flags, context))
    },
    scatter: |ep, buf, count, desc, out, out_desc, group, root, kind, flags, context| {
        let (who, what) = ((CollectiveOp::SCATTER, group, root), (kind, AtomicOp::NOOP));
        post(ep, who, ((buf, desc), count, (out, out_desc)), what, (flags, context))
    },
    gather: |ep, buf, count, desc, out, out_desc, group, root, kind, flags, context| {
        let (who, what) = ((CollectiveOp::GATHER, group, root), (kind, AtomicOp::NOOP));
        post(ep, who, ((buf, desc), count, (out, out_desc)), what, (flags, context))
    },
    msg: |ep, msg, results, result_desc, result_count, flags| {
        let msg = required(msg, "msg")?;
        let (input, input_desc) = only(msg.msg_iov, msg.desc, msg.iov_count)?;
        let (output, output_desc) = only(results, result_desc, result_count)?;
        let data = ((input.addr.cast_const(), input_desc), input.count, (output.addr, output_desc));
        let who = (msg.coll, msg.coll_addr, msg.root_addr);
        post(ep, who, data, (msg.datatype, msg.op), (flags, msg.context))
    },
});
