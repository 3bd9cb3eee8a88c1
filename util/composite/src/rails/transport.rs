//! The rails as one transport, and its clock.

use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::rand::{GetRandomFlags, getrandom};
use weft_api::insight::{Load, Way};
use weft_api::{Address, Addressing, EndpointOption, Errno, Placement, Result, Segment};
use weft_connect::closed_here;
use weft_transport::{
    GRANT_LIMIT, Intent, LinkFacts, LinkId, Local, Path, RemoteMemory, SharedBytes, SharedSets,
    Sink, Start, Ticket, Transfer, Transport, Written,
};

use super::link::StripedLink;
use super::links::Links;
use super::plane::{self, Offers};
use super::rail_set::RailSet;
use super::receive::RailSink;
use super::silence::TICK;
use crate::{Descriptors, options};

pub struct Rails {
    rails: RailSet,
    links: Links,
    has_plane: bool,
    offers: Offers,
    descriptors: Descriptors,
    /// `None` until `upkeep` has told the time.
    next_tick: Option<Instant>,
    /// Whether we would know of input that has arrived since the last tick.
    has_looked: bool,
    /// Whether a link may have got room since the last `progress`.
    has_news: bool,
    /// What the engine last said to `admit_callers`, and what the main rail was told.
    admits: bool,
    main_admits: bool,
}

impl Rails {
    pub fn new(
        rails: Vec<Box<dyn Transport>>,
        addressing: Vec<Arc<dyn Addressing>>,
    ) -> Result<Self> {
        let mut seed = [0; 4];
        getrandom(&mut seed, GetRandomFlags::empty())?;
        let mut rails = RailSet::new(rails, addressing);
        Ok(Self {
            links: Links::new(rails.further_addresses(), u32::from_ne_bytes(seed)),
            has_plane: rails.all_have_planes(),
            offers: Offers::default(),
            descriptors: Descriptors::default(),
            rails,
            next_tick: None,
            has_looked: false,
            has_news: false,
            admits: true,
            main_admits: true,
        })
    }

    /// How many losses of a rail it has warned of.
    #[cfg(test)]
    pub fn warnings(&self) -> usize {
        self.rails.warnings
    }

    #[inline]
    fn drive(&mut self, sink: &mut dyn Sink, step: impl Fn(&mut dyn Transport, &mut dyn Sink)) {
        for (rail, transport) in self.rails.transports.iter_mut().enumerate() {
            step(&mut **transport, &mut RailSink::new(rail, &mut self.links, sink));
        }
    }

    /// New links come only by the main rail. It cannot tell them from subflows of old ones, so it
    /// admits all callers while a link may have no other way left.
    fn review_admission(&mut self) {
        let admits = self.admits || self.links.any_busy(|link| link.subflows().needs_main_rail());
        if mem::replace(&mut self.main_admits, admits) != admits {
            self.rails.transports[0].admit_callers(admits);
        }
    }
}

impl Drop for Rails {
    fn drop(&mut self) {
        self.links.close_all(&closed_here());
        self.links.serve(&mut self.rails);
    }
}

#[deny(clippy::missing_trait_methods)]
impl Transport for Rails {
    fn address(&self) -> Address {
        self.rails.transports[0].address()
    }

    fn eager_limit(&self) -> usize {
        self.rails.transports[0].eager_limit()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        let main = self.rails.transports[0].connect(peer)?;
        Ok(self.links.dialled(main, peer))
    }

    fn admit_callers(&mut self, admits: bool) {
        self.admits = admits;
        self.review_admission();
    }

    fn is_listening(&self, peer: &[u8]) -> Option<bool> {
        self.rails.transports[0].is_listening(peer)
    }

    fn close(&mut self, link: LinkId) {
        self.links.close(link, closed_here());
    }

    fn abort(&mut self, link: LinkId) {
        self.links.evict(link, closed_here());
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        self.links.write(&mut self.rails, link, (head, body), more)
    }

    fn write_shared(
        &mut self,
        link: LinkId,
        head: &[u8],
        body: SharedBytes<'_>,
        more: bool,
    ) -> Written {
        self.links.write(&mut self.rails, link, (head, body), more)
    }

    fn flush(&mut self) -> bool {
        self.has_news |= self.links.serve(&mut self.rails);
        let stays = self.links.have_output();
        self.rails.transports.iter_mut().fold(stays, |stays, rail| rail.flush() | stays)
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.drive(sink, |rail, sink| rail.progress(sink));
        self.links.serve(&mut self.rails);
        self.links.report(sink);
        (self.has_looked, self.has_news) = (true, false);
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.drive(sink, |rail, sink| rail.upkeep(now, sink));
        if self.next_tick.is_none_or(|due| due <= now) {
            self.next_tick = Some(now + TICK);
            self.links.tick(mem::take(&mut self.has_looked));
            self.review_admission();
        }
        self.flush();
        self.links.report(sink);
    }

    fn deadline(&self) -> Option<Instant> {
        let tick = self.links.need_ticks().then(|| self.next_tick.unwrap_or_else(Instant::now));
        self.rails.transports.iter().filter_map(|rail| rail.deadline()).chain(tick).min()
    }

