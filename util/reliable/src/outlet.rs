//! The sending half of a provider's `FI_EP_DGRAM` endpoint.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use weft_api::{
    AddressVector, AvFlags, Buffers, Context, Endpoint, EndpointOption, Errno, Error, Flags,
    Message, PeerId, Result, Segment,
};
use weft_lower::{Completed, LowerQueue, TransmitSlots};
use weft_transport::SharedBytes;

use crate::protocol::{Outlet, Receipt, Route};

/// The most completions in one read.
pub const BATCH: usize = 64;

/// How often a packet is posted again after its send queue was flushed.
const REPOSTS: u8 = 64;

/// What became of a packet with a receipt.
pub enum Fate {
    Delivered,
    /// It was sent, and is lost.
    Bounced,
    /// It was transmitted, and the device has given up.
    Failed(Error),
}

#[derive(Clone, Copy)]
struct Posted {
    to: Route,
    len: usize,
    receipt: Option<Receipt>,
    /// `None` unless it was transmitted.
    reposts_left: Option<u8>,
}

pub struct EndpointOutlet {
    sends: Sends,
    /// `None` where every datagram can be injected, which saves a copy and a completion.
    queue: Option<LowerQueue>,
}

/// What keeps a route in the address vector.
#[derive(Default)]
struct Uses {
    /// How often it has been given out and not released.
    holders: usize,
    sends: usize,
}

/// The sends under way, and what became of those that have ended.
struct Sends {
    slots: TransmitSlots,
    /// By slot.
    posted: Vec<Option<Posted>>,
    free: usize,
    addresses: Arc<dyn AddressVector>,
    /// Each has one insertion in `addresses`.
    routes: HashMap<Route, Uses>,
    /// Claimed slots, whose packets are to be posted again.
    stalled: VecDeque<usize>,
    ended: VecDeque<(Receipt, Fate)>,
    of_rma: VecDeque<Completed>,
    last_error: Option<Errno>,
}

impl Sends {
    fn hold(&mut self, address: &[u8]) -> Result<Route> {
        let peer = self.addresses.insert(address, AvFlags::empty())?;
        if self.routes.contains_key(&Route(peer.0)) {
            self.addresses.remove(peer)?;
        }
        self.routes.entry(Route(peer.0)).or_default().holders += 1;
        Ok(Route(peer.0))
    }

    /// Ends one use of a route, and with the last one the route.
    #[inline]
    fn end_use(&mut self, route: Route, count: impl FnOnce(&mut Uses) -> &mut usize) {
        let Entry::Occupied(mut uses) = self.routes.entry(route) else { return };
        *count(uses.get_mut()) -= 1;
        if let Uses { holders: 0, sends: 0 } = uses.get() {
            uses.remove();
            if let Err(error) = self.addresses.remove(PeerId(route.0)) {
                self.log(&error);
            }
        }
    }

    /// A device may keep sends to a silent host for seconds. So no destination gets more slots than
    /// it leaves to the others.
    #[inline]
    fn has_room_for(&self, to: Route) -> bool {
        self.routes.get(&to).is_some_and(|uses| uses.sends < self.free)
    }

