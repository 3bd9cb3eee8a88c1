//! The segment that an endpoint shows to all its peers.
//!
//! | Offset | Content | Writer |
//! |---|---|---|
//! | 0 | The doorbell | all |
//! | 3,072 | A heartbeat that changes with each poll | owner |
//! | 4,096 | The serial numbers of its valid grants of device memory | owner |
//! | 65,536 | The pool | owner |
//!
//! Peers map all of it writable, so nothing but the protocol holds them to this table.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use weft_api::Result;

use crate::doorbell::{self, Doorbell};
use crate::memory::Memory;
use crate::pool;
use crate::segment::{Segment, Window};

/// How many grants of device memory can be valid at once.
pub const SERIALS: usize = 1024;

const FRONT: usize = 4096;
const HEARTBEAT: usize = 3072;
/// The kernel maps up to 64 KiB around a page that is read. With this gap, a peer that uses only
/// the doorbell maps none of the pool.
const POOL: usize = 64 << 10;
const LEN: usize = POOL + pool::LEN;

const _: () = assert!(doorbell::FOOTPRINT <= HEARTBEAT && FRONT + 8 * SERIALS <= POOL);

pub struct EndpointSegment {
    pub doorbell: Doorbell<Window<FRONT>>,
    pub serials: Window<{ 8 * SERIALS }>,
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
        let doorbell = Doorbell(segment.window(0));
        Self { doorbell, serials: segment.window(FRONT), pool: segment.window(POOL) }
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
}
