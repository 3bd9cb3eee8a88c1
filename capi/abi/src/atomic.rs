//! `rdma/fi_atomic.h`: atomic operations on a peer's memory.

use crate::prelude::*;

declare! { ATOMIC:
    /// Flags of fi_query_atomic.
    macros u64 { FI_FETCH_ATOMIC = 1 << 58, FI_COMPARE_ATOMIC = 1 << 59, }

    /// The most elements in one operation, and the bytes in each.
    struct fi_atomic_attr { count: usize, size: usize, }

    /// An atomic operation, with its operands.
    struct fi_msg_atomic {
        msg_iov: *const fi_ioc,
        desc: *mut Descriptor,
        iov_count: usize,
        addr: PeerId,
        rma_iov: *const fi_rma_ioc,
        rma_iov_count: usize,
        datatype: Datatype,
        op: AtomicOp,
        context: Context,
        data: u64,
    }

    /// Room for the old values.
    struct fi_msg_fetch { msg_iov: *mut fi_ioc, desc: *mut Descriptor, iov_count: usize, }

    /// The comparands.
    struct fi_msg_compare { msg_iov: *const fi_ioc, desc: *mut Descriptor, iov_count: usize, }

    /// Atomic operations.
    table fi_ops_atomic {
        write(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: Descriptor,
            dest_addr: PeerId, addr: u64, key: u64, datatype: Datatype, op: AtomicOp,
            context: Context) -> isize as fi_atomic;
        writev(ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut Descriptor, count: usize,
            dest_addr: PeerId, addr: u64, key: u64, datatype: Datatype, op: AtomicOp,
            context: Context) -> isize as fi_atomicv;
        writemsg(ep: *mut fid_ep, msg: *const fi_msg_atomic, flags: Flags) -> isize as fi_atomicmsg;
        inject(ep: *mut fid_ep, buf: *const c_void, count: usize, dest_addr: PeerId, addr: u64,
            key: u64, datatype: Datatype, op: AtomicOp) -> isize as fi_inject_atomic;

        readwrite(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: Descriptor,
            result: *mut c_void, result_desc: Descriptor, dest_addr: PeerId, addr: u64, key: u64,
            datatype: Datatype, op: AtomicOp, context: Context) -> isize as fi_fetch_atomic;
        readwritev(ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut Descriptor, count: usize,
            resultv: *mut fi_ioc, result_desc: *mut Descriptor, result_count: usize,
            dest_addr: PeerId, addr: u64, key: u64, datatype: Datatype, op: AtomicOp,
            context: Context) -> isize as fi_fetch_atomicv;
        readwritemsg(ep: *mut fid_ep, msg: *const fi_msg_atomic, resultv: *mut fi_ioc,
            result_desc: *mut Descriptor, result_count: usize,
            flags: Flags) -> isize as fi_fetch_atomicmsg;

        compwrite(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: Descriptor,
            compare: *const c_void, compare_desc: Descriptor, result: *mut c_void,
            result_desc: Descriptor, dest_addr: PeerId, addr: u64, key: u64, datatype: Datatype,
            op: AtomicOp, context: Context) -> isize as fi_compare_atomic;
        compwritev(ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut Descriptor, count: usize,
            comparev: *const fi_ioc, compare_desc: *mut Descriptor, compare_count: usize,
            resultv: *mut fi_ioc, result_desc: *mut Descriptor, result_count: usize,
            dest_addr: PeerId, addr: u64, key: u64, datatype: Datatype, op: AtomicOp,
            context: Context) -> isize as fi_compare_atomicv;
        compwritemsg(ep: *mut fid_ep, msg: *const fi_msg_atomic, comparev: *const fi_ioc,
            compare_desc: *mut Descriptor, compare_count: usize, resultv: *mut fi_ioc,
            result_desc: *mut Descriptor, result_count: usize,
            flags: Flags) -> isize as fi_compare_atomicmsg;

        writevalid(ep: *mut fid_ep, datatype: Datatype, op: AtomicOp,
            count: *mut usize) -> c_int as fi_atomicvalid;
        readwritevalid(ep: *mut fid_ep, datatype: Datatype, op: AtomicOp,
            count: *mut usize) -> c_int as fi_fetch_atomicvalid;
        compwritevalid(ep: *mut fid_ep, datatype: Datatype, op: AtomicOp,
            count: *mut usize) -> c_int as fi_compare_atomicvalid;
    }
}
