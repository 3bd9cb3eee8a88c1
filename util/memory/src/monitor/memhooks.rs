//! A monitor that relies on [hooks](super::hooks) alone.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;

use weft_api::{Errno, Result};

use super::Monitor;
use super::hooks::{glibc_symbol, hook_all};
use super::mappings::refuse_files;
use super::patch::Patch;
use crate::changes;

struct Memhooks(Vec<Patch>);

pub(super) fn start() -> Result<&'static dyn Monitor> {
    let patches = hook_all()?;
    test_free()?;
    Ok(Box::leak(Box::new(Memhooks(patches))))
}

/// Checks that the calls inside the allocator reach us, which a build that inlines them would not do.
fn test_free() -> Result<()> {
    // Above the most that glibc ever takes from its heap. It is never touched.
    const LARGE: usize = 64 << 20;
    // SAFETY: these are glibc's `malloc` and `free`, and the block is freed once.
    let seen = unsafe {
        let malloc: unsafe extern "C" fn(usize) -> *mut c_void =
            std::mem::transmute(glibc_symbol(c"__libc_malloc")?);
        let free: unsafe extern "C" fn(*mut c_void) =
            std::mem::transmute(glibc_symbol(c"__libc_free")?);
        let block = malloc(LARGE);
        let before = changes::reported();
        free(block);
        changes::reported() != before
    };
    seen.then_some(())
        .ok_or_else(|| Errno::EOPNOTSUPP.because("its hooks did not see a large free"))
}

/// Whether some of the pages are a library's. The loader unmaps those with calls of its own.
fn hold_a_library(mut pages: Range<usize>) -> bool {
    unsafe extern "C" fn overlaps(
        object: *mut libc::dl_phdr_info,
        _: usize,
        pages: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes an object that stays during this call, and passes our range on.
        let (object, pages, name, headers) = unsafe {
            let object = &*object;
            let headers = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
            (object, &*pages.cast::<Range<usize>>(), CStr::from_ptr(object.dlpi_name), headers)
        };
        let mut segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let is_program = name.is_empty();
        c_int::from(
            !is_program
                && segments.any(|header| {
                    let start = object.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
                    start < pages.end && pages.start < start + header.p_memsz as usize
                }),
        )
    }
    // SAFETY: the function is given the range that it expects.
    unsafe { libc::dl_iterate_phdr(Some(overlaps), (&raw mut pages).cast()) != 0 }
}

impl Memhooks {
    fn intact(&self) -> bool {
        self.0.iter().all(Patch::intact)
    }
}

impl Monitor for Memhooks {
    fn watch(&self, pages: Range<usize>) -> Result<()> {
        refuse_files(&pages)?;
        if hold_a_library(pages) {
            return Err(Errno::EOPNOTSUPP.because("it is a library's, which may be unloaded"));
        }
        let replaced = || Errno::EBUSY.because("another library has replaced the memory hooks");
        self.intact().then_some(()).ok_or_else(replaced)
    }

    fn unwatch(&self, _pages: Range<usize>) {}

    fn doubts(&self) -> bool {
        !self.intact()
    }

    fn vouches_for(&self, _range: Range<usize>) -> bool {
        self.intact()
    }
}
