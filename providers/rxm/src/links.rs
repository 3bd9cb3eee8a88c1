//! One endpoint's links, and which of them have work. Idle ones cost a poll nothing.

use std::mem;
use std::ops::{Index, IndexMut};

use slab::Slab;
use weft_lower::LowerQueue;
use weft_transport::LinkId;

use crate::connection::Connection;
use crate::link::Link;

struct Entry {
    link: Link,
    is_active: bool,
    /// The last burst in which it sent.
    burst: u64,
}

#[derive(Default)]
pub struct Links {
    entries: Slab<Entry>,
    /// The links that the next pass serves.
    active: Vec<LinkId>,
    /// How many completions have been read.
    completions: usize,
}

impl Links {
    /// The number that the next link gets.
    pub fn next_id(&self) -> LinkId {
        LinkId(self.entries.vacant_key() as u32)
    }

    /// Adds a link, as an active one.
    pub fn insert(&mut self, link: Link) -> LinkId {
        let id = LinkId(self.entries.insert(Entry { link, is_active: true, burst: 0 }) as u32);
        self.active.push(id);
        id
    }

    /// Removes the link that [`serve_active`](Self::serve_active) is serving.
    pub fn remove(&mut self, id: LinkId) -> Link {
        let mut link = self.entries.remove(id.0 as usize).link;
        assert!(link.connection().is_none(), "the queue may hold completions of its slots");
        link
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub fn get_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.entries.get_mut(id.0 as usize).map(|entry| &mut entry.link)
    }

    /// An open link's connection, and the last burst in which it sent.
    #[inline]
    pub fn for_write(&mut self, id: LinkId) -> Option<(&mut Connection, &mut u64)> {
        let Entry { link, burst, .. } = self.entries.get_mut(id.0 as usize)?;
        Some((link.open_connection()?, burst))
    }

    /// Has the next pass serve a link.
    #[inline]
    pub fn activate(&mut self, id: LinkId) -> Option<&mut Link> {
        let entry = self.entries.get_mut(id.0 as usize)?;
        if !mem::replace(&mut entry.is_active, true) {
            self.active.push(id);
        }
        Some(&mut entry.link)
    }

    /// One pass over the active links. Those for which `serve` returns true stay active.
    #[inline]
    pub fn serve_active(&mut self, mut serve: impl FnMut(&mut Self, LinkId) -> bool) {
        // Serving one may activate others, which then have their turn too.
        let (mut next, mut kept) = (0, 0);
        while let Some(&id) = self.active.get(next) {
            next += 1;
            if serve(self, id) {
                self.active[kept] = id;
                kept += 1;
            } else if let Some(entry) = self.entries.get_mut(id.0 as usize) {
                entry.is_active = false;
            }
        }
        self.active.truncate(kept);
    }

    /// Reads the queue once, and says whether it held anything.
    #[inline]
    pub fn read_completions(&mut self, queue: &LowerQueue) -> bool {
        let count = queue.read::<32>(|completed| {
            // SAFETY: a connection is dropped only after `disconnect` has emptied the queue, or
            // along with the transport.
            if let Some(owner) = unsafe { completed.owner() }
                && let Some(connection) = self.activate(LinkId(owner)).and_then(Link::connection)
            {
                connection.complete(completed);
            }
        });
        self.completions = self.completions.wrapping_add(count);
        count > 0
    }

    /// A count that changes whenever completions are read.
    pub fn completions(&self) -> usize {
        self.completions
    }

    /// Closes a link's endpoint, and takes its last completions out of the queue.
    pub fn disconnect(&mut self, id: LinkId, queue: &LowerQueue) {
        self[id].connection().into_iter().for_each(Connection::disconnect);
        while self.read_completions(queue) {}
    }

    /// Posts what active links hold. Returns whether some of it has to stay.
    #[inline]
    pub fn transmit(&mut self) -> bool {
        let mut stays = false;
        for id in &self.active {
            if let Some(connection) = self.entries[id.0 as usize].link.connection() {
                connection.transmit();
                stays |= connection.has_output();
            }
        }
        stays
    }

    /// Has each open link that is idle ask whether its peer is still there.
    pub fn probe(&mut self) {
        self.activate_all(|link| link.open_connection().into_iter().for_each(Connection::probe));
    }

    /// Acts on each link, and has the next pass serve it.
    pub fn activate_all(&mut self, mut action: impl FnMut(&mut Link)) {
        for index in self.entries.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            self.activate(LinkId(index as u32)).into_iter().for_each(&mut action);
        }
    }

    /// Whether a link has work that no completion or event will announce.
    pub fn have_news(&self) -> bool {
        self.active.iter().any(|&id| self[id].has_news())
    }

    /// Whether the engine has yet to hear of a confirmation.
    pub fn have_confirmations(&self) -> bool {
        self.active.iter().any(|&id| self[id].has_confirmation())
    }

    pub fn are_drained(&self) -> bool {
        self.entries.iter().all(|(_, entry)| entry.link.is_drained())
    }
}

impl Index<LinkId> for Links {
    type Output = Link;

    #[inline]
    fn index(&self, id: LinkId) -> &Link {
        &self.entries[id.0 as usize].link
    }
}

impl IndexMut<LinkId> for Links {
    #[inline]
    fn index_mut(&mut self, id: LinkId) -> &mut Link {
        &mut self.entries[id.0 as usize].link
    }
}
