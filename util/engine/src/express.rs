//! The shortest way for a message: to the plain receive that was posted first.
//!
//! Most programs get their messages in the order in which they posted the receives. So a plain
//! receive only joins a line, and is indexed when something other than its message comes first.
//! Every indexed receive is older than all those in line.

use weft_api::{Caps, Context, Flags, Message, PeerId};
use weft_domain::Resources;

use crate::LinkId;
use crate::credit::Amount;
use crate::deliver::entry_for;
use crate::engine::{Engine, View};
use crate::inbox::{Inbox, Receive};
use crate::link::Link;
use crate::matching::{Label, NO_SOURCE, Pattern, Posted};
use crate::memory::Run;
use crate::port::Scope;
use crate::report::Owner;
use crate::wire::Envelope;

/// What makes a receive other than plain.
pub const UNUSUAL: Flags =
    Flags::PEEK.union(Flags::CLAIM).union(Flags::DISCARD).union(Flags::MULTI_RECV);

/// With this many receives posted, new ones are indexed at once.
const LINE_LIMIT: usize = 1 << 16;

/// A receive in line.
#[derive(Clone, Copy)]
pub struct Expected {
    room: Run,
    pattern: Pattern,
    context: Context,
    flags: Flags,
}

impl Inbox {
    /// Moves the receives in line to the index.
    #[inline]
    pub fn index_lines(&mut self) {
        if self.lines.iter().any(|line| !line.is_empty()) {
            self.index_all();
        }
    }

    #[inline(never)]
    fn index_all(&mut self) {
        for kind in 0..self.lines.len() {
            while let Some(&Expected { room, pattern, context, flags }) = self.lines[kind].front() {
                self.lines[kind].discard(1);
                let (buffer, owner) = (room.into(), Owner::Endpoint);
                let receive =
                    Receive { buffer, context, flags, owner, used: 0, filling: 0, open: true };
                self.index(receive, pattern);
            }
        }
    }

    /// How many receives are posted.
    pub fn receive_count(&self) -> usize {
        self.receives.len() + self.lines.iter().map(|line| line.items().len()).sum::<usize>()
    }
}

impl Engine {
    /// Puts an application's plain receive in line, unless a waiting message might be for it.
    #[inline(always)]
    pub fn line_up(
        &mut self,
        resources: &Resources,
        view: &View,
        message: &Message<'_>,
        room: Run,
    ) -> bool {
        let Some(inbox) = view.inbox.and_then(|id| self.common.inboxes.get_mut(id)) else {
            return false;
        };
        let Message { context, flags, peer, .. } = *message;
        let tagged = flags.contains(Flags::TAGGED);
        let mut source = NO_SOURCE;
        if peer != PeerId::ANY && view.directed[usize::from(tagged)] {
            match inbox.table.and_then(|table| resources[table].entry(peer)) {
                Some(entry) => source = entry,
                None => return false,
            }
        }
        let line = &mut inbox.lines[usize::from(tagged)];
        if !inbox.waiting[usize::from(tagged)].is_empty()
            || line.is_full()
            || inbox.receives.len() >= LINE_LIMIT
        {
            return false;
        }
        let (tag, ignore) = if tagged { (message.tag, message.ignore) } else { (0, 0) };
        let pattern = Pattern { label: Label { tag, source }, ignore };
        line.push(Expected { room, pattern, context, flags });
        true
    }

    /// Makes room in a line that is full.
    pub fn widen_line(&mut self, view: &View, flags: Flags) {
        let Some(inbox) = view.inbox.map(|id| &mut self.common.inboxes[id]) else { return };
        let kind = usize::from(flags.contains(Flags::TAGGED));
        if inbox.lines[kind].is_full() && inbox.receive_count() < LINE_LIMIT {
            inbox.lines[kind].make_room();
        }
    }
}

#[inline(never)]
fn has_receive(posted: &Posted, label: Label) -> bool {
    posted.first(label).is_some()
}

impl Scope<'_> {
    /// Delivers a whole message that asks for no answer, if the first receive in line is its own.
    #[inline(always)]
    pub fn deliver_in_line(&mut self, id: LinkId, envelope: Envelope, payload: &[u8]) -> bool {
        let station = &mut *self.station;
        let kind = usize::from(envelope.tagged);
        let link = station.links.get_mut(id).filter(|link| link.is_between_frames());
        let Some(Link { source, debt, .. }) = link else { return false };
        let Some(receiver) = station.receivers.get(usize::from(envelope.context)) else {
            return false;
        };
        let Some(inbox) = self.common.inboxes.get_mut(receiver.inbox) else { return false };
        let label = Label { tag: envelope.tag, source: *source };
        if station.caps.contains(Caps::SOURCE_ERR)
            || !inbox.posted[kind].is_empty() && has_receive(&inbox.posted[kind], label)
        {
            return false;
        }
        let fits =
            |first: &&Expected| first.pattern.accepts(label) && payload.len() <= first.room.len();
        let Some(&Expected { room, context, flags, .. }) = inbox.lines[kind].front().filter(fits)
        else {
            return false;
        };
        inbox.lines[kind].discard(1);
        let owes_much = debt.owe(Amount::of(payload.len()));
        let kind = if envelope.tagged { Flags::TAGGED } else { Flags::MSG };
        let report = receiver.reporter.report(context, kind | Flags::RECV, flags);
        let entry = entry_for(&report, &envelope, room.address(), payload.len());
        room.fill(payload);
        let source = self.reported_source(label.source);
        report.succeed_with(self.resources, entry, source);
        if owes_much {
            self.repay(id);
        }
        true
    }
}
