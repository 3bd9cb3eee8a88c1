//! Handing requests to their links, writing what the links hold, and ending what cannot leave.

use weft_api::{Context, Errno, Error, Flags, Result};
use weft_transport::{LinkId, Transport};

use super::{EndpointMut, EndpointState, WorkerState};
use crate::completion::Report;
use crate::limits::UNANSWERED;
use crate::link::{Kind, Outlet, Request, Step};

/// Writes a request that was posted with `flags`, or queues it. Returns whether output is left for
/// a later call.
#[inline]
pub fn submit(
    endpoint: &mut EndpointMut<'_>,
    (transport, id): (&mut dyn Transport, LinkId),
    request: Request,
    flags: Flags,
) -> bool {
    let mut outlet = Outlet::new(transport, id);
    let written =
        endpoint.state.links.submit(&mut outlet, request, flags, &mut endpoint.worker.pool);
    count_written(endpoint, &mut outlet);
    let Some(request) = written else { return true };
    frame_written(endpoint, id, request);
    outlet.has_held() || endpoint.state.links.has_unsent_injects()
}

#[inline(always)]
fn count_written(endpoint: &mut EndpointMut<'_>, outlet: &mut Outlet<'_>) {
    endpoint.state.links[outlet.link()].sender.confirmations.count_written(outlet.take_count());
}

#[inline]
fn frame_written(endpoint: &mut EndpointMut<'_>, id: LinkId, request: Box<Request>) {
    let EndpointState { links, rendezvous, .. } = &mut *endpoint.state;
    let (pool, resources) = (&mut endpoint.worker.pool, &mut *endpoint.resources);
    match request.kind() {
        Kind::ReadyToSend(send) => {
            rendezvous.announced((links, id), (send, request), pool, resources)
        }
        _ => links.last_frame_written(id, request, pool, resources),
    }
}

/// Makes all the calls to the transport that are due. Returns whether any bytes left.
#[inline(never)]
pub fn write_out(endpoint: &mut EndpointMut<'_>, transport: &mut dyn Transport) -> bool {
    let (mut moved, mut place) = (false, 0);
    endpoint.state.links.set_yielded(false);
    start_transfers(endpoint, transport);
    while let Some(&id) = endpoint.state.links.pending().get(place) {
        if endpoint.state.links[id].is_abandoned() {
            match endpoint.state.links[id].is_evicted() {
                true => transport.abort(id),
                false => transport.close(id),
            }
            endpoint.state.links.remove_pending(place);
            continue;
        }
        let mut outlet = Outlet::new(transport, id);
        match write_link(endpoint, &mut outlet) {
            Ok(true) => endpoint.state.links.remove_pending(place),
            Ok(false) => place += 1,
            // Half a frame has left, and the rest cannot follow.
            Err(cause) => endpoint.state.links.abandon(id, cause),
        }
        count_written(endpoint, &mut outlet);
        moved |= outlet.has_moved();
    }
    start_transfers(endpoint, transport);
    if moved && transport.flush() || endpoint.state.has_output() {
        endpoint.resources.output_held();
    }
    moved
}

#[inline]
fn start_transfers(endpoint: &mut EndpointMut<'_>, transport: &mut dyn Transport) {
    let EndpointState { links, rendezvous, .. } = &mut *endpoint.state;
    if rendezvous.transfers.needs_call() {
        let WorkerState { registrations, pool, .. } = &mut *endpoint.worker;
        rendezvous.call_transport(transport, links, (registrations, pool));
    }
}

/// Writes until the link is full, must wait, or has written one of several pieces. Returns whether
/// nothing is left.
fn write_link(endpoint: &mut EndpointMut<'_>, outlet: &mut Outlet<'_>) -> Result<bool> {
    let (id, mut is_held) = (outlet.link(), false);
    loop {
        let mut step = endpoint.state.links[id].write(outlet, is_held);
        if let Step::Read(read) = step {
            let Some(stop) = endpoint.target().write_read(outlet, read)? else { continue };
            step = stop;
        }
        let link = &mut endpoint.state.links[id];
        match step {
            Step::Written(request) => {
                count_written(endpoint, outlet);
                frame_written(endpoint, id, request);
            }
            Step::Unfunded(len) => {
                let send = endpoint.state.rendezvous.number(link, len);
                link.sender.announce_first(send);
            }
            Step::Undecided => is_held = !endpoint.initiator().decide(outlet),
            Step::Probe => endpoint.state.links.probe(id),
            Step::Read(_) => {}
            // What has arrived meanwhile may need an answer, which must not wait for all the rest.
            Step::Piece => {
                endpoint.state.links.set_yielded(true);
                return Ok(false);
            }
            Step::Blocked => return link.sender.failure().map_or(Ok(false), Err),
            Step::Done => return Ok(true),
        }
    }
}

/// Whether something that the application takes as sent cannot leave without word from a peer.
pub(super) fn has_stranded_inject(state: &EndpointState, transport: &dyn Transport) -> bool {
    let links = &state.links;
    links.has_unsent_injects()
        && (transport.awaits_input()
            || links.pending().iter().any(|&id| links[id].sender.waits_for_peer())
            || state.rendezvous.holds_inject())
}

/// Fails a closed link's requests, oldest first.
pub(super) fn fail_requests(endpoint: &mut EndpointMut<'_>, id: LinkId, cause: &Error) {
    let EndpointState { links, rendezvous, .. } = &mut *endpoint.state;
    let pool = &mut endpoint.worker.pool;
    let mut fail = |report: Report| report.fail(endpoint.resources, cause.clone());
    while let Some(report) = links[id].sender.confirmations.take_oldest() {
        fail(report);
    }
    for request in rendezvous.take_announced(&mut links[id]) {
        fail(links.retire(id, request, pool).report);
    }
    while let Some(awaited) = links[id].sender.answers.take_oldest() {
        fail(awaited.report);
    }
    while let Some(request) = links[id].sender.take_unwritten() {
        rendezvous.forget(&request);
        fail(links.retire(id, request, pool).report);
    }
    while let Some(held) = links[id].sender.turns.next() {
        fail(held.awaited.report);
    }
}

/// Cancels a request that has not begun, and says whether there was one. One that has begun goes
/// on, and is marked for the case that it fails.
pub fn cancel(endpoint: &mut EndpointMut<'_>, context: Context) -> bool {
    let EndpointState { links, rendezvous, .. } = &mut *endpoint.state;
    let Some((id, request)) = links.cancel(context) else {
        // Any number of sends may wait for their match, and a cancel must not cost as much.
        let announced = rendezvous.requests_mut().take(UNANSWERED).map(|(_, it)| it.report_mut());
        let begun = links.begun_reports().chain(announced).find(|it| it.context == context);
        begun.into_iter().for_each(|report| report.is_cancelled = true);
        return false;
    };
    rendezvous.forget(&request);
    let awaited = links.retire(id, request, &mut endpoint.worker.pool);
    awaited.report.fail(endpoint.resources, Errno::ECANCELED.into());
    true
}
