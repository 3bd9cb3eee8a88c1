//! One rail's sink: it reads frames, and passes data on in the order in which it was written.

use weft_api::{Errno, Error, Result};
use weft_transport::{Cell, LinkId, SharedLanding, Sink, Ticket};

use super::frame::{Hello, Item, Kind, malformed};
use super::links::Links;

pub struct RailSink<'a> {
    rail: usize,
    links: &'a mut Links,
    sink: &'a mut dyn Sink,
}

impl<'a> RailSink<'a> {
    pub fn new(rail: usize, links: &'a mut Links, sink: &'a mut dyn Sink) -> Self {
        Self { rail, links, sink }
    }

    fn read(&mut self, index: usize, mut input: &[u8]) -> Result<()> {
        loop {
            let subflow = self.links.subflow(index);
            if subflow.is_abandoned() {
                return Ok(());
            }
            match (subflow.reader().next(&mut input)?, subflow.owner()) {
                (None, _) => return Ok(()),
                (Some(Item::Control { kind: Kind::Join, body, .. }), None) => {
                    let token = body.try_into().map_err(|_| malformed())?;
                    self.links.join(index, u64::from_le_bytes(token))?;
                }
                (Some(Item::Data { sequence, bytes, is_last }), Some(link))
                    if !subflow.is_outbound() =>
                {
                    self.on_data((link, index), sequence, bytes, is_last)?;
                }
                (Some(Item::Control { kind, value, body }), Some(link)) if self.rail == 0 => {
                    self.on_control(link, kind, value, &body)?;
                }
                _ => return Err(malformed()),
            }
        }
    }

    fn on_control(&mut self, link: usize, kind: Kind, value: u32, body: &[u8]) -> Result<()> {
        match kind {
            Kind::Hello => self.links.link(link).set_hello(Hello::decode(value, body)?),
            Kind::Joined => self.links.joined(link, value as usize),
            Kind::Credit => self.links.link(link).credit_arrived(value)?,
            Kind::Bye => self.links.peer_stopped(link),
            Kind::Data | Kind::Join => return Err(malformed()),
        }
        Ok(())
    }

    fn on_data(
        &mut self,
        (id, subflow): (usize, usize),
        sequence: u32,
        bytes: &[u8],
        is_last: bool,
    ) -> Result<()> {
        let (link, subflow) = self.links.both(id, subflow);
        let reorder = subflow.reorder();
        if sequence == link.expected() && reorder.is_empty() {
            self.sink.receive(LinkId(id as u32), bytes);
            self.links.delivered(id, bytes.len(), is_last, self.sink);
        } else {
            link.count_reordered(bytes.len(), reorder.header_bytes())?;
            reorder.push(sequence, bytes, is_last);
        }
        Ok(())
    }

    /// If a rail's link is within the data frame whose turn it is: the striped link, and how many
    /// bytes of the frame are left.
    fn in_turn(&mut self, id: LinkId) -> Option<(LinkId, usize)> {
        let index = self.links.find(self.rail, id)?;
        let owner = self.links.subflow(index).owner()?;
        let (link, subflow) = self.links.both(owner, index);
        let (sequence, left) = subflow.reader().within_data()?;
        let is_next = sequence == link.expected() && subflow.reorder().is_empty();
        (is_next && !subflow.is_outbound()).then_some((LinkId(owner as u32), left))
    }
}

#[deny(clippy::missing_trait_methods)]
impl Sink for RailSink<'_> {
    fn opened(&mut self, id: LinkId, peer: &[u8], _data: &[u8]) {
        if let Some(link) = self.links.opened(self.rail, id) {
            self.sink.opened(LinkId(link as u32), peer, &[]);
        }
    }

    fn receive(&mut self, id: LinkId, bytes: &[u8]) {
        if let Some(subflow) = self.links.find(self.rail, id)
            && let Err(cause) = self.read(subflow, bytes)
        {
            self.links.reject(subflow, cause);
        }
    }

    // Our own headers lie between the engine's bytes, so these two cannot be passed on whole.

    fn receive_split(&mut self, id: LinkId, head: &[u8], body: &[u8]) {
        self.receive(id, head);
        self.receive(id, body);
    }

    fn receive_cells(&mut self, id: LinkId, cells: &[Cell]) {
        cells.iter().for_each(|cell| self.receive(id, cell.bytes()));
    }

    fn prefers_pause(&mut self) -> bool {
        self.sink.prefers_pause()
    }

    fn landing(&mut self, id: LinkId) -> Option<&mut [u8]> {
        let (link, left) = self.in_turn(id)?;
        let landing = self.sink.landing(link)?;
        let len = left.min(landing.len());
        Some(&mut landing[..len])
    }

    fn shared_landing(&mut self, id: LinkId) -> Option<SharedLanding<'_>> {
        let (link, left) = self.in_turn(id)?;
        Some(self.sink.shared_landing(link)?.take(left))
    }

    fn landed(&mut self, id: LinkId, len: usize) {
        let Some(subflow) = self.links.find(self.rail, id) else { return };
        let Some((link, _)) = self.in_turn(id).filter(|&(_, left)| len <= left) else {
            let cause = Errno::EIO.because("a rail reported more bytes than its landing holds");
            return self.links.reject(subflow, cause);
        };
        let ends_frame = self.links.subflow(subflow).reader().skip(len);
        self.sink.landed(link, len);
        self.links.delivered(link.0 as usize, len, ends_frame, self.sink);
    }

    fn unconfirmed(&mut self, _id: LinkId, _len: usize) {}

    fn awaits_confirmation(&mut self, _id: LinkId) -> bool {
        false
    }

    /// No rail is ever asked to fetch.
    fn fetched(&mut self, _id: LinkId, _ticket: Ticket, _outcome: Result<()>) {}

    fn closed(&mut self, id: LinkId, cause: Error) {
        self.links.closed(self.rail, id, cause);
    }

    fn rejected(&mut self, id: LinkId, _data: &[u8]) {
        self.closed(id, Errno::ECONNREFUSED.into());
    }
}
