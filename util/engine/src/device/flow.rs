//! The payload that a link is writing or reading, where that is in device memory.
//!
//! Between calls the device may be copying. Whoever ends a payload, or closes the region that it
//! is in, first ends the flow, which waits for that.

use weft_api::{Error, Result, Segment};
use weft_hmem::{Reader, Writer, has_stages_to_spare};

use super::{Device, DeviceId};
use crate::limits::INJECT;
use crate::memory::Buffer;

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
    /// Some bytes from the start of `rest`, or `None` after a failure.
    pub fn run<'a>(&'a mut self, rest: &'a Buffer) -> Option<&'a [u8]> {
        let Some((segment, id)) = rest.device_run(0) else { return Some(rest.run(0)) };
        let Draining { reader, piece, failure } = &mut **self.0.get_or_insert_default();
        if failure.is_some() {
            return None;
        }
        // SAFETY: the promise of `Buffer::new`, and a flow ends before its payload does.
        let bytes = unsafe { read(&id.get(), segment, reader, piece) };
        bytes.map_err(|error| *failure = Some(error.during("reading device memory"))).ok()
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
    /// Whether the transport was last given the writer's room to read into.
    lent: bool,
    failure: Option<Error>,
}

impl Filling {
    fn flush(&mut self) {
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

    #[cold]
    fn stage(&mut self, buffer: &Buffer, offset: usize, mut bytes: &[u8], last: bool) {
        let filling = self.0.get_or_insert_default();
        for (run, device) in buffer.slice(offset, bytes.len()).runs(0) {
            let piece = crate::inbound::take(&mut bytes, run.len);
            let alone = last && filling.writer.is_none();
            // SAFETY: the promise of `Buffer::new`, and a flow ends before its payload does.
            let outcome = unsafe {
                match device.filter(|_| !alone).and_then(|id| filling.writer(id)) {
                    Some(writer) => writer.write(run.base, piece),
                    None => crate::memory::store_run(run, device, piece),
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
        let Some((run, id)) = buffer.device_run(offset) else {
            self.0.iter_mut().for_each(|filling| filling.lent = false);
            return buffer.run_mut(offset);
        };
        let filling = self.0.get_or_insert_default();
        filling.writer(id)?;
        let Filling { writer, lent, failure } = &mut **filling;
        // SAFETY: the promise of `Buffer::new`, and a flow ends before its payload does.
        let room = unsafe { writer.as_mut()?.1.room(run) };
        *lent = room.is_ok();
        room.map_err(|error| _ = failure.get_or_insert(error)).ok()
    }

    #[inline]
    pub fn landed(&mut self, len: usize) {
        if let Some(Filling { writer: Some((_, writer)), lent: true, .. }) = self.0.as_deref_mut() {
            // SAFETY: a transport fills no more than the landing that it was given.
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
