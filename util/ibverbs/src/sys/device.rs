//! `infiniband/verbs.h`: devices, ports and memory.

use std::ffi::{c_char, c_int};

use super::*;

constants!(c_int: IBV_TRANSPORT_IB = 0, IBV_TRANSPORT_IWARP = 1);
constants!(u8: IBV_LINK_LAYER_ETHERNET = 2);
constants!(u32: IBV_PORT_ACTIVE = 4, IBV_ATOMIC_NONE = 0, IBV_GID_TYPE_ROCE_V2 = 2);
constants!(u32: IBV_DEVICE_MEM_WINDOW = 1 << 17, IBV_MW_TYPE_1 = 1);
constants!(u64: IBV_ODP_SUPPORT = 1);
constants!(u32:
    IBV_ODP_SUPPORT_SEND = 1,
    IBV_ODP_SUPPORT_RECV = 1 << 1,
    IBV_ODP_SUPPORT_WRITE = 1 << 2,
    IBV_ODP_SUPPORT_READ = 1 << 3,
);
constants!(u32:
    IBV_ACCESS_LOCAL_WRITE = 1,
    IBV_ACCESS_REMOTE_WRITE = 1 << 1,
    IBV_ACCESS_REMOTE_READ = 1 << 2,
    IBV_ACCESS_REMOTE_ATOMIC = 1 << 3,
    IBV_ACCESS_MW_BIND = 1 << 4,
    IBV_ACCESS_ON_DEMAND = 1 << 6,
    IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
);
constants!(u32:
    IBV_EVENT_CQ_ERR = 0,
    IBV_EVENT_QP_FATAL = 1,
    IBV_EVENT_QP_REQ_ERR = 2,
    IBV_EVENT_QP_ACCESS_ERR = 3,
    IBV_EVENT_COMM_EST = 4,
    IBV_EVENT_DEVICE_FATAL = 8,
    IBV_EVENT_PORT_ERR = 10,
    IBV_EVENT_SRQ_ERR = 14,
    IBV_EVENT_QP_LAST_WQE_REACHED = 16,
);

/// Aligned as the C union is, which also holds two 64-bit halves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C, align(8))]
pub struct ibv_gid {
    pub raw: [u8; 16],
}

structures! {
    ibv_device {
        _ops: [Unused; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
        dev_name: [c_char; 64],
        dev_path: [c_char; 256],
        ibdev_path: [c_char; 256],
    }

    ibv_context_ops {
        _before_alloc_mw: [Unused; 7],
        alloc_mw: Option<unsafe extern "C" fn(*mut ibv_pd, u32) -> *mut ibv_mw>,
        bind_mw: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int>,
        dealloc_mw: Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
        _before_poll_cq: Unused,
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _before_post_srq_recv: [Unused; 7],
        post_srq_recv: Option<Post<ibv_srq, ibv_recv_wr>>,
        _before_post_send: [Unused; 4],
        post_send: Option<Post<ibv_qp, ibv_send_wr>>,
        post_recv: Option<Post<ibv_qp, ibv_recv_wr>>,
        _rest: [Unused; 5],
    }

    ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: libc::pthread_mutex_t,
        abi_compat: usize,
    }

    // This one grows at its start, so it is declared from its end.
    verbs_context {
        query_port: Option<unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int>,
        _before_query_device_ex: [Unused; 26],
        query_device_ex: Option<
            unsafe extern "C" fn(*mut ibv_context, Unused, *mut ibv_device_attr_ex, usize) -> c_int,
        >,
        _before_sz: [Unused; 11],
        sz: usize,
        context: ibv_context,
    }

    ibv_device_attr {
        fw_ver: [c_char; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: c_int,
        max_qp_wr: c_int,
        device_cap_flags: u32,
        max_sge: c_int,
        max_sge_rd: c_int,
        max_cq: c_int,
        max_cqe: c_int,
        max_mr: c_int,
        max_pd: c_int,
        max_qp_rd_atom: c_int,
        max_ee_rd_atom: c_int,
        max_res_rd_atom: c_int,
        max_qp_init_rd_atom: c_int,
        max_ee_init_rd_atom: c_int,
        atomic_cap: u32,
        _before_max_srq: [c_int; 11],
        max_srq: c_int,
        max_srq_wr: c_int,
        max_srq_sge: c_int,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }

    ibv_odp_caps { general_caps: u64, rc_odp_caps: u32, uc_odp_caps: u32, ud_odp_caps: u32 }

    // The library is told its size, and fills no more.
    ibv_device_attr_ex { orig_attr: ibv_device_attr, comp_mask: u32, odp_caps: ibv_odp_caps }

    ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
    }

    ibv_gid_entry { gid: ibv_gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }

    ibv_async_event { element: Unused, event_type: u32 }

    ibv_pd { context: *mut ibv_context, handle: u32 }

    ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: Unused,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    ibv_mw { context: *mut ibv_context, pd: *mut ibv_pd, rkey: u32 }

    ibv_mw_bind_info { mr: *mut ibv_mr, addr: u64, length: u64, mw_access_flags: u32 }

    ibv_mw_bind { wr_id: u64, send_flags: u32, bind_info: ibv_mw_bind_info }

    ibv_global_route { dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }

    ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    ibv_ah { context: *mut ibv_context }
}

pub type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;
