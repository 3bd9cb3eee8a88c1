//! What the transport reports, and the shortest way for each form in which bytes arrive.

use weft_api::{Errno, Error, Result};

use crate::inbound::{Payload, Place};
use crate::link::Phase;
use crate::port::Scope;
use crate::wire::{Header, Words};
use crate::{Cell, LinkId, Sink, Ticket};

/// How many cells are joined at a time.
const JOINED: usize = 16;

impl Sink for Scope<'_> {
    fn opened(&mut self, link: LinkId, peer: &[u8], data: &[u8]) {
        self.link_opened(link, peer, data);
    }

    #[inline(always)]
    fn receive(&mut self, id: LinkId, bytes: &[u8]) {
        self.station.idle_polls = 0;
        if !self.deliver_tagged(id, bytes, None) {
            self.receive_otherwise(id, bytes);
        }
    }

    fn receive_split(&mut self, id: LinkId, head: &[u8], body: &[u8]) {
        (self.station.idle_polls, self.station.pause.streamed) = (0, true);
        if !self.deliver_tagged(id, head, Some(body)) {
            self.receive_apart(id, head, body);
        }
    }

    fn receive_cells(&mut self, id: LinkId, cells: &[Cell]) {
        self.station.idle_polls = 0;
        let delivered = self.deliver_cells(id, cells);
        if delivered < cells.len() {
            self.receive_joined(id, &cells[delivered..]);
        }
    }

    fn prefers_pause(&mut self) -> bool {
        self.has_reason_to_pause()
    }

    fn landing(&mut self, id: LinkId) -> Option<&mut [u8]> {
        let link = self.station.links.get_mut(id).filter(|link| link.phase != Phase::Abandoned)?;
        let (Payload { len, arrived, place, .. }, inflow) =
            (link.payload.as_mut()?, &mut link.inflow);
        let run = match place {
            Place::Receive(delivery) => inflow.landing(&mut delivery.buffer, *arrived),
            Place::Region(_, span, lent) => {
                *lent = self.common.regions.window(span, *arrived)?;
                inflow.landing(lent, 0)
            }
            Place::Lead(buffer) | Place::Result(buffer, _) => inflow.landing(buffer, *arrived),
            Place::Unmatched(..) | Place::Operands(..) | Place::Nowhere(_) => None,
        }?;
        let wanted = run.len().min(*len - *arrived);
        Some(&mut run[..wanted])
    }

    fn landed(&mut self, id: LinkId, len: usize) {
        (self.station.idle_polls, self.station.pause.streamed) = (0, true);
        self.station.links[id].inflow.landed(len);
        if let Err(violation) = self.advance_payload(id, len) {
            self.link_violated(id, violation);
        }
    }

    fn fetched(&mut self, link: LinkId, ticket: Ticket, outcome: Result<()>) {
        self.direct_transfer_ended(link, ticket.0, outcome);
    }

    fn closed(&mut self, link: LinkId, cause: Error) {
        self.link_closed(link, cause, &[]);
    }

    fn rejected(&mut self, link: LinkId, data: &[u8]) {
        self.link_closed(
            link,
            Errno::ECONNREFUSED.because("the listener rejected the request"),
            data,
        );
    }
}

impl Scope<'_> {
    /// Not rare, but saying so gives the registers to the shortest way.
    #[cold]
    #[inline(never)]
    fn receive_otherwise(&mut self, id: LinkId, bytes: &[u8]) {
        self.receive_frames(id, bytes);
    }

    #[inline(never)]
    fn receive_apart(&mut self, id: LinkId, head: &[u8], mut body: &[u8]) {
        match Header::read(head) {
            Some(header)
                if header.head_size() == Ok(head.len())
                    && self.station.links.get(id).is_some_and(|link| link.is_between_frames()) =>
            {
                let words = Words(&head[Header::SIZE..]);
                if let Err(violation) = self.dispatch(id, header, words, &mut body) {
                    return self.link_violated(id, violation);
                }
            }
            _ => self.receive_frames(id, head),
        }
        if !body.is_empty() {
            self.receive_frames(id, body);
        }
    }

    /// Frames cost less as one run of bytes than one by one.
    #[inline(never)]
    fn receive_joined(&mut self, id: LinkId, cells: &[Cell]) {
        if let [only] = cells {
            return self.receive_frames(id, only.bytes());
        }
        let mut run = [0; JOINED * Cell::ROOM];
        for cells in cells.chunks(JOINED) {
            let mut len = 0;
            for cell in cells {
                run[len..][..Cell::ROOM].copy_from_slice(&cell.room);
                len += cell.bytes().len();
            }
            self.receive_frames(id, &run[..len]);
        }
    }
}
