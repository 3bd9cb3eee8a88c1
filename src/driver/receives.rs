//! The receives that cannot simply be left to the provider.
//!
//! A provider takes no message back. So a receive that is dropped is *withheld* until the provider has
//! ended it, and its message, if it has one, is [`Kept`]. Later receives that could have matched that
//! message are withheld too, give theirs up, and are matched anew in the order of their posting.
//!
//! While the message of a dropped receive is still coming, it is a *claim*: later ones must not
//! overtake it. Its sender may be frozen, so those of other senders pass where they can be told apart.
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

use super::kept::{Kept, Pattern, Search, may_be_one};
use super::operations::Operations;
use super::peers::STRANGER;
use super::posting::Posting;
use super::slots::{Hold, Phase, Role, Slot, SlotId};

/// Patterns, each with the least number that it has been given.
#[derive(Default)]
struct Firsts(HashMap<Pattern, u64>);

impl Firsts {
    fn add(&mut self, pattern: Pattern, number: u64) {
        let first = self.0.entry(pattern).or_insert(number);
        *first = number.min(*first);
    }

    fn overlapping<'a>(
        &'a self,
        pattern: &'a Pattern,
    ) -> impl Iterator<Item = (&'a Pattern, &'a u64)> {
        self.0.iter().filter(|(other, _)| other.overlaps(pattern))
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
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
    claims: Firsts,
    /// The patterns of receives that give a message back, with the least of their serial numbers.
    given_back: Firsts,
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

    /// Whether a receive with that pattern may take a message, although others are claimed.
    fn is_free(&self, pattern: &Pattern, rank: u64, sender: &Option<Address>) -> bool {
        let mut claims = self.claims.overlapping(pattern);
        claims.all(|(claim, &first)| rank < first || !may_be_one(&claim.sender, sender))
    }

    /// Gives a receive a kept message or posts it, unless an earlier one has to come first.
    fn admit(&mut self, posting: &mut Posting<'_>, id: SlotId) {
        if !self.is_full {
            let pattern = Pattern::of(posting, id);
            let claimed = |is_chosen: fn(&Pattern) -> bool| {
                self.claims.overlapping(&pattern).any(|it| is_chosen(it.0))
            };
            let (is_watched, has_open_claim) =
                (claimed(|_| true), claimed(|it| it.sender.is_none()));
            match self.kept.find(&pattern, |rank, sender| self.is_free(&pattern, rank, sender)) {
                Search::Found(place) => return self.kept.deliver(place, posting.operations, id),
                Search::Nothing if !is_watched || !has_open_claim && pattern.sender.is_none() => {
                    self.is_full = !self.post(posting, id, is_watched);
                    if !self.is_full {
                        return;
                    }
                }
                _ => self.claims.add(pattern, 0),
            }
        }
        self.wait(&mut posting.operations[id], id);
    }

    /// Returns false if the provider has no room for it.
    fn post(&mut self, posting: &mut Posting<'_>, id: SlotId, is_watched: bool) -> bool {
        // Whatever it matches now comes after all that has been matched.
        self.count += 1;
        posting.operations[id].rank = self.count;
        if is_watched {
            posting.completions.learn_senders(posting.parts);
        }
        let is_posted = posting.submitter.post_receive(posting.operations, posting.memory, id);
        if is_watched && posting.operations[id].phase == Phase::Posted {
            posting.operations[id].hold = Some(Hold::Watched);
            self.withheld.push(id);
        }
        is_posted
    }

    /// Asks the provider for a receive back, and keeps its outcome from its handle.
    pub(super) fn withhold(&mut self, posting: &mut Posting<'_>, id: SlotId, hold: Hold) {
        let receive = &mut posting.operations[id];
        let former = receive.hold.replace(hold);
        match receive.phase {
            Phase::Posted if matches!(former, None | Some(Hold::Watched)) => {
                posting.submitter.cancel(posting.operations, id);
            }
            Phase::Queued => {
                self.waiting.remove(&receive.serial);
                posting.operations.fail(id, Errno::ECANCELED.into());
            }
            _ => {}
        }
        self.withheld.extend(former.is_none().then_some(id));
        // Others may have waited only for it.
        self.is_stirred |= !self.claims.is_empty();
        self.assess();
    }

    /// Follows [`withhold`](Self::withhold), best after the queue has been emptied. It costs next to
    /// nothing if the provider has cancelled the receive.
    pub(super) fn give_back(&mut self, posting: &mut Posting<'_>, id: SlotId) {
        let receive = &posting.operations[id];
        if !receive.has_ended() || receive.has_message() {
            self.given_back.add(Pattern::of(posting, id), receive.serial);
        }
        if receive.has_ended() && self.withheld.pop_if(|last| *last == id).is_some() {
            self.resolve(posting, id);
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
            let has_loss = slot.phase == Phase::Failed && slot.remains.has_loss;
            // One whose peer has been removed could not be posted again.
            let is_free =
                matches!(slot.hold, None | Some(Hold::Watched)) && slot.target != STRANGER;
            slot.role == Role::Receive && is_free && (is_open || slot.has_message() && !has_loss)
        });
        others.sort_unstable_by_key(|&id| posting.operations[id].serial);
        for id in others {
            let Slot { serial, is_cancelled, .. } = posting.operations[id];
            let pattern = Pattern::of(posting, id);
            if displacing.overlapping(&pattern).any(|(_, &first)| first <= serial) {
                displacing.add(pattern, serial);
                self.withhold(
                    posting,
                    id,
                    if is_cancelled { Hold::Cancelled } else { Hold::Recalled },
                );
            }
        }
        self.is_stirred = true;
        self.assess();
    }

    /// Takes in the withheld receives that have ended, and admits those that wait.
    #[cold]
    pub(super) fn review(&mut self, posting: &mut Posting<'_>) {
        let is_watched = |slot: &Slot| slot.hold == Some(Hold::Watched);
        let is_back = |id: &mut SlotId| {
            posting.operations[*id].has_ended() && !is_watched(&posting.operations[*id])
        };
        for id in self.withheld.extract_if(.., is_back).collect::<Vec<_>>() {
            self.is_stirred = true;
            self.resolve(posting, id);
        }
        self.review_watched(posting);
        if self.given_back.is_empty() && (take(&mut self.is_stirred) | take(&mut self.is_full)) {
            self.admit_waiting(posting);
        }
        self.assess();
    }

    /// Lets a watched receive have another sender's message. With a claimed sender's it is to be
    /// recalled, and so are all once the claims have changed.
    fn review_watched(&mut self, posting: &mut Posting<'_>) {
        let mut withheld = take(&mut self.withheld);
        withheld.retain(|&id| {
            let receive = &posting.operations[id];
            if receive.hold != Some(Hold::Watched) || !receive.has_ended() && !self.is_stirred {
                return true;
            }
            let pattern = Pattern::of(posting, id);
            let has_loss = receive.phase == Phase::Failed && receive.remains.has_loss;
            let is_free =
                || !self.is_stirred && self.is_free(&pattern, u64::MAX, &posting.sender_of(id));
            if receive.has_ended() && (!receive.has_message() || has_loss || is_free()) {
                posting.operations.release_hold(id);
                return false;
            }
            // One that is doomed ends by itself.
            if receive.phase != Phase::Posted || receive.error.is_none() {
                self.given_back.add(pattern, receive.serial);
            }
            true
        });
        self.withheld = withheld;
    }

    fn admit_waiting(&mut self, posting: &mut Posting<'_>) {
        self.claims.0.clear();
        let incoming =
            if self.withheld.is_empty() { Vec::new() } else { posting.parts.endpoint.incoming() };
        let mut incoming: HashMap<_, _> =
            incoming.into_iter().map(|(context, sender, tag)| (context, (sender, tag))).collect();
        let mut recalled = BTreeMap::new();
        for &id in &self.withheld {
            let (receive, pattern) = (&posting.operations[id], Pattern::of(posting, id));
            match receive.hold {
                Some(Hold::Watched) => continue,
                Some(Hold::Recalled) => _ = recalled.insert(receive.serial, pattern.clone()),
                _ => {}
            }
            // A connection has no other sender.
            match incoming.remove(&id.context()).filter(|_| posting.parts.addresses.is_some()) {
                Some((sender, tag)) => self.claims.add(pattern.narrowed(sender, tag), receive.rank),
                None => self.claims.add(pattern, receive.rank),
            }
        }
        let mut rest = take(&mut self.waiting);
        while !self.is_full
            && let Some((serial, id)) = rest.pop_first()
        {
            // One that is to come back has the first choice among all that follow it.
            recalled.extract_if(..serial, |_, _| true).for_each(|(_, it)| self.claims.add(it, 0));
            self.admit(posting, id);
        }
        recalled.into_values().for_each(|pattern| self.claims.add(pattern, 0));
        rest.extend(take(&mut self.waiting));
        self.waiting = rest;
    }

    /// The provider has ended a withheld receive.
    fn resolve(&mut self, posting: &mut Posting<'_>, id: SlotId) {
        if posting.operations[id].has_message() {
            self.kept.keep(posting, id);
        }
        let operations = &mut *posting.operations;
        let receive = &mut operations[id];
        let has_loss = receive.phase == Phase::Failed && receive.remains.has_loss;
        match (receive.hold.take(), receive.error.take()) {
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
            let Slot { wish, target, .. } = operations[id];
            !wish.is_streamed || streams.insert((wish, target))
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
