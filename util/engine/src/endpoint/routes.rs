//! Which link carries our requests to each peer.
//!
//! Several links may join the same two endpoints: both called at once, or one has restarted or
//! given a link up. Each side sends its requests on one of them, its *route*, and claims that with
//! a `Route` frame.
//!
//! A scalable endpoint is a *family* of endpoints with one name, which is the address of its first
//! member, the *head*. Each member is a peer of its own here, but all are one source of messages.

use std::hash::BuildHasher;
use std::time::Instant;

use hashbrown::{HashMap, HashSet};
use weft_api::{Errno, Error, PeerId, Result, headroom};
use weft_transport::{LinkId, Transport};

use super::ledger::{Account, Ledger};
use super::route_table::RouteTable;
use crate::completion::NO_SOURCE;
use crate::link::{Credits, Link, Links, Peer, PeerAddress};
use crate::wire::{Frame, RouteClaim, Violation};

/// About what a link costs the engine and its transport.
const LINK_BYTES: usize = 16 << 10;
/// How many links in a row may break before a claim is answered, and still be followed by a probe.
const PROBES: u8 = 8;

pub struct Routes {
    /// A connected endpoint's one link.
    only: Option<LinkId>,
    /// The same, while requests may be posted to it.
    only_route: Option<LinkId>,
    /// Whether that link has been asked for, even if it has closed since.
    has_connected: bool,
    table: RouteTable,
    /// Every other link, ours or the peer's, oldest first.
    by_address: HashMap<PeerAddress, Vec<Sibling>>,
    /// The names of the entries of the address vector that have a link.
    by_source: HashMap<u32, PeerAddress>,
    /// For each name, the addresses of its later members that have a link.
    members: HashMap<PeerAddress, Vec<PeerAddress>>,
    /// The links that strangers have opened, and may yet say that they are members.
    unnamed: Vec<LinkId>,
    /// The entries whose last links have closed, and why.
    gone: Vec<(u32, Error)>,
    /// What each link is told first, if this endpoint is in a family.
    kinship: Option<Kinship>,
    /// The entries whose heads have been called to learn of their members, and when, or why that
    /// failed.
    inquiries: HashMap<u32, Result<Instant>>,
    /// When the one began that the last post has found unanswered.
    awaited: Option<Instant>,
    /// Our claim to our newest route.
    claim: RouteClaim,
    ledger: Ledger,
    /// The entries whose peer closed or reset its last link, and has opened none since.
    departed: HashSet<u32>,
    /// How many links to entries of the address vector have closed.
    closed: u64,
    /// For collectives: what each entry of the address vector has lost.
    losses: HashMap<u32, Losses>,
}

/// An endpoint's place in its family.
pub enum Kinship {
    /// With the addresses of the later members that receive.
    Head(Vec<PeerAddress>),
    /// With its number, and the family's name.
    Member(u8, PeerAddress),
}

/// One of the links to an address.
#[derive(Clone)]
struct Sibling {
    id: LinkId,
    /// Whether it is the peer's call.
    is_incoming: bool,
    /// Whether our requests take it.
    is_route: bool,
    /// If so, what went on the routes before it.
    earlier: Account,
    /// Whether they did, and the claim to the next route counts them.
    is_counted: bool,
    /// Whether it is our call, whose requests have moved to the peer's.
    was_overtaken: bool,
    /// Whether another link to the peer has ended without a word that the peer stays.
    has_outlived: bool,
    /// Set if the peer's requests take it.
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
#[derive(Default)]
pub struct Ended {
    /// Whether no member of the peer has another link.
    pub is_peer_gone: bool,
    /// Whether messages to the peer, and from it, may have been lost.
    pub lost_to: bool,
    pub lost_from: bool,
    /// Whether reported sends are unacknowledged, and no later link will settle what became of them.
    pub is_unsettled: bool,
    /// The same for those that may have been meant for a successor of the peer.
    pub drops_doubt: bool,
    /// Whether only another link can tell what was lost.
    pub needs_probe: bool,
    /// Our calls to the peer that nothing waits on, if they are all that is left. They may have
    /// been answered, and hold the peer's last messages.
    pub idle_calls: Vec<LinkId>,
}

impl Routes {
    pub(super) fn new(incarnation: u64) -> Self {
        Self {
            only: None,
            only_route: None,
            has_connected: false,
            table: RouteTable::default(),
            by_address: HashMap::new(),
            by_source: HashMap::new(),
            members: HashMap::new(),
            unnamed: Vec::new(),
            gone: Vec::new(),
            kinship: None,
            inquiries: HashMap::new(),
            awaited: None,
            claim: RouteClaim { incarnation, ..RouteClaim::default() },
            ledger: Ledger::default(),
            departed: HashSet::new(),
            closed: 0,
            losses: HashMap::new(),
        }
    }

