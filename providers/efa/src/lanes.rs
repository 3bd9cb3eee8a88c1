//! The device's reads and writes of one endpoint, which share its queue pair with the datagrams.
//!
//! Each link has a lane of its own, with a bounded share of the send queue, so a silent peer holds
//! up no other. Only the device can give a request back. So a link is held while its lane is busy,
//! and its end is reported once the device has completed each request or given up on the peer.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use weft_api::{Errno, PeerId};
use weft_lower::{Destination, Pipeline, Registrar, Transfers};
use weft_reliable::{DatagramEndpoint, ReliableTransport};
use weft_transport::{LinkId, Remote, Sink, Start, Ticket, Transfer};

pub type Links = ReliableTransport<DatagramEndpoint>;

/// The most requests of one link.
const DEPTH: usize = 32;

struct Lane {
    transfers: Transfers,
    is_busy: bool,
    /// Whether a payload has been read, and counts only once its sender has renewed the lease.
    awaits_lease: bool,
}

/// The links' endpoint must be closed before this is dropped.
pub struct Lanes {
    all: HashMap<LinkId, Lane>,
    /// Those with a transfer that is not reported yet, in the order of their turns to post.
    busy: VecDeque<LinkId>,
    pipeline: Pipeline,
    /// The places in the send queue that are left to datagrams.
    reserve: usize,
    registrar: Arc<Registrar>,
}

impl Lanes {
    /// For a send queue of that many places.
    pub fn new(registrar: Arc<Registrar>, places: usize) -> Self {
        let reserve = places / 4;
        let depth = reserve.clamp(1, DEPTH);
        let pipeline = Pipeline { depth, piece: usize::MAX, is_ordered: false };
        Self { all: HashMap::new(), busy: VecDeque::new(), pipeline, reserve, registrar }
    }

    /// Carries out [`weft_transport::RemoteMemory::start`].
    ///
    /// # Safety
    /// As for that call.
    #[inline]
    pub unsafe fn start(
        &mut self,
        links: &mut Links,
        (link, ticket): (LinkId, Ticket),
        transfer: Transfer<'_>,
        data: Option<u32>,
    ) -> Start {
        let Some(route) = links.route(link) else { return Start::Declined };
        if matches!(transfer.remote, Remote::Payload(_)) {
            // An old lease is renewed while the device reads.
            links.rely_on_lease(link);
        }
        let lane = self.all.entry(link).or_insert_with(|| Lane {
            transfers: Transfers::new(self.registrar.clone(), self.pipeline, link.0),
            is_busy: false,
            awaits_lease: false,
        });
        let to = Destination { link, peer: PeerId(route.0) };
        // SAFETY: the caller's promise.
        let start = unsafe { lane.transfers.start(to, ticket, transfer, data) };
        if start == Start::UnderWay && !std::mem::replace(&mut lane.is_busy, true) {
            self.busy.push_back(link);
            links.hold(link, true);
        }
        if !transfer.more {
            self.post(links);
        }
        start
    }

    /// Posts what there is room for. A lane that has to wait is the first next time.
    #[inline]
    pub fn post(&mut self, links: &mut Links) {
        for (turn, &link) in self.busy.iter().enumerate() {
            let Some(Lane { transfers, .. }) = self.all.get_mut(&link) else { continue };
            if !transfers.can_post() {
                continue;
            } else if links.route(link).is_none() {
                transfers.withdraw(link);
                continue;
            }
            let Ok(endpoint) = links.below().endpoint() else { return };
            let needed = self.reserve + self.pipeline.depth;
            if !endpoint.room().is_ok_and(|(sends, _)| sends >= needed) {
                return self.busy.rotate_left(turn);
            }
            // SAFETY: the registrar's domain has the endpoint, which is closed before this is dropped.
            unsafe { transfers.post(endpoint) };
        }
    }

    /// Takes in what the device has finished, posts more, and reports the transfers that have
    /// ended: the accesses, and with `payloads` all.
    #[inline]
    pub fn advance(&mut self, links: &mut Links, sink: &mut dyn Sink, payloads: bool) {
        while let Some(completed) = links.below().take_rma_completion() {
            // SAFETY: only lanes post reads and writes, and one is dropped only when it is idle.
            let owner = unsafe { completed.owner() };
            if let Some(lane) = owner.and_then(|link| self.all.get_mut(&LinkId(link))) {
                _ = lane.transfers.complete(completed);
            }
        }
        self.post(links);
        self.busy.retain(|&link| {
            let Some(Lane { transfers, is_busy, awaits_lease }) = self.all.get_mut(&link) else {
                return false;
            };
            // A sender that has given up has its buffer back, and no key can be taken from us.
            let lease =
                if transfers.has_fetched() { links.rely_on_lease(link) } else { Some(true) };
            if lease.is_none() {
                transfers.doubt_payloads(&Errno::ECANCELED.because("its sender may have given up"));
            }
            *awaits_lease = lease == Some(false);
            while let Some(doubt) = transfers.take_doubt() {
                links.fail(link, doubt.verdict());
            }
            transfers.report(sink, payloads && !*awaits_lease);
            *is_busy = !transfers.is_idle() || transfers.has_ended();
            if !*is_busy {
                links.hold(link, false);
            }
            *is_busy
        });
    }

    /// Whether a transfer has ended that no completion will announce any more.
    pub fn has_news(&self) -> bool {
        self.busy
            .iter()
            .map(|link| &self.all[link])
            .any(|it| it.transfers.has_ended() && !it.awaits_lease)
    }

    /// Frees the lane of a link that has closed.
    pub fn remove(&mut self, link: LinkId) {
        let lane = self.all.remove(&link);
        assert!(lane.is_none_or(|lane| !lane.is_busy), "a link closed while it was held");
    }
}