    #[inline]
    fn post(&mut self, posted: Posted, parts: [SharedBytes<'_>; 3], flags: Flags) -> Result<()> {
        let uses = self.routes.get_mut(&posted.to).filter(|uses| uses.sends < self.free);
        let uses = uses.ok_or(Errno::EAGAIN)?;
        let slot = self.slots.send(&parts, PeerId(posted.to.0), flags)?;
        self.posted[slot] = Some(posted);
        uses.sends += 1;
        self.free -= 1;
        Ok(())
    }

    #[inline]
    fn complete(&mut self, completed: Completed) {
        let (slot, report) = match self.slots.complete(completed) {
            Ok(ended) => ended,
            // An inject has no context, and shows up only if it fails.
            Err(other) if other.context() == Context::default() => {
                return other.report().failure().into_iter().for_each(|it| self.log(&it.error));
            }
            Err(other) => return self.of_rma.push_back(other),
        };
        let failure = report.failure().map(|failure| &failure.error);
        if !failure.is_some_and(|error| self.repost(slot, error)) {
            self.end(slot, failure);
        }
    }

    /// Takes note that a slot is free again.
    #[inline]
    fn end(&mut self, slot: usize, failure: Option<&Error>) {
        let Some(Posted { to, receipt, reposts_left, .. }) = self.posted[slot].take() else {
            return;
        };
        self.end_use(to, |uses| &mut uses.sends);
        self.free += 1;
        let fate = match (failure, reposts_left) {
            (None, None) => return,
            (None, Some(_)) => Fate::Delivered,
            (Some(_), None) => Fate::Bounced,
            (Some(error), Some(_)) => Fate::Failed(error.clone()),
        };
        self.ended.extend(receipt.map(|receipt| (receipt, fate)));
    }

    /// A packet waits for a receiver that is not ready as long as its link lasts. And a read or a
    /// write whose region has closed stops the send queue, and flushes all in it.
    #[cold]
    fn repost(&mut self, slot: usize, error: &Error) -> bool {
        self.log(error);
        let Some(Posted { to, reposts_left: Some(left @ 1..), .. }) = &mut self.posted[slot] else {
            return false;
        };
        let is_due = match error.errno() {
            Errno::ENORX => self.routes[&*to].holders > 0,
            Errno::ECANCELED => {
                *left -= 1;
                true
            }
            _ => false,
        };
        if is_due {
            self.slots.reclaim(slot);
            self.stalled.push_back(slot);
        }
        is_due
    }

    #[cold]
    fn post_stalled(&mut self) {
        for _ in 0..self.stalled.len() {
            let Some(slot) = self.stalled.pop_front() else { break };
            let Posted { to, len, .. } = self.posted[slot].expect("it has kept its place");
            match self.slots.post(slot, len, PeerId(to.0), Flags::empty()) {
                Ok(()) => {}
                Err(error) if error.errno() == Errno::EAGAIN => self.stalled.push_back(slot),
                Err(error) => {
                    self.slots.release(slot);
                    self.end(slot, Some(&error));
                }
            }
        }
    }

    /// Logs each kind of error once in a row.
    #[cold]
    fn log(&mut self, error: &Error) {
        if error.errno() != Errno::EAGAIN && self.last_error != Some(error.errno()) {
            self.last_error = Some(error.errno());
            tracing::info!("the datagram provider reports: {error}");
        }
    }
}

impl EndpointOutlet {
    pub fn new(
        slots: TransmitSlots,
        slot_count: usize,
        addresses: Arc<dyn AddressVector>,
        queue: Option<LowerQueue>,
    ) -> Self {
        let sends = Sends {
            slots,
            posted: vec![None; slot_count],
            free: slot_count,
            addresses,
            routes: HashMap::new(),
            stalled: VecDeque::with_capacity(slot_count),
            ended: VecDeque::with_capacity(slot_count),
            of_rma: VecDeque::new(),
            last_error: None,
        };
        Self { sends, queue }
    }

    #[inline]
    pub fn endpoint(&self) -> Result<&dyn Endpoint> {
        self.sends.slots.endpoint()
    }

    /// Sets a switch that the provider need not have.
    pub fn switch(&self, option: EndpointOption, is_on: bool) -> Result<()> {
        match self.sends.slots.endpoint()?.set_option(option, is_on.into()) {
            Err(error) if [Errno::ENOPROTOOPT, Errno::ENOSYS].contains(&error.errno()) => Ok(()),
            outcome => outcome,
        }
    }

    pub fn addresses(&self) -> &Arc<dyn AddressVector> {
        &self.sends.addresses
    }

    pub fn queue(&self) -> Option<&LowerQueue> {
        self.queue.as_ref()
    }

