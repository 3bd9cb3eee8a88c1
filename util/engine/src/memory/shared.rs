//! The memory of a region, which its owner may use while peers do.
//!
//! It is never borrowed as a slice, since a slice promises that its bytes stand still. A short
//! access touches each byte once, in the widest aligned atomic words that fit. So a flag or a
//! counter of 1, 2, 4 or 8 aligned bytes is never torn, and never comes back after its owner has
//! cleared it. A longer access is a plain copy, as a device's would be.
//!
//! The owner's threads see accesses in the order that they are made in. So each starts with a fence,
//! unless it is a release itself. On x86-64 those are no instruction.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

use weft_api::{AtomicOp, Result, Segment};
use weft_transport::{SharedBytes, SharedLanding, copy_bytes};

use super::{Buffer, take};
use crate::device;
use crate::wire::Arithmetic;

/// The longest access that is made in atomic words.
pub const WORDWISE: usize = 64;

/// One range of a region in host memory.
#[derive(Clone, Copy)]
pub struct RegionRun(Segment);

impl RegionRun {
    /// Copies bytes that fit to its start.
    #[inline(always)]
    pub fn write(self, bytes: &[u8]) {
        assert!(bytes.len() <= self.0.len);
        let to = self.0.base;
        // SAFETY: the promise that made the region's buffer, and the bytes fit.
        unsafe {
            match bytes.try_into() {
                Ok(word) if to.cast::<u64>().is_aligned() => {
                    AtomicU64::from_ptr(to.cast()).store(u64::from_ne_bytes(word), Release)
                }
                _ if bytes.len() <= WORDWISE => store_words(bytes, to),
                _ => {
                    fence(Release);
                    copy_bytes(bytes.into(), to)
                }
            }
        }
    }

    /// Appends all of its bytes to `bytes`.
    #[inline(always)]
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        let Segment { base: from, len } = self.0;
        fence(Acquire);
        // SAFETY: the promise that made the region's buffer.
        unsafe {
            match len {
                8 if from.cast::<u64>().is_aligned() => {
                    bytes.extend(AtomicU64::from_ptr(from.cast()).load(Relaxed).to_ne_bytes())
                }
                ..=WORDWISE => load_words(from, len, bytes),
                _ => SharedBytes::new(from, len).append_to(bytes),
            }
        }
    }
}

/// The widest word, of at most `len` bytes, to which the address is aligned.
#[inline(always)]
fn word_size(address: *mut u8, len: usize) -> usize {
    1 << (address.addr() | 8).trailing_zeros().min(len.ilog2())
}

/// # Safety
/// `to` is writable for the length of `bytes`.
unsafe fn store_words(mut bytes: &[u8], mut to: *mut u8) {
    while !bytes.is_empty() {
        let size = word_size(to, bytes.len());
        // SAFETY: the caller's promise, and `to` is aligned for a word of that size.
        unsafe {
            match *take(&mut bytes, size) {
                [a] => AtomicU8::from_ptr(to).store(a, Release),
                [a, b] => AtomicU16::from_ptr(to.cast()).store(u16::from_ne_bytes([a, b]), Release),
                [a, b, c, d] => {
                    AtomicU32::from_ptr(to.cast()).store(u32::from_ne_bytes([a, b, c, d]), Release)
                }
                ref word => {
                    let word = word.try_into().expect("a word has 1, 2, 4 or 8 bytes");
                    AtomicU64::from_ptr(to.cast()).store(u64::from_ne_bytes(word), Release)
                }
            }
        }
        to = to.wrapping_add(size);
    }
}

/// # Safety
/// `from` is readable for `len` bytes. It may be read-only, where only relaxed loads are allowed.
unsafe fn load_words(mut from: *mut u8, mut len: usize, bytes: &mut Vec<u8>) {
    bytes.reserve(len);
    while len > 0 {
        let size = word_size(from, len);
        // SAFETY: the caller's promise, and `from` is aligned for a word of that size.
        unsafe {
            match size {
                1 => bytes.push(AtomicU8::from_ptr(from).load(Relaxed)),
                2 => bytes.extend(AtomicU16::from_ptr(from.cast()).load(Relaxed).to_ne_bytes()),
                4 => bytes.extend(AtomicU32::from_ptr(from.cast()).load(Relaxed).to_ne_bytes()),
                _ => bytes.extend(AtomicU64::from_ptr(from.cast()).load(Relaxed).to_ne_bytes()),
            }
        }
        (from, len) = (from.wrapping_add(size), len - size);
    }
}

/// A region's memory, or a part of it. Accesses past its end are clipped.
#[derive(Clone, Copy, Default)]
pub struct RegionMemory(Buffer);

impl From<Buffer> for RegionMemory {
    fn from(buffer: Buffer) -> Self {
        Self(buffer)
    }
}

