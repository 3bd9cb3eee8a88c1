//! An endpoint as `fi_top` sees it, and the notes that give its operations their ages.

use std::ops::Range;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weft_domain::{Cursor, IdMap, Resources};
use weft_inspect::record::{self, Amount, Hex, LinkState, Peer, Waiting};
use weft_inspect::{Incarnation, Record};
use weft_transport::LinkId;

use super::{Endpoint, WorkerState};
use crate::completion::NO_SOURCE;
use crate::link::{Credits, Link};
use crate::message::RxContext;

/// Links in one step of a description. Each may cost a system call.
const LINKS: usize = 128;
/// The same for the places of a queue.
const PLACES: usize = 512;
/// The places of each queue that are described at all.
const LISTED: usize = 1 << 16;
/// Between two rounds of notes.
const INTERVAL: Duration = Duration::from_millis(90);
/// Links in one round.
const NOTED: usize = 512;

/// Takes notes of a few of a worker's links and endpoints at a time.
#[derive(Default)]
pub struct Chronicler {
    due: Option<Instant>,
    /// How many endpoints it has passed, and how many numbers of links in the next.
    place: (usize, usize),
}

impl Chronicler {
    pub fn advance(
        &mut self,
        endpoints: &mut IdMap<Endpoint>,
        worker: &mut WorkerState,
        now: Instant,
    ) {
        if self.due.is_some_and(|due| now < due) {
            return;
        }
        self.due = Some(now + INTERVAL);
        let ((passed, start), mut left) = (&mut self.place, NOTED);
        for (_, Endpoint { state, .. }) in endpoints.iter_mut().skip(*passed) {
            worker.rx_contexts[state.rx.own().rx].posted.note_time(now);
            let (numbers, next) = state.links.range(*start, left);
            for id in numbers {
                let Some(link) = state.links.get_mut(id) else { continue };
                link.standstill.note(link.fronts(), now);
            }
            left = left.saturating_sub(state.links.count().max(1));
            *start = next.unwrap_or(0);
            *passed += usize::from(next.is_none());
            if next.is_some() || left == 0 {
                return;
            }
        }
        self.place = (0, 0);
    }
}

pub struct Description<'a> {
    pub endpoint: &'a Endpoint,
    /// With those that may share its receive context.
    pub all: &'a IdMap<Endpoint>,
    pub worker: &'a WorkerState,
    pub resources: &'a Resources,
    pub now: Instant,
}

/// Operations that are alike: a number for their peer, their tag, and the bits of it to ignore.
type Likeness = (u32, Option<u64>, u64);

