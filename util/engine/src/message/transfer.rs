//! Direct transfers: the receiver's transport reads a long payload from the sender's memory.
//!
//! While a transport can reach a buffer, one entry here stands for that, under a ticket with a
//! generation. A transport may be safe code from outside Weft, so a ticket that it gives back is
//! only ever looked up. The transport cannot be called while it is calling the engine, so fetches
//! and revocations are noted, and made by [`Transfers::call_transport`].

use std::collections::VecDeque;

use slab::Slab;
use weft_transport::{GRANT_LIMIT, LinkId, Remote, Start, Ticket, Transport};

use super::delivery::LongReceive;
use crate::link::{Links, Serial};
use crate::memory::{Buffer, Pool, Registrations};

/// The bits of a ticket that are its slot. Past that many transfers, payloads are streamed.
const SLOT_BITS: u32 = 20;

#[derive(Default)]
pub struct Transfers {
    slots: Slab<(Ticket, Transfer)>,
    generation: u32,
    /// The transfers that need a call to the transport.
    due: VecDeque<Ticket>,
    /// Whether the transport may reach device memory by itself.
    peer_to_peer: bool,
    fetching: usize,
    /// Whether a fetch has started since the last look at that.
    just_started: bool,
}

enum Transfer {
    /// The peer may read the payload of one of our sends.
    Exposed,
    /// That send is over, and the transport has yet to be told.
    Revoking,
    /// A receive, and the grant with which to fetch its payload.
    Starting(LongReceive, Vec<u8>),
    /// The transport may write to this receive's buffer.
    Fetching(LongReceive),
}

impl Transfers {
    pub fn peer_to_peer(&self) -> bool {
        self.peer_to_peer
    }

    pub fn allow_peer_to_peer(&mut self, allowed: bool) {
        self.peer_to_peer = allowed;
    }

    #[inline(always)]
    pub fn needs_call(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn is_fetching(&self) -> bool {
        self.fetching > 0
    }

    pub(super) fn receives(&self) -> impl Iterator<Item = &LongReceive> {
        self.slots.iter().filter_map(|(_, (_, transfer))| match transfer {
            Transfer::Starting(receive, _) | Transfer::Fetching(receive) => Some(receive),
            Transfer::Exposed | Transfer::Revoking => None,
        })
    }

    /// Whether a fetch has started since this was last asked.
    pub fn take_just_started(&mut self) -> bool {
        std::mem::take(&mut self.just_started)
    }

    fn next_ticket(&mut self) -> Option<Ticket> {
        let slot =
            u32::try_from(self.slots.vacant_key()).ok().filter(|slot| slot >> SLOT_BITS == 0)?;
        self.generation = self.generation.wrapping_add(1);
        Some(Ticket(self.generation << SLOT_BITS | slot))
    }

    fn get_mut(&mut self, ticket: Ticket) -> Option<&mut Transfer> {
        let (own, transfer) = self.slots.get_mut(slot_of(ticket))?;
        (*own == ticket).then_some(transfer)
    }

    /// Offers the payload of a send. If the transport exposes it, returns the ticket, which the
    /// caller [revokes](Self::revoke) no later than it completes the send, and the grant.
    pub(super) fn expose<'a>(
        &mut self,
        (transport, link): (&mut dyn Transport, LinkId),
        (payload, registrations): (&Buffer, &mut Registrations),
        room: &'a mut [u8; GRANT_LIMIT],
    ) -> Option<(Ticket, &'a [u8])> {
        let (ticket, memory) = (self.next_ticket()?, payload.contiguous(self.peer_to_peer)?);
        // SAFETY: the payload is valid until its send completes. The application learns of that
        // only after the worker's lock is released, by when the revocation has been made.
        let len = unsafe {
            match transport.remote_memory() {
                Some(plane) => {
                    plane.offer(link, ticket, registrations.local(payload, memory), room)
                }
                None => transport.expose(link, ticket, memory, room),
            }
        }?;
        if !(1..=GRANT_LIMIT).contains(&len) {
            transport.revoke(ticket);
            return None;
        }
        self.slots.insert((ticket, Transfer::Exposed));
        Some((ticket, &room[..len]))
    }

    pub(super) fn revoke(&mut self, ticket: Ticket) {
        let transfer =
            self.get_mut(ticket).filter(|transfer| matches!(transfer, Transfer::Exposed));
        *transfer.expect("a payload is revoked once") = Transfer::Revoking;
        self.due.push_back(ticket);
    }

