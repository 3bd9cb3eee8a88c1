//! The receives that cannot simply be left to the provider.
//!
//! A provider takes no message back. So a receive that is dropped is *withheld* until the provider has
//! ended it, and its message, if it has one, is [`Kept`]. Later receives that could have matched that
//! message are withheld too, give theirs up, and are matched anew in the order of their posting.
//!
//! ```text
//! new --> waiting --admit--> with the provider --> ended --> outcome
//!          ^   '--a kept message------------------^  |
//!          '----------- withheld <--drop, recall-----'
//! ```
//!
//! An endpoint whose receives are never dropped, and always have room, never comes here.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem::take;

use weft_api::{Address, Errno, Error, PeerId};

use super::kept::{Kept, Pattern};
use super::memory::Memory;
use super::operations::Operations;
use super::peers::STRANGER;
use super::slots::{Hold, Phase, Role, Slot, SlotId};
use super::submitter::Submitter;

/// What a receive is posted with.
pub(super) struct Posting<'a> {
    pub(super) operations: &'a mut Operations,
    pub(super) submitter: &'a mut Submitter,
    pub(super) memory: &'a mut Memory,
}

/// How much of its attention the receives need.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    #[default]
    Nothing,
    /// A new receive must be admitted.
    Admission,
    /// Each read of the queue must be followed by a [`review`](Receives::review).
    Review,
    /// No outcome may be taken before a [`recall`](Receives::recall).
    Recall,
}

#[derive(Default)]
pub(super) struct Receives {
    need: Need,
    /// How many have been started.
    count: u64,
    /// Those that the provider does not have, by their serial numbers.
    waiting: BTreeMap<u64, SlotId>,
    /// Whether it had no room for the last that was tried, and whether they are to be tried again.
    is_full: bool,
    is_stirred: bool,
    withheld: Vec<SlotId>,
    /// What those and the waiting ones may still claim, and from which rank on.
    claims: HashMap<Pattern, u64>,
    /// The patterns of receives that give a message back, with the least of their serial numbers.
    given_back: HashMap<Pattern, u64>,
    kept: Kept,
    /// A loss that no receive has reported. The next one does.
    loss: Option<Error>,
}

impl Receives {
    /// Whether a new receive may go straight to the provider.
    #[inline(always)]
    pub(super) fn are_clear(&self) -> bool {
        self.need == Need::Nothing
    }

    #[inline(always)]
    pub(super) fn need_review(&self) -> bool {
        self.need >= Need::Review
    }

    #[inline(always)]
    pub(super) fn need_recall(&self) -> bool {
        self.need == Need::Recall
    }

    fn assess(&mut self) {
        self.need = if !self.given_back.is_empty() {
            Need::Recall
        } else if self.is_full || self.is_stirred || !self.withheld.is_empty() {
            Need::Review
        } else if !self.waiting.is_empty() || !self.kept.is_empty() || self.loss.is_some() {
            Need::Admission
        } else {
            Need::Nothing
        };
    }

    /// Gives a new receive its place in the order.
    #[inline(always)]
    pub(super) fn number(&mut self, receive: &mut Slot) {
        self.count += 1;
        (receive.serial, receive.rank) = (self.count, self.count);
    }

    /// Starts a new receive. They have been reviewed.
    pub(super) fn start(&mut self, posting: &mut Posting<'_>, id: SlotId) {
        match self.loss.take() {
            Some(loss) => {
                posting.operations.doom(id, loss.clone());
                posting.operations.fail(id, loss);
            }
            None => self.admit(posting, id),
        }
        self.assess();
    }

    /// Deals with a receive that the provider has just turned down.
    #[cold]
    pub(super) fn wait_or_fail(&mut self, operations: &mut Operations, id: SlotId, error: Error) {
        if error.errno() != Errno::EAGAIN {
            return operations.fail(id, error);
        }
        self.is_full = true;
        self.wait(&mut operations[id], id);
        self.assess();
    }

