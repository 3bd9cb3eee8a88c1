//! `rdma/fi_collective.h`: collective operations, and the sets that name their members.

use crate::prelude::*;

declare! { COLLECTIVE:
    /// The operations of a set of addresses.
    table fi_ops_av_set {
        set_union(dst: *mut fid_av_set, src: *const fid_av_set) -> c_int as fi_av_set_union;
        intersect(dst: *mut fid_av_set, src: *const fid_av_set) -> c_int as fi_av_set_intersect;
        diff(dst: *mut fid_av_set, src: *const fid_av_set) -> c_int as fi_av_set_diff;
        insert(set: *mut fid_av_set, addr: PeerId) -> c_int as fi_av_set_insert;
        remove(set: *mut fid_av_set, addr: PeerId) -> c_int as fi_av_set_remove;
        addr(set: *mut fid_av_set, coll_addr: *mut PeerId) -> c_int as fi_av_set_addr;
    }

    /// An ordered set of an address vector's entries.
    struct fid_av_set { fid: fid, ops: *mut fi_ops_av_set, }

    /// The question and the answer of fi_query_collective.
    struct fi_collective_attr {
        op: AtomicOp,
        datatype: Datatype,
        datatype_attr: fi_atomic_attr,
        max_members: usize,
        mode: Mode,
    }

    /// The address that fi_join takes under FI_COLLECTIVE.
    struct fi_collective_addr { set: *const fid_av_set, coll_addr: PeerId, }

    /// Any collective operation.
    struct fi_msg_collective {
        msg_iov: *const fi_ioc,
        desc: *mut Descriptor,
        iov_count: usize,
        coll_addr: PeerId,
        root_addr: PeerId,
        coll: CollectiveOp,
        datatype: Datatype,
        op: AtomicOp,
        context: Context,
    }

    /// Collective operations.
    table fi_ops_collective {
        barrier(ep: *mut fid_ep, coll_addr: PeerId, context: Context) -> isize as fi_barrier;
        broadcast(ep: *mut fid_ep, buf: *mut c_void, count: usize, desc: Descriptor,
            coll_addr: PeerId, root_addr: PeerId, datatype: Datatype, flags: Flags,
            context: Context) -> isize as fi_broadcast;
        alltoall(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: Descriptor,
            result: *mut c_void, result_desc: Descriptor, coll_addr: PeerId, datatype: Datatype,
            flags: Flags, context: Context) -> isize as fi_alltoall;
        allreduce(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: Descriptor,
            result: *mut c_void, result_desc: Descriptor, coll_addr: PeerId, datatype: Datatype,
            op: AtomicOp, flags: Flags, context: Context) -> isize as fi_allreduce;
        allgather(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: Descriptor,
            result: *mut c_void, result_desc: Descriptor, coll_addr: PeerId, datatype: Datatype,
            flags: Flags, context: Context) -> isize as fi_allgather;
        reduce_scatter(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: Descriptor,
            result: *mut c_void, result_desc: Descriptor, coll_addr: PeerId, datatype: Datatype,
            op: AtomicOp, flags: Flags, context: Context) -> isize as fi_reduce_scatter;
        reduce(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: Descriptor,
            result: *mut c_void, result_desc: Descriptor, coll_addr: PeerId, root_addr: PeerId,
            datatype: Datatype, op: AtomicOp, flags: Flags, context: Context) -> isize as fi_reduce;
        scatter(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: Descriptor,
            result: *mut c_void, result_desc: Descriptor, coll_addr: PeerId, root_addr: PeerId,
            datatype: Datatype, flags: Flags, context: Context) -> isize as fi_scatter;
        gather(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: Descriptor,
            result: *mut c_void, result_desc: Descriptor, coll_addr: PeerId, root_addr: PeerId,
            datatype: Datatype, flags: Flags, context: Context) -> isize as fi_gather;
        msg(ep: *mut fid_ep, msg: *const fi_msg_collective, resultv: *mut fi_ioc,
            result_desc: *mut Descriptor, result_count: usize, flags: Flags) -> isize;
        barrier2(ep: *mut fid_ep, coll_addr: PeerId, flags: Flags, context: Context) -> isize;
    }
}
