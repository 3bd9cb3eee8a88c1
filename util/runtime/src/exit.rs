//! Running a function when all other code of the process has ended.
//!
//! A program may still communicate in its exit handlers and destructors, whatever their order. So
//! our destructor only registers an exit handler, which glibc runs once all destructors have.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::{mem, ptr};

unsafe extern "C" {
    fn __cxa_atexit(
        handler: extern "C" fn(*mut c_void),
        argument: *mut c_void,
        library: *mut c_void,
    ) -> c_int;
}

static LAST: OnceLock<fn()> = OnceLock::new();

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = register;

extern "C" fn register() {
    extern "C" fn run(_: *mut c_void) {
        LAST.get().inspect(|last| last());
    }
    if LAST.get().is_some() {
        // SAFETY: the code stays loaded. With `atexit` the handler would belong to this library,
        // whose own destructors would run it at once.
        unsafe { __cxa_atexit(run, ptr::null_mut(), ptr::null_mut()) };
    }
}

/// Has the function run at the very end of `exit`, and keeps this library loaded until then.
pub fn run_last(last: fn()) {
    // A linker keeps only the parts of an archive that something refers to.
    let address = ptr::from_ref(std::hint::black_box(&DESTRUCTOR));
    // SAFETY: `dladdr` fills plain data, and the name is a loaded file's. If that is the program,
    // `dlopen` fails, and nothing needs keeping.
    unsafe {
        let mut file: libc::Dl_info = mem::zeroed();
        if libc::dladdr(address.cast(), &mut file) != 0 {
            libc::dlopen(file.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
    LAST.get_or_init(|| last);
}
