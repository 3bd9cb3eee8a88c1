//! Contexts of our own, given to a provider in place of the caller's.
//!
//! In our traits a context is only a name. A C provider may want memory behind it: always under
//! `FI_CONTEXT` and `FI_CONTEXT2`, and for every triggered or deferred operation.

use std::any::Any;
use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use weft_abi::fi_deferred_work;
use weft_api::{Completion, Context, Flags, Result, headroom};

use crate::lock;

/// Room for any kind of context, of which deferred work is the largest.
#[derive(Default)]
struct Scratch(UnsafeCell<fi_deferred_work>);

// SAFETY: we write it only before the provider has it, and never read it.
unsafe impl Send for Scratch {}
// SAFETY: as above.
unsafe impl Sync for Scratch {}

/// A context that has its address, and is not lent yet.
#[derive(Default)]
pub struct Reserved(Arc<Scratch>);

impl Reserved {
    pub fn context(&self) -> Context {
        Context(self.0.0.get() as usize)
    }
}

/// What one of our contexts stands for.
#[derive(Default)]
pub struct Loan {
    pub context: Context,
    /// What cancels it: an endpoint's address and the context, or zero and the id of deferred work.
    pub name: (usize, Context),
    /// Those of `MULTI_RECV`, `PEEK` and `CLAIM` that the receive has.
    pub flags: Flags,
    /// What the provider may read until the operation ends.
    pub _kept: Option<Box<dyn Any + Send>>,
}

impl Loan {
    pub fn new(endpoint: usize, context: Context, flags: Flags) -> Self {
        Self { context, name: (endpoint, context), flags, _kept: None }
    }
}

/// One domain's contexts. Those whose operations report no end last until the domain closes.
#[derive(Default)]
pub struct Contexts {
    /// Whether any was ever lent; until then completions need no lookup.
    used: AtomicBool,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    lent: HashMap<Context, (Reserved, Loan)>,
    /// By the caller's context, ours under which a peek has claimed a message.
    claims: HashMap<Context, Context>,
    /// The most loans that were ever out. Only growth beyond that is charged for.
    peak: usize,
}

impl Contexts {
    /// The address of zeroed memory that stands for the loan's context.
    pub fn lend(&self, loan: Loan) -> Result<Context> {
        self.lend_reserved(Reserved::default(), loan)
    }

    pub fn lend_reserved(&self, reserved: Reserved, loan: Loan) -> Result<Context> {
        self.used.store(true, Ordering::Relaxed);
        let table = &mut *lock(&self.table);
        if loan.flags == Flags::CLAIM
            && let Some(ours) = table.claims.remove(&loan.context)
            && let Some(entry) = table.lent.get_mut(&ours)
        {
            entry.1 = loan;
            return Ok(ours);
        }
        table.make_room()?;
        let ours = reserved.context();
        table.lent.insert(ours, (reserved, loan));
        Ok(ours)
    }

    /// Ends a loan whose operation was refused or withdrawn. A claim can be tried again.
    pub fn take_back(&self, ours: Context) {
        let table = &mut *lock(&self.table);
        match table.lent.get(&ours) {
            Some((_, loan)) if loan.flags == Flags::CLAIM => {
                _ = table.claims.insert(loan.context, ours)
            }
            _ => _ = table.lent.remove(&ours),
        }
    }

    /// Our context for an operation in flight.
    pub fn find(&self, endpoint: usize, context: Context) -> Option<Context> {
        let table = lock(&self.table);
        table.lent.iter().find(|(_, (_, it))| it.name == (endpoint, context)).map(|it| *it.0)
    }

    /// Gives completions the caller's contexts again.
    #[inline]
    pub fn restore(&self, completions: &mut [Completion], failed: bool) {
        if self.used.load(Ordering::Relaxed) {
            let mut table = lock(&self.table);
            completions.iter_mut().for_each(|completion| table.restore(completion, failed));
        }
    }
}

impl Table {
    fn make_room(&mut self) -> Result<()> {
        let len = self.lent.len();
        if len == self.peak {
            headroom::charge(headroom::SMALL_OBJECT)?;
            self.peak += 1;
        }
        headroom::charge_doubling::<(Context, (Reserved, Loan))>(len, self.lent.capacity())?;
        self.lent.try_reserve(1).map_err(headroom::refused)
    }

    fn restore(&mut self, completion: &mut Completion, failed: bool) {
        let ours = completion.context;
        let Some((_, loan)) = self.lent.get(&ours) else { return };
        completion.context = loan.context;
        if loan.flags.contains(Flags::PEEK | Flags::CLAIM) && !failed {
            self.claims.insert(loan.context, ours);
        } else if !(loan.flags - completion.flags).contains(Flags::MULTI_RECV) {
            self.lent.remove(&ours);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lend(contexts: &Contexts, flags: Flags) -> Context {
        contexts.lend(Loan::new(1, Context(7), flags)).unwrap()
    }

    fn complete(contexts: &Contexts, ours: Context, flags: Flags) -> Context {
        let mut completions = [Completion { context: ours, flags, ..Completion::default() }];
        contexts.restore(&mut completions, false);
        completions[0].context
    }

    #[test]
    fn a_multi_receive_keeps_its_context_until_it_is_released() {
        let contexts = Contexts::default();
        let ours = lend(&contexts, Flags::MULTI_RECV);
        assert_eq!(complete(&contexts, ours, Flags::RECV), Context(7));
        assert_eq!(contexts.find(1, Context(7)), Some(ours));
        assert_eq!(complete(&contexts, ours, Flags::RECV | Flags::MULTI_RECV), Context(7));
        assert_eq!(contexts.find(1, Context(7)), None);
    }

    #[test]
    fn a_claim_gets_the_context_of_its_peek_even_after_a_refusal() {
        let contexts = Contexts::default();
        let ours = lend(&contexts, Flags::PEEK | Flags::CLAIM);
        assert_eq!(complete(&contexts, ours, Flags::RECV), Context(7));
        assert_eq!(lend(&contexts, Flags::CLAIM), ours);
        contexts.take_back(ours);
        assert_eq!(lend(&contexts, Flags::CLAIM), ours);
        assert_eq!(complete(&contexts, ours, Flags::RECV), Context(7));
        assert_eq!(contexts.find(1, Context(7)), None);
    }
}
