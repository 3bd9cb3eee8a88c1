//! The payloads of long messages that peers may read.
//!
//! Each rail that is up is offered one stripe, and nothing else of the payload. So such a stripe
//! cannot move to another rail: if its own fails, so does the transfer, and the engine streams it.

use hashbrown::HashMap;
use weft_transport::{GRANT_LIMIT, Local, Ticket};

use super::grant::{Joiner, Part};
use super::region::part_of;
use super::stripe_len;
use crate::rails::mask::RailMask;
use crate::rails::rail_set::RailSet;
use crate::rails::subflows::Subflows;

/// The rails that have a stripe of each payload.
#[derive(Default)]
pub struct Offers(HashMap<Ticket, RailMask>);

impl Offers {
    /// Carries out [`weft_transport::RemoteMemory::offer`].
    ///
    /// # Safety
    /// The memory stays readable until it is revoked, or the rails are dropped.
    pub unsafe fn offer(
        &mut self,
        (rails, subflows): (&mut RailSet, &Subflows),
        (ticket, payload): (Ticket, Local<'_>),
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        let (len, mut willing) = (payload.segment.len, subflows.reach().up);
        // Whenever a rail declines or does not fit in the grant, the others share the payload anew.
        while willing.len() > 0 {
            let stripe = stripe_len(len, willing.len());
            let mut joiner = Joiner::new(grant, stripe)?;
            let (mut offered, mut is_whole) = (RailMask::default(), true);
            for (rail, offset) in willing.iter().zip((0..len).step_by(stripe)) {
                let subflow = subflows.carrier(rail, None).expect("the rail is up");
                let local = part_of(payload, rail, (offset, stripe));
                // SAFETY: the caller's promise, for a part of the payload.
                let part = Part::new(subflow.tag(), |room| unsafe {
                    rails.plane(rail).offer(subflow.place.1, ticket, local, room)
                });
                if let Some(part) = part {
                    offered = offered | RailMask::only(rail);
                    joiner.push(rail, part);
                }
                if !joiner.rails().contains(rail) {
                    (willing, is_whole) = (willing.without(rail), false);
                }
            }
            self.0.insert(ticket, offered);
            if is_whole {
                return joiner.finish();
            }
            self.revoke(rails, ticket);
        }
        None
    }

    pub fn revoke(&mut self, rails: &mut RailSet, ticket: Ticket) {
        let offered = self.0.remove(&ticket).unwrap_or_default();
        offered.iter().for_each(|rail| rails.transports[rail].revoke(ticket));
    }
}
