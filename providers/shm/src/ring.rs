//! A queue of records from one process to another.
//!
//! A record starts on a cache line with a header word, so a short one crosses between cores as a
//! single line. The header holds a stamp made from the record's position, which is how the
//! consumer knows that it is new. The consumer never writes to records, and the producer reads
//! the consumer's position only when it seems to be out of room.
//!
//! The exception is an *open* record. It has a count after its content, which the producer raises
//! until the consumer closes it.
//!
//! | Offset | Content | Writer |
//! |---|---|---|
//! | 0 | Lines consumed so far | consumer |
//! | 128 | Whether the consumer polls the ring | consumer |
//! | 136 | Whether the producer sleeps until there is room | both |
//! | 192 | A line that the ring leaves to the producer's other uses | |
//! | 256 | `LINES` lines of records | producer |

#![forbid(unsafe_code)]

use std::hint::cold_path;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use weft_transport::SharedBytes;

use crate::memory::{APART, LINE, Memory};

const CONSUMED: usize = 0;
const POLLED: usize = APART;
const WAKEUP_REQUESTED: usize = APART + 8;
/// Where the line is that the ring does not use.
pub const SPARE: usize = APART + LINE;
const RECORDS: usize = 2 * APART;
const HEADER: usize = 8;

/// Where in its line an open record has its count, and the bit that closes that.
const COUNT: usize = LINE - 8;
const CLOSED: u64 = 1 << 63;

/// In a burst the writer prefetches the lines this far ahead, so that several move between the cores
/// at once. There are two distances, since a reader that has caught up takes the nearest lines back.
const WRITE_AHEAD: [usize; 2] = [4, 17];
/// The lines ahead that are prefetched when a burst begins.
const FIRST_PREFETCHES: Range<usize> = 1..7;

/// The most content in a record of one line.
pub const SHORT: usize = LINE - HEADER;

/// The bytes that a ring of so many lines takes.
pub const fn footprint(lines: usize) -> usize {
    RECORDS + lines * LINE
}

const fn lines_for(len: usize) -> usize {
    (HEADER + len + LINE - 1) >> LINE.ilog2()
}

#[inline(always)]
fn header_of(stamp: u32, len: usize, kind: u16) -> u64 {
    u64::from(stamp) | (len as u64) << 32 | u64::from(kind) << 48
}

/// The length, if the header is that of a record of one line with this stamp and kind.
#[inline(always)]
fn short_len(header: u64, stamp: u32, kind: u16) -> Option<usize> {
    let len = (header ^ header_of(stamp, 0, kind)).rotate_left(32);
    (len <= SHORT as u64).then_some(len as usize)
}

/// A line's place in the stream and in the ring, and the stamp of a record that starts there.
#[derive(Clone, Copy, Default)]
struct Cursor<const LINES: usize> {
    position: u64,
    index: usize,
}

impl<const LINES: usize> Cursor<LINES> {
    #[inline(always)]
    fn offset(self) -> usize {
        RECORDS + self.index * LINE
    }

    /// It is never zero in the first lap, so fresh memory holds no record.
    #[inline(always)]
    fn stamp(self) -> u32 {
        (self.position as u32).wrapping_add(1)
    }

    /// The same as `after`, for a result that is known not to wrap.
    #[inline(always)]
    fn within_lap(self, lines: usize) -> Self {
        Self { position: self.position + lines as u64, index: self.index + lines }
    }

    #[inline(always)]
    fn after(self, lines: usize) -> Self {
        let index = self.index + lines;
        let position = self.position + lines as u64;
        if index >= LINES {
            cold_path();
            return Self { position, index: index - LINES };
        }
        Self { position, index }
    }
}

/// The writing end.
pub struct Producer<M, const LINES: usize> {
    memory: M,
    next: Cursor<LINES>,
    /// The consumer's position when it was last read.
    consumed: u64,
    /// Lines before this position may still start with content from the lap before.
    content_until: u64,
    /// The last open record.
    open: Option<Cursor<LINES>>,
}

impl<M: Memory, const LINES: usize> Producer<M, LINES> {
    pub fn new(memory: M) -> Self {
        Self { memory, next: Cursor::default(), consumed: 0, content_until: 0, open: None }
    }

