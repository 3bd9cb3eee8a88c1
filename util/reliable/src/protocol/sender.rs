//! The outgoing half of a link: keeps bytes until they are acknowledged, and finds what was lost.
//!
//! A packet is lost when a later one has arrived and a reordering delay has passed, as in RFC 8985. Silence
//! alone retransmits nothing: the link probes, and the answer shows what is missing.

use std::collections::VecDeque;
use std::ops::Range;

use weft_transport::SharedBytes;

use super::congestion::{Congestion, weight};
use super::path_size::PathSize;
use super::ring::Ring;
use super::round_trip::{ACK_DELAY, RoundTrip};
use super::wire::DATA_OVERHEAD;
use super::{MICROSECOND, MILLISECOND, Nanos};

/// Bytes taken beyond what may be in flight, so that an acknowledgement finds some ready.
const READY_BYTES: usize = 128 << 10;

/// Later packets that show a loss, on a path that has never reordered.
const OVERTAKEN: u64 = 3;

/// The first and the longest pause after the lower layer, or the receiver's, had no room.
const PAUSES: Range<Nanos> = 25 * MICROSECOND..100 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SegmentState {
    InFlight,
    Lost,
    Arrived,
}

#[derive(Clone, Copy, Debug)]
struct Segment {
    start: u64,
    len: usize,
    serial: u64,
    sent: Nanos,
    state: SegmentState,
    resent: bool,
}

impl Segment {
    fn end(&self) -> u64 {
        self.start + self.len as u64
    }
}

/// A packet to send.
#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub offset: u64,
    pub len: usize,
    pub serial: u64,
    pub urgent: bool,
    pub resent: bool,
}

#[derive(Debug)]
pub struct Sender {
    /// The stream from `acked` on.
    buffer: Ring,
    acked: u64,
    /// The first byte never sent.
    next: u64,
    /// The first byte that the peer has no room for.
    limit: u64,
    peer_window: usize,
    /// Cover `acked..next`, in order.
    segments: VecDeque<Segment>,
    /// The weight of the segments in flight.
    in_flight: usize,
    /// No segment before this offset is lost; `None` if none is.
    first_lost: Option<u64>,
    serial: u64,
    echo: u64,
    last_probe: (u64, Nanos),
    last_was_urgent: bool,
    reorders: bool,
    /// When an overtaken segment will count as lost.
    loss_due: Option<Nanos>,
    paused_until: Option<Nanos>,
    pause: Nanos,
    round_trip: RoundTrip,
    congestion: Congestion,
    path: PathSize,
}

impl Sender {
    pub fn new(peer_window: usize, datagram: usize) -> Self {
        let path = PathSize::new(datagram);
        let congestion = Congestion::new(path.size() - DATA_OVERHEAD, 2 * peer_window);
        Self {
            buffer: Ring::default(),
            acked: 0,
            next: 0,
            limit: peer_window as u64,
            peer_window,
            segments: VecDeque::new(),
            in_flight: 0,
            first_lost: None,
            serial: 0,
            echo: 0,
            last_probe: (0, 0),
            last_was_urgent: false,
            reorders: false,
            loss_due: None,
            paused_until: None,
            pause: PAUSES.start,
            round_trip: RoundTrip::default(),
            congestion,
            path,
        }
    }

    pub fn is_drained(&self) -> bool {
        self.buffer.is_empty()
    }

    /// How many of the bytes taken have yet to be acknowledged.
    pub fn unacknowledged(&self) -> usize {
        self.buffer.len()
    }

    pub fn unsent(&self) -> usize {
        self.buffer.len() - (self.next - self.acked) as usize
    }

    /// How many bytes `take` would take.
    pub fn room(&self) -> usize {
        let capacity = self.peer_window.min(self.congestion.window()) + READY_BYTES;
        capacity.saturating_sub(self.buffer.len())
    }

    pub fn take(&mut self, bytes: SharedBytes<'_>) -> usize {
        let taken = bytes.take(self.room());
        self.buffer.push(taken);
        taken.len()
    }

    pub fn payload(&self, packet: &Packet) -> [&[u8]; 2] {
        let start = (packet.offset - self.acked) as usize;
        self.buffer.slices(start..start + packet.len)
    }

