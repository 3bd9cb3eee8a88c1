//! All the endpoints of one worker, and the loop that drives them.

use std::hint::cold_path;
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use weft_api::{PeerId, Result};
use weft_domain::{AddressChange, Cursor, IdMap, Intake, Resources, TableId, Upkeep};
use weft_inspect::Record;
use weft_runtime::service::Layer;
use weft_transport::Transport;

use super::absence::{self, AbsentSink};
use super::description::{Chronicler, Description};
use super::descriptors;
use super::parking::Parking;
use super::{
    Endpoint, EndpointMut, EndpointState, Occasion, Polled, WorkerState, lifecycle, outbound,
    parting,
};
use crate::completion::{EndpointId, RxBindings};
use crate::link::Orders;
use crate::message::UnexpectedBudget;
use crate::wire::Frame;

/// So many endpoints whose polls are cheap cost less to poll than to park.
const CHEAP_ENDPOINTS: usize = 4;
/// An endpoint is not parked with a timer that is nearer than this.
const SETTLED: Duration = Duration::from_millis(100);

pub struct EndpointSet {
    endpoints: IdMap<Endpoint>,
    /// The enabled ones that are not parked.
    polled: Vec<EndpointId>,
    parking: Parking,
    chronicler: Chronicler,
    pub worker: WorkerState,
}

impl EndpointSet {
    pub fn new(worker: WorkerState) -> Self {
        let (endpoints, polled, parking, chronicler) = Default::default();
        Self { endpoints, polled, parking, chronicler, worker }
    }

    /// Takes over the endpoints of another worker.
    pub fn absorb(&mut self, mut other: Self, resources: &mut Resources) {
        let ids: Vec<EndpointId> = other.endpoints.iter().map(|(id, _)| id).collect();
        ids.into_iter().for_each(|id| other.unpark(resources, id));
        self.parking.absorb(other.parking, resources);
        self.endpoints.absorb(other.endpoints);
        self.polled.extend(other.polled);
        self.worker.rx_contexts.absorb(other.worker.rx_contexts);
        self.worker.regions.absorb(other.worker.regions);
    }

    /// Adds an endpoint. `incarnation` tells it from earlier ones at its address.
    pub fn open(
        &mut self,
        (id, transport): (EndpointId, Polled),
        rx: RxBindings,
        terms: (Layer, Orders, UnexpectedBudget),
        incarnation: u64,
    ) -> EndpointId {
        let state = EndpointState::new(id, rx, terms, incarnation);
        self.endpoints.insert(id, Endpoint { transport, shares_sets: false, state })
    }

    /// Whether peers may access regions through any of its endpoints.
    pub fn has_target(&self) -> bool {
        self.endpoints.iter().any(|(_, endpoint)| endpoint.state.rx.is_target())
    }

    pub fn enable(&mut self, resources: &mut Resources, id: EndpointId) -> Result<()> {
        let Endpoint { transport, shares_sets, state } = &mut self.endpoints[id];
        let transport = transport.get_mut();
        *shares_sets = state.is_connected()
            && transport.share_sets(self.parking.shared_sets(resources)?, id.to_bits());
        match shares_sets {
            true => resources.wake_sleepers(),
            false => descriptors::watch(resources, transport)?,
        }
        self.endpoints[id].enable();
        self.polled.push(id);
        Ok(())
    }

    /// Takes an endpoint out, with its own receive contexts. Its operations vanish without a report.
    pub fn remove(&mut self, resources: &mut Resources, id: EndpointId) {
        self.unpark(resources, id);
        self.polled.retain(|&polled| polled != id);
        let Endpoint { transport, shares_sets, mut state } =
            self.endpoints.remove(id).expect("it is removed once");
        if !shares_sets {
            descriptors::unwatch(resources, transport.get());
        }
        // First, since a direct transfer may be writing to a buffer until then.
        drop(transport);

        let worker = &mut self.worker;
        lifecycle::transport_dropped(&mut EndpointMut { state: &mut state, worker, resources });
        if state.has_plane() {
            worker.regions.forget_endpoint(id);
        }
        for binding in state.rx.all() {
            match binding.shared {
                true => worker.rx_contexts[binding.rx].unexpected.forget_endpoint(id),
                false => drop(worker.rx_contexts.remove(binding.rx)),
            }
        }
    }

