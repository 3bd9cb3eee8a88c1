//! `rdma/fi_ext_efa.h`: the efa provider's own operations.

use crate::prelude::*;

declare! { EFA:
    /// A hint that a read or a write is one of many short ones.
    macros u64 { FI_EFA_WR_HIGH_PPS = 1 << 60, }

    /// What a fabric gives for FI_EFA_FEATURE_OPS.
    struct fi_efa_feature_ops { ; query(feature: *const c_char) -> bool; }

    /// The bits of ic_id_validity.
    numbers c_int {
        FI_EFA_MR_ATTR_RECV_IC_ID = 1,
        FI_EFA_MR_ATTR_RDMA_READ_IC_ID = 2,
        FI_EFA_MR_ATTR_RDMA_RECV_IC_ID = 4,
    }

    /// The interconnects by which the device reaches a region.
    struct fi_efa_mr_attr {
        ic_id_validity: u16,
        recv_ic_id: u16,
        rdma_read_ic_id: u16,
        rdma_recv_ic_id: u16,
    }

    /// What a domain gives for FI_EFA_DOMAIN_OPS.
    struct fi_efa_ops_domain { ; query_mr(mr: *mut fid_mr, mr_attr: *mut fi_efa_mr_attr) -> c_int; }

    /// What a work queue can do.
    enum fi_efa_wq_caps { FI_EFA_WQ_CAPS_64_BIT_REQ_ID = 1, }

    /// A work queue's ring, for a GPU that posts by itself.
    struct fi_efa_wq_attr {
        buffer: *mut u8,
        entry_size: u32,
        num_entries: u32,
        doorbell: *mut u32,
        max_batch: u32,
        caps: u16,
    }

    /// A completion queue's ring.
    struct fi_efa_cq_attr { buffer: *mut u8, entry_size: u32, num_entries: u32, }

    /// The flags of fi_efa_cq_init_attr.
    numbers c_int { FI_EFA_CQ_INIT_FLAGS_EXT_MEM_DMABUF = 1, }

    /// The application's memory for a ring.
    struct fi_efa_ring_dmabuf { buffer: *mut u8, length: u64, offset: u64, fd: u32, }

    /// Where a completion queue's ring is to be.
    struct fi_efa_cq_init_attr { flags: u64, ext_mem_dmabuf: fi_efa_ring_dmabuf, }

    /// Which member of fi_efa_memory_location counts.
    enum fi_efa_memory_location_type {
        FI_EFA_MEMORY_LOCATION_VA = 0,
        FI_EFA_MEMORY_LOCATION_DMABUF = 1,
    }

    /// A place in a dma-buf.
    struct fi_efa_dmabuf_location { offset: u64, fd: c_int, reserved: u32, }

    /// A place in the application's memory.
    struct fi_efa_memory_location {
        ptr: *mut u8,
        dmabuf: fi_efa_dmabuf_location,
        r#type: u8,
        reserved: [u8; 7],
    }

    /// The flags of fi_efa_comp_cntr_init_attr.
    numbers c_int {
        FI_EFA_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM = 1,
        FI_EFA_COMP_CNTR_INIT_WITH_ERR_EXTERNAL_MEM = 2,
    }

    /// Where a counter's two values are to be.
    struct fi_efa_comp_cntr_init_attr {
        comp_mask: u64,
        flags: u32,
        reserved: u32,
        comp_cntr_ext_mem: fi_efa_memory_location,
        err_cntr_ext_mem: fi_efa_memory_location,
    }

    /// What a domain gives for FI_EFA_GDA_OPS.
    struct fi_efa_ops_gda {
        ;
        query_addr(ep_fid: *mut fid_ep, addr: PeerId, ahn: *mut u16, remote_qpn: *mut u16,
            remote_qkey: *mut u32) -> c_int;
        query_qp_wqs(ep_fid: *mut fid_ep, sq_attr: *mut fi_efa_wq_attr,
            rq_attr: *mut fi_efa_wq_attr) -> c_int;
        query_cq(cq_fid: *mut fid_cq, cq_attr: *mut fi_efa_cq_attr) -> c_int;
        cq_open_ext(domain_fid: *mut fid_domain, attr: *mut fi_cq_attr,
            efa_cq_init_attr: *mut fi_efa_cq_init_attr, cq_fid: *mut *mut fid_cq,
            context: Context) -> c_int;
        get_mr_lkey(mr: *mut fid_mr) -> u64;
        cntr_open_ext(domain: *mut fid_domain, attr: *mut fi_cntr_attr, cntr: *mut *mut fid_cntr,
            context: Context, efa_attr: *mut fi_efa_comp_cntr_init_attr) -> c_int;
    }
}
