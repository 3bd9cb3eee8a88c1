//! Cutting a link's bytes into frames, and handing each to the owner that it concerns.

use weft_api::{Errno, Error, Result, headroom};
use weft_transport::{Cell, LinkId};

use super::arrivals::Destination;
use super::{EndpointMut, EndpointState, LOG, lifecycle};
use crate::link::Credits;
use crate::message::{Incoming, Verdict};
use crate::wire::{Envelope, Frame, Header, Violation, Words};

/// Where fast paths may take over what arrives. Each does all that the general path would, or else
/// nothing, as these defaults do.
pub trait Shortcuts {
    /// Handles bytes that are one whole frame. Its payload may lie `apart`.
    fn whole_frame(
        _: &mut EndpointMut<'_>,
        _: LinkId,
        _bytes: &[u8],
        _apart: Option<&[u8]>,
    ) -> bool {
        false
    }

    /// Handles the first cells, and returns their number.
    fn cells(_: &mut EndpointMut<'_>, _: LinkId, _: &[Cell]) -> usize {
        0
    }

    /// Takes one or more frames from the start of `bytes`.
    fn frames(_: &mut EndpointMut<'_>, _: LinkId, _bytes: &mut &[u8]) -> bool {
        false
    }

    /// The same for a frame that starts with `head`, and whose payload `body` starts with.
    fn split_frame(_: &mut EndpointMut<'_>, _: LinkId, _head: &[u8], _body: &mut &[u8]) -> bool {
        false
    }
}

pub struct NoShortcuts;

impl Shortcuts for NoShortcuts {}

/// Consumes the next bytes of a link.
#[inline(never)]
pub fn receive<S: Shortcuts>(endpoint: &mut EndpointMut<'_>, id: LinkId, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let Some(link) = endpoint.state.links.get(id).filter(|link| link.is_open()) else { return };
        let outcome = if link.receiver.is_between_frames() {
            take_frame::<S>(endpoint, id, &mut bytes)
        } else if let Some(arrival) = link.receiver.payload() {
            continue_payload(endpoint, id, arrival, &mut bytes)
        } else {
            continue_head(endpoint, id, &mut bytes)
        };
        if let Err(violation) = outcome {
            return violated(endpoint, id, violation);
        }
    }
}

/// The same for two runs. If the first is just a head, its frame can take the second whole.
#[inline(never)]
pub fn receive_split<S: Shortcuts>(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    head: &[u8],
    mut body: &[u8],
) {
    match Header::read(head) {
        Some(header)
            if header.head_size() == Ok(head.len())
                && endpoint.state.links.get(id).is_some_and(|link| link.is_between_frames()) =>
        {
            if !S::split_frame(endpoint, id, head, &mut body)
                && let Err(violation) = take_head(endpoint, id, (header, head), &mut body)
            {
                return violated(endpoint, id, violation);
            }
        }
        _ => receive::<S>(endpoint, id, head),
    }
    if !body.is_empty() {
        receive::<S>(endpoint, id, body);
    }
}

/// Handles the frame that `bytes` start with.
#[inline(always)]
fn take_frame<S: Shortcuts>(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    bytes: &mut &[u8],
) -> Result<(), Violation> {
    if S::frames(endpoint, id, bytes) {
        return Ok(());
    }
    if let Some(header) = Header::read(bytes)
        && let Some((head, rest)) = bytes.split_at_checked(header.head_size()?)
    {
        *bytes = rest;
        return take_head(endpoint, id, (header, head), bytes);
    }
    continue_head(endpoint, id, bytes)
}

/// The commonest frame is spared the decoding of all the others.
#[inline(always)]
fn take_head(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    (header, head): (Header, &[u8]),
    bytes: &mut &[u8],
) -> Result<(), Violation> {
    if header.is_unacknowledged_message() {
        let envelope = Envelope::decode(header, &mut Words(&head[Header::SIZE..]));
        return message_arrived(endpoint, id, envelope, false, bytes);
    }
    dispatch(endpoint, id, (header, head), bytes)
}

