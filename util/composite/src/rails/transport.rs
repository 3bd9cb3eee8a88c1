//! The rails as one transport, and how a write is cut into frames for them.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::rand::{GetRandomFlags, getrandom};
use weft_api::{Address, Addressing, EndpointOption, Errno, Placement, Result, Segment};
use weft_connect::closed_here;
use weft_transport::{GRANT_LIMIT, LinkId, SharedBytes, Sink, Ticket, Transport, Written};

use super::body::Body;
use super::frame::{self, BODY_LIMIT, HEADER, Hello, Kind};
use super::links::Links;
use super::receive::RailSink;
use crate::{Descriptors, options};

/// Writes up to this long stay on the main rail, and no stripe is cut shorter.
const SHORTEST_STRIPE: usize = 16 << 10;
/// A head up to this long is copied behind the frame's header.
const HEAD_LIMIT: usize = 120;

pub struct Rails {
    rails: Vec<Box<dyn Transport>>,
    addressing: Vec<Arc<dyn Addressing>>,
    links: Links,
    descriptors: Descriptors,
}

impl Rails {
    pub fn new(
        rails: Vec<Box<dyn Transport>>,
        addressing: Vec<Arc<dyn Addressing>>,
    ) -> Result<Self> {
        let mut seed = [0; 4];
        getrandom(&mut seed, GetRandomFlags::empty())?;
        let addresses = rails[1..].iter().map(|rail| rail.address()).collect();
        let links = Links::new(addresses, u32::from_ne_bytes(seed));
        Ok(Self { descriptors: Descriptors::of(&rails)?, rails, addressing, links })
    }

    /// Dials the rails that both ends have. One that cannot be reached is left out.
    #[cold]
    fn dial(&mut self, link: usize, hello: &Hello) {
        for (rail, address) in (1..self.rails.len()).zip(&hello.rails) {
            let address = self.addressing[rail].canonical(address);
            match address.and_then(|address| self.rails[rail].connect(&address)) {
                Ok(id) => self.links.dialled(link, (rail, id), hello.token),
                Err(error) => tracing::warn!("rail {rail} is left out for one peer: {error}"),
            }
        }
    }

    fn write_body(&mut self, link: usize, head: &[u8], body: impl Body, more: bool) -> Written {
        let Some(main) = self.links.writable(link).map(|link| link.main()) else {
            return Written::default();
        };
        if head.len() > HEAD_LIMIT {
            let first = self.write_body(link, &[], head, more);
            if first.taken < head.len() {
                return first;
            }
            let second = self.write_body(link, &[], body, more);
            return Written { taken: first.taken + second.taken, held: first.held | second.held };
        }
        match body.len() {
            0 if head.is_empty() => Written::default(),
            ..=SHORTEST_STRIPE => self.write_frame((link, main), head, body, more),
            _ => self.write_stripes(link, head, body),
        }
    }

    /// Writes one data frame, or none of it.
    fn write_frame(
        &mut self,
        (link, index): (usize, usize),
        head: &[u8],
        body: impl Body,
        more: bool,
    ) -> Written {
        let (link, subflow) = self.links.both(link, index);
        let (rail, len) = (&mut *self.rails[subflow.rail()], head.len() + body.len());
        let held = subflow.send_backlog(rail);
        let Some(sequence) = link.next_frame(len) else { return Written { taken: 0, held } };

        let mut start = [0; HEADER + HEAD_LIMIT];
        let start = &mut start[..HEADER + head.len()];
        start[..HEADER].copy_from_slice(&frame::header(Kind::Data, len, sequence));
        start[HEADER..].copy_from_slice(head);
        let written = subflow.write(rail, start, body, more);
        let held = held | written.held;
        if written.taken == 0 {
            return Written { taken: 0, held };
        }
        link.frame_sent(len);
        if subflow.has_backlog() {
            self.links.note_pending(index);
        }
        Written { taken: len, held }
    }

