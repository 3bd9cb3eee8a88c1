//! The payloads that are on their way in, at most one for each link, and where each goes.

use slab::Slab;
use weft_api::{Errno, Result};
use weft_transport::SharedLanding;

use crate::completion::TxId;
use crate::link::ResultPlace;
use crate::memory::{Buffer, Inflow, take};
use crate::message::{self, Rendezvous};
use crate::rma::{self, Regions};
use crate::wire::Envelope;

pub enum Destination {
    /// With `ack`, the sender waits for an answer.
    Message {
        incoming: message::Incoming,
        ack: bool,
    },
    Access(rma::Incoming),
    /// That of the announced inject with this number.
    Handover {
        send: u32,
        payload: Vec<u8>,
    },
    /// The result of a request of ours.
    Result(ResultPlace),
}

/// A link's receiver holds the number of its arrival.
#[derive(Default)]
pub struct Arrivals(Slab<Arrival>);

impl Arrivals {
    /// Adds a payload of `len` bytes, of which the first `arrived` are in place.
    #[inline(always)]
    pub fn insert(&mut self, destination: Destination, len: usize, arrived: usize) -> u32 {
        self.0.insert(Arrival { destination, len, arrived, lent: 0, inflow: Inflow::default() })
            as u32
    }

    #[inline]
    pub fn get_mut(&mut self, arrival: u32) -> &mut Arrival {
        &mut self.0[arrival as usize]
    }

    /// Ends a payload. Returns where it went, and whether all that arrived has reached a device.
    #[inline(always)]
    pub fn remove(&mut self, arrival: u32) -> (Destination, Result<()>) {
        let Arrival { destination, mut inflow, .. } = self.0.remove(arrival as usize);
        (destination, inflow.finish())
    }

    /// [Disowns](message::Delivery::disown) the receives of a context that are being filled.
    pub fn disown_receives(&mut self) {
        for (_, arrival) in &mut self.0 {
            if let Destination::Message { incoming: message::Incoming::Receive(delivery), .. } =
                &mut arrival.destination
            {
                delivery.disown();
            }
        }
    }

    /// Has the rest of the results for a transmit context dropped.
    pub fn disown_results(&mut self, tx: TxId) {
        for (_, arrival) in &mut self.0 {
            if let Destination::Result(place) = &mut arrival.destination
                && place.tx == tx
            {
                place.buffer = Buffer::nowhere(place.buffer.len());
            }
        }
    }

    /// The receives that are being filled.
    pub fn deliveries(&self) -> impl Iterator<Item = &message::Delivery> {
        self.0.iter().filter_map(|(_, arrival)| match &arrival.destination {
            Destination::Message { incoming: message::Incoming::Receive(delivery), .. } => {
                Some(delivery)
            }
            _ => None,
        })
    }

    /// Waits until none is being copied to a device.
    pub fn release_device_memory(&mut self) {
        self.0.iter_mut().for_each(|(_, arrival)| arrival.inflow.flush());
    }
}

pub struct Arrival {
    destination: Destination,
    len: usize,
    arrived: usize,
    /// The length of the room that the transport was last given to read into.
    lent: usize,
    inflow: Inflow,
}