#[cold]
fn continue_head(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    bytes: &mut &[u8],
) -> Result<(), Violation> {
    let Some(head) = endpoint.state.links[id].receiver.collect_head(bytes)? else { return Ok(()) };
    let header = Header::read(&head).expect("a head starts with its header");
    dispatch(endpoint, id, (header, &head), bytes)
}

/// `header` is the one read of the head's first word, which a peer may be changing. `bytes` follow
/// the head, and its owner may take the whole payload from them.
#[inline(never)]
fn dispatch(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    (header, head): (Header, &[u8]),
    bytes: &mut &[u8],
) -> Result<(), Violation> {
    let EndpointState { links, rendezvous, .. } = &mut *endpoint.state;
    let (pool, resources) = (&mut endpoint.worker.pool, &mut *endpoint.resources);
    let link = &mut links[id];
    if link.replies().is_overrun() {
        return Err("requests without reading the answers");
    }
    // A payload that is still to come: where it goes, its length, and how much is in place.
    let (destination, len, arrived) = match Frame::decode(header, Words(&head[Header::SIZE..]))? {
        Frame::Message { envelope, ack } => {
            return message_arrived(endpoint, id, envelope, ack, bytes);
        }
        Frame::ReadyToSend { envelope, send, grant, lead, awaits_match } => {
            let incoming = endpoint.matcher().announcement_arrived(
                id,
                (envelope, awaits_match),
                (send, grant, lead),
            )?;
            (Destination::Message { incoming, ack: false }, lead, 0)
        }
        Frame::Unexpected { send } => return rendezvous.unexpected_arrived(link, send),
        Frame::ClearToSend { send, receive, len, kept_lead } => {
            let verdict = Verdict::ClearToSend { receive, len, kept_lead };
            return rendezvous.verdict_arrived((links, id), (send, verdict), pool, resources);
        }
        Frame::Finish { send, error } => {
            let verdict = Verdict::Finish(error);
            return rendezvous.verdict_arrived((links, id), (send, verdict), pool, resources);
        }
        Frame::Data { receive, len, ack } => {
            let (incoming, start) = rendezvous.data_arrived(link, receive, len)?;
            (Destination::Message { incoming, ack }, start + len, start)
        }
        Frame::Write(remote) => match endpoint.target().write_arrived(id, &remote, bytes) {
            Some(incoming) => (Destination::Access(incoming), remote.len, 0),
            None => return Ok(()),
        },
        Frame::LongWrite(remote, landed) => {
            return endpoint.target().long_write_arrived(id, &remote, landed);
        }
        Frame::Piece { len } => {
            let (incoming, start) = endpoint.target().piece_arrived(id, len)?;
            (Destination::Access(incoming), start + len, start)
        }
        Frame::Notice { len, data } => {
            endpoint.target().notice_arrived(id, len, data);
            return Ok(());
        }
        Frame::Ask { key } => {
            endpoint.target().ask_arrived(id, key);
            return Ok(());
        }
        Frame::Grant { key, terms, grant } => {
            link.sender.grants.grant_arrived(key, terms, grant);
            return Ok(());
        }
        Frame::Revoke { key, was_granted } => {
            link.sender.grants.revoke(key);
            if was_granted {
                endpoint.initiator().release(id);
            }
            return Ok(());
        }
        Frame::Release => return link.receiver.release_arrived(),
        Frame::Read(remote) => {
            endpoint.target().read_arrived(id, &remote);
            return Ok(());
        }
        Frame::Atomic(remote, arithmetic) => {
            match endpoint.target().atomic_arrived(id, (&remote, arithmetic), bytes)? {
                Some((incoming, len)) => (Destination::Access(incoming), len, 0),
                None => return Ok(()),
            }
        }
        Frame::Reply { len } => match link.sender.answers.reply_arrived(resources, len, bytes)? {
            Some(place) => (Destination::Result(place), len, 0),
            None => return Ok(()),
        },
        Frame::Deferred => return link.sender.answers.defer(),
        Frame::Result { len } => {
            (Destination::Result(link.sender.answers.piece_arrived(len)?), len, 0)
        }
        Frame::ResultEnd { error } => return link.sender.answers.result_ended(resources, error),
        Frame::Ack { count, error } => return link.sender.answers.arrived(resources, count, error),
        Frame::Credit { bytes, messages, full } => {
            return link.sender.credit_arrived(Credits { bytes, messages }, full);
        }
        Frame::Route(claim) => return lifecycle::claim_arrived(endpoint, id, claim),
        Frame::Gap { lost } => return lifecycle::gap_arrived(endpoint, id, lost),
        Frame::Member { number, is_sender: false, address } => {
            return link.member_arrived(number, address);
        }
        Frame::Member { number, is_sender: true, address } => {
            lifecycle::name_arrived(endpoint, id, number, address);
            return Ok(());
        }
        Frame::Open { incarnation, allows_direct } => {
            let is_first = link.sender.grants.are_allowed().is_none();
            link.sender.grants.set_allowed(allows_direct);
            link.set_peer_incarnation(incarnation);
            match is_first {
                true => lifecycle::introduced(endpoint, id),
                false => endpoint.initiator().release(id),
            }
            return Ok(());
        }
        Frame::Handover { send, len } => {
            link.receiver.admit_handover(len)?;
            // Without its payload, the message fails its receive.
            let skipped = Destination::Message { incoming: Incoming::Skipped, ack: false };
            let kept = headroom::charge(len)
                .map(|()| Destination::Handover { send, payload: pool.take(len) });
            (kept.unwrap_or(skipped), len, 0)
        }
        Frame::Goodbye { stays } => {
            link.goodbye_arrived(stays);
            endpoint.matcher().settle_handovers(id);
            return Ok(());
        }
        Frame::Padding => return Ok(()),
    };
    expect_payload(endpoint, id, destination, (len, arrived))
}

