//! Keeping a poll cheap when a domain has many connected endpoints: the idle ones are armed and
//! left in one epoll set.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use hashbrown::HashSet;
use rustix::event::{Timespec, epoll};
use weft_api::Result;
use weft_domain::Resources;
use weft_runtime::CloseOnFork;

use super::LOG;
use crate::completion::EndpointId;

/// While some endpoint is polled, the parked ones are looked at once in this many polls.
const LOOK_INTERVAL: u8 = 8;

#[derive(Default)]
pub struct Parking {
    set: Option<CloseOnFork>,
    parked: HashSet<EndpointId>,
    polls_until_look: u8,
}

impl Parking {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.parked.is_empty()
    }

    pub fn look_next_time(&mut self) {
        self.polls_until_look = 0;
    }

    /// Takes over the watch on an armed endpoint's descriptor.
    pub fn park(
        &mut self,
        resources: &mut Resources,
        id: EndpointId,
        descriptor: BorrowedFd<'_>,
    ) -> Result<()> {
        let set = match &mut self.set {
            Some(set) => set,
            unset => {
                let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
                resources.watch(set.as_fd())?;
                unset.insert(set.into())
            }
        };
        epoll::add(set, descriptor, epoll::EventData::new_u64(id as u64), epoll::EventFlags::IN)?;
        resources.unwatch(descriptor);
        self.parked.insert(id);
        Ok(())
    }

    /// Hands the watch back. Returns whether the endpoint was parked.
    pub fn unpark(
        &mut self,
        resources: &mut Resources,
        id: EndpointId,
        descriptor: BorrowedFd<'_>,
    ) -> bool {
        let (true, Some(set)) = (self.parked.remove(&id), &self.set) else { return false };
        let deleted = epoll::delete(set, descriptor).map_err(Into::into);
        if let Err(error) = deleted.and_then(|()| resources.watch(descriptor)) {
            tracing::warn!(target: LOG, "sleepers may miss an endpoint's messages: {error}");
        }
        true
    }

    /// Counts a poll, and gives the parked endpoints that have input if it is time to look.
    pub fn ready<'a>(
        &mut self,
        others_are_polled: bool,
        events: &'a mut [MaybeUninit<epoll::Event>; 64],
    ) -> impl Iterator<Item = EndpointId> + use<'a> {
        let left = self.polls_until_look.checked_sub(1).filter(|_| others_are_polled);
        self.polls_until_look = left.unwrap_or(LOOK_INTERVAL);
        let set = self.set.as_ref().filter(|_| left.is_none());
        let ready = set.and_then(|set| epoll::wait(set, events, Some(&Timespec::default())).ok());
        ready
            .into_iter()
            .flat_map(|(ready, _)| ready)
            .map(|event| { event.data }.u64() as EndpointId)
    }
}
