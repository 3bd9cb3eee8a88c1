//! `rdma/providers/fi_prov.h` and `fi_log.h`: what a provider and the core see of each other.

use crate::prelude::*;

declare! { PROVIDER:
    /// What fi_prov_ini returns. The context is the core's.
    struct fi_provider {
        version: Version,
        fi_version: Version,
        context: fi_context,
        name: *const c_char,
        ;
        getinfo(version: Version, node: *const c_char, service: *const c_char, flags: QueryFlags,
            hints: *const fi_info, info: *mut *mut fi_info) -> c_int;
        fabric(attr: *mut fi_fabric_attr, fabric: *mut *mut fid_fabric, context: Context) -> c_int;
        cleanup();
    }
}

declare! { LOG:
    /// The part of a provider that a log line comes from.
    enum fi_log_subsys {
        FI_LOG_CORE = 0,
        FI_LOG_FABRIC = 1,
        FI_LOG_DOMAIN = 2,
        FI_LOG_EP_CTRL = 3,
        FI_LOG_EP_DATA = 4,
        FI_LOG_AV = 5,
        FI_LOG_CQ = 6,
        FI_LOG_EQ = 7,
        FI_LOG_MR = 8,
        FI_LOG_CNTR = 9,
    }

    /// How much is logged; each level includes those before it.
    enum fi_log_level { FI_LOG_WARN = 0, FI_LOG_TRACE = 1, FI_LOG_INFO = 2, FI_LOG_DEBUG = 3, }
}
