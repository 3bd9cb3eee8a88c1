//! The operations in flight, found again by their completions.
//!
//! Contexts pass through a hook unchanged, so operations that share one cannot be told apart:
//! they are taken to finish in order.

use std::collections::VecDeque;

use hashbrown::HashMap;
use weft_api::{Completion, Context, Flags, Result, headroom};

use crate::observer::{Kind, Object, Summary};

pub struct Pending<T> {
    /// Counts up in the order of posting.
    pub serial: u64,
    pub summary: Summary,
    pub note: T,
}

/// A context, and whether it belongs to a receive.
type Key = (Context, bool);

pub struct Ledger<T> {
    pending: HashMap<Key, VecDeque<Pending<T>>>,
    posted: u64,
}

impl<T> Default for Ledger<T> {
    fn default() -> Self {
        Self { pending: HashMap::new(), posted: 0 }
    }
}

fn key(summary: &Summary) -> Key {
    (summary.context, summary.kind == Kind::Recv)
}

impl<T> Ledger<T> {
    /// Checks that there is memory to enter an operation.
    pub fn make_room(&mut self, summary: &Summary) -> Result<()> {
        headroom::charge(headroom::SMALL_OBJECT)?;
        if let Some(queue) = self.pending.get_mut(&key(summary)) {
            return headroom::reserve_deque(queue, 1);
        }
        let (len, capacity) = (self.pending.len(), self.pending.capacity());
        headroom::charge_doubling::<(Key, VecDeque<Pending<T>>)>(len, capacity)?;
        self.pending.try_reserve(1).map_err(headroom::refused)
    }

    /// Records an operation and returns its serial number.
    pub fn enter(&mut self, summary: Summary, note: T) -> u64 {
        self.posted += 1;
        let pending = Pending { serial: self.posted, summary, note };
        self.pending.entry(key(&summary)).or_default().push_back(pending);
        self.posted
    }

    /// Forgets an operation that the provider refused.
    pub fn withdraw(&mut self, summary: &Summary, serial: u64) -> Option<Pending<T>> {
        let key = key(summary);
        let place = self.pending.get(&key)?.iter().rposition(|entry| entry.serial == serial)?;
        self.remove(key, place)
    }

    /// The operation that a completion belongs to.
    pub fn find(&self, completion: &Completion) -> Option<&Pending<T>> {
        self.pending.get(&self.key_of(completion)?)?.front()
    }

    /// Takes out the operation that a completion ends. A multi-receive buffer lasts until released.
    pub fn settle(&mut self, completion: &Completion) -> Option<Pending<T>> {
        let key = self.key_of(completion)?;
        let kept = self.pending.get(&key)?.front()?.summary.flags - completion.flags;
        if key.1 && kept.contains(Flags::MULTI_RECV) { None } else { self.remove(key, 0) }
    }

    /// The newest operation in flight with this context, among receives or among the others.
    pub fn newest(&mut self, context: Context, receive: bool) -> Option<&mut Pending<T>> {
        self.pending.get_mut(&(context, receive))?.back_mut()
    }

    /// Takes out the operations of an endpoint that has closed.
    pub fn abandon(&mut self, endpoint: Object) -> Vec<Pending<T>> {
        let mut abandoned = Vec::new();
        self.pending.retain(|_, queue| {
            let (gone, kept): (VecDeque<_>, _) =
                queue.drain(..).partition(|entry| entry.summary.endpoint == endpoint);
            abandoned.extend(gone);
            *queue = kept;
            !queue.is_empty()
        });
        abandoned
    }

    pub fn iter(&self) -> impl Iterator<Item = &Pending<T>> {
        self.pending.values().flatten()
    }

    fn key_of(&self, completion: &Completion) -> Option<Key> {
        let Completion { context, flags, .. } = *completion;
        if flags.intersects(Flags::REMOTE_WRITE | Flags::REMOTE_READ) {
            // Under FI_RX_CQ_DATA a peer's write uses up a receive.
            return (context.0 != 0).then_some((context, true));
        }
        let sent = flags.intersects(Flags::SEND | Flags::READ | Flags::WRITE);
        // Some providers leave the direction out of a failure.
        let received = flags.intersects(Flags::RECV | Flags::MULTI_RECV)
            || !sent && !self.pending.contains_key(&(context, false));
        Some((context, received))
    }

    fn remove(&mut self, key: Key, place: usize) -> Option<Pending<T>> {
        let queue = self.pending.get_mut(&key)?;
        let pending = queue.remove(place);
        if queue.is_empty() {
            self.pending.remove(&key);
        }
        pending
    }
}
