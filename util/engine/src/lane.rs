//! Delivering messages to the receives that are first in line.

use weft_api::{Caps, Completion, Flags, PeerId};
use weft_domain::{Fifo, Queue, Resources};

use crate::credit::{Amount, Debt};
use crate::deliver::source_in;
use crate::express::Expected;
use crate::matching::{Label, Posted};
use crate::port::Scope;
use crate::report::Reporter;
use crate::wire::{Envelope, Style};
use crate::{Cell, LinkId};

/// All that delivering needs, looked up once for a run of messages of one style from one link.
struct Lane<'a> {
    line: &'a mut Fifo<Expected>,
    /// The older receives.
    indexed: &'a Posted,
    reporter: &'a Reporter,
    sender: Sender,
    debt: &'a mut Debt,
    resources: &'a mut Resources,
}

#[derive(Clone, Copy)]
struct Sender {
    source: u32,
    reported_as: PeerId,
}

#[cold]
#[inline(never)]
fn has_receive(posted: &Posted, label: Label) -> bool {
    posted.first(label).is_some()
}

impl Expected {
    #[inline(always)]
    fn takes(&self, label: Label, payload: &[u8]) -> bool {
        self.pattern.accepts(label) && payload.len() <= self.room.len()
    }

    /// Stores a payload that it takes.
    #[inline(always)]
    pub fn fill(&self, style: Style, (tag, data): (u64, u64), payload: &[u8]) -> Completion {
        let Self { room, context, .. } = *self;
        room.fill(payload);
        let (flags, len, buffer) = (style.completion_flags(), payload.len(), room.address());
        Completion { context, flags, len, buffer, data, tag }
    }
}

impl Lane<'_> {
    #[inline(always)]
    fn deliver(&mut self, style: Style, (tag, data): (u64, u64), payload: &[u8]) -> bool {
        let label = Label { tag, source: self.sender.source };
        let Some(first) = self.line.front() else { return false };
        if !first.takes(label, payload)
            || !self.indexed.is_empty() && has_receive(self.indexed, label)
        {
            return false;
        }
        let entry = first.fill(style, (tag, data), payload);
        let report = self.reporter.report(entry.context, entry.flags, first.flags);
        report.succeed_with(self.resources, entry, self.sender.reported_as);
        self.line.discard(1);
        self.debt.owe(Amount::of(payload.len()));
        true
    }
}

/// Delivers cells while each holds one message, for a receive that reports to `queue` alone.
/// It makes no call and stands apart, so that its state fits the registers.
#[inline(never)]
fn fill_from_cells<const HAS_DATA: bool>(
    cells: &[Cell],
    line: &[Expected],
    queue: &mut Queue,
    &(style, sender, implied): &(Style, Sender, Flags),
) -> usize {
    queue.push_while(
        cells.iter().zip(line),
        #[inline(always)]
        |(cell, receive)| {
            let (tag, data, payload) = style.open::<HAS_DATA>(cell)?;
            if !receive.takes(Label { tag, source: sender.source }, payload)
                || !(receive.flags | implied).contains(Flags::COMPLETION)
            {
                return None;
            }
            Some((receive.fill(style, (tag, data), payload), sender.reported_as))
        },
    )
}