    /// The route to a peer. The number may be one that no link has.
    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<LinkId> {
        self.only_route.or_else(|| self.table.find(peer))
    }

    /// Leaves every post without a route, so that it dials.
    pub(super) fn turn_posts_away(&mut self) {
        self.only_route = None;
        self.table.clear();
    }

    pub fn set_kinship(&mut self, kinship: Kinship) {
        self.kinship = Some(kinship);
    }

    pub fn incarnation(&self) -> u64 {
        self.claim.incarnation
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
        links.insert(id, (address.into(), NO_SOURCE), Credits::WINDOW)?;
        (self.only, self.only_route, self.has_connected) = (Some(id), Some(id), true);
        Ok(())
    }

    /// Adds a link that a peer has opened. `source` is the entry of its address.
    pub(super) fn add_incoming(
        &mut self,
        links: &mut Links,
        id: LinkId,
        address: &[u8],
        source: u32,
    ) -> Result<()> {
        let identity = match self.siblings(address).first().map(|known| &links[known.id]) {
            Some(known) => (known.name().clone(), known.peer()),
            None => (address.into(), Peer::head(source)),
        };
        self.add(links, id, address, identity)?;
        links.note_accepted();
        self.sibling_mut(links, id).expect("it has been added").is_incoming = true;
        self.unnamed.extend((links[id].source() == NO_SOURCE).then_some(id));
        Ok(())
    }

    fn add(
        &mut self,
        links: &mut Links,
        id: LinkId,
        address: &[u8],
        (name, peer): (PeerAddress, Peer),
    ) -> Result<()> {
        let address = if *name == *address { name.clone() } else { address.into() };
        links.insert(id, (address.clone(), peer.entry), Credits::FIRST)?;
        self.identify(&mut links[id], (name, peer));
        let mut say = |number, is_sender, address: &[u8]| {
            links.reply(id, Frame::Member { number, is_sender, address });
        };
        match &self.kinship {
            Some(Kinship::Head(others)) => {
                say(0, true, &[]);
                (1..).zip(others).for_each(|(at, it)| say(at, false, it))
            }
            Some(Kinship::Member(number, name)) => say(*number, true, name),
            None => {}
        }
        let earlier = Account::default();
        let sibling = Sibling {
            id,
            is_incoming: false,
            is_route: false,
            earlier,
            is_counted: false,
            was_overtaken: false,
            has_outlived: false,
            peer_claim: None,
            closed_claims: Vec::new(),
        };
        self.by_address.entry(address).or_default().push(sibling);
        Ok(())
    }

    fn siblings(&self, address: &[u8]) -> &[Sibling] {
        self.by_address.get(address).map_or(&[], Vec::as_slice)
    }

    pub(super) fn links_to(&self, address: &[u8]) -> impl Iterator<Item = LinkId> {
        self.siblings(address).iter().map(|sibling| sibling.id)
    }

    pub(super) fn has_closing_link(&self, links: &Links, address: &[u8]) -> bool {
        self.siblings(address).iter().any(|sibling| links[sibling.id].is_abandoned())
    }

