//! Two transports as one. The lowest bit of a link's number says whose it is.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use weft_api::insight::{Load, Way};
use weft_api::{Address, EndpointOption, Errno, Placement, Result, Segment, ip};
use weft_transport::{
    GRANT_LIMIT, Intent, Intercept, LinkFacts, LinkId, Local, Path, Relay, Remote, RemoteMemory,
    SharedBytes, SharedSets, Sink, Start, Ticket, Transfer, Transport, Written,
};

use super::local::LocalNames;
use super::nowhere::Nowhere;
use super::regions::{local_for, transfer_for};
use crate::{Descriptors, options};

pub const NEAR: usize = 0;
pub const FAR: usize = 1;

/// Polling a network is a system call, which would double the latency of local messages. So while
/// there is only local traffic, one poll in so many looks at the network.
const STRIDE: u32 = 64;

pub struct Linked {
    sides: [Box<dyn Transport>; 2],
    /// For how many more polls each side counts as busy.
    busy: [u32; 2],
    /// How many more polls may skip the network.
    skips: u32,
    /// Whether either side has a memory plane.
    has_plane: bool,
    /// Whether the application has let the local side stay.
    is_near_permitted: bool,
    names: LocalNames,
    descriptors: Descriptors,
}

fn joined(side: usize, link: LinkId) -> LinkId {
    LinkId(link.0 << 1 | side as u32)
}

fn split(link: LinkId) -> (usize, LinkId) {
    (link.0 as usize & 1, LinkId(link.0 >> 1))
}

impl Linked {
    pub fn new(near: Box<dyn Transport>, far: Box<dyn Transport>, names: LocalNames) -> Self {
        let mut sides = [near, far];
        let has_plane = sides.iter_mut().any(|side| side.remote_memory().is_some());
        Self {
            sides,
            busy: [0; 2],
            skips: 0,
            has_plane,
            is_near_permitted: true,
            names,
            descriptors: Descriptors::default(),
        }
    }

    #[inline(always)]
    fn drive(
        &mut self,
        side: usize,
        sink: &mut dyn Sink,
        step: impl FnOnce(&mut dyn Transport, &mut dyn Sink),
    ) {
        let intercept = Side { side, busy: &mut self.busy[side], names: &self.names };
        step(&mut *self.sides[side], &mut Relay { sink, intercept });
    }
}

#[deny(clippy::missing_trait_methods)]
impl Transport for Linked {
    fn address(&self) -> Address {
        self.sides[FAR].address()
    }

    fn eager_limit(&self) -> usize {
        self.sides[NEAR].eager_limit().min(self.sides[FAR].eager_limit())
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        let name = self.names.name_for(peer)?;
        let is_ours =
            || Address::parse_socket(peer).and_then(|peer| ip::interface_of(peer.ip())).is_some();
        let is_near = self.sides[NEAR].is_listening(&name).unwrap_or_else(is_ours);
        let (side, address) = if is_near { (NEAR, &*name) } else { (FAR, peer) };
        self.sides[side].connect(address).map(|link| joined(side, link))
    }

    fn admit_callers(&mut self, admits: bool) {
        self.sides.iter_mut().for_each(|side| side.admit_callers(admits));
    }

    fn is_listening(&self, peer: &[u8]) -> Option<bool> {
        let name = self.names.name_for(peer).ok();
        // A peer that is not on this host may be on another.
        let near = name.and_then(|name| self.sides[NEAR].is_listening(&name));
        near.filter(|&found| found).or_else(|| self.sides[FAR].is_listening(peer))
    }

    fn close(&mut self, link: LinkId) {
        let (side, link) = split(link);
        self.skips = 0;
        self.sides[side].close(link);
    }

    fn abort(&mut self, link: LinkId) {
        let (side, link) = split(link);
        self.skips = 0;
        self.sides[side].abort(link);
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        let (side, link) = split(link);
        self.busy[side] = STRIDE;
        self.sides[side].write(link, head, body, more)
    }

    fn write_shared(
        &mut self,
        link: LinkId,
        head: &[u8],
        body: SharedBytes<'_>,
        more: bool,
    ) -> Written {
        let (side, link) = split(link);
        self.busy[side] = STRIDE;
        self.sides[side].write_shared(link, head, body, more)
    }

