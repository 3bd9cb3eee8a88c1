//! A worker's endpoints. Where there are more than a few, an epoll set says which have input, so
//! that a poll costs the same however many are idle.

use std::mem::{MaybeUninit, take};
use std::time::Instant;

use rustix::event::{Timespec, epoll};
use weft_api::{Addressing, Result};
use weft_domain::{AddressChange, Cursor, Endpoints, Id, IdMap, Resources, TableId, Upkeep};
use weft_inspect::{Record, record};
use weft_runtime::CloseOnFork;

use crate::state::EndpointState;

/// Up to so many endpoints are each polled. A socket in a set costs every sender a wake-up.
const FEW: usize = 2;

#[derive(Default)]
pub struct UdpEndpoints {
    pub all: IdMap<EndpointState>,
    set: Option<CloseOnFork>,
    /// The endpoints with sockets that may not be in the set.
    unlisted: Vec<Id>,
    /// Those that hold output.
    holding: Vec<Id>,
}

impl UdpEndpoints {
    /// An endpoint has got a socket to receive on.
    pub fn note_socket(&mut self, id: Id) {
        self.unlisted.retain(|&known| known != id && self.all.get(known).is_some());
        self.unlisted.push(id);
    }

    /// An endpoint has been sent from.
    #[inline]
    pub fn note_send(&mut self, id: Id) {
        if self.all[id].holds_output() && !self.holding.contains(&id) {
            self.holding.push(id);
        }
    }

    fn list(&mut self) -> Result<&CloseOnFork> {
        let set = match &mut self.set {
            Some(set) => set,
            unset => unset.insert(epoll::create(epoll::CreateFlags::CLOEXEC)?.into()),
        };
        while let Some(&id) = self.unlisted.last() {
            for socket in self.all.get(id).into_iter().flat_map(EndpointState::sockets) {
                let data = epoll::EventData::new_u64(id.to_bits());
                match epoll::add(&*set, socket, data, epoll::EventFlags::IN) {
                    Ok(()) | Err(rustix::io::Errno::EXIST) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            self.unlisted.pop();
        }
        Ok(set)
    }

    #[inline(never)]
    fn poll_ready(&mut self, resources: &mut Resources) -> Result<()> {
        let mut events = [MaybeUninit::uninit(); 64];
        let (ready, _) = epoll::wait(self.list()?, &mut events, Some(&Timespec::default()))?;
        for id in ready.iter().map(|event| Id::from_bits({ event.data }.u64())) {
            self.all.get_mut(id).into_iter().for_each(|endpoint| endpoint.progress(resources));
        }
        Ok(())
    }

    fn flush(&mut self, resources: &mut Resources) {
        self.holding.retain(|&id| {
            self.all.get_mut(id).is_some_and(|endpoint| {
                endpoint.flush(resources);
                endpoint.holds_output()
            })
        });
    }
}

impl Endpoints for UdpEndpoints {
    fn absorb(&mut self, mut other: Self, _: &mut Resources) {
        self.unlisted.extend(other.all.iter().filter(|(_, it)| it.enabled).map(|(id, _)| id));
        self.holding.extend(take(&mut other.holding));
        self.all.absorb(other.all);
    }

    fn progress(&mut self, resources: &mut Resources) {
        self.flush(resources);
        // Without a descriptor or memory for the set, polling each still works.
        if self.all.len() <= FEW || self.poll_ready(resources).is_err() {
            self.all.iter_mut().for_each(|(_, endpoint)| endpoint.progress(resources));
        }
    }

    fn upkeep(&mut self, resources: &mut Resources, _now: Instant) -> Upkeep {
        self.flush(resources);
        Upkeep { blocked: !self.drained(), ..Upkeep::default() }
    }

    fn arm(&mut self, resources: &mut Resources) -> bool {
        for (_, endpoint) in self.all.iter_mut().filter(|(_, endpoint)| endpoint.posted.is_empty())
        {
            // Only watching can fail.
            let _ = endpoint.set_watched(resources, false);
        }
        // A full socket drains at the wire's speed, too soon to be worth a sleep.
        self.drained()
    }

    fn drained(&self) -> bool {
        !self.holding.iter().filter_map(|&id| self.all.get(id)).any(EndpointState::holds_output)
    }

    fn address_changed(&mut self, _: &mut Resources, table: TableId, change: AddressChange) {
        let AddressChange::Removed(number) = change else { return };
        for (_, endpoint) in self.all.iter_mut().filter(|(_, it)| it.table == Some(table)) {
            endpoint.forget_destination(number);
        }
    }

    fn ids(&self) -> Vec<Id> {
        self.all.iter().map(|(id, _)| id).collect()
    }

    fn describe(
        &self,
        (_, addressing): (&Resources, &dyn Addressing),
        (id, _): (Id, Cursor),
        records: &mut Vec<Record>,
    ) -> Option<Cursor> {
        let endpoint = self.all.get(id).filter(|endpoint| endpoint.enabled)?;
        records.push(Record::Endpoint(record::Endpoint {
            address: addressing.display(&weft_api::Address::from(endpoint.bound)),
            posted: endpoint.posted.len(),
            ..record::Endpoint::default()
        }));
        None
    }
}
