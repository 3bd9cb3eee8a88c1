//! `fi_tostr` and `fi_strerror`.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt::Display;
use std::mem::offset_of;
use std::ptr::null_mut;

use weft_abi::declare::{Item, Shape};
use weft_abi::info::Layout;
use weft_abi::*;
use weft_api::text::{self, completion_flags};
use weft_api::*;

use crate::{enter, intern};

#[unsafe(no_mangle)]
extern "C" fn fi_strerror(code: c_int) -> *const c_char {
    let code = code.saturating_abs();
    if code < Errno::EOTHER.raw() {
        // SAFETY: `strerror` takes any number.
        return unsafe { libc::strerror(code) };
    }
    let known = Errno::ALL.iter().find(|known| known.0.raw() == code);
    enter("fi_strerror", || Ok(intern(known.map_or("Unknown error", |known| known.2)).as_ptr()))
}

/// A thread's last few texts stay valid, since programs pass several to one `printf`.
#[unsafe(no_mangle)]
unsafe extern "C" fn fi_tostr(data: *const c_void, kind: fi_type) -> *const c_char {
    thread_local!(static RECENT: RefCell<[CString; 8]> = RefCell::default());
    enter("fi_tostr", || {
        // SAFETY: the caller's promise.
        let text = CString::new(unsafe { describe(data, kind) }?).unwrap_or_default();
        // The thread's storage is gone in a handler that runs at exit.
        let kept = RECENT.try_with(|recent| {
            let mut recent = recent.borrow_mut();
            recent.rotate_right(1);
            recent[0] = text.clone();
            recent[0].as_ptr()
        });
        Ok(kept.unwrap_or_else(|_| intern(&text.to_string_lossy()).as_ptr()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_tostr_r(
    buffer: *mut c_char,
    len: usize,
    data: *const c_void,
    kind: fi_type,
) -> *mut c_char {
    enter("fi_tostr_r", || {
        // SAFETY: the caller's promise.
        unsafe { heap::print(&describe(data, kind)?, buffer, len) };
        Ok(if len == 0 { null_mut() } else { buffer })
    })
}

const UNKNOWN: &str = "Unknown";

type Constants = &'static [(&'static str, i128)];

/// The declared enumeration that starts with `first`.
const fn constants(items: &[Item], first: &str) -> Constants {
    match items {
        [Item { shape: Shape::Enum(values) | Shape::Numbers(values), .. }, ..]
            if values[0].0.eq_ignore_ascii_case(first) =>
        {
            values
        }
        [_, rest @ ..] => constants(rest, first),
        [] => panic!("no enumeration starts with that name"),
    }
}

macro_rules! name {
    ($items:ident, $first:ident, $value:expr) => {{
        let all = const { constants($items, stringify!($first)) };
        all.iter().find(|entry| entry.1 == $value as i128).map_or(UNKNOWN, |entry| entry.0)
    }};
}

fn block(heading: &str, fields: &[(&str, &dyn Display)]) -> String {
    let lines = fields.iter().map(|(name, value)| format!("    {name}: {value}\n"));
    format!("{heading}:\n{}", lines.collect::<String>())
}

fn hex(value: u64) -> String {
    format!("{value:#x}")
}

fn list(bits: u64) -> String {
    format!("[ {} ]", completion_flags(Flags::from_bits_retain(bits)))
}

unsafe fn describe(data: *const c_void, kind: fi_type) -> Result<String> {
    if data.is_null() {
        return Err(Errno::EINVAL.because("data is NULL"));
    }
    macro_rules! value {
        ($type:ty) => {
            (&*data.cast::<$type>())
        };
    }
    // A program that was built before 2.7 has shorter structures.
    macro_rules! up_to {
        ($type:ty, $field:ident) => {
            heap::prefix(data.cast::<$type>(), offset_of!($type, $field)).unwrap_or_default()
        };
    }
    let known = |name: Option<&str>| name.unwrap_or(UNKNOWN).to_owned();
    // SAFETY: `kind` says what `data` points to.
    Ok(unsafe {
        match kind {
            FI_TYPE_INFO => {
                text::info(&info::read(data.cast(), Layout::BEFORE_XPU).unwrap_or_default())
            }
            FI_TYPE_TX_ATTR => text::tx_attr(&value!(fi_tx_attr).read()),
            FI_TYPE_RX_ATTR => text::rx_attr(&value!(fi_rx_attr).read()),
            FI_TYPE_EP_ATTR => text::endpoint_attr(&up_to!(fi_ep_attr, xpu_ctx).read()),
            FI_TYPE_DOMAIN_ATTR => {
                text::domain_attr(&up_to!(fi_domain_attr, max_xpu_ctx_cnt).read())
            }
            FI_TYPE_FABRIC_ATTR => text::fabric_attr(&value!(fi_fabric_attr).read()),
            FI_TYPE_CAPS => text::caps(*value!(Caps)),
            FI_TYPE_MODE => text::mode(*value!(Mode)),
            FI_TYPE_MR_MODE => text::mr_mode(*value!(MrMode)),
            FI_TYPE_MSG_ORDER => text::order(*value!(Order)),
            FI_TYPE_OP_FLAGS => text::op_flags(*value!(Flags)),
            FI_TYPE_CQ_EVENT_FLAGS => completion_flags(*value!(Flags)),
            FI_TYPE_EP_TYPE => known(value!(EndpointType).name()),
            FI_TYPE_ADDR_FORMAT => known(value!(AddressFormat).name()),
            FI_TYPE_THREADING => known(value!(Threading).name()),
            FI_TYPE_PROGRESS => known(value!(Progress).name()),
            FI_TYPE_PROTOCOL => known(value!(Protocol).name()),
            FI_TYPE_AV_TYPE => known(value!(AvType).name()),
            FI_TYPE_ATOMIC_TYPE => known(value!(Datatype).name()),
            FI_TYPE_ATOMIC_OP => known(value!(AtomicOp).name()),
            FI_TYPE_COLLECTIVE_OP => known(value!(CollectiveOp).name()),
            FI_TYPE_HMEM_IFACE => known(value!(MemoryKind).name()),
            FI_TYPE_WAIT_OBJ => known(value!(WaitObject).name()),
            FI_TYPE_EQ_EVENT => name!(EQ, FI_NOTIFY, *value!(u32)).into(),
            FI_TYPE_CQ_FORMAT => name!(EQ, FI_CQ_FORMAT_UNSPEC, *value!(u32)).into(),
            FI_TYPE_CQ_WAIT_COND => name!(EQ, FI_CQ_COND_NONE, *value!(u32)).into(),
            FI_TYPE_OP_TYPE => name!(TRIGGER, FI_OP_RECV, *value!(u32)).into(),
            FI_TYPE_LOG_LEVEL => name!(LOG, FI_LOG_WARN, *value!(u32)).into(),
            FI_TYPE_LOG_SUBSYS => name!(LOG, FI_LOG_CORE, *value!(u32)).into(),
            FI_TYPE_VERSION => format!("{}.{FI_REVISION_VERSION}", Version::API),
            FI_TYPE_FID => object(value!(fid)),
            FI_TYPE_AV_ATTR => av_attr(value!(fi_av_attr)),
            FI_TYPE_CQ_ATTR => cq_attr(&up_to!(fi_cq_attr, xpu_ctx)),
            FI_TYPE_MR_ATTR => mr_attr(value!(fi_mr_attr)),
            FI_TYPE_CNTR_ATTR => counter_attr(&up_to!(fi_cntr_attr, xpu_ctx)),
            FI_TYPE_CQ_ERR_ENTRY => error_entry(value!(fi_cq_err_entry)),
            _ => "Unknown type".into(),
        }
    })
}

/// An interface prints itself; any other object is known by its class and address.
unsafe fn object(object: &fid) -> String {
    if object.fclass == FI_CLASS_NIC {
        // SAFETY: the class says what the object is.
        return text::nic(&unsafe { (*std::ptr::from_ref(object).cast::<fid_nic>()).read() });
    }
    format!("fid: {} {object:p}\n", name!(FABRIC, FI_CLASS_UNSPEC, object.fclass))
}

unsafe fn av_attr(attr: &fi_av_attr) -> String {
    // SAFETY: the name is null or a C string.
    let name = unsafe { heap::text(attr.name) }.unwrap_or("(null)".into());
    let flags: Vec<_> = attr.flags.iter_names().map(|(name, _)| format!("FI_{name}")).collect();
    block(
        "fi_av_attr",
        &[
            ("type", &attr.r#type),
            ("count", &attr.count),
            ("ep_per_node", &attr.ep_per_node),
            ("name", &name),
            ("flags", &format_args!("[ {} ]", flags.join(", "))),
        ],
    )
}

fn cq_attr(attr: &fi_cq_attr) -> String {
    block(
        "fi_cq_attr",
        &[
            ("size", &attr.size),
            ("flags", if attr.flags & FI_AFFINITY == 0 { &"[  ]" } else { &"[ FI_AFFINITY ]" }),
            ("format", &name!(EQ, FI_CQ_FORMAT_UNSPEC, attr.format)),
            ("wait_obj", &attr.wait_obj),
            ("signaling_vector", &attr.signaling_vector),
            ("wait_cond", &name!(EQ, FI_CQ_COND_NONE, attr.wait_cond)),
        ],
    )
}

fn mr_attr(attr: &fi_mr_attr) -> String {
    block(
        "fi_mr_attr",
        &[
            ("mr_iov", &hex(attr.mr_iov as u64)),
            ("iov_count", &attr.iov_count),
            ("access", &list(attr.access.bits())),
            ("offset", &hex(attr.offset)),
            ("requested_key", &hex(attr.requested_key)),
            ("context", &hex(attr.context.0 as u64)),
            ("auth_key_size", &attr.auth_key_size),
            ("iface", &attr.iface),
        ],
    )
}

fn counter_attr(attr: &fi_cntr_attr) -> String {
    let flags = hex(attr.flags);
    block(
        "fi_cntr_attr",
        &[("events", &attr.events), ("wait_obj", &attr.wait_obj), ("flags", &flags)],
    )
}

fn error_entry(entry: &fi_cq_err_entry) -> String {
    block(
        "fi_cq_err_entry",
        &[
            ("op_context", &hex(entry.op_context.0 as u64)),
            ("flags", &hex(entry.flags.bits())),
            ("len", &entry.len),
            ("buf", &hex(entry.buf as u64)),
            ("data", &entry.data),
            ("tag", &hex(entry.tag)),
            ("olen", &entry.olen),
            ("err", &entry.err),
            ("prov_errno", &entry.prov_errno),
            ("err_data", &hex(entry.err_data as u64)),
            ("err_data_size", &entry.err_data_size),
        ],
    )
}
