//! What may take a fast path. An operation is *plain* if it passes its test here, and its memory
//! is one range of the host's, which `Poster` tells from the application's descriptors.

use weft_api::{Flags, PeerId, RemoteSegment, Rma};
use weft_domain::{QueueId, Resources};
use weft_transport::LinkId;

use crate::completion::{NO_SOURCE, Reporter, RxBinding, RxBindings};
use crate::endpoint::EndpointState;
use crate::limits::INJECT;
use crate::link::{Credits, Link, Replies};
use crate::memory::Run;
use crate::message::{ACKNOWLEDGED, Rendezvous};
use crate::wire::PADDED_FROM;

/// A send that completes as soon as the transport has taken it.
#[inline(always)]
pub fn is_plain_send(flags: Flags, len: usize) -> bool {
    !flags.intersects(ACKNOWLEDGED | Flags::MATCH_COMPLETE | Flags::FENCE)
        && (len <= INJECT || !flags.contains(Flags::INJECT))
}

/// Whether the queue of transmits can take the entry, if there is one.
#[inline(always)]
pub fn has_room_for_entry(reporter: &Reporter, resources: &mut Resources, flags: Flags) -> bool {
    flags.contains(Flags::SILENT) || reporter.admit(resources, true).is_ok()
}

/// The link for a plain send, if that is eager, and the link would write it at once and as it is.
#[inline(always)]
pub(super) fn link_for_send(
    state: &mut EndpointState,
    peer: PeerId,
    len: usize,
) -> Option<(LinkId, &mut Link)> {
    let is_eager = len <= INJECT || len <= state.eager_limit().min(PADDED_FROM - 1);
    idle_route(state, peer).filter(|(_, link)| {
        is_eager
            && link.sender.can_afford(Credits::of(len))
            && !link.receiver.credits.should_piggyback()
    })
}

/// The one remote segment of a short read or write that waits for nothing and reports nothing there.
#[inline(always)]
pub(super) fn plain_access(rma: &Rma<'_>, len: usize) -> Option<RemoteSegment> {
    let &[segment] = rma.remote else { return None };
    (len <= segment.len.min(INJECT) && !rma.flags.intersects(Flags::FENCE | Flags::REMOTE_CQ_DATA))
        .then_some(segment)
}

/// The link for a plain access, if that need wait for nothing there.
#[inline(always)]
pub(super) fn link_for_access(
    state: &mut EndpointState,
    peer: PeerId,
) -> Option<(LinkId, &mut Link)> {
    idle_route(state, peer)
        .filter(|(_, link)| !link.sender.announcements.any_undecided() && link.sender.may_ask())
}

#[inline(always)]
fn idle_route(state: &mut EndpointState, peer: PeerId) -> Option<(LinkId, &mut Link)> {
    let id = state.routes.get(peer).filter(|_| !state.is_parked())?;
    Some((id, state.links.get_mut(id).filter(|link| link.is_idle())?))
}

/// A receive of one message, which writes a completion unless its queue is selective.
#[inline(always)]
pub fn is_plain_receive(flags: Flags) -> bool {
    !flags
        .intersects(Flags::PEEK | Flags::CLAIM | Flags::DISCARD | Flags::MULTI_RECV | Flags::SILENT)
}

/// The context for a message, unless that is the collectives', its sender is unknown and that is an error, or
/// its entry may have to wait its turn.
#[inline(always)]
pub(super) fn plain_context<'a>(
    (rx, rendezvous): (&'a RxBindings, &Rendezvous),
    context: usize,
    source: impl FnOnce() -> u32,
) -> Option<&'a RxBinding> {
    let is_refused = rx.reports_strangers() && source() == NO_SOURCE;
    (context == 0 && !is_refused && rendezvous.turns.is_empty()).then(|| rx.own())
}

/// Whether a plain receive takes a payload without cutting it short.
#[inline(always)]
pub(super) fn fits(room: Run, payload: &[u8]) -> bool {
    payload.len() <= room.len()
}

/// The queue of receives that report to nothing else, so that a burst can be written to it at once.
#[inline(always)]
pub(super) fn only_queue(reporter: &Reporter) -> Option<QueueId> {
    reporter.queue.filter(|_| reporter.counter.is_none())
}

/// Whether a peer's plain read can be answered by copying it into the link's replies now.
#[inline(always)]
pub(super) fn may_copy_read(replies: &Replies, len: usize) -> bool {
    replies.may_copy(len) && !replies.is_overrun()
}
