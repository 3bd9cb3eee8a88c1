//! The engine's transport: ordered links from `weft_reliable`, and the device's reads and writes.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_api::insight::{Load, Verb, Way};
use weft_api::{Address, EndpointOption, Errno, Placement, Result, Segment};
use weft_lower::{Exposed, Registrar};
use weft_reliable::Datagrams;
use weft_transport::{
    GRANT_LIMIT, Intent, Intercept, LinkFacts, LinkId, Local, Path, Relay, Remote, RemoteMemory,
    SharedBytes, SharedSets, Sink, Start, Ticket, Transfer, Transport, Written,
};

use crate::lanes::{Lanes, Links};
use crate::{options, settings};

/// An endpoint's part of the memory plane.
pub struct Plane {
    lanes: Lanes,
    exposed: Exposed,
    registrar: Arc<Registrar>,
    can_write: bool,
    /// `FI_OPT_EFA_USE_DEVICE_RDMA`.
    is_used: bool,
}

impl Plane {
    /// For a send queue of that many places.
    pub fn new(registrar: Arc<Registrar>, places: usize, can_write: bool) -> Self {
        let (lanes, exposed) =
            (Lanes::new(registrar.clone(), places), Exposed::new(registrar.clone()));
        Self { lanes, exposed, registrar, can_write, is_used: true }
    }

    #[inline]
    fn allows(&self, writes: bool) -> bool {
        self.is_used && (self.can_write || !writes)
    }

    #[inline]
    fn path(&self, intent: Intent) -> Path {
        let key = intent.key.filter(|_| !self.needs_grant(intent.writes, intent.len));
        match self.allows(intent.writes) {
            true => self.registrar.path(Intent { key, ..intent }),
            false => Path::Stream,
        }
    }

    /// The device checks each request alone, so a write that takes several could land in part
    /// although it leaves its region. With a grant the engine checks it first.
    #[inline]
    fn needs_grant(&self, writes: bool, len: usize) -> bool {
        writes && len > self.registrar.domain().info().endpoint.max_msg_size
    }
}

/// Ends the peer's access before the engine hears that its link has closed.
struct Closing<'a>(Option<&'a mut Plane>);

impl Intercept for Closing<'_> {
    fn closing(&mut self, _sink: &mut dyn Sink, link: LinkId) {
        let Some(Plane { lanes, exposed, .. }) = &mut self.0 else { return };
        lanes.remove(link);
        // The peer may be alive and still reading, and must not get what the buffer holds next.
        for payload in exposed.revoke_link(link) {
            weft_memory::evict(payload.base.addr(), payload.len);
        }
    }
}

pub struct EfaTransport {
    /// First, so that the device stops before the transfers go.
    links: Links,
    plane: Option<Plane>,
}

impl EfaTransport {
    pub fn new(links: Links, plane: Option<Plane>) -> Self {
        Self { links, plane }
    }

    /// # Safety
    /// As for [`RemoteMemory::start`].
    #[inline]
    unsafe fn start_with(
        &mut self,
        name: (LinkId, Ticket),
        transfer: Transfer<'_>,
        data: Option<u32>,
    ) -> Start {
        let Transfer { writes, local, remote, .. } = transfer;
        match (self.plane.as_mut().filter(|plane| plane.allows(writes)), remote) {
            (None, _) => Start::Declined,
            (Some(plane), Remote::Key { .. }) if plane.needs_grant(writes, local.segment.len) => {
                Start::Declined
            }
            // SAFETY: the caller's promise.
            (Some(plane), _) => unsafe { plane.lanes.start(&mut self.links, name, transfer, data) },
        }
    }

    /// Whether the target's processor carries out the application's reads, or its writes.
    fn emulates(&self, writes: bool) -> bool {
        let intent = Intent { writes, len: usize::MAX, key: None, is_quiet: true };
        self.plane.as_ref().is_none_or(|plane| plane.path(intent) == Path::Stream)
    }
}

impl RemoteMemory for EfaTransport {
    #[inline]
    fn path(&mut self, _link: LinkId, intent: Intent) -> Path {
        self.plane.as_ref().map_or(Path::Stream, |plane| plane.path(intent))
    }

    fn keeps_order(&mut self, _link: LinkId) -> bool {
        false
    }

    unsafe fn start(&mut self, link: LinkId, ticket: Ticket, transfer: Transfer<'_>) -> Start {
        // SAFETY: the caller's promise.
        unsafe { self.start_with((link, ticket), transfer, None) }
    }

    unsafe fn start_with_data(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        write: Transfer<'_>,
        data: u32,
    ) -> Start {
        // SAFETY: the caller's promise.
        unsafe { self.start_with((link, ticket), write, Some(data)) }
    }

    unsafe fn offer(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        payload: Local<'_>,
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        let plane = self.plane.as_mut().filter(|plane| plane.is_used)?;
        self.links.note_offer(link);
        // SAFETY: the caller's promise.
        unsafe { plane.exposed.offer(link, ticket, payload, grant) }
    }
}

#[deny(clippy::missing_trait_methods)]
impl Transport for EfaTransport {
    fn address(&self) -> Address {
        self.links.address()
    }

    fn eager_limit(&self) -> usize {
        self.links.eager_limit()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        self.links.connect(peer)
    }

    fn admit_callers(&mut self, admits: bool) {
        self.links.admit_callers(admits);
    }

    fn is_listening(&self, peer: &[u8]) -> Option<bool> {
        self.links.is_listening(peer)
    }