    fn wait(&mut self, receive: &mut Slot, id: SlotId) {
        receive.phase = Phase::Queued;
        self.waiting.insert(receive.serial, id);
    }

    /// Gives a receive a kept message or posts it, unless an earlier one may have to come first.
    fn admit(&mut self, posting: &mut Posting<'_>, id: SlotId) {
        let Posting { operations, submitter, memory } = posting;
        if !self.is_full {
            let pattern = Pattern::of(&operations[id]);
            let claims = self.claims.iter().filter(|(other, _)| other.overlaps(&pattern));
            match (self.kept.find(&pattern), claims.map(|(_, &rank)| rank).min()) {
                (Some(place), claimed) if claimed.is_none_or(|rank| place.rank < rank) => {
                    return self.kept.deliver(place, operations, id);
                }
                (None, None) => {
                    // Whatever it matches now comes after all that has been matched.
                    self.count += 1;
                    operations[id].rank = self.count;
                    self.is_full = !submitter.post_receive(operations, memory, id);
                    if !self.is_full {
                        return;
                    }
                }
                _ => _ = self.claims.insert(pattern, 0),
            }
        }
        self.wait(&mut operations[id], id);
    }

    /// Asks the provider for a receive back, and keeps its outcome from its handle.
    pub(super) fn withhold(&mut self, posting: &mut Posting<'_>, id: SlotId, hold: Hold) {
        let receive = &mut posting.operations[id];
        if receive.hold.replace(hold).is_some() {
            // It no longer claims a kept message.
            self.is_stirred = true;
            return;
        }
        match receive.phase {
            Phase::Posted => posting.submitter.cancel(posting.operations, id),
            Phase::Queued => {
                self.waiting.remove(&receive.serial);
                // Others may have waited only for it.
                self.is_stirred |= !self.claims.is_empty();
                posting.operations.fail(id, Errno::ECANCELED.into());
            }
            _ => {}
        }
        self.withheld.push(id);
        self.assess();
    }

    /// Follows [`withhold`](Self::withhold) for a receive that is to end, best after the queue has
    /// been emptied. It costs next to nothing if the provider has cancelled that.
    pub(super) fn give_back(&mut self, operations: &mut Operations, id: SlotId) {
        let receive = &operations[id];
        if !receive.has_ended() || receive.has_message() {
            let first = self.given_back.entry(Pattern::of(receive)).or_insert(u64::MAX);
            *first = receive.serial.min(*first);
        }
        if receive.has_ended() && self.withheld.pop_if(|last| *last == id).is_some() {
            self.is_stirred |= receive.has_message() || !self.claims.is_empty();
            self.resolve(operations, id);
        }
        self.assess();
    }

    /// Withholds the receives that a message which is given back may concern, directly or through
    /// those whose messages it displaces. The caller then empties the queue, and reviews.
    #[cold]
    pub(super) fn recall(&mut self, posting: &mut Posting<'_>) {
        let mut displacing = take(&mut self.given_back);
        let mut others = posting.operations.select(|slot| {
            let is_open = slot.phase == Phase::Posted && slot.error.is_none();
            let has_message =
                slot.has_message() && !(slot.phase == Phase::Failed && slot.remains.has_loss);
            // One whose peer has been removed could not be posted again.
            let is_free = slot.hold.is_none() && slot.target != STRANGER;
            slot.role == Role::Receive && is_free && (is_open || has_message)
        });
        others.sort_unstable_by_key(|&id| posting.operations[id].serial);
        for id in others {
            let (pattern, serial) =
                (Pattern::of(&posting.operations[id]), posting.operations[id].serial);
            if displacing.iter().any(|(other, &first)| first < serial && other.overlaps(&pattern)) {
                displacing.entry(pattern).and_modify(|it| *it = serial.min(*it)).or_insert(serial);
                self.withhold(posting, id, Hold::Recalled);
            }
        }
        self.is_stirred = true;
        self.assess();
    }

