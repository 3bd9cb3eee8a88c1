//! A borrow of all that posting an operation takes.

use weft_api::{Address, PeerId};

use super::completions::Completions;
use super::memory::Memory;
use super::operations::Operations;
use super::peers::STRANGER;
use super::slots::SlotId;
use super::submitter::Submitter;
use crate::raw::Parts;

pub(super) struct Posting<'a> {
    pub(super) operations: &'a mut Operations,
    pub(super) submitter: &'a mut Submitter,
    pub(super) completions: &'a mut Completions,
    pub(super) memory: &'a mut Memory,
    pub(super) parts: &'a Parts,
}

impl Posting<'_> {
    /// What a peer is known by while it comes and goes, and its numbers change.
    pub(super) fn address_of(&self, peer: PeerId) -> Option<Address> {
        let addresses = self.parts.addresses.as_deref().filter(|_| peer < STRANGER)?;
        Some(addresses.lookup(peer).unwrap_or_else(|_| peer.0.to_ne_bytes().to_vec().into()))
    }

    /// Who has sent the message that a receive has, if that is known.
    pub(super) fn sender_of(&self, id: SlotId) -> Option<Address> {
        let receive = &self.operations[id];
        match receive.source {
            STRANGER => receive.stranger.clone(),
            source => self.address_of(source.min(receive.target)),
        }
    }
}
