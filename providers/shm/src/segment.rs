//! Sealed memory files, and checked access to their mappings.
//!
//! A segment has no name in any file system, so it goes with its last user. Its length is sealed,
//! so a peer cannot make an access fault.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use weft_api::{Errno, Error, Result, headroom};
use weft_transport::{SharedBytes, copy_bytes, copy_to_reader};

use crate::memory::Memory;

/// A mapping of a whole segment.
pub struct Segment {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: the memory is shared between processes anyway, and only windows reach it.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// A new segment of zeros. Its pages take memory only once they are touched.
    pub fn create(len: usize) -> Result<(Arc<Self>, OwnedFd)> {
        Self::create_with(len, SealFlags::empty())
    }

    /// The same, but peers can only read it.
    pub fn create_read_only(len: usize) -> Result<(Arc<Self>, OwnedFd)> {
        Self::create_with(len, SealFlags::FUTURE_WRITE)
    }

    fn create_with(len: usize, seals: SealFlags) -> Result<(Arc<Self>, OwnedFd)> {
        let creating = |error| Error::from(error).during("creating shared memory");
        headroom::check_file_size(len as u64)
            .map_err(|error| error.during("creating shared memory"))?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("weft-shm", flags).map_err(creating)?;
        fs::ftruncate(&file, len as u64).map_err(creating)?;
        let segment = Self::map(file.as_fd(), len, ProtFlags::WRITE)?;
        let length = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        // Before Linux 5.1 no seal forbids others to write.
        fs::fcntl_add_seals(&file, length | seals)
            .or_else(|_| fs::fcntl_add_seals(&file, length))
            .map_err(creating)?;
        Ok((segment, file))
    }

    /// Maps a peer's segment, which must be sealed at that length.
    pub fn map_peer(file: BorrowedFd<'_>, len: usize) -> Result<Arc<Self>> {
        Self::map_sealed(file, len, ProtFlags::WRITE)
    }

    /// The same for one that only its maker writes. Its windows allow only relaxed loads.
    pub fn map_read_only(file: BorrowedFd<'_>, len: usize) -> Result<Arc<Self>> {
        Self::map_sealed(file, len, ProtFlags::empty())
    }

    fn map_sealed(file: BorrowedFd<'_>, len: usize, access: ProtFlags) -> Result<Arc<Self>> {
        let sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || u64::try_from(fs::fstat(file)?.st_size) != Ok(len as u64) {
            return Err(Errno::EPROTO.because(format!("its memory is not sealed at {len} bytes")));
        }
        Self::map(file, len, access)
    }

    fn map(file: BorrowedFd<'_>, len: usize, access: ProtFlags) -> Result<Arc<Self>> {
        let access = access | ProtFlags::READ;
        // SAFETY: the kernel chooses an unused range.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }
            .map_err(|error| Error::from(error).during("mapping shared memory"))?;
        Ok(Arc::new(Self { base: NonNull::new(base.cast()).ok_or(Errno::ENOMEM)?, len }))
    }

    /// The `LEN` bytes at an offset.
    pub fn window<const LEN: usize>(self: &Arc<Self>, at: usize) -> Window<LEN> {
        assert!(at.is_multiple_of(8) && at <= self.len && LEN <= self.len - at);
        // SAFETY: the offset lies within the mapping.
        Window { base: unsafe { self.base.add(at) }, _segment: self.clone() }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no window is left.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

/// Part of a segment. Its length is a constant, so most bounds checks cost nothing.
#[derive(Clone)]
pub struct Window<const LEN: usize> {
    base: NonNull<u8>,
    _segment: Arc<Segment>,
}

// SAFETY: the window keeps its segment mapped, and no thread owns the memory.
unsafe impl<const LEN: usize> Send for Window<LEN> {}
// SAFETY: as above. Another thread can do no more to the memory than another process.
unsafe impl<const LEN: usize> Sync for Window<LEN> {}

impl<const LEN: usize> Window<LEN> {
    /// Where some of its bytes are, for a system call.
    pub fn address(&self, at: usize, len: usize) -> *const u8 {
        self.range(at, len)
    }

    #[inline(always)]
    fn range(&self, at: usize, len: usize) -> *mut u8 {
        assert!(len <= LEN && at <= LEN - len);
        self.base.as_ptr().wrapping_add(at)
    }

    #[inline(always)]
    fn word(&self, at: usize) -> &AtomicU64 {
        assert!(at.is_multiple_of(8));
        // SAFETY: the word is aligned, and mapped while `self` lives.
        unsafe { AtomicU64::from_ptr(self.range(at, 8).cast()) }
    }
}

impl<const LEN: usize> Memory for Window<LEN> {
    #[inline(always)]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    #[inline(always)]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    #[inline(always)]
    fn swap(&self, at: usize, value: u64, order: Ordering) -> u64 {
        self.word(at).swap(value, order)
    }

    #[inline(always)]
    fn fetch_or(&self, at: usize, bits: u64, order: Ordering) -> u64 {
        self.word(at).fetch_or(bits, order)
    }

    #[inline(always)]
    fn copy_in(&self, at: usize, bytes: SharedBytes<'_>) {
        // SAFETY: lent bytes come from rings and pools that this process does not write, so the
        // ranges are apart.
        unsafe { copy_bytes(bytes, self.range(at, bytes.len())) }
    }

    #[inline(always)]
    fn copy_to_reader(&self, at: usize, bytes: SharedBytes<'_>) {
        // SAFETY: as above.
        unsafe { copy_to_reader(bytes, self.range(at, bytes.len())) }
    }

    #[cfg(target_arch = "x86_64")]
    fn copy_past_cache(&self, at: usize, bytes: SharedBytes<'_>) {
        use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        let (from, whole) =
            (bytes.as_ptr().cast::<__m128i>(), bytes.len() & !(crate::memory::LINE - 1));
        let to = self.range(at, bytes.len()).cast::<__m128i>();
        assert!(to.is_aligned());
        for place in 0..whole / size_of::<__m128i>() {
            // SAFETY: the part lies in `bytes` and in the range, which is aligned. The fence follows.
            unsafe { _mm_stream_si128(to.add(place), _mm_loadu_si128(from.add(place))) }
        }
        // SAFETY: every x86-64 has it. A release store does not order streaming stores.
        unsafe { _mm_sfence() };
        self.copy_in(at + whole, bytes.skip(whole));
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn prefetch_write(&self, at: usize) {
        let line = self.base.as_ptr().wrapping_add(at);
        // SAFETY: a prefetch changes nothing and never faults.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn prefetch_read(&self, at: usize) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: as above.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(self.base.as_ptr().wrapping_add(at).cast()) }
    }

    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    fn prefetch_write(&self, at: usize) {
        let line = self.base.as_ptr().wrapping_add(at);
        // SAFETY: a prefetch changes nothing and never faults.
        unsafe {
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
        }
    }

    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    fn prefetch_read(&self, at: usize) {
        let line = self.base.as_ptr().wrapping_add(at);
        // SAFETY: as above.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
        }
    }

    #[inline(always)]
    fn lend<R>(&self, at: usize, len: usize, reader: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: the range is mapped, any bytes are valid, and the protocol keeps writers away.
        reader(unsafe { slice::from_raw_parts(self.range(at, len), len) })
    }
}
