//! Redirects functions of the C library for good, while other threads may be running them.
//!
//! One store turns a function's first instruction into a short jump to a nearby page, where a
//! long jump goes on to the replacement. A thread that sleeps in the original's system call
//! therefore wakes to code that has not changed.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use weft_api::{Errno, Error, Result};

use crate::pages_of;

/// The length of a long jump.
const STUB: usize = 16;

/// The first eight bytes of a patched function.
pub(super) struct Patch {
    entry: usize,
    bytes: u64,
}

impl Patch {
    /// Whether nobody has patched the function again since.
    pub fn intact(&self) -> bool {
        // SAFETY: the C library's code stays mapped and readable.
        unsafe { (self.entry as *const u64).read_unaligned() == self.bytes }
    }
}

/// The length of the landing mark that code starts with. With branch protection on, it has to stay.
fn landing_len(code: &[u8]) -> usize {
    if code.starts_with(&arch::LANDING) { arch::LANDING.len() } else { 0 }
}

/// Where in a function our jump goes.
fn place_in(code: &[u8]) -> usize {
    landing_len(code) + arch::prelude_len(&code[landing_len(code)..])
}

fn has_hook(code: &[u8]) -> bool {
    [landing_len(code), place_in(code)].iter().any(|&at| arch::is_jump(&code[at..]))
}

/// # Safety
/// It is a function.
pub(super) unsafe fn is_hooked(function: NonNull<u8>) -> bool {
    // SAFETY: a function takes at least sixteen bytes with its padding.
    has_hook(&unsafe { function.cast::<[u8; 16]>().read() })
}

/// Makes each function jump to its replacement, or none if one of them is patched already.
///
/// # Safety
/// Each replacement must be able to stand in for its function, from any thread, for ever.
pub(super) unsafe fn redirect(functions: &[(&CStr, NonNull<u8>, *const ())]) -> Result<Vec<Patch>> {
    let page = rustix::param::page_size();
    let stubs = map_near(functions[0].1.addr().get(), page)?;
    let mut jumps = Vec::new();
    for (index, &(name, function, replacement)) in functions.iter().enumerate() {
        let (entry, stub) = (function.addr().get(), stubs + index * STUB);
        // SAFETY: a function takes at least sixteen bytes with its padding, and the page is ours.
        let code = unsafe {
            (stub as *mut [u8; STUB]).write(arch::long_jump(replacement.addr()));
            function.cast::<[u8; 16]>().read()
        };
        let skip = place_in(&code);
        if has_hook(&code) {
            return Err(Errno::EBUSY.because(format!("another library has hooked {name:?}")));
        }
        let jump = arch::short_jump(entry + skip, stub, &code[skip..])
            .ok_or_else(|| Errno::ENOMEM.because(format!("no free page lies near {name:?}")))?;
        jumps.push((entry, entry + skip, jump));
    }

    let runnable = MprotectFlags::READ | MprotectFlags::EXEC;
    let refused = |error| Error::from(error).during("making the C library's code writable");
    // SAFETY: the pages stay runnable throughout, and each jump's stub is complete before it.
    unsafe {
        mprotect(stubs as *mut c_void, page, runnable).map_err(refused)?;
        arch::publish(stubs, functions.len() * STUB);
        let patches = jumps.into_iter().map(|(entry, at, jump)| {
            let pages = pages_of(&(at..at + size_of_val(&jump)));
            let start = pages.start as *mut c_void;
            mprotect(start, pages.len(), runnable | MprotectFlags::WRITE).map_err(refused)?;
            arch::store(at, jump);
            mprotect(start, pages.len(), runnable).map_err(refused)?;
            Ok(Patch { entry, bytes: (entry as *const u64).read_unaligned() })
        });
        patches.collect()
    }
}

/// Maps a writable page within a short jump of `code`.
fn map_near(code: usize, page: usize) -> Result<usize> {
    const STEP: usize = 1 << 20;
    let centre = code & !(STEP - 1);
    let distances = (STEP..arch::REACH - 4 * STEP).step_by(STEP);
    let places =
        distances.flat_map(|distance| [centre.checked_sub(distance), centre.checked_add(distance)]);
    // The address is only a hint, since some emulators take `MAP_FIXED_NOREPLACE` as one anyway.
    // SAFETY: a hint disturbs no mapping, and only the new page is unmapped.
    let map = |at: usize| unsafe {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        let mapped = mmap_anonymous(at as _, page, rights, MapFlags::PRIVATE).ok()?;
        if mapped.addr() != at {
            _ = munmap(mapped, page);
            return None;
        }
        Some(mapped)
    };
    places
        .flatten()
        .find_map(map)
        .map(<*mut c_void>::expose_provenance)
        .ok_or_else(|| Errno::ENOMEM.because("no free page lies near the C library"))
}