    fn part(&mut self) {
        self.links.part();
        self.rails.transports.iter_mut().for_each(|rail| rail.part());
    }

    fn drained(&self) -> bool {
        !self.links.any_busy(|link| link.has_output() || link.must_resend())
            && self.rails.transports.iter().all(|rail| rail.drained())
    }

    fn awaits_input(&self) -> bool {
        self.links.any_busy(StripedLink::lacks_window)
            || self.rails.transports.iter().any(|rail| rail.awaits_input())
    }

    fn arm(&mut self) -> bool {
        self.flush();
        let sleeps = !self.has_news
            && !self.links.have_reports()
            && self.rails.transports.iter_mut().all(|rail| rail.arm());
        self.has_looked |= sleeps;
        sleeps
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptors.sleep(&self.rails.transports)
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.descriptors.upkeep(&self.rails.transports))
    }

    fn components(&self) -> &[Box<dyn Transport>] {
        &self.rails.transports
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        self.has_plane.then_some(self)
    }

    // Without a plane, a direct transfer would put a whole payload on one rail. So none is made.

    #[expect(unsafe_code, reason = "the trait declares it so, and the memory is not touched")]
    unsafe fn expose(
        &mut self,
        _link: LinkId,
        _ticket: Ticket,
        _payload: (Segment, Placement),
        _grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        None
    }

    fn revoke(&mut self, ticket: Ticket) {
        self.offers.revoke(&mut self.rails, ticket);
    }

    fn can_revoke(&self, link: LinkId) -> bool {
        let Some(subflows) = self.links.subflows(link) else { return true };
        let carriers = subflows.reach().up.iter().filter_map(|rail| subflows.carrier(rail, None));
        carriers.map(|it| it.place).all(|(rail, id)| self.rails.transports[rail].can_revoke(id))
    }

    #[expect(unsafe_code, reason = "the trait declares it so, and the memory is not touched")]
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
        options::get(self.rails.transports.iter().map(|rail| &**rail), option)
    }

    fn set_option(&mut self, option: EndpointOption, value: usize) -> Result<()> {
        options::set(&mut self.rails.transports, option, value)
    }

    // Rails have only `FI_EP_RDM` endpoints.

    fn share_sets(&mut self, _sets: &SharedSets, _token: u64) -> bool {
        false
    }

    fn connection_data_limit(&self) -> usize {
        0
    }

    fn request(&mut self, _listener: &[u8], _data: &[u8]) -> Result<LinkId> {
        Err(Errno::ENOSYS.because("ofi_mrail has no connected endpoints"))
    }

    fn accept(&mut self, _data: &[u8]) -> Result<LinkId> {
        Err(Errno::ENOSYS.because("ofi_mrail has no connected endpoints"))
    }

    fn link_facts(&self, link: LinkId) -> LinkFacts {
        let Some(subflows) = self.links.subflows(link) else { return LinkFacts::default() };
        let each =
            subflows.places().map(|(rail, link)| self.rails.transports[rail].link_facts(link));
        let joined = each.reduce(|all, next| LinkFacts {
            retransmissions: all
                .retransmissions
                .into_iter()
                .chain(next.retransmissions)
                .reduce(|a, b| a + b),
            setback: all.setback.or(next.setback),
            ..all
        });
        let rails = Some((subflows.usable_count(), self.rails.transports.len()));
        LinkFacts { rails, ..joined.unwrap_or_default() }
    }

    fn ways(&self, load: Load) -> Vec<Way> {
        let may_be_direct = load.may_be_direct && self.has_plane;
        // The stream keeps a copy, to send again on another rail.
        let kept =
            |way: Way| Way { copies: way.copies.map(|it| it + u8::from(!way.is_direct)), ..way };
        self.rails.transports[0]
            .ways(Load { may_be_direct, ..load })
            .into_iter()
            .map(kept)
            .collect()
    }
}

#[expect(unsafe_code, reason = "it hands the application's memory on")]
impl RemoteMemory for Rails {
    fn path(&mut self, link: LinkId, intent: Intent) -> Path {
        let subflows = self.links.subflows(link);
        subflows.map_or(Path::Stream, |subflows| plane::path(&mut self.rails, subflows, intent))
    }

    fn keeps_order(&mut self, _link: LinkId) -> bool {
        false
    }

    unsafe fn start(&mut self, link: LinkId, ticket: Ticket, transfer: Transfer<'_>) -> Start {
        self.links.prepare_for(&mut self.rails, link, transfer.local.segment.len);
        // SAFETY: the caller's promise, and a link's end is reported only after its transfers'.
        let start = unsafe { self.links.start(&mut self.rails, (link, ticket), transfer) };
        if !transfer.more {
            self.rails.flush_transfers();
        }
        start
    }

    unsafe fn offer(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        payload: Local<'_>,
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        self.links.prepare_for(&mut self.rails, link, payload.segment.len);
        let subflows = self.links.subflows(link)?;
        // SAFETY: the caller's promise.
        let len =
            unsafe { self.offers.offer((&mut self.rails, subflows), (ticket, payload), grant) }?;
        if !self.can_revoke(link) {
            self.links.note_lasting_offer(link);
        }
        Some(len)
    }
}
