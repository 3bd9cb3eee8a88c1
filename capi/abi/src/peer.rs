//! `rdma/providers/fi_peer.h`: objects that one C provider lends to another.

use crate::prelude::*;

/// Finds the source of a message that arrived before its sender's address was known.
pub type fi_peer_get_addr = Option<unsafe extern "C" fn(*mut fi_peer_rx_entry) -> PeerId>;

declare! { PEER:
    /// What a peer asks of an address vector's owner.
    table fi_ops_av_owner {
        query(av: *mut fid_peer_av, attr: *mut fi_av_attr) -> c_int;
        ep_addr(av: *mut fid_peer_av, ep: *mut fid_ep) -> PeerId;
    }

    /// A lent address vector.
    struct fid_peer_av { fid: fid, owner_ops: *mut fi_ops_av_owner, }

    /// The context of fi_av_open under FI_PEER.
    struct fi_peer_av_context { size: usize, av: *mut fid_peer_av, }

    /// What a peer asks of a set's owner.
    table fi_ops_av_set_owner {
        members(av: *mut fid_peer_av_set, addr: *mut PeerId, count: *mut usize) -> c_int;
    }

    /// A lent set of addresses.
    struct fid_peer_av_set { fid: fid, owner_ops: *mut fi_ops_av_set_owner, }

    /// The context of fi_av_set under FI_PEER.
    struct fi_peer_av_set_context { size: usize, av_set: *mut fid_peer_av_set, }

    /// How a peer writes to a completion queue.
    table fi_ops_cq_owner {
        write(cq: *mut fid_peer_cq, context: Context, flags: Flags, len: usize, buf: *mut c_void,
            data: u64, tag: u64, src: PeerId) -> isize;
        writeerr(cq: *mut fid_peer_cq, err_entry: *const fi_cq_err_entry) -> isize;
    }

    /// A lent completion queue.
    struct fid_peer_cq { fid: fid, owner_ops: *mut fi_ops_cq_owner, }

    /// The context of fi_cq_open under FI_PEER.
    struct fi_peer_cq_context { size: usize, cq: *mut fid_peer_cq, }

    /// How a peer counts.
    table fi_ops_cntr_owner {
        inc(cntr: *mut fid_peer_cntr);
        incerr(cntr: *mut fid_peer_cntr);
    }

    /// A lent counter.
    struct fid_peer_cntr { fid: fid, owner_ops: *mut fi_ops_cntr_owner, }

    /// The context of fi_cntr_open under FI_PEER.
    struct fi_peer_cntr_context { size: usize, cntr: *mut fid_peer_cntr, }

    /// The context of fi_domain2 under FI_PEER.
    struct fi_peer_domain_context { size: usize, domain: *mut fid_domain, }

    /// The context of fi_eq_open under FI_PEER.
    struct fi_peer_eq_context { size: usize, eq: *mut fid_eq, }

    /// A receive, or a message that waits for one.
    struct fi_peer_rx_entry {
        srx: *mut fid_peer_srx,
        addr: PeerId,
        msg_size: usize,
        tag: u64,
        cq_data: u64,
        flags: Flags,
        context: Context,
        count: usize,
        desc: *mut Descriptor,
        peer_context: Context,
        owner_context: Context,
        iov: *mut Segment,
    }

    /// A message to match.
    struct fi_peer_match_attr { addr: PeerId, msg_size: usize, tag: u64, }

    /// What a peer asks of a receive context's owner.
    table fi_ops_srx_owner {
        get_msg(srx: *mut fid_peer_srx, attr: *mut fi_peer_match_attr,
            entry: *mut *mut fi_peer_rx_entry) -> c_int;
        get_tag(srx: *mut fid_peer_srx, attr: *mut fi_peer_match_attr,
            entry: *mut *mut fi_peer_rx_entry) -> c_int;
        queue_msg(entry: *mut fi_peer_rx_entry) -> c_int;
        queue_tag(entry: *mut fi_peer_rx_entry) -> c_int;
        foreach_unspec_addr(srx: *mut fid_peer_srx, get_addr: fi_peer_get_addr);
        free_entry(entry: *mut fi_peer_rx_entry);
    }

    /// What that owner asks of the peer.
    table fi_ops_srx_peer {
        start_msg(entry: *mut fi_peer_rx_entry) -> c_int;
        start_tag(entry: *mut fi_peer_rx_entry) -> c_int;
        discard_msg(entry: *mut fi_peer_rx_entry) -> c_int;
        discard_tag(entry: *mut fi_peer_rx_entry) -> c_int;
    }

    /// A lent receive context.
    struct fid_peer_srx {
        ep_fid: fid_ep,
        owner_ops: *mut fi_ops_srx_owner,
        peer_ops: *mut fi_ops_srx_peer,
    }

    /// The context of fi_srx_context under FI_PEER.
    struct fi_peer_srx_context { size: usize, srx: *mut fid_peer_srx, }

    /// How a provider hears of the transfers that it asked another to make.
    table fi_ops_transfer_peer {
        complete(ep: *mut fid_ep, buf: *mut fi_cq_tagged_entry, src_addr: PeerId) -> isize;
        comperr(ep: *mut fid_ep, buf: *mut fi_cq_err_entry) -> isize;
    }

    /// The context of fi_endpoint under FI_PEER_TRANSFER.
    struct fi_peer_transfer_context {
        size: usize,
        info: *mut fi_info,
        ep: *mut fid_ep,
        peer_ops: *mut fi_ops_transfer_peer,
    }
}
