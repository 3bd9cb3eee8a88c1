//! The application's memory. Making a [`Buffer`] is the one promise; using it is then safe.
//!
//! `run`, `run_mut`, `write` and `append_to` are for host memory. `load` and `store` also reach
//! devices, and can fail.

use std::ops::Range;
use std::{ptr, slice};

use weft_api::{Buffers, Descriptor, Errno, Placement, Result, Segment};
use weft_transport::{SharedBytes, copy_bytes};

use super::registrations::RegistrationId;
use super::take;
use crate::device::{Copier, DeviceId, Devices};
use crate::limits::SEGMENTS;

/// One range of host memory.
#[derive(Clone, Copy)]
pub struct Run(Segment);

impl Run {
    pub const EMPTY: Self = Self(Segment { base: ptr::null_mut(), len: 0 });

    /// # Safety
    /// As for [`Buffer::new`].
    #[inline(always)]
    pub unsafe fn new(segment: Segment) -> Self {
        Self(segment)
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    #[inline(always)]
    pub fn segment(self) -> Segment {
        self.0
    }

    #[inline(always)]
    pub fn address(self) -> usize {
        self.0.base as usize
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        if self.0.len == 0 {
            &[]
        } else {
            // SAFETY: the promise of `new`; only an empty run may be null.
            unsafe { slice::from_raw_parts(self.0.base, self.0.len) }
        }
    }

    /// Copies bytes that fit to its start.
    #[inline(always)]
    pub fn fill(self, bytes: &[u8]) {
        assert!(bytes.len() <= self.0.len);
        // SAFETY: the promise of `new`.
        unsafe { copy_bytes(bytes.into(), self.0.base) }
    }
}

impl From<Run> for Buffer {
    fn from(run: Run) -> Self {
        // SAFETY: the same promise made the run.
        unsafe { Self::single(run.0) }
    }
}

/// Up to [`SEGMENTS`] ranges, seen as one. Accesses past its end are clipped.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    /// Unused ones are empty.
    segments: [Segment; SEGMENTS],
    len: usize,
    /// The one device that any of them are on.
    device: Option<DeviceId>,
    /// A bit for each that is.
    on_device: u8,
    /// What the application's descriptors name, in any order.
    registrations: [Option<RegistrationId>; SEGMENTS],
}

impl Buffer {
    /// # Safety
    /// For as long as the buffer or any slice of it is used, the memory must be valid for those
    /// uses, and free of accesses that would race with them.
    #[inline(always)]
    pub unsafe fn new(buffers: &Buffers<'_>, devices: Option<&Devices>) -> Result<Self> {
        match (buffers.segments, devices) {
            // SAFETY: the caller's promise.
            (&[only], None) => Ok(unsafe { Self::single(only) }),
            _ => Self::gather(buffers, devices),
        }
    }

    /// # Safety
    /// As for [`new`](Self::new), and it is host memory.
    #[inline(always)]
    pub unsafe fn single(segment: Segment) -> Self {
        let mut segments = [Segment::default(); SEGMENTS];
        segments[0] = segment;
        Self { segments, len: segment.len, ..Self::default() }
    }

    /// Notes the registrations that these descriptors name.
    pub fn described_by(mut self, descriptors: &[Descriptor]) -> Self {
        for (registration, &descriptor) in self.registrations.iter_mut().zip(descriptors) {
            *registration = RegistrationId::of(descriptor);
        }
        self
    }

    pub(super) fn registrations(&self) -> impl Iterator<Item = RegistrationId> {
        self.registrations.iter().flatten().copied()
    }

    #[inline(always)]
    pub fn is_registered(&self) -> bool {
        self.registrations != [None; SEGMENTS]
    }

    /// One of that length that drops what is written to it. It cannot be read.
    pub fn nowhere(len: usize) -> Self {
        Self { len, ..Self::default() }
    }

