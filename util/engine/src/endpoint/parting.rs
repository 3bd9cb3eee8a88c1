//! The end of an endpoint, when it closes or its process exits.
//!
//! From the start it takes no more posts and drops what arrives, so two sides that part at once
//! make room for each other. Each link writes what the application takes as sent, with all that
//! must precede it, and then a goodbye. The wait is over when the transport has confirmed that.

use std::time::{Duration, Instant};

use weft_api::{Errno, Error};
use weft_connect::{POLLING_STEP, Stopwatch, polling_pause};
use weft_transport::{LinkId, Transport};

use super::{EndpointMut, EndpointState, LOG, Polled, absence, inbound, lifecycle, outbound};
use crate::link::Link;

/// How long a link is waited for that owes nothing which was reported as sent.
const GRACE: Duration = Duration::from_secs(3);
/// How long a probe is waited for. Its peer has most likely died.
const PROBE_GRACE: Duration = Duration::from_millis(100);

/// Why an endpoint parts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    Close,
    /// Operations that are dropped fail, since the endpoint stays.
    Shutdown,
    /// The application's memory may be gone, and is read only where an inject must follow.
    Exit,
}

pub struct Parting {
    since_start: Stopwatch,
    since_progress: Stopwatch,
    /// It changes whenever a link makes progress.
    progress: u64,
    is_over: bool,
}

/// What a link still has to do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Debt {
    Nothing,
    Probe,
    /// Answers, sends that have not completed, or injects to a peer that has been seen to go.
    Courtesy,
    /// What the application takes as sent.
    Reported,
}

/// Takes the next step. Returns how long to pause before another, or `None` once the wait is over.
pub fn advance(
    endpoint: &mut EndpointMut<'_>,
    transport: &mut Polled,
    occasion: Occasion,
    now: Instant,
) -> Option<Duration> {
    if endpoint.state.parting.is_none() {
        begin(endpoint, transport.get_mut(), now);
    }
    drop_requests(endpoint, occasion);
    transport.poll(endpoint);
    super::upkeep(endpoint, transport.get_mut(), now);
    endpoint.state.routes.turn_posts_away();
    // A probe may have added a link.
    drop_requests(endpoint, occasion);
    write(endpoint, transport.get_mut());
    transport.poll(endpoint);
    judge(endpoint, transport.get(), now)
}

fn begin(endpoint: &mut EndpointMut<'_>, transport: &mut dyn Transport, now: Instant) {
    let (since_start, since_progress) =
        (Stopwatch::start(POLLING_STEP, now), Stopwatch::start(POLLING_STEP, now));
    endpoint.state.parting =
        Some(Parting { since_start, since_progress, progress: 0, is_over: false });
    for id in endpoint.state.links.ids().collect::<Vec<_>>() {
        inbound::skip_input(endpoint, id);
    }
    absence::replay(endpoint);
    for id in endpoint.state.links.ids().collect::<Vec<_>>() {
        endpoint.state.links[id].sender.confirmations.forget_figure();
    }
    transport.part();
}

/// Leaves each link with what must leave.
fn drop_requests(endpoint: &mut EndpointMut<'_>, occasion: Occasion) {
    let EndpointState { links, rendezvous, .. } = &mut *endpoint.state;
    for id in links.ids().collect::<Vec<_>>() {
        let is_new = !links[id].sender.is_parting();
        for request in links.part(id) {
            rendezvous.forget(&request);
            let report = links.retire(id, request, &mut endpoint.worker.pool).report;
            if occasion == Occasion::Shutdown {
                let cause = Errno::ESHUTDOWN.because("the connection was shut down");
                report.fail(endpoint.resources, cause);
            }
        }
        let link = &mut links[id];
        let reads_memory = link.sender.is_writing() || link.replies().has_long_reads();
        if is_new
            && occasion == Occasion::Exit
            && reads_memory
            && link.sender.unsent_injects().0 == 0
        {
            link.mute();
        }
    }
}

