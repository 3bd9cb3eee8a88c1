//! Checks peer handles, since a provider may take any number that it is given on trust.

use std::sync::atomic::{AtomicU32, Ordering};

use weft_api::{Errno, Error, PeerId, Result, headroom};

use crate::Peer;

/// A number, never zero, that handles of one endpoint do not share with another's.
pub(crate) fn stamp() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1
}

/// The stamp of each entry of an `FI_AV_TABLE`, or zero for none.
#[derive(Default)]
pub(crate) struct Peers(Vec<u32>);

impl Peers {
    /// The handle of an entry that the address vector has just given out.
    pub(crate) fn insert(&mut self, id: PeerId) -> Result<Peer> {
        let index = u32::try_from(id.0).ok().filter(|&index| index != Peer::ANY.index);
        let index = index.ok_or_else(|| Errno::ENOSPC.because("the table of peers is full"))?;
        let missing = (index as usize + 1).saturating_sub(self.0.len());
        headroom::reserve(&mut self.0, missing)?;
        self.0.resize(self.0.len() + missing, 0);
        let entry = &mut self.0[index as usize];
        if *entry == 0 {
            *entry = stamp();
        }
        Ok(Peer { index, stamp: *entry })
    }

    pub(crate) fn remove(&mut self, peer: Peer) {
        self.0[peer.index as usize] = 0;
    }

    #[inline]
    pub(crate) fn id(&self, peer: Peer) -> Result<PeerId> {
        match self.0.get(peer.index as usize) {
            Some(&stamp) if stamp == peer.stamp => Ok(PeerId(peer.index.into())),
            _ => Err(unknown(peer)),
        }
    }

    #[inline]
    pub(crate) fn handle(&self, id: PeerId) -> Option<Peer> {
        let stamp = *self.0.get(usize::try_from(id.0).ok()?)?;
        (stamp != 0).then_some(Peer { index: id.0 as u32, stamp })
    }
}

#[cold]
fn unknown(peer: Peer) -> Error {
    Errno::EINVAL.because(match peer {
        Peer::ANY => "only a receive takes Peer::ANY",
        _ => "the peer was removed, or is another endpoint's",
    })
}
