//! What arrives while the application is absent, under `FI_PROGRESS_MANUAL`.
//!
//! Peers' accesses are served, and so is all else that needs no receive. Messages go to the spool.
//! An access thus overtakes them, as it does unexpected messages, unless its memory is a receive's:
//! then it is kept too, and the service thread reads all input.

use weft_api::{Errno, Error, Result};
use weft_transport::{LinkId, Sink, Ticket};

use super::arrivals::Destination;
use super::awaited_memory::AwaitedMemory;
use super::sieve::{Lane, Part, Sieve};
use super::sink::{EndpointSink, rejection};
use super::spool::{Contents, Event, Spool, Track};
use super::{EndpointMut, EndpointState, NoShortcuts, inbound, lifecycle};
use crate::link::Bookmark;
use crate::memory::take;
use crate::wire::{Frame, Remote};

/// Hands all that is spooled to its owners.
#[cold]
#[inline(never)]
pub fn replay(endpoint: &mut EndpointMut<'_>) {
    let Contents { events, bytes, mut tracks } = endpoint.state.spool.take();
    for (&id, Track { kept_place, .. }) in &mut tracks {
        if let Some(place) = kept_place {
            endpoint.state.links[id].receiver.swap_place(place);
            if endpoint.state.parting.is_some() {
                inbound::skip_input(endpoint, id);
            }
        }
    }
    let mut bytes = &bytes[..];
    for (id, event) in events {
        match event {
            Event::Opened { peer, data } => lifecycle::opened(endpoint, id, &peer, &data),
            Event::Input(len) => read(endpoint, id, take(&mut bytes, len)),
            Event::Immediate(queue, entry, source) => endpoint.resources[queue].push(entry, source),
            Event::Written(len, data) => {
                EndpointSink::<NoShortcuts>::new(endpoint.reborrow()).written(id, len, data)
            }
            Event::Unconfirmed(len) => lifecycle::confirmed(endpoint, id, len),
            Event::Closed { cause, data } => lifecycle::closed(endpoint, id, cause, &data),
        }
    }
    for (id, Track { mut sieve, kept_place }) in tracks {
        if let (Some(mut served_place), Lane::Served) = (kept_place, sieve.lane()) {
            // Its kept frames are whole, unless it was given up before they were read.
            if !endpoint.state.links[id].is_open() {
                inbound::fail_payload(
                    endpoint,
                    id,
                    &Errno::ECONNABORTED.because("its link was given up"),
                );
            }
            endpoint.state.links[id].receiver.swap_place(&mut served_place);
        }
        read(endpoint, id, &sieve.take_partial_head());
    }
}

fn read(endpoint: &mut EndpointMut<'_>, id: LinkId, bytes: &[u8]) {
    inbound::receive::<NoShortcuts>(endpoint, id, bytes);
}

/// Takes over a link's place in its stream.
fn start_track(EndpointState { links, arrivals, .. }: &mut EndpointState, id: LinkId) -> Track {
    let receiver = &mut links[id].receiver;
    let (mut sieve, mut kept_place) =
        (Sieve::within(receiver.take_partial_head()), Bookmark::default());
    if let Some(arrival) = receiver.payload().map(|arrival| arrivals.get_mut(arrival)) {
        let lane = match *arrival.destination() {
            Destination::Message { ack: true, .. } => {
                sieve.note_unanswered();
                Lane::Kept
            }
            Destination::Message { .. } | Destination::Handover { .. } => Lane::Kept,
            Destination::Access(_) | Destination::Result(_) => Lane::Served,
        };
        sieve.assign(lane, arrival.missing());
        if lane == Lane::Kept {
            receiver.swap_place(&mut kept_place);
        }
    }
    Track { sieve, kept_place: Some(kept_place) }
}