fn write(endpoint: &mut EndpointMut<'_>, transport: &mut dyn Transport) {
    let ids: Vec<LinkId> = endpoint.state.links.ids().collect();
    outbound::write_out(endpoint, transport);
    let EndpointState { links, rendezvous, .. } = &mut *endpoint.state;
    for &id in &ids {
        // Only after the last announcement, since that could take a number which this frees.
        if links[id].is_idle() {
            rendezvous.hand_over(links, id);
        }
        if links[id].is_idle() && links[id].goodbye_at().is_none() {
            links.say_goodbye(id);
        }
    }
    outbound::write_out(endpoint, transport);
}

fn judge(
    endpoint: &mut EndpointMut<'_>,
    transport: &dyn Transport,
    now: Instant,
) -> Option<Duration> {
    let state = &*endpoint.state;
    let (mut debt, mut progress) = (Debt::Nothing, 0u64);
    let (mut has_open_links, mut has_confirmations) = (false, false);
    for id in state.links.ids() {
        let link = &state.links[id];
        debt = debt.max(debt_of(state, id));
        progress += link.sender.confirmations.confirmed() + u64::from(link.has_opened());
        progress += link.sender.direct.ended();
        has_open_links |= link.is_open();
        has_confirmations |= link.sender.confirmations.are_made();
    }
    if has_open_links && !has_confirmations && !transport.drained() {
        debt = Debt::Reported;
    }
    if !state.probes.is_empty() {
        debt = debt.max(Debt::Probe);
    }

    let peer_timeout = state.peer_timeout;
    let parting = endpoint.state.parting.as_mut().expect("it has begun");
    if std::mem::replace(&mut parting.progress, progress) != progress {
        parting.since_progress = Stopwatch::start(POLLING_STEP, now);
    }
    let (waited, stalled) = (parting.since_start.read(now), parting.since_progress.read(now));
    let has_waited = match debt {
        Debt::Nothing => true,
        Debt::Probe => stalled >= PROBE_GRACE,
        Debt::Courtesy => waited >= GRACE,
        Debt::Reported => peer_timeout.is_some_and(|limit| stalled >= limit),
    };
    if has_waited && !std::mem::replace(&mut parting.is_over, true) {
        let cause = Errno::EHOSTUNREACH.because(format!("it took nothing for {stalled:.1?}"));
        for id in endpoint.state.links.ids() {
            warn_of_loss(endpoint, &endpoint.state.links[id], &cause);
        }
    }
    let is_over = endpoint.state.parting.as_ref().is_some_and(|parting| parting.is_over);
    (!is_over).then(|| polling_pause(stalled))
}

fn debt_of(state: &EndpointState, id: LinkId) -> Debt {
    let link = &state.links[id];
    let confirmations = &link.sender.confirmations;
    if link.is_abandoned() {
        Debt::Nothing
    } else if link.sender.unsent_injects().0 > 0 || confirmations.reported_at_risk() > 0 {
        let is_gone = link.is_connecting() && state.routes.has_departed(link.source());
        if is_gone || link.peer_has_parted() { Debt::Courtesy } else { Debt::Reported }
    } else {
        let is_done = match link.goodbye_at() {
            Some(start) => confirmations.confirmed() >= start,
            // The rest of a frame that nobody was promised can stay unwritten.
            None => {
                link.is_connecting()
                    || link.is_muted()
                    || link.sender.is_writing() && link.replies().is_empty()
            }
        };
        if is_done { Debt::Nothing } else { Debt::Courtesy }
    }
}

/// A link of a parting endpoint is about to end.
pub fn link_closing(endpoint: &EndpointMut<'_>, link: &Link, cause: &Error) {
    if endpoint.state.parting.as_ref().is_some_and(|parting| !parting.is_over) {
        warn_of_loss(endpoint, link, cause);
    }
}

fn warn_of_loss(endpoint: &EndpointMut<'_>, link: &Link, cause: &Error) {
    let (injects, bytes) = link.sender.unsent_injects();
    let on_their_way = link.sender.confirmations.reported_at_risk();
    if (injects > 0 || on_their_way > 0) && !link.peer_has_parted() {
        let peer = lifecycle::display(endpoint.worker, link.name());
        tracing::warn!(
            target: LOG,
            "closing with output for {peer} lost: {injects} injects of {bytes} bytes in all, and \
             {on_their_way} bytes that were on their way: {cause}"
        );
    }
}
