//! Direct transfers: memory that is exposed, and fetches under way.
//!
//! Memory is touched for as long as the transport has a right to it, so that a sanitizer or a test
//! sees a buffer that the engine gives back too early.

use std::collections::BTreeMap;
use std::ptr;

use weft_api::{Errno, Result, Segment};
use weft_transport::{LinkId, Sink, Ticket};

use super::Direct;
use super::links::{HostKey, LinkKey};
use super::medium::Medium;

/// What a failing transfer writes.
const RUBBISH: u8 = 0xdb;

struct Memory(Segment);

// SAFETY: `expose` and `fetch` lend the memory to a transport, which may move between threads.
unsafe impl Send for Memory {}

struct Exposure {
    host: HostKey,
    ticket: Ticket,
    memory: Memory,
}

struct Fetch {
    ticket: Ticket,
    /// The number of its exposure. With none, it is to fail.
    source: Option<u64>,
    into: Memory,
    copied: usize,
    polls_left: usize,
}

#[derive(Default)]
pub struct Transfers {
    /// By the number in their grants, which is never used again.
    exposed: BTreeMap<u64, Exposure>,
    grants: u64,
    fetches: BTreeMap<LinkKey, Vec<Fetch>>,
}

impl Transfers {
    pub fn exposed(&self) -> usize {
        self.exposed.len()
    }

    pub fn is_fetching(&self, link: LinkKey) -> bool {
        self.fetches.contains_key(&link)
    }

    /// Gives the grant.
    ///
    /// # Safety
    /// The memory stays readable until `revoke` or `forget_host`.
    pub unsafe fn expose(&mut self, host: HostKey, ticket: Ticket, memory: Segment) -> [u8; 8] {
        let is_taken = self.exposed.values().any(|it| (it.host, it.ticket) == (host, ticket));
        assert!(!is_taken, "{ticket:?} was used again before it was revoked");
        self.grants += 1;
        self.exposed.insert(self.grants, Exposure { host, ticket, memory: Memory(memory) });
        self.grants.to_le_bytes()
    }

    pub fn revoke(&mut self, host: HostKey, ticket: Ticket) {
        self.exposed.retain(|_, it| (it.host, it.ticket) != (host, ticket));
    }

    pub fn forget_host(&mut self, host: HostKey, links: &[LinkKey]) {
        self.exposed.retain(|_, it| it.host != host);
        self.fetches.retain(|link, _| !links.contains(link));
    }

    /// Returns whether the transfer has started.
    ///
    /// # Safety
    /// The memory stays writable until the sink is told of the end, or until `forget_host`.
    pub unsafe fn fetch(
        &mut self,
        (link, ticket): (LinkKey, Ticket),
        grant: &[u8],
        into: Segment,
        medium: &mut Medium,
    ) -> bool {
        use Direct::*;
        let Ok(grant) = grant.try_into().map(u64::from_le_bytes) else { return false };
        let way = match medium.conditions.direct {
            Any => [Declined, Early, Early, Late, Late, Failing][medium.rng.usize(..6)],
            way => way,
        };
        let polls_left = match way {
            Never | Declined => return false,
            Early => 0,
            _ => medium.rng.usize(2..30),
        };
        let source = (way != Failing).then_some(grant);
        let mut fetch = Fetch { ticket, source, into: Memory(into), copied: 0, polls_left };
        if way == Early {
            fetch.advance(&self.exposed);
        }
        self.fetches.entry(link).or_default().push(fetch);
        true
    }

    /// Gives a link's transfers one poll.
    pub fn poll(&mut self, (key, id): (LinkKey, LinkId), sink: &mut dyn Sink, medium: &mut Medium) {
        let Some(mut fetches) = self.fetches.remove(&key) else { return };
        fetches.retain_mut(|fetch| {
            fetch.advance(&self.exposed);
            if fetch.polls_left == 0 {
                fetch.report(id, sink, medium);
            }
            fetch.polls_left.checked_sub(1).inspect(|&left| fetch.polls_left = left).is_some()
        });
        if !fetches.is_empty() {
            self.fetches.insert(key, fetches);
        }
    }

    /// Ends a link's transfers at once.
    pub fn abort(
        &mut self,
        (key, id): (LinkKey, LinkId),
        sink: &mut dyn Sink,
        medium: &mut Medium,
    ) {
        for fetch in self.fetches.remove(&key).unwrap_or_default() {
            fetch.report(id, sink, medium);
        }
    }
}

impl Fetch {
    /// Copies one poll's share of what is left.
    fn advance(&mut self, exposed: &BTreeMap<u64, Exposure>) {
        let into = self.into.0;
        let len = (into.len - self.copied) / (self.polls_left + 1);
        if len == 0 {
            return;
        }
        let source = self.source.and_then(|grant| exposed.get(&grant)).map(|it| it.memory.0);
        let to = into.base.wrapping_add(self.copied);
        match source.filter(|source| source.len >= into.len) {
            // SAFETY: the promises of `expose` and `fetch`, and the range lies within both.
            Some(source) => unsafe { ptr::copy(source.base.add(self.copied), to, len) },
            None => {
                // SAFETY: the promise of `fetch`.
                unsafe { to.write_bytes(RUBBISH, len) };
                self.source = None;
            }
        }
        self.copied += len;
    }

    fn report(&self, link: LinkId, sink: &mut dyn Sink, medium: &mut Medium) {
        let outcome: Result<()> = if self.source.is_some() && self.copied == self.into.0.len {
            medium.counts.fetched += 1;
            Ok(())
        } else {
            medium.counts.failed_fetches += 1;
            Err(Errno::EIO.because("the simulated transfer has failed"))
        };
        sink.fetched(link, self.ticket, outcome);
    }
}
