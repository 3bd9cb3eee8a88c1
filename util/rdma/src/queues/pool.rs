//! The device's completion queues. Each is four times the last, so a poll visits very few.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use weft_api::Result;
use weft_ibverbs::sys::ibv_wc;
use weft_ibverbs::{CompletionChannel, CompletionQueue, Context};

const FIRST_SIZE: usize = 4095;

struct Member {
    queue: Arc<CompletionQueue>,
    size: usize,
    reserved: usize,
    armed: bool,
}

/// Room for a work queue's completions.
pub(super) struct Reservation {
    member: usize,
    entries: usize,
}

pub(super) struct Pool {
    channel: Arc<CompletionChannel>,
    members: Vec<Member>,
    largest: usize,
}

impl Reservation {
    pub fn entries(&self) -> usize {
        self.entries
    }
}

impl Pool {
    pub fn new(context: &Arc<Context>, largest: usize) -> Result<Self> {
        Ok(Self { channel: CompletionChannel::new(context)?, members: Vec::new(), largest })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    pub fn reserve(&mut self, entries: usize) -> Result<Reservation> {
        let roomy = self.members.iter().position(|member| member.size - member.reserved >= entries);
        let member = roomy.unwrap_or(self.members.len());
        if roomy.is_none() {
            // Drivers add one entry and round up to a power of two.
            let size = self.members.last().map_or(FIRST_SIZE, |last| last.size * 4 + 3);
            let size = size.min(self.largest).max(entries);
            let queue =
                CompletionQueue::new(self.channel.context(), size, Some((&self.channel, member)))?;
            // A thread may be asleep already.
            let armed = queue.arm().is_ok();
            self.members.push(Member { queue, size, reserved: 0, armed });
        }
        self.members[member].reserved += entries;
        Ok(Reservation { member, entries })
    }

    pub fn release(&mut self, reservation: &Reservation) {
        self.members[reservation.member].reserved -= reservation.entries;
    }

    pub fn queue(&self, reservation: &Reservation) -> Arc<CompletionQueue> {
        self.members[reservation.member].queue.clone()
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

    /// Has the next completion make the descriptor readable, and says whether it will.
    pub fn arm(&mut self) -> bool {
        while let Some(member) = self.channel.next_announced() {
            self.members[member].armed = false;
        }
        self.members.iter_mut().all(|member| {
            member.armed = member.armed || member.queue.arm().is_ok();
            member.armed
        })
    }
}