impl Scope<'_> {
    /// Lends the lane of messages of this style, unless they must go the long way.
    #[inline(always)]
    fn in_lane(
        &mut self,
        id: LinkId,
        style: Style,
        deliver: impl FnOnce(&mut Lane<'_>) -> bool,
    ) -> bool {
        let station = &mut *self.station;
        let Some(link) = station.links.get_mut(id) else { return false };
        let Some(receiver) = station.receivers.get(style.context()) else { return false };
        let Some(inbox) = self.common.inboxes.get_mut(receiver.inbox) else { return false };
        if !link.is_between_frames() {
            return false;
        }
        let mut sender = Sender { source: link.source, reported_as: PeerId::ANY };
        if station.caps.intersects(Caps::SOURCE | Caps::SOURCE_ERR) {
            if station.caps.contains(Caps::SOURCE_ERR) {
                return false;
            }
            sender.reported_as = source_in(self.resources, station.table, link.source);
        }
        let index = usize::from(style.is_tagged());
        let delivered = deliver(&mut Lane {
            line: &mut inbox.lines[index],
            indexed: &inbox.posted[index],
            reporter: &receiver.reporter,
            sender,
            debt: &mut link.debt,
            resources: self.resources,
        });
        if delivered && link.debt.is_urgent() {
            self.repay(id);
        }
        delivered
    }

    /// Delivers a whole message that asks for no answer, if the first receive in line is its own.
    #[inline(always)]
    pub fn deliver_in_line(&mut self, id: LinkId, envelope: Envelope, payload: &[u8]) -> bool {
        let (style, words) = (envelope.style(), (envelope.tag, envelope.data.unwrap_or(0)));
        self.in_lane(
            id,
            style,
            #[inline(always)]
            |lane| lane.deliver(style, words, payload),
        )
    }

    /// The same for bytes that are one tagged message for the first context, and no more. Its
    /// payload may lie `apart`.
    #[inline(always)]
    pub fn deliver_tagged(&mut self, id: LinkId, bytes: &[u8], apart: Option<&[u8]>) -> bool {
        match Style::announces_data(bytes) {
            true => self.deliver_whole::<true>(id, bytes, apart),
            false => self.deliver_whole::<false>(id, bytes, apart),
        }
    }

    #[inline(always)]
    fn deliver_whole<const HAS_DATA: bool>(
        &mut self,
        id: LinkId,
        bytes: &[u8],
        apart: Option<&[u8]>,
    ) -> bool {
        let style = Style::tagged(HAS_DATA);
        let Some((tag, data, payload)) = style.split::<HAS_DATA>(bytes, apart) else {
            return false;
        };
        self.in_lane(
            id,
            style,
            #[inline(always)]
            |lane| lane.deliver(style, (tag, data), payload),
        )
    }

    /// Delivers each message of that style that `bytes` start with, taking it from them. Returns
    /// whether there was one.
    #[inline(never)]
    pub fn deliver_run(&mut self, id: LinkId, style: Style, bytes: &mut &[u8]) -> bool {
        self.in_lane(
            id,
            style,
            #[inline(always)]
            |lane| {
                let mut unread = *bytes;
                while let Some((envelope, rest)) = Envelope::split_plain(unread)
                    && envelope.style() == style
                    && let Some((payload, rest)) = rest.split_at_checked(envelope.len)
                    && lane.deliver(style, (envelope.tag, envelope.data.unwrap_or(0)), payload)
                {
                    unread = rest;
                }
                std::mem::replace(bytes, unread).len() > unread.len()
            },
        )
    }

    /// Delivers the first cells that hold one such message each. Returns their number.
    pub fn deliver_cells(&mut self, id: LinkId, cells: &[Cell]) -> usize {
        let Some(style) = cells.first().and_then(Style::of) else { return 0 };
        let mut messages = 0;
        self.in_lane(id, style, |lane| {
            let Reporter { queue: Some(queue), counter: None, selective } = *lane.reporter else {
                return false;
            };
            if !lane.indexed.is_empty() {
                return false;
            }
            let implied = if selective { Flags::empty() } else { Flags::COMPLETION };
            let fill =
                if style.has_data() { fill_from_cells::<true> } else { fill_from_cells::<false> };
            let queue = &mut lane.resources[queue];
            messages = fill(cells, lane.line.items(), queue, &(style, lane.sender, implied));
            lane.line.discard(messages);
            lane.debt.owe(Amount { bytes: 0, messages });
            messages > 0
        });
        messages
    }
}

const _: () = assert!(Cell::ROOM <= crate::limits::ALWAYS_EAGER, "a cell costs no byte credit");