    /// The newest serial number given out.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// The first byte that is not acknowledged.
    pub fn acked(&self) -> u64 {
        self.acked
    }

    /// The first byte never sent.
    pub fn next(&self) -> u64 {
        self.next
    }

    /// How long to wait for a report before asking for one.
    pub fn timeout(&self) -> Nanos {
        self.round_trip.timeout() + if self.last_was_urgent { 0 } else { ACK_DELAY }
    }

    /// When `wake` has something to do.
    pub fn deadline(&self) -> Option<Nanos> {
        self.loss_due.into_iter().chain(self.paused_until).min()
    }

    pub fn wake(&mut self, now: Nanos) {
        self.paused_until.take_if(|until| *until <= now);
        if self.loss_due.is_some_and(|due| due <= now) {
            self.find_losses(now);
        }
    }

    /// The serial number of a probe that leaves now.
    pub fn probe(&mut self, now: Nanos) -> u64 {
        self.serial += 1;
        self.last_probe = (self.serial, now);
        self.serial
    }

    /// The length of a size probe to send now. Only a link with much to send needs longer packets.
    pub fn next_size_probe(&mut self, now: Nanos) -> Option<usize> {
        if self.buffer.len() <= self.path.size() {
            return None;
        }
        self.path.next_size_probe(now, self.serial, self.echo, self.round_trip.timeout())
    }

    pub fn size_acked(&mut self, size: usize) {
        self.path.size_acked(size);
        self.congestion.set_payload(self.path.size() - DATA_OVERHEAD);
    }

    /// The next packet that the windows allow, counted as sent. `overhead` is the length of its
    /// header. With `only_full`, a short remainder stays for later bytes to join.
    pub fn next_packet(&mut self, now: Nanos, overhead: usize, only_full: bool) -> Option<Packet> {
        if self.paused_until.is_some() || self.in_flight >= self.congestion.window() {
            return None;
        }
        let room = self.path.size() - overhead;
        let index = match self.next_lost(room) {
            Some(index) => index,
            None => self.next_fresh(room, only_full)?,
        };
        self.serial += 1;
        let segment = &mut self.segments[index];
        (segment.serial, segment.sent, segment.state) = (self.serial, now, SegmentState::InFlight);
        self.in_flight += weight(segment.len);
        let Segment { start: offset, len, serial, resent, .. } = *segment;
        let urgent = resent
            || 4 * self.in_flight >= self.congestion.window()
            || 4 * (self.next - self.acked) >= self.peer_window as u64;
        self.last_was_urgent = urgent;
        Some(Packet { offset, len, serial, urgent, resent })
    }

    fn next_lost(&mut self, room: usize) -> Option<usize> {
        let offset = self.first_lost.take()?;
        let from = self.index_of(offset);
        let index =
            from + self.segments.range(from..).position(|s| s.state == SegmentState::Lost)?;
        let segment = &mut self.segments[index];
        segment.resent = true;
        self.first_lost = Some(segment.start);
        if segment.len > room {
            let (start, len) = (segment.start + room as u64, segment.len - room);
            segment.len = room;
            let rest = Segment { start, len, ..*segment };
            self.segments.insert(index + 1, rest);
        }
        Some(index)
    }

    fn next_fresh(&mut self, room: usize, only_full: bool) -> Option<usize> {
        let wanted = self.unsent().min(room);
        let len = wanted.min((self.limit - self.next) as usize);
        // A window that is nearly shut will open further with the report that is on its way.
        if len == 0 || (len < room && only_full) || (len < wanted && self.in_flight > 0) {
            return None;
        }
        let (start, state) = (self.next, SegmentState::InFlight);
        self.segments.push_back(Segment { start, len, serial: 0, sent: 0, state, resent: false });
        self.next += len as u64;
        Some(self.segments.len() - 1)
    }

    fn index_of(&self, offset: u64) -> usize {
        self.segments.partition_point(|segment| segment.start < offset)
    }

    /// Takes back a packet for which there was no room below, and pauses. That is no congestion.
    pub fn put_back(&mut self, now: Nanos, offset: u64) {
        let index = self.index_of(offset);
        if self
            .segments
            .get(index)
            .is_some_and(|s| s.start == offset && s.state == SegmentState::InFlight)
        {
            self.mark_lost(index);
            if self.paused_until.is_none() {
                self.paused_until = Some(now + self.pause);
                self.pause = (2 * self.pause).min(PAUSES.end);
            }
        }
    }

