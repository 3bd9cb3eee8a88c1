//! One endpoint's way into a world.

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{EventfdFlags, eventfd};
use weft_api::{Address, Placement, Result, Segment};
use weft_transport::{
    Cell, CellTransport, GRANT_LIMIT, Intent, LinkId, Local, Path, Remote, RemoteMemory,
    SharedBytes, Sink, Start, Ticket, Transfer, Transport, Written,
};

use super::accesses::region_of;
use super::links::HostKey;
use super::region::Region;
use super::{Direct, Plane, State, World, address, number};

/// A transport in a [`World`]. It panics when its owner breaks the rules of [`Transport`].
pub struct Simulated {
    world: World,
    host: HostKey,
    number: u16,
    bell: Arc<OwnedFd>,
    is_armed: bool,
}

impl Simulated {
    pub(super) fn open(world: World, number: Option<u16>) -> Result<Self> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (host, number) = world.with(|state| state.links.add_host(number))?;
        Ok(Self { world, host, number, bell, is_armed: false })
    }

    fn write_slices(&mut self, link: LinkId, head: &[u8], body: &[u8], whole: bool) -> usize {
        self.world.with(|State { links, .. }| {
            [head, body].into_iter().for_each(|slice| links.medium.note_slice(slice));
            links.write(links.key(self.host, link), head, body.into(), whole)
        })
    }

    fn plane(&self) -> Plane {
        self.world.with(|state| state.links.medium.conditions.plane)
    }

    fn check(&self, local: Local<'_>) {
        assert!(local.segment.len > 0, "an empty transfer");
        if let Some(region) = local.region {
            let region = (region as &dyn Any).downcast_ref::<Region>();
            assert!(region.is_some_and(|it| it.covers(local.segment)), "a wrong registration");
            self.world.with(|state| state.links.medium.counts.described += 1);
        }
    }

    fn disarm(&mut self) {
        if std::mem::take(&mut self.is_armed)
            && self.world.with(|state| state.sleepers.remove(&self.host)).is_none()
        {
            rustix::io::read(&self.bell, &mut [0; 8]).expect("it has been woken");
        }
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        self.disarm();
        self.world.with(|state| state.links.remove_host(self.host));
    }
}

impl Transport for Simulated {
    fn address(&self) -> Address {
        address(self.number)
    }

    fn eager_limit(&self) -> usize {
        self.world.with(|state| state.links.medium.conditions.eager_limit)
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        let peer = number(peer)?;
        Ok(self.world.with(|state| state.links.connect(self.host, peer)))
    }

    fn admit_callers(&mut self, admits: bool) {
        self.world.with(|state| state.links.admit_callers(self.host, admits));
    }

    fn is_listening(&self, peer: &[u8]) -> Option<bool> {
        let peer = number(peer).ok();
        Some(peer.and_then(|peer| self.world.with(|state| state.links.host_at(peer))).is_some())
    }

    fn close(&mut self, link: LinkId) {
        self.world.with(|State { links, .. }| links.close(links.key(self.host, link)));
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], _more: bool) -> Written {
        Written { taken: self.write_slices(link, head, body, false), held: false }
    }

    fn write_shared(
        &mut self,
        link: LinkId,
        head: &[u8],
        body: SharedBytes<'_>,
        _more: bool,
    ) -> Written {
        self.world.with(|State { links, .. }| {
            let taken = links.write(links.key(self.host, link), head, body, false);
            links.medium.counts.written_shared += taken;
            Written { taken, held: false }
        })
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.disarm();
        self.world.with(|state| state.links.poll(self.host, sink, true));
    }

    fn upkeep(&mut self, _now: Instant, sink: &mut dyn Sink) {
        self.world.with(|state| state.links.poll(self.host, sink, false));
    }

    fn deadline(&self) -> Option<Instant> {
        self.world.with(|state| state.links.deadline(self.host))
    }

    fn drained(&self) -> bool {
        self.world.with(|state| state.links.is_drained(self.host))
    }

    fn arm(&mut self) -> bool {
        self.disarm();
        self.is_armed = self.world.with(|state| {
            let sleeps = !state.links.has_work(self.host);
            state.sleepers.extend(sleeps.then(|| (self.host, self.bell.clone())));
            sleeps
        });
        self.is_armed
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        (self.plane() != Plane::Absent).then_some(self)
    }

    unsafe fn expose(
        &mut self,
        _link: LinkId,
        ticket: Ticket,
        (memory, placement): (Segment, Placement),
        room: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        self.world.with(|State { links, .. }| {
            (placement.is_host() && links.medium.conditions.direct != Direct::Never).then(|| {
                // SAFETY: the caller's promise, and `drop` forgets the host's memory.
                let grant = unsafe { links.transfers.expose(self.host, ticket, memory) };
                room[..grant.len()].copy_from_slice(&grant);
                grant.len()
            })
        })
    }

    fn revoke(&mut self, ticket: Ticket) {
        self.world.with(|state| state.links.transfers.revoke(self.host, ticket));
    }

    unsafe fn fetch(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        grant: &[u8],
        (into, placement): (Segment, Placement),
    ) -> bool {
        placement.is_host()
            && self.world.with(|State { links, .. }| {
                let key = links.key(self.host, link);
                // SAFETY: the caller's promise, and `drop` forgets the host's memory.
                unsafe { links.transfers.fetch((key, ticket), grant, into, &mut links.medium) }
            })
    }
}

impl RemoteMemory for Simulated {
    fn path(&mut self, _link: LinkId, intent: Intent) -> Path {
        match intent.key.and_then(region_of) {
            _ if self.world.with(|state| state.links.medium.has_mishap()) => Path::Stream,
            Some(_) => Path::ByKey,
            None => Path::ByGrant,
        }
    }

    fn keeps_order(&mut self, _link: LinkId) -> bool {
        self.plane() != Plane::Unordered
    }

    unsafe fn start(&mut self, link: LinkId, ticket: Ticket, transfer: Transfer<'_>) -> Start {
        let Local { segment, placement, .. } = transfer.local;
        self.check(transfer.local);
        if let Remote::Payload(grant) = transfer.remote {
            // SAFETY: the caller's promise.
            let has_started = unsafe { self.fetch(link, ticket, grant, (segment, placement)) };
            return if has_started { Start::UnderWay } else { Start::Declined };
        }
        if !placement.is_host() {
            return Start::Declined;
        }
        self.world.with(|State { links, .. }| {
            let key = links.key(self.host, link);
            let is_reachable = links.is_reachable(key);
            // SAFETY: the caller's promise. The link's end and `drop` forget its accesses.
            unsafe {
                links.accesses.start((key, ticket), transfer, is_reachable, &mut links.medium)
            }
        })
    }

    unsafe fn offer(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        payload: Local<'_>,
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        self.check(payload);
        // SAFETY: the caller's promise.
        unsafe { self.expose(link, ticket, (payload.segment, payload.placement), grant) }
    }
}

impl CellTransport for Simulated {
    fn write_cell(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> bool {
        let is_written =
            head.len() + body.len() <= Cell::ROOM && self.write_slices(link, head, body, true) > 0;
        self.world.with(|state| state.links.medium.counts.cells += usize::from(is_written));
        is_written
    }
}
