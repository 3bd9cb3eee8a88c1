//! The segment that an endpoint shows to all its peers.
//!
//! | Offset | Content | Writer |
//! |---|---|---|
//! | 0 | The doorbell | all |
//! | 3,072 | A pulse that changes with each poll | owner |
//! | 65,536 | The pool | owner |

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use weft_api::Result;

use crate::doorbell::{self, Doorbell};
use crate::memory::Memory;
use crate::pool;
use crate::segment::{Segment, Window};

const FRONT: usize = 4096;
const PULSE: usize = 3072;
/// The kernel maps up to 64 KiB around a page that is read; peers that only ring get no pool.
const POOL: usize = 64 << 10;
const LEN: usize = POOL + pool::LEN;

const _: () = assert!(doorbell::FOOTPRINT <= PULSE);

pub struct Home {
    pub doorbell: Doorbell<Window<FRONT>>,
    pub pool: Window<{ pool::LEN }>,
}

impl Home {
    pub fn create() -> Result<(Self, OwnedFd)> {
        Segment::create(LEN).map(|(segment, file)| (Self::within(&segment), file))
    }

    pub fn adopt(file: BorrowedFd<'_>) -> Result<Self> {
        Segment::adopt(file, LEN).map(|segment| Self::within(&segment))
    }

    fn within(segment: &Arc<Segment>) -> Self {
        Self { doorbell: Doorbell(segment.window(0)), pool: segment.window(POOL) }
    }

    /// Shows that the owner is in the library.
    #[inline(always)]
    pub fn beat(&self) {
        self.doorbell.0.store(PULSE, self.pulse().wrapping_add(1), Relaxed);
    }

    #[inline(always)]
    pub fn pulse(&self) -> u64 {
        self.doorbell.0.load(PULSE, Relaxed)
    }
}
