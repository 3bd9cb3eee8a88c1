//! An open link over a device that delivers each datagram or says why not, but keeps no order.
//!
//! Nothing is buffered, acknowledged or sent again here. The device's completion confirms a packet,
//! and the receiver only puts packets back in order and says how far the sender may go.

use std::collections::VecDeque;
use std::ops::Range;

use weft_auth::Side;
use weft_transport::SharedBytes;
use zerocopy::IntoBytes;

use super::lease::Lease;
use super::reorder::Reorder;
use super::wire::{Greeting, Handle, Head, PART_OVERHEAD, Part, Ping, Pong, Reset, kind};
use super::{Io, MICROSECOND, MILLISECOND, Nanos, Receipt, Route, SECOND};

/// The first and the longest pause after the device's queue was full.
const PAUSES: Range<Nanos> = 50 * MICROSECOND..10 * MILLISECOND;

/// The silences after a write that each end in a ping, since the engine may be waiting for an answer
/// from a peer that has died. They double, and then the link counts as idle.
const WATCHES: Range<Nanos> = SECOND..16 * SECOND;

/// Stands for the offset in the receipt of a ping.
const PING: u64 = Receipt::CONTROL - 1;

#[derive(Debug)]
pub struct Sequence {
    route: Route,
    local: Handle,
    remote: Handle,
    longest_payload: usize,
    /// The offset of the next byte to send, and the first that the peer has no room for.
    next: u64,
    limit: u64,
    peer_window: u64,
    /// The packets from the oldest that the device still has: its offset, and whether it is done.
    in_flight: VecDeque<(u64, bool)>,
    /// What the peer's process has said had arrived.
    arrived: u64,
    /// Whether only that counts. The device also delivers for a link that the peer has given up.
    is_doubtful: bool,
    /// What had been delivered when the peer was last asked for that.
    asked_at: u64,
    /// When to try the device's queue again, and the pause after that.
    retry: Option<Nanos>,
    pause: Nanos,
    /// Whether packets wait below for the doorbell.
    is_batching: bool,
    is_pinging: bool,
    /// When to ping after the last write, and the silence until then.
    watch: Option<(Nanos, Nanos)>,
    pub incoming: Reorder,
    /// The lengths and the immediate data of the peer's writes, while the engine takes none.
    pub written: Vec<(usize, u32)>,
    /// The limit that the peer was last told.
    told: u64,
    pub lease: Lease,
}

impl Sequence {
    /// For a link whose handshake began and ended at those times.
    pub fn new(
        (route, side): (Route, Side),
        (ours, theirs): (&Greeting, &Greeting),
        handshake: Range<Nanos>,
    ) -> Self {
        let [own_window, peer_window] = [ours, theirs].map(|it| u64::from(it.window.get()));
        // A callee's first bytes could overtake its proof, so it waits to be given room.
        let (limit, told) = if side == Side::Caller { (peer_window, 0) } else { (0, own_window) };
        Self {
            route,
            local: ours.handle,
            remote: theirs.handle,
            longest_payload: ours.datagram.min(theirs.datagram).get() as usize - PART_OVERHEAD,
            next: 0,
            limit,
            peer_window,
            in_flight: VecDeque::new(),
            arrived: 0,
            is_doubtful: false,
            asked_at: 0,
            watch: None,
            retry: None,
            pause: PAUSES.start,
            is_batching: false,
            is_pinging: false,
            incoming: Reorder::new(own_window),
            written: Vec::new(),
            told,
            lease: Lease::new(handshake),
        }
    }

    /// How many of the last bytes are not known to have arrived.
    #[inline]
    pub fn unconfirmed(&self) -> usize {
        let delivered = self.in_flight.front().map_or(self.next, |packet| packet.0);
        let confirmed = if self.is_doubtful { self.arrived } else { self.arrived.max(delivered) };
        (self.next - confirmed) as usize
    }

    /// Whether the device has delivered all.
    pub fn is_settled(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// The link may end at any moment, with nobody left to say what was lost.
    pub fn doubt(&mut self) {
        self.is_doubtful = true;
    }

    /// The peer's endpoint has gone, so all that it took was its to read.
    pub fn trust_the_device(&mut self) {
        self.is_doubtful = false;
    }

    pub fn on_arrived(&mut self, offset: u64) {
        self.arrived = offset.clamp(self.arrived, self.next);
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.next < self.limit && self.retry.is_none()
    }

    #[inline]
    pub fn is_batching(&self) -> bool {
        self.is_batching
    }

    #[inline]
    pub fn deadline(&self) -> Option<Nanos> {
        self.retry.into_iter().chain(self.watch.map(|watch| watch.0)).min()
    }

    /// Sends what there is room for. With `more`, the doorbell waits for a later write or a flush.
    #[inline]
    pub fn write(&mut self, io: &mut Io<'_>, mut parts: [SharedBytes<'_>; 2], more: bool) -> usize {
        let start = self.next;
        self.watch = Some((io.now + WATCHES.start, WATCHES.start));
        let end = self.limit.min(start + (parts[0].len() + parts[1].len()) as u64);
        while self.next < end {
            let len = self.longest_payload.min((end - self.next) as usize);
            let head = parts[0].take(len.min(parts[0].len()));
            let body = parts[1].take(len - head.len());
            let is_followed = more || self.next + (len as u64) < end;
            if !self.send_part(io, self.next, [head, body], is_followed) {
                break;
            }
            self.in_flight.push_back((self.next, false));
            self.next += len as u64;
            parts = [parts[0].skip(head.len()), parts[1].skip(body.len())];
        }
        (self.next - start) as usize
    }