/// Serves or keeps each part of a link's next bytes.
fn sift(endpoint: &mut EndpointMut<'_>, id: LinkId, mut track: Track, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let head;
        let sieve = &mut track.sieve;
        let part = match sieve.next(&mut bytes) {
            Ok(None) => break,
            Ok(Some(Part::Payload(payload))) => payload,
            Ok(Some(Part::Head(whole))) => {
                head = whole;
                match head.decode() {
                    Ok(frame) => {
                        let lane = choose_lane(endpoint, id, sieve, &frame);
                        sieve.assign(lane, frame.payload_len());
                    }
                    Err(_) => sieve.assign(Lane::Kept, usize::MAX),
                }
                &head
            }
            // Whoever reads it will end the link.
            Err(_) => {
                head = sieve.take_partial_head();
                sieve.assign(Lane::Kept, usize::MAX);
                &head
            }
        };
        if sieve.lane() == Lane::Served {
            serve(endpoint, id, part, sieve.has_kept());
        } else if !endpoint.state.spool.keep(id, part) {
            endpoint.state.spool.put_track(id, track);
            replay(endpoint);
            read(endpoint, id, part);
            return read(endpoint, id, bytes);
        }
    }
    if track.sieve.has_kept() || track.kept_place.is_none() {
        endpoint.state.spool.put_track(id, track);
    } else {
        read(endpoint, id, &track.sieve.take_partial_head());
    }
}

fn serve(endpoint: &mut EndpointMut<'_>, id: LinkId, bytes: &[u8], follows_messages: bool) {
    if follows_messages {
        endpoint.state.immediates.withhold();
    }
    read(endpoint, id, bytes);
    for (queue, entry, source) in endpoint.state.immediates.take() {
        endpoint.state.spool.push(id, Event::Immediate(queue, entry, source));
    }
}

/// Chooses a frame's lane, and gives the answers that must come before its own.
fn choose_lane(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    sieve: &mut Sieve,
    frame: &Frame<'_>,
) -> Lane {
    let access = match frame {
        Frame::Write(remote) | Frame::LongWrite(remote, _) | Frame::Read(remote) => Some(remote),
        Frame::Atomic(remote, _) => Some(remote),
        _ => None,
    };
    let is_request =
        access.is_some() || matches!(frame, Frame::Piece { .. } | Frame::Notice { .. });
    let must_wait = sieve.is_shut()
        || match frame {
            // Its answer is an error, which cannot be given early.
            Frame::Message { envelope, .. } => endpoint.state.rx.get(envelope.context).is_none(),
            // It would have an older link dropped, with the messages that are kept of that.
            Frame::Route(_) => sieve.has_kept() || has_sibling_in_spool(endpoint.state, id),
            // An early answer tells the sender that it may look at the receive's buffer.
            _ if is_request && sieve.has_unanswered() => meets_receives(endpoint, None),
            _ => sieve.has_kept() && access.is_some_and(|it| meets_receives(endpoint, Some(it))),
        };
    if must_wait {
        sieve.shut();
        if is_request || matches!(frame, Frame::Ask { .. }) {
            endpoint.state.spool.note_kept_access();
        }
        return Lane::Kept;
    }
    match *frame {
        Frame::Message { ack: true, .. } | Frame::Data { ack: true, .. } => sieve.note_unanswered(),
        Frame::Message { .. }
        | Frame::Data { .. }
        | Frame::Handover { .. }
        | Frame::Goodbye { .. } => {}
        // Its sender holds later accesses back until it hears of it, and probes if there are any.
        Frame::ReadyToSend { send, .. } => {
            if !endpoint.worker.regions.is_empty() && !meets_receives(endpoint, None) {
                endpoint.state.links.reply(id, Frame::Unexpected { send });
            }
        }
        _ if is_request => {
            endpoint.state.links.replies(id).answer_early(sieve.take_unanswered());
            return Lane::Served;
        }
        _ => return Lane::Served,
    }
    Lane::Kept
}

fn has_sibling_in_spool(
    EndpointState { links, routes, spool, .. }: &EndpointState,
    id: LinkId,
) -> bool {
    routes.links_to(links[id].address()).any(|sibling| spool.has_track(sibling))
}

