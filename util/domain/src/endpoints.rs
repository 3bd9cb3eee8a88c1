//! A provider's part of a worker.

use std::time::{Duration, Instant};

use weft_api::Addressing;
use weft_inspect::Record;
use weft_runtime::service::Layer;

use crate::lock::Guard;
use crate::{AddressChange, Cursor, Id, Resources, TableId};

/// The state of all of a worker's endpoints, and how to drive it.
///
/// These run under the worker's lock, so they must not drop the last handle of one of the
/// domain's objects: keep handles in the endpoint's own handle, and ids here.
pub trait Endpoints: Send + Sized + 'static {
    /// Takes over the endpoints of another worker, whose resources are now among these.
    fn absorb(&mut self, other: Self, resources: &mut Resources);

    /// Moves operations forward. This is the polling path.
    fn progress(&mut self, resources: &mut Resources);

    /// Does what cannot wait for the application, leaving its receive buffers alone.
    fn upkeep(&mut self, _resources: &mut Resources, _now: Instant) -> Upkeep {
        Upkeep::default()
    }

    /// Prepares to sleep on the watched descriptors. Returns false if there is work already.
    fn arm(&mut self, resources: &mut Resources) -> bool;

    /// Makes room for senders without touching the application's buffers, and prepares to sleep.
    fn take_in(&mut self, _resources: &mut Resources) -> Intake {
        Intake::Unneeded
    }

    /// As [`Task::part`](weft_runtime::service::Task::part).
    fn part(
        &mut self,
        _resources: &mut Resources,
        _layer: Layer,
        _now: Instant,
    ) -> Option<Duration> {
        None
    }

    /// Whether no output is held, of endpoints that promise no delivery.
    fn drained(&self) -> bool {
        true
    }

    /// Its endpoints, for [`describe`](Self::describe).
    fn ids(&self) -> Vec<Id> {
        Vec::new()
    }

    /// Describes an endpoint from a cursor on, in well under a millisecond, and says where to go on.
    /// It may have closed. The first call starts with its [`Record::Endpoint`].
    fn describe(
        &self,
        _with: (&Resources, &dyn Addressing),
        _from: (Id, Cursor),
        _records: &mut Vec<Record>,
    ) -> Option<Cursor> {
        None
    }

    /// An address vector has lost an entry, or [gained one](Resources::entry_of).
    fn address_changed(
        &mut self,
        _resources: &mut Resources,
        _table: TableId,
        _change: AddressChange,
    ) {
    }
}

/// What [`Endpoints::upkeep`] found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Upkeep {
    /// When the next upkeep is due.
    pub deadline: Option<Instant>,
    /// Output still waits for room.
    pub blocked: bool,
    /// Some output was sent.
    pub moved: bool,
    /// An operation without a completion waits for the peer, so progress is needed even though the
    /// application asked to drive it itself.
    pub needs_progress: bool,
    /// Peers may access memory here, and need this side's processor for that.
    pub is_target: bool,
}

impl Upkeep {
    /// Adds what another endpoint's upkeep found.
    pub fn merge(&mut self, other: Self) {
        self.deadline = self.deadline.into_iter().chain(other.deadline).min();
        self.blocked |= other.blocked;
        self.moved |= other.moved;
        self.needs_progress |= other.needs_progress;
        self.is_target |= other.is_target;
    }
}

/// How [`Endpoints::take_in`] has left things.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Intake {
    /// No sender waits for these endpoints.
    #[default]
    Unneeded,
    /// The watched descriptors become readable when there is more.
    Armed,
    /// There is more already.
    Unfinished,
}

/// Everything under a worker's lock.
pub struct State<E> {
    /// The provider's part.
    pub endpoints: E,
    /// The shared part.
    pub resources: Resources,
}

impl<E: Endpoints> Guard<'_, State<E>> {
    /// Drives the endpoints on the application's behalf.
    #[inline(always)]
    pub fn poll(&mut self) {
        self.count_poll();
        let State { endpoints, resources } = &mut **self;
        endpoints.progress(resources);
    }
}
