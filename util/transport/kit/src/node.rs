//! One transport, driven by hand as the engine would.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::LazyLock;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use weft_transport::{LinkId, Transport, Written};

use crate::Recorder;

/// A prime, so that no lost or doubled buffer of a round size goes unnoticed.
const PERIOD: usize = 65_521;
/// The longest piece of the pattern that can be had at once.
const PATTERN_LIMIT: usize = 4 << 20;

/// `len` bytes, at most 4 MiB, of an endless sequence, from its position `start`.
pub fn pattern(start: usize, len: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mix = |n: u32| (n.wrapping_mul(n).wrapping_mul(0x9e37_79b1) >> 24) as u8;
        (1..=PERIOD as u32).map(mix).collect::<Vec<_>>().repeat(PATTERN_LIMIT / PERIOD + 2)
    });
    &BYTES[start % PERIOD..][..len]
}

/// Whether a sleeper on that descriptor would wake now.
pub fn is_readable(fd: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Default::default())) == Ok(1)
}

/// A transport with its recorder. What it writes to each link is [`pattern`], without a gap.
pub struct Node<T: ?Sized = dyn Transport> {
    /// The transport.
    pub transport: Box<T>,
    /// What it has reported.
    pub record: Recorder,
    sent: HashMap<(LinkId, usize), usize>,
}

impl<T: Transport + ?Sized> Node<T> {
    /// Takes a transport that has no links yet.
    pub fn new(transport: Box<T>) -> Self {
        Self { transport, record: Recorder::default(), sent: HashMap::new() }
    }

    /// Starts a link.
    #[track_caller]
    pub fn connect(&mut self, peer: &[u8]) -> LinkId {
        let link = self.transport.connect(peer).expect("`connect` failed");
        self.record.note_dial(link);
        link
    }

    /// Ends a link.
    pub fn close(&mut self, link: LinkId) {
        self.record.note_close(link);
        self.transport.close(link);
    }

    /// Calls `progress`.
    pub fn progress(&mut self) {
        self.transport.progress(&mut self.record);
    }

    /// Calls `upkeep`.
    pub fn upkeep(&mut self, now: Instant) {
        self.record.in_upkeep = true;
        self.transport.upkeep(now, &mut self.record);
        self.record.in_upkeep = false;
    }

    /// Calls `upkeep` if the service thread would, and says whether it did.
    pub fn upkeep_if_due(&mut self, now: Instant) -> bool {
        let is_due = self.transport.deadline().is_some_and(|deadline| deadline <= now)
            || self.transport.upkeep_descriptor().is_some_and(is_readable);
        if is_due {
            self.upkeep(now);
        }
        is_due
    }

    /// Offers the next bytes as a head and a body of these lengths, and returns how many were taken.
    pub fn write(&mut self, link: LinkId, head: usize, body: usize) -> usize {
        self.write_with(link, head, body, |to, head, body| to.write(link, head, body, false)).taken
    }

    /// The same, by a call of one's choice.
    pub fn write_with(
        &mut self,
        link: LinkId,
        head: usize,
        body: usize,
        write: impl FnOnce(&mut T, &[u8], &[u8]) -> Written,
    ) -> Written {
        assert!(self.record.link(link).is_open(), "{link:?} is not open: {:?}", self.cause(link));
        let sent = self.sent.entry(self.key(link)).or_default();
        let (head, body) = pattern(*sent, head + body).split_at(head);
        let written = write(&mut self.transport, head, body);
        assert!(written.taken <= head.len() + body.len(), "more was taken than offered");
        *sent += written.taken;
        self.record.note_write(link, written.taken);
        written
    }

    /// How many bytes that link has taken.
    pub fn sent(&self, link: LinkId) -> usize {
        self.sent.get(&self.key(link)).copied().unwrap_or(0)
    }

    /// How many bytes have arrived on that link.
    pub fn received(&self, link: LinkId) -> usize {
        self.record.link(link).bytes.len()
    }

    /// Why that link ended, if it has.
    pub fn cause(&self, link: LinkId) -> Option<&weft_api::Error> {
        self.record.link(link).closed.as_ref()
    }

    /// Whether what has arrived on that link is the start of what another node writes.
    pub fn is_intact(&self, link: LinkId) -> bool {
        self.record.link(link).bytes.chunks(PERIOD).all(|chunk| chunk == pattern(0, chunk.len()))
    }

    /// Tells a link from earlier ones with its number.
    fn key(&self, link: LinkId) -> (LinkId, usize) {
        (link, self.record.links().iter().rposition(|other| other.id == link).unwrap_or(0))
    }
}
