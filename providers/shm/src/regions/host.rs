//! An endpoint's place in its domain's regions, and a link's. Each ends access when it is dropped.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::domain::{Line, Regions};
use super::process;
use super::slot::Slot;
use super::visitors::{Visitor, Visitors};
use crate::endpoint_segment::EndpointSegment;

/// An endpoint, through whose links peers copy. Its drop waits for their last pieces.
pub struct Host {
    regions: Arc<Regions>,
    /// Nothing in a forked child.
    index: Option<usize>,
}

impl Host {
    pub fn new(regions: Arc<Regions>, own: &EndpointSegment) -> Arc<Self> {
        let index = regions.with_endpoints(|all| all.insert(Visitors::new(own.marks.clone())));
        Arc::new(Self { regions, index })
    }

    pub fn regions(&self) -> &Regions {
        &self.regions
    }

    /// Lets a link's peer copy. One in another namespace has no id here, and may not: a close could
    /// not tell whether it is stopped.
    pub fn admit(self: &Arc<Self>, link: usize, slot: Slot<Line>, process: libc::pid_t) -> Pass {
        let admit = || self.with_visitors(|visitors| visitors.admit(link, slot, process));
        let visitor = (process != 0 && self.regions.uses_cma()).then(admit).flatten();
        Pass { host: self.clone(), link, visitor }
    }

    fn with_visitors<T>(&self, borrower: impl FnOnce(&mut Visitors<Line>) -> T) -> Option<T> {
        let index = self.index?;
        self.regions.with_endpoints(|all| borrower(&mut all[index]))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // They stay in the domain during the wait, since a region may be closed meanwhile.
        let visits = self.with_visitors(Visitors::evict_all);
        process::await_end(visits.unwrap_or_default(), self.regions.timeout());
        self.index.and_then(|index| self.regions.with_endpoints(|all| all.remove(index)));
    }
}

/// A link's right to copy. Ending it never waits: a piece that has begun may still end.
pub struct Pass {
    host: Arc<Host>,
    link: usize,
    visitor: Option<Arc<Visitor<Line>>>,
}

impl Pass {
    pub fn end(&mut self) {
        if let Some(visitor) = self.visitor.take() {
            self.host.with_visitors(|all| all.dismiss(self.link, &visitor, process::goes_on));
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.end();
    }
}
