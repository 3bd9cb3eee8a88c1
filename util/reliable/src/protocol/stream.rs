//! An open link on a lossy network: joins its two halves to the datagrams, and decides when to acknowledge.

use weft_transport::SharedBytes;
use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::acknowledgement::{AckRequests, AckTimer};
use super::path_size::LAST_RESORT;
use super::receiver::Receiver;
use super::round_trip::ACK_DELAY;
use super::sender::{Packet, Sender};
use super::wire::{
    DATA_OVERHEAD, Greeting, Handle, Head, RANGE_LIMIT, Range, Report, Reset, flag, kind,
};
use super::{Io, LEAST_DATAGRAM, Nanos, Receipt, Route, SECOND};

/// Writes are gathered, and long ones cut, into bursts that one call below can carry.
const BURST: usize = 64 << 10;

/// How long buffers outlive their use.
const TRIM_AFTER: Nanos = SECOND;

/// A serial number further ahead than this is from before the numbers wrapped.
const SERIAL_HORIZON: u32 = 1 << 28;

/// Copies of an endpoint's last report. Nobody may be left to answer when the peer asks again.
const PARTING_REPORTS: usize = 3;

/// The longest header, or probe.
const HEADER_LIMIT: usize = DATA_OVERHEAD + RANGE_LIMIT * size_of::<Range>();

/// What a packet turned out to be.
pub enum Verdict {
    /// It cannot have come from this link's peer.
    Invalid,
    Valid {
        /// Whether it told anything new about the bytes that wait.
        news: bool,
        /// Whether the payload is the next bytes for the engine, and counted as delivered.
        in_turn: bool,
    },
}

/// How much of what waits is to leave.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Batch {
    /// A short remainder stays, for later bytes to join.
    FullPackets,
    /// All, but more writes are likely to follow before anything is awaited.
    Start,
    Whole,
}

#[derive(Debug)]
pub struct Stream {
    pub sender: Sender,
    pub receiver: Receiver,
    /// Data packets sent again.
    pub retransmitted: u64,
    route: Route,
    local: Handle,
    remote: Handle,
    /// Where our numbers start on the wire, and where the peer's do.
    origins: (u64, u64),
    newest_serial: u32,
    ack_requests: AckRequests,
    ack_timer: AckTimer,
    /// Whether this side, and the peer, take no more bytes.
    is_closed: bool,
    is_peer_closed: bool,
    /// Whether the endpoint may be gone at any moment, so that no report can wait.
    is_parting: bool,
    trim_due: Option<Nanos>,
}

impl Stream {
    pub fn new(route: Route, ours: &Greeting, theirs: &Greeting) -> Self {
        let datagram = ours.datagram.min(theirs.datagram).get() as usize;
        // A full report fits the shortest datagram, beside a probe's address or some payload.
        let sacks = (datagram.min(LAST_RESORT) - LEAST_DATAGRAM / 2) / size_of::<Range>();
        let peer_window = theirs.window.min(ours.window).get() as usize;
        Self {
            sender: Sender::new(peer_window, datagram),
            receiver: Receiver::new(ours.window.get() as usize, sacks.min(RANGE_LIMIT)),
            retransmitted: 0,
            route,
            local: ours.handle,
            remote: theirs.handle,
            origins: (ours.origin.get(), theirs.origin.get()),
            newest_serial: theirs.origin.get() as u32,
            ack_requests: AckRequests::default(),
            ack_timer: AckTimer::default(),
            is_closed: false,
            is_peer_closed: false,
            is_parting: false,
            trim_due: None,
        }
    }

    pub fn deadline(&self) -> Option<Nanos> {
        [self.ack_timer.due(), self.trim_due, self.sender.deadline()].into_iter().flatten().min()
    }

    pub fn owes_report(&self) -> bool {
        self.ack_timer.due().is_some()
    }

    /// Whether waiting can get no more of our bytes acknowledged.
    pub fn is_settled(&self) -> bool {
        self.sender.is_drained() || self.is_peer_closed
    }

