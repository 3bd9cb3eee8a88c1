//! Which link carries our requests to each peer.
//!
//! Several links may join the same two endpoints: both called at once, or one has restarted or
//! given a link up. Each side sends its requests on one of them, its *route*, and claims that with
//! a `Route` frame.

use std::hash::BuildHasher;

use hashbrown::HashMap;
use weft_api::{Errno, Error, PeerId, Result};
use weft_transport::{LinkId, Transport};

use crate::completion::NO_SOURCE;
use crate::link::{Link, Links, PeerAddress};
use crate::wire::{Frame, RouteClaim, Violation};

const NO_LINK: LinkId = LinkId(u32::MAX);

pub struct Routes {
    /// A connected endpoint's one link.
    only: Option<LinkId>,
    /// Whether that link has been asked for, even if it has closed since.
    has_connected: bool,
    /// For each entry of the address vector, the link that our requests take.
    by_entry: Vec<LinkId>,
    /// Every other link, ours or the peer's, oldest first.
    by_address: HashMap<PeerAddress, Vec<Sibling>>,
    /// The entries of the address vector that have a link.
    by_source: HashMap<u32, PeerAddress>,
    /// Our claim to our newest route.
    claim: RouteClaim,
    /// How many links to entries of the address vector have closed.
    closed: u64,
    /// For collectives: what each entry of the address vector has lost.
    losses: HashMap<u32, Losses>,
}

/// One of the links to an address.
#[derive(Clone)]
struct Sibling {
    id: LinkId,
    /// Whether our requests take it.
    is_route: bool,
    /// Set if the peer's do.
    peer_claim: Option<RouteClaim>,
    /// Until then, the peer's claims to links that have closed. Its own may turn out to be older.
    closed_claims: Vec<RouteClaim>,
}

/// The count of closed links when messages to a peer, and from it, may last have been lost.
#[derive(Clone, Copy, Default)]
pub struct Losses {
    pub to: u64,
    pub from: u64,
}

/// What the end of a link means for its peer.
pub struct Ended {
    /// Whether the peer has no other link.
    pub was_last: bool,
    /// Whether messages to the peer, and from it, may have been lost.
    pub lost_to: bool,
    pub lost_from: bool,
}

impl Routes {
    pub(super) fn new(incarnation: u64) -> Self {
        Self {
            only: None,
            has_connected: false,
            by_entry: Vec::new(),
            by_address: HashMap::new(),
            by_source: HashMap::new(),
            claim: RouteClaim { incarnation, ..RouteClaim::default() },
            closed: 0,
            losses: HashMap::new(),
        }
    }

    /// The route to a peer's first context. The number may be one that no link has.
    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<LinkId> {
        self.only.or_else(|| self.by_entry.get(peer.0 as usize).copied())
    }

    pub fn only(&self) -> Option<LinkId> {
        self.only
    }

    pub fn has_connected(&self) -> bool {
        self.has_connected
    }

    /// Adds the one link of a connected endpoint.
    pub fn add_only(&mut self, links: &mut Links, id: LinkId, address: &[u8]) -> Result<()> {
        assert!(!self.has_connected);
        links.insert(id, address.into(), NO_SOURCE)?;
        (self.only, self.has_connected) = (Some(id), true);
        Ok(())
    }

    /// Adds a link that we are dialling, or that a peer has opened.
    pub(super) fn add(
        &mut self,
        links: &mut Links,
        id: LinkId,
        address: &[u8],
        source: u32,
    ) -> Result<()> {
        let address = PeerAddress::from(address);
        links.insert(id, address.clone(), source)?;
        if source != NO_SOURCE {
            self.by_source.insert(source, address.clone());
        }
        let sibling = Sibling { id, is_route: false, peer_claim: None, closed_claims: Vec::new() };
        self.by_address.entry(address).or_default().push(sibling);
        Ok(())
    }

    fn siblings(&self, address: &[u8]) -> &[Sibling] {
        self.by_address.get(address).map_or(&[], Vec::as_slice)
    }

    /// The route to an entry of the address vector, and whether a new link was dialled for it.
    pub(super) fn find_or_dial(
        &mut self,
        (links, transport): (&mut Links, &mut dyn Transport),
        entry: u32,
        address: &[u8],
    ) -> Result<(LinkId, bool)> {
        if self.by_entry.len() <= entry as usize {
            self.by_entry.resize(entry as usize + 1, NO_LINK);
        }
        if self.by_entry[entry as usize] != NO_LINK {
            return Ok((self.by_entry[entry as usize], false));
        }
        // A link that the peer opened serves both ways, even where we could not open one.
        let usable = self.siblings(address).iter().filter(|known| !links[known.id].is_abandoned());
        let known = usable.max_by_key(|known| known.is_route).map(|known| known.id);
        let id = match known {
            Some(id) => id,
            None => {
                let id = transport.connect(address)?;
                self.add(links, id, address, entry).map(|()| id)?
            }
        };
        self.claim_route(links, entry, id);
        Ok((id, known.is_none()))
    }

    fn claim_route(&mut self, links: &mut Links, entry: u32, id: LinkId) {
        let earlier = std::mem::replace(&mut self.by_entry[entry as usize], id);
        let address = links[id].address().clone();
        let alias = self.by_address.hasher().hash_one(&address);
        for sibling in self.by_address.get_mut(&address).into_iter().flatten() {
            if sibling.id == id && !std::mem::replace(&mut sibling.is_route, true) {
                self.claim.number += 1;
                links.reply(id, Frame::Route(RouteClaim { alias, ..self.claim }));
            } else if sibling.id == earlier {
                sibling.is_route = false;
            }
        }
    }

