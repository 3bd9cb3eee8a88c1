//! One endpoint's striped links and their subflows: how they are joined, and how they end.

use hashbrown::HashMap;
use slab::Slab;
use weft_api::{Address, Errno, Error, Result};
use weft_connect::{Provider, RefusalLog};
use weft_transport::{LinkId, Sink, Transport};

use super::frame::{self, Hello, Kind};
use super::link::StripedLink;
use super::subflow::Subflow;

pub struct Links {
    links: Slab<StripedLink>,
    subflows: Slab<Subflow>,
    /// The subflows by their rail and its number for them.
    by_rail: HashMap<(usize, LinkId), usize>,
    /// Subflows that have a backlog, or are to be closed or freed.
    pending: Vec<usize>,
    /// Links whose end is still to be reported.
    ended: Vec<(usize, Error)>,
    /// Our rails after the main one.
    addresses: Vec<Address>,
    last_secret: u32,
    refusals: RefusalLog,
}

impl Links {
    pub fn new(addresses: Vec<Address>, seed: u32) -> Self {
        Self {
            links: Slab::new(),
            subflows: Slab::new(),
            by_rail: HashMap::new(),
            pending: Vec::new(),
            ended: Vec::new(),
            addresses,
            last_secret: seed,
            refusals: RefusalLog::new(Provider::Mrail),
        }
    }

    pub fn link(&mut self, link: usize) -> &mut StripedLink {
        &mut self.links[link]
    }

    /// A link that takes writes.
    pub fn writable(&mut self, link: usize) -> Option<&mut StripedLink> {
        self.links.get_mut(link).filter(|link| !link.is_broken())
    }

    pub fn subflow(&mut self, subflow: usize) -> &mut Subflow {
        &mut self.subflows[subflow]
    }

    pub fn both(&mut self, link: usize, subflow: usize) -> (&mut StripedLink, &mut Subflow) {
        (&mut self.links[link], &mut self.subflows[subflow])
    }

    /// The subflow that is this link of this rail.
    pub fn find(&self, rail: usize, id: LinkId) -> Option<usize> {
        self.by_rail.get(&(rail, id)).copied()
    }

    fn add_subflow(&mut self, rail: usize, id: LinkId, is_outbound: bool) -> usize {
        let subflow = self.subflows.insert(Subflow::new(rail, id, is_outbound));
        self.by_rail.insert((rail, id), subflow);
        subflow
    }

    fn attach(&mut self, subflow: usize, link: usize) {
        self.subflows[subflow].set_owner(Some(link));
        self.links[link].add_subflow(subflow);
    }

    /// Starts a striped link on a link of the main rail.
    pub fn add_link(&mut self, id: LinkId) -> usize {
        let main = self.add_subflow(0, id, false);
        self.last_secret = self.last_secret.wrapping_add(1);
        let token = u64::from(self.last_secret) << 32 | self.links.vacant_key() as u64;
        let link = self.links.insert(StripedLink::new(token, main));
        self.subflows[main].set_owner(Some(link));
        let hello = Hello { token, rails: self.addresses.clone() };
        self.queue_control(main, Kind::Hello, frame::VERSION.into(), &hello.encode());
        link
    }

    /// We have dialled a further rail, for the peer's link that has this token.
    pub fn dialled(&mut self, link: usize, (rail, id): (usize, LinkId), token: u64) {
        let subflow = self.add_subflow(rail, id, true);
        self.attach(subflow, link);
        self.queue_control(subflow, Kind::Join, 0, &token.to_le_bytes());
    }

    /// A rail's link has opened. Gives the striped link that has opened with it.
    pub fn opened(&mut self, rail: usize, id: LinkId) -> Option<usize> {
        let subflow = self.find(rail, id).unwrap_or_else(|| match rail {
            0 => {
                let link = self.add_link(id);
                self.links[link].main()
            }
            _ => self.add_subflow(rail, id, false),
        });
        self.subflows[subflow].opened();
        self.note_pending(subflow);
        self.subflows[subflow].owner().filter(|_| rail == 0)
    }

    /// A subflow that the peer dialled has shown this token.
    pub fn join(&mut self, subflow: usize, token: u64) -> Result<()> {
        let link = token as u32 as usize;
        let main =
            self.links.get(link).filter(|it| it.admits(token)).ok_or(Errno::ENOTCONN)?.main();
        self.attach(subflow, link);
        self.queue_control(main, Kind::Joined, self.subflows[subflow].rail() as u32, &[]);
        Ok(())
    }

    /// The peer has taken in the subflow that we dialled on this rail.
    pub fn joined(&mut self, link: usize, rail: usize) {
        let link = &mut self.links[link];
        let is_it = |&subflow: &usize| {
            let dialled = &self.subflows[subflow];
            dialled.is_outbound() && dialled.rail() == rail && !link.is_usable(subflow)
        };
        if let Some(subflow) = link.subflows().iter().copied().find(is_it) {
            link.make_usable(subflow);
        }
    }

