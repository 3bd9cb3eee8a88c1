//! The two byte streams of an open link.
//!
//! A record holds bytes of the stream, or names a piece of the sender's pool and holds the bytes
//! that come before it. Long bodies go in pieces, so the receiver copies one out while the sender
//! copies the next in.
//!
//! A burst that fills the ring of a peer which is not running goes on in the pool, in an *overflow*.
//! The peer then gets all of it in one turn on its core.

#![forbid(unsafe_code)]

use std::hint::cold_path;
use std::ops::Range;
use std::sync::Arc;

use weft_transport::{Cell, LinkId, SharedBytes, Sink, overwrites_lines};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::endpoint_segment::EndpointSegment;
use crate::memory::{LINE, Memory};
use crate::pool::{self, Leases, Pool};
use crate::race::Race;
use crate::regions::slot::Slot;
use crate::ring::{self, Consumer, Header, Malformed, Producer};
use crate::segment::{Segment, Window};
use crate::speeds::{CopyMode, Speeds};
use crate::turnaround::Turnaround;

/// Both rings together take 24 KiB.
pub const LINES: usize = 188;
const RING: usize = ring::footprint(LINES);

/// The bytes in a link's segment: the caller's ring, then the callee's.
pub const SEGMENT_LEN: usize = 2 * RING;

/// Longer runs of bytes go through the pool.
const INLINE_LIMIT: usize = 1024 + ring::SHORT;
/// The lengths of pieces. The longer, which spares records, is used while four of them are left. The
/// shorter lets the receiver start and end sooner.
const PIECE_LIMITS: [usize; 2] = [16 << 10, 32 << 10];
/// The most that one record carries when the pool is used up.
const RECORD_LIMIT: usize = 4 << 10;
/// With the ring, an overflow holds 1,500 messages of 8 bytes.
const OVERFLOW_LIMIT: usize = 32 << 10;
/// How much of the pool a sender prefetches for its next write.
const WRITE_PREFETCH: usize = 4 << 10;
/// How much of a piece its receiver prefetches before it knows where the bytes go.
const READ_PREFETCH: usize = 12 * LINE;

/// The fewest lines of the ring between two timings of a line's transfer between the cores.
const TIMING_SPACING: u64 = 16;

/// The most short records that are handed over together.
const RUN_LIMIT: usize = 32;

const _: () = assert!(Cell::ROOM == ring::SHORT);

const BYTES: u16 = 0;
const PIECE: u16 = 1;
/// A piece that was written past the cache.
const COLD_PIECE: u16 = 2;
/// An open record, whose count is the length of its piece.
const OVERFLOW: u16 = 3;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Piece {
    offset: u32,
    len: u32,
}

const HEAD_LIMIT: usize = ring::SHORT - size_of::<Piece>();

/// Which end of a link this is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Caller,
    Callee,
}

impl Side {
    /// Where the rings of this side and of its peer are.
    fn rings(self) -> [usize; 2] {
        if self == Self::Caller { [0, RING] } else { [RING, 0] }
    }

    /// The slots of this side's copies, and of its peer's.
    pub fn slots(self, rings: &Arc<Segment>) -> [Slot<Window<LINE>>; 2] {
        self.rings().map(|ring| Slot(rings.window(ring + ring::SPARE)))
    }
}

/// Where a link's records go.
pub trait Reader {
    fn take(&mut self, head: Option<&[u8]>, body: &[u8]);

    fn take_cold(&mut self, head: &[u8], body: &[u8]) {
        self.take(Some(head), body);
    }

    fn take_cells(&mut self, cells: &[Cell]) {
        cells.iter().for_each(|cell| self.take(None, cell.bytes()));
    }

    fn prefers_pause(&mut self) -> bool {
        false
    }
}

