//! Keeping a poll cheap when a domain has many connected endpoints: the idle ones are armed and
//! left in one epoll set.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::event::{Timespec, epoll};
use weft_api::Result;
use weft_domain::Resources;
use weft_runtime::CloseOnFork;

use crate::engine::Engine;
use crate::port::{Port, PortId};

/// Polls without input after which an endpoint is parked, if others are polled too.
const IDLE_POLLS: u32 = 256;
/// While some endpoint is polled, the parked ones are looked at once in this many polls.
const LOOK_INTERVAL: u8 = 8;

#[derive(Default)]
pub struct Parking {
    set: Option<CloseOnFork>,
    parked: usize,
    polls_until_look: u8,
}

impl Parking {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.parked == 0
    }

    pub fn look_next_time(&mut self) {
        self.polls_until_look = 0;
    }

    fn admit(&mut self, resources: &mut Resources, port: &mut Port) -> Result<()> {
        let set = match &mut self.set {
            Some(set) => set,
            unset => {
                let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
                resources.watch(set.as_fd())?;
                unset.insert(set.into())
            }
        };
        let data = epoll::EventData::new_u64(port.station.id as u64);
        epoll::add(set, port.transport.descriptor(), data, epoll::EventFlags::IN)?;
        resources.unwatch(port.transport.descriptor());
        port.station.parked = true;
        self.parked += 1;
        Ok(())
    }
}

impl Engine {
    #[inline(never)]
    pub fn poll_many(&mut self, resources: &mut Resources) {
        if !self.parking.is_empty() {
            match self.parking.polls_until_look.checked_sub(1) {
                Some(left) if !self.polled.is_empty() => self.parking.polls_until_look = left,
                _ => self.unpark_ready(resources),
            }
        }
        let mut index = 0;
        while let Some(&id) = self.polled.get(index) {
            self.poll_port(resources, id);
            if self.polled.len() > 1 && self.try_to_park(resources, id) {
                self.polled.swap_remove(index);
            } else {
                index += 1;
            }
        }
    }

    fn try_to_park(&mut self, resources: &mut Resources, id: PortId) -> bool {
        let port = &mut self.ports[id];
        port.station.idle_polls += 1;
        if port.station.idle_polls < IDLE_POLLS {
            return false;
        }
        port.station.idle_polls = 0;
        // One that cannot be parked is merely polled.
        port.station.connected
            && !port.station.has_output()
            && !port.transport.flush()
            && port.transport.arm()
            && self.parking.admit(resources, port).is_ok()
    }

    fn unpark_ready(&mut self, resources: &mut Resources) {
        self.parking.polls_until_look = LOOK_INTERVAL;
        let Some(set) = &self.parking.set else { return };
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((ready, _)) = epoll::wait(set, &mut events, Some(&Timespec::default())) else {
            return;
        };
        for event in ready {
            self.unpark(resources, { event.data }.u64() as PortId);
        }
    }

    pub fn unpark(&mut self, resources: &mut Resources, id: PortId) {
        let Port { transport, station } = &mut self.ports[id];
        let (true, Some(set)) = (station.parked, &self.parking.set) else { return };
        let deleted = epoll::delete(set, transport.descriptor()).map_err(Into::into);
        if let Err(error) = deleted.and_then(|()| resources.watch(transport.descriptor())) {
            tracing::warn!("sleepers may miss an endpoint's messages: {error}");
        }
        station.parked = false;
        self.parking.parked -= 1;
        self.polled.push(id);
    }
}