    /// Sets out to fetch a receive's payload. Gives the receive back if it must be streamed.
    pub(super) fn fetch(&mut self, receive: LongReceive, grant: Vec<u8>) -> Option<LongReceive> {
        let Some(ticket) = self.next_ticket() else { return Some(receive) };
        self.slots.insert((ticket, Transfer::Starting(receive, grant)));
        self.due.push_back(ticket);
        None
    }

    /// Makes the calls that are due. `refused` gets each receive that must be streamed instead.
    pub(super) fn call_transport(
        &mut self,
        transport: &mut dyn Transport,
        links: &mut Links,
        (registrations, pool): (&mut Registrations, &mut Pool),
        mut refused: impl FnMut(&mut Links, LongReceive),
    ) {
        // Each entry is brought up to date before its call, in case the transport panics.
        while let Some(ticket) = self.due.pop_front() {
            let slot = slot_of(ticket);
            let Transfer::Starting(receive, grant) =
                std::mem::replace(&mut self.slots[slot].1, Transfer::Revoking)
            else {
                self.slots.remove(slot);
                transport.revoke(ticket);
                continue;
            };
            let link = receive.delivery.origin.live_link(links).filter(|&id| links[id].is_usable());
            let buffer = &receive.delivery.buffer;
            let into =
                buffer.contiguous(self.peer_to_peer).map(|it| registrations.local(buffer, it));
            (self.slots[slot].1, self.fetching) = (Transfer::Fetching(receive), self.fetching + 1);
            // SAFETY: the receive stays here, and so cannot complete, until the transport says that
            // the fetch has ended, or has been dropped.
            let started = link.zip(into).is_some_and(|(link, local)| unsafe {
                let Some(plane) = transport.remote_memory() else {
                    return transport.fetch(link, ticket, &grant, (local.segment, local.placement));
                };
                let remote = Remote::Payload(&grant);
                let read = weft_transport::Transfer { writes: false, local, remote, more: false };
                plane.start(link, ticket, read) == Start::UnderWay
            });
            pool.give(grant);
            self.just_started |= started;
            if !started {
                self.fetching -= 1;
                refused(
                    links,
                    self.slots.remove(slot).1.into_receive().expect("it was just put there"),
                );
            }
        }
    }

    /// The receive of a fetch that the transport says has ended, if it has one under way there.
    pub(super) fn end_fetch(&mut self, link: LinkId, ticket: Ticket) -> Option<LongReceive> {
        let Transfer::Fetching(receive) = self.get_mut(ticket)? else { return None };
        if receive.delivery.origin.link != link {
            return None;
        }
        self.fetching -= 1;
        self.slots.remove(slot_of(ticket)).1.into_receive()
    }

    /// Takes out the receives of a closed link that the transport has not been given.
    pub(super) fn take_unstarted(&mut self, link: Serial) -> Vec<LongReceive> {
        let mut taken = Vec::new();
        for ticket in std::mem::take(&mut self.due) {
            match self.get_mut(ticket) {
                Some(Transfer::Starting(receive, _)) if receive.delivery.origin.serial == link => {
                    taken.extend(self.slots.remove(slot_of(ticket)).1.into_receive())
                }
                _ => self.due.push_back(ticket),
            }
        }
        taken
    }

    /// [Disowns](super::Delivery::disown) the application's receives. Returns the links whose transport
    /// is still filling some of them.
    pub(super) fn disown_receives(&mut self) -> Vec<LinkId> {
        let mut filling = Vec::new();
        for (_, (_, transfer)) in &mut self.slots {
            let is_fetching = matches!(transfer, Transfer::Fetching(_));
            if let Transfer::Starting(receive, _) | Transfer::Fetching(receive) = transfer
                && receive.delivery.disown()
                && is_fetching
            {
                filling.push(receive.delivery.origin.link);
            }
        }
        filling
    }

    /// Takes out all receives. The transport has been dropped.
    pub(super) fn take_all(&mut self) -> impl Iterator<Item = LongReceive> {
        (self.fetching, self.due) = (0, VecDeque::new());
        self.slots.drain().filter_map(|(_, transfer)| transfer.into_receive())
    }
}

fn slot_of(ticket: Ticket) -> usize {
    (ticket.0 % (1 << SLOT_BITS)) as usize
}

impl Transfer {
    fn into_receive(self) -> Option<LongReceive> {
        match self {
            Self::Starting(receive, _) | Self::Fetching(receive) => Some(receive),
            Self::Exposed | Self::Revoking => None,
        }
    }
}
