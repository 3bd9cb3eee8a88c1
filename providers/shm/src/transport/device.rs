//! Long messages from device to device: the receiver maps the sender's allocation and copies.

use rustix::process::Pid;
use weft_api::{Errno, Placement, Result, Segment};
use weft_hmem::ipc::{self, Fetch, GRANT_LEN, Importer};
use weft_transport::{GRANT_LIMIT, LinkId, Sink, Ticket};

use super::{SharedMemory, open};

/// How many copies are under way at once. Each has a lane of its own on the device.
const COPY_LIMIT: usize = 8;

#[derive(Default)]
pub struct DeviceCopies {
    /// Before the mappings, which they may be reading.
    running: Vec<(LinkId, Ticket, Fetch)>,
    importer: Importer,
}

impl DeviceCopies {
    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub fn forget(&mut self, process: libc::pid_t) {
        Pid::from_raw(process).into_iter().for_each(|owner| self.importer.forget(owner));
    }
}

pub fn expose(
    payload: Segment,
    placement: Placement,
    grant: &mut [u8; GRANT_LIMIT],
) -> Option<usize> {
    let made = ipc::grant(placement.kind, payload)
        .inspect_err(|error| tracing::debug!("a device buffer is streamed: {error}"))
        .ok()?;
    grant[..GRANT_LEN].copy_from_slice(&made);
    Some(GRANT_LEN)
}

/// Its length tells it from a grant of host memory.
pub fn is_grant(grant: &[u8]) -> bool {
    const { assert!(GRANT_LEN != size_of::<crate::direct::Grant>()) };
    grant.len() == GRANT_LEN
}

impl SharedMemory {
    /// # Safety
    /// As for `Transport::fetch`.
    pub(super) unsafe fn fetch_from_device(
        &mut self,
        id: LinkId,
        ticket: Ticket,
        grant: &[u8],
        (into, placement): (Segment, Placement),
    ) -> bool {
        let Some(link) = open(&mut self.links, id.0 as usize) else { return false };
        // A process in another namespace has no id here, and mappings are filed by that.
        let Some(owner) = Pid::from_raw(link.owner).filter(|_| !placement.is_host()) else {
            return false;
        };
        let DeviceCopies { running, importer } = &mut self.devices;
        if let Some(place) = running.len().checked_sub(COPY_LIMIT) {
            running[place].2.wait();
        }
        // SAFETY: the caller's promise; a copy is waited for before it is reported or dropped.
        match unsafe { importer.fetch(owner, grant, into, placement) } {
            Ok(fetch) => running.push((id, ticket, fetch)),
            Err(error) => {
                tracing::info!(
                    "cannot map the device memory of {}, so it streams: {error}",
                    link.peer
                );
                return false;
            }
        }
        self.request_chores();
        true
    }

    /// Reports the copies that have ended. Those of a link that is ending are waited for.
    pub(super) fn report_device_copies(&mut self, sink: &mut dyn Sink) {
        self.devices.running.retain_mut(|(id, ticket, fetch)| {
            let link = open(&mut self.links, id.0 as usize);
            if link.as_ref().is_none_or(|link| link.end.is_some()) {
                fetch.wait();
            }
            let Some(outcome) = fetch.outcome() else { return true };
            // A sender that has left may have reused its buffer during the copy.
            let present = link.is_some_and(|link| !link.socket.has_hung_up());
            let vouched: Result<()> = if present { Ok(()) } else { Err(Errno::ECONNRESET.into()) };
            sink.fetched(*id, *ticket, outcome.and(vouched));
            false
        });
        if !self.devices.is_idle() {
            self.pacing.note_traffic();
            self.pacing.hurry();
        }
    }
}