    fn close(&mut self, link: LinkId) {
        if self.plane.as_ref().is_some_and(|plane| plane.exposed.lends_region_on(link)) {
            self.links.outwait_lease(link);
        }
        self.links.close(link);
    }

    fn abort(&mut self, link: LinkId) {
        if self.plane.as_ref().is_none_or(|plane| !plane.exposed.has_offer_on(link)) {
            self.links.forget_offers(link);
        }
        self.links.abort(link);
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        self.links.write(link, head, body, more)
    }

    fn write_shared(
        &mut self,
        link: LinkId,
        head: &[u8],
        body: SharedBytes<'_>,
        more: bool,
    ) -> Written {
        self.links.write_shared(link, head, body, more)
    }

    fn flush(&mut self) -> bool {
        if let Some(plane) = &mut self.plane {
            plane.lanes.post(&mut self.links);
        }
        self.links.flush()
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.links.progress(&mut Relay { sink, intercept: Closing(self.plane.as_mut()) });
        if let Some(plane) = &mut self.plane {
            plane.lanes.advance(&mut self.links, sink, true);
        }
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.links.upkeep(now, &mut Relay { sink, intercept: Closing(self.plane.as_mut()) });
        let Some(Plane { lanes, .. }) = &mut self.plane else { return };
        lanes.advance(&mut self.links, sink, false);
        // Only `progress` reports a payload, and a sleeper may be waiting for it.
        if lanes.has_news() {
            self.links.below().arm(Some(Duration::ZERO));
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.links.deadline()
    }

    fn part(&mut self) {
        self.links.part();
    }

    fn drained(&self) -> bool {
        self.links.drained()
    }

    fn awaits_input(&self) -> bool {
        self.links.awaits_input()
    }

    fn arm(&mut self) -> bool {
        if let Some(Plane { lanes, .. }) = &mut self.plane {
            lanes.post(&mut self.links);
            if lanes.has_news() {
                return false;
            }
        }
        self.links.arm()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.links.descriptor()
    }

    fn components(&self) -> &[Box<dyn Transport>] {
        &[]
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.links.upkeep_descriptor()
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        self.plane.is_some().then_some(self)
    }

    unsafe fn expose(
        &mut self,
        _link: LinkId,
        _ticket: Ticket,
        _payload: (Segment, Placement),
        _grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        None
    }

    fn can_revoke(&self, _link: LinkId) -> bool {
        self.plane.as_ref().is_none_or(|plane| plane.exposed.can_revoke())
    }

    fn revoke(&mut self, ticket: Ticket) {
        if let Some(plane) = &mut self.plane {
            plane.exposed.revoke(ticket);
        }
    }

    unsafe fn fetch(
        &mut self,
        _link: LinkId,
        _ticket: Ticket,
        _grant: &[u8],
        _into: (Segment, Placement),
    ) -> bool {
        false
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        Ok(match option {
            EndpointOption::SHARED_MEMORY_PERMITTED => 0,
            options::USE_DEVICE_RDMA => self.plane.as_ref().is_some_and(|it| it.is_used).into(),
            options::EMULATED_READ => self.emulates(false).into(),
            options::EMULATED_WRITE => self.emulates(true).into(),
            _ => options::get(option)?,
        })
    }

    fn set_option(&mut self, option: EndpointOption, value: usize) -> Result<()> {
        let wanted = value != 0;
        match (option, &mut self.plane) {
            (EndpointOption::SHARED_MEMORY_PERMITTED, _) => Ok(()),
            (options::USE_DEVICE_RDMA, _) if settings::USE_DEVICE_RDMA.given() == Some(!wanted) => {
                Err(Errno::EINVAL.because("FI_EFA_USE_DEVICE_RDMA says otherwise"))
            }
            (options::USE_DEVICE_RDMA, None) if wanted => {
                Err(Errno::EOPNOTSUPP.because("this EFA device cannot read"))
            }
            (options::USE_DEVICE_RDMA, plane) => {
                plane.iter_mut().for_each(|plane| plane.is_used = wanted);
                Ok(())
            }
            (options::EMULATED_READ | options::EMULATED_WRITE, _) => {
                let refusal = "it follows from the device, FI_MR_ALLOCATED and USE_DEVICE_RDMA";
                let holds = self.option(option)? == value;
                holds.then_some(()).ok_or_else(|| Errno::EOPNOTSUPP.because(refusal))
            }
            _ => options::set(option, value),
        }
    }

    fn share_sets(&mut self, sets: &SharedSets, token: u64) -> bool {
        self.links.share_sets(sets, token)
    }

    fn connection_data_limit(&self) -> usize {
        self.links.connection_data_limit()
    }

    fn request(&mut self, listener: &[u8], data: &[u8]) -> Result<LinkId> {
        self.links.request(listener, data)
    }

    fn accept(&mut self, data: &[u8]) -> Result<LinkId> {
        self.links.accept(data)
    }

    fn link_facts(&self, _link: LinkId) -> LinkFacts {
        // The device retransmits, and keeps no count for a peer.
        LinkFacts { transport: Some("efa"), ..LinkFacts::default() }
    }

    fn ways(&self, load: Load) -> Vec<Way> {
        let plane = self.plane.as_ref().filter(|plane| plane.allows(load.verb == Verb::Write));
        let direct = plane.and_then(|plane| plane.registrar.way(load));
        let way = direct.unwrap_or(Way::stream("a buffer on each side", 2));
        vec![Way { transport: Some("efa"), ..way }]
    }
}
