//! A plain message that leaves whole never becomes a request.

use weft_api::{Flags, PeerId};
use weft_domain::Resources;
use weft_transport::{Cell, CellTransport, LinkId};

use super::codec::PlainHead;
use super::qualify;
use crate::completion::{EndpointId, Report};
use crate::endpoint::{EndpointSet, EndpointState};
use crate::link::{Credits, Request};
use crate::memory::Run;
use crate::message::envelope;
use crate::post;
use crate::wire::Head;

/// Writes a plain send straight to an idle link. `words` are its tag and its immediate data.
#[inline(always)]
pub fn send(
    (set, resources): (&mut EndpointSet, &mut Resources),
    (endpoint, peer): (EndpointId, PeerId),
    (payload, words, flags): (Run, (u64, u64), Flags),
    report: impl FnOnce() -> Report,
) -> bool {
    let len = payload.len();
    let Some((state, transport)) = set.get_mut(endpoint).map(|endpoint| endpoint.parts()) else {
        return false;
    };
    let Some((id, link)) = qualify::link_for_send(state, peer, len) else { return false };
    if !link.sender.turns.is_clear() {
        return false;
    }
    let head = PlainHead::new(&envelope(len, words.0, words.1, flags));
    let written = transport.write(id, head.bytes(), payload.bytes(), flags.contains(Flags::MORE));
    if written.taken < head.bytes().len() + len {
        link.sender.confirmations.count_written(written.taken);
        let begun = (head.bytes(), payload, written.taken);
        return resume(set, resources, (endpoint, id), begun, (report(), flags));
    }
    link.sender.spend(Credits::of(len));
    let confirmations = &mut link.sender.confirmations;
    confirmations.count_written(head.bytes().len() + len);
    if flags.contains(Flags::INJECT) {
        confirmations.inject_written();
    }
    confirmations.send_written(resources, report(), len);
    if written.held {
        set.output_held(resources, endpoint);
    }
    true
}

/// Makes a request of a frame that the link has taken a part of.
#[cold]
#[inline(never)]
fn resume(
    set: &mut EndpointSet,
    resources: &mut Resources,
    link: (EndpointId, LinkId),
    (head, payload, taken): (&[u8], Run, usize),
    (report, flags): (Report, Flags),
) -> bool {
    if taken > 0 {
        let request =
            Request::message(report, Head::from_bytes(head), payload.into(), flags, false);
        post::start(set, resources, link, request.begun(taken), flags);
    }
    taken > 0
}

/// Writes an injected message, which nothing counts, as one cell.
#[inline(always)]
pub fn inject_cell(
    (state, transport): (&mut EndpointState, &mut impl CellTransport),
    peer: PeerId,
    (payload, (tag, data), flags): (&[u8], (u64, u64), Flags),
) -> bool {
    const WITH_DATA: Flags = Flags::TAGGED.union(Flags::REMOTE_CQ_DATA);
    if payload.len() > Cell::ROOM {
        return false;
    }
    let Some((id, link)) = qualify::link_for_send(state, peer, payload.len()) else { return false };
    if link.sender.confirmations.are_made() {
        return false;
    }
    let head = |flags| PlainHead::new(&envelope(payload.len(), tag, data, flags));
    // The arms are compiled apart, and each is then far shorter.
    let written = match flags {
        Flags::TAGGED => transport.write_cell(id, head(Flags::TAGGED).bytes(), payload),
        WITH_DATA => transport.write_cell(id, head(WITH_DATA).bytes(), payload),
        _ => transport.write_cell(id, head(flags).bytes(), payload),
    };
    if written {
        link.sender.spend(Credits::of(payload.len()));
    }
    written
}
