//! Messages whose receives were dropped after they had matched, until others take them.

use std::collections::BTreeMap;

use weft_api::{Address, Completion, Error, Flags, PeerId};

use super::completions::truncation;
use super::operations::Operations;
use super::peers::STRANGER;
use super::slots::{Phase, Slot, SlotId};
use super::work::Wish;

/// The messages that a receive takes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Pattern {
    sender: PeerId,
    wish: Wish,
}

impl Pattern {
    pub(super) fn of(receive: &Slot) -> Self {
        let wish = if receive.wish.is_tagged { receive.wish } else { Wish::default() };
        Self { sender: receive.target, wish: Wish { is_streamed: false, ..wish } }
    }

    /// Whether some message fits both.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.wish, other.wish);
        ours.is_tagged == theirs.is_tagged
            && (ours.tag ^ theirs.tag) & !(ours.ignore | theirs.ignore) == 0
            && (self.sender == other.sender || [self.sender, other.sender].contains(&PeerId::ANY))
    }
}

/// Where a message is kept: its tag, and its place in the order of arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    tag: Option<u64>,
    pub(super) rank: u64,
}

/// A copy, so that the receive's buffer is free at once.
struct Message {
    bytes: Vec<u8>,
    completion: Completion,
    /// What its receive is to fail with, as when this is only its start.
    error: Option<Error>,
    /// What the provider has reported as its source, and what is known of that.
    source: PeerId,
    stranger: Option<Address>,
    sender: PeerId,
}

#[derive(Default)]
pub(super) struct Kept(BTreeMap<Place, Message>);

impl Kept {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the message out of a receive that has one, with the error that is about it.
    pub(super) fn keep(&mut self, receive: &mut Slot) {
        let Slot { completion, source, target, rank, .. } = *receive;
        let is_about_it = receive.phase == Phase::Failed && !receive.remains.has_loss;
        let error = receive.error.take_if(|_| is_about_it);
        receive.buffer.set_received(completion.len);
        let (bytes, error) = match receive.buffer.copy_out() {
            Ok(bytes) => (bytes, error),
            Err(error) => (Vec::new(), Some(error)),
        };
        receive.buffer.set_received(0);
        let tag = receive.wish.is_tagged.then_some(completion.tag);
        let (stranger, sender) = (receive.stranger.take(), source.min(target));
        self.0.insert(
            Place { tag, rank },
            Message { bytes, completion, error, source, stranger, sender },
        );
    }

    /// The oldest message that fits.
    pub(super) fn find(&self, Pattern { sender, wish }: &Pattern) -> Option<Place> {
        let [first, last] = [(wish.tag & !wish.ignore, 0), (wish.tag | wish.ignore, u64::MAX)]
            .map(|(tag, rank)| Place { tag: wish.is_tagged.then_some(tag), rank });
        let mut fitting = self.0.range(first..=last).filter(|(place, message)| {
            place.tag.is_none_or(|tag| (tag ^ wish.tag) & !wish.ignore == 0)
                && [PeerId::ANY, message.sender].contains(sender)
        });
        match wish.ignore {
            0 => fitting.next(),
            _ => fitting.min_by_key(|(place, _)| place.rank),
        }
        .map(|(&place, _)| place)
    }

    /// Ends a receive that the provider does not have with that message.
    pub(super) fn deliver(&mut self, place: Place, operations: &mut Operations, id: SlotId) {
        let Message { bytes, error, source, stranger, .. } = &self.0[&place];
        let mut completion = self.0[&place].completion;
        let receive = &mut operations[id];
        if let Err(error) = receive.buffer.copy_in(bytes) {
            return operations.fail(id, error);
        }
        (receive.rank, receive.stranger) = (place.rank, stranger.clone());
        completion.len = receive.buffer.len();
        completion.flags.set(Flags::TAGGED, place.tag.is_some());
        let is_cut = bytes.len() > completion.len;
        match error.clone().or_else(|| is_cut.then(|| truncation(bytes.len(), completion.len))) {
            Some(error) => operations.fail_with_message(id, error, (completion, *source)),
            None => operations.succeed(id, completion, *source),
        }
        self.0.remove(&place);
    }

    /// A peer's number may become another's, so its messages are a stranger's from now on.
    pub(super) fn estrange(&mut self, peer: PeerId, address: &Address) {
        for message in self.0.values_mut().filter(|message| message.sender == peer) {
            message.sender = STRANGER;
            if message.source == peer {
                (message.source, message.stranger) = (STRANGER, Some(address.clone()));
            }
        }
    }
}
