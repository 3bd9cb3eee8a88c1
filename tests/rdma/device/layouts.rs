//! Our declarations against those that rdma-sys generates from the installed headers.

use std::mem::offset_of;

use rdma_sys as theirs;
use weft_ibverbs::sys as ours;

fn size_of_field<S, F>(_field: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

macro_rules! same_field {
    ($type:ident, $field:ident) => {
        same_field!($type, $field = $field);
        assert_eq!(
            size_of_field(|whole: &ours::$type| &whole.$field),
            size_of_field(|whole: &theirs::$type| &whole.$field),
            stringify!(the size of $type.$field),
        );
    };
    ($type:ident, $field:ident = $($path:ident).+) => {
        assert_eq!(offset_of!(ours::$type, $field), offset_of!(theirs::$type, $($path).+), stringify!($type.$field));
    };
}

/// `whole` structures are ours to allocate, so their size must agree; a `start` may be shorter.
macro_rules! same_layouts {
    ($($extent:ident $type:ident { $($field:ident $(= $($path:ident).+)?)* })*) => {$(
        $(same_field!($type, $field $(= $($path).+)?);)*
        let (size, real_size) = (size_of::<ours::$type>(), size_of::<theirs::$type>());
        assert!(size == real_size || (stringify!($extent) == "start" && size < real_size), stringify!($type));
        assert_eq!(align_of::<ours::$type>(), align_of::<theirs::$type>(), stringify!($type));
    )*};
}

#[test]
fn devices_ports_and_memory() {
    same_layouts! {
        whole ibv_gid { raw = raw }
        whole ibv_device { node_type transport_type name dev_name dev_path ibdev_path }
        whole ibv_context_ops { alloc_mw bind_mw dealloc_mw poll_cq req_notify_cq post_srq_recv post_send post_recv }
        whole ibv_context { device ops cmd_fd async_fd num_comp_vectors mutex abi_compat }
        whole ibv_device_attr {
            fw_ver node_guid sys_image_guid max_mr_size page_size_cap vendor_id vendor_part_id hw_ver
            max_qp max_qp_wr device_cap_flags max_sge max_sge_rd max_cq max_cqe max_mr max_pd
            max_qp_rd_atom max_ee_rd_atom max_res_rd_atom max_qp_init_rd_atom max_ee_init_rd_atom
            atomic_cap max_srq max_srq_wr max_srq_sge max_pkeys local_ca_ack_delay phys_port_cnt
        }
        whole ibv_odp_caps {
            general_caps
            rc_odp_caps = per_transport_caps.rc_odp_caps
            uc_odp_caps = per_transport_caps.uc_odp_caps
            ud_odp_caps = per_transport_caps.ud_odp_caps
        }
        start ibv_device_attr_ex { orig_attr comp_mask odp_caps }
        start ibv_port_attr {
            state max_mtu active_mtu gid_tbl_len port_cap_flags max_msg_sz bad_pkey_cntr qkey_viol_cntr
            pkey_tbl_len lid sm_lid lmc max_vl_num sm_sl subnet_timeout init_type_reply active_width
            active_speed phys_state link_layer flags port_cap_flags2
        }
        whole ibv_gid_entry { gid gid_index port_num gid_type ndev_ifindex }
        whole ibv_async_event { element event_type }
        whole ibv_pd { context handle }
        whole ibv_mr { context pd addr length handle lkey rkey }
        start ibv_mw { context pd rkey }
        whole ibv_mw_bind_info { mr addr length mw_access_flags }
        whole ibv_mw_bind { wr_id send_flags bind_info }
        whole ibv_global_route { dgid flow_label sgid_index hop_limit traffic_class }
        whole ibv_ah_attr { grh dlid sl src_path_bits static_rate is_global port_num }
        start ibv_ah { context }
    }
    macro_rules! same_distance_from_the_end {
        ($($field:ident)*) => {$(assert_eq!(
            size_of::<ours::verbs_context>() - offset_of!(ours::verbs_context, $field),
            size_of::<theirs::verbs_context>() - offset_of!(theirs::verbs_context, $field),
            stringify!($field),
        );)*};
    }
    same_distance_from_the_end!(query_port query_device_ex sz context);
}

#[test]
fn queues_and_requests() {
    same_layouts! {
        start ibv_comp_channel { context fd }
        start ibv_cq { context channel cq_context handle cqe }
        whole ibv_wc {
            wr_id status opcode vendor_err byte_len imm_data = imm_data_invalidated_rkey_union
            qp_num src_qp wc_flags pkey_index slid sl dlid_path_bits
        }
        start ibv_srq { context }
        whole ibv_srq_attr { max_wr max_sge srq_limit }
        whole ibv_srq_init_attr { srq_context attr }
        whole ibv_qp_cap { max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data }
        whole ibv_qp_init_attr { qp_context send_cq recv_cq srq cap qp_type sq_sig_all }
        whole ibv_qp_init_attr_ex {
            qp_context send_cq recv_cq srq cap qp_type sq_sig_all comp_mask pd xrcd create_flags
            max_tso_header rwq_ind_tbl rx_hash_conf source_qpn send_ops_flags
        }
        whole ibv_qp_attr {
            qp_state cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num qp_access_flags
            cap ah_attr alt_ah_attr pkey_index alt_pkey_index en_sqd_async_notify sq_draining
            max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry
            alt_port_num alt_timeout rate_limit
        }
        whole ibv_qp {
            context qp_context pd send_cq recv_cq srq handle qp_num state qp_type mutex cond events_completed
        }
        start ibv_qp_ex {
            qp_base comp_mask wr_id wr_flags wr_rdma_read wr_rdma_write wr_send wr_send_imm wr_set_ud_addr
            wr_set_inline_data_list wr_set_sge wr_set_sge_list wr_start wr_complete
        }
        whole ibv_ece { vendor_id options comp_mask }
        whole ibv_data_buf { addr length }
        whole ibv_sge { addr length lkey }
        whole rdma_t { remote_addr rkey }
        whole atomic_t { remote_addr compare_add swap rkey }
        whole ud_t { ah remote_qpn remote_qkey }
        whole wr_t {}
        whole ibv_send_wr {
            wr_id next sg_list num_sge opcode send_flags imm_data = imm_data_invalidated_rkey_union wr
        }
        whole ibv_recv_wr { wr_id next sg_list num_sge }
    }
}

#[test]
fn the_connection_manager() {
    same_layouts! {
        whole rdma_event_channel { fd }
        whole rdma_addr { src_storage = src_addr_union dst_storage = dst_addr_union addr }
        whole rdma_route { addr path_rec num_paths }
        start rdma_cm_id { verbs channel context qp route ps port_num }
        whole rdma_conn_param {
            private_data private_data_len responder_resources initiator_depth flow_control retry_count
            rnr_retry_count srq qp_num
        }
        start rdma_cm_event { id listen_id event status param = param }
    }
}

#[test]
fn constants() {
    macro_rules! same {
        ($($group:ident $suffix:tt: $($name:ident)*;)*) => {$($(same!($group $suffix $name);)*)*};
        ($group:ident numbers $name:ident) => {
            assert_eq!(ours::$name as u64, theirs::$group::$name as u64, stringify!($name))
        };
        ($group:ident bits $name:ident) => {
            assert_eq!(ours::$name as u64, theirs::$group::$name.0 as u64, stringify!($name))
        };
    }
    same! {
        ibv_transport_type numbers: IBV_TRANSPORT_IB IBV_TRANSPORT_IWARP;
        ibv_port_state numbers: IBV_PORT_ACTIVE;
        ibv_atomic_cap numbers: IBV_ATOMIC_NONE;
        ibv_odp_general_caps bits: IBV_ODP_SUPPORT;
        ibv_odp_transport_cap_bits bits:
            IBV_ODP_SUPPORT_SEND IBV_ODP_SUPPORT_RECV IBV_ODP_SUPPORT_WRITE IBV_ODP_SUPPORT_READ;
        ibv_access_flags bits:
            IBV_ACCESS_LOCAL_WRITE IBV_ACCESS_REMOTE_WRITE IBV_ACCESS_REMOTE_READ
            IBV_ACCESS_REMOTE_ATOMIC IBV_ACCESS_MW_BIND IBV_ACCESS_ON_DEMAND IBV_ACCESS_RELAXED_ORDERING;
        ibv_event_type numbers:
            IBV_EVENT_CQ_ERR IBV_EVENT_QP_FATAL IBV_EVENT_QP_REQ_ERR IBV_EVENT_QP_ACCESS_ERR
            IBV_EVENT_COMM_EST IBV_EVENT_DEVICE_FATAL IBV_EVENT_PORT_ERR IBV_EVENT_SRQ_ERR
            IBV_EVENT_QP_LAST_WQE_REACHED;
        ibv_qp_type numbers: IBV_QPT_RC IBV_QPT_UD IBV_QPT_DRIVER;
        ibv_qp_state numbers: IBV_QPS_INIT IBV_QPS_RTR IBV_QPS_RTS IBV_QPS_SQE IBV_QPS_ERR;
        ibv_qp_attr_mask bits:
            IBV_QP_STATE IBV_QP_PKEY_INDEX IBV_QP_PORT IBV_QP_QKEY IBV_QP_RNR_RETRY IBV_QP_SQ_PSN
            IBV_QP_ACCESS_FLAGS IBV_QP_AV IBV_QP_PATH_MTU IBV_QP_TIMEOUT IBV_QP_RETRY_CNT IBV_QP_RQ_PSN
            IBV_QP_MAX_QP_RD_ATOMIC IBV_QP_MIN_RNR_TIMER IBV_QP_MAX_DEST_RD_ATOMIC IBV_QP_DEST_QPN;
        ibv_device_cap_flags bits: IBV_DEVICE_MEM_WINDOW;
        ibv_mw_type numbers: IBV_MW_TYPE_1;
        ibv_qp_init_attr_mask bits: IBV_QP_INIT_ATTR_PD IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        ibv_qp_create_send_ops_flags bits:
            IBV_QP_EX_WITH_SEND IBV_QP_EX_WITH_SEND_WITH_IMM IBV_QP_EX_WITH_RDMA_READ
            IBV_QP_EX_WITH_RDMA_WRITE;
        ibv_wr_opcode numbers:
            IBV_WR_RDMA_WRITE IBV_WR_RDMA_WRITE_WITH_IMM IBV_WR_SEND IBV_WR_SEND_WITH_IMM
            IBV_WR_RDMA_READ IBV_WR_ATOMIC_CMP_AND_SWP IBV_WR_ATOMIC_FETCH_AND_ADD;
        ibv_send_flags bits: IBV_SEND_FENCE IBV_SEND_SIGNALED IBV_SEND_INLINE;
        ibv_wc_status numbers:
            IBV_WC_SUCCESS IBV_WC_LOC_LEN_ERR IBV_WC_LOC_PROT_ERR IBV_WC_WR_FLUSH_ERR
            IBV_WC_LOC_ACCESS_ERR IBV_WC_REM_INV_REQ_ERR IBV_WC_REM_ACCESS_ERR IBV_WC_REM_OP_ERR
            IBV_WC_RETRY_EXC_ERR IBV_WC_RNR_RETRY_EXC_ERR IBV_WC_REM_INV_RD_REQ_ERR
            IBV_WC_REM_ABORT_ERR IBV_WC_RESP_TIMEOUT_ERR;
        ibv_wc_opcode numbers: IBV_WC_RDMA_READ IBV_WC_RECV_RDMA_WITH_IMM;
        ibv_wc_flags bits: IBV_WC_WITH_IMM;
        rdma_port_space numbers: RDMA_PS_TCP;
        rdma_cm_event_type numbers:
            RDMA_CM_EVENT_ADDR_RESOLVED RDMA_CM_EVENT_ADDR_ERROR RDMA_CM_EVENT_ROUTE_RESOLVED
            RDMA_CM_EVENT_ROUTE_ERROR RDMA_CM_EVENT_CONNECT_REQUEST RDMA_CM_EVENT_CONNECT_RESPONSE
            RDMA_CM_EVENT_CONNECT_ERROR RDMA_CM_EVENT_UNREACHABLE RDMA_CM_EVENT_REJECTED
            RDMA_CM_EVENT_ESTABLISHED RDMA_CM_EVENT_DISCONNECTED RDMA_CM_EVENT_DEVICE_REMOVAL;
    }
    assert_eq!(ours::IBV_GID_TYPE_ROCE_V2, theirs::IBV_GID_TYPE_ROCE_V2);
}
