//! An application's region in a world.

use weft_api::{Access, Segment};
use weft_transport::{GRANT_LIMIT, Lease, RegionSegment, Registered};

use super::accesses::key_of;
use super::{Plane, State, World};

pub struct Region {
    world: World,
    number: u32,
    memory: Segment,
}

impl Region {
    /// # Safety
    /// As for `Network::register`.
    pub unsafe fn register(world: &World, region: RegionSegment, access: Access) -> Option<Self> {
        let memory = region.segment;
        let number = world.with(|State { links, .. }| {
            let is_possible =
                links.medium.conditions.plane != Plane::Absent && region.placement.is_host();
            links.medium.counts.registered += usize::from(is_possible);
            // SAFETY: the caller's promise, which lasts until `drop`.
            is_possible.then(|| unsafe { links.accesses.register(memory, access) })
        })?;
        Some(Self { world: world.clone(), number, memory })
    }

    pub fn covers(&self, part: Segment) -> bool {
        let offset = part.base.addr().checked_sub(self.memory.base.addr());
        offset.is_some_and(|offset| offset + part.len <= self.memory.len)
    }
}

impl Registered for Region {
    fn serves_local_transfers(&self) -> bool {
        true
    }

    fn key(&self) -> Option<u64> {
        Some(key_of(self.number))
    }

    fn grant(&self, room: &mut [u8; GRANT_LIMIT], lease: &Lease) -> Option<usize> {
        self.world.1.lock().unwrap().push(lease.watch());
        let grant = self.number.to_le_bytes();
        room[..grant.len()].copy_from_slice(&grant);
        Some(grant.len())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.world.with(|state| state.links.accesses.deregister(self.number));
    }
}
