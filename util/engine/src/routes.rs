//! Which link carries our requests to each peer.

use std::hash::BuildHasher;
use std::sync::Arc;

use hashbrown::HashMap;
use weft_api::{Errno, Error, PeerId, Result};
use weft_domain::AddressChange;

use crate::link::{Link, PeerAddress, Phase};
use crate::matching::NO_SOURCE;
use crate::port::{Scope, Station};
use crate::wire::{Frame, Turn, Violation};
use crate::{LinkId, Transport};

const NO_LINK: LinkId = LinkId(u32::MAX);

#[derive(Default)]
pub struct Directory {
    /// A connected endpoint's one link.
    pub only: Option<LinkId>,
    /// Whether that link has been asked for, even if it has closed since.
    pub used: bool,
    /// For each entry of the address vector, the link that our requests take.
    routes: Vec<LinkId>,
    /// Every link, ours or the peer's, oldest first.
    pub by_address: HashMap<PeerAddress, Vec<LinkId>>,
    /// The entries of the address vector that have a link.
    by_source: HashMap<u32, PeerAddress>,
    /// That of our newest route.
    pub turn: Turn,
    /// How many links there are.
    links: usize,
    /// How many links have closed.
    pub closed: u64,
    /// For collectives: what each entry of the address vector has lost.
    pub losses: HashMap<u32, Losses>,
    /// Whether the last peer to call was turned away.
    refusing: bool,
}

/// The count of closed links when messages to a peer, and from it, may last have been lost.
#[derive(Clone, Copy, Default)]
pub struct Losses {
    pub to: u64,
    pub from: u64,
}

impl Directory {
    /// The link for a peer, if there is one already. It may be `NO_LINK`, which names none.
    #[inline(always)]
    pub fn route(&self, peer: PeerId) -> Option<LinkId> {
        self.only.or_else(|| self.routes.get(peer.0 as usize).copied())
    }

    /// Takes a closed link out, and gives the others to its peer.
    pub fn remove(&mut self, id: LinkId, link: &Link) -> Vec<LinkId> {
        self.links -= 1;
        if let Some(route) = self.routes.get_mut(link.source as usize).filter(|route| **route == id)
        {
            *route = NO_LINK;
        }
        let Some(others) = self.by_address.get_mut(&link.address) else { return Vec::new() };
        others.retain(|&other| other != id);
        let others = others.clone();
        if others.is_empty() {
            self.by_address.remove(&link.address);
            self.by_source.remove(&link.source);
        }
        others
    }
}

impl Station {
    fn add_link(&mut self, id: LinkId, address: PeerAddress, source: u32) {
        if source != NO_SOURCE {
            self.directory.by_source.insert(source, address.clone());
        }
        self.directory.by_address.entry(address.clone()).or_default().push(id);
        self.directory.links += 1;
        self.links.insert(id, address, source);
    }

    /// Records the one link of a connected endpoint.
    pub fn add_only_link(&mut self, id: LinkId, address: &[u8]) {
        (self.directory.only, self.directory.used) = (Some(id), true);
        self.add_link(id, address.into(), NO_SOURCE);
    }

    fn set_source(&mut self, address: &[u8], source: u32) -> Option<PeerAddress> {
        let (address, ids) = self.directory.by_address.get_key_value(address)?;
        ids.iter().for_each(|&id| self.links[id].source = source);
        Some(address.clone())
    }

    fn take_route(&mut self, entry: u32, id: LinkId) {
        let earlier = std::mem::replace(&mut self.directory.routes[entry as usize], id);
        self.links.get_mut(earlier).into_iter().for_each(|link| link.is_route = false);
        let link = &mut self.links[id];
        if !std::mem::replace(&mut link.is_route, true) {
            self.directory.turn.number += 1;
            let alias = self.directory.by_address.hasher().hash_one(&link.address);
            link.replies.push(Frame::Route(Turn { alias, ..self.directory.turn }));
            self.mark_busy(id);
        }
    }
}

