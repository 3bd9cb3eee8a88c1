//! One endpoint's striped links, and the callers that have yet to say which link they are for.

use slab::Slab;
use weft_api::{Address, Errno, Error, Result};
use weft_connect::{Provider, RefusalLog};
use weft_transport::{LinkId, Sink, Start, Ticket, Transfer, Written};

use super::body::Body;
use super::frame::{Control, Hello, malformed};
use super::link::StripedLink;
use super::owners::{Owner, Owners};
use super::plane::Kind;
use super::rail_set::RailSet;
use super::reader::Item;
use super::subflow::{Place, Stage, Subflow};
use super::subflows::Subflows;
use super::work_list::WorkList;

struct Caller {
    subflow: Subflow,
    peer: Address,
}

pub struct Links {
    links: Slab<StripedLink>,
    callers: Slab<Caller>,
    owners: Owners,
    /// Links that may need their rails, that may have news for the engine, and that need ticks.
    to_serve: WorkList,
    to_report: WorkList,
    to_tick: WorkList,
    /// Callers that are to be closed.
    refused: Vec<Subflow>,
    /// Our rails after the main one.
    addresses: Vec<Address>,
    last_secret: u32,
    is_parting: bool,
    refusals: RefusalLog,
}

impl Links {
    pub fn new(addresses: Vec<Address>, seed: u32) -> Self {
        Self {
            links: Slab::new(),
            callers: Slab::new(),
            owners: Owners::new(addresses.len() + 1),
            to_serve: WorkList::default(),
            to_report: WorkList::default(),
            to_tick: WorkList::default(),
            refused: Vec::new(),
            addresses,
            last_secret: seed,
            is_parting: false,
            refusals: RefusalLog::new(Provider::Mrail),
        }
    }

    /// Starts a link. The subflows that we dial for it get odd names if we are its caller.
    fn add(&mut self, peer: Address, is_caller: bool) -> usize {
        let key = self.links.vacant_key();
        self.last_secret = self.last_secret.wrapping_add(1).max(1);
        let token = u64::from(self.last_secret) << 32 | key as u64;
        let own = Hello { token, joins: 0, name: is_caller.into(), rails: self.addresses.clone() };
        let subflows = Subflows::new(own, peer);
        self.links.insert(StripedLink::new(LinkId(key as u32), subflows, self.is_parting))
    }

    /// Starts a link on one that we have dialled on the main rail.
    pub fn dialled(&mut self, id: LinkId, peer: &[u8]) -> LinkId {
        let key = self.add(peer.into(), true);
        self.links[key].dialled((0, id));
        self.owners.set((0, id), Owner::Link(key));
        LinkId(key as u32)
    }

    /// A link that is about to change.
    #[inline]
    fn touch(&mut self, key: usize) -> &mut StripedLink {
        self.to_serve.add(key);
        self.to_report.add(key);
        self.to_tick.add(key);
        &mut self.links[key]
    }

    /// The link that a rail's link carries.
    #[inline]
    pub fn carried_by(&mut self, place: Place) -> Option<(LinkId, &mut StripedLink)> {
        let Owner::Link(key) = self.owners.get(place) else { return None };
        Some((LinkId(key as u32), &mut self.links[key]))
    }

    pub fn opened(&mut self, place: Place, peer: &[u8], sink: &mut dyn Sink) {
        match self.owners.get(place) {
            Owner::Vacant if place.1.0 < LinkId::LIMIT => {
                let subflow = Subflow::new(place, 0, Stage::Greeting);
                let key = self.callers.insert(Caller { subflow, peer: peer.into() });
                self.owners.set(place, Owner::Caller(key));
            }
            Owner::Link(key) => {
                // If two calls have crossed, the rail has opened first the one that both ends are
                // to use. So ours waits for the peer's hello, which comes after that of its call.
                let crosses = self.callers.iter().any(|(_, caller)| *caller.peer == *peer);
                let link = self.touch(key);
                if link.opened(place, peer) && !crosses {
                    link.announce(sink);
                }
            }
            Owner::Vacant | Owner::Caller(_) | Owner::Nobody => {}
        }
    }

