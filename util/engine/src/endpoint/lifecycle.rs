//! What happens when a link is dialled, opens and closes, and when the address vector changes.

use std::time::Instant;

use weft_api::{
    Completion, Errno, Error, Event, EventFailure, Failure, Flags, PeerId, Result, settings,
};
use weft_domain::AddressChange;
use weft_transport::{LinkId, Transport};

use super::{EndpointMut, EndpointState, LOG, WorkerState, absence, inbound, outbound, parting};
use crate::completion::{Audience, NO_SOURCE, unknown_peer};
use crate::limits::CONTEXTS;
use crate::link::{Link, Peer};
use crate::wire::{Frame, RouteClaim, Violation};

/// The link for a peer that has no route yet, or `None` while its address is being asked for.
#[cold]
pub fn dial(
    endpoint: &mut EndpointMut<'_>,
    transport: &mut dyn Transport,
    peer: PeerId,
) -> Result<Option<LinkId>> {
    if endpoint.state.spool.holds_an_end() {
        absence::replay(endpoint);
    }
    let state = &mut *endpoint.state;
    if state.is_connected() {
        return Err(Errno::ENOTCONN.because("the endpoint is not connected"));
    }
    if state.parting.is_some() {
        return Err(Errno::ESHUTDOWN.because("the process is exiting"));
    }
    let Some(table) = state.rx.table().filter(|_| state.is_enabled()) else {
        return Err(Errno::EOPBADSTATE.because("the endpoint is not enabled"));
    };
    let table = &endpoint.resources[table];
    let member = peer.0.checked_shr(64 - table.rx_ctx_bits()).unwrap_or(0);
    let entry = table.entry(peer).filter(|_| member < CONTEXTS as u64);
    let found = entry.and_then(|entry| Some((entry, table.address(entry)?)));
    let (entry, name) = found.ok_or_else(|| unknown_peer(peer))?;
    if table.is_behind_firewall(entry) && !state.routes.has_link_to(&state.links, &name) {
        let peer = display(endpoint.worker, &name);
        return Err(Errno::EFIREWALLADDR.because(format!("{peer} has no link to this endpoint")));
    }
    let peer = (Peer { entry, member: member as u8 }, table.rx_ctx_bits());
    let (id, dialled) = state.routes.resolve((&mut state.links, transport), peer, &name)?;
    if dialled {
        endpoint.resources.request_upkeep();
    }
    // A claim may wait on a link that no request follows it to.
    if state.has_output() {
        endpoint.resources.output_held();
    }
    Ok(id)
}

/// Gives up the links to a peer. Its messages that have arrived whole stay.
#[cold]
pub fn evict(endpoint: &mut EndpointMut<'_>, peer: PeerId) -> Result<()> {
    let EndpointState { links, routes, rx, .. } = &mut *endpoint.state;
    let ids = match rx.table().map(|table| &endpoint.resources[table]) {
        Some(table) => routes.links_of(links, table.entry(peer).ok_or_else(|| unknown_peer(peer))?),
        None => routes.only().into_iter().collect(),
    };
    ids.into_iter().for_each(|id| links.evict(id));
    Ok(())
}

/// A link of ours, or one that a peer has called on, is ready. `data` is what an accepting peer sent.
pub fn opened(endpoint: &mut EndpointMut<'_>, id: LinkId, peer: &[u8], data: &[u8]) {
    let EndpointState { links, routes, rx, .. } = &mut *endpoint.state;
    if links.get(id).is_none() {
        if let Err(error) =
            routes.add_incoming(links, id, peer, rx.source_of(endpoint.resources, peer))
        {
            return tracing::warn!(target: LOG, "ignoring a link: {error}");
        }
        routes.prefer_incoming(links, id);
    }
    let allows_direct = endpoint.allows_direct();
    let EndpointState { links, routes, budget, admission, probes, parting, .. } =
        &mut *endpoint.state;
    if !links[id].is_connecting() {
        return;
    }
    links.open(id);
    if parting.is_some() {
        links[id].receiver.skip_frames(0);
    }
    if routes.only() == Some(id) {
        links[id].set_address(peer);
        links[id].sender.grants.set_allowed(false);
        return endpoint
            .state
            .push_event(|source| Ok(Event::Connected { source, data: data.to_vec() }));
    }
    links.reply(id, Frame::Open { incarnation: routes.incarnation(), allows_direct });
    let is_ample = admission.admit(links, id, budget.room_for_peer(links.count()));
    let owes_claim = routes.note_contact(links[id].peer());
    if owes_claim {
        probes.add(&links[id]);
    }
    if owes_claim || !is_ample {
        endpoint.resources.request_upkeep();
    }
}

/// The peer is that member of the scalable endpoint with that name.
#[cold]
pub fn name_arrived(endpoint: &mut EndpointMut<'_>, id: LinkId, member: u8, name: &[u8]) {
    let EndpointState { links, routes, rx, probes, .. } = &mut *endpoint.state;
    links[id].note_family();
    if member == 0 {
        return;
    }
    let name = &*weft_api::Address::in_scope_of(name, links[id].address());
    let peer = Peer { entry: rx.source_of(endpoint.resources, name), member };
    if routes.name_arrived(links, id, (name, peer)) && routes.note_contact(peer) {
        probes.add(&links[id]);
        endpoint.resources.request_upkeep();
    }
}