impl RegionMemory {
    pub fn addresses(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        self.0.addresses()
    }

    pub(super) fn buffer(&self) -> &Buffer {
        &self.0
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub fn is_host(&self) -> bool {
        self.0.is_host()
    }

    /// At most `len` bytes from `offset` on.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        Self(self.0.slice(offset, len))
    }

    /// `len` bytes at `offset`, if they lie in its first range and that is host memory.
    #[inline(always)]
    pub fn run(&self, offset: usize, len: usize) -> Option<RegionRun> {
        self.0.host_part(offset, len).map(RegionRun)
    }

    /// Its first range, which is host memory, to copy from.
    pub(super) fn first_run(&self) -> SharedBytes<'_> {
        let Some(run) = self.0.host_runs(0).next() else { return [].as_slice().into() };
        fence(Acquire);
        // SAFETY: the promise that made the buffer; the engine makes no reference to a region.
        unsafe { SharedBytes::new(run.base, run.len) }
    }

    /// The same, to copy to while the worker's lock is held, which keeps the region open.
    pub(super) fn first_room<'a>(&self) -> Option<SharedLanding<'a>> {
        fence(Release);
        // SAFETY: as in `first_run`.
        self.0.host_runs(0).next().map(|run| unsafe { SharedLanding::new(run.base, run.len) })
    }

    /// Copies as much of `bytes` as fits to host memory.
    #[inline]
    pub fn write(&self, mut bytes: &[u8]) {
        self.0.host_runs(0).for_each(|run| RegionRun(run).write(take(&mut bytes, run.len)));
    }

    /// The same for memory of any kind.
    pub fn store(&self, bytes: &[u8]) -> Result<()> {
        if !self.is_host() {
            return self.0.store(0, bytes);
        }
        self.write(bytes);
        Ok(())
    }

    /// Appends all of its bytes, which are host memory, to `bytes`.
    #[inline]
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        self.0.host_runs(0).for_each(|run| RegionRun(run).append_to(bytes));
    }

    /// The same for memory of any kind.
    pub fn load(&self, bytes: &mut Vec<u8>) -> Result<()> {
        if !self.is_host() {
            return self.0.load(bytes);
        }
        self.append_to(bytes);
        Ok(())
    }

    /// Whether no element of that size would straddle two segments.
    pub fn holds_whole_elements(&self, size: usize) -> bool {
        self.0.runs(0).all(|(run, _)| run.len.is_multiple_of(size))
    }

    /// Applies an atomic operation to all of it. Each slice is as long as it is, or empty when the
    /// operation does not use it. On a device the operation is atomic among this process's
    /// endpoints, but not against kernels. It can fail only there.
    #[inline]
    pub fn apply(
        &self,
        arithmetic: Arithmetic,
        (operand, compare): (&[u8], &[u8]),
        old: &mut [u8],
    ) -> Result<()> {
        if self.is_host() {
            apply_on_host(&self.0, arithmetic, operand, compare, old);
            return Ok(());
        }
        std::hint::cold_path();
        device::exclusively(|| {
            self.0.through_host(|copy| {
                apply_on_host(copy, arithmetic, operand, compare, old);
                if arithmetic.op == AtomicOp::READ { Ok(()) } else { self.0.store(0, copy.run(0)) }
            })
        })
    }
}

fn apply_on_host(
    target: &Buffer,
    Arithmetic { datatype, op, .. }: Arithmetic,
    mut operand: &[u8],
    mut compare: &[u8],
    mut old: &mut [u8],
) {
    fence(Acquire);
    for run in target.host_runs(0) {
        let (operand, compare) = (take(&mut operand, run.len), take(&mut compare, run.len));
        let old = old.split_off_mut(..run.len).unwrap_or_default();
        // SAFETY: the promise that made the buffer; no slice is a region's. A peer may be
        // changing the inputs, which is harmless, since each element is loaded once.
        unsafe { weft_atomics::apply(datatype, op, run.base, run.len, operand, compare, old) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_aligned_word_is_one_access() {
        for size in [1, 2, 4, 8] {
            for address in (0..64).step_by(size) {
                assert_eq!(word_size(std::ptr::without_provenance_mut(address), size), size);
            }
        }
    }

    #[test]
    fn every_short_length_is_copied_exactly_at_every_alignment() {
        let source: Vec<u8> = (1..=80).collect();
        for (skipped, len) in (0..8).flat_map(|skipped| (0..=80).map(move |len| (skipped, len))) {
            let mut memory = vec![0; skipped + len + 1];
            let run = RegionRun(memory[skipped..][..len].as_mut().into());
            let mut read = vec![9];
            run.write(&source[..len]);
            run.append_to(&mut read);
            assert_eq!(read[1..], source[..len]);
            assert_eq!(memory, [&vec![0; skipped], &source[..len], &[0]].concat());
        }
    }
}