    fn gather(buffers: &Buffers<'_>, devices: Option<&Devices>) -> Result<Self> {
        let count = buffers.segments.len();
        let mut buffer = Self { len: buffers.total(), ..Self::default() };
        let room = buffer.segments.get_mut(..count);
        room.ok_or_else(|| {
            Errno::EINVAL.because(format!("{count} segments are more than the limit of {SEGMENTS}"))
        })?
        .copy_from_slice(buffers.segments);
        let Some(devices) = devices else { return Ok(buffer) };
        for (place, &segment) in buffers.segments.iter().enumerate() {
            let descriptor = buffers.descriptors.get(place).copied().unwrap_or_default();
            let Some(device) = devices.find(segment, descriptor)? else { continue };
            if *buffer.device.get_or_insert(device) != device {
                return Err(Errno::EINVAL.because("the segments of a buffer are on two devices"));
            }
            buffer.on_device |= 1 << place;
        }
        Ok(buffer)
    }

    #[inline(always)]
    pub fn is_host(&self) -> bool {
        self.on_device == 0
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

    /// `len` bytes at `offset`, if they lie in its first range and that is host memory.
    #[inline(always)]
    pub(super) fn host_part(&self, offset: usize, len: usize) -> Option<Segment> {
        let first = self.segments[0];
        (self.is_host() && offset.checked_add(len)? <= first.len)
            .then(|| Segment { base: first.base.wrapping_add(offset), len })
    }

    /// All of it, if that is one range of host memory.
    #[inline(always)]
    pub fn as_run(&self) -> Option<Run> {
        self.host_part(0, self.len).map(Run)
    }

    /// The whole buffer, if it is one range that a transport may reach by itself.
    pub fn contiguous(&self, peer_to_peer: bool) -> Option<(Segment, Placement)> {
        self.reachable(0, peer_to_peer).filter(|(segment, _)| segment.len == self.len)
    }

    /// The range that starts at `offset`, if a transport may reach it by itself.
    pub fn reachable(&self, offset: usize, peer_to_peer: bool) -> Option<(Segment, Placement)> {
        let (segment, device) = self.runs(offset).next()?;
        match device.map(DeviceId::get) {
            None => Some((segment, Placement::HOST)),
            Some(device)
                if peer_to_peer && !matches!(device.copy, Some(Copier::Application(_))) =>
            {
                Some((segment, device.placement))
            }
            Some(_) => None,
        }
    }

    /// Whether it starts in device memory that only the adapter copies.
    pub fn is_copied_by_adapter(&self) -> bool {
        self.device_run(0).is_some_and(|(_, id)| matches!(id.get().copy, Some(Copier::Adapter(_))))
    }

    /// The addresses of its ranges.
    pub fn addresses(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let ranges = self.segments.map(|it| it.base.addr()..it.base.addr().saturating_add(it.len));
        ranges.into_iter().filter(|range| !range.is_empty())
    }

    /// The ranges from `offset` on, none of them empty, and the device of each.
    #[inline]
    pub(super) fn runs(
        &self,
        mut offset: usize,
    ) -> impl Iterator<Item = (Segment, Option<DeviceId>)> {
        self.segments.iter().enumerate().filter_map(move |(place, segment)| {
            let skipped = offset.min(segment.len);
            offset -= skipped;
            let rest =
                Segment { base: segment.base.wrapping_add(skipped), len: segment.len - skipped };
            (rest.len > 0).then(|| (rest, self.device.filter(|_| self.on_device >> place & 1 == 1)))
        })
    }

    /// The same, of host memory.
    #[inline]
    pub(super) fn host_runs(&self, offset: usize) -> impl Iterator<Item = Segment> {
        self.runs(offset).map(|(run, device)| {
            debug_assert!(device.is_none(), "the processor cannot reach device memory");
            run
        })
    }

    /// The run that starts at `offset`, if it is on a device.
    #[inline]
    pub(super) fn device_run(&self, offset: usize) -> Option<(Segment, DeviceId)> {
        let (run, device) = self.device.and_then(|_| self.runs(offset).next())?;
        Some((run, device?))
    }

    /// At most `len` bytes from `offset` on.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        let Self { device, registrations, .. } = *self;
        let mut slice = Self { device, registrations, ..Self::default() };
        let first = self.segments[0];
        if offset.saturating_add(len) <= first.len {
            slice.segments[0] = Segment { base: first.base.wrapping_add(offset), len };
            (slice.len, slice.on_device) = (len, self.on_device & 1);
            return slice;
        }
        for (place, (from, device)) in self.runs(offset).enumerate() {
            slice.segments[place] = Segment { base: from.base, len: from.len.min(len - slice.len) };
            slice.len += slice.segments[place].len;
            slice.on_device |= u8::from(device.is_some()) << place;
        }
        slice
    }