#[cfg(target_arch = "x86_64")]
mod arch {
    /// `endbr64`.
    pub const LANDING: [u8; 4] = [0xF3, 0x0F, 0x1E, 0xFA];
    pub const REACH: usize = 1 << 31;

    /// The length of a first instruction that is shorter than a jump, and harmless to run before it:
    /// `mov r10, rcx` or `mov r10d, ecx`. A thread may be just past it when the code changes.
    pub fn prelude_len(code: &[u8]) -> usize {
        if matches!(code, [0x49 | 0x41, 0x89, 0xCA, ..]) { 3 } else { 0 }
    }

    /// `jmp [rip]`, then the address.
    pub fn long_jump(to: usize) -> [u8; super::STUB] {
        (0x25FF | (to as u128) << 48).to_le_bytes()
    }

    /// `jmp rel32`, then the three bytes that are there already.
    pub fn short_jump(from: usize, to: usize, code: &[u8]) -> Option<u64> {
        let [a, b, c, d] = i32::try_from(to.wrapping_sub(from + 5) as isize).ok()?.to_le_bytes();
        Some(u64::from_le_bytes([0xE9, a, b, c, d, code[5], code[6], code[7]]))
    }

    /// Whether code starts as a hook does: with a jump, or by loading an address to jump to.
    pub fn is_jump(code: &[u8]) -> bool {
        matches!(code, [0xE9, ..] | [0xFF, 0x25, ..] | [0x48, 0xB8, ..] | [0x49, 0xBB, ..])
    }

    /// # Safety
    /// `at` must be writable.
    pub unsafe fn store(at: usize, jump: u64) {
        // SAFETY: the caller's promise. Functions are aligned, so the eight bytes share a cache
        // line and change at once.
        unsafe { std::arch::asm!("mov [{}], {}", in(reg) at, in(reg) jump, options(nostack)) }
    }

    /// Instruction fetches see stores without help.
    pub unsafe fn publish(_code: usize, _len: usize) {}
}

#[cfg(target_arch = "aarch64")]
mod arch {
    /// `bti c`.
    pub const LANDING: [u8; 4] = 0xD503_245F_u32.to_le_bytes();
    pub const REACH: usize = 1 << 27;

    /// Each instruction is as long as a jump.
    pub fn prelude_len(_code: &[u8]) -> usize {
        0
    }

    /// `ldr x16, .+8`, `br x16`, then the address.
    pub fn long_jump(to: usize) -> [u8; super::STUB] {
        (0x5800_0050 | 0xD61F_0200 << 32 | (to as u128) << 64).to_le_bytes()
    }

    /// `b`.
    pub fn short_jump(from: usize, to: usize, _code: &[u8]) -> Option<u32> {
        let distance = to.wrapping_sub(from) as isize;
        (distance.unsigned_abs() < REACH)
            .then_some(0x1400_0000 | (distance >> 2) as u32 & 0x03FF_FFFF)
    }

    /// Whether code starts as a hook does: with `b`, or with a `movz` of an address's top bits.
    pub fn is_jump(code: &[u8]) -> bool {
        let first = u32::from_le_bytes([code[0], code[1], code[2], code[3]]);
        first >> 26 == 0b101 || first & 0xFFE0_0000 == 0xD2E0_0000
    }

    /// # Safety
    /// `at` must be writable.
    pub unsafe fn store(at: usize, jump: u32) {
        // SAFETY: the caller's promise; instructions are aligned words.
        unsafe {
            (at as *mut u32).write_volatile(jump);
            publish(at, size_of::<u32>());
        }
    }

    /// Makes new code visible to instruction fetches.
    ///
    /// # Safety
    /// The range must be mapped.
    pub unsafe fn publish(code: usize, len: usize) {
        unsafe extern "C" {
            fn __clear_cache(start: usize, end: usize);
        }
        // SAFETY: the caller's promise.
        unsafe { __clear_cache(code, code + len) }
    }
}