    /// Counts bytes that were delivered in their turn, delivers the frames that waited for them,
    /// and returns credit.
    pub fn delivered(&mut self, id: usize, len: usize, mut ends_frame: bool, sink: &mut dyn Sink) {
        let link = &mut self.links[id];
        link.delivered(len, ends_frame);
        while ends_frame
            && let Some(frame) = link.subflows().iter().find_map(|&subflow| {
                let deliver = |bytes: &[u8]| sink.receive(LinkId(id as u32), bytes);
                self.subflows[subflow].reorder().pop(link.expected(), deliver)
            })
        {
            link.delivered_reordered(frame.len, frame.is_whole);
            ends_frame = frame.is_whole;
        }
        if let Some(credit) = link.take_credit() {
            let main = link.main();
            self.queue_control(main, Kind::Credit, credit, &[]);
        }
    }

    fn queue_control(&mut self, subflow: usize, kind: Kind, value: u32, body: &[u8]) {
        self.subflows[subflow].queue_control(kind, value, body);
        self.note_pending(subflow);
    }

    pub fn note_pending(&mut self, subflow: usize) {
        if !self.pending.contains(&subflow) {
            self.pending.push(subflow);
        }
    }

    fn close_subflow(&mut self, subflow: usize) {
        self.subflows[subflow].close();
        self.note_pending(subflow);
    }

    /// Ends a link now. What it has taken still leaves.
    pub fn abort(&mut self, id: usize, cause: Error) {
        let Some(link) = self.links.get_mut(id).filter(|link| !link.subflows().is_empty()) else {
            return;
        };
        for subflow in link.abort(cause.clone()) {
            self.subflows[subflow].set_owner(None);
            self.close_subflow(subflow);
        }
        self.ended.push((id, cause));
    }

    /// What arrived on a subflow cannot be used.
    #[cold]
    pub fn reject(&mut self, subflow: usize, cause: Error) {
        if cause.errno() == Errno::EPROTO {
            let rail = self.subflows[subflow].rail();
            self.refusals.record(format_args!("a peer on rail {rail}"), &cause);
        }
        match self.subflows[subflow].owner() {
            Some(link) => self.abort(link, cause),
            None => self.close_subflow(subflow),
        }
    }

    /// The peer will write no more.
    pub fn peer_stopped(&mut self, link: usize) {
        self.close_subflow(self.links[link].main());
        self.shut_down(link, Errno::ECONNRESET.because("a rail to the peer has closed"));
    }

    /// Stops sending, and has the peer do the same. The link ends when nothing more can arrive.
    fn shut_down(&mut self, id: usize, cause: Error) {
        let link = &mut self.links[id];
        let was_broken = link.is_broken();
        let (cause, subflows) = (link.stop(cause), link.subflows().to_vec());
        if !was_broken {
            self.queue_control(subflows[0], Kind::Bye, 0, &[]);
        }
        let mut may_receive = false;
        for subflow in subflows {
            if self.subflows[subflow].is_outbound() {
                self.close_subflow(subflow);
            } else {
                may_receive |= !self.subflows[subflow].is_closed();
            }
        }
        if !may_receive {
            self.abort(id, cause);
        }
    }

    /// A rail's link has ended.
    pub fn closed(&mut self, rail: usize, id: LinkId, cause: Error) {
        let Some(index) = self.by_rail.remove(&(rail, id)) else { return };
        let subflow = &mut self.subflows[index];
        let is_orderly = subflow.closed() || cause.errno() == Errno::ECONNRESET;
        let Some(link) = subflow.owner() else { return self.note_pending(index) };
        if subflow.is_outbound() && !self.links[link].is_usable(index) {
            if !is_orderly {
                tracing::warn!("rail {rail} is left out for one peer: {cause}");
            }
            subflow.set_owner(None);
            self.links[link].remove_subflow(index);
            self.note_pending(index);
        } else if is_orderly {
            // If the peer has left, its last bytes may still be under way on other rails.
            self.shut_down(link, cause);
        } else {
            self.abort(link, cause);
        }
    }

    /// Sends backlogs, and closes and frees subflows.
    pub fn serve_pending(&mut self, rails: &mut [Box<dyn Transport>]) {
        self.pending.retain(|&index| {
            let subflow = &mut self.subflows[index];
            let rail = &mut *rails[subflow.rail()];
            subflow.send_backlog(rail);
            subflow.finish_closing(rail);
            let stays = subflow.has_backlog();
            if subflow.is_closed() && subflow.owner().is_none() {
                self.subflows.remove(index);
            }
            stays
        });
    }

    pub fn have_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn have_ends(&self) -> bool {
        !self.ended.is_empty()
    }

    pub fn lack_credit(&self) -> bool {
        self.links.iter().any(|(_, link)| link.lacks_credit())
    }

    pub fn report_ends(&mut self, sink: &mut dyn Sink) {
        for (link, cause) in self.ended.drain(..) {
            self.links.remove(link);
            sink.closed(LinkId(link as u32), cause);
        }
    }
}