    fn write_stripes(&mut self, link: usize, mut head: &[u8], mut body: impl Body) -> Written {
        if let Some(hello) = self.links.link(link).take_hello() {
            self.dial(link, &hello);
        }
        let subflows = self.links.link(link).usable_count();
        let stripe = body.len().div_ceil(subflows).clamp(SHORTEST_STRIPE, BODY_LIMIT - HEAD_LIMIT);
        let (mut total, mut refusals) = (Written::default(), 0);
        while body.len() > 0 && refusals < subflows {
            let (subflow, (part, rest)) =
                (self.links.link(link).next_subflow(), body.split(stripe));
            let written = self.write_frame((link, subflow), head, part, false);
            total = Written { taken: total.taken + written.taken, held: total.held | written.held };
            if written.taken == 0 {
                refusals += 1;
            } else {
                (head, body, refusals) = (&[], rest, 0);
            }
        }
        total
    }

    fn drive(&mut self, sink: &mut dyn Sink, step: impl Fn(&mut dyn Transport, &mut dyn Sink)) {
        for (rail, transport) in self.rails.iter_mut().enumerate() {
            step(&mut **transport, &mut RailSink::new(rail, &mut self.links, sink));
        }
        self.links.serve_pending(&mut self.rails);
        self.links.report_ends(sink);
    }
}

#[deny(clippy::missing_trait_methods)]
impl Transport for Rails {
    fn address(&self) -> Address {
        self.rails[0].address()
    }

    fn eager_limit(&self) -> usize {
        self.rails[0].eager_limit()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        let main = self.rails[0].connect(peer)?;
        Ok(LinkId(self.links.add_link(main) as u32))
    }

    fn admit_callers(&mut self, admits: bool) {
        self.rails[0].admit_callers(admits);
    }

    fn is_listening(&self, peer: &[u8]) -> Option<bool> {
        self.rails[0].is_listening(peer)
    }

    fn close(&mut self, link: LinkId) {
        self.links.abort(link.0 as usize, closed_here());
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        self.write_body(link.0 as usize, head, body, more)
    }

    fn write_shared(
        &mut self,
        link: LinkId,
        head: &[u8],
        body: SharedBytes<'_>,
        more: bool,
    ) -> Written {
        self.write_body(link.0 as usize, head, body, more)
    }

    fn flush(&mut self) -> bool {
        self.links.serve_pending(&mut self.rails);
        self.rails.iter_mut().fold(self.links.have_pending(), |stays, rail| rail.flush() | stays)
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.drive(sink, |rail, sink| rail.progress(sink));
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.drive(sink, |rail, sink| rail.upkeep(now, sink));
        self.flush();
    }

    fn deadline(&self) -> Option<Instant> {
        self.rails.iter().filter_map(|rail| rail.deadline()).min()
    }

    fn part(&mut self) {
        self.rails.iter_mut().for_each(|rail| rail.part());
    }

    fn drained(&self) -> bool {
        !self.links.have_pending() && self.rails.iter().all(|rail| rail.drained())
    }

    fn awaits_input(&self) -> bool {
        self.links.lack_credit() || self.rails.iter().any(|rail| rail.awaits_input())
    }

    fn arm(&mut self) -> bool {
        self.flush();
        !self.links.have_ends() && self.rails.iter_mut().all(|rail| rail.arm())
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptors.sleep()
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.descriptors.upkeep())
    }

    // A direct transfer would put a whole payload on one rail, so all are streamed, in stripes.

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

    fn revoke(&mut self, _ticket: Ticket) {}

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
        options::get(self.rails.iter().map(|rail| &**rail), option)
    }

    fn set_option(&mut self, option: EndpointOption, value: usize) -> Result<()> {
        options::set(&mut self.rails, option, value)
    }

    // Rails have only `FI_EP_RDM` endpoints.

    fn connection_data_limit(&self) -> usize {
        0
    }

    fn request(&mut self, _listener: &[u8], _data: &[u8]) -> Result<LinkId> {
        Err(Errno::ENOSYS.because("ofi_mrail has no connected endpoints"))
    }

    fn accept(&mut self, _data: &[u8]) -> Result<LinkId> {
        Err(Errno::ENOSYS.because("ofi_mrail has no connected endpoints"))
    }
}