impl Reader for (&mut dyn Sink, LinkId) {
    #[inline(always)]
    fn take(&mut self, head: Option<&[u8]>, body: &[u8]) {
        match head {
            None => self.0.receive(self.1, body),
            Some(head) => self.0.receive_split(self.1, head, body),
        }
    }

    /// The engine's copy is tuned for lines in a cache. For lines in no cache, `memcpy` is faster.
    fn take_cold(&mut self, head: &[u8], body: &[u8]) {
        let (sink, link) = self;
        if !head.is_empty() {
            sink.receive(*link, head);
        }
        match sink.shared_landing(*link).filter(|landing| landing.len() >= body.len()) {
            Some(mut landing) => {
                landing.copy_from(body);
                sink.landed(*link, body.len());
            }
            None => sink.receive_split(*link, &[], body),
        }
    }

    #[inline(always)]
    fn take_cells(&mut self, cells: &[Cell]) {
        self.0.receive_cells(self.1, cells);
    }

    fn prefers_pause(&mut self) -> bool {
        self.0.prefers_pause()
    }
}

impl Reader for &mut Vec<u8> {
    fn take(&mut self, head: Option<&[u8]>, body: &[u8]) {
        self.extend_from_slice(head.unwrap_or_default());
        self.extend_from_slice(body);
    }
}

pub struct Channel {
    incoming: Consumer<Window<RING>, LINES>,
    outgoing: Producer<Window<RING>, LINES>,
    peer: EndpointSegment,
    speeds: Speeds,
    leases: Leases,
    turnaround: Turnaround,
    /// The position from which the next line transfer is timed.
    next_timing: u64,
    /// How much we had written when the peer was last heard.
    written_when_heard: u64,
    /// Where in the pool the last overflow starts, and its part that is still free.
    overflow: (usize, Range<usize>),
}

impl Channel {
    pub fn new(link: usize, side: Side, rings: &Arc<Segment>, peer: EndpointSegment) -> Self {
        let [ours, theirs] = side.rings();
        Self {
            incoming: Consumer::new(rings.window(theirs)),
            outgoing: Producer::new(rings.window(ours)),
            peer,
            turnaround: Turnaround::default(),
            next_timing: 0,
            speeds: Speeds::default(),
            leases: Leases::new(link),
            written_when_heard: 0,
            overflow: (0, 0..0),
        }
    }

    #[inline(always)]
    pub fn peer_segment(&self) -> &EndpointSegment {
        &self.peer
    }

    /// The next incoming record, if it has been written.
    #[inline(always)]
    pub fn peek(&self) -> Option<Header> {
        self.incoming.peek()
    }

    /// Tells the peer whether it may skip the doorbell.
    #[inline]
    pub fn set_polled(&self, polled: bool) {
        self.incoming.set_polled(polled);
    }

    /// Whether we may skip the doorbell.
    #[inline(always)]
    pub fn is_polled_by_peer(&self) -> bool {
        self.outgoing.is_polled()
    }

    /// Asks the peer to wake us when there is room.
    #[inline]
    pub fn request_wakeup(&self) {
        self.outgoing.request_wakeup();
    }

    /// Whether the peer has asked to be woken.
    #[inline(always)]
    pub fn take_wakeup_request(&self) -> bool {
        self.incoming.take_wakeup_request()
    }

    #[inline(always)]
    pub fn lines_written(&self) -> u64 {
        self.outgoing.position()
    }

    /// How many of our lines the peer is known to have consumed.
    #[inline]
    pub fn lines_consumed(&self) -> u64 {
        self.outgoing.consumed()
    }

    /// Reads anew how many of our lines the peer has consumed.
    #[inline]
    pub fn refresh_consumed(&mut self) -> u64 {
        self.outgoing.refresh()
    }

    /// Whether the peer's next payload should come through the pool.
    #[inline]
    pub fn prefers_pool(&mut self, sending: bool) -> bool {
        self.speeds.prefers_pool(sending)
    }

