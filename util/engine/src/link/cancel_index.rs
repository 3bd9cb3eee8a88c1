//! Finding a queued request by its context. Only `fi_cancel` keeps it up, so posts pay nothing.

use std::collections::{BTreeSet, VecDeque};

use weft_api::Context;

use super::Request;

#[derive(Default)]
pub struct CancelIndex {
    /// Contexts with their requests' numbers. Some of those may have left the queue.
    entries: BTreeSet<(usize, u64)>,
    /// The first number that has not been looked at.
    next: u64,
}

impl CancelIndex {
    /// The place of the oldest request with that context, in a queue that is in order of number.
    pub fn take(&mut self, queue: &VecDeque<Box<Request>>, context: Context) -> Option<usize> {
        if self.entries.len() > 2 * queue.len() {
            *self = Self::default();
        }
        let new = queue.iter().rev().take_while(|it| it.number() >= self.next);
        self.entries.extend(new.map(|it| (it.report().context.0, it.number())));
        self.next = self.next.max(queue.back()?.number() + 1);
        let mut own = self.entries.extract_if((context.0, 0)..=(context.0, u64::MAX), |_| true);
        own.find_map(|(_, number)| {
            let place = queue.binary_search_by_key(&number, |it| it.number()).ok();
            // Its context may have closed since.
            place.filter(|&place| queue[place].report().context == context)
        })
    }
}
