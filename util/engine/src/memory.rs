//! The application's memory. Making a [`Buffer`] is the one promise; using it is then safe.

use std::{ptr, slice};

use weft_api::{Buffers, Errno, Result, Segment};

use crate::Placement;
use crate::limits::SEGMENTS;
use crate::wire::Arithmetic;

/// Up to [`SEGMENTS`] ranges, seen as one. Accesses past its end are clipped.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    /// Unused ones are empty.
    segments: [Segment; SEGMENTS],
    len: usize,
}

impl Buffer {
    /// # Safety
    /// For as long as the buffer or any slice of it is used, the memory must be valid for those
    /// uses, and free of accesses that would race with them.
    #[inline(always)]
    pub unsafe fn new(buffers: &Buffers<'_>) -> Result<Self> {
        match *buffers.segments {
            // SAFETY: the caller's promise.
            [only] => Ok(unsafe { Self::single(only) }),
            _ => Self::gather(buffers),
        }
    }

    /// # Safety
    /// As for [`new`](Self::new).
    #[inline(always)]
    pub unsafe fn single(segment: Segment) -> Self {
        let mut segments = [Segment::default(); SEGMENTS];
        segments[0] = segment;
        Self { segments, len: segment.len }
    }

    fn gather(buffers: &Buffers<'_>) -> Result<Self> {
        let count = buffers.segments.len();
        let mut buffer = Self { len: buffers.total(), ..Self::default() };
        let room = buffer.segments.get_mut(..count);
        room.ok_or_else(|| {
            Errno::EINVAL.because(format!("{count} segments are more than the limit of {SEGMENTS}"))
        })?
        .copy_from_slice(buffers.segments);
        Ok(buffer)
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of the first byte.
    #[inline(always)]
    pub fn address(&self) -> usize {
        self.segments[0].base as usize
    }

    /// The whole buffer, if it is one range.
    pub fn contiguous(&self) -> Option<(Segment, Placement)> {
        (self.segments[0].len == self.len).then(|| (self.segments[0], Placement::default()))
    }

    /// The ranges from `offset` on, none of them empty.
    #[inline]
    fn from(&self, mut offset: usize) -> impl Iterator<Item = Segment> {
        self.segments.iter().filter_map(move |segment| {
            let skipped = offset.min(segment.len);
            offset -= skipped;
            let rest =
                Segment { base: segment.base.wrapping_add(skipped), len: segment.len - skipped };
            (rest.len > 0).then_some(rest)
        })
    }

    /// At most `len` bytes from `offset` on.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        let mut slice = Self::default();
        let first = self.segments[0];
        if offset.saturating_add(len) <= first.len {
            slice.segments[0] = Segment { base: first.base.wrapping_add(offset), len };
            slice.len = len;
            return slice;
        }
        for (to, from) in slice.segments.iter_mut().zip(self.from(offset)) {
            *to = Segment { base: from.base, len: from.len.min(len - slice.len) };
            slice.len += to.len;
        }
        slice
    }

    /// The run of bytes that starts at `offset`; empty at the end.
    #[inline]
    pub fn run(&self, offset: usize) -> &[u8] {
        // SAFETY: the promise of `new`.
        self.from(offset)
            .next()
            .map_or(&[], |run| unsafe { slice::from_raw_parts(run.base, run.len) })
    }

    /// The same, to write to.
    pub fn run_mut(&mut self, offset: usize) -> Option<&mut [u8]> {
        // SAFETY: the promise of `new`.
        self.from(offset).next().map(|run| unsafe { slice::from_raw_parts_mut(run.base, run.len) })
    }

    /// Copies as much of `bytes` as fits at `offset`.
    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let first = self.segments[0];
        if offset + bytes.len() <= first.len {
            // SAFETY: the range lies in the first segment.
            unsafe { copy(bytes, first.base.wrapping_add(offset)) }
        } else {
            self.scatter(offset, bytes);
        }
    }

    fn scatter(&self, offset: usize, mut bytes: &[u8]) {
        for run in self.from(offset) {
            let piece;
            (piece, bytes) = bytes.split_at(run.len.min(bytes.len()));
            // SAFETY: the piece is no longer than the run.
            unsafe { copy(piece, run.base) }
        }
    }

    /// Appends all of its bytes to `bytes`.
    #[inline]
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        let mut offset = 0;
        while offset < self.len {
            let run = self.run(offset);
            bytes.extend_from_slice(run);
            offset += run.len();
        }
    }

    /// Whether no element of that size would straddle two segments.
    pub fn holds_whole_elements(&self, size: usize) -> bool {
        self.segments.iter().all(|segment| segment.len.is_multiple_of(size))
    }

    /// Applies an atomic operation to the whole buffer. Each slice is as long as the buffer, or
    /// empty when the operation does not use it.
    pub fn apply(&self, arithmetic: Arithmetic, operand: &[u8], compare: &[u8], old: &mut [u8]) {
        let mut at = 0;
        for run in self.from(0) {
            let range = at..at + run.len;
            let operand = operand.get(range.clone()).unwrap_or_default();
            let compare = compare.get(range.clone()).unwrap_or_default();
            let old = old.get_mut(range).unwrap_or_default();
            // SAFETY: the promise of `new`; the slices are the engine's own memory.
            unsafe {
                weft_atomics::apply(
                    arithmetic.datatype,
                    arithmetic.op,
                    run.base,
                    run.len,
                    operand,
                    compare,
                    old,
                );
            }
            at += run.len;
        }
    }
}

/// Copies, without a call for the one or two words that most short messages are.
///
/// # Safety
/// `to` must be writable for the length of `from`, and apart from it.
#[inline(always)]
unsafe fn copy(from: &[u8], to: *mut u8) {
    // SAFETY: every write lies within `from.len()` bytes of `to`.
    unsafe {
        if let (..=16, Some(&first), Some(&last)) =
            (from.len(), from.first_chunk::<8>(), from.last_chunk::<8>())
        {
            to.cast::<[u8; 8]>().write(first);
            to.add(from.len() - 8).cast::<[u8; 8]>().write(last);
        } else if !from.is_empty() {
            ptr::copy_nonoverlapping(from.as_ptr(), to, from.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_cross_segments_and_writes_stop_at_the_end() {
        let mut memory = *b"..........";
        let base = memory.as_mut_ptr();
        let segments = [(0, 2), (3, 0), (4, 3), (8, 1)]
            .map(|(at, len)| Segment { base: base.wrapping_add(at), len });
        // SAFETY: `memory` outlives the buffer's last use.
        let buffer = unsafe { Buffer::new(&Buffers::new(&segments)) }.unwrap();
        buffer.slice(1, 100).write(0, b"abcdefgh");
        let mut read = Vec::new();
        buffer.slice(0, 4).append_to(&mut read);
        assert_eq!(read, b".abc");
        assert_eq!(&memory, b".a..bcd.e.");
    }
}
