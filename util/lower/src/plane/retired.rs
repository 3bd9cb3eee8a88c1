//! The device's keys of regions that have lately closed. A device may give one to a new region
//! while a peer still holds it, and that peer would then reach the wrong memory.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hashbrown::HashMap;

/// How many closings are remembered.
const LIMIT: usize = 4096;

/// Who may still hold a key. The worse case is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    /// An application, which errs if it uses the key.
    Application,
    /// A peer's engine, which uses its grant until it hears of the closing. By then the
    /// application may rightly mean a new region with the same key of its own.
    Engine,
}

#[derive(Default)]
struct Keys {
    oldest_first: VecDeque<u64>,
    /// With how often each is in the queue.
    holders: HashMap<u64, (Holder, usize)>,
}

#[derive(Default)]
pub struct Retired(Mutex<Keys>);

impl Retired {
    fn keys(&self) -> MutexGuard<'_, Keys> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, key: u64, holder: Holder) {
        let Keys { oldest_first, holders } = &mut *self.keys();
        if oldest_first.len() == LIMIT
            && let Some(oldest) = oldest_first.pop_front()
        {
            let forget = |_: &_, (holder, count)| (count > 1).then(|| (holder, count - 1));
            holders.entry(oldest).and_replace_entry_with(forget);
        }
        oldest_first.push_back(key);
        let (worst, count) = holders.entry(key).or_insert((holder, 0));
        (*worst, *count) = (holder.max(*worst), *count + 1);
    }

    pub fn holder(&self, key: u64) -> Option<Holder> {
        self.keys().holders.get(&key).map(|&(holder, _)| holder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_remembered_until_its_last_closing_is_old() {
        let retired = Retired::default();
        retired.add(0, Holder::Engine);
        retired.add(0, Holder::Application);
        (1..LIMIT as u64).for_each(|key| retired.add(key, Holder::Application));
        assert_eq!(retired.holder(0), Some(Holder::Engine));
        retired.add(1, Holder::Application);
        assert_eq!((retired.holder(0), retired.holder(1)), (None, Some(Holder::Application)));
    }
}
