//! Device memory as a stream of host bytes.
//!
//! A long transfer alternates between two pinned buffers, so that the device fills or drains one
//! while the network works on the other. No call waits for more than one buffer's copy.

use std::ops::Range;

use weft_api::{Result, Segment};

use crate::backend::{Direction, Placement};
use crate::pool::{BUFFER_LEN, StagingBuffer};
use crate::runtimes::backend;

/// Fills `to` from device memory.
///
/// # Safety
/// `from` is readable memory of that device, as long as `to`.
pub unsafe fn read(placement: Placement, from: *const u8, mut to: &mut [u8]) -> Result<()> {
    let (host, len) = (to.as_mut_ptr() as usize, to.len());
    let backend = backend(placement.kind)?;
    // SAFETY: the caller's.
    if len == 0 || unsafe { backend.copy_directly(host, from as usize, len, Direction::ToHost) } {
        return Ok(());
    }
    let mut reader = Reader::new(placement);
    while !to.is_empty() {
        let rest = Segment { base: from.wrapping_add(len - to.len()).cast_mut(), len: to.len() };
        // SAFETY: the caller's; the reader ends with this call.
        let bytes = unsafe { reader.bytes(rest) }?;
        to.split_off_mut(..bytes.len()).expect("no more than was asked").copy_from_slice(bytes);
    }
    Ok(())
}

/// Copies `from` to device memory, where it has landed when the call returns.
///
/// # Safety
/// `to` is writable memory of that device, as long as `from`.
pub unsafe fn write(placement: Placement, to: *mut u8, from: &[u8]) -> Result<()> {
    let (host, len) = (from.as_ptr() as usize, from.len());
    let backend = backend(placement.kind)?;
    // SAFETY: the caller's.
    if len == 0 || unsafe { backend.copy_directly(to as usize, host, len, Direction::ToDevice) } {
        return Ok(());
    }
    let mut writer = Writer::new(placement);
    // SAFETY: the caller's; the writer ends with this call.
    unsafe { writer.write(to, from) }?;
    writer.finish()
}

/// One of the two buffers, borrowed on first use, and the device addresses that it stands for.
#[derive(Default)]
struct Slot {
    stage: Option<StagingBuffer>,
    range: Range<usize>,
}

impl Slot {
    fn stage(&mut self, placement: Placement) -> Result<&mut StagingBuffer> {
        Ok(match &mut self.stage {
            Some(stage) => stage,
            empty => empty.insert(StagingBuffer::borrow(placement)?),
        })
    }
}

/// Reads ahead of one transfer out of a device. Dropping it ends all access to the device's memory.
pub struct Reader {
    placement: Placement,
    current: Slot,
    next: Slot,
}

impl Reader {
    /// A reader that has borrowed nothing yet.
    pub fn new(placement: Placement) -> Self {
        Self { placement, current: Slot::default(), next: Slot::default() }
    }

    /// The device that it reads.
    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// Some bytes from the start of `rest`, which is all that is left to read of a segment.
    ///
    /// # Safety
    /// `rest` is memory of the device that stays readable and unchanged while the reader lives.
    pub unsafe fn bytes(&mut self, rest: Segment) -> Result<&[u8]> {
        let (start, end) = (rest.base as usize, rest.base as usize + rest.len);
        if rest.len == 0 {
            return Ok(&[]);
        }
        if !self.current.range.contains(&start) {
            if self.next.range.contains(&start) {
                std::mem::swap(&mut self.current, &mut self.next);
            } else {
                // SAFETY: the caller's.
                unsafe { Self::load(&mut self.current, self.placement, start..end) }?;
            }
            if self.current.range.end < end {
                // SAFETY: the caller's.
                unsafe { Self::load(&mut self.next, self.placement, self.current.range.end..end) }?;
            }
        }
        let held = self.current.range.clone();
        let bytes = self.current.stage(self.placement)?.bytes()?;
        Ok(&bytes[start - held.start..held.end.min(end) - held.start])
    }

    unsafe fn load(slot: &mut Slot, placement: Placement, wanted: Range<usize>) -> Result<()> {
        let len = wanted.len().min(BUFFER_LEN);
        slot.range = 0..0;
        let stage = slot.stage(placement)?;
        // SAFETY: the range outlives the reader, and the staging buffer waits for its copy when dropped.
        unsafe { stage.copier.start(stage.address, wanted.start, len, Direction::ToHost) }?;
        slot.range = wanted.start..wanted.start + len;
        Ok(())
    }
}

/// Gathers one transfer into a device. Dropping it ends all access to the device's memory, and
/// loses what [`finish`](Self::finish) has not sent.
pub struct Writer {
    placement: Placement,
    filling: Slot,
    draining: Slot,
}

impl Writer {
    /// A writer that has borrowed nothing yet.
    pub fn new(placement: Placement) -> Self {
        Self { placement, filling: Slot::default(), draining: Slot::default() }
    }

    /// The device that it writes.
    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// Room for some bytes from the start of `rest`; [`advance`](Self::advance) says how many came.
    ///
    /// # Safety
    /// `rest` is memory of the device that stays writable while the writer lives.
    pub unsafe fn room(&mut self, rest: Segment) -> Result<&mut [u8]> {
        let start = rest.base as usize;
        if self.filling.range.end != start || self.filling.range.len() == BUFFER_LEN {
            self.send()?;
            self.filling.range = start..start;
        }
        let used = self.filling.range.len();
        let room = &mut self.filling.stage(self.placement)?.bytes()?[used..];
        let len = room.len().min(rest.len);
        Ok(&mut room[..len])
    }

    /// Takes the first `len` bytes of the last room.
    ///
    /// # Safety
    /// The room was at least that long.
    pub unsafe fn advance(&mut self, len: usize) {
        self.filling.range.end += len;
    }

    /// Takes bytes that belong at `to`.
    ///
    /// # Safety
    /// As for [`room`](Self::room).
    pub unsafe fn write(&mut self, mut to: *mut u8, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            // SAFETY: the caller's.
            let room = unsafe { self.room(Segment { base: to, len: bytes.len() }) }?;
            let len = room.len();
            room.copy_from_slice(&bytes[..len]);
            // SAFETY: the whole room.
            unsafe { self.advance(len) };
            (to, bytes) = (to.wrapping_add(len), &bytes[len..]);
        }
        Ok(())
    }

    /// Waits until every byte taken has landed.
    pub fn finish(&mut self) -> Result<()> {
        self.send()?;
        let mut stages = [&mut self.filling.stage, &mut self.draining.stage].into_iter().flatten();
        stages.try_for_each(|stage| stage.copier.wait())
    }

    fn send(&mut self) -> Result<()> {
        let range = std::mem::take(&mut self.filling.range);
        if !range.is_empty() {
            let stage = self.filling.stage(self.placement)?;
            // SAFETY: the range outlives the writer, and the staging buffer waits for its copy when dropped.
            unsafe {
                stage.copier.start(range.start, stage.address, range.len(), Direction::ToDevice)
            }?;
            std::mem::swap(&mut self.filling, &mut self.draining);
        }
        Ok(())
    }
}