impl Scope<'_> {
    /// The link and the receive context for a peer, connecting on first use.
    #[inline]
    pub fn route(&mut self, transport: &mut dyn Transport, peer: PeerId) -> Result<(LinkId, u8)> {
        match self.station.directory.route(peer) {
            Some(id) if id != NO_LINK => Ok((id, 0)),
            _ => self.find_route(transport, peer),
        }
    }

    #[cold]
    fn find_route(&mut self, transport: &mut dyn Transport, peer: PeerId) -> Result<(LinkId, u8)> {
        let station = &mut *self.station;
        if station.connected {
            return Err(Errno::ENOTCONN.because("the endpoint is not connected"));
        }
        let (true, Some(table)) = (station.enabled, station.table) else {
            return Err(Errno::EOPBADSTATE.because("the endpoint is not enabled"));
        };
        let table = &self.resources[table];
        let entry = table.entry(peer).ok_or_else(|| unknown_peer(peer))?;
        let context = peer.0.checked_shr(64 - table.rx_ctx_bits()).unwrap_or(0);
        let context = u8::try_from(context)
            .ok()
            .filter(|&context| usize::from(context) < crate::limits::CONTEXTS);
        let context = context.ok_or_else(|| unknown_peer(peer))?;

        let index = entry as usize;
        if station.directory.routes.len() <= index {
            station.directory.routes.resize(index + 1, NO_LINK);
        }
        if station.directory.routes[index] == NO_LINK {
            let address = table.address(entry);
            // A link that the peer opened serves both ways, even where we could not open one.
            let known = station.directory.by_address.get(&*address).into_iter().flatten();
            let usable = known.copied().filter(|&id| station.links[id].phase != Phase::Abandoned);
            let id = match usable.max_by_key(|&id| station.links[id].is_route) {
                Some(id) => id,
                None => {
                    let id = transport.connect(&address)?;
                    station.add_link(id, Arc::from(&*address), entry);
                    self.resources.request_upkeep();
                    id
                }
            };
            station.take_route(entry, id);
        }
        Ok((station.directory.routes[index], context))
    }

    pub fn address_changed(&mut self, change: AddressChange) {
        let station = &mut *self.station;
        let Some(table) = station.table else { return };
        for receiver in station.all_receivers() {
            let inbox = &mut self.common.inboxes[receiver.inbox];
            inbox.stale |= !inbox.messages.is_empty();
        }
        match change {
            AddressChange::Inserted(entry) if !station.directory.by_address.is_empty() => {
                // A shared vector reports changes in batches, so the entry may be gone again.
                let table = &self.resources[table];
                if table.entry(PeerId(entry.into())).is_some()
                    && let Some(address) = station.set_source(&table.address(entry), entry)
                {
                    station.directory.by_source.insert(entry, address);
                }
            }
            AddressChange::Inserted(_) => {}
            AddressChange::Removed(entry) => {
                if let Some(route) = station.directory.routes.get_mut(entry as usize) {
                    *route = NO_LINK;
                }
                if let Some(address) = station.directory.by_source.remove(&entry) {
                    station.set_source(&address, NO_SOURCE);
                }
            }
        }
    }

    /// Adds a link that a peer has opened, and looks again at our other links to that address.
    pub fn peer_called(&mut self, id: LinkId, peer: &[u8]) {
        let station = &mut *self.station;
        let source = station.table.and_then(|table| self.resources[table].find(peer));
        let older = station.directory.by_address.get(peer).cloned().unwrap_or_default();
        station.add_link(id, peer.into(), source.unwrap_or(NO_SOURCE));
        let swamped = station.unmatched.is_swamped(station.directory.links);
        let warned = std::mem::replace(&mut station.directory.refusing, swamped);
        if swamped {
            let cause = "departed peers have left too many messages that are not received";
            if !warned {
                tracing::warn!("new peers are refused: {cause}");
            }
            return station.abandon(id, Errno::ENOBUFS.because(cause));
        }
        // Our call may never get through, as to a client behind NAT. Nothing has left on it.
        if let Some(route) =
            source.and_then(|entry| station.directory.routes.get_mut(entry as usize))
            && let Some(call) =
                station.links.get(*route).filter(|link| link.phase == Phase::Connecting)
        {
            call.queued.iter().for_each(|&slot| station.requests[slot as usize].link = id);
            station.links.swap(std::mem::replace(route, id), id);
        }
        // If the peer has restarted, a write is what shows that its old links are dead.
        for other in older {
            if matches!(self.station.links[other].phase, Phase::Idle | Phase::Busy) {
                self.repay(other);
            }
        }
    }

    /// Settles which of a peer's links is the present one.
    pub fn route_arrived(&mut self, id: LinkId, turn: Turn) -> Result<(), Violation> {
        let station = &mut *self.station;
        if station.links[id].peer_turn.replace(turn).is_some() {
            return Err("a second claim to its route");
        }
        let siblings = station.directory.by_address.get(&station.links[id].address);
        for other in siblings.cloned().into_iter().flatten().filter(|&other| other != id) {
            let Link { peer_turn: Some(rival), serial, source, .. } = station.links[other] else {
                continue;
            };
            let replaced = if rival.life != turn.life {
                // The peer has restarted. What its earlier life sent is still wanted.
                serial < station.links[id].serial
            } else if rival.alias == turn.alias {
                // It has given a link up. What is still on its way there must not take effect
                // after its later requests.
                let stale = if rival.number < turn.number { other } else { id };
                station.abandon(stale, Errno::ECONNRESET.because("the peer has given the link up"));
                stale == other
            } else {
                false
            };
            if replaced && station.directory.route(PeerId(source.into())) == Some(other) {
                station.take_route(source, id);
            }
        }
        Ok(())
    }
}

pub fn unknown_peer(peer: PeerId) -> Error {
    Errno::EINVAL.because(format!("the address vector has no entry {:#x}", peer.0))
}