impl Description<'_> {
    /// As [`Endpoints::describe`](weft_domain::Endpoints::describe).
    pub fn write(&self, mut cursor: Cursor, records: &mut Vec<Record>) -> Option<Cursor> {
        let state = &self.endpoint.state;
        loop {
            let Cursor { list, place } = cursor;
            let part = |len: usize| {
                let (len, end) = (len.min(LISTED), len.min(LISTED).min(place + PLACES));
                (place..end, (end < len).then_some(end))
            };
            let next = match list {
                0 => {
                    records.push(Record::Endpoint(self.head()));
                    None
                }
                1 => {
                    let (ids, next) = state.links.range(place, LINKS);
                    let ids = ids.filter(|&id| state.links.get(id).is_some());
                    records.extend(ids.map(|id| Record::Link(self.link(id))));
                    next
                }
                2 | 3 if !self.lists_context() => None,
                2 => {
                    let (places, next) = part(self.context().posted.places());
                    records.extend(self.receives(places).map(Record::Receive));
                    next
                }
                3 => {
                    let (slots, next) = part(self.context().unexpected.slots());
                    records.extend(self.messages(slots).map(Record::Message));
                    next
                }
                4 => {
                    let (slots, next) = part(state.rendezvous.slots());
                    records.extend(self.sends(slots).map(Record::Send));
                    next
                }
                _ => return None,
            };
            cursor =
                next.map_or(Cursor { list: list + 1, place: 0 }, |place| Cursor { list, place });
            if next.is_some() || records.len() >= LINKS {
                return Some(cursor);
            }
        }
    }

    fn context(&self) -> &RxContext {
        &self.worker.rx_contexts[self.endpoint.state.rx.own().rx]
    }

    /// Of the endpoints that share a context, the first that is asked lists it.
    fn lists_context(&self) -> bool {
        let (own, lister) = (self.endpoint.state.id(), &self.context().listed_under);
        lister.set(lister.get().filter(|&id| self.all.get(id).is_some()).or(Some(own)));
        lister.get() == Some(own)
    }

    fn head(&self) -> record::Endpoint {
        let (state, context) = (&self.endpoint.state, self.context());
        record::Endpoint {
            incarnation: Some(Incarnation(Hex(state.routes.incarnation()))),
            address: self.worker.addressing.display(&self.endpoint.transport().address()),
            posted: if self.lists_context() { context.posted.count() } else { 0 },
            shares_receives: state.rx.own().shared,
            unexpected: amount(state.budget.held()),
            budget: Some(amount(state.budget.allowed())),
            unread_bytes: state.spool.len(),
            ..record::Endpoint::default()
        }
    }

    fn peer(&self, link: &Link) -> Peer {
        let incarnation = Some(link.peer_incarnation()).filter(|&known| known != 0);
        let address = self.worker.addressing.display(link.name());
        Peer { address, incarnation: incarnation.map(|known| Incarnation(Hex(known))) }
    }

    fn link(&self, id: LinkId) -> record::Link {
        let link = &self.endpoint.state.links[id];
        let (sender, facts) = (&link.sender, self.endpoint.transport().link_facts(id));
        let (credits, peer_is_full) = sender.credits();
        record::Link {
            peer: self.peer(link),
            entry: Some(link.source()).filter(|&entry| entry != NO_SOURCE),
            transport: facts.transport.map(str::to_owned),
            state: match link.is_connecting() {
                true => LinkState::Connecting,
                false if link.is_usable() => LinkState::Open,
                false => LinkState::Closing,
            },
            setback: link.cause().or(facts.setback.as_ref()).map(ToString::to_string),
            sent_messages: sender.messages_posted(),
            received_messages: link.receiver.credits.messages_arrived(),
            bytes: sender.confirmations.written() + sender.moved_directly,
            operations: sender.requests(),
            unmatched: sender.announcements.outstanding(),
            incoming: link.receiver.incoming(),
            oldest_seconds: link.standstill.age(link.fronts(), self.now).as_secs_f64(),
            oldest_unmatched_seconds: 0.0,
            credits: Some(amount(credits)),
            peer_is_full,
            retransmissions: facts.retransmissions,
            rails: facts.rails,
        }
    }

    fn receives(&self, places: Range<usize>) -> impl Iterator<Item = Waiting> {
        let each = self.context().posted.waiting(places, self.now).map(|(tagged, pattern, age)| {
            let tag = tagged.then_some(pattern.label.tag & !pattern.ignore);
            ((pattern.label.source, tag, pattern.ignore), Some(age))
        });
        grouped(each, |entry| {
            let state = &self.endpoint.state;
            if entry == NO_SOURCE {
                let only = state.routes.only().filter(|_| !state.rx.own().shared)?;
                return state.links.get(only).map(|link| self.peer(link));
            }
            let address = self.resources[self.context().table()?].address(entry)?;
            let links = state.routes.links_to(&address).map(|id| &state.links[id]);
            let unlinked =
                || Peer { address: self.worker.addressing.display(&address), incarnation: None };
            let newest = links.max_by_key(|link| link.has_opened());
            Some(newest.map_or_else(unlinked, |link| self.peer(link)))
        })
    }

    fn messages(&self, slots: Range<usize>) -> impl Iterator<Item = Waiting> {
        let (mut numbers, mut origins) = (HashMap::new(), Vec::new());
        let each = self.context().unexpected.among(slots).map(|message| {
            let link = (message.origin.endpoint, message.origin.serial);
            let number = *numbers.entry(link).or_insert_with(|| {
                origins.push(&message.origin);
                origins.len() as u32 - 1
            });
            ((number, message.envelope.tagged.then_some(message.envelope.tag), 0), None)
        });
        let each: Vec<_> = each.collect();
        grouped(each.into_iter(), move |number| {
            let origin = origins[number as usize];
            let gone = || Peer {
                address: self.worker.addressing.display(&origin.address),
                incarnation: None,
            };
            let link = self.all.get(origin.endpoint).and_then(|it| origin.link_in(&it.state.links));
            Some(link.map_or_else(gone, |link| self.peer(link)))
        })
    }

    fn sends(&self, slots: Range<usize>) -> impl Iterator<Item = Waiting> {
        let state = &self.endpoint.state;
        let waiting =
            state.rendezvous.waiting(slots).filter(|(_, envelope, _)| envelope.context == 0);
        let each =
            waiting.map(|(link, it, age)| ((link.0, it.tagged.then_some(it.tag), 0), Some(age)));
        grouped(each, |link| state.links.get(LinkId(link)).map(|link| self.peer(link)))
    }
}

fn amount(Credits { bytes, messages }: Credits) -> Amount {
    Amount { bytes, messages }
}

fn grouped(
    each: impl Iterator<Item = (Likeness, Option<Duration>)>,
    peer: impl Fn(u32) -> Option<Peer>,
) -> impl Iterator<Item = Waiting> {
    let mut groups = std::collections::BTreeMap::<Likeness, (usize, Option<Duration>)>::new();
    for (likeness, age) in each {
        let (count, oldest) = groups.entry(likeness).or_default();
        (*count, *oldest) = (*count + 1, age.max(*oldest));
    }
    groups.into_iter().map(move |((number, tag, ignore), (count, oldest))| Waiting {
        peer: peer(number),
        tag: tag.map(Hex),
        ignore: Hex(ignore),
        count,
        oldest_seconds: oldest.map(|age| age.as_secs_f64()),
    })
}
