//! Lanes and pinned buffers, borrowed for one transfer. Making either takes as long as many
//! copies, so the process keeps all that it has made.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use weft_api::Result;

use crate::backend::{Direction, Lane, Placement};
use crate::lock;
use crate::runtimes::backend;

/// Long enough to hide the few microseconds that a copy takes to start, and short enough to stay
/// in the processor's cache.
pub const STAGE_LEN: usize = 512 << 10;

/// Idle things, by device. A process uses few devices.
struct Shelf<T>(Mutex<Vec<(Placement, Vec<T>)>>);

impl<T> Shelf<T> {
    fn take(&self, placement: Placement) -> Option<T> {
        lock(&self.0).iter_mut().find(|row| row.0 == placement)?.1.pop()
    }

    fn put(&self, placement: Placement, thing: T) {
        let mut rows = lock(&self.0);
        match rows.iter_mut().find(|row| row.0 == placement) {
            Some(row) => row.1.push(thing),
            None => rows.push((placement, vec![thing])),
        }
    }
}

static LANES: Shelf<Box<dyn Lane>> = Shelf(Mutex::new(Vec::new()));
static STAGES: Shelf<usize> = Shelf(Mutex::new(Vec::new()));

static STAGES_LENT: AtomicUsize = AtomicUsize::new(0);

/// Whether another transfer may keep pinned buffers between calls. Each that waits for a slow peer
/// holds two, so without a limit they would grow with the job.
pub fn has_stages_to_spare() -> bool {
    STAGES_LENT.load(Relaxed) * STAGE_LEN < 32 << 20
}

/// A borrowed lane. Dropping it waits for its copy.
pub struct Copier {
    placement: Placement,
    /// Empty only while being dropped.
    lane: Option<Box<dyn Lane>>,
    busy: bool,
}

impl Copier {
    pub fn borrow(placement: Placement) -> Result<Self> {
        let make = || backend(placement.kind)?.lane(placement.device);
        let lane = LANES.take(placement).map_or_else(make, Ok)?;
        Ok(Self { placement, lane: Some(lane), busy: false })
    }

    /// Starts a copy, after the one before.
    ///
    /// # Safety
    /// Both ranges stay valid until the copy has ended, and a host side is a [`Stage`].
    pub unsafe fn start(
        &mut self,
        to: usize,
        from: usize,
        len: usize,
        way: Direction,
    ) -> Result<()> {
        self.wait()?;
        if let Some(lane) = &mut self.lane {
            // SAFETY: the caller's.
            unsafe { lane.start(to, from, len, way) }?;
            self.busy = true;
        }
        Ok(())
    }

    /// Whether no copy is under way.
    pub fn poll(&mut self) -> Result<bool> {
        if let Some(lane) = self.lane.as_mut().filter(|_| self.busy) {
            let finished = lane.finished();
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
        if let Some(lane) = self.lane.take() {
            LANES.put(self.placement, lane);
        }
    }
}

/// A borrowed pinned buffer of [`STAGE_LEN`] bytes, and a lane between it and the device.
pub struct Stage {
    pub copier: Copier,
    pub address: usize,
}

impl Stage {
    pub fn borrow(placement: Placement) -> Result<Self> {
        let copier = Copier::borrow(placement)?;
        let address = match STAGES.take(placement) {
            Some(address) => address,
            None => {
                let base = backend(placement.kind)?.allocate_pinned(placement.device, STAGE_LEN)?;
                // SAFETY: the allocation is this long, and no one else has it.
                unsafe { base.write_bytes(0, STAGE_LEN) };
                base as usize
            }
        };
        STAGES_LENT.fetch_add(1, Relaxed);
        Ok(Self { copier, address })
    }

    /// The buffer, once the copy to or from it has ended.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        self.copier.wait()?;
        // SAFETY: the buffer is initialised and lent to this stage alone, whose lane is idle.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, STAGE_LEN) })
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        _ = self.copier.wait();
        STAGES_LENT.fetch_sub(1, Relaxed);
        STAGES.put(self.copier.placement, self.address);
    }
}
