//! A receive context: its posted receives, and the messages that came before theirs.

use std::cell::Cell;

use weft_api::{Context, Errno, Error, Flags, Message, PeerId, Result};
use weft_domain::{Resources, TableId};

use super::matching::{Label, Pattern};
use super::posted::PostedQueue;
use super::unexpected::UnexpectedQueue;
use crate::completion::{Bindings, EndpointId, NO_SOURCE, Reporter};

#[derive(Default)]
pub struct RxContext {
    pub posted: PostedQueue,
    pub unexpected: UnexpectedQueue,
    /// For a receive that ends without a message. One that gets a message is reported by the
    /// endpoint on which that arrived.
    reporter: Reporter,
    /// The address vector of its endpoints.
    table: Option<TableId>,
    /// Which of those `fi_top` lists its queues under.
    pub listed_under: Cell<Option<EndpointId>>,
}

impl RxContext {
    pub fn reporter(&self) -> Reporter {
        self.reporter
    }

    pub fn bind_reporter(&mut self, reporter: Reporter) {
        self.reporter = reporter;
    }

    pub fn table(&self) -> Option<TableId> {
        self.table
    }

    pub fn bind_table(&mut self, table: TableId) {
        assert!(self.table.replace(table).is_none_or(|bound| bound == table));
    }

    /// Checks that there is memory for one more receive.
    #[inline(always)]
    pub fn make_room(&mut self, resources: &mut Resources) -> Result<()> {
        self.posted.make_room(resources, self.reporter)
    }

    /// What a receive accepts, or `None` if it names a peer that is not in the address vector.
    #[inline(always)]
    pub fn pattern(
        &self,
        resources: &Resources,
        bindings: &Bindings,
        message: &Message<'_>,
        tagged: bool,
    ) -> Option<Pattern> {
        debug_assert_eq!(tagged, message.flags.contains(Flags::TAGGED));
        let mut source = NO_SOURCE;
        if message.peer != PeerId::ANY
            && bindings.directed[usize::from(tagged)]
            && let Some(table) = self.table
        {
            source = resources[table].entry(message.peer)?;
        }
        let (tag, ignore) = if tagged { (message.tag, message.ignore) } else { (0, 0) };
        Some(Pattern { label: Label { tag, source }, ignore })
    }

    /// The slot of the oldest unexpected message that the pattern accepts.
    pub fn find(&mut self, resources: &Resources, tagged: bool, pattern: Pattern) -> Option<u32> {
        let table = self.table.map(|table| &resources[table]);
        let source_of = |address: &[u8]| table.and_then(|table| table.find(address));
        self.unexpected.first(tagged, pattern, |address| source_of(address).unwrap_or(NO_SOURCE))
    }

    /// Cancels a receive that has not matched, and says whether there was one.
    pub fn cancel(&mut self, resources: &mut Resources, context: Context) -> bool {
        let Some(slot) = self.posted.find(context) else { return false };
        self.posted.withdraw(resources, slot, self.reporter, Some(Errno::ECANCELED.into()));
        true
    }

    /// Fails the open receives: all of them, or those that name one source.
    pub fn fail_receives(&mut self, resources: &mut Resources, error: &Error, source: Option<u32>) {
        for slot in self.posted.open_slots(source) {
            self.posted.withdraw(resources, slot, self.reporter, Some(error.clone()));
        }
    }

    /// Drops the open receives without a report, as closing does.
    pub fn discard_receives(&mut self, resources: &mut Resources) {
        self.reporter = Reporter::default();
        self.fail_receives(resources, &Errno::ECANCELED.into(), None);
    }
}
