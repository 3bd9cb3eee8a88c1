//! `rdma/fi_profile.h`: the variables and events that providers publish.

use crate::prelude::*;

/// Called for each event that was asked for.
pub type fi_profile_callback = Option<
    unsafe extern "C" fn(
        *mut fid_profile,
        *mut fi_profile_desc,
        *mut c_void,
        usize,
        Context,
    ) -> c_int,
>;

declare! { PROFILE:
    /// Variables that providers have in common.
    numbers u32 {
        FI_VAR_UNEXP_MSG_CNT = 0,
        FI_VAR_UNEXP_MSG_QUEUE = 1,
        FI_VAR_MSG_QUEUE_CNT = 2,
        FI_VAR_CONNECTION_CNT = 3,
        FI_VAR_CONN_REQUEST = 4,
        FI_VAR_CONN_ACCEPT = 5,
        FI_VAR_CONN_REJECT = 6,
        FI_VAR_OFI_MEM = 7,
    }

    /// Events that providers have in common.
    numbers u32 { FI_EVENT_UNEXP_MSG_RECVD = 0, FI_EVENT_UNEXP_MSG_MATCHED = 1, }

    /// Which member of a fi_profile_datatype is meant.
    enum fi_profile_type { fi_primitive_type = 0, fi_defined_type = 1, }

    /// The type of a variable.
    union fi_profile_datatype { primitive: Datatype, defined: fi_type, }

    /// A variable or an event.
    struct fi_profile_desc {
        id: u32,
        datatype_sel: fi_profile_type,
        datatype: fi_profile_datatype,
        flags: u64,
        size: usize,
        name: *const c_char,
        desc: *const c_char,
    }

    /// The operations of a profile.
    table fi_profile_ops {
        reset(prof_fid: *mut fid_profile, flags: u64) as fi_profile_reset;
        query_vars(prof_fid: *mut fid_profile, varlist: *mut fi_profile_desc,
            count: *mut usize) -> isize as fi_profile_query_vars;
        query_events(prof_fid: *mut fid_profile, eventlist: *mut fi_profile_desc,
            count: *mut usize) -> isize as fi_profile_query_events;
        read_var(prof_fid: *mut fid_profile, var_id: u32, data: *mut c_void,
            size: *mut usize) -> isize;
        reg_callback(prof_fid: *mut fid_profile, event_id: u32, callback: fi_profile_callback,
            context: Context) -> c_int as fi_profile_register_callback;
        start_reads(prof_fid: *mut fid_profile, flags: u64) as fi_profile_start_reads;
        end_reads(prof_fid: *mut fid_profile, flags: u64) as fi_profile_end_reads;
    }

    /// An object's profile.
    struct fid_profile { fid: fid, ops: *mut fi_profile_ops, }
}
