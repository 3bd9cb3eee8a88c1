//! `infiniband/efadv.h`. The library is told the size of each structure, and uses no more.

constants!(u32: EFADV_QP_DRIVER_TYPE_SRD = 0);
constants!(u32:
    EFADV_DEVICE_ATTR_CAPS_RDMA_READ = 1,
    EFADV_DEVICE_ATTR_CAPS_RNR_RETRY = 1 << 1,
    EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE = 1 << 3,
    EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV = 1 << 4,
);
constants!(u16: EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV = 1);

structures! {
    efadv_device_attr {
        comp_mask: u64,
        max_sq_wr: u32,
        max_rq_wr: u32,
        max_sq_sge: u16,
        max_rq_sge: u16,
        inline_buf_size: u16,
        reserved: [u8; 2],
        device_caps: u32,
        max_rdma_size: u32,
    }

    efadv_qp_init_attr { comp_mask: u64, driver_qp_type: u32, flags: u16, sl: u8, reserved: u8 }

    efadv_ah_attr { comp_mask: u64, ahn: u16, reserved: [u8; 6] }
}
