//! Operations for an object that has few of its own: callers do not check a slot before they call.

use libc::ENOSYS;

use crate::prelude::*;

/// Each slot answers `-FI_ENOSYS`.
pub const REFUSING: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: Some(close),
    bind: Some(bind),
    control: Some(control),
    ops_open: Some(open_ops),
    tostr: Some(print),
    ops_set: Some(set_ops),
};

macro_rules! refuse {
    ($($name:ident($($parameter:ty),*);)*) => {$(
        extern "C" fn $name($(_: $parameter),*) -> c_int {
            -ENOSYS
        }
    )*};
}

refuse! {
    close(*mut fid);
    bind(*mut fid, *mut fid, u64);
    control(*mut fid, c_int, *mut c_void);
    open_ops(*mut fid, *const c_char, u64, *mut *mut c_void, Context);
    print(*const fid, *mut c_char, usize);
    set_ops(*mut fid, *const c_char, u64, *mut c_void, Context);
}