#[inline(always)]
fn message_arrived(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    envelope: Envelope,
    ack: bool,
    bytes: &mut &[u8],
) -> Result<(), Violation> {
    match endpoint.matcher().message_arrived(id, envelope, bytes)? {
        Some(incoming) => {
            return expect_payload(
                endpoint,
                id,
                Destination::Message { incoming, ack },
                (envelope.len, 0),
            );
        }
        None if ack => endpoint.state.links.replies(id).answer_message(Ok(())),
        None => {}
    }
    Ok(())
}

/// Says where the link's next bytes go: a payload of `len` bytes, of which some have `arrived`.
#[inline(always)]
fn expect_payload(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    destination: Destination,
    (len, arrived): (usize, usize),
) -> Result<(), Violation> {
    if arrived == len {
        return payload_arrived(endpoint, id, destination, Ok(()));
    }
    let is_matched =
        matches!(destination, Destination::Message { incoming: Incoming::Receive(_), .. });
    let arrival = endpoint.state.arrivals.insert(destination, len, arrived);
    endpoint.state.links[id].receiver.start_payload(arrival, is_matched);
    Ok(())
}

#[inline(never)]
fn continue_payload(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    arrival: u32,
    bytes: &mut &[u8],
) -> Result<(), Violation> {
    match_late(endpoint, id, arrival);
    let EndpointState { arrivals, rendezvous, .. } = &mut *endpoint.state;
    let arrival = arrivals.get_mut(arrival);
    arrival.fill(bytes, rendezvous, &mut endpoint.worker.regions);
    if arrival.is_whole() { finish_payload(endpoint, id) } else { Ok(()) }
}

/// Spares the rest of an unexpected payload its second copy, if its receive has been posted.
#[inline]
fn match_late(endpoint: &mut EndpointMut<'_>, id: LinkId, arrival: u32) {
    if let Some(envelope) = endpoint.state.arrivals.get_mut(arrival).unexpected()
        && let Some(delivery) = endpoint.matcher().match_late(id, envelope)
    {
        endpoint.worker.pool.give(endpoint.state.arrivals.get_mut(arrival).redirect(delivery));
        endpoint.state.links[id].receiver.note_payload_matched();
    }
}