/// Whether an access could reach memory that a receive waits for. One that is unknown, or is the
/// probe before direct ones, could reach any region.
fn meets_receives(endpoint: &mut EndpointMut<'_>, access: Option<&Remote>) -> bool {
    let EndpointMut { state, worker, .. } = endpoint;
    let known = state.spool.awaited_memory.take().filter(|it| it.is_current(state, worker));
    let mut awaited = known.unwrap_or_else(|| AwaitedMemory::of(state, worker));
    let meets = match access.filter(|remote| remote.count > 0) {
        Some(remote) => worker.regions.addresses_of(remote).any(|range| awaited.meets(range)),
        None => awaited.meets_regions(worker),
    };
    state.spool.awaited_memory = Some(awaited);
    meets
}

/// Spools messages, and whatever must follow them. All else takes effect at once.
pub struct AbsentSink<'a>(pub EndpointMut<'a>);

impl AbsentSink<'_> {
    fn spool(&mut self) -> &mut Spool {
        &mut self.0.state.spool
    }

    fn direct(&mut self) -> EndpointSink<'_> {
        EndpointSink::new(self.0.reborrow())
    }

    fn end(&mut self, id: LinkId, cause: Error, data: &[u8]) {
        let Some(Track { kept_place, .. }) = self.spool().take_track(id) else {
            return lifecycle::closed(&mut self.0, id, cause, data);
        };
        if let Some(mut place) = kept_place {
            inbound::fail_payload(&mut self.0, id, &cause);
            self.0.state.links[id].receiver.swap_place(&mut place);
            self.0.state.links.end(id);
        }
        let mut sieve = Sieve::default();
        sieve.shut();
        self.spool().put_track(id, Track { sieve, kept_place: None });
        self.spool().push(id, Event::Closed { cause, data: data.to_vec() });
    }
}

impl Sink for AbsentSink<'_> {
    fn opened(&mut self, id: LinkId, peer: &[u8], data: &[u8]) {
        if !self.spool().has_ended(id) {
            return self.direct().opened(id, peer, data);
        }
        self.spool().push(id, Event::Opened { peer: peer.to_vec(), data: data.to_vec() });
    }

    fn receive(&mut self, id: LinkId, bytes: &[u8]) {
        let state = &mut *self.0.state;
        if state.parting.is_some() {
            return read(&mut self.0, id, bytes);
        }
        let is_wanted = state.links.get(id).is_some_and(|link| link.is_open());
        if !bytes.is_empty() && (is_wanted || state.spool.has_ended(id)) {
            let track = state.spool.take_track(id).unwrap_or_else(|| start_track(state, id));
            sift(&mut self.0, id, track, bytes);
        }
    }

    fn prefers_pause(&mut self) -> bool {
        self.spool().needs_reader()
    }

    fn landing(&mut self, _id: LinkId) -> Option<&mut [u8]> {
        None
    }

    fn landed(&mut self, id: LinkId, len: usize) {
        if !self.spool().has_ended(id) {
            lifecycle::overran(self.0.state, id, len);
        }
    }

    fn unconfirmed(&mut self, id: LinkId, len: usize) {
        match self.spool().has_ended(id) {
            true => self.spool().push(id, Event::Unconfirmed(len)),
            false => self.direct().unconfirmed(id, len),
        }
    }

    fn awaits_confirmation(&mut self, id: LinkId) -> bool {
        !self.spool().has_ended(id) && self.direct().awaits_confirmation(id)
    }

    fn fetched(&mut self, id: LinkId, ticket: Ticket, outcome: Result<()>) {
        self.direct().fetched(id, ticket, outcome);
    }

    fn accessed(&mut self, id: LinkId, ticket: Ticket, outcome: Result<()>) {
        self.direct().accessed(id, ticket, outcome);
    }

    fn written(&mut self, id: LinkId, len: usize, data: u32) {
        match self.spool().has_ended(id) {
            true => self.spool().push(id, Event::Written(len, data)),
            false => self.direct().written(id, len, data),
        }
    }

    fn interrupted(&mut self, id: LinkId, ticket: Ticket, stored: usize, cause: Error) {
        self.direct().interrupted(id, ticket, stored, cause);
    }

    fn closed(&mut self, id: LinkId, cause: Error) {
        self.end(id, cause, &[]);
    }

    fn rejected(&mut self, id: LinkId, data: &[u8]) {
        self.end(id, rejection(), data);
    }
}
