//! `rdma/fi_ext.h`: providers' own options, and what an application can lend to the library.

use crate::prelude::*;

declare! { EXT:
    /// The codes from which providers number their own options.
    macros c_int { FI_PROV_SPECIFIC_EFA = 0xefa << 16, FI_PROV_SPECIFIC_TCP = 0x7cb << 16, }

    /// The endpoint options of efa.
    numbers c_int {
        FI_OPT_EFA_RNR_RETRY = -FI_PROV_SPECIFIC_EFA,
        FI_OPT_EFA_EMULATED_READ = 1 - FI_PROV_SPECIFIC_EFA,
        FI_OPT_EFA_EMULATED_WRITE = 2 - FI_PROV_SPECIFIC_EFA,
        FI_OPT_EFA_EMULATED_ATOMICS = 3 - FI_PROV_SPECIFIC_EFA,
        FI_OPT_EFA_USE_DEVICE_RDMA = 4 - FI_PROV_SPECIFIC_EFA,
        FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES = 5 - FI_PROV_SPECIFIC_EFA,
        FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES = 6 - FI_PROV_SPECIFIC_EFA,
        FI_OPT_EFA_HOMOGENEOUS_PEERS = 7 - FI_PROV_SPECIFIC_EFA,
        FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV = 8 - FI_PROV_SPECIFIC_EFA,
    }

    /// The argument of FI_EXPORT_FID.
    struct fi_fid_export { fid: *mut *mut fid, flags: u64, context: Context, }

    /// What the library asks of an application's memory monitor.
    table fi_ops_mem_monitor {
        start(monitor: *mut fid_mem_monitor) -> c_int;
        stop(monitor: *mut fid_mem_monitor);
        subscribe(monitor: *mut fid_mem_monitor, addr: *const c_void, len: usize) -> c_int;
        unsubscribe(monitor: *mut fid_mem_monitor, addr: *const c_void, len: usize);
        valid(monitor: *mut fid_mem_monitor, addr: *const c_void, len: usize) -> bool;
    }

    /// How that monitor reports memory that went away.
    table fi_ops_mem_notify {
        notify(monitor: *mut fid_mem_monitor, addr: *const c_void, len: usize);
    }

    /// An application's memory monitor, to bind to fi_open's "mr_cache".
    struct fid_mem_monitor {
        fid: fid,
        export_ops: *mut fi_ops_mem_monitor,
        import_ops: *mut fi_ops_mem_notify,
    }

    /// Tells a logger that FI_LOG_PROV leaves this provider out.
    macros u64 { FI_LOG_PROV_FILTERED = 1, }

    /// An application's logger.
    table fi_ops_log {
        enabled(prov: *const fi_provider, level: fi_log_level, subsys: fi_log_subsys,
            flags: u64) -> c_int;
        ready(prov: *const fi_provider, level: fi_log_level, subsys: fi_log_subsys, flags: u64,
            showtime: *mut u64) -> c_int;
        log(prov: *const fi_provider, level: fi_log_level, subsys: fi_log_subsys,
            func: *const c_char, line: c_int, msg: *const c_char);
    }

    /// A logger, to bind to fi_open's "logging".
    struct fid_logging { fid: fid, ops: *mut fi_ops_log, }
}

/// How many bytes C gives the value of an endpoint's option.
pub fn option_width(option: EndpointOption) -> usize {
    let efa_switches = FI_OPT_EFA_EMULATED_READ..=FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV;
    match option {
        EndpointOption::CUDA_API_PERMITTED
        | EndpointOption::SHARED_MEMORY_PERMITTED
        | EndpointOption::FIREWALL_ADDR => size_of::<bool>(),
        _ if efa_switches.contains(&(option.0 as c_int)) => size_of::<bool>(),
        EndpointOption::FI_HMEM_P2P => size_of::<c_int>(),
        _ => size_of::<usize>(),
    }
}
