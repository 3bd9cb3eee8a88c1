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

/// The same into memory that another core has read last, and will read next.
///
/// # Safety
/// As for [`copy_bytes`].
#[inline(always)]
pub unsafe fn copy_to_reader(from: SharedBytes<'_>, to: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    if overwrites_lines() {
        // SAFETY: the caller's promise.
        return unsafe { x86_64::copy_string(from.as_ptr(), to, from.len()) };
    }
    // SAFETY: the caller's promise.
    unsafe { copy_bytes(from, to) }
}

/// Whether [`copy_to_reader`] takes over whole lines without fetching them from their reader.
#[inline(always)]
pub fn overwrites_lines() -> bool {
    #[cfg(target_arch = "x86_64")]
    return *x86_64::HAS_FAST_STRINGS;
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// A few KiB are likely to come from another core's cache, for which `memcpy` is not tuned.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if (2 << 10..=32 << 10).contains(&len) {
        // A string copy is slow to end, which the reader of a shorter message would wait for.
        if len > 8 << 10 && overwrites_lines() {
            // SAFETY: the caller's promise.
            return unsafe { x86_64::copy_string(from, to, len) };
        } else if is_x86_feature_detected!("avx") {
            // SAFETY: the caller's promise, and the processor has the feature.
            return unsafe { x86_64::copy_lines(from, to, len) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe { ptr::copy_nonoverlapping(from, to, len) }
}

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use std::arch::asm;
    use std::arch::x86_64::__cpuid;
    use std::ptr;
    use std::sync::LazyLock;

    const LINE: usize = 64;
    const ZEN_5: u32 = 0x1a;

    /// Between cores, `rep movsb` is twice as fast as a loop on Zen 5, and a third as fast on Zen 3.
    /// Both have the feature bit.
    pub static HAS_FAST_STRINGS: LazyLock<bool> = LazyLock::new(|| {
        let (is_amd, signature) = (__cpuid(0).ebx.to_le_bytes() == *b"Auth", __cpuid(1).eax);
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        match is_amd {
            true => family >= ZEN_5,
            false => is_x86_feature_detected!("ermsb"),
        }
    });

    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`].
    #[inline(always)]
    pub unsafe fn copy_string(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise, and the ABI keeps the direction flag clear.
        unsafe {
            asm!("rep movsb", inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _,
                options(nostack, preserves_flags));
        }
    }

    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`], `len` is at least a line, and the processor has AVX.
    #[target_feature(enable = "avx")]
    pub unsafe fn copy_lines(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: each copy lies within the first `len` bytes. A prefetch changes nothing, never
        // faults, and keeps the compiler from making a `memcpy` of the loop.
        unsafe {
            let copy = |at| ptr::copy_nonoverlapping(from.add(at), to.add(at), LINE);
            copy(0);
            for at in (to.addr().wrapping_neg() % LINE..len - LINE).step_by(LINE) {
                let line = to.add(at);
                asm!("prefetchw [{} + 1024]", in(reg) line, options(nostack, readonly, preserves_flags));
                copy(at);
            }
            copy(len - LINE);
        }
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

    fn check(lengths: impl Iterator<Item = usize>, copy: impl Fn(&[u8], *mut u8)) {
        let from: Vec<u8> = (0..40_000).map(|at| (at % 251 + 1) as u8).collect();
        for len in lengths.chain(2040..2200).chain(4090..4200).chain([32 << 10, from.len()]) {
            let skipped = len % 67;
            let mut to = vec![0; skipped + len + 1];
            copy(&from[..len], to[skipped..].as_mut_ptr());
            assert_eq!(to, [&vec![0; skipped], &from[..len], &[0]].concat());
        }
    }

    #[test]
    fn every_length_is_copied_exactly() {
        // SAFETY: there is room.
        check(0..=100, |from, to| unsafe { copy_bytes(from.into(), to) });
        // SAFETY: as above.
        check(0..=100, |from, to| unsafe { copy_to_reader(from.into(), to) });
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn so_it_is_by_the_copies_of_other_processors() {
        // SAFETY: there is room.
        check(0..=100, |from, to| unsafe { x86_64::copy_string(from.as_ptr(), to, from.len()) });
        if !is_x86_feature_detected!("avx") {
            return println!("skipped: the loop, since this processor has no AVX");
        }
        // SAFETY: there is room, at least a line, and the feature.
        check(64..=200, |from, to| unsafe { x86_64::copy_lines(from.as_ptr(), to, from.len()) });
    }
}
