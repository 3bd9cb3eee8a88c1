//! Lies in what a transport's methods return.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use weft_api::insight::{Load, Way};
use weft_api::{Address, EndpointOption, Placement, Result, Segment};
use weft_transport::{
    GRANT_LIMIT, LinkFacts, LinkId, RemoteMemory, SharedBytes, SharedSets, Sink, Ticket, Transport,
    Written,
};

use super::reports::{PAST_THE_LIMIT, Reports, Truth};
use super::{Liar, Lie, exaggerate};

pub struct Lying {
    liar: Liar,
    honest: Box<dyn Transport>,
    truth: Truth,
}

impl Lying {
    pub fn new(liar: Liar, honest: Box<dyn Transport>) -> Self {
        Self { liar, honest, truth: Truth::default() }
    }

    /// The honest transport, for a call of that method.
    fn below(&self, method: &'static str) -> &dyn Transport {
        (self.liar.hook)(method);
        &*self.honest
    }

    fn below_mut(&mut self, method: &'static str) -> &mut dyn Transport {
        (self.liar.hook)(method);
        &mut *self.honest
    }

    fn hint(&self, truth: bool) -> bool {
        truth ^ self.liar.lies(Lie::Hints).is_some()
    }

    fn misreport(&self, Written { taken, held }: Written, offered: usize) -> Written {
        let lie = (taken == offered).then(|| self.liar.lies(Lie::Taken)).flatten();
        let taken = lie.map_or(taken, |mut rng| exaggerate(taken, &mut rng));
        Written { taken, held: held || self.hint(false) }
    }

    fn poll(&mut self, sink: &mut dyn Sink, poll: impl FnOnce(&mut dyn Transport, &mut dyn Sink)) {
        let mut reports = Reports::new(&self.liar, &mut self.truth, sink);
        reports.continue_overdue();
        reports.invent();
        poll(&mut *self.honest, &mut reports);
        self.truth.take_to_close().into_iter().for_each(|link| self.honest.close(link));
    }
}

#[deny(clippy::missing_trait_methods)]
impl Transport for Lying {
    fn address(&self) -> Address {
        self.below("address").address()
    }

    fn link_facts(&self, link: LinkId) -> LinkFacts {
        self.below("link_facts").link_facts(link)
    }

    fn ways(&self, load: Load) -> Vec<Way> {
        self.below("ways").ways(load)
    }

    fn eager_limit(&self) -> usize {
        let truth = self.below("eager_limit").eager_limit();
        self.liar.lies(Lie::Hints).map_or(truth, |mut rng| [0, usize::MAX][rng.usize(..2)])
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        if let Some(mut rng) = self.liar.lies(Lie::Dials) {
            let in_use = self.truth.any_link(&mut rng).filter(|_| rng.bool());
            return Ok(in_use.unwrap_or(PAST_THE_LIMIT[rng.usize(..2)]));
        }
        self.below_mut("connect").connect(peer).inspect(|&link| self.truth.note_dial(link))
    }

    fn admit_callers(&mut self, admits: bool) {
        self.below_mut("admit_callers").admit_callers(admits);
    }

    fn is_listening(&self, peer: &[u8]) -> Option<bool> {
        self.below("is_listening").is_listening(peer).map(|truth| self.hint(truth))
    }

    fn close(&mut self, link: LinkId) {
        // The engine may close a link that was only made up.
        if self.truth.has(link) {
            self.below_mut("close").close(link);
        }
    }

    fn abort(&mut self, link: LinkId) {
        if self.truth.has(link) {
            self.below_mut("abort").abort(link);
        }
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        let written = self.below_mut("write").write(link, head, body, more);
        self.misreport(written, head.len() + body.len())
    }

    fn write_shared(
        &mut self,
        link: LinkId,
        head: &[u8],
        body: SharedBytes<'_>,
        more: bool,
    ) -> Written {
        let written = self.below_mut("write_shared").write_shared(link, head, body, more);
        self.misreport(written, head.len() + body.len())
    }

    fn flush(&mut self) -> bool {
        self.below_mut("flush").flush() || self.hint(false)
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        (self.liar.hook)("progress");
        let reports = std::mem::take(&mut self.liar.script().reports);
        reports.into_iter().for_each(|report| report(sink));
        self.poll(sink, |honest, sink| honest.progress(sink));
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        (self.liar.hook)("upkeep");
        self.poll(sink, |honest, sink| honest.upkeep(now, sink));
    }

    fn deadline(&self) -> Option<Instant> {
        let truth = self.below("deadline").deadline();
        if self.hint(false) { Some(Instant::now()) } else { truth }
    }

    fn part(&mut self) {
        self.below_mut("part").part();
    }

    fn drained(&self) -> bool {
        self.hint(self.below("drained").drained())
    }

    fn awaits_input(&self) -> bool {
        self.hint(self.below("awaits_input").awaits_input())
    }

    fn arm(&mut self) -> bool {
        self.below_mut("arm").arm() && self.hint(true)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.below("descriptor").descriptor()
    }

    fn components(&self) -> &[Box<dyn Transport>] {
        &[]
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.below("upkeep_descriptor").upkeep_descriptor()
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        None
    }

    unsafe fn expose(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        payload: (Segment, Placement),
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        // SAFETY: the caller's promise.
        let len = unsafe { self.below_mut("expose").expose(link, ticket, payload, grant) }?;
        let Some(mut rng) = self.liar.lies(Lie::Grants) else { return Some(len) };
        Some(if rng.bool() { 0 } else { exaggerate(GRANT_LIMIT, &mut rng) })
    }

    fn can_revoke(&self, link: LinkId) -> bool {
        self.below("can_revoke").can_revoke(link)
    }

    fn revoke(&mut self, ticket: Ticket) {
        self.below_mut("revoke").revoke(ticket);
    }

    unsafe fn fetch(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        grant: &[u8],
        (into, placement): (Segment, Placement),
    ) -> bool {
        let on_host = if placement.is_host() { into } else { Segment { len: 0, ..into } };
        // SAFETY: the caller's promise, which lasts longer than the honest transport needs.
        unsafe {
            let started = self.below_mut("fetch").fetch(link, ticket, grant, (into, placement));
            if started {
                self.truth.note_fetch(link, ticket, on_host);
            }
            started
        }
    }

    fn option(&self, option: EndpointOption) -> Result<usize> {
        self.below("option").option(option)
    }

    fn set_option(&mut self, option: EndpointOption, value: usize) -> Result<()> {
        self.below_mut("set_option").set_option(option, value)
    }

    fn share_sets(&mut self, sets: &SharedSets, token: u64) -> bool {
        self.below_mut("share_sets").share_sets(sets, token)
    }

    fn connection_data_limit(&self) -> usize {
        self.below("connection_data_limit").connection_data_limit()
    }

    fn request(&mut self, listener: &[u8], data: &[u8]) -> Result<LinkId> {
        let link = self.below_mut("request").request(listener, data);
        link.inspect(|&link| self.truth.note_dial(link))
    }

    fn accept(&mut self, data: &[u8]) -> Result<LinkId> {
        self.below_mut("accept").accept(data).inspect(|&link| self.truth.note_dial(link))
    }
}
