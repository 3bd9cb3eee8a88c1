//! `rdma/fi_endpoint.h` and `rdma/fi_tagged.h`: endpoints and their messages.

use crate::prelude::*;

declare! { ENDPOINT:
    /// The one level of options.
    numbers c_int { FI_OPT_ENDPOINT = 0, }

    /// The values of FI_OPT_FI_HMEM_P2P.
    numbers c_int {
        FI_HMEM_P2P_ENABLED = 0,
        FI_HMEM_P2P_REQUIRED = 1,
        FI_HMEM_P2P_PREFERRED = 2,
        FI_HMEM_P2P_DISABLED = 3,
    }

    /// An untagged send or receive.
    struct fi_msg {
        msg_iov: *const Segment,
        desc: *mut Descriptor,
        iov_count: usize,
        addr: PeerId,
        context: Context,
        data: u64,
    }

    /// The operations of every kind of endpoint.
    table fi_ops_ep {
        cancel(fid: *mut fid, context: Context) -> isize as fi_cancel;
        getopt(fid: *mut fid, level: c_int, optname: c_int, optval: *mut c_void,
            optlen: *mut usize) -> c_int as fi_getopt;
        setopt(fid: *mut fid, level: c_int, optname: c_int, optval: *const c_void,
            optlen: usize) -> c_int as fi_setopt;
        tx_ctx(sep: *mut fid_ep, index: c_int, attr: *mut fi_tx_attr, tx_ep: *mut *mut fid_ep,
            context: Context) -> c_int as fi_tx_context;
        rx_ctx(sep: *mut fid_ep, index: c_int, attr: *mut fi_rx_attr, rx_ep: *mut *mut fid_ep,
            context: Context) -> c_int as fi_rx_context;
        rx_size_left(ep: *mut fid_ep) -> isize as fi_rx_size_left;
        tx_size_left(ep: *mut fid_ep) -> isize as fi_tx_size_left;
        export_xpu(ep: *mut fid_ep, flags: u64,
            xpu_ep: *mut fid_xpu_ep) -> c_int as fi_ep_export_xpu if_present;
    }

    /// Untagged messages.
    table fi_ops_msg {
        recv(ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: Descriptor, src_addr: PeerId,
            context: Context) -> isize as fi_recv;
        recvv(ep: *mut fid_ep, iov: *const Segment, desc: *mut Descriptor, count: usize,
            src_addr: PeerId, context: Context) -> isize as fi_recvv;
        recvmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: Flags) -> isize as fi_recvmsg;
        send(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: Descriptor, dest_addr: PeerId,
            context: Context) -> isize as fi_send;
        sendv(ep: *mut fid_ep, iov: *const Segment, desc: *mut Descriptor, count: usize,
            dest_addr: PeerId, context: Context) -> isize as fi_sendv;
        sendmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: Flags) -> isize as fi_sendmsg;
        inject(ep: *mut fid_ep, buf: *const c_void, len: usize,
            dest_addr: PeerId) -> isize as fi_inject;
        senddata(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: Descriptor, data: u64,
            dest_addr: PeerId, context: Context) -> isize as fi_senddata;
        injectdata(ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64,
            dest_addr: PeerId) -> isize as fi_injectdata;
    }

    /// An endpoint, or one of its contexts.
    struct fid_ep {
        fid: fid,
        ops: *mut fi_ops_ep,
        cm: *mut fi_ops_cm,
        msg: *mut fi_ops_msg,
        rma: *mut fi_ops_rma,
        tagged: *mut fi_ops_tagged,
        atomic: *mut fi_ops_atomic,
        collective: *mut fi_ops_collective,
    }

    /// A listener. It is laid out as the start of an endpoint.
    struct fid_pep { fid: fid, ops: *mut fi_ops_ep, cm: *mut fi_ops_cm, }

    /// A shared transmit context. It is laid out as the start of an endpoint.
    struct fid_stx { fid: fid, ops: *mut fi_ops_ep, }
}

declare! { TAGGED:
    /// The fields of a tag under FI_TAG_MPI.
    macros u64 { FI_MPI_IGNORE_TAG = 0xFFFF_FFFF, FI_MPI_IGNORE_PAYLOAD = 0xFF << 32, }

    /// A tagged send or receive.
    struct fi_msg_tagged {
        msg_iov: *const Segment,
        desc: *mut Descriptor,
        iov_count: usize,
        addr: PeerId,
        tag: u64,
        ignore: u64,
        context: Context,
        data: u64,
    }

    /// Tagged messages.
    table fi_ops_tagged {
        recv(ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: Descriptor, src_addr: PeerId,
            tag: u64, ignore: u64, context: Context) -> isize as fi_trecv;
        recvv(ep: *mut fid_ep, iov: *const Segment, desc: *mut Descriptor, count: usize,
            src_addr: PeerId, tag: u64, ignore: u64, context: Context) -> isize as fi_trecvv;
        recvmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: Flags) -> isize as fi_trecvmsg;
        send(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: Descriptor, dest_addr: PeerId,
            tag: u64, context: Context) -> isize as fi_tsend;
        sendv(ep: *mut fid_ep, iov: *const Segment, desc: *mut Descriptor, count: usize,
            dest_addr: PeerId, tag: u64, context: Context) -> isize as fi_tsendv;
        sendmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: Flags) -> isize as fi_tsendmsg;
        inject(ep: *mut fid_ep, buf: *const c_void, len: usize, dest_addr: PeerId,
            tag: u64) -> isize as fi_tinject;
        senddata(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: Descriptor, data: u64,
            dest_addr: PeerId, tag: u64, context: Context) -> isize as fi_tsenddata;
        injectdata(ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64, dest_addr: PeerId,
            tag: u64) -> isize as fi_tinjectdata;
    }
}
