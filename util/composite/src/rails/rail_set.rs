//! One endpoint's rails, and the log of their losses.

use std::sync::Arc;

use weft_api::{Address, Addressing, Error, Result};
use weft_transport::{RemoteMemory, Start, Ticket, Transfer, Transport};

use super::mask::RailMask;
use super::subflow::Place;

pub struct RailSet {
    pub transports: Vec<Box<dyn Transport>>,
    addressing: Vec<Arc<dyn Addressing>>,
    /// For each rail, whether the user knows that it is lost. It is lost for many peers at once.
    is_lost: Vec<bool>,
    /// The rails that hold transfers back for a batch.
    unflushed: RailMask,
    /// How many warnings there have been.
    #[cfg(test)]
    pub warnings: usize,
}

impl RailSet {
    pub fn new(transports: Vec<Box<dyn Transport>>, addressing: Vec<Arc<dyn Addressing>>) -> Self {
        Self {
            is_lost: vec![false; transports.len()],
            transports,
            addressing,
            unflushed: RailMask::default(),
            #[cfg(test)]
            warnings: 0,
        }
    }

    /// The addresses of all but the main one.
    pub fn further_addresses(&self) -> Vec<Address> {
        self.transports[1..].iter().map(|rail| rail.address()).collect()
    }

    /// Calls an address that a peer has given.
    pub fn dial(&mut self, rail: usize, address: &[u8]) -> Result<Place> {
        let address = self.addressing[rail].canonical(address)?;
        Ok((rail, self.transports[rail].connect(&address)?))
    }

    pub fn all_have_planes(&mut self) -> bool {
        self.transports.iter_mut().all(|rail| rail.remote_memory().is_some())
    }

    pub fn plane(&mut self, rail: usize) -> &mut dyn RemoteMemory {
        self.transports[rail].remote_memory().expect("the rails have a plane only if each has")
    }

    /// Starts a transfer, which may wait for [`flush_transfers`](Self::flush_transfers).
    ///
    /// # Safety
    /// As for [`RemoteMemory::start`].
    #[expect(unsafe_code, reason = "it hands the application's memory on to a rail")]
    pub unsafe fn start(&mut self, place: Place, ticket: Ticket, transfer: Transfer<'_>) -> Start {
        self.unflushed = self.unflushed | RailMask::only(place.0);
        // SAFETY: the caller's promise.
        unsafe { self.plane(place.0).start(place.1, ticket, transfer) }
    }

    #[inline]
    pub fn flush_transfers(&mut self) {
        std::mem::take(&mut self.unflushed)
            .iter()
            .for_each(|rail| _ = self.transports[rail].flush());
    }

    pub fn log_loss(&mut self, rail: usize, peer: &[u8], cause: &Error) {
        let name = self.name(rail, peer);
        if std::mem::replace(&mut self.is_lost[rail], true) {
            return tracing::info!("{name} is lost: {cause}");
        }
        tracing::warn!("{name} is lost, and the link goes on without it: {cause}");
        #[cfg(test)]
        {
            self.warnings += 1;
        }
    }

    pub fn log_return(&mut self, rail: usize, peer: &[u8]) {
        self.is_lost[rail] = false;
        tracing::info!("{} is back", self.name(rail, peer));
    }

    fn name(&self, rail: usize, peer: &[u8]) -> String {
        let own = self.addressing[rail].display(&self.transports[rail].address());
        format!("rail {rail} ({own}) to {}", self.addressing[0].display(peer))
    }
}
