//! Delivering whole messages, which ask for no answer, to plain receives that match them.

use weft_api::{Completion, Flags, PeerId};
use weft_domain::{Fifo, Queue, Resources};
use weft_transport::{Cell, LinkId};

use super::codec::{HeaderBits, split_message};
use super::qualify;
use crate::completion::Reporter;
use crate::endpoint::EndpointMut;
use crate::link::{Credits, OwedCredits};
use crate::message::{Label, PlainReceive, PostedIndex, entry_for};
use crate::wire::Envelope;

/// All that delivering needs, looked up once for messages from one link with the same header bits.
struct Batch<'a> {
    fifo: &'a mut Fifo<PlainReceive>,
    /// The older receives.
    indexed: &'a PostedIndex,
    reporter: &'a Reporter,
    sender: Source,
    credits: &'a mut OwedCredits,
    resources: &'a mut Resources,
}

/// A sender's entry in the address vector, and the name that completions give it.
#[derive(Clone, Copy)]
struct Source {
    entry: u32,
    name: PeerId,
}

#[cold]
#[inline(never)]
fn has_receive(indexed: &PostedIndex, label: Label) -> bool {
    indexed.first(label).is_some()
}

#[inline(always)]
fn takes(receive: &PlainReceive, label: Label, payload: &[u8]) -> bool {
    receive.pattern.accepts(label) && qualify::fits(receive.room, payload)
}

/// Stores a payload that fits, and returns the receive's completion.
#[inline(always)]
pub fn fill(
    &PlainReceive { room, context, .. }: &PlainReceive,
    bits: HeaderBits,
    (tag, data): (u64, u64),
    payload: &[u8],
) -> Completion {
    room.fill(payload);
    let (flags, len, buffer) = (bits.completion_flags(), payload.len(), room.address());
    Completion { context, flags, len, buffer, data, tag }
}

impl Batch<'_> {
    #[inline(always)]
    fn deliver(&mut self, bits: HeaderBits, (tag, data): (u64, u64), payload: &[u8]) -> bool {
        let label = Label { tag, source: self.sender.entry };
        let Some(first) = self.fifo.front() else { return false };
        if !takes(first, label, payload)
            || !self.indexed.is_empty() && has_receive(self.indexed, label)
        {
            return false;
        }
        let entry = fill(first, bits, (tag, data), payload);
        let report = self.reporter.report(entry.context, entry.flags, first.flags);
        report.succeed_with(self.resources, entry, self.sender.name);
        self.fifo.discard(1);
        self.credits.owe(Credits::of(payload.len()));
        true
    }
}

