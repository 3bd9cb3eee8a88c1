//! Checks peer handles, since a provider may take any number that it is given on trust.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use weft_api::{Errno, Error, PeerId, Result, headroom};

use crate::Peer;
use crate::directory::Directory;

/// A number, never zero, that handles of one domain do not share with another's.
pub(crate) fn stamp() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1
}

/// Stands for a source that is in no address vector. The slot has its address.
pub(super) const STRANGER: PeerId = PeerId(u64::MAX - 1);

/// The stamp of each entry of an `FI_AV_TABLE`, or zero for none.
#[derive(Default)]
pub(crate) struct Stamps(Vec<u32>);

impl Stamps {
    pub(crate) fn set(&mut self, id: PeerId, stamp: u32) -> Result<Peer> {
        let index = u32::try_from(id.0).ok().filter(|&index| index != Peer::ANY.index);
        let index = index.ok_or_else(|| Errno::ENOSPC.because("the table of peers is full"))?;
        let missing = (index as usize + 1).saturating_sub(self.0.len());
        if missing > 0 {
            headroom::reserve(&mut self.0, missing)?;
            self.0.resize(self.0.len() + missing, 0);
        }
        self.0[index as usize] = stamp;
        Ok(Peer { index, stamp })
    }

    #[inline]
    pub(crate) fn handle(&self, id: PeerId) -> Option<Peer> {
        let stamp = *self.0.get(usize::try_from(id.0).ok()?)?;
        (stamp != 0).then_some(Peer { index: id.0 as u32, stamp })
    }
}

/// What one endpoint remembers of its [`Directory`].
pub(crate) struct Peers {
    known: Stamps,
    pub(crate) directory: Arc<Directory>,
}

impl Peers {
    pub(super) fn new(directory: Arc<Directory>) -> Self {
        Self { known: Stamps::default(), directory }
    }

    #[inline]
    pub(crate) fn id(&mut self, peer: Peer) -> Result<PeerId> {
        match self.known.0.get(peer.index as usize) {
            Some(&stamp) if stamp == peer.stamp => Ok(PeerId(peer.index.into())),
            _ => self.learn_id(peer),
        }
    }

    #[cold]
    fn learn_id(&mut self, peer: Peer) -> Result<PeerId> {
        let id = PeerId(peer.index.into());
        (self.learn(id) == Some(peer)).then_some(id).ok_or_else(|| unknown(peer))
    }

    #[inline]
    pub(crate) fn handle(&mut self, id: PeerId) -> Option<Peer> {
        if id >= STRANGER { None } else { self.known.handle(id).or_else(|| self.learn(id)) }
    }

    #[cold]
    fn learn(&mut self, id: PeerId) -> Option<Peer> {
        // Without the memory to remember it, it is looked up again.
        self.directory.handle(id).inspect(|peer| _ = self.known.set(id, peer.stamp))
    }

    pub(crate) fn forget(&mut self, id: PeerId) {
        self.known.0.get_mut(id.0 as usize).into_iter().for_each(|stamp| *stamp = 0);
    }
}

#[cold]
fn unknown(peer: Peer) -> Error {
    Errno::EINVAL.because(match peer {
        Peer::ANY => "only a receive takes Peer::ANY",
        _ => "the peer was removed, or is another endpoint's in another domain",
    })
}