    #[inline]
    pub fn receive(&mut self, place: Place, mut bytes: &[u8], sink: &mut dyn Sink) {
        if let Owner::Caller(key) = self.owners.get(place)
            && let Err(cause) = self.identify(key, &mut bytes, sink)
        {
            return self.reject(place, cause);
        }
        if let Owner::Link(key) = self.owners.get(place)
            && let Err(cause) = self.touch(key).receive(place, bytes, sink)
        {
            self.reject(place, cause);
        }
    }

    /// Reads a caller's hello, and then hands it to its link.
    #[cold]
    fn identify(&mut self, caller: usize, bytes: &mut &[u8], sink: &mut dyn Sink) -> Result<()> {
        let subflow = &mut self.callers[caller].subflow;
        let hello = match subflow.reader.next(bytes)? {
            None => return Ok(()),
            Some(Item::Control(Control::Hello(hello))) => hello,
            Some(_) => return Err(malformed()),
        };
        let (place, known) = (subflow.place, hello.joins as u32 as usize);
        let is_new = hello.joins == 0 && subflow.rail() == 0;
        if !is_new && !self.links.get(known).is_some_and(|link| link.is_joined_by(&hello)) {
            subflow.queue(&Control::Unknown);
            return Err(Errno::ENOTCONN.into());
        }
        let Caller { subflow, peer } = self.callers.remove(caller);
        let key = if is_new { self.add(peer, false) } else { known };
        self.owners.set(place, Owner::Link(key));
        self.touch(key).admit(subflow, hello, sink);
        Ok(())
    }

    /// What arrived on a rail's link cannot be used.
    #[cold]
    fn reject(&mut self, place: Place, cause: Error) {
        if cause.errno() == Errno::EPROTO {
            self.refusals.record(format_args!("a peer on rail {}", place.0), &cause);
        }
        match self.owners.get(place) {
            Owner::Link(key) => self.touch(key).abort(cause),
            Owner::Caller(key) => {
                let mut subflow = self.callers.remove(key).subflow;
                if cause.errno() == Errno::EPROTO {
                    // From this a peer of another version learns ours.
                    let hello = Hello { token: 1, joins: 0, name: 0, rails: Vec::new() };
                    subflow.queue(&Control::Hello(hello));
                }
                self.owners.set(place, Owner::Nobody);
                self.refused.push(subflow);
            }
            Owner::Vacant | Owner::Nobody => {}
        }
    }

    pub fn landed(&mut self, place: Place, len: usize, sink: &mut dyn Sink) {
        if let Owner::Link(key) = self.owners.get(place)
            && let Err(cause) = self.touch(key).landed(place, len, sink)
        {
            self.reject(place, cause);
        }
    }

    #[inline]
    pub fn set_unconfirmed(&mut self, place: Place, len: usize) {
        match self.owners.get(place) {
            Owner::Caller(key) => self.callers[key].subflow.writer.set_unconfirmed(len),
            Owner::Link(key) => {
                self.links[key].set_unconfirmed(place, len);
                self.to_report.add(key);
            }
            Owner::Vacant | Owner::Nobody => {}
        }
    }

    /// A rail's link has ended.
    pub fn closed(&mut self, place: Place, cause: Error) {
        match self.owners.get(place) {
            Owner::Caller(key) => _ = self.callers.remove(key),
            Owner::Link(key) => self.touch(key).closed(place, cause),
            Owner::Nobody => self.refused.retain(|subflow| subflow.place != place),
            Owner::Vacant => return,
        }
        self.owners.set(place, Owner::Vacant);
    }

    #[inline]
    pub fn write(
        &mut self,
        rails: &mut RailSet,
        id: LinkId,
        (head, body): (&[u8], impl Body),
        more: bool,
    ) -> Written {
        let key = id.0 as usize;
        let Some(link) = self.links.get_mut(key) else { return Written::default() };
        let written = link.write(rails, head, body, more);
        if written.held {
            self.to_serve.add(key);
        }
        if written.taken > 0 {
            self.to_report.add(key);
        }
        self.to_tick.add(key);
        written
    }

    pub fn subflows(&self, id: LinkId) -> Option<&Subflows> {
        self.links.get(id.0 as usize).map(StripedLink::subflows)
    }