    fn identify(&mut self, link: &mut Link, (name, peer): (PeerAddress, Peer)) {
        if peer.entry != NO_SOURCE {
            self.by_source.insert(peer.entry, name.clone());
        }
        if peer.member > 0 {
            let members = self.members.entry(name.clone()).or_default();
            members.extend((!members.contains(link.address())).then(|| link.address().clone()));
        }
        link.set_identity(name, peer);
    }

    /// The caller on a link says which member of which family it is. Returns whether that is news.
    pub(super) fn name_arrived(
        &mut self,
        links: &mut Links,
        id: LinkId,
        (name, peer): (&[u8], Peer),
    ) -> bool {
        let siblings = self.siblings(links[id].address()).to_vec();
        // A peer that we have called keeps the name that we know it by.
        let is_known = links[id].peer().member > 0 || siblings.iter().any(|it| it.is_route);
        if is_known || siblings.is_empty() {
            return false;
        }
        // The address may be in the vector as that of an endpoint which has gone.
        self.by_source.remove(&links[id].source());
        let name = PeerAddress::from(name);
        siblings.iter().for_each(|it| self.identify(&mut links[it.id], (name.clone(), peer)));
        true
    }

    /// A link's peer has said all about itself.
    pub(super) fn note_introduction(&mut self, id: LinkId) {
        self.unnamed.retain(|&unnamed| unnamed != id);
    }

    /// The entries that have lost the last link to any of their members, with the causes. That is
    /// not known while a caller has yet to say whose member it is.
    pub(super) fn take_gone(&mut self) -> Vec<(u32, Error)> {
        let mut gone =
            if self.unnamed.is_empty() { std::mem::take(&mut self.gone) } else { Vec::new() };
        gone.retain(|(entry, _)| !self.by_source.contains_key(entry));
        gone
    }

    pub(super) fn note_gone(&mut self, entry: u32, cause: Error) {
        self.gone.push((entry, cause));
    }

    /// The links to all members of one endpoint.
    fn links_named(&self, links: &Links, name: &[u8]) -> Vec<LinkId> {
        let members = self.members.get(name).into_iter().flatten().map(|address| &**address);
        let all = std::iter::once(name).chain(members).flat_map(|address| self.links_to(address));
        all.filter(|&id| **links[id].name() == *name).collect()
    }

    /// The same for an entry of the address vector.
    pub(super) fn links_of(&self, links: &Links, entry: u32) -> Vec<LinkId> {
        self.by_source.get(&entry).map_or(Vec::new(), |name| self.links_named(links, name))
    }

    pub(super) fn has_link_to(&self, links: &Links, address: &[u8]) -> bool {
        self.siblings(address).iter().any(|known| links[known.id].is_usable())
    }

    /// The route to a peer with that name, and whether a new link was dialled for it. That of a
    /// later member is `None` until its head has said where it is.
    pub(super) fn resolve(
        &mut self,
        (links, transport): (&mut Links, &mut dyn Transport),
        (peer, member_bits): (Peer, u32),
        name: &[u8],
    ) -> Result<(Option<LinkId>, bool)> {
        self.table.set_member_bits(member_bits);
        let inquiry = (peer.member > 0).then(|| self.inquiries.remove(&peer.entry));
        let since = inquiry.flatten().transpose()?;
        let (head, has_dialled) =
            self.find_or_dial((links, transport), Peer::head(peer.entry), (name, name))?;
        if peer.member == 0 {
            return Ok((Some(head), has_dialled));
        }
        if links[head].sender.grants.are_allowed().is_none() || links[head].is_abandoned() {
            self.inquiries
                .insert(peer.entry, Ok(*self.awaited.insert(since.unwrap_or_else(Instant::now))));
            return Ok((None, has_dialled));
        }
        let Some(address) = links[head].member_address(peer.member).cloned() else {
            let fault = format!("the peer has no receive context {}", peer.member);
            return Err(Errno::EADDRNOTAVAIL.because(fault));
        };
        if let Some(probe) = self.table.get(peer).filter(|&id| *links[id].address() != address) {
            self.withdraw(links, probe);
        }
        let (id, has_dialled) = self.find_or_dial((links, transport), peer, (name, &address))?;
        Ok((Some(id), has_dialled))
    }

