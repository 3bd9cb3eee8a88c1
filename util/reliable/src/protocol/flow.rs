//! The two ways in which an open link moves its bytes.

use weft_transport::{LinkId, SharedBytes, Sink, Written};

use super::sequence::Sequence;
use super::stream::Stream;
use super::wire::Reset;
use super::{Io, MILLISECOND, Nanos};

#[derive(Debug)]
pub enum Flow {
    /// For [`Delivery::Lossy`](super::Delivery::Lossy).
    Stream(Box<Stream>),
    /// For [`Delivery::Unordered`](super::Delivery::Unordered).
    Sequence(Box<Sequence>),
}

impl Flow {
    /// How many of the last bytes taken are not known to have arrived.
    #[inline]
    pub fn unconfirmed(&self) -> usize {
        match self {
            Self::Stream(it) => it.sender.unacknowledged(),
            Self::Sequence(it) => it.unconfirmed(),
        }
    }

    /// Whether waiting can get no more of those to the peer.
    pub fn is_settled(&self) -> bool {
        match self {
            Self::Stream(it) => it.is_settled(),
            Self::Sequence(it) => it.is_settled(),
        }
    }

    /// Whether the peer's answer is overdue after some time, and that time.
    #[inline]
    pub fn expectation(&self) -> (bool, Nanos) {
        match self {
            Self::Stream(it) => (!it.sender.is_drained(), it.sender.timeout()),
            // The device keeps the time of what it sends.
            Self::Sequence(_) => (false, 100 * MILLISECOND),
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        match self {
            Self::Stream(it) => it.sender.room() > 0,
            Self::Sequence(it) => it.has_room(),
        }
    }

    /// Takes what there is room for. With `more` a write or a flush follows, and with
    /// `back_to_back` one is likely to.
    #[inline]
    pub fn write(
        &mut self,
        io: &mut Io<'_>,
        (head, body): (&[u8], SharedBytes<'_>),
        (more, back_to_back): (bool, bool),
    ) -> Written {
        match self {
            Self::Stream(it) => {
                let taken = it.write(io, head, body, more || back_to_back);
                Written { taken, held: it.sender.unsent() > 0 }
            }
            Self::Sequence(it) => {
                let taken = it.write(io, [head.into(), body], more);
                Written { taken, held: it.is_batching() }
            }
        }
    }

    /// Sends what was gathered. Returns whether some of it has to stay.
    #[inline]
    pub fn flush(&mut self, io: &mut Io<'_>) -> bool {
        match self {
            Self::Stream(it) => {
                it.flush(io);
                it.sender.unsent() > 0
            }
            Self::Sequence(it) => {
                it.flush(io);
                false
            }
        }
    }

    /// Sends all that is due.
    #[inline]
    pub fn advance(&mut self, io: &mut Io<'_>, own_address: &[u8]) {
        match self {
            Self::Stream(it) => it.advance(io),
            Self::Sequence(it) => it.advance(io, own_address),
        }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Nanos> {
        match self {
            Self::Stream(it) => it.deadline(),
            Self::Sequence(it) => it.deadline(),
        }
    }

    /// Asks for a sign of life, or for a reset if the peer no longer knows the link.
    pub fn probe(&mut self, io: &mut Io<'_>, own_address: &[u8]) {
        match self {
            Self::Stream(it) => it.probe(io, own_address),
            Self::Sequence(it) => it.ping(io, own_address),
        }
    }

    /// Whether it holds bytes for the engine.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        match self {
            Self::Stream(it) => it.receiver.has_backlog(),
            Self::Sequence(it) => it.incoming.has_backlog() || !it.written.is_empty(),
        }
    }

    #[inline]
    pub fn deliver(&mut self, now: Nanos, id: LinkId, sink: &mut dyn Sink) {
        match self {
            Self::Stream(it) => it.deliver(now, |bytes| sink.receive(id, bytes)),
            Self::Sequence(it) => {
                // First, since a message may have been sent once one of them had completed.
                it.written.drain(..).for_each(|(len, data)| sink.written(id, len, data));
                it.incoming.deliver(|bytes| sink.receive(id, bytes));
            }
        }
    }

    /// The endpoint may be gone at any moment.
    pub fn part(&mut self, io: &mut Io<'_>) {
        match self {
            Self::Stream(it) => it.part(io),
            Self::Sequence(it) => it.doubt(),
        }
    }

    /// Takes no more bytes from the peer. Returns its writes that are not reported yet.
    pub fn close(&mut self) -> Vec<(usize, u32)> {
        match self {
            Self::Stream(it) => {
                it.close();
                Vec::new()
            }
            Self::Sequence(it) => {
                it.incoming.close();
                std::mem::take(&mut it.written)
            }
        }
    }

    /// What tells the peer that the link is gone, and how much had arrived.
    pub fn reset(&self) -> Reset {
        match self {
            Self::Stream(it) => it.reset(),
            Self::Sequence(it) => it.reset(),
        }
    }

    pub fn on_reset(&mut self, reset: &Reset) {
        match self {
            Self::Stream(it) => it.on_reset(reset),
            Self::Sequence(it) => it.on_reset(reset),
        }
    }
}