    #[inline]
    fn send_part(
        &mut self,
        io: &mut Io<'_>,
        receipt: u64,
        [first, second]: [SharedBytes<'_>; 2],
        more: bool,
    ) -> bool {
        let limit = self.incoming.limit();
        let part = Part { offset: self.next.into(), limit: limit.into() };
        let mut header = [0; PART_OVERHEAD];
        let (head, rest) = header.split_at_mut(size_of::<Head>());
        head.copy_from_slice(Head::new(kind::PART, self.remote).as_bytes());
        rest.copy_from_slice(part.as_bytes());
        let is_sent = self.transmit(io, [header[..].into(), first, second], receipt, more);
        self.told = if is_sent { limit } else { self.told };
        is_sent
    }

    fn send_control(&mut self, io: &mut Io<'_>, kind: u8, body: [&[u8]; 2], receipt: u64) -> bool {
        let head = Head::new(kind, self.remote);
        self.transmit(
            io,
            [head.as_bytes(), body[0], body[1]].map(SharedBytes::from),
            receipt,
            false,
        )
    }

    #[inline]
    fn transmit(
        &mut self,
        io: &mut Io<'_>,
        parts: [SharedBytes<'_>; 3],
        offset: u64,
        more: bool,
    ) -> bool {
        let is_sent =
            io.outlet.transmit(self.route, parts, Receipt { link: self.local, offset }, more);
        if is_sent {
            (self.is_batching, self.retry, self.pause) = (more, None, PAUSES.start);
        } else if self.retry.is_none() {
            self.retry = Some(io.now + self.pause);
            self.pause = PAUSES.end.min(2 * self.pause);
        }
        is_sent
    }

    #[inline]
    pub fn flush(&mut self, io: &mut Io<'_>) {
        if std::mem::take(&mut self.is_batching) {
            io.outlet.flush();
        }
    }

    /// The device has delivered the packet with this receipt, and so has room again.
    #[inline]
    pub fn on_delivered(&mut self, offset: u64) {
        self.retry = None;
        self.is_pinging &= offset != PING;
        if let Ok(index) = self.in_flight.binary_search_by_key(&offset, |packet| packet.0) {
            self.in_flight[index].1 = true;
            while self.in_flight.pop_front_if(|packet| packet.1).is_some() {}
        }
    }

    #[inline]
    pub fn on_limit(&mut self, limit: u64) {
        self.limit = self.limit.max(limit);
        self.on_arrived(limit.saturating_sub(self.peer_window));
    }

    /// Asks the peer's process for an answer. Its device's would not do: a forked child can keep the
    /// queue pair of a dead parent open.
    pub fn ping(&mut self, io: &mut Io<'_>, own_address: &[u8]) {
        if !self.is_pinging {
            self.is_pinging = self.send_ping(io, own_address, PING);
        }
    }

    fn send_ping(&mut self, io: &mut Io<'_>, address: &[u8], receipt: u64) -> bool {
        let ping = Ping { token: io.now.into(), sender: self.local };
        self.send_control(io, kind::PING, [ping.as_bytes(), address], receipt)
    }

    /// Sends all that is due.
    #[inline]
    pub fn advance(&mut self, io: &mut Io<'_>, own_address: &[u8]) {
        self.retry.take_if(|due| *due <= io.now);
        if let Some((_, silence)) = self.watch.take_if(|watch| watch.0 <= io.now) {
            self.watch =
                WATCHES.contains(&(2 * silence)).then(|| (io.now + 2 * silence, 2 * silence));
            self.ping(io, own_address);
        }
        if self.incoming.limit() - self.told >= self.incoming.window() / 2 {
            self.send_part(io, Receipt::CONTROL, [SharedBytes::from(&[][..]); 2], false);
        }
        if let Some(token) = self.lease.answer_due() {
            let pong = Pong { token: token.into(), arrived: self.incoming.complete().into() };
            if self.send_control(io, kind::PONG, [pong.as_bytes(), &[]], Receipt::CONTROL) {
                self.lease.answered(io.now);
            }
        }
        if self.is_doubtful
            && self.arrived.max(self.asked_at) < self.next
            && self.is_settled()
            && self.send_ping(io, own_address, Receipt::CONTROL)
        {
            self.asked_at = self.next;
        }
        if self.lease.is_request_due() && self.send_ping(io, own_address, Receipt::CONTROL) {
            self.lease.requested();
        }
        self.flush(io);
    }

    /// What tells the peer that the link is gone, and how much had arrived.
    pub fn reset(&self) -> Reset {
        Reset::new(self.local, Some(self.incoming.complete()))
    }

    pub fn on_reset(&mut self, reset: &Reset) {
        self.doubt();
        self.on_arrived(reset.acked().unwrap_or(0));
    }
}
