//! Direct transfers: the receiver's transport reads an announced payload from the sender's memory.

use weft_api::Result;

use crate::link::Phase;
use crate::memory::Buffer;
use crate::port::Scope;
use crate::wire::Frame;
use crate::{GRANT_LIMIT, LinkId, Ticket, Transport};

/// Offers a request's payload, and returns the grant if the transport has exposed it.
/// The caller revokes the ticket before the request completes.
pub fn expose<'a>(
    transport: &mut dyn Transport,
    link: LinkId,
    ticket: Ticket,
    (payload, peer_to_peer): (&Buffer, bool),
    grant: &'a mut [u8; GRANT_LIMIT],
) -> Option<&'a [u8]> {
    // SAFETY: the payload is valid until its request completes, and the application learns of that
    // only after the domain's lock is released, by when the revocation has been carried out.
    let len = unsafe { transport.expose(link, ticket, payload.contiguous(peer_to_peer)?, grant) }?;
    Some(&grant[..len])
}

impl Scope<'_> {
    pub fn start_direct_transfer(&mut self, transport: &mut dyn Transport, slot: u32) {
        let delivery = &mut self.station.deliveries[slot as usize];
        let grant = std::mem::take(&mut delivery.rendezvous.grant);
        let link = delivery.origin.link;
        let started = self.station.links[link].phase != Phase::Abandoned
            && delivery.buffer.contiguous(self.station.peer_to_peer).is_some_and(|into| {
                // SAFETY: the delivery ends only with `Sink::fetched`, with its link's closing,
                // which comes later, or after the transport is dropped.
                unsafe { transport.fetch(link, Ticket(slot), &grant, into) }
            });
        self.common.pool.give(grant);
        if started {
            self.station.just_fetched = true;
        } else {
            self.ask_to_stream(slot);
        }
    }

    /// Writes out for the application. A transfer that this starts may have ended at once, and the
    /// application may give up its core before it calls again.
    #[inline(never)]
    pub fn write_out_and_collect(&mut self, transport: &mut dyn Transport) {
        self.write_out(transport);
        if std::mem::take(&mut self.station.just_fetched) {
            transport.progress(self);
            self.write_out(transport);
            self.station.just_fetched = false;
            if !self.station.deliveries.is_empty() {
                self.resources.output_held();
            }
        }
    }

    pub fn direct_transfer_ended(&mut self, id: LinkId, slot: u32, outcome: Result<()>) {
        if let Err(error) = outcome {
            tracing::debug!("streaming a payload that could not be fetched: {error}");
            return self.ask_to_stream(slot);
        }
        let delivery = self.take_delivery(slot);
        self.reply(id, Frame::Done { send: delivery.rendezvous.send, error: None });
        self.finish_delivery(delivery, Ok(()));
    }
}
