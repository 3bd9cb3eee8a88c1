//! What happens when a link is dialled, opens and closes, and when the address vector changes.

use weft_api::{Errno, Error, Event, EventFailure, PeerId, Result};
use weft_domain::AddressChange;
use weft_transport::{LinkId, Transport};

use super::{EndpointMut, EndpointState, LOG, inbound, outbound};
use crate::completion::{NO_SOURCE, unknown_peer};
use crate::limits::CONTEXTS;

/// The link and the receive context for a peer that has no route yet, or names a later context.
#[cold]
pub fn dial(
    endpoint: &mut EndpointMut<'_>,
    transport: &mut dyn Transport,
    peer: PeerId,
) -> Result<(LinkId, u8)> {
    let state = &mut *endpoint.state;
    if state.is_connected() {
        return Err(Errno::ENOTCONN.because("the endpoint is not connected"));
    }
    let Some(table) = state.rx.table().filter(|_| state.is_enabled()) else {
        return Err(Errno::EOPBADSTATE.because("the endpoint is not enabled"));
    };
    let table = &endpoint.resources[table];
    let context = peer.0.checked_shr(64 - table.rx_ctx_bits()).unwrap_or(0);
    let entry = table.entry(peer).filter(|_| context < CONTEXTS as u64);
    let entry = entry.ok_or_else(|| unknown_peer(peer))?;
    let (id, dialled) =
        state.routes.find_or_dial((&mut state.links, transport), entry, &table.address(entry))?;
    if dialled {
        endpoint.resources.request_upkeep();
    }
    Ok((id, context as u8))
}

/// A link of ours, or one that a peer has called on, is ready. `data` is what an accepting peer sent.
pub fn opened(endpoint: &mut EndpointMut<'_>, id: LinkId, peer: &[u8], data: &[u8]) {
    let EndpointState { links, routes, rx, budget, .. } = &mut *endpoint.state;
    if links.get(id).is_none() {
        if let Err(error) = routes.add(links, id, peer, rx.source_of(endpoint.resources, peer)) {
            return tracing::warn!(target: LOG, "ignoring a link: {error}");
        }
        match budget.admit_peer(links.count()) {
            Ok(()) => routes.prefer_incoming(links, id),
            Err(cause) => links.abandon(id, cause),
        }
    }
    if !links[id].is_connecting() {
        return;
    }
    links.open(id);
    if routes.only() == Some(id) {
        links[id].set_address(peer);
        endpoint.state.push_event(|source| Ok(Event::Connected { source, data: data.to_vec() }));
    }
}

/// Fails all that depended on a link. `data` is what a rejecting listener sent.
pub fn closed(endpoint: &mut EndpointMut<'_>, id: LinkId, cause: Error, data: &[u8]) {
    let Some(link) = endpoint.state.links.get(id) else { return };
    let (was_connecting, was_only) =
        (link.is_connecting(), endpoint.state.routes.only() == Some(id));
    let cause = endpoint.state.links.close(id).unwrap_or(cause);
    tracing::info!(target: LOG, "a link has closed: {cause}");
    inbound::fail_payload(endpoint, id, &cause);
    outbound::fail_requests(endpoint, id, &cause);
    endpoint.matcher().fail_long_receives(Some(id), &cause);

    let EndpointState { links, routes, rx, reads, .. } = &mut *endpoint.state;
    let link = links.remove(id);
    reads.forget(link.replies());
    let (ended, source) = (routes.remove(links, id, &link, &cause), link.source());
    if was_only {
        return disconnected(endpoint, cause, was_connecting.then_some(data));
    }
    if source == NO_SOURCE {
        return;
    }
    // A collective cannot wait for a message that may have been lost, though its sender lives.
    let collective = rx.collective().inspect(|_| routes.note_losses(source, &ended));
    // With its last link gone, a peer cannot satisfy the receives that name it.
    let contexts = if ended.was_last { rx.contexts() } else { &[] };
    for binding in collective.iter().filter(|_| ended.lost_from).chain(contexts) {
        let context = &mut endpoint.domain.rx_contexts[binding.rx];
        context.fail_receives(endpoint.resources, &cause, Some(source));
    }
}

/// A connected endpoint's link has ended. If it never opened, `refusal` is the listener's data.
fn disconnected(endpoint: &mut EndpointMut<'_>, cause: Error, refusal: Option<&[u8]>) {
    let cancelled = Errno::ECANCELED.because(format!("the connection has ended: {cause}"));
    for binding in endpoint.state.rx.all().filter(|binding| !binding.shared) {
        endpoint.domain.rx_contexts[binding.rx].fail_receives(endpoint.resources, &cancelled, None);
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
    if endpoint.state.rx.contexts().iter().any(|binding| binding.shared) {
        let cause =
            Errno::ECANCELED.because("the endpoint that was receiving the message has closed");
        for id in endpoint.state.links.ids().collect::<Vec<_>>() {
            inbound::fail_payload(endpoint, id, &cause);
        }
        endpoint.matcher().fail_long_receives(None, &cause);
    }
}

pub fn address_changed(endpoint: &mut EndpointMut<'_>, change: AddressChange) {
    let EndpointState { links, routes, rx, .. } = &mut *endpoint.state;
    let Some(table) = rx.table().map(|table| &endpoint.resources[table]) else { return };
    for binding in rx.all() {
        endpoint.domain.rx_contexts[binding.rx].unexpected.addresses_changed();
    }
    match change {
        // A shared vector reports changes in batches, so the entry may be gone again.
        AddressChange::Inserted(entry) => {
            if routes.has_links() && table.entry(PeerId(entry.into())).is_some() {
                routes.entry_inserted(links, entry, &table.address(entry));
            }
        }
        AddressChange::Removed(entry) => routes.entry_removed(links, entry),
    }
}