    fn flush(&mut self) -> bool {
        self.sides[NEAR].flush() | self.sides[FAR].flush()
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.busy = self.busy.map(|polls| polls.saturating_sub(1));
        self.drive(NEAR, sink, |near, sink| near.progress(sink));
        if self.busy[NEAR] > 0 && self.busy[FAR] == 0 && self.skips > 0 {
            self.skips -= 1;
        } else {
            self.skips = STRIDE;
            self.drive(FAR, sink, |far, sink| far.progress(sink));
        }
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.skips = 0;
        for side in [NEAR, FAR] {
            self.drive(side, sink, |transport, sink| transport.upkeep(now, sink));
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.sides.iter().filter_map(|side| side.deadline()).min()
    }

    fn part(&mut self) {
        self.sides.iter_mut().for_each(|side| side.part());
    }

    fn drained(&self) -> bool {
        self.sides.iter().all(|side| side.drained())
    }

    fn awaits_input(&self) -> bool {
        self.sides.iter().any(|side| side.awaits_input())
    }

    fn arm(&mut self) -> bool {
        self.skips = 0;
        self.sides.iter_mut().all(|side| side.arm())
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptors.sleep(&self.sides)
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.descriptors.upkeep(&self.sides))
    }

    fn components(&self) -> &[Box<dyn Transport>] {
        &self.sides
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        self.has_plane.then_some(self)
    }

    unsafe fn expose(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        payload: (Segment, Placement),
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        let (side, link) = split(link);
        // SAFETY: the caller's promise is passed on, and so is the revocation.
        unsafe { self.sides[side].expose(link, ticket, payload, grant) }
    }

    fn can_revoke(&self, link: LinkId) -> bool {
        let (side, link) = split(link);
        self.sides[side].can_revoke(link)
    }

    fn revoke(&mut self, ticket: Ticket) {
        self.sides.iter_mut().for_each(|side| side.revoke(ticket));
    }

    unsafe fn fetch(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        grant: &[u8],
        into: (Segment, Placement),
    ) -> bool {
        let (side, link) = split(link);
        self.busy[side] = STRIDE;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.sides[side].fetch(link, ticket, grant, into) }
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        if option == EndpointOption::SHARED_MEMORY_PERMITTED {
            return Ok(self.is_near_permitted.into());
        }
        options::get([&self.sides[FAR], &self.sides[NEAR]].map(|side| &**side), option)
    }

    fn set_option(&mut self, option: EndpointOption, value: usize) -> Result<()> {
        match option {
            // Device memory passes between processes through its runtime.
            EndpointOption::SHARED_MEMORY_PERMITTED | EndpointOption::CUDA_API_PERMITTED => {
                if value == 0 && self.is_near_permitted {
                    self.sides[NEAR] = Box::new(Nowhere::new()?);
                    self.is_near_permitted = false;
                }
                // The network may use shared memory itself.
                options::set(&mut self.sides, option, value).or_else(options::unless_unknown)
            }
            _ => options::set(&mut self.sides, option, value),
        }
    }

    // It has only `FI_EP_RDM` endpoints.

    fn share_sets(&mut self, _sets: &SharedSets, _token: u64) -> bool {
        false
    }

    fn connection_data_limit(&self) -> usize {
        0
    }

    fn request(&mut self, _listener: &[u8], _data: &[u8]) -> Result<LinkId> {
        Err(Errno::ENOSYS.because("this provider has no connected endpoints"))
    }

    fn accept(&mut self, _data: &[u8]) -> Result<LinkId> {
        Err(Errno::ENOSYS.because("this provider has no connected endpoints"))
    }

    fn link_facts(&self, link: LinkId) -> LinkFacts {
        let (side, link) = split(link);
        self.sides[side].link_facts(link)
    }

    fn ways(&self, load: Load) -> Vec<Way> {
        self.sides.iter().flat_map(|side| side.ways(load)).collect()
    }
}

/// A side without a plane of its own streams its accesses, and may still move long messages.
#[deny(clippy::missing_trait_methods)]
impl RemoteMemory for Linked {
    fn path(&mut self, link: LinkId, intent: Intent) -> Path {
        let (side, link) = split(link);
        self.sides[side].remote_memory().map_or(Path::Stream, |plane| plane.path(link, intent))
    }

    fn keeps_order(&mut self, link: LinkId) -> bool {
        let (side, link) = split(link);
        self.sides[side].remote_memory().is_some_and(|plane| plane.keeps_order(link))
    }