    /// If a post has just been refused for want of a member's address, since when that is asked for.
    pub fn take_awaited(&mut self) -> Option<Instant> {
        self.awaited.take()
    }

    /// The route to a peer whose address is known, and whether a new link was dialled for it.
    pub(super) fn find_or_dial(
        &mut self,
        (links, transport): (&mut Links, &mut dyn Transport),
        peer: Peer,
        (name, address): (&[u8], &[u8]),
    ) -> Result<(LinkId, bool)> {
        self.table.make_room(peer)?;
        if let Some(route) = self.table.get(peer) {
            return Ok((route, false));
        }
        // A link that the peer opened serves both ways, even where we could not open one.
        let usable = self.siblings(address).iter().filter(|known| !links[known.id].is_abandoned());
        let known = usable.max_by_key(|known| known.is_route).map(|known| known.id);
        let id = match known {
            Some(id) if links[id].peer() == peer => id,
            // It has yet to say which member it is, or we to hear of its entry.
            Some(id) if links[id].source() == NO_SOURCE => {
                self.identify(&mut links[id], (name.into(), peer));
                id
            }
            Some(_) => return Err(Errno::EADDRINUSE.because("another peer has its address now")),
            None => {
                headroom::charge(LINK_BYTES)?;
                let id = transport.connect(address)?;
                self.add(links, id, address, (name.into(), peer)).map(|()| id)?
            }
        };
        self.claim_route(links, (peer, id), self.ledger.account(peer));
        Ok((id, known.is_none()))
    }

    fn claim_route(&mut self, links: &mut Links, (peer, id): (Peer, LinkId), account: Account) {
        let earlier = self.table.set(peer, id);
        let address = links[id].address().clone();
        let alias = self.by_address.hasher().hash_one(&address);
        for sibling in self.by_address.get_mut(&address).into_iter().flatten() {
            if sibling.id == id && !std::mem::replace(&mut sibling.is_route, true) {
                self.claim.number += 1;
                sibling.earlier = account;
                let claim = RouteClaim { alias, earlier: account.tally, ..self.claim };
                links.reply(id, Frame::Route(claim));
                if account.is_open {
                    // Requests on the earlier link may take effect until the peer has read the claim.
                    links[id].sender.probing.make_due();
                }
            } else if Some(sibling.id) == earlier {
                sibling.is_route = false;
            }
        }
    }

    /// Has later posts dial anew, instead of failing with a link that is about to be given up.
    pub(super) fn withdraw(&mut self, links: &Links, id: LinkId) {
        self.table.replace(links[id].peer(), id, None);
    }

    /// Looks again at our other links to the peer that has just opened this one.
    pub(super) fn prefer_incoming(&mut self, links: &mut Links, id: LinkId) {
        let siblings = self.by_address.get_mut(links[id].address()).expect("it has been added");
        // Our call may never get through, as to a client behind NAT. Nothing has left on it.
        if let [older @ .., newest] = &mut siblings[..]
            && let Some(call) =
                older.iter_mut().find(|it| it.is_route && links[it.id].is_connecting())
        {
            links.swap(call.id, id);
            self.table.replace(links[id].peer(), call.id, Some(id));
            (call.is_route, call.was_overtaken, newest.is_route) = (false, true, true);
            newest.earlier = std::mem::take(&mut call.earlier);
        }
        // If the peer has restarted, a write is what shows that its old links are dead.
        for older in siblings {
            if links[older.id].is_open() {
                links.repay(older.id);
            }
        }
    }

