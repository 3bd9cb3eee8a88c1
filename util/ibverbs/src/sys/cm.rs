//! `rdma/rdma_cma.h`.

use std::ffi::c_int;

use super::*;

constants!(u32:
    RDMA_CM_EVENT_ADDR_RESOLVED = 0,
    RDMA_CM_EVENT_ADDR_ERROR = 1,
    RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
    RDMA_CM_EVENT_ROUTE_ERROR = 3,
    RDMA_CM_EVENT_CONNECT_REQUEST = 4,
    RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
    RDMA_CM_EVENT_CONNECT_ERROR = 6,
    RDMA_CM_EVENT_UNREACHABLE = 7,
    RDMA_CM_EVENT_REJECTED = 8,
    RDMA_CM_EVENT_ESTABLISHED = 9,
    RDMA_CM_EVENT_DISCONNECTED = 10,
    RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
);
constants!(u32: RDMA_PS_TCP = 0x0106);
constants!(c_int: RDMA_OPTION_ID = 0, RDMA_OPTION_ID_TOS = 0);

structures! {
    rdma_event_channel { fd: c_int }

    rdma_addr { src_storage: [u64; 16], dst_storage: [u64; 16], addr: [u64; 5] }

    rdma_route { addr: rdma_addr, path_rec: Unused, num_paths: c_int }

    rdma_cm_id {
        verbs: *mut ibv_context,
        channel: *mut rdma_event_channel,
        context: usize,
        qp: *mut ibv_qp,
        route: rdma_route,
        ps: u32,
        port_num: u8,
    }

    rdma_conn_param {
        private_data: *const u8,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }

    rdma_cm_event {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: u32,
        status: c_int,
        param: rdma_conn_param,
    }
}
