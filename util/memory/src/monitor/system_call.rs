//! The replacement of the C library's `syscall`. It is assembly because, like the original, it must
//! have no frame during the call: `clone` can return on another stack, and a cancelled thread is
//! unwound through it.

use std::arch::naked_asm;
use std::ffi::{c_int, c_long};
use std::ptr::NonNull;

use super::hooks::notice;

extern "C" fn fail(negated: c_long) -> c_long {
    // SAFETY: every thread has an `errno`.
    unsafe { *libc::__errno_location() = -negated as c_int };
    -1
}

/// Where the jump to [`replacement`] goes: over the last instruction before the call. It alone is as
/// long as a jump, so no thread can be within the bytes that change.
///
/// # Safety
/// `function` is the C library's `syscall`.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn place_in(function: NonNull<u8>) -> Option<NonNull<u8>> {
    /// `mov r9, [rsp + 8]`, `syscall`.
    const END: [u8; 7] = [0x4C, 0x8B, 0x4C, 0x24, 0x08, 0x0F, 0x05];
    // SAFETY: the function is longer than this.
    unsafe {
        let code = function.cast::<[u8; 32]>().read();
        Some(function.add(code.windows(END.len()).position(|it| it == END)?))
    }
}

/// All arguments but the last are in the kernel's registers by now.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
pub(super) unsafe extern "C" fn replacement() {
    naked_asm!(
        ".cfi_startproc",
        "endbr64",
        "mov r9, [rsp + 8]",
        ".irp register, r9, r8, r10, rdx, rsi, rdi, rax",
        "push \\register",
        ".cfi_adjust_cfa_offset 8",
        ".endr",
        "mov rdi, rsp",
        "call {notice}",
        ".irp register, rax, rdi, rsi, rdx, r10, r8, r9",
        "pop \\register",
        ".cfi_adjust_cfa_offset -8",
        ".endr",
        "syscall",
        "mov rdi, rax",
        "cmp rax, -4095",
        "jae {fail}",
        "ret",
        ".cfi_endproc",
        notice = sym notice,
        fail = sym fail,
    )
}

/// Where the jump to [`replacement`] goes.
///
/// # Safety
/// `function` is the C library's `syscall`.
#[cfg(target_arch = "aarch64")]
pub(super) unsafe fn place_in(function: NonNull<u8>) -> Option<NonNull<u8>> {
    Some(function)
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
pub(super) unsafe extern "C" fn replacement() {
    naked_asm!(
        ".cfi_startproc",
        "bti c",
        "stp x0, x1, [sp, -64]!",
        ".cfi_adjust_cfa_offset 64",
        "stp x2, x3, [sp, 16]",
        "stp x4, x5, [sp, 32]",
        "stp x6, x30, [sp, 48]",
        ".cfi_offset x30, -8",
        "mov x0, sp",
        "bl {notice}",
        "ldp x5, x30, [sp, 48]",
        ".cfi_restore x30",
        "ldp x3, x4, [sp, 32]",
        "ldp x1, x2, [sp, 16]",
        "ldp x8, x0, [sp], 64",
        ".cfi_adjust_cfa_offset -64",
        "mov w8, w8",
        "svc 0",
        "cmn x0, 4095",
        "b.cs 2f",
        "ret",
        "2: b {fail}",
        ".cfi_endproc",
        notice = sym notice,
        fail = sym fail,
    )
}