    /// The newest link that the requests of the peer at that address take.
    pub(super) fn claimed_by_peer(&self, address: &[u8]) -> Option<LinkId> {
        self.siblings(address).iter().rev().find(|it| it.peer_claim.is_some()).map(|it| it.id)
    }

    /// Our call to that address, if the peer's has crossed it and both sides have settled on that.
    pub(super) fn spare_link(&self, address: &[u8]) -> Option<LinkId> {
        let siblings = self.siblings(address);
        let is_spare = |it: &&Sibling| it.was_overtaken && !it.is_route && it.peer_claim.is_none();
        let is_settled = siblings.iter().any(|it| it.is_route && it.peer_claim.is_some());
        siblings.iter().find(is_spare).filter(|_| is_settled).map(|it| it.id)
    }

    /// A link to that peer has opened. Returns whether it has yet to hear a claim from us.
    pub(super) fn note_contact(&mut self, peer: Peer) -> bool {
        self.departed.remove(&peer.entry);
        self.ledger.account(peer).is_open && self.table.get(peer).is_none()
    }

    pub(super) fn has_departed(&self, entry: u32) -> bool {
        self.departed.contains(&entry)
    }

    fn sibling_mut(&mut self, links: &Links, id: LinkId) -> Option<&mut Sibling> {
        self.by_address.get_mut(links[id].address())?.iter_mut().find(|sibling| sibling.id == id)
    }

    /// The peer has answered our claim to a link. Returns whether more may have been lost than
    /// that says.
    pub(super) fn gap_arrived(&mut self, links: &Links, id: LinkId) -> Result<bool, Violation> {
        let own = self.sibling_mut(links, id).filter(|own| own.earlier.tally.count > 0);
        let earlier = &mut own.ok_or("an answer to no claim")?.earlier;
        let has_hidden_loss = earlier.has_hidden_loss(&links[id]);
        if !std::mem::take(&mut earlier.is_open) {
            return Err("a second answer to a claim");
        }
        Ok(has_hidden_loss)
    }

    /// Settles which of a peer's links is the present one. Returns how many messages and writes
    /// were lost before it.
    pub(super) fn claim_arrived(
        &mut self,
        links: &mut Links,
        id: LinkId,
        mut claim: RouteClaim,
    ) -> Result<u64, Violation> {
        let wants_answer = claim.earlier.count > 0;
        if ![0, self.claim.incarnation].contains(&claim.earlier.incarnation) {
            // They went to our predecessor at this address.
            claim.earlier.count = 0;
        }
        let Some(own) = self.sibling_mut(links, id) else { return Ok(0) };
        if own.peer_claim.replace(claim).is_some() {
            return Err("a second claim to its route");
        }
        if std::mem::take(&mut own.closed_claims).iter().any(|rival| rival.supersedes(claim)) {
            links.abandon(id, given_up());
            return Ok(0);
        }
        for Sibling { id: other, peer_claim, earlier, .. } in
            self.siblings(links[id].address()).to_vec()
        {
            let Some(rival) = peer_claim.filter(|_| other != id) else { continue };
            let is_replaced = if rival.incarnation != claim.incarnation {
                // The peer has restarted. What its earlier life sent is still wanted.
                links[other].serial().is_before(links[id].serial())
            } else if rival.alias == claim.alias {
                // It has given a link up. What is still on its way there must not take effect
                // after its later requests.
                let stale = if rival.number < claim.number { other } else { id };
                links.abandon(stale, given_up());
                if stale == other {
                    self.ledger.note_received(rival, &links[other]);
                }
                stale == other
            } else {
                false
            };
            let peer = links[other].peer();
            if is_replaced && self.table.get(peer) == Some(other) {
                let link = &links[other];
                // What went to an earlier life is settled when its link has closed.
                let is_same_life = rival.incarnation == claim.incarnation;
                let account = is_same_life.then(|| earlier.after(link, link.sender.writes()));
                self.sibling_mut(links, other).expect("it is listed").is_counted = is_same_life;
                self.claim_route(links, (peer, id), account.unwrap_or_default());
            }
        }
        if !wants_answer || links[id].is_abandoned() {
            return Ok(0);
        }
        let lost = self.ledger.lost_before(claim);
        links.reply(id, Frame::Gap { lost });
        Ok(lost)
    }

