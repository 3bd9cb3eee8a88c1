//! A sink between a transport and another sink.

use weft_api::{Error, Result};

use crate::{Cell, LinkId, SharedLanding, Sink, Ticket};

/// What a [`Relay`] changes. Its methods are given links by the numbers of the transport below.
pub trait Intercept {
    /// The number by which the sink above knows a link.
    #[inline(always)]
    fn rename(&self, link: LinkId) -> LinkId {
        link
    }

    /// Passes on that a link is ready.
    fn opened(&mut self, sink: &mut dyn Sink, link: LinkId, peer: &[u8], data: &[u8]) {
        sink.opened(self.rename(link), peer, data);
    }

    /// Bytes are about to be passed on.
    #[inline(always)]
    fn bytes_arrived(&mut self) {}

    /// The end of a link is about to be passed on.
    fn closing(&mut self, _sink: &mut dyn Sink, _link: LinkId) {}
}

/// Passes every call on to `sink`.
pub struct Relay<'a, I> {
    /// The sink above.
    pub sink: &'a mut dyn Sink,
    /// What is changed on the way.
    pub intercept: I,
}

#[deny(clippy::missing_trait_methods)]
impl<I: Intercept> Sink for Relay<'_, I> {
    fn opened(&mut self, link: LinkId, peer: &[u8], data: &[u8]) {
        self.intercept.opened(self.sink, link, peer, data);
    }

    fn receive(&mut self, link: LinkId, bytes: &[u8]) {
        self.intercept.bytes_arrived();
        self.sink.receive(self.intercept.rename(link), bytes);
    }

    fn receive_split(&mut self, link: LinkId, head: &[u8], body: &[u8]) {
        self.intercept.bytes_arrived();
        self.sink.receive_split(self.intercept.rename(link), head, body);
    }

    fn receive_cells(&mut self, link: LinkId, cells: &[Cell]) {
        self.intercept.bytes_arrived();
        self.sink.receive_cells(self.intercept.rename(link), cells);
    }

    fn prefers_pause(&mut self) -> bool {
        self.sink.prefers_pause()
    }

    fn landing(&mut self, link: LinkId) -> Option<&mut [u8]> {
        self.sink.landing(self.intercept.rename(link))
    }

    fn shared_landing(&mut self, link: LinkId) -> Option<SharedLanding<'_>> {
        self.sink.shared_landing(self.intercept.rename(link))
    }

    fn landed(&mut self, link: LinkId, len: usize) {
        self.intercept.bytes_arrived();
        self.sink.landed(self.intercept.rename(link), len);
    }

    fn unconfirmed(&mut self, link: LinkId, len: usize) {
        self.sink.unconfirmed(self.intercept.rename(link), len);
    }

    fn awaits_confirmation(&mut self, link: LinkId) -> bool {
        self.sink.awaits_confirmation(self.intercept.rename(link))
    }

    fn fetched(&mut self, link: LinkId, ticket: Ticket, outcome: Result<()>) {
        self.sink.fetched(self.intercept.rename(link), ticket, outcome);
    }

    fn accessed(&mut self, link: LinkId, ticket: Ticket, outcome: Result<()>) {
        self.sink.accessed(self.intercept.rename(link), ticket, outcome);
    }

    fn interrupted(&mut self, link: LinkId, ticket: Ticket, stored: usize, cause: Error) {
        self.sink.interrupted(self.intercept.rename(link), ticket, stored, cause);
    }

    fn written(&mut self, link: LinkId, len: usize, data: u32) {
        self.intercept.bytes_arrived();
        self.sink.written(self.intercept.rename(link), len, data);
    }

    fn closed(&mut self, link: LinkId, cause: Error) {
        self.intercept.closing(self.sink, link);
        self.sink.closed(self.intercept.rename(link), cause);
    }

    fn rejected(&mut self, link: LinkId, data: &[u8]) {
        self.intercept.closing(self.sink, link);
        self.sink.rejected(self.intercept.rename(link), data);
    }
}
