//! Copying the bytes of messages, where that is faster than `memcpy`.

use std::ptr;

use crate::SharedBytes;

/// Copies `from` to `to`, inline if that is at most a cache line: a call would cost more.
///
/// # Safety
/// `to` must be writable for the length of `from`, and apart from it.
#[inline(always)]
pub unsafe fn copy_bytes(from: SharedBytes<'_>, to: *mut u8) {
    let (len, from) = (from.len(), from.as_ptr());
    // SAFETY: the caller's promise, and each arm's length is in the range of its copy.
    unsafe {
        match len {
            8..=16 => copy_ends::<8>(from, to, len),
            17..=32 => copy_ends::<16>(from, to, len),
            33..=64 => copy_ends::<32>(from, to, len),
            4..=7 => copy_ends::<4>(from, to, len),
            2..=3 => copy_ends::<2>(from, to, len),
            1 => to.write(from.read()),
            0 => {}
            _ => copy_long(from, to, len),
        }
    }
}

/// For a few KiB, `memcpy` uses `rep movsb`. On AMD processors that can take three times as long
/// as a loop when the lines pass between cores.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if (2 << 10..=32 << 10).contains(&len) && is_x86_feature_detected!("avx") {
        // SAFETY: the caller's promise, and the processor has the feature.
        return unsafe { copy_lines(from, to, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { ptr::copy_nonoverlapping(from, to, len) }
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`], and `len` is at least a line.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_lines(from: *const u8, to: *mut u8, len: usize) {
    const LINE: usize = 64;
    // SAFETY: each copy lies within the first `len` bytes. A prefetch changes nothing, never
    // faults, and keeps the compiler from making a `memcpy` of the loop.
    unsafe {
        let copy = |at| ptr::copy_nonoverlapping(from.add(at), to.add(at), LINE);
        copy(0);
        for at in (to.addr().wrapping_neg() % LINE..len - LINE).step_by(LINE) {
            let line = to.add(at);
            std::arch::asm!("prefetchw [{} + 1024]", in(reg) line, options(nostack, readonly, preserves_flags));
            copy(at);
        }
        copy(len - LINE);
    }
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`], and `len` is from `N` to `2 * N`.
#[inline(always)]
unsafe fn copy_ends<const N: usize>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: both copies lie within the first `len` bytes.
    unsafe {
        ptr::copy_nonoverlapping(from, to, N);
        ptr::copy_nonoverlapping(from.add(len - N), to.add(len - N), N);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_is_copied_exactly() {
        let from: Vec<u8> = (0..40_000).map(|at| (at % 251 + 1) as u8).collect();
        for len in (0..=100).chain(2040..2200).chain(4090..4200).chain([32 << 10, from.len()]) {
            let skipped = len % 67;
            let mut to = vec![0; skipped + len + 1];
            // SAFETY: there is room.
            unsafe { copy_bytes(from[..len].into(), to[skipped..].as_mut_ptr()) };
            assert_eq!(to, [&vec![0; skipped], &from[..len], &[0]].concat());
        }
    }
}
