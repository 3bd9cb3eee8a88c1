//! A worker's completion queues on the device. Each is four times the last, so a poll visits very
//! few. A queue lasts while some work queue has room on it, and a bell while it has a queue.

use std::mem::MaybeUninit;
use std::sync::Arc;

use weft_api::Result;
use weft_domain::{Id, Resources};
use weft_ibverbs::CompletionQueue;
use weft_ibverbs::sys::ibv_wc;

use super::OpenDevice;
use super::bell::Bell;

const FIRST_SIZE: usize = 1023;

struct Member {
    queue: Arc<CompletionQueue>,
    bell: Bell,
    /// What its announcements carry.
    id: Id,
    size: usize,
    reserved: usize,
    armed: bool,
}

/// Room for a work queue's completions.
pub(super) struct Reservation {
    member: Id,
    entries: usize,
}

#[derive(Default)]
pub(super) struct Pool {
    members: Vec<Member>,
    /// More than one only after a join, since a queue cannot change its own.
    bells: Vec<Bell>,
}

impl Reservation {
    pub fn entries(&self) -> usize {
        self.entries
    }
}

impl Pool {
    pub fn absorb(&mut self, other: Self) {
        self.members.extend(other.members);
        self.bells.extend(other.bells);
    }

    pub fn reserve(
        &mut self,
        device: &OpenDevice,
        resources: &mut Resources,
        entries: usize,
    ) -> Result<Reservation> {
        let roomy = self.members.iter().position(|member| member.size - member.reserved >= entries);
        let index = roomy.map_or_else(|| self.add(device, resources, entries), Ok)?;
        self.members[index].reserved += entries;
        Ok(Reservation { member: self.members[index].id, entries })
    }

    fn add(
        &mut self,
        device: &OpenDevice,
        resources: &mut Resources,
        entries: usize,
    ) -> Result<usize> {
        // Drivers add one entry and round up to a power of two.
        let largest = self.members.iter().map(|member| member.size).max();
        let size = largest.map_or(FIRST_SIZE, |largest| largest * 4 + 3);
        let size = size.max((entries + 1).next_power_of_two() - 1);
        let size = size.min(device.largest_queue).max(entries);
        let (context, id) = (device.domain.context(), resources.new_id());
        let (queue, bell) = Bell::open_queue(self.bells.first(), context, size, id)?;
        if self.bells.is_empty() {
            resources.watch(bell.descriptor())?;
            self.bells.push(bell.clone());
        }
        // A thread may be asleep already.
        let armed = bell.arm(&queue);
        self.members.push(Member { queue, bell, id, size, reserved: 0, armed });
        Ok(self.members.len() - 1)
    }

    fn index_of(&self, reservation: &Reservation) -> usize {
        let index = self.members.iter().position(|member| member.id == reservation.member);
        index.expect("a queue outlasts its reservations")
    }

    pub fn release(&mut self, resources: &mut Resources, reservation: &Reservation) {
        let index = self.index_of(reservation);
        self.members[index].reserved -= reservation.entries;
        if self.members[index].reserved == 0 {
            let bell = self.members.remove(index).bell;
            if !self.members.iter().any(|member| member.bell.is(&bell)) {
                resources.unwatch(bell.descriptor());
                self.bells.retain(|other| !other.is(&bell));
            }
        }
    }

    pub fn queue(&self, reservation: &Reservation) -> Arc<CompletionQueue> {
        self.members[self.index_of(reservation)].queue.clone()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub fn poll<'a>(
        &self,
        member: usize,
        room: &'a mut [MaybeUninit<ibv_wc>],
    ) -> Option<&'a [ibv_wc]> {
        self.members[member].queue.poll(room)
    }

    /// Has the next completion ring a bell, and says whether it will.
    pub fn arm(&mut self) -> bool {
        for bell in &self.bells {
            bell.take_rings(|rung| {
                let own = self.members.iter_mut().filter(|member| member.bell.is(bell));
                own.for_each(|member| member.armed &= rung.is_some_and(|id| id != member.id));
            });
        }
        self.members.iter_mut().all(|member| {
            member.armed = member.armed || member.bell.arm(&member.queue);
            member.armed
        })
    }
}
