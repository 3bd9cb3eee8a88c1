//! An endpoint's table of links, and which of them the engine has yet to be told about.
//!
//! ```text
//! Reserved ──> Open ──> Lingering ──> free
//!     │          └─────────────────────^
//!     └──> Failed ─────────────────────^
//! ```

use std::mem;

use slab::Slab;
use weft_api::{Errno, Error, Result};

use crate::doorbell::LINK_LIMIT;
use crate::link::{End, Link};
use crate::poller::Poller;

enum Slot {
    /// The connector is working on it.
    Reserved,
    Open(Link),
    /// It never opened, which is still to be reported.
    Failed(Error),
    /// Its end has been reported, but the peer has yet to read from our pool.
    Lingering(Link),
}

/// A link whose end can be reported.
pub enum Ended {
    Failed(Error),
    /// It is to be [taken](Links::take) out.
    Open(End),
}

#[derive(Default)]
pub struct Links {
    table: Slab<Slot>,
    opened: Vec<usize>,
    ending: Vec<usize>,
}

impl Links {
    /// Fails if there can be no further link.
    pub fn check_room(&self) -> Result<()> {
        if self.table.len() == LINK_LIMIT {
            return Err(
                Errno::ENOSPC.because(format!("an endpoint has at most {LINK_LIMIT} links"))
            );
        }
        Ok(())
    }

    /// A number for a new link.
    pub fn reserve(&mut self) -> Result<usize> {
        self.check_room()?;
        Ok(self.table.insert(Slot::Reserved))
    }

    /// Frees a reserved number.
    pub fn release(&mut self, id: usize) {
        assert!(matches!(self.table.remove(id), Slot::Reserved));
    }

    /// The handshake of a reserved number has succeeded.
    pub fn open(&mut self, id: usize, link: Link) {
        self.fill(id, Slot::Open(link));
        self.opened.push(id);
    }

    /// The call of a reserved number has failed.
    pub fn fail(&mut self, id: usize, cause: Error) {
        self.fill(id, Slot::Failed(cause));
        self.ending.push(id);
    }

    /// Keeps a link under its reserved number, until its peer hangs up.
    pub fn linger(&mut self, id: usize, link: Link) {
        self.fill(id, Slot::Lingering(link));
    }

    fn fill(&mut self, id: usize, slot: Slot) {
        assert!(matches!(mem::replace(&mut self.table[id], slot), Slot::Reserved));
    }

    /// Takes an open or lingering link out, and leaves its number reserved.
    pub fn take(&mut self, id: usize) -> Link {
        match mem::replace(&mut self.table[id], Slot::Reserved) {
            Slot::Open(link) | Slot::Lingering(link) => link,
            Slot::Reserved | Slot::Failed(_) => unreachable!("link {id} never opened"),
        }
    }

    /// An open link.
    #[inline(always)]
    pub fn get(&mut self, id: usize) -> Option<&mut Link> {
        match self.table.get_mut(id) {
            Some(Slot::Open(link)) => Some(link),
            _ => None,
        }
    }

    /// An open or lingering link.
    pub fn get_or_lingering(&mut self, id: usize) -> Option<&mut Link> {
        match self.table.get_mut(id) {
            Some(Slot::Open(link) | Slot::Lingering(link)) => Some(link),
            _ => None,
        }
    }

    /// Stops writing to an open link, whose end is then to be reported.
    pub fn end(&mut self, id: usize, end: End, poller: &Poller) {
        let Some(Slot::Open(link)) = self.table.get_mut(id) else { return };
        if link.end().is_none() {
            poller.forget_wakeups(link.socket());
            self.ending.push(id);
        }
        link.begin_ending(end);
    }

    /// The links that have opened since the last call, in that order.
    pub fn take_opened(&mut self) -> Vec<usize> {
        mem::take(&mut self.opened)
    }

    /// The links whose end is still to be reported.
    pub fn ending(&self) -> &[usize] {
        &self.ending
    }

    /// The ends that can be reported now. The number of a failed call is free again. Unless the
    /// rings have just been `drained`, a link with records to deliver has to wait.
    pub fn take_ended(&mut self, drained: bool) -> Vec<(usize, Ended)> {
        let mut ended = Vec::new();
        self.ending.retain(|&id| {
            match &self.table[id] {
                Slot::Open(link) if !drained && link.next_record().is_some() => return true,
                Slot::Open(link) => ended.extend(link.end().map(|end| (id, Ended::Open(end)))),
                Slot::Failed(cause) => {
                    ended.push((id, Ended::Failed(cause.clone())));
                    self.table.remove(id);
                }
                Slot::Reserved | Slot::Lingering(_) => unreachable!("link {id} is not ending"),
            }
            false
        });
        ended
    }
}
