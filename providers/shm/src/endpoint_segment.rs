//! The segment that an endpoint shows to all its peers.
//!
//! | Offset | Content | Writer |
//! |---|---|---|
//! | 0 | The doorbell | all |
//! | 2,560 | The marks of the links that copy from or into regions | all |
//! | 3,072 | A heartbeat that changes with each poll | owner |
//! | 4,096 | The serial numbers of its valid grants of device memory | owner |
//! | 12,288 | Those of the device allocations that it has exported, and not seen freed | owner |
//! | 65,536 | The pool | owner |
//!
//! Peers map all of it writable, so nothing but the protocol holds them to this table.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use weft_api::Result;

use crate::doorbell::{self, Doorbell};
use crate::memory::{LINE, Memory};
use crate::pool;
use crate::regions::visitors::Marks;
use crate::segment::{Segment, Window};

/// How many grants of device memory can be valid at once.
pub const SERIALS: usize = 1024;

/// How many exported allocations it lists at once.
pub const EXPORTS: usize = 512;

const FRONT: usize = 4096;
const EXPORTED: usize = FRONT + 8 * SERIALS;
const MARKS: usize = 2560;
const HEARTBEAT: usize = 3072;
/// The kernel maps up to 64 KiB around a page that is read. With this gap, a peer that uses only
/// the doorbell maps none of the pool.
const POOL: usize = 64 << 10;
const LEN: usize = POOL + pool::LEN;

/// Longer than the gap between two polls, and short beside the copy that it may save.
const HEARTBEAT_WAIT: Duration = Duration::from_micros(5);

const _: () = assert!(doorbell::FOOTPRINT <= MARKS && EXPORTED + 8 * EXPORTS <= POOL);

#[derive(Clone)]
pub struct EndpointSegment {
    pub doorbell: Doorbell<Window<FRONT>>,
    pub marks: Marks<Window<LINE>>,
    pub serials: Window<{ 8 * SERIALS }>,
    pub exports: Window<{ 8 * EXPORTS }>,
    pub pool: Window<{ pool::LEN }>,
}

impl EndpointSegment {
    pub fn create() -> Result<(Self, OwnedFd)> {
        Segment::create(LEN).map(|(segment, file)| (Self::within(&segment), file))
    }

    pub fn map_peer(file: BorrowedFd<'_>) -> Result<Self> {
        Segment::map_peer(file, LEN).map(|segment| Self::within(&segment))
    }

    fn within(segment: &Arc<Segment>) -> Self {
        let (doorbell, marks) = (Doorbell(segment.window(0)), Marks(segment.window(MARKS)));
        let (serials, exports) = (segment.window(FRONT), segment.window(EXPORTED));
        Self { doorbell, marks, serials, exports, pool: segment.window(POOL) }
    }

    /// Shows that the owner is in the library.
    #[inline(always)]
    pub fn beat(&self) {
        self.doorbell.0.store(HEARTBEAT, self.heartbeat().wrapping_add(1), Relaxed);
    }

    #[inline(always)]
    pub fn heartbeat(&self) -> u64 {
        self.doorbell.0.load(HEARTBEAT, Relaxed)
    }

    /// Whether a peer's heartbeat changes so many times within a short wait.
    pub fn is_seen_to_beat(&self, mut times: usize, own: &Self) -> bool {
        let (mut last, start) = (self.heartbeat(), Instant::now());
        while times > 0 && start.elapsed() < HEARTBEAT_WAIT {
            // The peer may be asking the same of us.
            own.beat();
            std::hint::spin_loop();
            let heartbeat = self.heartbeat();
            times -= usize::from(std::mem::replace(&mut last, heartbeat) != heartbeat);
        }
        times == 0
    }
}
