//! What happens when a link opens and closes.

use weft_api::{Errno, Error, Event, EventFailure};

use crate::LinkId;
use crate::link::{Link, Phase};
use crate::matching::NO_SOURCE;
use crate::port::{Errand, Scope, Station};
use crate::wire::Violation;

impl Station {
    /// Gives a link up. Its operations fail when the transport has closed it.
    pub fn abandon(&mut self, id: LinkId, cause: Error) {
        let link = &mut self.links[id];
        if link.phase != Phase::Abandoned {
            link.phase = Phase::Abandoned;
            link.cause = Some(cause);
            self.busy.retain(|&busy| busy != id);
            self.errands.push(Errand::Close(id));
        }
    }
}

impl Scope<'_> {
    pub fn link_opened(&mut self, id: LinkId, peer: &[u8], data: &[u8]) {
        if self.station.links.get(id).is_none() {
            self.peer_called(id, peer);
        }
        let station = &mut *self.station;
        let link = &mut station.links[id];
        if link.phase != Phase::Connecting {
            return;
        }
        link.phase = Phase::Idle;
        if station.connected {
            station.directory.by_address.clear();
            link.address = peer.into();
            station.announce(|source| Ok(Event::Connected { source, data: data.to_vec() }));
        }
        station.mark_busy(id);
    }

    #[cold]
    pub fn link_violated(&mut self, id: LinkId, violation: Violation) {
        let cause = Errno::EPROTO.because(format!("the peer sent {violation}"));
        tracing::warn!("closing a link: {cause}");
        self.station.abandon(id, cause);
    }

    /// Fails all that depended on the link. `data` is what a rejecting listener sent.
    pub fn link_closed(&mut self, id: LinkId, cause: Error, data: &[u8]) {
        let Some(link) = self.station.links.get_mut(id) else { return };
        let phase = std::mem::replace(&mut link.phase, Phase::Abandoned);
        let cause = link.cause.take().unwrap_or(cause);
        tracing::info!("a link has closed: {cause}");
        self.station.busy.retain(|&busy| busy != id);
        self.station
            .errands
            .retain(|errand| !matches!(errand, Errand::Close(closing) if *closing == id));
        self.fail_payload(id, &cause);
        self.fail_requests(id, &cause);
        self.fail_deliveries(id, &cause);

        let station = &mut *self.station;
        let Some(link) = station.links.remove(id) else { return };
        let others = station.directory.remove(id, &link);
        self.note_losses(&link, &others, &cause);

        let station = &mut *self.station;
        if !others.is_empty() {
            // A call that nothing waits on must not hide the peer's end.
            let is_spare = |link: &Link| link.phase == Phase::Connecting && !link.is_route;
            if others.iter().all(|&other| is_spare(&station.links[other])) {
                others.iter().for_each(|&other| station.abandon(other, cause.clone()));
            }
        } else if station.connected {
            self.disconnected(phase, cause, data);
        } else if link.source != NO_SOURCE {
            // With its last link gone, a peer cannot satisfy the receives that name it.
            for receiver in &station.receivers {
                self.common.inboxes[receiver.inbox].fail_receives_from(
                    self.resources,
                    &cause,
                    link.source,
                );
            }
        }
    }

    /// A collective cannot wait for a message that may have been lost, though its sender lives.
    fn note_losses(&mut self, link: &Link, others: &[LinkId], cause: &Error) {
        let Station { directory, collective_receiver, links, .. } = &mut *self.station;
        let Some(receiver) = collective_receiver.filter(|_| link.source != NO_SOURCE) else {
            return;
        };
        directory.closed += 1;
        let losses = directory.losses.entry(link.source).or_default();
        if others.is_empty() || link.is_route {
            losses.to = directory.closed;
        }
        // The peer's claim to the link may have been lost too, unless it has claimed another.
        if link.peer_turn.is_some() || others.iter().all(|&id| links[id].peer_turn.is_none()) {
            losses.from = directory.closed;
            self.common.inboxes[receiver.inbox].fail_receives_from(
                self.resources,
                cause,
                link.source,
            );
        }
    }

    fn disconnected(&mut self, phase: Phase, cause: Error, data: &[u8]) {
        let station = &mut *self.station;
        station.directory.only = None;
        let cancelled = Errno::ECANCELED.because(format!("the connection has ended: {cause}"));
        for receiver in station.all_receivers().filter(|receiver| !receiver.shared) {
            self.common.inboxes[receiver.inbox].fail_receives(self.resources, &cancelled, |_| true);
        }
        match phase {
            Phase::Connecting => {
                station.announce(|source| Err(EventFailure::new(source, cause, data.to_vec())))
            }
            // Also after our own shutdown: when both sides shut down, each waits for this event.
            _ => station.announce(|source| Ok(Event::Shutdown { source })),
        }
    }
}
