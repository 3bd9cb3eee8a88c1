//! An open link: joins its two halves to the datagrams, and decides when to acknowledge.

use weft_transport::SharedBytes;
use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::path_size::LAST_RESORT;
use super::receiver::Receiver;
use super::round_trip::ACK_DELAY;
use super::sender::{Packet, Sender};
use super::wire::{DATA_OVERHEAD, Greeting, Handle, Head, RANGE_LIMIT, Range, Report, kind};
use super::{Delivery, Io, LEAST_DATAGRAM, Nanos, Receipt, Route, SECOND};

/// Writes are gathered, and long ones cut, into bursts that one call below can carry.
const BURST: usize = 64 << 10;

/// How long buffers outlive their use.
const TRIM_AFTER: Nanos = SECOND;

/// A serial number further ahead than this is from before the numbers wrapped.
const SERIAL_HORIZON: u32 = 1 << 28;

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

#[derive(Debug)]
pub struct Stream {
    pub sender: Sender,
    pub receiver: Receiver,
    route: Route,
    local: Handle,
    remote: Handle,
    /// Where our numbers start on the wire, and where the peer's do.
    origins: (u64, u64),
    newest_serial: u32,
    ack_due: Option<Nanos>,
    trim_due: Option<Nanos>,
}

impl Stream {
    pub fn new(route: Route, ours: &Greeting, theirs: &Greeting, delivery: Delivery) -> Self {
        let datagram = ours.datagram.min(theirs.datagram).get() as usize;
        // A full report fits the shortest datagram, beside a probe's address or some payload.
        let sacks = (datagram.min(LAST_RESORT) - LEAST_DATAGRAM / 2) / size_of::<Range>();
        let peer_window = theirs.window.min(ours.window).get() as usize;
        Self {
            sender: Sender::new(peer_window, datagram, delivery),
            receiver: Receiver::new(ours.window.get() as usize, sacks.min(RANGE_LIMIT)),
            route,
            local: ours.handle,
            remote: theirs.handle,
            origins: (ours.origin.get(), theirs.origin.get()),
            newest_serial: theirs.origin.get() as u32,
            ack_due: None,
            trim_due: None,
        }
    }

    pub fn deadline(&self) -> Option<Nanos> {
        [self.ack_due, self.trim_due, self.sender.deadline()].into_iter().flatten().min()
    }

    pub fn owes_report(&self) -> bool {
        self.ack_due.is_some()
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
        let mut urgent = report.urgent != 0;
        let mut in_turn = false;
        if !payload.is_empty() {
            urgent |= offset != self.receiver.complete() || !self.receiver.sacks().is_empty();
            in_turn = deliver && self.receiver.pass_through(offset, payload.len());
            if !in_turn {
                self.receiver.hold(offset, payload);
                self.trim_due = Some(now + TRIM_AFTER);
            }
            self.ack_due.get_or_insert(now + ACK_DELAY);
        }
        if urgent {
            self.ack_due = Some(now);
        }
        Verdict::Valid { news, in_turn }
    }

    /// Hands over the bytes that were held, and has the peer told of the room that this makes.
    pub fn deliver(&mut self, now: Nanos, take: impl FnMut(&[u8])) {
        if self.receiver.has_backlog() {
            self.receiver.deliver(take);
            (self.ack_due, self.trim_due) = (Some(now), Some(now + TRIM_AFTER));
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
        let mut taken = 0;
        let body = (0..body.len()).step_by(BURST).map(|start| body.skip(start).take(BURST));
        for burst in head.chunks(BURST).map(SharedBytes::from).chain(body) {
            let len = self.sender.take(burst);
            taken += len;
            if self.sender.unsent() >= BURST {
                self.transmit(io, true);
            }
            if len < burst.len() {
                break;
            }
        }
        if !gather {
            self.transmit(io, false);
        }
        taken
    }

    /// Sends all that is due.
    pub fn advance(&mut self, io: &mut Io<'_>) {
        self.sender.wake(io.now);
        self.transmit(io, false);
        if self.ack_due.is_some_and(|due| due <= io.now) {
            self.send_report(io, kind::DATA, self.sender.serial(), [&[], &[]]);
        }
        if self.trim_due.take_if(|due| *due <= io.now).is_some() {
            self.sender.trim();
            self.receiver.trim();
        }
    }

    /// Sends the data that the windows allow.
    pub fn transmit(&mut self, io: &mut Io<'_>, only_full: bool) {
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
            if !self.send_packet(io, &packet, next.is_some()) {
                for unsent in [packet].into_iter().chain(next.take()) {
                    self.sender.put_back(io.now, unsent.offset);
                }
            }
        }
    }

    fn send_packet(&mut self, io: &mut Io<'_>, packet: &Packet, more: bool) -> bool {
        let mut header = [0; HEADER_LIMIT];
        let len = self.header(&mut header, kind::DATA, packet);
        let [front, back] = self.sender.payload(packet);
        let receipt = Receipt { link: self.local, offset: packet.offset };
        let sent = io.outlet.send(self.route, [&header[..len], front, back], Some(receipt), more);
        if sent {
            self.ack_due = None;
            io.counts.retransmitted += u64::from(packet.resent);
        }
        sent
    }

    /// Asks for a report, or for a reset if the peer no longer knows the link.
    pub fn probe(&mut self, io: &mut Io<'_>, own_address: &[u8]) {
        let (serial, local) = (self.sender.probe(io.now), self.local);
        self.send_report(io, kind::PROBE, serial, [local.as_bytes(), own_address]);
    }

    fn send_report(&mut self, io: &mut Io<'_>, kind: u8, serial: u64, tail: [&[u8]; 2]) {
        let (offset, urgent) = (self.sender.next(), kind == kind::PROBE);
        let packet = Packet { offset, len: 0, serial, urgent, resent: false };
        let mut header = [0; HEADER_LIMIT];
        let len = self.header(&mut header, kind, &packet);
        io.outlet.send(self.route, [&header[..len], tail[0], tail[1]], None, false);
        self.ack_due = None;
    }

    fn wire_serial(&self, serial: u64) -> u32 {
        self.origins.0.wrapping_add(serial) as u32
    }

    fn header(&self, into: &mut [u8; HEADER_LIMIT], kind: u8, packet: &Packet) -> usize {
        let (acked, sacks) = (self.receiver.complete(), self.receiver.sacks());
        let report = Report {
            offset: self.origins.0.wrapping_add(packet.offset).into(),
            acked: self.origins.1.wrapping_add(acked).into(),
            window: (self.receiver.room() as u32).into(),
            serial: self.wire_serial(packet.serial).into(),
            echo: self.newest_serial.into(),
            ranges: sacks.len() as u8,
            urgent: packet.urgent.into(),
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