/// The peer has said all about itself.
#[cold]
pub fn introduced(endpoint: &mut EndpointMut<'_>, id: LinkId) {
    endpoint.state.routes.note_introduction(id);
    fail_receives_from_families(endpoint);
}

/// Fails the receives that name a scalable peer, once it is sure that none of its links is left.
fn fail_receives_from_families(endpoint: &mut EndpointMut<'_>) {
    for (source, cause) in endpoint.state.routes.take_gone() {
        let context = &mut endpoint.worker.rx_contexts[endpoint.state.rx.own().rx];
        context.fail_receives(endpoint.resources, &cause, Some(source));
    }
}

/// The transport says how many of a link's last bytes are unconfirmed.
#[inline]
pub fn confirmed(endpoint: &mut EndpointMut<'_>, id: LinkId, unconfirmed: usize) {
    if let Some(link) = endpoint.state.links.get_mut(id) {
        link.sender.confirmations.update(endpoint.resources, unconfirmed);
    }
}

/// The transport says that it has read `len` bytes to a place that it was not given.
#[cold]
pub fn overran(state: &mut EndpointState, id: LinkId, len: usize) {
    if len > 0 && state.links.get(id).is_some() {
        let cause = Errno::EIO.because("the transport read more bytes than it had room for");
        state.links.abandon(id, cause);
    }
}

/// The peer's requests take this link from now on. A loss before them is reported first.
#[cold]
pub fn claim_arrived(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    claim: RouteClaim,
) -> Result<(), Violation> {
    let EndpointState { links, routes, dismissals, .. } = &mut *endpoint.state;
    let lost = routes.claim_arrived(links, id, claim)?;
    if let Some(spare) = routes.spare_link(links[id].address()) {
        dismissals.add_spare(links, spare, Instant::now());
        endpoint.resources.request_upkeep();
    }
    if lost > 0 {
        let peer = display(endpoint.worker, links[id].name());
        let loss = format!("{lost} messages or writes from {peer} were lost when a link broke");
        let source = links[id].source();
        report_loss(endpoint, Flags::RECV, source, loss);
    }
    Ok(())
}

/// The peer says how many of our messages and writes on earlier links it lacks.
#[cold]
pub fn gap_arrived(endpoint: &mut EndpointMut<'_>, id: LinkId, lost: u64) -> Result<(), Violation> {
    let EndpointState { links, routes, .. } = &mut *endpoint.state;
    let has_hidden_loss = routes.gap_arrived(links, id)?;
    let (peer, source) = (display(endpoint.worker, links[id].name()), links[id].source());
    let loss = match lost {
        0 if !has_hidden_loss => return Ok(()),
        0 => format!("sends to {peer} may have been lost when a link broke"),
        _ => format!("{lost} messages or writes to {peer} were lost when a link broke"),
    };
    report_loss(endpoint, Flags::SEND, source, loss);
    Ok(())
}

/// Writes an error that belongs to no operation, since those that it concerns have been reported.
/// They may have been any context's, so each queue and counter of that direction gets it.
fn report_loss(endpoint: &mut EndpointMut<'_>, direction: Flags, source: u32, loss: String) {
    tracing::warn!(target: LOG, "{loss}");
    let EndpointState { rx, tx, .. } = &*endpoint.state;
    let table = rx.table().filter(|_| source != NO_SOURCE);
    let name = table.map_or(PeerId::ANY, |table| endpoint.resources[table].source(source));
    let mut audience = Audience::default();
    audience.add(rx.own().reporter);
    let audience = if direction == Flags::RECV { &audience } else { tx };
    let entry = Completion { flags: Flags::MSG | direction, ..Completion::default() };
    let failure = || Failure::new(entry, Errno::ECONNRESET.because(loss.clone())).with_source(name);
    audience.tell(endpoint.resources, failure);
}

pub fn display(worker: &WorkerState, address: &[u8]) -> String {
    worker.addressing.display(address)
}

