//! The memory plane: regions that are registered, and direct reads and writes under way.
//!
//! An access moves a share of its bytes at each poll of its initiator, and never needs its target.

use std::collections::{BTreeMap, VecDeque};
use std::ptr;

use weft_api::{Access as Rights, Errno, Result, Segment};
use weft_transport::{LinkId, Remote, Sink, Start, Ticket, Transfer};

use super::Plane;
use super::links::LinkKey;
use super::medium::Medium;

/// The high half of a key that carries a region's number.
const KEY_MARK: u64 = 0x5157_5157;

/// The key that names the region with that number.
pub fn key_of(region: u32) -> u64 {
    KEY_MARK << 32 | u64::from(region)
}

/// The region that a key names, if it is such a key.
pub fn region_of(key: u64) -> Option<u32> {
    (key >> 32 == KEY_MARK).then_some(key as u32)
}

struct Access {
    ticket: Ticket,
    writes: bool,
    local: Segment,
    /// The region's number and the offset in it. With none, the access is to fail.
    target: Option<(u32, u64)>,
    copied: usize,
    polls_left: usize,
}

#[derive(Default)]
pub struct Accesses {
    /// By number, which is never used again.
    regions: BTreeMap<u32, (Segment, Rights)>,
    registered: u32,
    under_way: BTreeMap<LinkKey, VecDeque<Access>>,
}

impl Accesses {
    /// Gives the region's number.
    ///
    /// # Safety
    /// The memory stays valid for the rights until `deregister`.
    pub unsafe fn register(&mut self, memory: Segment, rights: Rights) -> u32 {
        self.registered += 1;
        self.regions.insert(self.registered, (memory, rights));
        self.registered
    }

    pub fn deregister(&mut self, region: u32) {
        self.regions.remove(&region);
    }

    pub fn are_under_way(&self, link: LinkKey) -> bool {
        self.under_way.contains_key(&link)
    }

    /// Drops a link's accesses, without a report.
    pub fn forget(&mut self, link: LinkKey) {
        self.under_way.remove(&link);
    }

    /// `is_reachable` says whether the link would carry it at this moment.
    ///
    /// # Safety
    /// The local memory stays valid until the sink is told of the end, or until `forget`.
    pub unsafe fn start(
        &mut self,
        (link, ticket): (LinkKey, Ticket),
        Transfer { writes, local, remote, .. }: Transfer<'_>,
        is_reachable: bool,
        medium: &mut Medium,
    ) -> Start {
        let target = match remote {
            Remote::Key { key, address } => region_of(key).and_then(|region| {
                let start = self.regions.get(&region)?.0.base.addr() as u64;
                Some((region, address.checked_sub(start)?))
            }),
            Remote::Region { grant, offset } => {
                grant.try_into().ok().map(|region| (u32::from_le_bytes(region), offset))
            }
            _ => None,
        };
        let is_immediate = medium.conditions.plane == Plane::Immediate;
        if medium.has_mishap() || is_immediate && !is_reachable {
            return Start::Declined;
        }
        let target = target.filter(|_| !medium.has_mishap());
        let polls_left = if is_immediate { 0 } else { medium.rng.usize(..6) };
        let mut access =
            Access { ticket, writes, local: local.segment, target, copied: 0, polls_left };
        if !is_immediate {
            self.under_way.entry(link).or_default().push_back(access);
            return Start::UnderWay;
        }
        match access.advance(&self.regions, medium) {
            Some(Ok(())) => Start::Done,
            _ => Start::Declined,
        }
    }

    /// Gives a link's accesses one poll.
    pub fn poll(&mut self, (key, id): (LinkKey, LinkId), sink: &mut dyn Sink, medium: &mut Medium) {
        let Some(mut accesses) = self.under_way.remove(&key) else { return };
        let keeps_order = medium.conditions.plane != Plane::Unordered;
        let (mut is_waiting, mut is_broken) = (false, false);
        accesses.retain_mut(|access| {
            let outcome = match () {
                () if keeps_order && is_waiting => None,
                () if keeps_order && is_broken => Some(Err(Errno::ECANCELED.into())),
                () => access.advance(&self.regions, medium),
            };
            is_waiting |= outcome.is_none();
            is_broken |= matches!(outcome, Some(Err(_)));
            let report = |outcome: Result<()>| match outcome {
                Err(_) if access.writes && access.copied > 0 => {
                    sink.interrupted(id, access.ticket, access.copied, Errno::EKEYREJECTED.into());
                }
                outcome => sink.accessed(id, access.ticket, outcome),
            };
            outcome.map(report).is_none()
        });
        if !accesses.is_empty() {
            self.under_way.insert(key, accesses);
        }
    }
}

impl Access {
    /// The peer's memory, if all of the access is allowed.
    fn check(&self, regions: &BTreeMap<u32, (Segment, Rights)>) -> Option<*mut u8> {
        let (region, offset) = self.target?;
        let &(memory, rights) = regions.get(&region)?;
        let needed = if self.writes { Rights::REMOTE_WRITE } else { Rights::REMOTE_READ };
        let fits = offset.checked_add(self.local.len as u64)? <= memory.len as u64;
        (fits && rights.contains(needed)).then(|| memory.base.wrapping_add(offset as usize))
    }

    /// Copies one poll's share of what is left. Gives the outcome once it has ended.
    fn advance(
        &mut self,
        regions: &BTreeMap<u32, (Segment, Rights)>,
        medium: &mut Medium,
    ) -> Option<Result<()>> {
        let Some(remote) = self.check(regions) else {
            medium.counts.failed_accesses += 1;
            return Some(Err(Errno::EACCES.because("the simulated device has refused it")));
        };
        // As in a packet, a short access is never cut.
        let left = self.local.len - self.copied;
        let len = match self.polls_left {
            0 => left,
            polls => left / (polls + 1) / 1024 * 1024,
        };
        let [ours, theirs] = [self.local.base, remote].map(|base| base.wrapping_add(self.copied));
        let (from, to) = if self.writes { (ours, theirs) } else { (theirs, ours) };
        // SAFETY: the promises of `register` and `start`, and the range lies within both.
        unsafe { ptr::copy(from, to, len) };
        self.copied += len;
        if self.polls_left > 0 {
            self.polls_left -= 1;
            return None;
        }
        medium.counts.accessed += 1;
        Some(Ok(()))
    }
}
