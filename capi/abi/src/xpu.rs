//! `rdma/fi_xpu.h`: contexts through which an accelerator posts operations itself.

use crate::prelude::*;

declare! { XPU:
    /// Which of an accelerator's threads make one call together.
    numbers c_int {
        FI_XPU_WORK_ITEM = 0,
        FI_XPU_SUBGROUP = 1,
        FI_XPU_WORK_GROUP = 2,
        FI_XPU_DEVICE = 3,
    }

    /// Flags of the functions in fi_xpu_ops.
    macros u64 { FI_XPU_ALLOC_DMABUF = 1, FI_XPU_IMPORT_IOMEMORY = 1, FI_XPU_IMPORT_DEVICEMAP = 2, }

    /// The kinds of object that a context can export.
    macros u64 { FI_XPU_CAP_EP = 1, FI_XPU_CAP_CQ = 2, FI_XPU_CAP_CNTR = 4, }

    /// The providers that have code for accelerators.
    enum fi_xpu_provider { FI_XPU_PROV_EFA = 1, }

    /// How the application gives a provider memory that the accelerator can reach.
    table fi_xpu_ops {
        alloc(device: u64, size: u64, alignment: u64, flags: u64, addr: *mut *mut c_void,
            fd: *mut c_int, offset: *mut u64) -> c_int;
        import(device: u64, host_addr: *mut c_void, size: u64, flags: u64,
            dev_addr: *mut *mut c_void) -> c_int;
        free(device: u64, addr: *mut c_void);
    }

    /// How to open a context.
    struct fi_xpu_attr { iface: MemoryKind, device: u64, ops: *mut fi_xpu_ops, }

    /// What a context can do.
    struct fi_xpu_ctx_attr { caps: u64, av_addr_size: usize, mr_desc_size: usize, }

    /// The operations of a context.
    table fi_ops_xpu_ctx {
        query(ctx: *mut fid_xpu_ctx, attr: *mut fi_xpu_ctx_attr) -> c_int as fi_xpu_ctx_query;
    }

    /// An accelerator's context.
    struct fid_xpu_ctx { fid: fid, ops: *mut fi_ops_xpu_ctx, }

    /// The start of every object as an accelerator sees it.
    struct fid_xpu { fclass: u32, prov_id: u32, prov_ctx: u64, }

    /// An exported endpoint.
    struct fid_xpu_ep { fid: fid_xpu, }

    /// An exported completion queue.
    struct fid_xpu_cq { fid: fid_xpu, }

    /// An exported counter.
    struct fid_xpu_cntr { fid: fid_xpu, }
}
