//! The sizes of an endpoint's work queues.

use weft_api::{Caps, Info};

use super::{SEGMENT_LIMIT, Service};
use crate::Port;

/// The sizes of an endpoint.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// Outstanding transmit operations.
    pub sends: usize,
    /// Posted receives.
    pub receives: usize,
    /// Segments in a transmit operation.
    pub send_segments: usize,
    /// Segments in a receive.
    pub receive_segments: usize,
    /// Bytes that a request can carry in itself.
    pub inline: usize,
    /// How many of those may come without a descriptor.
    pub inject: usize,
    /// Bytes in a message.
    pub message: usize,
    /// Bytes in a read or a write.
    pub rma: usize,
}

impl Limits {
    /// The most that a port allows, other than inline data, which has to be tried.
    pub fn of_port(port: &Port, service: Service) -> Self {
        // One completion queue takes both directions.
        let depth = port.limits.max_qp_wr.min(port.limits.max_cqe / 2).max(3) as usize - 1;
        let segments = (port.limits.max_sge as usize).min(SEGMENT_LIMIT);
        // siw claims 4 GiB, and counts in an `int`.
        let longest = port.attr.max_msg_sz.min(i32::MAX as u32) as usize;
        let datagrams = service == Service::Datagram;
        Self {
            sends: if port.is_iwarp() { depth / 2 } else { depth },
            receives: depth,
            send_segments: segments,
            receive_segments: segments - usize::from(datagrams),
            inline: 0,
            inject: 0,
            message: if datagrams { port.mtu() } else { longest },
            rma: if datagrams { 0 } else { longest },
        }
    }

    /// The places in the device's queue for that many operations. One is kept for the receipt at a
    /// close, and on iWARP each operation may have one of its own.
    pub(super) fn places_for(sends: usize, is_iwarp: bool) -> usize {
        1 + if is_iwarp { 2 * sends } else { sends }
    }

    /// What `info` asks for, within these limits.
    pub fn within(self, info: &Info) -> Self {
        let pick = |asked: usize, usual: usize, most: usize| {
            most.min(if asked == 0 { usual } else { asked })
        };
        let inject = info.tx.inject_size.min(self.inline);
        Self {
            sends: pick(info.tx.size, 384, self.sends),
            receives: pick(info.rx.size, 384, self.receives),
            send_segments: pick(info.tx.iov_limit, 1, self.send_segments),
            receive_segments: pick(info.rx.iov_limit, 1, self.receive_segments),
            // Nothing is injected beside device memory, but what is registered is still inlined.
            inline: if info.caps.contains(Caps::HMEM) { self.inline } else { inject },
            inject,
            ..self
        }
    }

    /// Writes them into an offer.
    pub fn describe(self, info: &mut Info) {
        (info.tx.size, info.tx.iov_limit, info.tx.inject_size) =
            (self.sends, self.send_segments, self.inject);
        (info.rx.size, info.rx.iov_limit) = (self.receives, self.receive_segments);
        info.endpoint.max_msg_size = self.message;
    }
}