    fn mark_lost(&mut self, index: usize) {
        let segment = &mut self.segments[index];
        segment.state = SegmentState::Lost;
        self.in_flight -= weight(segment.len);
        self.first_lost = Some(self.first_lost.unwrap_or(u64::MAX).min(segment.start));
    }

    /// Takes in the peer's report, with `acked <= next` and `echo <= serial`. Returns whether it
    /// told anything new about the bytes that wait.
    pub fn report(
        &mut self,
        now: Nanos,
        (acked, window): (u64, u32),
        echo: u64,
        sacks: impl Iterator<Item = Range<u64>>,
    ) -> bool {
        let mut news = false;
        let limit = acked + u64::from(window).min(self.peer_window as u64);
        if limit > self.limit {
            (self.limit, news) = (limit, true);
        }
        if echo > self.echo && echo == self.last_probe.0 {
            self.round_trip.sample(now - self.last_probe.1);
        }
        let window_bound = 2 * self.in_flight >= self.congestion.window();
        while self.segments.front().is_some_and(|segment| segment.end() <= acked) {
            self.mark_arrived(0, now, echo, window_bound);
            self.segments.pop_front();
            news = true;
        }
        let first = self.segments.front().map_or(self.next, |segment| segment.start);
        self.buffer.consume((first - self.acked) as usize);
        self.acked = first;
        // SACK ranges that overlap cost no second pass.
        let mut index = 0;
        for sack in sacks {
            index = index.max(self.index_of(sack.start));
            while self.segments.get(index).is_some_and(|segment| segment.end() <= sack.end) {
                self.mark_arrived(index, now, echo, window_bound);
                index += 1;
            }
        }
        news |= echo > self.echo && !self.segments.is_empty();
        self.echo = self.echo.max(echo);
        self.find_losses(now);
        news
    }

    /// Takes in the acknowledgement of a link that has ended. Nothing is sent afterwards.
    pub fn last_report(&mut self, acked: u64) {
        if (self.acked..=self.next).contains(&acked) {
            self.buffer.consume((acked - self.acked) as usize);
            self.acked = acked;
            self.segments.clear();
        }
    }

    fn mark_arrived(&mut self, index: usize, now: Nanos, echo: u64, window_bound: bool) {
        let segment = self.segments[index];
        self.segments[index].state = SegmentState::Arrived;
        match segment.state {
            SegmentState::Arrived => return,
            SegmentState::InFlight => self.in_flight -= weight(segment.len),
            SegmentState::Lost => {}
        }
        if segment.serial == echo && echo > self.echo {
            self.round_trip.sample(now - segment.sent);
        }
        // Either it arrived after a later one, or an earlier copy did after it was given up.
        self.reorders |= segment.serial < self.echo || segment.serial > echo;
        if window_bound {
            self.congestion.grow(segment.serial, weight(segment.len));
        }
        self.path.arrived(segment.len);
        self.pause = PAUSES.start;
    }

    fn find_losses(&mut self, now: Nanos) {
        let smoothed = self.round_trip.smoothed();
        let (loss_delay, overtaken) = match self.reorders {
            false => (smoothed + smoothed / 4, OVERTAKEN),
            true => (2 * smoothed, u64::MAX),
        };
        self.loss_due = None;
        for index in 0..self.segments.len() {
            let segment = self.segments[index];
            if segment.serial > self.echo && !segment.resent {
                break;
            }
            if segment.serial > self.echo || segment.state != SegmentState::InFlight {
                continue;
            }
            let due = segment.sent + loss_delay;
            if now < due && self.echo - segment.serial < overtaken {
                self.loss_due = Some(self.loss_due.unwrap_or(due).min(due));
                continue;
            }
            self.mark_lost(index);
            if self.congestion.shrink(segment.serial, self.serial) {
                self.path.lost(segment.len);
                self.congestion.set_payload(self.path.size() - DATA_OVERHEAD);
            }
        }
    }

    /// Gives back the memory that a burst needed.
    pub fn trim(&mut self) {
        self.buffer.shrink_to(256);
        self.segments.shrink_to(4);
    }
}
