//! The links that may copy from and into an endpoint's domain, and which of them are doing so.
//!
//! Links fall into 64 groups. An initiator marks its group as it enters its slot, and the mark is
//! cleared only when no slot of the group is in use. So closing a region looks at no idle link twice.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::slot::Slot;
use super::table::Serial;
use crate::memory::{Memory, ones};

const GROUPS: usize = u64::BITS as usize;

/// A word in the endpoint's segment, with a bit for each group.
#[derive(Clone)]
pub struct Marks<M>(pub M);

impl<M: Memory> Marks<M> {
    /// Marks a link's group. Its slot was entered before a fence.
    pub fn set(&self, link: usize) {
        let bit = 1 << (link % GROUPS);
        if self.0.load(0, Relaxed) & bit == 0 {
            self.0.fetch_or(0, bit, Relaxed);
            M::fence(SeqCst);
        }
    }

    fn take(&self) -> u64 {
        if self.0.load(0, Relaxed) == 0 {
            return 0;
        }
        let marks = self.0.swap(0, 0, Relaxed);
        M::fence(SeqCst);
        marks
    }
}

/// The initiator at the other end of one link.
pub struct Visitor<M> {
    pub slot: Slot<M>,
    pub process: libc::pid_t,
    has_left: AtomicBool,
    is_given_up: AtomicBool,
}

impl<M: Memory> Visitor<M> {
    /// It copies nothing more, and is never waited for again.
    pub fn give_up(&self) {
        self.slot.shut();
        self.is_given_up.store(true, Relaxed);
    }

    fn region(&self) -> Option<Serial> {
        self.slot.region().filter(|_| !self.is_given_up.load(Relaxed))
    }
}

/// A piece that was voided, but that the kernel may have begun.
pub struct Visit<M> {
    pub visitor: Arc<Visitor<M>>,
    region: Serial,
}

impl<M: Memory> Visit<M> {
    fn void(visitor: &Arc<Visitor<M>>, region: Serial) -> Self {
        visitor.slot.void();
        Self { visitor: visitor.clone(), region }
    }

    /// Whether the initiator has left the slot since.
    pub fn has_ended(&self) -> bool {
        self.visitor.region() != Some(self.region)
    }
}

pub struct Visitors<M> {
    marks: Marks<M>,
    groups: [Vec<Arc<Visitor<M>>>; GROUPS],
}

impl<M: Memory> Visitors<M> {
    pub fn new(marks: Marks<M>) -> Self {
        Self { marks, groups: [const { Vec::new() }; GROUPS] }
    }

    /// Lets a link copy.
    pub fn admit(&mut self, link: usize, slot: Slot<M>, process: libc::pid_t) -> Arc<Visitor<M>> {
        slot.open();
        let (has_left, is_given_up) = Default::default();
        let visitor = Arc::new(Visitor { slot, process, has_left, is_given_up });
        self.groups[link % GROUPS].push(visitor.clone());
        visitor
    }

    /// A link has gone. It is kept while its last piece `goes_on`, so that closes still wait for that.
    pub fn dismiss(&mut self, link: usize, gone: &Visitor<M>, goes_on: impl Fn(&Visit<M>) -> bool) {
        gone.slot.shut();
        gone.has_left.store(true, Relaxed);
        self.groups[link % GROUPS].retain(|visitor| {
            !visitor.has_left.load(Relaxed)
                || visitor.region().is_some_and(|region| goes_on(&Visit::void(visitor, region)))
        });
    }

    /// Voids the pieces of a region that has been withdrawn, and adds them to `visits`.
    pub fn evict(&mut self, closed: Serial, visits: &mut Vec<Visit<M>>) {
        for group in ones(self.marks.take()) {
            for visitor in &self.groups[group] {
                let Some(region) = visitor.region() else { continue };
                self.marks.set(group);
                if region == closed {
                    visits.push(Visit::void(visitor, region));
                }
            }
        }
    }

    /// Shuts every slot, and gives the pieces that were in them.
    pub fn evict_all(&mut self) -> Vec<Visit<M>> {
        let evict = |visitor: &Arc<Visitor<M>>| {
            visitor.slot.shut();
            Some(Visit::void(visitor, visitor.region()?))
        };
        self.groups.iter().flatten().filter_map(evict).collect()
    }
}
