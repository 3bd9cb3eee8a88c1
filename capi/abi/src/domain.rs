//! `rdma/fi_domain.h`: domains, address vectors and memory regions.

use crate::prelude::*;

/// The name under which `fi_set_ops` takes a [`fi_hmem_override_ops`].
pub const FI_SET_OPS_HMEM_OVERRIDE: &std::ffi::CStr = c"hmem_override_ops";

declare! { DOMAIN:
    /// Flags of address vectors and their sets.
    macros u64 {
        FI_SYMMETRIC = AvFlags::SYMMETRIC.bits(),
        FI_SYNC_ERR = AvFlags::SYNC_ERR.bits(),
        FI_UNIVERSE = 1 << 57,
        FI_BARRIER_SET = 1 << 40,
        FI_BROADCAST_SET = 1 << 41,
        FI_ALLTOALL_SET = 1 << 42,
        FI_ALLREDUCE_SET = 1 << 43,
        FI_ALLGATHER_SET = 1 << 44,
        FI_REDUCE_SCATTER_SET = 1 << 45,
        FI_REDUCE_SET = 1 << 46,
        FI_SCATTER_SET = 1 << 47,
        FI_GATHER_SET = 1 << 48,
    }

    /// Flags of memory registration.
    macros u64 {
        FI_MR_DMABUF = MrFlags::DMABUF.bits(),
        FI_MR_SINGLE_USE = MrFlags::SINGLE_USE.bits(),
        FI_HMEM_HOST_ALLOC = MrFlags::HMEM_HOST_ALLOC.bits(),
        FI_HMEM_DEVICE_ONLY = MrFlags::HMEM_DEVICE_ONLY.bits(),
        FI_REG_MR = 1 << 59,
    }

    /// Where the datatypes and operations that only collectives have start.
    macros c_int { FI_COLLECTIVE_OFFSET = 256, }

    /// How to open an address vector.
    struct fi_av_attr {
        r#type: AvType,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: *const c_char,
        map_addr: *mut c_void,
        flags: AvFlags,
    }

    /// How to open a set of addresses.
    struct fi_av_set_attr {
        count: usize,
        start_addr: PeerId,
        end_addr: PeerId,
        stride: u64,
        comm_key_size: usize,
        comm_key: *mut u8,
        flags: u64,
    }

    /// The operations of an address vector.
    table fi_ops_av {
        insert(av: *mut fid_av, addr: *const c_void, count: usize, fi_addr: *mut PeerId,
            flags: AvFlags, context: Context) -> c_int as fi_av_insert;
        insertsvc(av: *mut fid_av, node: *const c_char, service: *const c_char,
            fi_addr: *mut PeerId, flags: AvFlags, context: Context) -> c_int as fi_av_insertsvc;
        insertsym(av: *mut fid_av, node: *const c_char, nodecnt: usize, service: *const c_char,
            svccnt: usize, fi_addr: *mut PeerId, flags: AvFlags,
            context: Context) -> c_int as fi_av_insertsym;
        remove(av: *mut fid_av, fi_addr: *mut PeerId, count: usize,
            flags: AvFlags) -> c_int as fi_av_remove;
        lookup(av: *mut fid_av, fi_addr: PeerId, addr: *mut c_void,
            addrlen: *mut usize) -> c_int as fi_av_lookup;
        straddr(av: *mut fid_av, addr: *const c_void, buf: *mut c_char,
            len: *mut usize) -> *const c_char as fi_av_straddr;
        av_set(av: *mut fid_av, attr: *mut fi_av_set_attr, av_set: *mut *mut fid_av_set,
            context: Context) -> c_int as fi_av_set if_present;
        insert_auth_key(av: *mut fid_av, auth_key: *const c_void, auth_key_size: usize,
            fi_addr: *mut PeerId, flags: AvFlags) -> c_int as fi_av_insert_auth_key if_present;
        lookup_auth_key(av: *mut fid_av, fi_addr: PeerId, auth_key: *mut c_void,
            auth_key_size: *mut usize) -> c_int as fi_av_lookup_auth_key if_present;
        set_user_id(av: *mut fid_av, fi_addr: PeerId, user_id: PeerId,
            flags: AvFlags) -> c_int as fi_av_set_user_id if_present;
        lookup2(av: *mut fid_av, fi_addr: PeerId, buf: *mut c_void, len: *mut usize, flags: u64,
            ctx: *mut fid_xpu_ctx) -> c_int as fi_av_lookup2 if_present;
    }

    /// An address vector.
    struct fid_av { fid: fid, ops: *mut fi_ops_av, }

    /// A memory region.
    struct fid_mr { fid: fid, mem_desc: Descriptor, key: u64, }

    /// Memory that a device driver exported.
    struct fi_mr_dmabuf { fd: c_int, offset: u64, len: usize, base_addr: *mut c_void, }

    /// An authorization key, named by its place in an address vector.
    struct fi_mr_auth_key { av: *mut fid_av, src_addr: PeerId, }

    /// A device, as its own runtime numbers it.
    union fi_mr_device {
        reserved: u64,
        cuda: c_int,
        ze: c_int,
        neuron: c_int,
        synapseai: c_int,
        rocr: c_int,
    }

    /// How to register memory. API versions before 1.5 end at context, and those before 1.10 at
    /// auth_key.
    struct fi_mr_attr {
        mr_iov: *const Segment | dmabuf: *const fi_mr_dmabuf,
        iov_count: usize,
        access: Access,
        offset: u64,
        requested_key: u64,
        context: Context,
        auth_key_size: usize,
        auth_key: *mut u8,
        iface: MemoryKind,
        device: fi_mr_device,
        hmem_data: *mut c_void,
        page_size: usize,
        base_mr: *const fid_mr,
        sub_mr_cnt: usize,
    }

    /// The argument of FI_REFRESH.
    struct fi_mr_modify { flags: u64, attr: fi_mr_attr, }

    /// The application's own copies to and from device memory.
    table fi_hmem_override_ops {
        copy_from_hmem_iov(dest: *mut c_void, size: usize, iface: MemoryKind, device: u64,
            hmem_iov: *const Segment, hmem_iov_count: usize, hmem_iov_offset: u64) -> isize;
        copy_to_hmem_iov(iface: MemoryKind, device: u64, hmem_iov: *const Segment,
            hmem_iov_count: usize, hmem_iov_offset: u64, src: *const c_void, size: usize) -> isize;
    }

    /// The operations of a domain.
    table fi_ops_domain {
        av_open(domain: *mut fid_domain, attr: *mut fi_av_attr, av: *mut *mut fid_av,
            context: Context) -> c_int as fi_av_open;
        cq_open(domain: *mut fid_domain, attr: *mut fi_cq_attr, cq: *mut *mut fid_cq,
            context: Context) -> c_int as fi_cq_open;
        endpoint(domain: *mut fid_domain, info: *mut fi_info, ep: *mut *mut fid_ep,
            context: Context) -> c_int as fi_endpoint;
        scalable_ep(domain: *mut fid_domain, info: *mut fi_info, sep: *mut *mut fid_ep,
            context: Context) -> c_int as fi_scalable_ep;
        cntr_open(domain: *mut fid_domain, attr: *mut fi_cntr_attr, cntr: *mut *mut fid_cntr,
            context: Context) -> c_int as fi_cntr_open;
        poll_open(domain: *mut fid_domain, attr: *mut fi_poll_attr,
            pollset: *mut *mut fid_poll) -> c_int as fi_poll_open;
        stx_ctx(domain: *mut fid_domain, attr: *mut fi_tx_attr, stx: *mut *mut fid_stx,
            context: Context) -> c_int as fi_stx_context;
        srx_ctx(domain: *mut fid_domain, attr: *mut fi_rx_attr, rx_ep: *mut *mut fid_ep,
            context: Context) -> c_int as fi_srx_context;
        query_atomic(domain: *mut fid_domain, datatype: Datatype, op: AtomicOp,
            attr: *mut fi_atomic_attr, flags: u64) -> c_int as fi_query_atomic if_present;
        query_collective(domain: *mut fid_domain, coll: CollectiveOp,
            attr: *mut fi_collective_attr, flags: u64) -> c_int as fi_query_collective if_present;
        endpoint2(domain: *mut fid_domain, info: *mut fi_info, ep: *mut *mut fid_ep, flags: u64,
            context: Context) -> c_int;
        xpu_ctx(domain: *mut fid_domain, attr: *mut fi_xpu_attr, ctx: *mut *mut fid_xpu_ctx,
            context: Context) -> c_int;
    }

    /// A domain's ways to register memory.
    table fi_ops_mr {
        reg(fid: *mut fid, buf: *const c_void, len: usize, access: Access, offset: u64,
            requested_key: u64, flags: MrFlags, mr: *mut *mut fid_mr, context: Context) -> c_int;
        regv(fid: *mut fid, iov: *const Segment, count: usize, access: Access, offset: u64,
            requested_key: u64, flags: MrFlags, mr: *mut *mut fid_mr, context: Context) -> c_int;
        regattr(fid: *mut fid, attr: *const fi_mr_attr, flags: MrFlags,
            mr: *mut *mut fid_mr) -> c_int;
    }

    /// An open domain.
    struct fid_domain { fid: fid, ops: *mut fi_ops_domain, mr: *mut fi_ops_mr, }
}
