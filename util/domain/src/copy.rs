//! Copying bytes without the call to `memcpy`, which costs more than a short copy.

use std::ptr;

/// Copies `from` to `to`, inline if that is at most a cache line.
///
/// # Safety
/// `to` must be writable for the length of `from`, and apart from it.
#[inline(always)]
pub unsafe fn copy_bytes(from: &[u8], to: *mut u8) {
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
            _ => ptr::copy_nonoverlapping(from, to, len),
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

    #[test]
    fn every_length_is_copied_exactly() {
        let from: Vec<u8> = (1..=100).collect();
        for len in 0..=from.len() {
            let mut to = [0; 102];
            // SAFETY: there is room.
            unsafe { copy_bytes(&from[..len], to[1..].as_mut_ptr()) };
            assert_eq!(to[..], [&[0], &from[..len], &[0; 101][len..]].concat());
        }
    }
}