    /// How many lines have been written.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.next.position
    }

    /// How many lines are known to be consumed.
    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    /// Reads the consumer's position.
    pub fn refresh(&mut self) -> u64 {
        // Pairs with the release in `Consumer::consume`.
        self.consumed =
            self.memory.load(CONSUMED, Acquire).clamp(self.consumed, self.next.position);
        self.consumed
    }

    #[inline(always)]
    fn free_lines(&self) -> usize {
        LINES - (self.next.position - self.consumed) as usize
    }

    /// Whether a record of one line is known to fit, and to leave a line for an open one.
    #[inline(always)]
    pub fn has_line(&self) -> bool {
        self.free_lines() > 1 && self.next.index < LINES
    }

    /// Appends an open record, for which a line is free.
    pub fn push_open(&mut self, kind: u16, content: [u8; 8], count: usize) {
        self.open = Some(self.next);
        self.memory.store(self.next.offset() + COUNT, count as u64, Relaxed);
        self.push(kind, &content, [][..].into());
    }

    /// Whether the newest record is an open one that is not known to be consumed.
    pub fn is_open(&self) -> bool {
        let is_newest = |open: Cursor<LINES>| open.position + 1 == self.next.position;
        self.open.is_some_and(is_newest) && self.consumed < self.next.position
    }

    /// Raises that record's count. Returns false if the consumer has closed it with the old one.
    pub fn raise(&mut self, count: usize) -> bool {
        // Pairs with the acquire in `Consumer::pop_open`.
        let is_closed = |open: &mut Cursor<LINES>| {
            self.memory.swap(open.offset() + COUNT, count as u64, Release) & CLOSED != 0
        };
        self.open.take_if(is_closed);
        self.open.is_some()
    }

    /// Whether a record of that much content is known to fit.
    #[inline(always)]
    pub fn fits(&self, len: usize) -> bool {
        lines_for(len) <= self.free_lines().min(LINES - self.next.index)
    }

    /// How much of `wanted` bytes the next record can hold. Records do not wrap.
    pub fn room(&mut self, wanted: usize) -> usize {
        if self.free_lines() < lines_for(wanted) {
            self.refresh();
        }
        (self.free_lines().min(LINES - self.next.index) * LINE).saturating_sub(HEADER).min(wanted)
    }

    /// Appends a record that fits, made of two parts.
    #[inline(always)]
    pub fn push(&mut self, kind: u16, first: &[u8], second: SharedBytes<'_>) {
        let (record, len) = (self.next, first.len() + second.len());
        debug_assert!(self.fits(len));
        self.next = record.after(if len <= SHORT { 1 } else { lines_for(len) });
        let near_content = record.position < self.content_until;
        self.memory.copy_in(record.offset() + HEADER + first.len(), second);
        match first.as_chunks() {
            // A head has just been stored word by word, and a wider load would wait for that.
            (words @ ([_, _] | [_, _, _]), []) => {
                for (place, &word) in words.iter().enumerate() {
                    let at = record.offset() + HEADER + 8 * place;
                    self.memory.store(at, u64::from_ne_bytes(word), Relaxed);
                }
            }
            _ => self.memory.copy_in(record.offset() + HEADER, first.into()),
        }
        // The consumer looks at the next line at once, and old content must not pass for a header.
        if near_content && self.memory.load(self.next.offset(), Relaxed) as u32 == self.next.stamp()
        {
            self.memory.store(self.next.offset(), u64::from(!self.next.stamp()), Relaxed);
        }
        if len > SHORT {
            self.content_until = self.next.position + LINES as u64;
        }
        // Pairs with the acquire in `Consumer::peek`.
        self.memory.store(record.offset(), header_of(record.stamp(), len, kind), Release);
    }

    /// Starts to take the next record's line from the consumer's cache.
    #[inline(always)]
    pub fn prefetch_next(&self) {
        self.memory.prefetch_write(self.next.offset());
    }

    /// The same for the lines that a burst will reach. `lines` is its length with the next record.
    #[inline(always)]
    pub fn prefetch_burst(&self, lines: u64) {
        let record = self.next;
        if lines > 2 && record.index + WRITE_AHEAD[1] < LINES {
            WRITE_AHEAD.into_iter().for_each(|ahead| {
                self.memory.prefetch_write(record.within_lap(ahead).offset());
            });
        } else if lines >= 2 {
            cold_path();
            let prefetch_write = |ahead| self.memory.prefetch_write(record.after(ahead).offset());
            WRITE_AHEAD.into_iter().for_each(prefetch_write);
            if lines == 2 {
                // `for_each` may be left as a call, for which every write would spill its registers.
                for ahead in FIRST_PREFETCHES {
                    prefetch_write(ahead);
                }
            }
        }
    }

    /// Whether the consumer will find the records pushed so far without being told.
    ///
    /// A fence here would stall every send until its line had moved. Without one, `true` may be
    /// out of date for as long as a store takes to show; see [`Consumer::set_polled`].
    #[inline(always)]
    pub fn is_polled(&self) -> bool {
        compiler_fence(SeqCst);
        self.memory.load(POLLED, Relaxed) != 0
    }

    /// Asks to be woken when there is room. A consumer that is making room right now can miss it.
    pub fn request_wakeup(&self) {
        self.memory.swap(WAKEUP_REQUESTED, 1, SeqCst);
    }
}