    unsafe fn start(&mut self, link: LinkId, ticket: Ticket, transfer: Transfer<'_>) -> Start {
        let (side, link) = split(link);
        let Some(transfer) = transfer_for(side, transfer) else { return Start::Declined };
        self.busy[side] = STRIDE;
        let transport = &mut self.sides[side];
        if let Some(plane) = transport.remote_memory() {
            // SAFETY: the caller's promise is passed on.
            return unsafe { plane.start(link, ticket, transfer) };
        }
        let Transfer { writes: false, local, remote: Remote::Payload(grant), .. } = transfer else {
            return Start::Declined;
        };
        // SAFETY: as above.
        match unsafe { transport.fetch(link, ticket, grant, (local.segment, local.placement)) } {
            true => Start::UnderWay,
            false => Start::Declined,
        }
    }

    unsafe fn start_with_data(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        write: Transfer<'_>,
        data: u32,
    ) -> Start {
        let (side, link) = split(link);
        self.busy[side] = STRIDE;
        let both = self.sides[side].remote_memory().zip(transfer_for(side, write));
        // SAFETY: the caller's promise is passed on.
        both.map_or(Start::Declined, |(plane, write)| unsafe {
            plane.start_with_data(link, ticket, write, data)
        })
    }

    unsafe fn finish_at_once(&mut self, link: LinkId, transfer: Transfer<'_>) -> bool {
        let (side, link) = split(link);
        let both = self.sides[side].remote_memory().zip(transfer_for(side, transfer));
        // SAFETY: the caller's promise is passed on.
        both.is_some_and(|(plane, transfer)| unsafe { plane.finish_at_once(link, transfer) })
    }

    unsafe fn offer(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        payload: Local<'_>,
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        let (side, link) = split(link);
        let (transport, Local { segment, placement, .. }) = (&mut self.sides[side], payload);
        // SAFETY: the caller's promise is passed on, and so is the revocation.
        unsafe {
            match transport.remote_memory() {
                Some(plane) => plane.offer(link, ticket, local_for(side, payload), grant),
                None => transport.expose(link, ticket, (segment, placement), grant),
            }
        }
    }
}

/// Renumbers one side's links for the engine, and notes that side's traffic.
struct Side<'a> {
    side: usize,
    busy: &'a mut u32,
    names: &'a LocalNames,
}

impl Intercept for Side<'_> {
    #[inline(always)]
    fn rename(&self, link: LinkId) -> LinkId {
        joined(self.side, link)
    }

    fn opened(&mut self, sink: &mut dyn Sink, link: LinkId, peer: &[u8], data: &[u8]) {
        // The engine knows a near peer by its network address.
        let behind = if self.side == NEAR { self.names.address_behind(peer) } else { None };
        sink.opened(self.rename(link), behind.as_deref().unwrap_or(peer), data);
    }

    #[inline(always)]
    fn bytes_arrived(&mut self) {
        *self.busy = STRIDE;
    }
}

#[cfg(test)]
mod tests {
    use weft_transport::Network;
    use weft_transport_kit::sim::{Conditions, World, address};
    use weft_transport_kit::{Landings, Node};

    use super::*;

    #[test]
    fn shared_bodies_and_landings_reach_both_sides_as_they_are() {
        // The simulation takes a landing for only some of its deliveries.
        let conditions = Conditions { pace: 100, ..Conditions::default() };
        let worlds = [1, 2].map(|seed| World::new(seed, conditions));
        let [near, far] = worlds.each_ref().map(|world| Box::new(world.transport(None).unwrap()));
        let names = LocalNames::new("test", worlds[NEAR].addressing());
        let mut linked = Node::new(Box::new(Linked::new(near, far, names)));
        linked.record.landings = Landings::Shared(100);
        for (side, world) in worlds.iter().enumerate() {
            let mut peer = Node::new(Box::new(world.transport(None).unwrap()));
            let (theirs, ours) = (peer.connect(&address(0)), joined(side, LinkId(0)));
            let run = |linked: &mut Node<Linked>, peer: &mut Node<_>| {
                for _ in 0..4 * STRIDE {
                    linked.progress();
                    peer.progress();
                }
            };
            run(&mut linked, &mut peer);
            peer.write(theirs, 0, 5000);
            linked.write_with(ours, 0, 3000, |to, head, body| {
                to.write_shared(ours, head, body.into(), false)
            });
            run(&mut linked, &mut peer);
            assert_eq!((linked.received(ours), peer.received(theirs)), (5000, 3000));
            let counts = world.counts();
            assert!(counts.written_shared == 3000 && counts.landed_shared > 0, "{counts:?}");
        }
    }
}
