//! Posting a receive, and peeking at, claiming and discarding unexpected messages.

use weft_api::{Completion, Errno, Failure, Flags, Message, PeerId, Result};
use weft_domain::Resources;

use crate::completion::{Bindings, EndpointId, RxId, unknown_peer};
use crate::endpoint::EndpointSet;
use crate::limits::POSTED;
use crate::memory::Buffer;
use crate::message::{Matcher, Pattern, Receive, Unexpected};

/// Posts a receive into `buffer`, which stands for the message's own buffers.
#[inline(always)]
pub fn receive(
    set: &mut EndpointSet,
    resources: &mut Resources,
    bindings: &Bindings,
    message: &Message<'_>,
    buffer: Buffer,
) -> Result<()> {
    let Some(rx) = bindings.rx else {
        return Err(Errno::EOPNOTSUPP.because("this context has no receive queue of its own"));
    };
    let context = &mut set.worker.rx_contexts[rx];
    let (flags, tagged) = (message.flags, message.flags.contains(Flags::TAGGED));
    // The context alone names a claimed message.
    let takes_claimed = flags & (Flags::PEEK | Flags::CLAIM) == Flags::CLAIM;
    let peer = if takes_claimed { PeerId::ANY } else { message.peer };
    let pattern = context.pattern(resources, bindings, &Message { peer, ..*message }, tagged);
    let pattern = pattern.ok_or_else(|| unknown_peer(message.peer))?;
    let receive = |flags| Receive::new(buffer, message.context, flags, bindings.rules);
    context.reporter().admit(resources, false)?;
    if flags.intersects(Flags::PEEK | Flags::CLAIM | Flags::DISCARD) {
        return inspect(set, resources, rx, message, (receive(flags - Flags::MULTI_RECV), pattern));
    }
    if context.posted.count() >= POSTED {
        return Err(Errno::EAGAIN.into());
    }
    context.make_room(resources)?;
    let slot = context.posted.post(receive(flags), pattern);
    if context.unexpected.has_any(tagged) {
        serve_unexpected(set, resources, (rx, slot), tagged, pattern);
    }
    Ok(())
}

/// Gives a receive that was just posted the unexpected messages that it accepts.
#[inline(never)]
fn serve_unexpected(
    set: &mut EndpointSet,
    resources: &mut Resources,
    (rx, slot): (RxId, u32),
    tagged: bool,
    pattern: Pattern,
) {
    while let context = &mut set.worker.rx_contexts[rx]
        && context.posted.is_open(slot)
        && let Some(found) = context.find(resources, tagged, pattern)
    {
        let Unexpected { envelope, origin, .. } = context.unexpected.get(found);
        let (envelope, endpoint) = (*envelope, origin.endpoint);
        let mut owner = set.borrow(resources, endpoint).0;
        owner.matcher().consume(envelope, slot, |context| context.unexpected.take(found));
        // What arrives must not pass older messages into a multi-receive buffer.
        if set.worker.rx_contexts[rx].posted.is_open(slot) {
            set.flush_output(resources, endpoint);
        } else {
            return set.flush_and_collect(resources, endpoint);
        }
    }
}

/// Acts for the endpoint on which a message arrived, which in a shared context may be any.
fn with_matcher(
    set: &mut EndpointSet,
    resources: &mut Resources,
    endpoint: EndpointId,
    act: impl FnOnce(&mut Matcher<'_>),
) {
    act(&mut set.borrow(resources, endpoint).0.matcher());
    set.flush_output(resources, endpoint);
}

/// `FI_PEEK`, `FI_CLAIM` and `FI_DISCARD`.
#[cold]
fn inspect(
    set: &mut EndpointSet,
    resources: &mut Resources,
    rx: RxId,
    message: &Message<'_>,
    (receive, pattern): (Receive, Pattern),
) -> Result<()> {
    let discards = message.flags.contains(Flags::DISCARD);
    if message.flags.contains(Flags::PEEK) {
        return peek(set, resources, rx, message, (receive, pattern));
    }
    if !message.flags.contains(Flags::CLAIM) {
        return Err(Errno::EBADFLAGS.because("FI_DISCARD needs FI_PEEK or FI_CLAIM"));
    }
    let claimed = set.worker.rx_contexts[rx].unexpected.take_claimed(message.context);
    let claimed =
        claimed.ok_or_else(|| Errno::EINVAL.because("no message was claimed with this context"))?;
    with_matcher(set, resources, claimed.origin.endpoint, |matcher| {
        if discards {
            matcher.describe(&claimed.envelope, &claimed.origin, &receive);
            matcher.discard(claimed);
        } else {
            let slot = matcher.contexts[rx].posted.post(receive, pattern);
            matcher.consume(claimed.envelope, slot, |_| claimed);
        }
    });
    Ok(())
}

fn peek(
    set: &mut EndpointSet,
    resources: &mut Resources,
    rx: RxId,
    &Message { flags, context: key, .. }: &Message<'_>,
    (receive, pattern): (Receive, Pattern),
) -> Result<()> {
    let discards = flags.contains(Flags::DISCARD);
    let claims = flags.contains(Flags::CLAIM) && !discards;
    set.poll_all(resources);
    let context = &mut set.worker.rx_contexts[rx];
    if claims && context.unexpected.has_claim(key) {
        return Err(Errno::EINVAL.because("this context already holds a claimed message"));
    }
    let Some(found) = context.find(resources, flags.contains(Flags::TAGGED), pattern) else {
        let mut report = receive.report(context.reporter());
        report.counter = None;
        let entry = Completion { tag: pattern.label.tag, ..report.entry() };
        report.fail_with(resources, Failure::new(entry, Errno::ENOMSG));
        return Ok(());
    };
    let Unexpected { envelope, origin, .. } = context.unexpected.get(found);
    let (envelope, origin) = (*envelope, origin.clone());
    if claims {
        context.unexpected.claim(found, key);
    }
    let discarded = discards.then(|| context.unexpected.take(found));
    with_matcher(set, resources, origin.endpoint, |matcher| {
        matcher.describe(&envelope, &origin, &receive);
        discarded.into_iter().for_each(|message| matcher.discard(message));
    });
    Ok(())
}
