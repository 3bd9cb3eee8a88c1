//! The payload that a link is writing or reading, where that is in device memory.
//!
//! Between calls the device may be copying. Whoever ends a payload, or closes the region that it
//! is in, first ends the flow, which waits for that.

use weft_api::{Error, Result, Segment};
use weft_hmem::{Reader, Writer, has_stages_to_spare};
use weft_transport::{SharedBytes, SharedLanding};

use super::buffer::store_run;
use super::{Buffer, RegionMemory, take};
use crate::device::{Device, DeviceId};
use crate::limits::INJECT;

/// How much is read at once without a reader.
const PIECE: usize = 256 << 10;

/// A payload on its way out.
#[derive(Default)]
pub struct Outflow(Option<Box<Draining>>);

#[derive(Default)]
struct Draining {
    reader: Option<Reader>,
    /// A piece that was read in one go, and its address on the device.
    piece: (Vec<u8>, usize),
    failure: Option<Error>,
}

impl Outflow {
    /// Some bytes from the start of `rest`.
    pub fn run<'a>(&'a mut self, rest: &'a Buffer) -> Result<&'a [u8]> {
        match rest.device_run(0) {
            Some((segment, id)) => self.staged(segment, id),
            None => Ok(rest.run(0)),
        }
    }

    /// The same for a region's memory.
    pub fn shared_run<'a>(&'a mut self, rest: &'a RegionMemory) -> Result<SharedBytes<'a>> {
        match rest.buffer().device_run(0) {
            Some((segment, id)) => self.staged(segment, id).map(SharedBytes::from),
            None => Ok(rest.first_run()),
        }
    }

    fn staged(&mut self, segment: Segment, id: DeviceId) -> Result<&[u8]> {
        let Draining { reader, piece, failure } = &mut **self.0.get_or_insert_default();
        if let Some(failure) = failure {
            return Err(failure.clone());
        }
        // SAFETY: the promise of `Buffer::new`, and a flow ends before its payload does.
        let bytes = unsafe { read(&id.get(), segment, reader, piece) };
        bytes.map_err(|error| failure.insert(error.during("reading device memory")).clone())
    }

    /// Why the payload cannot go on.
    pub fn failure(&self) -> Option<Error> {
        self.0.as_ref()?.failure.clone()
    }

    /// Lets go of the device's memory. What is still needed will be read again.
    #[inline]
    pub fn end(&mut self) {
        self.0 = None;
    }
}

/// # Safety
/// `rest` is readable on the device for as long as the reader lives.
unsafe fn read<'a>(
    device: &Device,
    rest: Segment,
    reader: &'a mut Option<Reader>,
    (piece, start): &'a mut (Vec<u8>, usize),
) -> Result<&'a [u8]> {
    let skipped = (rest.base as usize).wrapping_sub(*start);
    if skipped < piece.len() {
        return Ok(&piece[skipped..piece.len().min(skipped + rest.len)]);
    }
    reader.take_if(|reader| reader.placement() != device.placement);
    // SAFETY: the caller's promise that `rest` is readable while the reader lives.
    unsafe {
        if device.copy.is_none() && (reader.is_some() || rest.len > INJECT && has_stages_to_spare())
        {
            return reader.get_or_insert_with(|| Reader::new(device.placement)).bytes(rest);
        }
        piece.resize(rest.len.min(PIECE), 0);
        *start = rest.base as usize;
        device.read(rest.base, piece)?;
    }
    Ok(piece)
}

/// A payload on its way in.
#[derive(Default)]
pub struct Inflow(Option<Box<Filling>>);

#[derive(Default)]
struct Filling {
    writer: Option<(DeviceId, Writer)>,
    /// How much of the writer's room the transport was given to read into.
    lent: usize,
    failure: Option<Error>,
}

impl Filling {
    fn flush(&mut self) {
        self.lent = 0;
        if let Some(Err(error)) = self.writer.take().map(|(_, mut writer)| writer.finish()) {
            self.failure.get_or_insert(error);
        }
    }