/// Fails all that depended on a link. `data` is what a rejecting listener sent.
pub fn closed(endpoint: &mut EndpointMut<'_>, id: LinkId, cause: Error, data: &[u8]) {
    let EndpointState { links, routes, probes, .. } = &mut *endpoint.state;
    let Some(was_connecting) = links.get(id).map(Link::is_connecting) else { return };
    let (was_only, was_probe) = (routes.only() == Some(id), probes.is_bare(links, id));
    let cause = links.close(id).unwrap_or(cause);
    tracing::info!(target: LOG, "a link has closed: {cause}");
    parting::link_closing(endpoint, &endpoint.state.links[id], &cause);
    endpoint.matcher().settle_handovers(id);
    endpoint.state.routes.note_received(&endpoint.state.links, id);
    inbound::fail_payload(endpoint, id, &cause);
    let sender = &endpoint.state.links[id].sender;
    let (writes, had_injects) = (sender.writes(), sender.unsent_injects().0 > 0);
    outbound::fail_requests(endpoint, id, &cause);
    endpoint.matcher().fail_long_receives(Some(id), &cause);

    let EndpointState { links, routes, long, probes, parting, .. } = &mut *endpoint.state;
    let link = links.remove(id);
    long.forget(id, link.replies());
    let (ended, source) =
        (routes.remove(links, (id, &link), (&cause, writes, had_injects)), link.source());
    ended.idle_calls.iter().for_each(|&call| probes.add_idle_call(links, call, cause.clone()));
    if ended.needs_probe && !link.is_evicted() {
        probes.add(&link);
    }
    if ended.needs_probe || !ended.idle_calls.is_empty() {
        endpoint.resources.request_upkeep();
    }
    let at_risk = link.sender.confirmations.reported_at_risk();
    let is_owed_word = parting.is_none() && !link.is_evicted();
    if is_owed_word && ended.drops_doubt && source != NO_SOURCE {
        let peer = display(endpoint.worker, link.name());
        let loss = format!("sends to {peer} may have been lost when it restarted");
        report_loss(endpoint, Flags::SEND, source, loss);
    } else if is_owed_word && at_risk > 0 && !link.peer_has_parted() {
        let peer = display(endpoint.worker, link.name());
        let loss = format!(
            "{peer} has not acknowledged {at_risk} bytes that were reported as sent: {cause}"
        );
        match ended.is_unsettled {
            true => report_loss(endpoint, Flags::SEND, source, loss),
            // If it lives, the next link tells what it lacks.
            false => tracing::warn!(target: LOG, "{loss}"),
        }
    }
    if was_only {
        return disconnected(endpoint, cause, was_connecting.then_some(data));
    }
    if source != NO_SOURCE && !was_probe && ended.is_peer_gone && link.is_in_family() {
        endpoint.state.routes.note_gone(source, cause.clone());
    }
    fail_receives_from_families(endpoint);
    if source == NO_SOURCE || was_probe {
        return;
    }
    let EndpointState { routes, rx, .. } = &mut *endpoint.state;
    // A collective cannot wait for a message that may have been lost, though its sender lives.
    let collective = rx.collective().filter(|_| link.peer().member == 0);
    let collective = collective.inspect(|_| routes.note_losses(source, &ended));
    // With its last link gone, a peer cannot satisfy the receives that name it.
    let own = (ended.is_peer_gone && !link.is_in_family()).then(|| rx.own());
    for binding in collective.iter().filter(|_| ended.lost_from).chain(own) {
        let context = &mut endpoint.worker.rx_contexts[binding.rx];
        context.fail_receives(endpoint.resources, &cause, Some(source));
    }
}

/// A connected endpoint's link has ended. If it never opened, `refusal` is the listener's data.
fn disconnected(endpoint: &mut EndpointMut<'_>, cause: Error, refusal: Option<&[u8]>) {
    let cancelled = Errno::ECANCELED.because(format!("the connection has ended: {cause}"));
    for binding in endpoint.state.rx.all().filter(|binding| !binding.shared) {
        endpoint.worker.rx_contexts[binding.rx].fail_receives(endpoint.resources, &cancelled, None);
    }
    endpoint.state.push_event(|source| match refusal {
        Some(data) => Err(EventFailure::new(source, cause, data.to_vec())),
        // Also after our own shutdown: when both sides shut down, each waits for this event.
        None => Ok(Event::Shutdown { source }),
    });
}

/// The endpoint's transport has been dropped. Receives of a shared context that it was filling
/// are cancelled, since the context lives on.
pub fn transport_dropped(endpoint: &mut EndpointMut<'_>) {
    if endpoint.state.rx.own().shared {
        let cause =
            Errno::ECANCELED.because("the endpoint that was receiving the message has closed");
        for id in endpoint.state.links.ids().collect::<Vec<_>>() {
            inbound::fail_payload(endpoint, id, &cause);
        }
        endpoint.matcher().fail_long_receives(None, &cause);
    }
}

pub fn address_changed(endpoint: &mut EndpointMut<'_>, change: AddressChange) {
    let EndpointState { links, routes, rx, dismissals, .. } = &mut *endpoint.state;
    let Some(table) = rx.table().map(|table| &endpoint.resources[table]) else { return };
    for binding in rx.all() {
        endpoint.worker.rx_contexts[binding.rx].unexpected.addresses_changed();
    }
    match change {
        // A shared vector reports changes in batches, so the entry may be gone again.
        AddressChange::Inserted(entry) => {
            if let Some(address) = routes.has_links().then(|| table.address(entry)).flatten() {
                routes.entry_inserted(links, entry, &address);
                dismissals.review(links);
            }
        }
        AddressChange::Removed(entry) => {
            let ids = routes.entry_removed(links, entry);
            if !ids.is_empty() && settings::AV_REMOVE_CLEANUP.get() {
                ids.into_iter().for_each(|id| dismissals.add(links, id, Instant::now()));
                endpoint.resources.request_upkeep();
            }
        }
    }
}
