//! Keeping a poll cheap when a worker has many endpoints: the idle ones are armed and left in one
//! epoll set. Input or a post brings one back.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use weft_api::Result;
use weft_domain::Resources;
use weft_runtime::CloseOnFork;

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

    /// Puts an armed endpoint's descriptor in the set.
    pub fn park(
        &mut self,
        resources: &mut Resources,
        (id, idleness): (EndpointId, &mut Idleness),
        descriptor: BorrowedFd<'_>,
    ) -> Result<()> {
        let set = match &mut self.set {
            Some(set) => set,
            unset => {
                let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
                resources.set_for_sleepers(set.as_fd(), true);
                unset.insert(set.into())
            }
        };
        epoll::add(
            set,
            descriptor,
            epoll::EventData::new_u64(id.to_bits()),
            epoll::EventFlags::IN,
        )?;
        resources.set_for_sleepers(descriptor, false);
        idleness.park(Instant::now());
        self.parked += 1;
        Ok(())
    }

    /// Takes it out. Returns whether the endpoint was parked.
    pub fn unpark(
        &mut self,
        resources: &mut Resources,
        idleness: &mut Idleness,
        descriptor: BorrowedFd<'_>,
    ) -> bool {
        let (true, Some(set)) = (idleness.is_parked, &self.set) else { return false };
        idleness.unpark(Instant::now());
        self.parked -= 1;
        // Fails only in a forked child.
        let _ = epoll::delete(set, descriptor);
        resources.set_for_sleepers(descriptor, true);
        true
    }

    /// Gives up the epoll set, once no endpoint is parked.
    pub fn close(&mut self, resources: &mut Resources) {
        assert!(self.is_empty());
        self.set.take().inspect(|set| resources.unwatch(set.as_fd()));
    }

    /// Whether it is time to look.
    pub fn is_due(&self) -> bool {
        self.last_look.is_none_or(|last| last.elapsed() >= LOOK_INTERVAL)
    }

    /// The parked endpoints that have input.
    pub fn ready<'a>(
        &mut self,
        events: &'a mut [MaybeUninit<epoll::Event>; 64],
    ) -> impl Iterator<Item = EndpointId> + use<'a> {
        let ready = self
            .set
            .as_ref()
            .and_then(|set| epoll::wait(set, events, Some(&Timespec::default())).ok());
        let ready = ready.map_or(&[][..], |(ready, _)| ready);
        // There may be more.
        self.last_look = (ready.len() < 64).then(Instant::now);
        ready.iter().map(|event| EndpointId::from_bits({ event.data }.u64()))
    }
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