    /// The run of bytes that starts at `offset`; empty at the end.
    #[inline]
    pub fn run(&self, offset: usize) -> &[u8] {
        // SAFETY: the promise of `new`.
        self.host_runs(offset)
            .next()
            .map_or(&[], |run| unsafe { slice::from_raw_parts(run.base, run.len) })
    }

    /// The same, to write to.
    pub fn run_mut(&mut self, offset: usize) -> Option<&mut [u8]> {
        // SAFETY: the promise of `new`.
        self.host_runs(offset)
            .next()
            .map(|run| unsafe { slice::from_raw_parts_mut(run.base, run.len) })
    }

    /// Copies as much of `bytes` as fits at `offset`.
    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        debug_assert!(self.is_host());
        let first = self.segments[0];
        if offset + bytes.len() <= first.len {
            // SAFETY: the range lies in the first segment.
            unsafe { copy_bytes(bytes.into(), first.base.wrapping_add(offset)) }
        } else {
            self.scatter(offset, bytes);
        }
    }

    fn scatter(&self, offset: usize, mut bytes: &[u8]) {
        for run in self.host_runs(offset) {
            let piece;
            (piece, bytes) = bytes.split_at(run.len.min(bytes.len()));
            // SAFETY: the piece is no longer than the run.
            unsafe { copy_bytes(piece.into(), run.base) }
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

    /// Like [`write`](Self::write), for memory of any kind.
    #[inline]
    pub fn store(&self, offset: usize, mut bytes: &[u8]) -> Result<()> {
        if self.is_host() {
            self.write(offset, bytes);
            return Ok(());
        }
        self.slice(offset, bytes.len()).runs(0).try_for_each(|(run, device)| {
            // SAFETY: the promise of `new`.
            unsafe { store_run(run, device, take(&mut bytes, run.len)) }
        })
    }

    /// Like [`append_to`](Self::append_to), for memory of any kind.
    #[inline]
    pub fn load(&self, bytes: &mut Vec<u8>) -> Result<()> {
        for (run, device) in self.runs(0) {
            let start = bytes.len();
            // SAFETY: the promise of `new`.
            unsafe {
                if let Some(device) = device {
                    bytes.resize(start + run.len, 0);
                    device.get().read(run.base, &mut bytes[start..])?;
                } else {
                    SharedBytes::new(run.base, run.len).append_to(bytes);
                }
            }
        }
        Ok(())
    }

    /// Gives `act` a copy in host memory, which it must not keep.
    #[cold]
    pub fn through_host<T>(&self, act: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let mut bytes = Vec::with_capacity(self.len);
        self.load(&mut bytes)?;
        // SAFETY: the bytes outlive the call.
        act(&unsafe { Self::single(bytes.as_mut_slice().into()) })
    }
}

/// # Safety
/// `run` is writable memory of that device or of the host, and as long as `bytes`.
pub(super) unsafe fn store_run(run: Segment, device: Option<DeviceId>, bytes: &[u8]) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match device {
            Some(device) => device.get().write(run.base, bytes)?,
            None => copy_bytes(bytes.into(), run.base),
        }
    }
    Ok(())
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
        let buffer = unsafe { Buffer::new(&Buffers::new(&segments), None) }.unwrap();
        buffer.slice(1, 100).write(0, b"abcdefgh");
        let mut read = Vec::new();
        buffer.slice(0, 4).append_to(&mut read);
        assert_eq!(read, b".abc");
        assert_eq!(&memory, b".a..bcd.e.");
    }
}
