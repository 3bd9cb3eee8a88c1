//! One endpoint inside the engine: its transport, and the state of its links and operations.

use std::sync::Arc;

use slab::Slab;
use weft_api::{Caps, Event, EventFailure, Token};
use weft_domain::{Events, Resources, TableId};

use crate::backlog::Backlog;
use crate::deliver::Delivery;
use crate::device::Devices;
use crate::inbox::{Inbox, InboxId};
use crate::link::{Links, Phase};
use crate::outbound::Request;
use crate::pause::Pause;
use crate::pool::Pool;
use crate::region::{Regions, RemoteCounters};
use crate::report::Reporter;
use crate::routes::Directory;
use crate::{LinkId, Ticket, Transport};

pub type PortId = usize;

/// The receive context that collective operations use.
pub const COLLECTIVE_CONTEXT: u8 = u8::MAX;

pub struct Port {
    pub transport: Box<dyn Transport>,
    /// Apart from the transport, so that the transport can call into it.
    pub station: Station,
}

/// What the endpoints of a domain share.
#[derive(Default)]
pub struct Common {
    pub inboxes: Slab<Inbox>,
    pub regions: Regions,
    pub pool: Pool,
    pub devices: Option<Arc<Devices>>,
}

/// One receive context, as an endpoint sees it.
#[derive(Clone, Copy)]
pub struct Receiver {
    pub inbox: InboxId,
    /// Whether the inbox is a shared context's, and outlives the endpoint.
    pub shared: bool,
    pub reporter: Reporter,
    pub counters: RemoteCounters,
}

/// Where an endpoint reports connections and joins.
#[derive(Clone)]
pub struct EventTarget {
    pub queue: Arc<Events>,
    pub token: Token,
}

#[derive(Default)]
pub struct Station {
    pub id: PortId,
    pub caps: Caps,
    /// Whether it is an `FI_EP_MSG` endpoint.
    pub connected: bool,
    pub enabled: bool,
    pub eager_limit: usize,
    /// Whether the transport may reach device memory by itself.
    pub peer_to_peer: bool,
    pub table: Option<TableId>,
    pub events: Option<EventTarget>,
    pub receivers: Vec<Receiver>,
    pub collective_receiver: Option<Receiver>,

    pub links: Links,
    pub directory: Directory,
    pub requests: Slab<Request>,
    pub deliveries: Slab<Delivery>,
    pub unmatched: Backlog,
    pub pause: Pause,
    /// Requests that the application believes sent, and that are not yet with the transport.
    pub unsent_injects: usize,

    /// The links in [`Phase::Busy`].
    pub busy: Vec<LinkId>,
    /// Calls to the transport that came up while it was calling us.
    pub errands: Vec<Errand>,
    /// Whether a direct transfer has started since the last look at that.
    pub just_fetched: bool,
    /// Polls since anything arrived.
    pub idle_polls: u32,
    /// Whether the domain waits for its descriptor instead of polling it.
    pub parked: bool,
}

#[derive(Clone, Copy)]
pub enum Errand {
    Close(LinkId),
    Revoke(Ticket),
    /// Try a direct transfer for this delivery.
    Fetch(u32),
}

impl Station {
    #[inline(always)]
    pub fn receiver(&self, context: u8) -> Option<&Receiver> {
        match self.receivers.get(usize::from(context)) {
            None if context == COLLECTIVE_CONTEXT => self.collective_receiver.as_ref(),
            receiver => receiver,
        }
    }

    pub fn all_receivers(&self) -> impl Iterator<Item = &Receiver> {
        self.receivers.iter().chain(&self.collective_receiver)
    }

    /// Notes that a link has something to write.
    #[inline]
    pub fn mark_busy(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        if link.phase == Phase::Idle {
            link.phase = Phase::Busy;
            self.busy.push(id);
        }
    }

    #[inline(always)]
    pub fn has_output(&self) -> bool {
        !self.busy.is_empty() || !self.errands.is_empty()
    }

    pub fn announce(&self, event: impl FnOnce(Token) -> Result<Event, EventFailure>) {
        let Some(EventTarget { queue, token }) = &self.events else { return };
        match event(*token) {
            Ok(event) => queue.push(event),
            Err(failure) => queue.fail(failure),
        }
    }
}

/// All that one endpoint's protocol works on.
pub struct Scope<'a> {
    pub station: &'a mut Station,
    pub common: &'a mut Common,
    pub resources: &'a mut Resources,
}

impl Port {
    #[inline(always)]
    pub fn split<'a>(
        &'a mut self,
        common: &'a mut Common,
        resources: &'a mut Resources,
    ) -> (Scope<'a>, &'a mut dyn Transport) {
        (Scope { station: &mut self.station, common, resources }, &mut *self.transport)
    }

    /// Whether all that the application believes sent, and all answers, would arrive without us.
    pub fn drained(&self) -> bool {
        let Station { unsent_injects, busy, links, enabled, .. } = &self.station;
        !enabled
            || *unsent_injects == 0
                && busy.iter().all(|&id| links[id].replies.is_empty())
                && self.transport.drained()
    }
}