    /// Takes back the slots of finished sends.
    #[inline]
    pub fn reap(&mut self) {
        while let Some(queue) = &self.queue {
            let mut failed = false;
            let count = queue.read::<BATCH>(|completed| {
                failed = completed.report().failure().is_some();
                self.sends.complete(completed);
            });
            // Completions may wait behind failures, or behind a full batch.
            if count < BATCH && !failed {
                break;
            }
        }
        if !self.sends.stalled.is_empty() {
            self.sends.post_stalled();
        }
    }

    /// Takes a transmit operation that has ended in the receive queue.
    pub fn complete(&mut self, completed: Completed) {
        self.sends.complete(completed);
    }

    #[inline]
    pub fn take_ended(&mut self) -> Option<(Receipt, Fate)> {
        self.sends.ended.pop_front()
    }

    /// Whether the provider has given back every send.
    pub fn is_idle(&self) -> bool {
        self.sends.free == self.sends.posted.len()
    }

    pub fn take_rma_completion(&mut self) -> Option<Completed> {
        self.sends.of_rma.pop_front()
    }

    /// Whether it holds something that no queue will announce any more.
    pub fn has_news(&self) -> bool {
        !self.sends.ended.is_empty()
            || !self.sends.stalled.is_empty()
            || !self.sends.of_rma.is_empty()
    }

    pub fn log(&mut self, error: &Error) {
        self.sends.log(error);
    }

    #[inline]
    fn post(
        &mut self,
        (to, parts): (Route, [SharedBytes<'_>; 3]),
        (receipt, reposts_left): (Option<Receipt>, Option<u8>),
        more: bool,
    ) -> bool {
        if !self.sends.has_room_for(to) {
            self.reap();
        }
        let len = parts.iter().map(|part| part.len()).sum();
        let flags = if more { Flags::MORE } else { Flags::empty() };
        let posted = Posted { to, len, receipt, reposts_left };
        self.sends.post(posted, parts, flags).inspect_err(|error| self.log(error)).is_ok()
    }

    fn inject(&self, to: Route, parts: [&[u8]; 3], flags: Flags) -> Result<()> {
        let segments = parts.map(Segment::from);
        let count = parts.iter().rposition(|part| !part.is_empty()).map_or(0, |last| last + 1);
        let buffers = Buffers::new(&segments[..count]);
        let mut message = Message::new(buffers, PeerId(to.0), Context::default());
        message.flags = flags | Flags::INJECT | Flags::SILENT;
        // SAFETY: an injected payload is only read, and only during the call.
        unsafe { self.sends.slots.endpoint()?.send(&message) }
    }
}

impl Outlet for EndpointOutlet {
    fn route(&mut self, address: &[u8]) -> Result<Route> {
        self.sends.hold(address)
    }

    fn release(&mut self, route: Route) {
        self.sends.end_use(route, |uses| &mut uses.holders);
    }

    fn send(&mut self, to: Route, parts: [&[u8]; 3], receipt: Option<Receipt>, more: bool) -> bool {
        if self.queue.is_some() {
            return self.post((to, parts.map(SharedBytes::from)), (receipt, None), more);
        }
        let flags = if more { Flags::MORE } else { Flags::empty() };
        self.inject(to, parts, flags).inspect_err(|error| self.log(error)).is_ok()
    }

    fn transmit(
        &mut self,
        to: Route,
        parts: [SharedBytes<'_>; 3],
        receipt: Receipt,
        more: bool,
    ) -> bool {
        self.post((to, parts), (Some(receipt), Some(REPOSTS)), more)
    }

    /// A read of the queue posts what was held back, at the latest one that finds nothing.
    fn flush(&mut self) {
        let Some(queue) = &self.queue else { return };
        while queue.read::<BATCH>(|completed| self.sends.complete(completed)) > 0 {}
    }

    fn entropy(&mut self) -> Result<[u8; 16]> {
        weft_auth::challenge()
    }
}
