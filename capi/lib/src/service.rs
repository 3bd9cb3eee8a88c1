//! `fi_open`: the library's own services, to which an application lends an object by binding it.

use std::ffi::{c_char, c_int, c_void};

use weft_abi::*;
use weft_api::{Context, Errno, Result, Version};
use weft_export::{Kind, Object, kind, no_flags, required, required_mut};

use crate::{enter, log, monitor, sharing};

struct Service {
    /// What the lent object must be.
    class: usize,
    import: unsafe fn(*mut fid) -> Result<()>,
}

impl Kind for Service {
    kind!(Service, fid, "service");

    unsafe fn bind(this: &Object<Self>, lent: *mut fid, flags: u64) -> Result<()> {
        no_flags(flags)?;
        // SAFETY: the caller's promise; the class says what the object is.
        unsafe {
            let (given, wanted) = (required(lent, "the object to import")?.fclass, this.class);
            if given != wanted {
                return Err(Errno::EINVAL.because(format!("the fclass is {given}, not {wanted}")));
            }
            (this.import)(lent)
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_open(
    version: Version,
    name: *const c_char,
    attr: *mut c_void,
    attr_len: usize,
    flags: u64,
    out: *mut *mut fid,
    context: Context,
) -> c_int {
    enter("fi_open", || {
        // SAFETY: the caller's promise.
        let (name, out) =
            unsafe { (heap::text(name).unwrap_or_default(), required_mut(out, "fid")?) };
        let (class, service) = match name.trim().to_ascii_lowercase().as_str() {
            "logging" => (FI_CLASS_LOG, Service { class: FI_CLASS_LOG, import: log::import }),
            "mr_cache" => {
                let service = Service { class: FI_CLASS_MEM_MONITOR, import: monitor::import };
                (FI_CLASS_MR_CACHE, service)
            }
            "weft_monitor" => {
                // SAFETY: the caller's promise.
                return unsafe { sharing::open(attr, attr_len, context) }.map(|fid| *out = fid);
            }
            _ => return Err(Errno::ENOSYS.because(format!("there is no service named {name:?}"))),
        };
        if version < Version::new(1, 13) || attr_len != 0 {
            return Err(Errno::EINVAL.because("services need API 1.13, and take no attributes"));
        }
        no_flags(flags)?;
        *out = Object::open(Object::<Service>::header(class, context), service).as_ptr();
        Ok(())
    })
}

/// The operations to write into a lent object, so that closing it ends the loan.
pub(crate) const fn loan_operations(close: unsafe extern "C" fn(*mut fid) -> c_int) -> fi_ops {
    fi_ops { close: Some(close), ..REFUSING }
}
