//! A plain receive joins its context's FIFO, where `deliver` finds it without a search.

use weft_api::{Flags, Message};
use weft_domain::Resources;

use super::codec::HeaderBits;
use super::{deliver, qualify};
use crate::completion::{Bindings, NO_SOURCE, RxId};
use crate::endpoint::EndpointSet;
use crate::memory::Run;
use crate::message::{Content, PlainReceive, Unexpected};

/// Posts a plain receive, if there is no unexpected message of its kind.
#[inline(always)]
pub fn post_receive(
    (set, resources): (&mut EndpointSet, &Resources),
    bindings: &Bindings,
    message: &Message<'_>,
    (room, tagged): (Run, bool),
) -> bool {
    let Some(context) = bindings.rx.and_then(|rx| set.worker.rx_contexts.get_mut(rx)) else {
        return false;
    };
    let Some(pattern) = context.pattern(resources, bindings, message, tagged) else { return false };
    let receive = PlainReceive { room, pattern, context: message.context, flags: message.flags };
    !context.unexpected.has_any(tagged) && context.posted.post_plain(tagged, receive)
}

/// The same after a search of the unexpected messages. It also makes room in a full FIFO.
pub fn post_receive_after_search(
    (set, resources): (&mut EndpointSet, &mut Resources),
    bindings: &Bindings,
    message: &Message<'_>,
    room: Run,
) -> bool {
    let Some(rx) = bindings.rx else { return false };
    let (context, tagged) =
        (&mut set.worker.rx_contexts[rx], message.flags.contains(Flags::TAGGED));
    let Some(pattern) = context.pattern(resources, bindings, message, tagged) else { return false };
    let receive = PlainReceive { room, pattern, context: message.context, flags: message.flags };
    if context.reporter().admit(resources, false).is_err() || context.make_room(resources).is_err()
    {
        return false;
    }
    if context.unexpected.has_any(tagged)
        && let Some(found) = context.find(resources, tagged, pattern)
    {
        return take_unexpected(set, resources, (rx, found), receive);
    }
    context.posted.widen_fifo(tagged);
    context.posted.post_plain(tagged, receive)
}

/// Completes a receive at once with an eager message that is waiting for it.
fn take_unexpected(
    set: &mut EndpointSet,
    resources: &mut Resources,
    (rx, found): (RxId, u32),
    receive: PlainReceive,
) -> bool {
    let Unexpected { envelope, origin, content } = set.worker.rx_contexts[rx].unexpected.get(found);
    let id = origin.endpoint;
    let state = &set[id].state;
    let source = || origin.live_link(&state.links).map_or(NO_SOURCE, |id| state.links[id].source());
    let binding =
        qualify::plain_context((&state.rx, &state.rendezvous), envelope.context.into(), source);
    let (Some(&binding), Content::Payload(payload)) = (binding, content) else { return false };
    if !qualify::fits(receive.room, payload) {
        return false;
    }
    let words = (envelope.tag, envelope.data.unwrap_or(0));
    let entry = deliver::fill(&receive, HeaderBits::of_envelope(envelope), words, payload);
    let (mut endpoint, _) = set.borrow(resources, id);
    let message = endpoint.worker.rx_contexts[rx].unexpected.take(found);
    let mut matcher = endpoint.matcher();
    let source = matcher.name_of(&message.origin);
    matcher.discard(message);
    let report = binding.reporter.report(entry.context, entry.flags, receive.flags);
    report.succeed_with(resources, entry, source);
    set.flush_output(resources, id);
    true
}
