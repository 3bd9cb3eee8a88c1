//! Long messages from device to device: the receiver maps the sender's allocation and copies.

use std::sync::Arc;

use rustix::process::Pid;
use weft_api::{Errno, Placement, Result, Segment};
use weft_connect::peer_left;
use weft_hmem::ipc::{Fetch, GRANT_LEN, Importer, Source};
use weft_transport::{GRANT_LIMIT, LinkId, Sink, Ticket};

use super::exports::{self, Exports};
use super::validity::{self, Serial, ValidGrants};
use crate::link::Link;
use crate::links::Links;

/// How many copies are under way at once. Each has a queue of its own on the device.
const COPY_LIMIT: usize = 8;
/// The length of a grant with the serial numbers of its allocation and of itself.
const LEN: usize = GRANT_LEN + 2 * size_of::<Serial>();

#[derive(Default)]
pub struct DeviceCopies {
    /// Dropped before the importer, whose mappings they may be reading.
    running: Vec<(LinkId, Ticket, Fetch, Serial)>,
    importer: Importer,
}

impl DeviceCopies {
    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub fn forget(&mut self, process: libc::pid_t) {
        Pid::from_raw(process).into_iter().for_each(|owner| self.importer.forget(owner));
    }

    /// Starts a copy, unless the memory cannot be mapped.
    ///
    /// # Safety
    /// As for `RemoteMemory::start`.
    pub unsafe fn fetch(
        &mut self,
        (id, link): (LinkId, &mut Link),
        ticket: Ticket,
        grant: &[u8],
        (into, placement): (Segment, Placement),
    ) -> bool {
        // A process in another namespace has no id here, and mappings are filed by that.
        let Some(owner) = Pid::from_raw(link.peer().process).filter(|_| !placement.is_host())
        else {
            return false;
        };
        let Some((grant, &serial)) = grant.split_last_chunk() else { return false };
        let Some((grant, &allocation)) = grant.split_last_chunk() else { return false };
        let is_live =
            exports::watch(link.channel().peer_segment(), Serial::from_ne_bytes(allocation));
        let Self { running, importer } = self;
        if let Some(place) = running.len().checked_sub(COPY_LIMIT) {
            running[place].2.wait();
        }
        let source =
            importer.reach(Source { owner, grant, lasts: false, is_live }, into.len, placement);
        // SAFETY: the caller's promise; a copy is waited for before it is reported or dropped.
        match source.and_then(|source| unsafe { source.fetch(into) }) {
            Ok(fetch) => running.push((id, ticket, fetch, Serial::from_ne_bytes(serial))),
            Err(error) => {
                tracing::info!(
                    "cannot map the device memory of {}, so it streams: {error}",
                    link.peer().name
                );
                return false;
            }
        }
        true
    }

    /// Reports the copies that have ended. Those of a link that is ending are waited for.
    pub fn report(&mut self, links: &mut Links, sink: &mut dyn Sink) {
        self.running.retain_mut(|(id, ticket, fetch, serial)| {
            let link = links.get(id.0 as usize);
            if link.as_ref().is_none_or(|link| link.end().is_some()) {
                fetch.wait();
            }
            let Some(outcome) = fetch.outcome() else { return true };
            // A sender that has left, or revoked the grant, may have reused its buffer meanwhile.
            let intact: Result<()> = match link.filter(|link| !link.socket().has_hung_up()) {
                Some(link) => (validity::holds(link.channel().peer_segment(), *serial)
                    .then_some(()))
                .ok_or_else(|| Errno::ECANCELED.because("the sender withdrew its buffer")),
                None => Err(peer_left()),
            };
            sink.fetched(*id, *ticket, outcome.and(intact));
            false
        });
    }
}

/// Writes the buffer's grant, and then the two serial numbers.
pub fn expose(
    exports: &Arc<Exports>,
    (valid, ticket): (&mut ValidGrants, Ticket),
    (payload, placement): (Segment, Placement),
    grant: &mut [u8; GRANT_LIMIT],
) -> Option<usize> {
    let (made, allocation) = (exports.grant(placement.kind, payload))
        .inspect_err(|error| tracing::debug!("a device buffer is streamed: {error}"))
        .ok()?;
    let serials = [allocation, valid.issue(ticket)?].map(Serial::to_ne_bytes);
    grant[..GRANT_LEN].copy_from_slice(&made);
    grant[GRANT_LEN..LEN].copy_from_slice(serials.as_flattened());
    Some(LEN)
}

/// Whether a grant is for device memory. One for host memory has another length.
pub fn is_grant(grant: &[u8]) -> bool {
    const { assert!(LEN <= GRANT_LIMIT && LEN != size_of::<super::cma::Grant>()) };
    grant.len() == LEN
}