/// A header that no producer writes.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

/// The header of the record that comes next.
#[derive(Clone, Copy)]
pub struct Header(u64);

impl Header {
    /// Whether it is of one line and of that kind.
    #[inline(always)]
    pub fn is_line(self, kind: u16) -> bool {
        short_len(self.0, self.0 as u32, kind).is_some()
    }
}

/// The reading end.
pub struct Consumer<M, const LINES: usize> {
    memory: M,
    next: Cursor<LINES>,
}

impl<M: Memory, const LINES: usize> Consumer<M, LINES> {
    pub fn new(memory: M) -> Self {
        Self { memory, next: Cursor::default() }
    }

    /// The next record, if it has been written.
    #[inline(always)]
    pub fn peek(&self) -> Option<Header> {
        let header = self.memory.load(self.next.offset(), Acquire);
        (header as u32 == self.next.stamp()).then_some(Header(header))
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.peek().is_none()
    }

    /// Hands the next record's kind and content to `reader`. Returns whether there was one.
    #[inline(always)]
    pub fn pop(
        &mut self,
        reader: impl FnOnce(u16, &[u8]) -> Result<(), Malformed>,
    ) -> Result<bool, Malformed> {
        let Some(Header(header)) = self.peek() else { return Ok(false) };
        let (len, kind) = (usize::from((header >> 32) as u16), (header >> 48) as u16);
        let lines = lines_for(len);
        if self.next.index + lines > LINES {
            return Err(Malformed);
        }
        self.memory.lend(
            self.next.offset() + HEADER,
            len,
            #[inline(always)]
            |content| reader(kind, content),
        )?;
        self.consume(lines);
        Ok(true)
    }

    /// Closes the next record, which is an open one, and hands `reader` its content and count.
    pub fn pop_open(
        &mut self,
        reader: impl FnOnce([u8; 8], u64) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        let count = self.memory.fetch_or(self.next.offset() + COUNT, CLOSED, Acquire);
        reader(self.memory.load(self.next.offset() + HEADER, Relaxed).to_ne_bytes(), count)?;
        self.consume(1);
        Ok(())
    }

    /// Shows `reader` the next record, if it is of one line and of that kind, and leaves it there.
    #[inline(always)]
    pub fn lend_line(&self, next: Header, kind: u16, reader: impl FnOnce(&[u8])) -> bool {
        let Some(len) = short_len(next.0, self.next.stamp(), kind) else { return false };
        self.memory.lend(
            self.next.offset() + HEADER,
            SHORT,
            #[inline(always)]
            |room| reader(&room[..len]),
        );
        true
    }

    /// Gives so many lines back to the producer.
    #[inline(always)]
    pub fn consume(&mut self, lines: usize) {
        self.next = self.next.after(lines);
        self.memory.store(CONSUMED, self.next.position, Release);
    }

    /// Hands `reader` the next records as they lie, while they are of one line and of that kind, and
    /// at most so many. Returns their number.
    #[inline(always)]
    pub fn pop_lines(&mut self, kind: u16, most: usize, reader: impl FnOnce(&[u8])) -> usize {
        let (first, mut count) = (self.next, 0);
        let most = most.min(LINES.saturating_sub(first.index));
        while count < most
            && let place = first.within_lap(count)
            && short_len(self.memory.load(place.offset(), Acquire), place.stamp(), kind).is_some()
        {
            count += 1;
        }
        if count > 0 {
            self.memory.lend(first.offset(), count * LINE, reader);
            self.consume(count);
        }
        count
    }

    /// Says whether the producer may skip the doorbell. After `false`, a record that was on its way
    /// can still arrive without a ring, so the caller keeps looking for a while.
    pub fn set_polled(&self, polled: bool) {
        self.memory.swap(POLLED, polled.into(), SeqCst);
    }

    /// Whether the producer has asked to be woken. It asks anew each time.
    #[inline(always)]
    pub fn take_wakeup_request(&self) -> bool {
        compiler_fence(SeqCst);
        self.memory.load(WAKEUP_REQUESTED, Relaxed) != 0
            && self.memory.swap(WAKEUP_REQUESTED, 0, Relaxed) != 0
    }
}
