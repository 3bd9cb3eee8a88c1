//! Posting sends, reads, writes and atomics: finding a link with room, and giving it the request.

use std::time::Instant;

use weft_api::{Atomic, Errno, Flags, Message, PeerId, Result, Rma, headroom};
use weft_domain::Resources;
use weft_transport::LinkId;
use weft_transport::Path;

use crate::completion::{Bindings, EndpointId};
use crate::endpoint::{EndpointMut, EndpointSet, outbound};
use crate::limits::{HELD_BACK, INJECT};
use crate::link::{Needs, Request};
use crate::memory::Buffer;
use crate::message::Outgoing;
use crate::rma::{AtomicBuffers, Operation, likely_path};

/// How many accesses with `FI_MORE` are gathered before they go to a memory plane together.
const BATCH: usize = 16;

/// Sends `payload`, which stands for the message's own buffers.
#[inline(never)]
pub fn send(
    set: &mut EndpointSet,
    resources: &mut Resources,
    bindings: &Bindings,
    message: &Message<'_>,
    payload: &Buffer,
) -> Result<()> {
    if is_short_on_device(payload) {
        let message = Message { flags: message.flags | Flags::INJECT, ..*message };
        return payload.through_host(|copy| send(set, resources, bindings, &message, copy));
    }
    let eager_limit = set.get(bindings.endpoint).ok_or_else(no_transmit)?.state.eager_limit();
    let outgoing = Outgoing::new(message, payload, eager_limit)?;
    // An inject writes no entry.
    if !message.flags.contains(Flags::SILENT) {
        bindings.send.admit(resources, set.worker.holds_senders_back)?;
    }
    let id =
        find_link_with_room(set, resources, bindings.endpoint, message.peer, outgoing.needs())?;
    let (EndpointMut { state, worker, .. }, transport) = set.borrow(resources, bindings.endpoint);
    let (link, long) = (&state.links[id], (&mut state.rendezvous, &mut worker.registrations));
    let request = outgoing.into_request(bindings, (transport, id, link), long);
    if link.receiver.credits.should_piggyback() {
        state.links.repay(id);
    }
    start(set, resources, (bindings.endpoint, id), request, message.flags);
    Ok(())
}

#[inline(never)]
pub fn read(
    set: &mut EndpointSet,
    resources: &mut Resources,
    bindings: &Bindings,
    rma: &Rma<'_>,
    into: &Buffer,
) -> Result<()> {
    access(set, resources, bindings, Operation::read(bindings, rma, into)?)
}

#[inline(never)]
pub fn write(
    set: &mut EndpointSet,
    resources: &mut Resources,
    bindings: &Bindings,
    rma: &Rma<'_>,
    from: &Buffer,
) -> Result<()> {
    if is_short_on_device(from) && (rma.flags.contains(Flags::INJECT) || !from.is_registered()) {
        let rma = Rma { flags: rma.flags | Flags::INJECT, ..*rma };
        return from.through_host(|copy| write(set, resources, bindings, &rma, copy));
    }
    access(set, resources, bindings, Operation::write(bindings, rma, from)?)
}

pub fn atomic(
    set: &mut EndpointSet,
    resources: &mut Resources,
    bindings: &Bindings,
    atomic: &Atomic<'_>,
    buffers: &AtomicBuffers,
) -> Result<()> {
    access(set, resources, bindings, Operation::atomic(bindings, atomic, buffers)?)
}

/// Such a payload is copied out at once, and then goes the way of an injected one.
#[inline(always)]
fn is_short_on_device(payload: &Buffer) -> bool {
    !payload.is_host() && payload.len() <= INJECT
}

