//! Where one direction of an endpoint reports its operations.

use weft_api::{Completion, Failure, Flags, PeerId};
use weft_domain::{CounterId, QueueId, Resources};

#[derive(Clone, Copy, Default)]
pub struct Reporter {
    pub queue: Option<QueueId>,
    pub selective: bool,
    pub counter: Option<CounterId>,
}

impl Reporter {
    pub fn is_bound(&self) -> bool {
        self.queue.is_some() || self.counter.is_some()
    }

    /// `flags` are those that the operation was posted with.
    #[inline]
    pub fn succeed(&self, to: &mut Resources, entry: Completion, flags: Flags, source: PeerId) {
        let wanted = !self.selective || flags.contains(Flags::COMPLETION);
        if let Some(queue) = self.queue.filter(|_| wanted && !flags.contains(Flags::SILENT)) {
            to[queue].push(entry, source);
        }
        if let Some(counter) = self.counter {
            to[counter].count(entry.len);
        }
    }

    pub fn fail(&self, to: &mut Resources, failure: Failure) {
        if let Some(queue) = self.queue {
            to[queue].fail(failure);
        }
        if let Some(counter) = self.counter {
            to[counter].count_error();
        }
    }
}
