//! The sending half of a provider's `FI_EP_DGRAM` endpoint.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use weft_api::{
    AddressVector, AvFlags, Buffers, Context, Endpoint, EndpointOption, Errno, Error, Flags,
    Message, PeerId, Result, Segment,
};
use weft_lower::{Completed, LowerQueue, TransmitSlots};
use weft_transport::SharedBytes;

use crate::protocol::{Outlet, Receipt, Route};

/// The most completions in one read.
pub const BATCH: usize = 64;

pub struct EndpointOutlet {
    sends: Sends,
    addresses: Arc<dyn AddressVector>,
    /// `None` where every datagram can be injected, which saves a copy and a completion.
    queue: Option<LowerQueue>,
    /// Routes that were released while a send used them.
    retiring: Vec<Route>,
}

/// The sends under way, and what became of those that have ended.
struct Sends {
    slots: TransmitSlots,
    /// For each posted slot: its destination, and what it carries.
    posted: Vec<Option<(Route, Option<Receipt>)>>,
    /// How many of those go to each destination that has any.
    shares: HashMap<Route, usize>,
    free: usize,
    bounced: Vec<Receipt>,
    of_rma: VecDeque<Completed>,
    last_error: Option<Errno>,
}

impl Sends {
    /// A device may keep sends to a silent host for seconds. So no destination gets more slots than
    /// it leaves to the others.
    #[inline]
    fn has_room_for(&self, to: Route) -> bool {
        self.shares.get(&to).copied().unwrap_or(0) < self.free
    }

    #[inline]
    fn post(
        &mut self,
        to: Route,
        parts: [&[u8]; 3],
        receipt: Option<Receipt>,
        flags: Flags,
    ) -> Result<()> {
        if !self.has_room_for(to) {
            return Err(Errno::EAGAIN.into());
        }
        let slot = self.slots.send(&parts.map(SharedBytes::from), PeerId(to.0), flags)?;
        self.posted[slot] = Some((to, receipt));
        *self.shares.entry(to).or_default() += 1;
        self.free -= 1;
        Ok(())
    }

    #[inline]
    fn take_back(&mut self, slot: usize) -> Option<Receipt> {
        let (to, receipt) = self.posted[slot].take()?;
        self.shares.entry(to).and_replace_entry_with(|_, share| (share > 1).then(|| share - 1));
        self.free += 1;
        receipt
    }

    fn complete(&mut self, completed: Completed) {
        let (receipt, report) = match self.slots.complete(completed) {
            Ok((slot, report)) => (self.take_back(slot), report),
            // An inject has no context, and shows up only if it fails.
            Err(other) if other.context() == Context::default() => (None, other.into_report()),
            Err(other) => return self.of_rma.push_back(other),
        };
        if let Some(failure) = report.failure() {
            self.bounced.extend(receipt);
            self.log(&failure.error);
        }
    }

    /// The protocol treats every error as a loss, so each kind is only logged.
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
        let (posted, bounced, of_rma) = (vec![None; slot_count], Vec::new(), VecDeque::new());
        let (shares, free) = (HashMap::new(), slot_count);
        let sends = Sends { slots, posted, shares, free, bounced, of_rma, last_error: None };
        Self { sends, addresses, queue, retiring: Vec::new() }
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
        &self.addresses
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
        for route in std::mem::take(&mut self.retiring) {
            self.release(route);
        }
    }

    /// Takes a transmit operation that has ended in the receive queue.
    pub fn complete(&mut self, completed: Completed) {
        self.sends.complete(completed);
    }

    /// The next packet that the provider could not deliver.
    #[inline]
    pub fn take_bounced(&mut self) -> Option<Receipt> {
        self.sends.bounced.pop()
    }

    pub fn take_rma_completion(&mut self) -> Option<Completed> {
        self.sends.of_rma.pop_front()
    }

    /// Whether it holds something that no queue will announce any more.
    pub fn has_news(&self) -> bool {
        !self.sends.bounced.is_empty() || !self.sends.of_rma.is_empty()
    }

    pub fn log(&mut self, error: &Error) {
        self.sends.log(error);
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
        Ok(Route(self.addresses.insert(address, AvFlags::empty())?.0))
    }

    fn release(&mut self, route: Route) {
        if self.sends.shares.contains_key(&route) {
            self.retiring.push(route);
        } else if let Err(error) = self.addresses.remove(PeerId(route.0)) {
            self.log(&error);
        }
    }

    fn send(&mut self, to: Route, parts: [&[u8]; 3], receipt: Option<Receipt>, more: bool) -> bool {
        let flags = if more { Flags::MORE } else { Flags::empty() };
        let sent = if self.queue.is_none() {
            self.inject(to, parts, flags)
        } else {
            if !self.sends.has_room_for(to) {
                self.reap();
            }
            self.sends.post(to, parts, receipt, flags)
        };
        sent.inspect_err(|error| self.log(error)).is_ok()
    }

    fn entropy(&mut self) -> Result<[u8; 16]> {
        weft_auth::challenge()
    }
}
