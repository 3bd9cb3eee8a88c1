//! Which links an endpoint polls.
//!
//! A link in the set is looked at in every poll, and its peer writes without ringing the doorbell.
//! Any other costs a poll nothing, and its peer rings. A link that is *leaving* the set has told its
//! peer to ring, and is polled a little longer for a record that was written just then.

use std::time::{Duration, Instant};

use crate::link::Link;
use crate::links::Links;

/// The most links that are polled.
const POLLED_LIMIT: usize = 32;
/// A link is polled once its peer has rung the doorbell this many times without our sleeping.
const RINGS_TO_JOIN: u8 = 4;
/// How long a link stays without traffic, and how long it takes to leave. A store shows to other
/// cores within microseconds, and before its thread loses the core.
pub const GRACE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Membership {
    #[default]
    Outside,
    Polled,
    Leaving(Instant),
}

#[derive(Clone, Copy, Default)]
struct Entry {
    membership: Membership,
    rings: u8,
    /// The count of sleeps when `rings` was last changed.
    sleeps: u32,
}

pub struct PollSet {
    /// The links that are polled or leaving.
    members: Vec<usize>,
    /// By link, for those that have rung.
    entries: Vec<Entry>,
    sleeps: u32,
    reviewed: Instant,
}

impl PollSet {
    pub fn new() -> Self {
        let members = Vec::with_capacity(POLLED_LIMIT);
        Self { members, entries: Vec::new(), sleeps: 0, reviewed: Instant::now() }
    }

    #[inline(always)]
    pub fn members(&self) -> &[usize] {
        &self.members
    }

    /// A link has ended.
    pub fn forget(&mut self, id: usize) {
        self.members.retain(|&member| member != id);
        self.entries.get_mut(id).into_iter().for_each(|entry| *entry = Entry::default());
    }

    /// Counts a ring of the doorbell, which may bring the link into the set.
    pub fn note_ring(&mut self, id: usize, link: &mut Link) {
        if id >= self.entries.len() {
            self.entries.resize(id + 1, Entry::default());
        }
        let entry = &mut self.entries[id];
        let earlier = if entry.sleeps == self.sleeps { entry.rings } else { 0 };
        (entry.rings, entry.sleeps) = (RINGS_TO_JOIN.min(earlier + 1), self.sleeps);
        if entry.rings < RINGS_TO_JOIN {
            return;
        }
        match entry.membership {
            Membership::Outside if self.members.len() < POLLED_LIMIT => self.members.push(id),
            Membership::Leaving(_) => {}
            Membership::Outside | Membership::Polled => return,
        }
        entry.membership = Membership::Polled;
        link.channel().set_polled(true);
    }

    /// Has the links that have fallen silent leave.
    pub fn review(&mut self, links: &mut Links, now: Instant) {
        if now - self.reviewed >= GRACE {
            self.reviewed = now;
            self.evict(links, now, |link| !link.take_had_input());
        }
    }

    /// Has every peer ring from now on.
    pub fn fall_asleep(&mut self, links: &mut Links) {
        self.sleeps = self.sleeps.wrapping_add(1);
        if !self.members.is_empty() {
            self.evict(links, Instant::now(), |_| true);
        }
    }

    /// Whether a member has records.
    pub fn has_input(&self, links: &mut Links) -> bool {
        self.members
            .iter()
            .any(|&id| links.get(id).is_some_and(|link| link.next_record().is_some()))
    }

    /// Has the chosen links begin to leave, and drops those whose grace is over.
    fn evict(&mut self, links: &mut Links, now: Instant, is_chosen: impl Fn(&mut Link) -> bool) {
        self.members.retain(|&id| {
            let Some(link) = links.get(id) else { return false };
            let membership = &mut self.entries[id].membership;
            match *membership {
                Membership::Polled if is_chosen(link) => {
                    link.channel().set_polled(false);
                    // The grace starts only once the peer can see the change.
                    *membership = Membership::Leaving(Instant::now());
                }
                Membership::Leaving(since)
                    if now - since >= GRACE && link.next_record().is_none() =>
                {
                    *membership = Membership::Outside;
                }
                _ => {}
            }
            *membership != Membership::Outside
        });
    }
}
