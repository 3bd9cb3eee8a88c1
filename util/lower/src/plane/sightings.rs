//! When a peer's regions were last seen open.
//!
//! A device does not say whether a write that it refuses has landed in part. If the application
//! chooses keys, the key may lead to a new region by then. A write that was meant for that one must
//! be streamed, and one that has landed in the old one must not. So a write first sends a *head*,
//! which lands whole or not at all, unless its region has been seen open since it started. A refused
//! head has stored nothing. Any other refused write is older than the new region, and may fail.

use weft_transport::LinkId;

/// The most bytes in a head. They fit one packet of any RDMA network.
pub const HEAD: usize = 256;
/// As many as one write can name.
const REGIONS: usize = 4;

/// A link, and the device's key.
type Region = (LinkId, u64);

/// Time is counted in the transfers that have started.
#[derive(Default)]
pub struct Sightings {
    /// The latest first.
    seen: [Option<(Region, u64)>; REGIONS],
}

impl Sightings {
    /// An access that was posted at that time has succeeded.
    #[inline]
    pub fn note(&mut self, region: Region, posted_at: u64) {
        let known = self.seen.iter().position(|it| it.is_some_and(|it| it.0 == region));
        self.seen[..=known.unwrap_or(REGIONS - 1)].rotate_right(1);
        self.seen[0] = Some((region, posted_at));
    }

    /// Whether the region was open after that time.
    #[inline]
    pub fn has_seen(&self, region: Region, started_at: u64) -> bool {
        self.seen.iter().flatten().any(|&(other, at)| other == region && at > started_at)
    }
}