    /// A link is closing. Notes what has arrived on it, before its receives fail.
    pub(super) fn note_received(&mut self, links: &Links, id: LinkId) {
        let claim = self.sibling_mut(links, id).and_then(|own| own.peer_claim);
        if let Some(claim) = claim.filter(|_| !links[id].peer_has_parted()) {
            self.ledger.note_received(claim, &links[id]);
        }
    }

    /// Forgets a link that has closed, and on which that many writes have failed. With `had_injects`,
    /// so has something that the application takes as sent.
    pub(super) fn remove(
        &mut self,
        links: &mut Links,
        (id, link): (LinkId, &Link),
        (cause, writes, had_injects): (&Error, u64, bool),
    ) -> Ended {
        if self.only.take_if(|only| *only == id).is_some() {
            self.only_route = None;
            // Both sides get an event.
            return Ended {
                is_peer_gone: true,
                lost_to: true,
                lost_from: true,
                ..Ended::default()
            };
        }
        self.unnamed.retain(|&unnamed| unnamed != id);
        if let Some(inquiry) = self.inquiries.get_mut(&link.source())
            && self.table.get(Peer::head(link.source())) == Some(id)
            && link.sender.grants.are_allowed().is_none()
        {
            *inquiry = Err(cause.clone());
        }
        self.table.replace(link.peer(), id, None);
        let others = self.by_address.get_mut(link.address()).expect("every link is listed");
        let place =
            others.iter().position(|sibling| sibling.id == id).expect("every link is listed");
        let Sibling {
            is_incoming, is_route, peer_claim, earlier, is_counted, has_outlived, ..
        } = others.remove(place);
        // The goodbye on a spare link may be read after the end of the link that was in use.
        let peer_stays = link.peer_stays() && !(has_outlived && peer_claim.is_none());
        others.iter_mut().for_each(|other| other.has_outlived |= !peer_stays);
        let was_last = others.is_empty();
        if let Some(claim) = peer_claim {
            for other in others.iter_mut().filter(|other| other.peer_claim.is_none()) {
                other.closed_claims.retain(|&older| !claim.supersedes(older));
                other.closed_claims.push(claim);
            }
        }
        // The peer's claim to the link may have been lost too, unless it has claimed another or
        // has said goodbye behind it.
        let lost_from = peer_claim.is_some()
            || !peer_stays && others.iter().all(|other| other.peer_claim.is_none());
        // A call that nothing waits on must not hide the peer's end.
        let mut idle_calls = Vec::new();
        if others.iter().all(|other| links[other.id].is_connecting() && !other.is_route) {
            match peer_claim {
                Some(_) => others.iter().for_each(|other| links.abandon(other.id, cause.clone())),
                None => idle_calls.extend(others.iter().map(|other| other.id)),
            }
        }
        if was_last {
            self.by_address.remove(link.address());
            self.members.entry(link.name().clone()).and_replace_entry_with(|_, mut members| {
                members.retain(|address| address != link.address());
                (!members.is_empty()).then_some(members)
            });
        }
        let is_peer_gone = self.links_named(links, link.name()).is_empty();
        if is_peer_gone {
            self.by_source.remove(&link.source());
        }
        // A call that is reset had reached a peer, which must hear of the messages that failed with it.
        let was_reset = cause.errno() == Errno::ECONNRESET && link.sender.messages_posted() > 0;
        // So must one that was reached before, if a call that never got through held injects.
        let leaves_gap = had_injects && earlier.tally.incarnation != 0;
        // A peer that closes its spare call keeps its count, and our requests may have moved there.
        let ends_count =
            link.peer_has_parted() && !(link.peer_stays() && is_incoming && peer_claim.is_none());
        let (is_unsettled, needs_probe) = match (link.has_opened() || was_reset || leaves_gap)
            && link.source() != NO_SOURCE
            && !is_counted
        {
            true => self.settle(link, is_route.then_some(earlier), (cause, writes, ends_count)),
            false => (false, false),
        };
        // The count starts afresh with the peer's next life, whether that has taken over this route
        // or has answered on it. No later claim would then raise the doubt.
        let is_at_risk = link.peer_has_parted() && link.sender.confirmations.reported_at_risk() > 0;
        let drops_doubt = match is_route {
            _ if is_counted => false,
            true => earlier.is_in_doubt() && !self.ledger.account(link.peer()).is_open,
            false => earlier.is_in_doubt() || is_at_risk,
        };
        // With another link at hand, a claim costs no call.
        let needs_probe =
            needs_probe || is_route && !was_last && self.ledger.account(link.peer()).is_open;
        let (lost_to, is_peer_gone) = (was_last || is_route, is_peer_gone && !peer_stays);
        Ended {
            is_peer_gone,
            lost_to,
            lost_from,
            is_unsettled,
            drops_doubt,
            needs_probe,
            idle_calls,
        }
    }