/// The number of the payload for which a link's transport wants room.
#[inline]
pub fn arrival_to_land(endpoint: &mut EndpointMut<'_>, id: LinkId) -> Option<u32> {
    arrival_of(endpoint.state, id).inspect(|&arrival| match_late(endpoint, id, arrival))
}

/// The number of the payload that is arriving on a link, if the link's bytes are still wanted.
#[inline]
fn arrival_of(state: &EndpointState, id: LinkId) -> Option<u32> {
    state.links.get(id).filter(|link| link.is_open())?.receiver.payload()
}

/// The transport says that it has read `len` bytes of a payload straight to their place.
pub fn landed(endpoint: &mut EndpointMut<'_>, id: LinkId, len: usize) {
    let state = &mut *endpoint.state;
    let arrival = arrival_of(state, id).map(|arrival| state.arrivals.get_mut(arrival));
    match arrival.map(|arrival| (arrival.landed(len), arrival.is_whole())) {
        Some((true, false)) => {}
        Some((true, true)) => finish_payload(endpoint, id)
            .unwrap_or_else(|violation| violated(endpoint, id, violation)),
        _ => lifecycle::overran(state, id, len),
    }
}

#[inline(always)]
fn take_payload(state: &mut EndpointState, id: LinkId) -> Option<(Destination, Result<()>)> {
    Some(state.arrivals.remove(state.links[id].receiver.end_payload()?))
}

fn finish_payload(endpoint: &mut EndpointMut<'_>, id: LinkId) -> Result<(), Violation> {
    let (destination, stored) = take_payload(endpoint.state, id).expect("a payload is arriving");
    payload_arrived(endpoint, id, destination, stored)
}

/// Tells a payload's owner that all of it has arrived; `stored` says whether it reached its device.
#[inline(always)]
fn payload_arrived(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    destination: Destination,
    stored: Result<()>,
) -> Result<(), Violation> {
    match (destination, stored) {
        (Destination::Message { incoming, ack }, stored) => {
            let answer = endpoint.matcher().payload_arrived(id, incoming, stored);
            if ack {
                endpoint.state.links.replies(id).answer_message(answer);
            }
        }
        (Destination::Access(incoming), stored) => {
            endpoint.target().payload_arrived(id, incoming, stored)
        }
        (Destination::Handover { send, payload }, _) => {
            endpoint.state.links[id].receiver.keep_handover(send, payload);
        }
        // The peer's answer will say success, so only the link's end can report our own error.
        (Destination::Result(_), Err(error)) => endpoint.state.links.abandon(id, error),
        (Destination::Result(place), Ok(())) => {
            let answers = &mut endpoint.state.links[id].sender.answers;
            return answers.arrived(endpoint.resources, usize::from(place.is_answer), None);
        }
    }
    Ok(())
}

/// Ends the payload that the end of a link has cut short.
pub fn fail_payload(endpoint: &mut EndpointMut<'_>, id: LinkId, cause: &Error) {
    if let Some((Destination::Message { incoming: Incoming::Receive(delivery), .. }, _)) =
        take_payload(endpoint.state, id)
    {
        endpoint.matcher().finish(delivery, Err(cause.clone()));
    }
}

/// Has a link of a parting endpoint drop what arrives from now on.
pub fn skip_input(endpoint: &mut EndpointMut<'_>, id: LinkId) {
    let EndpointState { links, arrivals, .. } = &mut *endpoint.state;
    let missing = links[id].receiver.payload().map(|arrival| arrivals.get_mut(arrival).missing());
    let cause = Errno::ECANCELED.because("the endpoint that was receiving the message has closed");
    fail_payload(endpoint, id, &cause);
    endpoint.state.links[id].receiver.skip_frames(missing.unwrap_or(0));
}

#[cold]
fn violated(endpoint: &mut EndpointMut<'_>, id: LinkId, violation: Violation) {
    let cause = Errno::EPROTO.because(format!("the peer sent {violation}"));
    tracing::warn!(target: LOG, "closing a link: {cause}");
    endpoint.state.links.abandon(id, cause);
}
