//! One endpoint's links, and which of them have work. Idle ones cost a poll nothing.

use std::mem;
use std::ops::{Index, IndexMut};

use slab::Slab;
use weft_connect::closed_here;
use weft_lower::{Completed, LowerQueue};
use weft_transport::LinkId;

use crate::buffers::{Buffers, SHARED_USER};
use crate::connection::Connection;
use crate::initiator::{Initiator, TRANSFER_OWNER};
use crate::link::Link;
use crate::wire::Header;

struct Entry {
    link: Link,
    is_active: bool,
    /// The last burst in which it sent.
    burst: u64,
}

pub struct Links {
    /// Before the buffers, so that the connections are closed first.
    entries: Slab<Entry>,
    pub buffers: Buffers,
    /// The links that the next pass serves.
    active: Vec<LinkId>,
    /// How many completions have been read.
    completions: usize,
}

impl Links {
    pub fn new(buffers: Buffers) -> Self {
        Self { entries: Slab::new(), buffers, active: Vec::new(), completions: 0 }
    }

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

    pub fn get(&self, id: LinkId) -> Option<&Link> {
        self.entries.get(id.0 as usize).map(|entry| &entry.link)
    }

    /// A link that exists, with the buffers that its calls take.
    #[inline]
    pub fn with_buffers(&mut self, id: LinkId) -> (&mut Link, &mut Buffers) {
        (&mut self.entries[id.0 as usize].link, &mut self.buffers)
    }

    /// An open link's connection, and the last burst in which it sent.
    #[inline]
    pub fn for_write(&mut self, id: LinkId) -> Option<(&mut Connection, &mut u64, &mut Buffers)> {
        let Entry { link, burst, .. } = self.entries.get_mut(id.0 as usize)?;
        Some((link.open_connection()?, burst, &mut self.buffers))
    }

    /// Has the next pass serve a link.
    #[inline]
    pub fn activate(&mut self, id: LinkId) -> Option<(&mut Link, &mut Buffers)> {
        let entry = self.entries.get_mut(id.0 as usize)?;
        if !mem::replace(&mut entry.is_active, true) {
            self.active.push(id);
        }
        Some((&mut entry.link, &mut self.buffers))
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
        let has_read = self.read(queue);
        self.buffers.post_shared();
        has_read
    }

    #[inline]
    fn read(&mut self, queue: &LowerQueue) -> bool {
        queue.read::<32>(|completed| _ = self.complete(completed)) > 0
    }

    /// Empties the queue. No receive is posted meanwhile, so no peer can keep this going.
    fn read_out(&mut self, queue: &LowerQueue) {
        while self.read(queue) {}
        self.buffers.post_shared();
    }

    /// Hands a completion to its owner, if that is still there.
    #[inline]
    fn complete(&mut self, completed: Completed) -> Option<()> {
        self.completions = self.completions.wrapping_add(1);
        // SAFETY: the pool is dropped only after `close`, and an initiator only after that or
        // `disconnect_initiator`.
        let owner = unsafe { completed.owner() }?;
        if owner & TRANSFER_OWNER != 0 {
            let (link, _) = self.activate(LinkId(owner & !TRANSFER_OWNER))?;
            link.initiator()?.complete(completed);
            return Some(());
        }
        let returned = self.buffers.pool.complete(owner, completed)?;
        if returned.user != SHARED_USER {
            let (link, buffers) = self.activate(LinkId(returned.user))?;
            link.connection()?.complete(returned, buffers);
        } else if returned.report.failure().is_some()
            || self.take_shared(returned.slot) != Some(true)
        {
            // A receive that fails ends its connection, of which an event tells.
            self.buffers.recycle_shared(returned.slot);
        }
        Some(())
    }

    /// Offers a frame from the shared context to the connection that it names.
    #[inline]
    fn take_shared(&mut self, slot: usize) -> Option<bool> {
        let label = Header::label_of(self.buffers.pool.received(slot)?)?;
        let (link, buffers) = self.activate(label.link())?;
        Some(link.connection()?.accept_shared(slot, label, buffers))
    }

    /// A count that changes whenever completions are read.
    pub fn completions(&self) -> usize {
        self.completions
    }

    /// Closes a link's endpoint, and takes its last completions out of the queue.
    pub fn disconnect(&mut self, id: LinkId, queue: &LowerQueue) {
        self[id].disconnect();
        self.read_out(queue);
    }

    /// The same for its initiator, whose transfers then fail.
    pub fn disconnect_initiator(&mut self, id: LinkId, queue: &LowerQueue) {
        self[id].initiator().into_iter().for_each(Initiator::disconnect);
        self.read_out(queue);
        self[id].initiator().into_iter().for_each(Initiator::abort);
    }

    /// Closes every endpoint. The queue is not to be read again.
    pub fn close(&mut self) {
        for (_, Entry { link, .. }) in &mut self.entries {
            link.fail(closed_here());
            link.disconnect();
            link.initiator().into_iter().for_each(Initiator::disconnect);
        }
        self.buffers.close();
    }

    /// Posts what active links hold. Returns whether some of it has to stay.
    #[inline]
    pub fn transmit(&mut self) -> bool {
        let mut stays = false;
        for id in &self.active {
            let link = &mut self.entries[id.0 as usize].link;
            if let Some(initiator) = link.initiator() {
                initiator.post();
                stays |= initiator.has_output();
            }
            if let Some(connection) = link.connection() {
                connection.transmit(&mut self.buffers);
                stays |= connection.has_output();
            }
        }
        stays
    }

    /// Has each open link that is idle ask whether its peer is still there.
    pub fn probe(&mut self) {
        self.activate_all(|link, buffers| {
            link.open_connection().into_iter().for_each(|it| it.probe(buffers));
        });
    }

    /// Acts on each link, and has the next pass serve it.
    pub fn activate_all(&mut self, mut action: impl FnMut(&mut Link, &mut Buffers)) {
        for index in self.entries.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            if let Some((link, buffers)) = self.activate(LinkId(index as u32)) {
                action(link, buffers);
            }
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
