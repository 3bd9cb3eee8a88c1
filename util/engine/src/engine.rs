//! All the endpoints of one domain, and the loop that drives them.

use std::hint::cold_path;
use std::time::Instant;

use slab::Slab;
use weft_api::{Errno, Result};
use weft_domain::{AddressChange, Endpoints, Resources, TableId, Upkeep};

use crate::agenda::Agenda;
use crate::collective::Groups;
use crate::inbox::InboxId;
use crate::parking::Parking;
use crate::port::{Common, Port, PortId};
use crate::report::{Owner, Reporter};

/// In a [`View`], no endpoint.
pub const NO_PORT: PortId = PortId::MAX;

/// What posting through an endpoint or context needs to know. It is fixed when that is enabled.
#[derive(Clone, Copy)]
pub struct View {
    /// The endpoint that transmits.
    pub port: PortId,
    pub inbox: Option<InboxId>,
    pub send: Reporter,
    pub read: Reporter,
    pub write: Reporter,
    pub owner: Owner,
    /// Whether untagged and tagged receives honour the source that they name.
    pub directed: [bool; 2],
    /// The peer's receive context, where the address does not choose it.
    pub context: Option<u8>,
}

#[derive(Default)]
pub struct Engine {
    pub ports: Slab<Port>,
    pub common: Common,
    /// The enabled ports that are not parked.
    pub polled: Vec<PortId>,
    pub parking: Parking,
    pub agenda: Agenda,
    pub groups: Groups,
}

impl Engine {
    pub fn enable_port(&mut self, resources: &mut Resources, id: PortId) -> Result<()> {
        let Port { transport, station } = &mut self.ports[id];
        resources.watch(transport.descriptor())?;
        if let Some(rare) = transport.upkeep_descriptor() {
            resources
                .watch_for_upkeep(rare)
                .inspect_err(|_| resources.unwatch(transport.descriptor()))?;
        }
        station.enabled = true;
        station.eager_limit =
            transport.eager_limit().clamp(crate::limits::INJECT, crate::limits::BYTE_WINDOW / 2);
        self.polled.push(id);
        Ok(())
    }

    /// Takes an endpoint out. Its own operations vanish without a report; receives of a shared
    /// context that it was filling are cancelled.
    pub fn remove_port(&mut self, resources: &mut Resources, id: PortId) {
        self.unpark(resources, id);
        self.polled.retain(|&polled| polled != id);
        let Port { transport, mut station } = self.ports.remove(id);
        resources.unwatch(transport.descriptor());
        transport.upkeep_descriptor().inspect(|&rare| resources.unwatch(rare));
        // First, since a direct transfer may be writing to a buffer until then.
        drop(transport);

        let mut scope =
            crate::port::Scope { station: &mut station, common: &mut self.common, resources };
        if scope.station.receivers.iter().any(|receiver| receiver.shared) {
            let cause =
                Errno::ECANCELED.because("the endpoint that was receiving the message has closed");
            for link in scope.station.links.ids().collect::<Vec<_>>() {
                scope.fail_payload(link, &cause);
                scope.fail_deliveries(link, &cause);
            }
        }
        for receiver in station.all_receivers() {
            if receiver.shared {
                self.common.inboxes[receiver.inbox].forget_port(id);
            } else {
                self.agenda.forget(|view| view.inbox == Some(receiver.inbox));
                self.common.inboxes.remove(receiver.inbox);
            }
        }
        self.agenda.forget(|view| view.port == id);
        self.common.regions.orphan(id);
        self.groups.forget_port(id);
    }

    #[inline(always)]
    pub fn poll_ports(&mut self, resources: &mut Resources) {
        if let [only] = self.polled[..]
            && self.parking.is_empty()
        {
            return self.poll_port(resources, only);
        }
        cold_path();
        self.poll_many(resources);
    }

    #[inline(always)]
    pub fn poll_port(&mut self, resources: &mut Resources, id: PortId) {
        let (mut scope, transport) = self.ports[id].split(&mut self.common, resources);
        transport.progress(&mut scope);
        if scope.station.has_output() {
            cold_path();
            scope.write_out_and_collect(transport);
        }
    }

    /// Waits until no copy to or from a device is under way, so that a region can close.
    pub fn release_device_memory(&mut self) {
        for (_, Port { station, .. }) in &mut self.ports {
            for id in station.links.ids().collect::<Vec<_>>() {
                station.links[id].inflow.flush();
                station.links[id].outflow.end();
            }
        }
    }

    /// Writes what a call of the application has left on an endpoint's links.
    pub fn settle(&mut self, resources: &mut Resources, id: PortId) {
        let (mut scope, transport) = self.ports[id].split(&mut self.common, resources);
        if scope.station.has_output() {
            scope.write_out(transport);
            if std::mem::take(&mut scope.station.just_fetched) {
                // It ends in a later call of the transport.
                scope.resources.output_held();
            }
            self.unpark(resources, id);
        }
    }

    #[inline]
    pub fn output_held(&mut self, resources: &mut Resources, id: PortId) {
        resources.output_held();
        if !self.parking.is_empty() {
            self.unpark(resources, id);
        }
    }
}

impl Endpoints for Engine {
    #[inline(always)]
    fn progress(&mut self, resources: &mut Resources) {
        self.poll_ports(resources);
        if !self.agenda.is_empty() {
            cold_path();
            self.start_due_work(resources);
        }
        if self.groups.is_active() {
            cold_path();
            self.advance_collectives(resources);
        }
    }

    fn upkeep(&mut self, resources: &mut Resources, now: Instant) -> Upkeep {
        let mut upkeep = Upkeep::default();
        for (_, port) in self.ports.iter_mut().filter(|(_, port)| port.station.enabled) {
            let (mut scope, transport) = port.split(&mut self.common, resources);
            transport.upkeep(now, &mut scope);
            upkeep.moved |= scope.station.has_output() && scope.write_out(transport);
            let station = &scope.station;
            upkeep.blocked |=
                transport.flush() || station.has_output() || station.unsent_injects > 0;
            upkeep.deadline = upkeep.deadline.into_iter().chain(transport.deadline()).min();
            upkeep.needs_progress |= station.has_stranded_inject(transport);
        }
        upkeep.deadline = upkeep.deadline.into_iter().chain(self.agenda.next_attempt(now)).min();
        upkeep
    }

    fn arm(&mut self, resources: &mut Resources) -> bool {
        self.parking.look_next_time();
        let ports = &mut self.ports;
        !self.agenda.is_due(resources)
            && !self.groups.has_news(resources)
            && self
                .polled
                .iter()
                .all(|&id| ports[id].station.errands.is_empty() && ports[id].transport.arm())
    }

    fn drained(&self) -> bool {
        self.ports.iter().all(|(_, port)| port.drained())
    }

    fn address_changed(
        &mut self,
        resources: &mut Resources,
        table: TableId,
        change: AddressChange,
    ) {
        for (_, port) in self.ports.iter_mut().filter(|(_, port)| port.station.table == Some(table))
        {
            port.split(&mut self.common, resources).0.address_changed(change);
        }
    }
}
