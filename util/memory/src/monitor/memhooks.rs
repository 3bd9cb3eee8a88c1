//! A monitor that replaces the C library's memory calls with ones that report first.
//!
//! The library's own code is patched, not the symbol table, because `free` calls `munmap` and the
//! rest directly. Each replacement does the whole job, so the originals are never run again.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use libc::syscall;
use weft_api::{Errno, Result};

use super::Monitor;
use super::patch::{self, Patch};
use crate::{changes, invalidate, pages_of};

/// Where `sbrk` keeps the program break.
static BREAK: OnceLock<&AtomicUsize> = OnceLock::new();

fn report(address: usize, len: usize) {
    let pages = pages_of(&(address..address.saturating_add(len)));
    invalidate(pages.start, pages.len());
}

// SAFETY, for all of these: each passes on its caller's arguments, as the original would.

unsafe extern "C" fn munmap(address: usize, len: usize) -> c_int {
    report(address, len);
    // SAFETY: see above.
    unsafe { syscall(libc::SYS_munmap, address, len) as c_int }
}

unsafe extern "C" fn mmap(
    address: usize,
    len: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: c_long,
) -> c_long {
    if flags & libc::MAP_FIXED != 0 {
        // The kernel rounds the length up to a huge page, of a size that is not known here.
        report(address, if flags & libc::MAP_HUGETLB != 0 { usize::MAX } else { len });
    }
    let [protection, flags, fd] = [protection, flags, fd].map(c_long::from);
    // SAFETY: see above.
    unsafe { syscall(libc::SYS_mmap, address, len, protection, flags, fd, offset) }
}

/// The original is variadic, which on these two architectures changes nothing for the callee.
unsafe extern "C" fn mremap(
    from: usize,
    len: usize,
    new_len: usize,
    flags: c_int,
    to: usize,
) -> c_long {
    report(from, len);
    let to = if flags & (libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) != 0 { to } else { 0 };
    if flags & libc::MREMAP_FIXED != 0 {
        report(to, new_len);
    }
    // SAFETY: see above.
    unsafe { syscall(libc::SYS_mremap, from, len, new_len, c_long::from(flags), to) }
}

unsafe extern "C" fn madvise(address: usize, len: usize, advice: c_int) -> c_int {
    use libc::{MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_FREE, MADV_REMOVE};
    if matches!(advice, MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE | MADV_REMOVE)
        || advice as u32 == linux_raw_sys::general::MADV_GUARD_INSTALL
    {
        report(address, len);
    }
    // SAFETY: see above.
    unsafe { syscall(libc::SYS_madvise, address, len, c_long::from(advice)) as c_int }
}

unsafe extern "C" fn brk(wanted: usize) -> c_int {
    let Some(current) = BREAK.get() else { return -1 };
    if wanted != 0 && wanted < current.load(Relaxed) {
        report(wanted, current.load(Relaxed) - wanted);
    }
    // SAFETY: see above.
    let reached = unsafe { syscall(libc::SYS_brk, wanted) } as usize;
    current.store(reached, Relaxed);
    if reached < wanted {
        // SAFETY: every thread has an `errno`.
        unsafe { *libc::__errno_location() = libc::ENOMEM };
        return -1;
    }
    0
}

// Neither of the next two is told the segment's length, so all that lies above it is reported.

unsafe extern "C" fn shmat(id: c_int, address: usize, flags: c_int) -> c_long {
    if flags & libc::SHM_REMAP != 0 {
        report(address, usize::MAX);
    }
    // SAFETY: see above.
    unsafe { syscall(libc::SYS_shmat, c_long::from(id), address, c_long::from(flags)) }
}

unsafe extern "C" fn shmdt(address: usize) -> c_int {
    report(address, usize::MAX);
    // SAFETY: see above.
    unsafe { syscall(libc::SYS_shmdt, address) as c_int }
}

struct Memhooks(Vec<Patch>);

pub(super) fn start() -> Result<&'static dyn Monitor> {
    let replacements = [
        (c"munmap", munmap as *const ()),
        (c"mmap", mmap as _),
        (c"mremap", mremap as _),
        (c"madvise", madvise as _),
        (c"brk", brk as _),
        (c"shmat", shmat as _),
        (c"shmdt", shmdt as _),
    ];
    // SAFETY: `__curbrk` is a pointer-sized variable that lives as long as the process.
    _ = BREAK.set(unsafe { glibc_symbol(c"__curbrk")?.cast().as_ref() });
    let mut redirections = Vec::new();
    for (name, replacement) in replacements {
        redirections.push((name, glibc_symbol(name)?.cast(), replacement));
    }
    // SAFETY: each replacement has its original's signature and does all of its work.
    let patches = unsafe { patch::redirect(&redirections) }?;
    test_free()?;
    Ok(Box::leak(Box::new(Memhooks(patches))))
}

/// The C library's own definition, whatever else has been preloaded.
fn glibc_symbol(name: &CStr) -> Result<NonNull<c_void>> {
    // SAFETY: the names end in a zero byte, and a library that is already loaded runs no code.
    let symbol = unsafe {
        let glibc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if glibc.is_null() { ptr::null_mut() } else { libc::dlsym(glibc, name.as_ptr()) }
    };
    NonNull::new(symbol)
        .ok_or_else(|| Errno::ENOSYS.because(format!("glibc's {name:?} is missing")))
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
