//! A ledger that sees each operation complete exactly once.

use std::collections::{HashMap, VecDeque};

use weft_api::{Completion, Context, Failure, Flags, PeerId};

/// An operation that was accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op(pub Context);

/// A completion with its source, or a failure.
pub type Outcome = std::result::Result<(Completion, PeerId), Box<Failure>>;

struct Record {
    /// What `FI_CONTEXT2` lets a provider use. Its address is the context.
    scratch: Box<[u64; 8]>,
    outcomes: VecDeque<Outcome>,
    /// Whether it is a multi-receive buffer, which completes until it is released.
    repeats: bool,
    ended: bool,
}

#[derive(Default)]
pub struct Ledger {
    records: HashMap<Context, Record>,
    /// Kept for a while, so that a second completion is not taken for a newer operation's.
    retired: VecDeque<Record>,
    /// Entries without a context.
    unsolicited: VecDeque<Outcome>,
}

impl Ledger {
    pub fn enter(&mut self, outcome: Outcome) {
        let entry = outcome.as_ref().map_or_else(|failure| failure.completion, |done| done.0);
        if entry.context == Context(0) {
            return self.unsolicited.push_back(outcome);
        }
        let record = self.records.get_mut(&entry.context).filter(|record| !record.ended);
        let record = record.unwrap_or_else(|| panic!("no such operation is open: {outcome:?}"));
        record.ended = !record.repeats || entry.flags.contains(Flags::MULTI_RECV);
        record.outcomes.push_back(outcome);
    }

    pub fn expect(&mut self, repeats: bool) -> Op {
        let scratch = Box::new([0; 8]);
        let context = Context(scratch.as_ptr() as usize);
        let record = Record { scratch, outcomes: VecDeque::new(), repeats, ended: false };
        self.records.insert(context, record);
        Op(context)
    }

    pub fn forget(&mut self, op: Op) {
        self.retired.extend(self.records.remove(&op.0));
        if self.retired.len() > 4096 {
            self.retired.pop_front();
        }
    }

    pub fn reopen(&mut self, op: Op) -> Op {
        let at = self.retired.iter().rposition(|old| old.scratch.as_ptr() as usize == op.0.0);
        let record = self.retired.remove(at.unwrap()).unwrap();
        self.records.insert(op.0, Record { ended: false, ..record });
        op
    }

    pub fn take(&mut self, op: Op) -> Option<Outcome> {
        let record = self.records.get_mut(&op.0).expect("the operation is closed");
        let outcome = record.outcomes.pop_front()?;
        if record.ended && record.outcomes.is_empty() {
            self.forget(op);
        }
        Some(outcome)
    }

    pub fn pending(&self, op: Op) -> bool {
        self.records[&op.0].outcomes.is_empty()
    }

    pub fn take_unsolicited(&mut self) -> Option<Outcome> {
        self.unsolicited.pop_front()
    }
}
