//! Copy streams and pinned buffers, borrowed for one transfer. Making either takes as long as many
//! copies, so the process keeps all that it has made.

use weft_api::Result;

use crate::backend::{CopyStream, Direction, Placement};
use crate::runtimes::backend;
use crate::shared::{FreeList, Pool};

/// Long enough to hide the few microseconds that a copy takes to start, and short enough to stay
/// in the processor's cache.
pub const BUFFER_LEN: usize = 512 << 10;

static STREAMS: Pool<Box<dyn CopyStream>> = Pool::new();
static BUFFERS: Pool<usize> = Pool::new();

/// Whether another transfer may keep pinned buffers between calls. Each that waits for a slow peer
/// holds two, so without a limit they would grow with the job.
pub fn has_stages_to_spare() -> bool {
    BUFFERS.lends_fewer_than((32 << 20) / BUFFER_LEN)
}

/// A borrowed stream. Dropping it waits for its copy.
pub struct Copier {
    placement: Placement,
    /// Empty only while being dropped.
    stream: Option<Box<dyn CopyStream>>,
    home: &'static FreeList<Box<dyn CopyStream>>,
    busy: bool,
}

impl Copier {
    pub fn borrow(placement: Placement) -> Result<Self> {
        let make = || backend(placement.kind)?.stream(placement.device);
        let (stream, home) = STREAMS.borrow(placement, make)?;
        Ok(Self { placement, stream: Some(stream), home, busy: false })
    }

    /// Starts a copy, after the one before.
    ///
    /// # Safety
    /// Both ranges stay valid until the copy has ended, and a host side is a [`StagingBuffer`].
    pub unsafe fn start(
        &mut self,
        to: usize,
        from: usize,
        len: usize,
        direction: Direction,
    ) -> Result<()> {
        self.wait()?;
        if let Some(stream) = &mut self.stream {
            // SAFETY: the caller's.
            unsafe { stream.start(to, from, len, direction) }?;
            self.busy = true;
        }
        Ok(())
    }

    /// Whether no copy is under way.
    pub fn poll(&mut self) -> Result<bool> {
        if let Some(stream) = self.stream.as_mut().filter(|_| self.busy) {
            let finished = stream.finished();
            self.busy = matches!(finished, Ok(false));
            return finished;
        }
        Ok(true)
    }

    pub fn wait(&mut self) -> Result<()> {
        while !self.poll()? {
            std::hint::spin_loop();
        }
        Ok(())
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        // Whoever cares about the outcome has asked already.
        _ = self.wait();
        if let Some(stream) = self.stream.take() {
            self.home.give_back(self.placement, stream);
        }
    }
}

/// A borrowed pinned buffer of [`BUFFER_LEN`] bytes, and a stream between it and the device.
pub struct StagingBuffer {
    pub copier: Copier,
    pub address: usize,
    home: &'static FreeList<usize>,
}

impl StagingBuffer {
    pub fn borrow(placement: Placement) -> Result<Self> {
        let copier = Copier::borrow(placement)?;
        let (address, home) = BUFFERS.borrow(placement, || -> Result<_> {
            let base = backend(placement.kind)?.allocate_pinned(placement.device, BUFFER_LEN)?;
            // SAFETY: the allocation is this long, and no one else has it.
            unsafe { base.write_bytes(0, BUFFER_LEN) };
            Ok(base as usize)
        })?;
        Ok(Self { copier, address, home })
    }

    /// The buffer, once the copy to or from it has ended.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        self.copier.wait()?;
        // SAFETY: the buffer is initialised and lent to `self` alone, whose stream is idle.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, BUFFER_LEN) })
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        _ = self.copier.wait();
        self.home.give_back(self.copier.placement, self.address);
    }
}
