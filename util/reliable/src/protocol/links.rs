//! One endpoint's links, and which of them have work. Idle ones cost a poll nothing.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::ops::{Index, IndexMut};

use slab::Slab;
use weft_transport::Sink;

use super::link::Link;
use super::wire::Handle;
use super::{Io, Nanos, Route};

struct Entry {
    link: Link,
    /// The handle in its entries of `by_peer` and `by_handle`.
    their_handle: Option<Handle>,
    /// The time in its entry of `timers`.
    scheduled: Option<Nanos>,
    is_queued: bool,
    is_backlogged: bool,
}

#[derive(Default)]
pub struct Links {
    entries: Slab<Entry>,
    /// The links whose peer has named itself: route, the peer's handle and index.
    by_peer: BTreeSet<(Route, Handle, usize)>,
    /// The same links, for when there is no route yet.
    by_handle: BTreeSet<(Handle, usize)>,
    /// An entry may come before its link's deadline, never after it.
    timers: BTreeSet<(Nanos, usize)>,
    /// Links to serve at the next advance. Some may have been removed since.
    queue: VecDeque<usize>,
    /// Links that hold bytes for the engine, or did when they were put here.
    backlogged: Vec<usize>,
}

impl Links {
    /// The index that the next link gets.
    pub fn next_index(&self) -> usize {
        self.entries.vacant_key()
    }

    pub fn insert(&mut self, link: Link) -> usize {
        let (their_handle, scheduled) = (None, None);
        let entry = Entry { link, their_handle, scheduled, is_queued: false, is_backlogged: false };
        let index = self.entries.insert(entry);
        self.note_peer(index);
        self.schedule(index);
        index
    }

    pub fn remove(&mut self, index: usize) -> Link {
        let Entry { link, their_handle, scheduled, .. } = self.entries.remove(index);
        scheduled.map(|due| self.timers.remove(&(due, index)));
        their_handle.map(|handle| self.by_peer.remove(&(link.route(), handle, index)));
        their_handle.map(|handle| self.by_handle.remove(&(handle, index)));
        link
    }

    /// Must follow each change of a link's [`their_handle`](Link::their_handle).
    pub fn note_peer(&mut self, index: usize) {
        let Entry { link, their_handle, .. } = &mut self.entries[index];
        if let Some(old) = mem::replace(their_handle, link.their_handle()) {
            self.by_peer.remove(&(link.route(), old, index));
            self.by_handle.remove(&(old, index));
        }
        self.by_peer.extend(their_handle.map(|new| (link.route(), new, index)));
        self.by_handle.extend(their_handle.map(|new| (new, index)));
    }

    pub fn get(&self, index: usize) -> Option<&Link> {
        self.entries.get(index).map(|entry| &entry.link)
    }

    #[inline]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut Link> {
        self.entries.get_mut(index).map(|entry| &mut entry.link)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Link> {
        self.entries.iter().map(|(_, entry)| &entry.link)
    }

    pub fn indices(&self) -> Vec<usize> {
        self.entries.iter().map(|(index, _)| index).collect()
    }

    /// The link that has this handle, unless it has ended.
    #[inline]
    pub fn find(&self, handle: Handle) -> Option<usize> {
        let index = handle.index.get() as usize;
        let link = &self.entries.get(index)?.link;
        (link.handle() == handle && !link.has_ended()).then_some(index)
    }

    /// The links for which some peer has this handle.
    pub fn known_as(&self, theirs: Handle) -> impl Iterator<Item = usize> {
        self.by_handle.range((theirs, 0)..=(theirs, usize::MAX)).map(|&(_, index)| index)
    }

    /// The links to one peer, each with the peer's handle for it.
    pub fn on_route(&self, route: Route) -> impl Iterator<Item = (Handle, usize)> {
        let rest = self.by_peer.range((route, Handle::default(), 0)..);
        rest.map_while(move |&(other, handle, index)| (other == route).then_some((handle, index)))
    }

    /// A link on which a peer's writes can be reported.
    #[inline]
    pub fn reporter(&self, route: Route) -> Option<usize> {
        self.on_route(route).map(|(_, index)| index).find(|&index| self[index].can_deliver())
    }

    /// Has the next advance serve a link.
    #[inline]
    pub fn enqueue(&mut self, index: usize) {
        if !mem::replace(&mut self.entries[index].is_queued, true) {
            self.queue.push_back(index);
        }
    }

    #[inline]
    pub fn next_queued(&mut self) -> Option<usize> {
        loop {
            let index = self.queue.pop_front()?;
            if let Some(entry) = self.entries.get_mut(index) {
                entry.is_queued = false;
                return Some(index);
            }
        }
    }

    /// Sends what was gathered. Returns whether some of it has to stay.
    pub fn flush(&mut self, io: &mut Io<'_>) -> bool {
        let mut held = false;
        for &index in &self.queue {
            held |= self.entries.get_mut(index).is_some_and(|entry| entry.link.flush(io));
        }
        held
    }

    /// Has a link served by its deadline. Those mostly move later, and then the timers are left alone.
    #[inline]
    pub fn schedule(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        if let Some(due) = entry.link.deadline()
            && entry.scheduled.is_none_or(|scheduled| due < scheduled)
        {
            if let Some(scheduled) = entry.scheduled.replace(due) {
                self.timers.remove(&(scheduled, index));
            }
            self.timers.insert((due, index));
        }
    }

    #[inline]
    pub fn enqueue_due(&mut self, now: Nanos) {
        while let Some(&(due, index)) = self.timers.first()
            && due <= now
        {
            self.timers.pop_first();
            self.entries[index].scheduled = None;
            self.enqueue(index);
        }
    }

    pub fn deadline(&self) -> Option<Nanos> {
        if self.queue.is_empty() { self.timers.first().map(|timer| timer.0) } else { Some(0) }
    }

    pub fn note_backlog(&mut self, index: usize) {
        if !mem::replace(&mut self.entries[index].is_backlogged, true) {
            self.backlogged.push(index);
        }
    }

    pub fn have_backlog(&self) -> bool {
        !self.backlogged.is_empty()
    }

    /// Hands over what was held, in the order in which the links began to hold it.
    pub fn deliver_backlogs(&mut self, now: Nanos, sink: &mut dyn Sink) {
        for index in mem::take(&mut self.backlogged) {
            if let Some(entry) = self.entries.get_mut(index) {
                entry.is_backlogged = false;
                entry.link.deliver(now, sink);
                self.enqueue(index);
            }
        }
    }
}

impl Index<usize> for Links {
    type Output = Link;

    #[inline]
    fn index(&self, index: usize) -> &Link {
        &self.entries[index].link
    }
}

impl IndexMut<usize> for Links {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Link {
        &mut self.entries[index].link
    }
}