    /// Takes no more bytes. They would be dropped, so they are not acknowledged either.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.receiver.discard();
    }

    /// Acknowledges what has arrived, and from now on does so at once.
    pub fn part(&mut self, io: &mut Io<'_>) {
        self.is_parting = true;
        if self.receiver.complete() > 0 {
            (0..PARTING_REPORTS).for_each(|_| self.acknowledge(io, 0));
        }
    }

    /// What tells the peer that the link is gone, and how much had arrived.
    pub fn reset(&self) -> Reset {
        Reset::new(self.local, Some(self.origins.1.wrapping_add(self.receiver.complete())))
    }

    pub fn on_reset(&mut self, reset: &Reset) {
        if let Some(acked) = reset.acked() {
            self.sender.last_report(acked.wrapping_sub(self.origins.0));
        }
    }

    /// Learns whether the engine waits for the latest writes to be acknowledged.
    #[inline]
    pub fn review_writes(&mut self, is_awaited: impl FnOnce() -> bool) {
        if self.ack_requests.has_writes() {
            // If the report has come already, the engine no longer says that it waited.
            let is_awaited = match self.sender.is_drained() {
                true => self.ack_requests.is_likely_awaited(),
                false => is_awaited(),
            };
            self.ack_requests.end_round(is_awaited);
        }
    }

    /// Takes in a data packet or a probe. Unless `deliver`, the payload is held.
    pub fn receive(
        &mut self,
        now: Nanos,
        (report, ranges): (&Report, &[Range]),
        payload: &[u8],
        deliver: bool,
    ) -> Verdict {
        let offset = report.offset.get().wrapping_sub(self.origins.1);
        let acked = report.acked.get().wrapping_sub(self.origins.0);
        let echo_age = self.wire_serial(self.sender.serial()).wrapping_sub(report.echo.get());
        let Some(echo) = self.sender.serial().checked_sub(echo_age.into()) else {
            return Verdict::Invalid;
        };
        if acked > self.sender.next() || !self.receiver.admits(offset, payload.len()) {
            return Verdict::Invalid;
        }
        let absolute = |relative: U32| acked + u64::from(relative.get());
        let sacks = ranges.iter().map(|range| absolute(range.start)..absolute(range.end));
        let news = self.sender.report(now, (acked, report.window.get()), echo, sacks);

        if report.serial.get().wrapping_sub(self.newest_serial) < SERIAL_HORIZON {
            self.newest_serial = report.serial.get();
        }
        self.is_peer_closed |= report.flags & flag::CLOSED != 0;
        let mut urgent = report.flags & flag::URGENT != 0;
        let mut in_turn = false;
        if !payload.is_empty() && self.is_closed {
            urgent = true;
        } else if !payload.is_empty() {
            urgent |= self.is_parting;
            urgent |= offset != self.receiver.complete() || !self.receiver.sacks().is_empty();
            in_turn = deliver && self.receiver.pass_through(offset, payload.len());
            if !in_turn {
                self.receiver.hold(offset, payload);
                self.trim_due = Some(now + TRIM_AFTER);
            }
            self.ack_timer.send_by(now + ACK_DELAY);
        }
        if report.flags & flag::AWAITED != 0 {
            // An application that waits for its own send replies to nothing meanwhile.
            let is_blocked = !self.sender.is_drained() && self.ack_requests.is_awaited();
            self.ack_timer.on_request(now, deliver && !is_blocked);
        } else if report.flags & flag::STREAMING != 0 {
            self.ack_timer.on_streamed_request(now);
        }
        if urgent {
            self.ack_timer.send_by(now);
        }
        Verdict::Valid { news: news && !self.is_peer_closed, in_turn }
    }

    /// Hands over the bytes that were held, and has the peer told of the room that this makes.
    pub fn deliver(&mut self, now: Nanos, take: impl FnMut(&[u8])) {
        if self.receiver.has_backlog() {
            self.receiver.deliver(take);
            self.ack_timer.send_by(now);
            self.trim_due = Some(now + TRIM_AFTER);
        }
    }

    /// Takes what there is room for. With `gather`, less than a burst stays for more to join it.
    pub fn write(
        &mut self,
        io: &mut Io<'_>,
        head: &[u8],
        body: SharedBytes<'_>,
        gather: bool,
    ) -> usize {
        self.trim_due = Some(io.now + TRIM_AFTER);
        if self.sender.room() > 0 {
            self.ack_requests.count_write();
        }
        let mut taken = 0;
        let body = (0..body.len()).step_by(BURST).map(|start| body.skip(start).take(BURST));
        for burst in head.chunks(BURST).map(SharedBytes::from).chain(body) {
            let len = self.sender.take(burst);
            taken += len;
            if self.sender.unsent() >= BURST {
                self.transmit(io, Batch::FullPackets);
            }
            if len < burst.len() {
                break;
            }
        }
        if !gather {
            let may_go_on = self.ack_requests.expects_burst();
            self.transmit(io, if may_go_on { Batch::Start } else { Batch::Whole });
        }
        taken
    }

    /// Sends what was gathered, as far as the windows allow.
    pub fn flush(&mut self, io: &mut Io<'_>) {
        self.transmit(io, Batch::Whole);
    }

    /// Sends all that is due.
    pub fn advance(&mut self, io: &mut Io<'_>) {
        self.sender.wake(io.now);
        self.flush(io);
        if self.must_request_report() {
            self.acknowledge(io, self.request_flag());
            self.ack_requests.note_request(self.sender.next());
        } else if self.ack_timer.due().is_some_and(|due| due <= io.now) {
            self.acknowledge(io, 0);
        }
        if self.trim_due.take_if(|due| *due <= io.now).is_some() {
            self.sender.trim();
            self.receiver.trim();
        }
    }

    /// Whether the last bytes have left without saying that they are awaited.
    #[inline]
    fn must_request_report(&self) -> bool {
        (self.is_parting || self.ack_requests.is_awaited())
            && self.ack_requests.requested() < self.sender.next()
            && self.sender.unsent() == 0
            && !self.is_settled()
    }

    fn request_flag(&self) -> u8 {
        match self.ack_requests.requested() > self.sender.acked() {
            // Whoever parts has no use for a reply.
            _ if self.is_parting => flag::URGENT,
            true => flag::STREAMING,
            false => flag::AWAITED,
        }
    }

    /// Sends the data that the windows allow.
    fn transmit(&mut self, io: &mut Io<'_>, batch: Batch) {
        if self.is_peer_closed {
            return;
        }
        let only_full = batch == Batch::FullPackets;
        let requests =
            batch == Batch::Whole && (self.is_parting || self.ack_requests.is_likely_awaited());
        let overhead = DATA_OVERHEAD + self.receiver.sacks().len() * size_of::<Range>();
        let mut next = self.sender.next_packet(io.now, overhead, only_full);
        if next.is_some()
            && let Some(size) = self.sender.next_size_probe(io.now)
        {
            let padding = vec![0; size - size_of::<Head>()];
            io.send(self.route, kind::SIZE_PROBE, self.remote, [&padding, &[]]);
        }
        while let Some(packet) = next {
            next = self.sender.next_packet(io.now, overhead, only_full);
            let mut flags = if packet.urgent { flag::URGENT } else { 0 };
            let end = packet.offset + packet.len as u64;
            if end == self.sender.next() && self.sender.unsent() == 0 && (requests || packet.urgent)
            {
                flags |= if requests { self.request_flag() } else { 0 };
                self.ack_requests.note_request(end);
            }
            if !self.send_packet(io, &packet, flags, next.is_some()) {
                for unsent in [packet].into_iter().chain(next.take()) {
                    self.sender.put_back(io.now, unsent.offset);
                }
            }
        }
    }

    fn send_packet(&mut self, io: &mut Io<'_>, packet: &Packet, flags: u8, more: bool) -> bool {
        let mut header = [0; HEADER_LIMIT];
        let len = self.header(&mut header, (kind::DATA, flags), (packet.offset, packet.serial));
        let [front, back] = self.sender.payload(packet);
        let receipt = Receipt { link: self.local, offset: packet.offset };
        let sent = io.outlet.send(self.route, [&header[..len], front, back], Some(receipt), more);
        if sent {
            self.ack_timer.on_sent(io.now, true);
            io.counts.retransmitted += u64::from(packet.resent);
            self.retransmitted += u64::from(packet.resent);
        }
        sent
    }

    /// Asks for a report, or for a reset if the peer no longer knows the link.
    pub fn probe(&mut self, io: &mut Io<'_>, own_address: &[u8]) {
        let (serial, local) = (self.sender.probe(io.now), self.local);
        self.send_report(io, (kind::PROBE, flag::URGENT), serial, [local.as_bytes(), own_address]);
    }

    fn acknowledge(&mut self, io: &mut Io<'_>, flags: u8) {
        self.send_report(io, (kind::DATA, flags), self.sender.serial(), [&[], &[]]);
    }

    fn send_report(&mut self, io: &mut Io<'_>, kind: (u8, u8), serial: u64, tail: [&[u8]; 2]) {
        let mut header = [0; HEADER_LIMIT];
        let len = self.header(&mut header, kind, (self.sender.next(), serial));
        io.outlet.send(self.route, [&header[..len], tail[0], tail[1]], None, false);
        self.ack_timer.on_sent(io.now, false);
    }

    fn wire_serial(&self, serial: u64) -> u32 {
        self.origins.0.wrapping_add(serial) as u32
    }

    fn header(
        &self,
        into: &mut [u8; HEADER_LIMIT],
        (kind, flags): (u8, u8),
        (offset, serial): (u64, u64),
    ) -> usize {
        let (acked, sacks) = (self.receiver.complete(), self.receiver.sacks());
        let report = Report {
            offset: self.origins.0.wrapping_add(offset).into(),
            acked: self.origins.1.wrapping_add(acked).into(),
            window: (self.receiver.room() as u32).into(),
            serial: self.wire_serial(serial).into(),
            echo: self.newest_serial.into(),
            ranges: sacks.len() as u8,
            flags: flags | if self.is_closed { flag::CLOSED } else { 0 },
        };
        let mut len = 0;
        let mut append = |bytes: &[u8]| {
            into[len..][..bytes.len()].copy_from_slice(bytes);
            len += bytes.len();
        };
        append(Head::new(kind, self.remote).as_bytes());
        append(report.as_bytes());
        for sack in sacks {
            let [start, end] = [sack.start, sack.end].map(|at| U32::new((at - acked) as u32));
            append(Range { start, end }.as_bytes());
        }
        len
    }
}