    #[inline(always)]
    pub fn get(&self, id: EndpointId) -> Option<&Endpoint> {
        self.endpoints.get(id)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        self.endpoints.get_mut(id)
    }

    /// Borrows an endpoint's state, and beside it its transport.
    #[inline(always)]
    pub fn borrow<'a>(
        &'a mut self,
        resources: &'a mut Resources,
        id: EndpointId,
    ) -> (EndpointMut<'a>, &'a mut dyn Transport) {
        let (state, transport) = self.endpoints[id].parts();
        (EndpointMut { state, worker: &mut self.worker, resources }, transport)
    }

    #[inline(always)]
    pub fn poll_all(&mut self, resources: &mut Resources) {
        if let [only] = self.polled[..]
            && self.parking.is_empty()
        {
            return self.poll(resources, only);
        }
        cold_path();
        self.poll_many(resources);
    }

    /// Takes in what has arrived for one endpoint, and writes what that leaves to write.
    #[inline(always)]
    pub fn poll(&mut self, resources: &mut Resources, id: EndpointId) {
        let Endpoint { transport, state, .. } = &mut self.endpoints[id];
        let mut endpoint = EndpointMut { state, worker: &mut self.worker, resources };
        if !endpoint.state.spool.is_empty() {
            absence::replay(&mut endpoint);
        }
        transport.poll(&mut endpoint);
        if endpoint.state.has_output() {
            cold_path();
            write_out_and_collect(&mut endpoint, transport);
        }
    }

    #[inline(never)]
    fn poll_many(&mut self, resources: &mut Resources) {
        if !self.parking.is_empty() && (self.polled.is_empty() || self.parking.is_due()) {
            self.unpark_ready(resources);
        }
        let mut index = 0;
        while let Some(&id) = self.polled.get(index) {
            self.poll(resources, id);
            if self.polled.len() > 1 && self.try_to_park(resources, id) {
                self.polled.swap_remove(index);
            } else {
                index += 1;
            }
        }
    }

    #[inline(never)]
    fn unpark_ready(&mut self, resources: &mut Resources) {
        if !self.parking.is_empty() {
            self.parking.look(|parking, id| {
                if self.endpoints.get_mut(id).is_some_and(|it| unpark(it, parking, resources)) {
                    self.polled.push(id);
                }
            });
        }
    }

    /// One that cannot be parked is merely polled.
    fn try_to_park(&mut self, resources: &mut Resources, id: EndpointId) -> bool {
        let Endpoint { transport, shares_sets, state } = &mut self.endpoints[id];
        if !state.idleness.count_poll()
            || transport.is_cheap() && self.polled.len() <= CHEAP_ENDPOINTS
        {
            return false;
        }
        let transport = transport.get_mut();
        // The service thread comes to an endpoint's timers only now and then while others are polled.
        let is_settled = |deadline: Instant| deadline > Instant::now() + SETTLED;
        !state.has_output()
            && state.spool.is_empty()
            && !transport.flush()
            && transport.arm()
            && transport.deadline().is_none_or(is_settled)
            && self
                .parking
                .park(resources, (id, &mut state.idleness), (!*shares_sets).then_some(&*transport))
                .is_ok()
    }

    /// Has an endpoint polled again, if it is parked.
    #[inline(always)]
    pub fn unpark(&mut self, resources: &mut Resources, id: EndpointId) {
        if !self.parking.is_empty() {
            self.unpark_among_others(resources, id);
        }
    }

    #[inline(never)]
    fn unpark_among_others(&mut self, resources: &mut Resources, id: EndpointId) {
        if unpark(&mut self.endpoints[id], &mut self.parking, resources) {
            self.polled.push(id);
        }
    }

    /// Writes what a call of the application has left on an endpoint's links.
    #[inline]
    pub fn flush_output(&mut self, resources: &mut Resources, id: EndpointId) {
        let (mut endpoint, transport) = self.borrow(resources, id);
        if endpoint.state.has_output() {
            outbound::write_out(&mut endpoint, transport);
            if endpoint.state.rendezvous.transfers.take_just_started() {
                // It ends in a later call of the transport.
                resources.output_held();
            }
            self.unpark(resources, id);
        }
    }

    /// The same at the end of a receive's posting. Its payload may be fetched at once, and the
    /// sender then need not wait for our next poll. Other messages may arrive meanwhile.
    pub fn flush_and_collect(&mut self, resources: &mut Resources, id: EndpointId) {
        let Endpoint { transport, state, .. } = &mut self.endpoints[id];
        if !state.has_output() || !state.spool.is_empty() {
            return self.flush_output(resources, id);
        }
        let mut endpoint = EndpointMut { state, worker: &mut self.worker, resources };
        write_out_and_collect(&mut endpoint, transport);
        self.unpark(resources, id);
    }

    /// Notes that an endpoint has output which needs a later call, perhaps by the service thread.
    #[inline]
    pub fn output_held(&mut self, resources: &mut Resources, id: EndpointId) {
        resources.output_held();
        self.unpark(resources, id);
    }

    /// Does for an absent application all but deliver what has arrived.
    pub fn upkeep(&mut self, resources: &mut Resources, now: Instant) -> Upkeep {
        let mut all = Upkeep::default();
        for (_, endpoint) in self.endpoints.iter_mut().filter(|(_, own)| own.state.is_enabled()) {
            let (state, transport) = endpoint.parts();
            let mut endpoint = EndpointMut { state, worker: &mut self.worker, resources };
            all.merge(super::upkeep(&mut endpoint, transport, now));
        }
        self.chronicler.advance(&mut self.endpoints, &mut self.worker, now);
        all
    }

    pub fn ids(&self) -> Vec<EndpointId> {
        self.endpoints.iter().map(|(id, _)| id).collect()
    }

    /// As [`Endpoints::describe`](weft_domain::Endpoints::describe).
    pub fn describe(
        &self,
        resources: &Resources,
        (id, cursor): (EndpointId, Cursor),
        records: &mut Vec<Record>,
    ) -> Option<Cursor> {
        let endpoint = self.endpoints.get(id).filter(|endpoint| endpoint.state.is_enabled())?;
        let (worker, now) = (&self.worker, Instant::now());
        Description { endpoint, all: &self.endpoints, worker, resources, now }
            .write(cursor, records)
    }

    /// Serves peers for an absent application, spools their messages, and prepares to sleep.
    pub fn take_in(&mut self, resources: &mut Resources) -> Intake {
        self.unpark_ready(resources);
        let mut is_asleep = true;
        for &id in &self.polled {
            let (state, transport) = self.endpoints[id].parts();
            let mut endpoint = EndpointMut { state, worker: &mut self.worker, resources };
            transport.progress(&mut AbsentSink(endpoint.reborrow()));
            if endpoint.state.has_output() {
                outbound::write_out(&mut endpoint, transport);
            }
            is_asleep &= !state.spool.needs_reader() && !state.has_yielded() && transport.arm();
        }
        if is_asleep { Intake::Armed } else { Intake::Unfinished }
    }

    /// Takes the next step in an endpoint's parting. Returns how long to pause before another, or
    /// `None` once it may be removed.
    pub fn part(
        &mut self,
        resources: &mut Resources,
        id: EndpointId,
        occasion: Occasion,
        now: Instant,
    ) -> Option<Duration> {
        if !self.endpoints[id].state.is_enabled() {
            return None;
        }
        self.unpark(resources, id);
        let Endpoint { transport, state, .. } = &mut self.endpoints[id];
        parting::advance(
            &mut EndpointMut { state, worker: &mut self.worker, resources },
            transport,
            occasion,
            now,
        )
    }

    /// The same at exit, for the endpoints up to that layer. Those that have parted still answer.
    pub fn part_all(
        &mut self,
        resources: &mut Resources,
        layer: Layer,
        now: Instant,
    ) -> Option<Duration> {
        let chosen = self.endpoints.iter().filter(|(_, own)| own.state.layer <= layer);
        let chosen: Vec<EndpointId> = chosen.map(|(id, _)| id).collect();
        chosen.into_iter().filter_map(|id| self.part(resources, id, Occasion::Exit, now)).min()
    }

    /// Prepares to sleep. Returns false if there is work already.
    pub fn arm(&mut self) -> bool {
        self.parking.look_next_time();
        self.polled.iter().all(|&id| {
            let (state, transport) = self.endpoints[id].parts();
            let EndpointState { links, rendezvous, spool, .. } = &*state;
            spool.is_empty()
                && !state.has_yielded()
                && !rendezvous.transfers.needs_call()
                && links.pending().iter().all(|&link| links[link].is_busy())
                && transport.arm()
        })
    }

    pub fn address_changed(
        &mut self,
        resources: &mut Resources,
        table: TableId,
        change: AddressChange,
    ) {
        for (_, Endpoint { state, .. }) in self.endpoints.iter_mut() {
            if state.rx.table() == Some(table) {
                let worker = &mut self.worker;
                lifecycle::address_changed(&mut EndpointMut { state, worker, resources }, change);
            }
        }
    }

    /// Gives up the links to a peer, with what they have yet to send.
    pub fn evict(&mut self, resources: &mut Resources, id: EndpointId, peer: PeerId) -> Result<()> {
        // What has come whole is kept, and links that have ended are left alone.
        self.unpark(resources, id);
        self.poll(resources, id);
        lifecycle::evict(&mut self.borrow(resources, id).0, peer)?;
        self.flush_output(resources, id);
        Ok(())
    }

    /// A region has closed or changed. Tells the peers that have grants for it that these hold no more.
    pub fn forget_region(&mut self, resources: &mut Resources, key: u64) {
        for ((id, link), lease) in self.worker.regions.forget(key) {
            if let Some(Endpoint { state, .. }) = self.endpoints.get_mut(id)
                && let Some(holder) = state.links.get_mut(link).filter(|link| link.has_opened())
            {
                // One that cannot be told keeps the lease until it ends.
                holder.receiver.await_release(lease);
                if holder.is_usable() && state.parting.is_none() {
                    state.links.reply(link, Frame::Revoke { key, was_granted: true });
                    self.flush_output(resources, id);
                }
            }
        }
    }

    /// Waits until no copy to or from a device is under way, so that a region can close.
    pub fn release_device_memory(&mut self) {
        self.endpoints.iter_mut().for_each(|(_, endpoint)| endpoint.state.release_device_memory());
    }
}