    /// Brings the ledger up to date with a link that reached its peer, and was our route if it has an
    /// account. With `ends_count` the peer has forgotten us. Returns whether reported sends stay
    /// unsettled, and whether a probe could help.
    fn settle(
        &mut self,
        link: &Link,
        earlier: Option<Account>,
        (cause, writes, ends_count): (&Error, u64, bool),
    ) -> (bool, bool) {
        let (peer, errno) = (link.peer(), cause.errno());
        if errno == Errno::ECONNRESET && !link.peer_stays() {
            self.departed.insert(peer.entry);
        }
        // What it had not acknowledged may have been meant for its successor.
        let is_at_risk = link.sender.confirmations.reported_at_risk() > 0;
        if ends_count && !is_at_risk && !earlier.is_some_and(Account::is_in_doubt) {
            earlier.inspect(|_| self.ledger.forget_account(peer));
            return (false, false);
        }
        let account = earlier.map(|earlier| earlier.after(link, writes));
        account.inspect(|&account| self.ledger.set_account(peer, account));
        let is_hopeless = matches!(errno, Errno::EHOSTUNREACH | Errno::EPROTO)
            || account.is_some_and(|account| account.unanswered >= PROBES);
        let had_traffic = account.is_some_and(|account| account.is_open)
            || link.receiver.credits.messages_arrived() > 0;
        (is_at_risk && (is_hopeless || account.is_none()), had_traffic && !is_hopeless)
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

    pub(super) fn entry_inserted(&mut self, links: &mut Links, entry: u32, name: &[u8]) {
        // A link that was dismissed with an earlier entry must not open this one's account: its
        // peer has forgotten the count, and would report all of its messages as lost.
        let mut named = self.links_named(links, name);
        named.retain(|&id| !links[id].is_abandoned());
        for id in named {
            links[id].set_source(entry);
            self.by_source.insert(entry, links[id].name().clone());
        }
    }

    /// Returns the links that the entry had.
    pub(super) fn entry_removed(&mut self, links: &mut Links, entry: u32) -> Vec<LinkId> {
        self.table.remove(entry).for_each(|peer| self.ledger.forget_account(peer));
        self.departed.remove(&entry);
        self.inquiries.remove(&entry);
        self.gone.retain(|gone| gone.0 != entry);
        let ids =
            self.by_source.remove(&entry).map_or(Vec::new(), |it| self.links_named(links, &it));
        ids.iter().for_each(|&id| links[id].set_source(NO_SOURCE));
        ids
    }
}

fn given_up() -> Error {
    Errno::ECONNRESET.because("the peer has given the link up")
}