    /// Takes in the withheld receives that have ended, and admits those that wait.
    #[cold]
    pub(super) fn review(&mut self, posting: &mut Posting<'_>) {
        let has_ended = |id: &mut SlotId| posting.operations[*id].has_ended();
        for id in self.withheld.extract_if(.., has_ended).collect::<Vec<_>>() {
            self.is_stirred = true;
            self.resolve(posting.operations, id);
        }
        if self.given_back.is_empty() && (take(&mut self.is_stirred) | take(&mut self.is_full)) {
            self.admit_waiting(posting);
        }
        self.assess();
    }

    fn admit_waiting(&mut self, posting: &mut Posting<'_>) {
        self.claims.clear();
        let mut recalled = BTreeMap::new();
        for receive in self.withheld.iter().map(|&id| &posting.operations[id]) {
            let rank = self.claims.entry(Pattern::of(receive)).or_insert(u64::MAX);
            *rank = receive.rank.min(*rank);
            if receive.hold == Some(Hold::Recalled) {
                recalled.insert(receive.serial, Pattern::of(receive));
            }
        }
        let mut rest = take(&mut self.waiting);
        while !self.is_full
            && let Some((serial, id)) = rest.pop_first()
        {
            // One that is to come back has the first choice among all that follow it.
            let earlier = recalled.extract_if(..serial, |_, _| true);
            self.claims.extend(earlier.map(|(_, pattern)| (pattern, 0)));
            self.admit(posting, id);
        }
        self.claims.extend(recalled.into_values().map(|pattern| (pattern, 0)));
        rest.extend(take(&mut self.waiting));
        self.waiting = rest;
    }

    /// The provider has ended a withheld receive.
    fn resolve(&mut self, operations: &mut Operations, id: SlotId) {
        let receive = &mut operations[id];
        let (hold, has_message) = (receive.hold.take(), receive.has_message());
        if has_message {
            self.kept.keep(receive);
        }
        let has_loss = receive.phase == Phase::Failed && receive.remains.has_loss;
        let error = receive.error.take();
        match (hold, error) {
            (Some(Hold::Dropped), error) => {
                self.loss = error.filter(|_| has_loss).or(self.loss.take());
                operations.discard(id);
            }
            (_, Some(loss)) if has_loss => {
                operations.doom(id, loss.clone());
                operations.fail(id, loss);
            }
            (_, Some(error)) if error.errno() != Errno::ECANCELED => operations.fail(id, error),
            (Some(Hold::Recalled), _) => self.wait(receive, id),
            (Some(Hold::Evicted), _) => operations.fail(id, evicted()),
            _ => operations.fail(id, Errno::ECANCELED.into()),
        }
    }

    /// The receives that may wait for a message which was lost, or hold a later one in its place. Of a
    /// stream's it gives only the first. If there is none, the next receive is to fail.
    pub(super) fn concerned_by(
        &mut self,
        operations: &Operations,
        peer: PeerId,
        loss: &Error,
    ) -> Vec<SlotId> {
        let mut concerned = operations.select(|slot| {
            slot.role == Role::Receive
                && [PeerId::ANY, peer].contains(&slot.target)
                && slot.hold != Some(Hold::Dropped)
                && !slot.has_ended()
        });
        concerned.sort_unstable_by_key(|&id| operations[id].serial);
        let mut streams = HashSet::new();
        concerned.retain(|&id| {
            !operations[id].wish.is_streamed || streams.insert(Pattern::of(&operations[id]))
        });
        if concerned.is_empty() {
            self.loss = Some(loss.clone());
            self.assess();
        }
        concerned
    }

    /// As [`Kept::estrange`].
    pub(super) fn estrange(&mut self, peer: PeerId, address: &Address) {
        self.kept.estrange(peer, address);
    }
}

pub(super) fn evicted() -> Error {
    Errno::ECONNABORTED.because("the peer was evicted")
}