    /// `None` where each piece is to be stored at once.
    fn writer(&mut self, id: DeviceId) -> Option<&mut Writer> {
        if self.writer.as_ref().is_none_or(|(current, _)| *current != id) {
            self.flush();
            let Device { placement, copy } = id.get();
            self.writer =
                (copy.is_none() && has_stages_to_spare()).then(|| (id, Writer::new(placement)));
        }
        self.writer.as_mut().map(|(_, writer)| writer)
    }
}

impl Inflow {
    /// Copies as much of `bytes` as fits at `offset`. With `last`, no more will follow.
    #[inline]
    pub fn write(&mut self, buffer: &Buffer, offset: usize, bytes: &[u8], last: bool) {
        if buffer.is_host() {
            buffer.write(offset, bytes);
        } else {
            self.stage(buffer, offset, bytes, last);
        }
    }

    /// The same for the start of a region's memory.
    #[inline]
    pub fn write_shared(&mut self, memory: &RegionMemory, bytes: &[u8], last: bool) {
        if memory.is_host() {
            memory.write(bytes);
        } else {
            self.stage(memory.buffer(), 0, bytes, last);
        }
    }

    #[cold]
    fn stage(&mut self, buffer: &Buffer, offset: usize, mut bytes: &[u8], last: bool) {
        let filling = self.0.get_or_insert_default();
        filling.lent = 0;
        for (run, device) in buffer.slice(offset, bytes.len()).runs(0) {
            let piece = take(&mut bytes, run.len);
            let alone = last && filling.writer.is_none();
            // SAFETY: the promise of `Buffer::new`, and a flow ends before its payload does.
            let outcome = unsafe {
                match device.filter(|_| !alone).and_then(|id| filling.writer(id)) {
                    Some(writer) => writer.write(run.base, piece),
                    None => store_run(run, device, piece),
                }
            };
            filling.failure = filling.failure.take().or(outcome.err());
        }
    }

    /// Where the bytes from `offset` on may be put, for [`landed`](Self::landed) to count.
    #[inline]
    pub fn landing<'a>(
        &'a mut self,
        buffer: &'a mut Buffer,
        offset: usize,
    ) -> Option<&'a mut [u8]> {
        self.0.iter_mut().for_each(|filling| filling.lent = 0);
        match buffer.device_run(offset) {
            Some((run, id)) => self.staging_room(run, id),
            None => buffer.run_mut(offset),
        }
    }

    /// The same for the start of a region's memory.
    #[inline]
    pub fn shared_landing(&mut self, memory: &RegionMemory) -> Option<SharedLanding<'_>> {
        self.0.iter_mut().for_each(|filling| filling.lent = 0);
        match memory.buffer().device_run(0) {
            Some((run, id)) => self.staging_room(run, id).map(SharedLanding::from),
            None => memory.first_room(),
        }
    }

    fn staging_room(&mut self, run: Segment, id: DeviceId) -> Option<&mut [u8]> {
        let filling = self.0.get_or_insert_default();
        filling.writer(id)?;
        let Filling { writer, lent, failure } = &mut **filling;
        // SAFETY: the promise of `Buffer::new`, and a flow ends before its payload does.
        let room = unsafe { writer.as_mut()?.1.room(run) };
        *lent = room.as_ref().map_or(0, |room| room.len());
        room.map_err(|error| _ = failure.get_or_insert(error)).ok()
    }

    /// That many bytes were put at the start of the last landing.
    #[inline]
    pub fn landed(&mut self, len: usize) {
        if let Some(Filling { writer: Some((_, writer)), lent: lent @ 1.., .. }) =
            self.0.as_deref_mut()
        {
            assert!(len <= std::mem::take(lent), "more has landed than was lent");
            // SAFETY: it is no more than the room that the writer last gave.
            unsafe { writer.advance(len) };
        }
    }

    /// Lets go of the device's memory, once all that has arrived is there.
    pub fn flush(&mut self) {
        self.0.iter_mut().for_each(|filling| filling.flush());
    }

    /// Ends the payload, and says whether all of it reached the device.
    #[inline]
    pub fn finish(&mut self) -> Result<()> {
        let Some(mut filling) = self.0.take() else { return Ok(()) };
        filling.flush();
        filling.failure.map_or(Ok(()), |error| Err(error.during("writing device memory")))
    }
}
