//! `rdma/fi_trigger.h`: operations that wait for a counter.

use crate::prelude::*;

declare! { TRIGGER:
    /// What starts a triggered operation.
    enum fi_trigger_event { FI_TRIGGER_THRESHOLD = 0, FI_TRIGGER_XPU = 1, }

    /// The kinds of deferred work.
    enum fi_op_type {
        FI_OP_RECV = 0,
        FI_OP_SEND = 1,
        FI_OP_TRECV = 2,
        FI_OP_TSEND = 3,
        FI_OP_READ = 4,
        FI_OP_WRITE = 5,
        FI_OP_ATOMIC = 6,
        FI_OP_FETCH_ATOMIC = 7,
        FI_OP_COMPARE_ATOMIC = 8,
        FI_OP_CNTR_SET = 9,
        FI_OP_CNTR_ADD = 10,
    }

    /// A counter, and the value to wait for.
    struct fi_trigger_threshold { cntr: *mut fid_cntr, threshold: usize, }

    /// What a device writes to fire a trigger.
    union fi_trigger_value { val8: u8, val16: u16, val32: u32, val64: u64, data: *mut u8, }

    /// Where a device writes to fire a trigger.
    struct fi_trigger_var {
        datatype: Datatype,
        count: c_int,
        addr: *mut c_void,
        value: fi_trigger_value,
    }

    /// The device that fires a trigger.
    union fi_trigger_device { reserved: u64, cuda: c_int, ze: c_int, }

    /// A trigger that a device fires.
    struct fi_trigger_xpu {
        count: c_int,
        iface: MemoryKind,
        device: fi_trigger_device,
        var: *mut fi_trigger_var,
    }

    /// The condition of a fi_triggered_context.
    union fi_trigger_condition {
        threshold: fi_trigger_threshold,
        xpu: fi_trigger_xpu,
        internal: [*mut c_void; 3],
    }

    /// The condition of a fi_triggered_context2.
    union fi_trigger_condition2 {
        threshold: fi_trigger_threshold,
        xpu: fi_trigger_xpu,
        internal: [*mut c_void; 7],
    }

    /// The context of an operation with FI_TRIGGER.
    struct fi_triggered_context { event_type: fi_trigger_event, trigger: fi_trigger_condition, }

    /// The same under FI_CONTEXT2.
    struct fi_triggered_context2 { event_type: fi_trigger_event, trigger: fi_trigger_condition2, }

    /// A deferred untagged send or receive.
    struct fi_op_msg { ep: *mut fid_ep, msg: fi_msg, flags: Flags, }

    /// A deferred tagged send or receive.
    struct fi_op_tagged { ep: *mut fid_ep, msg: fi_msg_tagged, flags: Flags, }

    /// A deferred read or write.
    struct fi_op_rma { ep: *mut fid_ep, msg: fi_msg_rma, flags: Flags, }

    /// A deferred atomic operation.
    struct fi_op_atomic { ep: *mut fid_ep, msg: fi_msg_atomic, flags: Flags, }

    /// A deferred atomic operation that fetches.
    struct fi_op_fetch_atomic {
        ep: *mut fid_ep,
        msg: fi_msg_atomic,
        fetch: fi_msg_fetch,
        flags: Flags,
    }

    /// A deferred atomic operation that compares.
    struct fi_op_compare_atomic {
        ep: *mut fid_ep,
        msg: fi_msg_atomic,
        fetch: fi_msg_fetch,
        compare: fi_msg_compare,
        flags: Flags,
    }

    /// A deferred change to a counter.
    struct fi_op_cntr { cntr: *mut fid_cntr, value: u64, }

    /// The operation of deferred work, as its op_type says.
    union fi_deferred_op {
        msg: *mut fi_op_msg,
        tagged: *mut fi_op_tagged,
        rma: *mut fi_op_rma,
        atomic: *mut fi_op_atomic,
        fetch_atomic: *mut fi_op_fetch_atomic,
        compare_atomic: *mut fi_op_compare_atomic,
        cntr: *mut fi_op_cntr,
    }

    /// The argument of FI_QUEUE_WORK and FI_CANCEL_WORK.
    struct fi_deferred_work {
        context: fi_context2,
        threshold: u64,
        triggering_cntr: *mut fid_cntr,
        completion_cntr: *mut fid_cntr,
        op_type: fi_op_type,
        op: fi_deferred_op,
    }
}
