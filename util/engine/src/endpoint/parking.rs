//! Keeping a poll cheap when a worker has many endpoints: the idle ones are armed and left in one
//! epoll set. Input or a post brings one back.
//!
//! Connected endpoints are in a set that they share all the time, and have no descriptor of their own.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use weft_api::Result;
use weft_domain::Resources;
use weft_runtime::CloseOnFork;
use weft_transport::{SharedSets, Transport};

use super::descriptors;
use crate::completion::EndpointId;

/// Polls without input after which an endpoint is parked: at first, and at most.
const PATIENCE: [u32; 2] = [256, 1 << 18];
/// One that comes back sooner than this was not worth parking.
const WORTHWHILE: Duration = Duration::from_millis(2);
/// The least time between two looks at the parked ones, each of which is a system call.
const LOOK_INTERVAL: Duration = Duration::from_micros(3);

/// How long one endpoint has had no input, and how long it may before it is parked.
pub struct Idleness {
    polls: u32,
    patience: u32,
    is_parked: bool,
    parked_at: Option<Instant>,
}

impl Default for Idleness {
    fn default() -> Self {
        Self { polls: 0, patience: PATIENCE[0], is_parked: false, parked_at: None }
    }
}

impl Idleness {
    #[inline(always)]
    pub fn is_parked(&self) -> bool {
        self.is_parked
    }

    #[inline(always)]
    pub fn note_input(&mut self) {
        self.polls = 0;
    }

    /// Counts a poll. Says whether it is time to try parking, and then starts anew.
    pub fn count_poll(&mut self) -> bool {
        self.polls = if self.polls < self.patience { self.polls + 1 } else { 0 };
        self.polls == 0
    }

    fn park(&mut self, now: Instant) {
        (self.is_parked, self.parked_at) = (true, Some(now));
    }

    fn unpark(&mut self, now: Instant) {
        let was_worthwhile = self.parked_at.is_none_or(|at| now - at >= WORTHWHILE);
        let patience = if was_worthwhile { self.patience / 2 } else { self.patience * 4 };
        *self = Self { patience: patience.clamp(PATIENCE[0], PATIENCE[1]), ..Self::default() };
    }
}

#[derive(Default)]
pub struct Parking {
    set: Option<CloseOnFork>,
    /// One pair, and those of the workers that were absorbed.
    shared: Vec<SharedSets>,
    parked: usize,
    last_look: Option<Instant>,
}

impl Parking {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.parked == 0
    }

    pub fn look_next_time(&mut self) {
        self.last_look = None;
    }

    /// The sets for a connected endpoint to share.
    pub fn shared_sets(&mut self, resources: &mut Resources) -> Result<&SharedSets> {
        if self.shared.is_empty() {
            let (progress, upkeep) = (Arc::new(new_set()?), Arc::new(new_set()?));
            resources.watch_both(progress.as_fd(), Some(upkeep.as_fd()))?;
            self.shared.push(SharedSets { progress, upkeep });
        }
        Ok(&self.shared[0])
    }

    /// Parks an armed endpoint. Its transport is not given if it shares sets.
    pub fn park(
        &mut self,
        resources: &mut Resources,
        (id, idleness): (EndpointId, &mut Idleness),
        transport: Option<&dyn Transport>,
    ) -> Result<()> {
        if let Some(transport) = transport {
            let set = match &mut self.set {
                Some(set) => set,
                unset => {
                    let set = new_set()?;
                    resources.set_for_sleepers(set.as_fd(), true);
                    unset.insert(set)
                }
            };
            let (token, flags) = (epoll::EventData::new_u64(id.to_bits()), epoll::EventFlags::IN);
            let mut add =
                |it: &dyn Transport| Ok(epoll::add(&*set, it.descriptor(), token, flags)?);
            descriptors::try_each(transport, &mut add).inspect_err(|_| {
                descriptors::each(transport, |it| _ = epoll::delete(&*set, it.descriptor()));
            })?;
            descriptors::each(transport, |it| resources.set_for_sleepers(it.descriptor(), false));
        }
        idleness.park(Instant::now());
        self.parked += 1;
        Ok(())
    }

    /// Takes it out. Returns whether the endpoint was parked.
    pub fn unpark(
        &mut self,
        resources: &mut Resources,
        idleness: &mut Idleness,
        transport: Option<&dyn Transport>,
    ) -> bool {
        if !idleness.is_parked {
            return false;
        }
        idleness.unpark(Instant::now());
        self.parked -= 1;
        match self.set.as_ref().zip(transport) {
            Some((set, transport)) => descriptors::each(transport, |it| {
                // Fails only in a forked child.
                let _ = epoll::delete(set, it.descriptor());
                resources.set_for_sleepers(it.descriptor(), true);
            }),
            None => resources.wake_sleepers(),
        }
        true
    }

    /// Takes over from a worker in which no endpoint is parked.
    pub fn absorb(&mut self, other: Self, resources: &mut Resources) {
        assert!(other.is_empty());
        other.set.inspect(|set| resources.unwatch(set.as_fd()));
        self.shared.extend(other.shared);
    }

    /// Whether it is time to look.
    pub fn is_due(&self) -> bool {
        self.last_look.is_none_or(|last| last.elapsed() >= LOOK_INTERVAL)
    }

    /// Calls `each` for the parked endpoints that have input, and perhaps for some that are polled.
    pub fn look(&mut self, mut each: impl FnMut(&mut Self, EndpointId)) {
        let (mut events, mut is_all) = ([MaybeUninit::uninit(); 64], true);
        for place in 0..=self.shared.len() {
            let set = match self.shared.get(place) {
                Some(sets) => sets.progress.as_fd(),
                None if let Some(set) = &self.set => set.as_fd(),
                None => break,
            };
            let ready = epoll::wait(set, &mut events, Some(&Timespec::default()));
            let ready = ready.map_or(&[][..], |(ready, _)| ready);
            is_all &= ready.len() < 64;
            ready.iter().for_each(|it| each(self, EndpointId::from_bits({ it.data }.u64())));
        }
        self.last_look = is_all.then(Instant::now);
    }
}

fn new_set() -> Result<CloseOnFork> {
    Ok(epoll::create(epoll::CreateFlags::CLOEXEC)?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_that_keeps_coming_back_is_parked_ever_later() {
        let (mut idleness, now) = (Idleness::default(), Instant::now());
        let mut cycle = |stay| {
            let polls = (0..).find(|_| idleness.count_poll()).unwrap();
            idleness.park(now);
            idleness.unpark(now + stay);
            polls
        };
        let polls = [0, 0, 0, 0, 0, 0, 5, 5, 5].map(|stay| cycle(Duration::from_millis(stay)) >> 8);
        assert_eq!(polls, [1, 4, 16, 64, 256, 1024, 1024, 512, 256]);
    }
}