    /// Looks again at our other links to the peer that has just opened this one.
    pub(super) fn prefer_incoming(&mut self, links: &mut Links, id: LinkId) {
        let route = self.by_entry.get_mut(links[id].source() as usize);
        let siblings = self.by_address.get_mut(links[id].address()).expect("it has been added");
        // Our call may never get through, as to a client behind NAT. Nothing has left on it.
        if let Some(route) = route
            && let Some(call) = siblings.iter().position(|sibling| sibling.id == *route)
            && links[*route].is_connecting()
        {
            links.swap(std::mem::replace(route, id), id);
            siblings[call].is_route = false;
            siblings.last_mut().expect("it is the newest").is_route = true;
        }
        // If the peer has restarted, a write is what shows that its old links are dead.
        for older in siblings {
            if links[older.id].is_open() {
                links.repay(older.id);
            }
        }
    }

    /// Settles which of a peer's links is the present one.
    pub(super) fn claim_arrived(
        &mut self,
        links: &mut Links,
        id: LinkId,
        claim: RouteClaim,
    ) -> Result<(), Violation> {
        let mut siblings = self.by_address.get_mut(links[id].address()).into_iter().flatten();
        let Some(own) = siblings.find(|sibling| sibling.id == id) else { return Ok(()) };
        if own.peer_claim.replace(claim).is_some() {
            return Err("a second claim to its route");
        }
        if std::mem::take(&mut own.closed_claims).iter().any(|rival| rival.supersedes(claim)) {
            links.abandon(id, given_up());
            return Ok(());
        }
        for Sibling { id: other, peer_claim, .. } in self.siblings(links[id].address()).to_vec() {
            let Some(rival) = peer_claim.filter(|_| other != id) else { continue };
            let is_replaced = if rival.incarnation != claim.incarnation {
                // The peer has restarted. What its earlier life sent is still wanted.
                links[other].serial().is_before(links[id].serial())
            } else if rival.alias == claim.alias {
                // It has given a link up. What is still on its way there must not take effect
                // after its later requests.
                let stale = if rival.number < claim.number { other } else { id };
                links.abandon(stale, given_up());
                stale == other
            } else {
                false
            };
            let source = links[other].source();
            if is_replaced && self.by_entry.get(source as usize) == Some(&other) {
                self.claim_route(links, source, id);
            }
        }
        Ok(())
    }

    /// Forgets a link that has closed.
    pub(super) fn remove(
        &mut self,
        links: &mut Links,
        id: LinkId,
        link: &Link,
        cause: &Error,
    ) -> Ended {
        if self.only.take_if(|only| *only == id).is_some() {
            return Ended { was_last: true, lost_to: true, lost_from: true };
        }
        if let Some(route) =
            self.by_entry.get_mut(link.source() as usize).filter(|route| **route == id)
        {
            *route = NO_LINK;
        }
        let others = self.by_address.get_mut(link.address()).expect("every link is listed");
        let place =
            others.iter().position(|sibling| sibling.id == id).expect("every link is listed");
        let Sibling { is_route, peer_claim, .. } = others.remove(place);
        let was_last = others.is_empty();
        if let Some(claim) = peer_claim {
            for other in others.iter_mut().filter(|other| other.peer_claim.is_none()) {
                other.closed_claims.retain(|&older| !claim.supersedes(older));
                other.closed_claims.push(claim);
            }
        }
        // The peer's claim to the link may have been lost too, unless it has claimed another.
        let lost_from =
            peer_claim.is_some() || others.iter().all(|other| other.peer_claim.is_none());
        // A call that nothing waits on must not hide the peer's end.
        if others.iter().all(|other| links[other.id].is_connecting() && !other.is_route) {
            others.iter().for_each(|other| links.abandon(other.id, cause.clone()));
        }
        if was_last {
            self.by_address.remove(link.address());
            self.by_source.remove(&link.source());
        }
        Ended { was_last, lost_to: was_last || is_route, lost_from }
    }

    /// Records, for collectives, what the end of a link to that source has lost.
    pub(super) fn note_losses(&mut self, source: u32, ended: &Ended) {
        self.closed += 1;
        let losses = self.losses.entry(source).or_default();
        losses.to = if ended.lost_to { self.closed } else { losses.to };
        losses.from = if ended.lost_from { self.closed } else { losses.from };
    }

    /// How many links have closed. [`Losses`] are dated by this count.
    pub fn closed(&self) -> u64 {
        self.closed
    }

    pub fn losses(&self, source: u32) -> Losses {
        self.losses.get(&source).copied().unwrap_or_default()
    }

    pub(super) fn has_links(&self) -> bool {
        !self.by_address.is_empty()
    }

    pub(super) fn entry_inserted(&mut self, links: &mut Links, entry: u32, address: &[u8]) {
        if let Some((address, siblings)) = self.by_address.get_key_value(address) {
            siblings.iter().for_each(|sibling| links[sibling.id].set_source(entry));
            self.by_source.insert(entry, address.clone());
        }
    }

    pub(super) fn entry_removed(&mut self, links: &mut Links, entry: u32) {
        if let Some(route) = self.by_entry.get_mut(entry as usize) {
            *route = NO_LINK;
        }
        if let Some(address) = self.by_source.remove(&entry) {
            self.siblings(&address)
                .iter()
                .for_each(|sibling| links[sibling.id].set_source(NO_SOURCE));
        }
    }
}

fn given_up() -> Error {
    Errno::ECONNRESET.because("the peer has given the link up")
}
