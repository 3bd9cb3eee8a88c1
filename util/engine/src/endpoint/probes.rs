//! Calls to peers whose link has broken, which nothing else may ever call again.
//!
//! If the peer lives, the new link carries each side's claim, and that shows what was lost. A dead
//! peer does not answer, and its call is soon given up without a word.

use std::time::{Duration, Instant};

use weft_api::{Errno, Error};
use weft_domain::AddressTable;
use weft_transport::{LinkId, Transport};

use super::routes::Routes;
use crate::link::{Link, Links, Peer, PeerAddress, Serial};

/// How long a peer has to answer.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long a peer's other links get to close, or to show that they had opened.
const RETRY: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Probes {
    /// The peers that are to be called, each with the name and the address that its last link had.
    due: Vec<(Peer, PeerAddress, PeerAddress)>,
    /// Oldest first, each with its deadline.
    calls: Vec<(LinkId, Serial, Instant)>,
    idle_calls: Vec<IdleCall>,
}

/// A call from before its peer's other link ended.
struct IdleCall {
    id: LinkId,
    serial: Serial,
    /// Why that link ended.
    cause: Error,
    deadline: Option<Instant>,
}

impl Probes {
    pub fn add(&mut self, link: &Link) {
        self.due.push((link.peer(), link.name().clone(), link.address().clone()));
    }

    /// Has a call given up, unless it opens at once.
    pub fn add_idle_call(&mut self, links: &Links, id: LinkId, cause: Error) {
        self.idle_calls.push(IdleCall { id, serial: links[id].serial(), cause, deadline: None });
    }

    pub fn is_empty(&self) -> bool {
        self.due.is_empty() && self.calls.is_empty() && self.idle_calls.is_empty()
    }

    /// Whether a link is a probe that has not opened, and that nothing has been posted to.
    pub fn is_bare(&self, links: &Links, id: LinkId) -> bool {
        let serial = links[id].serial();
        waits_alone(links, id, serial) && self.calls.iter().any(|call| call.1 == serial)
    }

    /// Makes the calls that are due, and gives up those that are late. Returns the next deadline.
    pub fn advance(
        &mut self,
        (links, routes): (&mut Links, &mut Routes),
        (transport, table): (&mut dyn Transport, &AddressTable),
        now: Instant,
    ) -> Option<Instant> {
        self.idle_calls.retain_mut(|IdleCall { id, serial, cause, deadline }| {
            let is_idle = waits_alone(links, *id, *serial);
            if is_idle && *deadline.get_or_insert(now + RETRY) <= now {
                routes.withdraw(links, *id);
                links.abandon(*id, cause.clone());
            }
            is_idle && !links[*id].is_abandoned()
        });
        for (peer, name, address) in std::mem::take(&mut self.due) {
            // The entry may be another peer's by now.
            if table.address(peer.entry).is_none_or(|known| *known != *name) {
                continue;
            }
            // The end of a peer's last link fails the receives that name it, and a call would hide that.
            let has_idle_call = self.idle_calls.iter().any(|call| links[call.id].peer() == peer);
            if has_idle_call || routes.has_closing_link(links, &address) {
                self.due.push((peer, name, address));
            } else if transport.is_listening(&address) != Some(false)
                && let Ok((id, true)) =
                    routes.find_or_dial((links, transport), peer, (&name, &address))
            {
                self.calls.push((id, links[id].serial(), now + PATIENCE));
            }
        }
        // One that is given up stays until it has closed, so that its end is known for a probe's.
        self.calls.retain(|&(id, serial, deadline)| {
            let is_bare = waits_alone(links, id, serial);
            if is_bare && deadline <= now {
                routes.withdraw(links, id);
                links.abandon(id, Errno::ETIMEDOUT.because("the peer did not answer a probe"));
            }
            is_bare
        });
        let next =
            self.calls.iter().map(|&(.., deadline)| deadline).find(|&deadline| deadline > now);
        next.into_iter()
            .chain((!self.due.is_empty() || !self.idle_calls.is_empty()).then(|| now + RETRY))
            .min()
    }
}

/// Whether a call has not opened, and nothing has been posted to it.
fn waits_alone(links: &Links, id: LinkId, serial: Serial) -> bool {
    let link = links.get(id).filter(|link| link.serial() == serial);
    link.is_some_and(|link| !link.has_opened() && link.sender.requests() == 0)
}
