//! Messages whose receives were dropped after they had matched, until others take them.

use std::collections::BTreeMap;

use weft_api::{Address, Completion, Error, PeerId};

use super::completions::truncation;
use super::operations::Operations;
use super::peers::STRANGER;
use super::posting::Posting;
use super::slots::{Phase, SlotId};
use super::work::Wish;

/// The messages that a receive takes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Pattern {
    /// `None` for any.
    pub(super) sender: Option<Address>,
    wish: Wish,
}

impl Pattern {
    pub(super) fn of(posting: &Posting<'_>, id: SlotId) -> Self {
        let receive = &posting.operations[id];
        let wish = if receive.wish.is_tagged { receive.wish } else { Wish::default() };
        Self {
            sender: posting.address_of(receive.target),
            wish: Wish { is_streamed: false, ..wish },
        }
    }

    /// Just those like the one that it has matched.
    pub(super) fn narrowed(self, sender: Address, tag: u64) -> Self {
        let tag = if self.wish.is_tagged { tag } else { 0 };
        Self { sender: Some(sender), wish: Wish { tag, ignore: 0, ..self.wish } }
    }

    /// Whether some message fits both.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.wish, other.wish);
        ours.is_tagged == theirs.is_tagged
            && (ours.tag ^ theirs.tag) & !(ours.ignore | theirs.ignore) == 0
            && may_be_one(&self.sender, &other.sender)
    }
}

/// Whether two senders may be the same. One that is not known may be anybody.
pub(super) fn may_be_one(first: &Option<Address>, second: &Option<Address>) -> bool {
    first.is_none() || second.is_none() || first == second
}

/// Where a message is kept: its tag, and its place in the order of arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    tag: Option<u64>,
    rank: u64,
}

/// What is kept for a receive.
pub(super) enum Search {
    Found(Place),
    /// A message that has to wait, and that none may pass since its sender is not known.
    Blocked,
    Nothing,
}

/// A copy, so that the receive's buffer is free at once.
struct Message {
    bytes: Vec<u8>,
    completion: Completion,
    /// What its receive is to fail with, as when this is only its start.
    error: Option<Error>,
    /// What the provider has reported as its source, and what is known of that.
    source: PeerId,
    sender: Option<Address>,
}

#[derive(Default)]
pub(super) struct Kept(BTreeMap<Place, Message>);

impl Kept {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the message out of a receive that has one, with the error that is about it.
    pub(super) fn keep(&mut self, posting: &mut Posting<'_>, id: SlotId) {
        let (sender, receive) = (posting.sender_of(id), &mut posting.operations[id]);
        let (completion, source) = (receive.completion, receive.source);
        let is_about_it = receive.phase == Phase::Failed && !receive.remains.has_loss;
        let error = receive.error.take_if(|_| is_about_it);
        receive.buffer.set_received(completion.len);
        let (bytes, error) = match receive.buffer.copy_out() {
            Ok(bytes) => (bytes, error),
            Err(error) => (Vec::new(), Some(error)),
        };
        receive.buffer.set_received(0);
        let place =
            Place { tag: receive.wish.is_tagged.then_some(completion.tag), rank: receive.rank };
        self.0.insert(place, Message { bytes, completion, error, source, sender });
    }

    /// The oldest message that fits, of those that `is_free` by their rank and their sender.
    pub(super) fn find(
        &self,
        Pattern { sender, wish }: &Pattern,
        is_free: impl Fn(u64, &Option<Address>) -> bool,
    ) -> Search {
        let [first, last] = [(wish.tag & !wish.ignore, 0), (wish.tag | wish.ignore, u64::MAX)]
            .map(|(tag, rank)| Place { tag: wish.is_tagged.then_some(tag), rank });
        let mut fitting = self.0.range(first..=last).filter(|(place, message)| {
            place.tag.is_none_or(|tag| (tag ^ wish.tag) & !wish.ignore == 0)
                && (sender.is_none() || *sender == message.sender)
                && (message.sender.is_none() || is_free(place.rank, &message.sender))
        });
        let oldest = match wish.ignore {
            0 => fitting.next(),
            _ => fitting.min_by_key(|(place, _)| place.rank),
        };
        match oldest {
            Some((&place, message)) if is_free(place.rank, &message.sender) => Search::Found(place),
            Some(_) => Search::Blocked,
            None => Search::Nothing,
        }
    }

    /// Ends a receive that the provider does not have with that message.
    pub(super) fn deliver(&mut self, place: Place, operations: &mut Operations, id: SlotId) {
        let receive = &mut operations[id];
        if let Err(error) = receive.buffer.copy_in(&self.0[&place].bytes) {
            return operations.fail(id, error);
        }
        let Message { bytes, mut completion, error, source, sender } =
            self.0.remove(&place).expect("it has just been read");
        (receive.rank, receive.stranger, completion.len) =
            (place.rank, sender, receive.buffer.len());
        let is_cut = bytes.len() > completion.len;
        match error.or_else(|| is_cut.then(|| truncation(bytes.len(), completion.len))) {
            Some(error) => operations.fail_with_message(id, error, (completion, source)),
            None => operations.succeed(id, completion, source),
        }
    }

    /// A peer's number may become another's, so its messages are a stranger's from now on.
    pub(super) fn estrange(&mut self, peer: PeerId, address: &Address) {
        for message in self.0.values_mut().filter(|message| message.source == peer) {
            (message.source, message.sender) = (STRANGER, Some(address.clone()));
        }
    }
}
