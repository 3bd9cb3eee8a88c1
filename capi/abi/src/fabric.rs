//! `rdma/fabric.h`: what every object has in common, and the fabric.

use crate::prelude::*;

declare! { FABRIC:
    /// The libfabric release whose interface this is.
    macros c_int {
        FI_MAJOR_VERSION = Version::API.major() as c_int,
        FI_MINOR_VERSION = Version::API.minor() as c_int,
        FI_REVISION_VERSION = 0,
    }

    /// Values that older programs compile in, and that no longer bound anything.
    numbers c_int { FI_NAME_MAX = 64, FI_ATOMIC_OP_LAST = 19, FI_DATATYPE_LAST = 14, }

    /// Flags of single calls.
    macros u64 {
        FI_AFFINITY = 1 << 29,
        FI_FIREWALL_ADDR = AvFlags::FIREWALL_ADDR.bits(),
        FI_SELECTIVE_COMPLETION = Bind::SELECTIVE_COMPLETION.bits(),
    }

    /// Tag formats.
    numbers u64 { FI_TAG_BITS = 0, FI_TAG_MPI = 1, FI_TAG_CCL = 2, FI_TAG_MAX_FORMAT = 1 << 16, }

    /// Traffic classes.
    numbers u32 {
        FI_TC_UNSPEC = 0,
        FI_TC_DSCP = 0x100,
        FI_TC_LABEL = 0x200,
        FI_TC_BEST_EFFORT = 0x200,
        FI_TC_LOW_LATENCY = 0x201,
        FI_TC_DEDICATED_ACCESS = 0x202,
        FI_TC_BULK_DATA = 0x203,
        FI_TC_SCAVENGER = 0x204,
        FI_TC_NETWORK_CTRL = 0x205,
    }

    /// The kinds of object.
    numbers usize {
        FI_CLASS_UNSPEC = 0,
        FI_CLASS_FABRIC = 1,
        FI_CLASS_DOMAIN = 2,
        FI_CLASS_EP = 3,
        FI_CLASS_SEP = 4,
        FI_CLASS_RX_CTX = 5,
        FI_CLASS_SRX_CTX = 6,
        FI_CLASS_TX_CTX = 7,
        FI_CLASS_STX_CTX = 8,
        FI_CLASS_PEP = 9,
        FI_CLASS_INTERFACE = 10,
        FI_CLASS_AV = 11,
        FI_CLASS_MR = 12,
        FI_CLASS_EQ = 13,
        FI_CLASS_CQ = 14,
        FI_CLASS_CNTR = 15,
        FI_CLASS_WAIT = 16,
        FI_CLASS_POLL = 17,
        FI_CLASS_CONNREQ = 18,
        FI_CLASS_MC = 19,
        FI_CLASS_NIC = 20,
        FI_CLASS_AV_SET = 21,
        FI_CLASS_MR_CACHE = 22,
        FI_CLASS_MEM_MONITOR = 23,
        FI_CLASS_PEER_CQ = 24,
        FI_CLASS_PEER_SRX = 25,
        FI_CLASS_LOG = 26,
        FI_CLASS_PEER_AV = 27,
        FI_CLASS_PEER_AV_SET = 28,
        FI_CLASS_PEER_CNTR = 29,
        FI_CLASS_PROFILE = 30,
        FI_CLASS_XPU_CTX = 31,
    }

    /// The commands of fi_control.
    numbers c_int {
        FI_GETFIDFLAG = 0,
        FI_SETFIDFLAG = 1,
        FI_GETOPSFLAG = 2,
        FI_SETOPSFLAG = 3,
        FI_ALIAS = 4,
        FI_GETWAIT = 5,
        FI_ENABLE = 6,
        FI_BACKLOG = 7,
        FI_GET_RAW_MR = 8,
        FI_MAP_RAW_MR = 9,
        FI_UNMAP_KEY = 10,
        FI_QUEUE_WORK = 11,
        FI_CANCEL_WORK = 12,
        FI_FLUSH_WORK = 13,
        FI_REFRESH = 14,
        FI_DUP = 15,
        FI_GETWAITOBJ = 16,
        FI_GET_VAL = 17,
        FI_SET_VAL = 18,
        FI_EXPORT_FID = 19,
        FI_GET_FD = 20,
        FI_GET_MR_XPU_DESC = 21,
    }

    /// What fi_tostr can print.
    enum fi_type {
        FI_TYPE_INFO = 0,
        FI_TYPE_EP_TYPE = 1,
        FI_TYPE_CAPS = 2,
        FI_TYPE_OP_FLAGS = 3,
        FI_TYPE_ADDR_FORMAT = 4,
        FI_TYPE_TX_ATTR = 5,
        FI_TYPE_RX_ATTR = 6,
        FI_TYPE_EP_ATTR = 7,
        FI_TYPE_DOMAIN_ATTR = 8,
        FI_TYPE_FABRIC_ATTR = 9,
        FI_TYPE_THREADING = 10,
        FI_TYPE_PROGRESS = 11,
        FI_TYPE_PROTOCOL = 12,
        FI_TYPE_MSG_ORDER = 13,
        FI_TYPE_MODE = 14,
        FI_TYPE_AV_TYPE = 15,
        FI_TYPE_ATOMIC_TYPE = 16,
        FI_TYPE_ATOMIC_OP = 17,
        FI_TYPE_VERSION = 18,
        FI_TYPE_EQ_EVENT = 19,
        FI_TYPE_CQ_EVENT_FLAGS = 20,
        FI_TYPE_MR_MODE = 21,
        FI_TYPE_OP_TYPE = 22,
        FI_TYPE_FID = 23,
        FI_TYPE_COLLECTIVE_OP = 24,
        FI_TYPE_HMEM_IFACE = 25,
        FI_TYPE_CQ_FORMAT = 26,
        FI_TYPE_LOG_LEVEL = 27,
        FI_TYPE_LOG_SUBSYS = 28,
        FI_TYPE_AV_ATTR = 29,
        FI_TYPE_CQ_ATTR = 30,
        FI_TYPE_MR_ATTR = 31,
        FI_TYPE_CNTR_ATTR = 32,
        FI_TYPE_CQ_ERR_ENTRY = 33,
        FI_TYPE_CQ_WAIT_COND = 34,
        FI_TYPE_WAIT_OBJ = 35,
    }

    /// The type of a setting.
    enum fi_param_type {
        FI_PARAM_STRING = 0,
        FI_PARAM_INT = 1,
        FI_PARAM_BOOL = 2,
        FI_PARAM_SIZE_T = 3,
    }

    /// A setting, and its value in the environment.
    struct fi_param {
        name: *const c_char,
        r#type: fi_param_type,
        help_string: *const c_char,
        value: *const c_char,
    }

    /// A range of local memory, counted in elements.
    struct fi_ioc { addr: *mut c_void, count: usize, }

    /// The operations of every object.
    table fi_ops {
        close(fid: *mut fid) -> c_int as fi_close;
        bind(fid: *mut fid, bfid: *mut fid, flags: u64) -> c_int;
        control(fid: *mut fid, command: c_int, arg: *mut c_void) -> c_int as fi_control;
        ops_open(fid: *mut fid, name: *const c_char, flags: u64, ops: *mut *mut c_void,
            context: Context) -> c_int as fi_open_ops;
        tostr(fid: *const fid, buf: *mut c_char, len: usize) -> c_int;
        ops_set(fid: *mut fid, name: *const c_char, flags: u64, ops: *mut c_void,
            context: Context) -> c_int as fi_set_ops if_present;
    }

    /// The start of every object.
    struct fid { fclass: usize, context: Context, ops: *mut fi_ops, }

    /// The operations of a fabric.
    table fi_ops_fabric {
        domain(fabric: *mut fid_fabric, info: *mut fi_info, dom: *mut *mut fid_domain,
            context: Context) -> c_int as fi_domain;
        passive_ep(fabric: *mut fid_fabric, info: *mut fi_info, pep: *mut *mut fid_pep,
            context: Context) -> c_int as fi_passive_ep;
        eq_open(fabric: *mut fid_fabric, attr: *mut fi_eq_attr, eq: *mut *mut fid_eq,
            context: Context) -> c_int as fi_eq_open;
        wait_open(fabric: *mut fid_fabric, attr: *mut fi_wait_attr,
            waitset: *mut *mut fid_wait) -> c_int as fi_wait_open;
        trywait(fabric: *mut fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int as fi_trywait;
        domain2(fabric: *mut fid_fabric, info: *mut fi_info, dom: *mut *mut fid_domain,
            flags: u64, context: Context) -> c_int;
    }

    /// An open fabric.
    struct fid_fabric { fid: fid, ops: *mut fi_ops_fabric, api_version: Version, }

    /// The argument of FI_ALIAS.
    struct fi_alias { fid: *mut *mut fid, flags: u64, }

    /// The argument of FI_GET_VAL and FI_SET_VAL.
    struct fi_fid_var { name: c_int, val: *mut c_void, }

    /// The argument of FI_GET_RAW_MR.
    struct fi_mr_raw_attr {
        flags: u64,
        base_addr: *mut u64,
        raw_key: *mut u8,
        key_size: *mut usize,
    }

    /// The argument of FI_MAP_RAW_MR.
    struct fi_mr_map_raw {
        flags: u64,
        base_addr: u64,
        raw_key: *mut u8,
        key_size: usize,
        key: *mut u64,
    }

    /// The argument of FI_GET_MR_XPU_DESC.
    struct fi_mr_xpu_desc { buf: *mut c_void, len: *mut usize, flags: u64, ctx: *mut fid_xpu_ctx, }

    /// An operation's context under FI_CONTEXT.
    struct fi_context { internal: [*mut c_void; 4], }

    /// An operation's context under FI_CONTEXT2.
    struct fi_context2 { internal: [*mut c_void; 8], }

    /// The context of a buffered receive.
    struct fi_recv_context { ep: *mut fid_ep, context: Context, }
}
