//! When the rest of what has arrived had better wait for the next poll.
//!
//! Each reason counts once, since the application may not be reading the queue that it concerns.

use std::mem;

use weft_api::{Completion, Flags};
use weft_domain::{IdMap, QueueId, Resources};

use super::RxContext;
use crate::completion::{RxBinding, RxBindings};
use crate::link::Links;

/// What has happened since the transport last asked.
#[derive(Default)]
pub struct Pause {
    /// The receive queue of a message that was unexpected.
    unexpected: Option<QueueId>,
    /// Whether a long run of bytes has arrived.
    streamed: bool,
    /// Whether a sender needs our verdict before the end of its lead.
    verdict_due: bool,
    /// The number of the completion that was the last reason.
    completion: u64,
}

impl Pause {
    pub(super) fn note_unexpected(&mut self, queue: Option<QueueId>) {
        self.unexpected = queue;
    }

    pub(super) fn note_lead(&mut self) {
        self.verdict_due = true;
    }

    #[inline(always)]
    pub fn note_streamed(&mut self) {
        self.streamed = true;
    }

    #[inline]
    pub fn has_reason(
        &mut self,
        links: &Links,
        (rx, contexts): (&RxBindings, &IdMap<RxContext>),
        resources: &Resources,
    ) -> bool {
        // If we only read while long payloads go both ways, the peer soon has nothing to read.
        let has_output =
            || links.pending().first().is_some_and(|&id| links[id].sender.has_frames_to_write());
        self.unexpected.take().is_some_and(|queue| !resources[queue].is_empty())
            || mem::take(&mut self.verdict_due)
            || mem::take(&mut self.streamed) && has_output()
            || self.has_filled_last_receive(rx, contexts, resources)
    }

    /// Whether the next message would find no receive, unless the application hears of the last.
    #[inline]
    fn has_filled_last_receive(
        &mut self,
        rx: &RxBindings,
        contexts: &IdMap<RxContext>,
        resources: &Resources,
    ) -> bool {
        let &RxBinding { rx, reporter, .. } = rx.own();
        let newest = reporter.queue.and_then(|queue| resources[queue].newest());
        let Some((&Completion { flags, .. }, number)) = newest else { return false };
        flags.contains(Flags::RECV)
            && !contexts[rx].posted.has_any(flags.contains(Flags::TAGGED))
            && mem::replace(&mut self.completion, number) != number
    }
}