/// Returns whether it was parked.
fn unpark(endpoint: &mut Endpoint, parking: &mut Parking, resources: &mut Resources) -> bool {
    let Endpoint { transport, shares_sets, state } = endpoint;
    parking.unpark(resources, &mut state.idleness, (!*shares_sets).then(|| transport.get()))
}

/// Writes out for the application. A direct transfer that this starts may have ended at once, and
/// the application may give up its core before it calls again.
#[inline(never)]
fn write_out_and_collect(endpoint: &mut EndpointMut<'_>, transport: &mut Polled) {
    outbound::write_out(endpoint, transport.get_mut());
    if endpoint.state.rendezvous.transfers.take_just_started() {
        transport.poll(endpoint);
        outbound::write_out(endpoint, transport.get_mut());
        endpoint.state.rendezvous.transfers.take_just_started();
        if endpoint.state.rendezvous.is_receiving() {
            endpoint.resources.output_held();
        }
    }
}

impl Index<EndpointId> for EndpointSet {
    type Output = Endpoint;

    fn index(&self, id: EndpointId) -> &Endpoint {
        &self.endpoints[id]
    }
}

impl IndexMut<EndpointId> for EndpointSet {
    fn index_mut(&mut self, id: EndpointId) -> &mut Endpoint {
        &mut self.endpoints[id]
    }
}
