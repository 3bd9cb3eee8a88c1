//! The shortest way for a message: to the plain receive that was posted first.
//!
//! Most programs get their messages in the order in which they posted the receives. So a plain
//! receive only joins a line, and is indexed when something other than its message comes first.
//! Every indexed receive is older than all those in line.

use weft_api::{Caps, Context, Flags, Message, PeerId};
use weft_domain::Resources;

use crate::engine::{Engine, View};
use crate::inbox::{Inbox, InboxId, Receive, Unmatched};
use crate::matching::{Label, NO_SOURCE, Pattern};
use crate::memory::Run;
use crate::report::Owner;

/// What makes a receive other than plain.
pub const UNUSUAL: Flags = Flags::PEEK
    .union(Flags::CLAIM)
    .union(Flags::DISCARD)
    .union(Flags::MULTI_RECV)
    .union(Flags::SILENT);

/// With this many receives posted, new ones are indexed at once.
const LINE_LIMIT: usize = 1 << 16;

/// A receive in line.
#[derive(Clone, Copy)]
pub struct Expected {
    pub room: Run,
    pub pattern: Pattern,
    pub context: Context,
    pub flags: Flags,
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
    /// With `searches` it looks whether one is, and takes one that is whole and fits.
    #[inline(always)]
    pub fn line_up(
        &mut self,
        resources: &mut Resources,
        view: &View,
        message: &Message<'_>,
        (room, tagged): (Run, bool),
        searches: bool,
    ) -> bool {
        let Some(inbox) = view.inbox.and_then(|id| self.common.inboxes.get_mut(id)) else {
            return false;
        };
        let Message { context, flags, peer, .. } = *message;
        let mut source = NO_SOURCE;
        if peer != PeerId::ANY && view.directed[usize::from(tagged)] {
            match inbox.table.and_then(|table| resources[table].entry(peer)) {
                Some(entry) => source = entry,
                None => return false,
            }
        }
        let (tag, ignore) = if tagged { (message.tag, message.ignore) } else { (0, 0) };
        let pattern = Pattern { label: Label { tag, source }, ignore };
        let expected = Expected { room, pattern, context, flags };
        if !inbox.waiting[usize::from(tagged)].is_empty() {
            if !searches {
                return false;
            }
            if let Some(found) = inbox.find(resources, tagged, pattern) {
                return view
                    .inbox
                    .is_some_and(|inbox| self.take_waiting(resources, inbox, found, expected));
            }
        }
        let line = &mut inbox.lines[usize::from(tagged)];
        if line.is_full() || inbox.receives.len() >= LINE_LIMIT {
            return false;
        }
        line.push(expected);
        true
    }

    fn take_waiting(
        &mut self,
        resources: &mut Resources,
        inbox: InboxId,
        found: u32,
        receive: Expected,
    ) -> bool {
        let message = &self.common.inboxes[inbox].messages[found as usize];
        if message.announced.is_some()
            || message.envelope.len > receive.room.len()
            || self.ports[message.origin.port].station.caps.contains(Caps::SOURCE_ERR)
        {
            return false;
        }
        self.with_message(resources, inbox, found, |scope, receiver| {
            let inbox = &mut scope.common.inboxes[inbox];
            let message = inbox.messages.remove(found as usize);
            inbox.waiting[usize::from(message.envelope.tagged)].remove(found);
            scope.unkeep(&message);
            let Unmatched { envelope, origin, bytes, .. } = message;
            let words = (envelope.tag, envelope.data.unwrap_or(0));
            let entry = receive.fill(envelope.style(), words, &bytes);
            let report = receiver.reporter.report(entry.context, entry.flags, receive.flags);
            scope.common.pool.give(bytes);
            let source = scope.reported_source(scope.present_source(&origin));
            report.succeed_with(scope.resources, entry, source);
        });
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
