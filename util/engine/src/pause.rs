//! When the rest of what has arrived had better wait for the next poll.
//!
//! Each reason counts once, since the application may not be reading the queue that it concerns.

use std::mem;

use weft_api::{Completion, Flags};
use weft_domain::QueueId;

use crate::port::{Receiver, Scope, Station};

/// What has happened since the transport last asked.
#[derive(Default)]
pub struct Pause {
    /// The receive queue of a message that had to be kept.
    pub kept: Option<QueueId>,
    /// Whether a long run of bytes has arrived.
    pub streamed: bool,
    /// Whether a sender needs our verdict before the end of its lead.
    pub verdict_due: bool,
    /// The number of the completion that was the last reason.
    completion: u64,
}

impl Scope<'_> {
    pub fn has_reason_to_pause(&mut self) -> bool {
        let Station { pause, busy, links, .. } = &mut *self.station;
        // A peer whose long payloads we only read has nothing to do, once it is out of room.
        let has_output = || busy.first().is_some_and(|&id| links[id].has_requests_to_write());
        pause.kept.take().is_some_and(|queue| !self.resources[queue].is_empty())
            || mem::take(&mut pause.verdict_due)
            || mem::take(&mut pause.streamed) && has_output()
            || self.has_filled_last_receive()
    }

    /// Whether the next message would find no receive, unless the application hears of the last.
    fn has_filled_last_receive(&mut self) -> bool {
        let Station { receivers, pause, .. } = &mut *self.station;
        let Some(&Receiver { inbox, reporter, .. }) = receivers.first() else { return false };
        let newest = reporter.queue.and_then(|queue| self.resources[queue].newest());
        let Some((&Completion { flags, .. }, number)) = newest else { return false };
        let (inbox, kind) =
            (&self.common.inboxes[inbox], usize::from(flags.contains(Flags::TAGGED)));
        flags.contains(Flags::RECV)
            && inbox.lines[kind].is_empty()
            && inbox.posted[kind].is_empty()
            && mem::replace(&mut pause.completion, number) != number
    }
}
