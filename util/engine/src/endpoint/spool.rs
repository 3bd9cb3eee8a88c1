//! Input that the service thread takes in for an absent application, and leaves unread.
//!
//! A sender that parts, or waits for a confirmation, needs its bytes off the transport. Under
//! `FI_PROGRESS_MANUAL` they must not reach the application's buffers yet, so they wait here, with
//! the later events of their links, for its next poll.

use hashbrown::HashMap;
use weft_api::{Error, Result, headroom};
use weft_transport::{LinkId, Sink, Ticket};

use super::sink::{EndpointSink, rejection};
use super::{EndpointMut, NoShortcuts, inbound, lifecycle};
use crate::limits::SPOOLED;

#[derive(Default)]
pub struct Spool {
    /// Oldest first.
    events: Vec<(LinkId, Event)>,
    bytes: Vec<u8>,
    /// The links that have events, and whether one of those is an end. From then on the number may
    /// be another link's, of which the engine knows nothing yet.
    links: HashMap<LinkId, bool>,
}

enum Event {
    Opened {
        peer: Vec<u8>,
        data: Vec<u8>,
    },
    /// That many more of the bytes.
    Input(usize),
    Unconfirmed(usize),
    Closed {
        cause: Error,
        data: Vec<u8>,
    },
}

impl Spool {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn len(&self) -> usize {
        self.bytes.len() + self.events.len() * size_of::<(LinkId, Event)>()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= SPOOLED
    }

    /// Whether the transport may give a new link a number that the engine still uses.
    pub fn holds_an_end(&self) -> bool {
        self.links.values().any(|&has_ended| has_ended)
    }

    fn has_ended(&self, id: LinkId) -> bool {
        self.links.get(&id) == Some(&true)
    }

    /// Says whether there was memory for the bytes.
    fn keep(&mut self, id: LinkId, bytes: &[u8]) -> bool {
        if headroom::reserve(&mut self.bytes, bytes.len()).is_err()
            || headroom::reserve(&mut self.events, 1).is_err()
        {
            return false;
        }
        self.bytes.extend_from_slice(bytes);
        self.links.entry(id).or_default();
        match self.events.last_mut() {
            Some((last, Event::Input(len))) if *last == id => *len += bytes.len(),
            _ => self.events.push((id, Event::Input(bytes.len()))),
        }
        true
    }
}

/// Hands all that is spooled to its owners.
#[cold]
#[inline(never)]
pub fn replay(endpoint: &mut EndpointMut<'_>) {
    let Spool { events, bytes, .. } = std::mem::take(&mut endpoint.state.spool);
    let mut bytes = &bytes[..];
    for (id, event) in events {
        match event {
            Event::Opened { peer, data } => lifecycle::opened(endpoint, id, &peer, &data),
            Event::Input(len) => {
                inbound::receive::<NoShortcuts>(endpoint, id, crate::memory::take(&mut bytes, len));
            }
            Event::Unconfirmed(len) => lifecycle::confirmed(endpoint, id, len),
            Event::Closed { cause, data } => lifecycle::closed(endpoint, id, cause, &data),
        }
    }
}

/// Spools bytes, and whatever must follow them. All else takes effect at once.
pub struct SpoolSink<'a>(pub EndpointMut<'a>);

impl SpoolSink<'_> {
    fn spool(&mut self) -> &mut Spool {
        &mut self.0.state.spool
    }

    fn direct(&mut self) -> EndpointSink<'_> {
        EndpointSink::new(self.0.reborrow())
    }

    fn end(&mut self, id: LinkId, cause: Error, data: &[u8]) {
        let state = &mut *self.0.state;
        let Some(has_ended) = state.spool.links.get_mut(&id) else {
            return lifecycle::closed(&mut self.0, id, cause, data);
        };
        if !std::mem::replace(has_ended, true) {
            state.links.end(id);
        }
        state.spool.events.push((id, Event::Closed { cause, data: data.to_vec() }));
    }
}

impl Sink for SpoolSink<'_> {
    fn opened(&mut self, id: LinkId, peer: &[u8], data: &[u8]) {
        if !self.spool().has_ended(id) {
            return self.direct().opened(id, peer, data);
        }
        self.spool().events.push((id, Event::Opened { peer: peer.to_vec(), data: data.to_vec() }));
    }

    fn receive(&mut self, id: LinkId, bytes: &[u8]) {
        let is_wanted = self.0.state.links.get(id).is_some_and(|link| link.is_open());
        if (is_wanted || self.spool().has_ended(id)) && !self.spool().keep(id, bytes) {
            replay(&mut self.0);
            self.direct().receive(id, bytes);
        }
    }

    fn prefers_pause(&mut self) -> bool {
        self.spool().is_full()
    }

    fn landing(&mut self, _id: LinkId) -> Option<&mut [u8]> {
        None
    }

    fn landed(&mut self, id: LinkId, len: usize) {
        if !self.spool().has_ended(id) {
            lifecycle::overran(self.0.state, id, len);
        }
    }

    fn unconfirmed(&mut self, id: LinkId, len: usize) {
        match self.spool().has_ended(id) {
            true => self.spool().events.push((id, Event::Unconfirmed(len))),
            false => self.direct().unconfirmed(id, len),
        }
    }

    fn awaits_confirmation(&mut self, id: LinkId) -> bool {
        !self.spool().has_ended(id) && self.direct().awaits_confirmation(id)
    }

    fn fetched(&mut self, id: LinkId, ticket: Ticket, outcome: Result<()>) {
        self.direct().fetched(id, ticket, outcome);
    }

    fn closed(&mut self, id: LinkId, cause: Error) {
        self.end(id, cause, &[]);
    }

    fn rejected(&mut self, id: LinkId, data: &[u8]) {
        self.end(id, rejection(), data);
    }
}