/// Lends a batch for messages with these header bits, unless they must take the general path.
#[inline(always)]
fn with_batch(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    bits: HeaderBits,
    deliver: impl FnOnce(&mut Batch<'_>) -> bool,
) -> bool {
    let state = &mut *endpoint.state;
    let Some(link) = state.links.get_mut(id).filter(|link| link.is_between_frames()) else {
        return false;
    };
    let Some(binding) =
        qualify::plain_context((&state.rx, &state.rendezvous), bits.context(), || link.source())
    else {
        return false;
    };
    let Some(context) = endpoint.worker.rx_contexts.get_mut(binding.rx) else { return false };
    let (fifo, indexed) = context.posted.fifo(bits.is_tagged());
    let entry = link.source();
    let delivered = deliver(&mut Batch {
        fifo,
        indexed,
        reporter: &binding.reporter,
        sender: Source { entry, name: state.rx.name_of(endpoint.resources, entry) },
        credits: &mut link.receiver.credits,
        resources: endpoint.resources,
    });
    if delivered && link.receiver.credits.is_urgent() {
        state.links.repay(id);
    }
    delivered
}

/// Delivers the message with that head, and takes its whole payload from `body`.
#[inline(always)]
pub fn apart(endpoint: &mut EndpointMut<'_>, id: LinkId, head: &[u8], body: &mut &[u8]) -> bool {
    let Some((envelope, [])) = split_message(head) else { return false };
    let Some((payload, rest)) = body.split_at_checked(envelope.len) else { return false };
    let (bits, words) =
        (HeaderBits::of_envelope(&envelope), (envelope.tag, envelope.data.unwrap_or(0)));
    let delivered = with_batch(
        endpoint,
        id,
        bits,
        #[inline(always)]
        |batch| batch.deliver(bits, words, payload),
    ) || indexed(endpoint, id, envelope, payload);
    if delivered {
        *body = rest;
    }
    delivered
}

/// Delivers one message to a plain receive that has been indexed.
#[inline(always)]
fn indexed(endpoint: &mut EndpointMut<'_>, id: LinkId, envelope: Envelope, payload: &[u8]) -> bool {
    let state = &mut *endpoint.state;
    let source = state.links[id].source();
    let Some(binding) =
        qualify::plain_context((&state.rx, &state.rendezvous), envelope.context.into(), || source)
    else {
        return false;
    };
    let label = (envelope.tagged, Label { tag: envelope.tag, source });
    let posted = &mut endpoint.worker.rx_contexts[binding.rx].posted;
    let Some((room, report)) = posted.take_indexed(label, payload.len(), binding.reporter) else {
        return false;
    };
    room.fill(payload);
    let entry = entry_for(&report, &envelope, room.address(), payload.len());
    report.succeed_with(endpoint.resources, entry, state.rx.name_of(endpoint.resources, source));
    state.links.owe(id, Credits::of(payload.len()));
    true
}

/// Delivers bytes that are one tagged message for the first context, and no more. Its payload may
/// lie `apart`.
#[inline(always)]
pub fn tagged(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    bytes: &[u8],
    apart: Option<&[u8]>,
) -> bool {
    match HeaderBits::has_cq_data(bytes) {
        true => tagged_with::<true>(endpoint, id, bytes, apart),
        false => tagged_with::<false>(endpoint, id, bytes, apart),
    }
}

#[inline(always)]
fn tagged_with<const HAS_DATA: bool>(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    bytes: &[u8],
    apart: Option<&[u8]>,
) -> bool {
    let bits = HeaderBits::tagged(HAS_DATA);
    let Some((tag, data, payload)) = bits.split::<HAS_DATA>(bytes, apart) else { return false };
    with_batch(
        endpoint,
        id,
        bits,
        #[inline(always)]
        |batch| batch.deliver(bits, (tag, data), payload),
    )
}

/// Delivers one or more of the messages that `bytes` start with, and takes them from the bytes.
#[inline(always)]
pub fn leading(endpoint: &mut EndpointMut<'_>, id: LinkId, bytes: &mut &[u8]) -> bool {
    let Some((envelope, rest)) = split_message(bytes) else { return false };
    if consecutive(endpoint, id, HeaderBits::of_envelope(&envelope), bytes) {
        return true;
    }
    let Some((payload, rest)) = rest.split_at_checked(envelope.len) else { return false };
    let delivered = indexed(endpoint, id, envelope, payload);
    if delivered {
        *bytes = rest;
    }
    delivered
}

/// Delivers messages to the front of the FIFO while they have these header bits.
#[inline(never)]
fn consecutive(
    endpoint: &mut EndpointMut<'_>,
    id: LinkId,
    bits: HeaderBits,
    bytes: &mut &[u8],
) -> bool {
    with_batch(
        endpoint,
        id,
        bits,
        #[inline(always)]
        |batch| {
            let mut unread = *bytes;
            while let Some((envelope, rest)) = split_message(unread)
                && HeaderBits::of_envelope(&envelope) == bits
                && let Some((payload, rest)) = rest.split_at_checked(envelope.len)
                && batch.deliver(bits, (envelope.tag, envelope.data.unwrap_or(0)), payload)
            {
                unread = rest;
            }
            std::mem::replace(bytes, unread).len() > unread.len()
        },
    )
}

/// Delivers cells while each holds one message and their header bits agree. Returns their number.
pub fn cells(endpoint: &mut EndpointMut<'_>, id: LinkId, cells: &[Cell]) -> usize {
    let Some(bits) = cells.first().and_then(HeaderBits::of_cell) else { return 0 };
    let mut messages = 0;
    with_batch(
        endpoint,
        id,
        bits,
        #[inline(always)]
        |batch| {
            let Some(queue) = qualify::only_queue(batch.reporter) else {
                return false;
            };
            if !batch.indexed.is_empty() {
                return false;
            }
            let implied = if batch.reporter.selective { Flags::empty() } else { Flags::COMPLETION };
            let fill =
                if bits.has_data() { fill_from_cells::<true> } else { fill_from_cells::<false> };
            let queue = &mut batch.resources[queue];
            messages = fill(cells, batch.fifo.items(), queue, &(bits, batch.sender, implied));
            batch.fifo.discard(messages);
            batch.credits.owe(Credits { bytes: 0, messages });
            messages > 0
        },
    );
    messages
}

/// Delivers cells while each holds one message, for a receive that reports to `queue` alone.
/// It makes no call and stands apart, so that its state fits the registers.
#[inline(never)]
fn fill_from_cells<const HAS_DATA: bool>(
    cells: &[Cell],
    receives: &[PlainReceive],
    queue: &mut Queue,
    &(bits, sender, implied): &(HeaderBits, Source, Flags),
) -> usize {
    queue.push_while(
        cells.iter().zip(receives),
        #[inline(always)]
        |(cell, receive)| {
            let (tag, data, payload) = bits.open::<HAS_DATA>(cell)?;
            if !takes(receive, Label { tag, source: sender.entry }, payload)
                || !(receive.flags | implied).contains(Flags::COMPLETION)
            {
                return None;
            }
            Some((fill(receive, bits, (tag, data), payload), sender.name))
        },
    )
}

const _: () = assert!(Cell::ROOM <= crate::limits::ALWAYS_EAGER, "a cell costs no byte credit");
