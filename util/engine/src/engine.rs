//! All of the engine's state in one worker, as its lock and the service thread see it.

use std::hint::cold_path;
use std::time::{Duration, Instant};

use weft_api::Addressing;
use weft_domain::{AddressChange, Cursor, Endpoints, Intake, Resources, TableId, Upkeep};
use weft_inspect::Record;
use weft_runtime::service::Layer;

use crate::collective::Groups;
use crate::completion::{EndpointId, RxId};
use crate::endpoint::{EndpointSet, WorkerState};
use crate::trigger::TriggerQueue;

pub struct Engine {
    pub set: EndpointSet,
    pub triggers: TriggerQueue,
    pub groups: Groups,
}

impl Engine {
    pub fn new(worker: WorkerState) -> Self {
        let (triggers, groups) = Default::default();
        Self { set: EndpointSet::new(worker), triggers, groups }
    }

    /// Takes an endpoint out, with all the work that names it.
    pub fn remove_endpoint(&mut self, resources: &mut Resources, id: EndpointId) {
        let own = self.set[id].state.rx.all().filter(|binding| !binding.shared);
        let own: Vec<RxId> = own.map(|binding| binding.rx).collect();
        self.set.remove(resources, id);
        self.triggers.forget(|bindings| {
            bindings.endpoint == id || bindings.rx.is_some_and(|rx| own.contains(&rx))
        });
        self.groups.forget_endpoint(id);
    }
}

impl Endpoints for Engine {
    fn absorb(&mut self, Self { set, triggers, groups }: Self, resources: &mut Resources) {
        self.set.absorb(set, resources);
        self.triggers.absorb(triggers);
        self.groups.absorb(groups);
    }

    #[inline(always)]
    fn progress(&mut self, resources: &mut Resources) {
        self.set.poll_all(resources);
        if !self.triggers.is_empty() {
            cold_path();
            self.triggers.start_due(&mut self.set, resources);
        }
        if self.groups.is_active() {
            cold_path();
            self.groups.advance(&mut self.set, resources);
        }
    }

    fn upkeep(&mut self, resources: &mut Resources, now: Instant) -> Upkeep {
        let mut upkeep = self.set.upkeep(resources, now);
        upkeep.deadline = upkeep.deadline.into_iter().chain(self.triggers.next_attempt(now)).min();
        upkeep
    }

    fn arm(&mut self, resources: &mut Resources) -> bool {
        !self.triggers.is_due(resources) && !self.groups.has_news(resources) && self.set.arm()
    }

    fn take_in(&mut self, resources: &mut Resources) -> Intake {
        self.set.take_in(resources)
    }

    fn part(&mut self, resources: &mut Resources, layer: Layer, now: Instant) -> Option<Duration> {
        self.set.part_all(resources, layer, now)
    }

    fn ids(&self) -> Vec<EndpointId> {
        self.set.ids()
    }

    fn describe(
        &self,
        (resources, _): (&Resources, &dyn Addressing),
        from: (EndpointId, Cursor),
        records: &mut Vec<Record>,
    ) -> Option<Cursor> {
        self.set.describe(resources, from, records)
    }

    fn address_changed(
        &mut self,
        resources: &mut Resources,
        table: TableId,
        change: AddressChange,
    ) {
        self.set.address_changed(resources, table, change);
    }
}
