//! Direct transfers: the receiver of a long payload copies it from the sender's own buffer.

mod cma;
mod device;
mod exports;
mod validity;

use std::collections::VecDeque;
use std::sync::Arc;

use weft_api::insight::{Load, Way};
use weft_api::{Errno, Placement, Segment};
use weft_transport::{GRANT_LIMIT, LinkId, Sink, Ticket};
use zerocopy::IntoBytes;

use self::cma::{Exposures, Fetch, Grant};
use self::device::DeviceCopies;
use self::exports::Exports;
use self::validity::ValidGrants;
use crate::endpoint_segment::EndpointSegment;
use crate::link::Link;
use crate::links::Links;

pub struct DirectTransfers {
    uses_cma: bool,
    /// Made when the first payload in host memory is exposed.
    exposures: Option<Exposures>,
    /// Reads of host memory, until they are reported. Each poll reads one piece of the oldest
    /// that has any left, so that short messages pass.
    fetching: VecDeque<(LinkId, Ticket, Fetch)>,
    devices: DeviceCopies,
    device_grants: ValidGrants,
    exports: Arc<Exports>,
}

impl DirectTransfers {
    pub fn new(uses_cma: bool, own: &EndpointSegment) -> Self {
        let (devices, device_grants) = (DeviceCopies::default(), ValidGrants::new(own));
        let (fetching, exports) = (VecDeque::new(), Exports::new(own));
        Self { uses_cma, exposures: None, fetching, devices, device_grants, exports }
    }

    /// Writes a grant for the payload, and gives its length.
    pub fn expose(
        &mut self,
        ticket: Ticket,
        (payload, placement): (Segment, Placement),
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        if !placement.is_host() {
            let valid = (&mut self.device_grants, ticket);
            return device::expose(&self.exports, valid, (payload, placement), grant);
        }
        if !self.uses_cma {
            return None;
        }
        if self.exposures.is_none() {
            self.exposures = Exposures::new().ok();
        }
        let made = self.exposures.as_mut()?.expose(ticket, payload)?;
        made.write_to_prefix(grant).ok().map(|()| size_of_val(&made))
    }

    pub fn uses_cma(&self) -> bool {
        self.uses_cma
    }

    /// What [`expose`](Self::expose) and [`fetch`](Self::fetch) make of a payload.
    pub fn way(&self, load: Load) -> Option<Way> {
        if load.is_on_device {
            return Some(Way::direct("the device, by IPC", 0));
        }
        let condition = Some("the sender is not polling, or this is timed as faster");
        self.uses_cma.then(|| Way { condition, ..Way::direct("process_vm_readv", 1) })
    }

    pub fn revoke(&mut self, ticket: Ticket) {
        if let Some(exposures) = &mut self.exposures {
            exposures.revoke(ticket);
        }
        self.device_grants.revoke(ticket);
    }

    /// Starts a transfer, unless the payload had better be streamed. `is_streaming` says that this
    /// endpoint is in the middle of a long write of its own.
    ///
    /// # Safety
    /// As for `RemoteMemory::start`.
    pub unsafe fn fetch(
        &mut self,
        (id, link): (LinkId, &mut Link),
        ticket: Ticket,
        grant: &[u8],
        (into, placement): (Segment, Placement),
        own: &EndpointSegment,
        is_streaming: bool,
    ) -> bool {
        if device::is_grant(grant) {
            // SAFETY: the caller's promise.
            return unsafe { self.devices.fetch((id, link), ticket, grant, (into, placement)) };
        }
        let (Some(process), Some(grant)) = (link.readable_process(), Grant::parse(grant)) else {
            return false;
        };
        if !self.uses_cma || !placement.is_host() {
            return false;
        }
        let channel = link.channel();
        // A payload of ours is exposed until its receiver has chosen, and then perhaps streamed.
        let is_sending = is_streaming || self.exposures.as_ref().is_some_and(Exposures::any);
        if channel.prefers_pool(is_sending) && channel.peer_segment().is_seen_to_beat(1, own) {
            channel.payloads().expect_streamed(into.len);
            return false;
        }
        let mut fetch = Fetch::new(process, grant, into);
        let len = fetch.piece();
        // SAFETY: the caller vouches for `into`.
        if let Err(error) = channel.payloads().time_kernel(len, || unsafe { fetch.advance() }) {
            // One payload that was withdrawn, or is no ordinary memory, says nothing of the next.
            if ![Errno::ECANCELED, Errno::EFAULT].contains(&error.errno()) {
                let peer = &link.peer().name;
                tracing::info!("cannot read the memory of {peer}, so it must stream: {error}");
                link.mark_unreadable();
            }
            return false;
        }
        self.fetching.push_back((id, ticket, fetch));
        true
    }

    /// Whether every transfer has been reported.
    pub fn is_idle(&self) -> bool {
        self.fetching.is_empty() && self.devices.is_idle()
    }

    /// Reports the transfers that have ended, which are all those of the links that are ending.
    pub fn report(&mut self, links: &mut Links, sink: &mut dyn Sink) {
        let mut may_read = true;
        self.fetching.retain_mut(|(id, ticket, fetch)| {
            let outcome = match links.get(id.0 as usize).filter(|link| link.end().is_none()) {
                // SAFETY: `fetch` was promised the memory until the report.
                Some(_) => unsafe { fetch.poll(&mut may_read) },
                None => Some(fetch.cut_short()),
            };
            outcome.map(|outcome| sink.fetched(*id, *ticket, outcome)).is_none()
        });
        self.devices.report(links, sink);
    }

    /// Unmaps the device memory of a peer whose link has gone.
    pub fn forget(&mut self, link: &Link) {
        self.devices.forget(link.peer().process);
    }
}