/// The kind of memory that a destination is.
enum Place<'a> {
    Buffer(&'a mut Buffer),
    Regions(&'a rma::Span),
    /// The engine's own, which grows as bytes come.
    Staging(&'a mut Vec<u8>),
    Nowhere,
}

impl Destination {
    #[inline(always)]
    fn place<'a>(&'a mut self, rendezvous: &'a mut Rendezvous) -> Place<'a> {
        match self {
            Self::Message { incoming, .. } => match incoming {
                message::Incoming::Receive(delivery) => Place::Buffer(&mut delivery.buffer),
                message::Incoming::Part(receive) => {
                    Place::Buffer(&mut rendezvous.delivery(*receive).buffer)
                }
                message::Incoming::Unexpected(_, payload) => Place::Staging(payload),
                message::Incoming::Skipped => Place::Nowhere,
            },
            Self::Access(incoming) => match incoming {
                rma::Incoming::Write(_, span) => Place::Regions(span),
                rma::Incoming::ShortWrite(_, bytes) | rma::Incoming::Atomic(_, _, bytes) => {
                    Place::Staging(bytes)
                }
                rma::Incoming::Refused(_) => Place::Nowhere,
            },
            Self::Handover { payload, .. } => Place::Staging(payload),
            Self::Result(place) => Place::Buffer(&mut place.buffer),
        }
    }
}

impl Arrival {
    pub fn is_whole(&self) -> bool {
        self.arrived == self.len
    }

    pub fn destination(&self) -> &Destination {
        &self.destination
    }

    pub fn missing(&self) -> usize {
        self.len - self.arrived
    }

    /// Its envelope, if it is a message that has no receive.
    #[inline]
    pub fn unexpected(&self) -> Option<Envelope> {
        match self.destination {
            Destination::Message {
                incoming: message::Incoming::Unexpected(envelope, _), ..
            } => Some(envelope),
            _ => None,
        }
    }

    /// Moves what has arrived of such a message to its receive, and returns the memory that held it.
    pub fn redirect(&mut self, delivery: message::Delivery) -> Vec<u8> {
        let Destination::Message { incoming, .. } = &mut self.destination else { unreachable!() };
        let message::Incoming::Unexpected(_, staged) = incoming else { unreachable!() };
        let staged = std::mem::take(staged);
        self.inflow.write(&delivery.buffer, 0, &staged, false);
        *incoming = message::Incoming::Receive(delivery);
        staged
    }

    /// Takes as much of `bytes` as belongs to it.
    #[inline]
    pub fn fill(&mut self, bytes: &mut &[u8], rendezvous: &mut Rendezvous, regions: &mut Regions) {
        let (piece, offset) = (take(bytes, self.len - self.arrived), self.arrived);
        (self.arrived, self.lent) = (offset + piece.len(), 0);
        let (inflow, last) = (&mut self.inflow, self.arrived == self.len);
        match self.destination.place(rendezvous) {
            Place::Buffer(buffer) => inflow.write(buffer, offset, piece, last),
            Place::Regions(span) => {
                let write = |window: &_, piece: &_| inflow.write_shared(window, piece, last);
                if !regions.write(span, offset, piece, write) {
                    self.destination =
                        Destination::Access(rma::Incoming::Refused(Errno::EKEYREJECTED));
                }
            }
            Place::Staging(staged) => staged.extend_from_slice(piece),
            Place::Nowhere => {}
        }
    }

    /// Lends the room for its next bytes, unless that is a region's.
    #[inline]
    pub fn landing<'a>(&'a mut self, rendezvous: &'a mut Rendezvous) -> Option<&'a mut [u8]> {
        self.lent = 0;
        let Place::Buffer(buffer) = self.destination.place(rendezvous) else { return None };
        let room = self.inflow.landing(buffer, self.arrived)?;
        self.lent = room.len().min(self.len - self.arrived);
        Some(&mut room[..self.lent])
    }

    /// Lends the room for its next bytes.
    #[inline]
    pub fn shared_landing<'a>(
        &'a mut self,
        rendezvous: &'a mut Rendezvous,
        regions: &mut Regions,
    ) -> Option<SharedLanding<'a>> {
        let Destination::Access(rma::Incoming::Write(_, span)) = &self.destination else {
            return self.landing(rendezvous).map(SharedLanding::from);
        };
        self.lent = 0;
        let room = self.inflow.shared_landing(&regions.window(span, self.arrived)?)?;
        self.lent = room.len().min(self.len - self.arrived);
        Some(room.take(self.lent))
    }

    /// The transport says that it has put `len` bytes in the room. Returns whether it can have.
    #[inline]
    pub fn landed(&mut self, len: usize) -> bool {
        let was_lent = len <= std::mem::take(&mut self.lent);
        if was_lent {
            self.inflow.landed(len);
            self.arrived += len;
        }
        was_lent
    }
}
