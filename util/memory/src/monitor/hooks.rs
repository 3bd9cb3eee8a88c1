//! Hooks on the C library's memory calls, which report the pages that are about to go.
//!
//! The library's own code is patched, not the symbol table, because `free` calls `munmap` and the
//! rest directly. Each of those is replaced by a call of `syscall`, whose own replacement reports.
//! Open MPI's and UCX's hooks call `syscall` too, so it does not matter whose is on a function.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use libc::syscall;
use weft_api::{Errno, Result};

use super::patch::{self, Patch};
use super::system_call;
use crate::{invalidate, pages_of};

/// Whether calls are reported that userfaultfd would hear of.
static REPORTS_ALL: AtomicBool = AtomicBool::new(false);
/// Where `sbrk` keeps the program break.
static BREAK: OnceLock<&AtomicUsize> = OnceLock::new();

fn report(address: usize, len: usize) {
    let pages = pages_of(&(address..address.saturating_add(len)));
    invalidate(pages.start, pages.len());
}

fn discards(advice: c_int) -> bool {
    use libc::{MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_FREE};
    match advice {
        MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE => REPORTS_ALL.load(Relaxed),
        _ => advice as u32 == linux_raw_sys::general::MADV_GUARD_INSTALL,
    }
}

/// Is given the number and the arguments of each call of `syscall`. It neither locks nor allocates,
/// and leaves `errno` alone.
///
/// # Safety
/// The arguments are sound for that call.
pub(super) unsafe extern "C" fn notice(&[number, a, b, c, d, e, _]: &[usize; 7]) {
    let has = |flags: usize, flag: c_int| flags as c_int & flag != 0;
    match c_long::from(number as c_int) {
        libc::SYS_madvise if discards(c as c_int) => report(a, b),
        libc::SYS_process_madvise if discards(d as c_int) && b != 0 => {
            for index in 0..c.min(libc::UIO_MAXIOV as usize) {
                // SAFETY: the caller's promise.
                let range = unsafe { (b as *const libc::iovec).add(index).read_unaligned() };
                report(range.iov_base.addr(), range.iov_len);
            }
        }
        // It is not told the segment's length, so all that lies above is reported.
        libc::SYS_shmat if has(c, libc::SHM_REMAP) => report(b, usize::MAX),
        _ if !REPORTS_ALL.load(Relaxed) => {}
        libc::SYS_munmap => report(a, b),
        libc::SYS_mmap if has(d, libc::MAP_FIXED) => {
            // The kernel rounds the length up to a huge page, of a size that is not known here.
            report(a, if has(d, libc::MAP_HUGETLB) { usize::MAX } else { b });
        }
        libc::SYS_mremap => {
            report(a, b);
            if has(d, libc::MREMAP_FIXED) {
                report(e, c);
            }
        }
        libc::SYS_brk if a != 0 => {
            // SAFETY: this only asks for the break.
            let current = unsafe { syscall(libc::SYS_brk, 0_usize) } as usize;
            if a < current {
                report(a, current - a);
            }
        }
        _ => {}
    }
}

// SAFETY, for all of these: each passes on its caller's arguments, as the original would.

unsafe extern "C" fn munmap(address: usize, len: usize) -> c_int {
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
    let to = if flags & (libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) != 0 { to } else { 0 };
    // SAFETY: see above.
    unsafe { syscall(libc::SYS_mremap, from, len, new_len, c_long::from(flags), to) }
}

unsafe extern "C" fn madvise(address: usize, len: usize, advice: c_int) -> c_int {
    // SAFETY: see above.
    unsafe { syscall(libc::SYS_madvise, address, len, c_long::from(advice)) as c_int }
}

unsafe extern "C" fn process_madvise(
    process: c_int,
    ranges: usize,
    count: usize,
    advice: c_int,
    flags: c_int,
) -> c_long {
    let [process, advice, flags] = [process, advice, flags].map(c_long::from);
    // SAFETY: see above.
    unsafe { syscall(libc::SYS_process_madvise, process, ranges, count, advice, flags) }
}

unsafe extern "C" fn brk(wanted: usize) -> c_int {
    let Some(current) = BREAK.get() else { return -1 };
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

unsafe extern "C" fn shmat(id: c_int, address: usize, flags: c_int) -> c_long {
    // SAFETY: see above.
    unsafe { syscall(libc::SYS_shmat, c_long::from(id), address, c_long::from(flags)) }
}

/// The functions that can take pages away without userfaultfd hearing of it.
fn unreported() -> impl Iterator<Item = (&'static CStr, *const ())> {
    // It came with glibc 2.36.
    let vectored = glibc_symbol(c"process_madvise").ok();
    let vectored = vectored.map(|_| (c"process_madvise", process_madvise as _));
    [(c"madvise", madvise as _), (c"shmat", shmat as _)].into_iter().chain(vectored)
}

/// Hooks what userfaultfd does not report, but leaves other libraries' hooks in place.
pub(super) fn hook_unreported() -> Result<()> {
    // SAFETY: each symbol is a function.
    let is_free = |name| glibc_symbol(name).is_ok_and(|it| !unsafe { patch::is_hooked(it.cast()) });
    install(unreported().filter(|(name, _)| is_free(name))).map(drop)
}

/// Hooks every call that can take private anonymous pages away, unless another library has one.
pub(super) fn hook_all() -> Result<Vec<Patch>> {
    // SAFETY: `__curbrk` is a pointer-sized variable that lives as long as the process.
    _ = BREAK.set(unsafe { glibc_symbol(c"__curbrk")?.cast().as_ref() });
    REPORTS_ALL.store(true, Relaxed);
    let others = [
        (c"munmap", munmap as *const ()),
        (c"mmap", mmap as _),
        (c"mremap", mremap as _),
        (c"brk", brk as _),
    ];
    install(unreported().chain(others))
}

fn install(replacements: impl Iterator<Item = (&'static CStr, *const ())>) -> Result<Vec<Patch>> {
    // SAFETY: it is that function.
    let place = unsafe { system_call::place_in(glibc_symbol(c"syscall")?.cast()) };
    let place = place.ok_or_else(|| Errno::EBUSY.because("another library has hooked syscall"))?;
    let mut redirections = vec![(c"syscall", place, system_call::replacement as *const ())];
    for (name, replacement) in replacements {
        redirections.push((name, glibc_symbol(name)?.cast(), replacement));
    }
    // SAFETY: each replacement takes the registers that it finds there, and does all that is left.
    unsafe { patch::redirect(&redirections) }
}

/// The C library's own definition, whatever else has been preloaded.
pub(super) fn glibc_symbol(name: &CStr) -> Result<NonNull<c_void>> {
    // SAFETY: the names end in a zero byte, and a library that is already loaded runs no code.
    let symbol = unsafe {
        let glibc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if glibc.is_null() { ptr::null_mut() } else { libc::dlsym(glibc, name.as_ptr()) }
    };
    NonNull::new(symbol)
        .ok_or_else(|| Errno::ENOSYS.because(format!("glibc's {name:?} is missing")))
}