    /// The timings of the peer's long messages.
    #[inline]
    pub fn payloads(&mut self) -> &mut Race {
        &mut self.speeds.payloads
    }

    /// The timings of our long writes, or reads.
    #[inline]
    pub fn accesses(&mut self, writes: bool) -> &mut Race {
        if writes { &mut self.speeds.writes } else { &mut self.speeds.reads }
    }

    /// Writes all of a frame as a record of one line, or nothing.
    #[inline(always)]
    pub fn write_short(&mut self, head: &[u8], body: SharedBytes<'_>) -> bool {
        let fits = head.len() <= ring::SHORT
            && body.len() <= ring::SHORT - head.len()
            && self.outgoing.has_line();
        if fits {
            self.outgoing.prefetch_burst(self.outgoing.position() + 1 - self.written_when_heard);
            self.outgoing.push(BYTES, head, body);
            self.turnaround.note_write();
        }
        fits
    }

    /// Writes all of a frame that is too short for the pool as one record, or nothing.
    #[inline]
    pub fn write_whole(&mut self, head: &[u8], body: SharedBytes<'_>) -> bool {
        let len = head.len() + body.len();
        let fits = len <= INLINE_LIMIT && self.outgoing.has_line() && self.outgoing.fits(len);
        if fits {
            self.outgoing.push(BYTES, head, body);
        }
        fits
    }

    /// Writes all of a frame as one piece, or nothing.
    #[inline(always)]
    pub fn write_piece(
        &mut self,
        own: &EndpointSegment,
        pool: &mut Pool,
        head: &[u8],
        body: SharedBytes<'_>,
    ) -> bool {
        let fits = head.len() <= HEAD_LIMIT
            && (INLINE_LIMIT..=PIECE_LIMITS[0]).contains(&body.len())
            && self.outgoing.has_line()
            && self.leases.has_room(body.len());
        let until = self.outgoing.position() + 1;
        let room = fits.then(|| self.leases.reserve(pool, body.len(), until)).flatten();
        room.inspect(|&(offset, _)| self.push_piece(own, offset, head, body)).is_some()
    }

    #[inline(always)]
    fn push_piece(
        &mut self,
        own: &EndpointSegment,
        offset: usize,
        head: &[u8],
        body: SharedBytes<'_>,
    ) {
        let mode = self.speeds.copy_in(
            body.len(),
            #[inline(always)]
            |mode| match mode {
                CopyMode::Cache => own.pool.copy_to_reader(offset, body),
                CopyMode::Memory => own.pool.copy_past_cache(offset, body),
            },
        );
        let piece = Piece { offset: offset as u32, len: body.len() as u32 };
        let kind = if mode == CopyMode::Memory { COLD_PIECE } else { PIECE };
        self.outgoing.push(kind, piece.as_bytes(), head.into());
    }

    /// Writes one record from the start of `head` and `body`, and returns how many bytes it took.
    /// None are taken only while the peer has records to consume.
    #[inline]
    pub fn write_some(
        &mut self,
        own: &EndpointSegment,
        pool: &mut Pool,
        head: &[u8],
        body: SharedBytes<'_>,
    ) -> usize {
        if !self.outgoing.has_line() {
            self.time_line_transfer();
            if self.write_overflow(own, pool, head, body) {
                return head.len() + body.len();
            }
        }
        let (head, body) =
            if head.len() > HEAD_LIMIT { (&[][..], head.into()) } else { (head, body) };
        let len = head.len() + body.len();
        if len > INLINE_LIMIT {
            if self.outgoing.room(ring::SHORT) == 0 {
                return 0;
            }
            let limit = PIECE_LIMITS[usize::from(body.len() >= 4 * PIECE_LIMITS[1])];
            if let Some((offset, len)) = self.reserve(pool, body.len().min(limit)) {
                self.push_piece(own, offset, head, body.take(len));
                return head.len() + len;
            }
            if !self.leases.is_empty() {
                return 0;
            }
        }
        let taken = self.outgoing.room(len.min(RECORD_LIMIT));
        if taken > 0 {
            // Any record has room for the head.
            self.outgoing.push(BYTES, head, body.take(taken - head.len()));
        }
        taken
    }