#[inline(always)]
fn access(
    set: &mut EndpointSet,
    resources: &mut Resources,
    bindings: &Bindings,
    operation: Operation<'_>,
) -> Result<()> {
    let endpoint = bindings.endpoint;
    set.get(endpoint).ok_or_else(no_transmit)?;
    // All transmits have the same queue.
    if !operation.flags().contains(Flags::SILENT) {
        bindings.send.admit(resources, set.worker.holds_senders_back)?;
    }
    let id =
        find_link_with_room(set, resources, endpoint, operation.peer(), [operation.needs(); 2])?;
    let flags = operation.flags();
    let (state, transport) = set[endpoint].parts();
    let link = &state.links[id];
    let is_streamed = operation.intent().filter(|_| state.has_plane()).is_none_or(|intent| {
        link.is_clear() && likely_path((transport, id, link), intent) == Path::Stream
    });
    let batches = !is_streamed && flags.contains(Flags::MORE) && link.sender.queued() + 1 < BATCH;
    let request = operation.into_request(is_streamed, &mut set.worker.pool)?;
    if is_streamed {
        start(set, resources, (endpoint, id), request, flags);
        return Ok(());
    }
    let (mut borrowed, transport) = set.borrow(resources, endpoint);
    outbound::submit(&mut borrowed, (transport, id), request, flags);
    match batches {
        true => set.output_held(resources, endpoint),
        false => set.flush_output(resources, endpoint),
    }
    Ok(())
}

#[cold]
fn no_transmit() -> weft_api::Error {
    Errno::EOPNOTSUPP.because("this context does not transmit")
}

/// Finds the peer's link. If that is not yet known, or has less room than is wanted, the endpoint
/// is polled once, after which the least will do.
#[inline(always)]
fn find_link_with_room(
    set: &mut EndpointSet,
    resources: &mut Resources,
    endpoint: EndpointId,
    peer: PeerId,
    [wanted, least]: [Needs; 2],
) -> Result<LinkId> {
    set.unpark(resources, endpoint);
    for (needs, polls) in [(wanted, false), (least, true)] {
        if polls {
            set.poll(resources, endpoint);
        }
        let (mut endpoint, transport) = set.borrow(resources, endpoint);
        let Some(id) = endpoint.route(transport, peer)? else { continue };
        let links = &endpoint.state.links;
        if !links[id].sender.has_room(needs) {
            if polls {
                note_refusal(&mut endpoint, id);
            }
            continue;
        }
        if links.has_spare_request() && (!needs.copy || links[id].is_idle()) {
            return Ok(id);
        }
        match headroom::charge(size_of::<Request>() + if needs.copy { INJECT } else { 0 }) {
            Ok(()) => return Ok(id),
            Err(error) if links[id].sender.requests() == 0 => return Err(error),
            // Those ahead of it free memory as they end.
            Err(_) => {}
        }
    }
    Err(Errno::EAGAIN.into())
}

/// Warns once about a peer that has given no message credits for seconds.
#[cold]
fn note_refusal(endpoint: &mut EndpointMut<'_>, id: LinkId) {
    let link = &mut endpoint.state.links[id];
    if link.sender.is_newly_held_back(Instant::now) {
        tracing::warn!(
            "{} has taken no message for {} s. It is out of the library, or holds all the \
             unexpected messages that FI_UNEXPECTED_MEMORY allows it ({} here)",
            endpoint.worker.addressing.display(link.name()),
            HELD_BACK.as_secs(),
            endpoint.state.budget.messages(),
        );
    }
}

/// Gives a link that has room a request that was posted with `flags`.
#[inline(always)]
pub fn start(
    set: &mut EndpointSet,
    resources: &mut Resources,
    (endpoint, id): (EndpointId, LinkId),
    request: Request,
    flags: Flags,
) {
    let (mut borrowed, transport) = set.borrow(resources, endpoint);
    let was_busy = borrowed.state.links[id].is_busy();
    let is_held = outbound::submit(&mut borrowed, (transport, id), request, flags);
    if was_busy {
        set.flush_output(resources, endpoint);
    } else if is_held {
        set.output_held(resources, endpoint);
    }
}
