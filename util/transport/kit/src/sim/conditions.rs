//! What a test sets, and what it can read back.

use std::time::Duration;

use fastrand::Rng;

/// How a [`World`](super::World) treats its links. The default is a network without faults.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The most bytes under way in one direction of a link.
    pub capacity: usize,
    /// The most bytes that one poll delivers on each link.
    pub pace: usize,
    /// The chance that a write or a delivery is cut short, at any byte.
    pub cuts: f32,
    /// The most that a call, its answer or a write takes to arrive. A break can go unnoticed for
    /// [`NOTICE`] times as long.
    pub latency: Duration,
    /// What each transport gives as its `eager_limit`.
    pub eager_limit: usize,
    /// How direct transfers end.
    pub direct: Direct,
    /// What kind of memory plane there is. It must not change once an endpoint is open.
    pub plane: Plane,
    /// The chance that the plane turns a sound access down: when asked, at its start, or later.
    pub mishaps: f32,
    /// Whether peers that call each other at once agree on the link that opens first.
    pub settles_crossings: bool,
    /// Whether bytes are unconfirmed until they arrive, and are lost if their sender goes first.
    pub confirms: bool,
}

/// See [`Conditions::latency`].
pub const NOTICE: u32 = 30;

impl Default for Conditions {
    fn default() -> Self {
        Self {
            capacity: 1 << 20,
            pace: usize::MAX,
            cuts: 0.0,
            latency: Duration::ZERO,
            eager_limit: 128 << 10,
            direct: Direct::Never,
            plane: Plane::Absent,
            mishaps: 0.0,
            settles_crossings: true,
            confirms: false,
        }
    }
}

impl Conditions {
    /// The most bytes for one write or delivery. Short pieces are likely, since they split heads.
    pub(super) fn piece(&self, rng: &mut Rng) -> usize {
        if rng.f32() >= self.cuts {
            return usize::MAX;
        }
        let most = [9, 200, self.capacity.max(1)][rng.usize(..3)];
        rng.usize(1..=most)
    }

    pub(super) fn delay(&self, rng: &mut Rng) -> Duration {
        self.latency.mul_f32(rng.f32())
    }
}

/// The kind of a memory plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plane {
    /// There is none.
    Absent,
    /// The copy is made within `start`, as on shm.
    Immediate,
    /// Accesses take their turns, and a failure cancels those behind it, as on a connected pair.
    Ordered,
    /// Each access goes at its own pace, as on EFA or on several rails.
    Unordered,
}

/// How the direct transfers of long messages end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direct {
    /// Nothing is exposed.
    Never,
    /// The payload is exposed, but the receiver's transport declines to fetch it.
    Declined,
    /// The copy is made within `fetch`, and reported by the next poll.
    Early,
    /// The copy is made piece by piece, over many polls.
    Late,
    /// The buffer is filled with rubbish over some polls, and then an error is reported.
    Failing,
    /// Each transfer goes one of those ways.
    Any,
}

/// What has happened in a world, so that a test can tell that it reached what it meant to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Bytes that links have taken.
    pub written: usize,
    /// Those of them that came through `write_shared`.
    pub written_shared: usize,
    /// Frames that came through `write_cell`.
    pub cells: usize,
    /// Bytes that were delivered through `landing`.
    pub landed: usize,
    /// Bytes that were delivered through `shared_landing`.
    pub landed_shared: usize,
    /// Slices of [watched](super::World::watch) memory that a transport was given.
    pub watched_slices: usize,
    /// Links that callees have accepted.
    pub accepted: usize,
    /// Calls that arrived while their callee was calling the caller.
    pub crossings: usize,
    /// Attempts to call that found nobody.
    pub setbacks: usize,
    /// Direct transfers that have succeeded.
    pub fetched: usize,
    /// Direct transfers that have failed.
    pub failed_fetches: usize,
    /// Regions that were registered.
    pub registered: usize,
    /// Transfers and offers that came with a registration.
    pub described: usize,
    /// Direct reads and writes that have succeeded.
    pub accessed: usize,
    /// Direct reads and writes that the plane has refused.
    pub failed_accesses: usize,
}
