//! One rail's sink, which hands each report to the striped link that it concerns.

use weft_api::{Errno, Error, Result};
use weft_transport::{Cell, LinkId, SharedLanding, Sink, Ticket};

use super::links::Links;
use super::plane::Kind;

pub struct RailSink<'a> {
    rail: usize,
    links: &'a mut Links,
    sink: &'a mut dyn Sink,
}

impl<'a> RailSink<'a> {
    pub fn new(rail: usize, links: &'a mut Links, sink: &'a mut dyn Sink) -> Self {
        Self { rail, links, sink }
    }

    /// If a rail's link is within a data frame whose turn it is: the striped link, and how many
    /// bytes of the frame are left.
    fn in_turn(&mut self, id: LinkId) -> Option<(LinkId, usize)> {
        let (owner, link) = self.links.carried_by((self.rail, id))?;
        Some((owner, link.in_turn((self.rail, id))?))
    }
}

#[deny(clippy::missing_trait_methods)]
impl Sink for RailSink<'_> {
    fn opened(&mut self, id: LinkId, peer: &[u8], _data: &[u8]) {
        self.links.opened((self.rail, id), peer, self.sink);
    }

    fn receive(&mut self, id: LinkId, bytes: &[u8]) {
        self.links.receive((self.rail, id), bytes, self.sink);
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
        self.links.landed((self.rail, id), len, self.sink);
    }

    fn unconfirmed(&mut self, id: LinkId, len: usize) {
        self.links.set_unconfirmed((self.rail, id), len);
    }

    fn awaits_confirmation(&mut self, id: LinkId) -> bool {
        self.links.carried_by((self.rail, id)).is_some_and(|(_, it)| it.awaits_rails(self.sink))
    }

    fn accessed(&mut self, id: LinkId, ticket: Ticket, outcome: Result<()>) {
        self.links.stripe_ended((self.rail, id), (Kind::Access, ticket), outcome);
    }

    /// No write is started with data on a rail.
    fn written(&mut self, _link: LinkId, _len: usize, _data: u32) {}

    fn interrupted(&mut self, id: LinkId, ticket: Ticket, _stored: usize, cause: Error) {
        self.links.stripe_began((self.rail, id), ticket);
        self.accessed(id, ticket, Err(cause));
    }

    fn fetched(&mut self, id: LinkId, ticket: Ticket, outcome: Result<()>) {
        self.links.stripe_ended((self.rail, id), (Kind::Payload, ticket), outcome);
    }

    fn closed(&mut self, id: LinkId, cause: Error) {
        self.links.closed((self.rail, id), cause);
    }

    fn rejected(&mut self, id: LinkId, _data: &[u8]) {
        self.closed(id, Errno::ECONNREFUSED.into());
    }
}
