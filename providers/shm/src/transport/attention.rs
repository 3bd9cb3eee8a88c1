//! Which links an endpoint polls.
//!
//! A *hot* link is looked at in every poll, and its peer writes without ringing. A *cold* one costs
//! a poll nothing, and its peer rings the doorbell. In between a link *cools*: its peer has been
//! told to ring, but a record that was written just then is still watched for.

use std::time::{Duration, Instant};

use slab::Slab;

use super::{Link, Slot, open};

/// The most links that are polled.
const POLLED_LIMIT: usize = 32;
/// The rings, with no sleep between them, that make a link hot.
const RINGS_TO_WARM: u8 = 4;
/// How long a link stays hot without traffic, and how long it cools. A store shows to other cores
/// within microseconds, and before its thread loses the core.
pub const GRACE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Cold,
    Hot,
    Cooling(Instant),
}

/// One link's standing.
#[derive(Default)]
pub struct Heat {
    state: State,
    heard: bool,
    rings: u8,
    /// The count of sleeps when `rings` was last changed.
    sleeps: u32,
}

impl Heat {
    #[inline(always)]
    pub fn note_traffic(&mut self) {
        self.heard = true;
    }
}

pub struct Attention {
    /// The links that are hot or cooling.
    polled: Vec<usize>,
    sleeps: u32,
    reviewed: Instant,
}

impl Attention {
    pub fn new() -> Self {
        Self { polled: Vec::with_capacity(POLLED_LIMIT), sleeps: 0, reviewed: Instant::now() }
    }

    #[inline(always)]
    pub fn polled(&self, place: usize) -> Option<usize> {
        self.polled.get(place).copied()
    }

    pub fn all_polled(&self) -> &[usize] {
        &self.polled
    }

    pub fn forget(&mut self, id: usize) {
        self.polled.retain(|&polled| polled != id);
    }

    /// Counts a ring of the doorbell, which may make the link hot.
    pub(super) fn note_ring(&mut self, id: usize, link: &mut Link) {
        let heat = &mut link.heat;
        let earlier = if heat.sleeps == self.sleeps { heat.rings } else { 0 };
        (heat.rings, heat.sleeps) = (RINGS_TO_WARM.min(earlier + 1), self.sleeps);
        if heat.rings < RINGS_TO_WARM {
            return;
        }
        match heat.state {
            State::Cold if self.polled.len() < POLLED_LIMIT => self.polled.push(id),
            State::Cooling(_) => {}
            State::Cold | State::Hot => return,
        }
        heat.state = State::Hot;
        link.channel.incoming.set_polled(true);
    }

    /// Cools the links that have fallen silent.
    pub(super) fn review(&mut self, links: &mut Slab<Slot>, now: Instant) {
        if now - self.reviewed >= GRACE {
            self.reviewed = now;
            self.cool(links, now, |heat| !std::mem::take(&mut heat.heard));
        }
    }

    /// Has every peer ring from now on.
    pub(super) fn fall_asleep(&mut self, links: &mut Slab<Slot>) {
        self.sleeps = self.sleeps.wrapping_add(1);
        if !self.polled.is_empty() {
            self.cool(links, Instant::now(), |_| true);
        }
    }

    fn cool(&mut self, links: &mut Slab<Slot>, now: Instant, chosen: impl Fn(&mut Heat) -> bool) {
        self.polled.retain(|&id| {
            let Some(Link { heat, channel, .. }) = open(links, id) else { return false };
            let state = heat.state;
            match state {
                State::Hot if chosen(heat) => {
                    channel.incoming.set_polled(false);
                    // The grace starts only once the peer can see the change.
                    heat.state = State::Cooling(Instant::now());
                }
                State::Cooling(since) if now - since >= GRACE && channel.incoming.is_empty() => {
                    heat.state = State::Cold;
                }
                _ => {}
            }
            heat.state != State::Cold
        });
    }
}