    /// Writes all of a short frame to the overflow, or nothing. One begins only for a peer that has
    /// read nothing since it last spoke: one that is reading is better left to set the pace.
    fn write_overflow(
        &mut self,
        own: &EndpointSegment,
        pool: &mut Pool,
        head: &[u8],
        body: SharedBytes<'_>,
    ) -> bool {
        let (len, is_open) = (head.len() + body.len(), self.outgoing.is_open());
        if len > ring::SHORT {
            return false;
        }
        if !is_open {
            self.reclaim(pool);
            let is_idle = self.outgoing.consumed() == self.written_when_heard;
            let has_last_line = !self.outgoing.has_line() && self.outgoing.fits(len);
            let begins = is_idle && has_last_line && pool.is_half_free();
            let room = begins.then(|| self.reserve(pool, OVERFLOW_LIMIT));
            let Some((start, room)) = room.flatten() else { return false };
            self.overflow = (start, start..start + room);
        }
        let (start, free) = &mut self.overflow;
        if len > free.len() {
            return false;
        }
        own.pool.copy_in(free.start, head.into());
        own.pool.copy_in(free.start + head.len(), body);
        free.start += len;
        if !is_open {
            self.outgoing.push_open(OVERFLOW, (*start as u64).to_ne_bytes(), len);
        }
        !is_open || self.outgoing.raise(free.start - *start)
    }

    /// Reads the peer's position and times that, unless little has been written since.
    fn time_line_transfer(&mut self) {
        if self.outgoing.position() >= self.next_timing {
            self.next_timing = self.outgoing.position() + TIMING_SPACING;
            let known = self.outgoing.consumed();
            self.speeds.distance.time(|| self.outgoing.refresh() > known);
        }
    }

    #[inline]
    fn reserve(&mut self, pool: &mut Pool, wanted: usize) -> Option<(usize, usize)> {
        self.reserve_until(pool, wanted, self.outgoing.position() + 1)
    }

    #[inline]
    fn reserve_until(
        &mut self,
        pool: &mut Pool,
        wanted: usize,
        until: u64,
    ) -> Option<(usize, usize)> {
        self.leases.reserve(pool, wanted, until).or_else(|| {
            self.time_line_transfer();
            self.reclaim(pool);
            self.leases.reserve(pool, wanted, until)
        })
    }

    /// After a write of that length, readies the part of the pool that the next one will use, while
    /// the peer is reading. A copy that overwrites its lines would be slowed by a prefetch.
    pub fn prepare_pool(&mut self, own: &EndpointSegment, pool: &mut Pool, len: usize) {
        if len > INLINE_LIMIT
            && let Some((offset, _)) = self.reserve_until(pool, 0, self.outgoing.position())
            && !overwrites_lines()
            && self.speeds.copy_mode() == CopyMode::Cache
        {
            (offset..offset + len.min(WRITE_PREFETCH))
                .step_by(LINE)
                .for_each(|at| own.pool.prefetch_write(at));
        }
    }

    /// Gives back the chunks that the peer has read. Returns whether that was all of them.
    pub fn reclaim(&mut self, pool: &mut Pool) -> bool {
        self.leases.release(pool, self.outgoing.refresh());
        self.leases.is_empty()
    }

    /// Gives back all chunks, once the peer will read no more.
    pub fn release_all(&mut self, pool: &mut Pool) {
        self.leases.release(pool, u64::MAX);
    }

