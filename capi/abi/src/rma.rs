//! `rdma/fi_rma.h`: reads and writes of a peer's memory.

use crate::prelude::*;

declare! { RMA:
    /// A range of a peer's region, counted in bytes.
    struct fi_rma_iov { addr: u64, len: usize, key: u64, }

    /// A range of a peer's region, counted in elements.
    struct fi_rma_ioc { addr: u64, count: usize, key: u64, }

    /// A read or a write.
    struct fi_msg_rma {
        msg_iov: *const Segment,
        desc: *mut Descriptor,
        iov_count: usize,
        addr: PeerId,
        rma_iov: *const RemoteSegment,
        rma_iov_count: usize,
        context: Context,
        data: u64,
    }

    /// Reads and writes.
    table fi_ops_rma {
        read(ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: Descriptor, src_addr: PeerId,
            addr: u64, key: u64, context: Context) -> isize as fi_read;
        readv(ep: *mut fid_ep, iov: *const Segment, desc: *mut Descriptor, count: usize,
            src_addr: PeerId, addr: u64, key: u64, context: Context) -> isize as fi_readv;
        readmsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: Flags) -> isize as fi_readmsg;
        write(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: Descriptor,
            dest_addr: PeerId, addr: u64, key: u64, context: Context) -> isize as fi_write;
        writev(ep: *mut fid_ep, iov: *const Segment, desc: *mut Descriptor, count: usize,
            dest_addr: PeerId, addr: u64, key: u64, context: Context) -> isize as fi_writev;
        writemsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: Flags) -> isize as fi_writemsg;
        inject(ep: *mut fid_ep, buf: *const c_void, len: usize, dest_addr: PeerId, addr: u64,
            key: u64) -> isize as fi_inject_write;
        writedata(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: Descriptor, data: u64,
            dest_addr: PeerId, addr: u64, key: u64, context: Context) -> isize as fi_writedata;
        injectdata(ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64, dest_addr: PeerId,
            addr: u64, key: u64) -> isize as fi_inject_writedata;
    }
}

const _: () = assert!(size_of::<fi_rma_iov>() == size_of::<RemoteSegment>());
