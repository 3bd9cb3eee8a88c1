//! `rdma/fabric.h`: `fi_info` and its parts. Each release only added fields at the end.

use crate::prelude::*;

declare! { ATTRIBUTES:
    /// An endpoint's transmit side.
    struct fi_tx_attr {
        caps: Caps,
        mode: Mode,
        op_flags: Flags,
        msg_order: Order,
        comp_order: Order,
        inject_size: usize,
        size: usize,
        iov_limit: usize,
        rma_iov_limit: usize,
        tclass: u32,
    }

    /// An endpoint's receive side.
    struct fi_rx_attr {
        caps: Caps,
        mode: Mode,
        op_flags: Flags,
        msg_order: Order,
        comp_order: Order,
        total_buffered_recv: usize,
        size: usize,
        iov_limit: usize,
    }

    /// An endpoint as a whole.
    struct fi_ep_attr {
        r#type: EndpointType,
        protocol: Protocol,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
        mem_tag_format: u64,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        auth_key_size: usize,
        auth_key: *mut u8,
        xpu_ctx: *mut fid_xpu_ctx,
    }

    /// One interface, and the objects opened on it.
    struct fi_domain_attr {
        domain: *mut fid_domain,
        name: *mut c_char,
        threading: Threading,
        control_progress: Progress,
        progress: Progress | data_progress: Progress,
        resource_mgmt: ResourceManagement,
        av_type: AvType,
        mr_mode: MrMode,
        mr_key_size: usize,
        cq_data_size: usize,
        cq_cnt: usize,
        ep_cnt: usize,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        max_ep_tx_ctx: usize,
        max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize,
        max_ep_srx_ctx: usize,
        cntr_cnt: usize,
        mr_iov_limit: usize,
        caps: Caps,
        mode: Mode,
        auth_key: *mut u8,
        auth_key_size: usize,
        max_err_data: usize,
        mr_cnt: usize,
        tclass: u32,
        max_ep_auth_key: usize,
        max_group_id: u32,
        max_cntr_value: u64,
        max_err_cntr_value: u64,
        max_xpu_ctx_cnt: usize,
    }

    /// A network, and the provider that reaches it.
    struct fi_fabric_attr {
        fabric: *mut fid_fabric,
        name: *mut c_char,
        prov_name: *mut c_char,
        prov_version: Version,
        api_version: Version,
    }

    /// One way to communicate, or a wish for one. It and all that it owns are on the C heap.
    struct fi_info {
        next: *mut fi_info,
        caps: Caps,
        mode: Mode,
        addr_format: AddressFormat,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: *mut c_void,
        dest_addr: *mut c_void,
        handle: *mut fid,
        tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr,
        nic: *mut fid_nic,
    }

    /// What a network device is.
    struct fi_device_attr {
        name: *mut c_char,
        device_id: *mut c_char,
        device_version: *mut c_char,
        vendor_id: *mut c_char,
        driver: *mut c_char,
        firmware: *mut c_char,
    }

    /// The kind of bus that a device is on.
    enum fi_bus_type { FI_BUS_UNSPEC = 0, FI_BUS_UNKNOWN = 0, FI_BUS_PCI = 1, }

    /// A place on the PCI bus.
    struct fi_pci_attr { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8, }

    /// A place on a bus.
    union fi_bus_place { pci: fi_pci_attr, }

    /// Where a device is attached.
    struct fi_bus_attr { bus_type: fi_bus_type, attr: fi_bus_place, }

    /// A device's link.
    struct fi_link_attr {
        address: *mut c_char,
        mtu: usize,
        speed: usize,
        state: LinkState,
        network_type: *mut c_char,
    }

    /// A network interface. It frees, copies and prints itself through its own operations.
    struct fid_nic {
        fid: fid,
        device_attr: *mut fi_device_attr,
        bus_attr: *mut fi_bus_attr,
        link_attr: *mut fi_link_attr,
        prov_attr: *mut c_void,
    }
}
