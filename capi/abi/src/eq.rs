//! `rdma/fi_eq.h`: event and completion queues, counters, and wait and poll sets.

use crate::prelude::*;

declare! { EQ:
    /// How to open a wait set.
    struct fi_wait_attr { wait_obj: WaitObject, flags: u64, }

    /// The operations of a wait set.
    table fi_ops_wait { wait(waitset: *mut fid_wait, timeout: c_int) -> c_int as fi_wait; }

    /// One thing to sleep on for several queues and counters.
    struct fid_wait { fid: fid, ops: *mut fi_ops_wait, }

    /// The wait object of FI_WAIT_MUTEX_COND.
    struct fi_mutex_cond { mutex: *mut pthread_mutex_t, cond: *mut pthread_cond_t, }

    /// The wait object of FI_WAIT_POLLFD.
    struct fi_wait_pollfd { change_index: u64, nfds: usize, fd: *mut pollfd, }

    /// How to open a poll set.
    struct fi_poll_attr { flags: u64, }

    /// The operations of a poll set.
    table fi_ops_poll {
        poll(pollset: *mut fid_poll, context: *mut Context, count: c_int) -> c_int as fi_poll;
        poll_add(pollset: *mut fid_poll, event_fid: *mut fid, flags: u64) -> c_int as fi_poll_add;
        poll_del(pollset: *mut fid_poll, event_fid: *mut fid, flags: u64) -> c_int as fi_poll_del;
    }

    /// Queues and counters that one call checks.
    struct fid_poll { fid: fid, ops: *mut fi_ops_poll, }

    /// How to open an event queue.
    struct fi_eq_attr {
        size: usize,
        flags: u64,
        wait_obj: WaitObject,
        signaling_vector: c_int,
        wait_set: *mut fid_wait,
    }

    /// The kinds of event.
    numbers u32 {
        FI_NOTIFY = 0,
        FI_CONNREQ = 1,
        FI_CONNECTED = 2,
        FI_SHUTDOWN = 3,
        FI_MR_COMPLETE = 4,
        FI_AV_COMPLETE = 5,
        FI_JOIN_COMPLETE = 6,
    }

    /// An event of a control operation.
    struct fi_eq_entry { fid: *mut fid, context: Context, data: u64, }

    /// A control operation that failed. API versions before 1.5 end at err_data.
    struct fi_eq_err_entry {
        fid: *mut fid,
        context: Context,
        data: u64,
        err: c_int,
        prov_errno: c_int,
        err_data: *mut c_void,
        err_data_size: usize,
    }

    /// An event of a connection. The reader owns info.
    struct fi_eq_cm_entry { fid: *mut fid, info: *mut fi_info, data: [u8; 0], }

    /// The operations of an event queue.
    table fi_ops_eq {
        read(eq: *mut fid_eq, event: *mut u32, buf: *mut c_void, len: usize,
            flags: Flags) -> isize as fi_eq_read;
        readerr(eq: *mut fid_eq, buf: *mut fi_eq_err_entry, flags: Flags) -> isize as fi_eq_readerr;
        write(eq: *mut fid_eq, event: u32, buf: *const c_void, len: usize,
            flags: Flags) -> isize as fi_eq_write;
        sread(eq: *mut fid_eq, event: *mut u32, buf: *mut c_void, len: usize, timeout: c_int,
            flags: Flags) -> isize as fi_eq_sread;
        strerror(eq: *mut fid_eq, prov_errno: c_int, err_data: *const c_void, buf: *mut c_char,
            len: usize) -> *const c_char as fi_eq_strerror;
    }

    /// An event queue.
    struct fid_eq { fid: fid, ops: *mut fi_ops_eq, }

    /// The structure in which a completion queue reports. Each is the start of the next.
    enum fi_cq_format {
        FI_CQ_FORMAT_UNSPEC = 0,
        FI_CQ_FORMAT_CONTEXT = 1,
        FI_CQ_FORMAT_MSG = 2,
        FI_CQ_FORMAT_DATA = 3,
        FI_CQ_FORMAT_TAGGED = 4,
    }

    /// A completion under FI_CQ_FORMAT_CONTEXT.
    struct fi_cq_entry { op_context: Context, }

    /// A completion under FI_CQ_FORMAT_MSG.
    struct fi_cq_msg_entry { op_context: Context, flags: Flags, len: usize, }

    /// A completion under FI_CQ_FORMAT_DATA.
    struct fi_cq_data_entry {
        op_context: Context,
        flags: Flags,
        len: usize,
        buf: *mut c_void,
        data: u64,
    }

    /// A completion under FI_CQ_FORMAT_TAGGED.
    struct fi_cq_tagged_entry {
        op_context: Context,
        flags: Flags,
        len: usize,
        buf: *mut c_void,
        data: u64,
        tag: u64,
    }

    /// An operation that failed. API versions before 1.5 end at err_data, and those before 1.20
    /// at err_data_size.
    struct fi_cq_err_entry {
        op_context: Context,
        flags: Flags,
        len: usize,
        buf: *mut c_void,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
        prov_errno: c_int,
        err_data: *mut c_void,
        err_data_size: usize,
        src_addr: PeerId,
    }

    /// What the cond argument of fi_cq_sread means.
    enum fi_cq_wait_cond { FI_CQ_COND_NONE = 0, FI_CQ_COND_THRESHOLD = 1, }

    /// How to open a completion queue. API versions before 2.7 end at wait_set.
    struct fi_cq_attr {
        size: usize,
        flags: u64,
        format: fi_cq_format,
        wait_obj: WaitObject,
        signaling_vector: c_int,
        wait_cond: fi_cq_wait_cond,
        wait_set: *mut fid_wait,
        xpu_ctx: *mut fid_xpu_ctx,
    }

    /// The operations of a completion queue.
    table fi_ops_cq {
        read(cq: *mut fid_cq, buf: *mut c_void, count: usize) -> isize as fi_cq_read;
        readfrom(cq: *mut fid_cq, buf: *mut c_void, count: usize,
            src_addr: *mut PeerId) -> isize as fi_cq_readfrom;
        readerr(cq: *mut fid_cq, buf: *mut fi_cq_err_entry, flags: Flags) -> isize;
        sread(cq: *mut fid_cq, buf: *mut c_void, count: usize, cond: *const c_void,
            timeout: c_int) -> isize as fi_cq_sread;
        sreadfrom(cq: *mut fid_cq, buf: *mut c_void, count: usize, src_addr: *mut PeerId,
            cond: *const c_void, timeout: c_int) -> isize as fi_cq_sreadfrom;
        signal(cq: *mut fid_cq) -> c_int as fi_cq_signal;
        strerror(cq: *mut fid_cq, prov_errno: c_int, err_data: *const c_void, buf: *mut c_char,
            len: usize) -> *const c_char as fi_cq_strerror;
        export_xpu(cq: *mut fid_cq, flags: u64,
            xpu_cq: *mut fid_xpu_cq) -> c_int as fi_cq_export_xpu if_present;
    }

    /// A completion queue.
    struct fid_cq { fid: fid, ops: *mut fi_ops_cq, }

    /// How to open a counter. API versions before 2.7 end at flags.
    struct fi_cntr_attr {
        events: CounterEvents,
        wait_obj: WaitObject,
        wait_set: *mut fid_wait,
        flags: u64,
        xpu_ctx: *mut fid_xpu_ctx,
    }

    /// The operations of a counter.
    table fi_ops_cntr {
        read(cntr: *mut fid_cntr) -> u64 as fi_cntr_read;
        readerr(cntr: *mut fid_cntr) -> u64 as fi_cntr_readerr;
        add(cntr: *mut fid_cntr, value: u64) -> c_int as fi_cntr_add;
        set(cntr: *mut fid_cntr, value: u64) -> c_int as fi_cntr_set;
        wait(cntr: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int as fi_cntr_wait;
        adderr(cntr: *mut fid_cntr, value: u64) -> c_int as fi_cntr_adderr if_present;
        seterr(cntr: *mut fid_cntr, value: u64) -> c_int as fi_cntr_seterr if_present;
        export_xpu(cntr: *mut fid_cntr, flags: u64,
            xpu_cntr: *mut fid_xpu_cntr) -> c_int as fi_cntr_export_xpu if_present;
    }

    /// A counter.
    struct fid_cntr { fid: fid, ops: *mut fi_ops_cntr, }
}

const _: () = assert!(size_of::<fi_cq_tagged_entry>() == size_of::<Completion>());

macro_rules! before_xpu {
    ($($type:ident)*) => {$(
        impl $type {
            /// A copy of the fields that programs of every version have; `None` for a null pointer.
            ///
            /// # Safety
            /// `attr` is null, or valid up to `xpu_ctx`.
            pub unsafe fn before_xpu(attr: *const Self) -> Option<Self> {
                // SAFETY: the caller's promise.
                unsafe { heap::prefix(attr, std::mem::offset_of!(Self, xpu_ctx)) }
            }
        }
    )*};
}

before_xpu!(fi_cq_attr fi_cntr_attr);
