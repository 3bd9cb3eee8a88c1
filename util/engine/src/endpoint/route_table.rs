//! The link that requests to each peer take, by the application's number for that peer.

use weft_api::{PeerId, Result, headroom};
use weft_transport::LinkId;

use crate::link::Peer;

const NO_LINK: LinkId = LinkId(u32::MAX);

#[derive(Default)]
pub struct RouteTable {
    /// By entry of the address vector.
    heads: Vec<LinkId>,
    /// The same for each later member of scalable peers.
    members: Vec<Vec<LinkId>>,
    /// How many top bits of a number choose the member.
    member_bits: u32,
}

impl RouteTable {
    pub fn set_member_bits(&mut self, bits: u32) {
        self.member_bits = bits;
    }

    /// The number may be one that no link has.
    #[inline(always)]
    pub fn find(&self, peer: PeerId) -> Option<LinkId> {
        if let Some(&route) = self.heads.get(peer.0 as usize) {
            return Some(route);
        }
        let member = peer.0.checked_shr(64 - self.member_bits)? as usize;
        let entry = peer.0 & (u64::MAX >> self.member_bits);
        self.members.get(member.checked_sub(1)?)?.get(entry as usize).copied()
    }

    fn place(&mut self, Peer { entry, member }: Peer) -> Option<&mut LinkId> {
        let row = match usize::from(member).checked_sub(1) {
            Some(later) => self.members.get_mut(later)?,
            None => &mut self.heads,
        };
        row.get_mut(entry as usize)
    }

    pub fn get(&mut self, peer: Peer) -> Option<LinkId> {
        self.place(peer).copied().filter(|&route| route != NO_LINK)
    }

    pub fn make_room(&mut self, Peer { entry, member }: Peer) -> Result<()> {
        self.members.resize_with(self.members.len().max(member.into()), Vec::new);
        let later = usize::from(member).checked_sub(1);
        let row = later.map_or(&mut self.heads, |later| &mut self.members[later]);
        let missing = (entry as usize + 1).saturating_sub(row.len());
        headroom::reserve(row, missing)?;
        row.resize(row.len() + missing, NO_LINK);
        Ok(())
    }

    /// Gives a peer that has room a new route, and returns the old one.
    pub fn set(&mut self, peer: Peer, id: LinkId) -> Option<LinkId> {
        let old = self.get(peer);
        *self.place(peer).expect("room has been made") = id;
        old
    }

    /// If a peer's route is that link, gives it another one or none.
    pub fn replace(&mut self, peer: Peer, old: LinkId, new: Option<LinkId>) {
        if let Some(route) = self.place(peer).filter(|route| **route == old) {
            *route = new.unwrap_or(NO_LINK);
        }
    }

    /// Forgets the routes to an entry, and gives each of its members that may have had one.
    pub fn remove(&mut self, entry: u32) -> impl Iterator<Item = Peer> + use<> {
        for row in std::iter::once(&mut self.heads).chain(&mut self.members) {
            row.get_mut(entry as usize).into_iter().for_each(|route| *route = NO_LINK);
        }
        (0..=self.members.len() as u8).map(move |member| Peer { entry, member })
    }

    pub fn clear(&mut self) {
        self.heads.clear();
        self.members.iter_mut().for_each(Vec::clear);
    }
}