    pub fn note_lasting_offer(&mut self, id: LinkId) {
        self.links[id.0 as usize].note_lasting_offer();
    }

    /// Dials the rails that a transfer of that many bytes is to be shared by.
    pub fn prepare_for(&mut self, rails: &mut RailSet, id: LinkId, len: usize) {
        let key = id.0 as usize;
        if self.links.get_mut(key).is_some_and(|link| link.prepare_for(len)) {
            self.touch(key);
            self.links[key].serve(rails, &mut self.owners);
        }
    }

    /// # Safety
    /// As for [`StripedLink::start`].
    #[expect(unsafe_code, reason = "it hands the application's memory on")]
    pub unsafe fn start(
        &mut self,
        rails: &mut RailSet,
        (id, ticket): (LinkId, Ticket),
        transfer: Transfer<'_>,
    ) -> Start {
        let key = id.0 as usize;
        let Some(link) = self.links.get_mut(key) else { return Start::Declined };
        self.to_tick.add(key);
        // SAFETY: the caller's promise.
        unsafe { link.start(rails, ticket, transfer) }
    }

    pub fn stripe_began(&mut self, place: Place, ticket: Ticket) {
        if let Owner::Link(key) = self.owners.get(place) {
            self.touch(key).stripe_began(place, ticket);
        }
    }

    pub fn stripe_ended(&mut self, place: Place, ticket: (Kind, Ticket), outcome: Result<()>) {
        if let Owner::Link(key) = self.owners.get(place) {
            self.touch(key).stripe_ended(place, ticket, outcome);
        }
    }

    pub fn close(&mut self, id: LinkId, cause: Error) {
        if self.links.contains(id.0 as usize) {
            self.touch(id.0 as usize).close(cause);
        }
    }

    pub fn evict(&mut self, id: LinkId, cause: Error) {
        if self.links.contains(id.0 as usize) {
            self.touch(id.0 as usize).evict(cause);
        }
    }

    pub fn part(&mut self) {
        self.is_parting = true;
        self.keys().into_iter().for_each(|key| self.touch(key).part());
    }

    pub fn close_all(&mut self, cause: &Error) {
        self.keys().into_iter().for_each(|key| self.touch(key).close(cause.clone()));
    }

    fn keys(&self) -> Vec<usize> {
        self.links.iter().map(|(key, _)| key).collect()
    }

    pub fn tick(&mut self, have_looked: bool) {
        self.to_tick.retain(|key| {
            self.to_serve.add(key);
            self.links.get_mut(key).is_some_and(|link| link.tick(have_looked))
        });
    }

    /// Does all that needs the rails. Returns whether the engine may have something to do.
    #[inline]
    pub fn serve(&mut self, rails: &mut RailSet) -> bool {
        let mut has_news = false;
        self.to_serve.retain(|key| {
            let Some(link) = self.links.get_mut(key) else { return false };
            if link.serve(rails, &mut self.owners) {
                self.to_report.add(key);
                has_news = true;
            }
            link.has_output()
        });
        rails.flush_transfers();
        while let Some(mut subflow) = self.refused.pop() {
            let rail = &mut *rails.transports[subflow.rail()];
            subflow.send_backlog(rail);
            rail.close(subflow.place.1);
        }
        has_news
    }

    #[inline]
    pub fn report(&mut self, sink: &mut dyn Sink) {
        self.to_report.retain(|key| {
            if self.links.get_mut(key).is_some_and(|link| link.report(sink)) {
                self.links.remove(key);
            }
            false
        });
    }

    /// Whether frames wait for a flush, or for room on a rail.
    pub fn have_output(&self) -> bool {
        !self.to_serve.is_empty()
    }

    pub fn have_reports(&self) -> bool {
        !self.to_report.is_empty()
    }

    pub fn need_ticks(&self) -> bool {
        !self.to_tick.is_empty()
    }

    /// Whether the test holds for a link that is in use or in trouble.
    pub fn any_busy(&self, test: impl Fn(&StripedLink) -> bool) -> bool {
        self.to_tick.keys().iter().filter_map(|&key| self.links.get(key)).any(test)
    }
}
