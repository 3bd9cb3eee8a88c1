//! One endpoint's rails, and the log of their losses.

use std::sync::Arc;

use weft_api::{Address, Addressing, Error, Result};
use weft_transport::Transport;

use super::subflow::Place;

pub struct RailSet {
    pub transports: Vec<Box<dyn Transport>>,
    addressing: Vec<Arc<dyn Addressing>>,
    /// For each rail, whether the user knows that it is lost. It is lost for many peers at once.
    is_lost: Vec<bool>,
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