    /// Hands over all that had arrived before the call, and at most two rings' worth of records,
    /// as bytes of the ring, or as a head and a piece of the pool. With `may_pause` it stops
    /// when the sink would rather.
    #[inline(always)]
    pub fn read(
        &mut self,
        first: Header,
        mut sink: impl Reader,
        may_pause: bool,
    ) -> Result<(), Malformed> {
        let is_read = self.incoming.lend_line(
            first,
            BYTES,
            #[inline(always)]
            |content| sink.take(None, content),
        );
        // If we wrote since the last read, we are likely to answer, so the answer's line is prefetched
        // while the application works. Were that done sooner, the polling peer would take it back.
        let written = self.outgoing.position();
        let answers = std::mem::replace(&mut self.written_when_heard, written) != written;
        if answers && is_read {
            self.outgoing.prefetch_next();
        }
        self.turnaround.note_answer();
        if is_read {
            self.incoming.consume(1);
        }
        if !is_read || !self.incoming.is_empty() {
            cold_path();
            self.read_more(sink, usize::from(is_read), may_pause)?;
            if answers {
                self.outgoing.prefetch_next();
            }
        }
        Ok(())
    }

    fn read_one(&mut self, sink: &mut impl Reader) -> Result<bool, Malformed> {
        let (pool, speeds) = (&self.peer.pool, &mut self.speeds);
        self.incoming.pop(|kind, content| unpack(pool, speeds, kind, content, sink))
    }

    #[cold]
    fn read_overflow(&mut self, sink: &mut impl Reader) -> Result<(), Malformed> {
        self.incoming.pop_open(|start, len| {
            let start = u64::from_ne_bytes(start);
            start.checked_add(len).filter(|&end| end <= pool::LEN as u64).ok_or(Malformed)?;
            self.peer.pool.lend(start as usize, len as usize, |bytes| sink.take(None, bytes));
            Ok(())
        })
    }

    /// Reads on after the first `records`. Short ones go together, which costs the sink far less.
    #[inline(never)]
    fn read_more(
        &mut self,
        mut sink: impl Reader,
        mut records: usize,
        may_pause: bool,
    ) -> Result<(), Malformed> {
        while records < LINES
            && let Some(next) = self.incoming.peek()
            && !(may_pause && records > 0 && sink.prefers_pause())
        {
            let together =
                |lines: &[u8]| sink.take_cells(<[Cell]>::ref_from_bytes(lines).unwrap_or_default());
            records += if next.is_line(BYTES) {
                self.incoming.pop_lines(BYTES, RUN_LIMIT, together).max(1)
            } else if next.is_line(OVERFLOW) {
                self.read_overflow(&mut sink).map(|()| 1)?
            } else {
                self.read_one(&mut sink).map(|_| 1)?
            };
        }
        Ok(())
    }

    /// Delays a poll of the only busy link while the peer is likely to be writing its answer.
    #[inline(always)]
    pub fn await_answer(&mut self) {
        if self.speeds.distance.is_far() && self.turnaround.before_look() {
            // The peer is not looking yet, so the line of our next write stays ours.
            self.outgoing.prefetch_next();
        }
    }
}

#[inline(always)]
fn unpack(
    pool: &impl Memory,
    speeds: &mut Speeds,
    kind: u16,
    content: &[u8],
    sink: &mut impl Reader,
) -> Result<(), Malformed> {
    if kind == BYTES {
        sink.take(None, content);
        return Ok(());
    }
    let (piece, head) = Piece::read_from_prefix(content).map_err(|_| Malformed)?;
    let (offset, len) = (piece.offset as usize, piece.len as usize);
    if kind > COLD_PIECE || offset > pool::LEN || len > pool::LEN - offset {
        return Err(Malformed);
    }
    (offset..offset + len.min(READ_PREFETCH)).step_by(LINE).for_each(|at| pool.prefetch_read(at));
    speeds.copy_out(len, || {
        pool.lend(offset, len, |body| match kind {
            PIECE => sink.take(Some(head), body),
            _ => sink.take_cold(head, body),
        })
    });
    Ok(())
}
